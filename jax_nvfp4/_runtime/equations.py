"""The kinds of equation in a jaxpr that `chain` can join: steps, steps inside a `shard_map`, and views."""

import concurrent.futures
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, Primitive, primitives

from jax_nvfp4._base import meshes
from jax_nvfp4._runtime.operation import OPERATIONS


class _Unexported(NamedTuple):
    shard_map: Primitive
    mark_varying: Primitive


@functools.cache
def _unexported() -> _Unexported:
    """The primitives that `jax.extend` lacks, taken from a tiny trace."""

    def trace() -> _Unexported:
        mesh = jax.sharding.AbstractMesh((1,), ("axis",), (jax.sharding.AxisType.Explicit,))
        mark = functools.partial(meshes.mark_varying, over=frozenset(mesh.axis_names))
        mapped = jax.shard_map(mark, mesh=mesh, in_specs=jax.P(), out_specs=jax.P("axis"))
        (outer,) = jax.make_jaxpr(mapped)(jax.ShapeDtypeStruct((1,), jnp.float32)).eqns
        (inner,) = outer.params["jaxpr"].eqns
        return _Unexported(shard_map=outer.primitive, mark_varying=inner.primitive)

    # JAX keeps the current mesh and trace by thread, and `shard_map` refuses a mesh other than the caller's.
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(trace).result()


def is_step(equation: JaxprEqn) -> bool:
    """Whether it is one of our operations, and would run its kernels on CUDA."""
    operation = OPERATIONS.get(equation.primitive)
    return operation is not None and operation.uses_kernels(equation.params["call"])


def is_view(equation: Any) -> bool:
    """Whether the result is the operand's own bytes, on every device."""
    if equation.primitive is primitives.reshape_p:
        keeps_order = not equation.params["dimensions"]
    elif equation.primitive is primitives.broadcast_in_dim_p:
        dimensions = list(equation.params["broadcast_dimensions"])
        keeps_order = dimensions == sorted(dimensions)
    else:
        keeps_order = equation.primitive in (primitives.squeeze_p, _unexported().mark_varying)
    if not keeps_order:
        return False
    before, after = equation.invars[0].aval, equation.outvars[0].aval
    return math.prod(before.shape) == math.prod(after.shape) and _flat_splits(before) == _flat_splits(after)


def _flat_splits(aval: Any) -> list[tuple[int, meshes.Axes]]:
    """For each axis that is split: the size of all the axes before it, and the mesh axes. A reshape may keep these."""
    return [(math.prod(aval.shape[:i]), split) for i, split in enumerate(meshes.axes(aval)) if split]


def is_step_per_shard(equation: JaxprEqn) -> bool:
    """Whether it is what an operation becomes on an explicit mesh: a `shard_map` that takes its specs from types."""
    if equation.primitive is not _unexported().shard_map:
        return False
    if not equation.params["check_vma"] or meshes.automatic(equation.params["mesh"]):
        return False
    body = shard_body(equation)
    pairs = zip([*body.invars, *body.outvars], [*equation.invars, *equation.outvars], strict=True)
    return any(map(is_step, body.eqns)) and all(_is_shard_of(inside.aval, outside.aval) for inside, outside in pairs)


def shard_body(equation: JaxprEqn) -> Jaxpr:
    """What a `shard_map` runs, without the `checkpoint` that `meshes.per_shard` puts round a nested one."""
    body = equation.params["jaxpr"]
    if equation.params["mesh"].manual_axes and len(body.eqns) == 1:
        (only,) = body.eqns
        if only.primitive is primitives.remat_p and (only.invars, only.outvars) == (body.invars, body.outvars):
            return only.params["jaxpr"]
    return body


def shard_shape(aval: Any) -> tuple[int, ...]:
    counts = [meshes.count(aval.sharding.mesh, split) for split in meshes.axes(aval)]
    return tuple(size // count for size, count in zip(aval.shape, counts, strict=True))


def _is_shard_of(inside: Any, outside: Any) -> bool:
    varying = outside.manual_axis_type.varying.union(*meshes.axes(outside))
    return (inside.shape, inside.manual_axis_type.varying) == (shard_shape(outside), varying)
