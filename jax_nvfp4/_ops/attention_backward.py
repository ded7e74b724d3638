"""The backward pass of `paged_attention`, for every call and platform: a block of queries against a block of keys.

The kernels keep no logsumexp, so a block of queries goes over its keys twice: for the softmax's sums, and then for the
gradients. With p the softmax's weights and dp = dy . v, a logit's cotangent is p * (dp - the mean of dp under p).

In the einsums, b is a sequence, s a query, t a token of the context, h a KV head, g one of its Q heads, and d a
feature. On a GPU they multiply in TF32, which holds 16-bit and E4M3 values exactly.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_nvfp4._cache import PagedKVCache
from jax_nvfp4._ops.attention_reference import Spec
from jax_nvfp4._ops.backward import block_size, from_blocks, in_blocks, zeros_beside
from jax_nvfp4._runtime.pullback import Types

_MOST_QUERIES = 512  # in a block
_MOST_KEYS = 512


class _Context(NamedTuple):
    """What every block of queries reads."""

    spec: Spec
    cache: PagedKVCache
    page_table: jax.Array  # [b, pages]
    scale: jax.Array  # from a product of stored values to a logit
    sinks: jax.Array  # [h, g]

    @property
    def length(self) -> int:
        return self.page_table.shape[1] * self.cache.k.shape[1]

    @property
    def keys_per_block(self) -> int:
        return block_size(self.length, _MOST_KEYS)


class _Queries(NamedTuple):
    """A block of them. Padding holds zeros."""

    q: jax.Array  # [b, s, h, g, d]
    dy: jax.Array  # the same: the cotangent of the mean of the stored values
    positions: jax.Array  # [b, s]


class _Tile(NamedTuple):
    """A block of queries against a block of keys."""

    slots: jax.Array  # [b, t], past the cache for a token that none of the queries reads
    keys: jax.Array  # [b, t, h, d]
    logits: jax.Array  # [b, h, g, s, t], and -inf where the query does not see the token
    slope: jax.Array | float  # of the soft cap
    dp: jax.Array


def _tile(context: _Context, queries: _Queries, block: jax.Array) -> _Tile:
    spec, cache = context.spec, context.cache
    pages, page_size = cache.k.shape[:2]
    tokens = block * context.keys_per_block + jnp.arange(context.keys_per_block, dtype=jnp.int32)
    age = queries.positions[:, :, None] - tokens[None, None]
    visible = (queries.positions[:, :, None] >= 0) & (age >= 0) & (age < spec.window)

    page = jnp.take(context.page_table, tokens // page_size, axis=1, mode="fill", fill_value=-1)
    is_read = visible.any(axis=1) & (page >= 0) & (page < pages)
    slots = jnp.where(is_read, page * page_size + tokens[None] % page_size, pages * page_size)
    keys, values = (
        jnp.take(array.reshape(-1, *array.shape[2:]), slots, axis=0, mode="clip").astype(jnp.float32)
        for array in (cache.k, cache.v)
    )
    # A weight of zero does not hide a NaN. So a bad token holds zeros, and has a NaN logit for the queries that see it.
    sound = is_read[..., None] & (jnp.isfinite(keys) & jnp.isfinite(values)).all(axis=-1)
    keys, values = (jnp.where(sound[..., None], array, 0) for array in (keys, values))

    logits = jnp.einsum("bshgd,bthd->bhgst", queries.q, keys) * context.scale
    slope: jax.Array | float = 1.0
    if spec.soft_cap is not None:
        capped = jnp.tanh(logits / spec.soft_cap)
        logits, slope = spec.soft_cap * capped, 1 - capped * capped
    logits = jnp.where(sound.swapaxes(1, 2)[:, :, None, None], logits, jnp.nan)
    logits = jnp.where(visible[:, None, None], logits, -jnp.inf)
    return _Tile(slots, keys, logits, slope, jnp.einsum("bshgd,bthd->bhgst", queries.dy, values))


def _blocks_seen(context: _Context, positions: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The range of the blocks of keys that causality and the window leave to these queries."""
    earliest = jnp.where(positions < 0, context.length, positions).min() - (context.spec.window - 1)
    latest = jnp.minimum(positions.max(), context.length - 1)
    return jnp.maximum(earliest, 0) // context.keys_per_block, latest // context.keys_per_block + 1


def _softmax_sums(context: _Context, queries: _Queries) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Each `[b, h, g, s, 1]`: the largest logit, one over the softmax's denominator, and the mean of dp."""

    def add(block: jax.Array, sums: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        before, total, weighted = sums
        tile = _tile(context, queries, block)
        largest = jnp.maximum(before, tile.logits.max(axis=-1, keepdims=True))
        shrink, weights = jnp.exp(before - largest), jnp.exp(tile.logits - largest)
        total = total * shrink + weights.sum(axis=-1, keepdims=True)
        return largest, total, weighted * shrink + (weights * tile.dp).sum(axis=-1, keepdims=True)

    b, s, h, g, _ = queries.q.shape
    zeros = zeros_beside(queries.q, (b, h, g, s, 1))
    sinks = zeros + context.sinks[None, :, :, None, None]
    largest = jnp.maximum(sinks, jnp.finfo(jnp.float32).min)  # finite, so that no difference is of two infinities
    start = (largest, jnp.exp(sinks - largest), zeros)
    largest, total, weighted = jax.lax.fori_loop(*_blocks_seen(context, queries.positions), add, start)

    positions = queries.positions[:, None, None, :, None]
    inverse = jnp.where(positions < 0, 0, jnp.where(positions < context.length, 1 / total, jnp.nan))
    return largest, inverse, weighted * inverse


def _query_block(
    context: _Context, queries: _Queries, dk: jax.Array, dv: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
    """Adds to `dk` and `dv`, which are by slot, and gives them after these queries' `dq` and their part of `dsinks`."""
    largest, inverse, mean_dp = _softmax_sums(context, queries)

    def add(block: jax.Array, totals: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        dq, dk, dv = totals
        tile = _tile(context, queries, block)
        p = jnp.exp(tile.logits - largest) * inverse
        dscores = jnp.where(tile.logits == -jnp.inf, 0, p * (tile.dp - mean_dp) * tile.slope * context.scale)
        return (
            dq + jnp.einsum("bhgst,bthd->bshgd", dscores, tile.keys),
            # Sequences may share pages, so these add.
            dk.at[tile.slots].add(jnp.einsum("bhgst,bshgd->bthd", dscores, queries.q), mode="drop"),
            dv.at[tile.slots].add(jnp.einsum("bhgst,bshgd->bthd", p, queries.dy), mode="drop"),
        )

    start = (zeros_beside(queries.q, queries.q.shape), dk, dv)
    dq, dk, dv = jax.lax.fori_loop(*_blocks_seen(context, queries.positions), add, start)
    p_of_sinks = jnp.exp(context.sinks[None, :, :, None, None] - largest) * inverse  # whose dp is zero
    return dq, -(p_of_sinks * mean_dp).sum(axis=(0, 3, 4)), dk, dv


def through_gate(
    wanted: Types, dy: jax.Array, positions: jax.Array, gate: jax.Array | None = None, out: Any = None, **_: Any
) -> tuple[jax.Array, dict[str, jax.Array]]:
    """The float32 cotangent of the result before any gate; and by name the gate's own, if it is wanted."""
    dy = dy.astype(jnp.float32)
    if gate is None:
        return dy, {}
    gate, found = gate.astype(jnp.float32), {}
    if "gate" in wanted:
        is_real = positions[..., None, None] >= 0
        found["gate"] = jnp.where(is_real, dy * out.astype(jnp.float32) * jax.nn.sigmoid(-gate), 0)
    return dy * jax.nn.sigmoid(gate), found


def backward(
    spec: Spec,
    wanted: Types,
    cotangents: dict[str, jax.Array],
    q: jax.Array,
    cache: PagedKVCache,
    page_table: jax.Array,
    positions: jax.Array,
    q_scale: jax.Array | float = 1.0,
    sinks: jax.Array | None = None,
    gate: jax.Array | None = None,
    out: Any = None,
) -> dict[str, jax.Array]:
    """Those of `q` and the cache are for the stored values, without their scales. Only the gate's needs `out`."""
    if 0 in q.shape:
        return {name: zeros_beside(q, type.shape) for name, type in wanted.items()}
    is_real = positions[..., None, None] >= 0
    dy, found = through_gate(wanted, cotangents["out"], positions, gate, out)

    pages, page_size, kv_heads, head_dim = cache.k.shape
    sequences, (count, q_heads) = math.prod(q.shape[:-3]), q.shape[-3:-1]  # `vmap` makes several axes of sequences
    sinks = jnp.full(q_heads, -jnp.inf, jnp.float32) if sinks is None else sinks.astype(jnp.float32)
    scale = spec.softmax_scale * cache.k_scale * q_scale
    context = _Context(spec, cache, page_table.reshape(sequences, -1), scale, sinks.reshape(kv_heads, -1))

    size = block_size(count, _MOST_QUERIES)
    by_head = (sequences, count, kv_heads, q_heads // kv_heads, head_dim)
    blocks = _Queries(
        q=in_blocks(jnp.where(is_real, q.astype(jnp.float32), 0).reshape(by_head), size),
        dy=in_blocks(jnp.where(is_real, dy * cache.v_scale, 0).reshape(by_head), size),
        positions=in_blocks(positions.reshape(sequences, count), size, padding=-1),
    )

    def step(by_slot: tuple[jax.Array, jax.Array], queries: _Queries) -> tuple[Any, Any]:
        dq, dsinks, dk, dv = _query_block(context, queries, *by_slot)
        return (dk, dv), (dq, dsinks)

    zeros = zeros_beside(q, (pages * page_size, kv_heads, head_dim))
    (dk, dv), (dq, dsinks) = jax.lax.scan(step, (zeros, zeros), blocks)
    return found | {
        "q": from_blocks(dq, count).reshape(q.shape),
        "k": dk.reshape(cache.k.shape),
        "v": dv.reshape(cache.v.shape),
        "sinks": dsinks.sum(axis=0).reshape(q_heads),
    }
