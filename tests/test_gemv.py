"""`nvfp4_gemv` and its helpers."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from oracle import bits, relative_error

import jax_nvfp4
from jax_nvfp4 import nvfp4_gemv


def problem(batches, m, k, seed=0):
    rng = np.random.default_rng(seed)
    a, a_scales = oracle.random_nvfp4(rng, batches * m, k)
    return a.reshape(batches, m, k // 2), a_scales.reshape(batches, m, k // 16), *oracle.random_nvfp4(rng, batches, k)


def exact(a, a_scales, b, b_scales):
    vectors = oracle.nvfp4_values(b, b_scales)
    return np.stack([oracle.nvfp4_values(a[i], a_scales[i]) @ vectors[i] for i in range(len(a))])


def run(a, a_scales, b, b_scales, swizzled=False, out_dtype=jnp.float32, **options):
    if swizzled:  # with NaN for padding
        a_scales, b_scales = oracle.swizzle(a_scales, 0x7F), oracle.swizzle(b_scales[:, None], 0xFF)
    return np.asarray(nvfp4_gemv(a, a_scales, b, b_scales, swizzled=swizzled, out_dtype=out_dtype, **options))


@pytest.mark.parametrize(
    "shape",
    [
        (1, 1, 16),
        (3, 37, 48),
        (2, 130, 80),
        (2, 128, 96),
        (1, 257, 1056),
        (3, 200, 7168),
        (2, 33, 16400),
        (1, 70, 70_048),
    ],
)
def test_accuracy_in_both_layouts(shape, implementation):
    arrays = problem(*shape)
    scale = np.random.default_rng(0).uniform(-2, 2, shape[0]).astype("f4")
    plain, swizzled = (run(*arrays, layout, scale=scale, implementation=implementation) for layout in (False, True))
    for got in (plain, swizzled):
        assert relative_error(got, exact(*arrays) * scale[:, None]) <= 5e-5
    if implementation == "cuda":
        np.testing.assert_array_equal(bits(plain), bits(swizzled))
        alone = run(*(array[-1:] for array in arrays), scale=scale[-1], implementation="cuda")
        np.testing.assert_array_equal(bits(alone), bits(plain[-1:]))


@pytest.mark.parametrize("swizzled", [False, True])
def test_every_pair_of_scales_is_exact(swizzled, implementation):
    a, _, b, _ = problem(254, 254, 16)
    arrays = a, np.tile(oracle.FINITE_E4M3[:, None], (254, 1, 1)), b, oracle.FINITE_E4M3[:, None]
    np.testing.assert_array_equal(run(*arrays, swizzled, implementation=implementation), exact(*arrays))


@pytest.mark.parametrize("swizzled", [False, True])
@pytest.mark.parametrize("k", [80, 2112])
def test_a_nan_scale_reaches_only_its_outputs(k, swizzled, implementation):
    a, a_scales, b, b_scales = problem(3, 150, k)
    a_scales[0, 149, -1] = a_scales[0, 32, 0] = 0x7F
    b_scales[2, -1] = 0xFF
    want = np.zeros((3, 150), bool)
    want[0, [32, 149]] = want[2] = True
    np.testing.assert_array_equal(
        np.isnan(run(a, a_scales, b, b_scales, swizzled, implementation=implementation)), want
    )


def test_the_default_is_float16_of_the_scaled_sum(implementation):
    a, a_scales, b, b_scales = problem(2, 50, 256)
    e4m3 = jnp.float8_e4m3fn
    got = nvfp4_gemv(a, a_scales.view(e4m3), b, b_scales.view(e4m3), scale=2.0**-12, implementation=implementation)
    wide = run(a, a_scales, b, b_scales, implementation=implementation)
    assert np.abs(wide).max() > 65504
    np.testing.assert_array_equal(got, (wide * 2.0**-12).astype("f2"), strict=True)


@pytest.mark.parametrize("shape", [(0, 5, 32), (2, 0, 32)])
def test_empty(shape, implementation):
    assert run(*problem(*shape), implementation=implementation).shape == shape[:2]


@pytest.mark.parametrize(
    "axes", [(0, 0, 0, 0, 0), (0, 0, None, None, None), (None, None, 0, 0, None), (None,) * 4 + (0,)]
)
def test_vmap(axes, implementation):
    cases = [(*problem(2, 9, 64, seed), np.float32(seed + 1)) for seed in range(3)]
    cases = [
        [own if axis == 0 else first for own, first, axis in zip(case, cases[0], axes, strict=True)] for case in cases
    ]
    arguments = [np.stack(values) if axis == 0 else values[0] for *values, axis in zip(*cases, axes, strict=True)]
    mapped = jax.vmap(
        lambda *arrays: nvfp4_gemv(*arrays[:4], scale=arrays[4], out_dtype="f4", implementation=implementation), axes
    )
    assert relative_error(mapped(*arguments), np.stack([exact(*case[:4]) * case[4] for case in cases])) <= 5e-5


def test_it_lowers_to_one_call_under_vmap_too():
    arrays = problem(2, 9, 64)
    assert oracle.cuda_calls(jax.vmap(nvfp4_gemv), *(np.stack([array] * 3) for array in arrays)) == ["nvfp4_gemv"]


@pytest.mark.parametrize(
    ("index", "shape", "options", "message"),
    [
        (0, (9, 32), {}, r"a has shape \(9, 32\); it must be \[L, M, K/2\]"),
        (0, (2, 9, 12), {}, "K is 24"),
        (2, (3, 32), {}, r"b has shape \(3, 32\).*must be \(2, 32\)"),
        (2, (2, 40), {}, r"b has shape \(2, 40\).*must be \(2, 32\)"),
        (1, (2, 128, 4), {}, r"must be \(2, 9, 4\), or \(2, 128, 4\) with swizzled=True"),
        (1, (2, 128, 4), {"swizzled": True}, r"b_scales has shape \(2, 4\).*must be \(2, 128, 4\)"),
        (3, (2, 4), {"scale": np.ones(3, "f4")}, r"scale has shape \(3,\)"),
        (3, (2, 4), {"scale": np.nan}, "scale is NaN"),
    ],
)
def test_mistakes_fail_at_trace_time(index, shape, options, message):
    arrays = list(problem(2, 9, 64))
    arrays[index] = np.zeros(shape, "u1")
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(functools.partial(nvfp4_gemv, **options), *arrays)


@pytest.mark.parametrize("shape", [(1, 1), (130, 5), (2, 256, 8)])
def test_the_swizzle_helpers(shape):
    scales = np.random.default_rng(0).integers(0, 256, shape, dtype="u1")
    swizzled = jax.jit(jax_nvfp4.swizzle_scales)(scales.view(jnp.float8_e4m3fn))
    assert swizzled.dtype == jnp.float8_e4m3fn
    np.testing.assert_array_equal(bits(swizzled), oracle.swizzle(scales))
    plain = jax.jit(jax_nvfp4.unswizzle_scales, static_argnums=(1, 2))(swizzled, *shape[-2:])
    np.testing.assert_array_equal(bits(plain), scales)
    with pytest.raises(ValueError, match="must end in"):
        jax_nvfp4.unswizzle_scales(swizzled, 300, 5)


def test_a_vector_is_quantized_as_a_matrix_of_one_output_is():
    x = oracle.activations((3, 160), "float32") * np.array([[1], [1e4], [0]], "f4")
    codes, scales, global_scales = jax.jit(jax_nvfp4.quantize_vector)(x)
    for i, vector in enumerate(x):
        want = jax_nvfp4.to_nvfp4(jax_nvfp4.quantize(vector[:, None], method="absmax"))
        for got, expected in zip((codes, scales, global_scales), want, strict=True):
            np.testing.assert_array_equal(bits(got[i]).ravel(), bits(expected).ravel())
    values = oracle.nvfp4_values(np.asarray(codes), bits(scales)) * np.asarray(global_scales)[:, None]
    assert relative_error(values, x) <= 0.12 and not values[2].any()


def test_the_gpu_mode_tensors_map_as_the_manual_says(implementation):
    a, a_scales, b, b_scales = arrays = problem(2, 256, 128)

    def task_layout(scales):  # [32, 4, M/128, 4, K/64, L]
        batches, m, columns = scales.shape
        return scales.reshape(batches, m // 128, 4, 32, columns // 4, 4).transpose(3, 2, 1, 5, 4, 0)

    def ours(scales):
        return scales.transpose(5, 2, 4, 0, 1, 3).reshape(2, -1, 128 // 16)

    swizzled = ours(task_layout(a_scales)), ours(task_layout(np.repeat(b_scales[:, None], 128, axis=1)))
    got = nvfp4_gemv(a, swizzled[0], b, swizzled[1], swizzled=True, out_dtype="f4", implementation=implementation)
    assert relative_error(got, exact(*arrays)) <= 5e-5
