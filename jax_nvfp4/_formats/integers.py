"""The formats with integer codes, from GGUF: a value is `code * step + offset`, both shared by a group.

A format is a kind of codes and a kind of side data, as in `cc/formats/integers.cuh`. Side data, per 128 inputs:

    steps           four float16 steps
    steps_offsets   four float16 steps, then four float16 offsets
    factors         a float16 d, then one byte f per group: the step is d * (f - 128)
    factors_minima  float16 d and dmin, then four byte pairs (f, m): the step is d * f, the offset -dmin * m
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jax_nvfp4._formats.base import Format, as_float, per_input, units_to_bytes

_Side = Callable[[jax.Array], tuple[jax.Array, jax.Array | None]]
_NONLINEAR = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.float32)


def _steps(side: jax.Array) -> tuple[jax.Array, None]:
    return as_float(side, jnp.float16), None


def _steps_offsets(side: jax.Array) -> tuple[jax.Array, jax.Array]:
    return as_float(side[..., :4], jnp.float16), as_float(side[..., 4:], jnp.float16)


def _factors(side: jax.Array) -> tuple[jax.Array, None]:
    factors = units_to_bytes(side[..., 1:]).astype(jnp.float32) - 128
    return as_float(side[..., :1], jnp.float16) * factors, None


def _factors_minima(side: jax.Array) -> tuple[jax.Array, jax.Array]:
    d, dmin = as_float(side[..., :1], jnp.float16), as_float(side[..., 1:2], jnp.float16)
    return d * (side[..., 2:] & 0xFF).astype(jnp.float32), -dmin * (side[..., 2:] >> 8).astype(jnp.float32)


class _LookedUp(Format):
    """The decoder looks up half a word at a time, so each half holds two whole pairs."""

    @staticmethod
    def _swap(registers: jax.Array) -> jax.Array:
        return registers.reshape(*registers.shape[:-2], 8, 2, 2, 2).swapaxes(-1, -3).reshape(registers.shape)

    def _pack_lanes(self, registers: jax.Array) -> jax.Array:
        return super()._pack_lanes(self._swap(registers))

    def _unpack_lanes(self, words: jax.Array) -> jax.Array:
        return self._swap(super()._unpack_lanes(words))


def _format(name: str, bits: int, units: int, read_side: _Side, table: np.ndarray | None = None) -> Format:
    def decode(codes: jax.Array, side: jax.Array, scale: jax.Array) -> jax.Array:
        steps, offsets = read_side(side)
        levels = codes.astype(jnp.float32) if table is None else jnp.asarray(table)[codes]
        if offsets is not None:
            return (levels * per_input(steps) + per_input(offsets)) * scale
        if table is None:
            levels -= 2 ** (bits - 1)
        return levels * per_input(steps) * scale

    return (Format if table is None else _LookedUp)(name, bits, units, decode)


Q4_0 = _format("Q4_0", 4, 4, _steps)
Q5_0 = _format("Q5_0", 5, 4, _steps)
Q8_0 = _format("Q8_0", 8, 4, _steps)
Q4_1 = _format("Q4_1", 4, 8, _steps_offsets)
Q5_1 = _format("Q5_1", 5, 8, _steps_offsets)
Q4_K = _format("Q4_K", 4, 6, _factors_minima)
Q5_K = _format("Q5_K", 5, 6, _factors_minima)
Q6_K = _format("Q6_K", 6, 5, _factors)
IQ4_NL = _format("IQ4_NL", 4, 4, _steps, _NONLINEAR)
IQ4_XS = _format("IQ4_XS", 4, 3, _factors, _NONLINEAR)
