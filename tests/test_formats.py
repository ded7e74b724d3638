"""Products with the producers' own weights; FP8 in blocks, MXFP4 as safetensors hold it, and the FP8 quantizer."""

import gguf
import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import oracle
import pytest
from jax import P
from oracle import DTYPES, activations, bits, random_weight, relative_error
from test_sharding import make_mesh, on
from test_weights import DATA, LAYERS, read

from jax_nvfp4 import concatenate, dequantize, from_fp8, from_gguf, from_nvfp4, interleave, matmul, quantize
from jax_nvfp4._weight.convert import from_mxfp4, to_fp8_blocks, to_mxfp4


def producers_weights(name):
    """Each weight of a fixture, with its name and the producer's values `[N, K]`."""
    if name.startswith("blocks"):
        expected = read(f"{name}_expected.safetensors")
        for tensor in gguf.GGUFReader(DATA / f"{name}.gguf").tensors:
            yield tensor.name, from_gguf(tensor.data, tensor.tensor_type.name), expected[tensor.name]
        return
    tensors = read(f"{name}.safetensors")
    for layer in LAYERS:
        if name == "ct_layers":
            codes, scale = tensors[f"{layer}.weight_packed"], 1 / tensors[f"{layer}.weight_global_scale"]
        else:
            codes, scale = tensors[f"{layer}.weight"], tensors[f"{layer}.weight_scale_2"]
        yield layer, from_nvfp4(codes, tensors[f"{layer}.weight_scale"], scale), tensors[f"{layer}.ref_dequant"]


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["blocks", "blocks_bits", "blocks_extra", "ct_layers", "modelopt_layers"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_products_with_the_producers_weights(name, dtype):
    """A few outliers dominate these weights, so it takes many rows for the error of a product to settle."""
    for layer, w, values in producers_weights(name):
        x = activations((64, w.shape[0]), dtype)
        got = matmul(x, w, out_dtype=jnp.float32, implementation="cuda")
        assert relative_error(got, x.astype("f8") @ values.astype("f8").T) <= oracle.tolerance(w.format, dtype), layer


@pytest.mark.parametrize(("k", "n"), [(1, 1), (128, 128), (300, 257)])
def test_fp8_blocks_keep_every_bit(k, n):
    rng = np.random.default_rng(0)
    codes, scales = oracle.random_fp8_blocks(rng, n, k)
    scales *= 2.0 ** rng.integers(-80, 80, scales.shape)
    scales[1:, 0] = 0
    w = from_fp8(codes, scales)
    assert (w.format, w.shape) == ("fp8_block", (k, n))
    np.testing.assert_array_equal(dequantize(w), oracle.fp8_block_values(codes, scales).T.astype("f4"))
    got_codes, got_scales = to_fp8_blocks(w)
    np.testing.assert_array_equal(bits(got_codes), codes, strict=True)
    np.testing.assert_array_equal(got_scales, scales[np.arange(n) // 128], strict=True)


@pytest.mark.parametrize("format", ["fp8_block", "Q2_K", "Q3_K"])
def test_joining_changes_no_value(format):
    k = oracle.round_k(format, 200)
    (a, first), (b, second) = (random_weight(format, k, 133, seed) for seed in (0, 1))
    np.testing.assert_allclose(dequantize(concatenate([a, b])), np.hstack([first, second]), rtol=2**-22)
    np.testing.assert_allclose(dequantize(interleave(a, b)), np.dstack([first, second]).reshape(k, -1), rtol=2**-22)


def test_joined_fp8_blocks_can_be_taken_apart_and_packed_again():
    w = interleave(*(random_weight("fp8_block", 200, 133, seed)[0] for seed in (0, 1)))
    np.testing.assert_array_equal(dequantize(from_fp8(*to_fp8_blocks(w))), dequantize(w))


@pytest.mark.parametrize(
    ("format", "k", "spec"),
    [
        ("fp8_block", 256, P("dp", "tp")),
        ("fp8_block", 200, P(None, "tp")),
        ("Q2_K", 512, P("dp", "tp")),
        ("Q3_K", 512, P("dp", "tp")),
    ],
)
def test_sharding_changes_no_value(format, k, spec):
    w, dense = random_weight(format, k, 266)
    np.testing.assert_allclose(dequantize(on(make_mesh(2, 2), w, spec)), dense, rtol=2**-22)


def test_a_split_may_not_cut_a_block_of_fp8():
    with pytest.raises(ValueError, match="K is 384, and a split over 2 devices cuts a block of 128 inputs"):
        on(make_mesh(1, 2), random_weight("fp8_block", 384, 8)[0], P("tp", None))


@pytest.mark.parametrize(("k", "n"), [(32, 1), (416, 70)])
def test_mxfp4_as_safetensors_hold_it(k, n):
    rng = np.random.default_rng(0)
    codes, scales = rng.integers(0, 256, (n, k // 2), "u1"), rng.integers(2, 253, (n, k // 32), "u1")
    w = from_mxfp4(codes, scales.view(ml_dtypes.float8_e8m0fnu))
    levels = oracle.E2M1[np.dstack([codes & 15, codes >> 4]).reshape(n, k)]
    assert (w.format, w.shape) == ("MXFP4", (k, n))
    np.testing.assert_array_equal(dequantize(w), (levels * np.repeat(2.0 ** (scales - 127.0), 32, axis=1)).T)
    for got, want in zip(to_mxfp4(w), (codes, scales), strict=True):
        np.testing.assert_array_equal(got, want, strict=True)


ZEROS = np.zeros((130, 32), "u1")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: from_fp8(ZEROS, np.ones((1, 2), "f4")), r"shape \(1, 2\).*\(2, 1\), one per block of 128 x 128"),
        (lambda: from_fp8(ZEROS, np.array([[1], [np.inf]], "f4")), r"scale is NaN or infinite at \[1, 0\]"),
        (lambda: from_mxfp4(ZEROS[:, :24], ZEROS[:, :1]), "K is 48; K must be a multiple of 32"),
        (lambda: from_mxfp4(ZEROS, ZEROS[:, :4]), r"it must be \(130, 2\), one per 32 inputs"),
        (lambda: from_mxfp4(ZEROS, ~ZEROS[:, :2]), r"MXFP4 scales is NaN at \[0, 0\]"),
    ],
)
def test_bad_scales_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_fp8_quantizer_rounds_as_numpy_does(dtype):
    dense = activations((301, 37), "f4") * 2.0 ** np.random.default_rng(0).integers(-20, 8, (301, 37))
    dense[:, 5] = 0
    dense = dense.astype(dtype)
    largest = abs(dense.astype("f4")).max(axis=0)
    scales = np.where(largest == 0, 1, largest / np.float32(448))
    codes = (dense.astype("f4") / scales).astype(ml_dtypes.float8_e4m3fn)
    w = quantize(dense, "fp8")
    assert w.format == "fp8"
    np.testing.assert_array_equal(dequantize(w), codes.astype("f4") * scales)


def test_under_jit_a_nan_spoils_only_its_own_fp8_output():
    dense = np.ones((16, 3), "f4")
    dense[7, 0], dense[2, 2] = np.nan, -np.inf
    got = np.asarray(jax.jit(lambda dense: dequantize(quantize(dense, "fp8")))(dense))
    np.testing.assert_allclose(got, np.tile([np.nan, 1, np.nan], (16, 1)), rtol=1e-6)
