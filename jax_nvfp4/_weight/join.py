"""`concatenate` and `interleave`: several layers with the same inputs as one weight, and so as one call."""

from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jax_nvfp4._formats import FORMATS
from jax_nvfp4._weight.weight import QuantizedWeight, matrix_shape, wrap


def _fields(w: QuantizedWeight) -> list[jax.Array]:
    """Its codes and side data, by outputs, without the padding of N."""
    return [field[: w.shape[1]] for field in FORMATS[w.format].unpack(w._packed)]


@jax.jit
def _join(weights: list[QuantizedWeight]) -> tuple[jax.Array, jax.Array]:
    scale = jnp.concatenate([jnp.broadcast_to(w._scale, w.shape[1:]) for w in weights])
    if not any(w._sides[1].padding for w in weights[:-1]):  # then the blocks can be joined as they are
        return jnp.concatenate([w._packed for w in weights]), scale
    fields = zip(*map(_fields, weights), strict=True)
    return FORMATS[weights[0].format].pack(*map(jnp.concatenate, fields)), scale


def _same_factors(a: jax.Array | None, b: jax.Array | None) -> bool:
    if a is b:
        return True
    if a is None or b is None or isinstance(a, jax.core.Tracer) or isinstance(b, jax.core.Tracer):
        return False
    return np.array_equal(a, b)


def _shared_inputs(caller: str, weights: dict[str, QuantizedWeight]) -> int:
    """The K of weights that can be joined."""
    shapes = [matrix_shape(caller, w, name) for name, w in weights.items()]
    (first_name, first), (k, _) = next(iter(weights.items())), shapes[0]
    for name, w in weights.items():
        if any(w._split):
            raise ValueError(
                f"{caller}: {name} is split over devices; join the weights first, and then shard the result"
            )
        if w.format != first.format:
            raise ValueError(
                f"{caller}: {name} has format {w.format!r} but {first_name} has {first.format!r}; "
                "join weights of one format, and multiply the others apart"
            )
        if w.shape[0] != k:
            raise ValueError(
                f"{caller}: {name} takes {w.shape[0]} inputs but {first_name} takes {k} "
                f"(shapes {w.shape} and {first.shape}, inputs by outputs); K must be the same"
            )
        if not _same_factors(w._pre_quant_scale, first._pre_quant_scale):
            raise ValueError(
                f"{caller}: {name} and {first_name} must have the same pre_quant_scale, or none, since "
                "they will share their activations; it can only be compared outside jit"
            )
    return k


def concatenate(weights: Sequence[QuantizedWeight]) -> QuantizedWeight:
    """Joins weights of one format and one K along N. Each keeps its own global scale, so nothing is rounded."""
    if not isinstance(weights, Iterable):
        raise TypeError(f"concatenate: weights is a {type(weights).__name__}; it must be a list of QuantizedWeights")
    weights = list(weights)
    if not weights:
        raise ValueError("concatenate: weights is empty; it must hold at least one QuantizedWeight")
    k = _shared_inputs("concatenate", {f"weights[{i}]": w for i, w in enumerate(weights)})
    packed, scale = _join(weights)
    return wrap(weights[0].format, (k, sum(w.shape[1] for w in weights)), packed, scale, weights[0]._pre_quant_scale)


@jax.jit
def _alternate(weights: list[QuantizedWeight]) -> tuple[jax.Array, jax.Array]:
    def alternate(*arrays: jax.Array) -> jax.Array:
        return jnp.stack(arrays, axis=1).reshape(2 * len(arrays[0]), *arrays[0].shape[1:])

    scale = alternate(*(jnp.broadcast_to(w._scale, w.shape[1:]) for w in weights))
    return FORMATS[weights[0].format].pack(*map(alternate, *map(_fields, weights))), scale


def interleave(gate: QuantizedWeight, up: QuantizedWeight) -> QuantizedWeight:
    """Joins two weights of one format and shape so that their outputs alternate, for `matmul(..., swiglu=True)`."""
    k = _shared_inputs("interleave", {"gate": gate, "up": up})
    if gate.shape != up.shape:
        raise ValueError(f"interleave: up has shape {up.shape} but gate has {gate.shape}; they must be the same")
    packed, scale = _alternate([gate, up])
    return wrap(gate.format, (k, 2 * gate.shape[1]), packed, scale, gate._pre_quant_scale)
