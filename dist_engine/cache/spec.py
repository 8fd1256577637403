"""The caches that each layer lists, the groups that equal ones form, and the bytes of their blocks."""

import math
from collections.abc import Iterator
from enum import Enum, auto
from typing import Literal, NamedTuple, get_args

from msgspec import Struct

from dist_engine.cache.retention import Full, Retention, SnapshotWindow, State, Window
from dist_engine.config.engine import EngineConfig
from dist_engine.config.model import AttentionSpec, IndexerSpec, LayerSpec, ModelSpec, PoolingSpec, RecurrenceSpec
from dist_engine.config.ngrams import NgramSpec
from dist_engine.parallel.layout import ParallelRank, TokenLayout, split_evenly

CacheName = Literal["kv", "pooled", "pool_inputs", "indexer", "state", "ngrams"]
# The part of a layer that reads and writes a cache.
MixerSpec = AttentionSpec | IndexerSpec | NgramSpec | PoolingSpec | RecurrenceSpec

_ITEM_SIZES = {"float8_e4m3fn": 1, "bfloat16": 2, "float16": 2, "float32": 4}


class CacheId(NamedTuple):
    """What a cache is found by."""

    layer: int
    name: CacheName


class Sharding(Enum):
    """How TP splits a tensor's heads."""

    BY_HEAD_GROUP = auto()  # the ranks of a DCP group hold the same heads, for different tokens
    BY_RANK = auto()
    REPLICATED = auto()


class CacheTensor(Struct, frozen=True):
    heads: int
    shape: tuple[int, ...]  # of one entry of one head
    precision: Literal["kv_cache_dtype", "dtype", "float32"]  # a setting, or that type itself
    sharding: Sharding

    def head_range(self, rank: ParallelRank) -> range:
        """Return the heads that a rank holds."""
        if self.sharding is Sharding.BY_HEAD_GROUP:
            return rank.group_heads(self.heads, self.heads).kv
        if self.sharding is Sharding.BY_RANK:
            return split_evenly(self.heads, rank.tp)[rank.tp_rank]
        return range(self.heads)

    def local_heads(self, rank: ParallelRank) -> int:
        return len(self.head_range(rank))

    def row_bytes(self, config: EngineConfig) -> int:
        """Return the bytes of one entry of one head."""
        return math.prod(self.shape) * _ITEM_SIZES[self.dtype(config)]

    def dtype(self, config: EngineConfig) -> str:
        """Return torch's name for its type."""
        if self.precision == "float32":
            return "float32"
        if self.precision == "kv_cache_dtype" and config.fp8_cache:
            return "float8_e4m3fn"
        return config.dtype


class CacheSpec(Struct, frozen=True):
    """One cache of one layer."""

    name: CacheName
    retention: Retention
    tensors: tuple[CacheTensor, ...]
    mixer: MixerSpec  # the layers of a group share one plan of each step, so they must read their caches alike
    # Above 1, so many tokens have one entry, which belongs to the last of them. A smaller block has room for one.
    tokens_per_entry: int = 1
    is_dcp_sharded: bool = True  # if not, every rank of a DCP group holds all of a block's tokens

    def token_layout(self, config: EngineConfig) -> TokenLayout:
        layout = TokenLayout.of(config)
        return layout if self.is_dcp_sharded else TokenLayout(block_size=layout.span)

    def entries_per_block(self, config: EngineConfig) -> int:
        """On one rank."""
        block_size = self.token_layout(config).block_size
        return self.retention.entries_per_block(block_size // math.gcd(block_size, self.tokens_per_entry))

    def block_bytes(self, config: EngineConfig, rank: ParallelRank) -> list[int]:
        """Return the bytes of one block in each of its tensors, on a rank."""
        entries = self.entries_per_block(config)
        return [entries * tensor.local_heads(rank) * tensor.row_bytes(config) for tensor in self.tensors]


class CacheGroup(Struct, frozen=True):
    """The layers that list equal caches. They share a block table, and a block is that block in all of them."""

    spec: CacheSpec
    layers: tuple[int, ...]


def layer_caches(layer: LayerSpec) -> Iterator[CacheSpec]:
    """Yield a layer's caches. One that reads an earlier layer's keys and values has none."""
    if layer.recurrence:
        yield _state_cache(layer.recurrence)
    elif layer.attends and layer.kv_from is None:
        yield _attention_cache(layer.attention)
    if layer.attention.pooling:
        yield from _pooling_caches(layer.attention.pooling)
    if layer.indexer:
        yield _indexer_cache(layer.indexer)
    if layer.ngrams:
        history = CacheTensor(1, layer.ngrams.history_shape, "dtype", Sharding.REPLICATED)
        yield CacheSpec("ngrams", State(), (history,), layer.ngrams)


def _indexer_cache(spec: IndexerSpec) -> CacheSpec:
    has_gates = spec.entries_per_key > 1  # or RoPE's angles. FP8 is too coarse for either.
    keys = CacheTensor(1, (spec.entry_dim,), "dtype" if has_gates else "kv_cache_dtype", Sharding.REPLICATED)
    return CacheSpec("indexer", Full(), (keys,), spec, tokens_per_entry=spec.pool_size // spec.entries_per_key)


def _pooling_caches(spec: PoolingSpec) -> Iterator[CacheSpec]:
    """The pooled entries, and the inputs of the last tokens, which the next entry is made from."""
    entry = CacheTensor(1, (spec.head_dim,), "kv_cache_dtype", Sharding.REPLICATED)
    yield CacheSpec("pooled", Full(), (entry,), spec, tokens_per_entry=spec.size)
    inputs = CacheTensor(1, (spec.input_width,), "dtype", Sharding.REPLICATED)
    retention = SnapshotWindow(spec.pools_per_entry * spec.size)
    yield CacheSpec("pool_inputs", retention, (inputs,), spec, is_dcp_sharded=False)


def _attention_cache(spec: AttentionSpec) -> CacheSpec:
    window_kind = SnapshotWindow if spec.compressed else Window
    retention = window_kind(spec.window) if spec.window else Full()
    if spec.is_latent:
        latent = CacheTensor(1, (spec.head_dim,), "kv_cache_dtype", Sharding.REPLICATED)
        return CacheSpec("kv", retention, (latent,), spec, is_dcp_sharded=spec.compressed is None)
    keys_or_values = CacheTensor(spec.num_kv_heads, (spec.head_dim,), "kv_cache_dtype", Sharding.BY_HEAD_GROUP)
    return CacheSpec("kv", retention, (keys_or_values, keys_or_values), spec)


def _state_cache(spec: RecurrenceSpec) -> CacheSpec:
    state, pending_updates, conv_inputs = spec.head_shapes
    tensors = (
        CacheTensor(spec.value_heads, state, "float32", Sharding.BY_RANK),
        CacheTensor(spec.value_heads, pending_updates, "float32", Sharding.BY_RANK),
        CacheTensor(spec.value_heads, conv_inputs, "dtype", Sharding.BY_RANK),
    )
    return CacheSpec("state", State(), tensors, spec)


def cache_groups(model: ModelSpec) -> list[CacheGroup]:
    """Return the groups of the model's and its drafter's layers. A group's number is its index here."""
    groups: list[tuple[CacheSpec, list[int]]] = []
    for index, layer in enumerate(model.layers + model.draft_layers):
        for spec in layer_caches(layer):
            members = next((members for known, members in groups if known == spec), None)
            if members is None:
                groups.append((spec, [index]))
            else:
                members.append(index)
    groups.sort(key=lambda group: get_args(CacheName).index(group[0].name))
    return [CacheGroup(spec, tuple(members)) for spec, members in groups]


def cached_layers(config: EngineConfig, rank: ParallelRank) -> range:
    """Return the layers whose caches a rank holds: its stage's, and in the last stage the drafter's too."""
    stage = config.stages[rank.stage]
    num_draft_layers = len(config.model.draft_layers) if rank.in_last_stage else 0
    return range(stage.start, stage.stop + num_draft_layers)
