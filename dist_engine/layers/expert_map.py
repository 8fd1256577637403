"""Where a layer's experts are, under load balancing, and how many tokens each gets."""

import numpy as np
import torch
from torch import Tensor

from dist_engine.config.eplb import MAX_COPIES
from dist_engine.layers.quantization.base import LocalExperts
from dist_engine.parallel.routed import NO_EXPERT


class ExpertMap:
    """Turns a router's expert ids into slots. Its tensors never move, as CUDA graphs need.

    Their row 0 stands for padding, and row e + 1 for expert e.
    """

    def __init__(
        self, name: str, placement: np.ndarray, local_experts: LocalExperts, replica: int, device: torch.device
    ) -> None:
        """`placement` has each slot's expert. Replicas begin with different copies, since a step can be one token."""
        self.name = name
        self.local_experts = local_experts
        self._num_experts = int(placement.max()) + 1
        self._first_turn = replica
        self._counts = torch.zeros(self._num_experts + 1, dtype=torch.int64, device=device)
        # Each expert's slots, repeated to fill its row.
        self._slots = torch.full((self._num_experts + 1, MAX_COPIES), NO_EXPERT, dtype=torch.int32, device=device)
        self.first_placement = placement
        self.place(placement)

    @property
    def load(self) -> Tensor:
        """int64 [experts]: how many of this replica's tokens have chosen each, since this was last zeroed."""
        return self._counts[1:]

    def place(self, placement: np.ndarray) -> None:
        self.placement = placement
        slots_by_expert = np.argsort(placement, kind="stable")
        copies = np.bincount(placement)[:, None]
        first_copies = copies.cumsum(axis=0) - copies
        self._slots[1:] = torch.from_numpy(slots_by_expert[first_copies + np.arange(MAX_COPIES) % copies])

    def __call__(self, ids: Tensor) -> Tensor:
        """Count these top-k ids, and return their slots. Consecutive tokens take an expert's copies in turn."""
        rows = (ids + 1).clamp_(0, self._num_experts)  # while kernels precompile, the ids are garbage
        self._counts.index_add_(0, rows.flatten(), self._counts.new_ones(rows.numel()))
        turns = torch.arange(self._first_turn, self._first_turn + len(ids), device=ids.device) % MAX_COPIES
        return self._slots[rows, turns[:, None]]
