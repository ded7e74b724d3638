"""Full-range random inputs. NumPy makes them, since every JAX operation would have to be compiled."""

import functools
from typing import Any

import ml_dtypes
import numpy as np

from jax_nvfp4._formats import ggml
from jax_nvfp4._weight.convert import from_dense, from_fp8, from_gguf, from_nvfp4
from jax_nvfp4._weight.decode import dequantize
from jax_nvfp4._weight.synthetic import repeated, rescaled, shuffled
from jax_nvfp4._weight.weight import QuantizedWeight

SHAPE = (2304, 1280)  # K and N of every format's weight; N divides into heads of any size
INTEGER_FORMATS = [name for name in ggml.TYPES if not name.endswith("FP4")]
_FLOATS = {"bf16": ml_dtypes.bfloat16, "f16": np.float16, "f32": np.float32}


def normal(shape: int | tuple[int, ...], dtype: Any = np.float32, seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(dtype)


def finite_e4m3(rng: np.random.Generator, *shape: int) -> np.ndarray:
    """As bytes."""
    codes = rng.integers(0, 254, shape, np.uint8)
    return codes + (codes >= 0x7F)


def nvfp4(rng: np.random.Generator, *shape: int) -> tuple[np.ndarray, np.ndarray]:
    """The codes and the scales of `shape` values."""
    *rows, k = shape
    return rng.integers(0, 256, (*rows, k // 2), np.uint8), finite_e4m3(rng, *rows, k // 16)


def nvfp4_values(codes: np.ndarray, scales: np.ndarray) -> np.ndarray:
    values = np.stack([codes & 15, codes >> 4], axis=-1).view(ml_dtypes.float4_e2m1fn).astype(np.float64)
    factors = scales.view(ml_dtypes.float8_e4m3fn).astype(np.float64)
    return (values.reshape(*scales.shape, 16) * factors[..., None]).reshape(*scales.shape[:-1], -1)


def _packed(format: str, k: int, n: int) -> QuantizedWeight:
    rng = np.random.default_rng(0)
    if format == "nvfp4":
        return from_nvfp4(*nvfp4(rng, n, k), 1.0)
    if format == "fp8":
        return from_fp8(finite_e4m3(rng, n, k), rng.uniform(0.1, 1, n).astype(np.float32))
    if format == "fp8_block":
        return from_fp8(finite_e4m3(rng, n, k), normal((-(-n // 128), -(-k // 128))))
    if format in _FLOATS:
        return from_dense(normal((n, k), _FLOATS[format]))
    kind = ggml.TYPES[format]
    blocks = rng.integers(0, 256, (n, k // kind.inputs, kind.size), np.uint8)
    for byte in kind.exponents:
        if format == "MXFP4":
            blocks[..., byte] = rng.integers(118, 130, blocks.shape[:2])
        else:  # the high byte of a float16
            blocks[..., byte - 1 : byte + 1] = (rng.normal(size=(*blocks.shape[:2], 1)) / 64).astype("<f2").view("u1")
    return from_gguf(blocks.reshape(n, -1), format)


@functools.cache
def weight(format: str, k: int, n: int) -> tuple[QuantizedWeight, np.ndarray]:
    """A weight whose outputs are about as large as its inputs, and its `[K, N]` values by the reference's decoder."""
    w = _packed(format, k, n)
    dense = np.asarray(dequantize(w))
    factor = np.float32(np.sqrt(n / np.square(dense).sum(dtype=np.float64)))
    return rescaled(w, factor), dense * factor


def stack(format: str, experts: int, k: int, n: int) -> QuantizedWeight:
    """Experts that are made of another weight's blocks, and differ in their scales too."""
    factors: Any = np.linspace(1, 2, experts, dtype=np.float32)
    return rescaled(shuffled(weight(format, *SHAPE)[0], (experts, k, n)), factors)


def tiled_weight(format: str, k: int, n: int) -> QuantizedWeight:
    """A new weight in any shape of whole blocks, at no cost in compiling: it repeats the blocks of another."""
    return repeated(weight(format, *SHAPE)[0], k, n)
