"""MiniMax-M2: Mixtral with sigmoid routing, and one RMSNorm over all query heads and one over all key heads."""

from dataclasses import replace

from torch import Tensor

from dist_engine.layers.context import BuildContext
from dist_engine.layers.forward_batch import ForwardBatch
from dist_engine.layers.kernel_table import HeadShare
from dist_engine.layers.norm import ShardedRMSNorm
from dist_engine.layers.residual import Normalized
from dist_engine.models.deepseek import DeepseekMoE
from dist_engine.models.llama import Block, LlamaAttention
from dist_engine.models.mixtral import Mixtral
from dist_engine.parallel.layout import Heads, scale


class MiniMaxAttention(LlamaAttention):
    """The norms span the TP ranks, which add up their parts of each mean square."""

    def __init__(self, context: BuildContext, name: str, index: int) -> None:
        spec = context.model.layers[index].attention
        heads = Heads(context.shapes(index).own.query, context.shapes(index).group.kv)
        dim = spec.head_dim
        q_norm = ShardedRMSNorm(context, f"{name}.q_norm", spec.num_heads * dim, scale(heads.query, dim))
        k_norm = ShardedRMSNorm(context, f"{name}.k_norm", spec.num_kv_heads * dim, scale(heads.kv, dim))
        super().__init__(context, name, index, qk_norms=(q_norm, k_norm))
        tp_ranks = [replace(context.rank, rank=rank) for rank in context.rank.tp_ranks]
        kv_heads_by_rank = [rank.group_heads(spec.num_heads, spec.num_kv_heads).kv for rank in tp_ranks]
        self._share = HeadShare(
            own=heads,
            num_heads=spec.num_heads,
            num_kv_heads=spec.num_kv_heads,
            head_dim=dim,
            num_kv_holders=kv_heads_by_rank.count(heads.kv),
            is_first_kv_holder=kv_heads_by_rank.index(heads.kv) == context.rank.tp_rank,
        )
        self._kernels = context.kernels
        self._tp = context.groups.tp

    def __call__(self, x: Normalized, batch: ForwardBatch) -> Tensor:
        q, k, v = self.qkv_proj(x)
        mean_squares = self._kernels.mean_squares(q, k, self._share, self._tp)
        return self.o_proj(self.attention(q, k, v, batch, mean_squares).flatten(1))


class MiniMaxM2(Mixtral):
    renames = (*Mixtral.renames, (r"\.mlp\.e_score_", ".mlp.gate.e_score_"))

    def build_attention(self, name: str, index: int) -> Block:
        return MiniMaxAttention(self.context, name, index)

    def build_mlp(self, name: str, index: int) -> Block:
        return DeepseekMoE(self.context, name, index)
