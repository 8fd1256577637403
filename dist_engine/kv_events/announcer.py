"""Writes a replica's events, and remembers what they have told subscribers.

So no block is announced twice, none is removed that was not announced, and every block's parent is known.
"""

import hashlib
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator

from dist_engine.cache.keys import PrefixKeys
from dist_engine.cache.layout import CacheLayout
from dist_engine.kv_events.tracks import Track, tracks_of
from dist_engine.kv_events.wire import AllBlocksCleared, BlockRemoved, BlockStored, Event, ExtraKey, Medium
from dist_engine.protocol import Prompt

_HASH_BYTES = 8


class Announcer:
    def __init__(self, layout: CacheLayout) -> None:
        self.tracks = tracks_of(layout.retentions)
        self._span = layout.tokens.span
        self._secret = os.urandom(32)
        self._hashes: defaultdict[tuple[Medium, Track], dict[bytes, int]] = defaultdict(dict)  # by the block's key
        self._events: list[Event] = [AllBlocksCleared()]  # a subscriber can remember an earlier server

    def take_events(self) -> list[Event]:
        events = self._events
        self._events = []
        return events

    def clear(self) -> None:
        self._hashes.clear()
        self._events = [AllBlocksCleared()]

    def store(self, medium: Medium, track: Track, keys: PrefixKeys, blocks: Iterable[int]) -> None:
        """Announce those of a request's blocks that are news. `blocks` are their places, in rising order."""
        if keys.prompt.is_private:
            return
        announced = self._hashes[medium, track]
        known = keys.known
        for run in _runs([block for block in blocks if known[block] not in announced]):
            # An indexer drops a block whose parent it lacks. Yet this one can be hit once the parent is back, or
            # without it if it is in a window. So the missing ancestors are announced too, and removed at once.
            missing = self._missing_ancestors(medium, keys, run.start)
            if missing:
                self._store_run(medium, self.tracks[0], keys, missing)
            self._store_run(medium, track, keys, run)
            if missing:
                self.remove(medium, self.tracks[0], known[missing.start : missing.stop])

    def copy(self, source: Medium, target: Medium, track: Track, keys: Iterable[bytes]) -> None:
        """Announce, by their hashes alone, that blocks of one medium are in another too."""
        in_source = self._hashes[source, track]
        in_target = self._hashes[target, track]
        copied = {key: in_source[key] for key in keys if key in in_source and key not in in_target}
        if copied:
            in_target.update(copied)
            self._events.append(self._stored_event(target, track, list(copied.values())))

    def remove(self, medium: Medium, track: Track, keys: Iterable[bytes]) -> None:
        announced = self._hashes[medium, track]
        hashes = [announced.pop(key) for key in keys if key in announced]
        if hashes:
            self._events.append(BlockRemoved(block_hashes=hashes, medium=medium, group_idx=track.group_idx))

    def _missing_ancestors(self, medium: Medium, keys: PrefixKeys, block: int) -> range:
        """Return the blocks just before this one that the first track lacks. Indexers follow parents only in that."""
        here = self._hashes[medium, self.tracks[0]]
        on_gpu = self._hashes["GPU", self.tracks[0]]
        first = block
        while first > 0 and keys.known[first - 1] not in here and keys.known[first - 1] not in on_gpu:
            first -= 1
        return range(first, block)

    def _store_run(self, medium: Medium, track: Track, keys: PrefixKeys, run: range) -> None:
        block_keys = keys.known[run.start : run.stop]
        is_salted = bool(keys.prompt.salt)
        hashes = [self._hash(key, is_salted) for key in block_keys]
        self._hashes[medium, track].update(zip(block_keys, hashes, strict=True))
        event = self._stored_event(medium, track, hashes)
        event.token_ids = keys.tokens[run.start * self._span : run.stop * self._span].tolist()
        event.lora_name = keys.prompt.adapter_name or None
        if run.start > 0:
            event.parent_block_hash = self._hash(keys.known[run.start - 1], is_salted)
        if keys.prompt.cache_salt or keys.prompt.images:
            extra_keys = [self._extra_keys(keys.prompt, block) or None for block in run]
            event.extra_keys = extra_keys if any(extra_keys) else None
        self._events.append(event)

    def _extra_keys(self, prompt: Prompt, block: int) -> list[ExtraKey]:
        """Return what routers hash into a block besides its tokens, in vLLM's order."""
        start = block * self._span
        stop = start + self._span
        overlapping = [image for image in prompt.images if image.start < stop and image.stop > start]
        extra_keys: list[ExtraKey] = [(image.name, image.start - start) for image in overlapping]
        if block == 0 and prompt.cache_salt:
            extra_keys.append(prompt.cache_salt)
        return extra_keys

    def _stored_event(self, medium: Medium, track: Track, hashes: list[int]) -> BlockStored:
        return BlockStored(
            block_hashes=hashes,
            parent_block_hash=None,
            token_ids=[],
            block_size=self._span,
            lora_id=None,
            medium=medium,
            lora_name=None,
            group_idx=track.group_idx,
            kv_cache_spec_kind=track.kind,
            kv_cache_spec_sliding_window=track.window,
        )

    def _hash(self, key: bytes, is_salted: bool) -> int:
        """Return a block's name in events. A salted key is hidden, or it would let a subscriber guess at an API key."""
        if is_salted:
            key = hashlib.blake2s(key, digest_size=_HASH_BYTES, key=self._secret).digest()
        return int.from_bytes(key[:_HASH_BYTES], "big")


def _runs(numbers: list[int]) -> Iterator[range]:
    """Split rising numbers into runs of consecutive ones."""
    first = 0
    for index in range(1, len(numbers) + 1):
        if index == len(numbers) or numbers[index] != numbers[index - 1] + 1:
            yield range(numbers[first], numbers[index - 1] + 1)
            first = index
