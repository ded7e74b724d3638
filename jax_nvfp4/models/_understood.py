"""The settings that a model's files may have besides those that `_config` reads, with the values that change nothing.

The quantization of weights is judged in `_io/quantization.py`, and RoPE's own settings in `_rope.py`.
"""

import functools
import math
import re

from jax_nvfp4._io import quantization
from jax_nvfp4._io.settings import Rule, Settings, anything
from jax_nvfp4.models._families import Family
from jax_nvfp4.models._rope import whole_heads

# Every tool that touches a config.json leaves keys of its own there, so an unknown key is an error only if its name
# has one of these words...
_MATTERS = re.compile(
    r"(^|_)(attention|attn|qk|qkv|causal|bidirectional|window|sliding|swa|alibi|m?rope|nope|rotary|yarn|ntk"
    r"|quant[a-z]*|softcap[a-z]*|multipliers?|logits?_scal[a-z]*|position_embedding|per_layer)(_|$)"
)
# ...and is not about training, the choice of a kernel, images, who made the file, or a bias, which the tensors show.
_HARMLESS = re.compile(
    r"^_|dropout|pdrop|recompute|flash|implementation|fuse|fusion|fp32|^mm_|vision|version|_by$|(qkv|o|out|proj)_bias$"
)

_ACTIVATIONS = {"gelu": ("gelu_pytorch_tanh", "gelu_new")}  # names of the tanh form

# Other families' ways to choose and to weigh experts, which some engines would apply to these too.
_ROUTING: dict[str, Rule] = {
    "norm_topk_prob": (True,),
    "scoring_func": ("softmax",),
    "routed_scaling_factor": (1,),
    **dict.fromkeys(("n_group", "topk_group"), (0, 1)),
}


def _matters(key: str) -> bool:
    return bool(_MATTERS.search(key.lower())) and not _HARMLESS.search(key.lower())


def _softmax_scale(family: Family, head_dim: int) -> Rule:
    if family.softmax_scale:
        return (family.softmax_scale,)

    def check(settings: Settings, key: str) -> None:
        scale = settings.real(key, least=0, most=1e6)
        if scale and not math.isclose(scale, head_dim**-0.5, rel_tol=1e-6):
            raise settings.error(key, f"only 1 / sqrt({head_dim}), for the size of a head, is supported")

    return check


def check_json(config: Settings, family: Family, head_dim: int) -> None:
    rules: dict[str, Rule] = {
        **dict.fromkeys(("hidden_act", "hidden_activation"), _ACTIVATIONS.get(family.glu, ("silu", "swish"))),
        **dict.fromkeys(("is_causal", "causal", "causal_attention", "use_rope", "scale_attn_weights"), (True,)),
        **dict.fromkeys(("qk_norm", "use_qk_norm", "qk_layernorm"), (family.qk_norm,)),
        **dict.fromkeys(("embedding_multiplier", "residual_multiplier", "logits_scaling", "logit_scale"), (1,)),
        **dict.fromkeys(("rope_ratio", "rope_scaling_factor"), (1,)),
        **dict.fromkeys(("rotary_pct", "rotary_percent", "rope_pct"), whole_heads),
        "rotary_dim": functools.partial(whole_heads, whole=head_dim),
        "rope_type": ("default",),
        "position_embedding_type": ("rope", "rotary"),
        "attention_multiplier": _softmax_scale(family, head_dim),
        "query_pre_attn_scalar": (family.softmax_scale**-2 if family.softmax_scale else head_dim,),
        # These are read only where they apply.
        **dict.fromkeys(("rope_theta", "sliding_window", "use_sliding_window", "max_window_layers"), anything),
        **dict.fromkeys(quantization.BLOCK_KEYS, anything),  # which are judged with the outer model's
        "output_attentions": anything,
        "sparse_attention_config": anything,  # ModelOpt's leave to skip scores too small to count
    }
    rules |= family.rules
    if family.experts:
        rules |= _ROUTING
    config.check_rest(rules, _matters)


def check_around(outer: Settings, text: Settings) -> None:
    """A multimodal model's own settings. One that is about the text model counts only in `text_config`."""

    def repeats(settings: Settings, key: str) -> None:
        if settings.get(key) and settings.get(key) != text.values.get(key):
            raise settings.error(key, "the text model reads its settings from text_config, so put it there")

    outer.check_rest(dict.fromkeys(filter(_matters, outer.values), repeats), _matters)


def check_gguf(metadata: Settings, family: Family, head_dim: int) -> None:
    """Every key under the architecture's name describes the model, so all of them matter."""
    rules: dict[str, Rule] = {
        "attention.causal": (True,),
        "attention.value_length": (head_dim,),
        "attention.scale": _softmax_scale(family, head_dim),
        "tensor_data_layout": ("reference", "Meta AI original pth"),
        "rope.scaling.yarn_ext_factor": (1, -1),  # -1 is "not set"
        **dict.fromkeys(("logit_scale", "embedding_scale", "residual_scale"), (1, 0)),  # and so is 0
        "expert_weights_scale": (1, 0),
        "expert_weights_norm": (True,),
        "expert_gating_func": (0, 1, 3),  # not set; a softmax before the choice; one after it
        **dict.fromkeys(("expert_group_count", "expert_group_used_count"), (0, 1)),
        **dict.fromkeys(("vocab_size", "rope.scaling.finetuned", "attention.layer_norm_epsilon"), anything),
        **dict.fromkeys(("pooling_type", "classifier.output_labels"), anything),  # for other results than logits
        "feed_forward_length": anything,  # in a model that has only experts
    }
    if family.rotary_fraction:
        rules["rope.dimension_sections"] = anything  # for images
    metadata.check_rest(rules)


def declares_fp8_cache(block: Settings) -> bool:
    """Whether a block of quantization settings asks for an FP8 cache. One that asks for another kind is an error."""
    declared = False
    for key in ("kv_cache_scheme", "kv_cache_quant_algo"):
        if not block.get(key) or str(block.get(key)).lower() == "none":
            continue
        declared = True
        if not isinstance(block.get(key), dict):
            block.choice(key, ["FP8", "static"])  # the second is how checkpoints of `quant_method: fp8` say it
            continue
        scheme = block.section(key)
        scheme.choice("type", ["float"])
        scheme.choice("num_bits", [8])
        records = dict.fromkeys(("observer", "observer_kwargs", "scale_dtype", "zp_dtype"), anything)
        scheme.check_rest({"dynamic": (False,), "strategy": ("tensor",), "symmetric": (True,), **records})
    return declared
