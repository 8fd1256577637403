"""The attention shapes that a layer and a layout give one rank."""

from dataclasses import dataclass, replace

import torch

from dist_engine.attention.contract import LayerShape
from dist_engine.config.engine import EngineConfig
from dist_engine.config.model import AttentionSpec
from dist_engine.parallel.cache_layout import cache_groups
from dist_engine.parallel.layout import Heads, ParallelRank


@dataclass(frozen=True)
class RankShapes:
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
        layer = LayerShape(
            num_heads=len(group.query),
            num_kv_heads=len(group.kv),
            head_dim=spec.head_dim,
            value_dim=spec.mla.kv_lora_rank if spec.mla else spec.head_dim,
            scale=spec.scale,
            window=None,
            block_size=config.settings.block_size,
            dtype=getattr(torch, config.dtype),
            fp8_cache=config.fp8_cache,
        )
        own_layer = replace(layer, num_heads=len(own.query), num_kv_heads=len(own.kv), window=spec.window)
        return cls(group, shares, own, layer, own_layer)

    @classmethod
    def of_each_cache_group(cls, config: EngineConfig, rank: ParallelRank) -> list["RankShapes"]:
        return [cls.of(config, rank, group.attention) for group in cache_groups(config.model)]
