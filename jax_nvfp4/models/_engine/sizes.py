"""The shapes of the programs' calls. They are few, so that new lengths and batches seldom compile anything.

The rows and tokens that pad a call to its shape have position -1, and write nothing to the cache.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jax_nvfp4.models._pages import pages_for

PIECE = 128  # prefill cuts sequences into pieces of this many tokens
MOST_PIECES = 8  # in one call of prefill
SHORT_PIECE, MOST_SHORT_PIECES = 32, 32  # the same for a call of the engine that has only short prompts
_LEAST_WIDTH = 4


def power_of_two(size: int) -> int:
    """The least one that holds `size`."""
    return 1 << max(size - 1, 0).bit_length()


def table_width(tokens: int) -> int:
    """Of a page table. Attention takes longer with a table that is far wider than its sequences."""
    return power_of_two(max(pages_for(tokens), _LEAST_WIDTH))


def decode_rows(sequences: int) -> int:
    """1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192 and so on. Past 32, rows of padding would begin to cost."""
    rows = power_of_two(sequences)
    return rows * 3 // 4 if 32 < sequences <= rows * 3 // 4 else rows


class Span(NamedTuple):
    """The tokens from `start` up to `stop` of the sequence numbered `owner`."""

    owner: int
    start: int
    stop: int

    def cut(self, size: int) -> list["Span"]:
        return [Span(self.owner, at, min(at + size, self.stop)) for at in range(self.start, self.stop, size)]


class Call(NamedTuple):
    """One of prefill, with a span in each of its first rows."""

    spans: list[Span]
    shape: tuple[int, int]

    def take(self, sequences: Sequence[Any], shift: int = 0) -> NDArray[np.int32]:
        """The spans' tokens in `sequences`, or those that come `shift` places later."""
        rows = np.zeros(self.shape, np.int32)
        for row, (owner, start, stop) in zip(rows, self.spans, strict=False):
            row[: stop - start] = sequences[owner][start + shift : stop + shift]
        return rows

    def positions(self) -> NDArray[np.int32]:
        rows = np.full(self.shape, -1, np.int32)
        for row, (_, start, stop) in zip(rows, self.spans, strict=False):
            row[: stop - start] = np.arange(start, stop)
        return rows


def prefill_calls(spans: Iterable[Span], is_recurrent: bool) -> Iterator[Call]:
    """The calls that read the spans, in their order.

    With attention alone, any pieces can be the rows of a call, since a layer stores all of its keys before it reads
    any. A recurrent state passes only along a row. So then a span of several pieces takes calls of one long row.
    """
    for is_long, group in itertools.groupby(spans, lambda span: is_recurrent and span.stop - span.start > PIECE):
        parts = [part for span in group for part in span.cut(MOST_PIECES * PIECE if is_long else PIECE)]
        if is_long:
            yield from (Call([part], (1, power_of_two(max(part.stop - part.start, PIECE)))) for part in parts)
            continue
        for first in range(0, len(parts), MOST_PIECES):
            pieces = parts[first : first + MOST_PIECES]
            yield Call(pieces, (power_of_two(len(pieces)), PIECE))


def calls_of_plan(spans: list[Span], is_recurrent: bool) -> Iterable[Call]:
    """A plan has more spans than `MOST_PIECES` only if all are short."""
    if len(spans) > MOST_PIECES:
        return [Call(spans, (MOST_SHORT_PIECES, SHORT_PIECE))]
    return prefill_calls(spans, is_recurrent)


def prefill_shapes(is_recurrent: bool) -> set[tuple[int, int]]:
    """All that `calls_of_plan` gives."""
    counts = set(map(power_of_two, range(1, MOST_PIECES + 1)))
    long_rows = {(1, count * PIECE) for count in counts if is_recurrent}
    return {(count, PIECE) for count in counts} | long_rows | {(MOST_SHORT_PIECES, SHORT_PIECE)}
