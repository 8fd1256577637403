"""How the cache groups share one memory budget. The scheduler, the ranks and `plan` all count with this.

The memory is cut into equal slabs. A slab belongs to one group at a time, and holds a whole number of its blocks:

    slab          0             1             2             3
              | zeros     | kv | kv | kv | state      | kv | kv | kv |
    block       0 (null)    3    4    5    2            9    10   11

With one group, a slab is a block. Slab 0 is never handed out, so that block 0 of every group is all zeros.
"""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

from dist_engine.cache.retention import Full, Retention
from dist_engine.cache.spec import CacheGroup, cache_groups
from dist_engine.config.engine import EngineConfig
from dist_engine.parallel.layout import ParallelRank, TokenLayout, ceil_div
from dist_engine.protocol import GroupCapacity

# The share of a slab that a group's blocks may leave unused.
_MAX_WASTE = 0.05


def fit_slab(block_sizes: Sequence[int]) -> tuple[int, ...]:
    """Return how many blocks of each size the smallest slab holds that wastes little for all of them."""
    slab = max(block_sizes)
    while any(slab % size > slab * _MAX_WASTE for size in block_sizes):
        slab += max(block_sizes)
    return tuple(slab // size for size in block_sizes)


@dataclass(frozen=True)
class CacheLayout:
    """Its tuples have an entry for each cache group. A `chunk` is the most tokens of a request in one step."""

    tokens: TokenLayout
    retentions: tuple[Retention, ...] = (Full(),)
    blocks_per_slab: tuple[int, ...] = (1,)

    @classmethod
    def of(cls, config: EngineConfig) -> "CacheLayout":
        groups = cache_groups(config.model)
        fullest_rank = ParallelRank.of(config, 0)
        block_sizes = [len(group.layers) * sum(group.spec.block_bytes(config, fullest_rank)) for group in groups]
        retentions = tuple(group.spec.retention for group in groups)
        return cls(TokenLayout.of(config), retentions, fit_slab(block_sizes))

    def slabs_for(self, length: int, chunk: int) -> int:
        """Return the slabs that one request needs to run alone."""
        return sum(
            ceil_div(retention.peak_blocks(self.tokens, length, chunk), per_slab)
            for retention, per_slab in zip(self.retentions, self.blocks_per_slab, strict=True)
        )

    def longest_request(self, slabs: int, chunk: int, limit: int) -> int:
        return bisect_right(range(1, limit + 1), slabs, key=lambda length: self.slabs_for(length, chunk))

    def num_requests(self, slabs: int, length: int) -> Fraction:
        """Return how many decoding requests of this length fill the cache."""
        slabs_per_request = Fraction()
        for retention, per_slab in zip(self.retentions, self.blocks_per_slab, strict=True):
            slabs_per_request += Fraction(retention.decode_blocks(self.tokens, length), per_slab)
        return slabs / slabs_per_request

    def capacity(self, slabs: int, length: int) -> int:
        """Return the tokens of all those requests, counting the ones that a window has released."""
        num_blocks = self.tokens.blocks_for(length) * self.num_requests(slabs, length)
        return math.floor(num_blocks) * self.tokens.span

    def one_block_in_each_group(self) -> list[int]:
        """For start-up: return a block of each group. They lie in slabs 1, 2 and so on."""
        return [slab * per_slab for slab, per_slab in enumerate(self.blocks_per_slab, start=1)]


def group_capacities(config: EngineConfig, slabs: int, length: int) -> list[GroupCapacity]:
    """Return what each group holds when the cache is full of decoding requests of this length."""
    layout = CacheLayout.of(config)
    num_requests = layout.num_requests(slabs, length)
    groups = cache_groups(config.model)
    capacities = []
    for index, group in enumerate(groups):
        if group.spec.name == "pool_inputs" or _is_counted_in(group, groups[:index]):
            continue
        retention = group.spec.retention
        num_blocks = math.floor(retention.decode_blocks(layout.tokens, length) * num_requests)
        capacities.append(retention.capacity(len(group.layers), num_blocks, layout.tokens))
    return capacities


def _is_counted_in(group: CacheGroup, others: list[CacheGroup]) -> bool:
    """Whether its layers hold the same tokens in other groups, so that listing it would count them twice."""
    alike = [other for other in others if other.spec.retention == group.spec.retention]
    return set(group.layers) <= {layer for other in alike for layer in other.layers}
