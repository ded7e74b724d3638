"""XLA's kernels must not start before ours end, since ptxas may move their loads above their wait for us."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import activations, random_weight

import jax_nvfp4

pytestmark = pytest.mark.gpu

K = 8192


def product(x, w):
    return jax_nvfp4.matmul(x, w, out_dtype=jnp.float32)


def queries(x, w):
    cache = jax_nvfp4.PagedKVCache.create(1, 16, 1, 64)
    return jax_nvfp4.fused_qkv(x, w, cache, np.arange(len(x)))[0]


def attention(x, w):
    pages = jnp.resize(x, (256, 16, 1, 64))
    cache, positions = jax_nvfp4.PagedKVCache(pages, pages, 1.0, 1.0), np.full((1, len(x)), 4095)
    return jax_nvfp4.paged_attention(x.reshape(1, len(x), -1, 64), cache, np.arange(256)[None], positions)


def softmax(x, w):
    return jax_nvfp4.log_softmax(x.reshape(-1))


def tokens(x, w):
    return jax_nvfp4.sample(x, 0, 0, temperature=0) / K


@jax_nvfp4.chain
def product_and_then_nothing(x, w):
    return product(x, w), product(jnp.zeros((0, K), x.dtype), w)


CASES = {  # the function, its weight's format, and its rows
    "warpgroup": (product, "nvfp4", 3),
    "wide": (product, "nvfp4", 2000),
    "fused heads": (queries, "nvfp4", 3),
    "heads": (queries, "Q4_K", 3),
    "merge": (attention, "nvfp4", 1),
    "walk": (attention, "nvfp4", 320),
    "logsumexp": (softmax, "nvfp4", 100),
    "sample": (tokens, "nvfp4", 3),
    "an empty last step": (product_and_then_nothing, "nvfp4", 3),
}


def peek(results):
    """Few fusions have a load moved. In this one, jax 0.11.2 loads `first` before it waits."""
    first = jax.tree.leaves(results)[0].reshape(-1)[:3, None].astype(jnp.float32)
    a, b = activations((2, 3, 37), "float32")
    return (jnp.exp(a - first) * activations((3, 1), "float32") + b).sum(axis=0)


@pytest.mark.parametrize("case", CASES)
def test_the_next_xla_kernel_sees_the_result(case):
    function, format, rows = CASES[case]
    w = jax.device_put(random_weight(format, K, 256)[0])
    xs = [jnp.asarray(activations((rows, K), seed=seed)) / 64 for seed in range(3)]
    apart = [jax.jit(peek)(jax.block_until_ready(jax.jit(function)(x, w))) for x in xs]
    together = jax.jit(lambda x, w: peek(function(x, w)))
    got, long_row = [], jnp.zeros(1 << 24)
    for x in 20 * xs:  # in turn, so that a stale result is a wrong one
        jax_nvfp4.log_softmax(long_row)  # keeps the GPU busy until all of the next call's kernels are queued
        got.append(together(x, w))
    assert not np.allclose(apart[0], apart[1], rtol=1e-5)
    np.testing.assert_allclose(got, 20 * apart, rtol=1e-5)
