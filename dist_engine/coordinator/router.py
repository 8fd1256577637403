"""Chooses a replica for a prompt, by which one has cached its prefix and by how much work each has.

Work is counted in tokens. A replica's cost is the tokens that it would have to compute, plus a penalty for however far
it is over its fair share. So a conversation returns to its replica, and a popular prefix spreads once its first holder
is busy. A prefix in a host's store costs little on any replica of that host, so a conversation that moves stays there.
"""

from collections.abc import Hashable
from dataclasses import replace

import numpy as np

from dist_engine.cache.keys import KeyMaker
from dist_engine.coordinator.cache_estimate import CacheEstimate
from dist_engine.parallel.layout import ceil_div
from dist_engine.protocol import Prompt

# Prefixes are tracked in chunks of whole blocks, with at least so many tokens.
_MIN_CHUNK_TOKENS = 32
_CHUNKS_PER_STORE_CHUNK = 8  # a store holds many more tokens
# The work of loading a token from a store, where computing one is 1.
_LOAD_WORK = 0.1
# A fair share, as a multiple of the mean: of the outstanding work, and of the recent work.
_FAIR_OUTSTANDING = 1.5
_FAIR_RECENT = 1.15
# High enough that a long popular prefix is worth computing again on the last idle replica.
_EXCESS_PENALTY = 8
# "Recent" is about this many requests for each replica.
_RECENT_REQUESTS = 200


class RequestRouter:
    """Estimates each replica's cache and load from the requests that it has sent there.

    Arrays have an entry for each replica that there has ever been. One that was removed is never eligible.
    """

    def __init__(self, num_replicas: int, cache_tokens: int, key_maker: KeyMaker, store_tokens: int = 0) -> None:
        self._key_maker = key_maker
        self._blocks_per_chunk = ceil_div(_MIN_CHUNK_TOKENS, key_maker.tokens_per_block)
        self._chunk_tokens = self._blocks_per_chunk * key_maker.tokens_per_block
        self._num_replicas = num_replicas
        self._outstanding_work = np.zeros(num_replicas)
        self._recent_work = np.zeros(num_replicas)  # a sum that decays
        self._caches = CacheEstimate(num_replicas, cache_tokens, self._chunk_tokens)
        # There are at most as many stores as replicas. Each that is known has a slot.
        self._stores = CacheEstimate(num_replicas, store_tokens, self._chunk_tokens * _CHUNKS_PER_STORE_CHUNK)
        self._store_ids: list[Hashable] = [None] * num_replicas  # by slot
        self._store_slots = np.arange(num_replicas)  # by replica
        self._has_stores = store_tokens > 0

    @property
    def capacity(self) -> int:
        """The length of the arrays."""
        return len(self._outstanding_work)

    def resize(self, num_replicas: int) -> None:
        self._num_replicas = num_replicas
        added = range(self.capacity, num_replicas)
        if not added:
            return
        self._outstanding_work = np.pad(self._outstanding_work, (0, len(added)))
        self._recent_work = np.pad(self._recent_work, (0, len(added)), mode="mean")
        self._caches.add_caches(len(added))
        self._stores.add_caches(len(added))
        self._store_ids += [None] * len(added)
        self._store_slots = np.append(self._store_slots, added)

    def chunks(self, prompt: Prompt) -> list[bytes]:
        """The key of each prefix of whole chunks. The prompt keeps its blocks' keys, for its replica's scheduler."""
        if not prompt.keys:
            prompt.keys = self._key_maker.for_prompt(prompt)
        return prompt.keys[self._blocks_per_chunk - 1 :: self._blocks_per_chunk]

    def route(
        self,
        chunks: list[bytes],
        length: int,
        expected_output: int,
        eligible: np.ndarray,
        adapter_work: np.ndarray | None = None,
    ) -> tuple[int, int]:
        """Returns the replica and the request's work there, which is outstanding until `release` is called.

        `adapter_work` is what each replica must do first, to have the request's adapter in a slot.
        """
        final_length = length + expected_output
        store_chunks = chunks[_CHUNKS_PER_STORE_CHUNK - 1 :: _CHUNKS_PER_STORE_CHUNK] if self._has_stores else []
        cached = self._caches.cached_tokens(chunks)
        stored = self._stores.cached_tokens(store_chunks)[self._store_slots]
        loaded = np.maximum(stored - cached, 0)
        work = final_length - cached - (1 - _LOAD_WORK) * loaded
        if adapter_work is not None:
            work += adapter_work
        # Work comes in whole requests, so an imbalance of one request is no excess.
        slack = work.max()
        excess = _excess(self._outstanding_work, _FAIR_OUTSTANDING, eligible, slack)
        excess += _excess(self._recent_work, _FAIR_RECENT, eligible, slack)
        cost = np.where(eligible, work + _EXCESS_PENALTY * excess, np.inf)
        # The lowest cost wins. Ties go to the least outstanding work, and then to the least recent work.
        replica = int(np.lexsort((self._recent_work, self._outstanding_work, cost))[0])

        its_work = int(work[replica])
        self._outstanding_work[replica] += its_work
        self._recent_work *= 1 - 1 / (_RECENT_REQUESTS * self._num_replicas)
        self._recent_work[replica] += its_work
        self._caches.remember(chunks, replica, int(final_length - cached[replica]))
        self._stores.remember(store_chunks, int(self._store_slots[replica]), int(final_length - stored[replica]))
        return replica, its_work

    def release(self, replica: int, work: int) -> None:
        """A request has left the replica. `work` is what `route` returned for it."""
        self._outstanding_work[replica] -= work

    def set_key_seed(self, seed: bytes) -> None:
        self._key_maker = replace(self._key_maker, seed=seed)

    def forget_all(self) -> None:
        """Take every prefix cache and every store to be empty."""
        for index in range(self.capacity):
            self._caches.forget(index)
            self._stores.forget(index)

    def set_store(self, replica: int, store_id: Hashable) -> None:
        """Say which store a replica uses. Replicas with equal ids read each other's entries."""
        if store_id not in self._store_ids:
            taken = np.delete(self._store_slots, replica)
            slot = next(slot for slot in range(self.capacity) if slot not in taken)
            self._store_ids[slot] = store_id
            self._stores.forget(slot)
        self._store_slots[replica] = self._store_ids.index(store_id)

    def rejoin(self, replica: int) -> None:
        """Treat a replica that restarts as empty and of average load, so that it owes no work for its time away."""
        self._caches.forget(replica)
        self._recent_work[replica] = self._recent_work[: self._num_replicas].mean()


def _excess(work: np.ndarray, fair_multiple: float, eligible: np.ndarray, slack: float) -> np.ndarray:
    """How far each replica's work is over its fair share."""
    fair_share = fair_multiple * work[eligible].mean()
    return np.maximum(work - fair_share - slack, 0)
