"""DeepSeek-V4's output projection: each group of heads goes to a low rank, and all of those to the hidden size."""

import torch
import torch.nn.functional as F
from torch import Tensor

from dist_engine.layers.context import BuildContext
from dist_engine.layers.linear import ColumnParallelLinear, Linear, RowParallelLinear, Shard
from dist_engine.layers.quantization.packed import PackedMethod
from dist_engine.parallel.layout import ceil_div, scale

# Up to so many inputs, reading the weights takes longer than multiplying every group's input by all of them.
_MAX_INPUTS_IN_ONE_GEMM = 64


class GroupedOutputProjection:
    """It is linear, so a rank that has only some of a group's heads takes the others as zero."""

    def __init__(self, context: BuildContext, name: str, index: int) -> None:
        attention = context.model.layers[index].attention
        spec = attention.compressed
        assert spec is not None
        own_heads = context.shapes(index).own.query
        group_heads = attention.num_heads // spec.output_groups
        own_groups = range(own_heads.start // group_heads, ceil_div(own_heads.stop, group_heads))
        heads_of_groups = scale(own_groups, group_heads)
        self._missing_heads = (own_heads.start - heads_of_groups.start, heads_of_groups.stop - own_heads.stop)

        rank = spec.output_rank
        height = spec.output_groups * rank
        shards = [Shard(f"{name}.o_a_proj", height, range(group * rank, (group + 1) * rank)) for group in own_groups]
        group_width = group_heads * attention.head_dim
        self._stacked: Linear | None = None
        self._by_group: list[Linear]
        method = context.weights.quantization.method_for(f"{name}.o_a_proj.weight", context.weights.source)
        if isinstance(method, PackedMethod):  # whose kernels cannot take only some rows of a matrix
            self._by_group = [ColumnParallelLinear(context, group_width, shard) for shard in shards]
        else:
            stacked = self._stacked = ColumnParallelLinear(context, group_width, *shards)
            starts = range(0, len(stacked.weight), rank)
            self._by_group = [Linear(stacked.method, stacked.weight[start : start + rank]) for start in starts]
        self.o_b_proj = RowParallelLinear(context, f"{name}.o_b_proj", height, scale(own_groups, rank))

    def __call__(self, heads: Tensor) -> Tensor:
        """From [tokens, heads, head dim] to this TP rank's partial sum."""
        if any(self._missing_heads):
            heads = F.pad(heads, (0, 0, *self._missing_heads))
        return self.o_b_proj(self._to_low_rank(heads.view(len(heads), len(self._by_group), -1)))

    def _to_low_rank(self, groups: Tensor) -> Tensor:
        tokens, num_groups, _ = groups.shape
        if num_groups == 1:
            return self._by_group[0](groups.flatten(1))
        if self._stacked and tokens * num_groups <= _MAX_INPUTS_IN_ONE_GEMM:
            all_pairs = self._stacked(groups.flatten(0, 1)).view(tokens, num_groups, num_groups, -1)
            return all_pairs.diagonal(dim1=1, dim2=2).mT.reshape(tokens, -1)
        inputs = groups.transpose(0, 1).contiguous()
        return torch.cat([linear(x) for linear, x in zip(self._by_group, inputs, strict=True)], dim=1)
