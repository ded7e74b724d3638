"""From what a user calls a model to files on this machine, and their configuration."""

import glob
import importlib
import os
import re
from pathlib import Path
from types import ModuleType
from typing import Any

from jax_nvfp4._io.checkpoint import visible_files
from jax_nvfp4._io.load import _only_gguf
from jax_nvfp4.models import _config

_HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?<!\.gguf)(?:/(.+\.gguf))?")
_TEXT_FILES = ["*.json", "*.jinja"]


def require(package: str, purpose: str) -> ModuleType:
    """Imports a package of the `models` extra."""
    try:
        return importlib.import_module(package)
    except ImportError as error:
        name = package.partition(".")[0]
        raise ImportError(f"{purpose} needs the {name} package: pip install {name}, or the models extra") from error


def text_files(name: str | os.PathLike[str]) -> Path:
    """The path `name`; or a folder with the configuration and tokenizer of that repository on the Hub."""
    path = Path(name).expanduser()
    return path if path.exists() else _download(_hub_id(name)[0], _TEXT_FILES)


def find(name: str | os.PathLike[str]) -> tuple[Path, _config.Config]:
    """A checkpoint folder or a GGUF file. A model that cannot run is refused before its weights are downloaded."""
    path = Path(name).expanduser()
    if not path.exists():
        repository, file = _hub_id(name)
        if file:
            path = _download(repository, [re.sub(r"-\d{5}-of-", "-*-of-", glob.escape(file))]) / file
            if not path.is_file():
                raise FileNotFoundError(f"{repository} has no file {file}")
        else:
            folder = _download(repository, _TEXT_FILES)
            if not (folder / "config.json").is_file():
                raise FileNotFoundError(f"{repository} has no config.json; name a GGUF file as {repository}/FILE.gguf")
            _config.from_folder(folder)
            path = _download(repository, [*_TEXT_FILES, "model*.safetensors"])

    if path.is_dir() and visible_files(path, "*.gguf") and not visible_files(path, "*.safetensors"):
        path = _only_gguf(path)
    if path.is_dir():
        return path, _config.from_folder(path)
    with path.open("rb") as stream:
        if stream.read(4) != b"GGUF":
            raise ValueError(f"{path} is not a GGUF file; for safetensors, give the folder that holds config.json")
    require("gguf", "reading a GGUF file")
    return path, _config.from_gguf(path)


def _hub_id(name: str | os.PathLike[str]) -> tuple[str, str | None]:
    match = _HUB_ID.fullmatch(name) if isinstance(name, str) else None
    if match is None:
        raise FileNotFoundError(f"{name} is not a file, a folder or a Hugging Face id such as Qwen/Qwen3-8B")
    return match[1], match[2]


def _download(repository: str, patterns: list[str]) -> Path:
    hub = require("huggingface_hub", f"{repository} is not a local path, and downloading it")
    from huggingface_hub.utils.tqdm import tqdm

    class Hidden(tqdm):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs | {"disable": True})

    bars = Hidden if patterns == _TEXT_FILES else None
    try:
        return Path(hub.snapshot_download(repository, allow_patterns=patterns, tqdm_class=bars))
    except Exception as error:  # the client lets through those of whichever HTTP library it uses
        reason = next((line for line in str(error).splitlines() if line.strip()), "")
        raise FileNotFoundError(
            f"{repository} is not a local path, and Hugging Face did not supply it: {type(error).__name__}: {reason}"
        ) from error
