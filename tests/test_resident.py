"""The resident kernel: where it is chosen, who waits for whom, and that it changes no bit."""

import os
import subprocess
import sys
import threading
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from dry_run import GPUS, array, run, weight
from experts_oracle import FORMATS, random_stack
from random_chains import INPUTS, checker, random_chain
from test_chain import cache, layer, layer_inputs

from jax_nvfp4 import chain, expert_matmul, log_softmax, matmul, rms_norm, route


@pytest.fixture(autouse=True)
def always_resident(monkeypatch):
    monkeypatch.setenv("JAX_NVFP4_CHAIN", "resident")


def layers(count, rows=1, **options):
    """The launches of a chain of dense layers."""
    inputs = layer_inputs(rows) | {"x": array((rows, 256))}

    def function(x, caches, **rest):
        updated = []
        for own in caches:
            x, written = layer(x, own, **rest).values()
            updated.append(written)
        return {"y": x, "updated": updated}

    del inputs["cache"]
    [call] = run(chain(function), caches=[cache()] * count, **inputs, **options).calls
    return call


def kernels(call):
    return [launch.kernel for launch in call]


def waits(stages):
    return [(stage["kind"], stage["before_operands"], stage["polled"]) for stage in stages]


# The choice


def test_it_is_chosen_for_long_chains_of_one_row():
    assert kernels(layers(4, kernels="auto")) == ["resident"]


@pytest.mark.parametrize(
    ("count", "options"),
    [(1, {}), (4, {"rows": 8}), (4, {"gpu": "A100"}), (4, {"gpu": "MIG slice"}), (4, {"kernels": "separate"})],
)
def test_it_is_not_chosen_where_it_is_not_known_to_pay(count, options):
    assert "resident" not in kernels(layers(count, **{"kernels": "auto"} | options))


@pytest.mark.parametrize("gpu", GPUS)
def test_it_can_be_asked_for_on_any_gpu_up_to_eight_rows(gpu):
    assert kernels(layers(1, rows=8, gpu=gpu, kernels="resident")) == ["resident"]
    assert "resident" not in kernels(layers(1, rows=40, gpu=gpu, kernels="resident"))


def test_a_long_chain_takes_several_launches():
    call = layers(15, kernels="resident")
    assert kernels(call) == ["resident"] * 2 and sum(len(launch.stages) for launch in call) == 7 * 15


def test_an_operation_without_stages_keeps_its_kernel():
    def function(x, w):
        return {"y": log_softmax(matmul(matmul(x, w, out_dtype=jnp.bfloat16), w))}

    result = run(chain(function), kernels="resident", x=array((1, 256)), w=weight(256, 256))
    assert kernels(result.launches) == ["resident", "logsumexp"]


def test_an_unknown_setting_is_an_error(monkeypatch):
    monkeypatch.setenv("JAX_NVFP4_CHAIN", "fast")
    twice = chain(lambda x, w: matmul(matmul(x, w), w))
    with pytest.raises(ValueError, match="JAX_NVFP4_CHAIN is 'fast'; it must be 'auto', 'resident', 'separate'"):
        oracle.cuda_calls(twice, array((1, 256)), weight(256, 256))


# The waits


def test_each_stage_of_a_dense_layer_polls_for_the_one_that_feeds_it():
    [launch] = layers(2, kernels="resident")
    assert waits(launch.stages[7:]) == [
        ("product", 5, 6),
        ("spans", 6, 7),  # which makes its own heads
        ("heads", 6, 7),
        ("merge", 7, 8),
        ("product", 8, 10),
        ("product", 10, 11),
        ("product", 11, 12),
    ]
    assert launch.stages[8]["before_fetch"] == -1
    assert waits(launch.stages[:2]) == [("product", -1, -1), ("spans", 0, -1)]  # no blanks are in place yet


def test_experts_wait_for_no_barrier_after_their_router():
    def function(x, w, gain, router, up, down):
        x = matmul(matmul(x, w, out_dtype=jnp.bfloat16), w)
        normed = rms_norm(x, gain, out_dtype=jnp.bfloat16)
        ids, gates = route(matmul(normed, router, out_dtype=jnp.float32), 2)
        hidden = expert_matmul(normed, up, ids, glu="silu", out_dtype=jnp.bfloat16)
        return {"y": expert_matmul(hidden, down, ids, gates=gates, residual=x)}

    stacks = {"up": random_stack("nvfp4", 4, 256, 512).w, "down": random_stack("nvfp4", 4, 256, 256).w}
    dense = {"w": weight(256, 256), "gain": array(256), "router": weight(256, 4, "bf16")}
    [launch] = run(chain(function), kernels="resident", x=array((1, 256)), **dense, **stacks).launches
    norm, router, choose, _, up, down = launch.stages[2:]
    assert norm["polled"] == router["polled"] == 1  # side by side
    assert (choose["kind"], choose["polled"]) == ("choose", 3)
    assert up["before_fetch"] == down["before_fetch"] == -1


@pytest.mark.parametrize("seed", range(4))
def test_no_wait_is_in_vain_and_no_blank_is_late(seed):
    one = random_chain(seed)
    function = chain(lambda x, constants: {"all": one.function(x, constants)})
    result = run(function, list(GPUS)[seed], "resident", x=one.inputs[0], constants=one.constants)
    assert "resident" in kernels(result.launches)
    for stages in (launch.stages for launch in result.launches):
        for index, stage in enumerate(stages):
            awaited = {stage[name] for name in ("before_fetch", "before_epilogue", "before_operands", "polled")} - {-1}
            assert all(other < index and stages[other]["is_awaited"] for other in awaited)
            if stage["blank_bytes"] or stage["polled"] >= 0:
                assert stage["before_operands"] >= 0


# The bits. The expected caches and states are a scan's outputs, which XLA does not update in place.


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(2 * len(FORMATS)))
def test_a_random_chain_gives_what_its_operations_give_alone(seed):
    differences = checker(random_chain(seed))
    assert np.isfinite(differences.keywords["expected"][0][0][0, 0, 0].astype("f4")).all()
    np.testing.assert_array_equal(differences(100), 0)


@pytest.mark.gpu
def test_two_threads_beside_other_work():
    """The GPU then has to choose between kernels that each want all of it."""
    checks, found = [checker(random_chain(seed, ["mlp", "attention", "mixture"])) for seed in (0, 5)], []
    assert not any(check(INPUTS).any() for check in checks)
    threads = [
        threading.Thread(target=lambda check=check: found.extend(check(INPUTS).sum() for _ in range(100)))
        for check in checks
    ]
    for thread in threads:
        thread.start()
    square = jnp.ones((2048, 2048), jnp.bfloat16)
    while any(thread.is_alive() for thread in threads):
        jax.block_until_ready(square @ square)
    assert jax.device_get(found) == [0] * 200


@pytest.mark.gpu
def test_a_smaller_gpus_plan_and_the_log():
    script = [sys.executable, Path(__file__).with_name("random_chains.py"), "--chains", "2", "--launches", "20"]
    environment = os.environ | {"JAX_NVFP4_LOG_LAUNCHES": "1", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    done = subprocess.run([*script, "--plan-for", "GB10"], env=environment, capture_output=True, text=True, check=False)
    assert "0 chains differ" in done.stdout, done.stdout + done.stderr
    assert "jax_nvfp4 launches: resident(" in done.stderr
