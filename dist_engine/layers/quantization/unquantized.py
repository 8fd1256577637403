"""Weights in the model's own 16 or 32 bits."""

import torch
from torch import Tensor

from dist_engine.kernels import registry as kernels
from dist_engine.kernels.experts import ExpertBiases
from dist_engine.layers.quantization.base import Allocate, QuantizationMethod
from dist_engine.layers.residual import Input
from dist_engine.layers.source import Slice, Stored, WeightSource


class UnquantizedMethod(QuantizationMethod[Tensor]):
    def create_weight(self, height: int, columns: range, dtype: torch.dtype, allocate: Allocate) -> Tensor:
        return allocate((height, len(columns)), dtype)

    def load(self, weight: Tensor, source: WeightSource, stored: Stored, part: Slice) -> None:
        values = source.read_dequantized(stored, part, weight.dtype)
        weight.copy_(values.to(weight.device) if stored.transposed else values)  # a GPU transposes far faster
        if (part.factor, part.offset) != (1, 0):
            weight.mul_(part.factor).add_(part.offset)

    def fill_randomly(self, weight: Tensor, part: Slice, random: torch.Generator) -> None:
        multiplies = "norm" in part.name or part.name.endswith(("scale", "scalar"))
        weight.normal_(part.factor if multiplies else 0.0, 0.02 * part.factor, generator=random)

    def linear(self, x: Input, weight: Tensor, bias: Tensor | None, activation: str | None = None) -> Tensor:
        if isinstance(x, Tensor):
            return kernels.linear(x, weight, bias, activation)
        return x.fused_into(kernels.norm_linear, weight, bias, activation)

    def per_head_linear(self, x: Tensor, weight: Tensor, out: Tensor | None = None) -> Tensor:
        """[tokens, heads, in] times [heads, in, out]. `out` can be some columns of a wider tensor."""
        out = x.new_empty(*x.shape[:2], weight.shape[2]) if out is None else out
        torch.bmm(x.transpose(0, 1), weight, out=out.transpose(0, 1))
        return out

    def experts(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        gate_up: Tensor,
        down: Tensor,
        first: int,
        activation: str,
        biases: ExpertBiases,
    ) -> Tensor:
        return kernels.fused_experts(x, ids, weights, gate_up, down, first, activation, biases)


UNQUANTIZED = UnquantizedMethod()
