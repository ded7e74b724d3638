"""A model's sizes and settings, from a folder's JSON files or a GGUF file's metadata."""

import dataclasses
from pathlib import Path
from typing import Any, NamedTuple

from jax_nvfp4._base import checks
from jax_nvfp4._io import quantization
from jax_nvfp4._io.settings import Settings
from jax_nvfp4.models import _end_tokens, _mixers, _mixture, _understood
from jax_nvfp4.models._families import FAMILIES, Family
from jax_nvfp4.models._mixers import MOST_HEADS, Mixers, Sizes
from jax_nvfp4.models._mixture import Mixture
from jax_nvfp4.models._rope import MOST_POSITIONS, Rope
from jax_nvfp4.models._weights import DeltaHeads, Heads

# Far above any real model's: Llama 3.1 405B has 126 layers and an MLP of 53,248.
_MOST_LAYERS, _MOST_FEATURES = 1024, 2**20

_ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin")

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
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
    "linear_key_head_dim": "ssm.state_size",
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "hidden_size_per_layer_input": "embedding_length_per_layer_input",
    "num_kv_shared_layers": "attention.shared_kv_layers",
}
# Where layers differ, these may have a value for each.
_GGUF_ARRAYS = ("attention.head_count_kv", "attention.sliding_window_pattern", "attention.recurrent_layers")


class Biases(NamedTuple):
    """Which linears have biases. None leaves it to the tensors."""

    qkv: bool | None
    out: bool | None
    mlp: bool | None


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Config:
    family: Family
    layers: int
    hidden: int
    intermediate: int  # the width of a plain MLP, or of a shared expert
    heads: int  # of Q
    context: int
    eps: float
    logit_cap: float | None
    mixers: tuple[Heads | DeltaHeads, ...]  # of each layer
    ropes: tuple[Rope, ...]
    mixture: Mixture | None
    biases: Biases
    tied: bool
    end_tokens: tuple[int, ...]
    draft_blocks: range = range(0)  # those of a GGUF file that follow the layers, for MTP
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
    outer = Settings.read(file)
    family = _json_family(outer)
    is_nested = family.multimodal and outer.get("text_config") is not None
    config = outer.section("text_config") if is_nested else outer
    assumed = {key: value for key, value in family.defaults.items() if config.values.get(key) is None}
    config = dataclasses.replace(config, values={**config.values, **assumed})
    quantized_cache, cache_problem = _cache(quantization.checked_blocks(outer))
    sizes = _sizes(config, family)
    mixers = _mixers.from_json(config, family, sizes)

    bias = None if config.get("attention_bias") is None else config.flag("attention_bias")
    mlp_bias = config.flag("mlp_bias")
    if bias and family.gated_attention:
        raise config.error("attention_bias", "biases on gated attention are not supported")
    result = Config(
        **_common(config, family, sizes, mixers),
        mixture=_mixture.from_json(config, family, sizes.layers),
        biases=Biases(_qkv_bias(family, bias), None if family.qkv_bias else bias, mlp_bias),
        tied=outer.flag("tie_word_embeddings", config.flag("tie_word_embeddings")),
        end_tokens=tuple(dict.fromkeys(_end_tokens.of_folder(outer))),
        quantized_cache=quantized_cache,
        cache_problem=cache_problem,
    )
    _understood.check_json(config, family, mixers.head_dim)
    if is_nested:
        _understood.check_around(outer, config)
    return result


def from_gguf(file: Path) -> Config:
    from jax_nvfp4._io.gguf_files import read_model  # which needs the gguf package

    first, tensors = read_model(file)
    general = Settings(first.file, first.settings("general."), "general.")
    if general.get("type") == "adapter":
        raise general.error("type", "merge the adapter into its model first, with llama-export-lora")
    prefix = f"{first.text('general.architecture')}."
    values = first.settings(prefix)
    metadata = Settings(first.file, values, prefix, _GGUF_KEYS)
    families = {family.gguf: family for family in FAMILIES.values() if family.gguf}
    family = _family(general, "architecture", families, metadata)
    if family.global_heads or family.delta_nets:
        values |= {key: first.numbers(prefix + key) for key in _GGUF_ARRAYS if values.get(key) == first.AN_ARRAY}

    sizes = _sizes(metadata, family)
    blocks = sizes.layers
    if family.delta_nets:
        sizes = sizes._replace(layers=blocks - metadata.count("nextn_predict_layers", 0, least=0, most=blocks - 1))
    mixers = _mixers.from_gguf(metadata, family, sizes, tensors)
    result = Config(
        **_common(metadata, family, sizes, mixers),
        mixture=_mixture.from_gguf(metadata, family, sizes.layers),
        biases=Biases(qkv=_qkv_bias(family, None), out=None, mlp=None),
        tied=True,  # if the file has no head
        end_tokens=tuple(dict.fromkeys(_end_tokens.of_gguf(first))),
        draft_blocks=range(sizes.layers, blocks),
    )
    _understood.check_gguf(metadata, family, mixers.head_dim)
    return result


def _qkv_bias(family: Family, declared: bool | None) -> bool | None:
    return False if family.gated_attention else family.qkv_bias or declared


def _json_family(config: Settings) -> Family:
    """The text model of a multimodal one may be saved alone, with `_text` after its type."""
    for name, row in FAMILIES.items():
        if row.multimodal and config.get("model_type") == f"{name}_text":
            return row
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


def _sizes(settings: Settings, family: Family) -> Sizes:
    for key, reason in family.refused.items():
        if settings.get(key):
            raise settings.error(key, reason)
    return Sizes(
        hidden=settings.count("hidden_size", most=_MOST_FEATURES),
        heads=settings.count("num_attention_heads", most=MOST_HEADS),
        layers=settings.count("num_hidden_layers", most=_MOST_LAYERS),
        context=settings.count("max_position_embeddings", family.context, most=MOST_POSITIONS),
    )


def _common(settings: Settings, family: Family, sizes: Sizes, mixers: Mixers) -> dict[str, Any]:
    """The fields of a `Config` that come from either kind of file in the same way."""
    if not any(isinstance(heads, Heads) for heads in mixers.layers):
        raise settings.error("num_hidden_layers", "these are all delta nets, and a model needs a layer of attention")
    has_shared = family.experts and family.experts.shared
    width = "shared_expert_intermediate_size" if has_shared else "intermediate_size"
    has_cap = family.logit_cap and settings.get("final_logit_softcapping")
    return {
        "family": family,
        "layers": sizes.layers,
        "hidden": sizes.hidden,
        "heads": sizes.heads,
        "intermediate": settings.count(width, most=_MOST_FEATURES),
        "eps": settings.real("rms_norm_eps", 1e-6, least=1e-30, most=1),
        "logit_cap": settings.real("final_logit_softcapping", least=1e-6, most=1e6) if has_cap else None,
        "mixers": mixers.layers,
        "ropes": mixers.ropes,
        "context": min(_before_dual_chunks(settings), *(rope.context for rope in mixers.ropes)),
    }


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
