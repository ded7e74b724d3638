"""`concatenate`: several layers with the same inputs as one weight, and so as one call."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jax_nvfp4._formats import FORMATS
from jax_nvfp4._weight import QuantizedWeight, matrix_shape, wrap


@jax.jit
def _join(weights: list[QuantizedWeight]) -> tuple[jax.Array, jax.Array]:
    scale = jnp.concatenate([jnp.broadcast_to(w._scale, w.shape[1:]) for w in weights])
    if not any(w._padding[1] for w in weights[:-1]):
        return jnp.concatenate([w._packed for w in weights]), scale
    format = FORMATS[weights[0].format]
    fields = [[field[: w.shape[1]] for field in format.unpack(w._packed)] for w in weights]
    return format.pack(*map(jnp.concatenate, zip(*fields, strict=True))), scale


def _same_factors(a: jax.Array | None, b: jax.Array | None) -> bool:
    if a is b:
        return True
    if a is None or b is None or isinstance(a, jax.core.Tracer) or isinstance(b, jax.core.Tracer):
        return False
    return np.array_equal(a, b)


def concatenate(weights: Sequence[QuantizedWeight]) -> QuantizedWeight:
    """Joins weights of one format and one K along N. Each keeps its own global scale, so nothing is rounded."""
    if isinstance(weights, QuantizedWeight):
        raise TypeError("concatenate: weights is one QuantizedWeight; it must be a list of them")
    weights = list(weights)
    if not weights:
        raise ValueError("concatenate: weights is empty; it must hold at least one QuantizedWeight")
    shapes = [matrix_shape("concatenate", w, f"weights[{i}]") for i, w in enumerate(weights)]
    first, (k, _) = weights[0], shapes[0]
    for i, w in enumerate(weights):
        if w.format != first.format:
            raise ValueError(
                f"concatenate: weights[{i}] has format {w.format!r} but weights[0] has {first.format!r}; "
                "join weights of one format, and multiply the others apart"
            )
        if w.shape[0] != k:
            raise ValueError(
                f"concatenate: weights[{i}] takes {w.shape[0]} inputs but weights[0] takes {k} "
                f"(shapes {w.shape} and {first.shape}, inputs by outputs); K must be the same"
            )
        if not _same_factors(w._pre_quant_scale, first._pre_quant_scale):
            raise ValueError(
                f"concatenate: weights[{i}] and weights[0] must have the same pre_quant_scale, or none, since "
                "they will share their activations; it can only be compared outside jit"
            )
    packed, scale = _join(weights)
    return wrap(first.format, (k, sum(n for _, n in shapes)), packed, scale, first._pre_quant_scale)
