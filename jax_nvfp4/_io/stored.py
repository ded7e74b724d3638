"""Tensors that are still on disk, and the steps that will turn them into results."""

import dataclasses
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from jax_nvfp4._weight.weight import QuantizedWeight, with_pre_quant_scale

FLOAT_KINDS = ("BF16", "F16", "F32")
_MAPPED_BYTES = 1 << 20  # a smaller tensor is quicker to copy than to map


@dataclasses.dataclass(frozen=True)
class Stored:
    """One tensor's place in a file, already checked against the file's size."""

    file: Path
    name: str
    kind: str  # the file's name for the type: "F8_E4M3", "Q4_K"
    dtype: np.dtype[Any]
    shape: tuple[int, ...]  # in units of dtype, so a row of ggml blocks counts in bytes
    offset: int
    is_stack: bool = False  # whether the header says so, as it must for unquantized matrices

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{self.kind} {list(self.shape)}"

    def read(self) -> NDArray[Any]:
        """The values. A large tensor has a read-only memory map of its own, so that its pages are released with it."""
        if self.nbytes < _MAPPED_BYTES:
            values = np.empty(self.shape, self.dtype)
            self.read_into(values)
            return values
        raw = np.memmap(self.file, np.uint8, "r", self.offset, (self.nbytes,))
        return np.asarray(raw).view(self.dtype).reshape(self.shape)

    def read_into(self, values: NDArray[Any]) -> None:
        """Fills a contiguous array of its size."""
        with self.file.open("rb") as stream:
            stream.seek(self.offset)
            if stream.readinto(values.reshape(-1).view(np.uint8).data) != self.nbytes:
                raise self.error("ends past the end of the file, which has changed since its header was read")

    def reshaped(self, *shape: int) -> "Stored":
        return dataclasses.replace(self, shape=shape)

    def factors(self) -> NDArray[np.float32]:
        """The values of a scale tensor, as a float32 scalar or vector."""
        return self.read().astype(np.float32).reshape(() if self.size == 1 else -1)

    def check_factors(self, *, zero: bool = False) -> None:
        values = self.factors().reshape(-1)
        bad = np.flatnonzero(~np.isfinite(values) | ((values == 0) & (not zero)))
        if bad.size:
            place = f" at index {bad[0]}" if values.size > 1 else ""
            rule = "finite" if zero else "finite and not zero"
            raise self.error(f"is {values[bad[0]]}{place}, but it must be {rule}")

    def error(self, problem: str) -> ValueError:
        return tensor_error(self.file, self.name, problem)


@dataclasses.dataclass(frozen=True)
class Packing:
    """How tensors become a weight. Reading and packing are apart, so that many experts can be packed at once."""

    converter: Callable[..., QuantizedWeight]
    """A `from_*` function, which takes the arrays and then any scale."""
    arrays: tuple[Stored, ...]
    scale: Stored | None = None
    """Floats of any type, in the shape that the converter takes."""
    divides: bool = False
    """Whether the scale is a divisor."""
    smoothing: Stored | None = None
    """AWQ's `pre_quant_scale`."""

    @property
    def layout(self) -> Hashable:
        """Matrices that agree in this can be packed together."""
        factors = tuple(tensor and tensor.shape for tensor in (self.scale, self.smoothing))
        return self.converter, tuple((array.dtype, array.shape) for array in self.arrays), factors

    def read_scale(self) -> NDArray[np.float32]:
        assert self.scale is not None
        values = self.scale.read().astype(np.float32)
        with np.errstate(over="ignore"):  # the converter refuses the infinity
            return np.float32(1) / values if self.divides else values

    def read_smoothing(self) -> NDArray[np.float32]:
        assert self.smoothing is not None
        return self.smoothing.read().astype(np.float32)

    def pack(
        self, arrays: Sequence[NDArray[Any]], scale: NDArray[Any] | None, smoothing: NDArray[Any] | None
    ) -> QuantizedWeight:
        w = self.converter(*arrays) if scale is None else self.converter(*arrays, scale)
        return w if smoothing is None else with_pre_quant_scale(w, to_array(smoothing))

    def build(self) -> QuantizedWeight:
        scale = None if self.scale is None else self.read_scale()
        smoothing = None if self.smoothing is None else self.read_smoothing()
        return self.pack([array.read() for array in self.arrays], scale, smoothing)


@dataclasses.dataclass(frozen=True)
class Step:
    """One entry of the result: its name, the tensors it uses up, and how to build it."""

    name: str
    sources: tuple[Stored, ...]
    build: Callable[[], QuantizedWeight | jax.Array]
    packing: Packing | None = None  # what `build` does, for a weight in a safetensors file
    is_array: bool = False  # whether it gives its one tensor as it is


def tensor_error(file: Path, name: str, problem: str) -> ValueError:
    return ValueError(f"{file}: tensor {name!r} {problem}")


@contextmanager
def blaming(sources: Iterable[Stored]) -> Iterator[None]:
    """Adds file and tensor names to the complaints of code that sees only arrays."""
    try:
        yield
    except (ValueError, TypeError) as error:
        names: dict[Path, list[str]] = {}
        for tensor in sources:
            names.setdefault(tensor.file, []).append(repr(tensor.name))
        if str(error).startswith(tuple(f"{file}: " for file in names)):  # it has its names already
            raise
        places = "; ".join(f"{file}: {', '.join(group)}" for file, group in names.items())
        raise ValueError(f"{places}: {error}") from error


def to_array(values: NDArray[Any]) -> jax.Array:
    """A JAX array that does not share memory with the file, which its owner may overwrite."""
    copy = values.astype(jax.dtypes.canonicalize_dtype(values.dtype))
    if values.dtype.kind in "iu" and copy.dtype != values.dtype and not np.array_equal(copy, values):
        raise ValueError(f"its {values.dtype} values do not fit {copy.dtype}; set JAX_ENABLE_X64=1")
    return jax.device_put(copy)


def weight_step(name: str, packing: Packing) -> Step:
    sources = (*packing.arrays, packing.scale, packing.smoothing)
    return Step(name, tuple(filter(None, sources)), packing.build, packing)


def array_step(tensor: Stored) -> Step:
    """Keeps a tensor's name, shape and values."""
    return Step(tensor.name, (tensor,), lambda: to_array(tensor.read()), is_array=True)
