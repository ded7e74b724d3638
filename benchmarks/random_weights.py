"""Large random weights and stacks, which the device draws block by block from a small one. Little is compiled."""

import functools
import threading

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np

import jax_nvfp4
from jax_nvfp4._formats.layout import BLOCK_K, BLOCK_N
from jax_nvfp4._weight.convert import from_dense, from_mxfp4
from jax_nvfp4._weight.weight import wrap

_CHOICES = 61  # the blocks to draw from
_E2M1_RMS = 2.926  # of uniformly random codes
_LOCK = threading.Lock()


@functools.cache
def _blocks(format: str, tail: int) -> tuple[jax.Array, float]:
    """Packed blocks `[_CHOICES, 2, words]`, a whole one and one of `tail` inputs; and the RMS of their values."""
    rng, n, k = np.random.default_rng(0), _CHOICES * BLOCK_N, BLOCK_K + tail
    codes = rng.integers(0, 256, (n, k // 2), np.uint8)
    if format == "nvfp4":  # with scales of 0.5 to 1.875
        w, rms = jax_nvfp4.from_nvfp4(codes, rng.integers(0x30, 0x40, (n, k // 16), np.uint8), 1.0), _E2M1_RMS * 1.16
    elif format == "MXFP4":  # with scales of 0.5 and 1
        w, rms = from_mxfp4(codes, rng.integers(126, 128, (n, k // 32), np.uint8)), _E2M1_RMS * 0.79
    elif format == "fp8":
        w, rms = jax_nvfp4.from_fp8(rng.normal(size=(n, k)).astype(ml_dtypes.float8_e4m3fn), 1.0), 1.0
    else:
        w, rms = from_dense(rng.normal(size=(n, k)).astype({"bf16": ml_dtypes.bfloat16}[format])), 1.0
    return w._packed, rms


@jax.jit
def _draw(blocks: jax.Array, choices: jax.Array) -> jax.Array:
    is_last = jnp.arange(choices.shape[-1]) == choices.shape[-1] - 1
    return blocks.reshape(2 * _CHOICES, -1).at[2 * choices + is_last].get(mode="promise_in_bounds")


def drawn(
    format: str, shape: tuple[int, ...], seed: int, *, gain: float = 1.0, joined: bool = False
) -> jax_nvfp4.QuantizedWeight:
    """A weight `(K, N)` or a stack `(E, K, N)` in "nvfp4", "MXFP4", "fp8" or "bf16". N must be whole blocks.

    Its outputs are about `gain` times as large as its inputs. If `joined`, it has a global scale for each output, as
    a checkpoint's weights have after `interleave` or `concatenate`.
    """
    *stack, k, n = shape
    assert n % BLOCK_N == 0, shape
    with _LOCK:  # so that cells which compile together pack the blocks once
        blocks, rms = _blocks(format, k % BLOCK_K or BLOCK_K)
    choices = np.random.default_rng(seed).integers(_CHOICES, size=(*stack, n // BLOCK_N, -(-k // BLOCK_K)), dtype="i4")
    scale = np.full((*stack, n) if joined else stack, gain / (rms * k**0.5), np.float32)
    return wrap(format, (k, n), _draw(blocks, choices), jax.device_put(scale))
