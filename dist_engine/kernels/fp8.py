"""Matrices in 8-bit floats, with their scales."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from dist_engine.kernels.gpu import gpu_of
from dist_engine.kernels.packed import Allocate, PackedTensor, padded

FP8 = torch.float8_e4m3fn
LARGEST = 448.0  # of its values
SMALLEST_SCALE = 1e-12
# The rows and columns of a block in published checkpoints, and the columns of an input that share a scale.
BLOCK = 128
# cuBLAS needs each run of block scales to be a multiple of so many.
SCALE_ALIGNMENT = 4
# Up to here the inputs are not rounded to FP8, so that verifying a few drafts is as precise as decoding one token.
WEIGHT_ONLY_TOKENS = 8
# Dequantizing goes through float32, in which a large matrix would take gigabytes.
_MAX_FLOAT32_ELEMENTS = 1 << 25


def count_scale_columns(columns: int, group: int) -> int:
    """Return the scales that are stored for a block of rows, padding included."""
    if not group:
        return 1
    return padded(-(-columns // group), SCALE_ALIGNMENT)


@dataclass(frozen=True)
class Fp8Tensor:
    """Weights with one scale for each block of `block_rows` rows and `group` columns, or one for each row.

    A checkpoint's one scale for a whole tensor is repeated for its rows, so that tensors can be stacked.
    """

    values: Tensor  # FP8 [..., rows, columns]
    scales: Tensor  # float32 [..., blocks of rows, groups], padded to `count_scale_columns`
    block_rows: int = 1  # a divisor of BLOCK, so that rows can be cut at its multiples
    group: int = 0  # 0 is the whole row

    @classmethod
    def empty(cls, rows: int, columns: int, block_rows: int, group: int, allocate: Allocate) -> "Fp8Tensor":
        scales = allocate((-(-rows // block_rows), count_scale_columns(columns, group)), torch.float32)
        return cls(allocate((rows, columns), FP8), scales, block_rows, group)

    @classmethod
    def of(cls, x: Tensor) -> "Fp8Tensor":
        """Round to FP8, with one scale for each row."""
        values = x.float()
        scales = (values.abs().amax(dim=-1, keepdim=True) / LARGEST).clamp_(min=SMALLEST_SCALE)
        return cls(saturated(values / scales, FP8), scales)

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + self.scales.nbytes

    @property
    def is_cuda(self) -> bool:
        return self.values.is_cuda

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, index: int | slice) -> "Fp8Tensor":
        """Return an expert's matrix, or some rows, which must start with a block."""
        values = self.values[index]
        if self.values.ndim == 3 or not isinstance(index, slice):
            return replace(self, values=values, scales=self.scales[index])
        start, stop, _ = index.indices(len(self))
        assert start % self.block_rows == 0 or start == stop
        return replace(self, values=values, scales=self.scales[start // self.block_rows : -(-stop // self.block_rows)])

    def view(self, experts: int, rows: int, columns: int) -> "Fp8Tensor":
        """Split a stack of matrices, each of which starts with a block of rows."""
        scales = self.scales.view(experts, -(-rows // self.block_rows), self.scales.shape[-1])
        return replace(self, values=self.values.view(experts, rows, columns), scales=scales)


class Fp8Activations(NamedTuple):
    """A GEMM's inputs, with one scale for each `group` columns of a token."""

    values: Tensor  # FP8 [tokens, columns]
    scales: Tensor  # float32 [tokens, groups], with either dimension contiguous
    group: int

    @classmethod
    def empty(cls, tokens: int, width: int, group: int, device: torch.device) -> "Fp8Activations":
        values = torch.empty(tokens, width, dtype=FP8, device=device)
        scales = torch.empty(tokens, -(-width // group), dtype=torch.float32, device=device)
        return cls(values, scales, group)

    @classmethod
    def empty_for_cublas(cls, tokens: int, width: int, device: torch.device) -> "Fp8Activations":
        """Allocate with column-major scales, and rows of padding that keep each of their columns aligned."""
        rows = padded(tokens, SCALE_ALIGNMENT)
        values = torch.empty(rows, width, dtype=FP8, device=device)
        scales = torch.empty(width // BLOCK, rows, dtype=torch.float32, device=device)
        return cls(values, scales.T, BLOCK)


def round_to_fp8(x: Tensor) -> Fp8Activations:
    """Round [tokens, columns] with a scale for each BLOCK columns, of which it must have a whole number."""
    blocks = Fp8Tensor.of(x.unflatten(1, (-1, BLOCK)))
    return Fp8Activations(blocks.values.flatten(1), blocks.scales.flatten(1), BLOCK)


Matrix = Tensor | Fp8Tensor | PackedTensor


def unpacked(matrix: Matrix) -> tuple[Tensor, Tensor | None, int, int]:
    """Return the values, the scales, and the rows and columns of a block, as the kernels take them."""
    if isinstance(matrix, Tensor):
        return matrix, None, 1, 0
    assert isinstance(matrix, Fp8Tensor)
    return matrix.values, matrix.scales, matrix.block_rows, matrix.group


def dequantized(matrix: Matrix, dtype: torch.dtype) -> Tensor:
    """Return a quantized matrix's weights in `dtype`. An unquantized one is returned as it is."""
    if isinstance(matrix, Tensor):
        return matrix
    if isinstance(matrix, PackedTensor):
        return matrix.dequantized(dtype)
    rows, columns = matrix.shape[-2:]
    rows_at_once = max(_MAX_FLOAT32_ELEMENTS // max(columns, 1) // BLOCK, 1) * BLOCK
    if len(matrix.shape) == 2 and rows > rows_at_once:
        out = torch.empty(rows, columns, dtype=dtype, device=matrix.values.device)
        for start in range(0, rows, rows_at_once):
            out[start : start + rows_at_once] = dequantized(matrix[start : start + rows_at_once], dtype)
        return out
    weights = matrix.values.float()
    scales = matrix.scales.repeat_interleave(matrix.block_rows, dim=-2)[..., :rows, :]
    group = matrix.group or columns
    whole_groups, rest = divmod(columns, group)
    weights[..., : columns - rest].unflatten(-1, (whole_groups, group)).mul_(scales[..., :whole_groups, None])
    if rest:
        weights[..., columns - rest :].mul_(scales[..., whole_groups, None])
    return weights.to(dtype)


def saturated(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Convert to `dtype`, clamping for FP8. That has no infinity, and torch turns what is too large into NaN."""
    return (x.clamp(-LARGEST, LARGEST) if dtype == FP8 else x).to(dtype)


def as_bytes(x: Tensor) -> Tensor:
    """View FP8 as bytes, since torch cannot index it everywhere, nor can gloo send it. Other types stay."""
    return x.view(torch.uint8) if x.dtype == FP8 else x


def has_fp8_gemm(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether GEMMs of FP8 inputs serve a model of this type on this device."""
    return dtype.itemsize == 2 and gpu_of(device).capability >= (9, 0)
