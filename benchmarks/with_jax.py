"""The contenders that run through `jax.jit`: our `matmul`, and NVFP4 in plain JAX."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from cells import Cell
from method import WALKS, Program, copies

import jax_nvfp4
from jax_nvfp4._formats.ggml import TYPES


def file_bytes(format: str, n: int, k: int) -> int:
    """A weight's size in its file, which is what the floor counts."""
    inputs, size = {"nvfp4": (16, 9), "fp8": (1, 1), "bf16": (1, 2), "f16": (1, 2)}.get(format) or (
        TYPES[format].inputs,
        TYPES[format].size,
    )
    return n * k // inputs * size


def random_weight(format: str, n: int, k: int) -> jax_nvfp4.QuantizedWeight:
    """Random codes and finite scales. Zeros would draw less power, and so run faster than real weights."""
    rng = np.random.default_rng(0)

    def tall(rows: np.ndarray) -> np.ndarray:
        return np.resize(rows, (n, rows.shape[1]))

    def data(columns: int, low: int = 0, high: int = 256) -> np.ndarray:
        return rng.integers(low, high, (256, columns), dtype=np.uint8)

    if format == "nvfp4":
        return jax_nvfp4.from_nvfp4(tall(data(k // 2)), tall(data(k // 16, 0x50, 0x7E)), 1e-5)
    if format == "fp8":
        return jax_nvfp4.from_fp8(tall(data(k, 0, 0x7F) | data(k) & 0x80), 1e-4)
    if format in ("bf16", "f16"):
        rows = rng.normal(size=(256, k)).astype("bfloat16" if format == "bf16" else "float16")
        return jax_nvfp4.quantize(jnp.asarray(tall(rows)).T, format)
    kind = TYPES[format]
    blocks = data(k // kind.inputs * kind.size).reshape(256, -1, kind.size)
    blocks[..., list(kind.exponents)] = 0x78 if format == "MXFP4" else 0x1C
    return jax_nvfp4.from_gguf(tall(blocks.reshape(256, -1)), format)


def plain_matmul(x: jax.Array, parts: tuple[jax.Array, jax.Array, jax.Array]) -> jax.Array:
    """Dequantize, then dot, from a checkpoint's arrays."""
    codes, scales, global_scale = parts
    values = jax.lax.bitcast_convert_type(codes, jnp.float4_e2m1fn).astype(x.dtype).reshape(*scales.shape, 16)
    dense = (values * scales.astype(x.dtype)[..., None]).reshape(len(codes), -1)
    return (jnp.dot(x, dense.T, preferred_element_type=jnp.float32) * global_scale).astype(x.dtype)


def compile_program(cell: Cell, contender: str, w: jax_nvfp4.QuantizedWeight) -> Callable[[], Program]:
    """Compiles now. The function that it returns allocates the weights' copies."""
    plain = contender == "jax"
    multiply: Callable[..., jax.Array] = plain_matmul if plain else jax_nvfp4.matmul
    weight = jax_nvfp4.to_nvfp4(w) if plain else w
    count = copies(w.nbytes)
    # Plain JAX is slow enough for one walk, in which XLA also cannot share a dequantized weight.
    walks = 1 if plain else WALKS
    rng = np.random.default_rng(1)
    xs = [jnp.asarray(rng.normal(size=(cell.rows, cell.k)).astype(cell.dtype)) for _ in range(walks)]

    @jax.jit
    def walk(x: jax.Array, weights: list[Any]) -> list[jax.Array]:
        return [multiply(x, one) for one in weights]

    def whole(xs: list[jax.Array], weights: list[Any]) -> jax.Array:
        results = [result for x in xs for result in walk(x, weights)]
        # XLA drops a call whose result is unused, and would compute only the used part of its own dot.
        results = jax.lax.optimization_barrier(results)
        return jnp.concatenate([jax.lax.slice(result, (0, 0), (1, 1)) for result in results]).sum()

    compiled = jax.jit(whole).lower(xs, [weight] * count).compile()

    def load() -> Program:
        weights = [jax.device_put(weight, may_alias=False) for _ in range(count)]
        return Program(lambda: compiled(xs, weights), jax.block_until_ready, walks * count)

    return load
