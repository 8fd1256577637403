"""A step's requests, for the layers that keep a recurrent state in place of keys and values."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from torch import Tensor

from dist_engine.attention.contract import starts_of, unroll
from dist_engine.kernels import registry as kernels
from dist_engine.kernels.buffers import Buffers
from dist_engine.kernels.delta_net import CHUNK, DeltaNetWeights, StateBatch, StateCache
from dist_engine.parallel.layout import ceil_div


class StateMetadata(Protocol):
    def attend(self, x: Tensor, weights: DeltaNetWeights, cache: StateCache) -> Tensor:
        """As the kernel `gated_delta_net`."""


@dataclass(frozen=True)
class LocalStates:
    """A state is split by head, so no layout moves it between ranks."""

    batch: StateBatch

    @classmethod
    def of(cls, counts: np.ndarray, states: np.ndarray, buffers: Buffers) -> "LocalStates":
        """`states` is [requests, 2]: the entry that each reads, and the one that it writes."""
        firsts, single = starts_of(counts)[:-1], counts == 1
        decodes = np.column_stack([firsts, states])[single]
        firsts, counts, states = firsts[~single], counts[~single], states[~single]
        sizes = ceil_div(counts, CHUNK)
        prefills, (owners, nth) = np.column_stack([firsts, counts, states, starts_of(sizes)[:-1]]), unroll(sizes)
        lengths, sources = np.minimum(counts[owners] - nth * CHUNK, CHUNK), np.where(nth, -1, states[owners, 0])
        chunks = np.column_stack([firsts[owners] + nth * CHUNK, lengths, sources])
        return cls(StateBatch(*buffers.upload("states", decodes, prefills, chunks)))

    def attend(self, x: Tensor, weights: DeltaNetWeights, cache: StateCache) -> Tensor:
        return kernels.gated_delta_net(x, weights, cache, self.batch)
