"""A host's tiers together: what its replicas' sessions share."""

import asyncio
from collections import defaultdict
from collections.abc import Coroutine, Sequence
from typing import Any, Literal, TypeVar

import numpy as np

from dist_engine.config.store import Tier
from dist_engine.protocol import TierUsage
from dist_engine.store.disk import DiskTier
from dist_engine.store.entries import longest_hit
from dist_engine.store.files import FileName
from dist_engine.store.memory import StoreMemory, Table
from dist_engine.store.messages import Changed, StoreSetup
from dist_engine.store.peer.transfers import Transfers
from dist_engine.store.sources import Source, fill

T = TypeVar("T")
_Change = tuple[Tier, Literal["added", "removed"], bytes]  # with the digest of the entries' form


def hit_in_memory(tables: Sequence[Table], keys: list[bytes]) -> int:
    return longest_hit([table.form for table in tables], [table.has(keys) for table in tables])


class Tiers:
    def __init__(self, setup: StoreSetup) -> None:
        self.memory = StoreMemory(setup.memory_bytes, setup.slab_bytes)
        self.disk: DiskTier | None = None
        self.transfers: Transfers | None = None  # once they have started
        self._tasks: set[asyncio.Task[Any]] = set()  # the event loop holds its tasks only weakly
        self._fills: dict[tuple[Tier, bytes, bytes], asyncio.Task[bool]] = {}  # by the first page that they lack
        self._late_disk_reads: set[asyncio.Task[bool]] = set()
        self._disk_changes: list[tuple[Literal["added", "removed"], FileName]] = []
        if setup.disk_folder:
            self.disk = DiskTier(setup.disk_folder, setup.disk_bytes, self._on_disk_change)
            self.spawn(self.disk.run())

    def spawn(self, coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    @property
    def usage(self) -> dict[Tier, TierUsage]:
        usage: dict[Tier, TierUsage] = {"cpu": self.memory.usage}
        if self.disk:
            usage["disk"] = self.disk.usage
        return usage

    def clear(self) -> None:
        self.memory.clear()
        if self.disk:
            self.disk.clear()

    # Filling the memory.

    def disk_may_add(self, tables: Sequence[Table], keys: list[bytes], hit: int) -> bool:
        """Whether to try the disk for a longer hit. While a read is overdue, later ones would only queue behind it."""
        if self.disk is None or self._late_disk_reads or hit == len(keys):
            return False
        if not self.disk.is_scanned.is_set():
            return True
        present = [np.logical_or(table.has(keys), self.disk.contains(table, keys)) for table in tables]
        return longest_hit([table.form for table in tables], present) > hit

    async def fill(self, source: Source, tables: Sequence[Table], keys: list[bytes], hit: int, seconds: float) -> bool:
        """Lengthen a hit from a source. Returns whether that was done in time, and without a failure.

        A read that is late goes on, and serves later requests.
        """
        deadline = asyncio.get_running_loop().time() + seconds
        first_lacking = (source.tier, tables[0].digest, keys[hit])
        while first_lacking in self._fills:  # requests with one prefix must not each read it
            if not await _ends_by(self._fills[first_lacking], deadline):
                return False
            hit = hit_in_memory(tables, keys)  # beyond that prefix, they need not wait for each other
            if hit == len(keys):
                return True
            first_lacking = (source.tier, tables[0].digest, keys[hit])
        task = self.spawn(fill(self.memory, source, tables, keys))
        self._fills[first_lacking] = task
        task.add_done_callback(lambda _: self._fills.pop(first_lacking))
        if await _ends_by(task, deadline):
            return task.result()
        if source is self.disk:
            self._late_disk_reads.add(task)
            task.add_done_callback(self._late_disk_reads.discard)
        return False

    # What has changed, for the leaders that publish KV events.

    def _on_disk_change(self, change: Literal["added", "removed"], name: FileName) -> None:
        self._disk_changes.append((change, name))

    def take_changes(self) -> list[tuple[bytes, Changed]]:
        """Return the changes since the last call, each with the digest of its entries' form."""
        keys: defaultdict[_Change, list[bytes]] = defaultdict(list)
        last_changes = {name: change for change, name in self._disk_changes}
        self._disk_changes.clear()
        for name, change in last_changes.items():
            keys["disk", change, name.form_digest].append(name.key)
        # These come last, since a block that has reached the disk is announced by the hash that it has in memory.
        for digest, table in self.memory.tables.items():
            evicted = table.blocks.take_evicted()
            keys["cpu", "removed", digest] = [key for key in evicted if key not in table.blocks.block_of]
        return [
            (digest, Changed(tier, change, self.memory.tables[digest].form.group, changed))
            for (tier, change, digest), changed in keys.items()
            if changed and digest in self.memory.tables
        ]


async def _ends_by(task: asyncio.Task[bool], deadline: float) -> bool:
    await asyncio.wait([task], timeout=deadline - asyncio.get_running_loop().time())
    return task.done()
