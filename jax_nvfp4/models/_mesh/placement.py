"""Puts weights on the default device, or their parts on a mesh.

An array over the mesh is only the devices' own arrays laid end to end: a weight's along the first axis, and a cache's
along that of the heads. That holds for what every device has whole too, such as a norm. So such an array has a meaning
only inside `shard_map`, where it is the device's own again. Scalars are the same everywhere.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jax_nvfp4 import DeltaState
from jax_nvfp4._base import meshes
from jax_nvfp4.models._mesh.parts import Share

Tree = TypeVar("Tree")


def check_mesh(mesh: object) -> None:
    if mesh is None:
        return
    if not isinstance(mesh, Mesh) or mesh.empty:
        raise TypeError(f"load: mesh is {mesh!r:.80}; it must be a Mesh of devices, as from jax.make_mesh, or None")
    if not mesh.local_devices:
        raise ValueError(
            f"load: mesh has no device of this process, number {jax.process_index()}; "
            "load the model only in the processes that the mesh spans"
        )


@contextlib.contextmanager
def reading_for(mesh: Mesh | None) -> Iterator[None]:
    """Tensors are packed on one device, whatever mesh the caller has set."""
    with jax.set_mesh(None), jax.default_device(mesh.local_devices[0]) if mesh else contextlib.nullcontext():
        yield


def place(mesh: Mesh | None, make: Callable[[], Tree], part: Callable[[Tree, Share], Tree] | None = None) -> Tree:
    """Gives each device of this process its `part` of what `make` returns, or else all of it.

    The way is through the host, so that all that went into the result is freed first. Left among the holes of its
    temporaries, a weight would take over a tenth more of the GPU's memory than its size.
    """
    whole = jax.device_get(make())
    if mesh is None:
        return jax.device_put(whole)
    ranks = {device: rank for rank, device in enumerate(mesh.devices.flat)}
    shares = [Share(ranks[device], mesh.size) for device in mesh.local_devices]
    parts = [jax.device_get(part(whole, share)) if part else whole for share in shares]

    def join(*own: jax.Array) -> jax.Array:
        sharding = NamedSharding(mesh, weight_spec(mesh, own[0]))
        return jax.make_array_from_single_device_arrays(_whole_shape(own[0].shape, sharding), sharding, list(own))

    return jax.tree.map(join, *map(jax.device_put, parts, mesh.local_devices))


def copy_to(mesh: Mesh, tree: Tree) -> Tree:
    """Gives every device all of it, an array at a time. Tied weights stay one array."""
    distinct = {id(leaf): leaf for leaf in jax.tree.leaves(tree)}
    copies = {key: place(mesh, lambda leaf=leaf: leaf) for key, leaf in distinct.items()}  # type: ignore[misc]
    return jax.tree.map(lambda leaf: copies[id(leaf)], tree)


def replicate(mesh: Mesh, tree: Tree) -> Tree:
    """For the programs' other inputs, which keep their shapes."""
    return jax.tree.map(lambda leaf: meshes.place(leaf, NamedSharding(mesh, PartitionSpec())), tree)


def least(mesh: Mesh, measure: Callable[[jax.Device], int]) -> int:
    """Of a number that fits int32, over all of the mesh's devices. Every process must call this, and gets the same."""
    if not mesh.is_multi_process:
        return min(map(measure, mesh.local_devices))
    own = [jax.device_put(np.array([measure(device)], np.int32), device) for device in mesh.local_devices]
    sharding = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
    return int(_least(jax.make_array_from_single_device_arrays((mesh.size,), sharding, own), mesh))


@functools.partial(jax.jit, static_argnames="mesh")
def _least(numbers: jax.Array, mesh: Mesh) -> jax.Array:
    def on_device(own: jax.Array) -> jax.Array:
        return jax.lax.pmin(own[0], mesh.axis_names)

    return jax.shard_map(on_device, mesh=mesh, in_specs=PartitionSpec(mesh.axis_names), out_specs=PartitionSpec())(
        numbers
    )


def weight_spec(mesh: Mesh, leaf: jax.Array) -> PartitionSpec:
    return PartitionSpec(mesh.axis_names) if leaf.ndim else PartitionSpec()


def cache_specs(mesh: Mesh, entry: Any) -> Any:
    """For one layer's entry. One that has no heads, as a drafter's may, is replicated."""
    axes = mesh.axis_names
    if isinstance(entry, DeltaState):
        specs = [PartitionSpec(None, axes), PartitionSpec(None, None, axes)]
        return jax.tree.unflatten(jax.tree.structure(entry), specs)
    return (PartitionSpec(None, None, axes),) * 2 if isinstance(entry, tuple) else PartitionSpec()


def cache_shapes(mesh: Mesh, own: Any) -> Any:
    """The shapes and shardings of a layer's entry, from the shapes that it has on one device."""

    def over_mesh(leaf: jax.ShapeDtypeStruct, spec: PartitionSpec) -> jax.ShapeDtypeStruct:
        sharding = NamedSharding(mesh, spec)
        return jax.ShapeDtypeStruct(_whole_shape(leaf.shape, sharding), leaf.dtype, sharding=sharding)

    return jax.tree.map(over_mesh, own, cache_specs(mesh, own))


def _whole_shape(own: tuple[int, ...], sharding: NamedSharding) -> tuple[int, ...]:
    splits = meshes.entries(sharding.spec, len(own))
    return tuple(size * meshes.count(sharding.mesh, split) for size, split in zip(own, splits, strict=True))
