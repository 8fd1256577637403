"""Which blocks of each cache group are in use, and which hold a prefix that could be used again.

Groups take memory a slab at a time (see `CacheLayout`). A slab is busy while any of its blocks is in use. Once idle,
it keeps its cached blocks until it is the least recently used, and then goes to whichever group needs it.
"""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from dist_engine.parallel.layout import ceil_div
from dist_engine.step import CacheOperation, ZeroSlabs


@dataclass(eq=False)
class GroupBlocks:
    per_slab: int
    users: dict[int, int] = field(default_factory=dict)
    by_hash: dict[bytes, int] = field(default_factory=dict)
    hash_of: dict[int, bytes] = field(default_factory=dict)
    # The unused blocks of its busy slabs: those that hold nothing, and the cached ones, least recently used first.
    blank: dict[int, None] = field(default_factory=dict)
    evictable: OrderedDict[int, None] = field(default_factory=OrderedDict)

    def blocks_in(self, slab: int) -> range:
        return range(slab * self.per_slab, (slab + 1) * self.per_slab)

    def caches_any(self, slab: int) -> bool:
        return not self.hash_of.keys().isdisjoint(self.blocks_in(slab))

    def slabs_needed(self, blocks: int) -> int:
        return ceil_div(max(blocks - len(self.blank) - len(self.evictable), 0), self.per_slab)

    def offer(self, block: int) -> None:
        (self.evictable if block in self.hash_of else self.blank)[block] = None

    def withdraw(self, block: int) -> None:
        self.blank.pop(block, None)
        self.evictable.pop(block, None)

    def publish(self, block: int, name: bytes) -> None:
        if name not in self.by_hash:
            self.by_hash[name], self.hash_of[block] = block, name

    def evict(self, block: int) -> None:
        if block in self.hash_of:
            del self.by_hash[self.hash_of.pop(block)]
        if block in self.evictable:
            del self.evictable[block]
            self.blank[block] = None


class BlockPool:
    def __init__(self, slabs: int, blocks_per_slab: Sequence[int]) -> None:
        self.slabs, self.groups = slabs, [GroupBlocks(count) for count in blocks_per_slab]
        self._touched = 0  # later slabs were never handed out; a small model's cache has millions
        self._owners: dict[int, GroupBlocks] = {}
        self._busy: dict[int, int] = {}  # how many of a slab's blocks are in use
        self._empty: list[int] = []  # idle, with nothing cached
        self._cached: OrderedDict[int, None] = OrderedDict()  # the other idle ones, least recently used first

    @property
    def usage(self) -> float:
        return len(self._busy) / self.slabs

    def has_room(self, counts: Sequence[int]) -> bool:
        """For so many more blocks in each group."""
        return sum(map(GroupBlocks.slabs_needed, self.groups, counts)) <= self.slabs - len(self._busy)

    def allocate(self, counts: Sequence[int], operations: list[CacheOperation]) -> list[list[int]]:
        """Return so many blocks for each group, which must have room. Slabs that change group get zeroed."""
        needed = list(map(GroupBlocks.slabs_needed, self.groups, counts))
        regrouped: list[int] = []
        blocks = [
            [self._take(group, sum(needed[index + 1 :]), regrouped) for _ in range(count)]
            for index, (group, count) in enumerate(zip(self.groups, counts, strict=True))
        ]
        if regrouped:
            operations.append(ZeroSlabs(regrouped))
        return blocks

    def _take(self, group: GroupBlocks, reserved_slabs: int, regrouped: list[int]) -> int:
        if group.blank:
            block = next(reversed(group.blank))
        # Or a few long requests would leave a block in every slab, and none for the other groups.
        elif self.slabs - len(self._busy) - reserved_slabs > len(group.evictable) // group.per_slab:
            block = self._claim_slab(group, regrouped) * group.per_slab
        else:
            group.evict(block := next(iter(group.evictable)))
        self.share(group, (block,))
        return block

    def _claim_slab(self, group: GroupBlocks, regrouped: list[int]) -> int:
        if self._empty:
            slab = self._empty.pop()
        elif self._touched < self.slabs:
            slab = self._touched = self._touched + 1
        else:
            slab, _ = self._cached.popitem(last=False)
            for block in self._owners[slab].blocks_in(slab):
                self._owners[slab].evict(block)
        if self._owners.get(slab, group) is not group:
            regrouped.append(slab)
        self._owners[slab] = group
        return slab

    def share(self, group: GroupBlocks, blocks: Iterable[int]) -> None:
        for block in blocks:
            if block not in group.users:
                if (slab := block // group.per_slab) not in self._busy:
                    self._cached.pop(slab, None)
                    for each in reversed(group.blocks_in(slab)):
                        group.offer(each)
                self._busy[slab] = self._busy.get(slab, 0) + 1
                group.withdraw(block)
            group.users[block] = group.users.get(block, 0) + 1

    def release(self, group: GroupBlocks, blocks: Iterable[int]) -> None:
        for block in blocks:
            group.users[block] -= 1
            if group.users[block]:
                continue
            del group.users[block]
            group.offer(block)
            self._busy[slab := block // group.per_slab] -= 1
            if not self._busy[slab]:
                self._set_idle(group, slab)

    def _set_idle(self, group: GroupBlocks, slab: int) -> None:
        del self._busy[slab]
        for block in group.blocks_in(slab):
            group.withdraw(block)
        if group.caches_any(slab):
            self._cached[slab] = None
        else:
            self._empty.append(slab)

    def evict(self, group: GroupBlocks, block: int) -> None:
        group.evict(block)
        if (slab := block // group.per_slab) in self._cached and not group.caches_any(slab):
            del self._cached[slab]
            self._empty.append(slab)

    def evict_all(self) -> None:
        for group in self.groups:
            for block in list(group.hash_of):
                group.evict(block)
        self._empty += self._cached
        self._cached.clear()
