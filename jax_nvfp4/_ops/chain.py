"""`chain`: consecutive operations in one custom call, so that each kernel starts while the last one ends."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, jaxpr_as_fun, primitives

from jax_nvfp4 import _primitive
from jax_nvfp4._custom_call import CustomCalls, Pending, Value

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def _plainly(*operands: jax.Array, body: ClosedJaxpr) -> list[jax.Array]:
    return jaxpr_as_fun(body)(*operands)


def _on_cuda(*operands: jax.Array, body: ClosedJaxpr) -> list[jax.Array]:
    calls = CustomCalls()
    values: dict[Any, Value] = dict(zip(body.jaxpr.invars, operands, strict=True))

    def read(variable: Any) -> Value:
        dtype = variable.aval.dtype
        return jax.numpy.asarray(variable.val, dtype) if isinstance(variable, Literal) else values[variable]

    for equation in body.jaxpr.eqns:
        inputs, params = [read(variable) for variable in equation.invars], equation.params
        operation = _primitive.OPERATIONS.get(equation.primitive)
        outputs: Sequence[Value]
        if operation and params["implementation"] != "xla":
            outputs = operation.add_step(calls, params["spec"], dict(zip(params["names"], inputs, strict=True)))
        elif (
            equation.primitive is primitives.reshape_p
            and params["dimensions"] is None
            and isinstance(inputs[0], Pending)
        ):
            outputs = [dataclasses.replace(inputs[0], shape=params["new_sizes"])]
        else:
            given = {
                v: calls.array(value)
                for v, value in zip(equation.invars, inputs, strict=True)
                if not isinstance(v, Literal)
            }
            alone = Jaxpr(
                [], list(given), equation.outvars, [equation], debug_info=body.jaxpr.debug_info.with_unknown_names()
            )
            outputs = _plainly(*given.values(), body=ClosedJaxpr(alone, []))
        values.update(zip(equation.outvars, outputs, strict=True))
    return [calls.array(read(variable)) for variable in body.jaxpr.outvars]


def _batch(
    operands: Sequence[jax.Array], axes: Sequence[int | None], *, body: ClosedJaxpr
) -> tuple[list[jax.Array], list[int]]:
    results = chain(jax.vmap(jaxpr_as_fun(body), tuple(axes)))(*operands)
    return results, [0] * len(results)


def _jvp(operands: Sequence[jax.Array], tangents: Sequence[Any], *, body: ClosedJaxpr) -> Any:
    return _primitive.jvp_of(jaxpr_as_fun(body), operands, tangents)


_chain_p = _primitive.declare(
    "chain", abstract=lambda *_, body: body.out_avals, on_cuda=_on_cuda, elsewhere=_plainly, batch=_batch, jvp=_jvp
)


def chain(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Makes the kernels that `function` calls start early, each while the one before it ends. No result changes.

    Consecutive operations of this package share a custom call where one's activations, residual or cache is
    another's result, reshaped or not. Any other work on a result, a nested `jit` included, ends that call and starts
    a new one. A call holds all of its intermediate results at once, so chain a layer rather than a model. Use it under
    `jit`: `function` is traced at every call.
    """

    @functools.wraps(function)
    def chained(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        traced, shapes = jax.make_jaxpr(lambda: function(*args, **kwargs), return_shape=True)()
        if traced.effects:
            raise ValueError(f"chain: the function has side effects ({traced.effects}); keep them outside the chain")
        # Everything that the function read has become a constant, and becomes an operand.
        jaxpr = traced.jaxpr
        body = Jaxpr([], jaxpr.constvars, jaxpr.outvars, jaxpr.eqns, debug_info=jaxpr.debug_info.with_unknown_names())
        return jax.tree.unflatten(jax.tree.structure(shapes), _chain_p.bind(*traced.consts, body=ClosedJaxpr(body, [])))

    return chained
