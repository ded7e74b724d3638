"""The model that `load` returns."""

import contextlib
import dataclasses
import math
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike, NDArray

from jax_nvfp4.models import _decoder
from jax_nvfp4.models._config import Config
from jax_nvfp4.models._engine.batch import PIECE, Batch, FlatWeights, Piece, Tokens, cut
from jax_nvfp4.models._engine.settings import check_end_tokens, check_settings
from jax_nvfp4.models._weights import Weights

_SCORED_AT_ONCE = 8192  # tokens in the cache of `logits` and `logprobs`, unless one sequence has more


@dataclasses.dataclass(frozen=True, eq=False)
class Generation:
    """For each prompt, the new tokens, with any end token last, and their float32 log-probabilities."""

    tokens: list[list[int]]
    logprobs: list[NDArray[np.float32]]


@jax.jit
def _logits(weights: FlatWeights, x: jax.Array) -> jax.Array:
    return _decoder.logits(weights.tree(), x)


@jax.jit
def _logprobs(weights: FlatWeights, x: jax.Array, targets: jax.Array) -> jax.Array:
    return _decoder.logprobs(_decoder.logits(weights.tree(), x), targets)


class Model:
    """A decoder with its weights on JAX's default device. Get one from `load`. Its methods jit what they run."""

    def __init__(self, config: Config, weights: Weights, kv_dtype: np.dtype) -> None:
        self._config = config
        self._weights = FlatWeights(*jax.tree.flatten(weights))
        self._vocabulary = weights.head.shape[1]
        self._kv_dtype = kv_dtype

    def __repr__(self) -> str:
        return (
            f"Model(layers={self._config.layers}, hidden={self._config.hidden}, vocabulary={self._vocabulary}, "
            f"context={self._config.context}, kv_dtype={self._kv_dtype.name!r})"
        )

    def logits(self, tokens: ArrayLike) -> jax.Array:
        """Float32 `[B, T, vocabulary]` for integer `tokens` `[B, T]`: at each position, the next token's scores."""
        rows = self._tokens("logits: tokens", tokens, 2)
        results = [_logits(self._weights, x)[: len(pieces)] for pieces, x in self._read(rows)]
        return _join(results, *rows.shape)

    def logprobs(self, tokens: ArrayLike) -> jax.Array:
        """Float32 `[B, T-1]` for integer `tokens` `[B, T]`: the log-probability of each next token."""
        rows = self._tokens("logprobs: tokens", tokens, 2)
        inputs, targets = rows[:, :-1], list(rows[:, 1:])
        if inputs.size == 0:
            return jnp.zeros(inputs.shape, jnp.float32)
        results = [
            _logprobs(self._weights, x, cut(targets, pieces, 0))[: len(pieces)] for pieces, x in self._read(inputs)
        ]
        return _join(results, *inputs.shape)

    def generate(
        self,
        prompts: Sequence[Sequence[int]],
        max_new_tokens: int = 256,
        *,
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int = 0,
        end_tokens: Collection[int] | None = None,
        on_token: Callable[[int, int], object] | None = None,
    ) -> Generation:
        """Continues each prompt until an end token, `max_new_tokens` or the end of the model's context.

        The log-probabilities are the model's own, before `temperature` and `top_p`. With the CUDA kernels they equal
        `logprobs` of the same tokens bit for bit, whatever the batch.

        Args:
          prompts: lists of tokens, of any lengths.
          max_new_tokens: for each prompt.
          temperature: what divides the logits; 0 takes the most likely token.
          top_p: samples among the most likely tokens whose probabilities, after `temperature`, add up to this. At
            temperature 0 it can do nothing, and gets a warning.
          seed: with a prompt's index and a token's position, it fixes that token's random draw.
          end_tokens: by default the checkpoint's. With `()`, no token ends a sequence.
          on_token: called with a prompt's index and its new token, as each arrives.
        """
        settings = check_settings(max_new_tokens, temperature, top_p, seed)
        if settings.ignores_top_p:
            warnings.warn("generate: top_p does nothing at temperature 0; pass temperature=1 to sample", stacklevel=2)
        if on_token is not None and not callable(on_token):
            raise TypeError(f"generate: on_token is {on_token!r:.60}; it must be a function of an index and a token")
        rows = [self._tokens(f"generate: prompts[{i}]", prompt, 1) for i, prompt in enumerate(prompts)]
        ends = check_end_tokens(self._config.end_tokens if end_tokens is None else end_tokens)
        room = [min(settings.max_new_tokens, self._config.context - len(row)) for row in rows]
        if settings.max_new_tokens and 0 in room:
            raise ValueError(
                f"generate: prompts[{room.index(0)}] fills the model's context of {self._config.context} tokens, "
                "which leaves no room for a new one"
            )

        tokens: list[list[int]] = [[] for _ in rows]
        logprobs: list[list[np.float32]] = [[] for _ in rows]
        if active := [i for i, count in enumerate(room) if count]:
            batch = self._batch([len(row) + count - 1 for row, count in zip(rows, room, strict=True)])
            state, request = batch.start(rows, settings.temperature, settings.top_p, settings.seed)
            with contextlib.closing(batch.decode(state, request, max(room))) as steps:
                for chosen, scores in steps:
                    for i in active:
                        tokens[i].append(chosen[i])
                        logprobs[i].append(scores[i])
                        if math.isnan(scores[i]):
                            raise FloatingPointError(
                                f"generate: the logits of prompts[{i}] are NaN at new token {len(tokens[i])}; "
                                "the checkpoint holds a NaN, or its activations overflow"
                            )
                        if on_token:
                            on_token(i, chosen[i])
                    active = [i for i in active if chosen[i] not in ends and len(tokens[i]) < room[i]]
                    if not active:
                        break
        return Generation(tokens, [np.array(row, np.float32) for row in logprobs])

    def _batch(self, lengths: Sequence[int]) -> Batch:
        return Batch(self._weights, self._config, self._kv_dtype, lengths)

    def _read(self, rows: Tokens) -> Iterator[tuple[list[Piece], jax.Array]]:
        """The residual stream of every piece of `rows`, in order."""
        count = max(1, _SCORED_AT_ONCE // max(rows.shape[1], 2 * PIECE))
        for first in range(0, len(rows), count):
            some = list(rows[first : first + count])
            for pieces, x in self._batch([rows.shape[1]] * len(some)).prefill(some):
                yield [Piece(first + sequence, start) for sequence, start in pieces], x

    def _tokens(self, what: str, tokens: Any, rank: int) -> Tokens:
        form = "[sequences, length]" if rank == 2 else "a list of tokens"
        try:
            array = np.asarray(tokens)
        except ValueError:
            raise ValueError(f"{what} has rows of different lengths; it must be {form}") from None
        if array.size == 0:
            raise ValueError(f"{what} is empty; it needs at least one token")
        if array.dtype.kind not in "iu":
            raise TypeError(f"{what} holds {array.dtype.name}; it must hold integers, the tokenizer's ids")
        if array.ndim != rank:
            raise ValueError(f"{what} has shape {array.shape}; it must be {form}")
        if array.shape[-1] > self._config.context:
            raise ValueError(f"{what} has {array.shape[-1]} tokens, but the model's context is {self._config.context}")
        if (outside := array[(array < 0) | (array >= self._vocabulary)]).size:
            raise ValueError(f"{what} holds {outside[0]}, but the model's tokens are 0 to {self._vocabulary - 1}")
        return array.astype(np.int32)


def _join(results: list[jax.Array], sequences: int, length: int) -> jax.Array:
    """Pieces, in order, as whole sequences."""
    return jnp.concatenate(results).reshape(sequences, -1, *results[0].shape[2:])[:, :length]
