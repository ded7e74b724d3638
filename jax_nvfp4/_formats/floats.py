"""The formats whose codes are whole floats, with no scales but the global one."""

import jax
import jax.numpy as jnp

from jax_nvfp4._formats.base import Fields, Format, as_float, chunked


class _Untiled(Format):
    """The matrix as it is, by outputs. No kernel reads it: XLA multiplies it."""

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


FP8 = Format("fp8", 8, 0, lambda codes, _, scale: as_float(codes, jnp.float8_e4m3fn) * scale)
BF16 = Format("bf16", 16, 0, lambda codes, _, scale: as_float(codes, jnp.bfloat16) * scale)
F16 = Format("f16", 16, 0, lambda codes, _, scale: as_float(codes, jnp.float16) * scale)
F32 = _Untiled("f32", 32, 0, lambda codes, _, scale: as_float(codes, jnp.float32) * scale)
