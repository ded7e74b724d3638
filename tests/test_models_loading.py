"""Checkpoints that are unusual or wrong, and `load`'s options."""

import json
import shutil
from pathlib import Path

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checkpoints import TOLERANCE
from oracle import relative_error
from safetensors.numpy import load_file

import jax_nvfp4
from jax_nvfp4 import models
from jax_nvfp4.models import _config

DATA = Path(__file__).parent / "data"
ATTENTION = "model.layers.0.self_attn."

pytestmark = pytest.mark.filterwarnings("error:.*does not use")


def variant(folder, name, edit=None, **settings):
    """A copy of a checkpoint, with `settings` in its config (None removes one) and `edit` applied to its tensors."""
    shutil.copytree(DATA / name, folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text()) | settings
    (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if v is not None}, indent=2))
    if edit:
        tensors = jax_nvfp4.load_weights(folder)
        edit(tensors)
        jax_nvfp4.save_weights(folder / "model.safetensors", tensors)
    return folder


def adding(extra):
    return lambda tensors: tensors.update(extra)


def error_of(model, name):
    want = load_file(DATA / f"{name}.expected.safetensors")
    return relative_error(model.logits(want["tokens"][None])[0], want["logits"])


def test_either_file_may_declare_an_fp8_cache(tmp_path):
    variant(tmp_path, "qwen3_modelopt", quantization_config=None)
    assert "float8_e4m3fn" in repr(models.load(tmp_path))
    (tmp_path / "hf_quant_config.json").unlink()
    assert "bfloat16" in repr(models.load(tmp_path))
    assert _config.from_folder(DATA / "qwen3_ct").quantized_cache
    assert not _config.from_folder(DATA / "qwen3_ct_mixed").quantized_cache


@pytest.mark.parametrize(
    ("scheme", "message"),
    [
        ({"num_bits": 8, "type": "float", "dynamic": True}, "kv_cache_scheme.dynamic is True"),
        ({"num_bits": 8, "type": "float", "strategy": "attn_head"}, "kv_cache_scheme.strategy is 'attn_head'"),
        ({"num_bits": 8, "type": "float", "symmetric": False}, "kv_cache_scheme.symmetric is False"),
        ({"num_bits": 8, "type": "float", "group_size": 16}, "kv_cache_scheme.group_size is 16"),
        ({"num_bits": 8, "type": "int"}, "kv_cache_scheme.type is 'int'"),
        ({"num_bits": 4, "type": "float"}, "kv_cache_scheme.num_bits is 4"),
        ("NVFP4", "kv_cache_scheme is 'NVFP4'"),
    ],
)
def test_another_kind_of_cache_needs_a_16_bit_one_asked_for(tmp_path, scheme, message):
    offset = adding({ATTENTION + "k_proj.k_bias": np.ones(64, "f4")})
    variant(tmp_path, "qwen2_bf16", offset, quantization_config={"kv_cache_scheme": scheme})
    for kv_dtype in (None, jnp.float8_e4m3fn):
        with pytest.raises(ValueError, match=f"{message}.*kv_dtype bfloat16"):
            models.load(tmp_path, kv_dtype=kv_dtype)
    assert error_of(models.load(tmp_path, kv_dtype="bfloat16"), "qwen2_bf16") <= TOLERANCE


@pytest.mark.parametrize(
    ("base", "settings", "message"),
    [
        (
            "qwen2_bf16",
            {"num_hidden_layers": 3},
            "'model.layers.2.self_attn.q_proj.weight' is missing, as are 11 more$",
        ),
        ("qwen2_bf16", {"num_hidden_layers": 1}, r"does not use model\.layers\.1\..* and 7 more, so"),
        ("qwen2_bf16", {"tie_word_embeddings": False}, "'lm_head.weight' is missing"),
        ("qwen2_bf16", {"mlp_bias": True}, "'model.layers.0.mlp.gate_proj.bias' is missing, as are 5 more"),
        ("qwen2_bf16", {"intermediate_size": 64}, r"gate_proj.weight' has shape \[96, 128\], but .* makes it \[64, "),
        ("llama3_bf16", {"attention_bias": False}, r"does not use model\.layers\.0\.self_attn\.k_proj\.bias"),
        ("qwen3_ct", {"model_type": "llama"}, r"does not use model\.layers\.0\.self_attn\.k_norm\.weight"),
    ],
)
def test_a_configuration_that_contradicts_the_tensors_is_refused(tmp_path, base, settings, message):
    with pytest.raises(ValueError, match=message):
        models.load(variant(tmp_path, base, **settings))


def test_attention_biases_count_where_the_configuration_is_silent(tmp_path):
    assert error_of(models.load(variant(tmp_path, "llama3_bf16", attention_bias=None)), "llama3_bf16") <= TOLERANCE


def test_qwen2_keeps_its_biases_whatever_the_configuration_says(tmp_path):
    assert error_of(models.load(variant(tmp_path, "qwen2_bf16", attention_bias=False)), "qwen2_bf16") <= TOLERANCE


@pytest.mark.parametrize("file", ["adapter_config.json", "adapter_model.safetensors"])
def test_an_adapter_is_not_passed_over(tmp_path, file):
    (variant(tmp_path, "qwen2_bf16") / file).write_text("{}")
    with pytest.raises(ValueError, match=f"{file} belongs to a PEFT adapter"):
        models.load(tmp_path)


@pytest.mark.parametrize(
    ("path", "options", "message"),
    [
        (DATA / "nothing", {}, "is not a file, a folder or a Hugging Face id"),
        (DATA / "qwen3_ct" / "model.safetensors", {}, "give the folder that holds config.json"),
        (DATA, {}, "config.json is missing"),
        (DATA / "blocks.gguf", {}, "general.architecture is"),
        (DATA / "qwen3_ct", {"quantize": True}, "quantize is True; it must be 'nvfp4', 'fp8' or None"),
        (DATA / "qwen3_ct", {"quantize_head": "int4"}, "quantize_head is 'int4'"),
        (DATA / "qwen3_ct", {"strict": "no"}, "strict is 'no'"),
        (DATA / "qwen3_ct", {"revision": "main"}, "revision is 'main'"),
        (DATA / "qwen3_ct", {"kv_dtype": "int8"}, "kv_dtype is int8"),
    ],
)
def test_mistakes_are_named(path, options, message):
    with pytest.raises((FileNotFoundError, TypeError, ValueError), match=message):
        models.load(path, **options)


@pytest.mark.parametrize(
    "name",
    [
        ATTENTION + "k_proj.k_bias",
        ATTENTION + "sinks",
        "model.layers.1.mlp.down_proj.bias",
        "base_model.model.model.layers.0.mlp.up_proj.lora_magnitude_vector",
        "model.norm.bias",
        "lm_head.bias",
    ],
)
def test_an_unused_tensor_of_the_text_model_is_an_error(tmp_path, name):
    variant(tmp_path, "qwen2_bf16", adding({name: np.ones(128, "f4")}))
    with pytest.raises(ValueError, match=f"does not use {name}, .*strict=False"):
        models.load(tmp_path)
    with pytest.warns(UserWarning, match=f"does not use {name}$") as caught:
        assert error_of(models.load(tmp_path, strict=False), "qwen2_bf16") <= TOLERANCE
    assert caught[0].filename == __file__


def test_harmless_tensors_are_passed_over_and_those_of_other_models_reported(tmp_path):
    harmless = ["rotary_emb.inv_freq", "q_proj.input_scale", "q_proj.input_zero_point", "q_scale", "k_scale", "v_scale"]
    names = [ATTENTION + name for name in harmless] + ["vision_tower.layers.0.bias"]
    variant(tmp_path, "qwen2_bf16", adding(dict.fromkeys(names, np.ones(1, "f4"))))
    with pytest.warns(UserWarning, match=r"does not use vision_tower\.layers\.0\.bias$"):
        models.load(tmp_path)


def test_missing_tensors_are_named_with_the_unexpected_ones(tmp_path):
    def rename(tensors):
        tensors[ATTENTION + "out_proj.weight"] = tensors.pop(ATTENTION + "o_proj.weight")

    with pytest.raises(ValueError, match=r"o_proj\.weight' is missing\. .* not expect .*\.out_proj\.weight$"):
        models.load(variant(tmp_path, "qwen2_bf16", rename), strict=False)


def with_scales(folder, scales):
    return variant(folder, "qwen2_bf16", adding({ATTENTION + k: np.asarray(v, "f4") for k, v in scales.items()}))


@pytest.mark.parametrize(
    "scales",
    [
        {"kv_scale": 0.5},
        {"k_scale": [0.5], "v_scale": [2]},
        {"qkv_proj.k_scale": 3, "qkv_proj.v_scale": 2},
        {"k_proj.output_scale": 3, "v_proj.output_scale": 2},
    ],
)
def test_kv_scales_under_each_spelling(tmp_path, scales):
    first, second = (
        models.load(with_scales(tmp_path, scales), kv_dtype=jnp.float8_e4m3fn)._network.weights.tree().layers
    )
    want = np.ravel(list(scales.values()))
    assert (first.mixer.k_scale, first.mixer.v_scale, second.mixer.k_scale) == (want[0], want[-1], 1)


@pytest.mark.parametrize(
    ("scales", "message"),
    [({"k_scale": 1}, "has no counterpart"), ({"kv_scale": [1, 2]}, "for all heads"), ({"kv_scale": 0}, "positive")],
)
def test_unusable_kv_scales_stop_only_an_fp8_cache(tmp_path, scales, message):
    with pytest.raises(ValueError, match=message):
        models.load(with_scales(tmp_path, scales), kv_dtype=jnp.float8_e4m3fn)
    assert models.load(tmp_path)._network.weights.tree().layers[0].mixer.k_scale == 1


def test_linears_that_cannot_be_joined(tmp_path):
    def edit(tensors):
        for name in (ATTENTION + "v_proj.weight", "model.layers.1.mlp.up_proj.weight"):
            tensors[name] = jax_nvfp4.quantize(jax_nvfp4.dequantize(tensors[name]), "f16")

    assert error_of(models.load(variant(tmp_path, "qwen2_bf16", edit)), "qwen2_bf16") <= TOLERANCE


@pytest.mark.slow
def test_tables_keep_their_format_and_a_tied_head_shares_one():
    weights = models.load(DATA / "qwen3_Q4_K_M.gguf", quantize="nvfp4")._network.weights.tree()
    stored = jax_nvfp4.load_weights(DATA / "qwen3_Q4_K_M.gguf")
    assert weights.embedding.nbytes == stored["token_embd.weight"].nbytes
    assert weights.layers[0].mlps[0].down.format == stored["blk.0.ffn_down.weight"].format
    tied = models.load(DATA / "qwen2_bf16", quantize="nvfp4")._network.weights.tree()
    assert jax.tree.leaves(tied.head)[0] is jax.tree.leaves(tied.embedding)[0]
    assert (tied.head.format, tied.layers[1].mixer.qkv.format) == ("bf16", "nvfp4")


@pytest.mark.parametrize("name", ["qwen2_bf16", "llama3_bf16"], ids=["tied", "untied"])
def test_the_head_is_quantized_on_request(name):
    stored = jax_nvfp4.load_weights(DATA / name)
    original = stored.get("lm_head.weight", stored["model.embed_tokens.weight"])
    weights = models.load(DATA / name, quantize_head="nvfp4")._network.weights.tree()
    assert (weights.embedding.format, weights.layers[0].mlps[0].down.format, weights.head.format) == (
        "bf16",
        "bf16",
        "nvfp4",
    )
    assert relative_error(jax_nvfp4.dequantize(weights.head), np.asarray(jax_nvfp4.dequantize(original), "f8")) <= 0.09


def test_quantizing_to_fp8():
    model = models.load(DATA / "qwen2_bf16", quantize="fp8", quantize_head="fp8")
    weights = model._network.weights.tree()
    layer, [mlp] = weights.layers[1], weights.layers[1].mlps
    assert {w.format for w in (layer.mixer.qkv, layer.out, mlp.gate_up, mlp.down, weights.head)} == {"fp8"}
    assert TOLERANCE < error_of(model, "qwen2_bf16") <= 0.1  # E4M3 moves each weight by about 3%


def test_a_nan_in_the_checkpoint_is_not_sampled_from(tmp_path):
    variant(tmp_path, "qwen2_bf16", lambda tensors: tensors.update({"model.norm.weight": np.full(128, np.nan, "f4")}))
    with pytest.raises(FloatingPointError, match=r"the logits of prompts\[0\] are NaN"):
        models.load(tmp_path).generate([[1]])


def test_only_what_is_needed_is_downloaded(tmp_path, monkeypatch):
    patterns = []
    (tmp_path / "config.json").write_text('{"model_type": "mixtral", "num_local_experts": 8}')

    def download(repository, allow_patterns, **_):
        patterns.append(allow_patterns)
        return DATA if repository == "owner/files" else tmp_path

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    with pytest.raises(ValueError, match="mixture of experts"):
        models.load("owner/mixtral")
    assert "layers=2" in repr(models.load("owner/files/llama_Q5_K_M-00002-of-00002.gguf"))
    assert patterns == [["*.json", "*.jinja"], ["llama_Q5_K_M-*-of-00002.gguf"]]
    with pytest.raises(FileNotFoundError, match=r"owner/files has no file other\.gguf"):
        models.load("owner/files/other.gguf")
