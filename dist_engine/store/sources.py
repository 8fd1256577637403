"""The tiers that lie behind a host's memory, and how they fill it."""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import ExitStack

import numpy as np
import xxhash

from dist_engine.config.store import PAGE_TOKENS, Tier
from dist_engine.errors import quote
from dist_engine.store.entries import longest_hit, needed_pages
from dist_engine.store.memory import Held, StoreMemory, Table

log = logging.getLogger("dist_engine")

CHECKSUM_BYTES = 16
# A GPU computes at least so many tokens a second, so a slower source is not worth waiting for.
_MIN_TOKENS_PER_SECOND = 5000


def checksum(form_digest: bytes, key: bytes, entry: memoryview) -> bytes:
    """It covers the entry's name too, so that a sound entry cannot pass for another."""
    running = xxhash.xxh3_128(form_digest + key)
    running.update(entry)
    return running.digest()


class Source(ABC):
    """Has entries that the memory may lack. Any error that it raises is a miss."""

    tier: Tier
    startup_seconds: float  # what a read may take, beside the time for its tokens
    due_hit = 0  # in pages. A fill that leaves a shorter hit has failed.

    @abstractmethod
    async def has(self, tables: Sequence[Table], keys: list[bytes]) -> list[np.ndarray]:
        """Return, for each cache group, which of a request's pages it can read."""

    @abstractmethod
    async def read(self, reserved: Held) -> list[bool]:
        """Fill reserved entries. Return, once nothing writes to them any more, which have passed their checksums."""

    def allowed_seconds(self, num_pages: int) -> float:
        return self.startup_seconds + num_pages * PAGE_TOKENS / _MIN_TOKENS_PER_SECOND


async def fill(memory: StoreMemory, source: Source, tables: Sequence[Table], keys: list[bytes]) -> bool:
    """Bring into memory what lengthens a request's hit. Returns whether every read succeeded."""
    try:
        return await _fill(memory, source, tables, keys)
    except Exception as error:
        log.warning("The store could not read from its %s tier: %s", source.tier, quote(error))
        return False


async def _fill(memory: StoreMemory, source: Source, tables: Sequence[Table], keys: list[bytes]) -> bool:
    num_clears = memory.num_clears
    in_source = await source.has(tables, keys)
    in_memory = [table.has(keys) for table in tables]
    hit = longest_hit([table.form for table in tables], list(map(np.logical_or, in_memory, in_source)))
    with ExitStack() as holds:
        missing = []
        for table, has_page in zip(tables, in_memory, strict=True):
            pages = needed_pages(table.form, hit)
            holds.callback(table.pin(keys[pages.start : pages.stop]).release)  # or the reads could evict them
            missing.append([keys[page] for page in pages if not has_page[page]])
        reserved = [table.reserve(its_keys) for table, its_keys in zip(tables, missing, strict=True) if its_keys]
        for held in reserved:
            holds.callback(held.release)
        # All reads must have ended before any block is released, also when one raises.
        results = await asyncio.gather(*map(source.read, reserved), return_exceptions=True)
        is_sound = True
        for held, is_read in zip(reserved, results, strict=True):
            if isinstance(is_read, BaseException):
                raise is_read
            if memory.num_clears == num_clears:
                held.publish(is_read)
            is_sound &= all(is_read)
    return is_sound
