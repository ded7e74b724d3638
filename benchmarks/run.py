"""Times jax_nvfp4 beside the floor and its peers, prints the tables, and saves them with the README's chart."""

import argparse
import dataclasses
import json
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # torch needs memory too

import jax
import model
import report
from cells import SUITES, Cell, cells
from chart import draw
from method import Program
from with_jax import compile_program
from workloads import least_work

from jax_nvfp4 import _extension

TORCH_PEERS = ("humming", "cublas")
PEERS = (*TORCH_PEERS, "jax", "cudnn", "matmul")


def compile_all(chosen: list[Cell]) -> dict[tuple[Cell, str], Future[Callable[[], Program]]]:
    """All compiling comes first, so that the host is quiet while the clock runs. Small weights take the longest."""
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return {
            (cell, name): pool.submit(compile_program, cell, name)
            for cell in sorted(chosen, key=lambda cell: least_work(cell)[0])
            for name in ("ours", *cell.peers)
            if name not in TORCH_PEERS
        }


def measure(
    chosen: list[Cell], compiled: dict[tuple[Cell, str], Future[Callable[[], Program]]], limits: dict[str, float]
) -> list[dict[str, Any]]:
    import with_torch

    results = []
    for cell in chosen:
        size, operations = least_work(cell)
        times = {"floor": max(size / limits["bytes"], operations / limits["flops"])}
        for name in ("ours", *cell.peers):
            program = getattr(with_torch, name)(cell) if name in TORCH_PEERS else compiled.pop((cell, name)).result()()
            times[name] = program.microseconds()
            del program
        if times["ours"] < 0.8 * times["floor"]:
            raise RuntimeError(f"{cell} beat its floor ({times}), so XLA dropped or merged calls")
        fields = {key: value for key, value in dataclasses.asdict(cell).items() if key != "peers"}
        results.append(fields | {name: round(time, 2) for name, time in times.items()})
    return results


def save(results: dict[str, Any], path: Path) -> None:
    rows = ",\n".join(json.dumps(cell) for cell in results["cells"])
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps(results | {"cells": "CELLS"}).replace('"CELLS"', f"[\n{rows}\n]") + "\n")
    partial.replace(path)


def update(path: Path, suites: list[str], peers: list[str]) -> None:
    """Replaces the figures of `suites` one by one. Those of other suites stay, if they are of the same card."""
    import with_torch  # slow, and only here so that --report works without torch

    card, native, limits = jax.devices()[0].device_kind, _extension.load(), with_torch.limits()
    results = json.loads(path.read_text()) if path.exists() else {}
    if results.get("card") != card:
        results = {"card": card, "cells": []}
    results |= {
        "jax": jax.__version__,
        "read_tb_s": round(limits["bytes"] / 1e6, 2),
        "bf16_tflop_s": round(limits["flops"] / 1e6),
    }
    gpu = native.gpu()
    every = dict.fromkeys(cells(lambda *shape: native.plan("nvfp4", "bfloat16", *shape, **gpu)["kernel"]))
    chosen = [
        dataclasses.replace(cell, peers=tuple(peer for peer in cell.peers if peer in peers))
        for cell in every
        if cell.suite in suites
    ]
    start = time.perf_counter()
    compiled = compile_all(chosen)
    print(f"compiling: {time.perf_counter() - start:.0f} s", file=sys.stderr)
    for suite in suites:
        start = time.perf_counter()
        if suite == "model":
            results["model"] = model.measure()
        else:
            measured = measure([cell for cell in chosen if cell.suite == suite], compiled, limits)
            results["cells"] = [row for row in results["cells"] if row["suite"] != suite] + measured
        save(results, path)
        print(f"{suite}:  {time.perf_counter() - start:.0f} s", file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suites", nargs="+", choices=(*SUITES, "model"), default=(*SUITES, "model"))
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results")
    parser.add_argument("--report", action="store_true", help="redraw the saved results, and measure nothing")
    options = parser.parse_args()

    path = options.out / "results.json"
    if not options.report:
        if jax.default_backend() != "gpu":
            parser.error("JAX finds no GPU")
        options.out.mkdir(parents=True, exist_ok=True)
        update(path, options.suites, options.peers)
    results = json.loads(path.read_text())
    text = report.tables(results)
    print(text)
    (options.out / "README.md").write_text(text)
    draw(results, options.out / "nvfp4.png")


if __name__ == "__main__":
    main()
