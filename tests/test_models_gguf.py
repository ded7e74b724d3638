"""GGUF metadata: it gives the result of the same settings in config.json, or an error that names the key."""

import re

import gguf
import numpy as np
import pytest
from checkpoints import DATA, GGUF_TOLERANCE, TOLERANCE, read, write_gguf
from edited import EXPECTED, add_mlp_biases
from oracle import ggml_values, relative_error

from jax_nvfp4 import models
from jax_nvfp4.models import _config

WANT = read(EXPECTED)
SIZES = {"block_count": 2, "embedding_length": 128, "feed_forward_length": 96, "context_length": 512}
SIZES |= {"attention.head_count": 2, "attention.head_count_kv": 1}
SETTINGS = {
    "llama": SIZES | {"rope.freq_base": 5e5, "attention.layer_norm_rms_epsilon": 1e-5},
    "qwen2": SIZES | {"rope.freq_base": 1e6, "attention.layer_norm_rms_epsilon": 1e-6},
}
BASES = {"llama": "llama3_bf16", "qwen2": "qwen2_bf16"}
YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 128}

pytestmark = pytest.mark.filterwarnings("error:.*does not use")


def converted(folder, settings, architecture="llama", edit=None, extra=None, general=None):
    """One of the unquantized checkpoints as llama.cpp's converter writes it, with `extra` tensors."""
    tensors = read(DATA / BASES[architecture])
    if edit:
        edit(tensors)
    names, renamed = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], 2), {}
    for key, value in tensors.items():
        if architecture == "llama" and ("q_proj" in key or "k_proj" in key):
            value = value.reshape(-1, 2, 32, *value.shape[1:]).swapaxes(1, 2).reshape(value.shape)
        renamed[names.get_name(key, (".weight", ".bias"))] = value.astype("f2" if value.ndim == 2 else "f4")
    metadata = {f"{architecture}.{key}": value for key, value in (SETTINGS[architecture] | settings).items()}
    return write_gguf(folder / "model.gguf", renamed | (extra or {}), architecture, metadata | (general or {}))


def error_of(model, architecture, want=None):
    stored = read(DATA / f"{BASES[architecture]}.expected.safetensors")
    return relative_error(model.logits(stored["tokens"][None])[0], stored["logits"] if want is None else want)


@pytest.mark.parametrize("architecture", BASES)
def test_biases_rope_factors_or_no_head(tmp_path, architecture):
    extra = {}
    if architecture == "llama":
        frequencies = read(DATA / "llama3_bf16.expected.safetensors")["inv_freq"]
        extra["rope_freqs.weight"] = (5e5 ** (-np.arange(32) / 32) / frequencies).astype("f4")
    converted(tmp_path, {}, architecture, extra=extra, general={"tokenizer.ggml.eos_token_id": 9})
    model = models.load(tmp_path)
    assert error_of(model, architecture) <= TOLERANCE and model._network.config.end_tokens == (9,)


@pytest.mark.parametrize(
    ("name", "settings", "edit"),
    [("linear", {"rope.scale_linear": 4.0}, None), ("yarn", YARN, None), ("mlp biases", {}, add_mlp_biases)],
)
def test_logits_are_transformers(tmp_path, name, settings, edit):
    model = models.load(converted(tmp_path, settings, edit=edit))
    assert error_of(model, "llama", WANT[f"{name}: logits"]) <= TOLERANCE


@pytest.mark.parametrize(
    ("settings", "factor"),
    [
        ({"rope.scaling.factor": 2.0}, 2),
        ({"rope.scaling.type": "linear", "rope.scaling.factor": 2.0, "rope.scale_linear": 8.0}, 2),
        ({"rope.scaling.type": "linear", "rope.scale_linear": 8.0}, 8),
        ({"rope.scaling.type": "none", "rope.scaling.factor": 2.0}, 1),
        ({"rope.scaling.type": "yarn"}, 1),
        ({"rope.scaling.factor": 0.0, "rope.scale_linear": 8.0}, 1),
        ({"rope.scaling.finetuned": True, "rope.dimension_count": 64, "attention.value_length": 64}, 1),
        ({"attention.causal": True, "attention.scale": 0.125, "attention.sliding_window": 512, "expert_count": 0}, 1),
        ({"expert_used_count": 0, "tensor_data_layout": "Meta AI original pth", "pooling_type": 3}, 1),
    ],
)
def test_linear_scaling_and_settings_that_change_nothing(tmp_path, settings, factor):
    [rope] = _config.from_gguf(converted(tmp_path, settings)).ropes
    np.testing.assert_allclose(rope.frequencies, WANT["nulls: frequencies"] / factor, rtol=1e-5)
    assert rope.magnitude == 1


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("yarn without the original length", {"rope.scaling.original_context_length": 0}),
        ("yarn with betas", {"rope.scaling.yarn_beta_fast": 8.0, "rope.scaling.yarn_beta_slow": 2.0}),
        ("yarn with an attention factor", {"rope.scaling.attn_factor": 1.25 / (1 + 0.1 * float(np.log(4)))}),
    ],
)
def test_yarn(tmp_path, name, settings):
    [rope] = _config.from_gguf(converted(tmp_path, YARN | settings)).ropes
    np.testing.assert_allclose(rope.frequencies, WANT[f"{name}: frequencies"], rtol=1e-5)
    np.testing.assert_allclose(rope.magnitude, WANT[f"{name}: magnitude"], rtol=1e-6)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("attention.causal", False),
        ("attention.scale", 0.5),
        ("attention.value_length", 128),
        ("attention.sliding_window", 24),
        ("attention.max_alibi_bias", 8.0),
        ("attention.clamp_kqv", 8.0),
        ("attention.head_count_kv", [1, 2]),
        ("attention.layer_norm_rms_epsilon", float("nan")),
        ("attention.something_new", 1),
        ("attn_logit_softcapping", 50.0),
        ("logit_scale", 8.0),
        ("block_count", 2**24),
        ("rope.freq_base", float("inf")),
        ("rope.dimension_count", 32),
        ("rope.dimension_sections", [8, 12, 12]),
        ("rope.scaling.type", "longrope"),
        ("rope.scaling.factor", -1.0),
        ("rope.scaling.yarn_attn_factor", 0.5),
        ("rope.scaling.yarn_ext_factor", 0.0),
        ("rope.scaling.yarn_log_multiplier", 0.1),
    ],
)
def test_a_key_that_is_not_implemented_is_named(tmp_path, key, value):
    with pytest.raises(ValueError, match=re.escape(f"model.gguf: llama.{key} is ")):
        models.load(converted(tmp_path, YARN | {key: value}))


def test_q2_k_and_q3_k_in_a_model(tmp_path):
    """Random blocks, whose values the gguf package gives, in a Llama's reordered rows and in its tables."""
    rng = np.random.default_rng(0)
    shapes = {"token_embd": 40, "output": 40, "blk.0.attn_k": 64, "blk.0.attn_v": 64}
    shapes |= {f"blk.0.{name}": 256 for name in ("attn_q", "attn_output", "ffn_gate", "ffn_up", "ffn_down")}
    packed = {f"{name}.weight": np.ones(256, "f4") for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm")}
    plain = dict(packed)
    for name, n in shapes.items():
        kind = "Q2_K" if name.endswith(("embd", "_q", "_k", "_gate", "_up")) else "Q3_K"
        blocks = rng.integers(0, 256, (n, gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]][1]), np.uint8)
        scales = np.array([2e-3, 3e-3] if kind == "Q2_K" else [1e-3], "f2").view(np.uint8)
        blocks[:, -len(scales) :] = scales
        packed[f"{name}.weight"] = (blocks, kind)
        plain[f"{name}.weight"] = ggml_values(blocks, kind).astype("f4")
    sizes = SIZES | {"block_count": 1, "embedding_length": 256, "feed_forward_length": 256, "attention.head_count": 4}
    metadata = {f"llama.{key}": value for key, value in sizes.items()}
    got, want = (
        np.asarray(models.load(write_gguf(tmp_path / name, tensors, "llama", metadata)).logits([np.arange(40)]))
        for name, tensors in (("packed.gguf", packed), ("plain.gguf", plain))
    )
    assert relative_error(got, want) <= GGUF_TOLERANCE


def test_an_adapter_is_no_model(tmp_path):
    with pytest.raises(ValueError, match=r"general\.type is 'adapter'; merge"):
        models.load(converted(tmp_path, {}, general={"general.type": "adapter"}))


@pytest.mark.parametrize("name", ["blk.1.attn_sinks.weight", "blk.0.attn_q_norm.weight", "output.bias"])
def test_an_unused_tensor_is_an_error(tmp_path, name):
    with pytest.raises(ValueError, match=f"does not use {name},"):
        models.load(converted(tmp_path, {}, extra={name: np.ones(64, "f4")}))
