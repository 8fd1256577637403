"""The parallel layers. A layer's output is this rank's term of a sum, which the decoder all-reduces."""

from dataclasses import dataclass

from torch import Tensor

from dist_engine.attention.shapes import RankShapes
from dist_engine.attention.step import Attend
from dist_engine.config.engine import EngineConfig
from dist_engine.kernels.fp8 import Matrix
from dist_engine.kernels.linear import Residual, feed_forward, project
from dist_engine.models.weights import Slice, Weights
from dist_engine.parallel.groups import Groups
from dist_engine.parallel.layout import ParallelRank


@dataclass(frozen=True)
class BuildContext:
    """What a layer is built from: the model, the rank's place, and where to declare weights."""

    config: EngineConfig
    place: ParallelRank
    groups: Groups
    shapes: RankShapes
    weights: Weights

    def own_width(self, width: int) -> range:
        """This rank's part of a feed-forward width."""
        return self.weights.catalog.split_width(width, self.place.tp)[self.place.tp_rank]


@dataclass(frozen=True)
class Step:
    """What a forward pass needs beside the token ids."""

    positions: Tensor  # rows of the RoPE table
    slots: Tensor  # where each token's key goes in this rank's cache, or -1
    attend: dict[int | None, Attend]  # by window
    # For replicas that share experts: which rows of [replicas, padded tokens] are real tokens.
    real_across_dp: Tensor | None = None
    # Where only each request's last token needs a result: those tokens, and the last layer's attention for them.
    last_tokens: Tensor | None = None
    attend_last: Attend | None = None


@dataclass(frozen=True)
class Linear:
    weight: Matrix
    bias: Tensor | None = None

    @classmethod
    def of_rows(
        cls, context: BuildContext, width: int, *parts: tuple[str, int, range | None], bias: bool = False
    ) -> "Linear":
        """Some rows of one or more matrices with the same input. A part is a name, its full height and the rows."""
        weight = context.weights.matrix(
            *(Slice(f"{name}.weight", (height, width), rows) for name, height, rows in parts)
        )
        biases = [Slice(f"{name}.bias", (height,), rows) for name, height, rows in parts]
        return cls(weight, context.weights.declare(*biases) if bias else None)

    @classmethod
    def of_columns(
        cls, context: BuildContext, name: str, shape: tuple[int, int], columns: range, bias: bool = False
    ) -> "Linear":
        """Some columns of a matrix. The ranks' outputs are summed, so only the first adds the bias."""
        weight = context.weights.matrix(Slice(f"{name}.weight", shape, columns=columns))
        if bias and context.place.tp_rank:
            context.weights.elsewhere.add(f"{name}.bias")
            return cls(weight)
        return cls(weight, context.weights.vector(f"{name}.bias", shape[0]) if bias else None)

    def __call__(self, x: Tensor | Residual, gain: Tensor | None = None) -> Tensor:
        return project(self.weight, self.bias, x, gain)


class FeedForward:
    def __init__(self, context: BuildContext, name: str, width: int) -> None:
        model = context.config.model
        own, hidden, bias = context.own_width(width), model.hidden_size, model.mlp_bias
        parts = (f"{name}.gate_proj", width, own), (f"{name}.up_proj", width, own)
        self._gate_up = Linear.of_rows(context, hidden, *parts, bias=bias)
        self._down = Linear.of_columns(context, f"{name}.down_proj", (hidden, width), own, bias)
        self._activation = model.activation

    def __call__(self, x: Tensor | Residual, gain: Tensor | None, step: Step) -> Tensor:
        first, second = self._gate_up, self._down
        return feed_forward(first.weight, first.bias, second.weight, second.bias, x, gain, self._activation)
