"""Where a replica's leader gets its events."""

from collections.abc import Sequence

from msgspec import msgpack

from dist_engine.cache.block_pool import GroupBlocks
from dist_engine.cache.layout import CacheLayout
from dist_engine.kv_events.announcer import Announcer
from dist_engine.kv_events.gpu import GpuWatcher
from dist_engine.kv_events.store import StoreWatcher
from dist_engine.store.client import StoreClient


class EventSource:
    def __init__(self, layout: CacheLayout, groups: Sequence[GroupBlocks], store: StoreClient | None = None) -> None:
        self._announcer = Announcer(layout)
        self._gpu = GpuWatcher(self._announcer, groups)
        self._store = StoreWatcher(self._announcer, layout, store) if store else None

    def take(self) -> bytes | None:
        """Return the encoded events since the last call, if there are any."""
        self._gpu.announce_stored()
        self._gpu.announce_removed()  # last, since a new block's parent can be among them
        if self._store:
            self._store.locate_copied()
        events = self._announcer.take_events()
        return msgpack.encode(events) if events else None

    def on_reset(self) -> None:
        """Note that the prefix cache has been emptied, in every tier."""
        self._announcer.clear()
