"""Results as Markdown tables."""

import itertools
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from cells import LONG_HEADS, MLP_TOKENS, MLPS, MOST_ROWS, NAMES, PORTABLE, PREFILL_ROWS, ROWS

Row = dict[str, Any]


def _table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """Leaves out a column that is all blank, such as that of a peer which was not measured."""

    def text(value: object) -> str:
        return f"{value:.2f}" if isinstance(value, float) else str(value)

    filled = [i for i in range(len(header)) if any(row[i] != "" for row in rows)]
    lines = [header, ["---"] * len(header), *rows] if rows else []
    return "\n".join("| " + " | ".join(text(line[i]) for i in filled) + " |" for line in lines)


def _shape(row: Row) -> str:
    return f"{NAMES.get((row['n'], row['k']), '')} {row['n']} x {row['k']}".strip()


def _figures(row: Row, *contenders: str) -> list[float | str]:
    """Their times, with a blank for one that was not measured."""
    return [row.get(name, "") for name in contenders]


def _ratio(time: float | None, other: float | None) -> float | str:
    return time / other if time and other else ""


def _by_weight(rows: list[Row]) -> Iterator[tuple[Row, dict[tuple[int, str], float]]]:
    """Each weight's first cell, and our times by (rows, dtype)."""
    for _, group in itertools.groupby(rows, lambda row: (row["format"], row["n"], row["k"])):
        cells = list(group)
        yield cells[0], {(cell["rows"], cell["dtype"]): cell["ours"] for cell in cells}


def _beside_the_floor(rows: list[Row]) -> str:
    """A line for each weight, and a column for each number of rows of bf16."""
    counts = sorted({row["rows"] for row in rows})
    lines = [
        [first["format"], _shape(first), first["floor"], *(times.get((count, "bfloat16"), "") for count in counts)]
        for first, times in _by_weight(rows)
    ]
    return _table(["Format", "N x K", "Floor", *map(str, counts)], lines)


def _speedups(rows: list[Row], peer: str, count: int) -> list[float]:
    return [row[peer] / row["ours"] for row in rows if row["rows"] == count and peer in row]


def _has(rows: list[Row], peer: str) -> bool:
    return all(peer in row for row in rows)


def _against_humming(rows: list[Row], counts: Sequence[int], peer: str = "humming") -> Iterator[str]:
    if _has(rows, peer):
        speedups = {count: _speedups(rows, peer, count) for count in counts}
        yield _table(
            ["Rows", "Humming's time over ours, geometric mean", "Worst shape"],
            [[count, statistics.geometric_mean(own), min(own)] for count, own in speedups.items()],
        )


def _nvfp4(rows: list[Row]) -> Iterator[str]:
    yield "## NVFP4"
    yield from _against_humming(rows, ROWS)
    yield _table(
        ["N x K", "Rows", "Floor", "Ours", "Humming", "cuBLAS bf16", "Plain JAX"],
        [[_shape(row), row["rows"], *_figures(row, "floor", "ours", "humming", "cublas", "jax")] for row in rows],
    )


def _gguf(rows: list[Row]) -> Iterator[str]:
    nvfp4 = {(row["n"], row["k"]): row["ours"] for row in rows if row["format"] == "nvfp4"}
    rows = [row for row in rows if row["format"] != "nvfp4"]
    yield "## GGUF"
    yield _beside_the_floor(rows)
    lines = []
    for first, times in _by_weight(rows):
        float32 = [times[count, "float32"] / times[count, "bfloat16"] for count in (1, 8)]
        peer = nvfp4[first["n"], first["k"]] if first["format"] == "Q4_K" else None
        lines.append([first["format"], _shape(first), *float32, _ratio(times[64, "bfloat16"], peer)])
    yield _table(["Format", "N x K", "Float32 over bf16, 1 row", "8 rows", "Over NVFP4, 64 rows"], lines)


def _sixteen_bit(rows: list[Row]) -> Iterator[str]:
    yield "## 16-bit weights"
    yield "With bf16 activations, for which f16 weights take two terms. cuBLAS has bf16 weights throughout."
    if _has(rows, "cublas"):
        lines = []
        for format in ("bf16", "f16"):
            own = [row for row in rows if row["format"] == format]
            lines.append([format, *(statistics.geometric_mean(_speedups(own, "cublas", count)) for count in ROWS)])
        yield _table(["cuBLAS's time over ours, geometric mean", *map(str, ROWS)], lines)
    yield _beside_the_floor(rows)


def _prefill(rows: list[Row]) -> Iterator[str]:
    yield "## Prefill"
    nvfp4 = [row for row in rows if row["format"] == "nvfp4"]
    yield from _against_humming(nvfp4, PREFILL_ROWS)
    times = {(row["format"], row["n"], row["k"], row["rows"]): row["ours"] for row in rows}
    lines = []
    for row in nvfp4:
        others = [times.get((format, row["n"], row["k"], row["rows"])) for format in ("Q4_K", "Q6_K")]
        figures = _figures(row, "floor", "ours", "humming", "cublas")
        lines.append([_shape(row), row["rows"], *figures, *(_ratio(time, row["ours"]) for time in others)])
    yield _table(["N x K", "Rows", "Floor", "NVFP4", "Humming", "cuBLAS bf16", "Q4_K over NVFP4", "Q6_K"], lines)


def _switches(rows: list[Row]) -> Iterator[str]:
    yield "## One more row"
    yield f"At full tiles, and wherever NVFP4 changes kernel up to {MOST_ROWS:,} rows."
    lines = []
    for first, times in _by_weight(rows):
        steps = [
            f"{count}: {times[count + 1, dtype] / time:.2f}"
            for (count, dtype), time in times.items()
            if (count + 1, dtype) in times
        ]
        lines.append([_shape(first), ", ".join(steps)])
    yield _table(["N x K", "Rows: the time of one more over theirs"], lines)


def _experts(rows: list[Row]) -> Iterator[str]:
    yield "## A mixture of experts"
    yield (
        "The whole MLP, from each token's ids and gates, with NVFP4 weights and uniformly random routing. A row is a "
        "token. Our time includes sorting them by expert, and Humming's does not."
    )
    yield from _against_humming(rows, MLP_TOKENS)
    lines = []
    for row in rows:
        name = NAMES[row["n"], row["k"]]
        lines.append([name, ", ".join(map(str, MLPS[name])), *_figures(row, "rows", "floor", "ours", "humming")])
    yield _table(["Model", "Experts, top-k, hidden, width", "Rows", "Floor", "Ours", "Humming"], lines)


def _gemv(rows: list[Row]) -> Iterator[str]:
    yield "## NVFP4 x NVFP4 GEMV"
    for layout in ("plain", "swizzled"):
        mean = statistics.geometric_mean(row["floor"] / row["ours"] for row in rows if row["format"] == layout)
        yield f"Floor over time with {layout} scales, geometric mean: {mean:.2f}."
    yield _table(
        ["M, K, L", "Scales", "Floor", "Ours", "Plain JAX"],
        [[f"{row['n']}, {row['k']}, {row['rows']}", *_figures(row, "format", "floor", "ours", "jax")] for row in rows],
    )


def _qkv(rows: list[Row]) -> Iterator[str]:
    yield "## Fused QKV"
    yield "K = 4096, with 32 Q and 8 KV heads of 128, both norms, RoPE and an FP8 cache. cuBLAS does the product alone."
    lines = []
    for row in (row for row in rows if row["format"] == "f16"):
        ratios = [_ratio(row["ours"], row.get(peer)) for peer in ("cublas", "jax")]
        lines.append([*_figures(row, "rows", "floor", "ours", "cublas", "jax"), *ratios])
    yield _table(["Rows", "Floor", "Ours, f16", "cuBLAS", "Plain JAX", "Ours over cuBLAS", "Over plain JAX"], lines)
    lines = [
        [*_figures(row, "rows", "ours", "matmul"), row["ours"] - row["matmul"] if "matmul" in row else ""]
        for row in rows
        if row["format"] == "nvfp4"
    ]
    yield _table(["Rows", "Ours, NVFP4", "Our `matmul`", "Difference"], lines)


def _attention(rows: list[Row]) -> Iterator[str]:
    yield "## Paged attention"
    yield (
        "32 Q and 8 KV heads of 128. Ours reads an FP8 cache in shuffled pages of 16, and cuDNN a dense bf16 one. "
        "[The manual](../../docs/performance.md#attentions-peers) has more peers."
    )
    columns = {"n": "Sequences", "k": "Context", "rows": "Queries", "floor": "Floor", "ours": "Ours"}
    yield _table([*columns.values(), "cuDNN"], [_figures(row, *columns, "cudnn") for row in rows if "layer" not in row])
    if long := [row for row in rows if "layer" in row]:
        lines = [
            [row["layer"], "{}/{} x {}".format(*LONG_HEADS[row["layer"]]), *_figures(row, "format", *columns)]
            for row in long
        ]
        yield _table(["Layer", "Q/KV heads", "Cache", *columns.values()], lines)


def _delta(rows: list[Row]) -> Iterator[str]:
    yield "## The gated delta rule"
    yield (
        "16 key and 32 value heads of 128, with float32 states. Our time includes the convolution, the gates and the "
        "gated norm, and that of flash-linear-attention (FLA) does not. Its two kernels give different bits."
    )
    columns = {"n": "Sequences", "rows": "Tokens", "floor": "Floor", "ours": "Ours"}
    columns |= {"fla_recurrent": "FLA, recurrent", "fla_chunked": "FLA, chunked"}
    yield _table(list(columns.values()), [_figures(row, *columns) for row in rows])


def _quantize(rows: list[Row]) -> Iterator[str]:
    yield "## Quantizing a bf16 matrix"
    yield _table(["N x K", "Method", "Milliseconds"], [[_shape(row), row["format"], row["ours"] / 1e3] for row in rows])


def _portable(rows: list[Row]) -> Iterator[str]:
    yield "## The portable kernels"
    yield "A build for `90`, with NVFP4 weights. Humming has its `mma.sync` kernels and its tuning for sm_80."
    nvfp4, counts = [row for row in rows if row["format"] == "nvfp4"], (*ROWS, *PREFILL_ROWS)
    yield from _against_humming(nvfp4, counts, "humming_mma")
    if _has(nvfp4, "ours_99kb"):
        slowdowns = {count: _speedups(nvfp4, "ours_99kb", count) for count in counts}
        yield _table(
            ["Rows", "Our time with 99 KB of shared memory over that with all, geometric mean", "Worst shape"],
            [[count, statistics.geometric_mean(own), max(own)] for count, own in slowdowns.items()],
        )
    times = {(row["format"], row["n"], row["k"]): row["ours"] for row in rows if row["rows"] == 2048}
    lines = []
    for row in (row for row in nvfp4 if row["rows"] == 2048):
        others = [times[format, row["n"], row["k"]] for format in ("Q4_K", "bf16")]
        lines.append([_shape(row), row["ours"], *others, *(time / row["ours"] for time in others)])
    yield _table(["N x K, at 2,048 rows", "NVFP4", "Q4_K", "bf16", "Q4_K over NVFP4", "bf16 over NVFP4"], lines)
    yield _table(
        ["N x K", "Rows", "Floor", "Ours", "With 99 KB", "Humming"],
        [[_shape(row), *_figures(row, "rows", "floor", "ours", "ours_99kb", "humming_mma")] for row in nvfp4],
    )


def _model(figures: dict[str, Any]) -> Iterator[str]:
    yield "## A model of Qwen3-8B's shape"
    yield (
        "Wall-clock milliseconds, with NVFP4 weights (the head too), an FP8 cache, 1,024 tokens of context and greedy "
        "sampling."
    )
    if figures["errors"]:
        yield f"**These parts failed:** {figures['errors']}"
        return
    plain = figures["bf16"]
    times = [[f"A step of {count}", ours, plain["step_ms"][count]] for count, ours in figures["step_ms"].items()]
    times.append(["Prefill of 1,024 tokens, and one step", figures["prefill_ms"], plain["prefill_ms"]])
    yield _table(["", "Ours", "Plain bf16 JAX"], times)
    others = [
        ["Seconds to load", figures["load_s"]],
        ["Seconds to compile a step", figures["compile_s"]],
        ["Memory in decode over weights and cache, at most", max(figures["memory_ratio"].values())],
    ]
    yield _table(["", "Ours"], others)
    yield "A step's microseconds under the profiler. Kernels overlap, so each has the time since the last one ended."
    yield "The resident kernel's time is shared out among its stages, whose products go by N x K."
    profiles = figures["kernel_us"]
    names = dict.fromkeys(name for profile in profiles.values() for name in profile)
    yield _table(
        ["Sequences", *profiles], [[name, *(profile.get(name, "") for profile in profiles.values())] for name in names]
    )


def _engine(figures: dict[str, Any]) -> Iterator[str]:
    yield "## The engine"
    yield (
        "Qwen3-8B's shape in NVFP4, with an FP8 cache. The rollouts are 8 samples each of 32 prompts of 512 tokens, "
        "with 250 new tokens on average, prefill included. The steps have 1,024 tokens of context."
    )
    rows = [
        ["Rollouts, tokens a second", figures["rollout_tokens_per_s"]],
        ["A step of 64 with top-p, over a greedy one", figures["top_p_over_greedy"]],
        ["A step of 4 sequences, over a step of 1", figures["4_over_1"]],
        ["A step of 33, over one of 32", figures["33_over_32"]],
        ["A step of one sequence that checks 3 drafts, over a plain one", figures["drafts_over_plain"]],
        ["Seconds for a prompt of 32,000 tokens", figures["long_prompt_s"]],
    ]
    yield _table(["", "Ours"], rows)


def _training(figures: dict[str, Any]) -> Iterator[str]:
    yield "## Training"
    yield "Milliseconds at Qwen3-8B's shape in NVFP4. Adapters have rank 16, and are on every linear of the layers."
    rows = [
        ["The adapters' gradient on 4,096 tokens", "lora_step_ms", "Their prefill", "prefill_ms"],
        ["Attention forward and backward at 4,096", "attention_ms", "cuDNN's, through JAX", "cudnn_attention_ms"],
        ["A decode step of 64 with adapters", "adapted_step_ms", "Without", "step_ms"],
    ]
    yield _table(
        ["", "Ours", "Beside it", "", "Ratio"],
        [[name, figures[own], peer, figures[other], figures[own] / figures[other]] for name, own, peer, other in rows],
    )
    yield f'Updating every weight from bfloat16, with `"absmax"`, takes {figures["update_s"]:.2f} s.'


def _expert_steps(figures: dict[str, Any]) -> Iterator[str]:
    yield "## Models with experts"
    yield (
        "A decode step's wall-clock milliseconds, with random weights, 1,024 tokens of context and greedy sampling. "
        "Qwen3-30B-A3B is NVFP4 but for its routers, with an FP8 cache. gpt-oss-20b has MXFP4 experts, and all else in "
        "bf16. Gemma-4-26B-A4B and Qwen3.6-35B-A3B have the formats of NVIDIA's checkpoints, with an FP8 cache. "
        "The floor counts each expert that a layer's tokens chose once, and a recurrent state's reading and writing."
    )
    if figures["errors"]:
        yield f"**These failed:** {figures['errors']}"
    columns = {"floor_ms": "Floor", "step_ms": "Ours", "distinct_experts": "Distinct experts in a layer"}
    columns["distinct_if_uniform"] = "With uniform routing"
    models = figures["models"].items()
    lines = [[name, count, *_figures(own, *columns)] for name, steps in models for count, own in steps.items()]
    yield _table(["Model", "Sequences", *columns.values()], lines)


def _expert_load(figures: dict[str, Any]) -> Iterator[str]:
    yield "## Loading a checkpoint of Qwen3-30B-A3B's size"
    yield "In ModelOpt's layout, from the system's page cache."
    columns = {
        "tensors": "Tensors",
        "model_gb": "GB",
        "load_s": "Seconds",
        "peak_ratio": "Peak memory over the model's",
    }
    yield _table(list(columns.values()), [_figures(figures, *columns)])


MODEL_SECTIONS = {
    "model": _model,
    "engine": _engine,
    "training": _training,
    "expert-steps": _expert_steps,
    "expert-load": _expert_load,
}
SECTIONS = {
    "nvfp4": _nvfp4,
    "odd": lambda rows: ["## NVFP4 in odd shapes", _beside_the_floor(rows)],
    "gguf": _gguf,
    "other": lambda rows: ["## Other formats", _beside_the_floor(rows)],
    "16-bit": _sixteen_bit,
    "prefill": _prefill,
    "switches": _switches,
    "experts": _experts,
    "gemv": _gemv,
    "qkv": _qkv,
    "attention": _attention,
    "delta": _delta,
    "quantize": _quantize,
    PORTABLE: _portable,
}


def tables(results: dict[str, Any]) -> str:
    """One card's part of the page of results, from whole suites."""
    parts = [
        f"# {results['card']}",
        f"Written by `benchmarks/run.py`, with jax {results['jax']}. In its last run the card read "
        f"{results['read_tb_s']} TB/s and did {results['bf16_tflop_s']} bf16 TFLOP/s.\nSuites may come from different "
        "runs, and each has the floors and the peers of its own.\nTimes are microseconds per call; a number in a "
        "heading is a row count. [The method](../../docs/performance.md).",
    ]
    for suite, section in SECTIONS.items():
        if rows := [row for row in results["cells"] if row["suite"] == suite]:
            parts += section(rows)
    for suite, section in MODEL_SECTIONS.items():
        if suite in results:
            parts += section(results[suite])
    return "\n\n".join(parts) + "\n"


def in_order(cards: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The cards that have any figures. The first is the chart's: it has the most of the NVFP4 suite and its peers."""

    def fullness(results: dict[str, Any]) -> tuple[int, int]:
        return sum(len(row) for row in results["cells"] if row["suite"] == "nvfp4"), len(results["cells"])

    measured = (results for results in cards if results["cells"] or MODEL_SECTIONS.keys() & results.keys())
    return sorted(measured, key=fullness, reverse=True)


def page(cards: list[dict[str, Any]]) -> str:
    return "\n".join(map(tables, in_order(cards)))


def listing(rows: list[Row]) -> str:
    """One table of any cells, with a line for each."""
    keys = list(dict.fromkeys(key for row in rows for key in row))
    return _table(keys, [_figures(row, *keys) for row in rows])
