"""Packing and checking a stack one matrix at a time, so that nothing but the result has the size of the whole."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_nvfp4._base import checks, meshes

_SLAB_BYTES = 1 << 28  # how much host data goes to the device at once


def _is_split(operand: Any) -> bool:
    """Whether a mesh may split its first axis. To index that or loop over it, JAX would refuse or gather it."""
    mesh = meshes.find(operand)
    arrays = [leaf for leaf in jax.tree.leaves(operand) if isinstance(leaf, jax.Array)]
    return mesh is not None and bool(meshes.automatic(mesh) or any(meshes.axes(array)[0] for array in arrays))


@functools.partial(jax.jit, donate_argnums=0)
def _insert(whole: Any, slab: Any, start: int) -> Any:
    return jax.tree.map(lambda old, new: jax.lax.dynamic_update_slice_in_dim(old, new, start, 0), whole, slab)


def _in_slabs(function: Callable[..., Any], operands: Sequence[Any]) -> Any:
    """`function(*operands)` for a large stack on the host, without ever having all of that on the device."""
    count = len(operands[0])
    size = max(count * _SLAB_BYTES // operands[0].nbytes, 1)
    whole = None
    for start in [*range(0, count - size, size), count - size]:  # the last overlaps, so that all have one shape
        slab = function(*(operand[start : start + size] for operand in operands))
        if whole is None:
            whole = jax.tree.map(lambda leaf: jnp.zeros((count, *leaf.shape[1:]), leaf.dtype), slab)
        whole = jax.block_until_ready(_insert(whole, slab, start))
    return whole


def per_matrix(function: Callable[..., Any]) -> Callable[..., Any]:
    """Jits a function of one matrix, and lets it take a stack, in a loop.

    The first argument is the matrix, an array or a weight. The other positional ones have the same leading axes as
    it, and so do the results. Keyword arguments are static.
    """

    @functools.partial(jax.jit, static_argnums=0)
    def looped(static: tuple[tuple[str, Any], ...], *operands: Any) -> Any:
        if len(operands[0].shape) == 2:
            return function(*operands, **dict(static))
        if _is_split(operands):
            return jax.vmap(functools.partial(looped, static))(*operands)
        return jax.lax.map(lambda one: looped(static, *one), operands)

    @functools.wraps(function)
    def call(*operands: Any, **static: Any) -> Any:
        jitted, first = functools.partial(looped, tuple(static.items())), operands[0]
        if isinstance(first, np.ndarray) and first.ndim > 2 and first.nbytes > _SLAB_BYTES:
            return _in_slabs(jitted, operands)
        return jitted(*operands)

    return call


def matrices(what: str, value: Any, allowed: Sequence[Any], axes: str) -> checks.Array:
    """`checks.matrix`, which also takes a stack."""
    data = checks.array(what, value)
    checks.dtype(what, data.dtype, allowed)
    if data.ndim < 2 or 0 in data.shape:
        raise ValueError(
            f"{what} has shape {data.shape}; it must be a matrix {axes} that is not empty, or a stack of them"
        )
    return data


def check_values(what: str, data: checks.Array, is_bad: Callable[[Any], Any], fault: str, rule: str) -> None:
    """`checks.values`, which names the matrix of a stack too."""
    on_mesh = isinstance(data, jax.Array) and meshes.find(data) is not None
    if data.ndim <= 2 or isinstance(data, jax.core.Tracer) or on_mesh:
        checks.values(what, data, is_bad, fault, rule)
        return
    with jax.ensure_compile_time_eval():
        for index in np.ndindex(data.shape[:-2]):
            checks.values(what, data[index], is_bad, f"{fault} in matrix {list(index)}", rule)


def factors(
    what: str, value: Any, stack: Sequence[int], size: int, *, scalar: bool = True, zero: bool = False
) -> jax.Array:
    """`checks.factors` for matrices with the leading axes `stack`: `[*stack, size]`, or if `scalar` `[*stack]`."""
    if not stack:
        return checks.factors(what, value, size, scalar=scalar, zero=zero)
    data, stack = checks.real(what, value), tuple(stack)
    if data.shape != (*stack, size) and not (scalar and data.shape in ((), stack)):
        each = f"a scalar; {stack}, one per matrix; or {(*stack, size)}, one per output"
        raise ValueError(
            f"{what} has shape {data.shape}; it must be {each if scalar else f'{(*stack, size)}, one per input'}"
        )
    rule = "it must be finite" + ("" if zero else " and not zero")
    checks.values(what, data, checks.non_finite, "is NaN or infinite", rule)
    if not zero:
        checks.values(what, data, lambda x: x == 0, "is zero", rule)
    return jnp.asarray(data) if data.shape else jnp.full(stack, data, jnp.float32)
