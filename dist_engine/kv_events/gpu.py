"""Follows a replica's own prefix cache, whose medium is GPU on any device.

Pending blocks count too. Requests can hit them, and a window's old blocks or an aborted prompt's never get committed.
Offers and evictions are noted in no common order, so only the cache itself can say what it holds now.
"""

from collections.abc import Sequence

from dist_engine.cache.block_pool import GroupBlocks
from dist_engine.cache.keys import BlockRange
from dist_engine.kv_events.announcer import Announcer
from dist_engine.kv_events.tracks import Track


class GpuWatcher:
    def __init__(self, announcer: Announcer, groups: Sequence[GroupBlocks]) -> None:
        """Have the groups note their changes from now on."""
        self._announcer = announcer
        self._groups = groups
        self._offers: dict[Track, list[BlockRange]] = {track: [] for track in announcer.tracks}
        for track, offers in self._offers.items():
            for group in track.groups:
                groups[group].offers = offers
                groups[group].take_evicted()

    def announce_stored(self) -> None:
        for track, offers in self._offers.items():
            for offer in offers:
                self._announcer.store("GPU", track, offer.keys, self._still_cached(track, offer))
            offers.clear()

    def announce_removed(self) -> None:
        for track in self._announcer.tracks:
            for group in track.groups:
                evicted = self._groups[group].take_evicted()
                if evicted:
                    cached = self._groups[group].block_of
                    self._announcer.remove("GPU", track, [key for key in evicted if key not in cached])

    def _still_cached(self, track: Track, offer: BlockRange) -> Sequence[int]:
        known = offer.keys.known
        blocks: Sequence[int] = offer.blocks
        for group in track.groups:
            cached = self._groups[group].block_of
            blocks = [block for block in blocks if known[block] in cached]
        return blocks
