"""Weights made from others with NumPy, so that nothing is compiled. `jax-nvfp4 check` tests and times with them."""

import dataclasses

import jax
import numpy as np

from jax_nvfp4._formats import FORMATS
from jax_nvfp4._weight.weight import QuantizedWeight, wrap


def rescaled(w: QuantizedWeight, factor: np.float32) -> QuantizedWeight:
    return dataclasses.replace(w, _scale=jax.device_put(np.asarray(w._scale) * factor))


def repeated(w: QuantizedWeight, k: int, n: int) -> QuantizedWeight:
    """A `[K, N]` weight of whole blocks, which repeats those of `w`. That must have one global scale."""
    block_n, block_k, words = FORMATS[w.format].block_shape
    packed = np.resize(np.asarray(w._packed), (n // block_n, k // block_k, words))
    return wrap(w.format, (k, n), jax.device_put(packed), w._scale)
