"""The matmul kernels' launch plans and their tile scheduler, which run on the host."""

import itertools

import dry_run
import numpy as np
import pytest
import test_invariance
import test_prefill
from dry_run import HOPPER as H100
from oracle import DTYPES, FORMATS

native = pytest.importorskip("jax_nvfp4._native", reason="this install is the reference alone")

GPUS = dry_run.GPUS | {
    "H100 PCIe": H100 | {"sms": 114},
    "GB10": dry_run.GPUS["RTX 5090"] | {"sms": 48},
    "a slice with no clusters": H100 | {"sms": 8, "max_cluster": 1},
}


def random_shapes(count, most_log_n=18):
    rng = np.random.default_rng(0)
    return [(int(2 ** rng.uniform(0, most_log_n)), 16 * int(2 ** rng.uniform(0, 12))) for _ in range(count)]


def assert_fits(plan, gpu, n, k):
    assert plan["built"] and plan["shared_bytes"] <= gpu["shared_bytes"]
    assert plan["cluster_n"] * plan["cluster_k"] <= gpu["max_cluster"]
    if plan["kernel"] in ("warp", "multistage"):
        assert 1 <= plan["stages"] <= 5 and plan["threads"] <= 512
        assert n <= plan["clusters_n"] * plan["consumers_n"] * 16 * plan["warp_tiles"]
        assert plan["consumers_k"] in (1, plan["segments"])
        assert plan["kernel"] == "warp" or (not gpu["wgmma"] and plan["stages"] > 1 and k <= plan["segments"] * 8192)
        return
    assert gpu["wgmma"] and 2 <= plan["stages"] <= 8 and k <= plan["segments"] * 8192
    assert plan["clusters_n"] <= -(-n // 64) <= plan["clusters_n"] * plan["cluster_n"] * plan["consumers_n"]
    if plan["kernel"] == "wide":
        assert plan["segments"] % plan["cluster_k"] == 0 and plan["cluster_n"] * plan["cluster_k"] <= 2
    else:
        assert plan["threads"] <= (640 if plan["tile_m"] <= 80 else 480)
        assert plan["segments"] == plan["consumers_k"] * plan["cluster_k"]


@pytest.mark.parametrize("format", FORMATS)
def test_plans_fit_the_gpu_cover_the_weight_and_share_one_split(format):
    for n, k in [(1, 16), (248070, 16), (1, 300_000), *random_shapes(40)]:
        splits = set()
        for gpu, dtype, rows in itertools.product(GPUS.values(), DTYPES, (1, 4, 8, 9, 17, 33, 64, 65, 129, 2048)):
            plan = native.plan(format, dtype, rows, n, k, gpu, norm=rows == 1)
            splits.add(plan["segments"])
            assert_fits(plan, gpu, n, k)
        assert len(splits) == 1 and 1 <= splits.pop() <= min(16, -(-k // 128))


@pytest.mark.parametrize("format", ["nvfp4", "bf16", "f16"])
@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_fused_qkv_is_one_launch_on_hopper(format, head_dim):
    shapes = [(3, 128), (6, 2112), (12, 2048), (16, 3584), (48, 4096), (80, 8192)]
    for (heads, k), dtype, rows in itertools.product(shapes, DTYPES, (1, 8, 9, 64, 65, 4096)):
        plan = native.plan(format, dtype, rows, heads * head_dim, k, H100, head_dim=head_dim)
        assert_fits(plan, H100, heads * head_dim, k)
        ctas_with_one_head = plan["cluster_n"] if plan["kernel"] == "warpgroup" else 1
        assert 64 * plan["consumers_n"] * ctas_with_one_head % head_dim == 0


def weights_by_result(plan, rows, n):
    """`[rows, N]`: the index of the weight that computes each result. None may be computed twice."""
    strip = 16 * plan["warp_tiles"] or 64  # outputs
    found = np.full((rows, n), -1)
    for first, end, weight, first_strip, strips in plan["tiles"]:
        assert 0 < end - first <= plan["tile_m"] and end <= rows and strips <= plan["consumers_n"]
        tile = found[first:end, strip * first_strip : strip * (first_strip + strips)]
        assert (tile == -1).all()
        tile[:] = weight
    return found


@pytest.mark.parametrize("gpu", GPUS)
def test_the_scheduler_hands_out_every_result_once(gpu):
    for (n, k), rows in itertools.product(random_shapes(12, most_log_n=13), (1, 9, 70, 333, 2500)):
        plan = native.plan("nvfp4", "bfloat16", rows, n, k, GPUS[gpu], tiles=True)
        assert (weights_by_result(plan, rows, n) == 0).all()


@pytest.mark.parametrize("gpu", GPUS)
def test_the_scheduler_follows_a_list_of_row_tiles(gpu):
    rng = np.random.default_rng(0)
    for (n, k), count in itertools.product(random_shapes(12, most_log_n=13), (2, 30, 300)):
        sizes, weights = rng.integers(0, 9, count), rng.integers(0, 512, count)  # some tiles are empty
        sizes[0] = 8
        ends = sizes.cumsum()
        listed = rng.permutation(np.stack([ends - sizes, ends, weights], axis=1)).tolist()
        plan = native.plan("nvfp4", "bfloat16", int(ends[-1]), n, k, GPUS[gpu], listed_rows=listed, tiles=True)
        assert (weights_by_result(plan, ends[-1], n) == weights.repeat(sizes)[:, None]).all()


def test_the_invariance_tests_cross_every_kernel_on_hopper():
    cases = itertools.product(test_invariance.SHAPES, (*test_invariance.COUNTS, test_invariance.MOST_ROWS))
    plans = [native.plan("nvfp4", "bfloat16", rows, n, k, H100) for (k, n), rows in cases]
    assert {plan["kernel"] for plan in plans} == {"warp", "warpgroup", "wide"}
    assert any(plan["kernel"] == "wide" and plan["segments"] > 2 for plan in plans)
    assert any(1 < plan["consumers_k"] < plan["segments"] for plan in plans)
    assert any(plan["sums_in_ring"] for plan in plans)


@pytest.mark.parametrize("gpu", ["A100", "GB10"])
def test_the_invariance_tests_cross_every_way_of_the_portable_kernels(gpu):
    cases = itertools.product(test_invariance.SHAPES, (*test_invariance.COUNTS, test_invariance.MOST_ROWS))
    plans = [native.plan("nvfp4", "bfloat16", rows, n, k, GPUS[gpu]) for (k, n), rows in cases]
    assert {plan["kernel"] for plan in plans} == {"warp", "multistage"}
    split = [plan for plan in plans if plan["kernel"] == "multistage" and plan["segments"] > 1]
    assert {plan["consumers_k"] > 1 for plan in split} == {False, True}
    assert {plan["tile_m"] for plan in split} == {8, 16, 32, 64}


def test_the_prefill_tests_cross_every_way_of_the_wide_kernel():
    plans = [native.plan(*types, rows, n, k, H100) for *types, k, n, rows in test_prefill.CASES]
    assert {plan["kernel"] for plan in plans} == {"wide"}
    ways = {(plan["cluster_k"], plan["cluster_n"], plan["halved"]) for plan in plans}
    assert ways >= {(1, 1, False), (1, 1, True), (1, 2, True), (2, 1, False)}
    assert {plan["tile_m"] for plan in plans} >= {64, 128, 192, 256}
