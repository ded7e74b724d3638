"""Groups safetensors tensors into layers by their names, dtypes and shapes.

A configuration's lists of quantized and excluded modules play no part: they often contradict the tensors.
"""

import dataclasses
import math
import re
from collections.abc import Mapping

import numpy as np

from jax_nvfp4._io.stored import FLOAT_KINDS, Packing, Step, Stored, array_step, weight_step
from jax_nvfp4._weight.convert import from_dense, from_fp8, from_mxfp4, from_nvfp4

_SUPPORTED = (
    "the layers that load are NVFP4, MXFP4, BF16, F16, F32, and FP8 E4M3 with one scale, one per output or one per "
    "block of 128 x 128"
)
FP8_BLOCK = 128
_EXPONENT_KINDS = ("U8", "F8_E8M0")

# Tensors that a matrix cannot do without, by the end of their names. Each must end up inside a weight.
_PARTS = (
    "weight_packed",
    "weight_scale",
    "weight_scale_inv",
    "weight_scale_2",
    "weight_global_scale",
    "pre_quant_scale",
)

# OpenAI's MXFP4: `L.blocks` with `L.scales`, or the same with an underscore, or either after `L.weight`.
_BLOCKS = re.compile(r"(.+?)(\.weight)?[._]blocks")

_FOREIGN = {
    "svdquant_lora_a": "a low-rank term of NVFP4_SVD, without which the layer is wrong",
    "svdquant_lora_b": "a low-rank term of NVFP4_SVD, without which the layer is wrong",
    "weight_zero_point": "the zero point of an asymmetric quantization",
    "weight_g_idx": "the column order of a GPTQ layer",
    "qweight": "the packed integers of a GPTQ or AWQ layer",
    "W_q": "the packed integers of an HQQ layer",
    "trellis": "the codes of an EXL3 layer",
    "absmax": "the scale of a bitsandbytes layer",
    "bitmask": "the mask of a sparse layer",
    "comfy_quant": "the description of one of ComfyUI's own layouts",
    "gate_up_proj_blocks": "a stack of MXFP4 experts, but not U8 [E, N, K/32, 16]",
    "down_proj_blocks": "a stack of MXFP4 experts, but not U8 [E, N, K/32, 16]",
}


def plan(tensors: Mapping[str, Stored]) -> list[Step]:
    """One step for each matrix with its scales, and one for each other tensor."""
    for name, tensor in tensors.items():
        if (what := _FOREIGN.get(name.rpartition(".")[2])) and not is_mxfp4_blocks(name, tensor.kind, tensor.shape):
            raise tensor.error(f"is {what}; {_SUPPORTED}")
    layers = {name: step for name, tensor in tensors.items() if (step := _layer(tensor, tensors))}
    absorbed = {source.name for step in layers.values() for source in step.sources}
    steps = []
    for name, tensor in tensors.items():
        if name in layers:
            steps.append(layers[name])
        elif name not in absorbed:
            if name.endswith(_PARTS):
                raise _stray(tensor, tensors)
            steps.append(array_step(tensor))
    return steps


def is_reserved(name: str) -> bool:
    """Whether `plan` takes a tensor of this name for part of a quantized layer."""
    return name.endswith(_PARTS) or name.rpartition(".")[2] in _FOREIGN


def is_mxfp4_blocks(name: str, kind: str, shape: tuple[int, ...]) -> bool:
    """Whether a tensor has the name and the shape of codes in OpenAI's layout: [N, K/32, 16], or a stack of those."""
    return kind == "U8" and len(shape) in (3, 4) and shape[-1] == 16 and bool(_BLOCKS.fullmatch(name))


def _layer(weight: Stored, tensors: Mapping[str, Stored]) -> Step | None:
    if is_mxfp4_blocks(weight.name, weight.kind, weight.shape):
        return _openai_mxfp4(weight, tensors)
    part = weight.name.rpartition(".")[2]
    if part not in ("weight", "weight_packed"):
        return None
    prefix = weight.name.removesuffix(part)
    if part == "weight" and len(weight.shape) != 2 and weight.kind in (*FLOAT_KINDS, "F64") and not weight.is_stack:
        return None  # a norm, a convolution, or unquantized experts, whose axes may be in either order
    if len(weight.shape) < 2:
        raise weight.error(f"is {weight}, but a quantized layer must be a matrix or a stack of them")
    if part == "weight_packed" and f"{prefix}weight" in tensors:
        raise weight.error(f"and {prefix + 'weight'!r} both claim to be the layer's matrix")
    *stack, n, columns = weight.shape
    if weight.kind == "U8":
        scales = _companion(weight, f"{prefix}weight_scale", tensors)
        # The two have the same names. MXFP4 has a scale for every 16 bytes of codes, and NVFP4 for every 8.
        is_mxfp4 = scales.kind in _EXPONENT_KINDS and scales.shape == (*stack, n, columns / 16)
        packing = _mxfp4(weight, scales) if is_mxfp4 else _nvfp4(weight, scales, prefix, tensors)
    elif part == "weight" and weight.kind == "F8_E4M3":
        packing = _fp8(weight, prefix, tensors)
    elif part == "weight" and weight.kind in FLOAT_KINDS:
        packing = Packing(from_dense, (weight,))
    else:
        raise weight.error(f"is {weight}; {_SUPPORTED}")
    if smoothing := tensors.get(f"{prefix}pre_quant_scale"):
        _check_smoothing(smoothing, (*stack, columns * (2 if weight.kind == "U8" else 1)))
        packing = dataclasses.replace(packing, smoothing=smoothing)
    return weight_step(f"{prefix}weight", packing)


def _nvfp4(codes: Stored, scales: Stored, prefix: str, tensors: Mapping[str, Stored]) -> Packing:
    rows, k = codes.shape[:-1], 2 * codes.shape[-1]
    if k % 16:
        raise codes.error(f"is {codes}, so K is {k}; NVFP4 needs a multiple of 16")
    if scales.kind not in ("F8_E4M3", "U8") or scales.shape != (*rows, k // 16):
        raise scales.error(f"is {scales}, but NVFP4 codes {codes} need F8_E4M3 {[*rows, k // 16]}; {_SUPPORTED}")

    # compressed-tensors stores a divisor, and ModelOpt a factor.
    divides = codes.name.endswith("weight_packed")
    outer = _companion(codes, prefix + ("weight_global_scale" if divides else "weight_scale_2"), tensors)
    outer = _global_scale(outer, codes)
    _check_block_scales(scales, nan_bits=0x7F)
    return Packing(from_nvfp4, (codes, scales), outer, divides)


def _mxfp4(codes: Stored, scales: Stored) -> Packing:
    _check_block_scales(scales, nan_bits=0xFF)
    return Packing(from_mxfp4, (codes.reshaped(*scales.shape[:-1], 16 * scales.shape[-1]), scales))


def _openai_mxfp4(codes: Stored, tensors: Mapping[str, Stored]) -> Step:
    name = _BLOCKS.sub(r"\1.weight", codes.name)
    if name in tensors or f"{name}_packed" in tensors:
        raise codes.error(f"and {name!r} both claim to be the layer's matrix")
    scales = _companion(codes, codes.name.removesuffix("blocks") + "scales", tensors)
    if scales.kind not in _EXPONENT_KINDS or scales.shape != codes.shape[:-1]:
        raise scales.error(f"is {scales}, but MXFP4 codes {codes} need U8 {list(codes.shape[:-1])}")
    return weight_step(name, _mxfp4(codes, scales))


def _fp8(codes: Stored, prefix: str, tensors: Mapping[str, Stored]) -> Packing:
    *stack, n, k = codes.shape
    # `weight_scale_inv` is the inverse of what the quantizer multiplied by, so it too multiplies here.
    inverse = tensors.get(f"{prefix}weight_scale_inv")
    scale = inverse or _companion(codes, f"{prefix}weight_scale", tensors)

    rows, columns = -(-n // FP8_BLOCK), -(-k // FP8_BLOCK)
    grids: list[tuple[int, ...]] = [(rows, columns), (rows, 1, columns, 1)]  # the second is ModelOpt's
    if inverse or k % FP8_BLOCK == 0:  # else this shape could come from groups of another size
        grids.append((n, columns))
    grid = next((grid for grid in grids if scale.shape == (*stack, *grid)), None)
    # Where a grid is also one scale, or one per output, the name tells which was meant.
    if grid and (inverse or grid not in ((1, 1), (n, 1))):
        if scale.kind not in (*FLOAT_KINDS, "F8_E8M0"):
            raise scale.error(f"is {scale}, but the scales of FP8 must be floats")
        scale.check_factors(zero=True)  # as a block of zeros may have
        return Packing(from_fp8, (codes,), scale.reshaped(*stack, grid[0], columns))

    blocks = f", or one per block of 128 x 128 ({[*stack, rows, columns]})"
    zero = scale.size > math.prod(stack)  # an output of zeros may have scale 0
    return Packing(from_fp8, (codes,), _global_scale(scale, codes, zero=zero, otherwise=blocks))


def _check_smoothing(smoothing: Stored, shape: tuple[int, ...]) -> None:
    """AWQ's factors on the activations, which a layer of any format may have."""
    if smoothing.kind not in FLOAT_KINDS or smoothing.shape != shape:
        raise smoothing.error(f"is {smoothing}, but it must hold one float per input: {list(shape)}")
    smoothing.check_factors(zero=True)


def _companion(weight: Stored, name: str, tensors: Mapping[str, Stored]) -> Stored:
    if name not in tensors:
        raise weight.error(f"is {weight}, but its companion {name!r} is missing; {_SUPPORTED}")
    return tensors[name]


def _global_scale(scale: Stored, codes: Stored, *, zero: bool = False, otherwise: str = "") -> Stored:
    """`scale`, checked, in the shape that the converters take: one number for each matrix, or for each output."""
    *stack, n, _ = codes.shape
    per_matrix, per_output = [(*stack,), (*stack, 1), (*stack, 1, 1)], [(*stack, n), (*stack, n, 1)]
    if scale.kind not in FLOAT_KINDS or scale.shape not in ((), (1,), *per_matrix, *per_output):
        each = f", one per matrix ({stack})" if stack else ""
        raise scale.error(
            f"is {scale}, but it must be one float{each} or one per output ({[*stack, n]} or {[*stack, n, 1]})"
            + otherwise
        )
    scale.check_factors(zero=zero)
    if scale.size == 1:
        return scale.reshaped()
    return scale.reshaped(*stack) if scale.shape in per_matrix else scale.reshaped(*stack, n)


def _check_block_scales(scales: Stored, nan_bits: int) -> None:
    """Packing checks this too, but only after every earlier layer has been loaded."""
    nan = scales.read().view(np.uint8) & nan_bits == nan_bits
    if nan.any():
        place = [int(i) for i in np.unravel_index(nan.argmax(), nan.shape)]
        raise scales.error(f"is NaN at {place} ({nan.sum()} of {nan.size} scales are); export the checkpoint again")


def _stray(part: Stored, tensors: Mapping[str, Stored]) -> ValueError:
    """Says why a part of a quantized layer belongs to no weight."""
    stem = next(part.name.removesuffix(ending) for ending in _PARTS if part.name.endswith(ending))
    owner = tensors.get(f"{stem}weight") or tensors.get(f"{stem}weight_packed") or tensors.get(stem[:-1])
    if owner is None:
        matrix = stem + ("weight_packed" if f"{stem}weight_global_scale" in tensors else "weight")
        return part.error(f"scales a matrix, but its companion {matrix!r} is missing")
    if len(owner.shape) > 2 and owner.name == stem[:-1]:
        return part.error(
            f"scales the stacked experts {owner.name!r} ({owner}); "
            "the order of their axes is not known. Quantized experts load when each is a layer of its own, "
            "or as a stack L.weight of [E, N, K]"
        )
    return part.error(f"has no meaning beside {owner.name!r} ({owner}); {_SUPPORTED}")
