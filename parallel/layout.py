"""Rank, head, weight and token arithmetic. Pure, and free of torch and of processes."""

import math
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import TypeVar

import numpy as np

from dist_engine.config.engine import EngineConfig

Ints = TypeVar("Ints", int, np.ndarray)

# Under --deterministic, these give the same bits.
INVARIANT_TP_SIZES = (1, 2, 4, 8)


def ceil_div(total: Ints, part: int) -> Ints:
    return -(-total // part)


def split_evenly(total: int, parts: int) -> list[range]:
    """Consecutive ranges whose lengths differ by at most one, longest first."""
    length, num_longer = divmod(total, parts)
    lengths = [length + 1] * num_longer + [length] * (parts - num_longer)
    return [range(start, stop) for start, stop in pairwise(accumulate(lengths, initial=0))]


def scale(units: range, width: int) -> range:
    """The rows or columns of some heads, or of other units of `width`."""
    return range(units.start * width, units.stop * width)


def split_width(total: int, parts: int, unit: int = 16) -> list[range]:
    """Split a feed-forward width, in units that keep matrix rows aligned for the tensor cores."""
    unit = math.gcd(total, unit)
    if total // unit < parts:
        unit = 1
    return [scale(units, unit) for units in split_evenly(total // unit, parts)]


def split_padded(total: int, parts: int) -> tuple[list[range], int]:
    """Split a vocabulary into shares of one padded length, so that all padding comes after the last id.

    Returns each share's real ids, and that length.
    """
    length = ceil_div(total, parts * 16) * 16
    bounds = [min(part * length, total) for part in range(parts + 1)]
    return [range(start, stop) for start, stop in pairwise(bounds)], length


@dataclass(frozen=True)
class Heads:
    """Query heads and the KV heads that they read. Each KV head has equally many of the query heads."""

    query: range
    kv: range

    def deal(self, parts: int) -> list["Heads"]:
        """Split by whole KV heads if there are enough, else by each one's query heads. A share can be empty."""
        queries_per_kv = len(self.query) // len(self.kv)
        if parts <= len(self.kv):
            return [self._part(scale(kv, queries_per_kv), kv) for kv in split_evenly(len(self.kv), parts)]
        shares = []
        for kv_head, its_parts in enumerate(split_evenly(parts, len(self.kv))):
            first = kv_head * queries_per_kv
            for query in split_evenly(queries_per_kv, len(its_parts)):
                shares.append(self._part(range(first + query.start, first + query.stop), range(kv_head, kv_head + 1)))
        return shares

    def _part(self, query: range, kv: range) -> "Heads":
        """Some of these heads, given by their indices among them."""
        return Heads(self.query[query.start : query.stop], self.kv[kv.start : kv.stop])


@dataclass(frozen=True)
class TokenLayout:
    """Where a request's tokens lie on the `dcp` ranks of a head group.

    One block id stands for a block on each of those ranks, so it covers `span` consecutive positions.
    The ranks take turns, `interleave` positions at a time. With dcp = 2, interleave = 2 and block_size = 4:

        position     0 1 2 3 4 5 6 7
        owner        0 0 1 1 0 0 1 1
        local index  0 1 0 1 2 3 2 3
    """

    block_size: int
    dcp: int = 1
    interleave: int = 1

    @classmethod
    def of(cls, config: EngineConfig) -> "TokenLayout":
        block_size = config.settings.block_size
        # The tokens that an indexer pools stay on one rank, and so do those of a block that share a compressed entry.
        per_entry = math.gcd(config.model.most_tokens_per_entry, block_size)
        interleave = math.lcm(config.settings.cp_kv_cache_interleave_size, config.model.pool_size, per_entry)
        return cls(block_size, config.dcp, interleave)

    @property
    def span(self) -> int:
        return self.block_size * self.dcp

    def blocks_for(self, length: Ints) -> Ints:
        return ceil_div(length, self.span)

    def owner(self, position: Ints) -> Ints:
        return position // self.interleave % self.dcp

    def local_index(self, position: Ints) -> Ints:
        """The position's place among its owner's tokens."""
        if self.dcp == 1:
            return position
        rounds = position // (self.interleave * self.dcp)
        return rounds * self.interleave + position % self.interleave

    def local_count(self, length: np.ndarray, rank: int) -> np.ndarray:
        """How many of the first `length` positions a rank owns."""
        rounds, rest = np.divmod(length, self.interleave * self.dcp)
        return rounds * self.interleave + np.clip(rest - rank * self.interleave, 0, self.interleave)


@dataclass(frozen=True)
class ParallelRank:
    """One rank's place in the grid of expert groups, each of `ep_replicas` replicas of `pp` stages of `tp` ranks.

    A replica's ranks begin with its last stage, so that the rank that schedules a step also samples its tokens.
    Nothing depends on the number of groups, which can change while the engine serves.
    With ep_replicas = 2, pp = 2 and tp = 2:

        rank     0 1 2 3 4 5 6 7   8 9 ...
        replica  0 0 0 0 1 1 1 1   2 2
        stage    1 1 0 0 1 1 0 0   1 1
        tp_rank  0 1 0 1 0 1 0 1   0 1
        ep_rank  0 1 0 1 2 3 2 3   0 1
    """

    rank: int
    tp: int = 1
    dcp: int = 1
    ep_replicas: int = 1
    pp: int = 1

    @classmethod
    def of(cls, config: EngineConfig, rank: int) -> "ParallelRank":
        return cls(rank, config.tp, config.dcp, config.ep_replicas, config.pp)

    @property
    def replica(self) -> int:
        return self.rank // (self.pp * self.tp)

    @property
    def replica_ranks(self) -> range:
        size = self.pp * self.tp
        return range(self.replica * size, (self.replica + 1) * size)

    @property
    def is_leader(self) -> bool:
        return self.rank == self.replica_ranks[0]

    @property
    def stage(self) -> int:
        stages_from_last = self.rank // self.tp % self.pp
        return self.pp - 1 - stages_from_last

    @property
    def in_last_stage(self) -> bool:
        return self.stage == self.pp - 1

    @property
    def ep_size(self) -> int:
        """The number of ranks in its stage of its expert group."""
        return self.ep_replicas * self.tp

    @property
    def ep_rank(self) -> int:
        """Its place among those ranks."""
        return self.replica % self.ep_replicas * self.tp + self.tp_rank

    @property
    def expert_group_ranks(self) -> range:
        """The ranks of all replicas in its expert group, in all stages."""
        size = self.ep_replicas * self.pp * self.tp
        first = self.rank - self.rank % size
        return range(first, first + size)

    @property
    def tp_rank(self) -> int:
        return self.rank % self.tp

    @property
    def dcp_rank(self) -> int:
        return self.rank % self.dcp

    @property
    def tp_ranks(self) -> range:
        first = self.rank - self.tp_rank
        return range(first, first + self.tp)

    @property
    def dcp_ranks(self) -> range:
        first = self.rank - self.dcp_rank
        return range(first, first + self.dcp)

    @property
    def dp_ranks(self) -> range:
        """The ranks at this one's place in every replica of its expert group."""
        replica_size = self.pp * self.tp
        return self.expert_group_ranks[self.rank % replica_size :: replica_size]

    def group_heads(self, num_heads: int, num_kv_heads: int) -> Heads:
        """The heads of this rank's head group. The rank caches all of the group's KV heads."""
        head_groups = Heads(range(num_heads), range(num_kv_heads)).deal(self.tp // self.dcp)
        return head_groups[self.tp_rank // self.dcp]
