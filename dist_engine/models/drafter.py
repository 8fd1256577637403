"""The two kinds of drafter: a small model, and a draft head, which also reads its target's hidden states."""

from abc import abstractmethod
from dataclasses import replace
from typing import Any, ClassVar

from msgspec import structs
from torch import Tensor

from dist_engine.config.model import ModelSpec
from dist_engine.layers.context import BuildContext
from dist_engine.layers.embedding import ParallelLMHead, VocabParallelEmbedding
from dist_engine.layers.forward_batch import ForwardBatch
from dist_engine.layers.residual import ResidualStream
from dist_engine.models.base import Model


class Drafter(Model):
    """A model that guesses its target's next tokens. Its `head` gives logits over the target's vocabulary."""

    def begin(self, batch: ForwardBatch) -> ResidualStream:
        """The stream that the first layer takes."""
        return self.embed(batch.token_ids)

    def write_cache(self, stream: ResidualStream, batch: ForwardBatch) -> None:
        """Run the last layer only as far as its keys and values."""
        layer: Any = self.layers[-1]
        layer.self_attn(stream.normalized(layer.input_layernorm), batch)

    def forward(self, batch: ForwardBatch) -> Tensor:
        """The hidden states for `head`, and for a draft head's next pass.

        A batch with no query rows only keeps the cache up to date. The last layer's MLP and all-reduces are then left
        out, so under expert parallelism all replicas must agree on that.
        """
        stream = self.begin(batch)
        for layer in self.layers[:-1]:
            layer(stream, batch)
        last_batch = batch.last_layer or batch
        if last_batch.query_rows is not None and len(last_batch.query_rows) == 0:
            self.write_cache(stream, last_batch)
            return batch.positions.new_empty(0, self.context.model.hidden_size, dtype=self.context.weights.dtype)
        self.layers[-1](stream, last_batch)
        hidden = self.output(stream)
        return hidden if batch.logits_rows is None else hidden.index_select(0, batch.logits_rows)

    def finish_loading(self) -> None:
        """Called once its own weights and its target's are filled."""

    def replace_head(self, head: ParallelLMHead) -> None:
        self.lm_head = head


class DraftModel(Drafter):
    """A whole model of any family, as a drafter."""

    def __init__(self, model: Model) -> None:
        super().__init__(model.context)
        self._model = model
        self.layers = model.layers
        self.norm = model.norm
        self.lm_head = model.lm_head

    def embed(self, token_ids: Tensor) -> ResidualStream:
        return self._model.embed(token_ids)

    def output(self, stream: ResidualStream) -> Tensor:
        return self._model.output(stream)

    def head(self, hidden: Tensor) -> Tensor:
        return self._model.head(hidden)

    def replace_head(self, head: ParallelLMHead) -> None:
        self.lm_head = head
        self._model.lm_head = head


class DraftHead(Drafter):
    """From the hidden states at a position and the token after it, it guesses the token after that."""

    reads_hidden: ClassVar[bool] = True

    def __init__(self, context: BuildContext, target: Model) -> None:
        # Not `super().__init__`: for an MTP head that is its family's, which would build the whole model.
        Model.__init__(self, context)
        self.target = target

    @classmethod
    @abstractmethod
    def owns(cls, name: str, model: ModelSpec) -> bool:
        """Whether a tensor of the checkpoint is one of the head's weights."""

    def combine(self, features: Tensor) -> Tensor:
        """From the target's features, [tokens, features, hidden], to the first pass's `target_hidden`."""
        return features.flatten(1)

    def embed(self, token_ids: Tensor) -> ResidualStream:
        raise TypeError("A draft head's stream begins with hidden states, and not with tokens alone.")

    def target_embedding(self) -> VocabParallelEmbedding:
        """The target's embedding. A last pipeline stage has none, so there one is added to the target's weights."""
        embedding = getattr(self.target, "embed_tokens", None) or VocabParallelEmbedding(self.target.context)
        return embedding.without_adapters()


def with_sizes(context: BuildContext, **sizes: int) -> BuildContext:
    """A context for a layer whose sizes are not those of its model."""
    model = structs.replace(context.model, **sizes)
    return replace(context, config=structs.replace(context.config, model=model))
