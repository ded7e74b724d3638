"""The errors of the kernels' decoders, which run on the host, on the weights that are hardest for them."""

import gguf
import numpy as np
import oracle
import pytest
from oracle import DTYPES, relative_error
from test_host_kernels import kernel_values
from test_weights import DATA, read

from jax_nvfp4 import from_gguf

# Two roundings to bfloat16 make 2.4e-3. The rest of the promised 4e-3 is left for the luck of the activations.
ROUNDED = 3e-3
WITH_OFFSETS = {"Q2_K": 4, "Q4_K": 16, "Q5_K": 32, "Q4_1": 16, "Q5_1": 32}  # and their numbers of codes


def decoded(blocks, format, dtype):
    """`[N, K]`."""
    w = from_gguf(blocks, format)
    return kernel_values(w, dtype)[: w.shape[0], : w.shape[1]].T


@pytest.mark.parametrize("name", ["blocks", "blocks_bits", "blocks_extra"])
def test_the_producers_integer_blocks(name):
    expected = read(f"{name}_expected.safetensors")
    tensors = [t for t in gguf.GGUFReader(DATA / f"{name}.gguf").tensors if t.tensor_type.name in oracle.HALVES]
    assert len(tensors) >= 6
    for tensor in tensors:
        for dtype in DTYPES:
            error = relative_error(decoded(tensor.data, tensor.tensor_type.name, dtype), expected[tensor.name])
            assert error <= (1e-6 if dtype == "float32" else ROUNDED), (tensor.name, dtype)


def with_outliers(format, zero, rng, n=64):
    """Blocks in which code `zero` means about nothing. One code in 32 is the lowest or the highest; the rest are it."""
    top = WITH_OFFSETS[format] - 1
    inputs, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[format]]
    blocks = np.zeros((n, 256 // inputs, size), np.uint8)
    d = rng.normal(size=(*blocks.shape[:2], 1)) / 64
    offset = d * (zero + rng.uniform(-0.3, 0.3, d.shape))
    halves = oracle.HALVES[format]
    blocks[..., halves[0] : halves[0] + 2] = d.astype("f2").view("u1")
    blocks[..., halves[1] : halves[1] + 2] = (offset if inputs == 256 else -offset).astype("f2").view("u1")

    def fill(start, stop, usual, outlier):
        """A byte holds codes of different groups, and a run of 32 bytes one code of each group of 32."""
        blocks[..., start:stop] = usual
        blocks[..., start:stop:32] = outlier

    far = 0 if 2 * zero > top else top
    if format == "Q2_K":
        blocks[..., :16] = rng.integers(8, 16, (n, 1, 16)) * 0x11  # f equals m
        fill(16, 80, zero * 0x55, far * 0x55)
    elif inputs == 256:
        blocks[..., 4:8] = blocks[..., 8:12] = rng.integers(128, 256, (n, 1, 4))  # f equals m
        blocks[..., 12:16] = rng.integers(0, 16, (n, 1, 4)) * 0x11
        fill(size - 128, size, zero % 16 * 0x11, far % 16 * 0x11)
        fill(16, size - 128, zero // 16 * 0xFF, far // 16 * 0xFF)
    else:
        fill(size - 16, size, zero % 16 * 0x11, zero % 16 * 0x10 + far % 16)
        fill(4, size - 16, zero // 16 * 0xFF, zero // 16 * 0xFE + far // 16)
    return blocks.reshape(n, -1)


@pytest.mark.parametrize("format", WITH_OFFSETS)
def test_an_outlier_on_either_side_costs_no_accuracy(format):
    rng = np.random.default_rng(0)
    for zero in range(WITH_OFFSETS[format]):
        blocks = with_outliers(format, zero, rng)
        want = oracle.ggml_values(blocks, format)
        assert (np.median(abs(want), axis=1) < 0.2 * abs(want).max(axis=1)).all()
        assert relative_error(decoded(blocks, format, "bfloat16"), want) <= ROUNDED, zero


@pytest.mark.parametrize("format", WITH_OFFSETS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_extreme_scales_beside_extreme_offsets(format, dtype):
    """Each output has one pair of them, and is judged by itself: its roundings do not average out."""
    extremes = np.array([0, -0.0, 2**-24, -(2**-24), 2**-14, 1e-3, -0.99, 1, 65504, -65504], "f2")
    pairs = np.stack(np.meshgrid(extremes, extremes), axis=-1).reshape(-1, 1, 2)
    blocks = oracle.random_blocks(np.random.default_rng(0), format, len(pairs), 256)
    start = oracle.HALVES[format][0]
    blocks.reshape(len(pairs), 256 // oracle.block_inputs(format), -1)[..., start : start + 4] = pairs.view("u1")
    want = oracle.ggml_values(blocks, format)
    errors = np.linalg.norm(decoded(blocks, format, dtype) - want, axis=1)
    assert (errors <= (1e-6 if dtype == "float32" else 2**-7) * np.linalg.norm(want, axis=1)).all()
