"""Writes an unquantized checkpoint as an NVFP4 one, in ModelOpt's layout."""

import json
import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from jax_nvfp4 import QuantizedWeight, dequantize, save_weights
from jax_nvfp4.models import _checkpoint, _source
from jax_nvfp4.models._checkpoint import DENSE_FORMATS, DOWN, GATE_UP, OUT, QKV
from jax_nvfp4.models._config import Config, read_json

_COPIED = (
    "generation_config.json",
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.*",
    "LICENSE*",
)

Report = Callable[[int, int, dict[str, float]], object]
"""Takes a finished layer's index, the number of layers, and the relative L2 error of each of its linears."""


def export(model: str, out: Path, report: Report) -> None:
    """The folder `out` appears whole or not at all."""
    if out.is_symlink() or (out.exists() and (not out.is_dir() or any(out.iterdir()))):
        raise FileExistsError(f"{out} already exists; name a new folder, or an empty one")
    if not out.absolute().parent.is_dir():
        raise FileNotFoundError(f"the folder {out.parent} does not exist; create it first")
    if not os.access(out.absolute().parent, os.W_OK):
        raise PermissionError(f"the folder {out.absolute().parent} is not writable")
    source, config = _source.find(model)
    if source.is_file():
        raise ValueError(f"{model} is a GGUF file; quantize takes an unquantized safetensors checkpoint")
    weights = _quantized(source, config, report)
    with _appearing(out.absolute()) as folder:
        save_weights(folder / "model.safetensors", weights)
        for file in (file for pattern in _COPIED for file in source.glob(pattern) if file.is_file()):
            shutil.copyfile(file, folder / file.name)
        for name, content in _configs(read_json(source / "config.json")).items():
            (folder / name).write_text(json.dumps(content, indent=2) + "\n")


def _quantized(source: Path, config: Config, report: Report) -> dict[str, Any]:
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
            results = _checkpoint.quantize_together(prefix + "/".join(group), originals)
            for name, original, result in zip(group, originals, results, strict=True):
                weights[f"{prefix}{name}.weight"] = result
                errors[name.partition(".")[2]] = float(_relative_error(result, original))
        report(index, config.layers, errors)
    return weights | {name: tensors.take(name) for name in tensors.left()}


@jax.jit
def _relative_error(result: QuantizedWeight, original: QuantizedWeight) -> jax.Array:
    exact = dequantize(original)
    return jnp.linalg.norm(dequantize(result) - exact) / jnp.maximum(jnp.linalg.norm(exact), 1e-30)


def _configs(config: dict[str, Any]) -> dict[str, Any]:
    producer = {"name": "jax_nvfp4"}
    algorithm, excluded = {"quant_algo": "W4A16_NVFP4", "group_size": 16}, ["lm_head", "model.embed_tokens"]
    group = {"weights": {"dynamic": False, "num_bits": 4, "type": "float", "group_size": 16}, "targets": ["Linear"]}
    block = {"quant_method": "modelopt", **algorithm, "config_groups": {"group_0": group}, "ignore": excluded}
    return {
        "config.json": config | {"quantization_config": block | {"producer": producer}},
        "hf_quant_config.json": {
            "producer": producer,
            "quantization": algorithm | {"kv_cache_quant_algo": None, "exclude_modules": excluded},
        },
    }


@contextmanager
def _appearing(out: Path) -> Iterator[Path]:
    """A hidden folder that takes the name `out` once it is complete."""
    partial = out.with_name(f".{out.name[:50]}.{secrets.token_hex(4)}.partial")
    try:
        partial.mkdir()
        yield partial
        partial.rename(out)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
