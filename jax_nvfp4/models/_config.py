"""A model's sizes and settings, from a folder's JSON files or a GGUF file's metadata."""

import dataclasses
from pathlib import Path
from typing import NamedTuple

from jax_nvfp4._base import checks
from jax_nvfp4._io import quantization
from jax_nvfp4._io.settings import Settings
from jax_nvfp4.models import _end_tokens, _mixture, _rope, _understood
from jax_nvfp4.models._decoder import Attention
from jax_nvfp4.models._families import FAMILIES, Family, Windows
from jax_nvfp4.models._mixture import Mixture
from jax_nvfp4.models._rope import MOST_POSITIONS, Rope

# Far above any real model's: Llama 3.1 405B has 126 layers, 128 heads and an MLP of 53,248.
_MOST_LAYERS, _MOST_HEADS, _MOST_FEATURES = 1024, 4096, 2**20

_ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin")
_FULL, _SLIDING = "full_attention", "sliding_attention"

# What config.json's keys are called under a GGUF file's architecture.
_GGUF_KEYS = {
    "num_hidden_layers": "block_count",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "max_position_embeddings": "context_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "sliding_window": "attention.sliding_window",
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
}


class Biases(NamedTuple):
    """Which linears have biases. None leaves it to the tensors."""

    qkv: bool | None
    out: bool | None
    mlp: bool | None


@dataclasses.dataclass(frozen=True, eq=False)
class _Sizes:
    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    context: int
    eps: float


@dataclasses.dataclass(frozen=True, eq=False)
class Config(_Sizes):
    family: Family
    attention: tuple[Attention, ...]  # of each layer
    ropes: tuple[Rope, ...]
    mixture: Mixture | None
    biases: Biases
    tied: bool
    end_tokens: tuple[int, ...]
    quantized_cache: bool = False  # whether the checkpoint declares one
    cache_problem: str | None = None  # why our FP8 cache cannot stand for the declared one, if it cannot

    def has_experts(self, layer: int) -> bool:
        return self.mixture is not None and layer in self.mixture.layers


def from_folder(folder: Path) -> Config:
    for adapter in (folder / name for name in _ADAPTER_FILES):
        if adapter.exists():
            raise ValueError(
                f"{adapter} belongs to a PEFT adapter, which would not be applied; merge it into its model with "
                "peft's merge_and_unload, or move the adapter's files away to run the model without it"
            )
    file = folder / "config.json"
    if not file.is_file():
        raise FileNotFoundError(f"{file} is missing; a model is a folder with a config.json, or a GGUF file")
    config = Settings.read(file)
    family = _json_family(config)
    assumed = {key: value for key, value in family.defaults.items() if config.values.get(key) is None}
    config = dataclasses.replace(config, values={**config.values, **assumed})
    quantized_cache, cache_problem = _cache(quantization.checked_blocks(config))
    # A null, unlike an absent key, is one KV head per query head in every family.
    default_kv_heads = None if "num_key_value_heads" in config.values else family.kv_heads
    sizes = _sizes(config, context=family.context, head_dim=family.head_dim, kv_heads=default_kv_heads)

    layer_types, window = _layer_types(config, family, sizes.layers)
    by_type = {name: _rope.from_json(config, name, sizes.head_dim, sizes.context) for name in sorted(set(layer_types))}
    ropes = tuple(dict.fromkeys(by_type.values()))
    attention = [Attention(window if name == _SLIDING else None, ropes.index(by_type[name])) for name in layer_types]
    context = min(_before_dual_chunks(config), *(rope.context for rope in ropes))

    bias = None if config.get("attention_bias") is None else config.flag("attention_bias")
    mlp_bias = config.flag("mlp_bias")
    ends = _end_tokens.of_folder(config)
    tied = config.flag("tie_word_embeddings")
    mixture = _mixture.from_json(config, family, sizes.layers)
    _understood.check_json(config, family, sizes.head_dim)
    return Config(
        **vars(dataclasses.replace(sizes, context=context)),
        family=family,
        attention=tuple(attention),
        ropes=ropes,
        mixture=mixture,
        biases=Biases(True, None, mlp_bias) if family.qkv_bias else Biases(bias, bias, mlp_bias),
        tied=tied,
        end_tokens=tuple(dict.fromkeys(ends)),
        quantized_cache=quantized_cache,
        cache_problem=cache_problem,
    )


def from_gguf(file: Path) -> Config:
    from jax_nvfp4._io.gguf_files import read_model  # which needs the gguf package

    first, tensors = read_model(file)
    general = Settings(first.file, first.settings("general."), "general.")
    if general.get("type") == "adapter":
        raise general.error("type", "merge the adapter into its model first, with llama-export-lora")
    prefix = f"{first.text('general.architecture')}."
    metadata = Settings(first.file, first.settings(prefix), prefix, _GGUF_KEYS)
    families = {family.gguf: family for family in FAMILIES.values() if family.gguf}
    family = _family(general, "architecture", families, metadata)
    sizes = _sizes(metadata, context=family.context)  # llama.cpp has no defaults by family for the heads

    rope = _rope.from_gguf(metadata, sizes.head_dim, sizes.context, truncate=family.gguf_truncates_yarn)
    if stored := tensors.get("rope_freqs.weight"):  # Llama 3's scaling, as a divisor of each frequency
        if stored.shape != (sizes.head_dim // 2,):
            raise stored.error(f"is {stored}, but it must hold one float per pair: [{sizes.head_dim // 2}]")
        stored.check_factors()
        rope = dataclasses.replace(rope, frequencies=tuple((rope.frequencies / stored.factors()).tolist()))
    windows = _gguf_windows(metadata, family, sizes.layers, rope.context)
    mixture = _mixture.from_gguf(metadata, family, sizes.layers)
    _understood.check_gguf(metadata, sizes.head_dim)

    ends = _end_tokens.of_gguf(first)
    return Config(
        **vars(dataclasses.replace(sizes, context=rope.context)),
        family=family,
        attention=tuple(Attention(window, rope=0) for window in windows),
        ropes=(rope,),
        mixture=mixture,
        biases=Biases(qkv=family.qkv_bias or None, out=None, mlp=None),
        tied=True,  # if the file has no head
        end_tokens=tuple(dict.fromkeys(ends)),
    )


def _json_family(config: Settings) -> Family:
    named = next((name for name, row in FAMILIES.items() if config.get("architectures") == [row.architecture]), None)
    return _family(config, "model_type", FAMILIES, config, default=named)


def _family(
    names: Settings, key: str, families: dict[str, Family], settings: Settings, default: str | None = None
) -> Family:
    """The row of `families` that `key` of `names` gives."""
    subject = "the models that run are"
    if _mixture.is_declared(settings):  # a GGUF file calls Mixtral "llama"
        subject = "this is a mixture of experts, and those that run are"
        families = {name: family for name, family in families.items() if family.experts}
    name = names.get(key, default)
    if not isinstance(name, str) or name not in families:
        raise names.error(key, f"{subject} {checks.one_of([repr(name) for name in families])}")
    return families[name]


def _sizes(settings: Settings, *, context: int, head_dim: int | None = None, kv_heads: int | None = None) -> _Sizes:
    """The keywords are the defaults."""
    hidden = settings.count("hidden_size", most=_MOST_FEATURES)
    heads = settings.count("num_attention_heads", most=_MOST_HEADS)
    if kv_heads is None or heads % kv_heads:
        kv_heads = heads
    kv_heads = settings.count("num_key_value_heads", kv_heads, most=_MOST_HEADS)
    if heads % kv_heads:
        raise settings.error("num_key_value_heads", f"it must divide the {heads} query heads")
    head_dim = settings.count("head_dim", head_dim or hidden // heads, most=_MOST_FEATURES)
    if head_dim not in (64, 128, 256):
        raise ValueError(f"{settings.file}: the heads have {head_dim} features; attention needs 64, 128 or 256")
    return _Sizes(
        layers=settings.count("num_hidden_layers", most=_MOST_LAYERS),
        hidden=hidden,
        intermediate=settings.count("intermediate_size", most=_MOST_FEATURES),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        context=settings.count("max_position_embeddings", context, most=MOST_POSITIONS),
        eps=settings.real("rms_norm_eps", 1e-6, least=1e-30, most=1),
    )


def _layer_types(config: Settings, family: Family, layers: int) -> tuple[list[str], int | None]:
    """The type of each layer, and the window of those that slide."""
    window = _window(config, family)
    listed = config.get("layer_types")
    if not listed:
        first, step = layers if window is None else 0, 2 if family.windows is Windows.EVEN_LAYERS else 1
        if window and family.windows is Windows.LATER_LAYERS_IF_ON:
            first = config.count("max_window_layers", family.first_window_layer, least=0, most=MOST_POSITIONS)
        return [_SLIDING if layer in range(first, layers, step) else _FULL for layer in range(layers)], window

    if not isinstance(listed, list):
        raise config.error("layer_types", f"it must be a list of {_FULL!r} and {_SLIDING!r}")
    for layer, name in enumerate(listed):
        if name not in (_FULL, _SLIDING):
            raise config.error("layer_types", f"layer {layer} is {name!r:.50}, but only {_FULL!r} and {_SLIDING!r} run")
    if _SLIDING not in listed:  # then its length is of no account, and people who drop layers leave it as it was
        return [_FULL] * layers, None
    if len(listed) != layers:
        raise config.error("layer_types", f"it has {len(listed)} entries for {layers} layers")
    if window is None:
        switch = " with use_sliding_window true" * family.windows.has_switch
        reason = "this family has none" if family.windows is Windows.NEVER else f"there is no sliding_window{switch}"
        raise config.error("layer_types", f"some layers have a sliding window, but {reason}")
    return listed, window


def _window(config: Settings, family: Family) -> int | None:
    switched_on = config.flag("use_sliding_window")
    # A null, unlike an absent key, is no window.
    if config.values.get("sliding_window", family.window) is None:
        return None
    if family.windows is Windows.NEVER:
        if switched_on and config.get("sliding_window"):
            raise config.error("use_sliding_window", "this family has no sliding-window layers")
        return None
    if family.windows.has_switch and not switched_on:
        return None
    return config.count("sliding_window", family.window, most=MOST_POSITIONS)


def _gguf_windows(metadata: Settings, family: Family, layers: int, context: int) -> list[int | None]:
    """Of each layer."""
    if family.windows is Windows.EVEN_LAYERS:
        window = metadata.count("sliding_window", most=MOST_POSITIONS)
        return [None if layer % 2 else window for layer in range(layers)]
    if 0 < metadata.count("sliding_window", 0, least=0, most=MOST_POSITIONS) < context:
        raise metadata.error("sliding_window", "llama.cpp ignores it in this architecture, and other engines do not")
    return [None] * layers


def _before_dual_chunks(config: Settings) -> int:
    """Qwen's models for a million tokens renumber positions from their second chunk on. The first runs as usual."""
    chunks = config.section("dual_chunk_attention_config")
    if not chunks.values:
        return MOST_POSITIONS
    size = chunks.count("chunk_size", most=MOST_POSITIONS)
    return size - chunks.count("local_size", 0, least=0, most=size - 1)


def _cache(blocks: list[Settings]) -> tuple[bool, str | None]:
    """A cache of a kind that does not run is no error yet, since a 16-bit one can take its place."""
    try:
        declarations = [_understood.declares_fp8_cache(block) for block in blocks]
    except ValueError as error:
        return True, str(error)
    return any(declarations), None
