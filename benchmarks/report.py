"""Results as Markdown tables, each figure beside its target."""

import itertools
import math
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from cells import MOST_ROWS, PREFILL_ROWS, ROWS, SHAPES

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
    yield "With bf16 activations, for which f16 weights take two terms. cuBLAS has bf16 weights throughout."
    if "cublas" in rows[0]:
        lines = []
        for format in ("bf16", "f16"):
            own = [row for row in rows if row["format"] == format]
            means = [statistics.geometric_mean(_speedups(own, "cublas", count)) for count in ROWS]
            lines.append([format, *(_mark(mean, mean >= 1) for mean in means)])
        yield _table(["cuBLAS's time over ours, geometric mean (target 1)", *map(str, ROWS)], lines)
    lines = [[first["format"], _shape(first), first["floor"], *times.values()] for first, times in _by_weight(rows)]
    yield _table(["Format", "N x K", "Floor", *map(str, ROWS)], lines)


def _ratio(row: Row, peer: str, most: float | None) -> str:
    """Our time over a peer's, beside its limit."""
    if peer not in row:
        return ""
    ratio = row["ours"] / row[peer]
    return f"{ratio:.2f}" if most is None else f"{_mark(ratio, ratio <= most)} (target {most})"


def _prefill(rows: list[Row]) -> Iterator[str]:
    yield "## Prefill"
    nvfp4 = [row for row in rows if row["format"] == "nvfp4"]
    if "humming" in nvfp4[0]:
        ratios = {count: _speedups(nvfp4, "humming", count) for count in PREFILL_ROWS}
        means = {count: statistics.geometric_mean(own) for count, own in ratios.items()}
        yield _table(
            ["Rows", "Humming's time over ours, geometric mean (target 1)", "Worst shape (target 0.8)"],
            [
                [count, _mark(means[count], means[count] >= 1), _mark(min(own), min(own) >= 0.8)]
                for count, own in ratios.items()
            ],
        )
    times = {(row["format"], row["n"], row["k"], row["rows"]): row["ours"] for row in rows}
    lines = []
    for row in nvfp4:
        others = [times.get((format, row["n"], row["k"], row["rows"]), 0) / row["ours"] for format in ("Q4_K", "Q6_K")]
        figures = [row.get(key, "") for key in ("floor", "ours", "humming", "cublas")]
        lines.append(
            [_shape(row), row["rows"], *figures, *(_mark(ratio, ratio <= 1.3) if ratio else "" for ratio in others)]
        )
    yield _table(
        ["N x K", "Rows", "Floor", "NVFP4", "Humming", "cuBLAS bf16", "Q4_K over NVFP4 (target 1.3)", "Q6_K (1.3)"],
        lines,
    )


def _switches(rows: list[Row]) -> Iterator[str]:
    yield "## One more row"
    yield f"At full tiles, and wherever NVFP4 changes kernel up to {MOST_ROWS:,} rows. The target is 0.95 to 1.5."
    lines = []
    for first, times in _by_weight(rows):
        steps = {
            count: times[count + 1, dtype] / time
            for (count, dtype), time in times.items()
            if (count + 1, dtype) in times
        }
        lines.append(
            [_shape(first), ", ".join(f"{count}: {_mark(step, 0.95 <= step <= 1.5)}" for count, step in steps.items())]
        )
    yield _table(["N x K", "Rows: the time of one more over theirs"], lines)


def _gemv(rows: list[Row], h200: bool) -> Iterator[str]:
    yield "## NVFP4 x NVFP4 GEMV"
    target = 0.62 if h200 else 0.75
    for layout in ("plain", "swizzled"):
        mean = statistics.geometric_mean(row["floor"] / row["ours"] for row in rows if row["format"] == layout)
        yield f"Floor over time with {layout} scales, geometric mean: {_mark(mean, mean >= target)} (target {target})."
    yield _table(
        ["M, K, L", "Scales", "Floor", "Ours", "Plain JAX"],
        [
            [f"{row['n']}, {row['k']}, {row['rows']}", row["format"], row["floor"], row["ours"], row.get("jax", "")]
            for row in rows
        ],
    )


def _qkv(rows: list[Row]) -> Iterator[str]:
    yield "## Fused QKV"
    yield "K = 4096, with 32 Q and 8 KV heads of 128, both norms, RoPE and an FP8 cache. cuBLAS does the product alone."
    lines = []
    for row in (row for row in rows if row["format"] == "f16"):
        count = row["rows"]
        ratios = (
            _ratio(row, "cublas", 1 if count <= 64 else 1.2 if count == 4096 else None),
            _ratio(row, "jax", 1 if count > 64 else None),
        )
        lines.append([count, *(row.get(key, "") for key in ("floor", "ours", "cublas", "jax")), *ratios])
    yield _table(["Rows", "Floor", "Ours, f16", "cuBLAS", "Plain JAX", "Ours over cuBLAS", "Over plain JAX"], lines)
    extra = [(row, row["ours"] - row["matmul"]) for row in rows if "matmul" in row]
    yield _table(
        ["Rows", "Ours, NVFP4", "Our `matmul`", "Difference (target 2)"],
        [[row["rows"], row["ours"], row["matmul"], _mark(more, more <= 2)] for row, more in extra],
    )


def _attention(rows: list[Row]) -> Iterator[str]:
    yield "## Paged attention"
    yield "32 Q and 8 KV heads of 128. Ours reads an FP8 cache in shuffled pages of 16, and cuDNN a dense bf16 one."
    lines = []
    for row in rows:
        if row["rows"] > 1:
            target, most = "3 times cuDNN", 3 * row.get("cudnn", math.inf)
        elif share := {(64, 1024): 0.7, (1, 32768): 0.55}.get((row["n"], row["k"])):
            target, most = f"floor/{share}", row["floor"] / share
        else:
            target, most = "", 8
        ours = _mark(row["ours"], row["ours"] <= most)
        lines.append(
            [row["n"], row["k"], row["rows"], row["floor"], ours, f"{most:.1f} {target}".strip(), row.get("cudnn", "")]
        )
    yield _table(["Sequences", "Context", "Queries", "Floor", "Ours", "Target", "cuDNN"], lines)


def _quantize(rows: list[Row]) -> Iterator[str]:
    yield "## Quantizing a bf16 matrix"
    targets = {"absmax": 5, "search": 25}
    times = [(row, row["ours"] / 1e3, targets[row["format"]]) for row in rows]
    yield _table(
        ["N x K", "Method", "Milliseconds", "Target"],
        [[_shape(row), row["format"], _mark(time, time <= most), most] for row, time, most in times],
    )


def _model(figures: dict[str, Any], h200: bool) -> Iterator[str]:
    yield "## A model of Qwen3-8B's shape"
    yield "Wall-clock milliseconds, with NVFP4 weights, an FP8 cache, 1,024 tokens of context and greedy sampling."
    if figures["errors"]:
        yield f"**These parts failed:** {figures['errors']}"
        return
    steps = {"1": 1.95, "8": 2.3, "64": 5.0} if h200 else {"1": 2.3, "8": 2.7, "64": 5.8}
    plain = figures["bf16"]
    times = [
        (f"A step of {count}", figures["step_ms"][count], most, plain["step_ms"][count])
        for count, most in steps.items()
    ]
    times.append(("Prefill of 1,024 tokens, and one step", figures["prefill_ms"], 45, plain["prefill_ms"]))
    yield _table(
        ["", "Ours", "Target", "Plain bf16 JAX"],
        [[name, _mark(ours, ours <= most), str(most), f"{peer:.2f}"] for name, ours, most, peer in times],
    )
    others = [
        ("Seconds to load", figures["load_s"], 30),
        ("Seconds to compile a step", figures["compile_s"], 60),
        ("Memory in decode over weights and cache, at most", max(figures["memory_ratio"].values()), 1.1),
    ]
    yield _table(["", "Ours", "Target"], [[name, _mark(ours, ours <= most), str(most)] for name, ours, most in others])
    yield "A step's microseconds under the profiler. Kernels overlap, so each has the time since the last one ended."
    profiles = figures["kernel_us"]
    names = dict.fromkeys(name for profile in profiles.values() for name in profile)
    yield _table(
        ["Sequences", *profiles], [[name, *(profile.get(name, "") for profile in profiles.values())] for name in names]
    )


def tables(results: dict[str, Any]) -> str:
    h200 = "H200" in results["card"]
    suites: dict[str, list[Row]] = {}
    for row in results["cells"]:
        suites.setdefault(row["suite"], []).append(row)
    parts = [
        f"# {results['card']}",
        f"Written by `benchmarks/run.py`, with jax {results['jax']}. In its last run the card read "
        f"{results['read_tb_s']} TB/s and did {results['bf16_tflop_s']} bf16 TFLOP/s.\nSuites may come from different "
        "runs, and each has the floors and the peers of its own.\nTimes are microseconds per call; a number in a "
        "heading is a row count. [The method](../../docs/performance.md).",
    ]
    if "nvfp4" in suites:
        parts += _nvfp4(suites["nvfp4"], h200)
    if few := suites.get("nvfp4", []) + suites.get("odd", []):
        parts += ["## NVFP4 against the floor", _bounded(few, 0.75, (1, 8))]
    if "gguf" in suites:
        parts += _gguf(suites["gguf"], h200)
    if "other" in suites:
        parts += ["## Other formats", _bounded(suites["other"], 0.55, (1, 16))]
    sections = {
        "16-bit": _sixteen_bit,
        "prefill": _prefill,
        "switches": _switches,
        "gemv": lambda rows: _gemv(rows, h200),
        "qkv": _qkv,
        "attention": _attention,
        "quantize": _quantize,
    }
    for suite, section in sections.items():
        parts += section(suites[suite]) if suite in suites else []
    if "model" in results:
        parts += _model(results["model"], h200)
    return "\n\n".join(parts) + "\n"
