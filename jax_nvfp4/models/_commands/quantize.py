"""`jax-nvfp4 quantize`: writes an unquantized checkpoint as a quantized one, in ModelOpt's layout."""

import argparse
import json
import shutil
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from jax_nvfp4 import QuantizedWeight, dequantize, save_weights
from jax_nvfp4._io.settings import read_json
from jax_nvfp4.models import _checkpoint, _source
from jax_nvfp4.models._checkpoint import DENSE_FORMATS
from jax_nvfp4.models._commands import output_folder
from jax_nvfp4.models._config import Config
from jax_nvfp4.models._families.names import DOWN, GATE_UP, OUT, QKV

_TOKENIZER_FILES = ("tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab.json", "merges.txt")
# Many repositories state their licence only at the top of README.md.
_LICENCE_FILES = ("[Ll][Ii][Cc][Ee][Nn][CcSs][Ee]*", "NOTICE*", "Notice*", "COPYING*", "USE_POLICY*", "README.md")
_COPIED = ("generation_config.json", *_TOKENIZER_FILES, "chat_template.*", *_LICENCE_FILES)

# For each format, ModelOpt's algorithm and its scheme for the weights. Neither algorithm needs activation scales.
_MODELOPT_NAMES: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "nvfp4": ({"quant_algo": "W4A16_NVFP4", "group_size": 16}, {"num_bits": 4, "group_size": 16}),
    "fp8": ({"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}, {"num_bits": 8, "strategy": "channel"}),
}
FORMATS = tuple(_MODELOPT_NAMES)


def quantize(options: argparse.Namespace) -> None:
    out = Path(options.out).expanduser()
    output_folder.check(out)
    with output_folder.signals_interrupt():
        source, config = _source.find(options.model, options.revision, also=_COPIED)
        if source.is_file():
            raise ValueError(f"{options.model} is a GGUF file; quantize takes an unquantized safetensors checkpoint")
        weights = _quantized(source, config, options.format)
        with output_folder.filling(out, last="config.json") as folder:
            save_weights(folder / "model.safetensors", weights)
            for file in (file for pattern in _COPIED for file in source.glob(pattern) if file.is_file()):
                shutil.copyfile(file, folder / file.name)
            for name, content in _configs(read_json(source / "config.json"), options.format).items():
                (folder / name).write_text(json.dumps(content, indent=2) + "\n")
    print(f"Wrote {out}: {(out / 'model.safetensors').stat().st_size / 1e6:,.1f} MB of weights")


def _print_errors(index: int, layers: int, errors: dict[str, float]) -> None:
    """A row of the table, for a layer that is finished."""
    if index == 0:
        print("Relative L2 error of each linear")
        print(f"{'layer':>7}", *(f"{name:>9}" for name in errors))
    print(f"{f'{index + 1}/{layers}':>7}", *(f"{error:9.4f}" for error in errors.values()), flush=True)


def _quantized(source: Path, config: Config, format: str) -> dict[str, Any]:
    tensors = _checkpoint.Tensors(source, progress=False)
    _checkpoint.require_all(tensors, config)
    shapes = _checkpoint.layer_shapes(config)
    weights = {}
    for index in range(config.layers):
        prefix, errors = f"model.layers.{index}.", {}
        for group in (QKV, OUT, GATE_UP, DOWN):
            originals = [tensors.take(f"{prefix}{name}.weight", shapes[f"{name}.weight"]) for name in group]
            for name, w in zip(group, originals, strict=True):
                if w.format not in DENSE_FORMATS:
                    raise ValueError(f"{source} is quantized already: {prefix}{name} is {w.format}")
            results = _checkpoint.quantize_together(prefix + "/".join(group), originals, format)
            for name, original, result in zip(group, originals, results, strict=True):
                weights[f"{prefix}{name}.weight"] = result
                errors[name.partition(".")[2]] = float(_relative_error(result, original))
        _print_errors(index, config.layers, errors)
    return weights | {name: tensors.take(name) for name in tensors.left()}


@jax.jit
def _relative_error(result: QuantizedWeight, original: QuantizedWeight) -> jax.Array:
    exact = dequantize(original)
    return jnp.linalg.norm(dequantize(result) - exact) / jnp.maximum(jnp.linalg.norm(exact), 1e-30)


def _configs(config: dict[str, Any], format: str) -> dict[str, Any]:
    """ModelOpt describes a checkpoint twice, and engines differ in which file they read."""
    producer, excluded = {"name": "jax_nvfp4"}, ["lm_head", "model.embed_tokens"]
    algorithm, scheme = _MODELOPT_NAMES[format]
    group = {"weights": {"dynamic": False, "type": "float", **scheme}, "targets": ["Linear"]}
    block = {"quant_method": "modelopt", **algorithm, "config_groups": {"group_0": group}, "ignore": excluded}
    return {
        "config.json": config | {"quantization_config": block | {"producer": producer}},
        "hf_quant_config.json": {
            "producer": producer,
            "quantization": algorithm | {"kv_cache_quant_algo": None, "exclude_modules": excluded},
        },
    }
