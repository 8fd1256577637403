"""Writes committed blocks through to the store.

All that one step commits makes one save. The stores reserve room for it, the ranks copy, and then it becomes visible.
Its blocks are held from the start, so that none is reused before it has been copied.
"""

from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from dist_engine.cache.kv_cache import CopiedBlocks, KVCacheManager
from dist_engine.cache.manager import PageBlocks
from dist_engine.config.store import PAGE_TOKENS
from dist_engine.scheduler.request import RunningRequest
from dist_engine.step import CopiedEntries, StoreCopy
from dist_engine.store.client import CopiedRange, StoreClient
from dist_engine.store.messages import NO_OFFSET, Commit, Reserve, Reserved


@dataclass(slots=True, eq=False)
class _Save:
    """The first three lists are by cache group."""

    keys: list[list[bytes]]
    entries: list[PageBlocks]
    replaced: list[list[bytes]]
    holds: list[CopiedBlocks] = field(default_factory=list)
    is_done: bool = False
    callbacks: list[Callable[[], None]] = field(default_factory=list)  # for when it and all earlier ones are done


class Saver:
    def __init__(self, store: StoreClient, cache: KVCacheManager, num_groups: int) -> None:
        self._store = store
        self._cache = cache
        self._groups = range(num_groups)
        self._next: _Save | None = None  # gathers blocks until `flush`
        self._open: deque[_Save] = deque()
        self._open_keys: list[set[bytes]] = [set() for _ in self._groups]  # requests with one prefix all offer it
        self._ready_copies: list[StoreCopy] = []
        self.saved_entries: Counter[int] = Counter()  # by cache group
        self.num_failures = 0

    def offer(self, running: RunningRequest, has_finished: bool) -> None:
        """Add what a request has just committed to the next save."""
        if not (running.writes_prefix_cache and self._store.is_responsive):
            return
        offers = self._cache.unsaved(running, has_finished)
        last_page = max(offer.entries.pages[-1] if offer.entries.pages else -1 for offer in offers)
        if last_page < 0:
            return
        keys = running.request.page_keys.up_to(last_page + 1)
        save = self._next or self._new_save()
        held = []
        for group, offer in enumerate(offers):
            new = PageBlocks([], [])
            for page, block in zip(*offer.entries, strict=True):
                if keys[page] not in self._open_keys[group]:
                    self._open_keys[group].add(keys[page])
                    save.keys[group].append(keys[page])
                    new.pages.append(page)
                    new.blocks.append(block)
            save.entries[group].pages.extend(new.pages)
            save.entries[group].blocks.extend(new.blocks)
            save.replaced[group] += [keys[page] for page in offer.replaced_pages]
            held.append(new)
        save.holds.append(self._cache.start_save(running, held))
        if self._store.is_subscribed:
            first_page = min(offer.entries.pages[0] for offer in offers if offer.entries.pages)
            pages_per_block = self._cache.span // PAGE_TOKENS
            blocks = range(first_page // pages_per_block, last_page // pages_per_block + 1)
            copied = CopiedRange(running.keys, running.request.page_keys, blocks)
            save.callbacks.append(partial(self._store.note_copied, copied))

    def _new_save(self) -> _Save:
        self._next = _Save(
            keys=[[] for _ in self._groups],
            entries=[PageBlocks([], []) for _ in self._groups],
            replaced=[[] for _ in self._groups],
        )
        self._open.append(self._next)
        return self._next

    def flush(self) -> None:
        """Ask the stores for room for all that has been offered."""
        save = self._next
        if save:
            self._next = None
            number = self._store.next_number()
            self._store.ask(Reserve(number, save.keys, save.replaced), partial(self._on_reserved, save, number))

    def take_copies(self) -> list[StoreCopy]:
        """Return the copies for the next step."""
        copies = self._ready_copies
        self._ready_copies = []
        return copies

    def when_saved(self, callback: Callable[[], None]) -> None:
        """Call back once all that has been offered so far is visible, or has failed."""
        if self._open:
            self._open[-1].callbacks.append(callback)
        else:
            callback()

    def _on_reserved(self, save: _Save, number: int, answers: list[Reserved] | None) -> None:
        if answers is None:
            self._on_copied(save, number, has_succeeded=False)
            return
        entries = []
        for group, (pages, blocks) in enumerate(save.entries):
            offsets = [answer.offsets[group] for answer in answers]
            num_placed = max(map(_count_placed, offsets))
            self.saved_entries[group] += num_placed
            if num_placed:
                entries.append(CopiedEntries.of(group, pages, blocks, offsets))
        if entries:
            self._ready_copies.append(StoreCopy(number, to_store=True, entries=entries))
            self._store.await_copy(number, partial(self._on_copied, save, number))
        else:
            self._on_copied(save, number, has_succeeded=True)

    def _on_copied(self, save: _Save, number: int, has_succeeded: bool) -> None:
        for hold in save.holds:
            self._cache.end_copy(hold)
        if has_succeeded:
            self._store.ask(Commit(number), lambda _: self._end(save))
        else:
            self.num_failures += 1
            self._store.release(number)
            self._end(save)

    def _end(self, save: _Save) -> None:
        save.is_done = True
        for open_keys, keys in zip(self._open_keys, save.keys, strict=True):
            open_keys.difference_update(keys)
        while self._open and self._open[0].is_done:
            for callback in self._open.popleft().callbacks:
                callback()


def _count_placed(offsets: bytes) -> int:
    return int(np.count_nonzero(np.frombuffer(offsets, dtype=np.int64) != NO_OFFSET))
