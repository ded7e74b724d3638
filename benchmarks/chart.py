"""The README's charts."""

import math
from pathlib import Path
from typing import Any

from cells import NAMES


def draw(results: dict[str, Any], path: Path) -> None:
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
    series = {key: style for key, style in series.items() if any(key in row for row in rows)}
    figure = Figure(figsize=(12, 3.8), layout="constrained")
    for axes, count in zip(figure.subplots(1, 3, sharey=True), (1, 16, 64), strict=True):
        cells = [row for row in rows if row["rows"] == count]
        for i, (key, (label, colour)) in enumerate(series.items()):
            shares = [100 * cell["floor"] / cell.get(key, math.nan) for cell in cells]
            offset = 0.21 * (i - (len(series) - 1) / 2)
            axes.bar([j + offset for j in range(len(cells))], shares, 0.21, label=label, color=colour)
        axes.set_xticks(range(len(cells)), [NAMES[cell["n"], cell["k"]] for cell in cells], rotation=35, ha="right")
        axes.set(title=f"{count} row{'s' * (count > 1)}", ylim=(0, 100))
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("floor / time, % (higher is faster)")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    figure.suptitle(f"NVFP4 weights times bf16 activations, {results['card']}")
    figure.savefig(path, dpi=110)


def draw_steps(results: dict[str, Any], path: Path) -> None:
    """The share of the card's bandwidth that each model's decode step uses, by its number of sequences."""
    from matplotlib.figure import Figure

    dense = results["model"]
    models = {"qwen3-8b": {count: (dense["read_gb"][count], ms) for count, ms in dense["step_ms"].items()}}
    for name, steps in results["expert-steps"]["models"].items():
        models[name] = {count: (step["read_gb"], step["step_ms"]) for count, step in steps.items()}
    figure = Figure(figsize=(12, 3.4), layout="constrained")
    axes = figure.subplots()
    for i, (count, colour) in enumerate(zip(dense["step_ms"], ("#1f6fd0", "#6ea6e6", "#b9d4f3"), strict=True)):
        steps = [own[count] for own in models.values()]
        shares = [100 * gb / ms / results["read_tb_s"] for gb, ms in steps]
        label = f"{count} sequence{'s' * (count != '1')}"
        bars = axes.bar([j + 0.27 * (i - 1) for j in range(len(steps))], shares, 0.27, label=label, color=colour)
        axes.bar_label(bars, [f"{ms:.2f} ms" for _, ms in steps], fontsize=8)
    axes.set_xticks(range(len(models)), list(models))
    axes.set(ylabel="share of bandwidth, %", ylim=(0, 100))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    figure.suptitle(f"A decode step with 1,024 tokens of context, {results['card']}")
    figure.savefig(path, dpi=110)
