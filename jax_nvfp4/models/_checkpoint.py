"""Reads a checkpoint into the decoder's weights, a layer at a time, so that nothing is held twice."""

import re
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_nvfp4
from jax_nvfp4 import QuantizedWeight
from jax_nvfp4._io.load import _plan
from jax_nvfp4._io.progress import Progress
from jax_nvfp4._io.stored import blaming
from jax_nvfp4.models._config import Config
from jax_nvfp4.models._decoder import Layer, Weights

DENSE_FORMATS = ("bf16", "f16", "f32")

# A layer's linears, in groups that read the same activations.
QKV = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
OUT = ("self_attn.o_proj",)
GATE_UP = ("mlp.gate_proj", "mlp.up_proj")
DOWN = ("mlp.down_proj",)

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_KV_SCALES = ("{0}_proj.{0}_scale", "{0}_scale", "qkv_proj.{0}_scale", "attn.{0}_scale", "kv_scale")

# Activations are never quantized, and RoPE's frequencies come with the configuration.
_NEEDLESS = (".input_scale", ".input_global_scale", ".rotary_emb.inv_freq", "rope_freqs.weight")

_GGUF_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "model.layers": "blk",
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}
_GGUF_PARTS = re.compile("|".join(map(re.escape, _GGUF_NAMES)))


class Tensors:
    """The tensors that are still on disk, by their Hugging Face names."""

    def __init__(self, path: Path, *, progress: bool = True) -> None:
        self.path = path
        self._gguf = path.is_file()
        self._steps = {step.name: step for step in _plan(path)}
        total = sum(source.nbytes for step in self._steps.values() for source in step.sources)
        self._progress = Progress("Loading", total) if progress else None

    def _spelled(self, name: str) -> str:
        return _GGUF_PARTS.sub(lambda part: _GGUF_NAMES[part[0]], name) if self._gguf else name

    def __contains__(self, name: str) -> bool:
        return self._spelled(name) in self._steps

    def left(self) -> list[str]:
        return list(self._steps)

    def require(self, names: Sequence[str]) -> None:
        if missing := [self._spelled(name) for name in names if name not in self]:
            others = f", as are {len(missing) - 1} more" if len(missing) > 1 else ""
            raise ValueError(f"{self.path}: tensor {missing[0]!r} is missing{others}")

    def drop(self, name: str) -> None:
        self._steps.pop(self._spelled(name), None)

    def take(self, name: str, shape: tuple[int, ...] | None = None) -> Any:
        self.require([name])
        step = self._steps.pop(self._spelled(name))
        with blaming(step.sources):
            # Waiting keeps the host from running ahead of the transfers with more tensors in memory.
            value = jax.block_until_ready(step.build())
        if shape is not None and value.shape != shape:
            raise step.sources[0].error(
                f"has shape {list(value.shape[::-1])}, but the configuration makes it {list(shape[::-1])}"
            )
        if self._progress:
            self._progress.advance(sum(source.nbytes for source in step.sources))
        return value

    def close(self) -> None:
        if self._progress:
            self._progress.close()


def layer_shapes(config: Config) -> dict[str, tuple[int, ...]]:
    """The tensors that each layer must have."""
    hidden, inner = config.hidden, config.intermediate
    q, kv = config.heads * config.head_dim, config.kv_heads * config.head_dim
    sizes = [(hidden, q), (hidden, kv), (hidden, kv), (q, hidden), (hidden, inner), (hidden, inner), (inner, hidden)]
    linears = dict(zip(QKV + OUT + GATE_UP + DOWN, sizes, strict=True))
    shapes: dict[str, tuple[int, ...]] = {f"{name}.weight": shape for name, shape in linears.items()}
    shapes |= {f"{name}_layernorm.weight": (hidden,) for name in ("input", "post_attention")}
    shapes |= {f"{name}.bias": linears[name][1:] for name in QKV * config.qkv_bias + OUT * config.out_bias}
    return shapes | {f"self_attn.{kind}_norm.weight": (config.head_dim,) for kind in "qk" * config.qk_norm}


def require_all(tensors: Tensors, config: Config) -> None:
    tables = [_HEAD if _HEAD in tensors else _EMBEDDING] if config.tied else [_EMBEDDING, _HEAD]
    layers = [f"model.layers.{i}.{name}" for i in range(config.layers) for name in layer_shapes(config)]
    tensors.require([*tables, *layers, "model.norm.weight"])


def quantize_together(name: str, weights: Sequence[QuantizedWeight]) -> list[QuantizedWeight]:
    """NVFP4 under one global scale, which is what other engines expect of linears that they join."""
    try:
        joined = jax_nvfp4.quantize(jnp.concatenate([jax_nvfp4.dequantize(w) for w in weights], axis=1))
    except ValueError as error:
        raise ValueError(f"{name} cannot be quantized: {error}") from error
    codes, scales, global_scale = jax_nvfp4.to_nvfp4(joined)
    edges = np.cumsum([w.shape[1] for w in weights])[:-1]
    parts = zip(jnp.split(codes, edges), jnp.split(scales, edges), strict=True)
    return [jax_nvfp4.from_nvfp4(*part, global_scale) for part in parts]


def _compactly(make: Callable[..., Any], *arguments: Any) -> Any:
    """Places a result anew, by way of the host, once all that went into it is freed.

    Left among the holes of its temporaries, a weight would take over a tenth more of the GPU's memory than its size.
    """
    return jax.device_put(jax.device_get(make(*arguments)))


def read(path: Path, config: Config, *, quantize: bool, scaled_cache: bool) -> Weights:
    tensors = Tensors(path)
    require_all(tensors, config)
    try:
        # The largest come first, while there is most room for what packing them takes.
        embedding = _compactly(tensors.take, _EMBEDDING if _EMBEDDING in tensors else _HEAD)
        if len(embedding.shape) != 2 or embedding.shape[0] != config.hidden:
            raise ValueError(
                f"{path}: the embedding table has shape {list(embedding.shape[::-1])}, "
                f"but the configuration's hidden size is {config.hidden}"
            )
        head = _compactly(tensors.take, _HEAD, embedding.shape) if _HEAD in tensors else embedding
        layers = [
            _compactly(_layer, tensors, config, f"model.layers.{i}.", quantize, scaled_cache)
            for i in range(config.layers)
        ]
        norm = tensors.take("model.norm.weight", (config.hidden,))
    finally:
        tensors.close()
    if unused := [name for name in tensors.left() if not name.endswith(_NEEDLESS)]:
        more = f" and {len(unused) - 5} more" if len(unused) > 5 else ""
        warnings.warn(f"{path}: the model does not use {', '.join(unused[:5])}{more}", stacklevel=3)
    return jax.block_until_ready(Weights(embedding, layers, norm, head, config.eps))


def _layer(tensors: Tensors, config: Config, prefix: str, quantize: bool, scaled_cache: bool) -> Layer:
    shapes = layer_shapes(config)

    def take(name: str) -> Any:
        return tensors.take(prefix + name, shapes[name]) if name in shapes else None

    def linears(names: Sequence[str]) -> list[QuantizedWeight]:
        weights = {name: take(f"{name}.weight") for name in names}
        if quantize and (dense := {name: w for name, w in weights.items() if w.format in DENSE_FORMATS}):
            weights |= zip(dense, quantize_together(prefix + "/".join(dense), list(dense.values())), strict=True)
        return list(weights.values())

    def bias(names: Sequence[str]) -> jax.Array | None:
        # A GGUF file has no setting for biases: they count where they are.
        if not any(f"{prefix}{name}.bias" in tensors for name in names):
            return None
        return jnp.concatenate([tensors.take(f"{prefix}{name}.bias", shapes[f"{name}.weight"][1:]) for name in names])

    q, k, v = linears(QKV)
    gate, up = linears(GATE_UP)
    k_scale, v_scale = _kv_scales(tensors, f"{prefix}self_attn.", scaled_cache)
    return Layer(
        attention_norm=take("input_layernorm.weight"),
        qkv=jax_nvfp4.concatenate([q, k, v]) if _joinable(q, k, v) else (q, k, v),
        qkv_bias=bias(QKV),
        q_norm=take("self_attn.q_norm.weight"),
        k_norm=take("self_attn.k_norm.weight"),
        k_scale=k_scale,
        v_scale=v_scale,
        out=linears(OUT)[0],
        out_bias=bias(OUT),
        mlp_norm=take("post_attention_layernorm.weight"),
        gate_up=jax_nvfp4.interleave(gate, up) if _joinable(gate, up) else (gate, up),
        down=linears(DOWN)[0],
    )


def _joinable(first: QuantizedWeight, *others: QuantizedWeight) -> bool:
    smoothing: list[Any] = [w._pre_quant_scale for w in (first, *others)]
    return all(w.format == first.format for w in others) and all(np.array_equal(smoothing[0], s) for s in smoothing)


def _kv_scales(tensors: Tensors, prefix: str, wanted: bool) -> list[jax.Array]:
    """The scales of K and V. They are 1 for a 16-bit cache, and for a checkpoint that has none."""
    names = [next((name for s in _KV_SCALES if (name := prefix + s.format(kind)) in tensors), "") for kind in "kv"]
    values = dict.fromkeys(names, np.ones(1, np.float32))
    if not wanted:
        for name in names:
            tensors.drop(name)
    elif all(names):
        values = {name: np.asarray(tensors.take(name), np.float32).ravel() for name in values}
    elif any(names):
        raise ValueError(f"{tensors.path}: tensor {''.join(names)!r} has no counterpart; K and V each need a scale")
    for name, value in values.items():
        if value.size != 1 or not 0 < value[0] < np.inf:
            raise ValueError(
                f"{tensors.path}: tensor {name!r} is {value[:4].tolist()}, but an FP8 cache takes one positive scale "
                "for all heads; use a bfloat16 cache"
            )
    return [jnp.asarray(values[name][0]) for name in names]
