"""The families that run. Each is a row here, over the one decoder; no other code asks for a model's type."""

import dataclasses
import enum


class Windows(enum.Enum):
    """Which layers see only the last `sliding_window` tokens, in a config.json that lists no `layer_types`."""

    NEVER = enum.auto()
    EVERY_LAYER = enum.auto()
    LATER_LAYERS = enum.auto()  # those from `max_window_layers` on, if `use_sliding_window` is true


@dataclasses.dataclass(frozen=True, kw_only=True)
class Family:
    architecture: str  # transformers' class, by which a config.json without a `model_type` is known
    gguf: str | None = None  # `general.architecture`
    qk_norm: bool = False
    qkv_bias: bool = False  # whether Q, K and V have biases whatever `attention_bias` says
    windows: Windows = Windows.NEVER

    # What transformers assumes where config.json is silent.
    context: int
    head_dim: int | None = None  # None is the hidden size over the heads
    kv_heads: int | None = None  # None is one per query head
    window: int = 4096
    first_window_layer: int = 28


# By `model_type`. A GGUF file calls Mistral "llama", and transformers calls one with `layer_types` "ministral".
FAMILIES = {
    "llama": Family(architecture="LlamaForCausalLM", gguf="llama", context=2048),
    "mistral": Family(architecture="MistralForCausalLM", windows=Windows.EVERY_LAYER, context=131072, kv_heads=8),
    "ministral": Family(architecture="MinistralForCausalLM", windows=Windows.EVERY_LAYER, context=131072, kv_heads=8),
    "qwen2": Family(
        architecture="Qwen2ForCausalLM",
        gguf="qwen2",
        qkv_bias=True,
        windows=Windows.LATER_LAYERS,
        context=32768,
        kv_heads=32,
    ),
    "qwen3": Family(
        architecture="Qwen3ForCausalLM",
        gguf="qwen3",
        qk_norm=True,
        windows=Windows.LATER_LAYERS,
        context=32768,
        head_dim=128,
        kv_heads=32,
    ),
}
