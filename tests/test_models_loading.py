"""Configurations as they are written, and checkpoints that are unusual or wrong."""

import json
import shutil
from pathlib import Path

import gguf
import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import relative_error
from safetensors.numpy import load_file

import jax_nvfp4
from jax_nvfp4 import models
from jax_nvfp4.models import _config

DATA = Path(__file__).parent / "data"
ATTENTION = "model.layers.0.self_attn."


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


def error_of(model, name):
    want = load_file(DATA / f"{name}.expected.safetensors")
    return relative_error(model.logits(want["tokens"][None])[0], want["logits"])


def frequencies(name):
    return load_file(DATA / f"{name}.expected.safetensors")["inv_freq"]


@pytest.mark.parametrize("key", ["rope_type", "type", None])
def test_llama3_rope_under_old_and_new_names(tmp_path, key):
    scaling = {"factor": 8, "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 64}
    old = {"rope_parameters": None, "rope_theta": 500000, "rope_scaling": {key: "llama3", **scaling}, "head_dim": None}
    config = _config.from_folder(variant(tmp_path, "llama3_bf16", **(old if key else {})))
    np.testing.assert_allclose(config.frequencies, frequencies("llama3_bf16"), rtol=1e-5)


def test_an_old_config_with_a_byte_order_mark_and_crlf(tmp_path):
    old = {"rope_parameters": None, "rope_theta": 1e6, "layer_types": None, "sliding_window": 32768, "model_type": None}
    variant(tmp_path, "qwen2_bf16", **old)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id":\n[7, 2]}')
    for file in tmp_path.glob("*.json"):
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    config = _config.from_folder(tmp_path)
    np.testing.assert_allclose(config.frequencies, frequencies("qwen2_bf16"), rtol=1e-5)
    assert config.end_tokens == (2, 7) and config.qkv_bias and config.tied


def test_either_file_may_declare_an_fp8_cache(tmp_path):
    variant(tmp_path, "qwen3_modelopt", quantization_config=None)
    assert "float8_e4m3fn" in repr(models.load(tmp_path))
    (tmp_path / "hf_quant_config.json").unlink()
    assert "bfloat16" in repr(models.load(tmp_path))
    assert _config.from_folder(DATA / "qwen3_ct").fp8_cache
    assert not _config.from_folder(DATA / "qwen3_ct_mixed").fp8_cache


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "gemma3"}, "model_type is 'gemma3'; the models that run are"),
        ({"model_type": "qwen3_moe", "num_experts": 4}, "mixture of experts"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "rope_type is 'yarn'"),
        ({"rope_parameters": None, "rope_scaling": {"type": "dynamic"}}, "rope_type is 'dynamic'"),
        ({"rope_parameters": {"rope_type": "llama3"}}, "low_freq_factor is missing"),
        ({"rope_scaling": "linear"}, "rope_scaling is 'linear'; it must be an object"),
        ({"partial_rotary_factor": 0.5}, "RoPE on a part of each head"),
        ({"use_sliding_window": True, "sliding_window": 64, "max_window_layers": 1}, "sliding-window layers"),
        ({"use_sliding_window": True, "sliding_window": 64, "max_window_layers": "1"}, "max_window_layers is '1'"),
        ({"layer_types": 2}, "layer_types is 2; only a list of 'full_attention'"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings is 'false'; it must be true or false"),
        ({"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ({"mlp_bias": True}, "mlp_bias is True"),
        ({"head_dim": 96}, "the heads have 96 features"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"num_hidden_layers": "2"}, "num_hidden_layers is '2'; it must be a positive integer"),
        ({"num_hidden_layers": 3}, "'model.layers.2.self_attn.q_proj.weight' is missing, as are 11 more"),
        ({"tie_word_embeddings": False}, "'lm_head.weight' is missing"),
        ({"intermediate_size": 64}, r"gate_proj.weight' has shape \[96, 128\], but the configuration makes it \[64, "),
    ],
)
def test_a_model_that_would_decode_wrongly_is_refused(tmp_path, settings, message):
    with pytest.raises(ValueError, match=message):
        models.load(variant(tmp_path, "qwen2_bf16", **settings))


@pytest.mark.parametrize(
    ("path", "options", "message"),
    [
        (DATA / "qwen3moe_modelopt", {}, "mixture of experts"),
        (DATA / "nothing", {}, "is not a file, a folder or a Hugging Face id"),
        (DATA / "qwen3_ct" / "model.safetensors", {}, "give the folder that holds config.json"),
        (DATA, {}, "config.json is missing"),
        (DATA / "blocks.gguf", {}, "general.architecture is"),
        (DATA / "qwen3_ct", {"quantize": True}, "quantize is True; it must be 'nvfp4' or None"),
        (DATA / "qwen3_ct", {"kv_dtype": "int8"}, "kv_dtype is int8"),
    ],
)
def test_mistakes_are_named(path, options, message):
    with pytest.raises((FileNotFoundError, TypeError, ValueError), match=message):
        models.load(path, **options)


def test_unused_tensors_are_reported(tmp_path):
    variant(tmp_path, "qwen2_bf16", lambda tensors: tensors.update({ATTENTION + "k_proj.k_bias": np.ones(3, "f4")}))
    with pytest.warns(UserWarning, match=r"does not use model\.layers\.0\.self_attn\.k_proj\.k_bias$"):
        models.load(tmp_path)


def with_scales(folder, scales):
    extra = {ATTENTION + name: np.asarray(value, "f4") for name, value in scales.items()}
    return variant(folder, "qwen2_bf16", lambda tensors: tensors.update(extra))


@pytest.mark.filterwarnings("error:.*does not use")
@pytest.mark.parametrize(
    "scales", [{"kv_scale": 0.5}, {"k_scale": [0.5], "v_scale": [2]}, {"qkv_proj.k_scale": 3, "qkv_proj.v_scale": 2}]
)
def test_kv_scales_under_each_spelling(tmp_path, scales):
    first, second = models.load(with_scales(tmp_path, scales), kv_dtype=jnp.float8_e4m3fn)._weights.tree().layers
    want = np.ravel(list(scales.values()))
    assert (first.k_scale, first.v_scale, second.k_scale) == (want[0], want[-1], 1)


@pytest.mark.parametrize(
    ("scales", "message"),
    [({"k_scale": 1}, "has no counterpart"), ({"kv_scale": [1, 2]}, "for all heads"), ({"kv_scale": 0}, "positive")],
)
def test_unusable_kv_scales_stop_only_an_fp8_cache(tmp_path, scales, message):
    with pytest.raises(ValueError, match=message):
        models.load(with_scales(tmp_path, scales), kv_dtype=jnp.float8_e4m3fn)
    assert models.load(tmp_path)._weights.tree().layers[0].k_scale == 1


def test_linears_that_cannot_be_joined(tmp_path):
    def edit(tensors):
        for name in (ATTENTION + "v_proj.weight", "model.layers.1.mlp.up_proj.weight"):
            tensors[name] = jax_nvfp4.quantize(jax_nvfp4.dequantize(tensors[name]), "f16")

    assert error_of(models.load(variant(tmp_path, "qwen2_bf16", edit)), "qwen2_bf16") <= 3e-2


def test_tables_keep_their_format_and_a_tied_head_shares_one():
    weights = models.load(DATA / "qwen3_Q4_K_M.gguf", quantize="nvfp4")._weights.tree()
    stored = jax_nvfp4.load_weights(DATA / "qwen3_Q4_K_M.gguf")
    assert weights.embedding.nbytes == stored["token_embd.weight"].nbytes
    assert weights.layers[0].down.format == stored["blk.0.ffn_down.weight"].format
    tied = models.load(DATA / "qwen2_bf16", quantize="nvfp4")._weights.tree()
    assert jax.tree.leaves(tied.head)[0] is jax.tree.leaves(tied.embedding)[0]
    assert (tied.head.format, tied.layers[1].qkv.format) == ("bf16", "nvfp4")


def test_a_nan_in_the_checkpoint_is_not_sampled_from(tmp_path):
    variant(tmp_path, "qwen2_bf16", lambda tensors: tensors.update({"model.norm.weight": np.full(128, np.nan, "f4")}))
    with pytest.raises(FloatingPointError, match=r"the logits of prompts\[0\] are NaN"):
        models.load(tmp_path).generate([[1]])


@pytest.mark.filterwarnings("error:.*does not use")
@pytest.mark.parametrize(("name", "architecture"), [("llama3_bf16", "llama"), ("qwen2_bf16", "qwen2")])
def test_gguf_with_biases_rope_factors_or_no_head(tmp_path, name, architecture):
    llama = architecture == "llama"
    writer = gguf.GGUFWriter(tmp_path / "model.gguf", architecture)
    writer.add_block_count(2)
    writer.add_embedding_length(128)
    writer.add_feed_forward_length(96)
    writer.add_head_count(2)
    writer.add_head_count_kv(1)
    writer.add_rope_freq_base(5e5 if llama else 1e6)
    writer.add_layer_norm_rms_eps(1e-5 if llama else 1e-6)
    writer.add_eos_token_id(9)
    if llama:
        writer.add_tensor("rope_freqs.weight", (5e5 ** (-np.arange(32) / 32) / frequencies(name)).astype("f4"))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], 2)
    for key, value in load_file(DATA / name / "model.safetensors").items():
        if llama and ("q_proj" in key or "k_proj" in key):
            value = value.reshape(-1, 2, 32, *value.shape[1:]).swapaxes(1, 2).reshape(value.shape)
        writer.add_tensor(names.get_name(key, (".weight", ".bias")), value.astype("f2" if value.ndim == 2 else "f4"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    model = models.load(tmp_path)
    assert error_of(model, name) <= 3e-2 and model._config.end_tokens == (9,)


def test_only_what_is_needed_is_downloaded(monkeypatch):
    patterns = []

    def download(repository, allow_patterns, **_):
        patterns.append(allow_patterns)
        return DATA / repository.removeprefix("owner/").removeprefix("files")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    with pytest.raises(ValueError, match="mixture of experts"):
        models.load("owner/qwen3moe_modelopt")
    assert "layers=2" in repr(models.load("owner/files/llama_Q5_K_M-00002-of-00002.gguf"))
    assert patterns == [["*.json", "*.jinja"], ["llama_Q5_K_M-*-of-00002.gguf"]]
    with pytest.raises(FileNotFoundError, match=r"owner/files has no file other\.gguf"):
        models.load("owner/files/other.gguf")
