"""Registers a primitive with JAX's interpreters, and helps its derivative rules with symbolic zeros."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from jax_nvfp4._base import meshes


def declare(
    name: str,
    *,
    abstract: Callable[..., Sequence[ShapedArray]],
    on_cuda: Callable[..., Sequence[jax.Array]],
    elsewhere: Callable[..., Sequence[jax.Array]],
    batch: Callable[..., tuple[Sequence[jax.Array], Sequence[int | None]]],
    jvp: Callable[..., tuple[Sequence[jax.Array], Sequence[Any]]],
    transpose: Callable[..., Sequence[Any]],
) -> Primitive:
    """A primitive with a list of results. The choice of `on_cuda` waits for lowering, where the platform is known."""
    primitive = Primitive(f"jax_nvfp4_{name}")
    primitive.multiple_results = True
    primitive.def_impl(functools.partial(xla.apply_primitive, primitive))
    primitive.def_abstract_eval(abstract)
    batching.primitive_batchers[primitive] = batch
    ad.primitive_jvps[primitive] = jvp
    ad.primitive_transposes[primitive] = transpose
    mlir.register_lowering(primitive, _lowering(name, on_cuda), platform="cuda")
    mlir.register_lowering(primitive, _lowering(name, elsewhere))
    return primitive


def _lowering(name: str, function: Callable[..., Sequence[jax.Array]]) -> Callable[..., Any]:
    def rule(context: mlir.LoweringRuleContext, *operands: Any, **params: Any) -> Any:
        # `jit(in_shardings=...)` leaves no mark on the operands' types, so only now do its devices show.
        program = context.module_context.axis_context
        if isinstance(program, mlir.ShardingContext) and program.num_devices > 1:
            raise meshes.refuse_automatic(name, f"in a program that XLA splits over {program.num_devices} devices")
        return mlir.lower_fun(function)(context, *operands, **params)

    return rule


def is_zero(tangent: Any) -> bool:
    """Whether a tangent or cotangent is known to be zero without looking at its values."""
    return type(tangent) is ad.Zero or tangent.dtype == jax.dtypes.float0


def zero_tangent(array: jax.Array) -> Any:
    return ad.Zero(jax.typeof(array).to_tangent_aval())


def linear_type(operand: Any) -> ShapedArray | None:
    """In a transpose rule, the type of an operand whose cotangent is wanted; `None` for one whose value is known."""
    return operand.aval if ad.is_undefined_primal(operand) else None


def _as_function_of(chosen: Sequence[int], function: Callable[..., Any], operands: Sequence[Any]) -> Callable[..., Any]:
    """`function` of the operands at the `chosen` places alone, with the others held fixed."""

    def of_chosen(*values: jax.Array) -> Any:
        replaced = dict(zip(chosen, values, strict=True))
        return function(*(replaced.get(i, operand) for i, operand in enumerate(operands)))

    return of_chosen


def jvp_of(
    function: Callable[..., Any], operands: Sequence[jax.Array], tangents: Sequence[Any], reached: Sequence[bool]
) -> tuple[list[jax.Array], list[Any]]:
    """`jax.jvp` for a rule. Symbolic zeros stay so, in the operands and in the results that are not `reached`."""
    chosen = [i for i, tangent in enumerate(tangents) if not is_zero(tangent)]
    results, changes = jax.jvp(
        _as_function_of(chosen, function, operands), [operands[i] for i in chosen], [tangents[i] for i in chosen]
    )
    return results, [change if mark else zero_tangent(change) for change, mark in zip(changes, reached, strict=True)]


def transpose_of(function: Callable[..., Any], cotangents: Sequence[Any], operands: Sequence[Any]) -> list[Any]:
    """`jax.linear_transpose` for a rule."""
    linear = [i for i, operand in enumerate(operands) if ad.is_undefined_primal(operand)]
    examples = [ad.zeros_like_aval(operands[i].aval) for i in linear]
    transposed = jax.linear_transpose(_as_function_of(linear, function, operands), *examples)
    found = dict(zip(linear, transposed([ad.instantiate_zeros(cotangent) for cotangent in cotangents]), strict=True))
    return [found.get(i) for i in range(len(operands))]
