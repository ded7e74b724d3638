"""The formats whose codes are whole floats. Only "fp8_block" has scales besides the global one."""

import jax
import jax.numpy as jnp

from jax_nvfp4._formats import layout
from jax_nvfp4._formats.base import Fields, Format, as_float, chunked


class _Untiled(Format):
    """The matrix as it is, by outputs. It has no tiles, since the tensor cores do not multiply it."""

    @property
    def block_shape(self) -> tuple[int, int, int]:
        return 1, 1, 1

    def pack(self, codes: jax.Array, side: jax.Array) -> jax.Array:
        return codes

    def unpack(self, packed: jax.Array) -> Fields:
        return packed, packed[..., :0]

    def take(self, packed: jax.Array, outputs: jax.Array) -> Fields:
        return self.unpack(packed[outputs])


def float_fields(format: Format, rows: jax.Array) -> Fields:
    """From a matrix `[N, K]` of the format's own width."""
    codes = chunked(jax.lax.bitcast_convert_type(rows, f"uint{format.bits}"), format.block_shape[1])
    return codes, jnp.zeros((*codes.shape[:2], 0), jnp.uint16)


def fp8_block_fields(codes: jax.Array, scales: jax.Array) -> Fields:
    """From uint8 codes `[N, K]` and float32 scales `[N, chunks]`. The side data is a scale's low and high half."""
    return chunked(codes), layout.split_halves(jax.lax.bitcast_convert_type(scales, jnp.uint32))


def fp8_block_scales(side: jax.Array) -> jax.Array:
    """The float32 scales `[N, chunks]` that `fp8_block_fields` was given."""
    return as_float(layout.join_halves(side), jnp.float32)


def _decode_fp8_block(codes: jax.Array, side: jax.Array, scale: jax.Array) -> jax.Array:
    return as_float(codes, jnp.float8_e4m3fn) * fp8_block_scales(side)[..., None] * scale


FP8_BLOCK = Format("fp8_block", 8, 2, _decode_fp8_block)
FP8 = Format("fp8", 8, 0, lambda codes, _, scale: as_float(codes, jnp.float8_e4m3fn) * scale)
BF16 = Format("bf16", 16, 0, lambda codes, _, scale: as_float(codes, jnp.bfloat16) * scale)
F16 = Format("f16", 16, 0, lambda codes, _, scale: as_float(codes, jnp.float16) * scale)
F32 = _Untiled("f32", 32, 0, lambda codes, _, scale: as_float(codes, jnp.float32) * scale)
