"""What can be known of the CUDA code without a GPU: its decoders, and the lowering to it."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from oracle import DTYPES, FORMATS, random_weight

import jax_nvfp4

native = pytest.importorskip("jax_nvfp4._native", reason="this install is the reference alone")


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
