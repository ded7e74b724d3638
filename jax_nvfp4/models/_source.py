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


def text_files(name: str | os.PathLike[str], revision: str | None = None) -> Path:
    """The path `name`; or a folder with the configuration and tokenizer of that repository on the Hub."""
    return _local(name, revision) or _download(_hub_id(name)[0], revision, _TEXT_FILES)


def find(name: str | os.PathLike[str], revision: str | None = None) -> tuple[Path, _config.Config]:
    """A checkpoint folder or a GGUF file. A model that cannot run is refused before its weights are downloaded."""
    path = _local(name, revision)
    if path is None:
        repository, file = _hub_id(name)
        if file:
            path = _download(repository, revision, [re.sub(r"-\d{5}-of-", "-*-of-", glob.escape(file))]) / file
            if not path.is_file():
                raise FileNotFoundError(f"{repository} has no file {file}")
        else:
            folder = _download(repository, revision, _TEXT_FILES)
            if not (folder / "config.json").is_file():
                raise FileNotFoundError(f"{repository} has no config.json; name a GGUF file as {repository}/FILE.gguf")
            _config.from_folder(folder)
            path = _download(repository, revision, [*_TEXT_FILES, "model*.safetensors"])

    if path.is_dir() and visible_files(path, "*.gguf") and not visible_files(path, "*.safetensors"):
        path = _only_gguf(path)
    if path.is_dir():
        return path, _config.from_folder(path)
    with path.open("rb") as stream:
        if stream.read(4) != b"GGUF":
            raise ValueError(f"{path} is not a GGUF file; for safetensors, give the folder that holds config.json")
    require("gguf", "reading a GGUF file")
    return path, _config.from_gguf(path)


def _local(name: str | os.PathLike[str], revision: str | None) -> Path | None:
    """The path `name`, if there is one. It wins over a Hugging Face id."""
    if revision is not None and not (isinstance(revision, str) and revision):
        raise ValueError(f"revision is {revision!r}; it must be the name of a branch or a tag, or a commit's hash")
    path = Path(name).expanduser()
    if not path.exists():
        return None
    if revision is not None:
        raise ValueError(f"revision is {revision!r}, but {name} is a local path; only a Hugging Face id has revisions")
    return path


def _hub_id(name: str | os.PathLike[str]) -> tuple[str, str | None]:
    match = _HUB_ID.fullmatch(name) if isinstance(name, str) else None
    if match is None:
        raise FileNotFoundError(f"{name} is not a file, a folder or a Hugging Face id such as Qwen/Qwen3-8B")
    return match[1], match[2]


def _download(repository: str, revision: str | None, patterns: list[str]) -> Path:
    hub = require("huggingface_hub", f"{repository} is not a local path, and downloading it")
    from huggingface_hub.utils.tqdm import tqdm

    class Hidden(tqdm):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs | {"disable": True})

    bars = Hidden if patterns == _TEXT_FILES else None
    try:
        return Path(hub.snapshot_download(repository, revision=revision, allow_patterns=patterns, tqdm_class=bars))
    except Exception as error:  # the client lets through those of whichever HTTP library it uses
        reason = next((line for line in str(error).splitlines() if line.strip()), "")
        raise FileNotFoundError(
            f"{repository} is not a local path, and Hugging Face did not supply it: {type(error).__name__}: {reason}"
        ) from error
