"""Groups safetensors tensors into layers by their names, dtypes and shapes.

A configuration's lists of quantized and excluded modules play no part: they often contradict the tensors.
"""

import dataclasses
from collections.abc import Mapping

import numpy as np

from jax_nvfp4._io.stored import FLOAT_KINDS, Step, Stored, array_step, to_array
from jax_nvfp4._weight import QuantizedWeight
from jax_nvfp4._weight.convert import from_dense, from_fp8, from_nvfp4

_SUPPORTED = "the layers that load are NVFP4, FP8 E4M3 with one scale or one per output, BF16, F16 and F32"

# Tensors that a matrix cannot do without, by the end of their names. Each must end up inside a weight.
_PARTS = ("weight_packed", "weight_scale", "weight_scale_2", "weight_global_scale", "pre_quant_scale")

_FOREIGN = {
    "svdquant_lora_a": "a low-rank term of NVFP4_SVD, without which the layer is wrong",
    "svdquant_lora_b": "a low-rank term of NVFP4_SVD, without which the layer is wrong",
    "weight_scale_inv": "the scale of block-scaled FP8",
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
        if what := _FOREIGN.get(name.rpartition(".")[2]):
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


def _layer(weight: Stored, tensors: Mapping[str, Stored]) -> Step | None:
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
        step = _nvfp4(weight, prefix, tensors)
    elif part == "weight" and weight.kind == "F8_E4M3":
        step = _fp8(weight, prefix, tensors)
    elif part == "weight" and weight.kind in FLOAT_KINDS:
        step = Step(weight.name, (weight,), lambda: from_dense(weight.read()))
    else:
        raise weight.error(f"is {weight}; {_SUPPORTED}")
    if smoothing := tensors.get(f"{prefix}pre_quant_scale"):
        return _smoothed(step, smoothing, weight.shape[1] * (2 if weight.kind == "U8" else 1))
    return step


def _nvfp4(codes: Stored, prefix: str, tensors: Mapping[str, Stored]) -> Step:
    n, k = codes.shape[0], 2 * codes.shape[1]
    scales = _companion(codes, f"{prefix}weight_scale", tensors)
    if scales.kind in ("U8", "F8_E8M0") and k % 32 == 0 and scales.shape == (n, k // 32):
        raise scales.error(f"is {scales}, one exponent per 32 weights, which is MXFP4; {_SUPPORTED}")
    if k % 16:
        raise codes.error(f"is {codes}, so K is {k}; NVFP4 needs a multiple of 16")
    if scales.kind not in ("F8_E4M3", "U8") or scales.shape != (n, k // 16):
        raise scales.error(f"is {scales}, but NVFP4 codes {codes} need F8_E4M3 {[n, k // 16]}; {_SUPPORTED}")

    # compressed-tensors stores a divisor, and ModelOpt a factor.
    divides = codes.name.endswith("weight_packed")
    outer = _companion(codes, prefix + ("weight_global_scale" if divides else "weight_scale_2"), tensors)
    _check_output_scale(outer, n)
    _check_block_scales(scales)

    def build() -> QuantizedWeight:
        with np.errstate(over="ignore"):  # from_nvfp4 refuses the infinity
            factor = np.float32(1) / outer.factors() if divides else outer.factors()
        return from_nvfp4(codes.read(), scales.read(), factor)

    return Step(f"{prefix}weight", (codes, scales, outer), build)


def _fp8(codes: Stored, prefix: str, tensors: Mapping[str, Stored]) -> Step:
    scale = _companion(codes, f"{prefix}weight_scale", tensors)
    _check_output_scale(scale, codes.shape[0], zero=scale.size > 1)  # an output of zeros may have scale 0
    return Step(codes.name, (codes, scale), lambda: from_fp8(codes.read(), scale.factors()))


def _smoothed(step: Step, smoothing: Stored, k: int) -> Step:
    """Adds AWQ's factors on the activations to a layer of any format."""
    if smoothing.kind not in FLOAT_KINDS or smoothing.shape != (k,):
        raise smoothing.error(f"is {smoothing}, but it must hold one float per input: [{k}]")
    smoothing.check_factors(zero=True)

    def build() -> QuantizedWeight:
        weight = step.build()
        assert isinstance(weight, QuantizedWeight)
        return dataclasses.replace(weight, _pre_quant_scale=to_array(smoothing.factors().reshape(k)))

    return Step(step.name, (*step.sources, smoothing), build)


def _companion(weight: Stored, name: str, tensors: Mapping[str, Stored]) -> Stored:
    if name not in tensors:
        raise weight.error(f"is {weight}, but its companion {name!r} is missing; {_SUPPORTED}")
    return tensors[name]


def _check_output_scale(scale: Stored, n: int, *, zero: bool = False) -> None:
    if scale.kind not in FLOAT_KINDS or scale.shape not in ((), (1,), (1, 1), (n,), (n, 1)):
        raise scale.error(
            f"is {scale}, but it must be one float or one per output ([{n}] or [{n}, 1]); "
            "scales per block or group are not supported here"
        )
    scale.check_factors(zero=zero)


def _check_block_scales(scales: Stored) -> None:
    """`from_nvfp4` checks this too, but only after every earlier layer has been loaded."""
    nan = scales.read().view(np.uint8) & 0x7F == 0x7F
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
