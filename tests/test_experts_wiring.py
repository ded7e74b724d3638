"""The launches of `route` and `expert_matmul`, their pointers, and the grouped kernel's plans."""

import itertools

import pytest
from dry_run import GPUS, Launch, array, run, weight
from experts_oracle import random_stack
from oracle import DTYPES, FORMATS

from jax_nvfp4 import chain, expert_matmul, matmul, route
from jax_nvfp4._base import extension

E, K, N, TOP_K = 5, 64, 48, 2
STACK = {"packed": "w.packed", "scale": "w.scale"}
BOTH_PATHS = pytest.mark.parametrize("gpu", ["H100", "A100"])


def choose(logits):
    return dict(zip(("ids", "gates"), route(logits, TOP_K), strict=True))


def multiply(**inputs):
    return {"y": expert_matmul(**inputs)}


def expert_inputs(tokens, gated=False, format="nvfp4", dtype="bfloat16"):
    inputs = {
        "x": array((tokens, K), dtype),
        "w": random_stack(format, E, K, N).w,
        "ids": array((tokens, TOP_K), "int32"),
    }
    return inputs | ({"gates": array((tokens, TOP_K), "float32"), "residual": array((tokens, N))} if gated else {})


def test_route():
    launches = run(choose, logits=array((3, E), "float32")).launches
    assert launches == [Launch("route", {}, {"logits": "logits"}, {"ids": "ids", "gates": "gates"})]


@BOTH_PATHS
def test_one_token_is_one_launch_even_with_gates(gpu):
    (launch,) = run(multiply, gpu, **expert_inputs(1, gated=True), bias=array((E, N))).launches
    reads = {name: name for name in ("x", "ids", "gates", "residual")}
    assert launch == Launch("expert_slots", STACK | {"bias": "bias"}, reads, {"out": "y"})


@BOTH_PATHS
def test_a_few_tokens_are_grouped_inside_the_kernel(gpu):
    launches = run(multiply, gpu, **expert_inputs(9)).launches
    assert launches == [Launch("expert_groups", STACK, {"x": "x", "ids": "ids"}, {"out": "y"})]


@BOTH_PATHS
def test_many_tokens_take_four_launches_and_scratch_that_is_linear_in_slots(gpu):
    result, slots = run(multiply, gpu, **expert_inputs(300, gated=True, dtype="float32")), 300 * TOP_K
    split, group, product, combine = result.launches
    terms, groups, products = split.writes["out"], group.writes["groups"], product.writes["out"]
    assert group == Launch("group_slots", {}, {"ids": "ids"}, {"groups": groups})
    assert product == Launch("expert_groups", STACK, {"x": terms, "ids": "ids", "groups": groups}, {"out": products})
    reads = {"products": products, "ids": "ids", "gates": "gates", "residual": "residual"}
    assert combine == Launch("combine_slots", {}, reads, {"out": "y"})
    assert (result.sizes[groups], result.sizes[products]) == (4 * (5 * slots + 1), 4 * slots * N)


def test_a_float32_stack_has_its_own_kernel():
    (launch,) = run(multiply, **expert_inputs(9, format="f32")).launches
    assert (launch.kernel, launch.reads) == ("matmul_float32", {"x": "x", "ids": "ids"})


def test_no_tokens_take_no_launch():
    assert not run(multiply, **expert_inputs(0, gated=True)).launches


@pytest.mark.parametrize(
    ("tokens", "kernels"),
    [
        (1, ["expert_slots", "expert_slots"]),
        (9, ["expert_groups", "expert_groups", "combine_slots"]),
        (300, ["group_slots", "expert_groups", "expert_groups", "combine_slots"]),
    ],
)
def test_an_mlp_is_one_call_whose_second_product_reuses_the_routing(tokens, kernels):
    @chain
    def mlp(x, router, up, down):
        ids, gates = route(matmul(x, router, out_dtype="float32"), TOP_K)
        return {"y": expert_matmul(expert_matmul(x, up, ids, glu="silu"), down, ids, gates=gates, residual=x)}

    up, down = random_stack("nvfp4", E, K, 2 * N).w, random_stack("nvfp4", E, N, K).w
    ((_, routed, *rest),) = run(mlp, x=array((tokens, K)), router=weight(K, E, "bf16"), up=up, down=down).calls
    assert [launch.kernel for launch in rest] == kernels
    first, second = (launch for launch in rest if launch.kernel.startswith("expert_"))
    assert first.reads["ids"] == second.reads["ready_ids"] == routed.writes["ids"]
    assert first.reads.get("groups") == second.reads.get("groups")
    assert second.reads["x"] == first.writes["out"] and rest[-1].reads["gates"] == routed.writes["gates"]


def test_other_ids_are_not_taken_as_ready():
    @chain
    def both(x, w, ids, others):
        return {"y": expert_matmul(x, w, ids), "z": expert_matmul(x, w, others)}

    first, second = run(both, **expert_inputs(9), others=array((9, TOP_K), "int32")).launches
    assert (first.reads["ids"], second.reads["ids"]) == ("ids", "others")


@pytest.mark.parametrize("format", FORMATS)
def test_plans_fit_every_gpu(format):
    stacks = [(1, 1, 1, 16), (8, 8, 70, 144), (128, 8, 1536, 2048), (1024, 2, 64, 64), (16384, 10, 28672, 4096)]
    for gpu, dtype, tokens, stack in itertools.product(GPUS.values(), DTYPES, (2, 9, 64, 256, 5000), stacks):
        experts, top_k, n, k = stack
        plan = extension.load().expert_plan(format, dtype, tokens, top_k, experts, n, k, gpu)
        assert plan["shared_bytes"] <= gpu["shared_bytes"] and 2 <= plan["stages"] <= 8
        assert 1 <= plan["ctas"] <= (1 if plan["large"] else 4) * gpu["sms"]
        assert plan["tile_rows"] % 8 == 0 and 1 <= plan["strips"] <= min(3, -(-n // 64))
