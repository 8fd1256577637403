"""FP8 weights with a scale for each tensor, row or block, as saved or converted while loading."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dist_engine.config.quantization import Fp8Format
from dist_engine.kernels import registry as kernels
from dist_engine.kernels.fp8 import BLOCK, WEIGHT_ONLY_TOKENS, Fp8Tensor, count_scale_columns, dequantized, has_fp8_gemm
from dist_engine.kernels.packed import Allocate
from dist_engine.layers.quantization.base import QuantizationMethod, Stack, prove_weight_only
from dist_engine.layers.residual import ComputedNorm, Input, Normalized
from dist_engine.layers.source import Slice, Stored, WeightSource
from dist_engine.parallel.layout import ceil_div


class _SavedScales(NamedTuple):
    """A matrix's scales in a checkpoint, and the block that each covers.

    They multiply the stored values, whether their name ends in `_scale`, `_scale_inv` or `.scale`.
    """

    stored: Stored
    block_rows: int
    block_columns: int


def _as_2d(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the shape of a scalar, a vector or a matrix of scales as rows and columns."""
    return (*shape, 1, 1)[:2]


class Fp8Method(QuantizationMethod[Fp8Tensor]):
    def __init__(self, saved_as: Fp8Format) -> None:
        self._block = saved_as.block
        self._converts = saved_as.converted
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
        block_rows = self._block_rows(stack)
        return Fp8Tensor.empty(stack.height, len(stack.columns), block_rows, self._group(stack.columns), allocate)

    def load(self, weight: Fp8Tensor, source: WeightSource, stored: Stored, part: Slice) -> None:
        if self._converts:
            # A scale comes from the whole row, so that every layout holds the same values.
            rows, columns = part.ranges
            whole = Fp8Tensor.of(source.read(stored, rows).to(weight.values.device))
            loaded = Fp8Tensor(whole.values[:, columns.start : columns.stop], whole.scales)
        else:
            loaded = self._read(source, stored, part, weight.block_rows)
        weight.values.copy_(loaded.values)
        weight.scales.copy_(loaded.scales)

    def fits(self, weight: Fp8Tensor, source: WeightSource, stored: Stored, part: Slice) -> bool:
        return self._converts or self._saved_block_rows(stored, source) % weight.block_rows == 0

    def fill_randomly(self, weight: Fp8Tensor, part: Slice, random: torch.Generator) -> None:
        weight.values.copy_(torch.randn(weight.shape, generator=random, device=random.device) * 50)
        weight.scales.fill_(0.02 / 50)

    def _group(self, columns: range) -> int:
        """Return how many of these columns, from their first, always share a scale. They can start inside a block."""
        return math.gcd(self._block[1], columns.start) if self._block else 0

    def _block_rows(self, stack: Stack) -> int:
        """Return how many rows of a stack, from its first, always share their scales.

        That is a whole block, unless a slice starts inside one, or ends inside one and has another slice below it.
        """
        if not self._block:
            return 1
        block_rows = math.gcd(self._block[0], BLOCK)
        last = len(stack.slices) - 1
        for index, part in enumerate(stack.slices):
            rows = part.ranges[0]
            block_rows = math.gcd(block_rows, rows.start)
            if index < last:
                block_rows = math.gcd(block_rows, len(rows))
            if stack.source and (stored := stack.source.find(part.name)):
                block_rows = math.gcd(block_rows, self._saved_block_rows(stored, stack.source))
        return block_rows

    def _saved_block_rows(self, stored: Stored, source: WeightSource) -> int:
        """Return how many of a matrix's rows share their scales as it is saved, perhaps as a part of a larger one."""
        saved = self._find_scales(stored, source)
        assert saved is not None
        return math.gcd(saved.block_rows, stored.first_row) if stored.row_step == 1 else 1

    def _find_scales(self, stored: Stored, source: WeightSource) -> _SavedScales | None:
        """Return a matrix's scales, if there is one for the tensor, for each row or for each block."""
        keys = (f"{stored.key}_scale_inv", f"{stored.key}_scale", f"{stored.key.removesuffix('.weight')}.scale")
        scales = next(filter(None, map(source.find_key, keys)), None)
        whole = source.find_key(stored.key)
        if scales is None or whole is None or len(stored.shape) != 2:
            return None
        shape = whole.shape[-2:]
        counts = _as_2d(scales.shape[len(stored.expert) :])
        if stored.transposed:
            shape = shape[::-1]
            counts = counts[::-1]
        height, width = shape
        for block in ((height, width), (1, width), self._block):
            if block and counts == (ceil_div(height, block[0]), ceil_div(width, block[1])):
                return _SavedScales(scales, *block)
        return None

    def _read(self, source: WeightSource, stored: Stored, part: Slice, block_rows: int = 1) -> Fp8Tensor:
        """Return a slice, with a scale for each `block_rows` rows and each group of its columns."""
        rows, columns = part.ranges
        saved = self._find_scales(stored, source)
        assert saved is not None
        scales = source.read(saved.stored)[stored.expert].float().cpu().numpy()  # whose indexing starts far faster
        scales = scales.reshape(_as_2d(scales.shape))
        if stored.transposed:
            scales = scales.T

        group = self._group(columns)
        first_rows = np.arange(rows.start, rows.stop, block_rows) * stored.row_step + stored.first_row
        first_columns = columns.start + group * np.arange(count_scale_columns(len(columns), group))
        first_columns = np.minimum(first_columns, columns.stop - 1)  # the padding repeats the last scale
        scales = scales[first_rows[:, None] // saved.block_rows, first_columns // saved.block_columns]
        return Fp8Tensor(source.read(stored, rows, columns), torch.from_numpy(scales), block_rows, group)

    def normalize(self, x: Normalized, weight: Fp8Tensor) -> ComputedNorm:
        return x.computed_by(kernels.fp8_add_norm, weight)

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
