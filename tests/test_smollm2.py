"""A trained model: the demo's answer, and the kernel on real weights."""

import os
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

import demo
import jax_nvfp4

LAYERS = [
    "model.layers.0.self_attn.q_proj.weight",
    "model.layers.0.self_attn.k_proj.weight",
    "model.layers.11.mlp.down_proj.weight",
    "model.layers.15.self_attn.o_proj.weight",
    "model.layers.29.mlp.gate_proj.weight",
]


@pytest.fixture(scope="module")
def weights():
    folder = Path(os.environ.get("JAX_NVFP4_SMOLLM2") or demo.download())
    tensors = jax_nvfp4.load_weights(folder / "model.safetensors")
    return {name: jax_nvfp4.quantize(jax_nvfp4.dequantize(tensors[name])) for name in LAYERS}


@pytest.mark.slow
def test_the_demo_says_paris(capsys):
    demo.main(["--max-new-tokens", "12"])
    question, answer = capsys.readouterr().out.split("\n", 1)
    assert question == "> What is the capital of France?"
    assert "Paris" in answer


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("rows", [1, 8, 37])
@pytest.mark.parametrize("name", LAYERS)
def test_the_kernel_matches_the_reference_on_real_layers(weights, name, rows, dtype):
    w = weights[name]
    x = jnp.asarray(np.random.default_rng(rows).standard_normal((rows, w.shape[0])), dtype)
    exact = np.asarray(x, np.float64) @ np.asarray(jax_nvfp4.dequantize(w), np.float64)
    cuda, xla = (
        np.asarray(jax_nvfp4.matmul(x, w, out_dtype=jnp.float32, implementation=implementation))
        for implementation in ("cuda", "xla")
    )
    assert np.linalg.norm(cuda - exact) <= 5e-5 * np.linalg.norm(exact)
    assert np.linalg.norm(cuda - xla) <= 1e-4 * np.linalg.norm(exact)
