"""`fused_qkv`: the attention projections, their norms and RoPE, and the store into a paged cache."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jax_nvfp4 import _cache
from jax_nvfp4._base import checks, extension, meshes
from jax_nvfp4._cache import PagedKVCache
from jax_nvfp4._ops import projection
from jax_nvfp4._ops.matmul import matmul
from jax_nvfp4._ops.norm import before_product
from jax_nvfp4._ops.projection import check_activations, fold_smoothing, weight_buffers
from jax_nvfp4._ops.qkv_backward import result_tangents
from jax_nvfp4._ops.qkv_reference import HEAD_NORMS, Spec, reference, split, weights_of
from jax_nvfp4._runtime.declaration import Access, Buffer, Launch
from jax_nvfp4._runtime.operation import Operation
from jax_nvfp4._weight.weight import (
    QuantizedWeight,
    check_one_piece,
    is_shard,
    matrix_shape,
    pre_quant_scale,
    weight_axes,
    weight_specs,
)

_OF_PRODUCT = ("x", "joined", "separate", "norm", "bias", "addend")


def _check_rope(cos: Any, sin: Any, rows: tuple[int, ...], head_dim: int) -> None:
    if cos.ndim == 0 or cos.shape[:-1] != rows or cos.shape[-1] not in range(4, head_dim // 2 + 1, 4):
        raise ValueError(
            f"fused_qkv: rope's cos has shape {cos.shape}; it must be {(*rows, head_dim // 2)}, head_dim / 2 for each "
            "row of x, or end in a smaller multiple of 4 to turn a part of each head"
        )
    checks.floats("fused_qkv: rope's sin", sin, cos.shape, "that of cos")


def _contract(spec: Spec, cache: PagedKVCache, slots: Any, **operands: Any) -> list[jax.ShapeDtypeStruct]:
    _cache.check_leaves("fused_qkv", cache)
    if "x" in operands:
        x, k, n = operands["x"], weights_of(operands)[0].shape[0], sum(spec.widths(cache))
        projection.check_inputs(
            "fused_qkv", x, operands.get("norm"), operands.get("bias"), operands.get("addend"), k, n
        )
        rows = x.shape[:-1]
    else:
        rows = operands["projected"][0].shape[:-1]
    head_dim = cache.k.shape[-1]
    checks.dtype("fused_qkv: slots", slots.dtype, [jnp.int32, jnp.int64])
    if slots.shape != rows:
        raise ValueError(f"fused_qkv: slots has shape {slots.shape}; it must be {rows}, one per row of x")
    for name in HEAD_NORMS:
        checks.floats(f"fused_qkv: {name}", operands.get(name), (head_dim,), "the cache's head_dim")
    if "rope" in operands:
        cos, sin = operands["rope"]
        _check_rope(cos, sin, rows, head_dim)
    pages = jax.ShapeDtypeStruct(cache.k.shape, cache.k.dtype)
    return [jax.ShapeDtypeStruct((*rows, spec.q_heads, head_dim), spec.q_dtype), pages, pages]


def _launch(spec: Spec, cache: PagedKVCache, slots: Any, **operands: Any) -> Launch:
    *_, kv_heads, head_dim = cache.k.shape
    options = {"q_heads": spec.q_heads, "kv_heads": kv_heads, "head_dim": head_dim, "eps": spec.eps}
    options |= {f"has_{name}": name in spec.head_norms for name in HEAD_NORMS}
    if "rope" in operands:
        options["angles"] = operands["rope"][0].shape[-1]
    if "x" not in operands:
        return Launch(options)
    product = projection.launch(operands["x"], weights_of(operands)[0].format, operands.get("norm"), spec.eps)
    # Where a GPU or a format takes a second launch for the heads, the first leaves its sums here, some rows at a time.
    rows = jax.core.min_dim(math.prod(slots.shape), extension.load().PROJECTED_ROWS)
    scratch = {**product.scratch, "projected": jax.ShapeDtypeStruct((rows, sum(spec.widths(cache))), jnp.float32)}
    return Launch({**product.options, **options}, scratch, product.padding)


def _jvp(spec: Spec, implementation: str | None, operands: dict, tangents: dict) -> tuple[list, list]:
    results = _FUSED_QKV(spec, implementation, **operands)
    return results, result_tangents(spec, implementation, operands, tangents, results)


_FUSED_QKV: Operation = Operation(
    name="fused_qkv",
    operands={
        # A call has `x` with one `joined` weight or three `separate` ones, or else it has Q, K and V `projected`.
        "x": Buffer(Access.AWAITED),
        "joined": weight_buffers(),
        "separate": weight_buffers("wq_") | weight_buffers("wk_") | weight_buffers("wv_"),
        "norm": Buffer(Access.EARLY),
        "bias": Buffer(Access.EARLY),
        "addend": Buffer(Access.AWAITED),
        "projected": dict.fromkeys(("q_projected", "k_projected", "v_projected"), Buffer(Access.AWAITED)),
        "cache": {
            "k": Buffer(Access.UPDATED, result="k_out", bulky=True),
            "v": Buffer(Access.UPDATED, result="v_out", bulky=True),
            "k_scale": Buffer(Access.EARLY),
            "v_scale": Buffer(Access.EARLY),
        },
        "slots": Buffer(Access.EARLY),
        **dict.fromkeys(HEAD_NORMS, Buffer(Access.EARLY)),
        "rope": {"cos": Buffer(Access.EARLY), "sin": Buffer(Access.EARLY)},
        "q_scale": Buffer(Access.EARLY),
    },
    results=("q_out", "k_out", "v_out"),
    options={
        **projection.OPTIONS,
        **{f"has_{name}": bool for name in HEAD_NORMS},
        "q_heads": int,
        "kv_heads": int,
        "head_dim": int,
        "angles": int,
        "eps": float,
    },
    scratch=(*projection.SCRATCH, "projected"),
    contract=_contract,
    reference=reference,
    launch=_launch,
    jvp=_jvp,
)


def _projected(
    spec: Spec,
    implementation: str | None,
    weights: Sequence[QuantizedWeight],
    x: jax.Array,
    added: dict[str, jax.Array],
    norm: jax.Array | None = None,
) -> tuple[jax.Array, ...]:
    """Each weight's float32 sums, from a `matmul` of its own. `added` has any `bias` and `addend`."""
    parts = {name: split(array, [w.shape[1] for w in weights]) for name, array in added.items()}
    projected = []
    for i, w in enumerate(weights):
        own: dict[str, Any] = {name: pieces[i] for name, pieces in parts.items()}
        projected.append(
            matmul(x, w, norm=norm, eps=spec.eps, out_dtype=jnp.float32, implementation=implementation, **own)
        )
    return tuple(projected)


def unfused(
    spec: Spec, implementation: str | None, keep: Callable[..., jax.Array] | None, **operands: Any
) -> list[jax.Array]:
    """The operation for `recomputed`: a `matmul` for the float32 sums, which go through `keep`, and then the heads."""
    if "x" in operands:
        x, weights = operands["x"], weights_of(operands)
        if "norm" in operands:
            x = before_product(x, operands["norm"], spec.eps, implementation)
        added = {name: array for name, array in operands.items() if name in ("bias", "addend")}
        sums = _projected(spec, implementation, weights, x, added)
        operands = {name: value for name, value in operands.items() if name not in _OF_PRODUCT}
        parts = split(sums[0], spec.widths(operands["cache"])) if len(sums) == 1 else sums
        operands["projected"] = tuple(map(keep, parts) if keep else parts)
    return _FUSED_QKV(spec, implementation, **operands)


def _q_heads(weights: Sequence[QuantizedWeight], kv_heads: int, head_dim: int) -> int:
    """How many Q heads the weights have, if their shapes fit the cache."""
    names = ["w"] if len(weights) == 1 else ["wq", "wk", "wv"]
    shapes = [matrix_shape("fused_qkv", w, name) for w, name in zip(weights, names, strict=True)]
    width = kv_heads * head_dim
    cache = f"the cache has {kv_heads} KV heads of {head_dim}"
    for name, shape in zip(names[1:], shapes[1:], strict=True):
        if shape != (shapes[0][0], width):
            raise ValueError(f"fused_qkv: {name} has shape {shape}, but {cache}; it must be {(shapes[0][0], width)}")
    q_width = sum(n for _, n in shapes) - 2 * width
    if q_width < width or q_width % width:
        rule = f"{2 * width} for K and V plus " if len(weights) == 1 else ""
        raise ValueError(
            f"fused_qkv: {names[0]} has {shapes[0][1]} outputs, but {cache}; "
            f"it must have {rule}a multiple of {width} for Q"
        )
    return q_width // head_dim


def _one_kernel_reads(weights: Sequence[QuantizedWeight]) -> bool:
    """Whether they have one format, and take the same activations."""
    first = weights[0]
    return len(weights) == 1 or all(w.format == first.format and pre_quant_scale(w) is None for w in weights)


def _on_device(
    spec: Spec,
    implementation: str | None,
    weights: Sequence[QuantizedWeight],
    x: jax.Array,
    added: dict[str, jax.Array],
    norm: jax.Array | None = None,
    **for_heads: Any,
) -> list[jax.Array]:
    """`added` has any `bias` and `addend`."""
    for w in weights:
        check_one_piece("fused_qkv", w)
    if _one_kernel_reads(weights):
        x, norm, first = fold_smoothing("fused_qkv", x, norm, weights[0])
        joined, separate = (first, None) if len(weights) == 1 else (None, tuple(weights))
        return _FUSED_QKV(spec, implementation, x=x, joined=joined, separate=separate, norm=norm, **added, **for_heads)
    projected = _projected(spec, implementation, weights, x, added, norm)
    return _FUSED_QKV(spec, implementation, projected=projected, **for_heads)


def _badly_split(found: str) -> ValueError:
    return ValueError(
        f"fused_qkv: {found}. Each device needs all the inputs, and the Q, K and V of its own KV heads: pass "
        "(wq, wk, wv), each split by outputs as the cache is by heads. shard(w, P(None, axis), sections=...) makes "
        "them of a joined weight"
    )


def _on_mesh(
    mesh: meshes.AnyMesh,
    spec: Spec,
    implementation: str | None,
    weights: list[QuantizedWeight],
    cache: PagedKVCache,
    added: dict[str, jax.Array],
    **replicated: Any,
) -> list[jax.Array]:
    """Every copy of a page must get every row, so rows are not split."""
    heads = _cache.head_axes("fused_qkv", cache)
    count, is_joined = meshes.count(mesh, heads), len(weights) == 1
    for w in weights:
        if weight_axes(w) != [(), heads] or (is_joined and count > 1):
            raise _badly_split(
                f"{'w' if is_joined else 'a weight'} is split as {meshes.spec(*weight_axes(w))}, and the "
                f"cache as {meshes.spec((), (), heads)}"
            )
    # Each device needs its own part of what is added to Q, to K and to V.
    parts = {name: split(meshes.moved(mesh, array, meshes.spec()), spec.widths(cache)) for name, array in added.items()}
    by_heads = {name: meshes.spec(*[()] * (array.ndim - 1), heads) for name, array in added.items()}

    def on_shards(parts: dict[str, list[jax.Array]], **shards: Any) -> list[jax.Array]:
        own = dataclasses.replace(spec, q_heads=spec.q_heads // count)
        joined = {name: jnp.concatenate(pieces, axis=-1) for name, pieces in parts.items()}
        return _on_device(own, implementation, added=joined, **shards)

    rows = [()] * (replicated["x"].ndim - 1)
    pages = meshes.spec((), (), heads)
    return meshes.per_shard(
        mesh,
        on_shards,
        [meshes.spec(*rows, heads), pages, pages],
        weights=meshes.Placed(weights, [weight_specs(w, [(), heads]) for w in weights], bulky=True),
        cache=_cache.placed(cache, heads),
        parts=meshes.Placed(parts, by_heads),
        **{name: meshes.Placed(tree, meshes.spec()) for name, tree in replicated.items()},
    )


def _as_weights(w: Any) -> list[QuantizedWeight]:
    """The argument `w` as a list of one weight or three. None may be a shard that lacks part of a device's heads."""
    if isinstance(w, Sequence) and len(w) != 3:
        raise ValueError(f"fused_qkv: w has {len(w)} items; it must be one weight, or (wq, wk, wv)")
    weights = list(w) if isinstance(w, Sequence) else [w]
    for one in weights:
        if isinstance(one, QuantizedWeight) and is_shard(one, 0):
            raise _badly_split("w is one shard of a weight split by inputs")
    if isinstance(w, QuantizedWeight) and is_shard(w, 1):
        raise _badly_split("w is one shard of a joined weight")
    return weights


def _as_rope(rope: Any) -> tuple[jax.Array, ...]:
    if not isinstance(rope, Sequence) or len(rope) != 2:
        raise TypeError(f"fused_qkv: rope is a {type(rope).__name__}; it must be a tuple of two arrays, (cos, sin)")
    tables = []
    for name, value in zip(("cos", "sin"), rope, strict=True):
        table = checks.operand(f"fused_qkv: rope's {name}", value)
        checks.dtype(f"fused_qkv: rope's {name}", table.dtype, checks.FLOATS)
        tables.append(table.astype(jnp.float32))
    return tuple(tables)


def fused_qkv(
    x: ArrayLike,
    w: QuantizedWeight | tuple[QuantizedWeight, QuantizedWeight, QuantizedWeight],
    cache: PagedKVCache,
    slots: ArrayLike,
    *,
    q_norm: ArrayLike | bool | None = None,
    k_norm: ArrayLike | bool | None = None,
    v_norm: ArrayLike | bool | None = None,
    eps: float = 1e-6,
    rope: tuple[ArrayLike, ArrayLike] | None = None,
    bias: ArrayLike | None = None,
    addend: ArrayLike | None = None,
    q_scale: ArrayLike | None = None,
    norm: ArrayLike | None = None,
    out_dtype: DTypeLike | None = None,
    implementation: str | None = None,
) -> tuple[jax.Array, PagedKVCache]:
    """Projects `x` to Q, K and V, normalizes the heads, rotates Q and K, and stores K and V.

    Only the results are rounded. It has gradients in every float array but `w` and the scales.

    Args:
      x: bfloat16, float16 or float32 `[..., K]`.
      w: a weight whose outputs are the Q heads, the K heads and the V heads; or a tuple `(wq, wk, wv)`. Where V
        comes from K's projection, give K's weight for both.
      cache: it gets K and V over its scales, which saturate at 448 in E4M3.
      slots: int32 or int64 `[...]`: each row's `page * page_size + offset`. A row whose slot is negative or past the
        cache stores nothing. If two rows have one slot, what it then holds is undefined.
      q_norm, k_norm, v_norm: gains `[head_dim]`, for RMSNorm of each head; or `True`, for one without gains.
      eps: what every norm here adds to the mean square.
      rope: `(cos, sin)`, each `[..., n]`. Feature `i < n` of a head turns with feature `i + n`. `n` is `head_dim / 2`,
        or a smaller multiple of 4, which leaves the features from `2 * n` on as they are.
      bias: `[N]`, for all the outputs.
      addend: `[..., N]`, added after `bias` and before the heads' norms and RoPE, as a LoRA term must be.
      q_scale: a scalar. With it, Q comes back as the E4M3 of `q / q_scale`.
      norm: gains `[K]`, for RMSNorm of `x`, as in `matmul`.
      out_dtype: Q's: bfloat16, float16 or float32, and by default `x`'s. It excludes `q_scale`.
      implementation: as in `matmul`.

    Returns:
      Q as `[..., q_heads, head_dim]`, in `out_dtype` or E4M3; and the updated cache.
    """
    x = checks.operand("fused_qkv: x", x)
    operands: dict[str, Any] = {"x": x, "cache": _cache.operand("fused_qkv", cache)}
    weights = _as_weights(w)
    q_heads = _q_heads(weights, *operands["cache"].k.shape[2:])
    if rope is not None:
        operands["rope"] = _as_rope(rope)
    q_dtype = projection.result_dtype("fused_qkv", out_dtype, x, None)
    if q_scale is not None:
        if out_dtype is not None:
            raise ValueError("fused_qkv: q_scale makes Q E4M3, so it excludes out_dtype")
        operands["q_scale"], q_dtype = checks.scale("fused_qkv: q_scale", q_scale), np.dtype(jnp.float8_e4m3fn)
    norms = zip(HEAD_NORMS, (q_norm, k_norm, v_norm), strict=True)
    head_norms = {name: value for name, value in norms if value is not None and value is not False}
    gains = {name: value for name, value in head_norms.items() if value is not True}
    spec = Spec(q_heads, q_dtype, checks.positive("fused_qkv: eps", eps), tuple(head_norms))

    k, n = weights[0].shape[0], sum(spec.widths(operands["cache"]))
    check_activations("fused_qkv", x, (k, n))
    slots = checks.indices("fused_qkv: slots", slots, [jnp.int32, jnp.int64])
    operands |= checks.operands("fused_qkv", slots=slots, norm=norm, **gains)
    added = checks.operands("fused_qkv", bias=bias, addend=addend)
    projection.check_inputs("fused_qkv", x, operands.get("norm"), added.get("bias"), added.get("addend"), k, n)

    if (mesh := meshes.explicit("fused_qkv", operands, added, weights)) is not None:
        q, keys, values = _on_mesh(mesh, spec, implementation, weights, added=added, **operands)
    else:
        q, keys, values = _on_device(spec, implementation, weights, added=added, **operands)
    return q, dataclasses.replace(cache, k=keys, v=values)
