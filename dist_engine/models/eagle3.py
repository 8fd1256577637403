"""EAGLE-3: a projection of three of the target's hidden states, a Llama layer, and a head for the commonest tokens.

The first layer's queries, keys and values read the embedding and the hidden states, side by side.
"""

import math
from typing import ClassVar

import torch
from torch import Tensor

from dist_engine.config.draft_heads import Eagle3Spec
from dist_engine.config.model import ModelSpec
from dist_engine.errors import Refusal
from dist_engine.layers.attention import Attention, QKVParallelLinear
from dist_engine.layers.context import BuildContext
from dist_engine.layers.embedding import EMBEDDING, HEAD, ParallelLMHead, VocabParallelEmbedding, VocabShard
from dist_engine.layers.forward_batch import ForwardBatch
from dist_engine.layers.linear import ReplicatedLinear, RowParallelLinear
from dist_engine.layers.mlp import GatedMLP
from dist_engine.layers.norm import RMSNorm
from dist_engine.layers.residual import ResidualStream
from dist_engine.models.base import Model, Renames
from dist_engine.models.drafter import DraftHead, with_sizes
from dist_engine.models.llama import Block, Llama, LlamaAttention, head_norms
from dist_engine.parallel.layout import scale

_ATTENTION_INPUT = "attention input"  # in the stream's `carried`: [tokens, 2 * hidden], for the first layer


def _qk_norms(context: BuildContext, name: str, index: int) -> tuple[RMSNorm, RMSNorm] | None:
    return head_norms(context, name, index) if context.model.qk_norm else None


class Eagle3FirstLayer:
    """A Llama layer whose attention reads twice the hidden size. `Eagle3.begin` applies its two input norms."""

    def __init__(self, context: BuildContext, name: str, index: int) -> None:
        layer = context.model.layers[index]
        head_dim = layer.attention.head_dim
        bias = context.model.attention_bias
        local_heads = context.shapes(index).own.query
        attention_name = f"{name}.self_attn"
        double_width = with_sizes(context, hidden_size=2 * context.model.hidden_size)
        self.input_layernorm = RMSNorm(context, f"{name}.input_layernorm")
        self.hidden_norm = RMSNorm(context, f"{name}.hidden_norm")
        self.qkv_proj = QKVParallelLinear(double_width, attention_name, index, bias)
        self.attention = Attention(context, attention_name, index, _qk_norms(context, attention_name, index))
        self.o_proj = RowParallelLinear(
            context,
            f"{attention_name}.o_proj",
            layer.attention.num_heads * head_dim,
            scale(local_heads, head_dim),
            bias=bias,
        )
        self.post_attention_layernorm = RMSNorm(context, f"{name}.post_attention_layernorm")
        self.mlp = GatedMLP(context, f"{name}.mlp", layer.intermediate_size)

    def attend(self, stream: ResidualStream, batch: ForwardBatch) -> Tensor:
        q, k, v = self.qkv_proj(stream.carried[_ATTENTION_INPUT])
        return self.attention(q, k, v, batch)

    def __call__(self, stream: ResidualStream, batch: ForwardBatch) -> None:
        stream.add(self.o_proj(self.attend(stream, batch).flatten(1)), batch.query_rows)
        stream.add(self.mlp(stream.normalized(self.post_attention_layernorm)))


class Eagle3(DraftHead, Llama):
    renames: ClassVar[Renames] = ((r"^(model\.)?midlayer\.", "model.layers.0."), (r"^model\.fc\.", "fc."))

    def __init__(self, context: BuildContext, target: Model) -> None:
        super().__init__(context, target)
        speculation = context.config.speculation
        assert speculation is not None and speculation.eagle3 is not None
        spec = speculation.eagle3
        self._spec = spec
        source = context.weights.source
        hidden_size = context.model.hidden_size
        num_features = len(spec.feature_layers)

        has_embedding = source.find(EMBEDDING) is not None if source else spec.embed_requires_grad
        self.embed_tokens = VocabParallelEmbedding(context) if has_embedding else self.target_embedding()
        self.input_norm = RMSNorm(context, "input_norm", num_features * hidden_size) if spec.norm_before_fc else None
        self.fc_norms = [RMSNorm(context, f"fc_norm.{n}") for n in range(num_features)] if spec.fc_norm else []
        self.fc = ReplicatedLinear(context, "fc", num_features * hidden_size, hidden_size)
        self.first = Eagle3FirstLayer(context, "model.layers.0", context.layers.start)
        later_layers = [self.build_layer(self.layer_name(index), index) for index in context.layers[1:]]
        self.layers = [self.first, *later_layers]
        self.norm = RMSNorm(context, "model.norm")
        self._target_ids = _read_target_ids(context, spec)
        if source and source.find(HEAD) is None and self._target_ids is None:
            self.lm_head = target.lm_head.without_adapters()
        else:
            self.lm_head = ParallelLMHead(with_sizes(context, vocab_size=spec.draft_vocab_size), None)

    @classmethod
    def owns(cls, name: str, model: ModelSpec) -> bool:
        return name not in ("d2t", "t2d") and not name.startswith("verifier_")

    def build_attention(self, name: str, index: int) -> Block:
        bias = self.context.model.attention_bias
        qk_norms = _qk_norms(self.context, name, index)
        return LlamaAttention(self.context, name, index, qkv_bias=bias, output_bias=bias, qk_norms=qk_norms)

    def finish_loading(self) -> None:
        """Drop an embedding that only repeats the target's, as most checkpoints' does."""
        embedding = self.embed_tokens
        target_embedding = getattr(self.target, "embed_tokens", None)
        if target_embedding is None or embedding.weight is target_embedding.weight:
            return
        if embedding.weight.equal(target_embedding.weight):
            self.context.weights.drop(EMBEDDING, embedding.weight)
            self.embed_tokens = target_embedding.without_adapters()

    def combine(self, features: Tensor) -> Tensor:
        x = features.flatten(1)
        if self.input_norm:
            x = self.input_norm(x)
        if self.fc_norms:
            parts = zip(self.fc_norms, x.chunk(len(self.fc_norms), dim=1), strict=True)
            x = torch.cat([norm(part) for norm, part in parts], dim=1)
        return self.fc(x)

    def begin(self, batch: ForwardBatch) -> ResidualStream:
        assert batch.target_hidden is not None
        embeddings = self.first.input_layernorm(self.embed_tokens(batch.token_ids))
        normalized = self.first.hidden_norm(batch.target_hidden)
        stream = self.stream(normalized if self._spec.norm_before_residual else batch.target_hidden)
        stream.carried[_ATTENTION_INPUT] = torch.cat([embeddings, normalized], dim=1)
        return stream

    def write_cache(self, stream: ResidualStream, batch: ForwardBatch) -> None:
        if len(self.layers) > 1:
            super().write_cache(stream, batch)
        else:
            self.first.attend(stream, batch)

    def output(self, stream: ResidualStream) -> Tensor:
        return super().output(stream) if self._spec.norm_output else stream.hidden

    def head(self, hidden: Tensor) -> Tensor:
        logits = self.lm_head(hidden if self._spec.norm_output else self.norm(hidden))
        if self._target_ids is None:
            return logits
        # Spread the head's few logits over the target's vocabulary, and keep this rank's shard of that.
        all_logits = logits.new_full((len(logits), self.context.model.vocab_size), -math.inf)
        all_logits.index_copy_(1, self._target_ids, self.lm_head.shard.gather(logits))
        local_ids = VocabShard(self.context).ids
        return all_logits[:, local_ids.start : local_ids.stop]


def _read_target_ids(context: BuildContext, spec: Eagle3Spec) -> Tensor | None:
    """The target's id for each of the head's, or None if they are the same. `d2t` holds their differences."""
    weights = context.weights
    vocab_size = context.model.vocab_size
    ids = torch.arange(spec.draft_vocab_size)
    if weights.source:
        stored = weights.source.find_key("d2t")
        if stored and stored.shape == ids.shape:
            ids += weights.source.read(stored).long()
            weights.tensors.append(ids)
        elif len(ids) < vocab_size:
            raise Refusal(f"It has no tensor d2t of {len(ids)} ids, which would name the tokens of its head.")
    if ids.min() < 0 or ids.max() >= vocab_size or len(ids.unique()) < len(ids):
        raise Refusal(f"Its tensor d2t does not name {len(ids)} different ids below {vocab_size}.")
    if ids.equal(torch.arange(vocab_size)):
        return None
    weights.bytes += ids.nbytes
    return ids.to(weights.device)
