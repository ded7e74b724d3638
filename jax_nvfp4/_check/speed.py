"""A few products' speed, as a share of the bandwidth at which JAX alone reads this GPU's memory."""

import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from ml_dtypes import bfloat16

from jax_nvfp4._check import data
from jax_nvfp4._check.case import Case
from jax_nvfp4._ops.matmul import matmul

READ_BYTES = 2**30
SHAPE = (4096, 24576)  # K and N of an 8B model's gate and up
COPIES = 8  # together several times any L2 cache
WALKS = 4  # over the copies in one program, so that the host keeps up
ROWS = {"nvfp4": (1, 16, 64), "Q4_K": (1,)}


def _seconds(function: Callable[..., Any], *arguments: Any) -> float:
    """For one call, in the fastest of some bursts. The first burst compiles, and wakes the GPU."""
    program, bursts = jax.jit(function), []
    for _ in range(6):
        start = time.perf_counter()
        jax.block_until_ready([program(*arguments) for _ in range(20)])
        bursts.append((time.perf_counter() - start) / 20)
    return min(bursts)


def _bandwidth() -> float:
    words = jax.jit(lambda: jnp.arange(READ_BYTES // 4, dtype=jnp.uint32) * jnp.uint32(0x9E3779B1))()
    return READ_BYTES / _seconds(jnp.max, words)


def _walk(implementation: str, xs: list[jax.Array], weights: list[Any]) -> jax.Array:
    """XLA would drop a call whose result is unused."""
    return jnp.stack([matmul(x, w, implementation=implementation)[0, 0] for x in xs for w in weights]).sum()


def print_speeds(case: Case) -> None:
    bandwidth, (k, n) = _bandwidth(), SHAPE
    print(f"\nJAX reads this GPU's memory at {bandwidth / 1e9:.0f} GB/s. With cold weights of K = {k}, N = {n}:")
    for format, counts in ROWS.items():
        weights = [data.tiled_weight(format, k, n) for _ in range(COPIES)]
        for rows in counts:
            xs = jax.device_put([data.normal((rows, k), bfloat16, seed) for seed in range(WALKS)])
            call = _seconds(functools.partial(_walk, case.implementation), xs, weights) / (WALKS * COPIES)
            share = weights[0].nbytes / call / bandwidth
            label = f"{format}, {rows} row{'s' * (rows > 1)}"
            print(f"{label:<16} {call * 1e6:7.1f} us, {share:4.0%} of that bandwidth", flush=True)
