"""Checks a GGUF header against its file before `gguf.GGUFReader` sees it.

That reader trusts every count and size, so one wrong byte can keep it busy for hours. This walk allocates
nothing in proportion to a count, and every step of it moves forward in the file.
"""

import math
import mmap
from pathlib import Path

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from jax_nvfp4._io.stored import tensor_error
from jax_nvfp4._weight.convert import GGML_TYPES

PLAIN_TYPES = ("F32", "F16", "BF16", "F64", "I8", "I16", "I32", "I64")

# The types of metadata values, by their ids.
_UINT32, _STRING, _ARRAY = 4, 8, 9
_SCALAR_BYTES = {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}

# Far above any real file (a vocabulary has some 300,000 strings), and low enough to keep the walk short.
_MAX_NAME_BYTES = 65535
_MAX_ENTRIES = 1 << 18
_MAX_STRINGS = 1 << 23


class _Cursor:
    def __init__(self, file: Path, data: mmap.mmap) -> None:
        self.file = file
        self.data = data
        self.size = len(data)
        self.at = 0
        self.inside = "the header"

    def error(self, problem: str) -> ValueError:
        return ValueError(f"{self.file}: {self.inside} {problem}")

    def skip(self, nbytes: int) -> None:
        if nbytes > self.size - self.at:
            raise self.error(
                f"needs {nbytes} bytes at byte {self.at} but the file has {self.size}: "
                "the file is truncated or its header overstates its sizes"
            )
        self.at += nbytes

    def integer(self, nbytes: int) -> int:
        self.skip(nbytes)
        return int.from_bytes(self.data[self.at - nbytes : self.at], "little")

    def count(self, what: str, least_bytes: int, limit: int) -> int:
        count = self.integer(8)
        if count * least_bytes > self.size - self.at:
            raise self.error(
                f"claims {count} {what}, more than a file of {self.size} bytes can hold: "
                "the file is truncated or its header overstates its sizes"
            )
        if count > limit:
            raise self.error(f"claims {count} {what}; the limit is {limit}")
        return count

    def name(self, role: str, seen: set[str]) -> str:
        self.inside = f"the {role} at byte {self.at}"
        length = self.count("bytes for its name", 1, _MAX_NAME_BYTES)
        self.skip(length)
        try:
            name = self.data[self.at - length : self.at].decode()
        except UnicodeDecodeError:
            raise self.error("has a name that is not UTF-8") from None
        self.inside = f"{role} {name!r:.200}"
        if name in seen:
            raise self.error("appears twice")
        seen.add(name)
        return name


def check_header(file: Path) -> dict[int, int]:
    """Raises unless the file is sound. Returns the size of each metadata array, by its offset."""
    with file.open("rb") as stream:
        if stream.read(4) != b"GGUF":
            raise ValueError(f"{file}: not a GGUF file, or truncated: it does not start with 'GGUF'")
        with mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
            cursor = _Cursor(file, data)
            cursor.skip(4)
            version = cursor.integer(4)
            if version in (2 << 24, 3 << 24):
                raise cursor.error("is big-endian; convert the file with gguf-convert-endian")
            if version not in (2, 3):
                raise cursor.error(f"has GGUF version {version}; versions 2 and 3 work")
            tensors = cursor.count("tensors", 24, _MAX_ENTRIES)
            alignment, arrays = _walk_metadata(cursor, cursor.count("metadata keys", 13, _MAX_ENTRIES))
            _walk_tensors(cursor, tensors, alignment)
    return arrays


def _walk_metadata(cursor: _Cursor, count: int) -> tuple[int, dict[int, int]]:
    alignment = 32
    arrays = {}
    seen: set[str] = set()
    for _ in range(count):
        key = cursor.name("metadata key", seen)
        kind = cursor.integer(4)
        start = cursor.at
        if key == "general.alignment":
            alignment = cursor.integer(4)
            if kind != _UINT32 or alignment.bit_count() != 1:
                raise cursor.error("must be a uint32 and a power of two")
        elif kind == _ARRAY:
            item = cursor.integer(4)
            limit = _MAX_STRINGS if item == _STRING else cursor.size
            _skip_values(cursor, item, cursor.count("items", 1, limit))
            arrays[start] = cursor.at - start
        else:
            _skip_values(cursor, kind, 1)
    return alignment, arrays


def _skip_values(cursor: _Cursor, kind: int, count: int) -> None:
    if kind == _STRING:
        for _ in range(count):
            cursor.skip(cursor.integer(8))
    elif kind in _SCALAR_BYTES:
        cursor.skip(count * _SCALAR_BYTES[kind])
    else:
        raise cursor.error(f"has values of type {kind}; numbers, strings and flat arrays of them work")


def _walk_tensors(cursor: _Cursor, count: int, alignment: int) -> None:
    seen: set[str] = set()
    extents = []
    for _ in range(count):
        name = cursor.name("tensor", seen)
        nbytes = _tensor_bytes(cursor)
        extents.append((cursor.integer(8), nbytes, name))
    start = end = cursor.at + -cursor.at % alignment
    for offset, nbytes, name in sorted(extents):
        if start + offset + nbytes > cursor.size:
            raise tensor_error(
                cursor.file,
                name,
                f"ends at byte {start + offset + nbytes} but the file has {cursor.size} bytes: "
                "the file is truncated or its header overstates its sizes",
            )
        if start + offset < end:
            raise tensor_error(cursor.file, name, "overlaps the tensor before it")
        if offset % alignment:
            raise tensor_error(cursor.file, name, f"has offset {offset}, not a multiple of {alignment}")
        end = start + offset + nbytes


def _tensor_bytes(cursor: _Cursor) -> int:
    rank = cursor.integer(4)
    if rank > 4:
        raise cursor.error(f"has {rank} dimensions; GGUF allows 4")
    dims = [cursor.integer(8) for _ in range(rank)]  # the fastest first
    if 0 in dims:
        raise cursor.error(f"has the empty shape {dims[::-1]}")
    number = cursor.integer(4)
    working = ", ".join((*GGML_TYPES, *PLAIN_TYPES))
    try:
        kind = GGMLQuantizationType(number)
    except ValueError:
        raise cursor.error(
            f"has ggml type {number}, unknown to the installed gguf package; the types that work: {working}"
        ) from None
    if kind.name not in (*GGML_TYPES, *PLAIN_TYPES):
        raise cursor.error(f"has ggml type {kind.name}; the types that work: {working}")
    block, block_bytes = GGML_QUANT_SIZES[kind]
    row = dims[0] if dims else 1
    if row % block:
        raise cursor.error(f"has rows of {row} weights, not whole {kind.name} blocks of {block}")
    return math.prod(dims) // block * block_bytes
