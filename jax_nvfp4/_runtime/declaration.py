"""The words in which an operation describes its operands and its kernels. `docs/extending.md` has an example."""

import dataclasses
import enum
from collections.abc import Mapping

import jax


class Access(enum.Enum):
    """When an operation's kernels touch a buffer. In a chain, a kernel starts before the one before it has ended."""

    EARLY = enum.auto()
    """They may fetch it before they wait for that kernel. So no step of the same custom call may write it."""
    AWAITED = enum.auto()
    """They read it only after that wait. So it may be the result of an earlier step of the same call."""
    UPDATED = enum.auto()
    """They overwrite it in place, after that wait. It comes back as a result."""


@dataclasses.dataclass(frozen=True)
class Buffer:
    """An array among an operation's operands."""

    access: Access
    result: str | None = None
    """The result that an `UPDATED` buffer becomes."""
    rows: bool = False
    """Whether its leading axes are those of every result, so that a `vmap` over it is one call with more rows."""
    bulky: bool = False
    """Whether it is too large to repeat for a `vmap` or to gather over a mesh, as a weight or a cache is."""
    frozen: bool = False
    """Whether it is part of a quantized weight, so that differentiating it is an error."""

    def __post_init__(self) -> None:
        if (self.access is Access.UPDATED) != (self.result is not None):
            raise ValueError(f"a buffer is {self.access.name} with result {self.result!r}; just UPDATED ones have one")


Operand = Buffer | Mapping[str, Buffer]
"""An array, whose buffer takes the operand's name; or a pytree, with a named buffer for each leaf, in their order."""


@dataclasses.dataclass(frozen=True)
class Launch:
    """What one call's kernels need besides its operands and results."""

    options: Mapping[str, int | float | bool | str]
    scratch: Mapping[str, jax.ShapeDtypeStruct] = dataclasses.field(default_factory=dict)
    padding: Mapping[str, int] = dataclasses.field(default_factory=dict)
    """How many zeros to append to buffers' last axes."""
    shares_scratch: bool = False
    """Whether this operation's steps in a chain may have the same scratch, since none touches it before its wait."""
