"""What the backward passes share: the product with a weight's transpose, and loops over blocks. XLA runs them all."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_nvfp4._base import meshes
from jax_nvfp4._formats import FORMATS
from jax_nvfp4._weight.decode import unscaled_slab
from jax_nvfp4._weight.weight import QuantizedWeight, global_scale

# 16 MiB as float32. The rest of the promised 64 MB is for what XLA keeps between the steps of decoding.
_SLAB_ELEMENTS = 2**22


def _slab_elements(y: jax.Array, k: int) -> int:
    """With many rows, twice as many as the product's operand and result have: each slab costs a copy and a sum."""
    rows = math.prod(y.shape[:-1])
    return _SLAB_ELEMENTS if jax.export.is_symbolic_dim(rows) else max(_SLAB_ELEMENTS, 2 * rows * (y.shape[-1] + k))


def times_transpose(y: jax.Array, w: QuantizedWeight, dtype: np.dtype) -> jax.Array:
    """`y @ dequantize(w).T`, in float32, for a result that will be rounded to `dtype`. No `pre_quant_scale`.

    It decodes the weight a slab at a time. For a bfloat16 result, both factors are rounded to that.
    """
    k, n = w.shape
    block_n, block_k, _ = FORMATS[w.format].block_shape
    n_blocks, k_blocks = -(-n // block_n), -(-k // block_k)
    blocks_per_slab = _slab_elements(y, k) // (block_n * block_k)
    factors = jnp.bfloat16 if dtype == jnp.bfloat16 else jnp.float32
    # On a GPU the default for float32 is TF32, which is several times as fast and as exact as float16 can show.
    precision = jax.lax.Precision.HIGHEST if dtype == jnp.float32 else jax.lax.Precision.DEFAULT
    y = jnp.pad(y.astype(factors), [(0, 0)] * (y.ndim - 1) + [(0, n_blocks * block_n - n)])
    y, w = jax.lax.optimization_barrier((y, w))  # or XLA might decode many weights before their turn
    scales = jnp.pad(jnp.broadcast_to(global_scale(w), (n,)), (0, n_blocks * block_n - n))

    def columns(first_k: int, width: int) -> jax.Array:
        """The result for `width` blocks of K, as a sum over slabs of N. Places and sizes here count blocks."""

        def product(first_n: jax.Array | int, height: int, result: DTypeLike = jnp.float32) -> jax.Array:
            part, scale = (
                jax.lax.dynamic_slice_in_dim(array, first_n * block_n, height * block_n, axis=-1)
                for array in (y, scales)
            )
            slab = (unscaled_slab(w, (first_n, first_k), (height, width)) * scale[:, None]).astype(factors)
            return jnp.einsum("...n,nk->...k", part, slab, precision=precision, preferred_element_type=result)

        height = min(n_blocks, blocks_per_slab // width)
        steps = (n_blocks - 1) // height
        if not steps:  # A GPU rounds as it stores. Asked for bfloat16, the CPU may also add in that.
            return jax.lax.platform_dependent(
                cuda=lambda: product(0, n_blocks, factors).astype(jnp.float32), default=lambda: product(0, n_blocks)
            )
        last = product(steps * height, n_blocks - steps * height)  # it may be short, so it is outside the loop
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
