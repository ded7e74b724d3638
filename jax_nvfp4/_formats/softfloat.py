"""Correctly rounded floating-point arithmetic on magnitudes, made of int32 operations.

XLA's own floats cannot reproduce another library's bytes. Division is approximate on the GPU and becomes a
multiplication when the divisor is constant, products are reassociated, pairs of conversions are dropped, and
the CPU flushes subnormals. Integer operations leave the compiler none of these freedoms.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

# So far below any real exponent that zero needs no special case in shifts and comparisons.
_ZERO_EXPONENT = -1000


class Number(NamedTuple):
    """The value `significand * 2**exponent`. The significand is zero or exactly 24 bits long."""

    significand: jax.Array
    exponent: jax.Array


def decode(bits: ArrayLike, dtype: DTypeLike = jnp.float32) -> Number:
    """The number that `bits`, whose sign bit is clear, stands for in `dtype`."""
    info = jnp.finfo(dtype)
    bits = jnp.asarray(bits, jnp.int32)
    binade = jnp.maximum((bits >> info.nmant) - 1, 0)
    significand = bits - (binade << info.nmant)
    shift = lax.clz(significand) - 8
    exponent = binade + (info.minexp - info.nmant) - shift
    return Number(significand << shift, jnp.where(bits == 0, _ZERO_EXPONENT, exponent))


def encode(significand: jax.Array, exponent: jax.Array, dtype: DTypeLike = jnp.float32) -> jax.Array:
    """The bits in `dtype` of `significand * 2**exponent`, rounded to nearest even.

    The significand is longer than `dtype`'s and at most 29 bits long. Overflow is the caller's concern.
    """
    info = jnp.finfo(dtype)
    leading = jnp.maximum(exponent + 31 - lax.clz(significand), info.minexp)
    dropped = jnp.minimum(leading - info.nmant - exponent, 30)
    odd = (significand >> dropped) & 1
    rounded = (significand + (1 << (dropped - 1)) - 1 + odd) >> dropped
    # Adding lets the leading bit, and any carry from rounding, count towards the exponent field.
    return ((leading - info.minexp) << info.nmant) + rounded


def multiply(a: Number, short: Number) -> jax.Array:
    """The float32 bits of `a * short`, where `short` has at most four significant bits, as E4M3 does."""
    return encode(a.significand * (short.significand >> 20), a.exponent + short.exponent + 20)


def divide(a: Number, b: Number) -> jax.Array:
    """The float32 bits of `a / b`, for a non-zero `b`."""
    quotient, remainder = jnp.zeros_like(a.significand), a.significand
    for _ in range(4):  # Long division, by the seven bits that a 24-bit remainder leaves free.
        digit = lax.div(remainder << 7, b.significand)
        quotient, remainder = (quotient << 7) + digit, (remainder << 7) - digit * b.significand
    # The lowest bit records that more digits follow, so that a near tie is not taken for a tie.
    return encode(quotient | (remainder != 0).astype(jnp.int32), a.exponent - b.exponent - 28)


def to_fixed_point(a: Number, unit: jax.Array) -> jax.Array:
    """`floor(a / 2**unit)`. A result of 2**30 or more comes back as some value in [2**29, 2**30)."""
    return (a.significand << 6) >> jnp.clip(unit - a.exponent + 6, 0, 31)
