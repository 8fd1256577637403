"""Kimi delta attention (KDA): a delta net that decays by channel, split over the TP ranks by head."""

import torch
from torch import Tensor

from dist_engine.config.model import RecurrenceSpec
from dist_engine.kernels import registry
from dist_engine.kernels.kda import KdaWeights
from dist_engine.kernels.states import StateBatch, StateCache
from dist_engine.layers.context import BuildContext
from dist_engine.layers.forward_batch import ForwardBatch
from dist_engine.layers.linear import ColumnParallelLinear, MergedLinear, RowParallelLinear, Shard
from dist_engine.layers.recurrent.base import LocalHeads, RecurrentLayer
from dist_engine.layers.recurrent.delta_net import Projection, channels, count_channels
from dist_engine.layers.residual import Normalized
from dist_engine.layers.source import Slice
from dist_engine.parallel.layout import scale

_CONVOLVED: tuple[Projection, ...] = ("q", "k", "v")


class KimiDeltaAttention(RecurrentLayer):
    """The forget gate `f` and the output gate `g` are low-rank projections, whose rank is a head's size."""

    def __init__(self, context: BuildContext, name: str, index: int) -> None:
        super().__init__(context, index)
        spec = context.model.layers[index].recurrence
        assert spec is not None and spec.min_log_decay is not None
        weights = context.weights
        heads = LocalHeads.of(spec, context.rank).value
        dim = spec.key_dim
        width = spec.value_heads * dim
        local_width = scale(heads, dim)

        qkv = [Shard(f"{name}.{kind}_proj", width, local_width) for kind in _CONVOLVED]
        f_a = Shard(f"{name}.f_a_proj", dim)
        g_a = Shard(f"{name}.g_a_proj", dim)
        b = Shard(f"{name}.b_proj", spec.value_heads, heads)
        self.in_proj = MergedLinear(context, context.model.hidden_size, qkv, [f_a], [g_a], [b])
        self.f_b_proj = ColumnParallelLinear(context, dim, Shard(f"{name}.f_b_proj", width, local_width))
        self.g_b_proj = ColumnParallelLinear(context, dim, Shard(f"{name}.g_b_proj", width, local_width))
        self._weights = KdaWeights(
            conv=weights.tensor(*_conv_slices(context, name, spec, heads), dtype=torch.float32),
            a_log=weights.tensor(Slice(f"{name}.A_log", (spec.value_heads,), heads), dtype=torch.float32),
            dt_bias=weights.tensor(Slice(f"{name}.dt_bias", (width,), local_width), dtype=torch.float32),
            norm=weights.vector(f"{name}.o_norm.weight", dim, torch.float32),
            eps=context.model.norm_eps,
            min_log_decay=spec.min_log_decay,
            key_heads=len(heads),
        )
        self._kernel = context.kernels.proven(registry.chunked_kda)
        self.o_proj = RowParallelLinear(context, f"{name}.o_proj", width, local_width)

    def __call__(self, normalized: Normalized, batch: ForwardBatch) -> Tensor:
        qkv, f_a, g_a, b = self.in_proj(normalized)
        forget = self.f_b_proj(f_a.contiguous())
        gates = self.g_b_proj(g_a.contiguous())
        return self.o_proj(self.advance(batch, qkv, b, forget, gates))

    def _recur(self, requests: StateBatch, cache: StateCache, *per_token: Tensor) -> Tensor:
        qkv, b, forget, gates = per_token
        return self._kernel(qkv, b, forget, gates, self._weights, cache, requests)


def _conv_slices(context: BuildContext, name: str, spec: RecurrenceSpec, heads: range) -> list[Slice]:
    """Return some heads' filters. They are published as three tensors, which transformers joins."""
    source = context.weights.source
    joined = f"{name}.conv1d.weight"
    if source and source.find(joined):
        shape = (count_channels(spec), 1, spec.conv_taps)
        return [Slice(joined, shape, channels(spec, kind, heads)) for kind in _CONVOLVED]
    shape = (spec.value_heads * spec.key_dim, 1, spec.conv_taps)
    return [Slice(f"{name}.{kind}_conv1d.weight", shape, scale(heads, spec.key_dim)) for kind in _CONVOLVED]
