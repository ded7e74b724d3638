"""The bytes that a model's decode step must move."""

import dataclasses
from typing import Any

import jax
import numpy as np
from model_files import Shape

from jax_nvfp4 import QuantizedWeight, models
from jax_nvfp4.models._mixers import DELTA_HEAD_DIM, DELTA_TAPS
from jax_nvfp4.models._weights import Attention, DeltaNet, Mlp

BYTES_PER_WEIGHT = {"nvfp4": 9 / 16, "MXFP4": 17 / 32, "fp8": 1, "bf16": 2}  # in a file


def _file_bytes(tree: Any) -> float:
    """Without the padding and the global scales."""
    parts = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, QuantizedWeight))
    return sum(
        np.prod(part.shape) * (BYTES_PER_WEIGHT[part.format] if isinstance(part, QuantizedWeight) else part.itemsize)
        for part in parts
    )


def _mixer_bytes(model: models.Model, mixer: Attention | DeltaNet, sequences: int, context: float) -> float:
    if isinstance(mixer, DeltaNet):
        # The matrices are read and written. Of the convolution's inputs, three are read and one is written.
        state = 2 * mixer.heads.value_heads * DELTA_HEAD_DIM**2 + DELTA_TAPS * len(mixer.conv)
        return _file_bytes(mixer) + sequences * 4 * state
    heads = mixer.heads
    features = heads.kv_heads * heads.head_dim
    cache = sequences * min(context, heads.window or context) * 2 * features * model._network.kv_dtype.itemsize
    copy_of_k = _file_bytes(mixer.qkv) * features / mixer.qkv.shape[1] if heads.v_from_k else 0  # which no file has
    return _file_bytes(mixer) - copy_of_k + cache


def _mlp_bytes(mlp: Mlp, distinct: float) -> float:
    if mlp.router is None:
        return _file_bytes(mlp)
    always = _file_bytes(dataclasses.replace(mlp, gate_up=None, gate_up_bias=None, down=None, down_bias=None))
    return always + (_file_bytes(mlp) - always) * (distinct + mlp.router.shared) / mlp.down.shape[0]


def step_bytes(model: models.Model, shape: Shape, sequences: int, distinct: float, context: float) -> float:
    """What a step must move, with `distinct` routed experts in each layer and `context` tokens in each sequence."""
    weights = model._network.weights.tree()
    total = _file_bytes((weights.norm, weights.head)) + _file_bytes(weights.embedding) * sequences / shape.vocabulary
    for layer in weights.layers:
        total += _file_bytes(layer._replace(mixer=None, mlps=None)) + _mixer_bytes(
            model, layer.mixer, sequences, context
        )
        total += sum(_mlp_bytes(mlp, distinct) for mlp in layer.mlps)
    return total
