"""Times `models.load` on a checkpoint of Qwen3-30B-A3B's size, and reports the GPU memory that it took at most."""

import argparse
import dataclasses
import json
import tempfile
import time
from pathlib import Path
from typing import Any

import jax
from model_files import QWEN3_30B, Shape, write_checkpoint

from jax_nvfp4 import models


def measure(shape: Shape = QWEN3_30B, parent: Path | None = None) -> dict[str, Any]:
    """The files were just written, so the system's page cache has them. The peak is that of the whole process."""
    device = jax.devices()[0]
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        start = time.perf_counter()
        tensors = write_checkpoint(Path(folder), shape)
        written = time.perf_counter()
        model = models.load(folder)
        loaded = time.perf_counter()
    size = sum(leaf.nbytes for leaf in model._network.weights.leaves)
    figures = {"write_s": written - start, "load_s": loaded - written, "model_gb": size / 1e9}
    if counters := device.memory_stats():  # the CPU has none
        figures |= {"peak_ratio": counters["peak_bytes_in_use"] / size, "held_ratio": counters["bytes_in_use"] / size}
    return {"card": device.device_kind, "tensors": tensors} | {key: round(value, 3) for key, value in figures.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, help="where to write its 18 GB for a while; by default the system's")
    parser.add_argument("--layers", type=int, default=QWEN3_30B.layers, help="fewer make a quick trial")
    parser.add_argument("--tiny", action="store_true", help="a shape small enough for the CPU, to try the script")
    options = parser.parse_args()
    if jax.default_backend() != "gpu" and not options.tiny:
        parser.error("JAX finds no GPU; only --tiny runs without one")
    shape = dataclasses.replace(QWEN3_30B, layers=options.layers)
    print(json.dumps(measure(shape.tiny() if options.tiny else shape, options.folder), indent=2))


if __name__ == "__main__":
    main()
