"""Makes a workload into a program that runs through `jax.jit`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from cells import Cell
from method import Program, walks
from workloads import Workload, workload


@functools.cache
def _lower(cell: Cell, contender: str) -> tuple[jax.stages.Lowered, Workload, int]:
    """The program, its workload and its walks."""
    work = workload(cell, contender)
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

    return whole.lower([work.inputs] * passes, work.operands, work.state), work, passes


def compile_program(cell: Cell, contender: str) -> Callable[[], Program]:
    """Compiles now. The function that it returns allocates the operand's copies."""
    lowered, work, passes = _lower(cell, contender.removesuffix("_99kb"))
    # An executable keeps the launches of its first runs in a CUDA graph, so other plans need another. JAX makes one
    # for any option, even one that has its default value.
    compiled = lowered.compile({"xla_embed_ir_in_executable": False} if contender == "ours_99kb" else None)

    def load() -> Program:
        inputs, operands, state = jax.device_put(([work.inputs] * passes, work.operands, work.state), may_alias=False)

        def dispatch() -> jax.Array:
            nonlocal state
            total, state = compiled(inputs, operands, state)
            return total

        return Program(dispatch, jax.block_until_ready, passes * len(operands))

    return load


def _microseconds(function: Callable[[jax.Array], jax.Array], operand: jax.Array) -> float:
    return Program(functools.partial(function, operand), jax.block_until_ready, calls=1).microseconds()


def read_rate(size: int = 2**32) -> float:
    """Bytes read per microsecond, by XLA."""
    words = jax.jit(lambda: jnp.arange(size // 4, dtype=jnp.uint32) * jnp.uint32(0x9E3779B1))()
    return size / _microseconds(jax.jit(jnp.max), words)


def limits() -> dict[str, float]:
    """As `with_torch.limits`, for a trial that has no other use for torch."""
    square = jax.jit(lambda: jnp.sin(jnp.arange(8192.0**2)).astype(jnp.bfloat16).reshape(8192, 8192))()
    # Without the option, XLA would spend many seconds on tuning kernels of its own.
    product = jax.jit(lambda a: a @ a, compiler_options={"xla_gpu_enable_triton_gemm": False})
    return {"bytes": read_rate(), "flops": 2 * 8192**3 / _microseconds(product, square)}


def forget_lowerings() -> None:
    """Lets each workload's arrays go once its program has been timed."""
    _lower.cache_clear()
