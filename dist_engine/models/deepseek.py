"""DeepSeek-V2 to V3.2, Kimi K2 and GLM-5: MLA, and after a few dense layers, many small experts beside shared ones.

The embedding, the layers' pre-norm frame and the head are Llama's. V2 and V3 differ in how the router scores and
groups its experts, which their configs describe. In V3.2 and GLM-5 a token attends only to the keys that an indexer
selects for it, and most of GLM-5.2's layers reuse the top-k indices of an earlier one.
"""

from typing import ClassVar

import torch
from torch import Tensor

from dist_engine.layers.context import BuildContext
from dist_engine.layers.forward_batch import ForwardBatch
from dist_engine.layers.indexer import Indexer, PooledIndexer
from dist_engine.layers.linear import ColumnParallelLinear, MergedLinear, RowParallelLinear, Shard
from dist_engine.layers.mla import MLAAttention
from dist_engine.layers.moe import SharedExpertMoE
from dist_engine.layers.norm import RMSNorm
from dist_engine.layers.residual import Normalized, as_tensor, norm_of
from dist_engine.models.base import Activation, Renames
from dist_engine.models.llama import Block, Llama
from dist_engine.parallel.layout import scale

_TOP_K_INDICES = "top-k indices"


class DeepseekAttention:
    """Keys and values are compressed into one latent for all heads. Only that and one RoPE key are cached.

    Most models compress the queries too, to `q_lora_rank` columns.
    """

    def __init__(self, context: BuildContext, name: str, index: int) -> None:
        layer = context.model.layers[index]
        local_heads = context.shapes(index).own.query
        hidden = context.model.hidden_size
        bias = context.model.attention_bias
        heads = layer.attention.num_heads
        mla = layer.attention.mla
        assert mla is not None
        query_dim = mla.nope_dim + layer.rope.dim
        self._query_shape = (len(local_heads), query_dim)
        kv_a_proj = Shard(f"{name}.kv_a_proj_with_mqa", mla.kv_lora_rank + layer.rope.dim)
        self.compresses_queries = bool(mla.q_lora_rank)
        if mla.q_lora_rank:
            q_a_proj = Shard(f"{name}.q_a_proj", mla.q_lora_rank)
            self.qkv_a_proj = MergedLinear(context, hidden, [q_a_proj], [kv_a_proj], bias=bias)
            self.q_a_layernorm = RMSNorm(context, f"{name}.q_a_layernorm", mla.q_lora_rank)
            q_b_proj = Shard(f"{name}.q_b_proj", heads * query_dim, scale(local_heads, query_dim))
            self.q_proj = ColumnParallelLinear(context, mla.q_lora_rank, q_b_proj)
        else:
            q_proj = Shard(f"{name}.q_proj", heads * query_dim, scale(local_heads, query_dim))
            self.q_proj = ColumnParallelLinear(context, hidden, q_proj)
            self.kv_a_proj = ColumnParallelLinear(context, hidden, kv_a_proj, bias=bias)
        self.indexer = None
        if layer.indexer:
            indexer_class = PooledIndexer if layer.indexer.pool_size > 1 else Indexer
            self.indexer = indexer_class(context, f"{name}.indexer", index)
        self._sparse = layer.attention.top_k is not None
        if self._sparse and not self.indexer:  # it reuses earlier indices, but may have been saved with one
            context.weights.skipped_prefixes += (f"{name}.indexer.",)
        self.attention = MLAAttention(context, name, index, mla)
        self.o_proj = RowParallelLinear(
            context,
            f"{name}.o_proj",
            heads * mla.value_dim,
            scale(local_heads, mla.value_dim),
            bias=bias,
            cuts=context.head_cuts(index, mla.value_dim),
        )

    def __call__(self, normalized: Normalized, batch: ForwardBatch) -> Tensor:
        carried = normalized.stream.carried
        if self.indexer:
            x = self.qkv_a_proj.normalize(normalized)
            compressed_q, kv = self.qkv_a_proj(x)
            compressed_q = self.q_a_layernorm(compressed_q)
            carried[_TOP_K_INDICES] = self.indexer(as_tensor(x), compressed_q, batch)
            q = self.q_proj(compressed_q)
        elif self.compresses_queries:
            compressed_q, kv = self.qkv_a_proj(normalized)
            q = self.q_proj(norm_of(compressed_q, self.q_a_layernorm))
        else:
            x = normalized.tensor()
            q = self.q_proj(x)
            kv = self.kv_a_proj(x)
        top_k_indices = carried[_TOP_K_INDICES] if self._sparse else None
        out = self.attention(q.unflatten(1, self._query_shape), kv, batch, top_k_indices)
        return self.o_proj(out.flatten(1))


class DeepseekMoE(SharedExpertMoE):
    def __init__(self, context: BuildContext, name: str, index: int) -> None:
        spec = context.model.layers[index].moe
        assert spec is not None
        super().__init__(context, name, spec, shared=f"{name}.shared_experts", router_in_float32=True)


class Deepseek(Llama):
    renames: ClassVar[Renames] = ((r"^model\.blocks\.", "model.layers."),)  # as transformers saves Kimi K2.5

    def build_attention(self, name: str, index: int) -> Block:
        return DeepseekAttention(self.context, name, index)

    def build_mlp(self, name: str, index: int) -> Block:
        if self.context.model.layers[index].moe:
            return DeepseekMoE(self.context, name, index)
        return super().build_mlp(name, index)

    def activations(self) -> dict[str, Activation]:
        activations = super().activations()
        # Top-k indices are almost as large as the hidden states, so they are sent only if a stage starts with them.
        for stage in self.context.config.stages:
            first_layer = self.context.model.layers[stage.start]
            if first_layer.attention.top_k and not first_layer.indexer:
                activations[_TOP_K_INDICES] = Activation((first_layer.attention.top_k,), torch.int32)
        return activations
