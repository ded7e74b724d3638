"""New values for a weight that compiled programs take, and whose leaves must therefore keep their shapes.

Nothing here waits for the device. What the values may have wrong comes back as booleans, for the caller to read later.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_nvfp4._formats.recipes import fp8_recipe
from jax_nvfp4._weight.convert import from_dense, from_fp8
from jax_nvfp4._weight.decode import dequantize
from jax_nvfp4._weight.join import concatenate, take_outputs
from jax_nvfp4._weight.matrices import per_matrix
from jax_nvfp4._weight.quantize import quantize
from jax_nvfp4._weight.weight import QuantizedWeight, with_pre_quant_scale

_DTYPES = {"bf16": jnp.bfloat16, "f16": jnp.float16, "f32": jnp.float32}
MADE_FORMATS = ("nvfp4", "fp8", *_DTYPES)


class Fit(NamedTuple):
    """Whether the parts could become one weight like the old one. A stack has an answer for each matrix."""

    scale: jax.Array  # if that has one global scale, whether all outputs have the same
    smoothing: jax.Array  # whether all have the same `pre_quant_scale`


def has_one_scale(w: QuantizedWeight) -> bool:
    """Whether a matrix has one global scale, and not one per output."""
    return w._scale.ndim == len(w.shape) - 2


@per_matrix
def made(*values: Any, format: str, method: str, one_scale: bool) -> tuple[QuantizedWeight, list[jax.Array]]:
    """Arrays or unquantized weights side by side, in one of `MADE_FORMATS`; and whether each is finite.

    With `one_scale`, FP8 gets one scale for all outputs, as NVFP4 always does.
    """
    parts = [dequantize(value) if isinstance(value, QuantizedWeight) else value for value in values]
    dtype = _DTYPES.get(format, parts[0].dtype if len({part.dtype for part in parts}) == 1 else jnp.float32)
    parts = [part.astype(dtype) for part in parts]
    dense, finite = jnp.concatenate(parts, axis=1), [jnp.isfinite(part).all() for part in parts]
    if format in _DTYPES:
        return from_dense(dense, inputs_first=True), finite
    if format == "fp8" and one_scale:
        codes, scale = fp8_recipe(dense.reshape(-1, 1))
        return from_fp8(codes.reshape(dense.shape).T, scale[0]), finite
    return quantize(dense, format, method=method), finite


@per_matrix
def is_finite(w: QuantizedWeight) -> jax.Array:
    """Quantized codes were checked when they were packed, but under `jit` a NaN ends up in the global scale."""
    return jnp.isfinite(dequantize(w) if w.format in _DTYPES else w._scale).all()


@functools.partial(jax.jit, static_argnames="with_old")
def with_outputs(
    old: QuantizedWeight,
    parts: Sequence[QuantizedWeight],
    outputs: jax.Array | None,
    matrices: jax.Array | None,
    *,
    with_old: bool,
) -> tuple[QuantizedWeight, Fit]:
    """A weight like `old`, from `parts` of its format. Nothing is rounded, and no array is shared with them.

    Args:
      old: a matrix or a stack. Without a `pre_quant_scale` in it, no part may have one.
      parts: side by side, and followed by `old` if `with_old`.
      outputs: which of their outputs the result has, if not all in their order.
      matrices: which of a stack's the parts are for, if not all.
      with_old: whether some of `old`'s outputs stay.
    """

    def one(old: QuantizedWeight, parts: Sequence[QuantizedWeight]) -> tuple[QuantizedWeight, Fit]:
        return _like(old, [*parts, old] if with_old else parts, outputs)

    if len(old.shape) == 2:
        return one(old, parts)
    if matrices is None:
        return jax.lax.map(lambda each: one(*each), (old, parts))
    new, fit = jax.lax.map(lambda each: one(*each), (jax.tree.map(lambda leaf: leaf[matrices], old), parts))
    return jax.tree.map(lambda leaf, some: leaf.at[matrices].set(some), old, new), fit


def _like(
    old: QuantizedWeight, parts: Sequence[QuantizedWeight], outputs: jax.Array | None
) -> tuple[QuantizedWeight, Fit]:
    plain = [with_pre_quant_scale(part, None) for part in parts]
    new = concatenate(plain) if len(plain) > 1 else plain[0]
    if outputs is not None:
        new = take_outputs(new, outputs)
    scales = jnp.broadcast_to(new._scale, old.shape[1:])
    ones = jnp.ones(old.shape[0], jnp.float32)
    smoothing = jnp.stack([ones if part._pre_quant_scale is None else part._pre_quant_scale for part in parts])
    result = dataclasses.replace(
        old,
        _packed=jnp.copy(new._packed),
        _scale=jnp.copy(scales[0] if has_one_scale(old) else scales),
        _pre_quant_scale=None if old._pre_quant_scale is None else smoothing[0],
    )
    return result, Fit((scales == result._scale).all(), (smoothing == smoothing[:1]).all())
