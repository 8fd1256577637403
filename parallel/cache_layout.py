"""How the cache groups share one memory budget. The scheduler, the ranks and `plan` all count with this.

The memory is cut into equal slabs. A slab belongs to one group at a time, and holds a whole number of its blocks.
With one group, a slab is a block. Slab 0 is never handed out, so that block 0 of every group is all zeros.
"""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count

from dist_engine.config.engine import EngineConfig
from dist_engine.config.model import AttentionSpec, ModelSpec
from dist_engine.parallel.layout import ParallelRank, TokenLayout, ceil_div
from dist_engine.protocol import GroupCapacity

NULL_BLOCK = 0
# The share of a slab that a group's blocks may leave unused.
_MOST_WASTE = 0.05


@dataclass(frozen=True)
class CacheGroup:
    """Layers with the same cache needs. They share a block table."""

    attention: AttentionSpec
    layers: tuple[int, ...]


def cache_groups(model: ModelSpec) -> list[CacheGroup]:
    layers: dict[AttentionSpec, list[int]] = {}
    for index, layer in enumerate(model.layers):
        layers.setdefault(layer.attention, []).append(index)
    return [CacheGroup(attention, tuple(indices)) for attention, indices in layers.items()]


def fit_slab(page_sizes: Sequence[int]) -> tuple[int, ...]:
    """How many blocks of each size the smallest slab holds that wastes little for all of them."""
    slab = next(x for x in count(max(page_sizes), max(page_sizes)) if all(x % n <= x * _MOST_WASTE for n in page_sizes))
    return tuple(slab // size for size in page_sizes)


@dataclass(frozen=True)
class CacheLayout:
    tokens: TokenLayout
    # One entry for each group.
    windows: tuple[int | None, ...] = (None,)
    blocks_per_slab: tuple[int, ...] = (1,)

    @classmethod
    def of(cls, config: EngineConfig) -> "CacheLayout":
        groups, fullest = cache_groups(config.model), ParallelRank.of(config, 0)
        page_sizes = []
        for group in groups:
            spec = group.attention
            heads = len(fullest.group_heads(spec.num_heads, spec.num_kv_heads).kv)
            page_sizes.append(len(group.layers) * (1 if spec.mla else 2) * heads * spec.head_dim)
        return cls(TokenLayout.of(config), tuple(group.attention.window for group in groups), fit_slab(page_sizes))

    def peak_blocks(self, group: int, length: int, chunk: int) -> int:
        """The most that a request of this length holds, if a step computes up to `chunk` of its tokens."""
        window, whole = self.windows[group], self.tokens.blocks_for(length)
        return whole if window is None else min(whole, self.tokens.blocks_for(window - 1 + chunk) + 1)

    def slabs_for(self, length: int, chunk: int) -> int:
        """What one request needs to run alone."""
        return sum(ceil_div(self.peak_blocks(n, length, chunk), per) for n, per in enumerate(self.blocks_per_slab))

    def longest_request(self, slabs: int, chunk: int, limit: int) -> int:
        return bisect_right(range(1, limit + 1), slabs, key=lambda length: self.slabs_for(length, chunk))

    def group_tokens(self, slabs: int, length: int) -> list[int]:
        """The tokens that each group holds when the cache is full of decoding requests of this length."""
        held = [self.peak_blocks(group, length, 1) for group in range(len(self.windows))]
        return [self._scaled(blocks, slabs, length) for blocks in held]

    def capacity(self, slabs: int, length: int) -> int:
        """The tokens of all those requests, counting the ones that a window has released."""
        return self._scaled(self.tokens.blocks_for(length), slabs, length)

    def _scaled(self, blocks: int, slabs: int, length: int) -> int:
        """The tokens in so many blocks of each request that fits."""
        parts = math.lcm(*self.blocks_per_slab)
        each = sum(self.peak_blocks(n, length, 1) * parts // per for n, per in enumerate(self.blocks_per_slab))
        return blocks * slabs * parts // each * self.tokens.span


def group_capacities(config: EngineConfig, slabs: int, length: int) -> list[GroupCapacity]:
    held = zip(cache_groups(config.model), CacheLayout.of(config).group_tokens(slabs, length), strict=True)
    return [GroupCapacity(len(group.layers), group.attention.window, tokens) for group, tokens in held]
