"""What can be known of the CUDA code without a GPU: its decoders, its launch plan and the lowering to it."""

import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
import test_invariance
import test_prefill
from oracle import DTYPES, FORMATS, random_weight

import jax_nvfp4

native = pytest.importorskip("jax_nvfp4._native", reason="this install is the reference alone")

GPUS = {
    "H100": {"sms": 132, "shared_bytes": 232448, "wgmma": True},
    "H100 PCIe": {"sms": 114, "shared_bytes": 232448, "wgmma": True},
    "a MIG slice": {"sms": 16, "shared_bytes": 232448, "wgmma": True},
    "A100": {"sms": 108, "shared_bytes": 166912, "wgmma": False},
    "RTX 5090": {"sms": 170, "shared_bytes": 101376, "wgmma": False},
}


def kernel_values(w, dtype):
    """`[K, N]` as the kernels decode it, padding included and without the global scale."""
    packed = np.asarray(jax.tree.leaves(w)[0])
    blocks, chunks, words = packed.shape
    values = np.full((blocks * chunks * 4, 16, 128), np.nan, "f4")
    native.decode_tiles(w.format, dtype, np.ascontiguousarray(packed).reshape(-1, words // 4), values)
    return values.reshape(blocks, chunks, 64, 128).transpose(1, 3, 0, 2).reshape(128 * chunks, 64 * blocks)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_decoders(format, dtype):
    k, n = oracle.round_k(format, 1201), 133
    w, dense = random_weight(format, k, n)
    values = kernel_values(w, dtype)
    assert not values[k:].any() and not values[:, n:].any()
    got = values[:k, :n].astype("f8") * np.asarray(jax.tree.leaves(w)[1])
    if format in oracle.HALVES:
        assert oracle.relative_error(got, dense) <= (1e-5 if dtype == "float32" else 3e-3)
    else:  # a code times a block's float32 scale is rounded to float32 on its way here
        np.testing.assert_array_equal(got, dense.astype("f4") if format == "fp8_block" else dense)


@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_the_nvfp4_decoder_is_exact_for_every_code_and_scale(dtype):
    codes = np.random.default_rng(0).integers(0, 256, (254, 512), dtype="u1")
    scales = oracle.FINITE_E4M3[:, None].repeat(64, axis=1)
    want = oracle.nvfp4_values(codes, scales)
    assert all(len(np.unique(row)) == 15 for row in want if row.any())
    np.testing.assert_array_equal(kernel_values(jax_nvfp4.from_nvfp4(codes, scales, 1.0), dtype)[:, :254], want.T)


def test_the_mxfp4_decoder_is_exact_for_every_exponent():
    blocks = np.random.default_rng(0).integers(0, 256, (253, 4, 17), dtype="u1")
    blocks[..., 0] = np.arange(253)[:, None]  # beyond these, float32 overflows
    blocks = blocks.reshape(253, -1)
    got = kernel_values(jax_nvfp4.from_gguf(blocks, "MXFP4"), "bfloat16")[:, :253]
    np.testing.assert_array_equal(got, oracle.ggml_values(blocks, "MXFP4").T)


def random_shapes(count):
    rng = np.random.default_rng(0)
    return [(1, 16), (248070, 16), (1, 300_000)] + [
        (int(2 ** rng.uniform(0, 18)), 16 * int(2 ** rng.uniform(0, 12))) for _ in range(count)
    ]


def assert_fits(plan, gpu, n, k):
    assert plan["built"] and plan["shared_bytes"] <= gpu["shared_bytes"]
    if plan["kernel"] == "warp":
        assert 1 <= plan["stages"] <= 4 and plan["threads"] <= 512
        assert n <= plan["groups"] * plan["teams"] * 32
        return
    assert gpu["wgmma"] and 2 <= plan["stages"] <= 8 and k <= plan["segments"] * 8192
    assert plan["groups"] <= -(-n // 64) <= plan["groups"] * plan["teams"] * plan["sharers"]
    if plan["kernel"] == "wide":
        assert plan["segments"] % plan["splitters"] == 0 and plan["splitters"] * plan["sharers"] <= 2
    else:
        assert plan["threads"] <= (640 if plan["width"] <= 80 else 480)
        assert plan["segments"] % plan["parts"] == 0 and plan["segments"] * plan["sharers"] <= 8 * plan["parts"]


@pytest.mark.parametrize("format", FORMATS)
def test_plans_fit_the_gpu_cover_the_weight_and_share_one_split(format):
    for n, k in random_shapes(40):
        splits = set()
        for gpu, dtype, rows in itertools.product(GPUS.values(), DTYPES, (1, 4, 8, 9, 17, 33, 64, 65, 129, 2048)):
            plan = native.plan(format, dtype, rows, n, k, **gpu, norm=rows == 4)
            splits.add(plan["segments"])
            assert_fits(plan, gpu, n, k)
        assert len(splits) == 1 and 1 <= splits.pop() <= min(16, -(-k // 128))


@pytest.mark.parametrize("format", ["nvfp4", "bf16", "f16"])
@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_fused_qkv_is_one_launch_on_hopper(format, head_dim):
    shapes = [(3, 128), (6, 2112), (12, 2048), (16, 3584), (48, 4096), (80, 8192)]
    for (heads, k), dtype, rows in itertools.product(shapes, DTYPES, (1, 8, 9, 64, 65, 4096)):
        plan = native.plan(format, dtype, rows, heads * head_dim, k, **GPUS["H100"], head_dim=head_dim)
        assert_fits(plan, GPUS["H100"], heads * head_dim, k)
        assert 64 * plan["teams"] * (plan["sharers"] if plan["kernel"] == "warpgroup" else 1) % head_dim == 0


def test_the_invariance_tests_cross_every_kernel_on_hopper():
    cases = itertools.product(test_invariance.SHAPES, (*test_invariance.COUNTS, test_invariance.MOST_ROWS))
    plans = [native.plan("nvfp4", "bfloat16", rows, n, k, **GPUS["H100"]) for (k, n), rows in cases]
    assert {plan["kernel"] for plan in plans} == {"warp", "warpgroup", "wide"}
    assert any(plan["kernel"] == "wide" and plan["segments"] > 2 for plan in plans)
    assert any(1 < plan["parts"] < plan["segments"] for plan in plans)


def test_the_prefill_tests_cross_every_way_of_the_wide_kernel():
    plans = [native.plan(*types, rows, n, k, **GPUS["H100"]) for *types, k, n, rows in test_prefill.CASES]
    assert {plan["kernel"] for plan in plans} == {"wide"}
    ways = {(plan["splitters"], plan["sharers"], plan["halved"]) for plan in plans}
    assert ways >= {(1, 1, False), (1, 1, True), (1, 2, True), (2, 1, False)}
    assert {plan["width"] for plan in plans} >= {64, 128, 192, 256}


def test_the_gemv_dot_product_is_exact():
    codes = np.random.default_rng(0).integers(0, 16, (2, 500, 16))
    codes[:, :256] = np.indices((16, 16)).reshape(2, 256, 1)  # every product, at its largest sum
    words = (codes.astype("u8") << np.arange(0, 64, 4, dtype="u8")).sum(axis=-1)
    got = [native.e2m1_dot(int(a), int(b)) for a, b in words.T]
    np.testing.assert_array_equal(got, oracle.E2M1[codes].prod(axis=0).sum(axis=-1))


def lowered(w, dtype="bfloat16", **options):
    x = jax.ShapeDtypeStruct((2, 3, w.shape[0]), dtype)
    bias = jax.ShapeDtypeStruct(w.shape[1:], jnp.bfloat16)
    function = jax.jit(lambda x, w, bias: jax_nvfp4.matmul(x, w, bias=bias, **options))
    return function.trace(x, w, bias).lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize("format", ["nvfp4", "Q4_K", "bf16"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_cuda_lowering_is_one_custom_call_with_no_dense_copy(format, dtype):
    text = lowered(random_weight(format, 512, 200)[0], dtype)
    assert text.count("custom_call @jax_nvfp4_matmul") == 1
    assert set(re.findall(r"stablehlo\.(\w+)", text)) <= {"custom_call", "reshape"}


def test_the_reference_can_be_chosen_on_cuda():
    text = lowered(random_weight("nvfp4", 512, 200)[0], implementation="xla")
    assert "dot_general" in text and "custom_call" not in text
