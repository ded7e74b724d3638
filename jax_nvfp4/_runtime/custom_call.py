"""Puts the launches of one or several operations into a custom call. `cc/steps/step.h` reads what this writes."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_nvfp4._base import extension

# What a kernel reads only once the kernel before it has ended. It may fetch any other operand sooner.
_AWAITED = frozenset({"x", "residual", "q", "k", "v", "q_projected", "k_projected", "v_projected"})


@dataclasses.dataclass(frozen=True)
class Launch:
    """What an operation's step needs besides its operands."""

    fields: Mapping[str, int | float | str]
    results: tuple[str, ...] = ("out",)
    scratch: Mapping[str, jax.ShapeDtypeStruct] = dataclasses.field(default_factory=dict)
    updates: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """The results that overwrite an operand, and those operands."""
    padding: Mapping[str, int] = dataclasses.field(default_factory=dict)
    """Zeros to append to operands' last axes."""


@dataclasses.dataclass(eq=False)
class _Result:
    array: jax.Array | None = None  # once the call has been made


@dataclasses.dataclass(frozen=True)
class Pending:
    """A result of a call that is still being put together. Steps see no shapes, so reshaping one is free."""

    source: _Result
    shape: tuple[int, ...]
    dtype: np.dtype


Value = jax.Array | Pending


def _text(value: int | float | str) -> str:
    return str(
        np.float32(value).view(np.int32) if isinstance(value, float) else +value if isinstance(value, int) else value
    )


class CustomCalls:
    """Gathers steps, and makes the call as late as it can: when XLA needs one of the results."""

    def __init__(self) -> None:
        self._start()

    def _start(self) -> None:
        self._steps: list[tuple[str, dict[str, Any], Mapping[str, int | float | str]]] = []
        self._operands: list[jax.Array] = []
        self._results: dict[_Result, jax.ShapeDtypeStruct] = {}
        self._updates: dict[int, int] = {}

    def array(self, value: Value) -> jax.Array:
        if not isinstance(value, Pending):
            return value
        if value.source.array is None:
            self._call()
        assert value.source.array is not None
        return value.source.array.reshape(value.shape)

    def _may_be_overwritten(self, value: Value) -> bool:
        """By a step so far. Arrays that differ here can be one buffer to XLA, so only type and size tell them apart."""
        if isinstance(value, Pending) and value.source.array is None:
            return False
        overwritten = [self._operands[index] for index in self._updates]
        return any((old.dtype, old.size) == (value.dtype, math.prod(value.shape)) for old in overwritten)

    def add(self, name: str, launch: Launch, operands: Mapping[str, Value], results: list[Any]) -> list[Pending]:
        """Appends a step, whose results have the shapes and dtypes of `results`."""
        if any(
            self._may_be_overwritten(value) for key, value in operands.items() if key not in launch.updates.values()
        ):
            self._call()  # so that XLA keeps a copy
        values = dict(operands)
        for key, value in operands.items():
            if zeros := launch.padding.get(key):
                values[key] = jnp.pad(self.array(value), [(0, 0)] * (len(value.shape) - 1) + [(0, zeros)])
            elif key not in _AWAITED or key in launch.updates.values():
                values[key] = self.array(value)

        buffers: dict[str, Any] = {}  # an operand's index, or a result
        for key, value in values.items():
            if isinstance(value, Pending) and value.source.array is None:
                buffers[key] = value.source
            else:
                buffers[key] = len(self._operands)
                self._operands.append(self.array(value))
        outputs = dict(zip(launch.results, results, strict=True))
        for key, like in {**outputs, **launch.scratch}.items():
            if key in launch.updates:
                self._updates[buffers[launch.updates[key]]] = len(self._results)
            buffers[key] = _Result()
            self._results[buffers[key]] = jax.ShapeDtypeStruct(like.shape, like.dtype)
        self._steps.append((name, buffers, launch.fields))
        return [Pending(buffers[key], like.shape, like.dtype) for key, like in outputs.items()]

    def _call(self) -> None:
        indices = {result: len(self._operands) + i for i, result in enumerate(self._results)}
        lines = []
        for name, buffers, fields in self._steps:
            numbered = {key: indices.get(buffer, buffer) for key, buffer in buffers.items()}
            lines.append(" ".join([name, *(f"{key}={_text(value)}" for key, value in {**numbered, **fields}.items())]))
        target = extension.target(self._steps[0][0] if len(lines) == 1 else "chain")
        call = jax.ffi.ffi_call(target, list(self._results.values()), input_output_aliases=self._updates)
        for result, array in zip(self._results, call(*self._operands, program="\n".join(lines)), strict=True):
            result.array = array
        self._start()
