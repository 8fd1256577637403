"""What a weight format must provide."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from dist_engine.kernels import registry as kernels
from dist_engine.kernels.experts import ExpertBiases
from dist_engine.kernels.fp8 import Matrix
from dist_engine.kernels.invariant import Leaves
from dist_engine.kernels.packed import Allocate
from dist_engine.layers.residual import ComputedNorm, Input, Normalized, as_tensor
from dist_engine.layers.source import Slice, Stored, WeightSource

# A matrix [out, in] in the format's own form. It can be sliced by rows, and viewed as [experts, out, in].
W = TypeVar("W", bound=Matrix)


class Stack(NamedTuple):
    """Slices with the same columns, one below the other."""

    slices: Sequence[Slice]
    matrices: int  # how many they make: one for each expert
    dtype: torch.dtype  # of the inputs
    source: WeightSource | None

    @property
    def height(self) -> int:
        return sum(len(part.ranges[0]) for part in self.slices)

    @property
    def columns(self) -> range:
        return self.slices[0].ranges[1]


class LocalExperts(NamedTuple):
    """A rank's part of an MoE layer, in the order of `fused_experts`' arguments. The matrices' formats can differ."""

    gate_up: Matrix
    down: Matrix
    first: int
    activation: str
    biases: ExpertBiases
    num_experts: int  # on all ranks


class Gemms(ABC, Generic[W]):
    """The kernels that multiply by a layer's weights."""

    leaves: Leaves | None = None  # if its results are terms in fixed point

    @abstractmethod
    def linear(self, x: Input, weight: W, bias: Tensor | None, activation: str | None = None) -> Tensor:
        """x @ weight.T + bias. With an `activation`, that is [gate, up], and the result is activation(gate) * up."""

    def mlp(
        self, x: Input, gate_up: W, gate_up_bias: Tensor | None, down: W, down_bias: Tensor | None, activation: str
    ) -> Tensor:
        return self.linear(self.linear(x, gate_up, gate_up_bias, activation), down, down_bias)

    def normalize(self, x: Normalized, weight: W) -> Tensor | ComputedNorm:
        """Compute a norm that several layers read, in any further form that `weight`'s kernel takes."""
        return x.tensor()

    def experts(self, x: Tensor | ComputedNorm, ids: Tensor, weights: Tensor, experts: LocalExperts) -> Tensor:
        """This rank's partial sum of the experts' outputs. `ids` and `weights` are each token's top k."""
        rounded = x.operands.rounded if isinstance(x, ComputedNorm) else None
        return kernels.fused_experts(as_tensor(x), ids, weights, *experts, rounded)


class QuantizationMethod(Gemms[W]):
    """A weight format: how to find it in a checkpoint, keep it in memory and multiply by it."""

    alignment = 16  # the columns at whose multiples a matrix is best cut

    def prepare(self, device: torch.device, dtype: torch.dtype) -> list[str]:
        """Proves its kernels on this device, and says for the start-up log how the format runs there."""
        return []

    # The checkpoint.

    @abstractmethod
    def recognize(self, stored: Stored) -> tuple[str, Stored] | None:
        """If a saved tensor can hold this format's weights: the key and the shape that they would have in 16 bits."""

    @abstractmethod
    def reads(self, stored: Stored, source: WeightSource) -> bool:
        """Whether a recognized tensor is in this format, with all that belongs to it in the right shapes."""

    @abstractmethod
    def read_dequantized(self, source: WeightSource, stored: Stored, part: Slice, dtype: torch.dtype) -> Tensor:
        """A slice for a layer that keeps it unquantized."""

    # A layer's weights.

    @abstractmethod
    def create_weight(self, stack: Stack, allocate: Allocate) -> W:
        """Allocate a matrix for a stack of slices."""

    @abstractmethod
    def load(self, weight: W, source: WeightSource, stored: Stored, part: Slice) -> None:
        """Read a slice into `weight`, which is that slice's rows of such a matrix."""

    def fits(self, weight: W, source: WeightSource, stored: Stored, part: Slice) -> bool:
        """Whether `load` can read this slice into a weight that was created for another checkpoint."""
        return True

    @abstractmethod
    def fill_randomly(self, weight: W, part: Slice, random: torch.Generator) -> None:
        """Fill a slice's rows with dummy values."""


def prove_weight_only(kind: str, group: int, device: torch.device, dtype: torch.dtype) -> str | None:
    """Why the weight-only kernels cannot serve such weights on this device, if they cannot."""
    if device.type == "cpu":
        return "the weight-only kernels need a GPU"
    from dist_engine.kernels.triton.gemm.weight_only_proof import prove  # Triton is imported only where it runs

    failure = prove(kind, group, device, dtype)
    return f"the weight-only kernels failed their proof ({failure})" if failure else None
