"""Qwen2 and Qwen2.5: Llama with a bias on the queries, keys and values.

The MoE sizes have a shared expert behind a gate of its own.
"""

from dist_engine.layers.moe import SharedExpertMoE
from dist_engine.models.llama import Block, Llama, LlamaAttention


class Qwen2(Llama):
    def build_attention(self, name: str, index: int) -> Block:
        return LlamaAttention(self.context, name, index, qkv_bias=True)

    def build_mlp(self, name: str, index: int) -> Block:
        if self.context.model.layers[index].moe:
            return self.build_experts(name, index)
        return super().build_mlp(name, index)

    def build_experts(self, name: str, index: int) -> SharedExpertMoE:
        spec = self.context.model.layers[index].moe
        assert spec is not None
        shared = f"{name}.shared_expert"
        return SharedExpertMoE(self.context, name, spec, shared=shared, shared_gate=f"{shared}_gate")
