"""GLM-4.5 to 4.7: grouped-query attention with RoPE on half of each head, and DeepSeek-V3's experts."""

from dist_engine.layers.norm import RMSNorm
from dist_engine.models.deepseek import Deepseek
from dist_engine.models.llama import Block, LlamaAttention


class Glm4Moe(Deepseek):
    def build_attention(self, name: str, index: int) -> Block:
        context, model, qk_norms = self.context, self.context.model, None
        if model.qk_norm:
            dim = model.layers[index].attention.head_dim
            qk_norms = RMSNorm(context, f"{name}.q_norm", dim), RMSNorm(context, f"{name}.k_norm", dim)
        return LlamaAttention(context, name, index, qkv_bias=model.attention_bias, qk_norms=qk_norms)
