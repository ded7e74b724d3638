"""Which tensors a layer has, by their Hugging Face names, and their shapes: `(inputs, outputs)` for a linear."""

from jax_nvfp4.models._config import Config
from jax_nvfp4.models._experts import StoredExperts
from jax_nvfp4.models._families import names as naming
from jax_nvfp4.models._families.names import DOWN, EMBEDDING, GATE_UP, HEAD, NORM, OUT, QKV
from jax_nvfp4.models._mixers import DELTA_HEAD_DIM, DELTA_TAPS
from jax_nvfp4.models._tensors import Tensors
from jax_nvfp4.models._weights import DeltaHeads

Shapes = dict[str, tuple[int, ...]]


def linears(config: Config, index: int) -> list[Shapes]:
    """Those that `quantize` converts, but for routed experts, in groups that read the same activations."""
    hidden, inner, heads, experts = config.hidden, config.intermediate, config.mixers[index], config.family.experts
    groups: list[tuple[tuple[str, ...], int, list[int]]]  # the names, their inputs, and each one's outputs
    if isinstance(heads, DeltaHeads):
        k, v = heads.key_heads * DELTA_HEAD_DIM, heads.value_heads * DELTA_HEAD_DIM
        groups = [(naming.DELTA_IN, hidden, [2 * k + v, v]), (naming.DELTA_OUT, v, [hidden])]
    else:
        q, kv = config.heads * heads.head_dim, heads.kv_heads * heads.head_dim
        outputs = [2 * q if config.family.gated_attention else q, kv, kv]
        groups = [(QKV[:2] if heads.v_from_k else QKV, hidden, outputs), (OUT, q, [hidden])]
    if not config.has_experts(index) or (experts and experts.beside_mlp):
        groups += [(GATE_UP, hidden, [inner, inner]), (DOWN, inner, [hidden])]
    elif experts and experts.shared:
        groups += [(naming.SHARED_GATE_UP, hidden, [inner, inner]), (naming.SHARED_DOWN, inner, [hidden])]
    return [{name: (k, n) for name, n in zip(names, outputs, strict=False)} for names, k, outputs in groups]


def small_linears(config: Config, index: int) -> Shapes:
    """Routers and gates, which `quantize` leaves as they are."""
    shapes: Shapes = {}
    if isinstance(heads := config.mixers[index], DeltaHeads):
        shapes |= dict.fromkeys(naming.DELTA_GATES, (config.hidden, heads.value_heads))
    if config.has_experts(index):
        assert config.mixture and config.family.experts
        shapes[config.family.experts.router] = (config.hidden, config.mixture.experts)
        if config.family.experts.shared:
            shapes[naming.SHARED_GATE] = (config.hidden, 1)
    return shapes


def _arrays(config: Config, index: int, is_gguf: bool) -> Shapes:
    family, heads = config.family, config.mixers[index]
    norms = ["input_layernorm", "post_attention_layernorm"]
    shapes: Shapes = {}
    if isinstance(heads, DeltaHeads):
        shapes[f"{naming.CONV}.weight"] = ((2 * heads.key_heads + heads.value_heads) * DELTA_HEAD_DIM, DELTA_TAPS)
        shapes |= dict.fromkeys(("linear_attn.A_log", "linear_attn.dt_bias"), (heads.value_heads,))
        shapes["linear_attn.norm.weight"] = (DELTA_HEAD_DIM,)
    elif family.qk_norm:
        shapes |= {f"self_attn.{kind}_norm.weight": (heads.head_dim,) for kind in "qk"}
    if family.sinks:
        shapes[naming.SINKS] = (config.heads,)
    if family.sandwich:
        norms += ["pre_feedforward_layernorm", "post_feedforward_layernorm"]
        shapes["layer_scalar"] = ()
    if config.has_experts(index):
        assert config.mixture and family.experts
        if family.experts.biases:
            shapes[f"{family.experts.router}.bias"] = (config.mixture.experts,)
        if family.experts.beside_mlp:
            norms += ["post_feedforward_layernorm_1", "pre_feedforward_layernorm_2", "post_feedforward_layernorm_2"]
            shapes["router.scale"] = (config.hidden,)
            if not is_gguf:  # which has them in the experts' global scales
                shapes[naming.EXPERT_SCALES] = (config.mixture.experts,)
    return {f"{name}.weight": (config.hidden,) for name in norms} | shapes


def layer_shapes(tensors: Tensors, config: Config, index: int) -> Shapes:
    """The tensors that a layer must have, but for its routed experts. A group's linears all have biases, or none."""
    declared = {QKV[0]: config.biases.qkv, OUT[0]: config.biases.out} | dict.fromkeys(
        (GATE_UP[0], DOWN[0]), config.biases.mlp
    )
    groups = linears(config, index)
    shapes = {
        f"{name}.weight": shape for group in (*groups, small_linears(config, index)) for name, shape in group.items()
    }
    shapes |= _arrays(config, index, tensors.is_gguf)
    for group in groups:
        has_biases = declared.get(next(iter(group)), False)
        if has_biases is None:
            has_biases = any(f"model.layers.{index}.{name}.bias" in tensors for name in group)
        if has_biases:
            shapes |= {f"{name}.bias": shape[1:] for name, shape in group.items()}
    return shapes


def layer_names(tensors: Tensors, config: Config, index: int) -> tuple[list[str], list[str]]:
    """The tensors that a layer must have, and those that it may have."""
    prefix = f"model.layers.{index}."
    required = [prefix + name for name in layer_shapes(tensors, config, index)]
    if config.has_experts(index):
        required += StoredExperts(tensors, config, prefix).names()
    return required, [f"{prefix}self_attn.{name.format(kind)}" for name in naming.KV_SCALES for kind in "kv"]


def require_all(tensors: Tensors, config: Config) -> list[str]:
    """Raises if a tensor of the model is missing. Gives those that it has no use for, but for the harmless ones."""
    required = [HEAD if HEAD in tensors else EMBEDDING] if config.tied else [EMBEDDING, HEAD]
    optional = [EMBEDDING]
    for index in range(config.layers):
        must_have, may_have = layer_names(tensors, config, index)
        required += must_have
        optional += may_have
    required.append(NORM)
    unused = tensors.besides(required + optional)
    tensors.require(required, unused)
    return unused
