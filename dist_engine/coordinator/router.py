"""Chooses a replica for a prompt, by which one has cached its prefix and by how much work each has.

Work is counted in tokens. A replica's cost is the tokens that it would have to compute, plus a penalty for however far
it is over its fair share. So a conversation returns to its replica, and a popular prefix spreads once its first holder
is busy.
"""

from collections import OrderedDict
from collections.abc import Sequence

import numpy as np

from dist_engine.cache.keys import KeyMaker
from dist_engine.parallel.layout import ceil_div
from dist_engine.protocol import Prompt

# Prefixes are tracked in chunks of whole blocks, with at least so many tokens.
_MIN_CHUNK_TOKENS = 32
_MAX_CHUNKS = 500_000
# A fair share, as a multiple of the mean: of the outstanding work, and of the recent work.
_FAIR_OUTSTANDING = 1.5
_FAIR_RECENT = 1.15
# High enough that a long popular prefix is worth computing again on the last idle replica.
_EXCESS_PENALTY = 8
# "Recent" is about this many requests for each replica.
_RECENT_REQUESTS = 200


class RequestRouter:
    """Estimates each replica's cache and load from the requests that it has sent there. Arrays are [replicas]."""

    def __init__(self, num_replicas: int, cache_tokens: int, key_maker: KeyMaker) -> None:
        self._key_maker = key_maker
        self._blocks_per_chunk = ceil_div(_MIN_CHUNK_TOKENS, key_maker.tokens_per_block)
        self._chunk_tokens = self._blocks_per_chunk * key_maker.tokens_per_block
        self._num_replicas = num_replicas
        self._cache_tokens = cache_tokens
        self._outstanding_work = np.zeros(num_replicas)
        self._recent_work = np.zeros(num_replicas)  # a sum that decays
        # How many tokens each replica has ever cached. A chunk counts as evicted a cache's worth after its last use.
        self._tokens_written = [0] * num_replicas
        # chunk -> replica -> its `_tokens_written` when it last used the chunk. The least recently used comes first.
        self._last_uses: OrderedDict[bytes, dict[int, int]] = OrderedDict()
        self._max_chunks = min(num_replicas * cache_tokens // self._chunk_tokens, _MAX_CHUNKS)

    def chunks(self, prompt: Prompt) -> list[bytes]:
        """The key of each prefix of whole chunks. The prompt keeps its blocks' keys, for its replica's scheduler."""
        if not prompt.keys:
            prompt.keys = self._key_maker.for_prompt(prompt)
        return prompt.keys[self._blocks_per_chunk - 1 :: self._blocks_per_chunk]

    def route(self, chunks: list[bytes], length: int, expected_output: int, eligible: np.ndarray) -> tuple[int, int]:
        """Returns the replica and the request's work there, which is outstanding until `release` is called."""
        work = length - self._cached_tokens(chunks) + expected_output
        # Work comes in whole requests, so an imbalance of one request is no excess.
        slack = work.max()
        excess = _excess(self._outstanding_work, _FAIR_OUTSTANDING, eligible, slack)
        excess += _excess(self._recent_work, _FAIR_RECENT, eligible, slack)
        cost = np.where(eligible, work + _EXCESS_PENALTY * excess, np.inf)
        # The lowest cost wins. Ties go to the least outstanding work, and then to the least recent work.
        replica = int(np.lexsort((self._recent_work, self._outstanding_work, cost))[0])

        new_tokens = int(work[replica])
        self._outstanding_work[replica] += new_tokens
        self._recent_work *= 1 - 1 / (_RECENT_REQUESTS * self._num_replicas)
        self._recent_work[replica] += new_tokens
        self._remember(chunks, replica, new_tokens)
        return replica, new_tokens

    def release(self, replica: int, work: int) -> None:
        """A request has left the replica. `work` is what `route` returned for it."""
        self._outstanding_work[replica] -= work

    def forget(self, replica: int) -> None:
        """Take the replica's prefix cache to be empty."""
        self._tokens_written[replica] += self._cache_tokens

    def rejoin(self, replica: int) -> None:
        """Treat a replica that restarts as empty and of average load, so that it owes no work for its time away."""
        self.forget(replica)
        self._recent_work[replica] = self._recent_work.mean()

    def _cached_tokens(self, chunks: list[bytes]) -> np.ndarray:
        """The length of the longest prefix that each replica should still have."""
        cached = np.zeros(self._num_replicas)
        holders: Sequence[int] = range(self._num_replicas)  # those that have every chunk so far
        previous_uses = None
        for index, chunk in enumerate(chunks):
            uses = self._last_uses.get(chunk, {})
            if uses == previous_uses:  # the usual case within a prefix, in which the holders stay the same
                continue
            previous_uses = uses
            cached[holders] = index * self._chunk_tokens
            holders = [
                replica
                for replica in holders
                if replica in uses and self._tokens_written[replica] - uses[replica] < self._cache_tokens
            ]
            if not holders:
                return cached
        cached[holders] = len(chunks) * self._chunk_tokens
        return cached

    def _remember(self, chunks: list[bytes], replica: int, new_tokens: int) -> None:
        """Record that the replica has these chunks. A prefix's end is recorded first, so that it is dropped first."""
        self._tokens_written[replica] += new_tokens
        for chunk in reversed(chunks):
            self._last_uses.setdefault(chunk, {})[replica] = self._tokens_written[replica]
            self._last_uses.move_to_end(chunk)
        while len(self._last_uses) > self._max_chunks:
            self._last_uses.popitem(last=False)


def _excess(work: np.ndarray, fair_multiple: float, eligible: np.ndarray, slack: float) -> np.ndarray:
    """How far each replica's work is over its fair share."""
    fair_share = fair_multiple * work[eligible].mean()
    return np.maximum(work - fair_share - slack, 0)
