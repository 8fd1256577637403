"""Linear layers. Every GEMM outside the experts goes through one, and so through a quantization method."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from dist_engine.layers.context import BuildContext
from dist_engine.layers.quantization import UNQUANTIZED
from dist_engine.layers.quantization.base import Gemms
from dist_engine.layers.residual import ComputedNorm, Input, Normalized, as_tensor
from dist_engine.layers.source import Slice


class Linear:
    """A weight in its format's own form, and the kernels that multiply by it."""

    def __init__(self, method: Gemms[Any], weight: Any, bias: Tensor | None = None) -> None:
        self.method = method
        self.weight = weight
        self.bias = bias

    def __call__(self, x: Input, activation: str | None = None) -> Tensor:
        return self.method.linear(x, self.weight, self.bias, activation)


class Shard(NamedTuple):
    """Some output features of a checkpoint's linear layer."""

    name: str
    size: int  # of all its output features
    rows: range | None = None  # those that this rank holds. None is all.

    @property
    def width(self) -> int:
        return self.size if self.rows is None else len(self.rows)


class ColumnParallelLinear(Linear):
    """This rank's output features of one or more layers with the same input, side by side."""

    def __init__(self, context: BuildContext, in_size: int, *shards: Shard, bias: bool = False) -> None:
        slices = [Slice(f"{name}.weight", (size, in_size), rows) for name, size, rows in shards]
        biases = [Slice(f"{name}.bias", (size,), rows) for name, size, rows in shards]
        method = context.weights.method_for(slices)
        weight = context.weights.matrix(method, slices)
        gemms = context.adapted(context.gemms(method), slices)
        super().__init__(gemms, weight, context.weights.tensor(*biases) if bias else None)


class MergedLinear:
    """Several projections of one norm. They are one GEMM unless a checkpoint stores them in different formats."""

    def __init__(self, context: BuildContext, in_size: int, *projections: Sequence[Shard], bias: bool = False) -> None:
        """The first projection should be the largest."""
        weights = context.weights
        shards = [shard for projection in projections for shard in projection]
        methods = {weights.quantization.method_for(f"{shard.name}.weight", weights.source) for shard in shards}
        groups = [shards] if len(methods) == 1 else projections
        self._linears = [ColumnParallelLinear(context, in_size, *group, bias=bias) for group in groups]
        self._widths = [sum(shard.width for shard in projection) for projection in projections]

    def normalize(self, x: Normalized) -> Tensor | ComputedNorm:
        """Compute a norm in the forms that these projections read, for them and for other layers."""
        return self._linears[0].method.normalize(x, self._linears[0].weight)

    def __call__(self, x: Input) -> Sequence[Tensor]:
        first, *others = self._linears
        if not others:
            return first(x).split_with_sizes(self._widths, dim=1)
        if isinstance(x, Normalized):
            x = self.normalize(x)
        return [first(x), *(linear(as_tensor(x)) for linear in others)]


class ReplicatedLinear(ColumnParallelLinear):
    """Whole on every rank."""

    def __init__(self, context: BuildContext, name: str, in_size: int, out_size: int, bias: bool = False) -> None:
        super().__init__(context, in_size, Shard(name, out_size), bias=bias)


class RowParallelLinear(Linear):
    """From this rank's input features to its partial sum of the hidden states, which the stream all-reduces."""

    def __init__(
        self,
        context: BuildContext,
        name: str,
        in_size: int,
        columns: range,
        bias: bool = False,
        cuts: Iterable[int] = (),
    ) -> None:
        """`cuts` are from the context. Without them, --deterministic keeps its bits only within one TP size."""
        weights = context.weights
        hidden = context.model.hidden_size
        slices = [Slice(f"{name}.weight", (hidden, in_size), columns=columns)]
        method = weights.method_for(slices)
        gemms = context.adapted(context.gemms(method, columns, cuts), slices)
        super().__init__(gemms, weights.matrix(method, slices))
        if bias and context.rank.tp_rank > 0:  # the sum needs it once, so only the first rank adds it
            weights.elsewhere.add(f"{name}.bias")
        elif bias:
            self.bias = weights.vector(f"{name}.bias", hidden)

    def __call__(self, x: Input, activation: str | None = None) -> Tensor:
        if isinstance(x, Tensor) and not len(x):  # a drafter that only keeps its cache up to date
            return x.new_empty(0, len(self.weight))
        return super().__call__(x, activation)


class UnquantizedLinear(Linear):
    """Whole on every rank, and never quantized."""

    def __init__(self, context: BuildContext, name: str, in_size: int, out_size: int) -> None:
        whole = Slice(f"{name}.weight", (out_size, in_size))
        super().__init__(context.adapted(context.gemms(UNQUANTIZED), [whole]), context.weights.tensor(whole))
