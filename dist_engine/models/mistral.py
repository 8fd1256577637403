"""Mistral: Llama with no biases, and with a sliding window in all layers or some, which its config describes."""

from dist_engine.models.llama import Block, Llama, LlamaAttention


class Mistral(Llama):
    def build_attention(self, name: str, index: int) -> Block:
        return LlamaAttention(self.context, name, index)
