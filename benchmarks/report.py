"""Results as Markdown tables, each figure beside its target, and as a chart."""

import itertools
import math
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from cells import ROWS, SHAPES

Row = dict[str, Any]
LAUNCH = 3.5  # microseconds that a bound allows beyond streaming
NAMES = {shape: name for name, shape in SHAPES.items()}


def _table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    def text(value: object) -> str:
        return f"{value:.1f}" if isinstance(value, float) else str(value)

    return "\n".join("| " + " | ".join(map(text, row)) + " |" for row in [header, ["---"] * len(header), *rows])


def _shape(row: Row) -> str:
    return f"{NAMES.get((row['n'], row['k']), '')} {row['n']} x {row['k']}".strip()


def _mark(value: float, met: bool) -> str:
    return f"{value:.2f}" if met else f"**{value:.2f} (missed)**"


def _by_weight(rows: list[Row]) -> Iterator[tuple[Row, dict[tuple[int, str], float]]]:
    """Each weight's first cell, and our times by (rows, dtype)."""
    for _, group in itertools.groupby(rows, lambda row: (row["format"], row["n"], row["k"])):
        cells = list(group)
        yield cells[0], {(cell["rows"], cell["dtype"]): cell["ours"] for cell in cells}


def _speedups(rows: list[Row], peer: str, count: int) -> list[float]:
    return [row[peer] / row["ours"] for row in rows if row["rows"] == count and peer in row]


def _bounded(rows: list[Row], share: float, counts: Sequence[int]) -> str:
    lines = []
    for first, times in _by_weight(rows):
        bound = first["floor"] / share + LAUNCH
        marks = [_mark(times[count, "bfloat16"], times[count, "bfloat16"] <= bound) for count in counts]
        lines.append([first["format"], _shape(first), first["floor"], f"{bound:.2f}", *marks])
    return _table(["Format", "N x K", "Floor", f"Floor/{share} + {LAUNCH}", *map(str, counts)], lines)


def _nvfp4(rows: list[Row], h200: bool) -> Iterator[str]:
    yield "## NVFP4"
    if "humming" in rows[0]:
        lines = []
        for count in ROWS:
            target = (1.55 if h200 else 1.35) if count <= 16 else (1.3 if h200 else 1.2)
            ratios = _speedups(rows, "humming", count)
            mean = statistics.geometric_mean(ratios)
            lines.append([count, _mark(mean, mean >= target), str(target), _mark(min(ratios), min(ratios) >= 0.95)])
        yield _table(["Rows", "Humming's time over ours, geometric mean", "Target", "Worst shape (target 0.95)"], lines)
    columns = {
        "floor": "Floor",
        "ours": "Ours",
        "humming": "Humming",
        "cublas": "cuBLAS bf16",
        "jax": "Plain JAX",
    }
    yield _table(
        ["N x K", "Rows", *columns.values()],
        [[_shape(row), row["rows"], *(row.get(key, "") for key in columns)] for row in rows],
    )


def _gguf(rows: list[Row], h200: bool) -> Iterator[str]:
    nvfp4 = {(row["n"], row["k"]): row["ours"] for row in rows if row["format"] == "nvfp4"}
    rows = [row for row in rows if row["format"] != "nvfp4"]
    yield "## GGUF"
    yield _bounded(rows, 0.65 if h200 else 0.8, (1, 4, 8, 16))
    lines = []
    for first, times in _by_weight(rows):
        wide = times[64, "bfloat16"]
        ratios = [(times[8, "bfloat16"] / times[1, "bfloat16"], 1.1)]
        ratios += [(times[count, "float32"] / times[count, "bfloat16"], 1.5) for count in (1, 8)]
        ratios += [(wide / nvfp4[first["n"], first["k"]], 1.4)] if first["format"] == "Q4_K" else []
        marks = [_mark(ratio, ratio <= target) for ratio, target in ratios]
        lines.append([first["format"], _shape(first), *marks[:3], wide, "".join(marks[3:])])
    header = [
        "8 rows over 1 (target 1.1)",
        "Float32 over bf16, 1 row (1.5)",
        "8 rows (1.5)",
        "64 rows",
        "Over NVFP4 (1.4)",
    ]
    yield _table(["Format", "N x K", *header], lines)


def _sixteen_bit(rows: list[Row]) -> Iterator[str]:
    yield "## 16-bit weights"
    if "cublas" in rows[0]:
        lines = []
        for format in ("bf16", "f16"):
            own = [row for row in rows if row["format"] == format]
            means = [statistics.geometric_mean(_speedups(own, "cublas", count)) for count in ROWS]
            lines.append([format, *(_mark(mean, mean >= 1) for mean in means)])
        yield _table(["cuBLAS's time over ours, geometric mean (target 1)", *map(str, ROWS)], lines)
    lines = [[first["format"], _shape(first), first["floor"], *times.values()] for first, times in _by_weight(rows)]
    yield _table(["Format", "N x K", "Floor", *map(str, ROWS)], lines)


def tables(results: dict[str, Any]) -> str:
    h200 = "H200" in results["card"]
    suites: dict[str, list[Row]] = {}
    for row in results["cells"]:
        suites.setdefault(row["suite"], []).append(row)
    parts = [
        f"# {results['card']}",
        f"Written by `benchmarks/run.py`, with jax {results['jax']}. The card read {results['read_tb_s']} TB/s and "
        f"did {results['bf16_tflop_s']} bf16 TFLOP/s.\nTimes are microseconds per call; a number in a heading is a "
        "row count. [The method](../../docs/performance.md).",
    ]
    if "nvfp4" in suites:
        parts += _nvfp4(suites["nvfp4"], h200)
    if few := suites.get("nvfp4", []) + suites.get("odd", []):
        parts += ["## NVFP4 against the floor", _bounded(few, 0.75, (1, 8))]
    if "gguf" in suites:
        parts += _gguf(suites["gguf"], h200)
    if "other" in suites:
        parts += ["## Other formats", _bounded(suites["other"], 0.55, (1, 16))]
    if "16-bit" in suites:
        parts += _sixteen_bit(suites["16-bit"])
    return "\n\n".join(parts) + "\n"


def chart(results: dict[str, Any], path: Path) -> None:
    """Each contender's speed as a share of the floor's, at 1, 16 and 64 rows."""
    from matplotlib.figure import Figure

    rows = [row for row in results["cells"] if row["suite"] == "nvfp4"]
    if not rows:
        return
    series = {
        "ours": ("jax_nvfp4", "#1f6fd0"),
        "humming": ("Humming", "#e08a1e"),
        "cublas": ("cuBLAS bf16", "#777777"),
        "jax": ("plain JAX", "#c4c4c4"),
    }
    figure = Figure(figsize=(12, 3.8), layout="constrained")
    for axes, count in zip(figure.subplots(1, 3, sharey=True), (1, 16, 64), strict=True):
        cells = [row for row in rows if row["rows"] == count]
        for i, (key, (label, colour)) in enumerate(series.items()):
            shares = [100 * cell["floor"] / cell.get(key, math.nan) for cell in cells]
            axes.bar([j + 0.21 * (i - 1.5) for j in range(len(cells))], shares, 0.21, label=label, color=colour)
        axes.set_xticks(range(len(cells)), [NAMES[cell["n"], cell["k"]] for cell in cells], rotation=35, ha="right")
        axes.set(title=f"{count} row{'s' * (count > 1)}", ylim=(0, 100))
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("floor / time, % (higher is faster)")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    figure.suptitle(f"NVFP4 weights times bf16 activations, {results['card']}")
    figure.savefig(path, dpi=110)
