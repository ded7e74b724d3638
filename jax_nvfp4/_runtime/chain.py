"""`chain`: consecutive operations in one custom call, so that each kernel starts while the last one ends.

The function is traced, and its equations are cut into groups, which are then replayed in order. A group of *steps*,
our operations and the reshapes between them, becomes one primitive. Every other equation, collectives and effects
included, is replayed as it was, so JAX transforms it as it always does.
"""

import dataclasses
import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, jaxpr_as_fun

from jax_nvfp4._base import meshes
from jax_nvfp4._runtime import primitive
from jax_nvfp4._runtime.custom_call import CustomCalls, Pending, Value
from jax_nvfp4._runtime.equations import is_step, is_step_per_shard, is_view, shard_body, shard_shape
from jax_nvfp4._runtime.operation import OPERATIONS

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def _variables(atoms: Sequence[Any]) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]


def _constant(literal: Any) -> jax.Array:
    return jnp.asarray(literal.val, None if literal.aval.weak_type else literal.aval.dtype)


def _read(values: dict[Any, Any], atoms: Sequence[Any]) -> list[Any]:
    return [_constant(atom) if isinstance(atom, Literal) else values[atom] for atom in atoms]


def _evaluate(body: ClosedJaxpr, operands: Sequence[Any], apply: Callable[[Any, list[Any]], list[Any]]) -> list[Any]:
    """The results of `body`, where `apply(equation, inputs)` gives those of each equation."""
    values = dict(zip(body.jaxpr.invars, operands, strict=True))
    for equation in body.jaxpr.eqns:
        values.update(zip(equation.outvars, apply(equation, _read(values, equation.invars)), strict=True))
    return _read(values, body.jaxpr.outvars)


# The primitive. Its `body` holds only steps and views of their results.


def _unchained(*operands: jax.Array, body: ClosedJaxpr) -> list[jax.Array]:
    return jaxpr_as_fun(body)(*operands)


def _on_cuda(*operands: jax.Array, body: ClosedJaxpr) -> list[jax.Array]:
    calls = CustomCalls()

    def apply(equation: Any, inputs: list[Value]) -> list[Pending]:
        if is_step(equation):
            return OPERATIONS[equation.primitive].add_step(calls, equation.params["call"], inputs)
        assert isinstance(inputs[0], Pending)
        return [dataclasses.replace(inputs[0], shape=equation.outvars[0].aval.shape)]

    return [calls.array(result) for result in _evaluate(body, operands, apply)]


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


def _jvp(
    operands: Sequence[jax.Array], tangents: Sequence[Any], *, body: ClosedJaxpr
) -> tuple[list[jax.Array], list[Any]]:
    reached = _reached(body, [not primitive.is_zero(tangent) for tangent in tangents])
    return primitive.jvp_of(jaxpr_as_fun(body), operands, tangents, reached)


_chain_p = primitive.declare(
    "chain",
    abstract=lambda *_, body: body.out_avals,
    on_cuda=_on_cuda,
    elsewhere=_unchained,
    batch=_batch,
    jvp=_jvp,
    transpose=lambda cotangents, *operands, body: primitive.transpose_of(jaxpr_as_fun(body), cotangents, operands),
)


# Cutting a trace into groups, and replaying them.


class _Kind(enum.Enum):
    STEPS = enum.auto()
    STEPS_PER_SHARD = enum.auto()  # on an explicit mesh, each step is inside a `shard_map` of its own
    OTHER = enum.auto()  # a single equation


@dataclasses.dataclass
class _Group:
    kind: _Kind
    equations: list[JaxprEqn]


def _kind(equation: JaxprEqn) -> _Kind:
    if is_step(equation):
        return _Kind.STEPS
    return _Kind.STEPS_PER_SHARD if is_step_per_shard(equation) else _Kind.OTHER


def _groups(equations: Sequence[JaxprEqn]) -> list[_Group]:
    """The equations in groups, in an order in which they can run. A group of steps stays open as long as it can."""
    groups: list[_Group] = []
    open_results: set[Any] = set()  # of the last group, while it is open to more steps
    for equation in equations:
        kind = _kind(equation)
        needs_open_group = not open_results.isdisjoint(_variables(equation.invars))
        if open_results and (kind is groups[-1].kind or (needs_open_group and is_view(equation))):
            groups[-1].equations.append(equation)
            open_results.update(equation.outvars)
        elif open_results and kind is _Kind.OTHER and not needs_open_group:
            groups.insert(-1, _Group(kind, [equation]))  # XLA can do it first, so the open group goes on
        else:
            groups.append(_Group(kind, [equation]))
            open_results = set() if kind is _Kind.OTHER else set(equation.outvars)
    return groups


def _bodies(groups: Sequence[_Group], whole: Jaxpr) -> list[ClosedJaxpr]:
    """Each group as a function, whose results are those that a later group or the caller needs."""
    bodies = []
    needed = set(_variables(whole.outvars))
    for group in reversed(groups):
        # Dictionaries serve as sets that keep their order.
        made = dict.fromkeys(variable for equation in group.equations for variable in equation.outvars)
        read = dict.fromkeys(variable for equation in group.equations for variable in _variables(equation.invars))
        inputs = [variable for variable in read if variable not in made]
        outputs = [variable for variable in made if variable in needed]
        jaxpr = Jaxpr([], inputs, outputs, group.equations, debug_info=whole.debug_info.with_unknown_names())
        bodies.append(ClosedJaxpr(jaxpr, []))
        needed.update(inputs)
    return bodies[::-1]


def _chain_per_shard(body: ClosedJaxpr, operands: list[jax.Array]) -> list[jax.Array]:
    """Makes one `shard_map` of several, and chains what is in it."""

    def apply(equation: Any, shards: list[jax.Array]) -> list[jax.Array]:
        if is_view(equation):
            return [shards[0].reshape(shard_shape(equation.outvars[0].aval))]
        return _unchained(*shards, body=ClosedJaxpr(shard_body(equation), []))

    in_specs, out_specs = ([aval.sharding.spec for aval in avals] for avals in (body.in_avals, body.out_avals))
    mesh = body.jaxpr.eqns[0].params["mesh"]
    on_shards = chain(lambda shards: _evaluate(body, shards, apply))
    return meshes.per_shard(mesh, on_shards, out_specs, shards=meshes.Placed(operands, in_specs))


def _replay(traced: ClosedJaxpr) -> list[jax.Array]:
    values: dict[Any, Any] = dict(zip(traced.jaxpr.constvars, traced.consts, strict=True))
    groups = _groups(traced.jaxpr.eqns)
    for group, body in zip(groups, _bodies(groups, traced.jaxpr), strict=True):
        operands = _read(values, body.jaxpr.invars)
        if group.kind is _Kind.STEPS_PER_SHARD:
            results = _chain_per_shard(body, operands)
        elif sum(map(is_step, group.equations)) > 1:
            results = _chain_p.bind(*operands, body=body)
        else:
            results = _unchained(*operands, body=body)
        values.update(zip(body.jaxpr.outvars, results, strict=True))
    return [jnp.asarray(value) for value in _read(values, traced.jaxpr.outvars)]


def chain(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Makes the kernels that `function` calls start early, each while the one before it ends. No result changes.

    Consecutive operations of this package share a custom call where one's activations, ids, gates, addend, residual
    or cache is another's result, reshaped or not. Any other work on a result, a collective or a nested `jit` included,
    ends that call and starts a new one. A call holds all of its intermediate results at once, so with many rows chain
    a layer rather than a model. With one or two, a long chain can become a single kernel. Use it under `jit`:
    `function` is traced at every call.
    """

    @functools.wraps(function)
    def chained(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        # Everything that the function reads becomes a constant of the trace.
        traced, shapes = jax.make_jaxpr(lambda: function(*args, **kwargs), return_shape=True)()
        return jax.tree.unflatten(jax.tree.structure(shapes), _replay(traced))

    return chained
