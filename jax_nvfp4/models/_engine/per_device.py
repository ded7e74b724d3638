"""`per_device`: runs a program on each device of a model's mesh, with that device's part of the weights and cache."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
from jax.sharding import Mesh, PartitionSpec

from jax_nvfp4.models._mesh import placement
from jax_nvfp4.models._network import Flat

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def per_device(program: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Goes under `jit`. For a model without a mesh it changes nothing.

    The program's first argument starts with the model's `Flat` weights. If it takes a `cache`, that is its second
    result. All else is replicated. With one `shard_map` round everything, XLA has nothing to partition or to gather.
    """

    @functools.wraps(program)
    def mapped(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Any:
        arguments = inspect.signature(program).bind(*args, **kwargs).arguments
        split = jax.tree.leaves(next(iter(arguments.values())), is_leaf=_is_weights)[0].tree().split
        return program(*args, **kwargs) if split is None else _on_mesh(split.mesh, program, arguments)

    return mapped


def _is_weights(node: Any) -> bool:
    return isinstance(node, Flat)


def _on_mesh(mesh: Mesh, program: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    def has_arrays(tree: Any) -> bool:
        return any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(tree))

    def spec(node: Any) -> Any:
        if _is_weights(node):
            return jax.tree.map(functools.partial(placement.weight_spec, mesh), node)
        return PartitionSpec()

    traced = {name: value for name, value in arguments.items() if has_arrays(value)}  # the others are static
    specs = jax.tree.map(spec, traced, is_leaf=_is_weights)
    if has_cache := "cache" in traced:
        specs["cache"] = [placement.cache_specs(mesh, entry) for entry in traced["cache"]]

    def on_device(own: dict[str, Any]) -> tuple[Any, Any]:
        results = program(**arguments | own)
        return ((results[0], *results[2:]), results[1]) if has_cache else (results, None)

    # JAX's check cannot tell that a gathered value is the same on every device.
    out_specs = PartitionSpec(), specs.get("cache")
    results, cache = jax.shard_map(on_device, mesh=mesh, in_specs=(specs,), out_specs=out_specs, check_vma=False)(
        traced
    )
    return (results[0], cache, *results[1:]) if has_cache else results
