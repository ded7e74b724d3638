"""The cache on the device: an entry for each layer, whose arrays have a row for each block of that layer's pool."""

import collections
import functools
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_nvfp4.models._engine.plan import STATES
from jax_nvfp4.models._network import Network
from jax_nvfp4.models._pages import NO_WINDOW
from jax_nvfp4.models._weights import DeltaHeads, Heads

# Of the device's free memory, what pools may grow to. While one doubles, it takes one and a half times its new size.
_SHARE = 0.6
_FREE_ON_A_CPU = 8 * 2**30  # which does not say


class Entry(NamedTuple):
    pool: int
    block: Any  # the shapes of its arrays, if the pool had one block


def entries(network: Network, mixers: Iterable[Heads | DeltaHeads]) -> list[Entry]:
    return [
        Entry(STATES if isinstance(heads, DeltaHeads) else heads.window or NO_WINDOW, network.cache_block(heads))
        for heads in mixers
    ]


def block_bytes(layout: list[Entry]) -> dict[int, int]:
    """By pool. Recurrent states are found by way of pages, so they bring a pool of those, even if no layer uses it."""
    totals: dict[int, int] = collections.defaultdict(int)
    for pool, block in layout:
        totals[pool] += sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(block))
    return {NO_WINDOW: 0} | totals if STATES in totals else dict(totals)


def budget() -> int:
    """The bytes that a cache may take without being asked to."""
    counters = jax.local_devices()[0].memory_stats()
    return int(_SHARE * (counters["bytes_limit"] - counters["bytes_in_use"] if counters else _FREE_ON_A_CPU))


def create(layout: list[Entry], sizes: Mapping[int, int]) -> list[Any]:
    shapes = [
        jax.tree.map(lambda leaf, pool=pool: leaf.update(shape=(sizes[pool], *leaf.shape[1:])), block)
        for pool, block in layout
    ]
    leaves, structure = jax.tree.flatten(shapes)
    return jax.tree.unflatten(structure, _zeros(tuple(leaves)))


@functools.partial(jax.jit, static_argnames="shapes")
def _zeros(shapes: tuple[jax.ShapeDtypeStruct, ...]) -> list[jax.Array]:
    return [jnp.zeros(leaf.shape, leaf.dtype) for leaf in shapes]


def grow(cache: list[Any], layout: list[Entry], sizes: Mapping[int, int]) -> None:
    """In place and a layer at a time, so that an old array's memory can serve the next new one."""
    for i, entry in enumerate(layout):
        if len(jax.tree.leaves(cache[i])[0]) < sizes[entry.pool]:
            cache[i] = jax.block_until_ready(_padded(cache[i], sizes[entry.pool]))


@functools.partial(jax.jit, static_argnames="size")
def _padded(entry: Any, size: int) -> Any:
    return jax.tree.map(lambda leaf: jnp.pad(leaf, [(0, size - len(leaf))] + [(0, 0)] * (leaf.ndim - 1)), entry)


@functools.partial(jax.jit, donate_argnames="entries")
def copy_blocks(entries: list[Any], sources: jax.Array, targets: jax.Array) -> list[Any]:
    """Within each array of one pool's entries. A negative target is padding."""

    def copy(leaf: jax.Array) -> jax.Array:
        blocks = jnp.take(leaf, sources, axis=0, mode="clip")
        return leaf.at[targets].set(blocks, mode="drop", wrap_negative_indices=False)

    return jax.tree.map(copy, entries)
