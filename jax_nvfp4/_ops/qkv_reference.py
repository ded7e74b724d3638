"""`fused_qkv` in plain JAX. It is the specification of the kernels."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_nvfp4._cache import PagedKVCache
from jax_nvfp4._ops import projection
from jax_nvfp4._ops.projection import plus, rms_norm
from jax_nvfp4._weight.weight import QuantizedWeight

_LARGEST_E4M3 = 448
HEAD_NORMS = ("q_norm", "k_norm", "v_norm")


@dataclasses.dataclass(frozen=True)
class Spec:
    q_heads: int
    q_dtype: np.dtype
    eps: float
    head_norms: tuple[str, ...]
    """Those of `HEAD_NORMS` that apply. One that has gains is an operand too."""

    def widths(self, cache: PagedKVCache) -> list[int]:
        """The outputs of Q, K and V."""
        *_, kv_heads, head_dim = cache.k.shape
        return [self.q_heads * head_dim, kv_heads * head_dim, kv_heads * head_dim]


def split(array: jax.Array, widths: Sequence[int]) -> list[jax.Array]:
    return jnp.split(array, np.cumsum(widths)[:-1], axis=-1)


def weights_of(operands: dict[str, Any]) -> Sequence[QuantizedWeight]:
    return [operands["joined"]] if "joined" in operands else operands["separate"]


def _rotated(heads: jax.Array, rope: Sequence[jax.Array]) -> jax.Array:
    cos, sin = (table[..., None, :] for table in rope)
    low, high, unturned = jnp.split(heads, [cos.shape[-1], 2 * cos.shape[-1]], axis=-1)
    return jnp.concatenate([low * cos - high * sin, high * cos + low * sin, unturned], axis=-1)


def _rounded(heads: jax.Array, scale: ArrayLike, dtype: np.dtype) -> jax.Array:
    heads = heads / scale
    if dtype == jnp.float8_e4m3fn:  # whose cast gives NaN on overflow
        heads = jnp.clip(heads, -_LARGEST_E4M3, _LARGEST_E4M3)
    return heads.astype(dtype)


def places(pages: jax.Array, slots: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each slot's page and offset. The page of one that stores nothing is past the cache."""
    count, page_size = pages.shape[:2]
    capacity = count * page_size
    slots = jnp.where((slots >= 0) & (slots < capacity), slots, capacity)  # a negative index would wrap, not drop
    return slots // page_size, slots % page_size


def heads(
    spec: Spec, product: Callable[..., jax.Array], cache: PagedKVCache, slots: jax.Array, **operands: Any
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Q, K and V in float32, before their scales and rounding. `product(x, w, norm)` multiplies by one weight."""
    if "x" in operands:
        parts = [product(operands["x"], w, operands.get("norm")) for w in weights_of(operands)]
        total = plus(plus(jnp.concatenate(parts, axis=-1), operands.get("bias")), operands.get("addend"))
        projected = split(total, spec.widths(cache))
    else:
        projected = operands["projected"]
    head_dim = cache.k.shape[-1]
    by_head = (flat.reshape(*slots.shape, flat.shape[-1] // head_dim, head_dim) for flat in projected)
    q, k, v = (
        rms_norm(part, operands.get(name), spec.eps) if name in spec.head_norms else part
        for name, part in zip(HEAD_NORMS, by_head, strict=True)
    )
    if "rope" in operands:
        q, k = _rotated(q, operands["rope"]), _rotated(k, operands["rope"])
    return q, k, v


def reference(spec: Spec, cache: PagedKVCache, slots: jax.Array, **operands: Any) -> list[jax.Array]:
    q, k, v = heads(spec, functools.partial(projection.reference, eps=spec.eps), cache, slots, **operands)
    where = places(cache.k, slots)
    return [
        # Without the barrier, XLA on a GPU drops this rounding when the next operation widens Q again.
        jax.lax.optimization_barrier(_rounded(q, operands.get("q_scale", 1), spec.q_dtype)),
        cache.k.at[where].set(_rounded(k, cache.k_scale, cache.k.dtype), mode="drop"),
        cache.v.at[where].set(_rounded(v, cache.v_scale, cache.v.dtype), mode="drop"),
    ]
