"""Copies experts' weights between slots, in place, so that captured graphs stay valid.

No group joins all of a layer's ranks, so a weight takes two hops: to its new replica, and then to its TP rank there.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dist_engine.kernels.fp8 import as_bytes
from dist_engine.parallel.balancing import rank_of_slots
from dist_engine.parallel.groups import Group, Groups

# The most that a rank sends or receives at once. The copies fit in the memory that steps leave free between them.
_PIECE_BYTES = 32 << 20


class _Hop(NamedTuple):
    """One all-to-all of a rank. Each move is a row."""

    group: Group
    order: Tensor  # of the rows that it holds, by their receivers
    send_counts: list[int]
    receive_counts: list[int]

    @classmethod
    def of(cls, group: Group, receivers: np.ndarray, senders: np.ndarray, device: torch.device) -> "_Hop":
        """`receivers` has one for each row that this rank holds, and `senders` for each row that it gets."""
        return cls(
            group=group,
            order=torch.from_numpy(np.argsort(receivers, kind="stable")).to(device),
            send_counts=np.bincount(receivers, minlength=group.size).tolist(),
            receive_counts=np.bincount(senders, minlength=group.size).tolist(),
        )

    def run(self, rows: Tensor) -> Tensor:
        return self.group.all_to_all_rows(rows.index_select(0, self.order), self.send_counts, self.receive_counts)


def _find_moves(old: np.ndarray, new: np.ndarray, ranks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the source and the target slot of each move, in the order of the sources."""
    targets = np.flatnonzero(old != new)
    sources = np.empty_like(targets)
    for index, target in enumerate(targets):
        holders = np.flatnonzero(old == new[target])
        sources[index] = holders[np.abs(ranks[holders] - ranks[target]).argmin()]  # a near rank has a fast link
    order = np.argsort(sources, kind="stable")
    return sources[order], targets[order]


class ExpertMoves:
    """One rank's part in going from one placement to another."""

    def __init__(self, old: np.ndarray, new: np.ndarray, groups: Groups, device: torch.device) -> None:
        tp = groups.tp.size
        rank = groups.dp.rank * tp + groups.tp.rank
        ranks = rank_of_slots(len(old), groups.dp.size * tp)
        sources, targets = _find_moves(old, new, ranks)
        self.count = len(targets)

        # The ranks that each move passes. The relay is in the target's replica, at the source's TP rank.
        source_replicas, source_tp_ranks = np.divmod(ranks[sources], tp)
        target_replicas, target_tp_ranks = np.divmod(ranks[targets], tp)
        stops = (ranks[sources], target_replicas * tp + source_tp_ranks, ranks[targets])
        self._most_rows = max(int(np.bincount(stop, minlength=1).max()) for stop in stops)
        leaving, relayed, arriving = (np.flatnonzero(stop == rank) for stop in stops)
        arriving = arriving[np.argsort(source_tp_ranks[arriving], kind="stable")]
        self._hops = (
            _Hop.of(groups.dp, target_replicas[leaving], source_replicas[relayed], device),
            _Hop.of(groups.tp, target_tp_ranks[relayed], source_tp_ranks[arriving], device),
        )
        first_slot = np.searchsorted(ranks, rank)
        self._read_slots = torch.from_numpy(sources[leaving] - first_slot).to(device)
        self._written_slots = torch.from_numpy(targets[arriving] - first_slot).to(device)

    def apply(self, tensors: Iterable[Tensor]) -> None:
        """Move the rows of tensors [local slots, ...]. All of the layer's ranks call this together.

        Each piece is cut from all slots at once, so none is overwritten before it has been read.
        """
        for tensor in map(as_bytes, tensors):
            piece_length = max(_PIECE_BYTES // (self._most_rows * tensor[0, 0].nbytes), 1)
            for piece in tensor.split(piece_length, dim=1):
                rows = piece.index_select(0, self._read_slots)
                for hop in self._hops:
                    rows = hop.run(rows)
                piece.index_copy_(0, self._written_slots, rows)
