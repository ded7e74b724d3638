"""Reads a checkpoint into the decoder's weights, a layer at a time, so that nothing is held twice."""

import warnings
from collections.abc import Callable, Iterable, Sequence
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
from jax_nvfp4._weight.weight import pre_quant_scale
from jax_nvfp4.models._config import Config
from jax_nvfp4.models._decoder import Layer, Weights
from jax_nvfp4.models._families import names as naming
from jax_nvfp4.models._families.names import DOWN, EMBEDDING, GATE_UP, HEAD, KV_SCALES, NORM, OUT, QKV

DENSE_FORMATS = ("bf16", "f16", "f32")


class Tensors:
    """The tensors that are still on disk, by their Hugging Face names."""

    def __init__(self, path: Path, *, progress: bool = True) -> None:
        self.path = path
        self._gguf = path.is_file()
        self._steps = {step.name: step for step in _plan(path)}
        total = sum(source.nbytes for step in self._steps.values() for source in step.sources)
        self._progress = Progress("Loading", total) if progress else None

    def _spelled(self, name: str) -> str:
        return naming.in_gguf(name) if self._gguf else name

    def __contains__(self, name: str) -> bool:
        return self._spelled(name) in self._steps

    def left(self) -> list[str]:
        return list(self._steps)

    def besides(self, names: Iterable[str]) -> list[str]:
        """The tensors other than these, by their names in the file, but for the harmless ones."""
        spelled = set(map(self._spelled, names))
        return [name for name in self._steps if name not in spelled and not naming.is_harmless(name)]

    def require(self, names: Sequence[str], unexpected: Sequence[str] = ()) -> None:
        if missing := [self._spelled(name) for name in names if name not in self]:
            others = f", as are {len(missing) - 1} more" if len(missing) > 1 else ""
            instead = f". The model does not expect {_some(unexpected)}" if unexpected else ""
            raise ValueError(f"{self.path}: tensor {missing[0]!r} is missing{others}{instead}")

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


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")


def layer_shapes(config: Config) -> dict[str, tuple[int, ...]]:
    """The tensors that each layer must have, biases aside."""
    hidden, inner = config.hidden, config.intermediate
    q, kv = config.heads * config.head_dim, config.kv_heads * config.head_dim
    sizes = [(hidden, q), (hidden, kv), (hidden, kv), (q, hidden), (hidden, inner), (hidden, inner), (inner, hidden)]
    linears = zip(QKV + OUT + GATE_UP + DOWN, sizes, strict=True)
    shapes: dict[str, tuple[int, ...]] = {f"{name}.weight": shape for name, shape in linears}
    shapes |= {f"{name}_layernorm.weight": (hidden,) for name in ("input", "post_attention")}
    if config.family.qk_norm:
        shapes |= {f"self_attn.{kind}_norm.weight": (config.head_dim,) for kind in "qk"}
    return shapes


def _biased(tensors: Tensors, config: Config, prefix: str) -> list[str]:
    """The linears of one layer that have biases. Those of a group have them all or none."""
    declared = {QKV: config.biases.qkv, OUT: config.biases.out, GATE_UP: config.biases.mlp, DOWN: config.biases.mlp}
    linears: list[str] = []
    for group, has_biases in declared.items():
        if has_biases is None:
            has_biases = any(f"{prefix}{name}.bias" in tensors for name in group)
        if has_biases:
            linears += group
    return linears


def require_all(tensors: Tensors, config: Config) -> list[str]:
    """Raises if a tensor of the model is missing. Gives those that it has no use for, but for the harmless ones."""
    required = [HEAD if HEAD in tensors else EMBEDDING] if config.tied else [EMBEDDING, HEAD]
    optional = [EMBEDDING]
    for prefix in (f"model.layers.{i}." for i in range(config.layers)):
        required += [prefix + name for name in layer_shapes(config)]
        required += [f"{prefix}{name}.bias" for name in _biased(tensors, config, prefix)]
        optional += [f"{prefix}self_attn.{name.format(kind)}" for name in KV_SCALES for kind in "kv"]
    required.append(NORM)
    unused = tensors.besides(required + optional)
    tensors.require(required, unused)
    return unused


def _check_unused(path: Path, unused: Sequence[str], strict: bool) -> None:
    if strict and (of_text := list(filter(naming.is_of_text_model, unused))):
        raise ValueError(
            f"{path}: the model as configured does not use {_some(of_text)}, so its results could be wrong; "
            "load(..., strict=False), or --no-strict, runs it without"
        )
    if unused:
        warnings.warn(f"{path}: the model does not use {_some(unused)}", stacklevel=4)


def quantize_together(name: str, weights: Sequence[QuantizedWeight], format: str = "nvfp4") -> list[QuantizedWeight]:
    """NVFP4 comes under one global scale, which is what other engines expect of linears that they join."""
    try:
        if format != "nvfp4" or len(weights) == 1:
            return [jax_nvfp4.quantize(jax_nvfp4.dequantize(w), format) for w in weights]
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


def read(
    path: Path, config: Config, *, quantize: str | None, quantize_head: str | None, scaled_cache: bool, strict: bool
) -> Weights:
    """`scaled_cache` says that the cache is FP8. The other keywords are `load`'s."""
    tensors = Tensors(path)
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
    shapes = layer_shapes(config)
    shapes |= {f"{name}.bias": shapes[f"{name}.weight"][1:] for name in _biased(tensors, config, prefix)}

    def take(name: str) -> Any:
        return tensors.take(prefix + name, shapes[name]) if name in shapes else None

    def linears(names: Sequence[str]) -> list[QuantizedWeight]:
        weights = {name: take(f"{name}.weight") for name in names}
        if quantize and (dense := {name: w for name, w in weights.items() if w.format in DENSE_FORMATS}):
            quantized = quantize_together(prefix + "/".join(dense), list(dense.values()), quantize)
            weights |= zip(dense, quantized, strict=True)
        return list(weights.values())

    def biases(names: Sequence[str], join: Callable[[list[jax.Array]], Any] = jnp.concatenate) -> Any:
        parts = [take(f"{name}.bias") for name in names]
        return None if parts[0] is None else join(parts)

    q, k, v = linears(QKV)
    gate, up = linears(GATE_UP)
    interleaved = _joinable(gate, up)
    k_scale, v_scale = _kv_scales(tensors, f"{prefix}self_attn.") if scaled_cache else jnp.ones(2, jnp.float32)
    return Layer(
        attention=config.attention[index],
        attention_norm=take("input_layernorm.weight"),
        qkv=jax_nvfp4.concatenate([q, k, v]) if _joinable(q, k, v) else (q, k, v),
        qkv_bias=biases(QKV),
        q_norm=take("self_attn.q_norm.weight"),
        k_norm=take("self_attn.k_norm.weight"),
        k_scale=k_scale,
        v_scale=v_scale,
        out=linears(OUT)[0],
        out_bias=biases(OUT),
        mlp_norm=take("post_attention_layernorm.weight"),
        gate_up=jax_nvfp4.interleave(gate, up) if interleaved else (gate, up),
        gate_up_bias=biases(GATE_UP, _alternate if interleaved else tuple),
        down=linears(DOWN)[0],
        down_bias=biases(DOWN),
    )


def _alternate(vectors: list[jax.Array]) -> jax.Array:
    """What `interleave` does to outputs."""
    return jnp.stack(vectors, axis=1).reshape(-1)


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
