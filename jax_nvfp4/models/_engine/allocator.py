"""`Allocator`: gives sequences their pages and recurrent states, and finds the prefixes that the cache already holds.

Whole pages of a prefix are shared. Its last page, if that is partly filled, and its recurrent states are copied, since
the sequence will write to them.
"""

import collections
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from jax_nvfp4.models._engine.capacity import Capacity, most_pages
from jax_nvfp4.models._engine.plan import STATES, Copy
from jax_nvfp4.models._engine.sequence import Sequence
from jax_nvfp4.models._pages import NO_WINDOW, PAGE_SIZE, pages_for


class Prefix(NamedTuple):
    """The blocks that hold a sequence's first `length` tokens."""

    length: int
    shared: dict[int, list[int]]  # by window: the whole pages that later queries read
    copied: dict[int, int]  # by pool


def _first_page(window: int, position: int) -> int:
    """The first that a query at `position`, or at any later one, reads."""
    return 0 if window == NO_WINDOW else max(0, position - window + 1) // PAGE_SIZE


class Allocator:
    def __init__(self, capacity: Capacity) -> None:
        self._capacity, self._pools = capacity, capacity.pools
        self._windows = [name for name in self._pools if name != STATES]
        # Blocks that only the plan in hand uses: the sources of its copies, and its checkpoints.
        self._borrowed: dict[int, list[int]] = collections.defaultdict(list)

    def end_plan(self) -> None:
        for name, blocks in self._borrowed.items():
            for block in blocks:
                self._pools[name].release(block)
        self._borrowed.clear()

    # Prefixes

    def prefixes(self, sequence: Sequence) -> Iterator[Prefix]:
        """Those of its prefixes that every pool holds, from the longest down to the empty one."""
        longest = len(sequence.tokens) - 1
        if NO_WINDOW in self._pools:  # which only spares us from trying every length
            longest = min(longest, self._in_whole_pages(sequence) + PAGE_SIZE - 1)
        for length in range(longest, 0, -1):
            if prefix := self._prefix(sequence, length):
                yield prefix
        yield Prefix(0, {window: [] for window in self._windows}, {})

    def _in_whole_pages(self, sequence: Sequence) -> int:
        """How many of its first tokens the layers without a window hold."""
        lengths = range(PAGE_SIZE, len(sequence.tokens), PAGE_SIZE)
        find = self._pools[NO_WINDOW].find
        return max(itertools.takewhile(lambda length: find(sequence.key(length)) is not None, lengths), default=0)

    def _prefix(self, sequence: Sequence, length: int) -> Prefix | None:
        prefix, key = Prefix(length, {}, {}), sequence.key(length)
        for name, pool in self._pools.items():
            if name == STATES or length % PAGE_SIZE:
                if (block := pool.find(key)) is None:
                    return None
                prefix.copied[name] = block
        for window in self._windows:
            prefix.shared[window] = []
            for page in range(_first_page(window, length), length // PAGE_SIZE):
                if (block := self._pools[window].find(sequence.key((page + 1) * PAGE_SIZE))) is None:
                    return None
                prefix.shared[window].append(block)
        return prefix

    def publish_pages(self, sequence: Sequence) -> None:
        """Offers the pages that it has filled to other sequences."""
        for page in range(sequence.published_pages, sequence.stored // PAGE_SIZE):
            for window, pages in sequence.pages.items():
                self._pools[window].publish(pages[page], sequence.key((page + 1) * PAGE_SIZE))
        sequence.published_pages = sequence.stored // PAGE_SIZE

    def publish_last_page(self, sequence: Sequence) -> None:
        """The same for a partly filled page. Its owner may go on filling it, which changes nothing that is there."""
        if sequence.stored % PAGE_SIZE:
            for window, pages in sequence.pages.items():
                self._pools[window].publish(pages[sequence.stored // PAGE_SIZE], sequence.key(sequence.stored))

    def checkpoint(self, sequence: Sequence, length: int) -> int | None:
        """A slot in which prefill is to leave its states after `length` tokens; or None, if none is needed or free."""
        pool, key = self._pools[STATES], sequence.key(length)
        if not pool.available or pool.find(key) is not None:
            return None
        slot = pool.take()
        pool.publish(slot, key)
        self._borrowed[STATES].append(slot)
        return slot

    # A sequence's life

    def has_room(self, sequence: Sequence, prefix: Prefix, others: int) -> bool:
        """Whether all of its tokens would fit, and leave a page for each of the other running sequences."""
        length = len(sequence.tokens)
        for name, pool in self._pools.items():
            shared = prefix.shared.get(name, [])
            if name == STATES:
                new = self._capacity.states_each
            else:
                left_behind = prefix.length // PAGE_SIZE - len(shared)
                new = min(most_pages(name, length), pages_for(length) - left_behind) - len(shared) + others
            found = [*shared, prefix.copied[name]] if name in prefix.copied else shared
            if not self._make_room(name, new + sum(map(pool.is_idle, found)), is_alone=not others):
                return False
        return True

    def start(self, sequence: Sequence, prefix: Prefix) -> list[Copy]:
        """Gives it the prefix, for which there must be room. It has all of it after the copies."""
        for name, block in prefix.copied.items():  # first, so that nothing below evicts them
            self._borrowed[name].append(self._pools[name].share(block))
        sequence.stored, sequence.published_pages = prefix.length, prefix.length // PAGE_SIZE
        for window, shared in prefix.shared.items():
            pool = self._pools[window]
            pages = [-1] * (sequence.published_pages - len(shared)) + list(map(pool.share, shared))
            sequence.pages[window] = [*pages, pool.take()] if window in prefix.copied else pages
        if STATES in self._pools:
            sequence.states = [self._pools[STATES].take() for _ in range(self._capacity.states_each)]
            # Others may go on from where it parts from the cached pages, from its last whole page, or from its end.
            end = len(sequence.tokens) - 1
            sequence.checkpoints = {self._in_whole_pages(sequence), end - end % PAGE_SIZE, end}
        return [
            Copy(name, block, sequence.state_after(prefix.length) if name == STATES else sequence.pages[name][-1])
            for name, block in prefix.copied.items()
        ]

    def extend(self, sequence: Sequence, length: int, *, is_alone: bool) -> bool:
        """Gives it pages for `length` tokens, if every pool has them."""
        missing = pages_for(length) - len(sequence.pages[self._windows[0]])
        if missing <= 0:
            return True
        if not all(self._make_room(window, missing, is_alone=is_alone) for window in self._windows):
            return False
        for window, pages in sequence.pages.items():
            pages += [self._pools[window].take() for _ in range(missing)]
        return True

    def slide(self, sequence: Sequence) -> None:
        """Releases the pages that its windows have left."""
        for window, pages in sequence.pages.items():
            stop = start = _first_page(window, sequence.stored)
            while start and pages[start - 1] >= 0:
                start -= 1
            for page in range(start, stop):
                self._pools[window].release(pages[page])
                pages[page] = -1

    def stop(self, sequence: Sequence, *, states_are_current: bool) -> None:
        """Takes back all that it has. Its states can serve others only if the device has not run past `stored`."""
        self.publish_last_page(sequence)
        if sequence.states and sequence.stored and states_are_current:
            self._pools[STATES].publish(sequence.state_after(sequence.stored), sequence.key(sequence.stored))
        for slot in sequence.states:
            self._pools[STATES].release(slot)
        for window, pages in sequence.pages.items():
            for page in reversed(pages):  # the last are evicted first, since they are of no use without the first
                if page >= 0:
                    self._pools[window].release(page)
        sequence.pages, sequence.states, sequence.stored = {}, [], 0

    def _make_room(self, name: int, blocks: int, *, is_alone: bool) -> bool:
        """Borrowed blocks come back after this plan, so they are no reason to grow."""
        self._capacity.make_room(name, blocks - len(self._borrowed[name]), is_alone=is_alone)
        return blocks <= self._pools[name].available
