"""Matrices in 4 bits. Every checkpoint format is repacked into one of two forms, INT4 or FP4, with one layout.

A row is cut into blocks of 128 columns, which are 16 words of 32 bits. All rows' words for one block lie together, so a
tile is one run of memory, and needs no swizzle:

    words    | block 0: row 0, row 1, ... | block 1: row 0, row 1, ... | ...

Within a block the order follows the tensor cores, which give a row to four threads. Thread `t` needs the columns
32 j + 16 u + 8 v + 2 t + h, for `j` from 0 to 3 and `u`, `v` and `h` of 0 or 1. Word 4 t + 2 v + u holds them, with the
four values of `j` in its half `h`. So a thread reads 16 bytes at once, and a shift and a mask give it two weights.

    bit of a half   15  14  13  12  11  10   9   8   7   6   5   4   3   2   1   0
    INT4          |     j = 3     |     j = 2     |     j = 1     |     j = 0     |
    FP4           | s2  s3  s0  s1|   j = 3   |   j = 2   |   j = 1   |   j = 0   |

In FP4, `s` marks the signs, and the rest are magnitudes.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

BLOCK = 128
WORDS_PER_BLOCK = BLOCK // 8
# The bit of each FP4 value's sign. Two of the four then lie as far from their sign as they do in bfloat16, and move
# there in one shift.
FP4_SIGNS = (13, 12, 15, 14)
# An FP4 group's scale is the byte after the sign of a float16, so 5 bits of exponent and 3 of mantissa, which hold
# MXFP4's and NVFP4's scales exactly. It counts for this much, which is what the kernels' multiplication gives.
_FP4_SCALE_UNIT = 2.0**-14
_MAX_FP4_SCALE_EXPONENT = 15
_MIN_NORMAL_FP4_SCALE = 8  # as such a byte
SYMMETRIC_ZERO = 8
# With more tokens for each matrix, it takes less time to dequantize it than the 16-bit GEMMs gain.
MAX_PACKED_TOKENS = 768
# More weights than these, as in a large output head, would take too much memory when dequantized.
_MAX_DEQUANTIZED_WEIGHTS = 1 << 29

Kind = Literal["int4", "uint4", "fp4"]  # "int4" has no zero points
Allocate = Callable[[tuple[int, ...], torch.dtype], Tensor]


class Codes(NamedTuple):
    """A 4-bit matrix before packing, with one byte for each weight.

    An FP4 weight is its scale times its code's E2M1 value. An INT4 weight is its scale times (code - zero point).
    """

    codes: Tensor  # uint8 [rows, columns]
    scales: Tensor  # float32 [rows, groups]
    zeros: Tensor | None = None  # uint8 [rows, groups]. None stands for `SYMMETRIC_ZERO`.
    factor: float = 1.0  # of the whole matrix, in FP4 only

    @classmethod
    def of(cls, x: Tensor, group: int) -> "Codes":
        """Quantize to INT4, by rounding to the nearest of 16 levels between each group's extremes."""
        columns = x.shape[1]
        groups = _pad_columns(x.float(), padded(columns, group)).unflatten(1, (-1, group))
        low = groups.amin(dim=2).clamp_(max=0)
        high = groups.amax(dim=2).clamp_(min=0)
        scales = ((high - low) / 15).to(x.dtype).float().clamp_(min=torch.finfo(x.dtype).smallest_normal)
        zeros = (-low / scales).round_().clamp_(0, 15)
        codes = (groups / scales[..., None]).round_().add_(zeros[..., None]).clamp_(0, 15)
        return cls(codes.flatten(1)[:, :columns].byte(), scales, zeros.byte())


@dataclass(frozen=True)
class PackedTensor:
    """A 4-bit matrix, or a stack of experts' matrices. Rows can be cut and stacked anywhere.

    A block's scales fill whole words, the least that a GPU copies asynchronously. In "int4" they are of `dtype`, in
    "uint4" each is followed by its zero point in `dtype` too, and in "fp4" they are bytes.
    """

    kind: Kind
    words: Tensor  # int32 [blocks, ..., rows, WORDS_PER_BLOCK]
    scales: Tensor  # int32 [words of a row's scales, ..., rows]
    factors: Tensor | None  # float32 [..., rows]: a further scale for each row, in FP4
    order: Tensor | None  # int32 [..., stored columns]: under activation order, the input that each multiplies
    group: int  # the columns that share a scale: a power of two, up to a block
    columns: int
    dtype: torch.dtype  # of the inputs

    @classmethod
    def empty(
        cls,
        kind: Kind,
        rows: int,
        columns: int,
        group: int,
        dtype: torch.dtype,
        allocate: Allocate,
        order: Tensor | None = None,
    ) -> "PackedTensor":
        if kind == "int4" and group == BLOCK:  # the rest of the scale's word is free for a zero point
            kind = "uint4"
        stored_columns = padded(columns) if order is None else order.shape[-1]
        bytes_per_group = {"int4": dtype.itemsize, "uint4": 2 * dtype.itemsize, "fp4": 1}[kind]
        scale_bytes = stored_columns // group * bytes_per_group
        words = allocate((stored_columns // BLOCK, rows, WORDS_PER_BLOCK), torch.int32)
        scales = allocate((scale_bytes // 4, rows), torch.int32)
        factors = allocate((rows,), torch.float32) if kind == "fp4" else None
        return cls(kind, words, scales, factors, order, group, columns, dtype)

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.words.shape[1:-1], self.columns))

    @property
    def stored_columns(self) -> int:
        """The columns with their padding, a whole number of blocks."""
        return BLOCK * len(self.words)

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in (self.words, self.scales, self.factors, self.order) if x is not None)

    @property
    def _has_experts(self) -> bool:
        return self.words.ndim == 4

    def __len__(self) -> int:
        return self.words.shape[1]

    def __getitem__(self, index: int | slice) -> "PackedTensor":
        """Return an expert's matrix, or some rows."""
        factors = None if self.factors is None else self.factors[index]
        order = self.order[index] if self.order is not None and self._has_experts else self.order
        return replace(self, words=self.words[:, index], scales=self.scales[:, index], factors=factors, order=order)

    def view(self, experts: int, rows: int, columns: int) -> "PackedTensor":
        """Split the rows into a stack of experts' matrices."""
        return replace(
            self,
            words=self.words.view(-1, experts, rows, WORDS_PER_BLOCK),
            scales=self.scales.view(-1, experts, rows),
            factors=None if self.factors is None else self.factors.view(experts, rows),
            order=None if self.order is None else self.order.view(experts, -1),
        )

    def fill(self, matrix: Codes) -> None:
        """Pack a matrix whose columns are already in this tensor's order, and in groups of its size."""
        assert matrix.zeros is None or self.kind == "uint4"
        groups = self.stored_columns // self.group
        codes = _pad_columns(matrix.codes, self.stored_columns)
        scales = _pad_columns(matrix.scales, groups)
        if self.factors is not None:
            codes, scales, factors = _encode_fp4_scales(codes, scales)
            self.factors.copy_(factors * matrix.factor)
        elif self.kind == "uint4":
            if matrix.zeros is None:
                zeros = torch.full_like(scales, SYMMETRIC_ZERO)
            else:
                zeros = _pad_columns(matrix.zeros, groups)
            scales = torch.stack([scales, zeros.float()], dim=2).to(self.dtype)
        else:
            scales = scales.to(self.dtype)
        self.words.copy_(_pack(codes, self.kind))
        scale_words = scales.reshape(-1).view(torch.int32).view(len(self), -1)
        self.scales.copy_(scale_words.T)

    def fill_randomly(self, random: torch.Generator, spread: float) -> None:
        """Fill with weights whose standard deviation is about `spread`."""

        def integers(low: int, high: int, columns: int) -> Tensor:
            return torch.randint(low, high, (len(self), columns), generator=random, device=random.device)

        groups = padded(self.columns, self.group) // self.group
        # Powers of two, which every kind holds exactly.
        scales = 2.0 ** (integers(-1, 1, groups) + round(math.log2(spread / 3)))
        zeros = integers(7, 10, groups).byte() if self.kind == "uint4" else None
        self.fill(Codes(integers(1, 16, self.columns).byte(), scales, zeros))

    def dequantized(self, dtype: torch.dtype) -> Tensor:
        """Return the weights, with their columns in the inputs' order."""
        if self._has_experts:
            return torch.stack([self[expert].dequantized(dtype) for expert in range(len(self))])
        rows = len(self)
        by_group = (rows, self.stored_columns // self.group, -1)
        scale_words = self.scales.T.contiguous().view(-1)
        words = self.words.unflatten(2, (4, 2, 2)).permute(1, 0, 4, 3, 2)  # [row, block, u, v, t]
        halves = words.reshape(rows, -1, 1, WORDS_PER_BLOCK).view(torch.int16)  # [row, block, 1, (u, v, t, h)]
        j = torch.arange(4, dtype=torch.int16, device=halves.device)[:, None]
        if self.factors is None:
            values = ((halves >> (4 * j)) & 15).float().view(by_group)
            scales = scale_words.view(self.dtype).view(by_group)
            zeros = scales[..., 1:] if self.kind == "uint4" else SYMMETRIC_ZERO
            values.sub_(zeros).mul_(scales[..., :1])
        else:
            signs = torch.cat([halves << (15 - bit) for bit in FP4_SIGNS], dim=2) & -0x8000
            # These are the bits of a float16 that is 2 ** -14 times the value.
            bits = ((halves >> (3 * j)) & 7) << 9 | signs
            values = bits.view(torch.float16).float().view(by_group)
            scales = (scale_words.view(torch.uint8).short() << 7).view(torch.float16).view(by_group)
            values.mul_(scales * self.factors[:, None, None])
        values = values.flatten(1)
        if self.order is not None:  # padding is zero, so it adds nothing
            values = values.new_zeros(rows, self.columns).index_add_(1, self.order, values)
        return values[:, : self.columns].to(dtype)


def is_worth_dequantizing(tokens: float, weights: int) -> bool:
    """Whether to dequantize so many weights for a 16-bit GEMM, when each matrix gets so many tokens."""
    return tokens > MAX_PACKED_TOKENS and weights <= _MAX_DEQUANTIZED_WEIGHTS


def padded(columns: int, unit: int = BLOCK) -> int:
    """Round up to a multiple of `unit`."""
    return -(-columns // unit) * unit


def nibbles(packed: Tensor) -> Tensor:
    """Return the 4-bit fields along the last dimension, lowest first, as bytes."""
    data = packed.contiguous().unsqueeze(-1).view(torch.uint8).flatten(-2)
    return torch.stack([data & 15, data >> 4], dim=-1).flatten(-2)


def _pad_columns(x: Tensor, columns: int) -> Tensor:
    return F.pad(x, (0, columns - x.shape[1]))


def _pack(codes: Tensor, kind: Kind) -> Tensor:
    """From codes [rows, stored columns] to words [blocks, rows, WORDS_PER_BLOCK]."""
    blocks = codes.contiguous().view(len(codes), -1, 4, BLOCK // 4)  # [row, block, j, (u, v, t, h)]
    halves = torch.zeros_like(blocks[:, :, 0], dtype=torch.int16)
    for j, sign_bit in enumerate(FP4_SIGNS):
        values = blocks[:, :, j].short()
        if kind == "fp4":
            halves |= (values & 7) << (3 * j)
            halves |= (values >> 3) << sign_bit
        else:
            halves |= values << (4 * j)
    words = halves.view(torch.int32).unflatten(2, (2, 2, 4))  # [row, block, u, v, t]
    return words.permute(1, 0, 4, 3, 2).flatten(2)


def _encode_fp4_scales(codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the codes, the scales as bytes, and each row's factor.

    The factor puts the row's largest scale at the top of the bytes' range. A group whose scale is 2 ** 29 times smaller
    than that becomes zero. A group of zeros can come with any scale, so that one is ignored.
    """
    groups = codes.reshape(*scales.shape, -1)
    is_nonzero = (groups & 7).amax(dim=2).bool()
    scales = scales * is_nonzero
    max_exponents = scales.amax(dim=1).clamp(min=2.0**-100).frexp().exponent - 1
    # The bits of 2 ** (max_exponents - _MAX_FP4_SCALE_EXPONENT).
    units = ((max_exponents - _MAX_FP4_SCALE_EXPONENT + 127) << 23).view(torch.float32)
    scale_bytes = (scales / units[:, None]).half().view(torch.int16) >> 7
    is_normal = scale_bytes >= _MIN_NORMAL_FP4_SCALE
    codes = (groups * is_normal[..., None]).flatten(1)
    return codes, scale_bytes.clamp(min=_MIN_NORMAL_FP4_SCALE).byte(), units / _FP4_SCALE_UNIT
