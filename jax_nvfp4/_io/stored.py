"""Tensors that are still on disk, and the steps that will turn them into results."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from jax_nvfp4._weight import QuantizedWeight

FLOAT_KINDS = ("BF16", "F16", "F32")


@dataclasses.dataclass(frozen=True)
class Stored:
    """One tensor's place in a file, already checked against the file's size."""

    file: Path
    name: str
    kind: str  # the file's name for the type: "F8_E4M3", "Q4_K"
    dtype: np.dtype[Any]
    shape: tuple[int, ...]  # in units of dtype, so a row of ggml blocks counts in bytes
    offset: int

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{self.kind} {list(self.shape)}"

    def read(self) -> NDArray[Any]:
        """A read-only view with a memory map of its own, so that its pages are released with it."""
        if self.nbytes == 0:
            return np.empty(self.shape, self.dtype)
        raw = np.memmap(self.file, np.uint8, "r", self.offset, (self.nbytes,))
        return np.asarray(raw).view(self.dtype).reshape(self.shape)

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
class Step:
    """One entry of the result: its name, the tensors it uses up, and how to build it."""

    name: str
    sources: tuple[Stored, ...]
    build: Callable[[], QuantizedWeight | jax.Array]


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
        places = "; ".join(f"{file}: {', '.join(group)}" for file, group in names.items())
        raise ValueError(f"{places}: {error}") from error


def to_array(values: NDArray[Any]) -> jax.Array:
    """A JAX array that does not share memory with the file, which its owner may overwrite."""
    copy = values.astype(jax.dtypes.canonicalize_dtype(values.dtype))
    if values.dtype.kind in "iu" and copy.dtype != values.dtype and not np.array_equal(copy, values):
        raise ValueError(f"its {values.dtype} values do not fit {copy.dtype}; set JAX_ENABLE_X64=1")
    return jax.device_put(copy)


def array_step(tensor: Stored) -> Step:
    """Keeps a tensor's name, shape and values."""
    return Step(tensor.name, (tensor,), lambda: to_array(tensor.read()))
