"""What the scheduler asks of the device, and what it gets back. All of it is plain Python."""

import dataclasses
from typing import NamedTuple

from jax_nvfp4.models._engine.sequence import Sequence

MOST_END_TOKENS = 8  # that the device watches for. With more, a sequence runs on until the host sees that it has ended.

# Each kind of cache is a pool of blocks. A pool of pages goes by its layers' window, and this names that of the delta
# nets' recurrent states.
STATES = -1


class Read(NamedTuple):
    """Prefill of a sequence's tokens from `start` up to `stop`."""

    sequence: Sequence
    start: int
    stop: int
    state: int  # the slot that its delta nets continue from
    saved_states: dict[int, int]  # by position: the slot that gets the state after that token


class Copy(NamedTuple):
    pool: int
    source: int
    target: int


class Row(NamedTuple):
    """A sequence's part in a call of decode."""

    sequence: Sequence
    resumes: bool  # whether it goes on from the device's last token, which the host has yet to see
    last_position: int  # the last that it may store


class Pace(NamedTuple):
    """A call of decode takes `rounds` steps, and each checks `drafts` drafted tokens."""

    rounds: int
    drafts: int

    @property
    def most_tokens(self) -> int:
        return self.rounds * (1 + self.drafts)


@dataclasses.dataclass
class Plan:
    """The device takes the fields in their order, and plans in theirs. So a free block can be reused at once."""

    early_copies: list[Copy] = dataclasses.field(default_factory=list)
    reads: list[Read] = dataclasses.field(default_factory=list)
    late_copies: list[Copy] = dataclasses.field(default_factory=list)
    rows: list[Row] = dataclasses.field(default_factory=list)
    pace: Pace = dataclasses.field(default=Pace(rounds=1, drafts=0))


class Drawn(NamedTuple):
    """What a call of decode gave one row. A log-probability of NaN, which can only be the last, is a failure."""

    tokens: list[int]
    logprobs: list[float]
    top_logprobs: list[dict[int, float]]  # empty, if the request wants none
    steps: int  # how many gave those tokens
