"""The attention shapes that a model and a layout give one rank."""

from dataclasses import dataclass, replace

import torch

from dist_engine.attention.cache import CacheSpec
from dist_engine.attention.contract import LayerShape
from dist_engine.config.engine import EngineConfig
from dist_engine.parallel.layout import Heads, ParallelRank


@dataclass(frozen=True)
class RankShapes:
    group: Heads
    shares: tuple[Heads, ...]  # of each rank in the group
    own: Heads
    cache: CacheSpec
    windows: tuple[int | None, ...]  # the distinct ones

    @classmethod
    def of(cls, config: EngineConfig, place: ParallelRank) -> "RankShapes":
        model = config.model
        group = place.group_heads(model.num_heads, model.num_kv_heads)
        shares = tuple(group.deal(place.dcp))
        layer = LayerShape(
            num_heads=len(group.query),
            num_kv_heads=len(group.kv),
            head_dim=model.head_dim,
            value_dim=model.latent.kv_rank if model.latent else model.head_dim,
            scale=model.attention_scale,
            window=None,
            block_size=config.settings.block_size,
            dtype=getattr(torch, config.dtype),
            fp8_cache=config.fp8_cache,
        )
        windows = tuple(dict.fromkeys(model.windows))
        return cls(group, shares, shares[place.dcp_rank], CacheSpec(layer, model.num_layers), windows)

    @property
    def group_layer(self) -> LayerShape:
        """All the group's heads, with no window: what DCP decodes with."""
        return self.cache.layer

    def own_layer(self, window: int | None) -> LayerShape:
        return replace(self.group_layer, num_heads=len(self.own.query), num_kv_heads=len(self.own.kv), window=window)
