"""The formats with E2M1 codes: NVFP4 and MXFP4. `cc/formats/fp4.cuh` explains the order of the bits."""

import jax
import jax.numpy as jnp
import numpy as np

from jax_nvfp4._formats import layout
from jax_nvfp4._formats.base import (
    Fields,
    Format,
    as_float,
    bytes_to_units,
    chunked,
    per_input,
    units_to_bytes,
)

_IN_PLACE = np.uint32(0x81C081C0)  # where a pair of bfloat16 keeps its signs and E2M1 magnitudes
_SPARE = np.uint32(0x001B001B)  # the bits that three rotations of those leave over
_ONES = np.uint32(0x00010001)


def _rotate_left(words: jax.Array, by: int | jax.Array) -> jax.Array:
    return words << by | words >> (32 - by)


class _E2M1Format(Format):
    def unpack(self, packed: jax.Array) -> Fields:
        """As `Format.unpack`, but with no gather and no stack, so that XLA decodes a weight in one pass.

        The axes of the codes are: tile, pair, output of the pair; chunk, MMA step, 8 of its inputs, lane, half.
        """
        blocks, chunks, _ = packed.shape
        tiles = packed.reshape(blocks, chunks, 4, -1).swapaxes(1, 2).reshape(4 * blocks, chunks, -1)
        lanes = tiles[..., :256].reshape(-1, chunks, 2, 8, 4, 4).transpose(0, 3, 1, 2, 5, 4)
        shape = (4 * blocks, 8, 2, chunks, 8, 2, 4, 2)
        words = jnp.broadcast_to(lanes.reshape(-1, 8, 1, chunks, 8, 1, 4, 1), shape)
        output, inputs, half = (jax.lax.broadcasted_iota(jnp.uint32, shape, axis) for axis in (2, 5, 7))
        register = 2 * inputs + output
        turned = jnp.where(register == 3, (words & _SPARE) * 0x888, _rotate_left(words, 32 - 3 * register))
        placed = turned >> 16 * half
        codes = ((placed >> 12 & 8) | (placed >> 6 & 7)).astype(jnp.uint16)
        side = layout.split_halves(tiles[..., 256:].reshape(-1, chunks, 8, self.side)).transpose(0, 2, 4, 1, 3)
        return codes.reshape(-1, chunks, layout.BLOCK_K), side.reshape(-1, chunks, self.side)

    def _pack_lanes(self, registers: jax.Array) -> jax.Array:
        pairs = layout.join_halves(registers).reshape(*registers.shape[:-2], 8, 4)
        placed = (pairs << 12 & 0x8000 * _ONES) | (pairs << 6 & 0x01C0 * _ONES)
        low, middle, high, sign = (pairs[..., 3] >> bit & _ONES for bit in range(4))
        bit0 = middle ^ sign  # undoes the sums and the carry of the decoder's multiplication
        spare = bit0 | (high ^ (bit0 & sign)) << 1 | low << 3 | sign << 4
        return placed[..., 0] | _rotate_left(placed[..., 1], 3) | _rotate_left(placed[..., 2], 6) | spare

    def _unpack_lanes(self, words: jax.Array) -> jax.Array:
        turns = [words, _rotate_left(words, 29), _rotate_left(words, 26), (words & _SPARE) * 0x888]
        placed = jnp.stack(turns, axis=-1).reshape(*words.shape[:-1], 32) & _IN_PLACE
        return layout.split_halves((placed >> 12 & 8 * _ONES) | (placed >> 6 & 7 * _ONES))


def nibbles(pairs: jax.Array) -> jax.Array:
    """uint8 `[..., n]` as `[..., 2n]` codes, the low nibble first."""
    return jnp.stack([pairs & 15, pairs >> 4], axis=-1).reshape(*pairs.shape[:-1], 2 * pairs.shape[-1])


def e2m1(codes: jax.Array) -> jax.Array:
    """An E2M1 code in the top of a float16 reads as its value times 2^-14, subnormal included."""
    codes = codes.astype(jnp.uint16)
    return as_float((codes & 8) << 12 | (codes & 7) << 9, jnp.float16) * 2.0**14


def _scale_bytes(side: jax.Array) -> jax.Array:
    return units_to_bytes(side >> 4 | side << 12)


def _code_signs(scales: jax.Array) -> jax.Array:
    """The kernels ignore a scale's sign, so the packed codes carry it as well."""
    return per_input(scales >> 4 & 8)


def nvfp4_fields(codes: jax.Array, scales: jax.Array) -> Fields:
    """From one uint8 code per input, `[N, K]`, and scale bytes `[N, K/16]`."""
    scales = chunked(scales, 8)
    units = bytes_to_units(scales)
    return chunked(codes) ^ _code_signs(scales), units << 4 | units >> 12


def nvfp4_parts(codes: jax.Array, side: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The inverse of `nvfp4_fields`, padding included."""
    scales = _scale_bytes(side)
    codes = codes.astype(jnp.uint8) ^ _code_signs(scales)
    return codes.reshape(len(codes), -1), scales.reshape(len(scales), -1)


def mxfp4_fields(codes: jax.Array, exponents: jax.Array) -> Fields:
    """From one uint8 code per input, `[N, K]`, and E8M0 bytes `[N, K/32]`."""
    return chunked(codes), bytes_to_units(chunked(exponents, 4))


def mxfp4_parts(codes: jax.Array, side: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The inverse of `mxfp4_fields`, padding included."""
    return codes.astype(jnp.uint8).reshape(len(codes), -1), units_to_bytes(side).reshape(len(side), -1)


def _decode_nvfp4(codes: jax.Array, side: jax.Array, scale: jax.Array) -> jax.Array:
    # An E4M3 magnitude in a float16 reads as its value times 2^-8. XLA's own conversion takes twenty instructions.
    magnitudes = _scale_bytes(side).astype(jnp.uint16) & 0x7F
    steps = jnp.where(magnitudes == 0x7F, jnp.nan, as_float(magnitudes << 7, jnp.float16) * 2.0**8)
    return e2m1(codes) * per_input(steps * scale)


def _decode_mxfp4(codes: jax.Array, side: jax.Array, scale: jax.Array) -> jax.Array:
    # 2^(e - 127) is subnormal for e = 0 and would be flushed, though most of its multiples are not.
    exponents = units_to_bytes(side).astype(jnp.uint32)
    power = as_float(jnp.maximum(exponents, 1) << 23, jnp.float32)
    return e2m1(codes) * per_input(jnp.where(exponents == 0, 0.5, 1.0)) * per_input(power) * scale


NVFP4 = _E2M1Format("nvfp4", 4, 4, _decode_nvfp4)
MXFP4 = _E2M1Format("MXFP4", 4, 2, _decode_mxfp4)
