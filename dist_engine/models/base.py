"""What every family's model is: `embed`, its layers and `head`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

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


class Model(ABC):
    """One rank's part of a model. Building it declares its weights, which the loader fills."""

    renames: ClassVar[Renames] = ()
    # Whether fused experts are saved as [in, out], with a gate's columns and the others alternating.
    interleaved_experts: ClassVar[bool] = False

    layers: Sequence[Layer]
    norm: RMSNorm
    lm_head: ParallelLMHead

    def __init__(self, context: BuildContext) -> None:
        self.context = context

    @abstractmethod
    def embed(self, token_ids: Tensor) -> ResidualStream: ...

    @abstractmethod
    def head(self, hidden: Tensor) -> Tensor:
        """From final hidden states to logits."""

    def forward(self, batch: ForwardBatch) -> Tensor:
        """The final hidden states of the rows that need logits."""
        stream = self.embed(batch.token_ids)
        for layer in self.layers[:-1]:
            layer(stream, batch)
        self.layers[-1](stream, batch.last_layer or batch)
        hidden = stream.normalized(self.norm).tensor()
        return hidden if batch.logits_rows is None else hidden.index_select(0, batch.logits_rows)
