"""What a layer is built from."""

from dataclasses import dataclass, field

from torch import Tensor

from dist_engine.attention.shapes import RankShapes
from dist_engine.config.engine import EngineConfig
from dist_engine.config.model import ModelSpec
from dist_engine.layers.weights import Weights
from dist_engine.parallel.cache_layout import cache_groups
from dist_engine.parallel.groups import Groups
from dist_engine.parallel.layout import ParallelRank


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
