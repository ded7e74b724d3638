"""Groups safetensors tensors into layers by their names, dtypes and shapes.

A configuration's lists of quantized and excluded modules play no part: they often contradict the tensors.
"""

import re
from collections.abc import Mapping

import numpy as np

from jax_nvfp4._io.stored import FLOAT_KINDS, Step, Stored, array_step, to_array
from jax_nvfp4._weight.convert import from_dense, from_fp8, from_mxfp4, from_nvfp4
from jax_nvfp4._weight.weight import QuantizedWeight, with_pre_quant_scale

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
    "gate_up_proj_blocks": "a stack of MXFP4 experts",
    "down_proj_blocks": "a stack of MXFP4 experts",
}


def plan(tensors: Mapping[str, Stored]) -> list[Step]:
    """One step for each matrix with its scales, and one for each other tensor."""
    for name, tensor in tensors.items():
        if (what := _FOREIGN.get(name.rpartition(".")[2])) and not is_mxfp4_matrix(name, tensor.kind, tensor.shape):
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


def is_mxfp4_matrix(name: str, kind: str, shape: tuple[int, ...]) -> bool:
    """Whether a tensor has the name and the shape, [N, K/32, 16], of one matrix's codes in OpenAI's layout."""
    return kind == "U8" and shape[2:] == (16,) and bool(_BLOCKS.fullmatch(name))


def _layer(weight: Stored, tensors: Mapping[str, Stored]) -> Step | None:
    if is_mxfp4_matrix(weight.name, weight.kind, weight.shape):
        return _openai_mxfp4(weight, tensors)
    part = weight.name.rpartition(".")[2]
    if part not in ("weight", "weight_packed"):
        return None
    prefix = weight.name.removesuffix(part)
    if part == "weight" and len(weight.shape) != 2 and weight.kind in (*FLOAT_KINDS, "F64"):
        return None  # a norm, a convolution or unquantized stacked experts
    if len(weight.shape) != 2:
        raise weight.error(f"is {weight}, but a quantized layer must be one matrix, not a stack or a vector")
    if part == "weight_packed" and f"{prefix}weight" in tensors:
        raise weight.error(f"and {prefix + 'weight'!r} both claim to be the layer's matrix")
    if weight.kind == "U8":
        scales = _companion(weight, f"{prefix}weight_scale", tensors)
        # The two have the same names. MXFP4 has a scale for every 16 bytes of codes, and NVFP4 for every 8.
        is_mxfp4 = scales.kind in _EXPONENT_KINDS and scales.shape == (weight.shape[0], weight.shape[1] / 16)
        step = _mxfp4(f"{prefix}weight", weight, scales) if is_mxfp4 else _nvfp4(weight, scales, prefix, tensors)
    elif part == "weight" and weight.kind == "F8_E4M3":
        step = _fp8(weight, prefix, tensors)
    elif part == "weight" and weight.kind in FLOAT_KINDS:
        step = Step(weight.name, (weight,), lambda: from_dense(weight.read()))
    else:
        raise weight.error(f"is {weight}; {_SUPPORTED}")
    if smoothing := tensors.get(f"{prefix}pre_quant_scale"):
        return _smoothed(step, smoothing, weight.shape[1] * (2 if weight.kind == "U8" else 1))
    return step


def _nvfp4(codes: Stored, scales: Stored, prefix: str, tensors: Mapping[str, Stored]) -> Step:
    n, k = codes.shape[0], 2 * codes.shape[1]
    if k % 16:
        raise codes.error(f"is {codes}, so K is {k}; NVFP4 needs a multiple of 16")
    if scales.kind not in ("F8_E4M3", "U8") or scales.shape != (n, k // 16):
        raise scales.error(f"is {scales}, but NVFP4 codes {codes} need F8_E4M3 {[n, k // 16]}; {_SUPPORTED}")

    # compressed-tensors stores a divisor, and ModelOpt a factor.
    divides = codes.name.endswith("weight_packed")
    outer = _companion(codes, prefix + ("weight_global_scale" if divides else "weight_scale_2"), tensors)
    _check_output_scale(outer, n)
    _check_block_scales(scales, nan_bits=0x7F)

    def build() -> QuantizedWeight:
        with np.errstate(over="ignore"):  # from_nvfp4 refuses the infinity
            factor = np.float32(1) / outer.factors() if divides else outer.factors()
        return from_nvfp4(codes.read(), scales.read(), factor)

    return Step(f"{prefix}weight", (codes, scales, outer), build)


def _mxfp4(name: str, codes: Stored, scales: Stored) -> Step:
    _check_block_scales(scales, nan_bits=0xFF)
    shape = (codes.shape[0], 16 * scales.shape[1])
    return Step(name, (codes, scales), lambda: from_mxfp4(codes.read().reshape(shape), scales.read()))


def _openai_mxfp4(codes: Stored, tensors: Mapping[str, Stored]) -> Step:
    name = _BLOCKS.sub(r"\1.weight", codes.name)
    if name in tensors or f"{name}_packed" in tensors:
        raise codes.error(f"and {name!r} both claim to be the layer's matrix")
    scales = _companion(codes, codes.name.removesuffix("blocks") + "scales", tensors)
    if scales.kind not in _EXPONENT_KINDS or scales.shape != codes.shape[:2]:
        raise scales.error(f"is {scales}, but MXFP4 codes {codes} need U8 {list(codes.shape[:2])}")
    return _mxfp4(name, codes, scales)


def _fp8(codes: Stored, prefix: str, tensors: Mapping[str, Stored]) -> Step:
    n, k = codes.shape
    # `weight_scale_inv` is the inverse of what the quantizer multiplied by, so it too multiplies here.
    inverse = tensors.get(f"{prefix}weight_scale_inv")
    scale = inverse or _companion(codes, f"{prefix}weight_scale", tensors)

    rows, columns = -(-n // FP8_BLOCK), -(-k // FP8_BLOCK)
    grids: list[tuple[int, ...]] = [(rows, columns), (rows, 1, columns, 1)]  # the second is ModelOpt's
    if inverse or k % FP8_BLOCK == 0:  # else this shape could come from groups of another size
        grids.append((n, columns))
    # Where a grid is also one scale, or one per output, the name tells which was meant.
    if scale.shape in grids and (inverse or scale.shape not in ((1, 1), (n, 1))):
        if scale.kind not in (*FLOAT_KINDS, "F8_E8M0"):
            raise scale.error(f"is {scale}, but the scales of FP8 must be floats")
        scale.check_factors(zero=True)  # as a block of zeros may have
        return Step(codes.name, (codes, scale), lambda: from_fp8(codes.read(), scale.factors().reshape(-1, columns)))

    blocks = f", or one per block of 128 x 128 ({[rows, columns]})"
    _check_output_scale(scale, n, zero=scale.size > 1, otherwise=blocks)  # an output of zeros may have scale 0
    return Step(codes.name, (codes, scale), lambda: from_fp8(codes.read(), scale.factors()))


def _smoothed(step: Step, smoothing: Stored, k: int) -> Step:
    """Adds AWQ's factors on the activations to a layer of any format."""
    if smoothing.kind not in FLOAT_KINDS or smoothing.shape != (k,):
        raise smoothing.error(f"is {smoothing}, but it must hold one float per input: [{k}]")
    smoothing.check_factors(zero=True)

    def build() -> QuantizedWeight:
        weight = step.build()
        assert isinstance(weight, QuantizedWeight)
        return with_pre_quant_scale(weight, to_array(smoothing.factors().reshape(k)))

    return Step(step.name, (*step.sources, smoothing), build)


def _companion(weight: Stored, name: str, tensors: Mapping[str, Stored]) -> Stored:
    if name not in tensors:
        raise weight.error(f"is {weight}, but its companion {name!r} is missing; {_SUPPORTED}")
    return tensors[name]


def _check_output_scale(scale: Stored, n: int, *, zero: bool = False, otherwise: str = "") -> None:
    if scale.kind not in FLOAT_KINDS or scale.shape not in ((), (1,), (1, 1), (n,), (n, 1)):
        raise scale.error(f"is {scale}, but it must be one float or one per output ([{n}] or [{n}, 1]){otherwise}")
    scale.check_factors(zero=zero)


def _check_block_scales(scales: Stored, nan_bits: int) -> None:
    """Packing checks this too, but only after every earlier layer has been loaded."""
    nan = scales.read().view(np.uint8) & nan_bits == nan_bits
    if nan.any():
        row, block = divmod(int(nan.argmax()), nan.shape[1])
        raise scales.error(
            f"is NaN at [{row}, {block}] ({nan.sum()} of {nan.size} scales are); export the checkpoint again"
        )


def _stray(part: Stored, tensors: Mapping[str, Stored]) -> ValueError:
    """Says why a part of a quantized layer belongs to no weight."""
    stem = next(part.name.removesuffix(ending) for ending in _PARTS if part.name.endswith(ending))
    owner = tensors.get(f"{stem}weight") or tensors.get(f"{stem}weight_packed") or tensors.get(stem[:-1])
    if owner is None:
        matrix = stem + ("weight_packed" if f"{stem}weight_global_scale" in tensors else "weight")
        return part.error(f"scales a matrix, but its companion {matrix!r} is missing")
    if len(owner.shape) > 2:
        return part.error(
            f"scales the stacked experts {owner.name!r} ({owner}); "
            "quantized experts load only when each is a layer of its own"
        )
    return part.error(f"has no meaning beside {owner.name!r} ({owner}); {_SUPPORTED}")
