"""What a layer is built from."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from dist_engine.attention.shapes import RankShapes
from dist_engine.config.engine import EngineConfig
from dist_engine.config.model import ModelSpec
from dist_engine.kernels.invariant import Leaves
from dist_engine.layers.quantization.base import Gemms
from dist_engine.layers.quantization.invariant import InvariantGemms
from dist_engine.layers.weights import Weights
from dist_engine.parallel.cache_layout import cache_groups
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
        """This rank's heads in a layer."""
        return RankShapes.of(self.config, self.rank, self.model.layers[index].attention)

    def cache_owner(self, index: int) -> int:
        """The layer whose keys and values this one attends to, which is usually itself."""
        owner = self.model.layers[index].kv_from
        return index if owner is None else owner

    def cache_group(self, index: int) -> int:
        spec = self.model.layers[self.cache_owner(index)].attention
        return [group.attention for group in cache_groups(self.model)].index(spec)

    def own_width(self, width: int) -> range:
        """This rank's part of an MLP's width."""
        return self.weights.quantization.split_width(width, self.rank.tp)[self.rank.tp_rank]

    def gemms(self, method: Gemms[Any], own: range | None = None, cuts: Iterable[int] = ()) -> Gemms[Any]:
        """What multiplies by a method's weights. A row-parallel layer gives this rank's columns, and its `cuts`."""
        if not self.config.deterministic:
            return method
        return InvariantGemms(None if own is None else Leaves.of(own, cuts, self.weights.device))

    def cuts(self, split: Callable[[int], Iterable[range]], width: int = 1) -> set[int]:
        """The columns at which any of `INVARIANT_TP_SIZES` cuts a matrix. `split` deals units of `width` columns."""
        return {part.stop * width for tp in INVARIANT_TP_SIZES for part in split(tp)}

    def width_cuts(self, width: int) -> set[int]:
        return self.cuts(lambda tp: self.weights.quantization.split_width(width, tp))

    def head_cuts(self, index: int, dim: int) -> set[int]:
        spec = self.model.layers[index].attention
        heads = Heads(range(spec.num_heads), range(spec.num_kv_heads))
        return self.cuts(lambda tp: (share.query for share in heads.deal(tp)), dim)
