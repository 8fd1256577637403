"""FP8 weights with a scale for each tensor, row or block, as saved or converted while loading."""

import math

import torch
from torch import Tensor

from dist_engine.config.quantization import Fp8Format
from dist_engine.kernels import registry as kernels
from dist_engine.kernels.fp8 import FP8, WEIGHT_ONLY_TOKENS, Fp8Tensor, dequantized, has_fp8_gemm
from dist_engine.kernels.packed import Allocate
from dist_engine.layers.quantization.base import QuantizationMethod, Stack, prove_weight_only
from dist_engine.layers.residual import Input
from dist_engine.layers.source import Slice, Stored, WeightSource
from dist_engine.parallel.layout import ceil_div

# Both multiply the stored values, whatever their names say.
_SCALE_ENDINGS = ("_scale_inv", "_scale")


class Fp8Method(QuantizationMethod[Fp8Tensor]):
    def __init__(self, saved_as: Fp8Format) -> None:
        self._block, self._converts = saved_as.block, saved_as.converted
        if self._block:
            self.alignment = self._block[1]

    def prepare(self, device: torch.device, dtype: torch.dtype) -> list[str]:
        why = prove_weight_only("fp8", self._block[1] if self._block else 0, device, dtype)
        if not has_fp8_gemm(device, dtype):
            how = f"dequantized a layer at a time: {why}" if why else "with weight-only GEMMs"
            return [f"Weights are FP8, {how}. FP8 GEMMs need Hopper or later, and a 16-bit --dtype"]
        batches = f"all batches: {why}" if why else f"more than {WEIGHT_ONLY_TOKENS} tokens"
        return [f"Weights are FP8, and so are the GEMMs for {batches}"]

    def recognize(self, stored: Stored) -> tuple[str, Stored] | None:
        return (stored.key, stored) if stored.dtype == "F8_E4M3" and not self._converts else None

    def reads(self, stored: Stored, source: WeightSource) -> bool:
        return self.recognize(stored) is not None and self._find_scales(stored, source) is not None

    def read_dequantized(self, source: WeightSource, stored: Stored, part: Slice, dtype: torch.dtype) -> Tensor:
        return dequantized(self._read(source, stored, part), dtype)

    def create_weight(self, stack: Stack, allocate: Allocate) -> Fp8Tensor:
        height, width, group = stack.height, len(stack.columns), self._group(stack.columns)
        scales = allocate((ceil_div(width, group), height), torch.float32)
        return Fp8Tensor(allocate((height, width), FP8), scales, group)

    def load(self, weight: Fp8Tensor, source: WeightSource, stored: Stored, part: Slice) -> None:
        if self._converts:
            # A scale comes from the whole row, so that every layout holds the same values.
            rows, columns = part.ranges
            whole = Fp8Tensor.of(source.read(stored, rows).to(weight.values.device))
            loaded = Fp8Tensor(whole.values[:, columns.start : columns.stop], whole.scales, weight.group)
        else:
            loaded = self._read(source, stored, part)
        weight.values.copy_(loaded.values)
        weight.scales.copy_(loaded.scales)

    def fill_randomly(self, weight: Fp8Tensor, part: Slice, random: torch.Generator) -> None:
        weight.values.copy_(torch.randn(weight.shape, generator=random, device=random.device) * 50)
        weight.scales.fill_(0.02 / 50)

    def _group(self, columns: range) -> int:
        """How many of these columns, from their first, always share a scale. A slice can start inside a block."""
        return math.gcd(self._block[1], columns.start) if self._block else max(len(columns), 1)

    def _find_scales(self, stored: Stored, source: WeightSource) -> tuple[Stored, tuple[int, int]] | None:
        """A matrix's scales, and the rows and columns that each covers, if their count fits any of the formats."""
        scales = next(filter(None, (source.find_key(stored.key + ending) for ending in _SCALE_ENDINGS)), None)
        if not (scales and (saved := source.find_key(stored.key)) and len(stored.shape) == 2):
            return None
        (height, width), counts = saved.shape[-2:], (*scales.shape[len(stored.expert) :], 1, 1)[:2]
        if stored.transposed:
            height, width, counts = width, height, counts[::-1]
        for rows, columns in filter(None, [(height, width), (1, width), self._block]):
            if counts == (ceil_div(height, rows), ceil_div(width, columns)):
                return scales, (rows, columns)
        return None

    def _read(self, source: WeightSource, stored: Stored, part: Slice) -> Fp8Tensor:
        found, (rows, columns) = self._find_scales(stored, source), part.ranges
        assert found is not None
        scales, block, group = source.read(found[0])[stored.expert].float(), found[1], self._group(columns)
        scales = scales.reshape((*scales.shape, 1, 1)[:2])
        scales = scales.T if stored.transposed else scales
        down = (torch.arange(rows.start, rows.stop) * stored.row_step + stored.first_row) // block[0]
        across = torch.arange(columns.start, columns.stop, group) // block[1]
        return Fp8Tensor(source.read(stored, rows, columns), scales[down[None, :], across[:, None]], group)

    def linear(self, x: Input, weight: Fp8Tensor, bias: Tensor | None, activation: str | None = None) -> Tensor:
        if isinstance(x, Tensor):
            return kernels.fp8_linear(x, weight, bias, activation)
        return x.fused_into(kernels.fp8_norm_linear, weight, bias, activation)

    def mlp(
        self,
        x: Input,
        gate_up: Fp8Tensor,
        gate_up_bias: Tensor | None,
        down: Fp8Tensor,
        down_bias: Tensor | None,
        activation: str,
    ) -> Tensor:
        if isinstance(x, Tensor):
            return kernels.fp8_mlp(x, gate_up, gate_up_bias, down, down_bias, activation)
        return x.fused_into(kernels.fp8_norm_mlp, gate_up, gate_up_bias, down, down_bias, activation)
