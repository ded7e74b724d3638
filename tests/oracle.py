"""Random weights of every format, beside float64 values that owe nothing to the code under test."""

import functools
import re

import gguf
import jax
import ml_dtypes
import numpy as np
import pytest

import jax_nvfp4

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
E4M3 = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float64)
FINITE_E4M3 = np.flatnonzero(np.isfinite(E4M3)).astype(np.uint8)

HALVES = {  # where a block keeps its float16 scales
    **dict.fromkeys(["Q4_0", "Q5_0", "Q8_0", "IQ4_NL", "IQ4_XS"], (0,)),
    **dict.fromkeys(["Q4_1", "Q5_1", "Q4_K", "Q5_K"], (0, 2)),
    "Q2_K": (80, 82),
    "Q3_K": (108,),
    "Q6_K": (208,),
}
FORMATS = ["nvfp4", "fp8", "fp8_block", "bf16", "f16", "MXFP4", *HALVES]
DTYPES = ["bfloat16", "float16", "float32"]


def block_inputs(format):
    """What K must be a multiple of."""
    if format in ("nvfp4", "fp8", "fp8_block", "bf16", "f16"):
        return 16 if format == "nvfp4" else 1
    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[format]][0]


def round_k(format, k):
    return k + -k % block_inputs(format)


def nvfp4_values(codes, scales):
    """`[N, K]`, without the global scale."""
    nibbles = np.stack([codes & 15, codes >> 4], axis=-1).reshape(len(codes), -1)
    return E2M1[nibbles] * np.repeat(E4M3[scales], 16, axis=1)


def random_nvfp4(rng, n, k):
    return rng.integers(0, 256, (n, k // 2), dtype=np.uint8), rng.choice(FINITE_E4M3, (n, k // 16))


def random_fp8_blocks(rng, n, k):
    """Every finite code, and float32 scales of both signs over several octaves."""
    return rng.choice(FINITE_E4M3, (n, k)), (rng.normal(size=(-(-n // 128), -(-k // 128))) / 200).astype("f4")


def fp8_block_values(codes, scales):
    """`[N, K]`."""
    outputs, inputs = np.indices(codes.shape)
    return E4M3[codes] * scales[outputs // 128, inputs // 128]


def random_blocks(rng, name, n, k):
    """Random bytes, with scales of both signs over several octaves."""
    inputs, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
    blocks = rng.integers(0, 256, (n, k // inputs, size), dtype=np.uint8)
    for offset in HALVES.get(name, ()):
        blocks[..., offset : offset + 2] = (rng.normal(size=(n, k // inputs, 1)) / 64).astype("f2").view("u1")
    if name == "MXFP4":
        blocks[..., 0] = rng.integers(118, 130, blocks.shape[:2])
    return blocks.reshape(n, -1)


def ggml_values(blocks, name):
    return gguf.quants.dequantize(blocks, gguf.GGMLQuantizationType[name]).astype(np.float64)


@functools.lru_cache(maxsize=4)
def random_weight(format, k, n, seed=0):
    """A weight, and its `[K, N]` values."""
    rng = np.random.default_rng(seed)
    if format == "nvfp4":
        codes, scales = random_nvfp4(rng, n, k)
        scale = np.float32(0.0013)
        return jax_nvfp4.from_nvfp4(codes, scales, scale), nvfp4_values(codes, scales).T * scale
    if format == "fp8":
        codes, scale = rng.choice(FINITE_E4M3, (n, k)), rng.uniform(0.001, 0.01, n).astype("f4")
        return jax_nvfp4.from_fp8(codes, scale), E4M3[codes].T * scale
    if format == "fp8_block":
        codes, scales = random_fp8_blocks(rng, n, k)
        return jax_nvfp4.from_fp8(codes, scales), fp8_block_values(codes, scales).T
    if format in ("bf16", "f16"):
        dense = rng.normal(size=(k, n)).astype("bfloat16" if format == "bf16" else "float16")
        return jax_nvfp4.quantize(dense, format), dense.astype(np.float64)
    blocks = random_blocks(rng, format, n, k)
    return jax_nvfp4.from_gguf(blocks, format), ggml_values(blocks, format).T


def activations(shape, dtype="bfloat16", seed=1):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def ones(n, k=256, code=0x22, scale=0x38, global_scale=1.0):
    """An NVFP4 weight with one code byte and one scale byte: by default, all ones."""
    return jax_nvfp4.from_nvfp4(np.full((n, k // 2), code, "u1"), np.full((n, k // 16), scale, "u1"), global_scale)


def tolerance(format, dtype):
    """The promised relative L2 error of a float32 result."""
    return 4e-3 if format in HALVES and dtype != "float32" else 5e-5


def relative_error(got, want):
    assert got.shape == want.shape
    return np.linalg.norm(np.asarray(got).astype(np.float64) - want) / np.linalg.norm(want)


def bits(array):
    array = np.asarray(array)
    return array.view(f"u{array.itemsize}")


def rms_norm(x, gain, eps=1e-6):
    x = np.asarray(x).astype("f8")
    return x / np.sqrt((x * x).mean(axis=-1, keepdims=True) + eps) * np.asarray(gain).astype("f8")


def swizzle(scales, padding=0):
    """`[..., rows, columns]` in the 128x4 layout, by its formula."""
    *batch, rows, columns = scales.shape
    tall, wide = rows + -rows % 128, columns + -columns % 4
    r, c = np.indices((rows, columns))
    flat = np.full((*batch, tall * wide), padding, np.uint8)
    flat[..., (r // 128 * (wide // 4) + c // 4) * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4] = scales
    return flat.reshape(*batch, tall, wide)


def cuda_calls(function, *args):
    """The custom calls that `function` lowers to on CUDA, which needs the extension but no GPU."""
    pytest.importorskip("jax_nvfp4._native", reason="this install is the reference alone")
    text = jax.jit(function).trace(*args).lower(lowering_platforms=("cuda",)).as_text()
    return re.findall(r"custom_call @jax_nvfp4_(\w+)", text)
