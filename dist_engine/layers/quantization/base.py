"""What a weight format must provide."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Generic, TypeVar

import torch
from torch import Tensor

from dist_engine.kernels.experts import ExpertBiases
from dist_engine.layers.residual import Input
from dist_engine.layers.source import Slice, Stored, WeightSource
from dist_engine.parallel.layout import split_width

# A matrix [out, in] in the format's own form. It can be sliced by rows, and viewed as [experts, out, in].
W = TypeVar("W")
Allocate = Callable[[tuple[int, ...], torch.dtype], Tensor]

_FLOAT_TYPES = {"F64", "F32", "F16", "BF16", "torch.float64", "torch.float32", "torch.float16", "torch.bfloat16"}


class QuantizationMethod(ABC, Generic[W]):
    """The defaults suit a checkpoint of plain floats."""

    def notes(self, device: torch.device, dtype: torch.dtype) -> list[str]:
        """For the start-up log: how the format runs on this device."""
        return []

    # The checkpoint.

    def is_auxiliary(self, name: str) -> bool:
        """Whether a tensor belongs to the format, as a scale does, and not to the model."""
        return False

    def explains(self, stored: Stored) -> bool:
        """Whether a checkpoint in this format can hold a tensor of that type."""
        return stored.dtype in _FLOAT_TYPES

    def problem(self, stored: Stored, source: WeightSource) -> str | None:
        """Why a tensor of the right shape cannot be read, if it cannot."""
        return None

    def read_dequantized(self, source: WeightSource, stored: Stored, part: Slice, dtype: torch.dtype) -> Tensor:
        """A slice for a layer that keeps it unquantized."""
        return source.read(stored, *part.ranges)

    # A layer's weights.

    def covers(self, name: str, source: WeightSource | None) -> bool:
        """Whether this matrix is kept in the format."""
        return True

    def split_width(self, width: int, parts: int) -> list[range]:
        """An MLP's width for each TP rank."""
        return split_width(width, parts)

    @abstractmethod
    def create_weight(self, height: int, columns: range, dtype: torch.dtype, allocate: Allocate) -> W: ...

    @abstractmethod
    def load(self, weight: W, source: WeightSource, stored: Stored, part: Slice) -> None: ...

    @abstractmethod
    def fill_randomly(self, weight: W, part: Slice, random: torch.Generator) -> None: ...

    # The kernels.

    @abstractmethod
    def linear(self, x: Input, weight: W, bias: Tensor | None, activation: str | None = None) -> Tensor:
        """With an `activation`, the weight is a gate's rows and then as many others."""

    def mlp(
        self, x: Input, gate_up: W, gate_up_bias: Tensor | None, down: W, down_bias: Tensor | None, activation: str
    ) -> Tensor:
        return self.linear(self.linear(x, gate_up, gate_up_bias, activation), down, down_bias)

    @abstractmethod
    def experts(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        gate_up: W,
        down: W,
        first: int,
        activation: str,
        biases: ExpertBiases,
    ) -> Tensor:
        """As the kernel `fused_experts`."""
