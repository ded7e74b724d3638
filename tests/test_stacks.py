"""Stacks of weights: making, indexing, joining and sharding them."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from jax import P
from oracle import activations, bits, random_weight

from jax_nvfp4 import (
    concatenate,
    dequantize,
    from_fp8,
    from_gguf,
    from_nvfp4,
    interleave,
    quantize,
    shard,
    stack,
    to_nvfp4,
)
from jax_nvfp4._weight import matrices
from jax_nvfp4._weight.decode import unscaled_rows
from jax_nvfp4._weight.synthetic import shuffled

E, K, N = 3, 48, 37


def nvfp4_parts(seed=0):
    """The arguments of `from_nvfp4` for a stack, and its values without the global scales, `[E, K, N]`."""
    codes, scales = oracle.random_nvfp4(np.random.default_rng(seed), E * N, K)
    values = oracle.nvfp4_values(codes, scales).reshape(E, N, K).swapaxes(1, 2)
    return codes.reshape(E, N, -1), scales.reshape(E, N, -1), values


@pytest.fixture(scope="module")
def experts():
    codes, scales, values = nvfp4_parts()
    factors = np.array([0.5, 0.003, 7], "f4")
    return from_nvfp4(codes, scales, factors), values * factors[:, None, None]


def assert_values(w, dense):
    assert w.shape == dense.shape
    np.testing.assert_allclose(dequantize(w), dense, rtol=2**-22)


def assert_same_leaves(got, want):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        np.testing.assert_array_equal(bits(a), bits(b), strict=True)


def test_stack_keeps_each_global_scale(experts):
    w, dense = experts
    codes, scales, values = nvfp4_parts()
    assert_values(w, dense)
    assert_same_leaves(stack(from_nvfp4(codes[e], scales[e], w.scale_v1[e]) for e in range(E)), w)
    np.testing.assert_array_equal(jax.jit(unscaled_rows)(w), values.swapaxes(1, 2))
    for got, want in zip(to_nvfp4(w), (codes, scales, w.scale_v1), strict=True):
        np.testing.assert_array_equal(bits(got), bits(want), strict=True)


def test_stack_mixes_kinds_of_scale():
    codes, scales, values = nvfp4_parts()
    per_output, smoothing = np.linspace(1, 2, N, dtype="f4"), 2.0 ** (np.arange(K, dtype="f4") % 5)
    weights = [
        from_nvfp4(codes[0], scales[0], 3.0),
        from_nvfp4(codes[1], scales[1], per_output),
        from_nvfp4(codes[2], scales[2], 1.0, pre_quant_scale=smoothing),
    ]
    assert_values(stack(weights), np.stack([values[0] * 3, values[1] * per_output, values[2] * smoothing[:, None]]))


def test_indexing(experts):
    w, dense = experts
    for index in (1, -1, np.uint8(2), jnp.int32(0), slice(None, None, -1), [2, 2, 0], ...):
        assert_values(w[index], dense[np.asarray(index) if isinstance(index, jax.Array) else index])
    assert_same_leaves(stack([w, w[::-1]])[1, 0], w[2])


def test_a_traced_index_out_of_range_gives_nan(experts):
    w, dense = experts
    take = jax.jit(lambda w, e: w[e])
    assert_values(take(w, 1), dense[1])
    assert_values(take(w, -1), dense[-1])
    assert np.isnan(dequantize(take(w, E))).all() and np.isnan(dequantize(take(w, -E - 1))).all()


def test_a_stack_is_not_a_sequence(experts):
    w, _ = experts
    assert np.asarray(w).shape == () and np.array([w, w], object).shape == (2,)
    with pytest.raises(TypeError, match="not iterable"):
        list(w)


def test_stacks_are_joined_matrix_by_matrix(experts):
    w, dense = experts
    assert_values(concatenate([w, w[::-1]]), np.concatenate([dense, dense[::-1]], axis=-1))
    assert_values(interleave(w, w[::-1]), np.stack([dense, dense[::-1]], axis=-1).reshape(E, K, 2 * N))


@pytest.mark.parametrize("format", ["nvfp4", "fp8", "bf16"])
def test_quantize_takes_each_matrix_by_itself(format):
    dense = activations((E, K, N)) * np.array([1, 1e-3, 50], "bfloat16")[:, None, None]
    assert_same_leaves(quantize(dense, format), stack([quantize(one, format) for one in dense]))


def test_a_large_stack_on_the_host_is_packed_in_slabs(experts, monkeypatch):
    codes, scales, _ = nvfp4_parts()
    monkeypatch.setattr(matrices, "_SLAB_BYTES", 2 * codes[0].nbytes)
    assert_same_leaves(from_nvfp4(codes, scales, experts[0].scale_v1), experts[0])


def test_quantizing_a_stack_needs_the_scratch_of_one_matrix():
    widens_bfloat16 = jax.default_backend() == "cpu" and jax.__version_info__ < (0, 11, 2)  # in order to slice it
    dense = jax.ShapeDtypeStruct((1024, 2048, 4096), jnp.float16 if widens_bfloat16 else jnp.bfloat16)  # 2^33 weights
    program = jax.jit(lambda dense: quantize(dense, method="absmax")).lower(dense).compile()
    assert program.memory_analysis().temp_size_in_bytes < 32 * 2048 * 4096


def test_fp8_and_gguf_stacks():
    rng = np.random.default_rng(0)
    codes = rng.choice(oracle.FINITE_E4M3, (E, N, K))
    for shape in [(), (E,), (E, N), (E, 1, 1)]:
        scale = rng.uniform(1, 2, shape).astype("f4")
        dense = oracle.E4M3[codes] * scale.reshape(*shape, *[1] * (3 - len(shape)))
        assert_values(from_fp8(codes, scale), dense.swapaxes(1, 2))
    blocks, scale = oracle.random_blocks(rng, "Q4_0", E * N, 64).reshape(E, N, -1), np.array([1, 2, 4], "f4")
    dense = oracle.ggml_values(blocks, "Q4_0") * scale[:, None, None]
    assert_values(from_gguf(blocks, "Q4_0", scale=scale), dense.swapaxes(1, 2))


@pytest.mark.parametrize("spec", [P(None, "tp", None), P("dp", None, "tp")])
def test_a_sharded_stack(spec):
    dense = activations((4, 96, 10), "f4")
    mesh = jax.make_mesh((2, 2), ("dp", "tp"), (jax.sharding.AxisType.Explicit,) * 2, devices=jax.devices("cpu")[:4])
    w = quantize(dense, "fp8")
    values = np.asarray(dequantize(w))
    with jax.set_mesh(mesh):
        placed = shard(w, spec)
        program = jax.jit(lambda w, e: (dequantize(w), dequantize(w[e]))).lower(placed, 2).compile()
    every, one = program(placed, 2)
    assert (every.sharding.spec, one.sharding.spec) == (spec, P(*spec[1:])) and "all-gather" not in program.as_text()
    np.testing.assert_array_equal(every, values)
    np.testing.assert_array_equal(one, values[2])


def test_a_stack_that_is_split_by_experts_is_made_where_it_is():
    dense = activations((4, 96, 10), "f4")
    mesh = jax.make_mesh((2,), ("ep",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu")[:2])
    make = jax.jit(lambda dense: interleave(*[quantize(dense, "fp8")] * 2))
    want = make(dense)
    with jax.set_mesh(mesh):
        placed = jax.device_put(dense, P("ep"))
        program = make.lower(placed).compile()
    assert "all-gather" not in program.as_text()
    assert_same_leaves(program(placed), want)


def test_a_shuffled_stack_is_a_valid_weight():
    w = shuffled(random_weight("nvfp4", 256, 128)[0], (E, K, N))
    assert_same_leaves(from_nvfp4(*to_nvfp4(w)), w)  # so its padding is zero
    assert len(np.unique(np.asarray(w.packed_v1), axis=0)) > 1


@pytest.mark.gpu
def test_a_stack_of_over_four_gibibytes():
    """Its last matrices lie past 2^32 bytes and 2^31 weights, on the host and on the device."""
    count, n, k = 1030, 1024, 4096
    rng = np.random.default_rng(0)
    codes = np.zeros((count, n, k), "u1")
    codes[-1] = rng.choice(oracle.FINITE_E4M3, (n, k))
    w = from_fp8(codes, 0.5)
    assert w.nbytes > 2**32 and not np.asarray(w[5].packed_v1).any()
    for last in (w[-1], jax.jit(lambda w, e: w[e])(w, count - 1), interleave(w, w)[-1]):
        np.testing.assert_array_equal(dequantize(last)[:, :: last.shape[1] // n], oracle.E4M3[codes[-1]].T / 2)


def with_nan(array):
    array[2, 5, 1] = np.nan if array.dtype != np.uint8 else 0x7F
    return array


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda w: stack([]), "stack: weights is empty"),
        (lambda w: stack(w), "stack: weights is a QuantizedWeight; it must be a list"),
        (lambda w: stack([w, np.ones(3)]), r"weights\[1\] is a ndarray"),
        (lambda w: stack([w, w[0]]), r"weights\[1\] has shape \(48, 37\) but weights\[0\] has \(3, 48, 37\)"),
        (lambda w: stack([w[0], random_weight("bf16", K, N)[0]]), "has format 'bf16' but"),
        (lambda w: concatenate([w, w[0]]), r"axes before \(K, N\) must be the same"),
        (lambda w: w[3], r"index 3 is out of range for a stack of shape \(3, 48, 37\)"),
        (lambda w: w[[0, -4]], "index -4 is out of range"),
        (lambda w: w[2**32], "index 4294967296 is out of range"),
        (lambda w: w[3:], "takes none of the 3 weights"),
        (lambda w: w[0, 0], "only the axes of a stack"),
        (lambda w: w[0][0], "only the axes of a stack"),
        (lambda w: w[1.0], "index is float64; it must be an integer or a slice"),
        (lambda w: w[True], "index is bool"),
        (lambda w: w[None], "index is None"),
        (lambda w: quantize(with_nan(activations((E, K, N)))), r"dense is NaN or infinite in matrix \[2\] at \[5, 1\]"),
        (
            lambda w: from_nvfp4(nvfp4_parts()[0], with_nan(nvfp4_parts()[1]), 1.0),
            r"scales is NaN in matrix \[2\] at \[5, 1\]",
        ),
        (lambda w: from_nvfp4(*nvfp4_parts()[:2], np.ones(N)), r"\(3,\), one per matrix; or \(3, 37\), one per output"),
        (lambda w: from_nvfp4(*nvfp4_parts()[:2], [1.0, 0.0, 1.0]), r"global_scale is zero at \[1\]"),
    ],
)
def test_mistakes(experts, call, message):
    with pytest.raises((TypeError, ValueError, IndexError), match=message):
        call(experts[0])
