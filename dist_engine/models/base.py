"""What every family's model is: `embed`, its layers and `head`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from dist_engine.layers.context import BuildContext
from dist_engine.layers.embedding import ParallelLMHead
from dist_engine.layers.forward_batch import ForwardBatch, ImageEmbeddings
from dist_engine.layers.norm import RMSNorm
from dist_engine.layers.residual import ResidualStream
from dist_engine.models.vision.tower import Tower

# A decoder layer. It adds its output to a stream of the kind that its model's `embed` returns.
Layer = Callable[[Any, ForwardBatch], None]
# From the names in a family's checkpoints to those that its layers declare: a pattern and its replacement.
Renames = Sequence[tuple[str, str]]

# The names of two activations.
HIDDEN = "hidden"
FEATURES = "features"  # the hidden states at the layers that a draft head reads


class Activation(NamedTuple):
    """A tensor [tokens, *shape] that goes from one pipeline stage to the next."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    replicated: bool = True  # equal on all TP ranks, so that each sends only a part


class Model(ABC):
    """One rank's part of a model. Building it declares its weights, which the loader fills.

    Only the stage with the first layer can `embed`, and only the one with the last has `norm` and `lm_head`.
    """

    renames: ClassVar[Renames] = ()
    # Whether fused experts are saved as [in, out], with a gate's columns and the others alternating.
    interleaved_experts: ClassVar[bool] = False
    # Whether it is a draft head, which continues its target's hidden states.
    reads_hidden: ClassVar[bool] = False

    layers: Sequence[Layer]
    norm: RMSNorm
    lm_head: ParallelLMHead
    tower: Tower | None = None

    def __init__(self, context: BuildContext) -> None:
        self.context = context

    @abstractmethod
    def embed(self, token_ids: Tensor) -> ResidualStream:
        """The stream that the first layer takes."""

    def embed_with_images(self, token_ids: Tensor, images: ImageEmbeddings) -> ResidualStream:
        stream = self.embed(token_ids)
        by_stream = stream.hidden.unflatten(1, (self.context.model.num_streams, -1))
        by_stream[images.rows] = images.values[:, :1]
        return stream

    @abstractmethod
    def head(self, hidden: Tensor) -> Tensor:
        """From final hidden states to the logits of this rank's `VocabShard`."""

    def stream(self, hidden: Tensor) -> ResidualStream:
        """This family's kind of residual stream, starting from these hidden states."""
        return ResidualStream(hidden, self.context.groups.tp, self.context.model.residual_scale)

    def output(self, stream: ResidualStream) -> Tensor:
        """The hidden states that `head` takes, from the stream after the last layer."""
        return stream.normalized(self.norm).tensor()

    def activations(self) -> dict[str, Activation]:
        """What crosses a stage boundary. A family whose layers use the stream's `carried` adds those."""
        model = self.context.model
        dtype = self.context.weights.dtype
        activations = {HIDDEN: Activation((model.residual_size,), dtype)}
        if model.feature_layers:
            width = model.hidden_size if model.normalizes_last_feature else model.residual_size
            activations[FEATURES] = Activation((len(model.feature_layers), width), dtype)
        return activations

    def forward(self, batch: ForwardBatch) -> Tensor:
        """The final hidden states of the rows that need logits. An earlier stage gives those of its last layer."""
        context = self.context
        feature_layers = context.model.feature_layers
        images = batch.images
        if not context.has_first_layer:
            stream = self._receive(batch)
        elif images:
            stream = self.embed_with_images(batch.token_ids, images)
        else:
            stream = self.embed(batch.token_ids)
        for index, layer in zip(context.layers, self.layers, strict=True):
            if index in feature_layers:
                self._save_feature(batch, index, stream.hidden)
            if index == context.layers[-1] and batch.last_layer:
                layer(stream, batch.last_layer)
            else:
                layer(stream, batch)
            if images and index + 1 < images.values.shape[1]:  # deepstack
                stream.hidden.index_add_(0, images.rows, images.values[:, index + 1])
        if not context.has_last_layer:
            return self._pass_on(stream, batch)

        hidden = self.output(stream)
        if context.layers.stop in feature_layers:
            last_feature = hidden if context.model.normalizes_last_feature else stream.hidden
            self._save_feature(batch, context.layers.stop, last_feature)
        return hidden if batch.logits_rows is None else hidden.index_select(0, batch.logits_rows)

    def _save_feature(self, batch: ForwardBatch, layer_index: int, hidden: Tensor) -> None:
        position = self.context.model.feature_layers.index(layer_index)
        batch.passed_on[FEATURES][:, position] = hidden

    def _receive(self, batch: ForwardBatch) -> ResidualStream:
        """The stream as the stage before left it."""
        carried = dict(batch.received)
        hidden = carried.pop(HIDDEN)
        features = carried.pop(FEATURES, None)
        stream = self.stream(hidden.clone())
        stream.carried = carried
        if features is not None:
            batch.passed_on[FEATURES].copy_(features)
        return stream

    def _pass_on(self, stream: ResidualStream, batch: ForwardBatch) -> Tensor:
        """Copy the stream into the buffers that go to the next stage."""
        for name in stream.carried.keys() & batch.passed_on.keys():
            batch.passed_on[name].copy_(stream.carried[name])
        return batch.passed_on[HIDDEN].copy_(stream.hidden)
