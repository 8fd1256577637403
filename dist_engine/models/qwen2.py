"""Qwen2 and Qwen2.5: Llama with a bias on the queries, keys and values."""

from dist_engine.models.llama import Block, Llama, LlamaAttention


class Qwen2(Llama):
    def build_attention(self, name: str, index: int) -> Block:
        return LlamaAttention(self.context, name, index, qkv_bias=True)
