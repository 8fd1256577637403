"""Follows what a replica has saved to its hosts' stores or loaded from them: the media CPU and STORAGE.

A store knows keys, and an event needs tokens. So after each save or load, the leader asks the stores where those pages
are, and announces them while it has the request's tokens. The stores report all later changes by themselves.

A block is in a tier if every host has all of its pages there, for every group of its track.
"""

from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from itertools import compress, product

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


@dataclass(slots=True)
class _SpillingBlock:
    """A block in memory that the disks are yet to get."""

    key: bytes
    num_missing: int  # its pages, over all hosts and groups


class StoreWatcher:
    def __init__(self, announcer: Announcer, layout: CacheLayout, store: StoreClient) -> None:
        self._announcer = announcer
        self._store = store
        self._pages_per_block = layout.tokens.span // PAGE_TOKENS
        self._retentions = layout.retentions
        self._track_of = {group: track for track in announcer.tracks for group in track.groups}
        # By tier and group: the block of each page but a block's last, whose key is the block's own.
        self._block_of: defaultdict[tuple[Tier, int], dict[bytes, bytes]] = defaultdict(dict)
        # By host and group, and then by each page that is missing.
        self._spilling: defaultdict[tuple[int, int], dict[bytes, _SpillingBlock]] = defaultdict(dict)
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
        for _, member, block, place in np.argwhere(has_page[..., :-1]).tolist():
            block_pages = self._block_pages(pages, block)
            self._block_of[tier, track.groups[member]][block_pages[place]] = block_pages[-1]

    def _await_spills(self, track: Track, pages: list[bytes], in_memory: np.ndarray, on_disk: np.ndarray) -> None:
        num_hosts, num_groups, _, num_pages = on_disk.shape
        is_spilling = _whole_blocks(in_memory) & ~_whole_blocks(on_disk)
        has_page = on_disk.tolist()
        for block in np.flatnonzero(is_spilling).tolist():
            block_pages = self._block_pages(pages, block)[-num_pages:]
            spilling = _SpillingBlock(block_pages[-1], num_missing=0)
            for host, member, place in product(range(num_hosts), range(num_groups), range(num_pages)):
                if not has_page[host][member][block][place]:
                    spilling.num_missing += 1
                    self._spilling[host, track.groups[member]][block_pages[place]] = spilling

    def _block_pages(self, pages: list[bytes], block: int) -> list[bytes]:
        return pages[block * self._pages_per_block : (block + 1) * self._pages_per_block]

    def _on_change(self, host: int, changed: Changed) -> None:
        if changed.change == "added":
            self._on_spilled(host, changed.group, changed.keys)
            return
        block_of = self._block_of[changed.tier, changed.group]
        blocks = [block_of.pop(page, page) for page in changed.keys]
        self._announcer.remove(_MEDIA[changed.tier], self._track_of[changed.group], blocks)
        if changed.tier == "cpu":  # the disk is written from memory, so these will not reach it any more
            for page in changed.keys:
                self._spilling[host, changed.group].pop(page, None)

    def _on_spilled(self, host: int, group: int, pages: list[bytes]) -> None:
        whole_blocks = []
        for page in pages:
            block = self._spilling[host, group].pop(page, None)
            if block is None:  # another replica has saved it
                continue
            if page != block.key:
                self._block_of["disk", group][page] = block.key
            block.num_missing -= 1
            if block.num_missing == 0:
                whole_blocks.append(block.key)
        self._announcer.copy("CPU", "STORAGE", self._track_of[group], whole_blocks)


def _whole_blocks(has_page: np.ndarray) -> np.ndarray:
    """From [host, group, block, page] to whether each block lacks nothing."""
    return np.asarray(has_page.all(axis=(0, 1, 3)))
