"""Turns GGUF tensors into weights: joins each with its `.scale`, and undoes Llama's q and k row order."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jax_nvfp4._io.gguf_files import Part, read_model
from jax_nvfp4._io.stored import FLOAT_KINDS, Step, Stored, array_step, to_array
from jax_nvfp4._weight.convert import GGML_TYPES, from_dense, from_gguf
from jax_nvfp4._weight.weight import QuantizedWeight, with_global_scale

_ROTATED = re.compile(r"blk\.\d+\.attn_([qk])\.(weight|bias)")


def plan(file: Path) -> list[Step]:
    """One step for each matrix with its scale, and one for each other tensor."""
    model, tensors = read_model(file)
    scales = {name: _find_scale(tensor, tensors) for name, tensor in tensors.items() if _is_matrix(tensor)}
    absorbed = {scale.name for scale in scales.values() if scale}
    steps = []
    for name, tensor in tensors.items():
        heads = _interleaved_heads(model, tensor)
        if name in scales:
            steps.append(_matrix_step(tensor, scales[name], heads))
        elif heads:
            steps.append(_bias_step(tensor, heads))
        elif name not in absorbed:
            steps.append(array_step(tensor))
    return steps


def _is_matrix(tensor: Stored) -> bool:
    """Whether it becomes a `QuantizedWeight`. A stack of experts does too, with a leading axis."""
    rank = len(tensor.shape)
    if tensor.kind in GGML_TYPES:
        if rank not in (2, 3):
            raise tensor.error(f"is {tensor.kind} of rank {rank}; only matrices and stacks of them load")
        return True
    if not tensor.name.endswith({2: ".weight", 3: "_exps.weight"}.get(rank, ())):
        return False
    if tensor.kind not in FLOAT_KINDS:
        raise tensor.error(f"is {tensor}; an unquantized matrix must be BF16, F16 or F32")
    return True


def _find_scale(weight: Stored, tensors: Mapping[str, Stored]) -> Stored | None:
    """The tensor that multiplies the matrix, or each matrix of a stack."""
    names = dict.fromkeys((weight.name.removesuffix(".weight") + ".scale", weight.name + ".scale"))
    found = [tensors[name] for name in names if name in tensors]
    if not found:
        return None
    scale = found[0]
    if len(found) > 1:
        raise scale.error(f"and {found[1].name!r} both claim to scale {weight.name!r}")
    count = math.prod(weight.shape[:-2])
    per_output = len(weight.shape) == 2 and weight.kind == "NVFP4" and scale.shape == weight.shape[:1]
    if scale.kind not in FLOAT_KINDS or not (per_output or scale.size in (1, count)):
        if weight.kind in FLOAT_KINDS:
            return None  # a parameter of the model in its own right, such as a gain on a router's input
        raise scale.error(f"is {scale}, but {weight.name!r} needs one float for each matrix: [{count}]")
    scale.check_factors()
    return scale


def _matrix_step(weight: Stored, scale: Stored | None, heads: int | None) -> Step:
    def build() -> QuantizedWeight:
        rows = weight.read()
        factors = scale.factors() if scale else np.ones((), np.float32)
        if heads:
            rows = _deinterleave(rows, heads)
            factors = _deinterleave(factors, heads) if factors.ndim else factors
        if weight.kind in GGML_TYPES:
            return from_gguf(rows, weight.kind, scale=factors)
        if rows.ndim == 3:  # experts are too large to widen
            return with_global_scale(from_dense(rows), to_array(np.broadcast_to(factors, len(rows))))
        return from_dense(rows.astype(np.float32) * factors if scale else rows)

    return Step(weight.name, (weight, scale) if scale else (weight,), build)


def _bias_step(bias: Stored, heads: int) -> Step:
    return Step(bias.name, (bias,), lambda: to_array(_deinterleave(bias.read(), heads)))


def _interleaved_heads(model: Part, tensor: Stored) -> int | None:
    """The head count of a Llama q or k projection, whose rows the converter has reordered."""
    rotated = _ROTATED.fullmatch(tensor.name)
    if rotated is None or model.text("general.architecture") != "llama":
        return None
    key = "llama.attention.head_count"
    if rotated[1] == "k" and model.integer(f"{key}_kv") is not None:
        key += "_kv"
    heads = model.integer(key)
    rank = 2 if rotated[2] == "weight" else 1
    if heads is None or heads < 1 or len(tensor.shape) != rank or tensor.shape[0] % (2 * heads):
        raise tensor.error(
            f"is {tensor} and {key} is {heads}; to undo Llama's row order, "
            "its rows must make that many heads of an even size"
        )
    return heads


def _deinterleave(rows: NDArray[Any], heads: int) -> NDArray[Any]:
    """Within each head of D rows, moves row 2i to i and row 2i + 1 to i + D/2."""
    return rows.reshape(heads, -1, 2, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)
