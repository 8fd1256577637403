"""Qwen3.5 and Qwen3-Next: a gated delta net in three layers of four, and gated attention in the fourth.

Every RMSNorm outside the delta net multiplies by 1 + w. The MoE sizes have a shared expert behind a gate of its own.
The two generations differ only in how their checkpoints stack the delta net's projections.
"""

from torch import Tensor

from dist_engine.config.model import DeltaNetSpec
from dist_engine.layers.attention import Attention
from dist_engine.layers.context import BuildContext
from dist_engine.layers.forward_batch import ForwardBatch
from dist_engine.layers.linear import ColumnParallelLinear, RowParallelLinear, Shard
from dist_engine.layers.moe import SharedExpertMoE
from dist_engine.layers.norm import RMSNorm
from dist_engine.layers.recurrent.delta_net import GatedDeltaNet, Projection, channels, count_channels
from dist_engine.layers.residual import Normalized
from dist_engine.models.llama import Block, Llama
from dist_engine.parallel.layout import scale


class GatedAttention:
    """Each head's rows of `q_proj` are its query and then a gate for its output."""

    def __init__(self, context: BuildContext, name: str, index: int) -> None:
        spec, shapes, bias = context.model.layers[index].attention, context.shapes(index), context.model.attention_bias
        own, kv, dim = shapes.own.query, shapes.group.kv, spec.head_dim
        queries, gates = (
            [Shard(f"{name}.q_proj", 2 * spec.num_heads * dim, scale(range(n, n + 1), dim)) for n in halves]
            for halves in (range(2 * own.start + half, 2 * own.stop, 2) for half in (0, 1))
        )
        keys, values = (Shard(f"{name}.{kind}_proj", spec.num_kv_heads * dim, scale(kv, dim)) for kind in "kv")
        self.qkv_proj = ColumnParallelLinear(
            context, context.model.hidden_size, *queries, keys, values, *gates, bias=bias
        )
        q_norm, k_norm = (RMSNorm(context, f"{name}.{kind}_norm", dim, offset=1.0) for kind in "qk")
        self.attention = Attention(context, name, index, (q_norm, k_norm))
        cuts = context.head_cuts(index, dim)
        self.o_proj = RowParallelLinear(context, f"{name}.o_proj", spec.num_heads * dim, scale(own, dim), bias, cuts)
        self._gate = context.kernels.sigmoid_gate
        self._dim, self._heads = dim, [len(own), len(kv), len(kv), len(own)]

    def __call__(self, x: Normalized, batch: ForwardBatch) -> Tensor:
        q, k, v, gate = self.qkv_proj(x).unflatten(1, (-1, self._dim)).split_with_sizes(self._heads, dim=1)
        gate = gate if batch.query_rows is None else gate.index_select(0, batch.query_rows)
        return self.o_proj(self._gate(self.attention(q, k, v, batch).flatten(1), gate.flatten(1)))


class Qwen35(Llama):
    norm_offset = 1.0

    def build_attention(self, name: str, index: int) -> Block:
        if self.context.model.layers[index].delta_net:
            return GatedDeltaNet(self.context, name.replace("self_attn", "linear_attn"), index, self.projections)
        return GatedAttention(self.context, name, index)

    def build_mlp(self, name: str, index: int) -> Block:
        if spec := self.context.model.layers[index].moe:
            shared = f"{name}.shared_expert"
            return SharedExpertMoE(self.context, name, spec, shared=shared, shared_gate=f"{shared}_gate")
        return super().build_mlp(name, index)

    def projections(self, name: str, spec: DeltaNetSpec, kind: Projection, heads: range) -> list[Shard]:
        if kind in "qkv":
            return [Shard(f"{name}.in_proj_qkv", count_channels(spec), channels(spec, kind, heads))]
        dim = spec.value_dim if kind == "z" else 1
        return [Shard(f"{name}.in_proj_{kind}", spec.value_heads * dim, scale(heads, dim))]


class Qwen3Next(Qwen35):
    def projections(self, name: str, spec: DeltaNetSpec, kind: Projection, heads: range) -> list[Shard]:
        """The rows go by key head: its query and key, and then each kind for all of its value heads."""
        stacked, group = "qkvz" if kind in "qkvz" else "ba", spec.value_heads // spec.key_heads
        dims = {"q": spec.key_dim, "k": spec.key_dim, "v": spec.value_dim, "z": spec.value_dim, "b": 1, "a": 1}
        counts = {each: 1 if each in "qk" else group for each in stacked}
        heights = [counts[each] * dims[each] for each in stacked]
        starts = (
            head // counts[kind] * sum(heights) + sum(heights[: stacked.index(kind)]) + head % counts[kind] * dims[kind]
            for head in heads
        )
        size = spec.key_heads * sum(heights)
        return [Shard(f"{name}.in_proj_{stacked}", size, range(start, start + dims[kind])) for start in starts]
