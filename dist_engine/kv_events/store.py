"""Follows what a replica has saved to its hosts' stores or loaded from them: the media CPU and STORAGE.

A store knows keys, and an event needs tokens. So after each save or load, the leader asks the stores where those pages
are, and announces them while it has the request's tokens. The stores report all later changes by themselves.

A block is in a tier if every host has all of its pages there, for every group of its track.
"""

from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from itertools import compress, product
from typing import NamedTuple

import numpy as np

from dist_engine.cache.keys import BlockRange
from dist_engine.cache.layout import CacheLayout
from dist_engine.cache.retention import State
from dist_engine.config.store import PAGE_TOKENS
from dist_engine.kv_events.announcer import Announcer
from dist_engine.kv_events.tracks import Track
from dist_engine.kv_events.wire import Medium
from dist_engine.protocol import Tier
from dist_engine.store.client import CopiedRange, StoreClient
from dist_engine.store.messages import Changed, Locate, Located

_MEDIA: dict[Tier, Medium] = {"cpu": "CPU", "disk": "STORAGE"}


class _Entry(NamedTuple):
    host: int
    group: int
    page: bytes


@dataclass(slots=True)
class _SpillingBlock:
    """A block in memory that the disks are yet to get."""

    pages: list[bytes]
    entries: list[_Entry]
    missing: set[_Entry]  # a disk can also drop one of the others, to make room for these


class _BlocksByPage:
    """The announced blocks that a page is part of. There are several where prompts branch within a block."""

    def __init__(self) -> None:
        self._blocks_of: defaultdict[bytes, set[bytes]] = defaultdict(set)
        self._earlier_pages_of: dict[bytes, list[bytes]] = {}

    def add(self, pages: list[bytes]) -> None:
        """Record a block. Its key is that of its last page, which therefore needs no record."""
        *earlier_pages, block = pages
        if earlier_pages:
            self._earlier_pages_of[block] = earlier_pages
        for page in earlier_pages:
            self._blocks_of[page].add(block)

    def remove_with(self, page: bytes) -> list[bytes]:
        """Forget the blocks that a page is part of, and return their keys."""
        blocks = list(self._blocks_of.get(page, [page]))
        for block in blocks:
            for earlier in self._earlier_pages_of.pop(block, []):
                self._blocks_of[earlier].remove(block)
                if not self._blocks_of[earlier]:
                    del self._blocks_of[earlier]
        return blocks


class StoreWatcher:
    def __init__(self, announcer: Announcer, layout: CacheLayout, store: StoreClient) -> None:
        self._announcer = announcer
        self._store = store
        self._pages_per_block = layout.tokens.span // PAGE_TOKENS
        self._retentions = layout.retentions
        self._track_of = {group: track for track in announcer.tracks for group in track.groups}
        self._announced: defaultdict[tuple[Tier, Track], _BlocksByPage] = defaultdict(_BlocksByPage)
        self._spilling: dict[_Entry, _SpillingBlock] = {}
        store.subscribe(self._on_change)

    def locate_copied(self) -> None:
        """Ask the stores about all that has been saved or loaded since the last call."""
        copied_ranges = self._store.take_copied()
        if not copied_ranges:
            return
        pages = [page for copied in copied_ranges for page in self._pages_of(copied)]
        ranges = [BlockRange(copied.keys, copied.blocks) for copied in copied_ranges]
        self._store.ask(Locate(self._store.next_number(), pages), partial(self._on_located, ranges, pages))

    def _pages_of(self, copied: CopiedRange) -> list[bytes]:
        first = copied.blocks.start * self._pages_per_block
        stop = copied.blocks.stop * self._pages_per_block
        return copied.page_keys.up_to(stop)[first:stop]

    def _on_located(self, ranges: list[BlockRange], pages: list[bytes], answers: list[Located] | None) -> None:
        if answers is None:
            return
        for track in self._announcer.tracks:
            present = {tier: self._present_pages(answers, tier, track) for tier in answers[0].tiers}
            for tier, has_page in present.items():
                self._announce(tier, track, ranges, has_block=_whole_blocks(has_page).tolist())
                self._remember_blocks(tier, track, pages, has_page)
            if "disk" in present:
                self._await_spills(track, pages, in_memory=present["cpu"], on_disk=present["disk"])

    def _present_pages(self, answers: list[Located], tier: Tier, track: Track) -> np.ndarray:
        """Return [host, group of the track, block, page of the block]. A state has only its block's last page."""
        flags = b"".join(answer.tiers[tier][group] for answer in answers for group in track.groups)
        has_page = np.frombuffer(flags, dtype=bool).reshape(len(answers), len(track.groups), -1, self._pages_per_block)
        return has_page[..., -1:] if isinstance(self._retentions[track.groups[0]], State) else has_page

    def _announce(self, tier: Tier, track: Track, ranges: list[BlockRange], has_block: list[bool]) -> None:
        first = 0
        for keys, blocks in ranges:
            stop = first + len(blocks)
            self._announcer.store(_MEDIA[tier], track, keys, compress(blocks, has_block[first:stop]))
            first = stop

    def _remember_blocks(self, tier: Tier, track: Track, pages: list[bytes], has_page: np.ndarray) -> None:
        num_pages = has_page.shape[-1]
        for block in np.flatnonzero(_whole_blocks(has_page)).tolist():
            self._announced[tier, track].add(self._block_pages(pages, block)[-num_pages:])

    def _await_spills(self, track: Track, pages: list[bytes], in_memory: np.ndarray, on_disk: np.ndarray) -> None:
        num_hosts, _, _, num_pages = on_disk.shape
        is_spilling = _whole_blocks(in_memory) & ~_whole_blocks(on_disk)
        is_missing = (~on_disk).transpose(2, 0, 1, 3).reshape(len(is_spilling), -1).tolist()  # [block, entry]
        for block in np.flatnonzero(is_spilling).tolist():
            block_pages = self._block_pages(pages, block)[-num_pages:]
            entries = [_Entry(*place) for place in product(range(num_hosts), track.groups, block_pages)]
            spilling = _SpillingBlock(block_pages, entries, missing=set(compress(entries, is_missing[block])))
            self._spilling.update(dict.fromkeys(entries, spilling))

    def _block_pages(self, pages: list[bytes], block: int) -> list[bytes]:
        return pages[block * self._pages_per_block : (block + 1) * self._pages_per_block]

    def _on_change(self, host: int, changed: Changed) -> None:
        entries = [_Entry(host, changed.group, page) for page in changed.keys]
        awaited = [entry for entry in entries if entry in self._spilling]
        track = self._track_of[changed.group]
        if changed.change == "added":
            self._on_spilled(track, awaited)
            return
        announced = self._announced[changed.tier, track]
        blocks = [block for page in changed.keys for block in announced.remove_with(page)]
        self._announcer.remove(_MEDIA[changed.tier], track, blocks)
        for entry in awaited:
            if changed.tier == "disk":
                self._spilling[entry].missing.add(entry)
            else:  # the disk is written from memory, so it will not get this one any more
                del self._spilling[entry]

    def _on_spilled(self, track: Track, entries: list[_Entry]) -> None:
        whole_blocks = []
        for entry in entries:
            block = self._spilling[entry]
            block.missing.discard(entry)
            if not block.missing:
                whole_blocks.append(block)
        self._announcer.copy("CPU", "STORAGE", track, [block.pages[-1] for block in whole_blocks])
        for block in whole_blocks:
            self._announced["disk", track].add(block.pages)
            for entry in block.entries:
                self._spilling.pop(entry, None)


def _whole_blocks(has_page: np.ndarray) -> np.ndarray:
    """From [host, group, block, page] to whether each block lacks nothing."""
    return np.asarray(has_page.all(axis=(0, 1, 3)))
