"""Gemma 3: a norm before and after each block, QK norms, and five windowed layers to each full one.

Every norm multiplies by 1 + w. The config gives each layer its window and its RoPE.
"""

from functools import partial

import torch
from torch import Tensor

from dist_engine.layers.context import BuildContext
from dist_engine.layers.forward_batch import ForwardBatch
from dist_engine.layers.mlp import GatedMLP
from dist_engine.layers.norm import RMSNorm
from dist_engine.layers.residual import SandwichStream
from dist_engine.models.base import Layer
from dist_engine.models.llama import Llama, LlamaAttention, head_norms


class Gemma3Layer:
    def __init__(self, context: BuildContext, name: str, index: int) -> None:
        layer = context.model.layers[index]
        bias = context.model.attention_bias
        norm = partial(RMSNorm, offset=1.0)
        qk_norms = head_norms(context, f"{name}.self_attn", index, offset=1.0)
        self.input_layernorm = norm(context, f"{name}.input_layernorm")
        self.self_attn = LlamaAttention(
            context, f"{name}.self_attn", index, qkv_bias=bias, output_bias=bias, qk_norms=qk_norms
        )
        self.post_attention_layernorm = norm(context, f"{name}.post_attention_layernorm")
        self.pre_feedforward_layernorm = norm(context, f"{name}.pre_feedforward_layernorm")
        self.mlp = GatedMLP(context, f"{name}.mlp", layer.intermediate_size)
        self.post_feedforward_layernorm = norm(context, f"{name}.post_feedforward_layernorm")
        self._tp = context.groups.tp

    def __call__(self, stream: SandwichStream, batch: ForwardBatch) -> None:
        attention_output = self._tp.all_reduce(self.self_attn(stream.normalized(self.input_layernorm), batch))
        stream.add_normalized(attention_output, self.post_attention_layernorm, batch.query_rows)
        mlp_output = self._tp.all_reduce(self.mlp(stream.normalized(self.pre_feedforward_layernorm)))
        stream.add_normalized(mlp_output, self.post_feedforward_layernorm)


class Gemma3(Llama):
    norm_offset = 1.0

    def __init__(self, context: BuildContext) -> None:
        super().__init__(context)
        # Rounded to the model's type, as it was in training.
        self._embedding_scale = torch.tensor(context.model.embedding_scale, dtype=context.weights.dtype).item()

    def build_layer(self, name: str, index: int) -> Layer:
        return Gemma3Layer(self.context, name, index)

    def stream(self, hidden: Tensor) -> SandwichStream:
        return SandwichStream(hidden, self.context.groups.tp)

    def embed(self, token_ids: Tensor) -> SandwichStream:
        return self.stream(self.embed_tokens(token_ids).mul_(self._embedding_scale))

    def head(self, hidden: Tensor) -> Tensor:
        logits = self.lm_head(hidden)
        cap = self.context.model.logits_cap
        return logits if cap is None else logits.div_(cap).tanh_().mul_(cap)
