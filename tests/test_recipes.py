"""The quantizer's arithmetic, against ModelOpt's files and against numpy's IEEE arithmetic."""

from pathlib import Path

import jax
import jax.extend.core
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import safetensors

from jax_nvfp4._formats import softfloat
from jax_nvfp4._formats.recipes import METHODS, nvfp4_recipe

E4M3, E2M1, BF16 = ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn, ml_dtypes.bfloat16
DTYPES = [BF16, np.float16, np.float32]
MIDPOINTS = np.array([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5])
TINY = np.finfo(np.float32).tiny

# Most tests share this shape, and so one compilation for each dtype and method.
SHAPE = (64, 256)
BLOCKS = SHAPE[0] * SHAPE[1] // 16

jitted = jax.jit(nvfp4_recipe, static_argnums=1)


def quantize(rows, method):
    return jax.device_get(jitted(rows, method))


def dequantize(codes, scales, global_scale):
    values = np.stack([codes & 15, codes >> 4], -1).view(E2M1).astype(np.float64).reshape(*scales.shape, 16)
    return (values * scales.view(E4M3).astype(np.float64)[..., None] * global_scale).reshape(len(codes), -1)


def block_errors(rows, method):
    difference = dequantize(*quantize(rows, method)) - rows.astype(np.float64)
    return np.square(difference).reshape(-1, 16).sum(-1)


def relative_error(rows, method):
    return np.sqrt(block_errors(rows, method).sum()) / np.linalg.norm(rows.astype(np.float64))


def numpy_absmax(rows):
    blocks = rows.astype(np.float32).reshape(len(rows), -1, 16)
    block_max = np.abs(blocks).max(-1)
    global_scale = max(block_max.max() / np.float32(2688), TINY)
    ratio = block_max / (np.float32(6) * global_scale)
    scales = np.where(ratio == 0, 1, ratio).clip(2.0**-9, 448).astype(E4M3)
    quotient = (blocks / (scales.astype(np.float32) * global_scale)[..., None]).reshape(rows.shape)
    codes = np.abs(quotient).clip(0, 6).astype(E2M1).view(np.uint8) + np.uint8(8) * (quotient < 0)
    return codes[:, ::2] | codes[:, 1::2] << 4, scales.view(np.uint8), global_scale


def assert_same(actual, expected):
    for name, a, b in zip(("codes", "scales", "global scale"), actual, expected, strict=True):
        np.testing.assert_array_equal(np.asarray(a), np.asarray(b), err_msg=name, strict=True)


def unsigned(dtype):
    return np.dtype(f"uint{ml_dtypes.finfo(dtype).bits}")


def largest_bits(dtype):
    return int(np.array(ml_dtypes.finfo(dtype).max, dtype).view(unsigned(dtype)))


def with_random_signs(rng, bits, dtype):
    signs = rng.integers(0, 2, bits.shape) << (ml_dtypes.finfo(dtype).bits - 1)
    return (bits | signs).astype(unsigned(dtype)).view(dtype).reshape(SHAPE)


def random_bits(rng, dtype, top):
    """Blocks of every size up to the magnitude whose bits are `top`, each spanning a few octaves or all."""
    octave = 1 << ml_dtypes.finfo(dtype).nmant
    spans = rng.choice([min(top, 4 * octave), min(top, 24 * octave), top], (2, BLOCKS, 1))
    bits = top - rng.integers(0, spans[0] + 1) - rng.integers(0, spans[1] + 1, (BLOCKS, 16))
    bits[0, 0] = top
    return with_random_signs(rng, bits.clip(0), dtype)


def near_ties(rng, dtype, top):
    """Block maxima on and beside E4M3's midpoints, and the other weights on and beside E2M1's."""

    def nudged(values):
        bits = values.clip(0, largest).astype(dtype).view(unsigned(dtype)).astype(np.int64)
        return (bits + rng.integers(-2, 3, bits.shape)).clip(0, top)

    largest = float(np.array(top, unsigned(dtype)).view(dtype))
    global_scale = float(max(np.float32(largest) / np.float32(2688), TINY))
    grid = np.arange(127, dtype=np.uint8).view(E4M3).astype(np.float64)
    block_max = nudged(rng.choice(grid[1:] + grid[:-1], (BLOCKS, 1)) * 3 * global_scale)
    block_max[0] = top
    _, scales, _ = numpy_absmax(block_max.repeat(16, 1).astype(unsigned(dtype)).view(dtype))
    others = nudged(rng.choice(MIDPOINTS, (BLOCKS, 15)) * scales.view(E4M3).astype(np.float64) * global_scale)
    return with_random_signs(rng, np.hstack([block_max, np.minimum(others, block_max)]), dtype)


def hard_matrices(dtype, count):
    rng = np.random.default_rng(0)
    exact = np.array([2688, 2688 / 64], dtype).view(unsigned(dtype))  # Power-of-two global scales.
    for top in [1, largest_bits(dtype), *exact, *rng.integers(1, largest_bits(dtype), count)]:
        yield random_bits(rng, dtype, int(top))
        yield near_ties(rng, dtype, int(top))


@pytest.fixture(scope="module")
def modelopt():
    """Maps a layer's name to its original matrix and ModelOpt's result."""
    dtypes = {"BF16": BF16, "F32": np.float32, "U8": np.uint8, "F8_E4M3": np.uint8}
    raw = (Path(__file__).parent / "data" / "modelopt_layers.safetensors").read_bytes()
    tensors = {
        name: np.frombuffer(tensor["data"], dtypes[tensor["dtype"]]).reshape(tensor["shape"])
        for name, tensor in safetensors.deserialize(raw)
    }
    parts = "weight", "weight_scale", "weight_scale_2"
    return lambda layer: (tensors[f"{layer}.ref_original"], [tensors[f"{layer}.{part}"] for part in parts])


@pytest.fixture(scope="module")
def gaussian():
    return np.random.default_rng(0).standard_normal((1024, 1024))


@pytest.mark.parametrize("layer", ["aligned", "ragged", "tall", "small", "f32_input", "ties"])
def test_absmax_gives_modelopts_bytes(modelopt, layer):
    rows, expected = modelopt(layer)
    assert_same(quantize(rows, "absmax"), expected)
    assert_same(numpy_absmax(rows), expected)


@pytest.mark.parametrize("dtype", DTYPES)
def test_absmax_matches_numpy_over_the_full_range_and_on_ties(dtype):
    for rows in hard_matrices(dtype, 40):
        assert_same(quantize(rows, "absmax"), numpy_absmax(rows))


def test_a_quotient_that_underflows_loses_its_sign():
    rows = np.zeros(SHAPE, np.float32)
    rows[0, :5] = 2688 * 2.0**50, -0.0, -448 * 2.0**-100, np.nextafter(np.float32(-448 * 2.0**-100), -1), -1
    result = quantize(rows, "absmax")
    assert result[0][0, :3].tolist() == [0x07, 0x80, 0x08]
    assert_same(result, numpy_absmax(rows))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_no_operation_computes_with_floats(dtype, method):
    """Approximate division, fused multiply-adds and flushed subnormals then have nothing to act on."""

    def float_operations(jaxpr):
        for equation in jaxpr.eqns:
            if any(jnp.issubdtype(v.aval.dtype, jnp.floating) for v in (*equation.invars, *equation.outvars)):
                yield equation.primitive.name
            for inner in jax.extend.core.jaxprs_in_params(equation.params):
                yield from float_operations(inner)

    traced = jitted.trace(jax.ShapeDtypeStruct(SHAPE, dtype), method)
    assert set(float_operations(traced.jaxpr.jaxpr)) == {"transpose", "bitcast_convert_type"}


@pytest.mark.parametrize("method", METHODS)
def test_eager_jit_and_vmap_agree(method):
    batch = np.stack(list(hard_matrices(BF16, 1)))
    batched = jax.device_get(jax.jit(jax.vmap(lambda rows: nvfp4_recipe(rows, method)))(batch))
    for i, rows in enumerate(batch):
        assert_same([part[i] for part in batched], quantize(rows, method))
    assert_same(nvfp4_recipe(jnp.asarray(batch[-1]), method), quantize(batch[-1], method))


def test_jaxs_numeric_options_change_nothing():
    *_, rows = hard_matrices(np.float32, 1)
    with jax.enable_x64(), jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        result = quantize(rows, "search")
    assert_same(result, quantize(rows, "search"))


def test_a_cast_in_the_same_program_is_not_skipped(gaussian):
    rows = gaussian[:8, :64].astype(np.float32)
    result = jax.jit(lambda x: nvfp4_recipe(x.astype(jnp.bfloat16), "absmax"))(rows)
    assert_same(result, numpy_absmax(rows.astype(BF16)))


@pytest.mark.parametrize("scale", [1e-39, 1e-36, 1e-30, 0.02, 1, 1e30, 6e37])
def test_search_error_on_gaussian_weights(gaussian, scale):
    assert relative_error((gaussian * scale).astype(np.float32), "search") <= 0.082


@pytest.mark.parametrize("dtype", DTYPES)
def test_search_makes_no_block_worse_and_stays_in_range(dtype):
    rng = np.random.default_rng(1)
    heavy_tails = [rng.standard_t(df, SHAPE).clip(-6e4, 6e4).astype(dtype) for df in (0.5, 1, 3)]
    for rows in [*heavy_tails, *hard_matrices(dtype, 10)]:
        energy = np.square(rows.astype(np.float64)).reshape(-1, 16).sum(-1)
        searched, plain = (np.sqrt(block_errors(rows, method)) for method in ("search", "absmax"))
        assert np.all(searched <= plain + 2e-3 * np.sqrt(energy))  # The search compares rounded errors.
        codes, scales, global_scale = quantize(rows, "search")
        assert scales.min() >= 0x01 and scales.max() <= 0x7E
        assert global_scale >= TINY
        assert np.isfinite(dequantize(codes, scales, global_scale).astype(dtype).astype(np.float32)).all()


@pytest.mark.parametrize("method", METHODS)
def test_quantizing_again_loses_nothing(gaussian, method):
    rows = dequantize(*quantize(gaussian[:64, :256].astype(np.float32), "absmax")).astype(np.float32)
    assert relative_error(rows, method) < 1e-6


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_zeros_stay_zeros(dtype, method):
    codes, scales, global_scale = quantize(np.zeros(SHAPE, dtype), method)
    assert np.all(codes == 0) and np.all(scales == 0x38) and global_scale == 1


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_non_finite_weight_makes_the_global_scale_nan(dtype, method):
    for value in (np.nan, -np.nan, np.inf, -np.inf):
        rows = np.ones(SHAPE, dtype)
        rows[37, 101] = value
        _, scales, global_scale = quantize(rows, method)
        assert np.isnan(global_scale)
        assert scales.max() <= 0x7E


def test_soft_arithmetic_matches_ieee():
    rng = np.random.default_rng(2)
    a, b = rng.integers(1, largest_bits(np.float32), (2, 200_000), np.int32)
    a[::2] &= ~0xFFFF  # Short significands give exact results and ties.
    b[::4] = (b[::4] & ~0x7FFFFF).clip(1)  # Powers of two.
    a[:100] = 0
    short = rng.integers(1, 0x7F, a.shape, np.uint8)

    @jax.jit
    def soft(a, b, short):
        x, y, z = softfloat.decode(a), softfloat.decode(b), softfloat.decode(short, E4M3)
        return softfloat.divide(x, y), softfloat.multiply(x, z), softfloat.encode(*x, E4M3)

    quotient, product, narrowed = jax.device_get(soft(a, b, short))
    x, y, z = a.view(np.float32), b.view(np.float32), short.view(E4M3).astype(np.float32)
    with np.errstate(over="ignore"):
        for actual, expected in (quotient, x / y), (product, x * z):
            finite = np.isfinite(expected)
            np.testing.assert_array_equal(actual[finite], expected.view(np.int32)[finite])
    np.testing.assert_array_equal(narrowed[x <= 448], x[x <= 448].astype(E4M3).view(np.uint8))
