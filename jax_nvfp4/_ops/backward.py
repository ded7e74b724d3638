"""What the backward passes share: the product with a weight's transpose, and loops over blocks. XLA runs them all."""

import jax
import jax.numpy as jnp
import numpy as np

from jax_nvfp4._base import meshes
from jax_nvfp4._formats import FORMATS
from jax_nvfp4._weight.decode import unscaled_slab
from jax_nvfp4._weight.weight import QuantizedWeight, global_scale

# 16 MiB as float32. The rest of the promised 64 MB is for what XLA keeps between the steps of decoding.
_SLAB_ELEMENTS = 2**22


def times_transpose(y: jax.Array, w: QuantizedWeight, dtype: np.dtype) -> jax.Array:
    """`y @ dequantize(w).T`, in float32, for a result that will be rounded to `dtype`. No `pre_quant_scale`.

    It decodes the weight a slab at a time.
    """
    k, n = w.shape
    block_n, block_k, _ = FORMATS[w.format].block_shape
    n_blocks, k_blocks = -(-n // block_n), -(-k // block_k)
    blocks_per_slab = _SLAB_ELEMENTS // (block_n * block_k)
    y = y.astype(jnp.float32) * jnp.broadcast_to(global_scale(w), y.shape)
    y = jnp.pad(y, [(0, 0)] * (y.ndim - 1) + [(0, n_blocks * block_n - n)])
    # On a GPU the default is TF32, which is several times as fast and as exact as a 16-bit result can show.
    precision = jax.lax.Precision.HIGHEST if dtype == jnp.float32 else jax.lax.Precision.DEFAULT

    def columns(first_k: int, width: int) -> jax.Array:
        """The result for `width` blocks of K, as a sum over slabs of N. Places and sizes here count blocks."""

        def product(first_n: jax.Array | int, height: int) -> jax.Array:
            slab = unscaled_slab(w, (first_n, first_k), (height, width))
            part = jax.lax.dynamic_slice_in_dim(y, first_n * block_n, height * block_n, axis=-1)
            return jnp.einsum("...n,nk->...k", part, slab, precision=precision)

        height = min(n_blocks, blocks_per_slab // width)
        steps = (n_blocks - 1) // height
        last = product(steps * height, n_blocks - steps * height)  # it may be short, so it is outside the loop
        if not steps:
            return last
        return jax.lax.fori_loop(0, steps, lambda i, total: total + product(i * height, height), last)

    parts = [columns(first, min(blocks_per_slab, k_blocks - first)) for first in range(0, k_blocks, blocks_per_slab)]
    return jnp.concatenate(parts, axis=-1)[..., :k]


def zeros_beside(array: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Float32 zeros. Inside `shard_map` they vary as `array` does, which a loop asks of the start of a sum."""
    return meshes.mark_varying(jnp.zeros(shape, jnp.float32), meshes.varying(array))


def block_size(count: int, most: int) -> int:
    """For the fewest blocks of at most `most`, and the least padding."""
    if jax.export.is_symbolic_dim(count):
        return most
    blocks = -(-count // most)
    return -(-count // blocks)


def in_blocks(array: jax.Array, size: int, padding: int = 0) -> jax.Array:
    """`[sequences, tokens, ...]` as `[blocks, sequences, size, ...]`, for a `scan`."""
    sequences, tokens, *rest = array.shape
    blocks = (tokens + size - 1) // size
    widths = [(0, 0, 0), (0, blocks * size - tokens, 0), *[(0, 0, 0)] * len(rest)]
    padded = jax.lax.pad(array, np.array(padding, array.dtype), widths)
    return padded.reshape(sequences, blocks, size, *rest).swapaxes(0, 1)


def from_blocks(array: jax.Array, tokens: int) -> jax.Array:
    """The inverse of `in_blocks`."""
    blocks, sequences, size, *rest = array.shape
    return jax.lax.slice_in_dim(array.swapaxes(0, 1).reshape(sequences, blocks * size, *rest), 0, tokens, axis=1)
