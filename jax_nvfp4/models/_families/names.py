"""What a model's tensors are called. The code uses Hugging Face's names, and translates them for GGUF."""

import re

from jax_nvfp4.models._families.table import Family

EMBEDDING, HEAD, NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"

# A layer's linears, in groups that read the same activations.
QKV = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
OUT = ("self_attn.o_proj",)
GATE_UP = ("mlp.gate_proj", "mlp.up_proj")
DOWN = ("mlp.down_proj",)
SHARED_GATE_UP = ("mlp.shared_expert.gate_proj", "mlp.shared_expert.up_proj")
SHARED_DOWN = ("mlp.shared_expert.down_proj",)
DELTA_IN = ("linear_attn.in_proj_qkv", "linear_attn.in_proj_z")
DELTA_OUT = ("linear_attn.out_proj",)

# Small linears which, like routers, are never quantized here.
DELTA_GATES = ("linear_attn.in_proj_a", "linear_attn.in_proj_b")
SHARED_GATE = "mlp.shared_expert_gate"

SINKS, CONV, EXPERT_SCALES = "self_attn.sinks", "linear_attn.conv1d", "router.per_expert_scale"

# The MTP head: its layer, its other tensors, and what those are called in the last block of a GGUF file.
MTP_LAYER, MTP_MIX, MTP_NORM = "mtp.layers.0.", "mtp.fc.weight", "mtp.norm.weight"
MTP_EMBEDDING_NORM, MTP_HIDDEN_NORM = "mtp.pre_fc_norm_embedding.weight", "mtp.pre_fc_norm_hidden.weight"
MTP_IN_GGUF = {
    MTP_EMBEDDING_NORM: "nextn.enorm.weight",
    MTP_HIDDEN_NORM: "nextn.hnorm.weight",
    MTP_MIX: "nextn.eh_proj.weight",
    MTP_NORM: "nextn.shared_head_norm.weight",
}

# The spellings of an FP8 cache's scales under `self_attn`, with {0} for "k" or "v".
KV_SCALES = (
    "{0}_proj.{0}_scale",
    "{0}_scale",
    "qkv_proj.{0}_scale",
    "attn.{0}_scale",
    "{0}_proj.output_scale",
    "kv_scale",
)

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
    SINKS: "attn_sinks.weight",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "mlp.gate": "ffn_gate_inp",
    "mlp.router": "ffn_gate_inp",
    **{
        f"{owner}.{linear}_proj": f"ffn_{linear}_exps"
        for owner in ("mlp.experts", "experts")
        for linear in ("gate", "up", "gate_up", "down")
    },
    # Qwen3.5
    **dict(
        zip(
            DELTA_IN + DELTA_GATES + DELTA_OUT,
            ("attn_qkv", "attn_gate", "ssm_alpha", "ssm_beta", "ssm_out"),
            strict=True,
        )
    ),
    CONV: "ssm_conv1d",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.norm": "ssm_norm",
    SHARED_GATE: "ffn_gate_inp_shexp",
    **{f"mlp.shared_expert.{linear}_proj": f"ffn_{linear}_shexp" for linear in ("gate", "up", "down")},
    # Gemma 4
    "pre_feedforward_layernorm": "ffn_norm",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    **{f"post_feedforward_layernorm{which}": f"post_ffw_norm{which}" for which in ("", "_1", "_2")},
    "layer_scalar": "layer_output_scale.weight",
    "router.proj": "ffn_gate_inp",
    "router.scale": "ffn_gate_inp.scale",
}
_GGUF_PARTS = re.compile(rf"({'|'.join(map(re.escape, _GGUF_NAMES))})\b")

_HARMLESS = (
    # Activations are never quantized.
    r"\.(input|output)_(scale|global_scale|zero_point)",
    r"\.(activation_scale|input_scale_ub|q_scale|q_zero_point|prob_scale|prob_output_scale)",
    # Records of the quantizer's work: its statistics, a matrix's shape, and rotations that are in the weights already.
    r"_quantizer\._amax",
    r"\.weight_shape",
    r"_weight_(input|output)\.(weight|perm)",
    # RoPE's frequencies come with the configuration.
    r"\.rotary_emb\.(inv_freq|cos_cached|sin_cached)",
    r"^rope_freqs\.weight",
)
_IS_HARMLESS = re.compile(f"({'|'.join(_HARMLESS)})$")
_CACHE_OFFSET = re.compile(r"\.[kv]_(bias|zero_point)$")
_TEXT_MODEL = re.compile(
    r"^(base_model\.model\.)?(model\.)?(language_model\.)?(model\.)?(layers|embed_tokens|norm|lm_head)\."
    r"|^(blk|token_embd|token_embd_norm|output|output_norm|position_embd|rope_factors_long|rope_factors_short)\."
)

# What a multimodal model has for images and sound, and the head that drafts further tokens (MTP).
_OTHER_PARTS = re.compile(r"(model\.)?(visual|vision_tower|embed_vision|audio_tower|embed_audio|mtp)\.")
_INSIDE_MULTIMODAL = re.compile(r"^model\.(?=(layers|embed_tokens|norm)\.)")
LANGUAGE_MODEL = "model.language_model."


def in_multimodal(name: str) -> str:
    return _INSIDE_MULTIMODAL.sub(LANGUAGE_MODEL, name)


def other_part(name: str) -> str | None:
    """The module that this tensor belongs to, if it is one that the logits of a text do not need."""
    return match[0].removesuffix(".") if (match := _OTHER_PARTS.match(name)) else None


def in_gguf(name: str, family: Family) -> str:
    return _GGUF_PARTS.sub(lambda part: family.gguf_names.get(part[0], _GGUF_NAMES[part[0]]), name)


def is_harmless(name: str) -> bool:
    """Whether the logits are known to be right without this tensor."""
    return bool(_IS_HARMLESS.search(name))


def is_cache_offset(name: str) -> bool:
    """Whether it is what a quantized cache subtracts from K or V, and adds back."""
    return bool(_CACHE_OFFSET.search(name))


def is_of_text_model(name: str) -> bool:
    """Whether a tensor lies between the tokens and the logits, unlike those of a vision tower or a second head."""
    return bool(_TEXT_MODEL.match(name))
