"""config.json as people write it: each setting gives transformers' result, or an error that names it."""

import functools
import re

import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from checkpoints import DATA, TOLERANCE, read
from edited import (
    ABSENT,
    EXPECTED,
    FIRST_SLIDES,
    MISTRAL,
    MODELS,
    QWEN_WINDOW,
    ROPES,
    YARN,
    add_mlp_biases,
    drop_biases,
    old_rope,
    write_config,
    write_model,
)
from oracle import bits, relative_error
from test_models import one_step, scored, step_arguments

from jax_nvfp4 import models
from jax_nvfp4.models import _config

WANT = read(EXPECTED)
LINEAR = {"rope_type": "linear", "factor": 4.0}


def logits(model, base):
    return model.logits(read(DATA / f"{base}.expected.safetensors")["tokens"][None])[0]


@pytest.fixture
def config(tmp_path):
    return lambda base="qwen2_bf16", **settings: _config.from_folder(write_config(tmp_path, base, **settings))


@pytest.mark.parametrize("name", MODELS)
def test_logits_are_transformers(tmp_path, name):
    base, edit, settings = MODELS[name]
    model, want = models.load(write_model(tmp_path, base, edit, **settings)), WANT[f"{name}: logits"]
    tolerance = 1.3e-2 if edit is drop_biases else TOLERANCE  # without its biases, that model has 0.0089 on the CPU
    assert relative_error(logits(model, base), want) <= tolerance
    assert relative_error(read(DATA / f"{base}.expected.safetensors")["logits"], want) > 5 * tolerance


def test_mlp_biases_of_linears_that_cannot_be_interleaved(tmp_path):
    def edit(tensors):
        add_mlp_biases(tensors)
        tensors["model.layers.1.mlp.up_proj.weight"] = tensors["model.layers.1.mlp.up_proj.weight"].astype("f2")

    base, _, settings = MODELS["mlp biases"]
    model = models.load(write_model(tmp_path, base, edit, **settings))
    assert relative_error(logits(model, base), WANT["mlp biases: logits"]) <= TOLERANCE


@pytest.mark.parametrize("name", ROPES)
def test_rope_is_transformers(config, name):
    [rope] = config("llama3_bf16", **ROPES[name]).ropes
    np.testing.assert_allclose(rope.frequencies, WANT[f"{name}: frequencies"], rtol=1e-5)
    np.testing.assert_allclose(rope.magnitude, WANT[f"{name}: magnitude"], rtol=1e-6)


@pytest.mark.parametrize(
    "settings",
    [
        {"rope_scaling": {"type": "linear", "factor": 4}},  # beside rope_parameters, whose base it keeps
        {"rope_scaling": {"rope_type": None, "type": "linear", "factor": 4, "rope_theta": None}},
        {"rope_parameters": {"full_attention": LINEAR | {"rope_theta": 1e6}, "sliding_attention": None}},
        {"rope_parameters": {"full_attention": LINEAR, "rope_theta": 1e6, "rope_type": "default"}},
        {"rope_parameters": {"full_attention": {"rope_theta": 1e6}}, "rope_scaling": LINEAR},
        {"rope_parameters": None, "rope_theta": 1e6, "rope_scaling": {"full_attention": LINEAR}},
    ],
)
def test_rope_settings_that_are_mixed_or_nested(config, settings):
    [rope] = config(**settings).ropes
    np.testing.assert_allclose(rope.frequencies, read(DATA / "qwen2_bf16.expected.safetensors")["inv_freq"] / 4, 1e-5)


def test_each_type_of_layer_turns_by_its_own_rope(tmp_path):
    """With the second layer's attention silenced, only the first layer's RoPE can show."""

    def result(first, second):
        def silence(tensors):
            tensors["model.layers.1.self_attn.o_proj.weight"] = np.zeros((128, 128), jnp.bfloat16)

        nested = {"rope_parameters": {"sliding_attention": first, "full_attention": second}}
        folder = write_model(tmp_path, "qwen2_bf16", silence, **QWEN_WINDOW | FIRST_SLIDES | nested)
        return np.asarray(logits(models.load(folder), "qwen2_bf16"))

    mixed = result(LINEAR, YARN)
    assert relative_error(mixed, result(LINEAR, LINEAR)) <= 1e-3 < 0.05 < relative_error(mixed, result(YARN, YARN))


@pytest.mark.parametrize(
    ("settings", "context"),
    [
        (old_rope(**YARN | {"original_max_position_embeddings": 512}), 2048),
        (old_rope(**YARN | {"original_max_position_embeddings": 64}), 512),
        (old_rope(**LINEAR), 2048),
        ({"max_position_embeddings": ABSENT}, 32768),
        (MISTRAL | {"max_position_embeddings": ABSENT}, 131072),
        ({"max_position_embeddings": 4096.0}, 4096),
        ({"dual_chunk_attention_config": {"chunk_size": 256, "local_size": 8}}, 248),
    ],
)
def test_the_context(config, settings, context):
    assert config(**settings).context == context


@pytest.mark.parametrize(
    ("settings", "windows"),
    [
        (QWEN_WINDOW | {"use_sliding_window": False}, [None, None]),
        (QWEN_WINDOW | {"sliding_window": None}, [None, None]),
        (QWEN_WINDOW | {"sliding_window": ABSENT}, [None, 4096]),
        (QWEN_WINDOW | {"max_window_layers": 0}, [24, 24]),
        (QWEN_WINDOW | {"max_window_layers": ABSENT, "num_hidden_layers": 30}, [None] * 28 + [24, 24]),
        (QWEN_WINDOW | {"model_type": "qwen3", "sliding_window": ABSENT}, [None, 4096]),
        (QWEN_WINDOW | FIRST_SLIDES, [24, None]),
        (QWEN_WINDOW | {"layer_types": ["full_attention"] * 2}, [None, None]),
        (MISTRAL | {"sliding_window": ABSENT}, [4096, 4096]),
        (MISTRAL | {"sliding_window": None}, [None, None]),
        (MISTRAL | {"model_type": ABSENT}, [24, 24]),
        (MISTRAL | {"model_type": "llama"}, [None, None]),
    ],
)
def test_the_windows(config, settings, windows):
    assert [layer.window for layer in config(**settings).mixers] == windows


@pytest.mark.parametrize(
    ("model_type", "head_dim", "kv_heads"),
    [("llama", 64, 64), ("mistral", 64, 8), ("qwen2", 64, 32), ("qwen3", 128, 32)],
)
def test_each_family_has_its_own_defaults(config, model_type, head_dim, kv_heads):
    settings = {"model_type": model_type, "hidden_size": 4096, "num_attention_heads": 64}
    silent = config(**settings, num_key_value_heads=ABSENT)
    assert (silent.mixers[0].head_dim, silent.mixers[0].kv_heads) == (head_dim, kv_heads)
    assert config(**settings, num_key_value_heads=None).mixers[0].kv_heads == 64


def test_what_published_configurations_hold_besides_changes_nothing(config):
    besides = {
        "_name_or_path": "x",
        "_attn_implementation_autoset": True,
        "attn_implementation": "flash_attention_2",
        "_flash_attn_2_enabled": True,
        "attention_dropout": 0.1,
        "attention_softmax_in_fp32": True,
        "output_attentions": True,
        "add_cross_attention": False,
        "is_causal": True,
        "is_llama_config": True,
        "rope_interleaved": False,
        "use_mrope": False,
        "partial_rotary_factor": 1.0,
        "attention_multiplier": 0.125,
        "attn_logit_softcapping": None,
        "sliding_window": 131072,
        "unsloth_fixed": True,
        "unsloth_version": "2025.5.1",
        "transformers.js_config": {"kv_cache_dtype": {"fp16": "float16"}},
        "pretraining_tp": 2,
        "quantized_by": "x",
        "add_qkv_bias": True,
        "num_experts_per_tok": 2,
        "hidden_act": "swish",
        "quantization_config": None,
    }
    assert vars(config(**besides)) == vars(config())


def test_an_old_config_with_a_byte_order_mark_and_crlf(tmp_path, config):
    clean = config()
    write_config(tmp_path, "qwen2_bf16", **old_rope(1000000), layer_types=ABSENT, model_type=ABSENT)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id":\n[7, 2]}')
    for file in tmp_path.glob("*.json"):
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    assert vars(_config.from_folder(tmp_path)) == vars(clean) | {"end_tokens": (2, 7)}


REFUSED = {
    "model_type is 'gemma3'; the models that run are": {"model_type": "gemma3"},
    "model_type is ['llama']": {"model_type": ["llama"]},
    "mixture of experts": {"num_experts": 4},
    "hidden_act is 'gelu'": {"hidden_act": "gelu"},
    "is_causal is False": {"is_causal": False},
    "use_bidirectional_attention is True": {"use_bidirectional_attention": True},
    "attn_logit_softcapping is 50": {"attn_logit_softcapping": 50},
    "attention_multiplier is 0.5": {"attention_multiplier": 0.5},
    "attention_chunk_size is 64": {"attention_chunk_size": 64},
    "logits_scaling is 8": {"logits_scaling": 8},
    "clip_qkv is 8": {"clip_qkv": 8},
    "use_qk_norm is True": {"use_qk_norm": True},
    "quantization is {'bits': 4}": {"quantization": {"bits": 4}},
    "quant_method is 'awq'": {"quantization_config": {"quant_method": "awq"}},
    # RoPE
    "rope_interleaved is True": {"rope_interleaved": True},
    "no_rope_layers is [1, 0]": {"no_rope_layers": [1, 0]},
    "rope_scaling.type is 'dynamic'": old_rope(type="dynamic", factor=2),
    "rope_parameters.rope_type is 'longrope'": {"rope_parameters": {"rope_type": "longrope"}},
    "rope_scaling.rope_type is missing; with a factor": old_rope(factor=2),
    "rope_parameters.factor is missing": {"rope_parameters": {"rope_type": "yarn"}},
    "low_freq_factor is missing": {"rope_parameters": {"rope_type": "llama3"}},
    "high_freq_factor is 1;": old_rope(rope_type="llama3", factor=8, low_freq_factor=4, high_freq_factor=1),
    "beta_slow is 64": old_rope(**YARN, beta_slow=64),
    "rope_scaling.attn_factor is 0.878": old_rope(**YARN, attn_factor=0.878),
    "rope_scaling.llama_4_scaling_beta is 0.1": old_rope(**YARN, llama_4_scaling_beta=0.1),
    "rope_scaling.alpha is 1000": old_rope(alpha=1000),
    "rope_scaling is 'linear'; it must be an object": {"rope_scaling": "linear"},
    "rope_parameters.full_attention is missing": {"rope_parameters": {"full_attention": None}},
    "rope_parameters.factor is 2": {"rope_parameters": {"full_attention": LINEAR, "factor": 2}},
    ": partial_rotary_factor is 0.5; RoPE on a part": {"partial_rotary_factor": 0.5},
    "rope_parameters.partial_rotary_factor is 0.5": {"rope_parameters": {"partial_rotary_factor": 0.5}},
    "rotary_dim is 32": {"rotary_dim": 32},
    # Windows
    "max_window_layers is '1'": QWEN_WINDOW | {"max_window_layers": "1"},
    "sliding_window is 0": MISTRAL | {"sliding_window": 0},
    "use_sliding_window is True; this family has no": QWEN_WINDOW | {"model_type": "llama"},
    "layer_types is 2; it must be a list": {"layer_types": 2},
    "layer 1 is 'linear_attention'": {"layer_types": ["full_attention", "linear_attention"]},
    "it has 1 entries for 2 layers": QWEN_WINDOW | {"layer_types": ["sliding_attention"]},
    "no sliding_window with use_sliding_window true": FIRST_SLIDES | {"sliding_window": 24},
    # Sizes
    "tie_word_embeddings is 'false'; it must be true or false": {"tie_word_embeddings": "false"},
    "the heads have 96 features": {"head_dim": 96},
    "hidden_size is missing": {"hidden_size": ABSENT},
    "num_hidden_layers is '2'; it must be an integer": {"num_hidden_layers": "2"},
    "num_hidden_layers is 16777216; it must be an integer from 1 to 1024": {"num_hidden_layers": 2**24},
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_setting_that_is_not_implemented_is_named(config, message):
    with pytest.raises(ValueError, match=rf"config\.json.*{re.escape(message)}"):
        config(**REFUSED[message])


@pytest.mark.parametrize(
    "value", [10**400, 1e300, float("inf"), float("nan"), -1, 1e-300, True, "8", [8]], ids=lambda value: str(value)[:6]
)
def test_every_number_has_limits(config, value):
    outer = ["hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim"]
    outer += ["num_hidden_layers", "max_position_embeddings", "rms_norm_eps", "sliding_window", "max_window_layers"]
    inner = ["rope_theta", "factor", "original_max_position_embeddings", "attention_factor", "beta_fast", "mscale"]
    cases = {key: {key: value} for key in outer} | {key: {"rope_parameters": YARN | {key: value}} for key in inner}
    for key, settings in cases.items():
        with pytest.raises(ValueError, match=rf"{key} is .{{1,50}}; it must be .* from .* to "):
            config(**QWEN_WINDOW | settings)


def everything(folder, **options):
    """A window in one layer, biases on every linear but one, and a RoPE for each type of layer."""
    nested = {"rope_parameters": {"sliding_attention": LINEAR, "full_attention": YARN}, "mlp_bias": True}
    return models.load(write_model(folder, "qwen2_bf16", add_mlp_biases, **QWEN_WINDOW | nested), **options)


def test_windows_biases_and_yarn_add_no_call_on_cuda(tmp_path):
    calls = oracle.cuda_calls(one_step, *step_arguments(everything(tmp_path)))
    assert calls == ["chain", "matmul", "logsumexp"]


@pytest.mark.gpu
@pytest.mark.parametrize(
    "load",
    [
        everything,
        functools.partial(everything, quantize="nvfp4", quantize_head="fp8", kv_dtype="float8_e4m3fn"),
        lambda _: models.load(DATA / "qwen3_fp8_yarn"),
    ],
    ids=["bf16", "quantized", "fp8 blocks"],
)
def test_sampling_equals_scoring_with_windows_biases_and_yarn(tmp_path, load):
    model, rng = load(tmp_path), np.random.default_rng(0)
    given = [rng.integers(3, 96, length).tolist() for length in (250, 1, 400, 129, 10, 23, 24, 63)]
    out = model.generate(given, 24, temperature=1.0, end_tokens=())
    for got, want in zip(out.logprobs, scored(model, given, out), strict=True):
        assert np.isfinite(got).all()
        np.testing.assert_array_equal(bits(got), bits(want))
