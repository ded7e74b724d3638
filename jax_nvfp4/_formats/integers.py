"""The formats with integer codes, from GGUF: a value is `code * scale + offset`, both shared by a group.

A format is a kind of codes and a kind of side data, as in `cc/formats/integer_scales.cuh`. Side data, per 128 inputs:

    scales                 four float16 scales
    scales_offsets         four float16 scales, then four float16 offsets
    factors                a float16 d, then one byte f per group: the scale is d * (f - 128)
    factors_minima         float16 d and dmin, then four byte pairs (f, m): the scale is d * f, the offset -dmin * m
    nibble_factors_minima  d, dmin and their `coarse_ratio`, then eight bytes with f in the low nibble and m in the high
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jax_nvfp4._formats import softfloat
from jax_nvfp4._formats.base import Format, as_float, per_input, units_to_bytes

_Side = Callable[[jax.Array], tuple[jax.Array, jax.Array | None]]
_NONLINEAR = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.float32)


def _scales(side: jax.Array) -> tuple[jax.Array, None]:
    return as_float(side, jnp.float16), None


def _scales_offsets(side: jax.Array) -> tuple[jax.Array, jax.Array]:
    return as_float(side[..., :4], jnp.float16), as_float(side[..., 4:], jnp.float16)


def _factors(side: jax.Array) -> tuple[jax.Array, None]:
    factors = units_to_bytes(side[..., 1:]).astype(jnp.float32) - 128
    return as_float(side[..., :1], jnp.float16) * factors, None


def _factors_minima(side: jax.Array) -> tuple[jax.Array, jax.Array]:
    d, dmin = as_float(side[..., :1], jnp.float16), as_float(side[..., 1:2], jnp.float16)
    return d * (side[..., 2:] & 0xFF).astype(jnp.float32), -dmin * (side[..., 2:] >> 8).astype(jnp.float32)


def _nibble_factors_minima(side: jax.Array) -> tuple[jax.Array, jax.Array]:
    d, dmin = as_float(side[..., :1], jnp.float16), as_float(side[..., 1:2], jnp.float16)
    groups = units_to_bytes(side[..., 3:])
    return d * (groups & 15).astype(jnp.float32), -dmin * (groups >> 4).astype(jnp.float32)


def coarse_ratio(d: jax.Array, dmin: jax.Array) -> jax.Array:
    """The bfloat16 bits of `dmin / d` to four significant bits, from float16 bits; zero if it would be 2^16 or more.

    It is no part of a weight's value. `cc/formats/q2_k.cuh` says how the kernels use it.
    """
    divisor, dividend = d & 0x7FFF, dmin & 0x7FFF
    quotient = softfloat.divide(
        softfloat.decode(dividend, jnp.float16), softfloat.decode(jnp.maximum(divisor, 1), jnp.float16)
    )
    rounded = ((quotient + (1 << 19)) >> 20 << 4).astype(jnp.uint16)
    usable = (divisor != 0) & (rounded < (127 + 16) << 7)
    return jnp.where(usable, rounded | (d ^ dmin) & 0x8000, 0)


class _StepMajor(Format):
    """Word i holds register i of every MMA step, so a step's four registers have the same place in their words."""

    def _pack_lanes(self, registers: jax.Array) -> jax.Array:
        by_step = registers.reshape(*registers.shape[:-2], 8, 4, 2)
        return super()._pack_lanes(by_step.swapaxes(-3, -2).reshape(registers.shape))

    def _unpack_lanes(self, words: jax.Array) -> jax.Array:
        by_word = super()._unpack_lanes(words).reshape(*words.shape[:-1], 4, 8, 2)
        return by_word.swapaxes(-3, -2).reshape(*words.shape[:-1], 32, 2)


class _LookedUp(Format):
    """The decoder looks up half a word at a time, so each half holds two whole pairs."""

    @staticmethod
    def _swap(registers: jax.Array) -> jax.Array:
        return registers.reshape(*registers.shape[:-2], 8, 2, 2, 2).swapaxes(-1, -3).reshape(registers.shape)

    def _pack_lanes(self, registers: jax.Array) -> jax.Array:
        return super()._pack_lanes(self._swap(registers))

    def _unpack_lanes(self, words: jax.Array) -> jax.Array:
        return self._swap(super()._unpack_lanes(words))


def _format(
    name: str, bits: int, units: int, read_side: _Side, order: type[Format] = Format, table: np.ndarray | None = None
) -> Format:
    def decode(codes: jax.Array, side: jax.Array, global_scale: jax.Array) -> jax.Array:
        scales, offsets = read_side(side)
        levels = codes.astype(jnp.float32) if table is None else jnp.asarray(table)[codes]
        if offsets is not None:
            return (levels * per_input(scales) + per_input(offsets)) * global_scale
        if table is None:
            levels -= 2 ** (bits - 1)
        return levels * per_input(scales) * global_scale

    return order(name, bits, units, decode)


Q4_0 = _format("Q4_0", 4, 4, _scales)
Q5_0 = _format("Q5_0", 5, 4, _scales)
Q8_0 = _format("Q8_0", 8, 4, _scales)
Q4_1 = _format("Q4_1", 4, 8, _scales_offsets)
Q5_1 = _format("Q5_1", 5, 8, _scales_offsets)
Q2_K = _format("Q2_K", 2, 7, _nibble_factors_minima, _StepMajor)
Q3_K = _format("Q3_K", 3, 5, _factors)
Q4_K = _format("Q4_K", 4, 6, _factors_minima)
Q5_K = _format("Q5_K", 5, 6, _factors_minima)
Q6_K = _format("Q6_K", 6, 5, _factors)
IQ4_NL = _format("IQ4_NL", 4, 4, _scales, _LookedUp, _NONLINEAR)
IQ4_XS = _format("IQ4_XS", 4, 3, _factors, _LookedUp, _NONLINEAR)
