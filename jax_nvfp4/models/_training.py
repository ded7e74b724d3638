"""`logprobs` as one program that JAX can transform, for a trainer.

It calls the same kernels as generation, so its values have the same bits. Its backward pass keeps each layer's input,
attention's result and, with few enough tokens, the narrow products' results. It computes the rest again a layer at a
time. The logits exist only a chunk at a time.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_nvfp4 import log_softmax
from jax_nvfp4._base import meshes
from jax_nvfp4._ops.recompute import row_by_row
from jax_nvfp4.models import _decoder, _lora
from jax_nvfp4.models._config import Config
from jax_nvfp4.models._decoder import Tables
from jax_nvfp4.models._engine import memory
from jax_nvfp4.models._engine.plan import STATES
from jax_nvfp4.models._lora import Adapters
from jax_nvfp4.models._network import Flat, Network
from jax_nvfp4.models._pages import pages_for
from jax_nvfp4.models._weights import Weights

_LOGITS_AT_ONCE = 2048  # rows. The gradient decodes the head once for each such chunk.
_MOST_TOKENS_TO_KEEP_PRODUCTS = 8192  # on a device. With more, memory matters more than running them again.
_ALIGNMENT = 8  # of the rows of a product. XLA may copy its operands to pad any other number.


def logprobs(network: Network, tokens: Any, adapters: Adapters) -> jax.Array:
    """Float32 [B, T-1] for `tokens` [B, T]. A token outside the vocabulary makes NaN of its sequence from there on."""
    if network.mesh is not None:
        raise ValueError("logprobs: a model on a mesh scores only outside jit and grad")
    if tokens.shape[1] == 1:
        return jnp.zeros((len(tokens), 0), jnp.float32)
    score = functools.partial(_logprobs, config=network.config, kv_dtype=network.kv_dtype)
    if (mesh := meshes.explicit("logprobs", tokens, adapters, network.weights)) is None:
        return score(network.weights, adapters, tokens)
    # Data parallelism: each device scores its own sequences, with the whole model.
    sequences, whole = meshes.spec(meshes.axes(tokens)[0]), meshes.spec()
    return meshes.per_shard(
        mesh,
        score,
        sequences,
        flat=meshes.Placed(network.weights, whole),
        adapters=meshes.Placed(adapters, whole),
        tokens=meshes.Placed(tokens, sequences),
    )


@functools.partial(jax.jit, static_argnames=("config", "kv_dtype"))
def _logprobs(flat: Flat[Weights], adapters: Adapters, tokens: jax.Array, config: Config, kv_dtype: np.dtype) -> Any:
    network = Network(config, flat, kv_dtype)
    weights = _lora.attach(flat.tree(), config, adapters, packed=False)
    # An unknown token's NaN goes into the result alone. Inside the model it would reach every gradient, masked or not.
    is_known = (tokens >= 0) & (tokens < weights.vocabulary)
    tokens = jnp.where(is_known, tokens, 0)
    scored = tokens.shape[1] - 1
    tokens = jnp.pad(tokens, [(0, 0), (0, -scored % _ALIGNMENT)])
    inputs, targets = tokens[:, :-1], tokens[:, 1:]
    rows, length = inputs.shape

    # No layer's cache is needed after that layer, so all of one kind start from the same zeros.
    kinds, width = list(dict.fromkeys(config.mixers)), pages_for(length)
    layout = memory.entries(network, kinds)
    pools = {entry.pool for entry in layout}
    zeros = memory.create(layout, {pool: rows if pool == STATES else rows * width for pool in pools})
    cache = [zeros[kinds.index(heads)] for heads in config.mixers]
    # Row i has the i-th run of pages in every pool of pages, and the i-th slot of states.
    table = jnp.arange(rows * width, dtype=jnp.int32).reshape(rows, width)
    tables = Tables(dict.fromkeys(pools - {STATES}, table), jnp.arange(rows, dtype=jnp.int32))
    positions = jnp.broadcast_to(jnp.arange(length, dtype=jnp.int32), inputs.shape)
    ropes = [jnp.asarray(rope.table(length)) for rope in config.ropes]
    keep_products = inputs.size <= _MOST_TOKENS_TO_KEEP_PRODUCTS
    x = _decoder.forward_recomputed(weights, cache, ropes, tables, inputs, positions, keep_products)

    scores = _in_chunks(weights, x.reshape(inputs.size, -1), targets.ravel()).reshape(targets.shape)
    all_known_so_far = jax.lax.associative_scan(jnp.logical_and, is_known, axis=1)
    return jnp.where(all_known_so_far[:, 1:], scores[:, :scored], jnp.nan)


def _scores(x: jax.Array, targets: jax.Array, weights: Weights) -> jax.Array:
    """The bits of `_decoder.logprobs`, whose gradient would scatter into an array of zeros as large as the logits."""
    logprobs = log_softmax(_decoder.logits(weights, x))
    is_target = jax.lax.broadcasted_iota(jnp.int32, logprobs.shape, 1) == targets.astype(jnp.int32)[:, None]
    return jnp.where(is_target, logprobs, 0).sum(axis=1)


def _in_chunks(weights: Weights, x: jax.Array, targets: jax.Array) -> jax.Array:
    chunks = -(-len(x) // _LOGITS_AT_ONCE)
    padding = -len(x) % (chunks * _ALIGNMENT)
    rows = jnp.pad(x, [(0, padding), (0, 0)]).reshape(chunks, -1, x.shape[1])
    labels = jnp.pad(targets, (0, padding)).reshape(chunks, -1)
    return row_by_row(_scores, rows, labels, dataclasses.replace(weights, layers=[])).ravel()[: len(x)]
