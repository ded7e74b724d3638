"""Whole checkpoints, judged by the logits that transformers computes from the producers' weights.

The forward pass is float64 NumPy on the dequantized weights, so only the loader can be at fault.
"""

import functools

import numpy as np
import pytest
from checkpoints import DATA, read, rows

from jax_nvfp4 import QuantizedWeight, load_weights

HEAD_DIM, THETA, EPS = 128, 1e6, 1e-6
GGUF_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "model.layers": "blk",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    "self_attn.": "attn_",
    "mlp.": "ffn_",
    "_proj": "",
}


@functools.cache
def load(name):
    return load_weights(DATA / name)


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def logits(weights, tokens):
    def get(layer):
        if "token_embd.weight" in weights:
            layer = functools.reduce(lambda name, pair: name.replace(*pair), GGUF_NAMES.items(), layer)
        value = weights.get(f"{layer}.weight")
        if value is not None:
            return np.asarray(rows(value).T if isinstance(value, QuantizedWeight) else value, np.float64)

    def norm(x, layer):
        gain = get(layer)
        return x if gain is None else x / np.sqrt((x * x).mean(-1, keepdims=True) + EPS) * gain

    def rope(x):
        angles = np.arange(t)[:, None, None] * THETA ** -(np.arange(0, HEAD_DIM, 2) / HEAD_DIM)
        a, b = np.split(x, 2, -1)
        return np.concatenate([a * np.cos(angles) - b * np.sin(angles), b * np.cos(angles) + a * np.sin(angles)], -1)

    def attention(x, at):
        q, k, v = ((x @ get(f"{at}.{name}_proj")).reshape(t, -1, HEAD_DIM) for name in "qkv")
        q, k = rope(norm(q, f"{at}.q_norm")), rope(norm(k, f"{at}.k_norm"))
        k, v = (np.repeat(each, q.shape[1] // each.shape[1], 1) for each in (k, v))
        scores = np.where(np.tri(t), np.einsum("qhd,khd->hqk", q, k) / HEAD_DIM**0.5, -np.inf)
        return np.einsum("hqk,khd->qhd", softmax(scores), v).reshape(t, -1) @ get(f"{at}.o_proj")

    def mlp(x, at):
        router = get(f"{at}.gate") if f"{at}.gate.weight" in weights else None
        if router is not None:
            scores = x @ router
            shares = softmax(np.where(scores >= np.sort(scores)[:, -2:-1], scores, -np.inf))
            return sum(share[:, None] * mlp(x, f"{at}.experts.{e}") for e, share in enumerate(shares.T))
        gate = x @ get(f"{at}.gate_proj")
        return (gate / (1 + np.exp(-gate)) * (x @ get(f"{at}.up_proj"))) @ get(f"{at}.down_proj")

    t = len(tokens)
    x = get("model.embed_tokens").T[tokens]
    for at in ("model.layers.0", "model.layers.1"):
        x = x + attention(norm(x, f"{at}.input_layernorm"), f"{at}.self_attn")
        x = x + mlp(norm(x, f"{at}.post_attention_layernorm"), f"{at}.mlp")
    return norm(x, "model.norm") @ get("lm_head")


FOLDERS = [
    "qwen3_modelopt",
    "qwen3_ct",
    "qwen3_modelopt_mixed",
    "qwen3_ct_mixed",
    "qwen3_modelopt_awq",
    "qwen3moe_modelopt",
]


@pytest.mark.parametrize("name", [*FOLDERS, "qwen3_Q4_K_M.gguf", "llama_Q5_K_M-00001-of-00002.gguf"])
def test_logits_match_at_every_position(name):
    expected = read(DATA / f"{name.removesuffix('.gguf').split('-')[0]}.expected.safetensors")
    error = logits(load(name), expected["tokens"]) - expected["logits"]
    assert (np.linalg.norm(error, axis=-1) / np.linalg.norm(expected["logits"], axis=-1)).max() < 1e-4


@pytest.mark.parametrize("name", FOLDERS)
def test_each_tensor_is_inside_a_weight_or_comes_back_unchanged(name):
    inside = ("weight_scale", "weight_scale_2", "weight_global_scale", "pre_quant_scale")
    stored = {key.removesuffix("_packed"): v for key, v in read(DATA / name).items() if not key.endswith(inside)}
    weights = load(name)
    assert weights.keys() == stored.keys()
    for key, value in stored.items():
        if value.ndim == 2:
            form, per_item = {"uint8": ("nvfp4", 2), "float8_e4m3fn": ("fp8", 1), "bfloat16": ("bf16", 1)}[
                value.dtype.name
            ]
            assert weights[key].format == form
            assert weights[key].shape == (value.shape[1] * per_item, value.shape[0])
        else:
            np.testing.assert_array_equal(np.asarray(weights[key]), value, strict=True)
