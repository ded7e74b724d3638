"""The cache on the device: an entry for each layer, whose arrays have a row for each block of that layer's pool."""

import collections
import functools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jax_nvfp4.models._engine.plan import STATES
from jax_nvfp4.models._mesh import placement
from jax_nvfp4.models._network import Network
from jax_nvfp4.models._pages import NO_WINDOW
from jax_nvfp4.models._weights import DeltaHeads, Heads

_FREE_IF_UNKNOWN = 16 * 2**30  # bytes, on a device that does not say, such as a CPU


class Entry(NamedTuple):
    pool: int
    block: Any  # the shapes of its arrays, if the pool had one block


def entries(network: Network, mixers: Iterable[Heads | DeltaHeads]) -> list[Entry]:
    return [
        Entry(STATES if isinstance(heads, DeltaHeads) else heads.window or NO_WINDOW, network.cache_block(heads))
        for heads in mixers
    ]


def block_bytes(layout: list[Entry]) -> dict[int, int]:
    """On one device, by pool. Recurrent states are found by way of pages, so they bring a pool of those in any case."""
    totals: dict[int, int] = collections.defaultdict(int)
    for pool, block in layout:
        for leaf in jax.tree.leaves(block):
            shape = leaf.shape if leaf.sharding is None else leaf.sharding.shard_shape(leaf.shape)
            totals[pool] += math.prod(shape) * leaf.dtype.itemsize
    return {NO_WINDOW: 0} | totals if STATES in totals else dict(totals)


def free_bytes(mesh: Mesh | None) -> int:
    """On a mesh the fullest device decides, in every process: each runs a scheduler, and they must all plan alike."""
    if mesh is None:
        return _free_bytes(jax.local_devices()[0])
    return 2**20 * placement.least(mesh, lambda device: _free_bytes(device) // 2**20)


def _free_bytes(device: jax.Device) -> int:
    counters = device.memory_stats() or {}
    return counters["bytes_limit"] - counters["bytes_in_use"] if counters.get("bytes_limit") else _FREE_IF_UNKNOWN


def create(layout: list[Entry], sizes: Mapping[int, int]) -> list[Any]:
    """A pool that is still empty gets one block, since XLA cannot take an empty array into a `shard_map`."""
    shapes = [
        jax.tree.map(lambda leaf, pool=pool: leaf.update(shape=(max(sizes[pool], 1), *leaf.shape[1:])), block)
        for pool, block in layout
    ]
    leaves, structure = jax.tree.flatten(shapes)
    return jax.tree.unflatten(structure, _zeros(tuple(leaves), _mesh_of(leaves)))


@functools.partial(jax.jit, static_argnames=("shapes", "mesh"))
def _zeros(shapes: tuple[jax.ShapeDtypeStruct, ...], mesh: Mesh | None) -> list[jax.Array]:
    if mesh is None:
        return [jnp.zeros(leaf.shape, leaf.dtype) for leaf in shapes]
    shardings = [leaf.sharding or NamedSharding(mesh, PartitionSpec()) for leaf in shapes]
    own = [(sharding.shard_shape(leaf.shape), leaf.dtype) for leaf, sharding in zip(shapes, shardings, strict=True)]
    specs = [sharding.spec for sharding in shardings]
    return jax.shard_map(lambda: [jnp.zeros(*leaf) for leaf in own], mesh=mesh, in_specs=(), out_specs=specs)()


def grow(cache: list[Any], layout: list[Entry], sizes: Mapping[int, int]) -> None:
    """In place and a layer at a time, so that an old array's memory can serve the next new one."""
    mesh = _mesh_of([entry.block for entry in layout])
    for i, entry in enumerate(layout):
        if len(jax.tree.leaves(cache[i])[0]) < sizes[entry.pool]:
            [cache[i]] = jax.block_until_ready(_padded([cache[i]], sizes[entry.pool], mesh))


@functools.partial(jax.jit, static_argnames=("size", "mesh"))
def _padded(entries: list[Any], size: int, mesh: Mesh | None) -> list[Any]:
    return _each_array(lambda leaf: jnp.pad(leaf, [(0, size - len(leaf))] + [(0, 0)] * (leaf.ndim - 1)), entries, mesh)


@functools.partial(jax.jit, donate_argnames="entries", static_argnames="mesh")
def copy_blocks(entries: list[Any], sources: jax.Array, targets: jax.Array, mesh: Mesh | None = None) -> list[Any]:
    """Within each array of one pool's entries. A negative target is padding."""

    def copy(leaf: jax.Array, sources: jax.Array, targets: jax.Array) -> jax.Array:
        blocks = jnp.take(leaf, sources, axis=0, mode="clip")
        return leaf.at[targets].set(blocks, mode="drop", wrap_negative_indices=False)

    return _each_array(copy, entries, mesh, sources, targets)


def _each_array(function: Callable[..., jax.Array], entries: list[Any], mesh: Mesh | None, *others: Any) -> list[Any]:
    """`function(array, *others)` for each of the entries' arrays. On a mesh, each device does its own."""

    def on_device(entries: list[Any], others: Any) -> list[Any]:
        return jax.tree.map(lambda leaf: function(leaf, *others), entries)

    if mesh is None:
        return on_device(entries, others)
    specs = [placement.cache_specs(mesh, entry) for entry in entries]
    return jax.shard_map(on_device, mesh=mesh, in_specs=(specs, PartitionSpec()), out_specs=specs)(entries, others)


def _mesh_of(shapes: Any) -> Mesh | None:
    """The model's entries come first. A drafter's may have no sharding, and is then replicated."""
    sharding = jax.tree.leaves(shapes)[0].sharding
    return None if sharding is None else sharding.mesh
