"""What a model's tensors are called. The code uses Hugging Face's names, and translates them for GGUF."""

import re

from jax_nvfp4.models._families.table import Family

EMBEDDING, HEAD, NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"

# A layer's linears, in groups that read the same activations.
QKV = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
OUT = ("self_attn.o_proj",)
GATE_UP = ("mlp.gate_proj", "mlp.up_proj")
DOWN = ("mlp.down_proj",)
SINKS = "self_attn.sinks"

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
    **{f"mlp.experts.{linear}_proj": f"ffn_{linear}_exps" for linear in ("gate", "up", "gate_up", "down")},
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
    r"^(base_model\.model\.)?(model\.)?(layers|embed_tokens|norm|lm_head)\."
    r"|^(blk|token_embd|token_embd_norm|output|output_norm|position_embd|rope_factors_long|rope_factors_short)\."
)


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
