"""Makes a workload into a program that runs through `jax.jit`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from cells import Cell
from method import Program, copies, walks
from workloads import workload


def compile_program(cell: Cell, contender: str) -> Callable[[], Program]:
    """Compiles now. The function that it returns allocates the operand's copies."""
    work = workload(cell, contender)
    count = copies(sum(leaf.nbytes for leaf in jax.tree.leaves(work.operand)))
    # Plain JAX is slow enough for one walk, in which XLA also cannot share a dequantized weight.
    passes = walks(cell) if contender in ("ours", "matmul") else 1
    call = jax.jit(work.call)

    @jax.jit
    def walk(inputs: Any, operands: list[Any], state: Any) -> tuple[list[jax.Array], Any]:
        results = []
        for operand in operands:
            result, state = call(inputs, operand, state)
            results.append(result)
        # XLA drops a call whose result is unused, and would compute only the used part of its own dot.
        results = jax.lax.optimization_barrier(results)
        return [jax.lax.slice(one, (0,) * one.ndim, (1,) * one.ndim) for one in results], state

    @functools.partial(jax.jit, donate_argnames="state")
    def whole(inputs: list[Any], operands: list[Any], state: Any) -> Any:
        samples = []
        for own in inputs:
            some, state = walk(own, operands, state)
            samples += some
        return jnp.concatenate(samples).sum(), state

    compiled = whole.lower([work.inputs] * passes, [work.operand] * count, work.state).compile()

    def load() -> Program:
        inputs, operands, state = jax.device_put(
            ([work.inputs] * passes, [work.operand] * count, work.state), may_alias=False
        )

        def dispatch() -> jax.Array:
            nonlocal state
            total, state = compiled(inputs, operands, state)
            return total

        return Program(dispatch, jax.block_until_ready, passes * count)

    return load
