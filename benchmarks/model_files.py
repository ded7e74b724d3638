"""The shapes of the models that are timed, and random checkpoints of them in ModelOpt's layout."""

import dataclasses
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from jax_nvfp4._io.safetensors_header import lay_out

SHARDS = 8  # which are written side by side


@dataclasses.dataclass(frozen=True)
class Shape:
    model_type: str = "qwen3"
    layers: int = 36
    hidden: int = 4096
    intermediate: int = 12288  # with experts, of each
    experts: int = 0
    top_k: int = 0
    heads: int = 32
    kv_heads: int = 8
    head_dim: int = 128
    vocabulary: int = 151_936
    context: int = 1024  # when the timed steps begin
    steps: int = 65  # the first, and then whole calls
    mlp: int = 0  # the width of a plain MLP or a shared expert, beside the routed ones

    def tiny(self) -> "Shape":
        """Small enough for the CPU, to try a script."""
        sizes = {"layers": 2, "hidden": 128, "intermediate": 128, "heads": 2, "kv_heads": 1, "head_dim": 64}
        mixture = {"experts": min(self.experts, 8), "top_k": min(self.top_k, 2), "mlp": min(self.mlp, 128)}
        return dataclasses.replace(self, **sizes, **mixture, vocabulary=6400, context=192, steps=17)


QWEN3_8B = Shape()
QWEN3_30B = Shape("qwen3_moe", layers=48, hidden=2048, intermediate=768, experts=128, top_k=8, kv_heads=4)
GPT_OSS_20B = Shape(
    "gpt_oss", layers=24, hidden=2880, intermediate=2880, experts=32, top_k=4, heads=64, head_dim=64, vocabulary=201_088
)
GEMMA4_26B = Shape(
    "gemma4_text",
    layers=30,
    hidden=2816,
    intermediate=704,
    experts=128,
    top_k=8,
    heads=16,
    head_dim=256,
    vocabulary=262_144,
    mlp=2112,
)
QWEN3_6_35B = Shape(
    "qwen3_5_moe_text",
    layers=40,
    hidden=2048,
    intermediate=512,
    experts=256,
    top_k=8,
    heads=16,
    kv_heads=2,
    head_dim=256,
    vocabulary=248_320,
    mlp=512,
)


def write_config(folder: Path, shape: Shape) -> None:
    """All but gpt-oss declare an FP8 cache. What is not here, such as gpt-oss's windows, is its family's default."""
    config: dict[str, Any] = {
        "model_type": shape.model_type,
        "num_hidden_layers": shape.layers,
        "hidden_size": shape.hidden,
        "intermediate_size": shape.intermediate,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "head_dim": shape.head_dim,
    }
    if shape.experts:
        config |= {"num_experts": shape.experts, "num_experts_per_tok": shape.top_k}
    if shape.model_type == "qwen3_moe":
        config |= {"moe_intermediate_size": shape.intermediate, "norm_topk_prob": True}
    if shape.model_type == "qwen3_5_moe_text":
        config |= {"moe_intermediate_size": shape.intermediate, "shared_expert_intermediate_size": shape.mlp}
        config |= {"linear_num_key_heads": shape.heads, "linear_num_value_heads": 2 * shape.heads}
        config |= {"full_attention_interval": min(4, shape.layers)}
    if shape.model_type == "gemma4_text":
        is_global = [(layer + 1) % min(6, shape.layers) == 0 for layer in range(shape.layers)]
        config |= {
            "enable_moe_block": True,
            "moe_intermediate_size": shape.intermediate,
            "intermediate_size": shape.mlp,
            "layer_types": ["full_attention" if flag else "sliding_attention" for flag in is_global],
            "sliding_window": 1024,
            "attention_k_eq_v": True,
            "global_head_dim": 2 * shape.head_dim,
            "num_global_key_value_heads": max(1, shape.kv_heads // 4),
            "final_logit_softcapping": 30.0,
        }
    if shape.model_type != "gpt_oss":
        quantization = {"quant_algo": "NVFP4", "kv_cache_scheme": {"num_bits": 8, "type": "float"}}
        config |= {"rope_theta": 1e6, "quantization_config": quantization}
    (folder / "config.json").write_text(json.dumps(config))


def _tensors(shape: Shape) -> dict[str, np.ndarray]:
    hidden, inner = shape.hidden, shape.intermediate
    q, kv = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
    attention = {"q": (q, hidden), "k": (kv, hidden), "v": (kv, hidden), "o": (hidden, q)}
    mlp = {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}
    tables = dict.fromkeys(("model.embed_tokens", "lm_head"), (shape.vocabulary, hidden))
    nvfp4, bf16 = ({}, tables) if shape.experts else (tables, {})
    gains = {"model.norm": hidden}
    for prefix in (f"model.layers.{i}." for i in range(shape.layers)):
        nvfp4 |= {f"{prefix}self_attn.{name}_proj": size for name, size in attention.items()}
        for owner in [f"mlp.experts.{expert}" for expert in range(shape.experts)] or ["mlp"]:
            nvfp4 |= {f"{prefix}{owner}.{name}_proj": size for name, size in mlp.items()}
        if shape.experts:
            bf16[f"{prefix}mlp.gate"] = (shape.experts, hidden)
        gains |= {f"{prefix}{name}_layernorm": hidden for name in ("input", "post_attention")}
        gains |= {f"{prefix}self_attn.{name}_norm": shape.head_dim for name in "qk"}

    # Every matrix is a window on the same random values.
    rng, most = np.random.default_rng(0), max(n * k for n, k in nvfp4.values()) // 2 + len(nvfp4)
    codes = rng.integers(2**64, size=most // 8 + 1, dtype=np.uint64).view(np.uint8)
    scales = (codes[: most // 8 + len(nvfp4)] >> 4 | 0x30).view(ml_dtypes.float8_e4m3fn)  # 0.5 to 1.875
    floats = rng.normal(0, hidden**-0.5, 1_000_003).astype(ml_dtypes.bfloat16)
    floats = np.resize(floats, max((n * k for n, k in bf16.values()), default=0) + len(bf16))

    tensors = {f"{name}.weight": np.ones(size, ml_dtypes.bfloat16) for name, size in gains.items()}
    for i, (name, (n, k)) in enumerate(bf16.items()):
        tensors[f"{name}.weight"] = floats[i : i + n * k].reshape(n, k)
    for i, (name, (n, k)) in enumerate(nvfp4.items()):
        tensors[f"{name}.weight"] = codes[i : i + n * k // 2].reshape(n, -1)
        tensors[f"{name}.weight_scale"] = scales[i : i + n * k // 16].reshape(n, -1)
        tensors[f"{name}.weight_scale_2"] = np.array(0.3 / k**0.5, np.float32)
        tensors[f"{name}.input_scale"] = np.array(1, np.float32)
    return tensors


def write_checkpoint(folder: Path, shape: Shape) -> int:
    """Random NVFP4 matrices whose outputs are about as large as their inputs. Gives the number of tensors.

    A dense model's embedding table and head are NVFP4 too. With experts they are bf16, as are the routers.
    """
    tensors = _tensors(shape)
    files = [f"model-{i + 1:05}-of-{SHARDS:05}.safetensors" for i in range(SHARDS)]
    places = {name: files[i * SHARDS // len(tensors)] for i, name in enumerate(sorted(tensors))}

    def write(file: str) -> None:
        own = {name: tensors[name] for name, place in places.items() if place == file}
        header, offsets = lay_out(own, stacks=[])
        with (folder / file).open("wb") as stream:
            stream.write(header)
            for name in sorted(own, key=offsets.__getitem__):
                stream.write(own[name].reshape(-1).view(np.uint8).data)

    with ThreadPoolExecutor(SHARDS) as pool:
        list(pool.map(write, files))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    write_config(folder, shape)
    return len(tensors)
