"""Some of a weight's outputs or inputs, as a weight of its own. Nothing is rounded.

These take a weight or a stack whose leaves are on the host. Whole blocks are only copied there; any other choice is
repacked on the default device.
"""

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from jax_nvfp4._formats import FORMATS
from jax_nvfp4._formats.layout import BLOCK_K, BLOCK_N
from jax_nvfp4._weight import pieces
from jax_nvfp4._weight.matrices import per_matrix
from jax_nvfp4._weight.weight import QuantizedWeight, wrap

Indices = NDArray[np.integer]


def input_run(format: str) -> int:
    """How many inputs must be selected together. Each half of a K-quant's block is packed with all that it needs."""
    return min(max(pieces.scale_block(format), 16), BLOCK_K)


def runs(indices: Indices, size: int) -> Indices | None:
    """Which runs of `size` the indices make up, or None if they cut one. Negative indices make a negative run."""
    if len(indices) % size:
        return None
    rows = indices.reshape(-1, size)
    which = rows[:, :1] // size
    is_whole = np.where(which < 0, rows < 0, rows == which * size + np.arange(size))
    return which[:, 0] if is_whole.all() else None


def select_outputs(w: QuantizedWeight, outputs: Indices) -> QuantizedWeight:
    """An index out of range stands for padding, and gets any one of the weight's outputs, or zeros."""
    *stack, k, n = w.shape
    existing = np.clip(outputs, 0, n - 1)
    if (blocks := runs(outputs, BLOCK_N)) is not None:
        packed = w._packed.take(blocks, axis=-3, mode="clip")
    else:
        packed = _repack_outputs(w, np.broadcast_to(existing, (*stack, len(existing))))
    scale = w._scale[..., existing] if w._scale.ndim > len(stack) else w._scale
    return wrap(w.format, (k, len(outputs)), packed, scale, w._pre_quant_scale)


@per_matrix
def _repack_outputs(w: QuantizedWeight, outputs: jax.Array) -> jax.Array:
    format = FORMATS[w.format]
    return format.pack(*format.take(w._packed, outputs))


def select_inputs(w: QuantizedWeight, inputs: Indices) -> QuantizedWeight:
    """`inputs` are whole runs of `input_run`. A negative index, or one in the weight's own padding, gets zeros."""
    *stack, _, n = w.shape
    padded = np.pad(inputs, (0, -len(inputs) % BLOCK_K), constant_values=-1)
    if (chunks := runs(padded, BLOCK_K)) is not None:
        packed = w._packed.take(chunks, axis=-2, mode="clip") * (chunks >= 0)[:, None]
    else:
        own = runs(padded, input_run(w.format))
        assert own is not None
        packed = _repack_inputs(w, np.broadcast_to(own, (*stack, len(own))))
    smoothing = None if w._pre_quant_scale is None else w._pre_quant_scale.take(inputs, axis=-1, mode="clip")
    return wrap(w.format, (len(inputs), n), packed, w._scale, smoothing)


@per_matrix
def _repack_inputs(w: QuantizedWeight, own_runs: jax.Array) -> jax.Array:
    format, per_chunk = FORMATS[w.format], BLOCK_K // input_run(w.format)

    def select(field: jax.Array) -> jax.Array:
        outputs, chunks, items = field.shape
        by_run = field.reshape(outputs, chunks * per_chunk, items // per_chunk)
        taken = jnp.where((own_runs >= 0)[None, :, None], jnp.take(by_run, own_runs, axis=1, mode="clip"), 0)
        return taken.reshape(outputs, len(own_runs) // per_chunk, items)

    fields = pieces.separate(w.format, *format.unpack(w._packed))
    return format.pack(*pieces.combine(w.format, *map(select, fields)))
