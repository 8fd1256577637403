"""Mistral, Ministral and Mistral 3: Llama with no biases.

Their configs describe the rest: a sliding window in all layers or some, and queries that grow with their position.
"""

from dist_engine.models.llama import Block, Llama, LlamaAttention


class Mistral(Llama):
    def build_attention(self, name: str, index: int) -> Block:
        return LlamaAttention(self.context, name, index)
