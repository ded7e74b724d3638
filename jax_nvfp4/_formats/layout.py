"""Where the bits of a weight lie in memory. `cc/formats/tile.cuh` reads what this file writes.

A *block* is 64 outputs by 128 inputs, and is four *tiles* of 16 outputs, each one warp's work. Outputs go in
*pairs* (2g, 2g + 1), which are rows g and g + 8 of the MMA's A operand. A tile holds, for each of its 8 pairs,
the codes of four lanes, and then the side data (scales and minimums) that those lanes share.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

BLOCK_N = 64
BLOCK_K = 128
_PAIRS = 8  # per tile
_LANES = 4  # per pair
_REGISTERS = 32  # per lane and tile: 8 MMA steps of 4 registers, each with two adjacent inputs


def block_words(bits: int, side: int) -> int:
    """The size of a block in 32-bit words, for `bits` per code and `side` 16-bit units per output."""
    return BLOCK_N // 2 * (_LANES * 2 * bits + side)


def _planes(start: int, readers: int, words: int) -> np.ndarray:
    """Offsets `[readers, words]` at which all readers fetch 4 words at a time, then 2, then 1, without gaps."""
    planes = [np.zeros((readers, 0), np.int32)]
    for width in [4] * (words // 4) + [2] * (words % 4 // 2) + [1] * (words % 2):
        planes.append(start + np.arange(readers * width, dtype=np.int32).reshape(readers, width))
        start += readers * width
    return np.concatenate(planes, axis=1)


@functools.cache
def pair_offsets(bits: int, side: int) -> np.ndarray:
    """For each of a block's 32 pairs, the offsets of its words: four lanes' codes, then the side data."""
    codes = _planes(0, _PAIRS * _LANES, 2 * bits).reshape(_PAIRS, -1)
    tile = np.concatenate([codes, _planes(codes.size, _PAIRS, side)], axis=1)
    return np.concatenate([tile + i * tile.size for i in range(4)])


def to_registers(codes: jax.Array) -> jax.Array:
    """`[pairs, 2, chunks, 128]` codes as `[pairs, chunks, lane, register, half]`, in MMA fragment order."""
    pairs, _, chunks, _ = codes.shape
    steps = codes.reshape(pairs, 2, chunks, 8, 2, _LANES, 2)
    return steps.transpose(0, 2, 5, 3, 4, 1, 6).reshape(pairs, chunks, _LANES, _REGISTERS, 2)


def from_registers(registers: jax.Array) -> jax.Array:
    """The inverse of `to_registers`."""
    pairs, chunks = registers.shape[:2]
    steps = registers.reshape(pairs, chunks, _LANES, 8, 2, 2, 2)
    return steps.transpose(0, 5, 1, 3, 4, 2, 6).reshape(pairs, 2, chunks, BLOCK_K)


def shifted_right(values: jax.Array, shifts: np.ndarray) -> jax.Array:
    """`values >> shifts` over the last axes, also where the user has told JAX to refuse implicit rank promotion."""
    return values >> jax.lax.broadcast_to_rank(shifts, values.ndim)


def join_halves(halves: jax.Array) -> jax.Array:
    """`[..., 2]` 16-bit values as words, the first in the low half."""
    halves = halves.astype(jnp.uint32)
    return halves[..., 0] | halves[..., 1] << 16


def split_halves(words: jax.Array) -> jax.Array:
    """The inverse of `join_halves`."""
    return shifted_right(words[..., None], np.array([0, 16], np.uint32)).astype(jnp.uint16)


def pack_stream(registers: jax.Array, bits: int) -> jax.Array:
    """`[..., 32, 2]` codes as `[..., 2 * bits]` words, whose low and high halves are each one bit stream."""
    count = 16 // int(np.gcd(bits, 16))  # codes until the stream is at a 16-bit boundary again
    groups = registers.reshape(*registers.shape[:-2], _REGISTERS // count, count, 2).astype(jnp.uint32)
    starts = np.arange(count) * bits - 16 * np.arange(count * bits // 16)[:, None]  # [unit, code]
    starts = starts.reshape(*[1] * (groups.ndim - 2), *starts.shape, 1)  # JAX may be told to refuse rank promotion
    left, right = (np.clip(shift, 0, 16).astype(np.uint32) for shift in (starts, -starts))
    units = (groups[..., None, :, :] << left >> right & 0xFFFF).sum(axis=-2, dtype=jnp.uint32)
    return join_halves(units).reshape(*registers.shape[:-2], 2 * bits)


def unpack_stream(words: jax.Array, bits: int) -> jax.Array:
    """The inverse of `pack_stream`."""
    halves = split_halves(words).astype(jnp.uint32)
    unit, shift = np.divmod(np.arange(_REGISTERS, dtype=np.uint32) * bits, 16)
    window = halves[..., unit, :]
    if 16 % bits:
        window |= halves[..., np.minimum(unit + 1, 2 * bits - 1), :] << 16
    return (shifted_right(window, shift[:, None]) & (1 << bits) - 1).astype(jnp.uint16)
