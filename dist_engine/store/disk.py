"""The disk tier: writes committed entries behind the memory, reads them back, and keeps to its size.

Only threads touch the disk. So one that is full, slow or damaged holds up nothing but its own reads and writes.
"""

import asyncio
import logging
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Literal, NamedTuple

import numpy as np

from dist_engine.parallel.layout import split_evenly
from dist_engine.protocol import TierUsage
from dist_engine.store.files import EntryFiles, FileName, bytes_on_disk
from dist_engine.store.memory import Held, Table
from dist_engine.store.sources import Source

log = logging.getLogger("dist_engine")

_READ_THREADS = 8
_WRITE_THREADS = 4
# Only so much of the memory is pinned for writing at a time.
_WRITE_BATCH_BYTES = 64 << 20
# Beyond this, the oldest entries are not written. The memory has evicted them by then.
_MAX_QUEUED_BATCHES = 1 << 16

OnChange = Callable[[Literal["added", "removed"], FileName], None]


class _Batch(NamedTuple):
    table: Table
    keys: list[bytes]


class DiskTier(Source):
    tier = "disk"
    startup_seconds = 1.0

    def __init__(self, root: str, max_bytes: int, on_change: OnChange) -> None:
        self._files = EntryFiles(root)
        self._max_bytes = max_bytes
        self._on_change = on_change
        self._sizes: OrderedDict[FileName, int] = OrderedDict()  # the least recently used first
        self._used_bytes = 0
        self._readers = ThreadPoolExecutor(_READ_THREADS)
        self._writers = ThreadPoolExecutor(_WRITE_THREADS)
        self._to_write: deque[_Batch] = deque(maxlen=_MAX_QUEUED_BATCHES)
        self._to_delete: list[FileName] = []
        self._num_clears = 0
        self._has_warned = False
        self.is_scanned = asyncio.Event()
        self.is_idle = asyncio.Event()
        self._has_work = asyncio.Event()

    @property
    def usage(self) -> TierUsage:
        return TierUsage(self._used_bytes, self._max_bytes)

    # Reading.

    def contains(self, table: Table, keys: Sequence[bytes]) -> np.ndarray:
        return np.array([(table.digest, key) in self._sizes for key in keys], dtype=bool)

    async def has(self, tables: Sequence[Table], keys: list[bytes]) -> list[np.ndarray]:
        await self.is_scanned.wait()
        return [self.contains(table, keys) for table in tables]

    async def read(self, reserved: Held) -> list[bool]:
        is_sound = await _on_threads(self._readers, _READ_THREADS, self._files.read, reserved)
        self.drop(reserved.table, [key for key, sound in zip(reserved.keys, is_sound, strict=True) if not sound])
        return is_sound

    def touch(self, held: Held) -> None:
        """Count entries as just used. A prefix's tail is then evicted before its head."""
        for key in reversed(held.keys):
            name = FileName(held.table.digest, key)
            if name in self._sizes:
                self._sizes.move_to_end(name)

    # Writing and deleting.

    def write_later(self, held: Held) -> None:
        batch_size = max(_WRITE_BATCH_BYTES // held.table.entry_bytes, 1)
        for start in range(0, len(held.keys), batch_size):
            self._to_write.append(_Batch(held.table, held.keys[start : start + batch_size]))
        self._wake()

    def drop(self, table: Table, keys: Iterable[bytes]) -> None:
        for key in keys:
            if (table.digest, key) in self._sizes:
                self._forget(FileName(table.digest, key))

    def clear(self) -> None:
        self._num_clears += 1
        self._to_write.clear()
        for name in list(self._sizes):
            self._forget(name)

    def _forget(self, name: FileName) -> None:
        self._used_bytes -= self._sizes.pop(name)
        self._to_delete.append(name)
        self._on_change("removed", name)
        self._wake()

    def _shrink_to(self, max_bytes: int) -> None:
        while self._sizes and self._used_bytes > max_bytes:
            self._forget(next(iter(self._sizes)))

    def _wake(self) -> None:
        self.is_idle.clear()
        self._has_work.set()

    async def run(self) -> None:
        """Find the files of earlier runs, and then write and delete for ever."""
        self._sizes.update(await asyncio.to_thread(self._files.scan))
        self._used_bytes = sum(self._sizes.values())
        self._shrink_to(0 if self._num_clears else self._max_bytes)
        self.is_scanned.set()
        while True:
            self._has_work.clear()
            while self._to_write or self._to_delete:
                await self._delete_forgotten()
                if self._to_write:
                    await self._write(self._to_write.popleft())
            self.is_idle.set()
            await self._has_work.wait()

    async def _delete_forgotten(self) -> None:
        names = self._to_delete
        self._to_delete = []
        if names:
            await asyncio.to_thread(self._files.delete, names)

    async def _write(self, batch: _Batch) -> None:
        """Write those of the entries that the memory still has, and that the disk lacks."""
        table = batch.table
        file_bytes = bytes_on_disk(table.entry_bytes)
        new_keys = [key for key in dict.fromkeys(batch.keys) if (table.digest, key) not in self._sizes]
        held = table.pin(new_keys[: self._max_bytes // file_bytes])
        num_clears = self._num_clears
        self._shrink_to(self._max_bytes - len(held.keys) * file_bytes)
        await self._delete_forgotten()
        is_written = await _on_threads(self._writers, _WRITE_THREADS, self._files.write, held)
        held.release()
        for key, written in reversed(list(zip(held.keys, is_written, strict=True))):
            name = FileName(table.digest, key)
            if written and self._num_clears != num_clears:
                self._to_delete.append(name)
            elif written:
                self._sizes[name] = file_bytes
                self._used_bytes += file_bytes
                self._on_change("added", name)
        if not all(is_written):
            self._on_failed_writes(is_written.count(False) * file_bytes)

    def _on_failed_writes(self, num_bytes: int) -> None:
        """Make room for the next ones, since a full disk would otherwise keep its oldest entries for good."""
        self._shrink_to(self._used_bytes - num_bytes)
        if not self._has_warned:
            self._has_warned = True
            log.warning("The store cannot write to %s, which may be full. That costs only hits", self._files.folder)


async def _on_threads(
    pool: ThreadPoolExecutor, num_threads: int, action: Callable[[FileName, memoryview], bool], held: Held
) -> list[bool]:
    """Read or write each of the entries, in one share for each thread."""
    names = [FileName(held.table.digest, key) for key in held.keys]
    views = held.views

    def run(share: range) -> list[bool]:
        return [action(names[index], views[index]) for index in share]

    loop = asyncio.get_running_loop()
    shares = [share for share in split_evenly(len(names), num_threads) if share]
    results = await asyncio.gather(*(loop.run_in_executor(pool, run, share) for share in shares))
    return [result for share in results for result in share]
