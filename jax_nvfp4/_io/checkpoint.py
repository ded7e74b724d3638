"""Which safetensors files make up a checkpoint, and what its configuration rules out."""

import json
import re
from collections.abc import Iterable
from pathlib import Path, PureWindowsPath
from typing import Any

from jax_nvfp4._io.safetensors_header import read_header
from jax_nvfp4._io.stored import Stored, tensor_error

_SHARD = re.compile(r"(.*)-\d{5}-of-(\d{5})\.safetensors")

# Settings that change what the tensors mean without showing in them.
_REFUSED_SETTINGS = {
    "transform_config": "the weights are rotated, and the rotations of the activations are not applied here",
    "sparsity_config": "sparse weights are not supported",
}


def visible_files(folder: Path, pattern: str) -> list[Path]:
    """Leaves out hidden files, such as the `._NAME` twins that macOS writes to other file systems."""
    return sorted(file for file in folder.glob(pattern) if not file.name.startswith("."))


def read_folder(folder: Path) -> dict[str, Stored]:
    """The tensors of `model.safetensors`, else of the index's shards, else of every safetensors file."""
    if (folder / "model.safetensors").exists():
        return read_file(folder / "model.safetensors")
    indexes = visible_files(folder, "model.safetensors.index.json") or visible_files(folder, "*.safetensors.index.json")
    if len(indexes) > 1:
        raise ValueError(f"{folder} has several indexes; pass one of {[index.name for index in indexes]}")
    if indexes:
        return read_index(indexes[0])
    _check_config(folder)
    files = visible_files(folder, "*.safetensors")
    for file in files:
        if shard := _SHARD.fullmatch(file.name):
            stem, count = shard.groups()
            found = sum(f.name.startswith(f"{stem}-") and f"-of-{count}." in f.name for f in files)
            if found < int(count):
                raise FileNotFoundError(
                    f"{folder} has {found} of the {int(count)} shards {stem}-*-of-{count}.safetensors"
                )
    return _merge(files, {})


def read_index(index: Path) -> dict[str, Stored]:
    _check_config(index.parent)
    places = _weight_map(index)
    for name, file in places.items():
        if not file.is_file():
            raise FileNotFoundError(f"{file} is missing; {index.name} places tensor {name!r} in it")
    tensors = _merge(sorted(set(places.values())), places)
    for name, file in places.items():
        if name not in tensors:
            raise tensor_error(file, name, f"is not in this file, though {index.name} places it here")
    return tensors


def read_file(file: Path) -> dict[str, Stored]:
    """One file's tensors. A file named as part of a checkpoint answers to the folder's config and index."""
    tensors = read_header(file)
    shard = _SHARD.fullmatch(file.name)
    if shard or file.name == "model.safetensors":
        _check_config(file.parent)
    if shard and (index := file.with_name(f"{shard[1]}.safetensors.index.json")).is_file():
        layers = {name.rpartition(".")[0] for name in tensors if name.endswith((".weight", ".weight_packed"))}
        for name, place in _weight_map(index).items():
            layer, _, part = name.rpartition(".")
            if layer in layers and name not in tensors and part != "bias":
                raise tensor_error(file, name, f"of one of its layers is in {place.name}; load the folder")
    return tensors


def _merge(files: Iterable[Path], places: dict[str, Path]) -> dict[str, Stored]:
    """Tensors that the index omits are kept: dropping a scale would change its layer."""
    tensors: dict[str, Stored] = {}
    for file in files:
        for name, tensor in read_header(file).items():
            if places.get(name, file) != file:
                continue
            if name in tensors:
                raise tensor.error(f"is also in {tensors[name].file.name}; pass the file that you mean")
            tensors[name] = tensor
    return tensors


def _weight_map(index: Path) -> dict[str, Path]:
    names = _read_json(index).get("weight_map")
    if not isinstance(names, dict) or not names:
        raise ValueError(f"{index} needs a 'weight_map' from tensor names to file names")
    for name, place in names.items():
        # The name is judged, not its target: a Hugging Face cache links every file to a blob elsewhere.
        # Windows' rules know both separators, and drives.
        path = PureWindowsPath(place if isinstance(place, str) else "")
        if not path.parts or path.anchor or ".." in path.parts:
            raise tensor_error(index, name, f"is placed in {place!r}, which is not a file inside the folder")
    return {name: index.parent / place for name, place in names.items()}


def _check_config(folder: Path) -> None:
    file = folder / "config.json"
    if not file.is_file():
        return
    config = _read_json(file)
    for model in (config, config.get("text_config")):
        for key in ("quantization_config", "compression_config"):
            settings = model.get(key) if isinstance(model, dict) else None
            for setting, reason in _REFUSED_SETTINGS.items():
                if isinstance(settings, dict) and settings.get(setting):
                    raise ValueError(f"{file}: {key}.{setting} is not empty: {reason}")


def _read_json(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes())  # from bytes, json recognizes a BOM and UTF-16
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{file} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise ValueError(f"{file} holds a JSON {type(content).__name__} where an object is needed")
    return content
