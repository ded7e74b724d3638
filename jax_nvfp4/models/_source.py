"""From what a user calls a model to files on this machine, and their configuration."""

import glob
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jax_nvfp4._io.checkpoint import visible_files
from jax_nvfp4._io.load import _only_gguf
from jax_nvfp4._io.settings import refuse_lfs_pointer
from jax_nvfp4.models import _config
from jax_nvfp4.models._extras import require

_HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?<!\.gguf)(?:/(.+\.gguf))?")
_TEXT_FILES = ["*.json", "*.jinja"]


def find(
    name: str | os.PathLike[str], revision: str | None = None, also: Sequence[str] = ()
) -> tuple[Path, _config.Config]:
    """A checkpoint folder or a GGUF file. A model that cannot run is refused before its weights are downloaded.

    `also` has the patterns of further files to download with a folder.
    """
    path = _local(name, revision)
    if path is None:
        path = _download_all_but_safetensors(name, revision)
        if path.is_dir():
            if not (path / "config.json").is_file():
                raise FileNotFoundError(f"{name} has no config.json; name a GGUF file as {name}/FILE.gguf")
            _config.from_folder(path)
            path = _download(str(name), revision, [*_TEXT_FILES, "model*.safetensors", *also])

    if path.is_dir() and visible_files(path, "*.gguf") and not visible_files(path, "*.safetensors"):
        path = _only_gguf(path)
    if path.is_dir():
        return path, _config.from_folder(path)
    if not is_gguf(path):
        raise ValueError(f"{path} is not a GGUF file; for safetensors, give the folder that holds config.json")
    require("gguf", "reading a GGUF file")
    return path, _config.from_gguf(path)


def find_tokenizer(name: str | os.PathLike[str], revision: str | None = None) -> Path:
    """A tokenizer.json, or a GGUF file."""
    path = _local(name, revision) or _download_all_but_safetensors(name, revision)
    if not path.is_dir():
        return path
    if os.path.lexists(path / "tokenizer.json"):
        return path / "tokenizer.json"
    if visible_files(path, "*.gguf"):
        return _only_gguf(path)
    raise FileNotFoundError(
        f"{name} has no tokenizer.json; give --tokenizer, or load_tokenizer, a folder or a Hugging Face id that has one"
    )


def is_gguf(file: Path) -> bool:
    with file.open("rb") as stream:
        start = stream.read(64)
    refuse_lfs_pointer(file, start)
    return start.startswith(b"GGUF")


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


def _download_all_but_safetensors(name: str | os.PathLike[str], revision: str | None) -> Path:
    """The GGUF file that `name` ends in, with its other parts; or a folder with the configuration and the tokenizer."""
    match = _HUB_ID.fullmatch(name) if isinstance(name, str) else None
    if match is None:
        raise FileNotFoundError(f"{name} is not a file, a folder or a Hugging Face id such as Qwen/Qwen3-8B")
    repository, file = match.groups()
    if file is None:
        return _download(repository, revision, _TEXT_FILES)
    every_part = re.sub(r"-\d{5}-of-", "-*-of-", glob.escape(file))
    path = _download(repository, revision, [every_part]) / file
    if not path.is_file():
        raise FileNotFoundError(f"{repository} has no file {file}")
    return path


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
        raise FileNotFoundError(_why_not_downloaded(repository, revision, error)) from error


def _why_not_downloaded(repository: str, revision: str | None, error: Exception) -> str:
    from huggingface_hub import errors

    log_in = "log in with `hf auth login` or set HF_TOKEN"
    for cause in (error, error.__cause__):  # the client wraps the Hub's answer once it has looked in its cache
        if isinstance(cause, errors.GatedRepoError):
            return f"{repository} is gated: ask for access at https://huggingface.co/{repository}, then {log_in}"
        if isinstance(cause, errors.RevisionNotFoundError):
            return f"{repository} has no revision {revision!r}; name one of its branches, tags or commits"
        if isinstance(cause, errors.RepositoryNotFoundError):
            return f"{repository} is not a local path, and Hugging Face shows no such model; if it is private, {log_in}"
    reason = next((line for line in str(error).splitlines() if line.strip()), "")
    return f"{repository} is not a local path, and Hugging Face did not supply it: {type(error).__name__}: {reason}"
