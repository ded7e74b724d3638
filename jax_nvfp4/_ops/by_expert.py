"""Applies each expert of a stack to the rows that chose it, in plain JAX: the reference, and the backward pass.

A *slot* is one of a token's k choices. The slots are sorted by expert, and a loop takes a tile of one expert's slots
at a time. So only experts that were chosen are decoded, one by one, and the work is linear in the number of slots.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jax_nvfp4._base import meshes
from jax_nvfp4._weight.weight import QuantizedWeight

_SMALLEST_TILE = 4
_LARGEST_TILE = 1024
_SYMBOLIC_TILE = 64


def _tile_rows(slots: int, experts: int) -> int:
    """Twice an expert's share, so that most experts are decoded once."""
    if jax.export.is_symbolic_dim(slots):
        return _SYMBOLIC_TILE
    return min(slots, _LARGEST_TILE, max(_SMALLEST_TILE, 2 * -(-slots // experts)))


def by_expert(
    product: Callable[[jax.Array, QuantizedWeight], jax.Array],
    x: jax.Array,
    w: QuantizedWeight,
    ids: jax.Array,
    width: int,
) -> jax.Array:
    """Float32 `[..., k, width]`: for each slot, `product` of its row of `x` and its expert.

    `x` has a row for each token or for each slot. A negative id gives zeros, and one past the stack gives NaN.
    """
    experts, slots = w.shape[0], ids.size
    flat_ids = ids.reshape(slots)
    unwritten = jnp.broadcast_to(jnp.where(flat_ids < 0, 0, jnp.float32(jnp.nan))[:, None], (slots, width))
    if slots == 0:
        return unwritten.reshape(*ids.shape, width)

    rows = x.reshape(-1, x.shape[-1])
    slots_per_row = ids.shape[-1] if x.ndim == ids.ndim else 1
    keys = jnp.where(flat_ids < 0, experts, flat_ids)  # the slots with no expert sort last
    sorted_ids, sorted_slots = jax.lax.sort_key_val(keys, jnp.arange(slots, dtype=jnp.int32))
    live = (keys < experts).sum(dtype=jnp.int32)
    tile = jnp.arange(_tile_rows(slots, experts), dtype=jnp.int32)

    def next_tile(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        first, out = state
        expert = sorted_ids[first]
        is_its = sorted_ids.at[first + tile].get(mode="fill", fill_value=experts) == expert
        taken = sorted_slots.at[first + tile].get(mode="clip")
        results = product(rows[taken // slots_per_row], jax.tree.map(lambda leaf: leaf[expert], w))
        out = out.at[jnp.where(is_its, taken, slots)].set(results, mode="drop")
        return first + is_its.sum(dtype=jnp.int32), out

    start = meshes.mark_varying(jnp.zeros((), jnp.int32), meshes.varying(ids))
    _, out = jax.lax.while_loop(lambda state: state[0] < live, next_tile, (start, unwritten))
    return out.reshape(*ids.shape, width)
