"""Sequences that share a paged cache, and the two programs that advance them: prefill and the decode step.

Every size that a program sees is a power of two, so new lengths seldom compile anything. The rows and tokens that pad
a call to such a size have position -1, and write nothing to the cache. A delta net's cache is a state for each
sequence, in the slot of its number.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Generator, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from jax_nvfp4 import DeltaState
from jax_nvfp4.models import _decoder
from jax_nvfp4.models._config import Config
from jax_nvfp4.models._decoder import Cache
from jax_nvfp4.models._engine import sampling
from jax_nvfp4.models._weights import DeltaHeads, Heads, Weights

PAGE_SIZE = 64
LEAST_PAGES = 4  # per sequence, so that all short requests share their programs
PIECE = 128  # prefill cuts sequences into pieces of this many tokens, each a row of a call
MOST_PIECES = 8  # in one call of prefill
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

    page_table: jax.Array  # [rows, pages]
    last_positions: jax.Array  # [rows]: the last that each sequence has room for
    key: jax.Array | None  # None compiles the greedy program
    temperature: jax.Array
    top_p: jax.Array | None  # None compiles a program that sorts nothing


class State(NamedTuple):
    """What a step overwrites. A sequence that has no more room has position -1."""

    cache: Cache
    tokens: jax.Array  # [rows]: the next step's input, which is not in the cache yet
    positions: jax.Array  # [rows]: where in its sequence each of those tokens is


class Piece(NamedTuple):
    """Tokens `start` to `start + PIECE` of one sequence."""

    sequence: int
    start: int


@functools.partial(jax.jit, donate_argnames="cache")
def prefill(flat: FlatWeights, cache: Cache, *inputs: Any) -> tuple[jax.Array, Cache]:
    """`_decoder.forward` as a program. `inputs` are its RoPE tables, page table, sequences, tokens and positions."""
    return _decoder.forward(flat.tree(), cache, *inputs)


@functools.partial(jax.jit, donate_argnames="state", static_argnames="count")
def advance(
    flat: FlatWeights, state: State, rope: list[jax.Array], request: Request, count: int
) -> tuple[State, jax.Array]:
    """Takes `count` decode steps. Their results are one array, so that they reach the host in one transfer."""
    weights = flat.tree()

    def step(state: State, _: None) -> tuple[State, jax.Array]:
        cache, tokens, positions = state
        inputs = request.page_table, jnp.arange(len(tokens), dtype=jnp.int32), tokens[:, None], positions[:, None]
        x, cache = _decoder.forward(weights, cache, rope, *inputs)
        logits = _decoder.logits(weights, x[:, 0])
        chosen = sampling.choose(logits, positions, request.key, request.temperature, request.top_p)
        has_room = (positions >= 0) & (positions < request.last_positions)
        next_state = State(cache, chosen, jnp.where(has_room, positions + 1, -1))
        return next_state, _pack(chosen, _decoder.logprobs(logits, chosen))

    return jax.lax.scan(step, state, length=count)


def _pack(tokens: jax.Array, logprobs: jax.Array) -> jax.Array:
    """Int32 [2, rows]: a step's tokens, and the bits of their float32 log-probabilities."""
    return jnp.stack([tokens, logprobs.view(jnp.int32)])


def _unpack(result: jax.Array) -> list[Step]:
    """The steps of one call of `advance`. It waits for that call."""
    return [(tokens.tolist(), bits.view(np.float32)) for tokens, bits in np.asarray(result)]


def steps_per_call() -> int:
    return GPU_STEPS if jax.default_backend() == "gpu" else 1


def _call_sizes(steps: int) -> list[int]:
    """How many steps each call of `advance` takes. There are only two sizes, because each is a program to compile.

    The first step goes alone, so that the first token comes early, and so do those that cannot fill a call.
    """
    if steps == 0:
        return []
    full_calls, left_over = divmod(steps - 1, steps_per_call())
    return [1] + [steps_per_call()] * full_calls + [1] * left_over


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _empty_cache(mixers: tuple[Heads | DeltaHeads, ...], pages: int, slots: int, dtype: np.dtype) -> Cache:
    def empty(heads: Heads | DeltaHeads) -> Any:
        if isinstance(heads, DeltaHeads):
            return DeltaState.create(slots, heads.key_heads, heads.value_heads)
        return tuple(jnp.zeros((pages, PAGE_SIZE, heads.kv_heads, heads.head_dim), dtype) for _ in "kv")

    return list(map(empty, mixers))


@functools.lru_cache(maxsize=4)
def _rope_table(config: Config, length: int) -> list[jax.Array]:
    return jax.device_put([rope.table(length) for rope in config.ropes])


def _power_of_two(size: int) -> int:
    """The least one that holds `size`."""
    return 1 << (size - 1).bit_length()


def _page_table(page_counts: list[int]) -> NDArray[np.int32]:
    """Gives each sequence the next pages of the cache, in a row of its own. What is left over holds -1."""
    table = np.full((_power_of_two(len(page_counts)), _power_of_two(max(page_counts))), -1, np.int32)
    first_free = 0
    for row, count in enumerate(page_counts):
        table[row, :count] = np.arange(first_free, first_free + count)
        first_free += count
    return table


def _calls(pieces: list[Piece], is_recurrent: bool) -> Iterator[list[Piece]]:
    """The pieces of each call of prefill.

    With attention alone, any pieces can be the rows of a call, since a layer stores all of its keys before it reads
    any. A recurrent state passes only along a row. So then a call has the pieces of one sequence, which become one
    long row; or else sequences of one piece each.
    """
    long = {piece.sequence for piece in pieces if piece.start and is_recurrent}
    for _, group in itertools.groupby(pieces, lambda piece: piece.sequence if piece.sequence in long else None):
        run = list(group)
        for first in range(0, len(run), MOST_PIECES):
            yield run[first : first + MOST_PIECES]


class Batch:
    """A cache with room for sequences of these `lengths`."""

    def __init__(self, weights: FlatWeights, config: Config, dtype: np.dtype, lengths: Sequence[int]) -> None:
        self.weights, self.lengths = weights, lengths
        page_counts = [max(LEAST_PAGES, math.ceil(length / PAGE_SIZE)) for length in lengths]
        self.table = _page_table(page_counts)
        self.is_recurrent = any(isinstance(heads, DeltaHeads) for heads in config.mixers)
        slots = len(self.table) if self.is_recurrent else 0
        self.cache = _empty_cache(config.mixers, _power_of_two(sum(page_counts)), slots, dtype)
        self.rope = _rope_table(config, self.table.shape[1] * PAGE_SIZE)

    def prefill(self, sequences: Sequence[Tokens]) -> Iterator[tuple[list[Piece], jax.Array]]:
        """Stores the sequences. Yields each call's pieces and their residual stream, [rows, PIECE, hidden]."""
        pieces = [Piece(i, start) for i, tokens in enumerate(sequences) for start in range(0, len(tokens), PIECE)]
        all_positions = [np.arange(len(tokens)) for tokens in sequences]
        for group in _calls(pieces, self.is_recurrent):
            tokens = cut(sequences, group, padding=0)
            positions = cut(all_positions, group, padding=-1)
            is_one_row = self.is_recurrent and len(group) > 1 and group[0].sequence == group[-1].sequence
            if is_one_row:
                tokens, positions = tokens.reshape(1, -1), positions.reshape(1, -1)
            # The rows of padding repeat the sequences of the real ones.
            owners = np.resize(np.array([piece.sequence for piece in group], np.int32), len(tokens))
            x, self.cache = prefill(self.weights, self.cache, self.rope, self.table[owners], owners, tokens, positions)
            yield group, x.reshape(-1, PIECE, x.shape[-1]) if is_one_row else x

    def start(self, prompts: Sequence[Tokens], temperature: float, top_p: float, seed: int) -> tuple[State, Request]:
        """Stores all but each prompt's last token, which the first step takes. So prefill needs no head."""
        for _ in self.prefill([prompt[:-1] for prompt in prompts]):
            pass

        def per_row(values: list[Any], padding: int) -> jax.Array:
            spare_rows = len(self.table) - len(values)
            return jax.device_put(np.array(values + [padding] * spare_rows, np.int32))

        state = State(
            cache=self.cache,
            tokens=per_row([prompt[-1] for prompt in prompts], padding=0),
            positions=per_row([len(prompt) - 1 for prompt in prompts], padding=-1),
        )
        return state, Request(
            page_table=jax.device_put(self.table),
            last_positions=per_row([length - 1 for length in self.lengths], padding=-1),
            key=jax.random.key(seed) if temperature else None,
            temperature=jax.device_put(np.float32(temperature)),
            top_p=jax.device_put(np.float32(top_p)) if temperature and top_p < 1 else None,
        )

    def decode(self, state: State, request: Request, steps: int) -> Generator[Step, None, None]:
        """Yields each step's tokens and log-probabilities, while later steps run. Closing it waits for those."""
        unread: list[jax.Array] = []  # the results of the calls that were dispatched, oldest first
        try:
            for call, count in enumerate(_call_sizes(steps)):
                state, result = advance(self.weights, state, self.rope, request, count)
                unread.append(result)
                result.copy_to_host_async()
                # The host stays a call behind, so that the device never waits for it. Only the first call is read at
                # once: its token must not wait for the next call to compile.
                if call == 0 or len(unread) == 2:
                    yield from _unpack(unread.pop(0))
            if unread:
                yield from _unpack(unread.pop())
        finally:
            # A copy to the host that ends while Python is exiting aborts the process.
            for result in unread:
                np.asarray(result)


def cut(sequences: Sequence[NDArray[Any]], pieces: Sequence[Piece], padding: int) -> Tokens:
    """Those pieces of the sequences, as the rows of one call: [a power of two, PIECE]."""
    rows = np.full((_power_of_two(len(pieces)), PIECE), padding, np.int32)
    for row, (sequence, start) in zip(rows, pieces, strict=False):
        part = sequences[sequence][start : start + PIECE]
        row[: len(part)] = part
    return rows
