"""Qwen3.5 and Qwen3-Next: a gated delta net in three layers of four, and gated attention in the fourth.

Every RMSNorm outside the delta net multiplies by 1 + w. The MoE sizes have a shared expert behind a gate of its own.
The two generations differ only in how their checkpoints stack the delta net's projections.
"""

from torch import Tensor

from dist_engine.config.model import RecurrenceSpec
from dist_engine.layers.attention import Attention
from dist_engine.layers.context import BuildContext
from dist_engine.layers.forward_batch import ForwardBatch
from dist_engine.layers.linear import ColumnParallelLinear, RowParallelLinear, Shard
from dist_engine.layers.recurrent.delta_net import GatedDeltaNet, Projection, channels, count_channels
from dist_engine.layers.residual import Input
from dist_engine.models.llama import Block, head_norms
from dist_engine.models.qwen2 import Qwen2
from dist_engine.parallel.layout import scale


class GatedAttention:
    """Attention whose output is multiplied by a sigmoid gate, which `q_proj` computes too.

    saved q_proj    | query 0 | gate 0 | query 1 | gate 1 | ...
    our qkv_proj    | queries | keys | values | gates |
    """

    def __init__(self, context: BuildContext, name: str, index: int) -> None:
        spec = context.model.layers[index].attention
        bias = context.model.attention_bias
        dim = spec.head_dim
        local_heads = context.shapes(index).own.query
        kv_heads = context.shapes(index).group.kv

        def q_proj_rows(position: int) -> Shard:
            return Shard(f"{name}.q_proj", 2 * spec.num_heads * dim, range(position * dim, (position + 1) * dim))

        queries = [q_proj_rows(2 * head) for head in local_heads]
        gates = [q_proj_rows(2 * head + 1) for head in local_heads]
        keys = Shard(f"{name}.k_proj", spec.num_kv_heads * dim, scale(kv_heads, dim))
        values = Shard(f"{name}.v_proj", spec.num_kv_heads * dim, scale(kv_heads, dim))
        self.qkv_proj = ColumnParallelLinear(
            context, context.model.hidden_size, *queries, keys, values, *gates, bias=bias
        )
        self.attention = Attention(context, name, index, head_norms(context, name, index, offset=1.0))
        self.o_proj = RowParallelLinear(
            context,
            f"{name}.o_proj",
            spec.num_heads * dim,
            scale(local_heads, dim),
            bias=bias,
            cuts=context.head_cuts(index, dim),
        )
        self._sigmoid_gate = context.kernels.sigmoid_gate
        self._head_dim = dim
        self._head_counts = [len(local_heads), len(kv_heads), len(kv_heads), len(local_heads)]

    def __call__(self, x: Input, batch: ForwardBatch, top_k_indices: Tensor | None = None) -> Tensor:
        heads = self.qkv_proj(x).unflatten(1, (-1, self._head_dim))
        q, k, v, gate = heads.split_with_sizes(self._head_counts, dim=1)
        if batch.query_rows is not None:
            gate = gate.index_select(0, batch.query_rows)
        out = self.attention(q, k, v, batch, top_k_indices=top_k_indices)
        return self.o_proj(self._sigmoid_gate(out.flatten(1), gate.flatten(1)))


class Qwen35(Qwen2):
    norm_offset = 1.0

    def build_attention(self, name: str, index: int) -> Block:
        if self.context.model.layers[index].recurrence:
            return GatedDeltaNet(self.context, name.replace("self_attn", "linear_attn"), index, self.projections)
        return GatedAttention(self.context, name, index)

    def projections(self, name: str, spec: RecurrenceSpec, kind: Projection, heads: range) -> list[Shard]:
        """Where the checkpoint keeps one of the delta net's projections, for some heads."""
        if kind in "qkv":
            return [Shard(f"{name}.in_proj_qkv", count_channels(spec), channels(spec, kind, heads))]
        dim = spec.value_dim if kind == "z" else 1
        return [Shard(f"{name}.in_proj_{kind}", spec.value_heads * dim, scale(heads, dim))]


class Qwen3Next(Qwen35):
    def projections(self, name: str, spec: RecurrenceSpec, kind: Projection, heads: range) -> list[Shard]:
        """Two matrices hold all six projections, with a band of rows for each key head. With two value heads to each:

        in_proj_qkvz    | q | k | v v | z z |    | q | k | v v | z z |    ...
        in_proj_ba      | b b | a a |            | b b | a a |            ...
        """
        stacked = "qkvz" if kind in "qkvz" else "ba"
        group = spec.value_heads // spec.key_heads
        head_rows = {"q": spec.key_dim, "k": spec.key_dim, "v": spec.value_dim, "z": spec.value_dim, "b": 1, "a": 1}
        heads_in_band = {"q": 1, "k": 1, "v": group, "z": group, "b": group, "a": group}
        part_rows = [heads_in_band[part] * head_rows[part] for part in stacked]
        band_rows = sum(part_rows)
        offset_in_band = sum(part_rows[: stacked.index(kind)])

        shards = []
        for head in heads:
            band, head_in_band = divmod(head, heads_in_band[kind])
            start = band * band_rows + offset_in_band + head_in_band * head_rows[kind]
            rows = range(start, start + head_rows[kind])
            shards.append(Shard(f"{name}.in_proj_{stacked}", spec.key_heads * band_rows, rows))
        return shards
