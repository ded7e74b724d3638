"""The derivative of `fused_qkv`. JAX differentiates a `matmul` and the reference's heads; only the store is by hand."""

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_nvfp4._cache import NARROW_DTYPES, PagedKVCache
from jax_nvfp4._ops import qkv_reference
from jax_nvfp4._ops.backward import zeros_beside
from jax_nvfp4._ops.matmul import matmul
from jax_nvfp4._ops.qkv_reference import Spec
from jax_nvfp4._runtime.pullback import KEPT, Pullback, Types

_BY_ROW = ("x", "addend", "projected", "rope")


def _store_backward(_: None, wanted: Types, cotangents: dict[str, jax.Array], slots: jax.Array) -> dict[str, jax.Array]:
    """A slot's cotangent goes to the row that was stored there, or else to the cache as it was before."""
    found = {name: zeros_beside(slots, type.shape) for name, type in wanted.items()}
    if "q" in cotangents:
        found["q_heads"] = cotangents["q"]
    for name in ("k", "v"):
        if (pages := cotangents.get(f"cache.{name}")) is not None:
            places = pages.at[qkv_reference.places(pages, slots)]
            found[f"{name}_heads"] = places.get(mode="fill", fill_value=0)
            found[f"{name}_before"] = places.set(0, mode="drop")
    return found


_STORE = Pullback(
    name="fused_qkv",
    inputs=("q_heads", "k_heads", "v_heads", "k_before", "v_before"),
    outputs=("q", "cache.k", "cache.v"),
    kept={"slots": KEPT},
    backward=_store_backward,
    widened={"q": [jnp.float8_e4m3fn], **dict.fromkeys(("k_before", "v_before", "cache.k", "cache.v"), NARROW_DTYPES)},
)

_just_written: weakref.WeakValueDictionary[int, jax.Array] = weakref.WeakValueDictionary()  # by their `id`


def _check_narrow_cache(cache: PagedKVCache, tangent: PagedKVCache, written: Sequence[jax.Array]) -> None:
    """Refuses a narrow cache that brings a tangent from anywhere but an earlier call in the same trace.

    It has then come into a loop or a `checkpoint`, at whose edge JAX gives its cotangent the cache's dtype. Without
    this, JAX would fail on an assertion, where it adds that cotangent to attention's float32 one.
    """
    if cache.k.dtype not in NARROW_DTYPES:
        return
    for pages, change in ((cache.k, tangent.k), (cache.v, tangent.v)):
        if change is not None and _just_written.get(id(pages)) is not pages:
            raise _STORE.too_narrow(f"cache depends on what is differentiated, and is {cache.k.dtype.name}")
    _just_written.update({id(pages): pages for pages in written})


def _with_finite_padding(operands: dict[str, Any]) -> dict[str, Any]:
    """A row of padding has cotangents of zero, which would not hide its NaNs from the gradients of the gains."""
    is_padding = operands["slots"][..., None] < 0
    by_row = {name: operands[name] for name in _BY_ROW if name in operands}
    return operands | jax.tree.map(lambda array: jnp.where(is_padding & ~jnp.isfinite(array), 0, array), by_row)


def _unrounded(spec: Spec, implementation: str | None, operands: dict[str, Any]) -> list[jax.Array]:
    """Q, K and V over their scales, in float32. The kernel does not keep its sums, so this multiplies again."""
    cache = operands["cache"]
    product = functools.partial(matmul, eps=spec.eps, out_dtype=jnp.float32, implementation=implementation)
    q, k, v = qkv_reference.heads(spec, lambda x, w, norm: product(x, w, norm=norm), **operands)
    return [q / operands.get("q_scale", 1), k / cache.k_scale, v / cache.v_scale]


def result_tangents(
    spec: Spec, implementation: str | None, operands: dict[str, Any], tangents: dict[str, Any], results: list[jax.Array]
) -> list[jax.Array]:
    """No rounding is differentiated, nor is E4M3's saturation."""
    tangents = dict(tangents)
    before = tangents.pop("cache", PagedKVCache(*[None] * 4))  # type: ignore[arg-type]
    _STORE.refuse(
        {"cache.k_scale": before.k_scale, "cache.v_scale": before.v_scale, "q_scale": tangents.get("q_scale")}
    )
    _check_narrow_cache(operands["cache"], before, results[1:])
    changes = {"k_before": before.k, "v_before": before.v}
    if tangents:
        operands = _with_finite_padding(operands)
        varied = {name: operands[name] for name in tangents}
        dense = jax.tree.map(
            lambda array, change: jnp.zeros_like(array) if change is None else change, varied, tangents
        )
        _, heads = jax.jvp(lambda varied: _unrounded(spec, implementation, operands | varied), [varied], [dense])
        changes |= zip(("q_heads", "k_heads", "v_heads"), heads, strict=True)
    return _STORE(None, changes, results, slots=operands["slots"])
