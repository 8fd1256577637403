"""The token embedding and the output head, each split over the TP ranks by vocabulary."""

from copy import copy
from typing import Self

import torch.nn.functional as F
from torch import Tensor

from dist_engine.layers.context import BuildContext
from dist_engine.layers.linear import Linear
from dist_engine.layers.lora.linear import EmbeddingAdapters, LinearAdapters
from dist_engine.layers.quantization import UNQUANTIZED
from dist_engine.layers.quantization.packed import PackedMethod
from dist_engine.layers.source import Slice
from dist_engine.parallel.layout import split_padded

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"


class VocabShard:
    """One TP rank's token ids. The last ranks can have fewer than the others, or none."""

    def __init__(self, context: BuildContext) -> None:
        self.vocab_size = context.model.vocab_size
        self._tp = context.groups.tp
        shares, self.padded_size = split_padded(self.vocab_size, context.rank.tp)
        self.ids = shares[context.rank.tp_rank]

    def gather(self, logits: Tensor) -> Tensor:
        """From each rank's [tokens, its ids] to [tokens, vocabulary], the same on every rank."""
        if self._tp.size == 1:
            return logits
        padding = self.padded_size - len(self.ids)
        if padding:
            logits = F.pad(logits, (0, padding))
        gathered = self._tp.all_gather(logits)  # [ranks, tokens, padded size]
        return gathered.transpose(0, 1).flatten(1)[:, : self.vocab_size]


def _declare_table(context: BuildContext, shard: VocabShard, name: str, width: int) -> Tensor:
    """A shard's rows of an unquantized [vocabulary, width] tensor, padded to the same size on all ranks."""
    part = Slice(name, (shard.vocab_size, width), shard.ids)
    return context.weights.tensor(part, padded_to=shard.padded_size)


class VocabParallelEmbedding:
    """Each rank looks up the tokens of its own shard, and an all-reduce joins them."""

    def __init__(self, context: BuildContext, name: str = EMBEDDING, width: int | None = None) -> None:
        shard = VocabShard(context)
        self.weight = _declare_table(context, shard, name, width or context.model.hidden_size)
        self._ids = shard.ids
        self._tp = context.groups.tp
        self._adapters = None
        table = Slice(name, (shard.vocab_size, self.weight.shape[1]), shard.ids)
        if context.lora and context.adapts(table):
            self._adapters = EmbeddingAdapters(context.lora, context.kernels, table, shard.padded_size)

    def without_adapters(self) -> Self:
        """The same weights, for a drafter."""
        plain = copy(self)
        plain._adapters = None
        return plain

    def __call__(self, token_ids: Tensor) -> Tensor:
        if self._tp.size == 1:
            return self._look_up(token_ids)
        local = token_ids - self._ids.start
        elsewhere = (local < 0) | (local >= len(self._ids))
        x = self._look_up(local.masked_fill(elsewhere, 0))
        x.masked_fill_(elsewhere[:, None], 0)
        return self._tp.all_reduce(x)

    def _look_up(self, local_ids: Tensor) -> Tensor:
        x = F.embedding(local_ids, self.weight)
        if self._adapters:
            self._adapters.add_to(x, local_ids)
        return x


class ParallelLMHead:
    """The logits of this rank's vocabulary shard. It shares the embedding's weight if the two are tied."""

    def __init__(self, context: BuildContext, embedding: VocabParallelEmbedding | None) -> None:
        self._context = context
        self._embedding = embedding.weight if embedding and context.model.tied_embeddings else None
        if context.model.tied_embeddings:
            context.weights.elsewhere.add(HEAD)  # an update can bring it, as a copy of the embedding
        self.shard = VocabShard(context)
        self.linear = self._packed_linear() or self._unquantized_linear()
        self._adapters = None
        rows = Slice(HEAD, (self.shard.vocab_size, context.model.hidden_size), self.shard.ids)
        if context.lora and context.adapts(rows):
            self._adapters = LinearAdapters(context.lora, context.kernels, [rows])

    def without_adapters(self) -> Self:
        """The same weights, for a drafter."""
        plain = copy(self)
        plain._adapters = None
        return plain

    def _packed_linear(self) -> Linear | None:
        """The head in 4 bits, if it is saved so. One in FP8 is dequantized, or its GEMM would round its input too."""
        context = self._context
        if context.model.tied_embeddings:
            return None
        slices = [Slice(HEAD, (self.shard.vocab_size, context.model.hidden_size), self.shard.ids)]
        method = context.weights.method_for(slices)
        if not isinstance(method, PackedMethod):
            return None
        return Linear(context.gemms(method), context.weights.matrix(method, slices))

    def _unquantized_linear(self) -> Linear:
        context = self._context
        source = context.weights.source
        weight = self._embedding
        # Like transformers, trust a stored head over the config's word that it is tied.
        if weight is None or (source is not None and source.find(HEAD) is not None):
            weight = _declare_table(context, self.shard, HEAD, context.model.hidden_size)
        return Linear(context.gemms(UNQUANTIZED), weight)

    def tie_if_equal(self) -> None:
        """Once loaded: drop a stored head that only repeats the embedding."""
        weight = self.linear.weight
        if self._embedding is not None and weight is not self._embedding and weight.equal(self._embedding):
            self._context.weights.drop(HEAD, weight)
            self.linear.weight = self._embedding

    def __call__(self, hidden: Tensor) -> Tensor:
        """[tokens, this rank's ids]."""
        logits = self.linear(hidden)[:, : len(self.shard.ids)]
        if self._adapters:
            self._adapters.add_to(logits, hidden)
        return logits
