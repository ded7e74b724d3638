"""The engine's and the trainer's programs in a dry run, which checks every launch that they would make on a GPU."""

import jax
import numpy as np
import pytest
from dry_run import run
from test_models import step_arguments
from test_models_experts import load

from jax_nvfp4.models._engine import draft, programs
from jax_nvfp4.models._engine.plan import Pace


@pytest.fixture(autouse=True)
def strict_promotion():
    """As some users set JAX."""
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        yield


def kernels(call):
    return [launch.kernel for launch in call]


@pytest.mark.parametrize(("name", "drafter"), [("gemma4_moe_ct", "lookup"), ("qwen3_5_moe_modelopt", "mtp")])
def test_a_step_with_drafts_and_adapters_keeps_its_layers_in_one_call(name, drafter):
    model = load(name, None)
    arguments = step_arguments(model, draft.choose("", drafter, model._network), 1.0, adapters=model.lora(3))

    def step(arguments):
        return {"results": programs.decode.__wrapped__(*arguments, Pace(rounds=1, drafts=3), 0)}

    layers, *others = map(kernels, run(step, arguments=arguments).calls)
    mixers = [kernel for kernel in layers if kernel in ("attention_merge", "delta_scan")]
    assert len(mixers) == model._network.config.layers and ["sample"] in others


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("qwen3_modelopt", {"attention_warpgroup": 2}),  # once in each layer
        ("qwen3_5_bf16", {"attention_warpgroup": 2, "delta_scan": 4}),  # attention's gate needs a second run
    ],
)
def test_the_trainers_launches(name, counts, monkeypatch):
    # A dry run compiles for the CPU what was lowered for CUDA. On jax 0.11.2 that aborts at a `cumsum`.
    monkeypatch.setattr(
        jax.numpy, "cumsum", lambda array, axis: jax.lax.associative_scan(jax.lax.add, array, axis=axis)
    )
    model = load(name)

    def gradients(model, adapters, tokens):
        return {"found": jax.grad(lambda own: model.logprobs(tokens, adapters=own).sum())(adapters)}

    launches = run(gradients, model=model, adapters=model.lora(3), tokens=np.zeros((1, 70), "i4")).launches
    assert {kernel: kernels(launches).count(kernel) for kernel in counts} == counts
