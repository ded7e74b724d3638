"""Quantization settings: those of real producers load, and one that could change the weights' meaning is named."""

import json
import re

import numpy as np
import pytest
from checkpoints import ones, row_sums, write

from jax_nvfp4 import load_weights


def group(**weights):
    return {"config_groups": {"group_0": {"targets": ["Linear"], "weights": {"type": "float"} | weights}}}


def rotation(*locations):
    steps = [{"targets": ["Linear"], "location": location, "inverse": True, "ignore": []} for location in locations]
    return {"transform_config": {"config_groups": {"R": {"type": "hadamard", "head_dim": 128, "apply": steps}}}}


QUARK_FP8 = {"bias": None, "input_tensors": {"dtype": "fp8_e4m3"}, "weight": {"dtype": "fp8_e4m3", "ch_axis": None}}
UNDERSTOOD = {
    "ModelOpt 0.33": {"quant_algo": "NVFP4", "quant_library": "modelopt", "kv_cache_scheme": "FP8", "ignore": []},
    "ModelOpt, nested": {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "fp8_pb_wo"}},
    "a cache of another kind": {"quant_method": "modelopt", "kv_cache_quant_algo": "NVFP4"},
    "dense sparsity": {"sparsity_config": {"format": "dense", "global_sparsity": 0.5, "sparsity_structure": "2:4"}},
    "folded rotations": rotation("weight_input", "weight_output"),
    "a calibration order": group(actorder="static", observer="mse", observer_kwargs={"maxshrink": 0.2}),
    "blocks": group(num_bits=8, strategy="block", block_structure=[128, 128], zp_dtype=None),
    "a preset": {"quant_method": "compressed-tensors", "config_groups": {"NVFP4": ["Linear"]}},
    "AutoFP8": {"quant_method": "fp8", "activation_scheme": "static", "ignored_layers": ["lm_head"]},
    "FBGEMM": {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0, "modules_to_not_convert": ["lm_head"]},
    "Quark": {"quant_method": "quark", "algo_config": None, "global_quant_config": QUARK_FP8, "layer_quant_config": {}},
    "unknown but switched off": {"a": None, "b": False, "c": {}},
}
REFUSED = {
    "quant_method is 'gptq'": {"bits": 4, "quant_method": "gptq"},
    "quant_method is 'fp_quant'": {"quant_method": "fp_quant"},
    "load_in_4bit is True": {"load_in_4bit": True},
    "quant_algo is 'NVFP4_SVD'": {"lora_rank": 32, "quant_algo": "NVFP4_SVD"},
    "quantized_layers.L.quant_algo is 'W4A16_AWQ'": {"quantized_layers": {"L": {"quant_algo": "W4A16_AWQ"}}},
    "has_zero_point is True": {"has_zero_point": True},
    "format is 'pack-quantized'": {"format": "pack-quantized"},
    "group_0.weights.type is 'int'": group(type="int"),
    "group_0.weights.symmetric is False": group(symmetric=False),
    "group_0.weights.actorder is 'group'": group(actorder="group"),
    "group_0.weights.block_structure is [64, 64]": group(block_structure=[64, 64]),
    "group_0.weights.codebook is 'x'": group(codebook="x"),
    "R.apply.1.location is 'input'": rotation("weight_input", "input"),
    "R.apply.0.location is 'k_cache'": rotation("k_cache"),
    "sparsity_config.format is 'sparse-24-bitmask'": {"sparsity_config": {"format": "sparse-24-bitmask"}},
    "weight_block_size is [1, 32]": {"quant_method": "fp8", "weight_block_size": [1, 32]},
    "fmt is 'e5m2'": {"quant_method": "fp8", "fmt": "e5m2"},
    "algo_config is [{'name': 'rotation'}]": {"quant_method": "quark", "algo_config": [{"name": "rotation"}]},
    "config_groups is 3; it must be an object": {"config_groups": 3},
}
PLACES = {
    "quantization_config": ("config.json", lambda block: {"quantization_config": block}),
    "compression_config": ("config.json", lambda block: {"compression_config": block}),
    "text_config": ("config.json", lambda block: {"text_config": {"quantization_config": block}}),
    "hf_quant_config": ("hf_quant_config.json", lambda block: {"quantization": block}),
}


def checkpoint(folder, block, place="quantization_config"):
    file, wrap = PLACES[place]
    (folder / file).write_text(json.dumps(wrap(block)))
    write(folder / "model.safetensors", ones())
    return folder


@pytest.mark.parametrize("case", UNDERSTOOD)
def test_settings_that_change_nothing_load(tmp_path, case):
    np.testing.assert_array_equal(row_sums(load_weights(checkpoint(tmp_path, UNDERSTOOD[case]))["L.weight"]), 256)


@pytest.mark.parametrize("message", REFUSED)
@pytest.mark.parametrize("place", PLACES)
def test_other_settings_are_named(tmp_path, message, place):
    checkpoint(tmp_path, REFUSED[message], place)
    for path in (tmp_path, tmp_path / "model.safetensors"):
        with pytest.raises(ValueError, match=f"{PLACES[place][0]}: .*{re.escape(message)}"):
            load_weights(path)


def test_a_settings_file_that_did_not_arrive_is_not_taken_for_none(tmp_path):
    file = checkpoint(tmp_path, {}) / "hf_quant_config.json"
    file.symlink_to("nowhere")
    with pytest.raises(FileNotFoundError, match=r"hf_quant_config\.json is a link that leads to no file"):
        load_weights(tmp_path)
    file.unlink()
    file.write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ValueError, match=r"hf_quant_config\.json is a Git LFS pointer"):
        load_weights(tmp_path)
    with file.open("wb") as stream:
        stream.truncate(2**28 + 1)
    with pytest.raises(ValueError, match="the limit for a JSON file"):
        load_weights(tmp_path)
