"""`concatenate`, `interleave` and `stack`: several layers as one weight, and so as one call."""

import dataclasses
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jax_nvfp4._formats import FORMATS
from jax_nvfp4._weight.matrices import per_matrix
from jax_nvfp4._weight.weight import QuantizedWeight, stack_shape, wrap


def _fields(w: QuantizedWeight) -> list[jax.Array]:
    """Its codes and side data, by outputs, without the padding of N."""
    return [field[: w.shape[1]] for field in FORMATS[w.format].unpack(w._packed)]


@per_matrix
def _join(*weights: QuantizedWeight) -> tuple[jax.Array, jax.Array]:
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


def _named(caller: str, weights: Iterable[QuantizedWeight]) -> dict[str, QuantizedWeight]:
    """A list of weights, by what messages call them."""
    if not isinstance(weights, Iterable):
        raise TypeError(f"{caller}: weights is a {type(weights).__name__}; it must be a list of QuantizedWeights")
    named = {f"weights[{i}]": w for i, w in enumerate(weights)}
    if not named:
        raise ValueError(f"{caller}: weights is empty; it must hold at least one QuantizedWeight")
    return named


def _check_joinable(caller: str, weights: dict[str, QuantizedWeight]) -> None:
    first_name, first = next(iter(weights.items()))
    for name, w in weights.items():
        stack_shape(caller, w, name)
        if any(w._split):
            raise ValueError(
                f"{caller}: {name} is split over devices; join the weights first, and then shard the result"
            )
        if w.format != first.format:
            raise ValueError(
                f"{caller}: {name} has format {w.format!r} but {first_name} has {first.format!r}; "
                "join weights of one format, and multiply the others apart"
            )


def _shared_inputs(caller: str, weights: dict[str, QuantizedWeight]) -> int:
    """The K of weights that can be joined."""
    _check_joinable(caller, weights)
    first_name, first = next(iter(weights.items()))
    k = first.shape[-2]
    for name, w in weights.items():
        if w.shape[:-2] != first.shape[:-2]:
            raise ValueError(
                f"{caller}: {name} has shape {w.shape} but {first_name} has {first.shape}; "
                "stacks are joined matrix by matrix, so the axes before (K, N) must be the same"
            )
        if w.shape[-2] != k:
            raise ValueError(
                f"{caller}: {name} takes {w.shape[-2]} inputs but {first_name} takes {k} "
                f"(shapes {w.shape} and {first.shape}, inputs by outputs); K must be the same"
            )
        if not _same_factors(w._pre_quant_scale, first._pre_quant_scale):
            raise ValueError(
                f"{caller}: {name} and {first_name} must have the same pre_quant_scale, or none, since "
                "they will share their activations; it can only be compared outside jit"
            )
    return k


def concatenate(weights: Sequence[QuantizedWeight]) -> QuantizedWeight:
    """Joins weights of one format and one K along N. Each keeps its own global scale, so nothing is rounded.

    Stacks are joined matrix by matrix.
    """
    named = _named("concatenate", weights)
    k, weights = _shared_inputs("concatenate", named), list(named.values())
    packed, scale = _join(*weights)
    return wrap(weights[0].format, (k, sum(w.shape[-1] for w in weights)), packed, scale, weights[0]._pre_quant_scale)


@per_matrix
def _alternate(*weights: QuantizedWeight) -> tuple[jax.Array, jax.Array]:
    def alternate(*arrays: jax.Array) -> jax.Array:
        return jnp.stack(arrays, axis=1).reshape(2 * len(arrays[0]), *arrays[0].shape[1:])

    scale = alternate(*(jnp.broadcast_to(w._scale, w.shape[1:]) for w in weights))
    return FORMATS[weights[0].format].pack(*map(alternate, *map(_fields, weights))), scale


def interleave(gate: QuantizedWeight, up: QuantizedWeight) -> QuantizedWeight:
    """Joins two weights, or stacks, of one format and shape so that their outputs alternate, for a gated MLP."""
    k = _shared_inputs("interleave", {"gate": gate, "up": up})
    if gate.shape != up.shape:
        raise ValueError(f"interleave: up has shape {up.shape} but gate has {gate.shape}; they must be the same")
    packed, scale = _alternate(gate, up)
    return wrap(gate.format, (k, 2 * gate.shape[-1]), packed, scale, gate._pre_quant_scale)


@jax.jit
def take_outputs(w: QuantizedWeight, outputs: jax.Array) -> QuantizedWeight:
    """Those outputs of a matrix, in that order. Nothing is rounded."""
    packed = FORMATS[w.format].pack(*(field[outputs] for field in _fields(w)))
    scale = w._scale[outputs] if w._scale.ndim else w._scale
    return wrap(w.format, (w.shape[0], len(outputs)), packed, scale, w._pre_quant_scale)


@jax.jit
def join_stacks(first: QuantizedWeight, second: QuantizedWeight) -> QuantizedWeight:
    """The matrices of two stacks of one format and `(K, N)`, which have no `pre_quant_scale`."""
    scales = [w._scale for w in (first, second)]
    if scales[0].ndim != scales[1].ndim:  # one has a scale per output, so both get that
        scales = [jnp.broadcast_to(scale.reshape(len(scale), -1), (len(scale), first.shape[2])) for scale in scales]
    packed = jnp.concatenate([first._packed, second._packed])
    return dataclasses.replace(first, _packed=packed, _scale=jnp.concatenate(scales))


@jax.jit
def _stack(weights: list[QuantizedWeight]) -> QuantizedWeight:
    *inner, k, n = weights[0].shape
    if any(w._scale.ndim > len(inner) for w in weights):  # one has a scale per output, so all get that
        scales = [jnp.broadcast_to(w._scale.reshape(*inner, -1), (*inner, n)) for w in weights]
    else:
        scales = [w._scale for w in weights]
    smoothing = None
    if any(w._pre_quant_scale is not None for w in weights):
        ones = jnp.ones((*inner, k), jnp.float32)
        smoothing = jnp.stack([ones if w._pre_quant_scale is None else w._pre_quant_scale for w in weights])
    packed = jnp.stack([w._packed for w in weights])
    return dataclasses.replace(weights[0], _packed=packed, _scale=jnp.stack(scales), _pre_quant_scale=smoothing)


def stack(weights: Sequence[QuantizedWeight]) -> QuantizedWeight:
    """Joins E weights of one format and shape `(K, N)` into a stack of shape `(E, K, N)`, such as a layer's experts.

    Each keeps its own global scale and `pre_quant_scale`, so nothing is rounded. `w[e]` gives one back.
    """
    named = _named("stack", weights)
    _check_joinable("stack", named)
    shape = named["weights[0]"].shape
    for name, w in named.items():
        if w.shape != shape:
            raise ValueError(f"stack: {name} has shape {w.shape} but weights[0] has {shape}; they must be the same")
    return _stack(list(named.values()))
