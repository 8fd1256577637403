"""Mamba-2, split over the TP ranks by head. A rank also holds B and C of every group that its heads are in.

saved in_proj    | z | x | B | C | dt |
saved conv1d         | x | B | C |
our in_proj      | C | B | x | z | dt | padding |
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from dist_engine.config.model import RecurrenceSpec
from dist_engine.kernels import registry
from dist_engine.kernels.mamba2 import Mamba2Weights
from dist_engine.kernels.states import StateBatch, StateCache
from dist_engine.layers.context import BuildContext
from dist_engine.layers.forward_batch import ForwardBatch
from dist_engine.layers.linear import MergedLinear, RowParallelLinear, Shard
from dist_engine.layers.recurrent.base import ROW_ALIGNMENT, LocalHeads, RecurrentLayer
from dist_engine.layers.residual import Normalized
from dist_engine.layers.source import Slice
from dist_engine.parallel.layout import scale


def _shifted(rows: range, by: int) -> range:
    return range(rows.start + by, rows.stop + by)


class GroupRMSNorm:
    """An RMSNorm over each group's heads. If TP cuts through a group, the ranks all-reduce its sum of squares."""

    def __init__(self, context: BuildContext, name: str, spec: RecurrenceSpec, heads: LocalHeads) -> None:
        columns = scale(heads.value, spec.value_dim)
        self.weight = context.weights.tensor(Slice(f"{name}.weight", (spec.value_heads * spec.value_dim,), columns))
        self._eps = context.model.norm_eps
        self._spec = spec
        self._heads = heads
        self._group_width = heads.group * spec.value_dim
        self._tp = context.groups.tp
        self._holds_whole_groups = spec.key_heads % context.rank.tp == 0

    def __call__(self, x: Tensor) -> Tensor:
        if self._holds_whole_groups:
            normalized = F.rms_norm(x.unflatten(1, (-1, self._group_width)), (self._group_width,), eps=self._eps)
        else:
            normalized = self._across_ranks(x.unflatten(1, (-1, self._spec.value_dim)))
        return normalized.flatten(1).mul_(self.weight)

    def _across_ranks(self, x: Tensor) -> Tensor:
        """`x` is [tokens, local heads, head dim]."""
        local = self._heads.value
        group = self._heads.group
        by_head = F.pad(x.float().square().sum(dim=2), (local.start, self._spec.value_heads - local.stop))
        by_group = self._tp.all_reduce(by_head.unflatten(1, (-1, group)).sum(dim=2))
        factors = torch.rsqrt(by_group / self._group_width + self._eps)
        by_head = factors.unsqueeze(2).expand(-1, -1, group).flatten(1)
        return (x * by_head[:, local.start : local.stop, None]).to(x.dtype)


class Mamba2(RecurrentLayer):
    def __init__(self, context: BuildContext, name: str, index: int) -> None:
        super().__init__(context, index)
        spec = context.model.layers[index].recurrence
        assert spec is not None
        weights = context.weights
        heads = LocalHeads.of(spec, context.rank)
        inner_size = spec.value_heads * spec.value_dim
        keys_size = spec.key_heads * spec.key_dim
        num_channels = inner_size + 2 * keys_size
        columns = scale(heads.value, spec.value_dim)
        b_channels = _shifted(scale(heads.key, spec.key_dim), inner_size)
        channels = [_shifted(b_channels, keys_size), b_channels, columns]

        def in_proj(rows: range, start: int = 0) -> Shard:
            return Shard(f"{name}.in_proj", inner_size + num_channels + spec.value_heads, _shifted(rows, start))

        convolved = [in_proj(rows, start=inner_size) for rows in channels]
        time_steps = in_proj(heads.value, start=inner_size + num_channels)
        padding = in_proj(range(-len(heads.value) % ROW_ALIGNMENT))  # which nothing reads
        hidden_size = context.model.hidden_size
        self.in_proj = MergedLinear(context, hidden_size, [*convolved, in_proj(columns)], [time_steps, padding])

        def per_channel(tensor: str, *shape: int) -> Tensor:
            return weights.tensor(*(Slice(f"{name}.{tensor}", (num_channels, *shape), rows) for rows in channels))

        def per_head(tensor: str) -> Tensor:
            return weights.tensor(Slice(f"{name}.{tensor}", (spec.value_heads,), heads.value), dtype=torch.float32)

        self._weights = Mamba2Weights(
            conv=per_channel("conv1d.weight", 1, spec.conv_taps),
            conv_bias=per_channel("conv1d.bias"),
            a_log=per_head("A_log"),
            dt_bias=per_head("dt_bias"),
            skip=per_head("D"),
            key_heads=len(heads.key),
            group=heads.group,
            offset=heads.offset,
        )
        self._kernel = context.kernels.proven(registry.mamba2_scan)
        self.norm = GroupRMSNorm(context, f"{name}.norm", spec, heads)
        self.out_proj = RowParallelLinear(context, f"{name}.out_proj", inner_size, columns)

    def __call__(self, normalized: Normalized, batch: ForwardBatch) -> Tensor:
        x, dt = self.in_proj(normalized)
        return self.out_proj(self.norm(self.advance(batch, x, dt)))

    def _recur(self, requests: StateBatch, cache: StateCache, *per_token: Tensor) -> Tensor:
        x, dt = per_token
        return self._kernel(x, dt, self._weights, cache, requests)
