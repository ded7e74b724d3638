"""`fused_qkv`: the attention projections, their norms and RoPE, and the store into a paged cache."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.typing import ArrayLike

from jax_nvfp4 import _cache
from jax_nvfp4._base import checks, extension, meshes
from jax_nvfp4._cache import PagedKVCache
from jax_nvfp4._ops.matmul import matmul
from jax_nvfp4._ops.projection import Projection, check_activations, plus, rms_norm, smoothed
from jax_nvfp4._runtime.custom_call import Launch
from jax_nvfp4._runtime.primitive import Operation, result_like
from jax_nvfp4._weight.weight import QuantizedWeight, check_one_piece, is_shard, matrix_shape, weight_axes, weight_specs

_KINDS = ("q", "k", "v")


@dataclasses.dataclass(frozen=True)
class _Spec:
    """The operands are `x` with `packed` and `scale`, or `x` with those of `wq_`, `wk_` and `wv_`. Where there is no
    `projection`, they are `q_projected`, `k_projected` and `v_projected` instead."""

    projection: Projection | None
    q_heads: int
    q_dtype: np.dtype
    eps: float

    def widths(self, cache: Any) -> list[int]:
        *_, kv_heads, head_dim = cache.shape
        return [self.q_heads * head_dim, kv_heads * head_dim, kv_heads * head_dim]

    def weights(self, operands: dict[str, Any]) -> list[tuple[Projection, Any, Any]]:
        assert self.projection
        if "packed" in operands:
            return [(self.projection, operands["packed"], operands["scale"])]
        return [
            (dataclasses.replace(self.projection, n=n), operands[f"w{kind}_packed"], operands[f"w{kind}_scale"])
            for kind, n in zip(_KINDS, self.widths(operands["k"]), strict=True)
        ]


def _contract(spec: _Spec, **operands: ShapedArray) -> list[ShapedArray]:
    k, v, slots = operands["k"], operands["v"], operands["slots"]
    _cache.check_leaves("fused_qkv", k, v, operands["k_scale"], operands["v_scale"])
    x = operands["x" if spec.projection else "q_projected"]
    if spec.projection:
        spec.projection.check_inputs("fused_qkv", x, operands.get("norm"), operands.get("bias"))
        for projection, packed, scale in spec.weights(operands):
            projection.check_leaves("fused_qkv", packed, scale)
    rows, head_dim = x.shape[:-1], k.shape[-1]
    checks.dtype("fused_qkv: slots", slots.dtype, [jnp.int32, jnp.int64])
    if slots.shape != rows:
        raise ValueError(f"fused_qkv: slots has shape {slots.shape}; it must be {rows}, one per row of x")
    for name in ("q_norm", "k_norm"):
        checks.floats(f"fused_qkv: {name}", operands.get(name), (head_dim,), "the cache's head_dim")
    for name in ("cos", "sin"):
        checks.floats(
            f"fused_qkv: rope's {name}", operands.get(name), (*rows, head_dim // 2), "head_dim / 2 for each row of x"
        )
    return [result_like(x, (*rows, spec.q_heads, head_dim), spec.q_dtype), k, v]


def _reference(spec: _Spec, **operands: jax.Array) -> list[jax.Array]:
    cache, slots = operands["k"], operands["slots"]
    if spec.projection:
        x, norm = operands["x"], operands.get("norm")
        parts = [projection.reference(x, packed, scale, norm) for projection, packed, scale in spec.weights(operands)]
        projected = _split(plus(jnp.concatenate(parts, axis=-1), operands.get("bias")), spec.widths(cache))
    else:
        projected = [operands[f"{kind}_projected"] for kind in _KINDS]

    results = []
    for kind, flat in zip(_KINDS, projected, strict=True):
        y = flat.reshape(*slots.shape, flat.shape[-1] // cache.shape[-1], cache.shape[-1])
        if f"{kind}_norm" in operands:
            y = rms_norm(y, operands[f"{kind}_norm"], spec.eps)
        if "cos" in operands and kind != "v":
            cos, sin = (operands[name][..., None, :].astype(jnp.float32) for name in ("cos", "sin"))
            low, high = jnp.split(y, 2, axis=-1)
            y = jnp.concatenate([low * cos - high * sin, high * cos + low * sin], axis=-1)
        y /= operands.get(f"{kind}_scale", 1)
        dtype = spec.q_dtype if kind == "q" else cache.dtype
        y = (jnp.clip(y, -448, 448) if dtype == jnp.float8_e4m3fn else y).astype(dtype)
        if kind != "q":
            pages, page_size = cache.shape[:2]
            inside = jnp.where((slots >= 0) & (slots < pages * page_size), slots, pages * page_size)
            y = operands[kind].at[inside // page_size, inside % page_size].set(y, mode="drop")
        results.append(y)
    return results


def _launch(spec: _Spec, **operands: ShapedArray) -> Launch:
    launch = Launch({})
    if spec.projection:
        launch = spec.projection.launch(operands["x"], operands.get("norm"))
        # For a GPU or a format that takes a second launch.
        rows = jax.core.min_dim(math.prod(operands["slots"].shape), extension.load().PROJECTED_ROWS)
        projected = jax.ShapeDtypeStruct((rows, spec.projection.n), jnp.float32)
        launch = dataclasses.replace(launch, scratch={**launch.scratch, "projected": projected})
    *_, kv_heads, head_dim = operands["k"].shape
    fields = {**launch.fields, "q_heads": spec.q_heads, "kv_heads": kv_heads, "head_dim": head_dim, "eps": spec.eps}
    return dataclasses.replace(
        launch, fields=fields, results=("q_out", "k_out", "v_out"), updates={"k_out": "k", "v_out": "v"}
    )


_FUSED_QKV = Operation("fused_qkv", _contract, _reference, _launch, rows=frozenset())


def _split(array: jax.Array, widths: Sequence[int]) -> list[jax.Array]:
    return jnp.split(array, np.cumsum(widths)[:-1], axis=-1)


def _q_heads(weights: Sequence[QuantizedWeight], kv_heads: int, head_dim: int) -> int:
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


def _on_device(
    spec: _Spec,
    implementation: str | None,
    x: jax.Array,
    weights: Sequence[QuantizedWeight],
    norm: jax.Array | None = None,
    bias: jax.Array | None = None,
    **operands: Any,
) -> list[jax.Array]:
    first, widths = weights[0], spec.widths(operands["k"])
    for one in weights:
        check_one_piece("fused_qkv", one)
    alike = len(weights) == 1 or all(w.format == first.format and w._pre_quant_scale is None for w in weights)
    if alike and first.format != "f32":
        spec = dataclasses.replace(spec, projection=Projection(first.format, first.shape[0], sum(widths), spec.eps))
        operands["x"], operands["norm"] = smoothed("fused_qkv", x, norm, first)
        operands["bias"] = bias
        for prefix, one in zip([""] if len(weights) == 1 else ["wq_", "wk_", "wv_"], weights, strict=True):
            operands[f"{prefix}packed"], operands[f"{prefix}scale"] = one._packed, one._scale
    else:
        biases = [None] * len(weights) if bias is None else _split(bias, [one.shape[1] for one in weights])
        parts = [
            matmul(x, one, bias=own, norm=norm, eps=spec.eps, out_dtype=jnp.float32, implementation=implementation)
            for one, own in zip(weights, biases, strict=True)
        ]
        for kind, part in zip(_KINDS, _split(parts[0], widths) if len(parts) == 1 else parts, strict=True):
            operands[f"{kind}_projected"] = part
    return _FUSED_QKV(spec, implementation, **operands)


def _badly_split(found: str) -> ValueError:
    return ValueError(
        f"fused_qkv: {found}. Each device needs all the inputs, and the Q, K and V of its own KV heads: pass "
        "(wq, wk, wv), each split by outputs as the cache is by heads. shard(w, P(None, axis), sections=...) makes "
        "them of a joined weight"
    )


def _on_mesh(
    mesh: meshes.AnyMesh, spec: _Spec, implementation: str | None, weights: list[QuantizedWeight], **operands: jax.Array
) -> list[jax.Array]:
    """Every copy of a page must get every row, so rows are not split."""
    heads = _cache.head_axes("fused_qkv", operands["k"], operands["v"])
    count = meshes.count(mesh, heads)
    for w in weights:
        if weight_axes(w) != [(), heads] or (len(weights) == 1 and count > 1):
            raise _badly_split(
                f"{'w' if len(weights) == 1 else 'a weight'} is split as {meshes.spec(*weight_axes(w))}, and the "
                f"cache as {meshes.spec((), (), heads)}"
            )
    bias = operands.pop("bias", None)
    biases = None if bias is None else _split(meshes.moved(mesh, bias, meshes.spec()), spec.widths(operands["k"]))

    def on_shards(biases: Sequence[jax.Array] = (), **shards: Any) -> list[jax.Array]:
        own = dataclasses.replace(spec, q_heads=spec.q_heads // count)
        return _on_device(own, implementation, bias=jnp.concatenate(biases) if biases else None, **shards)

    pages = meshes.spec((), (), heads)
    return meshes.per_shard(
        mesh,
        on_shards,
        [meshes.spec(*[()] * (operands["x"].ndim - 1), heads), pages, pages],
        weights=(weights, [weight_specs(w, [(), heads]) for w in weights]),
        biases=(biases, meshes.spec(heads)),
        **{name: (array, pages if name in ("k", "v") else meshes.spec()) for name, array in operands.items()},
    )


def fused_qkv(
    x: ArrayLike,
    w: QuantizedWeight | tuple[QuantizedWeight, QuantizedWeight, QuantizedWeight],
    cache: PagedKVCache,
    slots: ArrayLike,
    *,
    q_norm: ArrayLike | None = None,
    k_norm: ArrayLike | None = None,
    eps: float = 1e-6,
    rope: tuple[ArrayLike, ArrayLike] | None = None,
    bias: ArrayLike | None = None,
    q_scale: ArrayLike | None = None,
    norm: ArrayLike | None = None,
    implementation: str | None = None,
) -> tuple[jax.Array, PagedKVCache]:
    """Projects `x` to Q, K and V, normalizes and rotates Q and K, and stores K and V. Only the results are rounded.

    Args:
      x: bfloat16, float16 or float32 `[..., K]`.
      w: a weight whose outputs are the Q heads, the K heads and the V heads; or a tuple `(wq, wk, wv)`.
      cache: it gets K and V over its scales, which saturate at 448 in E4M3.
      slots: int32 or int64 `[...]`: each row's `page * page_size + offset`. A row whose slot is negative or past the
        cache stores nothing. If two rows have one slot, what it then holds is undefined.
      q_norm, k_norm: gains `[head_dim]`, for RMSNorm of each head.
      eps: what every norm here adds to the mean square.
      rope: `(cos, sin)`, each `[..., head_dim/2]`. Feature `i` turns with feature `i + head_dim/2`.
      bias: `[N]`, for all the outputs.
      q_scale: a scalar. With it, Q comes back as the E4M3 of `q / q_scale`.
      norm: gains `[K]`, for RMSNorm of `x`, as in `matmul`.
      implementation: as in `matmul`.

    Returns:
      Q as `[..., q_heads, head_dim]`, in `x`'s dtype or E4M3; and the updated cache.
    """
    x = checks.operand("fused_qkv: x", x)
    operands: dict[str, Any] = _cache.leaves("fused_qkv", cache)
    if isinstance(w, Sequence) and len(w) != 3:
        raise ValueError(f"fused_qkv: w has {len(w)} items; it must be one weight, or (wq, wk, wv)")
    weights = list(w) if isinstance(w, Sequence) else [w]
    for one in weights:
        if isinstance(one, QuantizedWeight) and (is_shard(one, 0) or (is_shard(one, 1) and len(weights) == 1)):
            raise _badly_split(
                f"w is one shard of a {'weight split by inputs' if is_shard(one, 0) else 'joined weight'}"
            )
    q_heads = _q_heads(weights, *operands["k"].shape[2:])
    if rope is not None:
        if not isinstance(rope, Sequence) or len(rope) != 2:
            raise TypeError(f"fused_qkv: rope is a {type(rope).__name__}; it must be a tuple of two arrays, (cos, sin)")
        for name, value in zip(("cos", "sin"), rope, strict=True):
            part = checks.operand(f"fused_qkv: rope's {name}", value)
            checks.dtype(f"fused_qkv: rope's {name}", part.dtype, checks.FLOATS)
            operands[name] = part.astype(jnp.float32)
    if q_scale is not None:
        operands["q_scale"] = checks.scale("fused_qkv: q_scale", q_scale)
    eps = checks.positive("fused_qkv: eps", eps)
    spec = _Spec(None, q_heads, np.dtype(x.dtype if q_scale is None else jnp.float8_e4m3fn), eps)

    k, n = weights[0].shape[0], sum(spec.widths(operands["k"]))
    check_activations("fused_qkv", x, k, n)
    operands["slots"] = checks.indices("fused_qkv: slots", slots, [jnp.int32, jnp.int64])
    operands = checks.operands("fused_qkv", **operands, x=x, bias=bias, norm=norm, q_norm=q_norm, k_norm=k_norm)
    checks.floats("fused_qkv: bias", operands.get("bias"), (n,), "one per output")

    if (mesh := meshes.explicit("fused_qkv", operands, weights)) is not None:
        q, keys, values = _on_mesh(mesh, spec, implementation, weights, **operands)
    else:
        q, keys, values = _on_device(spec, implementation, weights=weights, **operands)
    return q, dataclasses.replace(cache, k=keys, v=values)
