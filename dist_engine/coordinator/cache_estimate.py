"""What some caches should hold now, judged by the requests that were sent to them."""

from collections import OrderedDict

import numpy as np

_MAX_CHUNKS = 500_000


class CacheEstimate:
    """Follows caches of one size, which evict the least recently used. A chunk is the key of a prefix."""

    def __init__(self, num_caches: int, cache_tokens: int, chunk_tokens: int) -> None:
        self._num_caches = num_caches
        self._cache_tokens = cache_tokens
        self._chunk_tokens = chunk_tokens
        # How many tokens each has ever cached. A chunk counts as evicted a cache's worth after its last use.
        self._tokens_written = [0] * num_caches
        # chunk -> cache -> its `_tokens_written` when it last used the chunk. The least recently used comes first.
        self._last_uses: OrderedDict[bytes, dict[int, int]] = OrderedDict()

    @property
    def _max_chunks(self) -> int:
        return min(self._num_caches * self._cache_tokens // self._chunk_tokens, _MAX_CHUNKS)

    def add_caches(self, count: int) -> None:
        self._num_caches += count
        self._tokens_written += [0] * count

    def cached_tokens(self, chunks: list[bytes]) -> np.ndarray:
        """Return the length of the longest prefix that each cache should still have.

        A cache that has a chunk has all before it, so this is a binary search, for all caches at once.
        """
        cached = np.zeros(self._num_caches)
        # Each search has some caches, and the fewest and the most chunks that they can have.
        searches = [(set(range(self._num_caches)), 0, len(chunks))] if chunks else []
        while searches:
            caches, fewest, most = searches.pop()
            if fewest == most:
                cached[list(caches)] = fewest * self._chunk_tokens
                continue
            middle = (fewest + most + 1) // 2
            holders = self._holders(chunks[middle - 1], caches)
            caches -= holders
            if holders:
                searches.append((holders, middle, most))
            if caches:
                searches.append((caches, fewest, middle - 1))
        return cached

    def _holders(self, chunk: bytes, caches: set[int]) -> set[int]:
        """Those of these caches that should still have the chunk."""
        uses = self._last_uses.get(chunk, {})
        written = self._tokens_written
        return {cache for cache in uses.keys() & caches if written[cache] - uses[cache] < self._cache_tokens}

    def remember(self, chunks: list[bytes], cache: int, new_tokens: int) -> None:
        """Record that a cache has these chunks. A prefix's end is recorded first, so that it is dropped first."""
        self._tokens_written[cache] += new_tokens
        for chunk in reversed(chunks):
            self._last_uses.setdefault(chunk, {})[cache] = self._tokens_written[cache]
            self._last_uses.move_to_end(chunk)
        for _ in range(len(self._last_uses) - self._max_chunks):
            self._last_uses.popitem(last=False)

    def forget(self, cache: int) -> None:
        """Take a cache to be empty."""
        self._tokens_written[cache] += self._cache_tokens
