"""DeepSeek-V2 to V3.2, Kimi K2 and GLM-5: MLA, and after a few dense layers, many small experts beside shared ones.

The embedding, the layers' pre-norm frame and the head are Llama's. V2 and V3 differ in how the router scores and
groups its experts, which their configs describe. In V3.2 and GLM-5 a token attends only to the keys that an indexer
picks for it, and most of GLM-5.2's layers reuse the picks of an earlier one.
"""

import torch
from torch import Tensor

from dist_engine.layers.context import BuildContext
from dist_engine.layers.forward_batch import ForwardBatch
from dist_engine.layers.indexer import Indexer
from dist_engine.layers.linear import ColumnParallelLinear, ReplicatedLinear, RowParallelLinear, Shard
from dist_engine.layers.mla import MLAAttention
from dist_engine.layers.mlp import GatedMLP
from dist_engine.layers.moe import FusedMoE, Router
from dist_engine.layers.norm import RMSNorm
from dist_engine.layers.residual import Normalized
from dist_engine.models.base import Activation
from dist_engine.models.llama import Block, Llama
from dist_engine.parallel.layout import scale

_PICKS = "picks"


class DeepseekQuery:
    """Each head's query, through a low-rank bottleneck if the model has one."""

    def __init__(self, context: BuildContext, name: str, rank: int | None, heads: int, own: range, dim: int) -> None:
        hidden, bias = context.model.hidden_size, context.model.attention_bias
        self.bottleneck = None
        if rank:
            q_a_proj = ReplicatedLinear(context, f"{name}.q_a_proj", hidden, rank, bias)
            self.bottleneck = q_a_proj, RMSNorm(context, f"{name}.q_a_layernorm", rank)
        shard = Shard(f"{name}.q_b_proj" if rank else f"{name}.q_proj", heads * dim, scale(own, dim))
        self.q_proj, self._shape = ColumnParallelLinear(context, rank or hidden, shard), (len(own), dim)

    def compress(self, x: Tensor) -> Tensor:
        if not self.bottleneck:
            return x
        q_a_proj, q_a_layernorm = self.bottleneck
        return q_a_layernorm(q_a_proj(x))

    def __call__(self, compressed: Tensor) -> Tensor:
        return self.q_proj(compressed).view(len(compressed), *self._shape)


class DeepseekAttention:
    """Keys and values are compressed into one latent for all heads. Only that and one RoPE key are cached."""

    def __init__(self, context: BuildContext, name: str, index: int) -> None:
        model, layer, own = context.model, context.model.layers[index], context.shapes(index).own.query
        heads, mla, bias = layer.attention.num_heads, layer.attention.mla, model.attention_bias
        assert mla is not None
        self._sizes = [mla.kv_lora_rank, layer.rope.dim]
        self.query = DeepseekQuery(context, name, mla.q_lora_rank, heads, own, mla.nope_dim + layer.rope.dim)
        self.kv_a_proj = ReplicatedLinear(
            context, f"{name}.kv_a_proj_with_mqa", model.hidden_size, sum(self._sizes), bias
        )
        self.kv_a_layernorm = RMSNorm(context, f"{name}.kv_a_layernorm", mla.kv_lora_rank)
        self.indexer = Indexer(context, f"{name}.indexer", index) if layer.indexer else None
        self._sparse = layer.attention.top_k is not None
        if self._sparse and not self.indexer:  # it reuses an earlier layer's picks, but may have been saved with one
            context.weights.skipped_prefixes += (f"{name}.indexer.",)
        self.attention = MLAAttention(context, name, index, mla)
        dim, cuts = mla.value_dim, context.head_cuts(index, mla.value_dim)
        self.o_proj = RowParallelLinear(context, f"{name}.o_proj", heads * dim, scale(own, dim), bias, cuts)

    def __call__(self, normalized: Normalized, batch: ForwardBatch) -> Tensor:
        x, carried = normalized.tensor(), normalized.stream.carried
        compressed = self.query.compress(x)
        if self.indexer:
            carried[_PICKS] = self.indexer(x, compressed, batch)
        latent, k_rope = self.kv_a_proj(x).split_with_sizes(self._sizes, dim=1)
        picks = carried[_PICKS] if self._sparse else None
        out = self.attention(self.query(compressed), self.kv_a_layernorm(latent), k_rope, batch, picks)
        return self.o_proj(out.flatten(1))


class DeepseekMoE:
    def __init__(self, context: BuildContext, name: str, index: int) -> None:
        spec = context.model.layers[index].moe
        assert spec is not None
        self.experts = FusedMoE(context, f"{name}.experts", spec, Router(context, f"{name}.gate", spec, torch.float32))
        self.shared_experts = None
        if spec.shared_width:
            self.shared_experts = GatedMLP(context, f"{name}.shared_experts", spec.shared_width)

    def __call__(self, normalized: Normalized, batch: ForwardBatch) -> Tensor:
        x = normalized.tensor()
        routed = self.experts(x, batch)
        return routed if self.shared_experts is None else routed.add_(self.shared_experts(x))


class Deepseek(Llama):
    renames = ((r"^model\.blocks\.", "model.layers."),)  # as transformers saves Kimi K2.5

    def build_attention(self, name: str, index: int) -> Block:
        return DeepseekAttention(self.context, name, index)

    def build_mlp(self, name: str, index: int) -> Block:
        if self.context.model.layers[index].moe:
            return DeepseekMoE(self.context, name, index)
        return super().build_mlp(name, index)

    def activations(self) -> dict[str, Activation]:
        model = self.context.model
        # Picks are almost as large as the hidden states, so they are sent only if some stage begins by reusing them.
        firsts = (model.layers[stage.start] for stage in self.context.config.stages)
        top_k = next((layer.attention.top_k for layer in firsts if layer.attention.top_k and not layer.indexer), None)
        return super().activations() | ({_PICKS: Activation((top_k,), torch.int32)} if top_k else {})
