"""The one decoder. Families differ only in what `ModelSpec` says."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from dist_engine.attention.contract import KVCache
from dist_engine.attention.shapes import RankShapes
from dist_engine.config.engine import EngineConfig
from dist_engine.kernels.linear import Residual, project
from dist_engine.kernels.rotary import Rotary
from dist_engine.models.checkpoint import EMBEDDING, HEAD
from dist_engine.models.layers import BuildContext, FeedForward, Step
from dist_engine.models.mixture import MixtureOfExperts
from dist_engine.models.rope import rope_table
from dist_engine.models.self_attention import GroupedAttention, LatentAttention
from dist_engine.models.weights import Catalog, Slice, Weights
from dist_engine.parallel.groups import Groups
from dist_engine.parallel.layout import ParallelRank, split_padded


class Layer:
    def __init__(self, context: BuildContext, index: int, rotary: Rotary) -> None:
        model, name = context.config.model, f"model.layers.{index}"
        self.attention_gain = context.weights.vector(f"{name}.input_layernorm.weight", model.hidden_size)
        kind = LatentAttention if model.latent else GroupedAttention
        self.attention = kind(context, f"{name}.self_attn", rotary, model.windows[index])
        self.feed_forward_gain = context.weights.vector(f"{name}.post_attention_layernorm.weight", model.hidden_size)
        self.feed_forward: MixtureOfExperts | FeedForward
        if model.experts and index in model.experts.layers:
            self.feed_forward = MixtureOfExperts(context, f"{name}.mlp")
        else:
            self.feed_forward = FeedForward(context, f"{name}.mlp", model.intermediate_size)


class Decoder:
    """One rank's part of the model, with its weights declared and not yet filled."""

    def __init__(
        self,
        config: EngineConfig,
        place: ParallelRank,
        groups: Groups,
        device: torch.device,
        catalog: Catalog | None = None,
    ) -> None:
        model = self._model = config.model
        catalog = catalog or Catalog(model.fp8)
        self.weights, self._tp = Weights(getattr(torch, config.dtype), device, catalog), groups.tp
        context = BuildContext(config, place, groups, RankShapes.of(config, place), self.weights)
        shares, padded = split_padded(model.vocab_size, place.tp)
        self._ids, shape = shares[place.tp_rank], (model.vocab_size, model.hidden_size)
        self._embedding = self._head = self.weights.declare(Slice(EMBEDDING, shape, self._ids), padded_to=padded)
        # Like transformers, trust a stored head over the config's word that it is tied.
        if catalog.has_head or not model.tied_embeddings:
            self._head = self.weights.declare(Slice(HEAD, shape, self._ids), padded_to=padded)
        table = rope_table(model.rope, config.max_model_len, device)
        table = table.to(self.weights.dtype).float()  # rounded as transformers and vLLM round it
        self.weights.bytes += table.nbytes
        rotary = Rotary(table, model.latent.kv_rank if model.latent else 0, model.rope.interleaved)
        self._layers = [Layer(context, index, rotary) for index in range(model.num_layers)]
        self._gain = self.weights.vector("model.norm.weight", model.hidden_size)

    def finish_loading(self) -> None:
        self.weights.targets.clear()
        if self._head is not self._embedding and self._model.tied_embeddings and self._head.equal(self._embedding):
            self.weights.bytes -= self._head.nbytes
            self._head = self._embedding

    def forward(self, token_ids: Tensor, caches: list[KVCache], step: Step) -> Tensor:
        """The final hidden states of all tokens, or of `step.last_tokens`."""
        stream = Residual(self._embed(token_ids), self._model.norm_eps, self._model.residual_scale)
        for layer, cache in zip(self._layers, caches, strict=True):
            # Of the other tokens, the last layer needs only the keys and values.
            kept = step.last_tokens if layer is self._layers[-1] else None
            if kept is not None and step.attend_last:
                step = replace(step, attend=dict.fromkeys(step.attend, step.attend_last))
            stream.update = self._tp.all_reduce(layer.attention(stream, layer.attention_gain, cache, step))
            if kept is not None:
                stream.total = stream.total.index_select(0, kept)
            stream.update = self._tp.all_reduce(layer.feed_forward(stream, layer.feed_forward_gain, step))
        return stream.normalized(self._gain)

    def _embed(self, token_ids: Tensor) -> Tensor:
        if self._tp.size == 1:
            x = F.embedding(token_ids, self._embedding)
        else:
            local = token_ids - self._ids.start
            elsewhere = (local < 0) | (local >= len(self._ids))
            x = F.embedding(local.masked_fill(elsewhere, 0), self._embedding).masked_fill_(elsewhere[:, None], 0)
            x = self._tp.all_reduce(x)
        return x if self._model.embedding_scale == 1 else x.mul_(self._model.embedding_scale)

    def logits(self, hidden: Tensor) -> Tensor:
        """[tokens, vocabulary], the same on every rank. The ids that were added as padding are cut off."""
        logits = project(self._head, None, hidden)
        if self._model.logits_scale != 1:
            logits.mul_(self._model.logits_scale)
        if self._tp.size > 1:
            logits = self._tp.all_gather(logits).transpose(0, 1).flatten(1)
        return logits[:, : self._model.vocab_size]
