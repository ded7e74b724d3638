"""Runs an operation on each device's shards. XLA cannot split a custom call: it would gather every operand whole."""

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
    mesh: AnyMesh = jax.sharding.get_abstract_mesh()
    arrays = [leaf for leaf in jax.tree.leaves(operands) if isinstance(leaf, jax.Array)]
    for array in arrays:
        if mesh.empty:
            sharding = jax.typeof(array).sharding if isinstance(array, jax.core.Tracer) else array.sharding
            mesh = getattr(sharding, "mesh", mesh)
    if mesh.manual_axes:
        return mesh if automatic(mesh) or any(split for array in arrays for split in axes(array)) else None
    return mesh if automatic(mesh) or _of_type(mesh, AxisType.Explicit) else None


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
    named = [() if entry is None else entry if isinstance(entry, tuple) else (entry,) for entry in spec]
    return named + [()] * (ndim - len(named))


def axes(array: Any) -> list[Axes]:
    """How each axis of an array, abstract or not, is split."""
    aval = array if isinstance(array, jax.core.ShapedArray) else jax.typeof(array)
    return entries(aval.sharding.spec, aval.ndim)


def row_axes(array: jax.Array, trailing: int, taken: Axes) -> list[Axes]:
    """How rows can stay split: over any mesh axis that the weight or the cache has not `taken`."""
    return [tuple(name for name in entry if name not in taken) for entry in axes(array)[: array.ndim - trailing]]


def spec(*splits: Axes) -> PartitionSpec:
    return PartitionSpec(*(entry or None for entry in splits))


def count(mesh: AnyMesh, split: Axes) -> int:
    return math.prod(mesh.shape[name] for name in split)


def check_split(what: str, size: int, count: int, block: int = 1) -> None:
    if size % (count * block) == 0:
        return
    blocks, step = size // block, count * block
    counts = [str(i) for i in range(1, min(blocks, 1024) + 1) if blocks % i == 0]
    nearest = [str(near) for near in (size - size % step, size + -size % step) if near]
    fault = f"cuts a block of {block} inputs" if block > 1 else "is not even"
    raise ValueError(
        f"{what} is {size}, and a split over {count} devices {fault}; split it over {checks.one_of(counts)} "
        f"devices, or make it a multiple of {step}, such as {checks.one_of(nearest)}"
    )


def place(leaf: jax.Array, sharding: NamedSharding) -> jax.Array:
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


def _refuse_gathered_on_entry(mesh: AnyMesh, operands: Any) -> None:
    if not PARTIAL_SHARD_MAP_GATHERS or count(mesh, tuple(mesh.manual_axes)) == 1:
        return
    for path, array in jax.tree.leaves_with_path(operands):
        name = jax.tree_util.keystr(path[-1:], simple=True)
        if ("packed" in name or name in ("k", "a")) and any(count(mesh, split) > 1 for split in axes(array)):
            raise ValueError(
                f"a weight or cache, {jax.typeof(array)}, is split over a mesh axis that an enclosing shard_map or "
                f"vmap leaves out, and jax {jax.__version__} would gather it. Use one shard_map over the whole mesh, "
                "or jax 0.11.2 or later"
            )


def per_shard(mesh: AnyMesh, function: Callable[..., Any], out_specs: Any, **operands: tuple[Any, Any]) -> Any:
    """Calls `function` on the shards of each `name=(pytree, its specs)` whose pytree is not `None`."""
    given = {name: value for name, (value, _) in operands.items() if value is not None}
    specs = {name: operands[name][1] for name in given}
    _refuse_gathered_on_entry(mesh, given)
    given = jax.tree.map(
        lambda target, tree: jax.tree.map(lambda array: moved(mesh, array, target), tree), specs, given
    )

    def body(shards: dict[str, Any]) -> Any:
        return function(**shards)

    # JAX cannot lower what `grad` saves inside nested `shard_map`s, unless that is only their operands.
    saved = jax.checkpoint(body, prevent_cse=False) if mesh.manual_axes else body
    try:
        return jax.shard_map(saved, mesh=mesh, in_specs=(specs,), out_specs=out_specs)(given)
    except ValueError as error:  # from jax 0.12, and the only public sign that `vmap` has taken every axis
        if "at least one mesh axis" not in str(error):
            raise
    return body(given)  # which the batching rule then runs on each shard
