"""GLM-4.5 to 4.7: grouped-query attention with RoPE on half of each head, and DeepSeek-V3's experts."""

from dist_engine.models.deepseek import Deepseek
from dist_engine.models.llama import Block, LlamaAttention, head_norms


class Glm4Moe(Deepseek):
    def build_attention(self, name: str, index: int) -> Block:
        model = self.context.model
        qk_norms = head_norms(self.context, name, index) if model.qk_norm else None
        return LlamaAttention(self.context, name, index, qkv_bias=model.attention_bias, qk_norms=qk_norms)
