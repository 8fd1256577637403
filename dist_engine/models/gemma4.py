"""Gemma 4: Gemma 3's frame with plain norm weights, normalised values, and a learned scale on each layer's output.

The large sizes take keys and values from one projection in their full layers, and one has experts beside each MLP.
The small sizes give each layer an embedding of its own, and their last layers attend to earlier layers' caches.
"""

import torch
from torch import Tensor

from dist_engine.config.model import MoESpec
from dist_engine.kernels import registry as kernels
from dist_engine.layers.context import BuildContext
from dist_engine.layers.embedding import VocabParallelEmbedding
from dist_engine.layers.forward_batch import ForwardBatch, ImageEmbeddings
from dist_engine.layers.linear import ReplicatedLinear
from dist_engine.layers.mlp import GatedMLP
from dist_engine.layers.moe import FusedMoE, Router
from dist_engine.layers.norm import RMSNorm
from dist_engine.layers.residual import Normalized, SandwichStream
from dist_engine.layers.source import Slice
from dist_engine.models.base import Activation, Layer
from dist_engine.models.gemma3 import Gemma3
from dist_engine.models.llama import LlamaAttention, head_norms

_PER_LAYER_INPUTS = "per-layer inputs"


class Gemma4Attention(LlamaAttention):
    def __init__(self, context: BuildContext, name: str, index: int) -> None:
        layer = context.model.layers[index]
        bias = context.model.attention_bias
        if layer.kv_from is None:
            qk_norms = head_norms(context, name, index)
        else:  # it computes no keys, but checkpoints can hold the weights
            q_norm = RMSNorm(context, f"{name}.q_norm", layer.attention.head_dim)
            qk_norms = (q_norm, q_norm)
            context.weights.elsewhere.update(f"{name}.{module}.weight" for module in ("k_proj", "v_proj", "k_norm"))
        super().__init__(context, name, index, qkv_bias=bias, output_bias=bias, qk_norms=qk_norms, value_norm=True)
        self._k_is_v = layer.k_is_v

    def __call__(self, x: Normalized, batch: ForwardBatch) -> Tensor:
        q, k, v = self.qkv_proj(x)
        if self._k_is_v:
            v = k
        return self.o_proj(self.attention(q, k, v, batch).flatten(1))


class RouterNorm:
    """The router's own norm of the stream, whose result is divided by the root of its width."""

    def __init__(self, context: BuildContext, name: str) -> None:
        size = context.model.hidden_size
        self.eps = context.model.norm_eps
        self.weight = context.weights.tensor(Slice(name, (size,), factor=size**-0.5), dtype=torch.float32)


class Gemma4MoE:
    """Experts beside the MLP. Each of the two has its own norms, before and after."""

    def __init__(self, context: BuildContext, name: str, spec: MoESpec) -> None:
        expert_scales = context.weights.vector(f"{name}.router.per_expert_scale", spec.count, torch.float32)
        router = Router(context, f"{name}.router.proj", spec, expert_scales=expert_scales)
        self.router_norm = RouterNorm(context, f"{name}.router.scale")
        self.pre_experts_norm = RMSNorm(context, f"{name}.pre_feedforward_layernorm_2")
        self.experts = FusedMoE(context, f"{name}.experts", spec, router)
        self.post_experts_norm = RMSNorm(context, f"{name}.post_feedforward_layernorm_2")
        self.post_mlp_norm = RMSNorm(context, f"{name}.post_feedforward_layernorm_1")
        self._tp = context.groups.tp

    def __call__(self, stream: SandwichStream, from_mlp: Tensor, batch: ForwardBatch) -> Tensor:
        x = stream.normalized(self.pre_experts_norm).tensor()
        routed = self._tp.all_reduce(self.experts(x, batch, stream.normalized(self.router_norm)))
        norm = self.post_experts_norm
        return kernels.add_normalized(self.post_mlp_norm(from_mlp), routed, norm.weight, norm.eps)


class PerLayerEmbedding:
    """For each layer, the mean of a token's own entry and a projection of its main embedding, at unit variance."""

    def __init__(self, context: BuildContext) -> None:
        model = context.model
        self._width = model.per_layer_input_size
        self._num_layers = model.num_layers - model.first_layer
        total = self._num_layers * self._width
        self.embed_tokens = VocabParallelEmbedding(context, "model.embed_tokens_per_layer.weight", total)
        self.projection = ReplicatedLinear(context, "model.per_layer_model_projection", model.hidden_size, total)
        self.norm = RMSNorm(context, "model.per_layer_projection_norm", self._width)
        self._kernels = context.kernels

    def __call__(self, token_ids: Tensor, embeddings: Tensor) -> Tensor:
        """[tokens, layers, width]."""
        projected = self.projection(embeddings).mul_(embeddings.shape[1] ** -0.5).view(-1, self._width)
        entries = self.embed_tokens(token_ids).view_as(projected)
        total = self._kernels.add_scaled(self.norm(projected), entries, self._width**0.5)
        return total.mul_(0.5**0.5).view(-1, self._num_layers, self._width)


class PerLayerInput:
    """A third block: the stream gates the layer's own embedding. It is small, and whole on every rank."""

    def __init__(self, context: BuildContext, name: str, index: int) -> None:
        hidden = context.model.hidden_size
        width = context.model.per_layer_input_size
        self.gate = ReplicatedLinear(context, f"{name}.per_layer_input_gate", hidden, width)
        self.projection = ReplicatedLinear(context, f"{name}.per_layer_projection", width, hidden)
        self.post_norm = RMSNorm(context, f"{name}.post_per_layer_input_norm")
        self._index = index - context.model.first_layer
        self._activation = context.model.activation
        self._activate = context.kernels.gated_activation

    def __call__(self, stream: SandwichStream, batch: ForwardBatch) -> Tensor:
        embeddings = stream.carried[_PER_LAYER_INPUTS][:, self._index]
        if batch.query_rows is not None:
            embeddings = embeddings.index_select(0, batch.query_rows)
        gate_and_up = torch.cat([self.gate(stream.hidden), embeddings], dim=1)
        return self.projection(self._activate(gate_and_up, self._activation))


class Gemma4Layer:
    def __init__(self, context: BuildContext, name: str, index: int) -> None:
        layer = context.model.layers[index]
        self.input_layernorm = RMSNorm(context, f"{name}.input_layernorm")
        self.self_attn = Gemma4Attention(context, f"{name}.self_attn", index)
        self.post_attention_layernorm = RMSNorm(context, f"{name}.post_attention_layernorm")
        self.pre_feedforward_layernorm = RMSNorm(context, f"{name}.pre_feedforward_layernorm")
        self.mlp = GatedMLP(context, f"{name}.mlp", layer.intermediate_size)
        self.moe = Gemma4MoE(context, name, layer.moe) if layer.moe else None
        self.post_feedforward_layernorm = RMSNorm(context, f"{name}.post_feedforward_layernorm")
        self.per_layer_input = PerLayerInput(context, name, index) if context.model.per_layer_input_size else None
        self.layer_scalar = context.weights.vector(f"{name}.layer_scalar", 1)
        self._tp = context.groups.tp

    def __call__(self, stream: SandwichStream, batch: ForwardBatch) -> None:
        attention_output = self._tp.all_reduce(self.self_attn(stream.normalized(self.input_layernorm), batch))
        stream.add_normalized(attention_output, self.post_attention_layernorm, batch.query_rows)
        update = self._tp.all_reduce(self.mlp(stream.normalized(self.pre_feedforward_layernorm)))
        if self.moe:
            update = self.moe(stream, update, batch)
        # The layer's scalar multiplies the stream as its last block is added.
        if self.per_layer_input:
            stream.add_normalized(update, self.post_feedforward_layernorm)
            update = self.per_layer_input(stream, batch)
            stream.add_normalized(update, self.per_layer_input.post_norm, scale=self.layer_scalar)
        else:
            stream.add_normalized(update, self.post_feedforward_layernorm, scale=self.layer_scalar)


class Gemma4(Gemma3):
    norm_offset = 0.0

    def __init__(self, context: BuildContext) -> None:
        super().__init__(context)
        self.embed_per_layer = None
        if not context.has_first_layer:
            context.weights.skipped_prefixes += ("model.embed_tokens_per_layer.", "model.per_layer_")
        elif context.model.per_layer_input_size:
            self.embed_per_layer = PerLayerEmbedding(context)

    def build_layer(self, name: str, index: int) -> Layer:
        return Gemma4Layer(self.context, name, index)

    def embed(self, token_ids: Tensor) -> SandwichStream:
        stream = super().embed(token_ids)
        if self.embed_per_layer:
            stream.carried[_PER_LAYER_INPUTS] = self.embed_per_layer(token_ids, stream.hidden)
        return stream

    def embed_with_images(self, token_ids: Tensor, images: ImageEmbeddings) -> SandwichStream:
        """An image's tokens take the padding token's entries for each layer, and a projection of their embeddings."""
        stream = super().embed(token_ids)
        stream.hidden.index_copy_(0, images.rows, images.values[:, 0])
        if self.embed_per_layer:
            assert self.tower
            padded_ids = token_ids.index_fill(0, images.rows, self.tower.config.text_config.pad_token_id)
            stream.carried[_PER_LAYER_INPUTS] = self.embed_per_layer(padded_ids, stream.hidden)
        return stream

    def activations(self) -> dict[str, Activation]:
        model = self.context.model
        activations = super().activations()
        if model.per_layer_input_size:
            shape = (model.num_layers, model.per_layer_input_size)
            activations[_PER_LAYER_INPUTS] = Activation(shape, self.context.weights.dtype)
        return activations
