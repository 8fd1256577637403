"""Weights in the model's own 16 or 32 bits."""

import torch
from torch import Tensor

from dist_engine.kernels import registry as kernels
from dist_engine.kernels.packed import Allocate
from dist_engine.layers.quantization.base import QuantizationMethod, Stack
from dist_engine.layers.residual import Input
from dist_engine.layers.source import Slice, Stored, WeightSource

_FLOAT_TYPES = {"F64", "F32", "F16", "BF16"}


def _is_plain(stored: Stored) -> bool:
    """Integers are some format's packed weights, unless they are DeepSeek-V4's table of each token's experts."""
    return stored.dtype in _FLOAT_TYPES or (stored.dtype in ("I32", "I64") and stored.key.endswith(".tid2eid"))


class UnquantizedMethod(QuantizationMethod[Tensor]):
    def recognize(self, stored: Stored) -> tuple[str, Stored] | None:
        return (stored.key, stored) if _is_plain(stored) else None

    def reads(self, stored: Stored, source: WeightSource) -> bool:
        return _is_plain(stored)

    def read_dequantized(self, source: WeightSource, stored: Stored, part: Slice, dtype: torch.dtype) -> Tensor:
        return source.read(stored, *part.ranges)

    def create_weight(self, stack: Stack, allocate: Allocate) -> Tensor:
        return allocate((stack.height, len(stack.columns)), stack.dtype)

    def load(self, weight: Tensor, source: WeightSource, stored: Stored, part: Slice) -> None:
        values = source.read_dequantized(stored, part, weight.dtype)
        weight.copy_(values.to(weight.device) if stored.transposed else values)  # a GPU transposes far faster
        if part.factor != 1 or part.offset != 0:
            weight.mul_(part.factor).add_(part.offset)

    def fill_randomly(self, weight: Tensor, part: Slice, random: torch.Generator) -> None:
        if part.num_ids:
            weight.random_(part.num_ids, generator=random)
            return
        mean = part.factor if part.is_multiplier else 0.0
        weight.normal_(mean, 0.02 * part.factor, generator=random)

    def linear(self, x: Input, weight: Tensor, bias: Tensor | None, activation: str | None = None) -> Tensor:
        if isinstance(x, Tensor):
            return kernels.linear(x, weight, bias, activation)
        return x.fused_into(kernels.norm_linear, weight, bias, activation)


UNQUANTIZED = UnquantizedMethod()
