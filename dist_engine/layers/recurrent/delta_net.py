"""The gated delta net: linear attention with a recurrent state, split over the TP ranks by value head."""

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor

from dist_engine.config.model import RecurrenceSpec
from dist_engine.kernels.delta_net import DeltaNetWeights
from dist_engine.kernels.states import StateBatch, StateCache
from dist_engine.layers.context import BuildContext
from dist_engine.layers.forward_batch import ForwardBatch
from dist_engine.layers.linear import MergedLinear, RowParallelLinear, Shard
from dist_engine.layers.recurrent.base import ROW_ALIGNMENT, LocalHeads, RecurrentLayer
from dist_engine.layers.residual import Input
from dist_engine.layers.source import Slice
from dist_engine.parallel.layout import scale, split_evenly

# Queries, keys, values, output gates, betas and decays.
Projection = Literal["q", "k", "v", "z", "b", "a"]
# Where a checkpoint keeps a projection of some heads: key heads for the first two, and else value heads.
Projections = Callable[[str, RecurrenceSpec, Projection, range], list[Shard]]


def channels(spec: RecurrenceSpec, kind: Projection, heads: range) -> range:
    """Return some heads' channels of the convolution, which has all queries, then all keys and then all values."""
    start = "qkv".index(kind) * spec.key_heads * spec.key_dim
    columns = scale(heads, spec.value_dim if kind == "v" else spec.key_dim)
    return range(start + columns.start, start + columns.stop)


def count_channels(spec: RecurrenceSpec) -> int:
    return channels(spec, "v", range(spec.value_heads)).stop


class GatedDeltaNet(RecurrentLayer):
    def __init__(self, context: BuildContext, name: str, index: int, projections: Projections) -> None:
        super().__init__(context, index)
        spec = context.model.layers[index].recurrence
        assert spec is not None
        weights = context.weights
        value_heads, key_heads, group, offset = LocalHeads.of(spec, context.rank)

        def shards(*parts: tuple[Projection, range]) -> list[Shard]:
            return [shard for kind, heads in parts for shard in projections(name, spec, kind, heads)]

        convolved: list[tuple[Projection, range]] = [("q", key_heads), ("k", key_heads), ("v", value_heads)]
        # Some more rows, which nothing reads.
        padding = range(min(-2 * len(value_heads) % ROW_ALIGNMENT, spec.value_heads))
        qkvz = shards(*convolved, ("z", value_heads))
        ba = shards(("b", value_heads), ("a", value_heads), ("a", padding))  # often unquantized, unlike the rest
        self.in_proj = MergedLinear(context, context.model.hidden_size, qkvz, ba)

        def per_head(tensor: str) -> Tensor:
            return weights.tensor(Slice(f"{name}.{tensor}", (spec.value_heads,), value_heads), dtype=torch.float32)

        conv_shape = (count_channels(spec), 1, spec.conv_taps)
        conv = [Slice(f"{name}.conv1d.weight", conv_shape, channels(spec, kind, heads)) for kind, heads in convolved]
        self._weights = DeltaNetWeights(
            conv=weights.tensor(*conv),
            a_log=per_head("A_log"),
            dt_bias=per_head("dt_bias"),
            norm=weights.vector(f"{name}.norm.weight", spec.value_dim, torch.float32),
            eps=context.model.norm_eps,
            key_heads=len(key_heads),
            group=group,
            offset=offset,
            has_sigmoid_gate=spec.has_sigmoid_gate,
        )
        self._kernel = context.kernels.delta_net
        self.out_proj = RowParallelLinear(
            context,
            f"{name}.out_proj",
            spec.value_heads * spec.value_dim,
            scale(value_heads, spec.value_dim),
            cuts=context.cuts(lambda tp: split_evenly(spec.value_heads, tp), spec.value_dim),
        )

    def __call__(self, x: Input, batch: ForwardBatch) -> Tensor:
        qkvz, ba = self.in_proj(x)
        return self.out_proj(self.advance(batch, qkvz, ba))

    def _recur(self, requests: StateBatch, cache: StateCache, *per_token: Tensor) -> Tensor:
        qkvz, ba = per_token
        return self._kernel(qkvz, ba, self._weights, cache, requests)
