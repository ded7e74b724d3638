"""How every contender is timed: many calls in one program, on weights that are never in the cache."""

import dataclasses
import statistics
import time
from collections.abc import Callable

from cells import Cell

WORKING_SET = 400e6  # bytes of distinct weights, several times the L2 cache


def walks(cell: Cell) -> int:
    """Over those weights in one program, each with its own activations. Slow calls need no more than one."""
    return 6 if cell.rows <= 1024 and cell.suite != "quantize" else 1


def copies(weight_bytes: float) -> int:
    return max(3, round(WORKING_SET / weight_bytes))


@dataclasses.dataclass(frozen=True)
class Program:
    dispatch: Callable[[], object]
    wait: Callable[[object], object]
    """Blocks until the dispatch that returned its argument has finished."""
    calls: int

    def _burst(self, dispatches: int) -> float:
        start = time.perf_counter()
        self.wait([self.dispatch() for _ in range(dispatches)][-1])
        return time.perf_counter() - start

    def microseconds(self) -> float:
        """Per call. The difference between a long and a short burst leaves out the host's latency."""
        self._burst(3)
        repeats = 3 if self._burst(2) > 0.01 else 7  # the host's jitter shows in short programs
        bursts = [(self._burst(6), self._burst(2)) for _ in range(repeats)]
        long, short = map(statistics.median, zip(*bursts, strict=True))
        return (long - short) / 4 / self.calls * 1e6
