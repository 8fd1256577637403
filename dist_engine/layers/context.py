"""What a layer is built from."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from dist_engine.attention.shapes import RankShapes
from dist_engine.cache.spec import CacheId, CacheName, cache_groups
from dist_engine.config.engine import EngineConfig
from dist_engine.config.model import ModelSpec
from dist_engine.layers.expert_map import ExpertMap
from dist_engine.layers.host_table import HostTable
from dist_engine.layers.kernel_table import KernelTable, kernel_table_for
from dist_engine.layers.lora.linear import AdaptedGemms, LinearAdapters
from dist_engine.layers.lora.slots import AdapterSlots
from dist_engine.layers.quantization.base import Gemms
from dist_engine.layers.routing_log import RoutingLog
from dist_engine.layers.source import Slice
from dist_engine.layers.weights import Weights
from dist_engine.parallel.groups import Groups
from dist_engine.parallel.layout import INVARIANT_TP_SIZES, Heads, ParallelRank


@dataclass(frozen=True)
class BuildContext:
    config: EngineConfig
    rank: ParallelRank
    groups: Groups
    weights: Weights
    layers: range  # those to build: a pipeline stage's, or a drafter's
    rope_tables: dict[str, Tensor] = field(default_factory=dict)  # which layers with equal RoPE share
    expert_maps: list[ExpertMap] = field(default_factory=list)  # under load balancing, each MoE layer adds its own
    host_tables: list[HostTable] = field(default_factory=list)  # each n-gram layer adds its own
    lora: AdapterSlots | None = None  # a drafter has none
    routing_log: RoutingLog | None = None  # only the target has one, on a leader

    @cached_property
    def kernels(self) -> KernelTable:
        return kernel_table_for(self.config)

    @property
    def model(self) -> ModelSpec:
        return self.config.model

    @property
    def has_first_layer(self) -> bool:
        return self.layers.start == self.model.first_layer

    @property
    def has_last_layer(self) -> bool:
        return self.layers.stop == self.model.num_layers

    def shapes(self, index: int) -> RankShapes:
        """Return this rank's heads in a layer."""
        return RankShapes.of(self.config, self.rank, self.model.layers[index].attention)

    # Caches.

    @cached_property
    def group_of_cache(self) -> dict[CacheId, int]:
        """The cache group of each cache in the model."""
        groups = enumerate(cache_groups(self.model))
        return {CacheId(layer, group.spec.name): number for number, group in groups for layer in group.layers}

    def cache_id(self, index: int, name: CacheName) -> CacheId:
        """Return the cache that a layer reads under this name. It is the layer's own, unless that has `kv_from`."""
        owner = self.model.layers[index].kv_from
        return CacheId(index if owner is None else owner, name)

    def groups_read_by(self, index: int) -> list[int]:
        """Return the cache groups that a layer reads. The first is that of its main cache."""
        owner = self.cache_id(index, "kv").layer
        return [group for cache, group in self.group_of_cache.items() if cache.layer == owner]

    # Matrices.

    def own_width(self, width: int) -> range:
        """Return this rank's part of an MLP's width."""
        return self.weights.quantization.split_width(width, self.rank.tp)[self.rank.tp_rank]

    def gemms(self, method: Gemms[Any], own: range | None = None, cuts: Iterable[int] = ()) -> Gemms[Any]:
        """Return what multiplies by a method's weights. A row-parallel layer gives its own columns, and its `cuts`."""
        return self.kernels.gemms(method, own, cuts, self.weights.device)

    def adapts(self, *slices: Slice) -> bool:
        """Whether any of these slices' modules takes adapters."""
        return self.lora is not None and any(self.lora.config.adapts(part.module) for part in slices)

    def adapted(self, gemms: Gemms[Any], slices: Sequence[Slice], dtype: torch.dtype | None = None) -> Gemms[Any]:
        """Return `gemms`, with adapter slots if its weight's `slices` take any. `dtype` is by default the model's."""
        if self.lora is None or not self.adapts(*slices):
            return gemms
        adapters = LinearAdapters(self.lora, self.kernels, slices, gemms.leaves, dtype)
        return AdaptedGemms(gemms, adapters)

    def cuts(self, split: Callable[[int], Iterable[range]], width: int = 1) -> set[int]:
        """Return the columns at which any of `INVARIANT_TP_SIZES` cuts a matrix.

        `split` deals units of `width` columns to so many ranks.
        """
        return {part.stop * width for tp in INVARIANT_TP_SIZES for part in split(tp)}

    def width_cuts(self, width: int) -> set[int]:
        """Return the `cuts` of an MLP's width."""
        return self.cuts(lambda tp: self.weights.quantization.split_width(width, tp))

    def head_cuts(self, index: int, dim: int) -> set[int]:
        """Return the `cuts` of a layer's query heads, each of `dim` columns."""
        spec = self.model.layers[index].attention
        heads = Heads(range(spec.num_heads), range(spec.num_kv_heads))
        return self.cuts(lambda tp: [share.query for share in heads.deal(tp)], dim)
