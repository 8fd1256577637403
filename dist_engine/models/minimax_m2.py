"""MiniMax-M2: Mixtral with sigmoid routing, and one RMSNorm over all query heads and one over all key heads."""

from dataclasses import replace

import torch
from torch import Tensor

from dist_engine.kernels import registry as kernels
from dist_engine.kernels.fixed_order import fixed_sum
from dist_engine.layers.context import BuildContext
from dist_engine.layers.forward_batch import ForwardBatch
from dist_engine.layers.norm import ShardedRMSNorm
from dist_engine.layers.residual import Normalized
from dist_engine.models.deepseek import DeepseekMoE
from dist_engine.models.llama import Block, LlamaAttention
from dist_engine.models.mixtral import Mixtral
from dist_engine.parallel.layout import scale


class MiniMaxAttention(LlamaAttention):
    """The norms span the TP ranks, which add up their parts of each mean square."""

    def __init__(self, context: BuildContext, name: str, index: int) -> None:
        spec, shapes, rank = context.model.layers[index].attention, context.shapes(index), context.rank
        q_size, k_size = spec.num_heads * spec.head_dim, spec.num_kv_heads * spec.head_dim
        q_norm = ShardedRMSNorm(context, f"{name}.q_norm", q_size, scale(shapes.own.query, spec.head_dim))
        k_norm = ShardedRMSNorm(context, f"{name}.k_norm", k_size, scale(shapes.group.kv, spec.head_dim))
        super().__init__(context, name, index, qk_norms=(q_norm, k_norm))
        # Several ranks can hold the same KV heads, which must count once.
        held = [replace(rank, rank=each).group_heads(spec.num_heads, spec.num_kv_heads).kv for each in rank.tp_ranks]
        self._shares, self._tp = (1 / q_size, 1 / (k_size * held.count(shapes.group.kv))), context.groups.tp
        self._spec, self._shapes, self._deterministic = spec, shapes, context.config.deterministic
        self._counts_keys = held.index(shapes.group.kv) == rank.tp_rank

    def __call__(self, x: Normalized, batch: ForwardBatch) -> Tensor:
        q, k, v = self.qkv_proj(x)
        if self._deterministic:
            mean_squares = self._mean_squares_in_fixed_order(q, k)
        else:
            mean_squares = self._tp.all_reduce(kernels.sum_squares(q, k, *self._shares))
        return self.o_proj(self.attention(q, k, v, batch, mean_squares).flatten(1))

    def _mean_squares_in_fixed_order(self, q: Tensor, k: Tensor) -> Tensor:
        """One rank gives each head's term and the others give zero, so that the all-reduce rounds nothing."""
        spec, query, kv = self._spec, self._shapes.own.query, self._shapes.group.kv
        terms = q.new_zeros(len(q), 2, spec.num_heads, dtype=torch.float32)
        terms[:, 0, query.start : query.stop] = fixed_sum(q.float().square()) / spec.num_heads
        if self._counts_keys:
            terms[:, 1, kv.start : kv.stop] = fixed_sum(k.float().square()) / spec.num_kv_heads
        return fixed_sum(self._tp.all_reduce(terms.flatten(1)).view_as(terms)) / spec.head_dim


class MiniMaxM2(Mixtral):
    renames = (*Mixtral.renames, (r"\.mlp\.e_score_", ".mlp.gate.e_score_"))

    def build_attention(self, name: str, index: int) -> Block:
        return MiniMaxAttention(self.context, name, index)

    def build_mlp(self, name: str, index: int) -> Block:
        return DeepseekMoE(self.context, name, index)
