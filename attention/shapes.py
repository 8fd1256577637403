"""The attention shapes that a layer and a layout give one rank."""

from dataclasses import dataclass, replace

import torch

from dist_engine.attention.contract import LayerShape
from dist_engine.cache.spec import CacheSpec, cache_groups
from dist_engine.config.engine import EngineConfig
from dist_engine.config.model import AttentionSpec, IndexerSpec
from dist_engine.kernels.indexer import KeyShard
from dist_engine.parallel.layout import Heads, ParallelRank, TokenLayout


@dataclass(frozen=True)
class RankShapes:
    spec: AttentionSpec
    group: Heads  # of the rank's DCP group, all of whose KV heads it caches
    shares: tuple[Heads, ...]  # of each rank in that group
    own: Heads
    group_layer: LayerShape  # all the group's heads, with no window: what is cached, and what DCP decodes with
    own_layer: LayerShape

    @classmethod
    def of(cls, config: EngineConfig, rank: ParallelRank, spec: AttentionSpec) -> "RankShapes":
        group = rank.group_heads(spec.num_heads, spec.num_kv_heads)
        shares = tuple(group.deal(rank.dcp))
        own = shares[rank.dcp_rank]
        group_layer = LayerShape(
            num_heads=len(group.query),
            num_kv_heads=len(group.kv),
            head_dim=spec.head_dim,
            value_dim=spec.value_dim,
            scale=spec.scale,
            window=None,
            block_size=config.settings.block_size,
            dtype=getattr(torch, config.dtype),
            fp8_cache=config.fp8_cache,
            latent=spec.is_latent,
            batch_invariant=config.deterministic,
        )
        own_layer = replace(group_layer, num_heads=len(own.query), num_kv_heads=len(own.kv), window=spec.window)
        return cls(spec, group, shares, own, group_layer, own_layer)

    @classmethod
    def of_each_attention(cls, config: EngineConfig, rank: ParallelRank) -> list["RankShapes"]:
        """Return the shapes of each distinct attention in the model and its drafter."""
        mixers = [group.spec.mixer for group in cache_groups(config.model)]
        return [cls.of(config, rank, mixer) for mixer in mixers if isinstance(mixer, AttentionSpec)]

    @property
    def expanded_layer(self) -> LayerShape:
        """Under MLA: the rank's own heads, each with keys and values of its own."""
        mla = self.spec.mla
        assert mla is not None
        rope_dim = self.spec.head_dim - mla.kv_lora_rank
        return replace(
            self.own_layer,
            num_kv_heads=self.own_layer.num_heads,
            head_dim=mla.nope_dim + rope_dim,
            value_dim=mla.value_dim,
            fp8_cache=False,
            latent=False,
        )

    @property
    def output_shape(self) -> tuple[int, int]:
        """The rank's heads' outputs for a token. Under MLA, that is after the up-projection."""
        value_dim = self.spec.mla.value_dim if self.spec.mla else self.spec.value_dim
        return self.own_layer.num_heads, value_dim

    @property
    def top_k(self) -> int:
        assert self.spec.top_k is not None
        return self.spec.top_k


def sparse_layer(layer: LayerShape) -> LayerShape:
    """Return the shape in which the backend attends over selected keys."""
    return replace(layer, block_size=1, sparse=True)


def compressed_layer(shapes: RankShapes) -> LayerShape:
    """Return the shape in which the backend attends over a window and pooled entries. DCP shards only the latter."""
    layer = shapes.group_layer if shapes.spec.pooling else replace(shapes.own_layer, window=None)
    return sparse_layer(layer)


def indexer_layer(config: EngineConfig, spec: IndexerSpec) -> LayerShape:
    """Return the shape of an indexer's queries and cache. No backend gets it."""
    return LayerShape(
        num_heads=spec.num_heads,
        num_kv_heads=1,
        head_dim=spec.entry_dim,
        value_dim=spec.value_dim,
        scale=1.0,
        window=None,
        block_size=config.settings.block_size,
        dtype=getattr(torch, config.dtype),
        fp8_cache=config.fp8_cache and spec.entries_per_key == 1,
        latent=True,
    )


def cache_shard(config: EngineConfig, rank: ParallelRank, spec: CacheSpec) -> KeyShard:
    """Return the tokens whose entries a rank holds in a cache."""
    layout = spec.token_layout(config)
    return key_shard(layout, rank.dcp_rank % layout.dcp)


def key_shard(layout: TokenLayout, dcp_rank: int) -> KeyShard:
    """Return which of a request's keys a rank holds, in the form that the indexer's kernels take."""
    return KeyShard(layout.block_size, layout.dcp, layout.interleave, dcp_rank)
