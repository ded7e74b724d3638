"""`chain`: consecutive operations in one custom call, so that each kernel starts while the last one ends.

The function is traced, and then replayed with its operations gathered into *runs*. A run becomes one primitive.
Everything else, collectives and effects included, is replayed as it was, so JAX transforms it as it always does.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, jaxpr_as_fun

from jax_nvfp4._base import meshes
from jax_nvfp4._runtime import primitive
from jax_nvfp4._runtime.custom_call import CustomCalls, Pending, Value

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def _variables(atoms: Sequence[Any]) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]


def _constant(literal: Any) -> jax.Array:
    return jnp.asarray(literal.val, None if literal.aval.weak_type else literal.aval.dtype)


def _read(values: dict[Any, Any], atoms: Sequence[Any]) -> list[Any]:
    return [_constant(atom) if isinstance(atom, Literal) else values[atom] for atom in atoms]


def _plainly(*operands: jax.Array, body: ClosedJaxpr) -> list[jax.Array]:
    return jaxpr_as_fun(body)(*operands)


def _on_cuda(*operands: jax.Array, body: ClosedJaxpr) -> list[jax.Array]:
    calls = CustomCalls()
    values: dict[Any, Value] = dict(zip(body.jaxpr.invars, operands, strict=True))
    for equation in body.jaxpr.eqns:
        inputs, params = _read(values, equation.invars), equation.params
        if operation := primitive.OPERATIONS.get(equation.primitive):
            outputs = operation.add_step(calls, params["spec"], dict(zip(params["names"], inputs, strict=True)))
        else:
            assert isinstance(inputs[0], Pending)
            outputs = [dataclasses.replace(inputs[0], shape=equation.outvars[0].aval.shape)]
        values.update(zip(equation.outvars, outputs, strict=True))
    return [calls.array(value) for value in _read(values, body.jaxpr.outvars)]


def _reached(body: ClosedJaxpr, marked: Sequence[bool]) -> list[bool]:
    """Which results depend on the marked operands."""
    reached = {variable for variable, mark in zip(body.jaxpr.invars, marked, strict=True) if mark}
    for equation in body.jaxpr.eqns:
        if reached.intersection(_variables(equation.invars)):
            reached.update(equation.outvars)
    return [variable in reached for variable in body.jaxpr.outvars]


def _batch(
    operands: Sequence[jax.Array], axes: Sequence[int | None], *, body: ClosedJaxpr
) -> tuple[list[jax.Array], list[int | None]]:
    out_axes = [0 if mark else None for mark in _reached(body, [axis is not None for axis in axes])]
    return chain(jax.vmap(jaxpr_as_fun(body), tuple(axes), out_axes))(*operands), out_axes


_chain_p = primitive.declare(
    "chain",
    abstract=lambda *_, body: body.out_avals,
    on_cuda=_on_cuda,
    elsewhere=_plainly,
    batch=_batch,
    jvp=lambda operands, tangents, body: primitive.jvp_of(
        jaxpr_as_fun(body), functools.partial(_reached, body), operands, tangents
    ),
    transpose=lambda cotangents, *operands, body: primitive.transpose_of(jaxpr_as_fun(body), cotangents, operands),
)


def _is_step(equation: JaxprEqn) -> bool:
    operation = primitive.OPERATIONS.get(equation.primitive)
    return bool(operation and operation.launch and equation.params["implementation"] != "xla")


def _splits(aval: Any) -> list[tuple[int, meshes.Axes]]:
    """Where in the flattened array the splits fall."""
    return [(math.prod(aval.shape[:i]), split) for i, split in enumerate(meshes.axes(aval)) if split]


def _is_view(equation: Any) -> bool:
    """Whether the result is the operand's own bytes, on every device."""
    name, params = equation.primitive.name, equation.params
    if name not in ("reshape", "squeeze", "broadcast_in_dim", "pvary") or (name == "reshape" and params["dimensions"]):
        return False
    before, after = equation.invars[0].aval, equation.outvars[0].aval
    order = list(params.get("broadcast_dimensions", ()))
    same_size = math.prod(before.shape) == math.prod(after.shape)
    return same_size and order == sorted(order) and _splits(before) == _splits(after)


def _shard_shape(aval: Any) -> tuple[int, ...]:
    counts = [meshes.count(aval.sharding.mesh, split) for split in meshes.axes(aval)]
    return tuple(size // count for size, count in zip(aval.shape, counts, strict=True))


def _shard_body(equation: JaxprEqn) -> Jaxpr:
    """What a `shard_map` runs, without the `checkpoint` that `per_shard` puts round a nested one."""
    body = equation.params["jaxpr"]
    if equation.params["mesh"].manual_axes and len(body.eqns) == 1:
        only = body.eqns[0]
        if "prevent_cse" in only.params and (only.invars, only.outvars) == (body.invars, body.outvars):
            return only.params["jaxpr"]
    return body


def _is_shard_of(inside: Any, outside: Any) -> bool:
    varying = outside.manual_axis_type.varying.union(*meshes.axes(outside))
    return (inside.shape, inside.manual_axis_type.varying) == (_shard_shape(outside), varying)


def _is_step_per_shard(equation: JaxprEqn) -> bool:
    """Whether it is what an operation becomes on an explicit mesh: a `shard_map` that takes its specs from types."""
    params = equation.params
    if equation.primitive.name != "shard_map" or not params["check_vma"] or meshes.automatic(params["mesh"]):
        return False
    inner = _shard_body(equation)
    pairs = zip([*inner.invars, *inner.outvars], [*equation.invars, *equation.outvars], strict=True)
    return any(map(_is_step, inner.eqns)) and all(_is_shard_of(inside.aval, outside.aval) for inside, outside in pairs)


def _bind_steps(*operands: jax.Array, body: ClosedJaxpr) -> list[jax.Array]:
    several = sum(map(_is_step, body.jaxpr.eqns)) > 1
    return _chain_p.bind(*operands, body=body) if several else _plainly(*operands, body=body)


def _bind_steps_per_shard(*operands: jax.Array, body: ClosedJaxpr) -> list[jax.Array]:
    """Makes one `shard_map` of several, and chains what is in it."""

    def on_shards(shards: Sequence[jax.Array]) -> list[jax.Array]:
        values = dict(zip(body.jaxpr.invars, shards, strict=True))
        for equation in body.jaxpr.eqns:
            inputs = _read(values, equation.invars)
            if _is_view(equation):
                outputs = [inputs[0].reshape(_shard_shape(equation.outvars[0].aval))]
            else:
                outputs = _plainly(*inputs, body=ClosedJaxpr(_shard_body(equation), []))
            values.update(zip(equation.outvars, outputs, strict=True))
        return _read(values, body.jaxpr.outvars)

    in_specs, out_specs = ([aval.sharding.spec for aval in avals] for avals in (body.in_avals, body.out_avals))
    mesh = body.jaxpr.eqns[0].params["mesh"]
    return meshes.per_shard(mesh, chain(on_shards), out_specs, shards=(list(operands), in_specs))


def _runs(equations: Sequence[JaxprEqn]) -> list[tuple[Callable[..., list[jax.Array]], list[JaxprEqn]]]:
    """The equations in groups, each with the function that binds it. A run ends as late as it can."""
    groups = []
    run: list[JaxprEqn] = []
    pending: set[Any] = set()
    current: Callable[..., list[jax.Array]] = _bind_steps
    for equation in equations:
        waits = bool(pending.intersection(_variables(equation.invars)))
        binder = _bind_steps if _is_step(equation) else _bind_steps_per_shard if _is_step_per_shard(equation) else None
        bind = current if waits and _is_view(equation) else binder
        if run and bind is not current and (waits or bind):
            groups.append((current, run))
            run, pending = [], set()
        if bind:
            current = bind
            run.append(equation)
            pending.update(equation.outvars)
        else:
            groups.append((_plainly, [equation]))
    return [*groups, (current, run)] if run else groups


def _replay(traced: ClosedJaxpr) -> list[jax.Array]:
    jaxpr = traced.jaxpr
    groups = []
    needed = set(_variables(jaxpr.outvars))
    for bind, equations in reversed(_runs(jaxpr.eqns)):
        made = dict.fromkeys(variable for equation in equations for variable in equation.outvars)
        read = dict.fromkeys(variable for equation in equations for variable in _variables(equation.invars))
        inputs = [variable for variable in read if variable not in made]
        outputs = [variable for variable in made if variable in needed]
        groups.append((bind, Jaxpr([], inputs, outputs, equations, debug_info=jaxpr.debug_info.with_unknown_names())))
        needed.update(inputs)

    values = dict(zip(jaxpr.constvars, traced.consts, strict=True))
    for bind, body in reversed(groups):
        values.update(zip(body.outvars, bind(*_read(values, body.invars), body=ClosedJaxpr(body, [])), strict=True))
    return [jnp.asarray(value) for value in _read(values, jaxpr.outvars)]


def chain(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Makes the kernels that `function` calls start early, each while the one before it ends. No result changes.

    Consecutive operations of this package share a custom call where one's activations, residual or cache is
    another's result, reshaped or not. Any other work on a result, a collective or a nested `jit` included, ends that
    call and starts a new one. A call holds all of its intermediate results at once, so chain a layer rather than a
    model. Use it under `jit`: `function` is traced at every call.
    """

    @functools.wraps(function)
    def chained(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        # Everything that the function reads becomes a constant of the trace.
        traced, shapes = jax.make_jaxpr(lambda: function(*args, **kwargs), return_shape=True)()
        return jax.tree.unflatten(jax.tree.structure(shapes), _replay(traced))

    return chained
