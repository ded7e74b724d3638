"""Times the engine at Qwen3-8B's shape: rollouts, a long prompt, and what sampling, odd batches and drafts cost."""

import argparse
import dataclasses
import json
import sys
import time
from typing import Any
from unittest import mock

import jax
from model import loaded, prompts, step_ms, warm_seconds
from model_files import QWEN3_8B, Shape

from jax_nvfp4 import models
from jax_nvfp4.models._engine.backoff import Backoff
from jax_nvfp4.models._engine.loop import steps_per_call


def rollout_tokens_per_s(model: models.Model, shape: Shape, groups: int, samples: int) -> float:
    """At temperature 4 a random model draws almost evenly, so one token in 250 ends its sample."""
    given = prompts(dataclasses.replace(shape, context=shape.context // 2), groups)
    settings = {"n": samples, "temperature": 4.0, "end_tokens": range(0, shape.vocabulary, 250)}
    for _ in range(2):  # the first compiles
        start = time.perf_counter()
        out = model.generate(given, shape.context, **settings)
    return sum(map(len, out.tokens)) / (time.perf_counter() - start)


def drafting_step_ms(model: models.Model, shape: Shape) -> float:
    """A step of one sequence by lookup, whether its drafts are accepted or not."""
    engine, arrivals = models.Engine(model, draft="lookup"), []
    request = engine.submit(prompts(shape, 1)[0], shape.context // 2, end_tokens=())
    with mock.patch.object(Backoff, "drafts", lambda self, rows: self.most_drafts):
        while len(arrivals) < 10:
            if engine.step():
                arrivals.append(time.perf_counter())
    request.cancel()
    steady = arrivals[2:]
    return (steady[-1] - steady[0]) / (len(steady) - 1) / steps_per_call() * 1e3


def long_prompt_s(model: models.Model, shape: Shape, tokens: int) -> float:
    """A call of `generate` for one token."""
    prompt = prompts(dataclasses.replace(shape, context=tokens), 1)
    return warm_seconds(lambda: model.generate(prompt, 1), repeats=2)


def measure(shape: Shape, groups: int = 32, samples: int = 8, long_prompt: int = 32_000) -> dict[str, Any]:
    model = loaded(shape)
    one_sequence_ms = step_ms(model, shape, 1)
    ratios = {
        "4_over_1": step_ms(model, shape, 4) / one_sequence_ms,
        "top_p_over_greedy": step_ms(model, shape, 64, temperature=1.0, top_p=0.95) / step_ms(model, shape, 64),
        "33_over_32": step_ms(model, shape, 33) / step_ms(model, shape, 32),
        "drafts_over_plain": drafting_step_ms(model, shape) / one_sequence_ms,
    }
    return {
        "card": jax.devices()[0].device_kind,
        "rollout_tokens_per_s": round(rollout_tokens_per_s(model, shape, groups, samples)),
        **{name: round(ratio, 3) for name, ratio in ratios.items()},
        "long_prompt_s": round(long_prompt_s(model, shape, long_prompt), 3),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="a shape small enough for the CPU, to try the script")
    options = parser.parse_args()
    if jax.default_backend() != "gpu" and not options.tiny:
        parser.error("JAX finds no GPU; only --tiny runs without one")
    figures = measure(QWEN3_8B.tiny(), groups=2, samples=3, long_prompt=300) if options.tiny else measure(QWEN3_8B)
    print(json.dumps(figures, indent=2))
    return 0


if __name__ == "__main__":
    sys.exit(main())
