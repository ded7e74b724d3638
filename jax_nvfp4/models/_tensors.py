"""A checkpoint's tensors, which leave the disk one at a time."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from jax_nvfp4 import QuantizedWeight
from jax_nvfp4._io.load import _plan
from jax_nvfp4._io.progress import Progress
from jax_nvfp4._io.stored import FLOAT_KINDS, Step, blaming
from jax_nvfp4.models._config import Config
from jax_nvfp4.models._families import names as naming


class Tensors:
    """The tensors that are still on disk, by their Hugging Face names."""

    def __init__(self, path: Path, config: Config, *, progress: bool = True) -> None:
        self.path = path
        self.is_gguf = path.is_file()
        self._config = config
        self._steps = {step.name: step for step in _plan(path)}
        self._is_nested = config.family.multimodal and any(n.startswith(naming.LANGUAGE_MODEL) for n in self._steps)
        needed = [step for name, step in self._steps.items() if not self._is_skipped(name)]
        total = sum(source.nbytes for step in needed for source in step.sources)
        self._progress = Progress("Loading", total) if progress else None

    def spelled(self, name: str) -> str:
        """The name that the file has for it."""
        if self.is_gguf:
            return naming.in_gguf(name, self._config.family)
        return naming.in_multimodal(name) if self._is_nested else name

    def _is_skipped(self, name: str) -> bool:
        """Whether the logits of a text are known to be right without this tensor of the file."""
        if naming.is_harmless(name) or name.startswith(tuple(f"blk.{block}." for block in self._config.draft_blocks)):
            return True
        return self._config.family.multimodal and naming.other_part(name) is not None

    def __contains__(self, name: str) -> bool:
        return self.spelled(name) in self._steps

    def left(self) -> list[str]:
        return list(self._steps)

    def besides(self, names: Iterable[str]) -> list[str]:
        """The tensors other than these, by their names in the file, but for the harmless ones."""
        spelled = set(map(self.spelled, names))
        return [name for name in self._steps if name not in spelled and not self._is_skipped(name)]

    def require(self, names: Sequence[str], unexpected: Sequence[str] = ()) -> None:
        if missing := [self.spelled(name) for name in names if name not in self]:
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

    def floats(self, name: str, shape: tuple[int, ...]) -> NDArray[np.float32]:
        """A small tensor, on the host. Files differ in its axes of length 1."""
        [step] = self.take_steps([name])
        tensor, *scales = step.sources
        sizes = [[size for size in own if size != 1] for own in (tensor.shape, shape)]
        if tensor.kind not in FLOAT_KINDS or scales or sizes[0] != sizes[1]:
            raise tensor.error(f"is {tensor}, but the configuration makes it unscaled floats of shape {list(shape)}")
        return tensor.read().astype(np.float32).reshape(shape)

    def take_steps(self, names: Sequence[str]) -> list[Step]:
        """For a caller that reads these tensors in its own way."""
        self.require(names)
        steps = [self._steps.pop(self.spelled(name)) for name in names]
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
