"""Times jax_nvfp4 beside the floor and its peers, prints the tables, and saves them with the README's chart."""

import argparse
import dataclasses
import importlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from types import ModuleType
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # torch needs memory too

import jax
import report
from cells import SUITES, Cell, cells
from chart import draw
from method import Program
from report import Row
from with_jax import compile_program
from workloads import least_work

from jax_nvfp4._base import extension

TORCH_PEERS = ("humming", "cublas", "cudnn")
PEERS = (*TORCH_PEERS, "jax", "matmul")
Compiled = dict[tuple[Cell, str], Future[Callable[[], Program]]]


def _with_torch() -> ModuleType:
    """Imported on first use: torch takes seconds, and --report and some trials work without it."""
    return importlib.import_module("with_torch")


def compile_all(chosen: list[Cell]) -> Compiled:
    """All compiling comes first, so that the host is quiet while the clock runs. Small weights take the longest."""
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return {
            (cell, name): pool.submit(compile_program, cell, name)
            for cell in sorted(chosen, key=lambda cell: least_work(cell)[0])
            for name in ("ours", *cell.peers)
            if name not in TORCH_PEERS
        }


def measure(cell: Cell, compiled: Compiled, limits: dict[str, float]) -> Row:
    """Names each contender before it starts, so that a long wait shows whose it is."""
    size, operations = least_work(cell)
    times = {"floor": max(size / limits["bytes"], operations / limits["flops"])}
    _say(f"{cell}:")
    for name in ("ours", *cell.peers):
        _say(f" {name}")
        program = getattr(_with_torch(), name)(cell) if name in TORCH_PEERS else compiled.pop((cell, name)).result()()
        times[name] = program.microseconds()
        del program
        _say(f" {times[name]:.2f}")
    _say("\n")
    if times["ours"] < 0.8 * times["floor"]:
        raise RuntimeError(f"{cell} beat its floor ({times}), so XLA dropped or merged calls")
    return cell.fields() | {name: round(time, 2) for name, time in times.items()}


def _say(text: str) -> None:
    print(text, end="", file=sys.stderr, flush=True)


def save(results: dict[str, Any], path: Path) -> None:
    rows = ",\n".join(json.dumps(cell) for cell in results["cells"])
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps(results | {"cells": "CELLS"}).replace('"CELLS"', f"[\n{rows}\n]") + "\n")
    partial.replace(path)


def saved(path: Path) -> dict[str, Any] | None:
    """The results at `path`, if they are of this card."""
    results = json.loads(path.read_text()) if path.exists() else {}
    return results if results.get("card") == jax.devices()[0].device_kind else None


def choose(suites: list[str], peers: list[str]) -> list[Cell]:
    native = extension.load()
    gpu = native.gpu()

    def kernel_for(rows: int, n: int, k: int) -> str:
        return native.plan("nvfp4", "bfloat16", rows, n, k, gpu)["kernel"] if "switches" in suites else ""

    every = dict.fromkeys(cells(kernel_for))
    return [
        dataclasses.replace(cell, peers=tuple(peer for peer in cell.peers if peer in peers))
        for cell in every
        if cell.suite in suites
    ]


def _among(rows: list[Row], cell: Cell) -> Row | None:
    return next((row for row in rows if cell.fields().items() <= row.items() and row.keys() >= set(cell.peers)), None)


def measure_model() -> dict[str, Any]:
    """In a process of its own. An allocator that other suites have fragmented counts more bytes for the same arrays."""
    done = subprocess.run([sys.executable, Path(__file__).with_name("model.py")], stdout=subprocess.PIPE, check=False)
    if not done.stdout:  # a part that fails still leaves the others' figures
        done.check_returncode()
    return json.loads(done.stdout)


def update(path: Path, suites: list[str], peers: list[str], resume: bool) -> None:
    """Replaces the figures of `suites` one by one. Those of other suites stay, if they are of the same card.

    Until a suite is complete, its new cells are saved as "unfinished", where `resume` finds them.
    """
    card, limits = jax.devices()[0].device_kind, _with_torch().limits()
    results = saved(path) or {"card": card, "cells": []}
    results |= {
        "jax": jax.__version__,
        "read_tb_s": round(limits["bytes"] / 1e6, 2),
        "bf16_tflop_s": round(limits["flops"] / 1e6),
    }
    unfinished = results["unfinished"] = results.get("unfinished", []) if resume else []
    if "model" in suites:  # first, while this process holds little memory
        results["model"] = measure_model()
        save(results, path)
    chosen = choose(suites, peers)
    start = time.perf_counter()
    compiled = compile_all([cell for cell in chosen if not _among(unfinished, cell)])
    _say(f"compiling: {time.perf_counter() - start:.0f} s\n")
    for suite in (suite for suite in suites if suite in SUITES):
        start = time.perf_counter()
        own = [cell for cell in chosen if cell.suite == suite]
        for cell in own:
            if not _among(unfinished, cell):
                unfinished.append(measure(cell, compiled, limits))
                save(results, path)
        others = [row for row in results["cells"] if row["suite"] != suite]
        results["cells"] = others + [_among(unfinished, cell) for cell in own]
        unfinished[:] = [row for row in unfinished if row["suite"] != suite]
        save(results, path)
        _say(f"{suite}: {time.perf_counter() - start:.0f} s\n")


def trial(path: Path, chosen: list[Cell]) -> list[Row]:
    """Times part of a suite, and saves nothing. The floors are from the card's saved limits, where it has some."""
    if results := saved(path):
        limits = {"bytes": results["read_tb_s"] * 1e6, "flops": results["bf16_tflop_s"] * 1e6}
    else:
        limits = _with_torch().limits()
    compiled = compile_all(chosen)
    return [measure(cell, compiled, limits) for cell in chosen]


def narrow(chosen: list[Cell], formats: list[str] | None, rows: list[int] | None) -> list[Cell]:
    """The cells with those formats and row counts. None means any, and one that no cell has is an error."""
    for field, wanted in (("format", formats), ("rows", rows)):
        if wanted:
            present = sorted({getattr(cell, field) for cell in chosen})
            if absent := [value for value in wanted if value not in present]:
                raise ValueError(f"no chosen cell has {field} {absent[0]}; they have {', '.join(map(str, present))}")
            chosen = [cell for cell in chosen if getattr(cell, field) in wanted]
    return chosen


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suites", nargs="+", choices=(*SUITES, "model"), help="by default, all")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument("--formats", nargs="+", help="a trial: time only these formats, and save nothing")
    parser.add_argument("--rows", nargs="+", type=int, help="a trial: time only these row counts, and save nothing")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results")
    parser.add_argument("--resume", action="store_true", help="keep the cells of a suite that was interrupted")
    parser.add_argument("--report", action="store_true", help="redraw the saved results, and measure nothing")
    options = parser.parse_args(arguments)
    path, is_trial = options.out / "results.json", options.formats or options.rows
    if is_trial and (options.report or options.resume or "model" in (options.suites or ())):
        parser.error("--formats and --rows time cells and save nothing, so they take no --report, --resume or model")
    if not options.report and jax.default_backend() != "gpu":
        parser.error("JAX finds no GPU")

    suites = options.suites or [*SUITES, "model"]
    if is_trial:
        try:
            chosen = narrow(choose(suites, options.peers), options.formats, options.rows)
        except ValueError as error:
            parser.error(str(error))
        print(report.listing(trial(path, chosen)))
        return
    if not options.report:
        options.out.mkdir(parents=True, exist_ok=True)
        update(path, suites, options.peers, options.resume)
    results = json.loads(path.read_text())
    text = report.tables(results)
    print(text)
    (options.out / "README.md").write_text(text)
    draw(results, options.out / "nvfp4.png")


if __name__ == "__main__":
    main()
