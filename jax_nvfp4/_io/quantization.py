"""The quantization settings that are understood, in config.json and hf_quant_config.json.

A layer's format follows from its tensors. But a setting can change what those mean without showing in them, as a
rotation of the activations does. So whatever is not listed here is an error.
"""

from pathlib import Path

from jax_nvfp4._io.settings import Rule, Settings, anything, each

BLOCK_KEYS = ("quantization_config", "compression_config")  # of config.json

_METHODS = (
    *("modelopt", "modelopt_fp4", "modelopt_mixed"),
    *("compressed-tensors", "compressed_tensors", "sparseml"),
    *("fp8", "fbgemm_fp8", "quark", "mxfp4", "nvfp4"),
)
_MODELOPT_ALGORITHMS = (
    *("NVFP4", "W4A16_NVFP4", "NVFP4_AWQ", "W4A8_NVFP4_FP8"),
    *("MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8"),
    *("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "MIXED_PRECISION"),
)
_COMPRESSED_TENSORS_FORMATS = (
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "float-quantized", "naive-quantized"),
    *("mixed-precision", "dense", "fakequant"),
)


def _harmless(*keys: str) -> dict[str, Rule]:
    return dict.fromkeys(keys, anything)


# Which modules are quantized, and in groups of what size. The tensors say the same, and more reliably.
_MODULE_LISTS = _harmless(
    *("targets", "ignore", "exclude", "exclude_modules", "ignored_layers", "group_size"),
    *("modules_to_not_convert", "modules_to_convert"),
)

# Activations are never quantized. The cache's settings are for `models` to judge, since they mean nothing to a weight.
_ACTIVATIONS = _harmless(
    *("input_activations", "output_activations", "activation_scheme", "activation_scale_ub"),
    *("input_tensors", "output_tensors", "softmax_quant_spec"),
    *("kv_cache_scheme", "kv_cache_quant_algo", "kv_cache_quant_config", "kv_cache_post_rope"),
    *("kv_cache_quantized_layers", "kv_cache_schema_version", "kv_cache_deployment_supported"),
)

# Who made the checkpoint, and how the scales were chosen.
_RECORDS = _harmless(
    *("producer", "quant_library", "version", "quantization_status", "global_compression_ratio"),
    *("observer", "observer_kwargs", "moe_sparsity_config", "quant_mode", "log_severity_level"),
    *("dequantize", "run_compressed"),
)

_MODELOPT_LAYER: dict[str, Rule] = {
    **_MODULE_LISTS,
    "quant_algo": _MODELOPT_ALGORITHMS,
    "has_zero_point": (False,),
    "pre_quant_scale": anything,
}

_WEIGHTS: dict[str, Rule] = {
    **_RECORDS,
    **_harmless("group_size", "scale_dtype", "zp_dtype", "dynamic"),
    "type": ("float",),
    "num_bits": (4, 8, 16),
    "symmetric": (True,),
    "strategy": ("tensor", "channel", "group", "tensor_group", "block"),
    "block_structure": ([128, 128], "128x128"),
    "actorder": (False, "weight", "static"),  # these leave the columns in their order
}

_GROUP: dict[str, Rule] = _MODELOPT_LAYER | _ACTIVATIONS | {"weights": _WEIGHTS, "format": _COMPRESSED_TENSORS_FORMATS}


def _group(groups: Settings, name: str) -> None:
    """A group is a scheme, or a preset's name over a list of modules."""
    if not isinstance(groups.get(name), list):
        groups.section(name).check_rest(_GROUP)


def _location(step: Settings, key: str) -> None:
    if step.get(key) not in ("weight_input", "weight_output"):
        raise step.error(key, "activations are not rotated here, so a transform must be folded into the weights")


_TRANSFORM: dict[str, Rule] = {
    **_harmless("type", "randomize", "requires_grad", "head_dim", "precision"),
    "apply": each(_MODULE_LISTS | {"location": _location, "inverse": anything}),
}

# With any other format, the zeros are left out of the file.
_SPARSITY: dict[str, Rule] = {
    **_MODULE_LISTS,
    **_harmless("global_sparsity", "sparsity_structure", "registry_requires_subclass"),
    "format": ("dense",),
}

_QUARK_LAYER: dict[str, Rule] = {
    **_ACTIVATIONS,
    "target_device": anything,
    "weight": lambda layer, key: layer.section(key).choice("dtype", ["fp8_e4m3"]),
}

_BLOCK: dict[str, Rule] = {
    **_MODELOPT_LAYER,
    **_ACTIVATIONS,
    **_RECORDS,
    # ModelOpt
    "quantized_layers": each(_MODELOPT_LAYER),
    # compressed-tensors
    "format": _COMPRESSED_TENSORS_FORMATS,
    "config_groups": each(_group),
    "transform_config": {"config_groups": each(_TRANSFORM)},
    "sparsity_config": _SPARSITY,
    # transformers' and vLLM's FP8
    "fmt": ("e4m3",),
    "weight_block_size": ([128, 128],),
    "scale_fmt": ("float", "ue8m0"),
    **_harmless("expert_dtype", "weight_per_tensor", "act_per_tensor"),
    # Quark's FP8
    "global_quant_config": _QUARK_LAYER,
    "layer_quant_config": each(_QUARK_LAYER),
    "layer_type_quant_config": each(_QUARK_LAYER),
    "export": _harmless("kv_cache_group", "min_kv_scale", "pack_method") | {"weight_format": ("real_quantized",)},
}


def checked_blocks(config: Settings) -> list[Settings]:
    """The quantization settings in `config`, a config.json, and in the hf_quant_config.json beside it."""
    outer = [model.section(key) for model in (config, config.section("text_config")) for key in BLOCK_KEYS]
    outer.append(Settings.read(config.file.with_name("hf_quant_config.json")))
    # ModelOpt's own layout has the settings one level down, beside the producer's name.
    blocks = [block for parent in outer for block in (parent, parent.section("quantization"))]
    for block in blocks:
        # The method comes first: it says more than any of a foreign method's own keys would.
        if block.get("quant_method") is not None:
            block.choice("quant_method", _METHODS)
        if block.get("quant_algo") is not None:
            block.choice("quant_algo", _MODELOPT_ALGORITHMS)
        block.check_rest(_BLOCK)
    return blocks


def check_folder(folder: Path) -> None:
    checked_blocks(Settings.read(folder / "config.json"))
