"""The gated delta net: linear attention with a recurrent state, split over the TP ranks by value head."""

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor

from dist_engine.config.model import DeltaNetSpec
from dist_engine.kernels.delta_net import DeltaNetWeights
from dist_engine.layers.context import BuildContext
from dist_engine.layers.forward_batch import ForwardBatch
from dist_engine.layers.linear import MergedLinear, RowParallelLinear, Shard
from dist_engine.layers.residual import Normalized
from dist_engine.layers.source import Slice
from dist_engine.parallel.layout import ceil_div, scale, split_evenly

# Queries, keys, values, output gates, betas and decays.
Projection = Literal["q", "k", "v", "z", "b", "a"]
# Where a checkpoint keeps a projection of some heads: key heads for the first two, and else value heads.
Projections = Callable[[str, DeltaNetSpec, Projection, range], list[Shard]]


def channels(spec: DeltaNetSpec, kind: Projection, heads: range) -> range:
    """Of all the queries, then all the keys and then all the values."""
    start = "qkv".index(kind) * spec.key_heads * spec.key_dim
    own = scale(heads, spec.value_dim if kind == "v" else spec.key_dim)
    return range(start + own.start, start + own.stop)


def count_channels(spec: DeltaNetSpec) -> int:
    return channels(spec, "v", range(spec.value_heads)).stop


class GatedDeltaNet:
    def __init__(self, context: BuildContext, name: str, index: int, projections: Projections) -> None:
        spec, weights, hidden = context.model.layers[index].delta_net, context.weights, context.model.hidden_size
        assert spec is not None
        group, own = (
            spec.value_heads // spec.key_heads,
            split_evenly(spec.value_heads, context.rank.tp)[context.rank.tp_rank],
        )
        keys = range(own.start // group, ceil_div(own.stop, group))
        convolved: list[tuple[Projection, range]] = [("q", keys), ("k", keys), ("v", own)]
        # More rows, which nothing reads, keep the output's rows aligned.
        padding = range(min(-2 * len(own) % 8, spec.value_heads))
        rates: list[tuple[Projection, range]] = [("b", own), ("a", own), ("a", padding)]
        wide = [shard for part in (*convolved, ("z", own)) for shard in projections(name, spec, *part)]
        narrow = [shard for part in rates for shard in projections(name, spec, *part)]
        self.in_proj = MergedLinear(context, hidden, wide, narrow)  # quantized checkpoints mostly keep those in 16 bits

        def by_head(tensor: str) -> Tensor:
            return weights.tensor(Slice(f"{name}.{tensor}", (spec.value_heads,), own), dtype=torch.float32)

        conv = f"{name}.conv1d.weight", (count_channels(spec), 1, spec.conv_taps)
        self._index, self._weights = (
            index,
            DeltaNetWeights(
                conv=weights.tensor(*(Slice(*conv, channels(spec, *part)) for part in convolved)),
                a_log=by_head("A_log"),
                dt_bias=by_head("dt_bias"),
                norm=weights.vector(f"{name}.norm.weight", spec.value_dim, torch.float32),
                eps=context.model.norm_eps,
                key_heads=len(keys),
                group=group,
                offset=own.start % group,
            ),
        )
        self.out_proj = RowParallelLinear(
            context,
            f"{name}.out_proj",
            spec.value_heads * spec.value_dim,
            scale(own, spec.value_dim),
            cuts=context.cuts(lambda tp: split_evenly(spec.value_heads, tp), spec.value_dim),
        )

    def __call__(self, normalized: Normalized, batch: ForwardBatch) -> Tensor:
        assert batch.states is not None
        qkvz, ba = self.in_proj(normalized)
        return self.out_proj(batch.states.attend(qkvz, ba, self._weights, batch.state_caches[self._index]))
