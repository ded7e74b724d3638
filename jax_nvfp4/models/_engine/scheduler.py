"""`Scheduler`: which sequences the device reads and decodes next. It is plain Python, and never sees a device.

Requests are served in their order of arrival. When pages run out, the youngest running sequence gives up its own and
waits, to be read again later. So the oldest always advances, and every request ends.

A plan is made while the device is still on the last one, and before its tokens are known. So a sequence gets pages for
the most that it could add, and one that has ended may keep its row for one call more.
"""

import collections
import itertools
import math

from jax_nvfp4.models._engine import sizes
from jax_nvfp4.models._engine.allocator import Allocator, Prefix
from jax_nvfp4.models._engine.backoff import Backoff
from jax_nvfp4.models._engine.capacity import Capacity
from jax_nvfp4.models._engine.plan import MOST_END_TOKENS, STATES, Copy, Drawn, Pace, Plan, Read, Row
from jax_nvfp4.models._engine.request import Request
from jax_nvfp4.models._engine.sequence import Sequence


class Scheduler:
    """`rounds` is the number of steps in a full call of decode. With `reads_first`, decode waits for all prefill."""

    def __init__(
        self, capacity: Capacity, backoff: Backoff, *, max_sequences: int, rounds: int, reads_first: bool
    ) -> None:
        self.capacity, self.backoff, self._allocator = capacity, backoff, Allocator(capacity)
        self._max_sequences, self._rounds, self._reads_first = max_sequences, rounds, reads_first
        self.waiting: collections.OrderedDict[Request, Sequence] = collections.OrderedDict()
        self.running: dict[Request, Sequence] = {}  # the oldest first
        self._free_seats = list(reversed(range(max_sequences)))
        self._has_arrivals = False

    @property
    def busy(self) -> bool:
        return bool(self.waiting or self.running)

    def add(self, request: Request) -> None:
        self.waiting[request] = Sequence(request)
        self._has_arrivals = True

    def remove(self, request: Request) -> None:
        """For one that has ended."""
        if self.waiting.pop(request, None) is None:
            self._unseat(self.running[request])

    def plan(self) -> Plan:
        """The device's next work, which counts as done from here on."""
        for sequence in self.running.values():
            self._allocator.slide(sequence)
        if self._has_arrivals:
            everyone = itertools.chain(self.running.values(), self.waiting.values())
            self.capacity.expect(list(itertools.islice(everyone, self._max_sequences)))
            self._has_arrivals = False

        plan = Plan()
        # Running decodes come first. Only they preempt, so no sequence loses pages that this plan has work for.
        decoding = self._decodable()
        self._plan_decode(plan, decoding, may_preempt=True)
        self._plan_prefill(plan)
        if self._reads_first and plan.reads:
            plan.rows.clear()
        else:
            seen = set(decoding)
            self._plan_decode(plan, [one for one in self._decodable() if one not in seen], may_preempt=False)
        for row in plan.rows:
            row.sequence.ahead += plan.pace.most_tokens
        self._allocator.end_plan()
        return plan

    def record(self, plan: Plan, results: list[Drawn]) -> list[Request]:
        """Takes what a plan's rows drew. Gives the requests that got tokens, or failed."""
        advanced = []
        for (sequence, *_), drawn in zip(plan.rows, results, strict=True):
            request = sequence.request
            sequence.ahead -= plan.pace.most_tokens
            if request.finish_reason or not drawn.tokens:
                continue
            known = len(request._tokens)
            request._extend(drawn.tokens, drawn.logprobs, drawn.top_logprobs)
            sequence.tokens.extend(request._tokens[known:])
            if request in self.running:
                sequence.stored = len(sequence.tokens) - 1
                self._allocator.publish_pages(sequence)
            if request.finish_reason:
                self.remove(request)
            advanced.append(request)
        checks, tokens = sum(drawn.steps for drawn in results), sum(len(drawn.tokens) for drawn in results)
        self.backoff.record(plan.pace, len(results), checks, tokens)
        return advanced

    # Decode

    def _decodable(self) -> list[Sequence]:
        return [one for one in self.running.values() if not one.unread and one.reach < one.limit]

    def _pace(self, sequences: list[Sequence]) -> Pace:
        """A step goes alone if it gives the first tokens, so that they come early; or if no row can fill a call."""
        is_first = not any(one.ahead or one.request._tokens for one in sequences)
        fills_call = any(one.limit - one.reach >= self._rounds for one in sequences)
        return Pace(self._rounds if fills_call and not is_first else 1, self.backoff.drafts(len(sequences)))

    def _plan_decode(self, plan: Plan, sequences: list[Sequence], *, may_preempt: bool) -> None:
        if sequences and not plan.rows:
            plan.pace = self._pace(sequences)
        for sequence in sequences:
            # The last step also drafts for the next call, and a draft model stores those tokens.
            length = min(sequence.reach + plan.pace.most_tokens + plan.pace.drafts, sequence.limit)
            if sequence.request in self.running and self._extend(sequence, length, may_preempt=may_preempt):
                plan.rows.append(Row(sequence, resumes=sequence.ahead > 0, last_position=length - 1))

    def _extend(self, sequence: Sequence, length: int, *, may_preempt: bool) -> bool:
        while not self._allocator.extend(sequence, length, is_alone=len(self.running) == 1):
            youngest = next(reversed(self.running.values()))
            if not may_preempt or youngest is sequence:
                return False
            self._unseat(youngest)
            self.waiting[youngest.request] = youngest
            self.waiting.move_to_end(youngest.request, last=False)
        return True

    def _unseat(self, sequence: Sequence) -> None:
        request = sequence.request
        has_stopped_itself = request.finish_reason in ("length", "context") or (
            request.finish_reason == "stop" and len(sequence.settings.end_tokens) <= MOST_END_TOKENS
        )
        is_at_rest = request.finish_reason in (None, "cancelled") and not sequence.ahead
        self._allocator.stop(sequence, states_are_current=has_stopped_itself or is_at_rest)
        self._free_seats.append(sequence.seat)
        del self.running[request]

    # Prefill

    def _plan_prefill(self, plan: Plan) -> None:
        """No request starts before the last one is wholly planned, so it finds every prefix that it could share."""
        sequence = next((one for one in self.running.values() if one.unread), None)
        while (sequence := sequence or self._admit(plan)) is not None:
            if sequence.unread:
                self._plan_read(plan, sequence)
            if sequence.unread:
                return
            sequence = None

    def _admit(self, plan: Plan) -> Sequence | None:
        """Starts the first waiting request, if it can start now."""
        sequence = next(iter(self.waiting.values()), None)
        if sequence is None or not self._free_seats:
            return None
        if sequence.ahead:  # it was preempted, and its last tokens are still to come
            return None
        if (prefix := self._prefix_with_room(sequence)) is None:
            return None
        unread, copies_late = len(sequence.tokens) - 1 - prefix.length, _writes_any(plan, prefix.copied)
        if unread and (copies_late or not _readable(plan, unread)):
            return None
        (plan.late_copies if copies_late else plan.early_copies).extend(self._allocator.start(sequence, prefix))
        self.running[sequence.request] = self.waiting.pop(sequence.request)
        sequence.seat = self._free_seats.pop()
        return sequence

    def _prefix_with_room(self, sequence: Sequence) -> Prefix | None:
        """The longest. Only a sequence that is alone tries others: in a full pool, a page has no room for its copy."""
        for prefix in self._allocator.prefixes(sequence):
            if self._allocator.has_room(sequence, prefix, others=len(self.running)):
                return prefix
            if self.running:
                break
        return None

    def _plan_read(self, plan: Plan, sequence: Sequence) -> None:
        start = sequence.stored
        stop = start + _readable(plan, sequence.unread)
        if not self._extend(sequence, stop, may_preempt=False):
            return
        state, saved_states = -1, {}
        if sequence.states:
            state, saved_states = sequence.state_after(start), {stop - 1: sequence.state_after(stop)}
            for length in sorted(sequence.checkpoints, reverse=True):
                if start < length <= stop and (slot := self._allocator.checkpoint(sequence, length)) is not None:
                    saved_states[length - 1] = slot
                    if length == stop:  # a token's state goes to one slot only
                        plan.late_copies.append(Copy(STATES, slot, sequence.state_after(stop)))
        plan.reads.append(Read(sequence, start, stop, state, saved_states))
        sequence.stored = stop
        self._allocator.publish_pages(sequence)
        if not sequence.unread:
            self._allocator.publish_last_page(sequence)


def _readable(plan: Plan, wanted: int) -> int:
    """Of so many tokens. A plan reads what one call of prefill takes, so that running decodes never wait for long."""
    lengths = [read.stop - read.start for read in plan.reads]
    if len(lengths) < sizes.MOST_SHORT_PIECES and max([wanted, *lengths]) <= sizes.SHORT_PIECE:
        return wanted
    spare_pieces = sizes.MOST_PIECES - sum(math.ceil(length / sizes.PIECE) for length in lengths)
    return min(wanted, max(spare_pieces, 0) * sizes.PIECE)


def _writes_any(plan: Plan, blocks: dict[int, int]) -> bool:
    """Whether the plan's prefill may write one of these blocks, which go by their pools."""
    return any(
        block in (read.saved_states.values() if name == STATES else read.sequence.pages[name])
        for read in plan.reads
        for name, block in blocks.items()
    )
