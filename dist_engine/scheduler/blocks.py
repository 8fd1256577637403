"""Which KV blocks are in use, and which hold a prefix that could be used again."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence


def chain_hash(previous: bytes, tokens: Sequence[int]) -> bytes:
    """Names a block by its tokens and all before them. A collision would show one user another's text."""
    return hashlib.sha256(previous + array("i", tokens).tobytes()).digest()


class BlockPool:
    def __init__(self, size: int) -> None:
        self.size = size
        self._untouched = 0  # blocks from here on were never handed out; a small model's cache has millions
        self._blank: list[int] = []
        self._evictable: OrderedDict[int, None] = OrderedDict()  # unused but cached, least recently used first
        self._users: dict[int, int] = {}
        self._by_hash: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return self.size - len(self._users)

    def allocate(self) -> int:
        if self._blank:
            block = self._blank.pop()
        elif self._untouched < self.size:
            block = self._untouched
            self._untouched += 1
        else:
            block, _ = self._evictable.popitem(last=False)
            del self._by_hash[self._hash_of.pop(block)]
        self._users[block] = 1
        return block

    def find_prefix(self, hashes: Iterable[bytes]) -> list[int]:
        blocks = []
        for name in hashes:
            if name not in self._by_hash:
                break
            blocks.append(self._by_hash[name])
        return blocks

    def count_unused(self, blocks: Iterable[int]) -> int:
        return sum(block not in self._users for block in blocks)

    def share(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._evictable.pop(block, None)
            self._users[block] = self._users.get(block, 0) + 1

    def publish(self, block: int, name: bytes) -> None:
        if name not in self._by_hash:
            self._by_hash[name], self._hash_of[block] = block, name

    def forget(self) -> None:
        self._blank += self._evictable
        self._evictable, self._by_hash, self._hash_of = OrderedDict(), {}, {}

    def release(self, blocks: Sequence[int]) -> None:
        # Last block first, so that a prefix's tail is evicted before its more widely shared head.
        for block in reversed(blocks):
            self._users[block] -= 1
            if self._users[block]:
                continue
            del self._users[block]
            if block in self._hash_of:
                self._evictable[block] = None
            else:
                self._blank.append(block)
