"""Times the decode steps of four mixtures of experts, with random weights, beside their floors."""

import argparse
import json
import sys
import time
import traceback
from collections.abc import Sequence
from typing import Any
from unittest import mock

import jax
import numpy as np
from floors import step_bytes
from model import BATCHES, kernel_us, mid_decode
from model_files import GEMMA4_26B, GPT_OSS_20B, QWEN3_6_35B, QWEN3_30B, Shape
from random_models import Formats, random_model
from with_jax import read_rate

import jax_nvfp4
from jax_nvfp4 import DeltaState, models
from jax_nvfp4.models import _decoder
from jax_nvfp4.models._engine import programs
from jax_nvfp4.models._engine.loop import GPU_STEPS, Loop
from jax_nvfp4.models._engine.request import Request

# The last two have the formats of NVIDIA's checkpoints.
MODELS = {
    "qwen3-30b": (QWEN3_30B, Formats(experts="nvfp4", linears="nvfp4", embedding="nvfp4", head="nvfp4")),
    "gpt-oss-20b": (GPT_OSS_20B, Formats(experts="MXFP4", linears="bf16", embedding="bf16", head="bf16")),
    "gemma4-26b": (GEMMA4_26B, Formats(experts="nvfp4", linears="bf16", embedding="bf16", head=None)),
    "qwen3.6-35b": (QWEN3_6_35B, Formats(experts="nvfp4", linears="fp8", embedding="bf16", head="nvfp4")),
}


@jax.jit
def _noise(like: jax.Array) -> jax.Array:
    return jax.random.normal(jax.random.key(0, impl="rbg"), like.shape).astype(like.dtype)


def after_prompts(model: models.Model, shape: Shape, sequences: int) -> tuple[Loop, list[Request]]:
    """As after the prompts, but with random keys and values. It is the same at every call."""
    loop, requests = mid_decode(model, shape, sequences)
    loop.runner.cache = [own if isinstance(own, DeltaState) else tuple(map(_noise, own)) for own in loop.runner.cache]
    return loop, requests


def timed_steps(model: models.Model, shape: Shape, sequences: int) -> tuple[float, list[list[int]]]:
    """A step's milliseconds in `generate`'s loop, from its tokens' arrival after the first few; and all the tokens."""
    loop, requests = after_prompts(model, shape, sequences)
    arrivals: list[float] = []
    while loop.busy:
        loop.step()
        arrivals += [time.perf_counter()] * (len(requests[0].tokens) - len(arrivals))
    steady = arrivals[GPU_STEPS:]
    return (steady[-1] - steady[0]) / (len(steady) - 1) * 1e3, [request.tokens for request in requests]


def chosen_experts(model: models.Model, shape: Shape, sequences: int, tokens: list[list[int]]) -> np.ndarray:
    """The routed ids of the steps that gave `tokens`, [steps, layers, sequences, top_k]. It takes those steps again."""
    loop, requests = after_prompts(model, shape, sequences)
    chosen: list[np.ndarray] = []

    def route(*arguments: Any, **options: Any) -> Any:
        ids, gates = jax_nvfp4.route(*arguments, **options)
        jax.debug.callback(lambda ids: chosen.append(np.array(ids)[:sequences, 0, : shape.top_k]), ids, ordered=True)
        return ids, gates

    decode = programs.decode.__wrapped__
    traced_anew = jax.jit(lambda *arguments: decode(*arguments), donate_argnums=(1, 2), static_argnums=(5, 6))
    with mock.patch.object(_decoder, "route", route), mock.patch.object(programs, "decode", traced_anew):
        while loop.busy:
            loop.step()
    jax.effects_barrier()
    # The reference's sums depend on its program, so on the CPU a near tie may go another way.
    if jax.default_backend() == "gpu" and [request.tokens for request in requests] != tokens:
        raise RuntimeError("the steps gave other tokens when they were taken again")
    return np.reshape(chosen, (shape.steps, shape.layers, sequences, shape.top_k))


def measure_steps(model: models.Model, shape: Shape, sequences: int, bytes_per_us: float) -> dict[str, float]:
    milliseconds, tokens = timed_steps(model, shape, sequences)
    timed = np.arange(GPU_STEPS + 1, shape.steps)
    ids = chosen_experts(model, shape, sequences, tokens)[timed]
    distinct = np.mean([len(np.unique(layer)) for step in ids for layer in step])
    size = step_bytes(model, shape, sequences, distinct, context=shape.context + timed.mean())
    figures = {
        "step_ms": milliseconds,
        "floor_ms": size / bytes_per_us / 1e3,
        "read_gb": size / 1e9,
        "distinct_experts": distinct,
        "distinct_if_uniform": shape.experts * (1 - (1 - shape.top_k / shape.experts) ** sequences),
    }
    return {key: round(float(value), 3) for key, value in figures.items()}


def measure(
    names: Sequence[str], batches: Sequence[int], bytes_per_us: float, *, kernels: bool = False, tiny: bool = False
) -> dict[str, Any]:
    """The figures by model and batch size. A model that fails leaves its message under "errors"."""
    figures = {
        "card": jax.devices()[0].device_kind,
        "read_tb_s": round(bytes_per_us / 1e6, 2),
        "models": {},
        "errors": {},
    }

    def measure_model(name: str, shape: Shape, formats: Formats) -> None:
        start, model = time.perf_counter(), random_model(shape, formats)
        for sequences in batches:
            own = measure_steps(model, shape, sequences, bytes_per_us)
            figures["models"].setdefault(name, {})[str(sequences)] = own
            if kernels:
                own["kernel_us"] = kernel_us(model, shape, sequences)
            print(f"{name}, {sequences} ({time.perf_counter() - start:.1f} s): {own}", file=sys.stderr, flush=True)
            if own["distinct_experts"] < 0.85 * own["distinct_if_uniform"]:
                figures["errors"][name] = f"the routing of {sequences} sequences collapsed onto few experts"

    for name in names:
        shape, formats = MODELS[name]
        try:
            measure_model(name, shape.tiny() if tiny else shape, formats)
        except Exception as error:
            traceback.print_exc()
            figures["errors"][name] = f"{type(error).__name__}: {error}"
    return figures


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--batches", nargs="+", type=int, default=BATCHES, metavar="SEQUENCES")
    parser.add_argument("--read-tb-s", type=float, help="the card's bandwidth; by default, what XLA reaches")
    parser.add_argument("--kernels", action="store_true", help="also a step's microseconds by kernel")
    parser.add_argument("--layers-per-call", type=int, default=_decoder.LAYERS_PER_CALL, metavar="N")
    parser.add_argument("--tiny", action="store_true", help="shapes small enough for the CPU, to try the script")
    options = parser.parse_args()
    if jax.default_backend() != "gpu" and not options.tiny:
        parser.error("JAX finds no GPU; only --tiny runs without one")
    _decoder.LAYERS_PER_CALL = options.layers_per_call
    rate = options.read_tb_s * 1e6 if options.read_tb_s else read_rate(2**24 if options.tiny else 2**32)
    figures = measure(options.models, options.batches, rate, kernels=options.kernels, tiny=options.tiny)
    print(json.dumps(figures, indent=2))
    return bool(figures["errors"])


if __name__ == "__main__":
    sys.exit(main())
