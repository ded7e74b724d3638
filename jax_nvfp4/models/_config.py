"""A model's sizes and settings, from a folder's JSON files or a GGUF file's metadata."""

import dataclasses
import json
import math
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

_ARCHITECTURES = {"LlamaForCausalLM": "llama", "Qwen2ForCausalLM": "qwen2", "Qwen3ForCausalLM": "qwen3"}
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")

# config.json's names for the metadata under a GGUF file's architecture.
_GGUF_KEYS = {
    "num_hidden_layers": "block_count",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "max_position_embeddings": "context_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "rope_theta": "rope.freq_base",
    "rope_type": "rope.scaling.type",
    "rotary_dim": "rope.dimension_count",
    "num_experts": "expert_count",
}


@dataclasses.dataclass(frozen=True, eq=False)
class Config:
    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    context: int
    eps: float
    frequencies: NDArray[np.float64]  # RoPE's radians per position, [head_dim / 2]
    qk_norm: bool
    qkv_bias: bool
    out_bias: bool
    tied: bool
    fp8_cache: bool
    end_tokens: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class _Settings:
    """Values under config.json's names, of which a null is as good as absent."""

    file: Path
    values: dict[str, Any]
    spelling: dict[str, str] = dataclasses.field(default_factory=dict)

    def get(self, key: str, default: Any = None) -> Any:
        return default if self.values.get(key) is None else self.values[key]

    def error(self, key: str, rule: str) -> ValueError:
        found = "missing" if self.get(key) is None else repr(self.get(key))
        return ValueError(f"{self.file}: {self.spelling.get(key, key)} is {found}; {rule}")

    def count(self, key: str, default: int | None = None, least: int = 1) -> int:
        value = self.get(key, default)
        if type(value) is not int or value < least:
            raise self.error(key, "it must be a positive integer" + " or 0" * (least == 0))
        return value

    def real(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise self.error(key, "it must be a positive number")
        return float(value)

    def flag(self, key: str) -> bool:
        if self.get(key, False) not in (False, True):
            raise self.error(key, "it must be true or false")
        return bool(self.get(key))

    def section(self, key: str) -> dict[str, Any]:
        if not isinstance(self.get(key, {}), dict):
            raise self.error(key, "it must be an object")
        return self.get(key, {})


def read_json(file: Path) -> dict[str, Any]:
    """The object in a file; an empty one, if there is no file."""
    if not file.is_file():
        return {}
    try:
        content = json.loads(file.read_bytes())  # from bytes, json recognizes a byte-order mark
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{file} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise ValueError(f"{file} holds a JSON {type(content).__name__} where an object is needed")
    return content


def from_folder(folder: Path) -> Config:
    file = folder / "config.json"
    if not file.is_file():
        raise FileNotFoundError(f"{file} is missing; a model is a folder with a config.json, or a GGUF file")
    settings = _Settings(file, read_json(file))
    values = settings.values
    # Before transformers 5, rope_theta stood beside a rope_scaling whose rope_type was once called type.
    rope = settings.section("rope_parameters") | settings.section("rope_scaling")
    values |= rope | {"rope_type": rope.get("rope_type") or rope.get("type")}
    for name, model_type in _ARCHITECTURES.items():
        if values.get("architectures") == [name]:
            values.setdefault("model_type", model_type)

    separate = folder / "hf_quant_config.json"
    blocks = [settings.section(key) for key in ("quantization_config", "compression_config")]
    blocks.append(_Settings(separate, read_json(separate)).section("quantization"))
    generation = folder / "generation_config.json"
    ends = _end_tokens(settings) + _end_tokens(_Settings(generation, read_json(generation)))
    return _config(settings, any(map(_declares_fp8_cache, blocks)), ends)


def from_gguf(file: Path) -> Config:
    from jax_nvfp4._io.gguf_files import read_model  # which needs the gguf package

    first, tensors = read_model(file)

    def value(key: str) -> Any:
        return first._fields[key].contents() if key in first._fields else None

    architecture = first.text("general.architecture")
    spelling = {name: f"{architecture}.{key}" for name, key in _GGUF_KEYS.items()}
    spelling["model_type"] = "general.architecture"
    values = {name: value(key) for name, key in spelling.items()} | {"tie_word_embeddings": True}
    if values["rope_type"] == "none":
        values["rope_type"] = "default"
    ends = [first.integer(f"tokenizer.ggml.{name}_token_id") for name in ("eos", "eot", "eom")]
    config = _config(_Settings(first.file, values, spelling), False, [end for end in ends if end is not None])

    if stored := tensors.get("rope_freqs.weight"):  # Llama 3's scaling, as a divisor of each frequency
        if stored.shape != config.frequencies.shape:
            raise stored.error(f"is {stored}, but it must hold one float per pair: [{config.head_dim // 2}]")
        stored.check_factors()
        config = dataclasses.replace(config, frequencies=config.frequencies / stored.factors())
    return config


def _config(settings: _Settings, fp8_cache: bool, end_tokens: list[int]) -> Config:
    _refuse_other_models(settings)
    hidden, heads = settings.count("hidden_size"), settings.count("num_attention_heads")
    kv_heads, head_dim = settings.count("num_key_value_heads", heads), settings.count("head_dim", hidden // heads)
    if heads % kv_heads:
        raise settings.error("num_key_value_heads", f"it must divide the {heads} query heads")
    if head_dim not in (64, 128, 256):
        raise ValueError(f"{settings.file}: the heads have {head_dim} features; attention needs 64, 128 or 256")
    for key, whole in (("partial_rotary_factor", 1), ("rotary_dim", head_dim)):
        if settings.get(key, whole) != whole:
            raise settings.error(key, "RoPE on a part of each head is not supported")
    model_type, bias = settings.get("model_type"), settings.flag("attention_bias")
    return Config(
        layers=settings.count("num_hidden_layers"),
        hidden=hidden,
        intermediate=settings.count("intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        context=settings.count("max_position_embeddings", 2048 if model_type == "llama" else 32768),
        eps=settings.real("rms_norm_eps", 1e-6),
        frequencies=_frequencies(settings, head_dim),
        qk_norm=model_type == "qwen3",
        qkv_bias=bias or model_type == "qwen2",
        out_bias=bias and model_type != "qwen2",
        tied=settings.flag("tie_word_embeddings"),
        fp8_cache=fp8_cache,
        end_tokens=tuple(dict.fromkeys(end_tokens)),
    )


def _refuse_other_models(settings: _Settings) -> None:
    supported = "the models that run are dense 'llama', 'qwen2' and 'qwen3'"
    if any(map(settings.get, _EXPERT_COUNTS)):
        raise settings.error("model_type", f"this is a mixture of experts, and {supported}")
    if settings.get("model_type") not in _ARCHITECTURES.values():
        raise settings.error("model_type", supported)
    if settings.get("hidden_act", "silu") not in ("silu", "swish"):
        raise settings.error("hidden_act", "only 'silu' is supported")
    if settings.flag("mlp_bias"):
        raise settings.error("mlp_bias", "biases in the MLP are not supported")
    # Only the layers from max_window_layers on would slide.
    slides = settings.flag("use_sliding_window") and settings.get("sliding_window")
    if slides and settings.count("max_window_layers", 0, least=0) < settings.count("num_hidden_layers"):
        raise settings.error("use_sliding_window", "sliding-window layers are not supported")
    kinds = settings.get("layer_types", [])
    if not isinstance(kinds, list) or any(kind != "full_attention" for kind in kinds):
        raise settings.error("layer_types", "only a list of 'full_attention' is supported")


def _frequencies(settings: _Settings, head_dim: int) -> NDArray[np.float64]:
    plain = settings.real("rope_theta", 10000.0) ** (-np.arange(0, head_dim, 2) / head_dim)
    kind = settings.get("rope_type", "default")
    if kind == "default":
        return plain
    if kind != "llama3":
        raise settings.error("rope_type", "the RoPE types that run are 'default' and 'llama3'")
    # Llama 3 slows the pairs that make few turns in the original context, keeps those that make many, and blends
    # the ones between.
    few, many = settings.real("low_freq_factor"), settings.real("high_freq_factor")
    turns = plain * settings.count("original_max_position_embeddings") / (2 * math.pi)
    return plain * np.interp(turns, [few, many], [1 / settings.real("factor"), 1])


def _declares_fp8_cache(block: dict[str, Any]) -> bool:
    scheme = block.get("kv_cache_scheme") or block.get("kv_cache_quant_algo")
    if isinstance(scheme, dict):
        return (scheme.get("num_bits"), scheme.get("type")) == (8, "float")
    return str(scheme).upper() == "FP8"


def _end_tokens(settings: _Settings) -> list[int]:
    value = settings.get("eos_token_id", [])
    tokens = value if isinstance(value, list) else [value]
    if any(type(token) is not int for token in tokens):
        raise settings.error("eos_token_id", "it must be an integer or a list of them")
    return tokens
