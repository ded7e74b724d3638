"""`Sequence`: a request as the scheduler sees it, with its tokens and its place in the cache."""

import array
import hashlib

from jax_nvfp4.models._engine.request import Request
from jax_nvfp4.models._pages import PAGE_SIZE


class Sequence:
    """Its newest token is never in the cache: the next decode step stores it. So prefill needs no head."""

    def __init__(self, request: Request) -> None:
        self.request, self.settings = request, request._settings
        self.tokens = array.array("i", request._prompt.tobytes())  # the prompt, and the new ones that the host has seen
        self.tokens.extend(request._tokens)
        self.limit = request._most_stored  # the most tokens that it will ever store
        self.ahead = 0  # the most tokens that the calls still on the device may add
        self._page_keys = [b""]  # of the prefixes of 0, 1, 2 and more whole pages

        # While it runs:
        self.seat = -1  # where the device keeps its last token between calls
        self.stored = 0  # how many of `tokens` are in the cache, once the device has caught up
        self.pages: dict[int, list[int]] = {}  # by window: its row of the page table, with -1 for a page it has left
        self.published_pages = 0
        self.states: list[int] = []  # its slots among the recurrent states; see `state_after`
        self.checkpoints: set[int] = set()  # the lengths at which prefill leaves a copy of its states for others

    @property
    def unread(self) -> int:
        """How many tokens prefill has yet to store."""
        return len(self.tokens) - 1 - self.stored

    @property
    def reach(self) -> int:
        """The most tokens that it may have stored, once the device has caught up."""
        return min(self.stored + self.ahead, self.limit)

    def state_after(self, length: int) -> int:
        """The slot of its recurrent states after so many tokens.

        A state cannot be cut back as pages can. So with drafts a sequence has a slot for each token of a step, and
        takes them in turn: whichever token is the last to be accepted, its state is still there.
        """
        return self.states[(length - 1) % len(self.states)]

    def key(self, length: int) -> bytes:
        """A digest of its first `length` tokens, which is the same in every sequence that begins with them."""
        whole_pages, rest = divmod(length, PAGE_SIZE)
        while (page := len(self._page_keys) - 1) < whole_pages:
            self._page_keys.append(self._digest(page, (page + 1) * PAGE_SIZE))
        return self._digest(whole_pages, length) if rest else self._page_keys[whole_pages]

    def _digest(self, page: int, stop: int) -> bytes:
        digest = hashlib.sha256(self._page_keys[page].ljust(32))
        digest.update(self.tokens[page * PAGE_SIZE : stop])
        return digest.digest()
