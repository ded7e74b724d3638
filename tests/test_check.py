"""`jax-nvfp4 check`. On the CPU the reference stands in for the kernels, with faults planted in it."""

import subprocess
import sys

import dry_run
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_nvfp4
from jax_nvfp4 import __main__, _check
from jax_nvfp4._check import data, operations, speed
from jax_nvfp4._check.case import Case

GPU = dry_run.GPUS["A100"]
SMALL_CASES = {
    operations.matmul: [("nvfp4", (256, 1280), ["float16"])],
    operations.rms_norm: [(37, "float16")],
    operations.route: [(32, 4, "bfloat16", False)],
    operations.expert_matmul: [("f32", (3, 16, 6), 2, "float16")],
    operations.ragged_dot: [("f32", (0, 2, 1))],
    operations.fused_qkv: [("nvfp4", "bfloat16", 128, "float8_e4m3fn")],
    operations.paged_attention: [("bfloat16", 64, 333)],
    operations.gated_delta_rule: [(1, 2, "float16")],
    operations.log_softmax: [(37,)],
    operations.sample: [(37, "float16")],
    operations.nvfp4_gemv: [(2, 33, 272)],
    operations.chain: [(1, "dense")],
}


@pytest.fixture
def small(monkeypatch):
    """Small shapes and few rows. The reference is not invariant, so near results pass for identical ones."""
    monkeypatch.setattr(data, "SHAPE", (256, 1280))
    monkeypatch.setattr(operations, "MOST_ROWS", 9)
    monkeypatch.setattr(operations, "CHECKS", dict(SMALL_CASES))
    for name, value in {"READ_BYTES": 4096, "SHAPE": (256, 64), "COPIES": 1, "ROWS": {"nvfp4": (1,)}}.items():
        monkeypatch.setattr(speed, name, value)
    identical = Case.identical

    def near(self, what, got, want, *plans):
        is_near = np.linalg.norm(got.astype("f8") - want.astype("f8")) < 4e-3 * np.linalg.norm(want.astype("f8"))
        identical(self, what, want if is_near else got, want, *plans)

    monkeypatch.setattr(Case, "identical", near)


def test_every_operation_has_a_check():
    with_kernels = {name for name in jax_nvfp4.__all__ if "_ops." in getattr(jax_nvfp4, name).__module__}
    assert {check.__name__ for check in operations.CHECKS} == with_kernels | {"chain"}
    assert list(SMALL_CASES) == list(operations.CHECKS)


def test_the_reference_passes(small, capsys):
    _check.run(GPU, "xla")
    out = capsys.readouterr().out
    assert out.count(" ok, ") == len(SMALL_CASES) and "% of that bandwidth" in out and "All passed" in out


def plant(monkeypatch, module, name, fault):
    real = getattr(module, name)
    monkeypatch.setattr(module, name, lambda *arguments, **options: fault(real(*arguments, **options)))


@pytest.mark.parametrize(
    ("module", "name", "fault", "message"),
    [
        (operations.product, "matmul", lambda y: y * 1.0002, "with bias: the error is 2.0"),
        (operations.product, "matmul", lambda y: y.at[-1, -1].set(jnp.nan), "the error is nan"),
        (operations.product, "matmul", lambda y: y * (1.01 if len(y) == 1 else 1), "1 rows against 67"),
        (operations.norm, "rms_norm", lambda y: y * 1.0001, "with residual: the error"),
        (operations.routing, "route", lambda both: (both[0][:, ::-1], both[1]), "the ids against a sort"),
        (operations.experts, "expert_matmul", lambda y: y * 1.0002, "with bias: the error"),
        (operations.ragged, "ragged_dot", lambda y: y.at[-1].set(1), "the groups: the error"),
        (operations.qkv, "fused_qkv", lambda both: (both[0][:, ::-1], both[1]), "Q, in E4M3 steps"),
        (operations.attention, "paged_attention", lambda y: y * 1.02, "prefill: the error"),
        (operations.attention, "paged_attention", lambda y: y * (y.shape[1] != 3), "3 queries against prefill"),
        (operations.delta, "gated_delta_rule", lambda both: (both[0] * 1.0001, both[1]), "a whole prefill: the error"),
        (operations.softmax, "log_softmax", lambda y: y + 1e-3, "the largest difference"),
        (operations.sampling, "sample", lambda tokens: tokens ^ 1, "the tokens against float64"),
        (operations.gemv, "nvfp4_gemv", lambda y: y * 1.0002, "plain scales: the error"),
        (operations.chaining, "chain", lambda layer: lambda x, *rest: layer(-x, *rest), "the output, in run 1"),
    ],
)
def test_a_planted_fault_is_caught(small, monkeypatch, module, name, fault, message):
    plant(monkeypatch, module, name, fault)
    check = getattr(operations, name)
    assert message in "\n".join(Case(GPU, "xla").run(check, *SMALL_CASES[check][0]).failures)


def test_one_bit_at_a_switch_is_caught_and_its_plan_is_named():
    case, x = Case(GPU, "xla"), data.normal((67, 4))
    plans = case.switches(["tile_m"], 300, "nvfp4", "bfloat16", 4096, 4096)
    switch = min(rows for rows in plans if plans[rows]["tile_m"] != plans[1]["tile_m"])
    assert switch - 1 in plans

    def copy(x):
        return x.at[-1, -1].set(jnp.nextafter(x[-1, -1], 9)) if len(x) == switch else x

    case.across("a copy", plans, copy, lambda rows: (x[rows],))
    [failure] = case.failures
    assert f"{switch} rows against 67: 1 of {4 * switch} values have other bits" in failure
    assert f"the plan for {switch} rows: kernel={plans[switch]['kernel']}" in failure


def test_an_error_fails_the_command_and_the_rest_still_runs(small, monkeypatch, capsys):
    def crash(_):
        raise jax.errors.JaxRuntimeError("an illegal memory access")

    plant(monkeypatch, operations.product, "matmul", crash)
    kept = (operations.matmul, operations.log_softmax)
    monkeypatch.setattr(operations, "CHECKS", {check: SMALL_CASES[check] for check in kept})
    run = _check.run
    monkeypatch.setattr(_check, "run", lambda gpu: run(gpu, "xla"))
    monkeypatch.setattr(_check, "_driver", lambda: "580.65, up to CUDA 13.0")
    monkeypatch.setattr(__main__, "_info", lambda: [("device", "made up")])
    monkeypatch.setattr(__main__, "_has_cuda", lambda: True)
    monkeypatch.setattr(__main__.extension.load(), "gpu", lambda: GPU)
    assert __main__.main(["check"]) == 1
    out, err = capsys.readouterr()
    for part in ("made up", "108 SMs, 166912 bytes", "580.65", "illegal memory access", "1 rows: kernel=", "bandwidth"):
        assert part in out
    assert "matmul           1 FAILED" in out and "log_softmax      ok" in out and "failed for matmul;" in err


def test_without_a_gpu_or_any_extra(monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    code = (
        "import sys; sys.modules.update(dict.fromkeys(['gguf', 'flax', 'torch', 'tokenizers', 'jinja2',"
        "'huggingface_hub', 'safetensors'])); from jax_nvfp4.__main__ import main; sys.exit(main(['check']))"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert done.returncode == 1 and "check runs the kernels, but JAX finds no NVIDIA GPU" in done.stderr


@pytest.mark.gpu
@pytest.mark.slow
def test_this_gpu_passes(capsys):
    status = __main__.main(["check"])
    out, err = capsys.readouterr()
    assert status == 0 and out.count(" ok, ") == len(operations.CHECKS), out + err
