"""Checkpoints of tests/data with other settings, whose results transformers gave in `edited.expected.safetensors`.

`python tests/edited.py` writes that file again. It needs torch and transformers.
"""

import json
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import load_file, save_file

DATA = Path(__file__).parent / "data"
EXPECTED = DATA / "edited.expected.safetensors"
ABSENT = object()  # as a setting's value, it removes the key; None writes a null


def add_mlp_biases(tensors):
    rng = np.random.default_rng(0)
    for name in sorted(name for name in tensors if ".mlp." in name):
        tensors[name.replace("weight", "bias")] = rng.normal(0, 0.5, len(tensors[name])).astype(ml_dtypes.bfloat16)


def drop_biases(tensors):
    for name in [name for name in tensors if name.endswith(".bias")]:
        del tensors[name]


def write_config(folder, base, **settings):
    config = json.loads((DATA / base / "config.json").read_text()) | settings
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if v is not ABSENT}, indent=2))
    return folder


def write_model(folder, base, edit=None, **settings):
    """`edit` changes the dict of an unquantized checkpoint's tensors."""
    write_config(folder, base, **settings)
    tensors = load_file(DATA / base / "model.safetensors")
    if edit:
        edit(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def old_rope(theta=5e5, **scaling):
    return {"rope_parameters": ABSENT, "rope_theta": theta, "rope_scaling": scaling or None}


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
MISTRAL = {"model_type": "mistral", "architectures": ["MistralForCausalLM"], "sliding_window": 24}
MISTRAL |= dict.fromkeys(("layer_types", "use_sliding_window", "max_window_layers"), ABSENT)
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 24, "max_window_layers": 1, "layer_types": ABSENT}
FIRST_SLIDES = {"layer_types": ["sliding_attention", "full_attention"]}

# The base, the edit of its tensors, and its settings.
MODELS = {
    "linear": ("llama3_bf16", None, old_rope(type="linear", factor=4.0)),
    "yarn": ("llama3_bf16", None, old_rope(**YARN)),
    "mlp biases": ("llama3_bf16", add_mlp_biases, old_rope() | {"mlp_bias": True}),
    "later layers slide": ("qwen2_bf16", None, QWEN_WINDOW),
    "mistral": ("qwen2_bf16", drop_biases, MISTRAL),
    "mistral with layer types": ("qwen2_bf16", drop_biases, MISTRAL | FIRST_SLIDES | {"head_dim": 64}),
}

# Settings of llama3_bf16.
ROPES = {
    "no settings": {"rope_parameters": ABSENT},
    "nulls": old_rope() | {"rope_parameters": None},
    "a base beside the parameters": {"rope_theta": 1e5, "rope_parameters": {"rope_type": "linear", "factor": 2.0}},
    "two bases": {"rope_theta": 1e5, "rope_parameters": {"rope_type": "default", "rope_theta": 1e6}},
    "a null scaling beside the parameters": {"rope_scaling": None},
    "an empty scaling beside the parameters": {"rope_scaling": {}},
    "a scaling in place of the parameters": {"rope_theta": 1e5, "rope_scaling": {"type": "linear", "factor": 2.0}},
    "a factor under the default type": old_rope(rope_type="default", factor=8.0),
    "both names of the type": old_rope(type="linear", **YARN),
    "llama3 under the old name": old_rope(type="llama3", **LLAMA3),
    "yarn without the original length": old_rope(type="yarn", factor=4.0),
    "yarn with the original length outside": old_rope(**YARN) | {"original_max_position_embeddings": 256},
    "yarn with a null factor": old_rope(**YARN | {"factor": None}),
    "yarn with null options": old_rope(**YARN, beta_fast=None, beta_slow=None, attention_factor=None, mscale=None),
    "yarn with betas": old_rope(**YARN, beta_fast=8.0, beta_slow=2.0),
    "yarn not truncated": old_rope(**YARN, beta_fast=8.0, truncate=False),
    "yarn with an attention factor": old_rope(**YARN, attention_factor=1.25),
    "yarn with both mscales": old_rope(**YARN, mscale=1.0, mscale_all_dim=0.707),
    "yarn with one mscale": old_rope(**YARN, mscale=0.707, finetuned=True),
}


def write_expected():
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM
    from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

    results = {}
    for name, (base, edit, settings) in MODELS.items():
        with tempfile.TemporaryDirectory() as folder, torch.no_grad():
            write_model(Path(folder), base, edit, **settings)
            model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
            tokens = load_file(DATA / f"{base}.expected.safetensors")["tokens"]
            results[f"{name}: logits"] = model(torch.tensor(tokens[None]).long()).logits[0].numpy()
    for name, settings in ROPES.items():
        with tempfile.TemporaryDirectory() as folder:
            rope = LlamaRotaryEmbedding(
                AutoConfig.from_pretrained(write_config(Path(folder), "llama3_bf16", **settings))
            )
            results[f"{name}: frequencies"] = rope.inv_freq.numpy()
            results[f"{name}: magnitude"] = np.array(rope.attention_scaling, np.float32)
    save_file(results, EXPECTED)


if __name__ == "__main__":
    write_expected()
