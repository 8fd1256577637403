"""A host's memory tier: the entries, and the index that finds, pins and evicts them.

The index is a `BlockPool`, as on the GPU. Each form of entry is one of its groups, and a block holds one entry.
"""

import mmap
import os
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dist_engine.cache.block_pool import BlockPool
from dist_engine.cache.layout import fit_slab
from dist_engine.protocol import TierUsage
from dist_engine.store.entries import EntryForm

# A host with part of a replica has entries of any size, which waste less of a larger slab.
_SLAB_MULTIPLE_FOR_PARTS = 8
_MAX_ENTRIES_PER_SLAB = 4096


def slab_bytes_for(whole_forms: Sequence[EntryForm], is_whole: bool) -> int:
    sizes = [form.entry_bytes for form in whole_forms]
    slab_bytes = max(size * count for size, count in zip(sizes, fit_slab(sizes), strict=True))
    return slab_bytes if is_whole else slab_bytes * _SLAB_MULTIPLE_FOR_PARTS


class Table:
    """The entries of one form. A block that is held is never evicted."""

    def __init__(self, form: EntryForm, pool: BlockPool, slab_bytes: int, memory: memoryview) -> None:
        self.form = form
        self.digest = form.digest
        self.entry_bytes = form.entry_bytes
        self._pool = pool
        self._slab_bytes = slab_bytes
        self._memory = memory
        self._group = len(pool.groups)
        self.blocks = pool.add_group(min(slab_bytes // self.entry_bytes, _MAX_ENTRIES_PER_SLAB))
        self._open_block: list[int] = []

    def has(self, keys: Sequence[bytes]) -> np.ndarray:
        return np.fromiter(map(self.blocks.block_of.__contains__, keys), dtype=bool, count=len(keys))

    def pin(self, keys: Sequence[bytes]) -> "Held":
        """Hold those of these entries that are in memory."""
        block_of = self.blocks.block_of
        present = [key for key in keys if key in block_of]
        blocks = [block_of[key] for key in present]
        self._pool.share(self.blocks, blocks)
        return Held(self, present, blocks)

    def reserve(self, keys: Sequence[bytes]) -> "Held":
        """Hold blank blocks for as many of these entries as find room, the first ones first."""
        counts = [0] * len(self._pool.groups)
        counts[self._group] = min(len(keys), self._pool.room_for(self.blocks))
        blocks = self._pool.allocate(counts, operations=[])[self._group]
        if blocks and self.blocks.per_slab > 1:
            # The pool hands out no more of a slab that has gone idle, so single pages would each take a slab.
            self._pool.share(self.blocks, blocks[-1:])
            self._pool.release(self.blocks, self._open_block)
            self._open_block = blocks[-1:]
        return Held(self, list(keys[: len(blocks)]), blocks)

    def release(self, blocks: Sequence[int]) -> None:
        self._pool.release(self.blocks, blocks[::-1])  # so that a prefix's tail is evicted before its head

    def drop(self, keys: Sequence[bytes]) -> None:
        for key in keys:
            if key in self.blocks.block_of:
                self._pool.evict(self.blocks, self.blocks.block_of[key])

    def offsets(self, blocks: Sequence[int]) -> np.ndarray:
        slabs, places = np.divmod(np.array(blocks, dtype=np.int64), self.blocks.per_slab)
        return (slabs - 1) * self._slab_bytes + places * self.entry_bytes  # the pool never hands out slab 0

    def views(self, blocks: Sequence[int]) -> list[memoryview]:
        return [self._memory[offset : offset + self.entry_bytes] for offset in self.offsets(blocks).tolist()]


class Held(NamedTuple):
    """Entries that are pinned, or blocks that are reserved for them."""

    table: Table
    keys: list[bytes]
    blocks: list[int]

    @property
    def offsets(self) -> np.ndarray:
        return self.table.offsets(self.blocks)

    @property
    def views(self) -> list[memoryview]:
        return self.table.views(self.blocks)

    def publish(self, is_written: Sequence[bool] | None = None) -> None:
        """Let the reserved entries be hit: all, or those that were written."""
        for index, (key, block) in enumerate(zip(self.keys, self.blocks, strict=True)):
            if is_written is None or is_written[index]:
                self.table.blocks.publish(block, key)

    def release(self) -> None:
        self.table.release(self.blocks)


class StoreMemory:
    """The memory has no name, so no other user can open it, and it is freed when its last process ends."""

    def __init__(self, memory_bytes: int, slab_bytes: int) -> None:
        self._slab_bytes = slab_bytes
        self._pool = BlockPool(memory_bytes // slab_bytes, blocks_per_slab=[])
        self.size = self._pool.num_slabs * slab_bytes
        self.descriptor = os.memfd_create("dist-engine-store")
        os.ftruncate(self.descriptor, self.size)
        self.view = memoryview(mmap.mmap(self.descriptor, self.size))
        self.tables: dict[bytes, Table] = {}  # by their forms' digests
        self.num_clears = 0  # what was reserved before a clear is never published

    def table(self, form: EntryForm) -> Table:
        if form.digest not in self.tables:
            self.tables[form.digest] = Table(form, self._pool, self._slab_bytes, self.view)
        return self.tables[form.digest]

    def clear(self) -> None:
        self.num_clears += 1
        self._pool.evict_all()

    @property
    def usage(self) -> TierUsage:
        used_bytes = sum(len(table.blocks.block_of) * table.entry_bytes for table in self.tables.values())
        return TierUsage(used_bytes, self.size)
