"""Which safetensors files make up a checkpoint."""

import re
from collections.abc import Iterable
from pathlib import Path, PureWindowsPath

from jax_nvfp4._io import quantization
from jax_nvfp4._io.safetensors_header import read_header
from jax_nvfp4._io.settings import read_json
from jax_nvfp4._io.stored import Stored, tensor_error

_SHARD = re.compile(r"(.*)-\d{5}-of-(\d{5})\.safetensors")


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
    quantization.check_folder(folder)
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
    quantization.check_folder(index.parent)
    places = _weight_map(index)
    files = sorted(set(places.values()))
    for file in files:
        if not file.is_file():
            name = next(name for name, place in places.items() if place == file)
            raise FileNotFoundError(f"{file} is missing; {index.name} places tensor {name!r} in it")
    tensors = _merge(files, places)
    for name, file in places.items():
        if name not in tensors:
            raise tensor_error(file, name, f"is not in this file, though {index.name} places it here")
    return tensors


def read_file(file: Path) -> dict[str, Stored]:
    """One file's tensors. A file named as part of a checkpoint answers to the folder's config and index."""
    tensors = read_header(file)
    shard = _SHARD.fullmatch(file.name)
    if shard or file.name == "model.safetensors":
        quantization.check_folder(file.parent)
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
    names = read_json(index).get("weight_map")
    if not isinstance(names, dict) or not names:
        raise ValueError(f"{index} needs a 'weight_map' from tensor names to file names")
    files: dict[str, Path] = {}  # a few, for up to 100,000 tensors
    for name, place in names.items():
        if isinstance(place, str) and place in files:
            continue
        # The name is judged, not its target: a Hugging Face cache links every file to a blob elsewhere.
        # Windows' rules know both separators, and drives.
        path = PureWindowsPath(place if isinstance(place, str) else "")
        if not path.parts or path.anchor or ".." in path.parts:
            raise tensor_error(index, name, f"is placed in {place!r}, which is not a file inside the folder")
        files[place] = index.parent / place
    return {name: files[place] for name, place in names.items()}
