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
    spec: AttentionSpec
    group: Heads  # of the rank's DCP group, all of whose KV heads it caches
    shares: tuple[Heads, ...]  # of each rank in that group
    own: Heads
    group_layer: LayerShape  # all the group's heads, with no window: what is cached, and what DCP decodes with
    own_layer: LayerShape

    @classmethod
    def of(cls, config: EngineConfig, rank: ParallelRank, spec: AttentionSpec) -> "RankShapes":
        if spec.is_indexer:
            group = Heads(range(spec.num_heads), range(1))
            shares, value_dim = (group,) * rank.dcp, 0
        else:
            group = rank.group_heads(spec.num_heads, spec.num_kv_heads)
            shares, value_dim = tuple(group.deal(rank.dcp)), spec.mla.kv_lora_rank if spec.mla else spec.head_dim
        own = shares[rank.dcp_rank]
        layer = LayerShape(
            num_heads=len(group.query),
            num_kv_heads=len(group.kv),
            head_dim=spec.head_dim,
            value_dim=value_dim,
            scale=spec.scale,
            window=None,
            block_size=config.settings.block_size,
            dtype=getattr(torch, config.dtype),
            fp8_cache=config.fp8_cache,
            latent=spec.mla is not None or spec.is_indexer,
            batch_invariant=config.deterministic,
        )
        own_layer = replace(layer, num_heads=len(own.query), num_kv_heads=len(own.kv), window=spec.window)
        return cls(spec, group, shares, own, layer, own_layer)

    @classmethod
    def of_each_cache_group(cls, config: EngineConfig, rank: ParallelRank) -> list["RankShapes"]:
        return [cls.of(config, rank, group.attention) for group in cache_groups(config.model)]

    @property
    def expanded_layer(self) -> LayerShape:
        """Under MLA: the rank's own heads, each with keys and values of its own."""
        mla, layer = self.spec.mla, self.own_layer
        assert mla is not None
        dim = mla.nope_dim + layer.head_dim - mla.kv_lora_rank
        return replace(
            layer, num_kv_heads=layer.num_heads, head_dim=dim, value_dim=mla.value_dim, fp8_cache=False, latent=False
        )

    @property
    def output_shape(self) -> tuple[int, ...]:
        """Of what `attend` gives for a token: its heads' outputs, or an indexer's picks."""
        if self.spec.is_indexer:
            return (self.top_k,)
        return self.own_layer.num_heads, (self.spec.mla or self.own_layer).value_dim

    @property
    def output_dtype(self) -> torch.dtype:
        return torch.int32 if self.spec.is_indexer else self.own_layer.dtype

    @property
    def top_k(self) -> int:
        assert self.spec.top_k is not None
        return self.spec.top_k


def sparse_layer(layer: LayerShape) -> LayerShape:
    return replace(layer, block_size=1, sparse=True)
