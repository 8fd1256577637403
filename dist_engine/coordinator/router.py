"""Chooses a replica for a prompt, by which one has cached its prefix and by how much work each has.

A replica's cost is the tokens that it would have to compute, plus a price on however far it is over its fair share.
So a conversation returns to its replica, and a popular prefix spreads once its first holder is busy.
"""

from collections import OrderedDict
from collections.abc import Sequence

import numpy as np

_CHUNK = 32
# A fair share, as a multiple of the mean: of the work in hand, and of the work done lately.
_FAIR_IN_HAND = 1.5
_FAIR_LATELY = 1.15
# High enough that a long popular prefix is worth computing again on the last idle replica.
_EXCESS_PRICE = 8
# "Lately" is about this many requests for each replica.
_MEMORY = 200


class RequestRouter:
    def __init__(self, replicas: int, cache_tokens: int) -> None:
        self._cache_tokens = cache_tokens
        self.in_hand = np.zeros(replicas)
        self._lately = np.zeros(replicas)
        # Each replica's count of tokens cached. A chunk is taken to be evicted a cache's worth after its last use.
        self._clocks = [0] * replicas
        self._holders: OrderedDict[int, dict[int, int]] = OrderedDict()  # chunk -> replica -> its clock at that use
        self._most_chunks = min(replicas * cache_tokens // _CHUNK, 500_000)

    @staticmethod
    def chunks(tokens: Sequence[int], salt: bytes) -> list[int]:
        """A hash for each prefix of whole chunks. A collision costs only a cache miss."""
        hashes = [hash(salt)]
        for start in range(0, len(tokens) - _CHUNK + 1, _CHUNK):
            hashes.append(hash((hashes[-1], *tokens[start : start + _CHUNK])))
        return hashes[1:]

    def _cached(self, chunks: list[int]) -> np.ndarray:
        cached = np.zeros(len(self._clocks))
        holders: Sequence[int] = range(len(self._clocks))
        depth = 0
        previous = None
        for depth, chunk in enumerate(chunks):
            uses = self._holders.get(chunk, {})
            if uses != previous:  # the chunks of one prefix mostly have the same holders
                cached[holders] = depth * _CHUNK
                holders = [n for n in holders if n in uses and self._clocks[n] - uses[n] < self._cache_tokens]
                previous = uses
            if not holders:
                return cached
        cached[holders] = len(chunks) * _CHUNK
        return cached

    def route(self, chunks: list[int], length: int, expected_output: int, eligible: np.ndarray) -> tuple[int, int]:
        """Returns the replica and the request's weight, which stays in hand until it is `release`d."""
        work = length - self._cached(chunks) + expected_output
        # A request's own size is the grain of the balance, so that much is no excess.
        excess = np.maximum(self.in_hand - _FAIR_IN_HAND * self.in_hand[eligible].mean() - work.max(), 0)
        excess += np.maximum(self._lately - _FAIR_LATELY * self._lately[eligible].mean() - work.max(), 0)
        cost = np.where(eligible, work + _EXCESS_PRICE * excess, np.inf)
        replica = int(np.lexsort((self._lately, self.in_hand, cost))[0])
        weight = int(work[replica])
        self.in_hand[replica] += weight
        self._lately *= 1 - 1 / (_MEMORY * len(self._lately))
        self._lately[replica] += weight
        self._remember(chunks, replica, weight)
        return replica, weight

    def _remember(self, chunks: list[int], replica: int, new_tokens: int) -> None:
        self._clocks[replica] += new_tokens
        for chunk in reversed(chunks):
            self._holders.setdefault(chunk, {})[replica] = self._clocks[replica]
            self._holders.move_to_end(chunk)
        while len(self._holders) > self._most_chunks:
            self._holders.popitem(last=False)

    def release(self, replica: int, weight: int) -> None:
        self.in_hand[replica] -= weight

    def forget(self, replica: int) -> None:
        """The replica's prefix cache is empty."""
        self._clocks[replica] += self._cache_tokens

    def rejoin(self, replica: int) -> None:
        """The replica starts again, and owes no work for the time that it was away."""
        self.forget(replica)
        self._lately[replica] = self._lately.mean()
