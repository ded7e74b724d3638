"""The backward pass of `paged_attention` on cuDNN's fused kernels, for the calls that they can express.

cuDNN takes dense bfloat16 sequences in which query `s` is at position `s`. Padding needs no mask of its own: a query
whose cotangent is zero adds nothing to any gradient. Our kernels keep no logsumexp, so cuDNN's forward pass runs first.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from jax_nvfp4._cache import PagedKVCache
from jax_nvfp4._ops import attention_backward
from jax_nvfp4._ops.attention_reference import Spec
from jax_nvfp4._ops.backward import zeros_beside
from jax_nvfp4._runtime.pullback import Types

_TILE = 64  # Sequences are padded to a multiple of it. Shorter ones would be mostly padding, and take the block loop.
_attend = functools.partial(jax.nn.dot_product_attention, is_causal=True, implementation="cudnn")


@functools.cache
def _head_sizes() -> tuple[int, ...]:
    """Those for which this machine's cuDNN has a backward pass."""
    if jax.default_backend() != "gpu":  # a program for CUDA can be lowered without one
        return ()
    example = jax.ShapeDtypeStruct((1, _TILE, 1, 64), jnp.bfloat16)
    try:
        jax.eval_shape(_attend, example, example, example)
    except RuntimeError as error:
        if "cuDNN" not in str(error):  # JAX's way to say that it is missing, or too old for this GPU
            raise
        return ()
    is_hopper = jax.local_devices()[0].compute_capability == "9.0"
    return (64, 128, 256) if is_hopper else (64, 128)


def _serves(spec: Spec, q: jax.Array, cache: PagedKVCache, page_table: jax.Array, sinks: jax.Array | None) -> bool:
    """Whether the types allow cuDNN. Neither the result nor the cache may be more precise than bfloat16."""
    if any(map(jax.export.is_symbolic_dim, (*q.shape, *cache.k.shape, *page_table.shape))) or 0 in q.shape:
        return False
    return (
        spec.soft_cap is None
        and sinks is None
        and spec.out_dtype == jnp.bfloat16
        and cache.k.dtype in (jnp.bfloat16, jnp.float8_e4m3fn)
        and q.shape[-3] >= _TILE
        and q.shape[-1] in _head_sizes()
    )


def _resized(array: jax.Array, size: int, padding: int = 0) -> jax.Array:
    """Cut or padded along its second axis."""
    widths = [(0, 0, 0), (0, size - array.shape[1], 0), *[(0, 0, 0)] * (array.ndim - 2)]
    return jax.lax.pad(array, jnp.array(padding, array.dtype), widths)


def _is_read(positions: jax.Array, window: int) -> jax.Array:
    """For each token of a context, whether any query sees it, if those that are not padding are in their places."""
    tokens = jnp.arange(positions.shape[1], dtype=jnp.int32)[None]
    if window >= positions.shape[1]:
        return tokens <= positions.max(axis=1, keepdims=True)
    next_query = jax.lax.cummin(jnp.where(positions < 0, jnp.iinfo(jnp.int32).max, positions), axis=1, reverse=True)
    return next_query - tokens < window


def _centered(context: jax.Array, is_read: jax.Array) -> jax.Array:
    """Keys or values, less their mean over the tokens that are read. The others hold zeros, and keep them.

    No gradient depends on what all keys or all values share, such as a bias. But cuDNN's roundings grow with it.
    """
    context, is_read = context.astype(jnp.float32), is_read[..., None, None]
    mean = context.sum(axis=1, keepdims=True) / jnp.maximum(is_read.sum(axis=1, keepdims=True, dtype=jnp.float32), 1)
    return jnp.where(is_read, context - mean, 0).astype(jnp.bfloat16)


def backward(spec: Spec, wanted: Types, cotangents: dict[str, jax.Array], **kept: Any) -> dict[str, jax.Array]:
    """`attention_backward.backward`, which also takes over at run time for values that cuDNN would get wrong."""
    q, cache = kept["q"], kept["cache"]
    in_blocks = functools.partial(attention_backward.backward, spec, wanted, cotangents, **kept)
    if not _serves(spec, q, cache, kept["page_table"], kept.get("sinks")):
        return in_blocks()

    pages, page_size, *kv_heads = cache.k.shape
    sequences, count = math.prod(q.shape[:-3]), q.shape[-3]  # `vmap` makes several axes of sequences
    length = count + -count % max(_TILE, page_size)
    positions = _resized(kept["positions"].reshape(sequences, count), length, padding=-1)
    table = _resized(kept["page_table"].reshape(sequences, -1), length // page_size, padding=-1)
    table = jnp.where((table >= 0) & (table < pages), table, pages)
    is_read = _is_read(positions, spec.window)

    def context(array: jax.Array) -> jax.Array:
        """With zeros for what no query reads, and NaN for a page that is missing."""
        taken = jnp.take(array, table, axis=0, mode="fill", fill_value=jnp.nan).reshape(sequences, length, *kv_heads)
        return jnp.where(is_read[..., None, None], taken.astype(jnp.bfloat16), 0)

    keys, values = context(cache.k), context(cache.v)

    def fused() -> dict[str, jax.Array]:
        def dense(array: jax.Array, scale: jax.Array) -> jax.Array:
            """cuDNN's own scale is a constant, so ours go into its operands."""
            scaled = _resized((array.astype(jnp.float32) * scale).reshape(sequences, count, *q.shape[-2:]), length)
            return jnp.where(positions[..., None, None] >= 0, scaled, 0).astype(jnp.bfloat16)

        def by_page(gradient: jax.Array) -> jax.Array:
            """Sequences may share pages, so these add."""
            paged = gradient.astype(jnp.float32).reshape(*table.shape, page_size, *kv_heads)
            return zeros_beside(q, cache.k.shape).at[table].add(paged, mode="drop")

        dy, found = attention_backward.through_gate(wanted, cotangents["out"], **kept)
        scale = cache.k_scale * kept.get("q_scale", 1)
        window = (spec.window - 1, 0) if spec.window < length else None
        attend = functools.partial(_attend, scale=spec.softmax_scale, local_window_size=window)
        _, pull_back = jax.vjp(attend, dense(q, scale), _centered(keys, is_read), _centered(values, is_read))
        dq, dk, dv = pull_back(dense(dy, cache.v_scale))
        dq = (dq[:, :count].astype(jnp.float32) * scale).reshape(q.shape)
        return found | {"q": dq, "k": by_page(dk), "v": by_page(dv)}

    def rounded(branch: Any) -> Any:
        """So that no float32 array leaves the `cond` only to be rounded."""
        return lambda: {name: array.astype(wanted[name].dtype) for name, array in branch().items() if name in wanted}

    in_place = (positions < 0) | (positions == jnp.arange(length, dtype=jnp.int32)[None])
    # cuDNN would spread a value that is not finite to queries that do not see it.
    is_finite = jnp.isfinite(keys) & jnp.isfinite(values)
    return jax.lax.cond((in_place[..., None, None] & is_finite).all(), rounded(fused), rounded(in_blocks))
