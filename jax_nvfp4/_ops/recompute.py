"""What a trainer uses in place of `jax.checkpoint`, so that no product runs more often or wider than it must.

A fused kernel keeps none of its sums, so its derivative would multiply once more. And a fused norm hides that the
product's inputs have 16 bits, so its derivative would multiply in float32. So what is differentiated here is the
function with those operations taken apart. Operations inside a `chain`, a `jit` or a loop stay as they are.

Call these under `jit`, with a function that closes over no traced value and has one result.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, jaxpr_as_fun

from jax_nvfp4._ops import glu, matmul, qkv
from jax_nvfp4._runtime.operation import OPERATIONS

Function = Callable[..., jax.Array]


def _operation(equation: JaxprEqn) -> str | None:
    return OPERATIONS[equation.primitive].name if equation.primitive in OPERATIONS else None


def _is_attention(equation: JaxprEqn) -> bool:
    return _operation(equation) == "paged_attention"


def _is_worth_keeping(equation: JaxprEqn) -> bool:
    """Whether it is attention, or a product whose sums are few beside the work of computing them."""
    if equation.primitive.name == "custom_jvp_call":  # as `dense_matmul` is
        return any(
            _operation(inner) == "matmul" and _is_worth_keeping(inner) for inner in equation.params["call_jaxpr"].eqns
        )
    if _operation(equation) not in ("matmul", "fused_qkv"):
        return _is_attention(equation)
    call = equation.params["call"]
    operands = call.by_operand(equation.invars)
    if _operation(equation) == "fused_qkv":  # With these it runs as `matmul` and then the heads, so no bit changes.
        return "joined" in operands and "addend" in operands
    result: Any = equation.outvars[0].aval
    return call.spec.glu == glu.NONE and result.shape[-1] <= operands["x"].aval.shape[-1]


def _run(equation: JaxprEqn, whole: Jaxpr, values: dict[Any, Any], unfuse: bool, keep: Function | None) -> list[Any]:
    """`keep` gets the result, or for `fused_qkv` the sums, and gives what is to take their place."""
    name = _operation(equation)
    if (unfuse and name == "matmul") or ((unfuse or keep) and name == "fused_qkv"):
        call = equation.params["call"]
        operands = call.by_operand(atom.val if isinstance(atom, Literal) else values[atom] for atom in equation.invars)
        if name == "fused_qkv":
            return qkv.unfused(call.spec, call.implementation, keep, **operands)
        results = matmul.unfused(call.spec, call.implementation, **operands)
    else:
        inputs = list(dict.fromkeys(atom for atom in equation.invars if not isinstance(atom, Literal)))
        alone = Jaxpr([], inputs, equation.outvars, [equation], debug_info=whole.debug_info.with_unknown_names())
        results = jaxpr_as_fun(ClosedJaxpr(alone, []))(*(values[variable] for variable in inputs))
    return list(map(keep, results)) if keep else results


def _replay(
    function: Callable[[], jax.Array],
    *,
    unfuse: bool,
    keep: Function | None = None,
    where: Callable[[JaxprEqn], bool] = _is_attention,
) -> jax.Array:
    """`function()`, in which the results of the equations that `where` picks go through `keep`."""
    traced = jax.make_jaxpr(function)()
    values: dict[Any, Any] = dict(zip(traced.jaxpr.constvars, traced.consts, strict=True))
    for equation in traced.jaxpr.eqns:
        results = _run(equation, traced.jaxpr, values, unfuse, keep if where(equation) else None)
        values.update(zip(equation.outvars, results, strict=True))
    return values[traced.jaxpr.outvars[0]]


@jax.custom_jvp
def _known(value: jax.Array, again: jax.Array) -> jax.Array:
    """`value`, with the derivative of `again`, which then need not be computed."""
    return value


_known.defjvp(lambda primals, tangents: (primals[0], tangents[1]))


def _tangent(function: Function, primals: Sequence[jax.Array], tangents: Sequence[Any]) -> jax.Array:
    """That of `jax.jvp`, for tangents of which some are symbolic zeros, as a weight's must stay."""
    changes = {i: tangent for i, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)}

    def of_varied(varied: dict[int, jax.Array]) -> jax.Array:
        return function(*(varied.get(i, primal) for i, primal in enumerate(primals)))

    return jax.jvp(of_varied, [{i: primals[i] for i in changes}], [changes])[1]


def recomputed(function: Function, *arguments: Any, keep_products: bool = False) -> jax.Array:
    """`function(*arguments)`. The backward pass keeps the arguments and attention's results, and computes the rest.

    With `keep_products` it also keeps what it needs of the narrow products' results, and of an adapted `fused_qkv`.
    """
    leaves, tree = jax.tree.flatten(arguments)
    replay = functools.partial(_replay, where=_is_worth_keeping if keep_products else _is_attention)

    def flat(*leaves: jax.Array) -> jax.Array:
        return function(*jax.tree.unflatten(tree, leaves))

    @jax.checkpoint
    def second_run(kept: list[jax.Array], *leaves: jax.Array) -> jax.Array:
        in_turn = iter(kept)
        return replay(lambda: flat(*leaves), unfuse=True, keep=lambda y: _known(next(in_turn), y))

    def jvp(primals: Sequence[jax.Array], tangents: Sequence[Any]) -> tuple[jax.Array, jax.Array]:
        kept = []

        def keep(y: jax.Array) -> jax.Array:
            kept.append(y)
            return y

        value = replay(lambda: flat(*primals), unfuse=False, keep=keep)
        # Nothing reads the second run's own value, so it runs in the backward pass alone.
        return value, _tangent(functools.partial(second_run, kept), primals, tangents)

    with_rule = jax.custom_jvp(flat)
    with_rule.defjvp(jvp, symbolic_zeros=True)
    return with_rule(*leaves)


def _in_one_piece(loop: Callable[..., Any]) -> Callable[..., Any]:
    """Hides a loop from `grad`, which would move its broadcasts of constants out, to be stored and read in full."""
    opaque = jax.custom_jvp(loop)
    opaque.defjvp(functools.partial(jax.jvp, loop))
    return opaque


def row_by_row(function: Function, x: jax.Array, labels: jax.Array, shared: Any) -> jax.Array:
    """A loop of `function(x[i], labels[i], shared)`, which gives one number for each row of the chunk `x[i]`.

    The forward pass also takes each number's gradient in its row, which is all that the backward pass then needs.
    The value comes from the operations taken apart, so `function` must have no GLU, whose bits would change.
    """
    leaves, tree = jax.tree.flatten(shared)

    def loop(call: Callable[..., Any], x: jax.Array, labels: jax.Array, *leaves: jax.Array) -> Any:
        return jax.lax.map(lambda chunk: call(*chunk, jax.tree.unflatten(tree, leaves)), (x, labels))

    def with_gradients(x: jax.Array, *others: Any) -> tuple[jax.Array, jax.Array]:
        value, pull_back = jax.vjp(lambda x: _replay(lambda: function(x, *others), unfuse=True), x)
        return value, pull_back(jnp.ones_like(value))[0]

    def jvp(primals: Sequence[jax.Array], tangents: Sequence[Any]) -> tuple[jax.Array, jax.Array]:
        if all(isinstance(tangent, SymbolicZero) for tangent in tangents[1:]):
            value, gradients = _in_one_piece(functools.partial(loop, with_gradients))(*primals)
            return value, (gradients * tangents[0]).sum(axis=-1)
        in_all_arguments = functools.partial(loop, functools.partial(recomputed, function))
        return loop(function, *primals), _tangent(in_all_arguments, primals, tangents)

    with_rule = jax.custom_jvp(functools.partial(loop, function))
    with_rule.defjvp(jvp, symbolic_zeros=True)
    return with_rule(x, labels, *leaves)
