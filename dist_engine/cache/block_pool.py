"""Which blocks of each cache group are in use, and which hold a prefix that could be used again.

Groups take memory a slab at a time (see `CacheLayout`). A slab is busy while any of its blocks is in use. Once idle,
it keeps its cached blocks until it is the least recently used, and then goes to whichever group needs it.

A cached block is pending until a request has sampled finite logits from it, and committed from then on. Requests of
this replica may hit either kind. An overflow evicts only pending blocks.
"""

from array import array
from collections import OrderedDict
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from dist_engine.cache.keys import BlockRange
from dist_engine.cache.slab_queue import SlabQueue, counters
from dist_engine.parallel.layout import ceil_div
from dist_engine.step import CacheOperation, ZeroSlabs

_MIN_BULK_BLOCKS = 32  # fewer are quicker one by one
_BLOCKS_PER_RUN = 128


class _Stretch(NamedTuple):
    """Consecutive blocks of a request."""

    blocks: np.ndarray
    fills_slabs: bool  # they are all the blocks of some slabs, one slab after the other


class GroupBlocks:
    """The blocks of one cache group."""

    def __init__(self, per_slab: int, num_slabs: int) -> None:
        self.per_slab = per_slab
        num_blocks = (num_slabs + 1) * per_slab
        self.users = counters(num_blocks)  # how many requests hold each block
        # The prefix cache.
        self.block_of: dict[bytes, int] = {}
        self.key_of: dict[int, bytes] = {}
        self.is_cached = counters(num_blocks)  # whether a block has a key
        self.is_pending = counters(num_blocks)
        # Runs of cached blocks, by their last key, so that a history takes few lookups. A block is in one at most.
        self._runs: dict[bytes, array[int]] = {}
        self._run_of: dict[int, bytes] = {}
        # The unused blocks of its busy slabs: those that hold nothing, and the cached ones, least recently used first.
        self.blank: dict[int, None] = {}
        self.evictable: OrderedDict[int, None] = OrderedDict()
        self._evicted: list[bytes] | None = None
        self.offers: list[BlockRange] | None = None  # for KV events: its manager notes here what it publishes

    def take_evicted(self) -> list[bytes]:
        """Return the keys that have been evicted since the last call. None are noted before the first."""
        evicted = self._evicted or []
        self._evicted = []
        return evicted

    def stretches(self, blocks: np.ndarray) -> list[_Stretch]:
        """Split blocks, in order, into stretches that fill whole slabs and stretches that do not."""
        if self.per_slab == 1 or not len(blocks):
            return [_Stretch(blocks, fills_slabs=True)]
        starts = np.flatnonzero(np.diff(blocks // self.per_slab, prepend=-1))  # of each slab's blocks
        is_whole = np.diff(starts, append=len(blocks)) == self.per_slab
        changes = np.flatnonzero(np.diff(is_whole, prepend=not is_whole[0]))
        pieces = np.split(blocks, starts[changes[1:]])
        return list(map(_Stretch, pieces, is_whole[changes]))

    def slabs_filled_by(self, blocks: np.ndarray) -> np.ndarray:
        return blocks if self.per_slab == 1 else blocks[:: self.per_slab] // self.per_slab

    def blocks_in(self, slab: int) -> range:
        return range(slab * self.per_slab, (slab + 1) * self.per_slab)

    def cached_blocks(self, keys: Sequence[bytes], first: int, stop: int) -> "array[int]":
        """Return the blocks of `keys[first:stop]`, up to the first that is not cached."""
        blocks = array("i")
        for start in range(first, stop, _BLOCKS_PER_RUN):
            end = min(start + _BLOCKS_PER_RUN, stop)
            run = self._runs.get(keys[end - 1]) if end - start == _BLOCKS_PER_RUN else None
            blocks += run or self._look_up(keys[start:end])
            if first + len(blocks) < end:
                break
        return blocks

    def _look_up(self, keys: Sequence[bytes]) -> "array[int]":
        """Return the blocks of the leading keys that are cached, and remember them if they make a run."""
        blocks = [self.block_of[key] for key in takewhile(self.block_of.__contains__, keys)]
        run = array("i", blocks)
        if len(run) == _BLOCKS_PER_RUN:
            for overlapping in self._run_of.keys() & blocks:
                self._forget_run_of(overlapping)
            self._runs[keys[-1]] = run
            self._run_of.update(dict.fromkeys(blocks, keys[-1]))
        return run

    def _forget_run_of(self, block: int) -> None:
        self._runs.pop(self._run_of.pop(block), None)

    def caches_any(self, slab: int) -> bool:
        return any(self.is_cached[slab * self.per_slab : (slab + 1) * self.per_slab])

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
            self.is_cached[block] = True
            self.is_pending[block] = True

    def commit(self, blocks: Sequence[int]) -> None:
        if len(blocks) < _MIN_BULK_BLOCKS:
            for block in blocks:
                self.is_pending[block] = False
        else:
            np.asarray(self.is_pending).put(blocks, False)

    def evict(self, block: int) -> None:
        """Take a block out of the prefix cache."""
        if block in self.key_of:
            key = self.key_of.pop(block)
            del self.block_of[key]
            if self._evicted is not None:
                self._evicted.append(key)
            self.is_cached[block] = False
            self.is_pending[block] = False
        if block in self._run_of:
            self._forget_run_of(block)
        if block in self.evictable:
            del self.evictable[block]
            self.blank[block] = None


class BlockPool:
    """Deals slabs to the groups, and blocks to the requests.

    A long history has thousands of blocks, which each turn shares and releases. Those that fill whole slabs move in
    bulk, with the same result as one by one.
    """

    def __init__(self, num_slabs: int, blocks_per_slab: Sequence[int]) -> None:
        self.num_slabs = num_slabs
        self.groups = [GroupBlocks(count, num_slabs) for count in blocks_per_slab]
        self._num_touched = 0  # later slabs were never handed out; a small model's cache has millions
        self._owners: dict[int, GroupBlocks] = {}
        self._blocks_in_use = counters(num_slabs + 1)  # by slab
        self._num_busy = 0
        self._empty: list[int] = []  # idle, with nothing cached
        self._cached = SlabQueue(num_slabs)  # the other idle ones, least recently used first

    def add_group(self, blocks_per_slab: int) -> GroupBlocks:
        self.groups.append(GroupBlocks(blocks_per_slab, self.num_slabs))
        return self.groups[-1]

    @property
    def usage(self) -> float:
        return self._num_busy / self.num_slabs

    @property
    def num_idle_slabs(self) -> int:
        return self.num_slabs - self._num_busy

    @property
    def num_empty_slabs(self) -> int:
        """The idle slabs that hold nothing of the prefix cache."""
        return self.num_idle_slabs - len(self._cached)

    def has_room(self, counts: Sequence[int]) -> bool:
        """Whether each group can get so many more blocks."""
        return sum(map(GroupBlocks.slabs_needed, self.groups, counts)) <= self.num_slabs - self._num_busy

    def room_for(self, group: GroupBlocks) -> int:
        """Return how many more blocks one group can get."""
        return self.num_idle_slabs * group.per_slab + len(group.blank) + len(group.evictable)

    def allocate(self, counts: Sequence[int], operations: list[CacheOperation]) -> list[list[int]]:
        """Return so many blocks for each group, which must have room. Slabs that change group get zeroed."""
        if not any(counts):  # as in most steps of a request that verifies drafts
            return [[] for _ in counts]
        needed = list(map(GroupBlocks.slabs_needed, self.groups, counts))
        regrouped: list[int] = []
        allocated = []
        for index, group in enumerate(self.groups):
            if group.per_slab == 1:
                blocks = [self._claim_slab(group, regrouped) for _ in range(counts[index])]
                for block in blocks:
                    group.users[block] = 1
                    self._blocks_in_use[block] = 1
                self._num_busy += len(blocks)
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
            free_slabs = self.num_slabs - self._num_busy - reserved_slabs
            # Always claiming a slab would let a few long requests leave a block in each, and none for other groups.
            if free_slabs > len(group.evictable) // group.per_slab:
                self._set_busy(group, self._claim_slab(group, regrouped))
            else:
                group.evict(next(iter(group.evictable)))
        block, _ = group.blank.popitem()
        group.users[block] = 1
        self._blocks_in_use[block // group.per_slab] += 1
        return block

    def _claim_slab(self, group: GroupBlocks, regrouped: list[int]) -> int:
        """Give the group an idle slab with nothing cached, evicting the least recently used one if need be."""
        if self._empty:
            slab = self._empty.pop()
        elif self._num_touched < self.num_slabs:
            self._num_touched += 1
            slab = self._num_touched
        else:
            slab = self._cached.pop_oldest()
            owner = self._owners[slab]
            for block in owner.blocks_in(slab):
                owner.evict(block)
        if self._owners.get(slab, group) is not group:
            regrouped.append(slab)
        self._owners[slab] = group
        return slab

    def share(self, group: GroupBlocks, blocks: Sequence[int]) -> None:
        """Add a user to each of these cached blocks."""
        if len(blocks) < _MIN_BULK_BLOCKS:
            for block in blocks:
                group.users[block] += 1
                if group.users[block] == 1:
                    self._start_using(group, block)
            return
        indices = np.asarray(blocks, dtype=np.intp)
        users = np.asarray(group.users)
        num_users = users[indices]
        users[indices] = num_users + 1
        for stretch in group.stretches(indices[num_users == 0]):
            if stretch.fills_slabs:
                self._start_using_slabs(group, stretch.blocks)
            else:
                for block in stretch.blocks.tolist():
                    self._start_using(group, block)

    def _start_using(self, group: GroupBlocks, block: int) -> None:
        slab = block // group.per_slab
        if not self._blocks_in_use[slab]:
            self._cached.remove(slab)
            self._set_busy(group, slab)
        self._blocks_in_use[slab] += 1
        del group.evictable[block]

    def _start_using_slabs(self, group: GroupBlocks, blocks: np.ndarray) -> None:
        slabs = group.slabs_filled_by(blocks)
        self._cached.remove_many(slabs)
        np.asarray(self._blocks_in_use)[slabs] = group.per_slab
        self._num_busy += len(slabs)

    def release(self, group: GroupBlocks, blocks: Sequence[int]) -> None:
        """Take a user from each block. Those that come first are evicted first."""
        if len(blocks) < _MIN_BULK_BLOCKS:
            for block in blocks:
                group.users[block] -= 1
                if group.users[block] == 0:
                    self._stop_using(group, block)
            return
        indices = np.asarray(blocks, dtype=np.intp)
        users = np.asarray(group.users)
        num_users = users[indices] - 1
        users[indices] = num_users
        for stretch in group.stretches(indices[num_users == 0]):
            if stretch.fills_slabs:
                self._stop_using_slabs(group, stretch.blocks)
            else:
                for block in stretch.blocks.tolist():
                    self._stop_using(group, block)

    def _stop_using(self, group: GroupBlocks, block: int) -> None:
        slab = block // group.per_slab
        self._blocks_in_use[slab] -= 1
        if self._blocks_in_use[slab]:
            group.offer(block)
        else:
            self._set_idle(group, slab)

    def _stop_using_slabs(self, group: GroupBlocks, blocks: np.ndarray) -> None:
        slabs = group.slabs_filled_by(blocks)
        np.asarray(self._blocks_in_use)[slabs] = 0
        self._num_busy -= len(slabs)
        caches_any = np.asarray(group.is_cached)[blocks].reshape(-1, group.per_slab).any(axis=1)
        self._cached.extend(slabs[caches_any])
        self._empty += slabs[~caches_any].tolist()

    def _set_busy(self, group: GroupBlocks, slab: int) -> None:
        self._num_busy += 1
        for block in reversed(group.blocks_in(slab)):
            group.offer(block)

    def _set_idle(self, group: GroupBlocks, slab: int) -> None:
        self._num_busy -= 1
        if group.per_slab > 1:  # or it has no other block
            for block in group.blocks_in(slab):
                group.withdraw(block)
        if group.caches_any(slab):
            self._cached.append(slab)
        else:
            self._empty.append(slab)

    def evict(self, group: GroupBlocks, block: int) -> None:
        """Take a block out of the prefix cache."""
        group.evict(block)
        slab = block // group.per_slab
        if slab in self._cached and not group.caches_any(slab):
            self._cached.remove(slab)
            self._empty.append(slab)

    def evict_all(self) -> None:
        for group in self.groups:
            for block in list(group.key_of):
                group.evict(block)
        self._empty += self._cached.pop_all().tolist()
