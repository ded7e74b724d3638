"""A progress bar on stderr that appears only once some work has turned out to be long."""

import sys
import time

QUIET_SECONDS = 5.0
_WIDTH = 30


class Progress:
    """Redraws one line on a terminal. In a log it writes a line per tenth of the work at most.

    `total` is in bytes, unless `whole` says in words what it is.
    """

    def __init__(self, label: str, total: int, whole: str | None = None) -> None:
        self._label, self._whole = label, whole or f"{total / 1e6:,.0f} MB"
        self._total = max(total, 1)
        self._done: float = 0
        self._start = time.monotonic()
        self._shown: int | None = None
        self._terminal = sys.stderr is not None and sys.stderr.isatty()

    def advance(self, amount: int) -> None:
        self.reach(self._done + amount)

    def reach(self, done: float) -> None:
        self._done = max(self._done, done)
        seconds = time.monotonic() - self._start
        if seconds < QUIET_SECONDS or sys.stderr is None:
            return
        percent = int(100 * self._done // self._total)
        mark = percent if self._terminal else percent // 10
        if mark == self._shown or (self._shown is None and percent == 100):
            return
        self._shown = mark
        bar = ("#" * (_WIDTH * percent // 100)).ljust(_WIDTH, "-")
        line = f"{self._label[:24]} [{bar}] {percent:3d}% of {self._whole}, {seconds:.0f} s"
        sys.stderr.write(f"\r{line}" if self._terminal else f"{line}\n")
        sys.stderr.flush()

    def close(self) -> None:
        if self._terminal and self._shown is not None:
            sys.stderr.write("\n")
