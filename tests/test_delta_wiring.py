"""The launches of `gated_delta_rule`, and their pointers."""

import jax
import pytest
from dry_run import GPUS, Launch, array, run, weight

from jax_nvfp4 import DeltaState, chain, gated_delta_rule, matmul
from jax_nvfp4._base import extension

QKV, Z, HEADS = 512, 256, 2  # of one key head and two value heads
POOL = {"recurrent": "state.recurrent", "history": "state.conv"}


def advance(**inputs):
    return dict(zip(("y", "updated"), gated_delta_rule(**inputs), strict=True))


def delta_inputs(sequences, tokens, widths=(QKV, Z, HEADS, HEADS)):
    return {
        "x": [array((sequences, tokens, width)) for width in widths],
        "state": jax.eval_shape(lambda: DeltaState.create(2, 1, HEADS)),
        **dict.fromkeys(("slots", "starts", "lengths"), array(sequences, "int32")),
        **dict.fromkeys(("a_log", "dt_bias"), array(HEADS)),
        "save_slots": array((sequences, tokens), "int32"),
        "conv": array((QKV, 4)),
        "norm": array(128),
    }


def test_one_token_a_sequence_is_one_kernel_without_scratch():
    result = run(advance, **delta_inputs(3, 1))
    early = {name: name for name in ("slots", "starts", "lengths", "save_slots", "conv", "a_log", "dt_bias", "norm")}
    reads = {"qkv": "x.0", "z": "x.1", "a": "x.2", "b": "x.3", **POOL}
    assert result.launches == [Launch("delta_decode", early, reads, {"out": "y", **POOL})]
    assert not [name for name in result.sizes if name.startswith("#")]


@pytest.mark.parametrize(
    ("gpu", "sequences", "cluster"), [("H100", 33, 2), ("H100", 34, 1), ("MIG slice", 5, 1), ("A100", 1, 1)]
)
def test_few_heads_are_split_among_clusters(gpu, sequences, cluster):
    run(advance, gpu, **delta_inputs(sequences, 1))
    ((launch,),) = (call["launches"] for call in extension.load().dry_run_log())
    assert (launch["cluster"], list(launch["grid"])) == (cluster, [sequences * HEADS * cluster, 1, 1])


@pytest.mark.parametrize("gpu", [name for name in GPUS if name != "MIG slice"])
def test_more_tokens_go_through_three_kernels(gpu):
    result = run(advance, gpu, **delta_inputs(3, 9))
    mix, scan, finish = result.launches
    assert [launch.kernel for launch in result.launches] == ["delta_mix", "delta_scan", "delta_finish"]
    mixed, gates, carried = (mix.writes[name] for name in ("mixed", "gates", "carried"))
    assert scan.reads == {"mixed": mixed, "gates": gates, "recurrent": POOL["recurrent"]}
    assert finish.reads == {"qkv": "x.0", "z": "x.1", "mixed": mixed, "carried": carried}
    assert finish.writes == {"out": "y", "history": POOL["history"]}
    assert [result.sizes[name] for name in (mixed, gates, carried)] == [27 * QKV * 4, 27 * HEADS * 16, 9 * QKV * 4]


def test_joined_projections_are_read_where_they_lie():
    (launch,) = run(advance, **delta_inputs(3, 1, (QKV + Z, 2 * HEADS))).launches
    assert launch.reads == {"qkv": "x.0", "z": ("x.0", 2 * QKV), "a": "x.1", "b": ("x.1", 2 * HEADS), **POOL}


def test_a_layer_is_one_call():
    @chain
    def layer(x, w, out, **inputs):
        y, state = gated_delta_rule(matmul(x[0], w), **inputs)
        return {"y": matmul(y, out), "updated": state}

    weights = {"w": weight(32, QKV + Z + 2 * HEADS, "bf16"), "out": weight(Z, 32, "bf16")}
    ((project, rule, finish),) = run(layer, **delta_inputs(3, 1, [32]), **weights).calls
    assert rule.reads["qkv"] == project.writes["out"] and finish.reads["x"] == rule.writes["out"]
