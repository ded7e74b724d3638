"""Paged attention in plain JAX. It is the specification of `cc/attention/`."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_nvfp4._cache import PagedKVCache

_MOST_QUERIES = 512  # of a sequence at a time, so that the scores' memory is linear in the length


@dataclasses.dataclass(frozen=True)
class Spec:
    softmax_scale: float
    soft_cap: float | None
    window: int
    out_dtype: np.dtype


def _contexts(cache: PagedKVCache, page_table: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each sequence's keys and values, as float32 `[..., length, kv_heads, head_dim]`, without their scales."""
    pages, page_size, *heads = cache.k.shape
    shape = (*page_table.shape[:-1], page_table.shape[-1] * page_size, *heads)
    inside = jnp.clip(page_table, 0, pages - 1)
    keys, values = (array[inside].astype(jnp.float32).reshape(shape) for array in (cache.k, cache.v))
    exists = jnp.repeat((page_table >= 0) & (page_table < pages), page_size, axis=-1)[..., None, None]
    # A weight of zero does not hide a NaN among the values, but the mask does hide a NaN score. So a bad value, like
    # a missing page, becomes a NaN key, which spoils the head for just the queries that read it.
    sound = exists & jnp.isfinite(values).all(axis=-1, keepdims=True)
    return jnp.where(sound, keys, jnp.nan), jnp.where(sound, values, 0)


def _attend(
    spec: Spec,
    q: jax.Array,
    cache: PagedKVCache,
    page_table: jax.Array,
    positions: jax.Array,
    q_scale: jax.Array | float = 1.0,
    sinks: jax.Array | None = None,
    gate: jax.Array | None = None,
) -> jax.Array:
    """In the einsums, s is a query, t a token of the context, h a KV head, g one of its Q heads, and d a feature."""
    keys, values = _contexts(cache, page_table)
    length, kv_heads, head_dim = keys.shape[-3:]
    queries = q.astype(jnp.float32).reshape(*q.shape[:-2], kv_heads, q.shape[-2] // kv_heads, head_dim)
    scores = jnp.einsum("...shgd,...thd->...shgt", queries, keys, precision=jax.lax.Precision.HIGHEST)

    positions = positions[..., None, None, None]
    age = positions - jax.lax.broadcasted_iota(jnp.int32, scores.shape, scores.ndim - 1)
    visible = (age >= 0) & (age < spec.window)
    logits = scores * (spec.softmax_scale * cache.k_scale * q_scale)
    if spec.soft_cap is not None:
        logits = spec.soft_cap * jnp.tanh(logits / spec.soft_cap)
    logits = jnp.where(visible, logits, -jnp.inf)
    if sinks is not None:  # one more logit, which has no value
        sinks = jnp.broadcast_to(sinks.astype(jnp.float32).reshape(kv_heads, -1, 1), (*logits.shape[:-1], 1))
        logits = jnp.concatenate([logits, sinks], axis=-1)
    weights = jax.nn.softmax(logits)[..., :length]
    out = jnp.einsum("...shgt,...thd->...shgd", weights, values, precision=jax.lax.Precision.HIGHEST)

    out = jnp.where(positions >= length, jnp.nan, out * cache.v_scale)  # past the table
    if gate is not None:
        factors = jax.nn.sigmoid(gate.astype(jnp.float32)).reshape(out.shape)
        out = jnp.where(jnp.isnan(factors).any(axis=-1, keepdims=True), jnp.nan, out * factors)  # as a bad value does
    out = jnp.where(positions < 0, 0, out)  # padding
    return out.reshape(q.shape).astype(spec.out_dtype)


def reference(spec: Spec, **operands: Any) -> list[jax.Array]:
    shape, axis = operands["q"].shape, operands["positions"].ndim - 1  # that of the queries
    if jax.export.is_symbolic_dim(shape[axis]) or shape[axis] <= _MOST_QUERIES:
        return [_attend(spec, **operands)]
    by_query = {
        name: jnp.moveaxis(jnp.expand_dims(operands.pop(name), axis + 1), axis, 0)
        for name in ("q", "positions", "gate")
        if name in operands
    }
    out = jax.lax.map(lambda one: _attend(spec, **one, **operands), by_query, batch_size=_MOST_QUERIES)
    return [jnp.moveaxis(out, 0, axis).reshape(shape)]
