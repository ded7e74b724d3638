"""What several commands read: a model, and text."""

import argparse
import io
import sys
from collections.abc import Iterator
from pathlib import Path

from jax_nvfp4.models import _load
from jax_nvfp4.models._model import Model


def load_model(path: Path, options: argparse.Namespace) -> Model:
    """MODEL, once it is found, with the options that every command that runs one has."""
    return _load.load(
        path,
        strict=options.strict,
        quantize=options.quantize,
        quantize_head=options.quantize_head,
        kv_dtype=options.kv_dtype,
    )


def describe(file: str) -> str:
    return "standard input" if file == "-" else file


def lines(file: str) -> Iterator[str]:
    """Those of a UTF-8 file, or of standard input for `-`, as they arrive.

    A byte-order mark is dropped, and a Windows or old Mac line ends in a plain newline.
    """
    if file == "-" and sys.stdin is None:
        raise ValueError("standard input is closed")
    if file == "-" and isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict", newline=None)
    try:
        if file == "-":
            yield from iter(sys.stdin.readline, "")
        else:
            with Path(file).expanduser().open(encoding="utf-8-sig") as stream:
                yield from stream
    except UnicodeDecodeError:
        raise ValueError(f"{describe(file)} is not valid UTF-8; save it as UTF-8") from None
