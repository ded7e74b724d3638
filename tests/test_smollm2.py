"""A trained model: the demo's answer, its perplexity, and the kernel on real weights."""

import contextlib
import io
import os
import runpy
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import SMOLLM2, optimizer
from safetensors.numpy import load_file

import jax_nvfp4
from jax_nvfp4 import models
from jax_nvfp4.__main__ import main

TESTS = Path(__file__).parent
SCORED = 1024  # tokens; the bounds on the divergence hold for no shorter part of the text
LAYERS = [
    "model.layers.0.self_attn.q_proj.weight",
    "model.layers.0.self_attn.k_proj.weight",
    "model.layers.11.mlp.down_proj.weight",
    "model.layers.15.self_attn.o_proj.weight",
    "model.layers.29.mlp.gate_proj.weight",
]


@pytest.fixture(scope="module")
def weights(request):
    folder = os.environ.get("JAX_NVFP4_SMOLLM2") or request.getfixturevalue("smollm2")
    tensors = jax_nvfp4.load_weights(Path(folder, "model.safetensors"))
    return {name: jax_nvfp4.quantize(jax_nvfp4.dequantize(tensors[name])) for name in LAYERS}


@pytest.fixture(scope="module")
def demo(smollm2):
    """What the demo prints, and the quantized model that it loaded."""
    arguments = runpy.run_path(str(TESTS.parent / "scripts" / "launch.py"))["demo"]("--max-new-tokens", "8")
    loaded, printed = [], io.StringIO()

    def load(*args, **kwargs):
        loaded.append(models.load(*args, **kwargs))
        return loaded[0]

    with mock.patch("jax_nvfp4.models._load.load", load), contextlib.redirect_stdout(printed), optimizer(on=True):
        assert main(arguments) == 0
    return printed.getvalue(), loaded[0]


@pytest.mark.slow
def test_the_demo_says_paris(demo):
    assert "Paris" in demo[0]


@pytest.mark.slow
def test_perplexity_and_the_cost_of_quantizing(demo):
    want = load_file(TESTS / "data" / "smollm2.expected.safetensors")
    tokens, expected = want["tokens"][:SCORED], want["logprobs"][: SCORED - 1]
    exact, rounded = (jax.nn.log_softmax(model.logits(tokens[None])[0]) for model in (models.load(SMOLLM2), demo[1]))
    chosen, after = (np.asarray(scores[np.arange(len(tokens) - 1), tokens[1:]]) for scores in (exact, rounded))
    perplexity, divergence = np.exp(-chosen.mean()), (jnp.exp(exact) * (exact - rounded)).sum(axis=-1).mean()
    print(f"perplexity {perplexity:.3f}; quantized, {np.exp(-after.mean()):.2f} and a mean KL of {divergence:.4f}")
    assert perplexity == pytest.approx(np.exp(-expected.mean()), abs=0.05) and np.abs(chosen - expected).mean() <= 0.03
    assert 0.05 <= divergence <= 0.17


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
