"""A jitted `quantize` feeds a step that is already compiled, as the rollouts of reinforcement learning need."""

import jax
import numpy as np
import pytest
from flax import nnx
from oracle import activations, relative_error

import jax_nvfp4
from jax_nvfp4 import concatenate, interleave, quantize

K, N = 32, 6


@pytest.fixture
def compilations():
    """A list that grows whenever XLA compiles."""
    events = []

    def listen(event, duration, **_):
        if event.endswith("backend_compile_duration"):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)


def signs(seed):
    """A matrix that NVFP4 holds to float32 rounding, with a global scale that depends on the seed."""
    return np.random.default_rng(seed).choice([-1, 1], (K, N)).astype("f4") * (seed + 1)


@pytest.mark.parametrize("method", ["absmax", "search"])
def test_fresh_weights_replace_loaded_ones(tmp_path, compilations, method):
    @jax.jit
    def refresh(a, b):
        wa, wb = quantize(a, method=method), quantize(b, method=method)
        joined = {"joined.weight": concatenate([wa, wb]), "paired.weight": interleave(wa, wb)}
        return {"plain.weight": wa, "half.weight": quantize(b, "bf16"), **joined}

    step = jax.jit(lambda weights, x: {name: x @ w for name, w in weights.items()})
    x = activations((2, K), "float32")
    jax_nvfp4.save_weights(tmp_path / "w.safetensors", refresh(signs(0), signs(1)))
    loaded = jax_nvfp4.load_weights(tmp_path / "w.safetensors")
    compilations.clear()
    step(loaded, x)
    for seed in (2, 4):
        a, b = signs(seed), signs(seed + 1)
        dense = {"plain": a, "half": b, "joined": np.hstack([a, b]), "paired": np.dstack([a, b]).reshape(K, -1)}
        results = step(refresh(a, b), x)
        for name, matrix in dense.items():
            assert relative_error(results[f"{name}.weight"], x.astype("f8") @ matrix) < 5e-5
    assert len(compilations) == 1


def test_a_quantized_copy_follows_the_model_in_training(compilations):
    @jax.jit
    def refresh(model):
        jax_nvfp4.nnx.quantize_model(model)  # jax.jit's argument is a copy
        return model

    step = nnx.jit(lambda model, x: model(x))
    trained, x = nnx.Sequential(dense := nnx.Linear(K, N, rngs=nnx.Rngs(0))), activations((2, K), "float32")
    step(refresh(trained), x)
    assert compilations
    compilations.clear()
    for seed in (1, 2):
        dense.kernel.set_value(jax.device_put(signs(seed)))
        assert relative_error(step(refresh(trained), x), x.astype("f8") @ signs(seed)) < 5e-5
    assert not compilations and trained.layers[0] is dense


def test_fresh_weights_replace_sharded_ones(compilations):
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], "tp", axis_types=(jax.sharding.AxisType.Explicit,))
    step, x, old = jax.jit(jax_nvfp4.matmul), activations((2, K), "float32"), quantize(signs(0))
    with jax.set_mesh(mesh):
        old = jax_nvfp4.shard(old, jax.P(None, "tp"))
        new = jax.jit(lambda dense: jax_nvfp4.shard(quantize(dense), jax.P(None, "tp")))(signs(1))
        compilations.clear()
        for seed, w in enumerate([old, new]):
            assert relative_error(step(x, w), x.astype("f8") @ signs(seed)) < 5e-5
    assert len(compilations) == 1
