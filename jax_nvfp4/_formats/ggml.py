"""ggml's blocks, taken apart into the fields of our formats without changing a value."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jax_nvfp4._formats import fp4, integers
from jax_nvfp4._formats.base import Fields, Format, bytes_to_units, chunked
from jax_nvfp4._formats.layout import shifted_right


@dataclasses.dataclass(frozen=True)
class GgmlType:
    format: Format
    inputs: int
    """Per block."""
    size: int
    """Bytes per block."""
    exponents: tuple[int, ...]
    """The bytes of a block that hold its scales' exponents."""
    read: Callable[[jax.Array], Fields]
    """From uint8 `[N, blocks, size]`."""
    not_finite: int = 0x7C
    """The bits that are all set in such a byte when the scale is NaN or infinite; float16's by default."""

    def has_bad_scale(self, blocks: jax.Array) -> jax.Array:
        return (blocks[..., list(self.exponents)] & self.not_finite == self.not_finite).any(axis=-1)


def _digits(data: jax.Array, bits: int, run: int) -> jax.Array:
    """Splits bytes into digits of `bits`: each `run` of bytes gives all its lowest digits, then the next."""
    runs = data.reshape(*data.shape[:2], -1, 1, run)
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    return (shifted_right(runs, shifts) & (1 << bits) - 1).reshape(*data.shape[:2], -1)


def _chunks(per_block: jax.Array, size: int = 128) -> jax.Array:
    return chunked(per_block.reshape(len(per_block), -1), size)


def _half(blocks: jax.Array, offset: int) -> jax.Array:
    return bytes_to_units(blocks[..., offset : offset + 2])


def _small_blocks(halves: int, bits: int) -> Callable[[jax.Array], Fields]:
    """Blocks of 32 that start with `halves` float16 values."""

    def read(blocks: jax.Array) -> Fields:
        data = blocks[..., 2 * halves :]
        codes = data ^ 0x80 if bits == 8 else _digits(data[..., -16:], 4, 16)
        if bits == 5:
            codes |= _digits(data[..., :4], 1, 1) << 4
        side = [_chunks(_half(blocks, 2 * i), 4) for i in range(halves)]
        return _chunks(codes), jnp.concatenate(side, axis=-1)

    return read


def _super_side(units: list[jax.Array], data: jax.Array) -> jax.Array:
    """A block of 256 is two chunks: each gets a copy of the 16-bit `units`, and its half of the bytes `data`."""
    shared = [jnp.repeat(unit, 2, axis=1) for unit in units]
    return jnp.concatenate([*shared, bytes_to_units(_chunks(data, data.shape[-1] // 2))], axis=-1)


def _q2_k(blocks: jax.Array) -> Fields:
    d, dmin = _half(blocks, 80), _half(blocks, 82)
    side = _super_side([d, dmin, integers.coarse_ratio(d, dmin)], blocks[..., :16])
    return _chunks(_digits(blocks[..., 16:80], 2, 32)), side


def _q3_k(blocks: jax.Array) -> Fields:
    codes = _digits(blocks[..., 32:96], 2, 32) | _digits(blocks[..., :32], 1, 32) << 2
    factors = _digits(blocks[..., 96:104], 4, 8) | _digits(blocks[..., 104:108], 2, 4) << 4  # biased by 32
    return _chunks(codes), _super_side([_half(blocks, 108)], factors + 96)


def _k_quant(blocks: jax.Array) -> Fields:
    codes = _digits(blocks[..., -128:], 4, 32)
    if blocks.shape[-1] > 144:
        codes |= _digits(blocks[..., 16:48], 1, 32) << 4
    factors, minima, rest = blocks[..., 4:8], blocks[..., 8:12], blocks[..., 12:16]
    factors = jnp.concatenate([factors & 63, rest & 15 | factors >> 6 << 4], axis=-1)
    minima = jnp.concatenate([minima & 63, rest >> 4 | minima >> 6 << 4], axis=-1)
    pairs = jnp.stack([factors, minima], axis=-1).reshape(*blocks.shape[:2], 16)
    return _chunks(codes), _super_side([_half(blocks, 0), _half(blocks, 2)], pairs)


def _q6_k(blocks: jax.Array) -> Fields:
    codes = _digits(blocks[..., :128], 4, 64) | _digits(blocks[..., 128:192], 2, 32) << 4
    return _chunks(codes), _super_side([_half(blocks, 208)], blocks[..., 192:208] ^ 0x80)


def _iq4_xs(blocks: jax.Array) -> Fields:
    factors = _digits(blocks[..., 4:8], 4, 1) | _digits(blocks[..., 2:4], 2, 1) << 4  # biased by 32
    return _chunks(_digits(blocks[..., 8:], 4, 16)), _super_side([_half(blocks, 0)], factors + 96)


def _mxfp4(blocks: jax.Array) -> Fields:
    return fp4.mxfp4_fields(_digits(blocks[..., 1:], 4, 16).reshape(len(blocks), -1), blocks[..., 0])


def _nvfp4(blocks: jax.Array) -> Fields:
    scales = blocks[..., :4].reshape(len(blocks), -1) & 0x7F  # unsigned in ggml, where 0x7F means zero
    codes = _digits(blocks[..., 4:], 4, 8).reshape(len(blocks), -1)
    return fp4.nvfp4_fields(codes, jnp.where(scales == 0x7F, 0, scales))


TYPES = {
    "Q2_K": GgmlType(integers.Q2_K, 256, 84, (81, 83), _q2_k),
    "Q3_K": GgmlType(integers.Q3_K, 256, 110, (109,), _q3_k),
    "Q4_K": GgmlType(integers.Q4_K, 256, 144, (1, 3), _k_quant),
    "Q5_K": GgmlType(integers.Q5_K, 256, 176, (1, 3), _k_quant),
    "Q6_K": GgmlType(integers.Q6_K, 256, 210, (209,), _q6_k),
    "Q4_0": GgmlType(integers.Q4_0, 32, 18, (1,), _small_blocks(1, 4)),
    "Q4_1": GgmlType(integers.Q4_1, 32, 20, (1, 3), _small_blocks(2, 4)),
    "Q5_0": GgmlType(integers.Q5_0, 32, 22, (1,), _small_blocks(1, 5)),
    "Q5_1": GgmlType(integers.Q5_1, 32, 24, (1, 3), _small_blocks(2, 5)),
    "Q8_0": GgmlType(integers.Q8_0, 32, 34, (1,), _small_blocks(1, 8)),
    "IQ4_NL": GgmlType(integers.IQ4_NL, 32, 18, (1,), _small_blocks(1, 4)),
    "IQ4_XS": GgmlType(integers.IQ4_XS, 256, 136, (1,), _iq4_xs),
    "MXFP4": GgmlType(fp4.MXFP4, 32, 17, (0,), _mxfp4, not_finite=0xFF),
    "NVFP4": GgmlType(fp4.NVFP4, 64, 36, (0, 1, 2, 3), _nvfp4, not_finite=0xFF),
}
