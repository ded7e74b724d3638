"""`Runner`: turns a plan into calls of the programs, and their results back into tokens. It owns the cache."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from jax_nvfp4.models._decoder import Tables
from jax_nvfp4.models._engine import memory, programs, sizes
from jax_nvfp4.models._engine.draft import DRAFTS, Draft
from jax_nvfp4.models._engine.plan import MOST_END_TOKENS, STATES, Copy, Drawn, Pace, Plan, Read, Row
from jax_nvfp4.models._engine.programs import Inputs, Models, Seating
from jax_nvfp4.models._engine.rows import Rows, Sampling
from jax_nvfp4.models._engine.sequence import Sequence
from jax_nvfp4.models._engine.settings import Settings
from jax_nvfp4.models._engine.sizes import Call, Span
from jax_nvfp4.models._network import Network
from jax_nvfp4.models._pages import PAGE_SIZE

_PAGES_PER_COPY = 8


class Runner:
    """No call has fewer rows of decode than `least_rows`, or a page table for fewer tokens than `least_tokens`."""

    def __init__(
        self, network: Network, draft: Draft | None, *, seats: int, least_rows: int, least_tokens: int
    ) -> None:
        self.network, self.draft, self._seats = network, draft, seats
        self._least_rows, self._least_tokens = least_rows, least_tokens
        self.drafts = DRAFTS if draft else 0
        self._layout = memory.entries(network, network.config.mixers) + (draft.entries if draft else [])
        self.block_bytes = memory.block_bytes(self._layout)
        self._is_recurrent = STATES in self.block_bytes
        # Once a request has needed one of these, every step has it. Otherwise each would double the programs.
        self._samples, self._top_logprobs = False, 0
        self.clear()

    def clear(self) -> None:
        """Drops all that it holds on the device."""
        self.cache: list[Any] = []
        self._sizes: Mapping[int, int] = {}
        self._seated: Any = None

    def prepare_for(self, settings: Settings) -> None:
        self._samples |= settings.temperature > 0
        if settings.top_logprobs > self._top_logprobs:
            self._top_logprobs = min(sizes.power_of_two(settings.top_logprobs), self.network.vocabulary)

    def resize(self, pool_sizes: Mapping[int, int]) -> None:
        if not self.cache:
            self.cache = memory.create(self._layout, pool_sizes)
            nobody = Inputs(_table([], self._seats, 1 + self.drafts), _column([], self._seats))
            self._seated = self.network.to_device(nobody)
        elif pool_sizes != self._sizes:
            memory.grow(self.cache, self._layout, pool_sizes)
        self._sizes = pool_sizes

    def run(self, plan: Plan) -> jax.Array | None:
        """Dispatches the plan, without waiting for the device. Gives the results of its rows, for `unpack`."""
        self._copy(plan.early_copies)
        spans = [Span(i, read.start, read.stop) for i, read in enumerate(plan.reads)]
        for call in sizes.calls_of_plan(spans, self._is_recurrent):
            self._prefill(plan.reads, call, self._width(len(read.sequence.tokens) - 1 for read in plan.reads))
        self._copy(plan.late_copies)
        if not plan.rows:
            return None
        results, self.cache, self._seated = programs.decode(*self.decode_arguments(plan))
        return results

    def decode_arguments(self, plan: Plan) -> tuple[Any, ...]:
        count = sizes.decode_rows(max(len(plan.rows), self._least_rows))
        width = self._width(row.last_position + 1 for row in plan.rows)
        return self._decode_arguments(plan.rows, plan.pace, count, width)

    def compile_all(self, longest: int, rounds: int) -> None:
        """Runs every program that a plan for sequences of up to `longest` tokens could need, on nothing but padding."""
        self._samples = True
        for pool in self._sizes:
            self._copy([Copy(pool, 0, -1)])
        paces = [Pace(*pace) for pace in itertools.product({1, rounds}, {0, self.drafts})]
        counts = {sizes.decode_rows(count) for count in range(self._least_rows, self._seats + 1)}
        for width in {self._width([length]) for length in [*range(1, longest, PAGE_SIZE), longest]}:
            for shape in sizes.prefill_shapes(self._is_recurrent):
                self._prefill([], Call([], shape), width)
            for pace, count in itertools.product(paces, counts):
                _, self.cache, self._seated = programs.decode(*self._decode_arguments([], pace, count, width))

    def _width(self, lengths: Iterable[int]) -> int:
        return sizes.table_width(max(self._least_tokens, *lengths))

    def _models(self, width: int) -> Models:
        models = Models(self.network.weights, self.network.ropes(width))
        if self.draft is None:
            return models
        return models._replace(drafter=self.draft.drafter, drafter_ropes=self.draft.network.ropes(width))

    def _page_tables(self, sequences: list[Sequence], rows: int, width: int) -> dict[int, Any]:
        windows = set(self._sizes) - {STATES}
        return {window: _table([one.pages[window][:width] for one in sequences], rows, width) for window in windows}

    def _copy(self, copies: list[Copy]) -> None:
        for pool in {copy.pool for copy in copies}:
            layers = [i for i, entry in enumerate(self._layout) if entry.pool == pool]
            pairs = [(copy.source, copy.target) for copy in copies if copy.pool == pool]
            count = 1 if pool == STATES else _PAGES_PER_COPY  # a call holds its blocks twice, and states are large
            for first in range(0, len(pairs), count):
                sources, targets = _table(pairs[first : first + count], count, 2).T
                copied = memory.copy_blocks([self.cache[i] for i in layers], sources, targets, self.network.mesh)
                for i, entry in zip(layers, copied, strict=True):
                    self.cache[i] = entry

    def _prefill(self, reads: list[Read], call: Call, width: int) -> None:
        rows, owners = call.shape[0], [reads[span.owner] for span in call.spans]
        tables: Any = Tables(self._page_tables([read.sequence for read in owners], rows, width))
        if self._is_recurrent:  # then each span is a whole read
            saved_states = np.full(call.shape, -1, np.int32)
            for row, read in zip(saved_states, owners, strict=False):
                for position, slot in read.saved_states.items():
                    row[position - read.start] = slot
            tables = tables._replace(states=_column([read.state for read in owners], rows), saved_states=saved_states)
        texts = [read.sequence.tokens for read in reads]
        inputs = call.take(texts), call.positions(), call.take(texts, shift=1) if self.draft else None
        _, self.cache = programs.prefill(self._models(width), self.cache, tables, *inputs)

    def _decode_arguments(self, rows: list[Row], pace: Pace, count: int, width: int) -> tuple[Any, ...]:
        sequences = [row.sequence for row in rows]
        settings = [one.settings for one in sequences]
        seating = Seating(
            seats=_column([one.seat for one in sequences], count),
            resumes=_column([row.resumes for row in rows], count, np.bool_, padding=False),
            given=Inputs(
                tokens=_table([one.tokens[-1:] for one in sequences], count, 1 + self.drafts),
                positions=_column([one.stored for one in sequences], count),
            ),
        )
        ends = [list(one.end_tokens) if len(one.end_tokens) <= MOST_END_TOKENS else [] for one in settings]
        fixed = Rows(
            pages=self._page_tables(sequences, count, width),
            states=_table([one.states for one in sequences], count, 1 + self.drafts) if self._is_recurrent else None,
            last_positions=_column([row.last_position for row in rows], count),
            end_tokens=_table(ends, count, MOST_END_TOKENS),
            sampling=self._sampling(settings, count) if self._samples else None,
        )
        return self._models(width), self.cache, self._seated, seating, fixed, pace, self._top_logprobs

    def _sampling(self, settings: list[Settings], count: int) -> Sampling:
        """Rows of padding are greedy, which is the least work."""
        vocabulary = self.network.vocabulary
        return Sampling(
            seeds=_table([(one.seed, one.stream) for one in settings], count, 2, np.uint32, padding=0),
            temperature=_column([one.temperature for one in settings], count, np.float32, padding=0),
            top_k=_column([min(one.top_k or 0, vocabulary) for one in settings], count, padding=0),
            # The lower bound keeps float32 from rounding it to 0.
            top_p=_column([max(one.top_p, 1e-30) for one in settings], count, np.float32, padding=1),
            min_p=_column([one.min_p for one in settings], count, np.float32, padding=0),
        )


def unpack(plan: Plan, results: jax.Array) -> list[Drawn]:
    """What each of the plan's rows drew. It waits for the device."""
    tokens, bits = np.split(np.asarray(results).swapaxes(0, 1), 2, axis=-1)  # each [rows, rounds, tokens, 1 + top]
    drawn = []
    for row, own_tokens, own_bits in zip(plan.rows, tokens, bits, strict=False):
        is_kept, top = own_tokens[..., 0] >= 0, slice(1, 1 + row.sequence.settings.top_logprobs)
        ids, logprobs = own_tokens[is_kept], own_bits[is_kept].view(np.float32)
        tops: list[dict[int, float]] = []
        if row.sequence.settings.top_logprobs:
            tops = list(map(dict, map(zip, ids[:, top].tolist(), logprobs[:, top].tolist())))
        drawn.append(Drawn(ids[:, 0].tolist(), logprobs[:, 0].tolist(), tops, steps=int(is_kept[:, 0].sum())))
    return drawn


def _column(values: list[Any], rows: int, dtype: Any = np.int32, padding: Any = -1) -> Any:
    return np.array(values + [padding] * (rows - len(values)), dtype)


def _table(values: list[Any], rows: int, width: int, dtype: Any = np.int32, padding: int = -1) -> Any:
    table: NDArray[Any] = np.full((rows, width), padding, dtype)
    for row, own in zip(table, values, strict=False):
        row[: len(own)] = own
    return table
