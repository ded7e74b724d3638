"""One case of a check: how it runs its programs, and what it finds."""

import dataclasses
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jax_nvfp4._base import extension

Fields = dict[str, Any]
DISTINCT_ROWS = 67
"""Longer inputs repeat these rows. It is prime, so they land in every place of every tile."""
_RUNNING = threading.Lock()  # one program at a time, so that the GPU's fault reaches the case that caused it


def relative_error(got: np.ndarray, want: np.ndarray) -> float:
    got, want = got.astype(np.float64), want.astype(np.float64)
    return float(np.linalg.norm(got - want) / np.linalg.norm(want))


def _described(plan: Fields) -> str:
    return " ".join(f"{name}={value}" for name, value in plan.items())


@dataclasses.dataclass
class Case:
    gpu: Fields
    implementation: str
    name: str = ""
    comparisons: int = 0
    worst: float = 0.0
    """The largest error, as a share of its bound."""
    failures: list[str] = dataclasses.field(default_factory=list)

    def run(self, check: Callable[..., None], *arguments: Any) -> "Case":
        self.name = ", ".join(map(str, arguments)) or check.__name__
        try:
            check(self, *arguments)
        except Exception as error:  # the other cases still run
            lines = [f"{self.name}: {type(error).__name__}: {error}", *getattr(error, "__notes__", ())]
            self.failures.append("\n  ".join(lines))
        return self

    def compile(self, function: Callable[..., Any], *arguments: Any) -> Callable[[], Any]:
        """A function that runs `function(*arguments)`, and gives NumPy arrays."""
        compiled = jax.jit(function).lower(*arguments).compile()

        def call() -> Any:
            with _RUNNING:
                return jax.device_get(compiled(*arguments))

        return call

    def _expect(self, holds: bool, what: str, fault: str, plans: dict[int, Fields]) -> None:
        self.comparisons += 1
        if not holds:
            lines = [f"the plan for {count} rows: {_described(plan)}" for count, plan in plans.items() if plan]
            self.failures.append("\n  ".join([f"{self.name}: {what}: {fault}", *lines]))

    def at_most(self, what: str, error: float, bound: float, plan: Fields | None = None) -> None:
        self.worst = max(self.worst, error / bound)
        fault = f"the error is {error:.2e}, and its bound {bound:.2e}"
        self._expect(error <= bound, what, fault, {DISTINCT_ROWS: plan or {}})

    def close(self, what: str, got: np.ndarray, want: np.ndarray, bound: float, plan: Fields | None = None) -> None:
        """`bound` is a relative L2 error, beyond that of rounding `want` to `got`'s dtype."""
        error = relative_error(got, want) - relative_error(want.astype(got.dtype), want)
        self.at_most(what, error, bound, plan)

    def identical(self, what: str, got: np.ndarray, want: np.ndarray, plans: dict[int, Fields] | None = None) -> None:
        differing = np.count_nonzero(got.view(f"u{got.itemsize}") != want.view(f"u{want.itemsize}"))
        size = relative_error(got, want) if differing else 0
        fault = f"{differing} of {got.size} values have other bits, for a relative difference of {size:.1e}"
        self._expect(not differing, what, fault, plans or {})

    def switches(self, by: Sequence[str], most: int, *product: Any, **options: Any) -> dict[int, Fields]:
        """This GPU's plans where the fields `by` first take new values, and just before they change again.

        `product` is the format, the activations' dtype, N and K. The plan for `DISTINCT_ROWS` is always there.
        """
        native, (format, dtype, n, k) = extension.load(), product

        def plan(rows: int) -> Fields:
            # Heads that no kernel can fuse get the plain product, and then a launch of their own.
            fused = native.plan(format, dtype, rows, n, k, self.gpu, **options)
            return fused or native.plan(format, dtype, rows, n, k, self.gpu, **options | {"head_dim": 0})

        runs: dict[tuple[Any, ...], list[int]] = {}
        for rows in range(1, most + 1):
            fields = plan(rows)
            run = runs.setdefault(tuple(fields.get(name) for name in by), [rows, rows])
            if run[1] == rows - 1:
                run[1] = rows
        counts = {rows for first, last in runs.values() for rows in (first, last if last < most else first)}
        return {rows: plan(rows) for rows in sorted(counts | {DISTINCT_ROWS})}

    def across(
        self,
        what: str,
        plans: dict[int, Fields],
        function: Callable[..., Any],
        inputs: Callable[[np.ndarray], tuple[Any, ...]],
        *shared: Any,
        read: Callable[[Any], list[np.ndarray]] = lambda result: [result],
    ) -> list[np.ndarray]:
        """Runs `function(*inputs(rows), *shared)` at each row count in `plans`, where a row must keep its bits.

        `rows` says which of the distinct rows to take. `read` makes a result into arrays with one row for each,
        and this returns them for all the distinct rows in order.
        """
        chosen = {count: (np.arange(count) + count) % DISTINCT_ROWS for count in sorted({DISTINCT_ROWS, *plans})}

        def every_count(each: dict[int, Any], shared: Any) -> dict[int, Any]:
            return {count: function(*own, *shared) for count, own in each.items()}

        try:
            results = self.compile(every_count, {count: inputs(rows) for count, rows in chosen.items()}, shared)()
        except Exception as error:
            for count, plan in plans.items():
                error.add_note(f"{what}, {count} rows: {_described(plan)}")
            raise
        base = read(results[DISTINCT_ROWS])
        for count in (count for count in chosen if count != DISTINCT_ROWS):
            both = {rows: plans.get(rows, {}) for rows in (count, DISTINCT_ROWS)}
            for got, want in zip(read(results[count]), base, strict=True):
                self.identical(f"{what}, {count} rows against {DISTINCT_ROWS}", got, want[chosen[count]], both)
        return base
