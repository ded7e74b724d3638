"""Weights made from others with next to no compiling. `jax-nvfp4 check` and the benchmarks test and time with them."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from jax_nvfp4._formats import FORMATS
from jax_nvfp4._weight.pieces import with_zero_padding
from jax_nvfp4._weight.weight import QuantizedWeight, wrap


def rescaled(w: QuantizedWeight, factor: np.float32) -> QuantizedWeight:
    return dataclasses.replace(w, _scale=jax.device_put(np.asarray(w._scale) * factor))


def repeated(w: QuantizedWeight, k: int, n: int) -> QuantizedWeight:
    """A `[K, N]` weight of whole blocks, which repeats those of `w`. That must have one global scale."""
    block_n, block_k, words = FORMATS[w.format].block_shape
    packed = np.resize(np.asarray(w._packed), (n // block_n, k // block_k, words))
    return wrap(w.format, (k, n), jax.device_put(packed), w._scale)


@functools.partial(jax.jit, static_argnums=1)
def _drawn(packed: jax.Array, blocks: tuple[int, ...], seed: int) -> jax.Array:
    pool = packed.reshape(-1, packed.shape[-1])
    return pool.at[jax.random.randint(jax.random.key(seed), blocks, 0, len(pool))].get(mode="promise_in_bounds")


def shuffled(w: QuantizedWeight, shape: tuple[int, ...], seed: int = 0) -> QuantizedWeight:
    """A weight or a stack of any `shape`, `(..., K, N)`, made on the device from blocks of `w` drawn at random.

    `w` is a small matrix of whole blocks. Its values keep their size, and its first global scale serves for all.
    Where K or N ends inside a block, the padding is cleared.
    """
    *stack, k, n = shape
    block_n, block_k, _ = FORMATS[w.format].block_shape
    n_blocks, k_blocks = -(-n // block_n), -(-k // block_k)
    packed = _drawn(w._packed, (*stack, n_blocks, k_blocks), seed)
    result = wrap(w.format, (k, n), packed, jnp.full(stack, w._scale.reshape(-1)[0]))
    return with_zero_padding(result) if k % block_k or n % block_n else result
