"""Times the engine at Qwen3-8B's shape: RL's rollouts and updates, and what sampling, odd batches and drafts cost."""

import argparse
import dataclasses
import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
from model import prompts, step_ms
from model_files import QWEN3_8B, Shape, write_checkpoint

from jax_nvfp4 import models
from jax_nvfp4.models._engine.backoff import Backoff
from jax_nvfp4.models._engine.loop import steps_per_call
from jax_nvfp4.models._families.names import EMBEDDING, HEAD, NORM
from jax_nvfp4.models._layout import linears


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


def dense_weights(model: models.Model, shape: Shape) -> dict[str, jax.Array]:
    """Every tensor of the model in bfloat16, each in an array of its own on the device, as a trainer has them."""
    sizes: dict[str, tuple[int, ...]] = dict.fromkeys((EMBEDDING, HEAD), (shape.hidden, shape.vocabulary))
    sizes[NORM] = (shape.hidden,)
    for index in range(shape.layers):
        own = {name: size for group in linears(model._network.config, index) for name, size in group.items()}
        own |= {f"{name}_layernorm": (shape.hidden,) for name in ("input", "post_attention")}
        own |= {f"self_attn.{name}_norm": (shape.head_dim,) for name in "qk"}
        sizes |= {f"model.layers.{index}.{name}.weight": size for name, size in own.items()}
    return {
        name: jax.random.normal(jax.random.key(seed), size, jnp.bfloat16) * size[0] ** -0.5
        for seed, (name, size) in enumerate(sizes.items())
    }


def update_s(model: models.Model, shape: Shape) -> float:
    weights = jax.block_until_ready(dense_weights(model, shape))
    for _ in range(2):  # the first compiles
        start = time.perf_counter()
        model.update(weights, method="absmax")
        jax.block_until_ready(model)
    return time.perf_counter() - start


def measure(shape: Shape, groups: int = 32, samples: int = 8) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(Path(folder), shape)
        model = models.load(folder)
    ratios = {
        "top_p_over_greedy": step_ms(model, shape, 64, temperature=1.0, top_p=0.95) / step_ms(model, shape, 64),
        "33_over_32": step_ms(model, shape, 33) / step_ms(model, shape, 32),
        "drafts_over_plain": drafting_step_ms(model, shape) / step_ms(model, shape, 1),
    }
    return {
        "card": jax.devices()[0].device_kind,
        "rollout_tokens_per_s": round(rollout_tokens_per_s(model, shape, groups, samples)),
        **{name: round(ratio, 3) for name, ratio in ratios.items()},
        "update_s": round(update_s(model, shape), 3),  # last, since it changes the model
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="a shape small enough for the CPU, to try the script")
    options = parser.parse_args()
    if jax.default_backend() != "gpu" and not options.tiny:
        parser.error("JAX finds no GPU; only --tiny runs without one")
    print(json.dumps(measure(QWEN3_8B.tiny(), groups=2, samples=3) if options.tiny else measure(QWEN3_8B), indent=2))
    return 0


if __name__ == "__main__":
    sys.exit(main())
