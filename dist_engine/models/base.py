"""What every family's model is: `embed`, its layers and `head`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from dist_engine.layers.context import BuildContext
from dist_engine.layers.embedding import ParallelLMHead
from dist_engine.layers.forward_batch import ForwardBatch
from dist_engine.layers.norm import RMSNorm
from dist_engine.layers.residual import ResidualStream

# It takes the stream that its model's `embed` returns.
Layer = Callable[[Any, ForwardBatch], None]
# From the names in a family's checkpoints to those that its layers declare: a pattern and its replacement.
Renames = Sequence[tuple[str, str]]

HIDDEN, FEATURES = "hidden", "features"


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

    def __init__(self, context: BuildContext) -> None:
        self.context = context

    @abstractmethod
    def embed(self, token_ids: Tensor) -> ResidualStream: ...

    @abstractmethod
    def head(self, hidden: Tensor) -> Tensor:
        """From final hidden states to the logits of this rank's `VocabShard`."""

    def stream(self, hidden: Tensor) -> ResidualStream:
        return ResidualStream(hidden, self.context.groups.tp, self.context.model.residual_scale)

    def activations(self) -> dict[str, Activation]:
        """A family whose layers use the stream's `carried` adds those."""
        model, dtype = self.context.model, self.context.weights.dtype
        features = {FEATURES: Activation((len(model.feature_layers), model.hidden_size), dtype)}
        return {HIDDEN: Activation((model.hidden_size,), dtype)} | (features if model.feature_layers else {})

    def forward(self, batch: ForwardBatch) -> Tensor:
        """The final hidden states of the rows that need logits. An earlier stage gives those of its last layer."""
        context, taps = self.context, self.context.model.feature_layers
        stream = self.embed(batch.token_ids) if context.has_first_layer else self._resume(batch)
        for index, layer in zip(context.layers, self.layers, strict=True):
            if index in taps:
                batch.passed_on[FEATURES][:, taps.index(index)] = stream.hidden
            layer(stream, batch.last_layer or batch if index == context.layers[-1] else batch)
        if not context.has_last_layer:
            for name in stream.carried.keys() & batch.passed_on.keys():
                batch.passed_on[name].copy_(stream.carried[name])
            return batch.passed_on[HIDDEN].copy_(stream.hidden)
        hidden = stream.normalized(self.norm).tensor()
        if context.layers.stop in taps:
            last_feature = hidden if context.model.normalizes_last_feature else stream.hidden
            batch.passed_on[FEATURES][:, taps.index(context.layers.stop)] = last_feature
        return hidden if batch.logits_rows is None else hidden.index_select(0, batch.logits_rows)

    def _resume(self, batch: ForwardBatch) -> ResidualStream:
        carried = dict(batch.received)
        stream = self.stream(carried.pop(HIDDEN).clone())
        if FEATURES in carried:
            batch.passed_on[FEATURES].copy_(carried.pop(FEATURES))
        stream.carried = carried
        return stream
