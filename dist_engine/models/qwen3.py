"""Qwen3: Llama with an RMSNorm on each head's queries and keys. The MoE sizes have Mixtral's experts."""

from dist_engine.layers.norm import RMSNorm
from dist_engine.models.llama import Block, Llama, LlamaAttention
from dist_engine.models.mixtral import SparseMoE


class Qwen3(Llama):
    def build_attention(self, name: str, index: int) -> Block:
        context, model = self.context, self.context.model
        dim, bias = model.layers[index].attention.head_dim, model.attention_bias
        qk_norms = RMSNorm(context, f"{name}.q_norm", dim), RMSNorm(context, f"{name}.k_norm", dim)
        return LlamaAttention(context, name, index, qkv_bias=bias, output_bias=bias, qk_norms=qk_norms)

    def build_mlp(self, name: str, index: int) -> Block:
        if self.context.model.layers[index].moe:
            return SparseMoE(self.context, name, index)
        return super().build_mlp(name, index)
