"""Bad input fails early, and the message names the argument, what it was and what would work."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import ones

from jax_nvfp4 import (
    concatenate,
    dequantize,
    embed,
    from_fp8,
    from_gguf,
    from_nvfp4,
    log_softmax,
    matmul,
    nvfp4_gemv,
    quantize,
    save_weights,
    to_nvfp4,
)

X = np.ones((2, 32), "bfloat16")
CODES, SCALES = np.full((5, 16), 0x22, "u1"), np.full((5, 2), 0x38, "u1")
DENSE = np.ones((32, 5), "f4")


def with_value(array, place, value):
    array = array.copy()
    array[place] = value
    return array


def smoothed(factor=2.0):
    return from_nvfp4(CODES, SCALES, 1.0, pre_quant_scale=np.full(32, factor))


def stacked(w):
    return jax.tree.map(lambda leaf: leaf[None], w)


CASES = [
    (lambda w: matmul(X[:, :30], w), r"x has 30 features but the weight takes 32 \(weight shape \(32, 5\)"),
    (lambda w: matmul(X[:, :30], smoothed()), "x has 30 features"),
    (lambda w: matmul(X[0, 0], w), "x is a scalar"),
    (lambda w: matmul(X.astype("i4"), w), "x is int32; it must be bfloat16, float16 or float32"),
    (lambda w: matmul(X, DENSE), "w is a ndarray, not a QuantizedWeight; make one with quantize"),
    (lambda w: matmul(X, stacked(w)), r"stack of weights, of shape \(1, 32, 5\).*vmap"),
    (lambda w: matmul(X, jax.tree.map(lambda a: a.astype("f2"), w)), "do not cast or reshape the leaves"),
    (lambda w: matmul(None, w), "matmul: x is None; it must be a rectangular array"),
    (lambda w: matmul(w, w), "matmul: x is a QuantizedWeight; it must be"),
    (lambda w: matmul(X, w, bias={"bias": X[0]}), "matmul: bias is a dict"),
    (lambda w: embed(w, [[1], [2, 3]]), "embed: ids is a list; it must be a rectangular array"),
    (lambda w: quantize(w), "quantize: dense is a QuantizedWeight"),
    (lambda w: log_softmax(None), "log_softmax: logits is None"),
    (lambda w: nvfp4_gemv(CODES[None], SCALES[None], CODES[:1], None), "nvfp4_gemv: b_scales is None"),
    (lambda w: matmul(X, w, bias=X[0]), r"bias has shape \(32,\); it must be \(5,\)"),
    (lambda w: matmul(X, w, bias=np.ones(5, "i4")), "bias is int32"),
    (lambda w: matmul(X, w, out_dtype=jnp.int8), "out_dtype is int8; it must be bfloat16"),
    (lambda w: matmul(X, w, out_dtype="wide"), "out_dtype is 'wide', which is not a dtype"),
    (lambda w: matmul(X, w, implementation="triton"), "implementation is 'triton'; it must be 'cuda', 'xla'"),
    (lambda w: from_nvfp4(CODES.astype("i1"), SCALES, 1.0), "codes is int8; it must be uint8"),
    (lambda w: from_nvfp4(CODES[0], SCALES, 1.0), r"codes has shape \(16,\); it must be a matrix \[N, K/2\]"),
    (lambda w: from_nvfp4(CODES[:0], SCALES[:0], 1.0), "not empty"),
    (lambda w: from_nvfp4(CODES[:, :12], SCALES, 1.0), "K is 24; K must be a multiple of 16"),
    (lambda w: from_nvfp4(CODES, SCALES.T, 1.0), r"scales has shape \(2, 5\).*must be \(5, 2\)"),
    (
        lambda w: from_nvfp4(CODES, SCALES.astype("f4"), 1.0),
        "scales is float32; it must be float8_e4m3fn or uint8",
    ),
    (lambda w: from_nvfp4(CODES, SCALES, 1.0, swizzled=True), r"must be \(128, 4\)"),
    (lambda w: from_nvfp4(CODES, with_value(SCALES, (3, 1), 0x7F), 1.0), r"scales is NaN at \[3, 1\]"),
    (lambda w: from_nvfp4(CODES, with_value(SCALES, (4, 0), 0xFF), 1.0), r"scales is NaN at \[4, 0\]"),
    (lambda w: from_nvfp4(CODES, SCALES, 0.0), "global_scale is zero"),
    (lambda w: from_nvfp4(CODES, SCALES, 1e60), "global_scale is NaN or infinite"),
    (lambda w: from_nvfp4(CODES, SCALES, [1, 1, np.nan, 1, 1]), r"global_scale is NaN or infinite at \[2\]"),
    (
        lambda w: from_nvfp4(CODES, SCALES, np.ones(4)),
        r"global_scale has shape \(4,\); it must be a scalar or \(5,\)",
    ),
    (
        lambda w: from_nvfp4(CODES, SCALES, 1.0, pre_quant_scale=np.ones(5)),
        r"it must be \(32,\), one per input",
    ),
    (lambda w: to_nvfp4(smoothed()), "has a pre_quant_scale"),
    (lambda w: to_nvfp4(quantize(DENSE, "bf16")), "format 'bf16', not 'nvfp4'"),
    (lambda w: from_fp8(DENSE, 1.0), "codes is float32"),
    (lambda w: from_fp8(with_value(CODES, (1, 2), 0x7F), 1.0), r"codes is NaN at \[1, 2\]"),
    (lambda w: from_fp8(CODES, 0.0), "scale is zero"),
    (lambda w: from_gguf(CODES, "IQ2_S"), "ggml_type is 'IQ2_S'; it must be Q2_K, "),
    (lambda w: from_gguf(CODES, "Q8_0"), "16 bytes per row, which is not whole Q8_0 blocks.*multiple of 34"),
    (
        lambda w: from_gguf(with_value(np.zeros((2, 68), "u1"), (1, 35), 0x7C), "Q8_0"),
        r"infinite at \[1, 1\]",
    ),
    (lambda w: from_gguf(np.full((1, 17), 0xFF, "u1"), "MXFP4"), "NaN or infinite"),
    (lambda w: from_gguf(np.full((1, 36), 0xFF, "u1"), "NVFP4"), "NaN or infinite"),
    (lambda w: quantize(DENSE[:20]), "K must be a multiple of 16, such as 32"),
    (lambda w: quantize(DENSE[0]), r"dense has shape \(5,\)"),
    (lambda w: quantize(DENSE.astype("i4")), "dense is int32"),
    (lambda w: quantize(DENSE, "int4"), "format is 'int4'; it must be 'nvfp4', 'fp8', 'bf16' or 'f16'"),
    (lambda w: quantize(DENSE, method="mse"), "method is 'mse'; it must be 'search' or 'absmax'"),
    (lambda w: quantize(with_value(DENSE, (7, 2), np.inf)), r"dense is NaN or infinite at \[7, 2\]"),
    (lambda w: quantize(with_value(DENSE, (7, 2), 1e6), "f16"), r"overflows 'f16' at \[7, 2\]"),
    (lambda w: dequantize(DENSE), "not a QuantizedWeight"),
    (lambda w: dequantize(w, jnp.int32), "dtype is int32"),
    (lambda w: embed(w, [1.0]), "ids is float64; it must be an integer type"),
    (lambda w: concatenate([]), "weights is empty"),
    (lambda w: concatenate(w), "must be a list"),
    (lambda w: concatenate([w, DENSE]), r"weights\[1\] is a ndarray"),
    (lambda w: concatenate([w, ones(5, 48)]), r"weights\[1\] takes 48 inputs but weights\[0\] takes 32"),
    (lambda w: concatenate([w, quantize(DENSE, "f16")]), r"weights\[1\] has format 'f16'"),
    (lambda w: concatenate([w, smoothed()]), "same pre_quant_scale"),
    (lambda w: concatenate([smoothed(3.0), smoothed()]), "same pre_quant_scale"),
]


@pytest.mark.parametrize(("call", "message"), CASES, ids=[message[:40] for _, message in CASES])
def test_fails_at_trace_time(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(call, ones(5, 32))


@pytest.mark.parametrize(
    "use",
    [
        lambda w, _: matmul(X, w),
        lambda w, _: dequantize(w),
        lambda w, _: embed(w, [0]),
        lambda w, _: to_nvfp4(w),
        lambda w, _: concatenate([w, w]),
        lambda w, folder: save_weights(folder / "model.safetensors", {"layer.weight": w}),
    ],
    ids=["matmul", "dequantize", "embed", "to_nvfp4", "concatenate", "save_weights"],
)
@pytest.mark.parametrize(
    "alter",
    [
        lambda leaf: leaf.astype(jnp.bfloat16) if leaf.ndim == 0 else leaf,
        lambda leaf: leaf.astype(jnp.bfloat16) if leaf.ndim == 1 else leaf,
        lambda leaf: leaf.astype(jnp.int32) if leaf.ndim == 3 else leaf,
        lambda leaf: leaf[..., :-1] if leaf.ndim == 3 else leaf,
        lambda leaf: leaf[:-1] if leaf.ndim == 1 else leaf,
        lambda leaf: jnp.ones(4) if leaf.ndim == 0 else leaf,
        lambda leaf: leaf.ravel(),
        lambda leaf: None,
    ],
    ids=["scale", "factors", "codes", "short codes", "short factors", "four scales", "flat", "none"],
)
def test_altered_leaves_are_refused(use, alter, tmp_path):
    with pytest.raises(ValueError, match="do not cast or reshape the leaves"):
        use(jax.tree.map(alter, smoothed()), tmp_path)
    assert not list(tmp_path.iterdir())


def test_device_arrays_are_checked_too():
    with pytest.raises(ValueError, match=r"scales is NaN at \[3, 1\]"):
        from_nvfp4(jnp.asarray(CODES), jnp.asarray(with_value(SCALES, (3, 1), 0x7F)).view(jnp.float8_e4m3fn), 1.0)
    with pytest.raises(ValueError, match=r"infinite at \[0, 0\]"):
        from_gguf(jnp.full((1, 34), 0x7C, jnp.uint8), "Q8_0")


def test_the_kernel_is_never_swapped_for_the_reference():
    traced = jax.jit(lambda x, w: matmul(x, w, implementation="cuda")).trace(X, ones(5, 32))
    with pytest.raises(RuntimeError, match="needs an NVIDIA GPU"):
        traced.lower(lowering_platforms=("cpu",))
