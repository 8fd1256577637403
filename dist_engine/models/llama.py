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

# Attention or an MLP: from the normalised stream to this TP rank's partial sum of what is added to it.
Block = Callable[[Normalized, ForwardBatch], Tensor]


def head_norms(context: BuildContext, name: str, index: int, offset: float = 0.0) -> tuple[RMSNorm, RMSNorm]:
    """The RMSNorms on each head's queries and on its keys, in the attention module `name`."""
    head_dim = context.model.layers[index].attention.head_dim
    q_norm = RMSNorm(context, f"{name}.q_norm", head_dim, offset=offset)
    k_norm = RMSNorm(context, f"{name}.k_norm", head_dim, offset=offset)
    return q_norm, k_norm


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
        spec = context.model.layers[index].attention
        local_heads = context.shapes(index).own.query
        self.qkv_proj = QKVParallelLinear(context, name, index, qkv_bias)
        self.attention = Attention(context, name, index, qk_norms, value_norm)
        self.o_proj = RowParallelLinear(
            context,
            f"{name}.o_proj",
            spec.num_heads * spec.head_dim,
            scale(local_heads, spec.head_dim),
            bias=output_bias,
            cuts=context.head_cuts(index, spec.head_dim),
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
    """A family overrides the `build_` methods for the parts in which it differs."""

    norm_offset = 0.0  # the norms multiply by this plus their weight

    def __init__(self, context: BuildContext) -> None:
        super().__init__(context)
        embedding = None
        if context.has_first_layer or (context.has_last_layer and context.model.tied_embeddings):
            embedding = VocabParallelEmbedding(context)
            self.embed_tokens = embedding
        self.layers = [self.build_layer(self.layer_name(index), index) for index in context.layers]
        if context.has_last_layer:
            self.build_output()
            self.lm_head = ParallelLMHead(context, embedding)
        self._skip_other_stages()

    def layer_name(self, index: int) -> str:
        """A layer's name in the checkpoint. A drafter's are numbered from 0 there, and after its target's here."""
        return f"model.layers.{index - self.context.model.first_layer}"

    def _skip_other_stages(self) -> None:
        """Tell the loader which tensors belong to other pipeline stages."""
        context = self.context
        all_layers = range(context.model.first_layer, context.model.num_layers)
        prefixes = [f"{self.layer_name(index)}." for index in all_layers if index not in context.layers]
        if prefixes:
            context.weights.skipped_prefixes += ("model.embed_tokens.", "model.norm.", "lm_head.", *prefixes)

    def build_layer(self, name: str, index: int) -> Layer:
        self_attn = self.build_attention(f"{name}.self_attn", index)
        mlp = self.build_mlp(f"{name}.mlp", index)
        return LlamaLayer(self.context, name, self_attn, mlp, self.norm_offset)

    def build_attention(self, name: str, index: int) -> Block:
        bias = self.context.model.attention_bias
        return LlamaAttention(self.context, name, index, qkv_bias=bias, output_bias=bias)

    def build_mlp(self, name: str, index: int) -> Block:
        return LlamaMLP(self.context, name, index)

    def build_output(self) -> None:
        """Build what `output` needs."""
        self.norm = RMSNorm(self.context, "model.norm", offset=self.norm_offset)

    def embed(self, token_ids: Tensor) -> ResidualStream:
        return self.stream(self.embed_tokens(token_ids))

    def head(self, hidden: Tensor) -> Tensor:
        return self.lm_head(hidden)
