"""`Capacity`: how large the pools are. Each size is a set of programs to compile, so they grow seldom, by doubling."""

from collections.abc import Mapping

from jax_nvfp4.models._engine.plan import STATES
from jax_nvfp4.models._engine.pool import Pool
from jax_nvfp4.models._engine.sequence import Sequence
from jax_nvfp4.models._engine.sizes import MOST_PIECES, PIECE, power_of_two
from jax_nvfp4.models._pages import NO_WINDOW, PAGE_SIZE, pages_for

LEAST_PAGES = 64  # so that all short work shares its programs
_EXPECTED_TOKENS = 256  # new ones that a request gets room for when it arrives
_LEAST_CHECKPOINTS = 3  # a chat's: before its prompt's last page, after the prompt, and after the answer
_PAGES_PER_CHECKPOINT = 64  # which take about as many bytes as a recurrent state


def most_pages(window: int, length: int) -> int:
    """How many a sequence holds at once on its way to `length`. The most that it stores in one plan is a read."""
    if window == NO_WINDOW:
        return pages_for(length)
    return min(pages_for(length), pages_for(window + MOST_PIECES * PIECE) + 1)


class Capacity:
    """With `cache_tokens` the pools of pages have a fixed size. All others grow, while together they fit `budget`.

    Args:
      block_bytes: of each pool that the model needs.
      states_each: how many slots of recurrent states a running sequence takes.
    """

    def __init__(
        self,
        block_bytes: Mapping[int, int],
        *,
        budget: int,
        cache_tokens: int | None,
        max_sequences: int,
        states_each: int,
    ) -> None:
        self.pools = {name: Pool() for name in block_bytes}
        self.states_each = states_each
        self._block_bytes, self._budget = block_bytes, budget
        self._fixed = set() if cache_tokens is None else set(block_bytes) - {STATES}
        pages = pages_for(cache_tokens or 0)
        self._checkpoints = max(_LEAST_CHECKPOINTS, pages // _PAGES_PER_CHECKPOINT)
        for window in self._fixed:
            # Past what the sequences can hold at once, a window's pages would only serve as prefixes.
            held = max_sequences * most_pages(window, pages * PAGE_SIZE)
            self.pools[window].grow(pages if window == NO_WINDOW else min(pages, held))

    def longest(self, length: int) -> int:
        """`length`, or the most tokens that a sequence can store with no other beside it, if that is less."""
        too_small = [name for name in self._fixed - {STATES} if most_pages(name, length) > self.pools[name].size]
        return min((self.pools[window].size * PAGE_SIZE for window in too_small), default=length)

    def least_bytes(self, length: int) -> int:
        """What the growing pools take for one sequence of this length."""
        blocks = {name: self.states_each if name == STATES else most_pages(name, length) for name in self.pools}
        return sum(blocks[name] * self._block_bytes[name] for name in set(self.pools) - self._fixed)

    def expect(self, sequences: list[Sequence]) -> None:
        """Grows in one go for as many of these as fit, so that no program is compiled for the sizes between."""
        count = len(sequences)
        while count > 1 and not self._fits(self._expected(sequences[:count])):
            count //= 2
        self._grow(self._expected(sequences[:count]))

    def fix_states(self, sequences: int) -> None:
        """Grows the pool of recurrent states for so many sequences, or as many as fit, and keeps it at that size."""
        if STATES in self.pools:
            while sequences > 1 and not self._fits(self._for_states(sequences)):
                sequences //= 2
            self._grow(self._for_states(sequences))
            self._fixed.add(STATES)

    def make_room(self, name: int, blocks: int, *, is_alone: bool) -> None:
        """Grows a pool, if it may, until so many blocks are available. A sequence that is alone may pass the budget."""
        pool = self.pools[name]
        if blocks > pool.available and name not in self._fixed:
            sizes = {name: self._rounded(name, pool.used + blocks)}
            if is_alone or self._fits(sizes):
                self._grow(sizes)

    def _expected(self, sequences: list[Sequence]) -> dict[int, int]:
        sizes = self._for_states(len(sequences)) if STATES in self.pools else {}
        for window in set(self.pools) - {STATES}:
            prompts, pages = set(), 0
            for sequence in sequences:
                length = len(sequence.tokens) - 1
                stop = min(sequence.limit, length + _EXPECTED_TOKENS)
                shared = length // PAGE_SIZE if sequence.key(length) in prompts else 0
                pages += min(most_pages(window, stop), pages_for(stop) - shared)
                prompts.add(sequence.key(length))
            sizes[window] = self._rounded(window, pages)
        return {name: size for name, size in sizes.items() if name not in self._fixed}

    def _for_states(self, sequences: int) -> dict[int, int]:
        return {STATES: self._rounded(STATES, sequences * self.states_each + self._checkpoints)}

    def _rounded(self, name: int, blocks: int) -> int:
        if name == STATES:
            return power_of_two(blocks - self._checkpoints) + self._checkpoints
        return power_of_two(max(blocks, LEAST_PAGES))

    def _fits(self, sizes: Mapping[int, int]) -> bool:
        """Pages that the user asked for are outside the budget."""
        growing = set(self.pools) - self._fixed
        total = sum(max(self.pools[name].size, sizes.get(name, 0)) * self._block_bytes[name] for name in growing)
        return total <= self._budget

    def _grow(self, sizes: Mapping[int, int]) -> None:
        for name, size in sizes.items():
            self.pools[name].grow(max(size, self.pools[name].size))
