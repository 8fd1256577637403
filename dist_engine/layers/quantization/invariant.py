"""The batch-invariant GEMMs, which --deterministic uses for every format. A method still loads its own weights."""

from torch import Tensor

from dist_engine.kernels import registry as kernels
from dist_engine.kernels.fp8 import Matrix
from dist_engine.kernels.invariant import Leaves
from dist_engine.layers.quantization.base import Gemms, LocalExperts
from dist_engine.layers.residual import ComputedNorm, Input, as_tensor


class InvariantGemms(Gemms[Matrix]):
    def __init__(self, leaves: Leaves | None = None) -> None:
        """A row-parallel layer has `leaves`, and so have experts. Their results are in fixed point."""
        self.leaves = leaves

    def linear(self, x: Input, weight: Matrix, bias: Tensor | None, activation: str | None = None) -> Tensor:
        x = as_tensor(x)
        if self.leaves is None:
            return kernels.invariant_linear(x, weight, bias, activation)
        return kernels.invariant_row_parallel_linear(x, weight, bias, self.leaves)

    def experts(self, x: Tensor | ComputedNorm, ids: Tensor, weights: Tensor, experts: LocalExperts) -> Tensor:
        assert self.leaves is not None
        gate_up, down, first, activation, biases, _ = experts
        return kernels.invariant_experts(
            as_tensor(x), ids, weights, gate_up, down, first, activation, biases, self.leaves
        )
