"""`sample` in plain JAX, with the method and the random bits of `cc/rowwise/sample.cu`.

A token's *weight* is `exp((logit - largest) / temperature)` in fixed point, so sums are of integers and have no order.
Each filter is a *cutoff* on the logits. Token `i` is in *group* `i % GROUPS`, and the draw is two exponential races:
one among the groups, by their weights, and one among the winner's tokens.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.random import threefry_2x32

GROUPS = 1024
MOST_TOKENS = GROUPS * GROUPS
NO_TOKEN = -1
_LIMB = 2.0**20  # the largest weight is its square

IN_RANGE: dict[str, Callable[[Any], Any]] = {
    "temperature": lambda t: (t == 0) | ((t >= 1e-30) & (t <= 1e30)),
    "top_k": lambda k: k >= 0,
    "top_p": lambda p: (p >= 0) & (p <= 1),
    "min_p": lambda p: (p >= 0) & (p <= 1),
}


class _Weights(NamedTuple):
    """Integers `high * _LIMB + low`, since JAX may have none of 64 bits. A group's sum fits in each int32."""

    high: jax.Array
    low: jax.Array

    @classmethod
    def of(cls, rounded: jax.Array) -> "_Weights":
        high = jnp.floor(rounded / _LIMB)
        return cls(high.astype(jnp.int32), (rounded - high * _LIMB).astype(jnp.int32))

    def by_group(self, kept: jax.Array) -> "_Weights":
        return _Weights(*(jnp.where(kept, limb, 0).sum(axis=0, dtype=jnp.int32) for limb in self))

    def as_float(self) -> jax.Array:
        return self.high.astype(jnp.float32) * _LIMB + self.low.astype(jnp.float32)

    def total(self, kept: jax.Array) -> jax.Array:
        """As a float32. The groups' sums are cut in two again, so that their own sums fit."""
        limbs = jnp.stack(self.by_group(kept))
        upper, lower = (half.sum(axis=-1).astype(jnp.float32) for half in (limbs >> 16, limbs & 0xFFFF))
        high, low = upper * 2.0**16 + lower
        return high * _LIMB + low


def _keys(logits: jax.Array) -> jax.Array:
    """Unsigned integers in the order of the logits, with both zeros equal. XLA may compare a subnormal as zero."""
    bits = jax.lax.bitcast_convert_type(logits, np.dtype(f"uint{8 * logits.dtype.itemsize}")).astype(jnp.uint32)
    sign = np.uint32(1 << (8 * logits.dtype.itemsize - 1))
    return jnp.where(bits >= sign, sign - (bits - sign), sign + bits)


def _cutoff(is_on: jax.Array, bits: int, is_enough: Callable[[jax.Array], jax.Array]) -> jax.Array:
    """The highest key that `is_enough`, found bit by bit; or 0 for a filter that is off."""

    def try_bit(i: jax.Array, cutoff: jax.Array) -> jax.Array:
        higher = cutoff | (np.uint32(1 << (bits - 1)) >> i.astype(jnp.uint32))
        return jnp.where(is_enough(higher), higher, cutoff)

    return jax.lax.fori_loop(0, jnp.where(is_on, bits, 0), try_bit, jnp.zeros_like(is_on, jnp.uint32))


def _race(weights: jax.Array, random_bits: jax.Array) -> jax.Array:
    """An index, with a chance in proportion to its weight: the first to arrive, after exponential waits."""
    uniform = jnp.minimum((random_bits[: len(weights)].astype(jnp.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    return jnp.argmax(weights / -jnp.log1p(-uniform)).astype(jnp.int32)


def _one_row(logits: jax.Array, seed: jax.Array, position: jax.Array, settings: dict[str, jax.Array]) -> jax.Array:
    length, bits = len(logits), 8 * logits.dtype.itemsize
    groups = min(GROUPS, length)
    logits = jnp.pad(logits, (0, -length % groups), constant_values=-np.inf).reshape(-1, groups)
    keys, values = _keys(logits), logits.astype(jnp.float32)
    largest, temperature = values.max(), settings["temperature"]

    def greedy() -> jax.Array:
        ids = jnp.arange(keys.size, dtype=jnp.int32).reshape(keys.shape)
        return jnp.where(keys == keys.max(), ids, length).min()

    def draw() -> jax.Array:
        rounded = jnp.round(jnp.exp((values - largest) * (1 / temperature)) * _LIMB**2)
        weights, kept = _Weights.of(rounded), jnp.ones(keys.shape, bool)
        if (k := settings.get("top_k")) is not None:
            kept = keys >= _cutoff((k > 0) & (k < length), bits, lambda key: (keys >= key).sum() >= k)
        if (p := settings.get("top_p")) is not None:
            target = jnp.maximum(p * weights.total(kept), 1)
            kept &= keys >= _cutoff(p < 1, bits, lambda key: weights.total(keys >= key) >= target)
        if "min_p" in settings:
            kept &= values - largest >= temperature * jnp.log(settings["min_p"])

        counters = jnp.stack([jnp.full(groups, position.astype(jnp.uint32)), jnp.arange(groups, dtype=jnp.uint32)])
        for_groups, for_tokens = threefry_2x32((seed[0], seed[1]), counters)
        group = _race(weights.by_group(kept).as_float(), for_groups)
        return _race(jnp.where(kept, rounded, 0)[:, group], for_tokens) * groups + group

    is_valid = (values < np.inf).all() & (largest > -np.inf)
    for name, value in settings.items():
        is_valid &= IN_RANGE[name](value)
    return jnp.where(is_valid, jax.lax.cond(temperature == 0, greedy, draw), NO_TOKEN)


def reference(spec: None, logits: jax.Array, seeds: jax.Array, positions: jax.Array, **settings: Any) -> list[Any]:
    """Row by row, so that a row stays in the CPU's cache through its passes, and takes only those that it needs."""
    rows = logits.shape[:-1]
    flat = jax.tree.map(
        lambda array: array.reshape(math.prod(rows), *array.shape[len(rows) :]), (logits, seeds, positions, settings)
    )
    return [jax.lax.map(lambda row: _one_row(*row), flat).reshape(rows)]
