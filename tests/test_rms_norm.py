"""`rms_norm`."""

import functools

import jax
import numpy as np
import oracle
import pytest
from experts_oracle import MOST_TOKENS, assert_derivatives, assert_invariant, wide
from oracle import activations, relative_error

from jax_nvfp4 import rms_norm

gpu = functools.partial(pytest.param, marks=pytest.mark.gpu)


@pytest.mark.parametrize(
    ("features", "dtype", "gain_dtype", "residual_dtype"),
    [
        (2048, "float32", "bfloat16", "bfloat16"),
        (37, "float16", None, None),
        (1, "bfloat16", "float32", "float32"),
        gpu(2880, "bfloat16", "bfloat16", None),
        gpu(1001, "float32", "float16", "float16"),
        gpu(140_002, "bfloat16", None, "float32"),
    ],
)
def test_against_float64(features, dtype, gain_dtype, residual_dtype, implementation):
    x = (activations((3, 4, features), "f8") * 2.0 ** np.arange(-12, 12, 2).reshape(3, 4, 1)).astype(dtype)
    x[1, 1], x[2, 2, -1] = 0, np.nan
    gain = gain_dtype and activations(features, gain_dtype, 2)
    residual = residual_dtype and activations(x.shape, residual_dtype, 3)
    norm = functools.partial(rms_norm, eps=1e-5, implementation=implementation)

    @jax.jit
    def both(x, gain, residual):
        return norm(x, gain, out_dtype="f4"), norm(x, gain, residual=residual)

    unrounded, got = jax.device_get(both(x, gain, residual))
    want = oracle.rms_norm(x, 1 if gain is None else gain, 1e-5)
    np.testing.assert_allclose(unrounded, want, rtol=1e-5)

    want += 0 if residual is None else wide(residual)
    assert got.dtype == (residual_dtype or dtype) and np.isnan(wide(got[2, 2])).all()
    got, want = got[:2], want[:2]
    assert relative_error(got, want) <= 1e-5 + relative_error(want.astype(got.dtype), want)


@pytest.mark.parametrize("with_residual", [True, False])
def test_a_scale_multiplies_the_residual_too(with_residual, implementation):
    x, gain = activations((3, 2816), "float32"), activations(2816, "float32", 2)
    residual, dtype = (activations(x.shape, "float32", 3), "float32") if with_residual else (None, "bfloat16")
    got = rms_norm(x, gain, residual=residual, scale=-0.07, out_dtype=dtype, implementation=implementation)
    want = (oracle.rms_norm(x, gain) + (residual if with_residual else 0)) * -0.07
    assert relative_error(got, want) <= 1e-5 + relative_error(want.astype(got.dtype), want)


def test_vmap_and_no_rows(implementation):
    x, gains = activations((3, 5, 24), "float32"), activations((3, 24), "float32", 2)
    norm = functools.partial(rms_norm, implementation=implementation)

    @jax.jit
    def mapped(x, gains):
        return jax.vmap(norm, (1, None), 1)(x, gains[0]), jax.vmap(norm)(x, gains), norm(x[:0])

    over_rows, over_gains, empty = mapped(x, gains)
    np.testing.assert_allclose(over_rows, oracle.rms_norm(x, gains[0]), rtol=1e-5)
    np.testing.assert_allclose(over_gains, oracle.rms_norm(x, gains[:, None]), rtol=1e-5)
    assert empty.shape == (0, 5, 24)


def test_derivatives(implementation):
    shapes = {"x": (3, 24), "gain": 24, "residual": (3, 24), "scale": ()}
    assert_derivatives(
        functools.partial(rms_norm, eps=0.1, implementation=implementation),
        lambda x, gain, residual, scale: (oracle.rms_norm(x, gain, 0.1) + residual) * scale,
        {name: activations(shape, "float32", seed) for seed, (name, shape) in enumerate(shapes.items())},
        1e-5,
    )


@pytest.mark.gpu
@pytest.mark.parametrize(("features", "dtype"), [(2048, "bfloat16"), (9001, "float32")])
def test_a_row_has_the_same_bits_in_any_batch(features, dtype):
    x, residual = activations((MOST_TOKENS, features), dtype), activations((MOST_TOKENS, features), "float32", 2)
    x[5::7, 3] = np.nan
    gain = activations(features, seed=3)
    assert_invariant(lambda x, residual: rms_norm(x, gain, residual=residual, implementation="cuda"), x, residual)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": np.ones((2, 4), "i4")}, "x is int32"),
        ({"x": np.ones((2, 0), "f4")}, r"x has shape \(2, 0\)"),
        ({"x": np.float32(1)}, r"x has shape \(\)"),
        ({"gain": np.ones(3, "f4")}, r"gain has shape \(3,\); it must be \(4,\)"),
        ({"residual": np.ones(4, "f4")}, r"residual has shape \(4,\); it must be \(2, 4\)"),
        ({"residual": np.ones((2, 4), "i4")}, "residual is int32"),
        ({"residual": np.ones((2, 4), "f4"), "out_dtype": "f2"}, "residual is float32; it must be float16"),
        ({"scale": np.ones(4, "f4")}, r"scale has shape \(4,\); it must be \(\)"),
        ({"out_dtype": "i4"}, "out_dtype is int32"),
        ({"eps": 0}, "eps is 0; it must be positive"),
    ],
)
def test_mistakes_fail_at_trace_time(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(functools.partial(rms_norm, **{"x": np.ones((2, 4), "f4")} | changes))
