"""Reads whole sequences of one length, for `logits` and `logprobs`, through the same kind of cache as generation."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from jax_nvfp4.models import _decoder
from jax_nvfp4.models._decoder import Tables
from jax_nvfp4.models._engine import memory, programs, sizes
from jax_nvfp4.models._engine.per_device import per_device
from jax_nvfp4.models._engine.plan import STATES
from jax_nvfp4.models._engine.sizes import Call, Span
from jax_nvfp4.models._network import Flat, Network
from jax_nvfp4.models._pages import PAGE_SIZE
from jax_nvfp4.models._weights import Weights

_SCORED_AT_ONCE = 8192  # tokens in the cache, unless one sequence has more

Tokens = NDArray[np.int32]


def logits(network: Network, tokens: Tokens) -> jax.Array:
    results = [_pieces(call, _logits(network.weights, x)) for _, call, x in _read(network, tokens)]
    return _join(results, *tokens.shape)


def logprobs(network: Network, tokens: Tokens) -> jax.Array:
    inputs = tokens[:, :-1]
    if inputs.size == 0:
        return jnp.zeros(inputs.shape, jnp.float32)
    results = [
        _pieces(call, _logprobs(network.weights, x, call.take(list(tokens[rows]), shift=1)))
        for rows, call, x in _read(network, inputs)
    ]
    return _join(results, *inputs.shape)


@jax.jit
@per_device
def _logits(weights: Flat[Weights], x: jax.Array) -> jax.Array:
    return _decoder.logits(weights.tree(), x)


@jax.jit
@per_device
def _logprobs(weights: Flat[Weights], x: jax.Array, targets: jax.Array) -> jax.Array:
    return _decoder.logprobs(_decoder.logits(weights.tree(), x), targets)


def _read(network: Network, tokens: Tokens) -> Iterator[tuple[slice, Call, jax.Array]]:
    """Each call of prefill, in order: the sequences that its spans count in, the call, and its residual stream."""
    length, layout = tokens.shape[1], memory.entries(network, network.config.mixers)
    pools, width = {entry.pool for entry in layout}, sizes.table_width(length)
    models = programs.Models(network.weights, network.ropes(width))
    count = max(1, _SCORED_AT_ONCE // (width * PAGE_SIZE))
    for first in range(0, len(tokens), count):
        rows = slice(first, first + count)
        some = list(tokens[rows])
        # Sequence i has the i-th run of `width` pages in every pool of pages, and the i-th slot of states.
        slots = sizes.power_of_two(len(some))
        cache = memory.create(layout, {pool: slots if pool == STATES else slots * width for pool in pools})
        for call in sizes.prefill_calls([Span(i, 0, length) for i in range(len(some))], STATES in pools):
            owners: Any = np.resize(np.array([span.owner for span in call.spans], np.int32), call.shape[0])
            table = owners[:, None] * width + np.arange(width, dtype=np.int32)
            tables = Tables(dict.fromkeys(pools - {STATES}, table), owners if STATES in pools else None)
            x, cache = programs.prefill(models, cache, tables, call.take(some), call.positions())
            yield rows, call, x


def _pieces(call: Call, result: jax.Array) -> jax.Array:
    """A call's result as [pieces, PIECE, ...], without the pieces that are all padding."""
    count = sum(len(span.cut(sizes.PIECE)) for span in call.spans)
    return result.reshape(-1, sizes.PIECE, *result.shape[2:])[:count]


def _join(results: list[jax.Array], sequences: int, length: int) -> jax.Array:
    """Pieces, in order, as whole sequences."""
    return jnp.concatenate(results).reshape(sequences, -1, *results[0].shape[2:])[:, :length]
