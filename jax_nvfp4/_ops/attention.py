"""`paged_attention`: causal grouped-query attention over a `PagedKVCache`."""

import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jax_nvfp4 import _cache
from jax_nvfp4._base import checks, extension, meshes
from jax_nvfp4._cache import NARROW_DTYPES, PagedKVCache
from jax_nvfp4._ops import attention_backward, attention_cudnn
from jax_nvfp4._ops.attention_reference import Spec, reference
from jax_nvfp4._runtime.declaration import Access, Buffer, Launch
from jax_nvfp4._runtime.operation import Operation
from jax_nvfp4._runtime.pullback import KEPT, Pullback

_QUERY_DTYPES = (*checks.FLOATS, jnp.float8_e4m3fn)
_LONGEST_CONTEXT = 2**30
_FEW_ROWS = 64  # queries times their heads per KV head, up to which the context is split across the GPU
_MOST_PARTIALS = 2**25  # floats of spans' results in scratch, which is 128 MiB. More spans take several rounds.
_MOST_OWN_PARTIALS = 2**17  # up to which each layer of a chain has its own, which the resident kernel hands on sooner
_SHORTEST_ROUND = 8  # spans, however many queries there are


def _contract(
    spec: Spec, q: Any, cache: PagedKVCache, page_table: Any, positions: Any, **optional: Any
) -> list[jax.ShapeDtypeStruct]:
    """Under `vmap` there are several axes of sequences."""
    _cache.check_leaves("paged_attention", cache)
    _, page_size, kv_heads, head_dim = cache.k.shape
    checks.dtype("paged_attention: q", q.dtype, _QUERY_DTYPES)
    if q.shape[-1] != head_dim or q.shape[-2] % kv_heads or not q.shape[-2]:
        raise ValueError(
            f"paged_attention: q has {q.shape[-2]} heads of {q.shape[-1]}, but the cache has {kv_heads} of {head_dim}; "
            f"q must have a multiple of {kv_heads} heads, of the same size"
        )
    checks.floats("paged_attention: sinks", optional.get("sinks"), q.shape[-2:-1], "one per head of q")
    checks.floats("paged_attention: gate", optional.get("gate"), q.shape, "that of q")
    if positions.shape != q.shape[:-2]:
        raise ValueError(
            f"paged_attention: positions has shape {positions.shape}; it must be {q.shape[:-2]}, one per query"
        )
    most = _LONGEST_CONTEXT // page_size
    width = page_table.shape[-1] if page_table.ndim else 0
    if page_table.shape[:-1] != q.shape[:-3] or (isinstance(width, int) and not 1 <= width <= most):
        raise ValueError(
            f"paged_attention: page_table has shape {page_table.shape}; it must have a row of 1 to {most} pages for "
            f"each of the {q.shape[-4]} sequences"
        )
    return [jax.ShapeDtypeStruct(q.shape, spec.out_dtype)]


def _launch(spec: Spec, q: Any, cache: PagedKVCache, page_table: Any, **_: Any) -> Launch:
    _pages, page_size, kv_heads, head_dim = cache.k.shape
    queries, group, width = q.shape[-3], q.shape[-2] // kv_heads, page_table.shape[-1]
    if not isinstance(width, int):
        raise ValueError(f"paged_attention: page_table's width is the symbol {width}; on the GPU it must be a number")
    options = {
        "head_dim": head_dim,
        "kv_heads": kv_heads,
        "group": group,
        "table_width": width,
        "page_shift": page_size.bit_length() - 1,
        "softmax_scale": spec.softmax_scale,
        "soft_cap": spec.soft_cap or 0.0,
        "window": spec.window,
    }
    is_decode = isinstance(queries, int) and (queries <= 1 or queries * group <= _FEW_ROWS)
    if not is_decode:
        return Launch(options)
    # Decode cuts each context into spans, and a second kernel merges their partial results.
    native = extension.load()
    spans = native.most_spans(head_dim, cache.k.dtype.itemsize, width * page_size, spec.window)
    floats = native.partial_floats(head_dim)
    that_fit = _MOST_PARTIALS // jax.core.max_dim(math.prod(q.shape[:-1]) * floats, 1)
    slots = jax.core.min_dim(spans, jax.core.max_dim(that_fit, _SHORTEST_ROUND + 1))  # one carries the rounds' total
    partials = jax.ShapeDtypeStruct((*q.shape[:-1], slots, floats), jnp.float32)
    is_small = isinstance(size := math.prod(partials.shape), int) and size <= _MOST_OWN_PARTIALS
    return Launch(options, scratch={"partials": partials}, shares_scratch=not is_small)


def _jvp(spec: Spec, implementation: str | None, operands: dict, tangents: dict) -> tuple[list, list]:
    results = _ATTENTION(spec, implementation, **operands)
    changes = {name: tangents.get(name) for name in ("q", "sinks", "gate")}
    _PULLBACK.refuse({"q_scale or softmax_scale": tangents.get("q_scale")})
    if cache := tangents.get("cache"):
        _PULLBACK.refuse({"cache.k_scale": cache.k_scale, "cache.v_scale": cache.v_scale})
        changes |= {"k": cache.k, "v": cache.v}
    out = results[0] if "gate" in tangents else None
    return results, _PULLBACK(spec, changes, results, implementation, out=out, **operands)


_ATTENTION: Operation = Operation(
    name="paged_attention",
    operands={
        "q": Buffer(Access.AWAITED, rows=True),
        "cache": {
            "k": Buffer(Access.AWAITED, bulky=True),
            "v": Buffer(Access.AWAITED, bulky=True),
            "k_scale": Buffer(Access.EARLY),
            "v_scale": Buffer(Access.EARLY),
        },
        "page_table": Buffer(Access.EARLY, rows=True),
        "positions": Buffer(Access.EARLY, rows=True),
        "q_scale": Buffer(Access.EARLY),
        "sinks": Buffer(Access.EARLY),
        "gate": Buffer(Access.AWAITED, rows=True),
    },
    options={
        "head_dim": int,
        "kv_heads": int,
        "group": int,
        "table_width": int,
        "page_shift": int,
        "softmax_scale": float,
        "soft_cap": float,
        "window": int,
    },
    scratch=("partials",),
    contract=_contract,
    reference=reference,
    launch=_launch,
    jvp=_jvp,
)

_PULLBACK = Pullback(
    name="paged_attention",
    inputs=("q", "k", "v", "sinks", "gate"),
    outputs=("out",),
    kept={**_ATTENTION.operands, "out": KEPT},
    backward=attention_backward.backward,
    on_cuda=attention_cudnn.backward,
    widened={"q": [jnp.float8_e4m3fn], "k": NARROW_DTYPES, "v": NARROW_DTYPES},
)


def _on_mesh(
    mesh: meshes.AnyMesh, spec: Spec, implementation: str | None, cache: PagedKVCache, **operands: jax.Array
) -> jax.Array:
    """The cache stays where it is, and each query's heads go to their KV heads."""
    _contract(spec, cache=cache, **operands)
    heads = _cache.head_axes("paged_attention", cache)
    sequences, queries = meshes.row_axes(operands["q"], 2, heads)
    return meshes.per_shard(
        mesh,
        lambda **shards: _ATTENTION(spec, implementation, **shards)[0],
        meshes.spec(sequences, queries, heads),
        q=meshes.Placed(operands["q"], meshes.spec(sequences, queries, heads)),
        cache=_cache.placed(cache, heads),
        page_table=meshes.Placed(operands["page_table"], meshes.spec(sequences)),
        positions=meshes.Placed(operands["positions"], meshes.spec(sequences, queries)),
        q_scale=meshes.Placed(operands.get("q_scale"), meshes.spec()),
        sinks=meshes.Placed(operands.get("sinks"), meshes.spec(heads)),
        gate=meshes.Placed(operands.get("gate"), meshes.spec(sequences, queries, heads)),
    )


def _window(window: int | None) -> int:
    if window is None:
        return _LONGEST_CONTEXT
    try:
        length = operator.index(window)
    except TypeError:
        raise TypeError(f"paged_attention: window is {window!r}; it must be a Python integer or None") from None
    if length < 1:
        raise ValueError(f"paged_attention: window is {length}; it must be at least 1, or None")
    return min(length, _LONGEST_CONTEXT)


def paged_attention(
    q: ArrayLike,
    cache: PagedKVCache,
    page_table: ArrayLike,
    positions: ArrayLike,
    *,
    softmax_scale: ArrayLike | None = None,
    q_scale: ArrayLike | None = None,
    window: int | None = None,
    sinks: ArrayLike | None = None,
    soft_cap: float | None = None,
    gate: ArrayLike | None = None,
    out_dtype: DTypeLike | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """Each query attends to its sequence's cache, from position 0 to its own, with a float32 softmax.

    What a query does not read cannot reach its result. One that would read a page outside the cache, or a position
    past its table, gets NaN. With the CUDA kernels, a query's bits depend on nothing but what it reads. It has
    gradients in `q`, the cache's keys and values, `sinks` and `gate`.

    Args:
      q: `[B, S, q_heads, head_dim]`, of bfloat16, float16, float32 or E4M3.
      cache: it must already hold the queries' own keys and values.
      page_table: int32 `[B, P]`: the pages of each sequence, in order.
      positions: int32 `[B, S]`. A negative one gives zeros.
      softmax_scale: what multiplies the scores; by default `head_dim ** -0.5`.
      q_scale: what `fused_qkv` divided an E4M3 `q` by.
      window: a query reads only this many positions, its own included.
      sinks: `[q_heads]`. A head's `exp(sink)` joins its softmax's denominator, with no scale. `-inf` is no sink.
      soft_cap: each scaled score `s` becomes `soft_cap * tanh(s / soft_cap)`. Sinks are not capped.
      gate: an array of `q`'s shape. The result is multiplied by its sigmoid before it is rounded.
      out_dtype: bfloat16, float16 or float32; by default `q`'s, or bfloat16 if that is E4M3.
      implementation: as in `matmul`.

    Returns:
      An array of `q`'s shape.
    """
    q = checks.operand("paged_attention: q", q)
    cache = _cache.operand("paged_attention", cache)
    if q.ndim != 4:
        raise ValueError(f"paged_attention: q has shape {q.shape}; it must be [sequences, queries, q_heads, head_dim]")
    if q_scale is not None:
        q_scale = checks.scale("paged_attention: q_scale", q_scale)
    elif q.dtype == jnp.float8_e4m3fn:
        raise ValueError("paged_attention: q is E4M3 but q_scale is None; pass the q_scale that it was made with")
    if isinstance(softmax_scale, jax.core.Tracer):
        q_scale = checks.scale("paged_attention: softmax_scale", softmax_scale) * (1 if q_scale is None else q_scale)
        softmax_scale = 1.0
    if out_dtype is None:
        own = checks.dtype("paged_attention: q", q.dtype, _QUERY_DTYPES)
        out_dtype = jnp.bfloat16 if own == jnp.float8_e4m3fn else own
    default = cache.k.shape[-1] ** -0.5
    spec = Spec(
        checks.positive("paged_attention: softmax_scale", default if softmax_scale is None else softmax_scale),
        None if soft_cap is None else checks.positive("paged_attention: soft_cap", soft_cap),
        _window(window),
        checks.dtype("paged_attention: out_dtype", out_dtype, checks.FLOATS),
    )
    page_table = checks.indices("paged_attention: page_table", page_table, [jnp.int32])
    positions = checks.indices("paged_attention: positions", positions, [jnp.int32])
    operands = checks.operands(
        "paged_attention", q=q, page_table=page_table, positions=positions, q_scale=q_scale, sinks=sinks, gate=gate
    )
    if (mesh := meshes.explicit("paged_attention", operands, cache)) is not None:
        return _on_mesh(mesh, spec, implementation, cache, **operands)
    return _ATTENTION(spec, implementation, cache=cache, **operands)[0]
