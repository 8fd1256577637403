"""The memory in which a peer's entries arrive, apart from the store's own.

NIXL cannot take a read back, so one that has failed may write later. Here that can only spoil another read's checksum.
"""

import asyncio
import mmap
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

_NUM_SLOTS = 8
_MIN_SLOT_BYTES = 16 << 20


class Staging:
    """Slots of equal size. Each takes one read at a time, of one entry or more."""

    def __init__(self, largest_entry_bytes: int) -> None:
        self.slot_bytes = max(_MIN_SLOT_BYTES, largest_entry_bytes)
        self.descriptor = os.memfd_create("dist-engine-staging")
        os.ftruncate(self.descriptor, _NUM_SLOTS * self.slot_bytes)
        self._view = memoryview(mmap.mmap(self.descriptor, 0))
        self._free_offsets: asyncio.Queue[int] = asyncio.Queue()
        for slot in range(_NUM_SLOTS):
            self._free_offsets.put_nowait(slot * self.slot_bytes)

    @asynccontextmanager
    async def slot(self) -> AsyncIterator[int]:
        """Wait for a free slot, and hold it. Yields its offset."""
        offset = await self._free_offsets.get()
        try:
            yield offset
        finally:
            self._free_offsets.put_nowait(offset)

    def entries(self, offset: int, entry_bytes: int, count: int) -> list[memoryview]:
        starts = range(offset, offset + count * entry_bytes, entry_bytes)
        return [self._view[start : start + entry_bytes] for start in starts]
