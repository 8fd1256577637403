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
from dist_engine.models.drafter import DraftHead, varied
from dist_engine.models.llama import Block, Llama, LlamaAttention
from dist_engine.parallel.layout import scale

_ATTENTION_INPUT = "attention input"


def _qk_norms(context: BuildContext, name: str, index: int) -> tuple[RMSNorm, RMSNorm] | None:
    if not context.model.qk_norm:
        return None
    dim = context.model.layers[index].attention.head_dim
    return RMSNorm(context, f"{name}.q_norm", dim), RMSNorm(context, f"{name}.k_norm", dim)


class Eagle3FirstLayer:
    def __init__(self, context: BuildContext, name: str, index: int) -> None:
        model, layer, attention = context.model, context.model.layers[index], f"{name}.self_attn"
        dim, bias, own = layer.attention.head_dim, model.attention_bias, context.shapes(index).own.query
        self.input_layernorm = RMSNorm(context, f"{name}.input_layernorm")
        self.hidden_norm = RMSNorm(context, f"{name}.hidden_norm")
        self.qkv_proj = QKVParallelLinear(varied(context, hidden_size=2 * model.hidden_size), attention, index, bias)
        self.attention = Attention(context, attention, index, _qk_norms(context, attention, index))
        self.o_proj = RowParallelLinear(
            context, f"{attention}.o_proj", layer.attention.num_heads * dim, scale(own, dim), bias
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
        speculation, source, hidden = context.config.speculation, context.weights.source, context.model.hidden_size
        assert speculation is not None and speculation.eagle3 is not None
        spec = self._spec = speculation.eagle3
        features = len(spec.feature_layers)

        has_embedding = source.find(EMBEDDING) is not None if source else spec.embed_requires_grad
        self.embed_tokens = VocabParallelEmbedding(context) if has_embedding else self.target_embedding()
        self.input_norm = RMSNorm(context, "input_norm", features * hidden) if spec.norm_before_fc else None
        self.fc_norms = [RMSNorm(context, f"fc_norm.{n}") for n in range(features) if spec.fc_norm]
        self.fc = ReplicatedLinear(context, "fc", features * hidden, hidden)
        self.first = Eagle3FirstLayer(context, "model.layers.0", context.layers.start)
        further = enumerate(context.layers[1:], start=1)
        self.layers = [self.first, *(self.build_layer(f"model.layers.{n}", index) for n, index in further)]
        self.norm = RMSNorm(context, "model.norm")
        self._target_ids = _read_target_ids(context, spec)
        if source and source.find(HEAD) is None and self._target_ids is None:
            self.lm_head = target.lm_head
        else:
            self.lm_head = ParallelLMHead(varied(context, vocab_size=spec.draft_vocab_size), None)

    @classmethod
    def owns(cls, name: str, model: ModelSpec) -> bool:
        return name not in ("d2t", "t2d") and not name.startswith("verifier_")

    def build_attention(self, name: str, index: int) -> Block:
        bias = self.context.model.attention_bias
        return LlamaAttention(self.context, name, index, bias, bias, _qk_norms(self.context, name, index))

    def finish_loading(self) -> None:
        """Most checkpoints that hold an embedding only repeat the target's."""
        own, targets = self.embed_tokens, getattr(self.target, "embed_tokens", None)
        if targets and own is not targets and own.weight.equal(targets.weight):
            self.context.weights.bytes -= own.weight.nbytes
            self.embed_tokens = targets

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
        whole = logits.new_full((len(logits), self.context.model.vocab_size), -math.inf)
        own = VocabShard(self.context).ids
        return whole.index_copy_(1, self._target_ids, self.lm_head.shard.gather(logits))[:, own.start : own.stop]


def _read_target_ids(context: BuildContext, spec: Eagle3Spec) -> Tensor | None:
    """The target's id for each of the head's, or None if they are the same. `d2t` holds their differences."""
    weights, whole = context.weights, context.model.vocab_size
    ids = torch.arange(spec.draft_vocab_size)
    if weights.source and (stored := weights.source.find_key("d2t")) and stored.shape == ids.shape:
        ids += weights.source.read(stored).long()
        weights.tensors.append(ids)
    elif weights.source and len(ids) < whole:
        raise Refusal(f"It has no tensor d2t of {len(ids)} ids, which would name the tokens of its head.")
    if ids.min() < 0 or ids.max() >= whole or len(ids.unique()) < len(ids):
        raise Refusal(f"Its tensor d2t does not name {len(ids)} different ids below {whole}.")
    if ids.equal(torch.arange(whole)):
        return None
    weights.bytes += ids.nbytes
    return ids.to(weights.device)
