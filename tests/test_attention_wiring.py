"""The launches for long heads, partial RoPE and gates, and the size of attention's scratch."""

import jax
import numpy as np
import pytest
from dry_run import GPUS, array, on_cpu, run, start, weight

from jax_nvfp4 import PagedKVCache, chain, fused_qkv, matmul, paged_attention
from jax_nvfp4._base import extension

K = 32
MIB = 2**20


def cache(head_dim, dtype="float8_e4m3fn", kv_heads=1):
    return jax.eval_shape(lambda: PagedKVCache.create(4, 16, kv_heads, head_dim, dtype))


def project(**inputs):
    return dict(zip(("q", "updated"), fused_qkv(**inputs, v_norm=True), strict=True))


def qkv_inputs(rows, w, head_dim, angles):
    rope = array((rows, angles), "float32"), array((rows, angles), "float32")
    return {"x": array((rows, K)), "w": w, "cache": cache(head_dim), "slots": array(rows, "int32"), "rope": rope}


def test_a_norm_on_v_stays_in_the_matmul_and_needs_no_ones():
    (launch,) = run(project, **qkv_inputs(3, weight(K, 4 * 256, "bf16"), 256, 128)).launches
    assert launch.kernel == "matmul_warpgroup" and "v_norm" not in launch.early


@pytest.mark.parametrize(("head_dim", "angles"), [(256, 32), (512, 256)])
def test_other_heads_take_a_second_launch(head_dim, angles):
    step, n = extension.load().PROJECTED_ROWS, 4 * head_dim
    inputs = qkv_inputs(step + 3, weight(K, n), head_dim, angles)
    first, _, multiply, finish = run(project, **inputs, addend=array((step + 3, n))).launches
    sums = first.writes["out"]
    assert multiply.reads == {"x": ("x", step * K * 2), "addend": ("addend", step * n * 2)}
    assert (finish.kernel, multiply.writes) == ("finish_heads", {"out": sums})
    assert finish.reads == {"q_projected": sums, "k_projected": (sums, 2 * n), "v_projected": (sums, 3 * n)}
    assert (finish.early["sin"], finish.early["slots"]) == (("rope.1", step * angles * 4), ("slots", step * 4))
    assert finish.writes["q_out"] == ("q", step * 2 * head_dim * 2)


def test_partial_rope_with_mixed_formats_goes_by_slabs():
    slab, w = 32768, (weight(K, 64), weight(K, 64, "bf16"), weight(K, 64, "Q8_0"))
    first, second = run(project, **qkv_inputs(slab + 3, w, 64, 8)).calls[-1]
    assert second.reads == {field: (name, slab * 64 * 4) for field, name in first.reads.items()}
    assert second.early["cos"] == ("rope.0", slab * 8 * 4)


@pytest.mark.parametrize(("bias", "products"), [(None, 2), (array(4 * 512), 3)])
def test_one_weight_for_k_and_v_is_multiplied_once_unless_their_biases_differ(bias, products):
    inputs = qkv_inputs(3, (weight(K, 1024, "bf16"), weight(K, 512, "bf16")), 512, 256)
    *launches, finish = run(lambda w, **rest: project(w=(*w, w[1]), **rest), **inputs, bias=bias).launches
    assert len(launches) == products and finish.reads["v_projected"] == launches[-1].writes["out"]


def attend(window=None, **inputs):
    return {"y": paged_attention(**inputs, window=window, soft_cap=30.0)}


def attention_inputs(sequences, queries, heads, cache, table_tokens):
    return {
        "q": array((sequences, queries, heads, cache.k.shape[-1])),
        "cache": cache,
        "page_table": array((sequences, table_tokens // 16), "int32"),
        "positions": array((sequences, queries), "int32"),
    }


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "bfloat16", "float16"])
@pytest.mark.parametrize(
    ("gpu", "queries", "kernels"),
    [
        ("H100", 1, ["parts", "merge"]),
        ("H100", 9, ["parts"]),
        ("H100", 600, ["warpgroup", "spread_nan"]),
        ("RTX 5090", 1, ["parts", "merge"]),
        ("RTX 5090", 9, ["parts"]),
    ],
)
def test_heads_of_512_fit_every_gpu_and_one_kernel_applies_the_gate(gpu, dtype, queries, kernels):
    inputs = attention_inputs(2, queries, 8, cache(512, dtype), 640)
    launches = run(attend, gpu, **inputs, gate=inputs["q"]).launches
    assert [launch.kernel.removeprefix("attention_") for launch in launches] == kernels
    (gating,) = (launch for launch in launches if "gate" in launch.reads)
    assert (gating.reads["gate"], gating.writes) == ("gate", {"out": "y"})


@pytest.mark.parametrize(("queries", "kernel"), [(64, "attention_span"), (65, "attention_warpgroup")])
def test_hopper_takes_wgmma_from_65_rows(queries, kernel):
    assert run(attend, **attention_inputs(1, queries, 1, cache(128), 640)).launches[0].kernel == kernel


def test_hopper_with_a_smaller_gpus_shared_memory_takes_the_portable_prefill(monkeypatch):
    monkeypatch.setitem(GPUS, "limited", GPUS["H100"] | {"shared_bytes": GPUS["A100"]["shared_bytes"]})
    (launch,) = run(attend, "limited", **attention_inputs(1, 65, 1, cache(128), 640)).launches
    assert launch.kernel == "attention_prefill"


def test_a_gate_from_a_matmul_does_not_cut_a_chain():
    @chain
    def gated(x, w, **inputs):
        return attend(**inputs, gate=matmul(x, w).reshape(inputs["q"].shape))

    (call,) = run(gated, x=array((2, K)), w=weight(K, 128), **attention_inputs(2, 1, 2, cache(64), 64)).calls
    assert call[-1].reads["gate"] == call[0].writes["out"]


@pytest.mark.parametrize(
    ("table_tokens", "window", "slots", "rounds"),
    [(1024, None, 8, 1), (30 * 128, None, 30, 1), (32768, None, 30, 9), (32768, 1024, 9, 1), (32768, 130, 3, 1)],
)
def test_scratch_has_a_bound(table_tokens, window, slots, rounds):
    """A span is 128 tokens here, and 30 of them for every query and head fit in 128 MiB."""
    inputs = attention_inputs(64, 4, 32, cache(128, "bfloat16", kv_heads=8), table_tokens)
    result = run(lambda **inputs: attend(window, **inputs), **inputs)
    assert [launch.kernel for launch in result.launches] == ["attention_stream", "attention_merge"] * rounds
    (partials,) = {launch.writes["partials"] for launch in result.launches[::2]}
    assert result.sizes[partials] == 64 * 4 * 32 * slots * 136 * 4 <= 128 * MIB


def test_the_layers_of_a_chain_share_large_scratch():
    @chain
    def layers(q, **inputs):
        for window in (None, 4000, None, 4000):
            q = paged_attention(q, **inputs, window=window)
        return {"y": q}

    (call,) = run(layers, **attention_inputs(64, 1, 2, cache(64), 8192)).calls
    partials = [launch.writes["partials"] for launch in call[::2]]
    assert partials[:2] == partials[2:] == [launch.reads["partials"] for launch in call[1:4:2]]
    assert len({launch.writes["out"] for launch in call[1::2]}) == 4


def test_the_number_of_sequences_may_be_a_symbol():
    (sequences,) = jax.export.symbolic_shape("b")
    inputs = attention_inputs(sequences, 1, 2, cache(64), 2**16)
    check = jax.export.DisabledSafetyCheck
    unchecked = [check.custom_call(extension.target("paged_attention")), check.platform()]
    exported = jax.export.export(jax.jit(paged_attention), platforms=["cuda"], disabled_checks=unchecked)(**inputs)
    concrete = jax.tree.map(lambda one: np.ones(one.shape, one.dtype), attention_inputs(3, 1, 2, cache(64), 2**16))
    start()
    on_cpu(lambda inputs: exported.call(**inputs), concrete)
    (call,) = extension.load().dry_run_log()
    assert call["buffers"][-1]["bytes"] == 3 * 2 * 256 * 72 * 4
