"""How the cache groups share one memory budget. The scheduler, the ranks and `plan` all count with this.

The memory is cut into equal slabs. A slab belongs to one group at a time, and holds a whole number of its blocks.
With one group, a slab is a block. Slab 0 is never handed out, so that block 0 of every group is all zeros.
"""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import count

from dist_engine.config.engine import EngineConfig
from dist_engine.config.model import AttentionSpec, DeltaNetSpec, ModelSpec
from dist_engine.parallel.layout import ParallelRank, TokenLayout, ceil_div
from dist_engine.protocol import GroupCapacity

NULL_BLOCK = 0
# The share of a slab that a group's blocks may leave unused.
_MOST_WASTE = 0.05
# A snapshot of a state is taken only if the tokens that it saves have this share of its bytes in keys and values.
_SNAPSHOT_WORTH = 1 / 8


@dataclass(frozen=True)
class CacheGroup:
    """Layers with the same cache needs. They share a block table."""

    attention: AttentionSpec
    layers: tuple[int, ...]


@dataclass(frozen=True)
class StateGroup:
    """The layers with a recurrent state. A block of theirs is one request's state in all of them."""

    spec: DeltaNetSpec
    layers: tuple[int, ...]


def state_group(model: ModelSpec) -> StateGroup | None:
    specs = {index: layer.delta_net for index, layer in enumerate(model.layers) if layer.delta_net}
    return StateGroup(specs[min(specs)], tuple(specs)) if specs else None


def cache_groups(model: ModelSpec) -> list[CacheGroup]:
    """The groups that hold something for each token: keys and values, or an indexer's keys."""
    layers: dict[AttentionSpec, list[int]] = {}
    for index, layer in enumerate(model.layers + model.draft_layers):
        if not layer.delta_net and layer.kv_from is None:
            layers.setdefault(layer.attention, []).append(index)
        if layer.indexer:
            layers.setdefault(layer.indexer.attention, []).append(index)
    return [CacheGroup(attention, tuple(indices)) for attention, indices in layers.items()]


def groups_of(model: ModelSpec, layers: range) -> list[int]:
    """The cache groups that these layers use."""
    return [index for index, group in enumerate(cache_groups(model)) if not set(layers).isdisjoint(group.layers)]


def cached_layers(config: EngineConfig, rank: ParallelRank) -> range:
    """Those of the rank's stage, and in the last stage the drafter's too."""
    own = config.stages[rank.stage]
    return range(own.start, own.stop + len(config.model.draft_layers) * rank.in_last_stage)


def fit_slab(page_sizes: Sequence[int]) -> tuple[int, ...]:
    """How many blocks of each size the smallest slab holds that wastes little for all of them."""
    slab = next(x for x in count(max(page_sizes), max(page_sizes)) if all(x % n <= x * _MOST_WASTE for n in page_sizes))
    return tuple(slab // size for size in page_sizes)


@dataclass(frozen=True)
class CacheLayout:
    tokens: TokenLayout
    windows: tuple[int | None, ...] = (None,)  # of each group that holds keys and values
    blocks_per_slab: tuple[int, ...] = (1,)  # for each of those, and then for the recurrent states if there are any

    @classmethod
    def of(cls, config: EngineConfig) -> "CacheLayout":
        groups, fullest = cache_groups(config.model), ParallelRank.of(config, 0)
        page_sizes, itemsize = [], 4 if config.dtype == "float32" else 2
        number_bytes = config.settings.block_size * (1 if config.fp8_cache else itemsize)
        for group in groups:
            spec = group.attention
            # MLA and an indexer have one head of keys, and no values beside them.
            one = spec.mla or spec.is_indexer
            heads = 1 if one else 2 * len(fullest.group_heads(spec.num_heads, spec.num_kv_heads).kv)
            page_sizes.append(len(group.layers) * heads * spec.head_dim * number_bytes)
        if states := state_group(config.model):
            heads = ceil_div(states.spec.value_heads, config.tp)
            page_sizes.append(len(states.layers) * heads * sum(map(math.prod, states.spec.head_parts(itemsize))))
        return cls(TokenLayout.of(config), tuple(group.attention.window for group in groups), fit_slab(page_sizes))

    @property
    def has_states(self) -> bool:
        return len(self.blocks_per_slab) > len(self.windows)

    @property
    def snapshot_spacing(self) -> int:
        *token_groups, states = self.blocks_per_slab
        tokens = self.tokens.span / sum(states / per_slab for per_slab in token_groups)
        return math.ceil(tokens * _SNAPSHOT_WORTH)

    def peak_blocks(self, group: int, length: int, chunk: int) -> int:
        """The most that a request of this length holds, if a step computes up to `chunk` of its tokens."""
        if group == len(self.windows):
            return 2  # a step can read one state and write another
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
        return math.floor(blocks * self.requests(slabs, length)) * self.tokens.span

    def requests(self, slabs: int, length: int) -> Fraction:
        """How many decoding requests of this length fill the cache."""
        held = [self.peak_blocks(group, length, 1) for group in range(len(self.windows))] + [1] * self.has_states
        return slabs / sum(map(Fraction, held, self.blocks_per_slab), Fraction())


def group_capacities(config: EngineConfig, slabs: int, length: int) -> list[GroupCapacity]:
    layout = CacheLayout.of(config)
    held = zip(cache_groups(config.model), layout.group_tokens(slabs, length), strict=True)
    # An indexer's keys belong to tokens that their layers' group counts already.
    capacities = [
        GroupCapacity(len(group.layers), group.attention.window, tokens)
        for group, tokens in held
        if not group.attention.is_indexer
    ]
    if states := state_group(config.model):
        capacities.append(GroupCapacity(len(states.layers), None, 0, math.floor(layout.requests(slabs, length))))
    return capacities
