"""The families that run. Each is a row here, over the one decoder; no other code asks for a model's type."""

import dataclasses
import enum
from collections.abc import Mapping
from typing import Any

from jax_nvfp4._io.settings import Rule, anything


class Windows(enum.Enum):
    """Which layers see only the last `sliding_window` tokens, in a config.json that lists no `layer_types`."""

    NEVER = enum.auto()
    EVERY_LAYER = enum.auto()
    EVEN_LAYERS = enum.auto()  # 0, 2, 4 and so on, in a GGUF file too
    LISTED = enum.auto()  # there must be a list, in a GGUF file too
    EVERY_LAYER_IF_ON = enum.auto()
    LATER_LAYERS_IF_ON = enum.auto()  # those from `max_window_layers` on

    @property
    def has_switch(self) -> bool:
        """Whether no layer has a window unless `use_sliding_window` is true."""
        return self in (Windows.EVERY_LAYER_IF_ON, Windows.LATER_LAYERS_IF_ON)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Experts:
    """What the mixtures of experts of a family have in common."""

    router: str  # its name in a layer
    names: tuple[str, ...] = ("mlp.experts",)  # what files call the experts
    switch: str | None = None  # the setting that says whether a model has experts, if some have none
    shared: bool = False  # whether every token takes one more, `mlp.shared_expert`, by a gate of its own
    beside_mlp: bool = False  # Gemma's run beside a plain MLP. Both have norms of their own, and so has the router
    width: str = "moe_intermediate_size"  # the key of an expert's width
    biases: bool = False  # of the router, and of every product
    interleaved: bool = False  # whether the outputs of a `gate_up_proj` alternate; if not, the gate's come first
    inputs_first: bool = False  # whether an unquantized stack is [E, K, N], and not [E, N, K]
    dense_layers: bool = False  # whether `mlp_only_layers` and `decoder_sparse_step` give some layers a plain MLP
    always_normalized: bool = True  # if not, `norm_topk_prob` says whether a token's gates add up to 1


@dataclasses.dataclass(frozen=True, kw_only=True)
class Family:
    architecture: str  # transformers' class, by which a config.json without a `model_type` is known
    gguf: str | None = None  # `general.architecture`
    gguf_names: Mapping[str, str] = dataclasses.field(default_factory=dict)  # where they are not the usual ones
    multimodal: bool = False  # whether the text model may lie inside a larger one, whose other parts are skipped
    needs_bos: bool = False  # whether a text begins with BOS, whatever the tokenizer's files say
    gains_from_zero: bool = False  # whether a norm's gain is 1 + its weight, except in a GGUF file
    sandwich: bool = False  # whether attention and the MLP are followed by norms too, and a layer ends with a scalar
    scaled_embedding: bool = False  # by the root of the hidden size
    logit_cap: bool = False  # whether `final_logit_softcapping` applies
    delta_nets: bool = False  # whether some layers are recurrent
    mtp: bool = False  # whether a checkpoint may have a head for multi-token prediction
    qk_norm: bool = False
    v_norm: bool = False  # which has no gains
    softmax_scale: float | None = None  # None is 1 / sqrt(head_dim)
    gated_attention: bool = False  # whether each head's rows of `q_proj` are followed by those of an output gate
    global_heads: bool = False  # whether the layers without a window have heads of their own kind
    rotary_fraction: float | None = None  # the default, if RoPE may turn only the first features of a head
    qkv_bias: bool = False  # whether Q, K and V have biases whatever `attention_bias` says
    sinks: bool = False
    windows: Windows = Windows.NEVER
    gguf_truncates_yarn: bool = True  # YaRN's `truncate`, for which GGUF has no key
    glu: str = "silu"  # as `matmul` takes it
    rules: Mapping[str, Rule] = dataclasses.field(default_factory=dict)  # for settings of its own that are not read
    refused: Mapping[str, str] = dataclasses.field(default_factory=dict)  # settings that do not run, and why
    experts: Experts | None = None

    # What transformers assumes where config.json is silent.
    context: int
    head_dim: int | None = None  # None is the hidden size over the heads
    kv_heads: int | None = None  # None is one per query head
    window: int = 4096
    first_window_layer: int = 28
    defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # any others, by their keys


_QWEN3_5 = Family(
    architecture="Qwen3_5ForConditionalGeneration",
    gguf="qwen35",
    gguf_names={"post_attention_layernorm": "post_attention_norm"},
    multimodal=True,
    gains_from_zero=True,
    delta_nets=True,
    mtp=True,
    qk_norm=True,
    gated_attention=True,
    rotary_fraction=0.25,
    rules={"attn_output_gate": (True,), "output_gate_type": ("swish", "silu")},  # the second is the delta nets'
    context=32768,
    head_dim=256,
    kv_heads=4,
)
_SMALL_GEMMAS = "Gemma 4's E2B and E4B, which have per-layer embeddings and share their caches, are not supported"

# By `model_type`. A GGUF file calls Mistral "llama", and transformers calls one with `layer_types` "ministral".
FAMILIES = {
    "llama": Family(architecture="LlamaForCausalLM", gguf="llama", context=2048),
    "mistral": Family(architecture="MistralForCausalLM", windows=Windows.EVERY_LAYER, context=131072, kv_heads=8),
    "ministral": Family(architecture="MinistralForCausalLM", windows=Windows.EVERY_LAYER, context=131072, kv_heads=8),
    "qwen2": Family(
        architecture="Qwen2ForCausalLM",
        gguf="qwen2",
        qkv_bias=True,
        windows=Windows.LATER_LAYERS_IF_ON,
        context=32768,
        kv_heads=32,
    ),
    "qwen3": Family(
        architecture="Qwen3ForCausalLM",
        gguf="qwen3",
        qk_norm=True,
        windows=Windows.LATER_LAYERS_IF_ON,
        context=32768,
        head_dim=128,
        kv_heads=32,
    ),
    "qwen3_moe": Family(
        architecture="Qwen3MoeForCausalLM",
        gguf="qwen3moe",
        qk_norm=True,
        windows=Windows.EVERY_LAYER_IF_ON,
        experts=Experts(router="mlp.gate", dense_layers=True, always_normalized=False),
        context=32768,
        kv_heads=4,
        defaults={"num_experts_per_tok": 8, "moe_intermediate_size": 768, "intermediate_size": 6144},
    ),
    "gpt_oss": Family(
        architecture="GptOssForCausalLM",
        gguf="gpt-oss",
        gguf_names={"post_attention_layernorm": "post_attention_norm"},
        sinks=True,
        windows=Windows.EVEN_LAYERS,
        gguf_truncates_yarn=False,
        glu="clamped_silu",
        rules={"swiglu_limit": (7.0,), "swiglu_alpha": (1.702,)},
        experts=Experts(
            router="mlp.router", width="intermediate_size", biases=True, interleaved=True, inputs_first=True
        ),
        context=131072,
        head_dim=64,
        kv_heads=8,
        window=128,
        defaults={
            "num_experts_per_tok": 4,
            "attention_bias": True,
            "rms_norm_eps": 1e-5,
            "rope_theta": 150000,
            "rope_parameters": {
                "rope_type": "yarn",
                "factor": 32,
                "truncate": False,
                "original_max_position_embeddings": 4096,
            },
        },
    ),
    "qwen3_5": _QWEN3_5,
    "qwen3_5_moe": dataclasses.replace(
        _QWEN3_5,
        architecture="Qwen3_5MoeForConditionalGeneration",
        gguf="qwen35moe",
        experts=Experts(router="mlp.gate", shared=True),
        kv_heads=2,
    ),
    "gemma4": Family(
        architecture="Gemma4ForConditionalGeneration",
        gguf="gemma4",
        gguf_names={"post_attention_layernorm": "post_attention_norm"},
        multimodal=True,
        needs_bos=True,
        sandwich=True,
        scaled_embedding=True,
        logit_cap=True,
        qk_norm=True,
        v_norm=True,
        softmax_scale=1.0,
        global_heads=True,
        windows=Windows.LISTED,
        glu="gelu",
        rules={"use_bidirectional_attention": ("vision",), "vocab_size_per_layer_input": anything},
        refused=dict.fromkeys(("hidden_size_per_layer_input", "num_kv_shared_layers"), _SMALL_GEMMAS),
        experts=Experts(
            router="router.proj", names=("experts", "moe.experts"), switch="enable_moe_block", beside_mlp=True
        ),
        context=131072,
        head_dim=256,
        kv_heads=4,
        window=512,
        defaults={
            "tie_word_embeddings": True,
            "rope_parameters": {
                "sliding_attention": {"rope_theta": 1e4},
                "full_attention": {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
            },
        },
    ),
}
