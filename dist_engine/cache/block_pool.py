"""Which blocks of each cache group are in use, and which hold a prefix that could be used again.

Groups take memory a slab at a time (see `CacheLayout`). A slab is busy while any of its blocks is in use. Once idle,
it keeps its cached blocks until it is the least recently used, and then goes to whichever group needs it.

A cached block is pending until a request has sampled finite logits from it, and committed from then on. Requests of
this replica may hit either kind. An overflow evicts only pending blocks.
"""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from dist_engine.parallel.layout import ceil_div
from dist_engine.step import CacheOperation, ZeroSlabs


@dataclass(eq=False)
class GroupBlocks:
    """The blocks of one cache group."""

    per_slab: int
    users: Counter[int] = field(default_factory=Counter)  # how many requests hold each block that is in use
    # The prefix cache.
    block_of: dict[bytes, int] = field(default_factory=dict)
    key_of: dict[int, bytes] = field(default_factory=dict)
    pending: set[int] = field(default_factory=set)
    # The unused blocks of its busy slabs: those that hold nothing, and the cached ones, least recently used first.
    blank: dict[int, None] = field(default_factory=dict)
    evictable: OrderedDict[int, None] = field(default_factory=OrderedDict)

    def blocks_in(self, slab: int) -> range:
        return range(slab * self.per_slab, (slab + 1) * self.per_slab)

    def caches_any(self, slab: int) -> bool:
        return not self.key_of.keys().isdisjoint(self.blocks_in(slab))

    def slabs_needed(self, num_blocks: int) -> int:
        """Return how many more slabs the group needs for so many more blocks."""
        missing = num_blocks - len(self.blank) - len(self.evictable)
        return ceil_div(missing, self.per_slab) if missing > 0 else 0

    def offer(self, block: int) -> None:
        """Make an unused block of a busy slab available."""
        if block in self.key_of:
            self.evictable[block] = None
        else:
            self.blank[block] = None

    def withdraw(self, block: int) -> None:
        self.blank.pop(block, None)
        self.evictable.pop(block, None)

    def publish(self, block: int, key: bytes) -> None:
        """Put a block into the prefix cache as pending, unless another has that key."""
        if key not in self.block_of:
            self.block_of[key] = block
            self.key_of[block] = key
            self.pending.add(block)

    def commit(self, blocks: Iterable[int]) -> None:
        self.pending.difference_update(blocks)

    def evict(self, block: int) -> None:
        """Take a block out of the prefix cache."""
        if block in self.key_of:
            del self.block_of[self.key_of.pop(block)]
            self.pending.discard(block)
        if block in self.evictable:
            del self.evictable[block]
            self.blank[block] = None


class BlockPool:
    """Deals slabs to the groups, and blocks to the requests.

    A long prompt has thousands of blocks. So where a slab is one block, as with a single group, they move in bulk.
    """

    def __init__(self, num_slabs: int, blocks_per_slab: Sequence[int]) -> None:
        self.num_slabs = num_slabs
        self.groups = [GroupBlocks(count) for count in blocks_per_slab]
        self._num_touched = 0  # later slabs were never handed out; a small model's cache has millions
        self._owners: dict[int, GroupBlocks] = {}
        self._busy: dict[int, int] = {}  # how many of a slab's blocks are in use
        self._empty: list[int] = []  # idle, with nothing cached
        self._cached: OrderedDict[int, None] = OrderedDict()  # the other idle ones, least recently used first

    @property
    def usage(self) -> float:
        return len(self._busy) / self.num_slabs

    def has_room(self, counts: Sequence[int]) -> bool:
        """Whether each group can get so many more blocks."""
        return sum(map(GroupBlocks.slabs_needed, self.groups, counts)) <= self.num_slabs - len(self._busy)

    def allocate(self, counts: Sequence[int], operations: list[CacheOperation]) -> list[list[int]]:
        """Return so many blocks for each group, which must have room. Slabs that change group get zeroed."""
        needed = list(map(GroupBlocks.slabs_needed, self.groups, counts))
        regrouped: list[int] = []
        allocated = []
        for index, group in enumerate(self.groups):
            if group.per_slab == 1:
                blocks = [self._claim_slab(group, regrouped) for _ in range(counts[index])]
                for block in blocks:
                    group.users[block] = 1
                    self._busy[block] = 1
            else:
                reserved_slabs = sum(needed[index + 1 :])
                blocks = [self._take_block(group, reserved_slabs, regrouped) for _ in range(counts[index])]
            allocated.append(blocks)
        if regrouped:
            operations.append(ZeroSlabs(regrouped))
        return allocated

    def _take_block(self, group: GroupBlocks, reserved_slabs: int, regrouped: list[int]) -> int:
        """Return a blank block, or else one of a new slab, or else the group's least recently used."""
        if not group.blank:
            free_slabs = self.num_slabs - len(self._busy) - reserved_slabs
            # Always claiming a slab would let a few long requests leave a block in each, and none for other groups.
            if free_slabs > len(group.evictable) // group.per_slab:
                self._set_busy(group, self._claim_slab(group, regrouped))
            else:
                group.evict(next(iter(group.evictable)))
        block, _ = group.blank.popitem()
        group.users[block] = 1
        self._busy[block // group.per_slab] += 1
        return block

    def _claim_slab(self, group: GroupBlocks, regrouped: list[int]) -> int:
        """Give the group an idle slab with nothing cached, evicting the least recently used one if need be."""
        if self._empty:
            slab = self._empty.pop()
        elif self._num_touched < self.num_slabs:
            self._num_touched += 1
            slab = self._num_touched
        else:
            slab, _ = self._cached.popitem(last=False)
            owner = self._owners[slab]
            for block in owner.blocks_in(slab):
                owner.evict(block)
        if self._owners.get(slab, group) is not group:
            regrouped.append(slab)
        self._owners[slab] = group
        return slab

    def share(self, group: GroupBlocks, blocks: Sequence[int]) -> None:
        """Add a user to each of these cached blocks."""
        unused = [block for block in blocks if block not in group.users]
        group.users.update(blocks)
        if group.per_slab == 1:
            for slab in unused:
                del self._cached[slab]
            self._busy.update(dict.fromkeys(unused, 1))
            return
        for slab, num_blocks in Counter([block // group.per_slab for block in unused]).items():
            if slab not in self._busy:
                del self._cached[slab]
                self._set_busy(group, slab)
            self._busy[slab] += num_blocks
        for block in unused:
            del group.evictable[block]

    def release(self, group: GroupBlocks, blocks: Iterable[int]) -> None:
        """Take a user from each block. Those that come first are evicted first."""
        users = group.users
        unused = []
        for block in blocks:
            if users[block] > 1:
                users[block] -= 1
            else:
                users.pop(block)
                unused.append(block)
        if group.per_slab == 1:
            for slab in unused:
                del self._busy[slab]
                if slab in group.key_of:
                    self._cached[slab] = None
                else:
                    self._empty.append(slab)
            return
        for block in unused:
            slab = block // group.per_slab
            group.offer(block)
            self._busy[slab] -= 1
            if not self._busy[slab]:
                self._set_idle(group, slab)

    def _set_busy(self, group: GroupBlocks, slab: int) -> None:
        self._busy[slab] = 0
        for block in reversed(group.blocks_in(slab)):
            group.offer(block)

    def _set_idle(self, group: GroupBlocks, slab: int) -> None:
        del self._busy[slab]
        for block in group.blocks_in(slab):
            group.withdraw(block)
        if group.caches_any(slab):
            self._cached[slab] = None
        else:
            self._empty.append(slab)

    def evict(self, group: GroupBlocks, block: int) -> None:
        """Take a block out of the prefix cache."""
        group.evict(block)
        slab = block // group.per_slab
        if slab in self._cached and not group.caches_any(slab):
            del self._cached[slab]
            self._empty.append(slab)

    def evict_all(self) -> None:
        for group in self.groups:
            for block in list(group.key_of):
                group.evict(block)
        self._empty += self._cached
        self._cached.clear()
