"""`route`."""

import functools

import experts_oracle
import jax
import numpy as np
import pytest
from experts_oracle import MOST_TOKENS, assert_derivatives, assert_invariant
from oracle import activations

from jax_nvfp4 import route

gpu = functools.partial(pytest.param, marks=pytest.mark.gpu)


def awkward_logits(experts, dtype):
    """Random rows over several sizes, then rows of ties and of special values."""
    rng = np.random.default_rng(0)
    logits = (rng.normal(size=(20, experts)) * 2.0 ** np.arange(-14, 6)[:, None]).astype(dtype)
    tiny = np.array(1, f"u{logits.itemsize}").view(dtype)  # the smallest subnormal
    specials = [
        [3],
        [0.0, -0.0],
        [-0.0, -1, 0.0, -0.0],
        [-tiny, 0, tiny],
        [-2, -1, 1, 2],
        [-60_000, 60_000, 59_000],
        [-np.inf],
        [-np.inf] * 9 + [1],
        [np.inf, 1, 2],
        [np.nan],
        [np.nan, -np.nan, np.inf, 1, 2],
    ]
    rows = [rng.choice(np.array(values, dtype), experts) for values in specials]
    logits[0, -1] = -np.nan
    return np.concatenate([logits, rows])


@pytest.mark.parametrize(
    ("experts", "k", "dtype", "normalize"),
    [
        (128, 8, "bfloat16", True),
        (37, 37, "float32", False),
        (512, 1, "float16", True),
        gpu(1, 1, "float32", False),
        gpu(32, 4, "float32", True),
        gpu(60, 4, "bfloat16", False),
        gpu(512, 10, "float32", False),
        gpu(512, 512, "bfloat16", True),
        gpu(5003, 40, "float16", False),
    ],
)
def test_against_float64(experts, k, dtype, normalize, implementation):
    logits = awkward_logits(experts, dtype)
    ids, gates = route(logits, k, normalize=normalize, implementation=implementation)
    want_ids, want_gates = experts_oracle.route(logits, k, normalize)
    assert (ids.dtype, gates.dtype) == (np.int32, np.float32)
    np.testing.assert_array_equal(ids, want_ids)
    np.testing.assert_allclose(gates, want_gates, rtol=1e-5, atol=1e-7)
    assert np.isnan(np.asarray(gates)[np.isnan(logits.astype("f4")).any(axis=-1)]).all()


def with_shared(logits, k, normalize, shared):
    """The oracle's, and then the shared experts'."""
    experts = logits.shape[-1] - shared
    ids = np.broadcast_to(experts + np.arange(shared), (len(logits), shared))
    always = ids, np.exp(-np.logaddexp(0, -logits[:, experts:].astype("f8")))
    chosen = [experts_oracle.route(logits[:, :experts], k, normalize)] if k else []
    return [np.concatenate(parts, axis=-1) for parts in zip(*chosen, always, strict=True)]


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize(("experts", "k", "shared"), [(256, 8, 1), (0, 0, 1), gpu(40, 35, 33)])
def test_shared_experts_follow_the_chosen_with_their_sigmoids(experts, k, shared, implementation):
    logits = awkward_logits(experts + shared, "float32")
    ids, gates = route(logits, k, shared=shared, implementation=implementation)
    want_ids, want_gates = with_shared(logits, k, True, shared)
    np.testing.assert_array_equal(ids, want_ids)
    np.testing.assert_allclose(gates, want_gates, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize(("k", "normalize", "shared"), [(3, True, 2), (3, False, 1), (0, False, 9)])
def test_derivatives_with_shared_experts(k, normalize, shared, implementation):
    assert_derivatives(
        lambda logits: route(logits, k, normalize=normalize, shared=shared, implementation=implementation)[1],
        lambda logits: with_shared(logits, k, normalize, shared)[1],
        {"logits": activations((5, 9), "float32")},
        1e-5,
    )


@pytest.mark.parametrize(("shared", "message"), [(5, "shared is 5; it must be from 0 to 4"), (3, "k is 2; .* 1 to 1")])
def test_too_many_shared_experts_are_refused(shared, message):
    with pytest.raises(ValueError, match=message):
        route(np.ones(4, "f4"), 2, shared=shared)


def test_leading_axes_vmap_and_no_tokens(implementation):
    logits = activations((2, 3, 9), "float32")
    choose = functools.partial(route, k=2, implementation=implementation)
    results = jax.jit(lambda x: (choose(x), jax.vmap(choose, 1, 1)(x), choose(x[0, 0]), choose(x[:, :0])))(logits)
    for got, given in zip(results, (logits, logits, logits[0, 0], logits[:, :0]), strict=True):
        for array, want in zip(got, experts_oracle.route(given, 2), strict=True):
            assert array.shape == want.shape
            np.testing.assert_allclose(array, want, rtol=1e-5)


@pytest.mark.parametrize("normalize", [True, False])
def test_derivatives(normalize, implementation):
    assert_derivatives(
        lambda logits: route(logits, 3, normalize=normalize, implementation=implementation)[1],
        lambda logits: experts_oracle.route(logits, 3, normalize)[1],
        {"logits": activations((5, 9), "float32")},
        1e-5,
    )


@pytest.mark.gpu
@pytest.mark.parametrize(("experts", "k", "dtype", "normalize"), [(128, 8, "bfloat16", True), (515, 10, "f4", False)])
def test_a_token_has_the_same_bits_in_any_batch(experts, k, dtype, normalize):
    logits = activations((MOST_TOKENS, experts), dtype)
    logits[5::7, 3] = np.nan
    assert_invariant(functools.partial(route, k=k, normalize=normalize, implementation="cuda"), logits)


@pytest.mark.parametrize(
    ("logits", "k", "message"),
    [
        (np.ones((2, 4), "f4"), 0, "k is 0; it must be from 1 to 4"),
        (np.ones((2, 4), "f4"), 5, "k is 5; it must be from 1 to 4"),
        (np.ones((2, 4), "f4"), 2.0, "k is 2.0; it must be a Python integer"),
        (np.ones((2, 4), "i4"), 2, "logits is int32"),
        (np.ones((2, 0), "f4"), 1, r"logits has shape \(2, 0\)"),
        (np.float32(1), 1, r"logits has shape \(\)"),
    ],
)
def test_mistakes_fail_at_trace_time(logits, k, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(functools.partial(route, k=k), logits)


def test_a_traced_k_is_refused():
    with pytest.raises(TypeError, match="make it a static argument"):
        jax.eval_shape(route, np.ones(4, "f4"), 2)
