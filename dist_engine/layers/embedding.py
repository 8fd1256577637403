"""The token embedding and the output head, each split over the TP ranks by vocabulary."""

import torch.nn.functional as F
from torch import Tensor

from dist_engine.layers.context import BuildContext
from dist_engine.layers.linear import Linear
from dist_engine.layers.quantization import UNQUANTIZED
from dist_engine.layers.quantization.packed import PackedMethod
from dist_engine.layers.source import Slice
from dist_engine.parallel.layout import split_padded

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


class VocabShard:
    """One TP rank's token ids. The last ranks can have fewer than the others, or none."""

    def __init__(self, context: BuildContext) -> None:
        self.vocab_size, self._tp = context.model.vocab_size, context.groups.tp
        shares, self.padded_size = split_padded(self.vocab_size, context.rank.tp)
        self.ids = shares[context.rank.tp_rank]

    def gather(self, logits: Tensor) -> Tensor:
        """From each rank's [tokens, its ids] to [tokens, vocabulary], the same on every rank."""
        if self._tp.size == 1:
            return logits
        if padding := self.padded_size - len(self.ids):
            logits = F.pad(logits, (0, padding))
        return self._tp.all_gather(logits).transpose(0, 1).flatten(1)[:, : self.vocab_size]


def _declare(context: BuildContext, name: str, width: int) -> tuple[Tensor, range]:
    shard = VocabShard(context)
    whole = (shard.vocab_size, width)
    return context.weights.tensor(Slice(name, whole, shard.ids), padded_to=shard.padded_size), shard.ids


class VocabParallelEmbedding:
    def __init__(self, context: BuildContext, name: str = EMBEDDING, width: int | None = None) -> None:
        self.weight, self._ids = _declare(context, name, width or context.model.hidden_size)
        self._tp = context.groups.tp

    def __call__(self, token_ids: Tensor) -> Tensor:
        if self._tp.size == 1:
            return F.embedding(token_ids, self.weight)
        local = token_ids - self._ids.start
        elsewhere = (local < 0) | (local >= len(self._ids))
        x = F.embedding(local.masked_fill(elsewhere, 0), self.weight).masked_fill_(elsewhere[:, None], 0)
        return self._tp.all_reduce(x)


class ParallelLMHead:
    def __init__(self, context: BuildContext, embedding: VocabParallelEmbedding | None) -> None:
        self._context, source = context, context.weights.source
        self._embedding = embedding.weight if embedding and context.model.tied_embeddings else None
        # Like transformers, trust a stored head over the config's word that it is tied.
        untied = self._embedding is None or (source is not None and source.find(HEAD) is not None)
        self.shard, hidden = VocabShard(context), context.model.hidden_size
        slices = [Slice(HEAD, (self.shard.vocab_size, hidden), self.shard.ids)]
        # A head in FP8 is dequantized, since its GEMMs would round the hidden states too.
        if not context.model.tied_embeddings and isinstance(method := context.weights.method_for(slices), PackedMethod):
            self.linear = Linear(context.gemms(method), context.weights.matrix(method, slices))
        else:
            weight = _declare(context, HEAD, hidden)[0] if untied else self._embedding
            self.linear = Linear(context.gemms(UNQUANTIZED), weight)

    def tie_if_equal(self) -> None:
        """Once loaded: drop a stored head that only repeats the embedding."""
        own = self.linear.weight
        if self._embedding is not None and own is not self._embedding and own.equal(self._embedding):
            self._context.weights.bytes -= own.nbytes
            self.linear.weight = self._embedding

    def __call__(self, hidden: Tensor) -> Tensor:
        """[tokens, this rank's ids]."""
        return self.linear(hidden)[:, : len(self.shard.ids)]
