"""A checkpoint's tensors, which leave the disk one at a time."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import jax

from jax_nvfp4 import QuantizedWeight
from jax_nvfp4._io.load import _plan
from jax_nvfp4._io.progress import Progress
from jax_nvfp4._io.stored import Step, blaming
from jax_nvfp4.models._families import Family
from jax_nvfp4.models._families import names as naming


class Tensors:
    """The tensors that are still on disk, by their Hugging Face names."""

    def __init__(self, path: Path, family: Family, *, progress: bool = True) -> None:
        self.path = path
        self.is_gguf = path.is_file()
        self._family = family
        self._steps = {step.name: step for step in _plan(path)}
        total = sum(source.nbytes for step in self._steps.values() for source in step.sources)
        self._progress = Progress("Loading", total) if progress else None

    def _spelled(self, name: str) -> str:
        return naming.in_gguf(name, self._family) if self.is_gguf else name

    def __contains__(self, name: str) -> bool:
        return self._spelled(name) in self._steps

    def left(self) -> list[str]:
        return list(self._steps)

    def besides(self, names: Iterable[str]) -> list[str]:
        """The tensors other than these, by their names in the file, but for the harmless ones."""
        spelled = set(map(self._spelled, names))
        return [name for name in self._steps if name not in spelled and not naming.is_harmless(name)]

    def require(self, names: Sequence[str], unexpected: Sequence[str] = ()) -> None:
        if missing := [self._spelled(name) for name in names if name not in self]:
            others = f", as are {len(missing) - 1} more" if len(missing) > 1 else ""
            instead = f". The model does not expect {some(unexpected)}" if unexpected else ""
            raise ValueError(f"{self.path}: tensor {missing[0]!r} is missing{others}{instead}")

    def take(self, name: str, shape: tuple[int, ...] | None = None) -> Any:
        [step] = self.take_steps([name])
        value = build(step)
        if shape is not None and value.shape != shape:
            order = -1 if isinstance(value, QuantizedWeight) else 1  # files have the outputs first
            raise step.sources[0].error(
                f"has shape {list(value.shape[::order])}, but the configuration makes it {list(shape[::order])}"
            )
        return value

    def take_steps(self, names: Sequence[str]) -> list[Step]:
        """For a caller that reads these tensors in its own way."""
        self.require(names)
        steps = [self._steps.pop(self._spelled(name)) for name in names]
        if self._progress:
            self._progress.advance(sum(source.nbytes for step in steps for source in step.sources))
        return steps

    def close(self) -> None:
        if self._progress:
            self._progress.close()


def build(step: Step) -> Any:
    with blaming(step.sources):
        # Waiting keeps the host from running ahead of the transfers with more tensors in memory.
        return jax.block_until_ready(step.build())


def some(names: Sequence[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
