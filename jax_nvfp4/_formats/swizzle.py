"""The 128x4 layout in which Blackwell's libraries keep NVFP4 block scales.

With rows padded to a multiple of 128 and columns to C, a multiple of 4, scale (r, c) is at byte

    (r // 128 * (C // 4) + c // 4) * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4
"""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_nvfp4._base import checks


def swizzled_shape(rows: int, columns: int) -> tuple[int, int]:
    return rows + -rows % 128, columns + -columns % 4


def unswizzle(scales: checks.Array, rows: int, columns: int) -> checks.Array:
    *batch, tall, wide = scales.shape
    tiles = scales.reshape(*batch, tall // 128, wide // 4, 32, 4, 4)
    return tiles.swapaxes(-4, -2).reshape(scales.shape)[..., :rows, :columns]


def _matrices(caller: str, scales: ArrayLike) -> jax.Array:
    array = checks.operand(f"{caller}: scales", scales)
    checks.dtype(f"{caller}: scales", array.dtype, checks.E4M3_OR_BYTES)
    if array.ndim < 2:
        raise ValueError(
            f"{caller}: scales has shape {array.shape}; it must be [..., rows, K/16], so give a vector one row"
        )
    return array


def swizzle_scales(scales: ArrayLike) -> jax.Array:
    """E4M3 or uint8 `[..., rows, columns]` in the 128x4 layout, padded with zeros to multiples of 128 and 4."""
    plain = _matrices("swizzle_scales", scales)
    *batch, rows, columns = plain.shape
    tall, wide = swizzled_shape(rows, columns)
    padded = jnp.pad(plain.view(jnp.uint8), [(0, 0)] * len(batch) + [(0, tall - rows), (0, wide - columns)])
    tiles = padded.reshape(*batch, tall // 128, 4, 32, wide // 4, 4)
    return tiles.swapaxes(-4, -2).reshape(padded.shape).view(plain.dtype)


def unswizzle_scales(scales: ArrayLike, rows: int, columns: int) -> jax.Array:
    """The inverse of `swizzle_scales`: `[..., rows, columns]`, without the padding."""
    swizzled = _matrices("unswizzle_scales", scales)
    if swizzled.shape[-2:] != swizzled_shape(rows, columns):
        raise ValueError(
            f"unswizzle_scales: scales has shape {swizzled.shape}; for {rows} rows and {columns} columns it must end "
            f"in {swizzled_shape(rows, columns)}"
        )
    return jnp.asarray(unswizzle(swizzled.view(jnp.uint8), rows, columns)).view(swizzled.dtype)
