"""What the devices exchange in the forward pass. These run inside `shard_map`, and give every device the same result.

There is no all-reduce here. Its order of addition can depend on the size of the message and on a number's place in it,
and so a token's bits would depend on its batch. These collectives only move numbers.
"""

import functools

import jax
import jax.numpy as jnp

from jax_nvfp4 import QuantizedWeight, embed
from jax_nvfp4.models._weights import Split

# Up to this size, the parts of a sum go whole to every device, in one collective. It is an estimate of what NVLink
# moves in the time that a second collective would take to start.
_MOST_GATHERED_BYTES = 4 * 2**20


def add_up(split: Split, part: jax.Array) -> jax.Array:
    """The sum of the devices' parts, added in the order of the devices, whatever its size."""
    axes, count = split.mesh.axis_names, split.mesh.size
    if count <= 2 or count * part.size * part.dtype.itemsize <= _MOST_GATHERED_BYTES:
        return _in_order(jax.lax.all_gather(part, axes))
    # Each device adds up one slice, which moves as many bytes as a ring all-reduce.
    slices = jnp.pad(part.ravel(), (0, -part.size % count)).reshape(count, -1)
    own = _in_order(jax.lax.all_to_all(slices, axes, split_axis=0, concat_axis=0))
    return jax.lax.all_gather(own, axes, tiled=True)[: part.size].reshape(part.shape)


def _in_order(parts: jax.Array) -> jax.Array:
    return functools.reduce(jnp.add, jnp.unstack(parts))


def look_up(split: Split, table: QuantizedWeight, tokens: jax.Array) -> jax.Array:
    """Float32 embeddings. A device gives those of its own run of the vocabulary, and zeros for the other tokens."""
    held = table.shape[1]
    own = tokens - held * jax.lax.axis_index(split.mesh.axis_names)
    is_here = (own >= 0) & (own < held)
    return add_up(split, jnp.where(is_here[..., None], embed(table, own, dtype=jnp.float32), 0))


def all_logits(split: Split, own: jax.Array) -> jax.Array:
    """From those of each device's run of the vocabulary, whose last has padding."""
    return jax.lax.all_gather(own, split.mesh.axis_names, axis=own.ndim - 1, tiled=True)[..., : split.vocabulary]
