"""`jax-nvfp4 quantize`: writes an unquantized checkpoint as a quantized one, in ModelOpt's layout."""

import argparse
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_nvfp4 import QuantizedWeight, dequantize, save_weights
from jax_nvfp4._io.settings import read_json
from jax_nvfp4._weight.matrices import per_matrix
from jax_nvfp4.models import _layout, _source
from jax_nvfp4.models._commands import output_folder
from jax_nvfp4.models._config import Config
from jax_nvfp4.models._experts import StoredExperts
from jax_nvfp4.models._families import names as naming
from jax_nvfp4.models._quantize import DENSE_FORMATS, quantize_together
from jax_nvfp4.models._tensors import Tensors
from jax_nvfp4.models._weights import DeltaHeads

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
        tensors = Tensors(source, config, progress=False)
        _layout.require_all(tensors, config)
        excluded = _excluded(tensors, config)
        weights = _quantized(tensors, config, options.format)
        with output_folder.filling(out, last="config.json") as folder:
            save_weights(folder / "model.safetensors", weights)
            for file in (file for pattern in _COPIED for file in source.glob(pattern) if file.is_file()):
                shutil.copyfile(file, folder / file.name)
            for name, content in _configs(read_json(source / "config.json"), options.format, excluded).items():
                (folder / name).write_text(json.dumps(content, indent=2) + "\n")
    print(f"Wrote {out}: {(out / 'model.safetensors').stat().st_size / 1e6:,.1f} MB of weights")


def _print_errors(index: int, layers: int, errors: dict[str, float], columns: list[str]) -> None:
    """A row of the table, for a layer that is finished. It gets a heading if its linears are not `columns`."""
    if index == 0:
        print("Relative L2 error of each linear")
    if list(errors) != columns:
        print(f"{'layer':>7}", *(f"{name:>9}" for name in errors))
    print(
        f"{f'{index + 1}/{layers}':>7}",
        *(f"{error:{max(len(name), 9)}.4f}" for name, error in errors.items()),
        flush=True,
    )


def _quantized(tensors: Tensors, config: Config, format: str) -> dict[str, Any]:
    """Every tensor, by its name in the file. Those that the text model does not use are kept as they are."""
    weights: dict[str, Any] = {}
    columns: list[str] = []
    for index in range(config.layers):
        errors = {}
        for owner, originals in _linears(tensors, config, index):
            for name, w in originals.items():
                if w.format not in DENSE_FORMATS:
                    raise ValueError(f"{tensors.path} is quantized already: {owner}.{name} is {w.format}")
            results = quantize_together(f"{owner}.{'/'.join(originals)}", list(originals.values()), format)
            for (name, original), result in zip(originals.items(), results, strict=True):
                is_second = name in errors  # a layer may have both an MLP and experts
                errors[f"experts.{name}" if is_second else name] = _relative_error(result, original)
                # ModelOpt has a matrix for each expert. Stacks whose biases are stacked too stay as they are.
                if len(result.shape) == 2 or f"{owner}.{name}_bias" in tensors:
                    weights[f"{owner}.{name}.weight"] = result
                else:
                    weights |= {f"{owner}.{e}.{name}.weight": result[e] for e in range(result.shape[0])}
        _print_errors(index, config.layers, errors, columns)
        columns = list(errors)
    return weights | {name: tensors.take(name) for name in tensors.left()}


def _linears(tensors: Tensors, config: Config, index: int) -> Iterator[tuple[str, dict[str, QuantizedWeight]]]:
    """A layer's, in groups that read the same activations: the module that owns them, and each by its name there."""
    prefix = f"model.layers.{index}."
    for group in _layout.linears(config, index):
        weights = {
            name.rpartition(".")[2]: tensors.take(f"{prefix}{name}.weight", shape) for name, shape in group.items()
        }
        yield tensors.spelled(prefix + next(iter(group)).rpartition(".")[0]), weights
    if config.has_experts(index):
        stored = StoredExperts(tensors, config, prefix)
        gate_up = stored.gate_up()
        names = ["gate_proj", "up_proj"] if len(gate_up) == 2 else ["gate_up_proj"]
        yield tensors.spelled(stored.name), dict(zip(names, gate_up, strict=True))
        yield tensors.spelled(stored.name), {"down_proj": stored.down()}


@per_matrix
def _squares(result: QuantizedWeight, original: QuantizedWeight) -> jax.Array:
    """The sums of the squares of the error, and of the original."""
    exact = dequantize(original)
    return jnp.stack([jnp.square(dequantize(result) - exact).sum(), jnp.square(exact).sum()])


def _relative_error(result: QuantizedWeight, original: QuantizedWeight) -> float:
    error, size = np.sqrt(np.reshape(np.asarray(_squares(result, original)), (-1, 2)).sum(axis=0))
    return float(error / max(size, 1e-30))


def _excluded(tensors: Tensors, config: Config) -> list[str]:
    """The modules that stay unquantized, which other engines must be told."""
    own = [f"model.layers.{i}.{name}" for i in range(config.layers) for name in _layout.small_linears(config, i)]
    own += [f"model.layers.{i}.{naming.CONV}" for i, heads in enumerate(config.mixers) if isinstance(heads, DeltaHeads)]
    others = {f"{part}*" for name in tensors.left() if (part := naming.other_part(name))}
    embedding = tensors.spelled(naming.EMBEDDING).removesuffix(".weight")
    return ["lm_head", embedding, *map(tensors.spelled, own), *sorted(others)]


def _configs(config: dict[str, Any], format: str, excluded: list[str]) -> dict[str, Any]:
    """ModelOpt describes a checkpoint twice, and engines differ in which file they read."""
    producer = {"name": "jax_nvfp4"}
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
