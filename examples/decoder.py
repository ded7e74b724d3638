"""A Llama or Qwen3 decoder whose linears are `jax_nvfp4.matmul`, in one jitted step over a KV cache.

    model = load("path/to/checkpoint")
    for token in generate(model, prompt, max_new_tokens=32):
        ...

The linears take and the cache holds bfloat16, so a checkpoint's activation and KV scales are not used.
Shapes are written with B sequences, S new tokens, T cache positions and heads of size D.
"""

import dataclasses
import functools
import json
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import jax_nvfp4
from jax_nvfp4 import QuantizedWeight


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Config:
    heads: int
    kv_heads: int
    head_dim: int
    rope_theta: float
    eps: float


class Layer(NamedTuple):
    attention_norm: jax.Array
    qkv: QuantizedWeight
    qk_norms: tuple[jax.Array, jax.Array] | None  # Qwen3 only
    out: QuantizedWeight
    mlp_norm: jax.Array
    gate_up: QuantizedWeight
    down: QuantizedWeight


class Model(NamedTuple):
    config: Config
    embedding: QuantizedWeight
    layers: list[Layer]  # a list, because `scan` over stacked weights would copy them or lose the CUDA graph
    norm: jax.Array
    head: QuantizedWeight


class KV(NamedTuple):
    """One layer's cache. Both are [B, T, kv_heads, D]."""

    k: jax.Array
    v: jax.Array


def load(folder: str | Path, *, quantize: bool = False) -> Model:
    """Reads a Hugging Face checkpoint. `quantize` converts the layers' linears to NVFP4."""
    settings = json.loads((Path(folder) / "config.json").read_text(encoding="utf-8-sig"))
    config = _config(settings)
    tensors: dict[str, Any] = jax_nvfp4.load_weights(folder)

    def layer(index: int) -> Layer:
        def weight(name: str) -> Any:
            return tensors.pop(f"model.layers.{index}.{name}.weight")

        def linear(*names: str) -> QuantizedWeight:
            parts = [weight(name) for name in names]
            if quantize:
                parts = [jax_nvfp4.quantize(jax_nvfp4.dequantize(part)) for part in parts]
            return jax_nvfp4.concatenate(parts)

        qwen = settings["model_type"] == "qwen3"
        return Layer(
            attention_norm=weight("input_layernorm"),
            qkv=linear("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
            qk_norms=(weight("self_attn.q_norm"), weight("self_attn.k_norm")) if qwen else None,
            out=linear("self_attn.o_proj"),
            mlp_norm=weight("post_attention_layernorm"),
            gate_up=linear("mlp.gate_proj", "mlp.up_proj"),
            down=linear("mlp.down_proj"),
        )

    embedding = tensors["model.embed_tokens.weight"]
    head = embedding if settings.get("tie_word_embeddings") else tensors["lm_head.weight"]
    layers = [layer(index) for index in range(settings["num_hidden_layers"])]
    return Model(config, embedding, layers, tensors["model.norm.weight"], head)


def _config(settings: dict[str, Any]) -> Config:
    if (model_type := settings.get("model_type")) not in ("llama", "qwen3"):
        raise ValueError(f"config.json has model_type {model_type!r}; this decoder runs 'llama' and 'qwen3'")
    rope = settings.get("rope_parameters") or settings.get("rope_scaling") or {}
    if (rope_type := rope.get("rope_type", rope.get("type", "default"))) != "default":
        raise ValueError(f"config.json has RoPE type {rope_type!r}; this decoder has only 'default'")
    for feature in ("attention_bias", "mlp_bias", "use_sliding_window"):
        if settings.get(feature):
            raise ValueError(f"config.json sets {feature}, which this decoder does not have")
    heads = settings["num_attention_heads"]
    return Config(
        heads=heads,
        kv_heads=settings.get("num_key_value_heads") or heads,
        head_dim=settings.get("head_dim") or settings["hidden_size"] // heads,
        rope_theta=rope.get("rope_theta") or settings.get("rope_theta", 10000.0),
        eps=settings["rms_norm_eps"],
    )


def empty_cache(model: Model, batch: int, length: int) -> list[KV]:
    shape = (batch, length, model.config.kv_heads, model.config.head_dim)
    return [KV(jnp.zeros(shape, jnp.bfloat16), jnp.zeros(shape, jnp.bfloat16)) for _ in model.layers]


# The model is an argument, because weights in a closure would become constants of the program. The cache is
# donated, so that it is updated in place.
@functools.partial(jax.jit, donate_argnames="cache")
def step(model: Model, cache: list[KV], tokens: jax.Array, start: int) -> tuple[jax.Array, list[KV]]:
    """Feeds `tokens` [B, S] at positions from `start`, all below T. Gives float32 logits [B, S, vocab]."""
    config = model.config
    x = jax_nvfp4.embed(model.embedding, tokens, dtype=jnp.float32)
    updated = []
    for layer, kv in zip(model.layers, cache, strict=True):
        y, kv = _attention(config, layer, kv, _rms_norm(x, layer.attention_norm, config.eps), start)
        x += y
        x += _mlp(layer, _rms_norm(x, layer.mlp_norm, config.eps))
        updated.append(kv)
    return _linear(_rms_norm(x, model.norm, config.eps), model.head), updated


def generate(model: Model, prompt: Sequence[int], max_new_tokens: int, stop: Collection[int] = ()) -> Iterator[int]:
    """Yields the most likely next token, again and again, until one is in `stop`."""
    if not prompt:
        raise ValueError("generate: the prompt is empty; it needs at least one token")
    cache = empty_cache(model, 1, len(prompt) + max_new_tokens)
    tokens, start = list(prompt), 0
    for _ in range(max_new_tokens):
        logits, cache = step(model, cache, jnp.array([tokens]), start)
        token = int(logits[0, -1].argmax())
        if token in stop:
            return
        yield token
        tokens, start = [token], start + len(tokens)


def _attention(config: Config, layer: Layer, kv: KV, x: jax.Array, start: int) -> tuple[jax.Array, KV]:
    batch, length, _ = x.shape
    positions = start + jnp.arange(length)
    qkv = _linear(x, layer.qkv).reshape(batch, length, -1, config.head_dim)
    q, k, v = jnp.split(qkv, [config.heads, config.heads + config.kv_heads], axis=2)
    if layer.qk_norms:
        q, k = _rms_norm(q, layer.qk_norms[0], config.eps), _rms_norm(k, layer.qk_norms[1], config.eps)
    q, k = _rope(q, positions, config.rope_theta), _rope(k, positions, config.rope_theta)

    kv = KV(
        jax.lax.dynamic_update_slice_in_dim(kv.k, k.astype(kv.k.dtype), start, axis=1),
        jax.lax.dynamic_update_slice_in_dim(kv.v, v.astype(kv.v.dtype), start, axis=1),
    )
    visible = jnp.arange(kv.k.shape[1]) <= positions[:, None]  # [S, T]
    y = jax.nn.dot_product_attention(q, kv.k.astype(q.dtype), kv.v.astype(q.dtype), mask=visible)
    return _linear(y.reshape(batch, length, -1), layer.out), kv


def _mlp(layer: Layer, x: jax.Array) -> jax.Array:
    gate, up = jnp.split(_linear(x, layer.gate_up), 2, axis=-1)
    return _linear(jax.nn.silu(gate) * up, layer.down)


def _linear(x: jax.Array, w: QuantizedWeight) -> jax.Array:
    return jax_nvfp4.matmul(x.astype(jnp.bfloat16), w, out_dtype=jnp.float32)


def _rms_norm(x: jax.Array, gain: jax.Array, eps: float) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + eps) * gain


def _rope(x: jax.Array, positions: jax.Array, theta: float) -> jax.Array:
    """Rotates features i and i + D/2 of `x` [B, S, heads, D] by the angle position / theta^(2i/D)."""
    half = x.shape[-1] // 2
    angles = positions[:, None, None] * theta ** (-jnp.arange(half) / half)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    a, b = x[..., :half], x[..., half:]
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], axis=-1)
