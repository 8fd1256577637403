"""Qwen3: Llama with an RMSNorm on each head's queries and keys. The MoE sizes have Mixtral's experts."""

from dist_engine.models.llama import Block, Llama, LlamaAttention, head_norms
from dist_engine.models.mixtral import SparseMoE


class Qwen3(Llama):
    def build_attention(self, name: str, index: int) -> Block:
        bias = self.context.model.attention_bias
        qk_norms = head_norms(self.context, name, index)
        return LlamaAttention(self.context, name, index, qkv_bias=bias, output_bias=bias, qk_norms=qk_norms)

    def build_mlp(self, name: str, index: int) -> Block:
        if self.context.model.layers[index].moe:
            return SparseMoE(self.context, name, index)
        return super().build_mlp(name, index)
