"""Times training at Qwen3-8B's shape: a LoRA step, attention's gradient, decode with adapters, and new weights."""

import argparse
import dataclasses
import json
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from model import loaded, prompts, step_ms, warm_seconds
from model_files import QWEN3_8B, Shape

from jax_nvfp4 import PagedKVCache, models, paged_attention
from jax_nvfp4.models._families.names import EMBEDDING, HEAD, NORM
from jax_nvfp4.models._layout import linears
from jax_nvfp4.models._pages import PAGE_SIZE

RANK = 16


def lora_step_ms(model: models.Model, adapters: Any, prompt: list[list[int]]) -> float:
    """The gradient alone: an optimizer's work on the adapters is small beside it."""
    gradient = jax.jit(jax.grad(lambda own, model, tokens: model.logprobs(tokens, adapters=own).mean()))
    tokens = jnp.asarray(prompt)
    return warm_seconds(lambda: gradient(adapters, model, tokens)) * 1e3


def attention_ms(shape: Shape, tokens: int) -> dict[str, float]:
    """Causal attention over one sequence in bfloat16, forward and backward. Without a GPU the peer is XLA's."""

    def normal(seed: int, heads: int) -> jax.Array:
        return jax.random.normal(jax.random.key(seed), (1, tokens, heads, shape.head_dim), jnp.bfloat16)

    def ours(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        pages = (array.reshape(-1, PAGE_SIZE, *array.shape[2:]) for array in (k, v))
        cache = PagedKVCache(*pages, jnp.float32(1), jnp.float32(1))
        return paged_attention(q, cache, np.arange(tokens // PAGE_SIZE)[None], np.arange(tokens)[None])

    def cudnn(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        implementation = "cudnn" if jax.default_backend() == "gpu" else "xla"
        return jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation=implementation)

    def milliseconds(attend: Any) -> float:
        @jax.jit
        def both_ways(dy: jax.Array, *operands: jax.Array) -> Any:
            y, pull_back = jax.vjp(attend, *operands)
            return y, pull_back(dy)

        calls = 10  # in a row, which hides the host's latency
        return warm_seconds(lambda: [both_ways(*arrays) for _ in range(calls)]) / calls * 1e3

    arrays = [normal(seed, heads) for seed, heads in enumerate([shape.heads] * 2 + [shape.kv_heads] * 2)]
    return {"attention_ms": milliseconds(ours), "cudnn_attention_ms": milliseconds(cudnn)}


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

    def update() -> models.Model:
        model.update(weights, method="absmax")
        return model

    return warm_seconds(update, repeats=2)


def measure(shape: Shape, tokens: int = 4096) -> dict[str, Any]:
    model, prompt = loaded(shape), prompts(dataclasses.replace(shape, context=tokens), 1)
    adapters = model.lora(RANK)
    figures = {
        "lora_step_ms": lora_step_ms(model, adapters, prompt),
        "prefill_ms": warm_seconds(lambda: model.generate(prompt, 1)) * 1e3,
        **attention_ms(shape, tokens),
        "adapted_step_ms": step_ms(model, shape, 64, adapters=adapters),
        "step_ms": step_ms(model, shape, 64),
        "update_s": update_s(model, shape),  # last, since it changes the model
    }
    return {"card": jax.devices()[0].device_kind} | {name: round(figure, 3) for name, figure in figures.items()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="a shape small enough for the CPU, to try the script")
    options = parser.parse_args()
    if jax.default_backend() != "gpu" and not options.tiny:
        parser.error("JAX finds no GPU; only --tiny runs without one")
    print(json.dumps(measure(QWEN3_8B.tiny(), tokens=128) if options.tiny else measure(QWEN3_8B), indent=2))
    return 0


if __name__ == "__main__":
    sys.exit(main())
