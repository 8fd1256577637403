"""A prefill server's stores, as a source for one request on a decode server."""

import asyncio
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass

import numpy as np

from dist_engine.cache.retention import State
from dist_engine.config.store import PAGE_TOKENS
from dist_engine.console import log
from dist_engine.store.entries import EntryForm, longest_hit, needed_pages
from dist_engine.store.memory import Held, Table
from dist_engine.store.peer.messages import Borrow, Find, Found, Lent, ShardAddress
from dist_engine.store.peer.nixl_process import NixlProcess, TransferFailed
from dist_engine.store.peer.overlap import choose_shards, copy_overlap
from dist_engine.store.peer.side_channels import SideChannels
from dist_engine.store.peer.staging import Staging
from dist_engine.store.sources import Source, checksum

_MAX_BATCH_ENTRIES = 1024
# So that one batch travels while others get their checksums, on either side.
_BATCHES_AT_ONCE = 4


@dataclass(frozen=True)
class Fetcher:
    """What all of a store's reads from peers share. `threads` copy and check the entries."""

    channels: SideChannels
    nixl: NixlProcess
    staging: Staging
    threads: Executor


@dataclass(frozen=True)
class _Shard:
    """One cache group's entries on one of the peer's hosts."""

    address: ShardAddress
    form: EntryForm


class PeerSource(Source):
    """`stores` come from a ticket that has been verified. The keys are this server's own, whatever the ticket says."""

    tier = "peer"
    startup_seconds = 5.0

    def __init__(self, fetcher: Fetcher, stores: list[str]) -> None:
        self._fetcher = fetcher
        self._addresses = [ShardAddress.parse(store) for store in stores]
        self._shards: list[list[_Shard]] = []  # those to read, by cache group
        self._page_of: dict[bytes, int] = {}
        self._has_failed = False

    async def has(self, tables: Sequence[Table], keys: list[bytes]) -> list[np.ndarray]:
        self._page_of = {key: page for page, key in enumerate(keys)}
        answers = await asyncio.gather(*(self._find(address, keys) for address in self._addresses))
        if any(len(found.forms) != len(tables) for found in answers):
            raise TransferFailed("it caches another model")
        present = []
        for group, table in enumerate(tables):
            forms = [found.forms[group] for found in answers]
            chosen = choose_shards(table.form, forms)
            self._shards.append([_Shard(self._addresses[index], forms[index]) for index in chosen])
            has_page = np.ones(len(keys), dtype=bool)
            for index in chosen:
                has_page &= np.frombuffer(answers[index].present[group], dtype=bool)
            present.append(has_page)
        self.due_hit = _due_hit(tables, keys, present, answers[0].forms)
        return present

    async def _find(self, address: ShardAddress, keys: list[bytes]) -> Found:
        return await self._fetcher.channels.to(address.endpoint).ask(Find(address.shard, keys), Found)

    async def read(self, reserved: Held) -> list[bool]:
        shards = self._shards[reserved.table.form.group]
        is_read = [False] * len(reserved.keys)
        batches = self._batches(shards, len(reserved.keys))

        async def read_batches() -> None:
            for places in batches:
                batch = Held(reserved.table, reserved.keys[places], reserved.blocks[places])
                is_read[places] = [await self._try_batch(shards, batch)] * len(batch.keys)

        await asyncio.gather(*(read_batches() for _ in range(_BATCHES_AT_ONCE)))
        return is_read

    def _batches(self, shards: list[_Shard], num_entries: int) -> Iterator[slice]:
        """Yield runs of entries that fit a slot of the staging area."""
        entry_bytes = max((shard.form.entry_bytes for shard in shards), default=1)
        size = min(self._fetcher.staging.slot_bytes // entry_bytes, _MAX_BATCH_ENTRIES)
        for start in range(0, num_entries, size):
            yield slice(start, start + size)

    async def _try_batch(self, shards: list[_Shard], batch: Held) -> bool:
        """Return whether the batch has been filled. It never raises, since other batches may be writing."""
        async with self._fetcher.staging.slot() as offset:
            for shard in shards:
                if self._has_failed:
                    return False
                try:
                    await self._fetch(shard, batch, offset)
                except Exception as error:
                    if not self._has_failed:
                        log.warning("The store could not read from its peer at %s: %s", shard.address.endpoint, error)
                    self._has_failed = True
                    return False
        return True

    async def _fetch(self, shard: _Shard, batch: Held, staging_offset: int) -> None:
        """Fill in what one shard has of a batch's entries."""
        fetcher = self._fetcher
        entry_bytes = shard.form.entry_bytes
        channel = fetcher.channels.to(shard.address.endpoint)
        lent = await channel.ask(Borrow(shard.address.shard, shard.form.group, batch.keys), Lent)
        try:
            addresses = [lent.agent.base_address + offset for offset in lent.offsets]
            await fetcher.nixl.read(lent.agent.metadata, addresses, entry_bytes, staging_offset)
        finally:
            await channel.give_back(lent.loan)
        arrived = fetcher.staging.entries(staging_offset, entry_bytes, len(batch.keys))
        loop = asyncio.get_running_loop()
        await loop.run_in_executor(fetcher.threads, self._copy_and_check, shard.form, arrived, lent.checksums, batch)

    def _copy_and_check(self, form: EntryForm, arrived: list[memoryview], checksums: list[bytes], batch: Held) -> None:
        """Each check follows its copy, so that it also sees what a late read wrote to the slot during the copy."""
        digest = form.digest
        for key, source, target, expected in zip(batch.keys, arrived, batch.views, checksums, strict=True):
            copy_overlap(source, form, target, batch.table.form, self._page_of[key])
            if checksum(digest, key, source) != expected:
                raise TransferFailed("an entry does not match its checksum")


def _due_hit(tables: Sequence[Table], keys: list[bytes], present: list[np.ndarray], theirs: list[EntryForm]) -> int:
    """Return the hit that a peer which has just computed the prompt should give, in pages.

    It keeps only its whole blocks, which may be larger than this server's. It chooses where to keep a recurrent state.
    """
    spans = [part.tokens.span for form in theirs for part in form.parts]
    pages_per_block = max([PAGE_TOKENS, *spans]) // PAGE_TOKENS
    whole_blocks = len(keys) // pages_per_block * pages_per_block
    forms = [table.form for table in tables]
    reachable = [has_page | table.has(keys) for table, has_page in zip(tables, present, strict=True)]
    for form, has_page in zip(forms, reachable, strict=True):
        is_state = isinstance(form.retention, State)
        if not is_state and not has_page[needed_pages(form, whole_blocks)].all():
            return whole_blocks
    return longest_hit(forms, reachable)
