"""Runs an operation on each device's shards. XLA cannot split a custom call: it would gather every operand whole."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from jax_nvfp4._base import checks

AnyMesh = Mesh | AbstractMesh
Axes = tuple[str, ...]
"""The mesh axes that split one axis of an array."""
PARTIAL_SHARD_MAP_GATHERS = jax.__version_info__ < (0, 11, 2)
"""Whether a `shard_map` over some axes of an explicit mesh gathers its operands over the others."""


def refuse_automatic(caller: str, where: str) -> ValueError:
    return ValueError(
        f"{caller}: this call is {where}, where XLA would gather the weight or cache onto every device. Call it "
        "inside jax.shard_map, or under jax.set_mesh with a mesh whose axes are all AxisType.Explicit"
    )


def find(*operands: Any) -> AnyMesh | None:
    """The mesh that a call is on, unless there is none or `shard_map` has already split the operands."""
    arrays = [leaf for leaf in jax.tree.leaves(operands) if isinstance(leaf, jax.Array)]
    mesh = _current_or_first(arrays)
    if automatic(mesh):
        return mesh
    if mesh.manual_axes:  # a `shard_map` over some of the axes may leave operands split over the others
        return mesh if any(split for array in arrays for split in axes(array)) else None
    return mesh if _of_type(mesh, AxisType.Explicit) else None


def _current_or_first(arrays: list[jax.Array]) -> AnyMesh:
    """The current mesh, or else that of the first array that has one, or else an empty one."""
    mesh: AnyMesh = jax.sharding.get_abstract_mesh()
    for array in arrays:
        if mesh.empty:
            mesh = getattr(sharding_of(array), "mesh", mesh)
    return mesh


def sharding_of(array: Any) -> Any:
    """Where an array is, or under a trace what its type says of that. Host data has `None`."""
    return jax.typeof(array).sharding if isinstance(array, jax.core.Tracer) else getattr(array, "sharding", None)


def _of_type(mesh: AnyMesh, *kinds: AxisType) -> Axes:
    return tuple(name for name, kind in zip(mesh.axis_names, mesh.axis_types or (), strict=True) if kind in kinds)


def automatic(mesh: AnyMesh) -> Axes:
    """The axes over which an array may be split without its type saying so."""
    return tuple(name for name in _of_type(mesh, AxisType.Auto) if mesh.shape[name] > 1)


def explicit(caller: str, *operands: Any) -> AnyMesh | None:
    """`find`, for an operation that must know how its operands are split."""
    mesh = find(*operands)
    if mesh is not None and automatic(mesh):
        raise refuse_automatic(caller, f"on a mesh with the automatic axes {automatic(mesh)}")
    return mesh


def entries(spec: PartitionSpec, ndim: int) -> list[Axes]:
    """How `spec` splits each of `ndim` axes."""
    splits = [tuple(jax.tree.leaves(entry)) for entry in spec]  # an entry is None, a name, or a tuple of names
    return splits + [()] * (ndim - len(splits))


def axes(array: Any) -> list[Axes]:
    """How each axis of an array, abstract or not, is split."""
    aval = array if isinstance(array, jax.core.ShapedArray) else jax.typeof(array)
    return entries(aval.sharding.spec, aval.ndim)


def varying(array: jax.Array) -> frozenset[Any]:
    """Inside `shard_map`, the axes over which its type says that it may differ from device to device."""
    return jax.typeof(array).manual_axis_type.varying


def mark_varying(array: jax.Array, over: frozenset[Any]) -> jax.Array:
    missing = tuple(sorted(over - varying(array), key=str))
    return jax.lax.pcast(array, missing, to="varying") if missing else array


def row_axes(array: jax.Array, trailing: int, taken: Axes) -> list[Axes]:
    """How rows can stay split: over any mesh axis that the weight or the cache has not `taken`."""
    return [tuple(name for name in entry if name not in taken) for entry in axes(array)[: array.ndim - trailing]]


def spec(*splits: Axes) -> PartitionSpec:
    return PartitionSpec(*(entry or None for entry in splits))


def count(mesh: AnyMesh, split: Axes) -> int:
    """How many shards `split` makes."""
    return math.prod(mesh.shape[name] for name in split)


def check_split(what: str, size: int, count: int, block: int = 1) -> None:
    """Refuses `count` shards that are not equal and in whole blocks, and names the counts and sizes that work."""
    if size % (count * block) == 0:
        return
    blocks, step = size // block, count * block
    counts = [str(devices) for devices in range(1, min(blocks, 1024) + 1) if blocks % devices == 0]
    below = size - size % step
    nearest = [str(near) for near in (below, below + step) if near]
    fault = f"cuts a block of {block} inputs" if block > 1 else "is not even"
    raise ValueError(
        f"{what} is {size}, and a split over {count} devices {fault}; split it over {checks.one_of(counts)} "
        f"devices, or make it a multiple of {step}, such as {checks.one_of(nearest)}"
    )


def place(leaf: jax.Array, sharding: NamedSharding) -> jax.Array:
    """`jax.device_put`, which also works under a trace, and for data that each of several processes has whole."""
    if isinstance(leaf, jax.core.Tracer):
        if automatic(sharding.mesh):
            return jax.lax.with_sharding_constraint(leaf, sharding)
        return jax.reshard(leaf, sharding)
    if sharding.is_fully_addressable or not getattr(leaf, "is_fully_addressable", True):
        return jax.device_put(leaf, sharding)
    host = np.asarray(leaf)  # `device_put` would send it all to every process, to compare the copies
    return jax.make_array_from_callback(host.shape, sharding, lambda index: host[index])


def named_sharding(what: str, sharding: object) -> NamedSharding:
    """An argument that is a `NamedSharding`, or a spec for the current mesh."""
    if isinstance(sharding, NamedSharding):
        return sharding
    if not isinstance(sharding, PartitionSpec):
        raise TypeError(f"{what} is a {type(sharding).__name__}; it must be a NamedSharding or a PartitionSpec")
    if jax.sharding.get_abstract_mesh().empty:
        raise ValueError(f"{what} is {sharding}, but no mesh is set; use jax.set_mesh, or pass a NamedSharding")
    try:
        return NamedSharding(jax.sharding.get_mesh(), sharding)
    except ValueError:  # under `jit` the devices are not known
        return NamedSharding(jax.sharding.get_abstract_mesh(), sharding)


def moved(mesh: AnyMesh, array: jax.Array, target: PartitionSpec) -> jax.Array:
    if axes(array) == entries(target, array.ndim):
        return array
    return jax.reshard(array, NamedSharding(mesh, target))


@dataclasses.dataclass(frozen=True)
class Placed:
    """An operand of `per_shard`."""

    tree: Any
    specs: Any
    """A `PartitionSpec` for the whole tree, or a tree of them."""
    bulky: bool = False
    """Whether it is too large to gather, as a weight or a cache is."""


def _refuse_gathered_on_entry(mesh: AnyMesh, bulky: Any) -> None:
    if not PARTIAL_SHARD_MAP_GATHERS or count(mesh, tuple(mesh.manual_axes)) == 1:
        return
    for array in jax.tree.leaves(bulky):
        if any(count(mesh, split) > 1 for split in axes(array)):
            raise ValueError(
                f"a weight or cache, {jax.typeof(array)}, is split over a mesh axis that an enclosing shard_map or "
                f"vmap leaves out, and jax {jax.__version__} would gather it. Use one shard_map over the whole mesh, "
                "or jax 0.11.2 or later"
            )


def _has_free_axis(mesh: AnyMesh) -> bool:
    """Whether `shard_map` has an axis left to map over. From jax 0.12 it refuses when a `vmap` has taken them all.

    JAX does not say which axes a `vmap` has taken, so this tries an empty `shard_map`.
    """
    try:
        jax.make_jaxpr(jax.shard_map(lambda: (), mesh=mesh, in_specs=(), out_specs=()))()
    except ValueError:
        return False
    return True


def per_shard(mesh: AnyMesh, function: Callable[..., Any], out_specs: Any, /, **operands: Placed) -> Any:
    """Reshards each operand that is not `None` to its specs, and calls `function` with their shards, by name."""
    given = {name: operand for name, operand in operands.items() if operand.tree is not None}
    _refuse_gathered_on_entry(mesh, [operand.tree for operand in given.values() if operand.bulky])
    specs = {name: operand.specs for name, operand in given.items()}
    trees = {name: operand.tree for name, operand in given.items()}
    trees = jax.tree.map(functools.partial(moved, mesh), trees, jax.tree.broadcast(specs, trees))

    def body(shards: dict[str, Any]) -> Any:
        return function(**shards)

    # JAX cannot lower what `grad` saves inside nested `shard_map`s, unless that is only their operands.
    saved = jax.checkpoint(body, prevent_cse=False) if mesh.manual_axes else body
    try:
        return jax.shard_map(saved, mesh=mesh, in_specs=(specs,), out_specs=out_specs)(trees)
    except ValueError:
        if _has_free_axis(mesh):
            raise
    return body(trees)  # which the batching rule then runs on each shard
