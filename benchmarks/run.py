"""Times jax_nvfp4 beside the floor and its peers, prints the tables, and saves them with the README's chart."""

import argparse
import dataclasses
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # torch needs memory too

import jax
import report
import with_jax
from cells import Cell, cells

PEERS = ("humming", "cublas", "jax")


def measure(chosen: list[Cell], peers: list[str]) -> dict[str, Any]:
    import with_torch  # slow, and only here so that --report works without torch

    def contenders(cell: Cell) -> list[str]:
        return ["ours", *(peer for peer in cell.peers if peer in peers)]

    # All compiling comes first, so that the host is quiet while the clock runs.
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        kinds = list(dict.fromkeys((cell.format, cell.n, cell.k) for cell in chosen))
        weights = dict(zip(kinds, pool.map(lambda kind: with_jax.random_weight(*kind), kinds), strict=True))
        print(f"compiling for {len(chosen)} cells", file=sys.stderr)
        compiled = {
            (cell, name): pool.submit(with_jax.compile_program, cell, name, weights[cell.format, cell.n, cell.k])
            for cell in chosen
            for name in contenders(cell)
            if name in ("ours", "jax")
        }

    limits = with_torch.limits()
    results = []
    for cell in chosen:
        size = with_jax.file_bytes(cell.format, cell.n, cell.k)
        times = {"floor": max(size / limits["bytes"], 2 * cell.rows * cell.n * cell.k / limits["flops"])}
        for name in contenders(cell):
            program = (
                compiled.pop((cell, name)).result()() if (cell, name) in compiled else getattr(with_torch, name)(cell)
            )
            times[name] = program.microseconds()
            del program
        if times["ours"] < times["floor"]:
            raise RuntimeError(f"{cell} beat its floor ({times}), so XLA dropped or merged calls")
        fields = {key: value for key, value in dataclasses.asdict(cell).items() if key != "peers"}
        results.append(fields | {name: round(time, 2) for name, time in times.items()})
        print(f"\r{len(results)}/{len(chosen)}", end="", file=sys.stderr)
    print(file=sys.stderr)
    return {
        "card": jax.devices()[0].device_kind,
        "jax": jax.__version__,
        "read_tb_s": round(limits["bytes"] / 1e6, 2),
        "bf16_tflop_s": round(limits["flops"] / 1e6),
        "cells": results,
    }


def main() -> None:
    suites = list(dict.fromkeys(cell.suite for cell in cells()))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suites", nargs="+", choices=suites, default=suites)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results")
    parser.add_argument("--report", action="store_true", help="redraw the saved results, and measure nothing")
    options = parser.parse_args()

    path = options.out / "results.json"
    if options.report:
        results = json.loads(path.read_text())
    else:
        if jax.default_backend() != "gpu":
            parser.error("JAX finds no GPU")
        results = measure([cell for cell in cells() if cell.suite in options.suites], options.peers)
        options.out.mkdir(parents=True, exist_ok=True)
        rows = ",\n".join(json.dumps(cell) for cell in results["cells"])
        path.write_text(json.dumps(results | {"cells": []}).replace("[]", f"[\n{rows}\n]") + "\n")
    text = report.tables(results)
    print(text)
    (options.out / "README.md").write_text(text)
    report.chart(results, options.out / "nvfp4.png")


if __name__ == "__main__":
    main()
