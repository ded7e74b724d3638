"""What each contender that runs through JAX computes in a cell, and the least that it must read and multiply."""

import dataclasses
import functools
import threading
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import routing
from cells import DELTA_HEADS, HEAD_DIM, KV_HEADS, PAGE_SIZE, Q_HEADS, Cell, Mlp
from method import copies
from random_weights import drawn

import jax_nvfp4
from jax_nvfp4._formats.ggml import TYPES

_CACHE_DTYPES = {"fp8": jnp.float8_e4m3fn, "bf16": jnp.bfloat16}


@dataclasses.dataclass(frozen=True)
class Workload:
    call: Callable[[Any, Any, Any], tuple[jax.Array, Any]]
    """(inputs, operand, state) to (result, state)."""
    inputs: Any
    """What differs from walk to walk."""
    operands: list[Any]
    """What must be cold: one for each call of a walk. Each gets its own copy of any array that they share."""
    state: Any = None


def _cold(operand: Any) -> list[Any]:
    return [operand] * copies(sum(leaf.nbytes for leaf in jax.tree.leaves(operand)))


def delta_bytes(cell: Cell) -> tuple[int, int]:
    """Those of the sequences' matrices; and of the tokens' Q, K, V and results."""
    key_heads, value_heads = DELTA_HEADS
    return cell.n * value_heads * cell.k**2 * 4, cell.n * cell.rows * 2 * (key_heads + value_heads) * cell.k * 2


def least_work(cell: Cell) -> tuple[float, float]:
    """Bytes and floating-point operations."""
    if cell.suite == "experts":
        return routing.least_work(cell)
    if cell.suite == "gemv":
        return cell.rows * file_bytes("nvfp4", cell.n, cell.k), 0
    if cell.suite == "attention":
        pairs = cell.n * cell.rows * (cell.k - (cell.rows - 1) / 2)
        q_heads, kv_heads, head_dim = cell.heads
        token_bytes = 2 * kv_heads * head_dim * np.dtype(_CACHE_DTYPES[cell.format]).itemsize
        return cell.n * cell.k * token_bytes, 4 * pairs * q_heads * head_dim
    if cell.suite == "delta":
        states, tokens = delta_bytes(cell)
        return 2 * states + tokens, 0
    if cell.suite == "quantize":
        return 2 * cell.n * cell.k, 0
    return file_bytes(cell.format, cell.n, cell.k), 2 * cell.rows * cell.n * cell.k


def _normal(shape: tuple[int, ...], dtype: Any, deviation: float = 1) -> jax.Array:
    values = (deviation * np.random.default_rng(0).normal(size=1_000_003)).astype(dtype)
    return jnp.asarray(np.resize(values, shape))


def file_bytes(format: str, n: int, k: int) -> int:
    """A weight's size in its file, which is what the floor counts."""
    sizes = {"nvfp4": (16, 9), "fp8": (1, 1), "fp8_block": (1, 1), "bf16": (1, 2), "f16": (1, 2)}
    inputs, size = sizes.get(format) or (TYPES[format].inputs, TYPES[format].size)
    return n * k // inputs * size


_LOCKS: dict[object, threading.Lock] = {}  # so that cells which compile together share a weight


@functools.cache
def _random_weight(format: str, n: int, k: int) -> jax_nvfp4.QuantizedWeight:
    """Random codes and finite scales. Zeros would draw less power, and so run faster than real weights."""
    rng = np.random.default_rng(0)

    def tall(rows: np.ndarray) -> jax.Array:
        return jnp.asarray(rows)[np.arange(n) % len(rows)]

    def data(columns: int, low: int = 0, high: int = 256) -> np.ndarray:
        return rng.integers(low, high, (256, columns), dtype=np.uint8)

    if format == "nvfp4":
        return jax_nvfp4.from_nvfp4(tall(data(k // 2)), tall(data(k // 16, 0x50, 0x7E)), 1e-5)
    if format in ("fp8", "fp8_block"):
        scale = np.full(() if format == "fp8" else (-(-n // 128), -(-k // 128)), 1e-4, np.float32)
        return jax_nvfp4.from_fp8(tall(data(k, 0, 0x7F) | data(k) & 0x80), scale)
    if format in ("bf16", "f16"):
        rows = rng.normal(size=(256, k)).astype("bfloat16" if format == "bf16" else "float16")
        return jax_nvfp4.quantize(tall(rows).T, format)
    kind = TYPES[format]
    blocks = data(k // kind.inputs * kind.size).reshape(256, -1, kind.size)
    blocks[..., list(kind.exponents)] = 0x78 if format == "MXFP4" else 0x1C
    return jax_nvfp4.from_gguf(tall(blocks.reshape(256, -1)), format)


def random_weight(format: str, n: int, k: int) -> jax_nvfp4.QuantizedWeight:
    with _LOCKS.setdefault((format, n, k), threading.Lock()):
        return _random_weight(format, n, k)


def _plain_values(codes: jax.Array, scales: jax.Array) -> jax.Array:
    values = jax.lax.bitcast_convert_type(codes, jnp.float4_e2m1fn).astype(jnp.bfloat16).reshape(*scales.shape, 16)
    return (values * scales.astype(jnp.bfloat16)[..., None]).reshape(*codes.shape[:-1], -1)


def _matmul(cell: Cell, contender: str) -> Workload:
    x, w = _normal((cell.rows, cell.k), cell.dtype), random_weight(cell.format, cell.n, cell.k)
    if contender != "jax":
        return Workload(lambda x, w, _: (jax_nvfp4.matmul(x, w), None), x, _cold(w))

    def plain(x: jax.Array, parts: tuple[jax.Array, ...], _: None) -> tuple[jax.Array, None]:
        total = jnp.dot(x, _plain_values(*parts[:2]).T, preferred_element_type=jnp.float32)
        return (total * parts[2]).astype(x.dtype), None

    return Workload(plain, x, _cold(jax_nvfp4.to_nvfp4(w)))


@functools.cache
def _random_experts(mlp: Mlp) -> tuple[jax_nvfp4.QuantizedWeight, jax_nvfp4.QuantizedWeight]:
    gate_up = drawn("nvfp4", (mlp.experts, mlp.hidden, 2 * mlp.width), seed=0, joined=True)
    return gate_up, drawn("nvfp4", (mlp.experts, mlp.width, mlp.hidden), seed=1)


def _experts(cell: Cell, contender: str) -> Workload:
    @jax_nvfp4.chain
    def call(x: jax.Array, layer: Any, _: None) -> tuple[jax.Array, None]:
        gate_up, down, ids, gates = layer
        inner = jax_nvfp4.expert_matmul(x, gate_up, ids, glu="silu")
        return jax_nvfp4.expert_matmul(inner, down, ids, gates=gates), None

    with _LOCKS.setdefault(cell.mlp, threading.Lock()):
        stacks = _random_experts(cell.mlp)
    layers = [(*stacks, *choices) for choices in routing.routings(cell)]
    return Workload(call, _normal((cell.rows, cell.k), cell.dtype), layers)


def _gemv(cell: Cell, contender: str) -> Workload:
    rng, swizzled = np.random.default_rng(0), cell.format == "swizzled"

    def operand(rows: int) -> tuple[jax.Array, jax.Array]:
        codes = jnp.asarray(rng.integers(0, 256, (cell.rows, rows, cell.k // 2), np.uint8))
        scales = rng.integers(0, 254, (cell.rows, rows, cell.k // 16), np.uint8)
        finite = jnp.asarray((scales + (scales >= 0x7F)).view(jnp.float8_e4m3fn))
        return codes, jax_nvfp4.swizzle_scales(finite) if swizzled else finite

    def call(b: tuple[jax.Array, jax.Array], a: tuple[jax.Array, jax.Array], _: None) -> tuple[jax.Array, None]:
        if contender == "ours":
            return jax_nvfp4.nvfp4_gemv(*a, *b, scale=1e-6, swizzled=swizzled), None
        total = jnp.einsum("lmk,lk->lm", _plain_values(*a), _plain_values(*b), preferred_element_type=jnp.float32)
        return (total * 1e-6).astype(jnp.float16), None

    codes, scales = operand(1)
    return Workload(call, (codes[:, 0], scales if swizzled else scales[:, 0]), _cold(operand(cell.n)))


def _qkv(cell: Cell, contender: str) -> Workload:
    if contender == "matmul":
        return _matmul(cell, contender)
    w = random_weight(cell.format, cell.n, cell.k)
    cache = jax_nvfp4.PagedKVCache.create(256, PAGE_SIZE, KV_HEADS, HEAD_DIM)
    slots = jnp.asarray(np.random.default_rng(0).permutation(256 * PAGE_SIZE)[: cell.rows])
    angles = _normal((cell.rows, HEAD_DIM // 2), "float32")
    inputs = (
        _normal((cell.rows, cell.k), cell.dtype),
        slots,
        _normal((HEAD_DIM,), cell.dtype),
        jnp.cos(angles),
        jnp.sin(angles),
    )

    def ours(inputs: tuple[jax.Array, ...], w: Any, cache: Any) -> tuple[jax.Array, Any]:
        x, slots, gain, cos, sin = inputs
        return jax_nvfp4.fused_qkv(x, w, cache, slots, q_norm=gain, k_norm=gain, rope=(cos, sin))

    def plain(inputs: tuple[jax.Array, ...], dense: jax.Array, cache: Any) -> tuple[jax.Array, Any]:
        x, slots, gain, cos, sin = inputs
        heads = jnp.dot(x, dense, preferred_element_type=jnp.float32).reshape(cell.rows, -1, HEAD_DIM)
        qk, v = jnp.split(heads, [Q_HEADS + KV_HEADS], axis=1)
        low, high = jnp.split(qk * jax.lax.rsqrt((qk * qk).mean(-1, keepdims=True) + 1e-6) * gain, 2, axis=-1)
        cos, sin = cos[:, None], sin[:, None]
        q, k = jnp.split(jnp.concatenate([low * cos - high * sin, high * cos + low * sin], -1), [Q_HEADS], axis=1)

        def store(pages: jax.Array, values: jax.Array) -> jax.Array:
            rows = jnp.clip(values, -448, 448).astype(pages.dtype)
            return pages.reshape(-1, KV_HEADS, HEAD_DIM).at[slots].set(rows, unique_indices=True).reshape(pages.shape)

        k, v = store(cache.k, k / cache.k_scale), store(cache.v, v / cache.v_scale)
        return q.astype(x.dtype), dataclasses.replace(cache, k=k, v=v)

    if contender == "ours":
        return Workload(ours, inputs, _cold(w), cache)
    return Workload(plain, inputs, _cold(jax_nvfp4.dequantize(w, cell.dtype)), cache)


def _attention(cell: Cell, contender: str) -> Workload:
    q_heads, kv_heads, head_dim = cell.heads
    q = _normal((cell.n, cell.rows, q_heads, head_dim), cell.dtype)
    pages = cell.n * cell.k // PAGE_SIZE
    values, scale = _normal((pages, PAGE_SIZE, kv_heads, head_dim), _CACHE_DTYPES[cell.format], 50), jnp.float32(0.02)
    table = jnp.asarray(np.random.default_rng(0).permutation(pages).reshape(cell.n, -1))
    positions = jnp.asarray(np.tile(np.arange(cell.k - cell.rows, cell.k), (cell.n, 1)))
    return Workload(
        lambda inputs, cache, _: (jax_nvfp4.paged_attention(inputs[0], cache, *inputs[1:]), None),
        (q, table, positions),
        _cold(jax_nvfp4.PagedKVCache(values, values, scale, scale)),
    )


def _delta(cell: Cell, contender: str) -> Workload:
    """Each call of a walk has slots of its own in one pool, and taps of its own."""
    (key_heads, value_heads), count = DELTA_HEADS, copies(sum(delta_bytes(cell)))
    channels = (2 * key_heads + value_heads) * cell.k
    x = _normal((cell.n, cell.rows, channels + value_heads * (cell.k + 2)), cell.dtype)
    sizes = {"a_log": value_heads, "dt_bias": value_heads, "norm": cell.k}
    weights = {name: _normal((size,), cell.dtype) for name, size in sizes.items()}
    conv, starts = _normal((channels, 4), cell.dtype), jnp.asarray(np.full(cell.n, 1024, np.int32))

    def call(inputs: Any, layer: Any, state: jax_nvfp4.DeltaState) -> tuple[jax.Array, jax_nvfp4.DeltaState]:
        (x, starts, weights), (slots, conv) = inputs, layer
        return jax_nvfp4.gated_delta_rule(x, state, slots, starts, conv=conv, **weights)

    layers = [(slots, conv) for slots in np.arange(count * cell.n, dtype=np.int32).reshape(count, -1)]
    return Workload(call, (x, starts, weights), layers, jax_nvfp4.DeltaState.create(count * cell.n, *DELTA_HEADS))


def _quantize(cell: Cell, contender: str) -> Workload:
    def call(_: None, dense: jax.Array, __: None) -> tuple[jax.Array, None]:
        return jax.tree.leaves(jax_nvfp4.quantize(dense, method=cell.format))[0], None

    return Workload(call, None, _cold(_normal((cell.k, cell.n), cell.dtype)))


def workload(cell: Cell, contender: str) -> Workload:
    builders = {
        "experts": _experts,
        "gemv": _gemv,
        "qkv": _qkv,
        "attention": _attention,
        "delta": _delta,
        "quantize": _quantize,
    }
    return builders.get(cell.suite, _matmul)(cell, contender)
