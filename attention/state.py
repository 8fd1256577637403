"""A step's requests, for the layers that keep a recurrent state in place of keys and values."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from torch import Tensor

from dist_engine.attention.contract import starts_of, unroll
from dist_engine.buffers import Buffers, upload
from dist_engine.kernels import registry as kernels
from dist_engine.kernels.delta_net import CHUNK, DeltaNetWeights, LayerStates, StateBatch, StateCache
from dist_engine.parallel.layout import ceil_div


class StateMetadata(Protocol):
    def attend(self, x: Tensor, ba: Tensor, weights: DeltaNetWeights, cache: StateCache) -> Tensor:
        """As the kernel `gated_delta_net`."""


@dataclass(frozen=True)
class LocalStates:
    """A state is split by head, so no layout moves it between ranks."""

    batch: StateBatch

    @classmethod
    def of(
        cls, counts: np.ndarray, states: np.ndarray, buffers: Buffers, verifying: np.ndarray | None = None
    ) -> "LocalStates":
        """`states` is [requests, 2]: the entry that each reads, and the one that it writes.

        `verifying` marks the requests whose tokens after the first are drafts. If it is given with a graph's buffers,
        every request goes that way, and the shapes depend on the number of tokens alone.
        """
        firsts, name, rows = starts_of(counts)[:-1], "states", 0
        if verifying is None:
            verifying = np.zeros(len(counts), dtype=bool)
        elif buffers.persistent:
            verifying, name, rows = np.ones(len(counts), dtype=bool), "verified states", counts.sum()
        requests, verified = np.column_stack([firsts, counts, states]), np.count_nonzero(verifying)
        verifications = np.zeros((max(rows, int(verified)), 4), dtype=np.int32)
        verifications[:verified] = requests[verifying]
        decodes, longer = requests[(counts == 1) & ~verifying][:, [0, 2, 3]], (counts > 1) & ~verifying
        firsts, counts, states = firsts[longer], counts[longer], states[longer]
        sizes = ceil_div(counts, CHUNK)
        prefills, (owners, nth) = np.column_stack([firsts, counts, states, starts_of(sizes)[:-1]]), unroll(sizes)
        lengths, sources = np.minimum(counts[owners] - nth * CHUNK, CHUNK), np.where(nth, -1, states[owners, 0])
        chunks = np.column_stack([firsts[owners] + nth * CHUNK, lengths, sources])
        return cls(StateBatch(*buffers.upload(name, decodes, prefills, chunks, verifications, np.array([verified]))))

    def attend(self, x: Tensor, ba: Tensor, weights: DeltaNetWeights, cache: StateCache) -> Tensor:
        return kernels.gated_delta_net(x, ba, weights, cache, self.batch)


@dataclass(frozen=True)
class RecurrentStates:
    """For `--deterministic`: prefills, decodes and verifications all take the recurrent form, in one kernel."""

    batch: StateBatch

    @classmethod
    def of(
        cls, counts: np.ndarray, states: np.ndarray, buffers: Buffers, verifying: np.ndarray | None = None
    ) -> "RecurrentStates":
        return cls(LocalStates.of(counts, states, buffers, np.ones(len(counts), dtype=bool)).batch)

    def attend(self, x: Tensor, ba: Tensor, weights: DeltaNetWeights, cache: StateCache) -> Tensor:
        return kernels.recurrent_delta_net(x, ba, weights, cache, self.batch)


class DraftRollback:
    """Takes rejected drafts out of every layer's states, in one launch that leaves the large matrices alone."""

    def __init__(self, caches: dict[int, StateCache]) -> None:
        self._layers = LayerStates.of(list(caches.values()))

    def __call__(self, entries: np.ndarray, rejected: np.ndarray) -> None:
        """`entries` are the targets of verifications, which nothing has read or written since.

        One with no rejected draft needs no call. The null entry is left alone, so it serves for a warm-up.
        """
        if len(rejections := np.column_stack([entries, rejected])[rejected > 0]):
            kernels.reject_drafts(upload(self._layers.offsets.device, rejections)[0], self._layers)
