"""`Pool`: which blocks of one kind of cache are in use, and which still hold a prefix that may come again."""

import collections


class Pool:
    """Blocks are numbers: pages, or slots of recurrent states. Several sequences may use one.

    A block is *published* under the key of a prefix whose end it holds. It then outlives its users, until `take` has
    no free block left, and evicts the one that has been idle for longest.
    """

    def __init__(self) -> None:
        self.size = 0
        self._free: list[int] = []
        self._users: collections.Counter[int] = collections.Counter()
        self._idle: collections.OrderedDict[int, None] = collections.OrderedDict()
        self._by_key: dict[bytes, int] = {}
        self._keys: dict[int, list[bytes]] = {}

    @property
    def used(self) -> int:
        return len(self._users)

    @property
    def available(self) -> int:
        return self.size - self.used

    def grow(self, size: int) -> None:
        self._free[:0] = reversed(range(self.size, size))
        self.size = size

    def take(self) -> int:
        """A block with one user, to overwrite. One must be available."""
        if self._free:
            block = self._free.pop()
        else:
            block, _ = self._idle.popitem(last=False)
            for key in self._keys.pop(block):
                del self._by_key[key]
        self._users[block] = 1
        return block

    def share(self, block: int) -> int:
        self._idle.pop(block, None)
        self._users[block] += 1
        return block

    def release(self, block: int) -> None:
        self._users[block] -= 1
        if self._users[block] == 0:
            del self._users[block]
            if block in self._keys:
                self._idle[block] = None
            else:
                self._free.append(block)

    def publish(self, block: int, key: bytes) -> None:
        """If another block has that key already, it keeps it."""
        if key not in self._by_key:
            self._by_key[key] = block
            self._keys.setdefault(block, []).append(key)

    def find(self, key: bytes) -> int | None:
        return self._by_key.get(key)

    def is_idle(self, block: int) -> bool:
        return block in self._idle
