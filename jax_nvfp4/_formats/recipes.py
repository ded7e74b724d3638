"""Choosing NVFP4 or FP8 codes and scales for a dense matrix.

For NVFP4, "absmax" is ModelOpt's recipe, in which every operation is rounded to float32:

    global scale = largest magnitude of the matrix / (6 * 448)
    scale        = E4M3(largest magnitude of the block / (6 * global scale))
    step         = scale * global scale
    code         = E2M1(weight / step)

"search" keeps that global scale, and gives each block the nearby scale with the least squared error. The
"absmax" scale is a candidate, so no block gets worse and nothing decodes beyond the largest weight.

All recipes work on the weights' bits with integers alone, so every device and compiler gives the same bytes.
"""

import functools
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_nvfp4._formats.softfloat import Number, decode, divide, encode, multiply, to_fixed_point

METHODS = ("search", "absmax")

_BLOCK = 16
_LEVELS = (0, 1, 2, 3, 4, 6, 8, 12)  # The magnitudes of codes 0 to 7, in half steps.
_E4M3 = jnp.float8_e4m3fn
_SMALLEST_SCALE, _UNIT_SCALE, _LARGEST_SCALE = 0x01, 0x38, 0x7E  # 2**-9, 1 and 448.

# In scale bytes, eight to an octave: from clipping the largest weight a little to putting it near 4 in place
# of 6. A wider window gains under 0.01% on Gaussian weights. The earliest wins a tie.
_SEARCH_OFFSETS = (0, -1, 1, -2, 2, 3, 4, 5, 6)


def nvfp4_recipe(rows: jax.Array, method: str) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Quantizes a bfloat16, float16 or float32 `[N, K]` matrix, with K a multiple of 16.

    Returns uint8 codes `[N, K/2]`, uint8 scales `[N, K/16]` and the float32 global scale. That scale is
    positive and normal, or NaN if `rows` is not all finite.
    """
    n, k = rows.shape
    info = jnp.finfo(rows.dtype)

    # Work in the [K, N] order that callers store, so that only the small results are transposed. XLA would
    # split its GPU fusions at a transposed input, and keep several int32 matrices in memory.
    bits = lax.bitcast_convert_type(rows.T, f"int{info.bits}").reshape(k // _BLOCK, _BLOCK, n)

    # Without their signs, floats sort as their bits do, with infinity and then NaN on top.
    block_max = _magnitude(bits).max(axis=1, keepdims=True)
    matrix_max = block_max.max(initial=0)

    global_bits = _global_scale(decode(matrix_max, rows.dtype), 6 * 448)
    global_scale = decode(global_bits)
    scales = _absmax_scales(decode(block_max, rows.dtype), global_scale)
    if method == "search":
        scales = _search_scales(bits, rows.dtype, scales, global_scale)

    codes = _codes(decode(_magnitude(bits), rows.dtype), bits < 0, _step(scales, global_scale))
    pairs = codes.reshape(k, n).reshape(k // 2, 2, n)  # Explicit sharding cannot follow both steps at once.
    return (
        (pairs[:, 0] | (pairs[:, 1] << 4)).T,
        scales[:, 0].astype(jnp.uint8).T,
        _nan_unless_finite(global_bits, matrix_max, rows.dtype),
    )


def fp8_recipe(dense: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Quantizes a bfloat16, float16 or float32 `[K, N]` matrix, putting each output's largest weight at 448.

    Returns E4M3 codes as uint8 `[K, N]`, and float32 scales `[N]`: NaN for an output that is not all finite.
    """
    bits = lax.bitcast_convert_type(dense, f"int{jnp.finfo(dense.dtype).bits}")
    output_max = _magnitude(bits).max(axis=0, keepdims=True)
    scale_bits = _global_scale(decode(output_max, dense.dtype), 448)
    quotients = divide(decode(_magnitude(bits), dense.dtype), decode(scale_bits))
    codes = jnp.minimum(encode(*decode(quotients), _E4M3), _LARGEST_SCALE).astype(jnp.uint8)
    return jnp.where(bits < 0, codes | 0x80, codes), _nan_unless_finite(scale_bits, output_max, dense.dtype)[0]


def _nan_unless_finite(scale_bits: jax.Array, largest: jax.Array, dtype: np.dtype) -> jax.Array:
    """The float32 scale, or NaN where `largest`, the bits of a magnitude in `dtype`, is infinite or NaN."""
    info = jnp.finfo(dtype)
    finite = (largest >> info.nmant) < 2**info.nexp - 1
    return lax.bitcast_convert_type(jnp.where(finite, scale_bits, _bits(math.nan)), jnp.float32)


def _bits(value: float) -> np.int32:
    return np.float32(value).view(np.int32)


def _magnitude(bits: jax.Array) -> jax.Array:
    return bits & jnp.iinfo(bits.dtype).max


def _global_scale(largest: Number, top: int) -> jax.Array:
    """The bits of `largest / top`. ModelOpt's can be zero or subnormal, which later arithmetic would flush."""
    bits = jnp.maximum(divide(largest, decode(_bits(top))), _bits(2.0**-126))
    return jnp.where(largest.significand == 0, _bits(1), bits)


def _absmax_scales(block_max: Number, global_scale: Number) -> jax.Array:
    ratio = divide(block_max, decode(multiply(global_scale, decode(_bits(6)))))
    scales = jnp.clip(encode(*decode(ratio), _E4M3), _SMALLEST_SCALE, _LARGEST_SCALE)
    return jnp.where(ratio == 0, _UNIT_SCALE, scales)


def _step(scales: jax.Array, global_scale: Number) -> Number:
    return decode(multiply(global_scale, decode(scales, _E4M3)))


def _search_scales(bits: jax.Array, dtype: np.dtype, absmax_scales: jax.Array, global_scale: Number) -> jax.Array:
    # Each block is measured in a unit that makes its "absmax" step 2**9 to 2**10. Its weights are then below
    # 9 * 2**10 whatever their size, and no error exceeds its weight, so 16 squared errors fit an int32.
    unit = _step(absmax_scales, global_scale).exponent + 14

    def keep_better(i: jax.Array, best: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        offset = jnp.array(_SEARCH_OFFSETS, jnp.int32)[i]
        scales = jnp.clip(absmax_scales + offset, _SMALLEST_SCALE, _LARGEST_SCALE)
        half_step = to_fixed_point(_step(scales, global_scale), unit - 7)  # With eight bits of fraction.
        # Decoded again for each candidate, which is cheaper than storing a second matrix.
        weights = to_fixed_point(decode(_magnitude(bits), dtype), unit)
        distances = (jnp.abs(weights - ((level * half_step) >> 8)) for level in _LEVELS)
        error = jnp.square(functools.reduce(jnp.minimum, distances)).sum(1, jnp.int32, keepdims=True)
        best_scales, least_error = best
        return jnp.where(error < least_error, scales, best_scales), jnp.minimum(error, least_error)

    start = absmax_scales, jnp.full_like(absmax_scales, 2**31 - 1)
    return lax.fori_loop(0, len(_SEARCH_OFFSETS), keep_better, start)[0]


def _codes(weights: Number, negative: jax.Array, step: Number) -> jax.Array:
    """E2M1(float32(weight / step)), by counting the midpoints that each weight has passed."""
    # In this unit the significand of `step` is a quarter step, and every weight that large is an integer.
    position = to_fixed_point(weights, step.exponent - 2)
    codes = jnp.zeros(position.shape, jnp.uint8)
    for code, (low, high) in enumerate(itertools.pairwise(_LEVELS)):
        midpoint = (low + high) * step.significand
        # A quotient within half a float32 ulp of a midpoint rounds onto it, and from there to the even code.
        half_ulp = step.significand >> (25 - (low + high).bit_length())
        passed = position >= midpoint - half_ulp if code % 2 else position > midpoint + half_ulp
        codes += passed.astype(jnp.uint8)

    # ModelOpt's sign is `quotient < 0`, which is false for -0 and for a quotient that underflows to it.
    ceil_log2 = weights.exponent - step.exponent + (weights.significand > step.significand).astype(jnp.int32)
    return jnp.where(negative & (ceil_log2 > -150), codes | 8, codes)
