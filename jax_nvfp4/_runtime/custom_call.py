"""Puts the steps of one or several operations into a custom call. `cc/ffi/` reads what this writes.

The call's attributes are `step0`, `step1` and so on. Each is a dictionary with the `operation`'s name, its typed
`options`, and its `buffers`: for each name, an index among the call's operands and then its results. A call of
several steps also has `chain`, of the same form, with what the resident kernel needs.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_nvfp4._base import extension

Option = np.int64 | np.float32 | bool | str


@dataclasses.dataclass(frozen=True)
class Step:
    """One operation's part in a custom call. Operands, results and scratch are all buffers, known by name."""

    operation: str
    options: Mapping[str, Option]
    awaited: frozenset[str]
    """The operands that an earlier step of the same call may write."""
    updates: Mapping[str, str]
    """The results that overwrite an operand, and those operands."""
    padding: Mapping[str, int]
    """How many zeros to append to operands' last axes."""
    results: Mapping[str, jax.ShapeDtypeStruct]
    scratch: Mapping[str, jax.ShapeDtypeStruct]
    """To XLA these are results too: memory from its scratch allocator would not last until a CUDA graph's replay."""
    shares_scratch: bool
    """Whether it takes any scratch of the same name and type that an earlier step of its operation had."""


@dataclasses.dataclass(eq=False)
class _ResultBuffer:
    type: jax.ShapeDtypeStruct
    array: jax.Array | None = None  # once the call has been made


@dataclasses.dataclass(frozen=True)
class Pending:
    """A step's result, whose call may not have been made yet. Steps see no shapes, so reshaping one is free."""

    buffer: _ResultBuffer
    shape: tuple[int, ...]

    @property
    def dtype(self) -> np.dtype:
        return self.buffer.type.dtype


Value = jax.Array | Pending


class _Entry(NamedTuple):
    """One of the call's attributes."""

    operation: str
    buffers: Mapping[str, int | _ResultBuffer]  # an `int` is an operand's index
    options: Mapping[str, Option]


class _Dictionary(dict[str, Any]):
    """An attribute inside another, which `ffi_call` must be able to hash."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))


class CustomCalls:
    """Gathers steps into an open call, and makes it as late as it can: when XLA needs one of its results."""

    def __init__(self) -> None:
        self._open_call()

    def _open_call(self) -> None:
        self._operands: list[jax.Array] = []
        self._results: list[_ResultBuffer] = []
        self._aliases: dict[int, int] = {}  # from an operand's index to that of the result that overwrites it
        self._steps: list[_Entry] = []
        self._shared_scratch: dict[tuple[str, str, jax.ShapeDtypeStruct], _ResultBuffer] = {}

    def array(self, value: Value) -> jax.Array:
        """`value` as an array of XLA's. If the open call writes it, this makes that call and opens another."""
        if not isinstance(value, Pending):
            return value
        if value.buffer.array is None:
            self._make_call()
        assert value.buffer.array is not None
        return value.buffer.array.reshape(value.shape)

    def add(self, step: Step, operands: Mapping[str, Value]) -> list[Pending]:
        """Appends a step to the open call, or to a new one where it must, and gives its results."""
        if any(self._cuts_the_call(step, name, value) for name, value in operands.items()):
            self._make_call()

        buffers: dict[str, int | _ResultBuffer] = {}
        for name, value in operands.items():
            if isinstance(value, Pending) and value.buffer.array is None:
                buffers[name] = value.buffer
            else:
                buffers[name] = len(self._operands)
                self._operands.append(_padded(self.array(value), step.padding.get(name, 0)))

        written = {name: _ResultBuffer(type) for name, type in {**step.results, **step.scratch}.items()}
        if step.shares_scratch:
            for name, type in step.scratch.items():
                written[name] = self._shared_scratch.setdefault((step.operation, name, type), written[name])
        self._results.extend(buffer for buffer in written.values() if buffer not in self._results)
        for result, operand in step.updates.items():
            index = buffers[operand]
            assert isinstance(index, int)
            self._aliases[index] = self._results.index(written[result])
        self._steps.append(_Entry(step.operation, {**buffers, **written}, step.options))
        return [Pending(written[name], type.shape) for name, type in step.results.items()]

    def _cuts_the_call(self, step: Step, name: str, value: Value) -> bool:
        """Whether this operand keeps `step` out of the open call."""
        if isinstance(value, Pending) and value.buffer.array is None:
            # The open call writes it. Only XLA can pad it or alias it, and a kernel must not fetch it early.
            return name not in step.awaited or bool(step.padding.get(name))
        if name in step.updates.values():
            return False  # XLA copies an aliased operand that anything else needs
        # The open call may overwrite it. Between two calls, XLA keeps a copy. Arrays that differ here can be one
        # buffer to XLA, so only type and size tell them apart.
        overwritten = [self._operands[index] for index in self._aliases]
        return any((old.dtype, old.size) == (value.dtype, math.prod(value.shape)) for old in overwritten)

    def _make_call(self) -> None:
        def index(buffer: int | _ResultBuffer) -> np.int64:
            return np.int64(buffer if isinstance(buffer, int) else len(self._operands) + self._results.index(buffer))

        steps = {f"step{i}": one for i, one in enumerate(self._steps)}
        if len(steps) > 1 and (kernels := extension.chain_kernels()) != "separate":
            signals = _ResultBuffer(jax.ShapeDtypeStruct((extension.load().SIGNAL_WORDS,), jnp.uint32))
            self._results.append(signals)
            steps["chain"] = _Entry("chain", {"signals": signals}, {"always_resident": kernels == "resident"})
        attributes = {
            key: {
                "operation": step.operation,
                "buffers": _Dictionary({name: index(buffer) for name, buffer in step.buffers.items()}),
                "options": _Dictionary(step.options),
            }
            for key, step in steps.items()
        }
        target = extension.target("chain" if len(self._steps) > 1 else self._steps[0].operation)
        call = jax.ffi.ffi_call(target, [result.type for result in self._results], input_output_aliases=self._aliases)
        for result, array in zip(self._results, call(*self._operands, **attributes), strict=True):
            result.array = array
        self._open_call()


def _padded(array: jax.Array, zeros: int) -> jax.Array:
    return jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, zeros)]) if zeros else array
