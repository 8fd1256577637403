"""Llama: pre-norm layers of grouped-query attention with RoPE, and a SwiGLU MLP. Most families vary it."""

from collections.abc import Callable

from torch import Tensor

from dist_engine.layers.attention import Attention, QKVParallelLinear
from dist_engine.layers.context import BuildContext
from dist_engine.layers.embedding import ParallelLMHead, VocabParallelEmbedding
from dist_engine.layers.forward_batch import ForwardBatch
from dist_engine.layers.linear import RowParallelLinear
from dist_engine.layers.mlp import GatedMLP
from dist_engine.layers.norm import RMSNorm
from dist_engine.layers.residual import Norm, Normalized, ResidualStream
from dist_engine.models.base import Layer, Model
from dist_engine.parallel.layout import scale

# Half of a layer: from the normalised stream to this TP rank's term of what is added to it.
Block = Callable[[Normalized, ForwardBatch], Tensor]


class LlamaAttention:
    def __init__(
        self,
        context: BuildContext,
        name: str,
        index: int,
        qkv_bias: bool = False,
        output_bias: bool = False,
        qk_norms: tuple[Norm, Norm] | None = None,
        value_norm: bool = False,
    ) -> None:
        spec, own = context.model.layers[index].attention, context.shapes(index).own.query
        self.qkv_proj = QKVParallelLinear(context, name, index, qkv_bias)
        self.attention = Attention(context, name, index, qk_norms, value_norm)
        dim, cuts = spec.head_dim, context.head_cuts(index, spec.head_dim)
        self.o_proj = RowParallelLinear(
            context, f"{name}.o_proj", spec.num_heads * dim, scale(own, dim), output_bias, cuts
        )

    def __call__(self, x: Normalized, batch: ForwardBatch) -> Tensor:
        q, k, v = self.qkv_proj(x)
        return self.o_proj(self.attention(q, k, v, batch).flatten(1))


class LlamaMLP:
    def __init__(self, context: BuildContext, name: str, index: int) -> None:
        self.mlp = GatedMLP(context, name, context.model.layers[index].intermediate_size)

    def __call__(self, x: Normalized, batch: ForwardBatch) -> Tensor:
        return self.mlp(x)


class LlamaLayer:
    def __init__(self, context: BuildContext, name: str, self_attn: Block, mlp: Block, norm_offset: float) -> None:
        self.input_layernorm = RMSNorm(context, f"{name}.input_layernorm", offset=norm_offset)
        self.self_attn = self_attn
        self.post_attention_layernorm = RMSNorm(context, f"{name}.post_attention_layernorm", offset=norm_offset)
        self.mlp = mlp

    def __call__(self, stream: ResidualStream, batch: ForwardBatch) -> None:
        stream.add(self.self_attn(stream.normalized(self.input_layernorm), batch), batch.query_rows)
        stream.add(self.mlp(stream.normalized(self.post_attention_layernorm), batch))


class Llama(Model):
    norm_offset = 0.0

    def __init__(self, context: BuildContext) -> None:
        super().__init__(context)
        model, embedding = context.model, None
        names = {model.first_layer + n: f"model.layers.{n}" for n in range(model.num_layers - model.first_layer)}
        if context.has_first_layer or (context.has_last_layer and model.tied_embeddings):
            embedding = self.embed_tokens = VocabParallelEmbedding(context)
        self.layers = [self.build_layer(names.pop(index), index) for index in context.layers]
        if context.has_last_layer:
            self.norm = RMSNorm(context, "model.norm", offset=self.norm_offset)
            self.lm_head = ParallelLMHead(context, embedding)
        if names:
            context.weights.skipped_prefixes += ("model.embed_tokens.", "model.norm.", "lm_head.")
            context.weights.skipped_prefixes += tuple(f"{name}." for name in names.values())

    def build_layer(self, name: str, index: int) -> Layer:
        self_attn, mlp = self.build_attention(f"{name}.self_attn", index), self.build_mlp(f"{name}.mlp", index)
        return LlamaLayer(self.context, name, self_attn, mlp, self.norm_offset)

    def build_attention(self, name: str, index: int) -> Block:
        bias = self.context.model.attention_bias
        return LlamaAttention(self.context, name, index, qkv_bias=bias, output_bias=bias)

    def build_mlp(self, name: str, index: int) -> Block:
        return LlamaMLP(self.context, name, index)

    def embed(self, token_ids: Tensor) -> ResidualStream:
        return self.stream(self.embed_tokens(token_ids))

    def head(self, hidden: Tensor) -> Tensor:
        return self.lm_head(hidden)
