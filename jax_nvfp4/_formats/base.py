"""What a format is: a way to hold a matrix as codes and side data, and to read it back."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jax_nvfp4._formats import layout
from jax_nvfp4._formats.layout import BLOCK_K, BLOCK_N

Fields = tuple[jax.Array, jax.Array]
"""A matrix by outputs: codes `[N, chunks, 128]` and uint16 side data `[N, chunks, side]`."""


def chunked(rows: jax.Array, size: int = BLOCK_K) -> jax.Array:
    """`[N, count]` as `[N, chunks, size]`, padded with zeros."""
    return jnp.pad(rows, ((0, 0), (0, -rows.shape[1] % size))).reshape(rows.shape[0], -1, size)


@dataclasses.dataclass(frozen=True)
class Format:
    """A packed form that the kernels read. Its name is also its name in `cc/matmul/instances/`."""

    name: str
    bits: int
    """Per code."""
    side: int
    """16-bit units of side data per output and 128 inputs."""
    decode: Callable[[jax.Array, jax.Array, jax.Array], jax.Array]
    """(codes, side, global scale `[N, 1, 1]`) to float32 values, rounded as the producer rounds them."""

    @property
    def block_shape(self) -> tuple[int, int, int]:
        """The outputs, inputs and words of a block. `packed` is `[N blocks, K blocks, words]`."""
        return BLOCK_N, BLOCK_K, layout.block_words(self.bits, self.side)

    def pack(self, codes: jax.Array, side: jax.Array) -> jax.Array:
        """Lays out `Fields` for the kernels, padding N with zeros."""
        chunks = codes.shape[1]
        blocks = -(-codes.shape[0] // BLOCK_N)
        pairs = blocks * BLOCK_N // 2

        def by_pair(field: jax.Array) -> jax.Array:
            padded = jnp.pad(field, ((0, 2 * pairs - field.shape[0]), (0, 0), (0, 0)))
            return padded.reshape(pairs, 2, *field.shape[1:])

        lanes = self._pack_lanes(layout.to_registers(by_pair(codes))).reshape(pairs, chunks, -1)
        words = jnp.concatenate([lanes, layout.join_halves(jnp.moveaxis(by_pair(side), 1, -1))], axis=-1)
        words = words.reshape(blocks, BLOCK_N // 2, chunks, -1).swapaxes(1, 2).reshape(blocks, chunks, -1)
        return words[..., np.argsort(layout.pair_offsets(self.bits, self.side), axis=None)]

    def unpack(self, packed: jax.Array) -> Fields:
        """The inverse of `pack`, padding included."""
        words = packed[..., layout.pair_offsets(self.bits, self.side)].swapaxes(1, 2)
        codes, side = self._unpack_pairs(words.reshape(-1, *words.shape[2:]))
        outputs = packed.shape[0] * BLOCK_N
        return codes.reshape(outputs, *codes.shape[2:]), side.reshape(outputs, *side.shape[2:])

    def take(self, packed: jax.Array, outputs: jax.Array) -> Fields:
        """`unpack` for the given outputs alone."""
        offsets = jnp.asarray(layout.pair_offsets(self.bits, self.side))[outputs % BLOCK_N // 2]
        chunks = np.arange(packed.shape[1])[:, None]
        codes, side = self._unpack_pairs(packed[(outputs // BLOCK_N)[:, None, None], chunks, offsets[:, None]])
        odd = (outputs % 2 == 1)[:, None, None]
        return jnp.where(odd, codes[:, 1], codes[:, 0]), jnp.where(odd, side[:, 1], side[:, 0])

    def _unpack_pairs(self, words: jax.Array) -> Fields:
        """`[pairs, chunks, words]` as fields whose leading axes are `[pairs, 2]`."""
        lanes, side = jnp.split(words, [8 * self.bits], axis=-1)
        registers = self._unpack_lanes(lanes.reshape(*words.shape[:2], 4, 2 * self.bits))
        return layout.from_registers(registers), jnp.moveaxis(layout.split_halves(side), -1, 1)

    def _pack_lanes(self, registers: jax.Array) -> jax.Array:
        return layout.pack_stream(registers, self.bits)

    def _unpack_lanes(self, words: jax.Array) -> jax.Array:
        return layout.unpack_stream(words, self.bits)


def bytes_to_units(data: jax.Array) -> jax.Array:
    """uint8 `[..., 2n]` as little-endian uint16 `[..., n]`."""
    return data[..., 0::2].astype(jnp.uint16) | data[..., 1::2].astype(jnp.uint16) << 8


def units_to_bytes(units: jax.Array) -> jax.Array:
    """The inverse of `bytes_to_units`."""
    data = layout.shifted_right(units[..., None], np.array([0, 8], np.uint16)).astype(jnp.uint8)
    return data.reshape(*units.shape[:-1], 2 * units.shape[-1])


def as_float(bits: jax.Array, dtype: jax.typing.DTypeLike) -> jax.Array:
    """Reads unsigned integers as the bits of `dtype`, and widens them to float32."""
    unsigned = bits.astype(f"uint{8 * np.dtype(dtype).itemsize}")
    return jax.lax.bitcast_convert_type(unsigned, dtype).astype(jnp.float32)


def per_input(values: jax.Array) -> jax.Array:
    """Repeats one value per group of inputs to one per input of a chunk."""
    return jnp.repeat(values, BLOCK_K // values.shape[-1], axis=-1)
