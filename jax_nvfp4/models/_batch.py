"""Sequences that share a paged cache, and the two programs that advance them: prefill and the decode step.

Every size that a program sees is a power of two, so new lengths seldom compile anything.
"""

import collections
import dataclasses
import functools
from collections.abc import Generator, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from jax_nvfp4.models import _decoder, _sampling
from jax_nvfp4.models._config import Config
from jax_nvfp4.models._decoder import KV, Weights

PAGE_SIZE = 64
LEAST_PAGES = 4  # per sequence, so that all short requests share their programs
PIECE = 128  # prefill cuts sequences into rows of this many tokens
MOST_PIECES = 8  # in one call
# Decode steps per call. On a GPU, the host takes longer to pass a model's hundreds of arrays than a step does.
GPU_STEPS = 8

Tokens = NDArray[np.int32]
Step = tuple[list[int], NDArray[np.float32]]  # each sequence's token and its log-probability


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class FlatWeights:
    """Weights flattened once. Doing it at each call would take a good part of a step's time."""

    leaves: list[jax.Array]
    structure: Any = dataclasses.field(metadata={"static": True})

    def tree(self) -> Weights:
        return jax.tree.unflatten(self.structure, self.leaves)


class Request(NamedTuple):
    """What stays the same from step to step."""

    page_table: jax.Array
    last_positions: jax.Array
    key: jax.Array | None
    temperature: jax.Array
    top_p: jax.Array | None


class State(NamedTuple):
    """What a step overwrites. A sequence that has no more room has position -1."""

    cache: list[KV]
    tokens: jax.Array
    positions: jax.Array


class Piece(NamedTuple):
    sequence: int
    start: int


@functools.partial(jax.jit, donate_argnames="cache")
def prefill(weights: FlatWeights, cache: list[KV], *inputs: jax.Array) -> tuple[jax.Array, list[KV]]:
    return _decoder.forward(weights.tree(), cache, *inputs)


@functools.partial(jax.jit, donate_argnames="state", static_argnames="count")
def advance(flat: FlatWeights, state: State, rope: jax.Array, request: Request, count: int) -> tuple[State, jax.Array]:
    """Takes `count` steps. Gives each one's tokens above the bits of their log-probabilities, for one transfer."""
    weights = flat.tree()

    def step(state: State, _: None) -> tuple[State, jax.Array]:
        cache, tokens, positions = state
        x, cache = _decoder.forward(weights, cache, rope, request.page_table, tokens[:, None], positions[:, None])
        logits = _decoder.logits(weights, x[:, 0])
        tokens = _sampling.choose(logits, positions, request.key, request.temperature, request.top_p)
        positions = jnp.where((positions >= 0) & (positions < request.last_positions), positions + 1, -1)
        return State(cache, tokens, positions), jnp.stack([tokens, _decoder.logprobs(logits, tokens).view(jnp.int32)])

    return jax.lax.scan(step, state, length=count)


def steps_per_call() -> int:
    return GPU_STEPS if jax.default_backend() == "gpu" else 1


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _empty_cache(layers: int, shape: tuple[int, ...], dtype: np.dtype) -> list[KV]:
    return [(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype)) for _ in range(layers)]


@functools.lru_cache(maxsize=4)
def _rope_table(config: Config, length: int) -> jax.Array:
    """Made on the host, so that no program has a cosine of its own."""
    angles = np.outer(np.arange(length), config.frequencies)
    return jax.device_put(np.stack([np.cos(angles), np.sin(angles)]).astype(np.float32))


def _bucket(size: int) -> int:
    return 1 << (size - 1).bit_length()


class Batch:
    """A cache with room for sequences of these `lengths`."""

    def __init__(self, weights: FlatWeights, config: Config, dtype: np.dtype, lengths: Sequence[int]) -> None:
        self.weights, self.lengths = weights, lengths
        needs = [max(LEAST_PAGES, -(-length // PAGE_SIZE)) for length in lengths]
        self.table = np.full((_bucket(len(needs)), _bucket(max(needs))), -1, np.int32)
        for row, (need, end) in enumerate(zip(needs, np.cumsum(needs), strict=True)):
            self.table[row, :need] = np.arange(end - need, end)
        shape = (_bucket(sum(needs)), PAGE_SIZE, config.kv_heads, config.head_dim)
        self.cache = _empty_cache(config.layers, shape, dtype)
        self.rope = _rope_table(config, self.table.shape[1] * PAGE_SIZE)

    def prefill(self, sequences: Sequence[Tokens]) -> Iterator[tuple[list[Piece], jax.Array]]:
        """Stores the sequences. Yields each call's pieces and their residual stream, [rows, PIECE, hidden].

        Pieces of one sequence can share a call, since a layer stores all of its keys before it reads any.
        """
        pieces = [Piece(i, start) for i, tokens in enumerate(sequences) for start in range(0, len(tokens), PIECE)]
        for first in range(0, len(pieces), MOST_PIECES):
            some = pieces[first : first + MOST_PIECES]
            tokens, positions = cut(sequences, some, 0), cut([np.arange(len(s)) for s in sequences], some, -1)
            table = self.table[np.resize([piece.sequence for piece in some], len(tokens))]
            x, self.cache = prefill(self.weights, self.cache, self.rope, table, tokens, positions)
            yield some, x

    def start(self, prompts: Sequence[Tokens], temperature: float, top_p: float, seed: int) -> tuple[State, Request]:
        """Stores all but each prompt's last token, which the first step takes. So prefill needs no head."""
        for _ in self.prefill([prompt[:-1] for prompt in prompts]):
            pass

        def per_row(values: list[Any], padding: int) -> jax.Array:
            return jax.device_put(np.array(values + [padding] * (len(self.table) - len(values)), np.int32))

        state = State(self.cache, per_row([p[-1] for p in prompts], 0), per_row([len(p) - 1 for p in prompts], -1))
        return state, Request(
            page_table=jax.device_put(self.table),
            last_positions=per_row([length - 1 for length in self.lengths], -1),
            key=jax.random.key(seed) if temperature else None,
            temperature=jax.device_put(np.float32(temperature)),
            top_p=jax.device_put(np.float32(top_p)) if temperature and top_p < 1 else None,
        )

    def decode(self, state: State, request: Request, steps: int) -> Generator[Step, None, None]:
        """Yields each step's tokens and log-probabilities, while later steps run. Closing it waits for those."""
        calls, rest = divmod(max(steps - 1, 0), steps_per_call())
        counts = collections.deque([1] * (steps > 0) + [steps_per_call()] * calls + [1] * rest)
        running: collections.deque[jax.Array] = collections.deque()
        try:
            for done in range(len(counts)):
                # One call runs while the host reads the last. The first token waits for no later call.
                while counts and len(running) <= min(done, 1):
                    state, result = advance(self.weights, state, self.rope, request, counts.popleft())
                    running.append(result)
                    result.copy_to_host_async()
                for tokens, bits in np.asarray(running.popleft()):
                    yield tokens.tolist(), bits.view(np.float32)
        finally:
            # A copy to the host that ends while Python is exiting aborts the process.
            for result in running:
                np.asarray(result)


def cut(sequences: Sequence[NDArray[Any]], pieces: Sequence[Piece], padding: int) -> Tokens:
    """Those pieces of the sequences, as the rows of one call."""
    rows = np.full((_bucket(len(pieces)), PIECE), padding, np.int32)
    for row, (sequence, start) in zip(rows, pieces, strict=False):
        part = sequences[sequence][start : start + PIECE]
        row[: len(part)] = part
    return rows
