"""Linear layers. Every GEMM outside the experts goes through one, and so through a quantization method."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dist_engine.kernels import registry as kernels
from dist_engine.layers.context import BuildContext
from dist_engine.layers.quantization import UNQUANTIZED
from dist_engine.layers.quantization.base import Gemms
from dist_engine.layers.residual import Input
from dist_engine.layers.source import Slice


class Linear:
    def __init__(self, method: Gemms[Any], weight: Any, bias: Tensor | None = None) -> None:
        self.method, self.weight, self.bias = method, weight, bias

    def __call__(self, x: Input, activation: str | None = None) -> Tensor:
        return self.method.linear(x, self.weight, self.bias, activation)


class Shard(NamedTuple):
    """Some output features of a checkpoint's linear layer."""

    name: str
    size: int  # of all its output features
    own: range | None = None


class ColumnParallelLinear(Linear):
    """This rank's output features of one or more layers with the same input, side by side."""

    def __init__(self, context: BuildContext, in_size: int, *shards: Shard, bias: bool = False) -> None:
        slices = [Slice(f"{name}.weight", (size, in_size), own) for name, size, own in shards]
        biases = [Slice(f"{name}.bias", (size,), own) for name, size, own in shards]
        method = context.weights.method_for(slices)
        weight = context.weights.matrix(method, slices)
        super().__init__(context.gemms(method), weight, context.weights.tensor(*biases) if bias else None)


class ReplicatedLinear(ColumnParallelLinear):
    def __init__(self, context: BuildContext, name: str, in_size: int, out_size: int, bias: bool = False) -> None:
        super().__init__(context, in_size, Shard(name, out_size), bias=bias)


class RowParallelLinear(Linear):
    """From this rank's input features to its term of the hidden states, which the residual stream all-reduces."""

    def __init__(
        self, context: BuildContext, name: str, in_size: int, own: range, bias: bool = False, cuts: Iterable[int] = ()
    ) -> None:
        """`cuts` are from the context. Without them, --deterministic keeps its bits only within one TP size."""
        weights, hidden = context.weights, context.model.hidden_size
        slices = [Slice(f"{name}.weight", (hidden, in_size), columns=own)]
        method = weights.method_for(slices)
        super().__init__(context.gemms(method, own, cuts), weights.matrix(method, slices))
        if bias and context.rank.tp_rank:  # the sum needs it once
            weights.elsewhere.add(f"{name}.bias")
        elif bias:
            self.bias = weights.vector(f"{name}.bias", hidden)

    def __call__(self, x: Input, activation: str | None = None) -> Tensor:
        if isinstance(x, Tensor) and not len(x):  # a drafter that only keeps its cache up to date
            return x.new_empty(0, len(self.weight))
        return super().__call__(x, activation)


class UnquantizedLinear(Linear):
    """Whole on every rank, and never quantized. It can compute in another type than the model's."""

    def __init__(
        self,
        context: BuildContext,
        name: str,
        in_size: int,
        out_size: int,
        dtype: torch.dtype | None = None,
        bias: bool = False,
    ) -> None:
        weight = context.weights.tensor(Slice(f"{name}.weight", (out_size, in_size)), dtype=dtype)
        biases = context.weights.vector(f"{name}.bias", out_size, dtype) if bias else None
        super().__init__(context.gemms(UNQUANTIZED), weight, biases)


class PerHeadLinear:
    """Another matrix for each head: `weight` is [heads, in, out]."""

    def __init__(self, weight: Tensor, deterministic: bool = False) -> None:
        self.weight = weight
        self._kernel = kernels.invariant_per_head_linear if deterministic else UNQUANTIZED.per_head_linear

    def __call__(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        return self._kernel(x, self.weight, x.new_empty(*x.shape[:2], self.weight.shape[2]) if out is None else out)
