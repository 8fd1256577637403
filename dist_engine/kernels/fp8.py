"""Matrices in 8-bit floats, with their scales."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dist_engine.kernels.gpu import gpu_of
from dist_engine.kernels.packed import PackedTensor

FP8 = torch.float8_e4m3fn
LARGEST = 448.0
SMALLEST_SCALE = 1e-12
# Up to here the inputs are not rounded to FP8, so that verifying a few drafts is as precise as decoding one token.
WEIGHT_ONLY_TOKENS = 8


@dataclass(frozen=True)
class Fp8Tensor:
    """Each row has its own scale for each `group` columns, so rows can be cut and stacked anywhere.

    A checkpoint's one scale for a tensor, or for a block of rows, is repeated to that form.
    """

    values: Tensor  # FP8 [..., rows, columns]
    scales: Tensor  # float32 [groups, ..., rows]
    group: int

    @classmethod
    def of(cls, x: Tensor) -> "Fp8Tensor":
        """With one scale for each row."""
        wide = x.float()
        scales = (wide.abs().amax(dim=-1) / LARGEST).clamp_(min=SMALLEST_SCALE)
        return cls(saturated(wide / scales.unsqueeze(-1), FP8), scales.unsqueeze(0), x.shape[-1])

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
        return Fp8Tensor(self.values[index], self.scales[:, index], self.group)

    def view(self, *shape: int) -> "Fp8Tensor":
        return Fp8Tensor(self.values.view(shape), self.scales.view(len(self.scales), *shape[:-1]), self.group)


Matrix = Tensor | Fp8Tensor | PackedTensor


def unpacked(matrix: Matrix) -> tuple[Tensor, Tensor | None, int]:
    """Values, scales and group as the kernels take them. The group is 0 unless a row has several scales."""
    if isinstance(matrix, Tensor):
        return matrix, None, 0
    assert isinstance(matrix, Fp8Tensor)
    return matrix.values, matrix.scales, matrix.group if len(matrix.scales) > 1 else 0


def dequantized(matrix: Matrix, dtype: torch.dtype) -> Tensor:
    if isinstance(matrix, Tensor):
        return matrix
    if isinstance(matrix, PackedTensor):
        return matrix.dequantized(dtype)
    wide, scales = matrix.values.float(), matrix.scales.movedim(0, -1)
    whole = wide.shape[-1] // matrix.group
    wide[..., : whole * matrix.group].unflatten(-1, (whole, matrix.group)).mul_(scales[..., :whole, None])
    wide[..., whole * matrix.group :].mul_(scales[..., -1:])
    return wide.to(dtype)


def saturated(x: Tensor, dtype: torch.dtype) -> Tensor:
    """FP8 has no infinity, and torch turns what is too large into NaN."""
    return (x.clamp(-LARGEST, LARGEST) if dtype == FP8 else x).to(dtype)


def as_bytes(x: Tensor) -> Tensor:
    """torch cannot index FP8 everywhere, nor can gloo send it."""
    return x.view(torch.uint8) if x.dtype == FP8 else x


def has_fp8_gemm(device: torch.device, dtype: torch.dtype) -> bool:
    return dtype.itemsize == 2 and gpu_of(device).capability >= (9, 0)
