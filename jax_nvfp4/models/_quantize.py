"""Quantizes a model's linears, for `load(..., quantize=)` and for the command."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

import jax_nvfp4
from jax_nvfp4 import QuantizedWeight
from jax_nvfp4._weight.matrices import per_matrix
from jax_nvfp4._weight.weight import global_scale

DENSE_FORMATS = ("bf16", "f16", "f32")


def _matrices(*weights: QuantizedWeight, format: str) -> list[QuantizedWeight]:
    if format != "nvfp4" or len(weights) == 1:
        return [jax_nvfp4.quantize(jax_nvfp4.dequantize(w), format) for w in weights]
    joined = jax_nvfp4.quantize(jnp.concatenate([jax_nvfp4.dequantize(w) for w in weights], axis=1))
    codes, scales, scale = jax_nvfp4.to_nvfp4(joined)
    edges = np.cumsum([w.shape[1] for w in weights])[:-1]
    parts = zip(jnp.split(codes, edges), jnp.split(scales, edges), strict=True)
    return [jax_nvfp4.from_nvfp4(*part, scale) for part in parts]


_stacks = per_matrix(_matrices)  # an expert at a time, since a whole stack in float32 would take gigabytes


def quantize_together(name: str, weights: Sequence[QuantizedWeight], format: str = "nvfp4") -> list[QuantizedWeight]:
    """NVFP4 comes under one global scale, which is what other engines expect of linears that they join.

    Stacks get one for each expert.
    """
    try:
        if len(weights[0].shape) == 2:
            return _matrices(*weights, format=format)
        results = _stacks(*weights, format=format)
    except ValueError as error:
        raise ValueError(f"{name} cannot be quantized: {error}") from error
    for w in results:  # under `jit`, `quantize` checks no values, and makes NaN of the scale
        if len(bad := np.argwhere(~np.isfinite(np.asarray(global_scale(w))))):
            raise ValueError(f"{name} cannot be quantized: expert {bad[0, 0]} holds a NaN or an infinity")
    return results
