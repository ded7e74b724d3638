"""A small unquantized Qwen3-MoE, with the settings that the checkpoints of tests/data lack.

`python tests/mixtures.py` writes transformers' logits for it to `mixtures.expected.safetensors`. That needs torch.
"""

import json
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

EXPECTED = Path(__file__).parent / "data" / "mixtures.expected.safetensors"
EXPERTS = "model.layers.1.mlp.experts."
CONFIG = {
    "model_type": "qwen3_moe",
    "vocab_size": 150,
    "num_hidden_layers": 2,
    "hidden_size": 96,
    "intermediate_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "use_sliding_window": True,
    "sliding_window": 9,
    "decoder_sparse_step": 2,
    "num_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 64,
    # `norm_topk_prob` is false by default.
}


def tensors():
    """Layer 0 is dense, and layer 1 has a matrix for each expert."""
    rng, mlp = np.random.default_rng(0), {"gate_proj": (64, 96), "up_proj": (64, 96), "down_proj": (96, 64)}
    attention = {"q_proj": (256, 96), "k_proj": (128, 96), "v_proj": (128, 96), "o_proj": (96, 256)}
    shapes = {"model.embed_tokens": (150, 96), "lm_head": (150, 96), "model.norm": (96,)}
    for layer in ("model.layers.0.", "model.layers.1."):
        shapes |= {f"{layer}self_attn.{name}": shape for name, shape in attention.items()}
        shapes |= {f"{layer}self_attn.{name}_norm": (64,) for name in "qk"}
        shapes |= {f"{layer}{name}_layernorm": (96,) for name in ("input", "post_attention")}
    for owner in ("model.layers.0.mlp.", *(f"{EXPERTS}{expert}." for expert in range(8))):
        shapes |= {owner + name: shape for name, shape in mlp.items()}
    shapes["model.layers.1.mlp.gate"] = (8, 96)

    def draw(shape):
        return rng.uniform(0.5, 1.5, shape) if len(shape) == 1 else rng.normal(0, shape[1] ** -0.5, shape)

    return {f"{name}.weight": draw(shape).astype(ml_dtypes.bfloat16) for name, shape in shapes.items()}


def fuse(tensors):
    """Makes the experts two tensors, as transformers 5 holds them."""
    gate, up, down = (
        np.stack([tensors.pop(f"{EXPERTS}{expert}.{name}_proj.weight") for expert in range(8)])
        for name in ("gate", "up", "down")
    )
    tensors |= {f"{EXPERTS}gate_up_proj": np.concatenate([gate, up], axis=1), f"{EXPERTS}down_proj": down}


def write(folder, *edits, **settings):
    values = tensors()
    for edit in edits:
        edit(values)
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIG | settings))
    save_file(values, folder / "model.safetensors", {"format": "pt"})
    return folder


def write_expected():
    import torch
    from transformers import AutoModelForCausalLM

    torch.set_grad_enabled(False)
    with tempfile.TemporaryDirectory() as folder:
        apart, fused = (
            AutoModelForCausalLM.from_pretrained(write(Path(folder) / str(len(edits)), *edits), dtype=torch.float32)
            for edits in ([], [fuse])
        )
    tokens, rng = [], np.random.default_rng(0)
    while len(tokens) < 24:  # such that no token's last expert is nearly tied with the next
        trial = [*tokens, int(rng.integers(150))]
        scores = apart(torch.tensor([trial]), output_router_logits=True).router_logits[0][-1].sort().values
        tokens = trial if scores[-3] - scores[-4] > 0.2 else tokens
    logits, again = (model(torch.tensor([tokens])).logits[0].numpy() for model in (apart, fused))
    np.testing.assert_array_equal(logits, again)
    save_file({"tokens": np.int32(tokens), "logits": logits}, EXPECTED)


if __name__ == "__main__":
    write_expected()
