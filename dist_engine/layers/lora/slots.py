"""A rank's adapter slots, and which of them each token of a step takes."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dist_engine.buffers import upload
from dist_engine.config.lora import LoraConfig
from dist_engine.layers.forward_batch import LARGEST_GRAPH
from dist_engine.layers.weights import Weights
from dist_engine.step import NO_SLOT


class Matrices(NamedTuple):
    """An adapter's update of one whole module is `b @ a`. Routed experts have a first dimension of experts."""

    a: Tensor  # [rank, in]
    b: Tensor  # [out, rank], with the scale applied


class Capacity(NamedTuple):
    """What a module's slots can hold."""

    shape: tuple[int, ...]  # of its whole weight
    max_rank: int


# Returns an adapter's matrices for a module, or None if it leaves that module as it is.
FindMatrices = Callable[[str], Matrices | None]


class AdaptedLayer(ABC):
    """A layer's share of every slot. An adapter of a lower rank is padded with zeros."""

    capacities: dict[str, Capacity]  # by module
    buffers: list[Tensor]  # each [slots, ...]

    @abstractmethod
    def pack(self, find: FindMatrices, *slot: Tensor) -> None:
        """Write this rank's part of an adapter into zeroed tensors, which are shaped as one slot of each buffer."""


class AdapterSlots:
    """Its tensors never move, so that a CUDA graph serves any mix of adapters."""

    def __init__(self, config: LoraConfig, weights: Weights, max_tokens: int) -> None:
        """`max_tokens` is the most of a step, before a graph pads it."""
        self.config = config
        self.layers: list[AdaptedLayer] = []
        self.device = weights.device
        self._weights = weights
        self._token_slots = torch.full(
            (max(max_tokens, LARGEST_GRAPH),), NO_SLOT, dtype=torch.int32, device=self.device
        )
        self._kept_slots: Tensor | None = None

    def allocate(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """Return zeros [slots, *shape]. They count as weights in the rank's memory."""
        buffer = torch.zeros(self.config.max_loras, *shape, dtype=dtype or self._weights.dtype, device=self.device)
        self._weights.bytes += buffer.nbytes
        return buffer

    def select(self, slots: np.ndarray) -> None:
        """Set the slot of each token of the next forward pass, or of each row that the head is given next."""
        (uploaded,) = upload(self.device, slots)
        self._token_slots[: len(slots)] = uploaded
        self._kept_slots = None

    def keep(self, tokens: Tensor) -> None:
        """Note that from its attention on, the last layer of the next forward pass has only these tokens."""
        self._kept_slots = self._token_slots.index_select(0, tokens)

    def of_tokens(self, num_tokens: int) -> Tensor:
        """Return the selected slots, int32 [tokens]."""
        if self._kept_slots is not None and num_tokens == len(self._kept_slots):
            return self._kept_slots
        return self._token_slots[:num_tokens]
