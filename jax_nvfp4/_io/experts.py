"""Steps that read a layer's experts as one stack, of shape `(E, K, N)`, where a safetensors file has them otherwise.

A plan's step for GGUF's `*_exps.weight`, or for OpenAI's `L_blocks` (named `L.weight`), builds a stack already.
"""

import functools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jax_nvfp4._io.stored import FLOAT_KINDS, Packing, Step, Stored, blaming
from jax_nvfp4._weight import QuantizedWeight
from jax_nvfp4._weight.convert import from_dense
from jax_nvfp4._weight.join import stack

_READERS = 8  # threads; one does not keep up with a fast disk, nor with the page cache


def stack_step(name: str, experts: Sequence[Step]) -> Step:
    """One step in place of those of E matrices, such as `experts.<e>.up_proj.weight`. Each keeps its global scale.

    The experts are gathered on the host and packed by one call, so the time hardly depends on their number.
    """
    sources = tuple(source for expert in experts for source in expert.sources)
    return Step(name, sources, functools.partial(_read_stack, list(experts)))


def dense_stack_step(step: Step, *, inputs_first: bool = False, outputs: slice = slice(None)) -> Step:
    """In place of the step of an unquantized 3-D tensor, which builds an array, one that builds a stack.

    Args:
      step: it is returned as it is if it builds a weight already.
      inputs_first: whether the tensor is `[E, K, N]`, as gpt-oss's are, and not `[E, N, K]`.
      outputs: those to keep, such as the gate's half of a `gate_up_proj`.
    """
    tensor = step.sources[0]
    if not step.is_array:
        if outputs != slice(None):
            raise tensor.error(f"is {tensor}, a packed weight, which cannot be split by its outputs here")
        return step
    if tensor.kind not in FLOAT_KINDS or len(tensor.shape) != 3:
        raise tensor.error(f"is {tensor}, but it must be a stack of unquantized experts: BF16, F16 or F32 of rank 3")

    def build() -> QuantizedWeight:
        values = tensor.read()
        return from_dense(values[:, :, outputs] if inputs_first else values[:, outputs], inputs_first=inputs_first)

    return Step(step.name, step.sources, build)


def _read_stack(experts: list[Step]) -> QuantizedWeight:
    packings = [expert.packing for expert in experts if expert.packing is not None]
    if len(packings) < len(experts) or len({packing.layout for packing in packings}) > 1:
        return stack(_read_each(experts))
    try:
        return _read_together(packings)
    except ValueError:
        _read_each(experts)  # which names the expert at fault
        raise


def _read_together(packings: list[Packing]) -> QuantizedWeight:
    first = packings[0]
    arrays = [_gather(tensors) for tensors in zip(*(packing.arrays for packing in packings), strict=True)]
    scale = None if first.scale is None else np.stack([packing.read_scale() for packing in packings])
    smoothing = None if first.smoothing is None else np.stack([packing.read_smoothing() for packing in packings])
    return first.pack(arrays, scale, smoothing)


def _gather(tensors: Sequence[Stored]) -> NDArray[Any]:
    """Tensors of one type and shape, read straight into their places in one array."""
    gathered = np.empty((len(tensors), *tensors[0].shape), tensors[0].dtype)
    with ThreadPoolExecutor(_READERS) as pool:
        list(pool.map(Stored.read_into, tensors, gathered))
    return gathered


def _read_each(experts: list[Step]) -> list[QuantizedWeight]:
    """The slow way, for experts that are not stored alike. They must still have one format and shape."""
    weights: list[QuantizedWeight] = []
    for expert in experts:
        with blaming(expert.sources):
            w = expert.build()
        tensor = expert.sources[0]
        if not isinstance(w, QuantizedWeight):
            raise tensor.error(f"is {tensor}, but an expert must be a matrix")
        weights.append(w)
        if (w.format, w.shape) != (weights[0].format, weights[0].shape):
            raise tensor.error(
                f"is {w.format} {list(w.shape[::-1])}, but {experts[0].name!r} is {weights[0].format} "
                f"{list(weights[0].shape[::-1])}; a layer's experts must have one format and shape"
            )
    return weights
