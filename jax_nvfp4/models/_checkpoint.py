"""Reads a checkpoint into the decoder's weights, a layer at a time, so that nothing is held twice."""

import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_nvfp4
from jax_nvfp4 import QuantizedWeight
from jax_nvfp4._weight.weight import pre_quant_scale
from jax_nvfp4.models._config import Config
from jax_nvfp4.models._decoder import Layer, Mlp, Router, Weights
from jax_nvfp4.models._experts import StoredExperts
from jax_nvfp4.models._families import names as naming
from jax_nvfp4.models._families.names import DOWN, EMBEDDING, GATE_UP, HEAD, KV_SCALES, NORM, OUT, QKV, SINKS
from jax_nvfp4.models._quantize import DENSE_FORMATS, quantize_together
from jax_nvfp4.models._tensors import Tensors, some


def layer_shapes(config: Config, index: int) -> dict[str, tuple[int, ...]]:
    """The tensors that a layer must have, but for its experts and for the biases that a file may decide on."""
    hidden, inner = config.hidden, config.intermediate
    q, kv = config.heads * config.head_dim, config.kv_heads * config.head_dim
    linears = dict(zip(QKV + OUT, [(hidden, q), (hidden, kv), (hidden, kv), (q, hidden)], strict=True))
    vectors = {f"{name}_layernorm.weight": hidden for name in ("input", "post_attention")}
    if config.has_experts(index):
        assert config.mixture and config.family.experts
        linears[config.family.experts.router] = (hidden, config.mixture.experts)
        if config.family.experts.biases:
            vectors[f"{config.family.experts.router}.bias"] = config.mixture.experts
    else:
        linears |= zip(GATE_UP + DOWN, [(hidden, inner), (hidden, inner), (inner, hidden)], strict=True)
    if config.family.qk_norm:
        vectors |= {f"self_attn.{kind}_norm.weight": config.head_dim for kind in "qk"}
    if config.family.sinks:
        vectors[SINKS] = config.heads
    shapes: dict[str, tuple[int, ...]] = {f"{name}.weight": shape for name, shape in linears.items()}
    return shapes | {name: (size,) for name, size in vectors.items()}


def _biased(tensors: Tensors, config: Config, index: int) -> list[str]:
    """The linears of one layer that have biases. Those of a group have them all or none."""
    declared: dict[tuple[str, ...], bool | None] = {QKV: config.biases.qkv, OUT: config.biases.out}
    if not config.has_experts(index):
        declared |= dict.fromkeys((GATE_UP, DOWN), config.biases.mlp)
    linears: list[str] = []
    for group, has_biases in declared.items():
        if has_biases is None:
            has_biases = any(f"model.layers.{index}.{name}.bias" in tensors for name in group)
        if has_biases:
            linears += group
    return linears


def require_all(tensors: Tensors, config: Config) -> list[str]:
    """Raises if a tensor of the model is missing. Gives those that it has no use for, but for the harmless ones."""
    required = [HEAD if HEAD in tensors else EMBEDDING] if config.tied else [EMBEDDING, HEAD]
    optional = [EMBEDDING]
    for index in range(config.layers):
        prefix = f"model.layers.{index}."
        required += [prefix + name for name in layer_shapes(config, index)]
        required += [f"{prefix}{name}.bias" for name in _biased(tensors, config, index)]
        if config.has_experts(index):
            required += StoredExperts(tensors, config, prefix).names()
        optional += [f"{prefix}self_attn.{name.format(kind)}" for name in KV_SCALES for kind in "kv"]
    required.append(NORM)
    unused = tensors.besides(required + optional)
    tensors.require(required, unused)
    return unused


def _check_unused(path: Path, unused: Sequence[str], strict: bool) -> None:
    if strict and (of_text := list(filter(naming.is_of_text_model, unused))):
        raise ValueError(
            f"{path}: the model as configured does not use {some(of_text)}, so its results could be wrong; "
            "load(..., strict=False), or --no-strict, runs it without"
        )
    if unused:
        warnings.warn(f"{path}: the model does not use {some(unused)}", stacklevel=4)


def _compactly(make: Callable[..., Any], *arguments: Any) -> Any:
    """Places a result anew, by way of the host, once all that went into it is freed.

    Left among the holes of its temporaries, a weight would take over a tenth more of the GPU's memory than its size.
    """
    return jax.device_put(jax.device_get(make(*arguments)))


def read(
    path: Path, config: Config, *, quantize: str | None, quantize_head: str | None, scaled_cache: bool, strict: bool
) -> Weights:
    """`scaled_cache` says that the cache is FP8. The other keywords are `load`'s."""
    tensors = Tensors(path, config.family)
    unused = require_all(tensors, config)
    if config.quantized_cache and not scaled_cache:
        unused = [name for name in unused if not naming.is_cache_offset(name)]
    _check_unused(path, unused, strict)
    try:
        # The largest come first, while there is most room for what packing them takes.
        embedding, head = _tables(tensors, config, quantize_head)
        layers = [_compactly(_layer, tensors, config, i, quantize, scaled_cache) for i in range(config.layers)]
        norm = tensors.take(NORM, (config.hidden,))
    finally:
        tensors.close()
    return jax.block_until_ready(Weights(embedding, layers, norm, head, config.eps))


def _tables(tensors: Tensors, config: Config, quantize_head: str | None) -> tuple[QuantizedWeight, QuantizedWeight]:
    """The embedding table and the head. Tied ones are one weight, unless the head is to be quantized."""
    embedding = _compactly(tensors.take, EMBEDDING if EMBEDDING in tensors else HEAD)
    if len(embedding.shape) != 2 or embedding.shape[0] != config.hidden:
        raise ValueError(
            f"{tensors.path}: the embedding table has shape {list(embedding.shape[::-1])}, "
            f"but the configuration's hidden size is {config.hidden}"
        )

    def make_head() -> QuantizedWeight:
        head = tensors.take(HEAD, embedding.shape) if HEAD in tensors else embedding
        if quantize_head and head.format in DENSE_FORMATS:
            [head] = quantize_together("the head", [head], quantize_head)
        return head

    shared = HEAD not in tensors and not (quantize_head and embedding.format in DENSE_FORMATS)
    return embedding, embedding if shared else _compactly(make_head)


def _layer(tensors: Tensors, config: Config, index: int, quantize: str | None, scaled_cache: bool) -> Layer:
    prefix = f"model.layers.{index}."
    shapes = layer_shapes(config, index)
    shapes |= {f"{name}.bias": shapes[f"{name}.weight"][1:] for name in _biased(tensors, config, index)}

    def take(name: str) -> Any:
        return tensors.take(prefix + name, shapes[name]) if name in shapes else None

    def linears(names: Sequence[str]) -> list[QuantizedWeight]:
        return _as_asked(prefix + "/".join(names), [take(f"{name}.weight") for name in names], quantize)

    def biases(names: Sequence[str]) -> list[jax.Array]:
        return [take(f"{name}.bias") for name in names if f"{name}.bias" in shapes]

    if config.has_experts(index):
        assert config.mixture and config.family.experts
        name, stored = config.family.experts.router, StoredExperts(tensors, config, prefix)
        router = Router(take(f"{name}.weight"), take(f"{name}.bias"), config.mixture.top_k, config.mixture.normalize)
        gate_up = _interleaved(_as_asked(stored.name, stored.gate_up(), quantize), stored.gate_up_biases())
        [down], down_bias = _as_asked(stored.name, [stored.down()], quantize), stored.down_bias()
    else:
        router, gate_up = None, _interleaved(linears(GATE_UP), biases(GATE_UP))
        [down], down_bias = linears(DOWN), take(f"{DOWN[0]}.bias")

    (q, k, v), qkv_biases = linears(QKV), biases(QKV)
    k_scale, v_scale = _kv_scales(tensors, f"{prefix}self_attn.") if scaled_cache else jnp.ones(2, jnp.float32)
    return Layer(
        attention=config.attention[index],
        attention_norm=take("input_layernorm.weight"),
        qkv=jax_nvfp4.concatenate([q, k, v]) if _joinable(q, k, v) else (q, k, v),
        qkv_bias=jnp.concatenate(qkv_biases) if qkv_biases else None,
        q_norm=take("self_attn.q_norm.weight"),
        k_norm=take("self_attn.k_norm.weight"),
        k_scale=k_scale,
        v_scale=v_scale,
        sinks=take(SINKS),
        out=linears(OUT)[0],
        out_bias=take(f"{OUT[0]}.bias"),
        mlp_norm=take("post_attention_layernorm.weight"),
        router=router,
        mlp=Mlp(*gate_up, down, down_bias, config.family.glu),
    )


def _as_asked(name: str, weights: list[QuantizedWeight], quantize: str | None) -> list[QuantizedWeight]:
    """Linears that read the same activations. With `quantize`, those that are unquantized get that format."""
    dense = [w for w in weights if w.format in DENSE_FORMATS]
    if not (quantize and dense):
        return weights
    quantized = iter(quantize_together(name, dense, quantize))
    return [next(quantized) if w.format in DENSE_FORMATS else w for w in weights]


def _interleaved(weights: list[QuantizedWeight], biases: list[jax.Array]) -> tuple[Any, Any]:
    """`Mlp`'s `gate_up` and its bias, from a gate and an up, or from one weight that is interleaved already."""
    if len(weights) == 1:
        return weights[0], biases[0] if biases else None
    if not _joinable(*weights):
        return tuple(weights), tuple(biases) or None
    bias = jnp.stack(biases, axis=-1).reshape(*biases[0].shape[:-1], -1) if biases else None
    return jax_nvfp4.interleave(*weights), bias


def _joinable(first: QuantizedWeight, *others: QuantizedWeight) -> bool:
    smoothing: list[Any] = [pre_quant_scale(w) for w in (first, *others)]
    return all(w.format == first.format for w in others) and all(np.array_equal(smoothing[0], s) for s in smoothing)


def _kv_scales(tensors: Tensors, prefix: str) -> list[jax.Array]:
    """The scales of K and V in an FP8 cache. They are 1 for a checkpoint that has none."""
    names = [next((name for s in KV_SCALES if (name := prefix + s.format(kind)) in tensors), "") for kind in "kv"]
    values = dict.fromkeys(names, np.ones(1, np.float32))
    if all(names):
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
