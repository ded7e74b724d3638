"""The product with a weight's transpose, which carries a gradient back. XLA runs it everywhere, a slab at a time."""

import jax
import jax.numpy as jnp
import numpy as np

from jax_nvfp4._formats import FORMATS
from jax_nvfp4._ops.projection import Projection
from jax_nvfp4._weight.decode import dense_rows
from jax_nvfp4._weight.weight import wrap

# 16 MiB as float32. The rest of the promised 64 MB is for what XLA keeps between the steps of decoding.
_SLAB_ELEMENTS = 2**22


def times_transpose(
    projection: Projection, y: jax.Array, packed: jax.Array, scale: jax.Array, dtype: np.dtype
) -> jax.Array:
    """`y @ dequantize(w).T`, summed in float32 and rounded to `dtype`."""
    block_n, block_k, words = FORMATS[projection.format].block_shape
    n_blocks, k_blocks, _ = packed.shape
    y = y.astype(jnp.float32) * jnp.broadcast_to(scale, y.shape)
    y = jnp.pad(y, [(0, 0)] * (y.ndim - 1) + [(0, n_blocks * block_n - projection.n)])
    # On a GPU the default is TF32, which is several times as fast and as exact as a 16-bit result can show.
    precision = jax.lax.Precision.HIGHEST if dtype == jnp.float32 else jax.lax.Precision.DEFAULT

    def columns(first_k: int, wide: int) -> jax.Array:
        def product(first_n: jax.Array | int, tall: int) -> jax.Array:
            slab = jax.lax.dynamic_slice(packed, (first_n, first_k, 0), (tall, wide, words))
            rows = dense_rows(wrap(projection.format, (wide * block_k, tall * block_n), slab, jnp.ones((), "float32")))
            part = jax.lax.dynamic_slice_in_dim(y, first_n * block_n, tall * block_n, axis=-1)
            return jnp.einsum("...n,nk->...k", part, rows, precision=precision)

        tall = min(n_blocks, _SLAB_ELEMENTS // (wide * block_k * block_n))
        steps = (n_blocks - 1) // tall
        last = product(steps * tall, n_blocks - steps * tall)
        return jax.lax.fori_loop(0, steps, lambda i, total: total + product(i * tall, tall), last) if steps else last

    widest = _SLAB_ELEMENTS // (block_n * block_k)
    parts = [columns(first, min(widest, k_blocks - first)) for first in range(0, k_blocks, widest)]
    return jnp.concatenate(parts, axis=-1)[..., : projection.k].astype(dtype)
