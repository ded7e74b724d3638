"""Times jax_nvfp4 beside the floor and its peers, prints the tables, and saves them with the README's charts."""

import argparse
import contextlib
import dataclasses
import importlib
import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from types import ModuleType
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # torch needs memory too

import jax
import report
import with_jax
from cells import MLP_TOKENS, PORTABLE, SUITES, Cell, cells
from chart import draw, draw_steps
from method import Program
from report import Row
from with_jax import compile_program, forget_lowerings
from workloads import least_work

from jax_nvfp4._base import extension, gpus

HUMMINGS = ("humming", "humming_mma")
TORCH_PEERS = (*HUMMINGS, "cublas", "cudnn", "fla_recurrent", "fla_chunked")
PEERS = (*TORCH_PEERS, "jax", "matmul", "ours_99kb")
SCRIPTS = {  # by their suites
    "model": "model.py",
    "engine": "engine.py",
    "training": "training.py",
    "expert-steps": "expert_steps.py",
    "expert-load": "expert_load.py",
}
Compiled = dict[tuple[Cell, str], Future[Callable[[], Program]]]


def _with_torch() -> ModuleType:
    """Imported on first use: torch takes seconds, and --report and some trials work without it."""
    return importlib.import_module("with_torch")


def compile_all(chosen: list[Cell]) -> Compiled:
    """All compiling comes first, so that the host is quiet while the clock runs. Small weights take the longest."""
    programs = [(cell, name) for cell in chosen for name in ("ours", *cell.peers) if name not in TORCH_PEERS]
    programs.sort(key=lambda pair: (pair[1] == "ours_99kb", least_work(pair[0])[0]))  # it reuses our lowering
    builds = []
    for name in HUMMINGS:
        if own := [cell for cell in chosen if name in cell.peers]:
            builds += _with_torch().humming_builds(own, mma=name == "humming_mma")
    with ThreadPoolExecutor(os.cpu_count()) as pool, ThreadPoolExecutor(os.cpu_count()) as builders:
        compiled = {program: pool.submit(compile_program, *program) for program in programs}
        list(builders.map(lambda build: build(), builds))  # meanwhile, since lowering keeps to one core
    forget_lowerings()
    return compiled


@contextlib.contextmanager
def _least_shared_memory() -> Iterator[None]:
    native = extension.load()
    before = {key: native.gpu()[key] for key in ("sms", "shared_bytes", "dependent_launch")}
    native.limit_gpu(**before | {"shared_bytes": gpus.LEAST_SHARED_BYTES})
    try:
        yield
    finally:
        native.limit_gpu(**before)


def measure(cell: Cell, compiled: Compiled, limits: dict[str, float]) -> Row:
    """Names each contender before it starts, so that a long wait shows whose it is."""
    size, operations = least_work(cell)
    times = {"floor": max(size / limits["bytes"], operations / limits["flops"])}
    _say(f"{cell}:")
    for name in ("ours", *cell.peers):
        _say(f" {name}")
        program = getattr(_with_torch(), name)(cell) if name in TORCH_PEERS else compiled.pop((cell, name)).result()()
        with _least_shared_memory() if name == "ours_99kb" else contextlib.nullcontext():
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


def file_name(card: str) -> str:
    """Such as h200.json. Each card has its own, so that measuring one loses nothing of another."""
    return "-".join(re.findall(r"[a-z0-9]+", card.lower().removeprefix("nvidia"))) + ".json"


def saved(path: Path) -> dict[str, Any] | None:
    """The results at `path`, if they are of this card."""
    results = json.loads(path.read_text()) if path.exists() else {}
    return results if results.get("card") == jax.devices()[0].device_kind else None


def choose(suites: list[str], peers: list[str], rows: list[int] | None = None) -> list[Cell]:
    """The suite of experts takes any `rows` in place of its own."""
    native = extension.load()
    gpu = native.gpu()

    def kernel_for(rows: int, n: int, k: int) -> str:
        return native.plan("nvfp4", "bfloat16", rows, n, k, gpu)["kernel"] if "switches" in suites else ""

    every = dict.fromkeys(cells(kernel_for, rows or MLP_TOKENS))
    return [
        dataclasses.replace(cell, peers=tuple(peer for peer in cell.peers if peer in peers))
        for cell in every
        if cell.suite in suites
    ]


def _is_of(row: Row, cell: Cell) -> bool:
    return cell.fields().items() <= row.items() and row.get("layer", "") == cell.layer


def _among(rows: list[Row], cell: Cell) -> Row | None:
    return next((row for row in rows if _is_of(row, cell) and row.keys() >= set(cell.peers)), None)


def measure_model(suite: str, read_tb_s: float) -> dict[str, Any]:
    """In a process of its own. An allocator that other suites have fragmented counts more bytes for the same arrays."""
    options = ["--read-tb-s", str(read_tb_s)] if suite == "expert-steps" else []
    script = Path(__file__).with_name(SCRIPTS[suite])
    done = subprocess.run([sys.executable, script, *options], stdout=subprocess.PIPE, check=False)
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
    for suite in (suite for suite in suites if suite in SCRIPTS):  # first, while this process holds little memory
        results[suite] = measure_model(suite, results["read_tb_s"])
        save(results, path)
    chosen = choose(suites, peers)
    start = time.perf_counter()
    compiled = compile_all([cell for cell in chosen if not _among(unfinished, cell)])
    _say(f"compiling: {time.perf_counter() - start:.0f} s\n")
    for suite in (suite for suite in suites if suite not in SCRIPTS):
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
        limits = (_with_torch() if any(set(cell.peers) & set(TORCH_PEERS) for cell in chosen) else with_jax).limits()
    compiled = compile_all(chosen)
    return [measure(cell, compiled, limits) for cell in chosen]


def narrow(chosen: list[Cell], **values: list[Any] | None) -> list[Cell]:
    """The cells whose fields have those values. None means any, and a value that no cell has is an error."""
    for field, wanted in values.items():
        if wanted:
            present = sorted({getattr(cell, field) for cell in chosen})
            if absent := [value for value in wanted if value not in present]:
                raise ValueError(f"no chosen cell has {field} {absent[0]}; they have {', '.join(map(str, present))}")
            chosen = [cell for cell in chosen if getattr(cell, field) in wanted]
    return chosen


def _is_hopper() -> bool:
    return jax.devices()[0].compute_capability == "9.0"


def suites_to_run(named: list[str] | None, saves: bool) -> list[str]:
    """Saved figures are of a card's own kernels, but for the portable suite's. A trial can time any build."""
    gpu = extension.load().gpu()
    stands_in = _is_hopper() and not gpu["wgmma"]
    suites = named or ([PORTABLE] if stands_in else [*SUITES, *SCRIPTS])
    if PORTABLE in suites and not (stands_in and (gpu["dependent_launch"] or not saves)):
        raise ValueError("the portable suite needs an H100 or H200, and a build with JAX_NVFP4_ARCHITECTURES=90")
    if stands_in and saves and (others := [suite for suite in suites if suite != PORTABLE]):
        raise ValueError(
            f"this build lacks Hopper's tuned kernels, so its {others[0]} suite would pass for theirs; "
            "build for 90a, or make it a trial with --formats, --shapes, --rows or --plan-for"
        )
    return suites


def write_report(folder: Path) -> None:
    cards = report.in_order([json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))])
    if not cards:
        raise SystemExit(f"{folder} has no results")
    text = report.page(cards)
    print(text)
    (folder / "README.md").write_text(text)
    draw(cards[0], folder / "nvfp4.png")
    with_steps = [card for card in cards if {"model", "expert-steps"} <= card.keys()]
    if with_steps := [
        card for card in with_steps if not card["model"]["errors"] and not card["expert-steps"]["errors"]
    ]:
        draw_steps(with_steps[0], folder / "steps.png")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suites", nargs="+", choices=(*SUITES, *SCRIPTS, PORTABLE), help="default: all that fit")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument("--formats", nargs="+", help="a trial: time only these formats, and save nothing")
    parser.add_argument("--shapes", nargs="+", help="a trial: time only these, such as 8b.o or 2816x2112")
    parser.add_argument("--rows", nargs="+", type=int, help="a trial: time only these row counts, and save nothing")
    parser.add_argument("--plan-for", type=gpus.spelled, choices=gpus.LIMITS, help="a trial: that GPU's launch plans")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results")
    parser.add_argument("--resume", action="store_true", help="keep the cells of a suite that was interrupted")
    parser.add_argument("--report", action="store_true", help="redraw the saved results, and measure nothing")
    options = parser.parse_args(arguments)
    is_trial = options.formats or options.shapes or options.rows or options.plan_for
    if is_trial and (options.report or options.resume or SCRIPTS.keys() & (options.suites or ())):
        parser.error("trials save nothing, so they take no --report, --resume or model")
    if min(options.rows or [1]) < 1:
        parser.error("--rows takes counts of 1 or more")
    if options.report:
        write_report(options.out)
        return
    if jax.default_backend() != "gpu":
        parser.error("JAX finds no GPU")

    if options.plan_for:
        gpus.plan_for(options.plan_for)
    try:
        suites = suites_to_run(options.suites, saves=not is_trial)
        every = choose(suites, options.peers, options.rows) if is_trial else []
        chosen = narrow(every, format=options.formats, shape=options.shapes, rows=options.rows)
    except ValueError as error:
        parser.error(str(error))
    if set(HUMMINGS) <= {peer for cell in chosen for peer in cell.peers}:
        parser.error("Humming caches its choice of kernel, so --peers must leave out humming or humming_mma")

    path = options.out / file_name(jax.devices()[0].device_kind)
    if is_trial:
        print(report.listing(trial(path, chosen)))
        return
    options.out.mkdir(parents=True, exist_ok=True)
    update(path, suites, options.peers, options.resume)
    write_report(options.out)


if __name__ == "__main__":
    main()
