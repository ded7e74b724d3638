"""The table of tensors of one safetensors file.

A file is a little-endian uint64, that many bytes of JSON, and then the tensors' bytes back to back.
"""

import dataclasses
import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import ml_dtypes
import numpy as np

from jax_nvfp4._io.stored import Stored, tensor_error

_DTYPES: dict[str, Any] = {
    "BOOL": np.bool_,
    "U8": np.uint8,
    "I8": np.int8,
    "U16": np.uint16,
    "I16": np.int16,
    "U32": np.uint32,
    "I32": np.int32,
    "U64": np.uint64,
    "I64": np.int64,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
    "BF16": ml_dtypes.bfloat16,
    "F16": np.float16,
    "F32": np.float32,
    "F64": np.float64,
    "C64": np.complex64,
}
KINDS = {np.dtype(dtype): kind for kind, dtype in _DTYPES.items()}
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_MAX_RANK = 32

# The version of what `save_weights` writes. Raise it if an older release would misread a new file.
_VERSION_KEY = "jax_nvfp4_format_version"
_VERSION = 2
# Version 2 added stacks, which this key lists in JSON. A file that has none is still written as version 1.
_STACKS_KEY = "jax_nvfp4_stacks"


def lay_out(tensors: Mapping[str, jax.ShapeDtypeStruct], stacks: Sequence[str]) -> tuple[bytes, dict[str, int]]:
    """The start of a file that holds these tensors, and where in the file each belongs.

    `stacks` names the stacks of matrices, since an unquantized one looks like a convolution's kernel.
    """
    # Hugging Face's loaders want a "format"; "pt" says that matrices are outputs by inputs.
    metadata = {"format": "pt", _VERSION_KEY: "1"}
    if stacks:
        metadata |= {_VERSION_KEY: "2", _STACKS_KEY: json.dumps(list(stacks))}
    header: dict[str, Any] = {"__metadata__": metadata}
    end = 0
    # No gaps are allowed, so the widest types go first: that leaves every tensor aligned.
    for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize):
        begin, end = end, end + math.prod(tensor.shape) * tensor.dtype.itemsize
        header[name] = {"dtype": KINDS[tensor.dtype], "shape": tensor.shape, "data_offsets": [begin, end]}
    text = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    start = len(text).to_bytes(8, "little") + text
    return start, {name: len(start) + header[name]["data_offsets"][0] for name in tensors}


def read_header(file: Path) -> dict[str, Stored]:
    """The file's tensors in the order of their bytes, which are checked to tile the file exactly."""
    size = file.stat().st_size
    header, start = _read_json(file, size)
    metadata = header.pop("__metadata__", None)
    metadata = metadata if isinstance(metadata, dict) else {}
    _check_version(file, metadata)
    tensors = [_describe(file, name, entry, start) for name, entry in header.items()]
    tensors.sort(key=lambda tensor: (tensor.offset, tensor.nbytes))
    end = start
    for tensor in tensors:
        if tensor.offset + tensor.nbytes > size:
            raise tensor.error(
                f"ends at byte {tensor.offset + tensor.nbytes} but the file has {size} bytes: "
                "the file is truncated or its header overstates its sizes"
            )
        if tensor.offset != end:
            raise tensor.error(f"starts at byte {tensor.offset} but what precedes it ends at byte {end}")
        end += tensor.nbytes
    if end != size:
        raise ValueError(f"{file}: the header accounts for {end} bytes but the file has {size}")
    stacks = _stacks(file, metadata)
    return {t.name: dataclasses.replace(t, is_stack=True) if t.name in stacks else t for t in tensors}


def _check_version(file: Path, metadata: dict[str, Any]) -> None:
    if (version := metadata.get(_VERSION_KEY)) not in (None, *map(str, range(1, _VERSION + 1))):
        raise ValueError(
            f"{file} was saved in jax_nvfp4's format version {version}, but this release reads up to version "
            f"{_VERSION}; upgrade jax-nvfp4"
        )


def _stacks(file: Path, metadata: dict[str, Any]) -> set[str]:
    try:
        names = json.loads(metadata.get(_STACKS_KEY, "[]"))
    except (ValueError, TypeError, RecursionError):
        names = None
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise ValueError(f"{file}: the safetensors header is damaged: {_STACKS_KEY!r} must be a JSON list of names")
    return set(names)


def _read_json(file: Path, size: int) -> tuple[dict[str, Any], int]:
    with file.open("rb") as stream:
        prefix = stream.read(9)
        if len(prefix) < 9:
            raise ValueError(f"{file}: the file is truncated: {size} bytes cannot hold a header")
        if prefix.startswith(b"version h"):
            raise ValueError(f"{file} is a Git LFS pointer, not the weights; run `git lfs pull`")
        if prefix[8:] != b"{":
            raise ValueError(f"{file}: not a safetensors or GGUF file (it starts with {prefix!r})")
        length = int.from_bytes(prefix[:8], "little")
        if length > size - 8:
            raise ValueError(
                f"{file}: the header claims {length} bytes but the file has {size}: "
                "the file is truncated or its header overstates its size"
            )
        if length > _MAX_HEADER_BYTES:
            raise ValueError(f"{file}: the header claims {length} bytes; the limit is {_MAX_HEADER_BYTES}")
        stream.seek(8)
        text = stream.read(length)
    try:
        return json.loads(text.decode(), object_pairs_hook=_without_repeats), 8 + length
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{file}: the safetensors header is damaged: {error}") from error


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result:
            raise ValueError(f"{key!r} appears twice")
        result[key] = value
    return result


def _are_counts(values: object) -> bool:
    return isinstance(values, list) and all(type(value) is int and 0 <= value < 2**64 for value in values)


def _describe(file: Path, name: str, entry: object, start: int) -> Stored:
    match entry:
        case {"dtype": str(kind), "shape": shape, "data_offsets": [begin, end]} if (
            _are_counts(shape) and len(shape) <= _MAX_RANK and _are_counts([begin, end])
        ):
            if kind not in _DTYPES:
                raise tensor_error(file, name, f"has dtype {kind!r}; those that work: {', '.join(_DTYPES)}")
            tensor = Stored(file, name, kind, np.dtype(_DTYPES[kind]), tuple(shape), start + begin)
            if tensor.nbytes != end - begin:
                raise tensor.error(
                    f"is {tensor}, which takes {tensor.nbytes} bytes, but the header gives it {end - begin}"
                )
            # The file's size puts no bound on the other axes of an empty tensor.
            if tensor.size == 0 and math.prod(filter(None, shape)) >= 2**48:
                raise tensor.error(f"has the impossible shape {shape}")
            return tensor
    raise tensor_error(file, name, f"needs a dtype, a shape and two data_offsets but has {entry!r:.200}")
