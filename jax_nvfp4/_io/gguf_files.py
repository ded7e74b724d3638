"""The metadata and tensors of a GGUF model, in one file or split into several."""

import re
import struct
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from gguf import GGUFReader, GGUFValueType

from jax_nvfp4._io.gguf_check import check_header
from jax_nvfp4._io.stored import Stored

_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")


class _Reader(GGUFReader):
    """Steps over metadata arrays, since it would take many seconds over a vocabulary. `Part` reads them on request."""

    def __init__(self, file: Path) -> None:
        self._array_bytes = check_header(file)
        try:
            super().__init__(file)
        except (ValueError, LookupError, OverflowError) as error:
            raise ValueError(f"{file}: the gguf package cannot read it: {error}") from error

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> tuple[int, list[Any], list[int], list[Any]]:
        if orig_offs in self._array_bytes:
            return self._array_bytes[orig_offs], [], [], [GGUFValueType.ARRAY]
        return super()._get_field_parts(orig_offs, raw_type)


class Part:
    """One GGUF file."""

    AN_ARRAY = "an array"  # what `settings` gives for one

    def __init__(self, file: Path) -> None:
        self.file = file
        reader = _Reader(file)
        self._fields = reader.fields
        self.tensors = []
        for tensor in reader.tensors:
            kind = tensor.tensor_type.name
            data = tensor.data.view(ml_dtypes.bfloat16) if kind == "BF16" else tensor.data
            dtype = np.dtype(data.dtype.type)
            self.tensors.append(Stored(file, tensor.name, kind, dtype, data.shape, tensor.data_offset))

    def text(self, key: str) -> str | None:
        field = self._fields.get(key)
        if field is None:
            return None
        if field.types != [GGUFValueType.STRING]:
            raise ValueError(f"{self.file}: {key!r} must be a string but is {field.types[0].name}")
        return field.parts[-1].tobytes().decode(errors="surrogateescape")

    def flag(self, key: str, default: bool) -> bool:
        field = self._fields.get(key)
        if field is None:
            return default
        if field.types != [GGUFValueType.BOOL]:
            raise ValueError(f"{self.file}: {key!r} must be true or false but is {field.types[0].name}")
        return bool(field.contents())

    def strings(self, key: str) -> list[str] | None:
        if key not in self._fields:
            return None
        kind, count, start = self._array(key)
        if kind != GGUFValueType.STRING:
            raise ValueError(f"{self.file}: {key!r} must hold strings but holds {kind.name}")
        with self.file.open("rb") as stream:
            stream.seek(start)
            items = [stream.read(int.from_bytes(stream.read(8), "little")) for _ in range(count)]
        return [item.decode(errors="surrogateescape") for item in items]

    def numbers(self, key: str) -> list[Any] | None:
        if key not in self._fields:
            return None
        kind, count, start = self._array(key)
        if kind == GGUFValueType.STRING:
            raise ValueError(f"{self.file}: {key!r} must hold numbers but holds strings")
        return np.fromfile(self.file, GGUFReader.gguf_scalar_to_np[kind], count, offset=start).tolist()

    def _array(self, key: str) -> tuple[GGUFValueType, int, int]:
        """The type of an array's items, their count, and where in the file they start."""
        field = self._fields[key]
        if field.types[0] != GGUFValueType.ARRAY:
            raise ValueError(f"{self.file}: {key!r} must be an array but is {field.types[0].name}")
        with self.file.open("rb") as stream:
            stream.seek(field.offset + sum(part.nbytes for part in field.parts))  # past the key and the word ARRAY
            kind, count = struct.unpack("<IQ", stream.read(12))
            return GGUFValueType(kind), count, stream.tell()

    def integer(self, key: str) -> int | None:
        field = self._fields.get(key)
        if field is None:
            return None
        if "INT" not in field.types[0].name:
            raise ValueError(f"{self.file}: {key!r} must be an integer but is {field.types[0].name}")
        return int(field.contents())

    def settings(self, prefix: str) -> dict[str, Any]:
        """The metadata whose keys start with `prefix`, by the rest of their keys. An array is not read."""

        def value(key: str) -> Any:
            field = self._fields[key]
            if field.types[0] == GGUFValueType.ARRAY:
                return self.AN_ARRAY
            return self.text(key) if field.types[0] == GGUFValueType.STRING else field.contents()

        return {key.removeprefix(prefix): value(key) for key in self._fields if key.startswith(prefix)}


def read_model(file: Path) -> tuple[Part, dict[str, Stored]]:
    """The first part, which alone has the model's metadata, and the tensors of every part."""
    given = Part(file)
    name = _PART.fullmatch(file.name)
    count = given.integer("split.count") or (int(name[2]) if name else 1) or 1
    parts = [given] if count == 1 else _all_parts(given, count)
    tensors: dict[str, Stored] = {}
    for part in parts:
        for tensor in part.tensors:
            if tensor.name in tensors:
                raise tensor.error(f"is also in {tensors[tensor.name].file.name}")
            tensors[tensor.name] = tensor
    declared = parts[0].integer("split.tensors.count")
    if count > 1 and declared not in (None, len(tensors)):
        raise ValueError(f"{parts[0].file} declares {declared} tensors but its parts hold {len(tensors)}")
    return parts[0], tensors


def _all_parts(given: Part, count: int) -> list[Part]:
    name = _PART.fullmatch(given.file.name)
    if name is None or int(name[2]) != count:
        raise ValueError(
            f"{given.file} is one of {count} parts, which are found only under names "
            f"such as NAME-00001-of-{count:05d}.gguf"
        )
    parts = []
    for number in range(1, count + 1):
        file = given.file.with_name(f"{name[1]}-{number:05d}-of-{count:05d}.gguf")
        if not file.is_file():
            raise FileNotFoundError(f"{file} is missing: it is part {number} of {count} of the model")
        part = given if file == given.file else Part(file)
        found = part.integer("split.no"), part.integer("split.count")
        if found != (number - 1, count):
            raise ValueError(
                f"{file} is named as part {number} of {count}, "
                f"but its split.no (from 0) and split.count are {found[0]} and {found[1]}"
            )
        parts.append(part)
    return parts
