"""Matrices in 4 bits. Every checkpoint format is repacked into one of two forms, INT4 or FP4, with one layout.

The layout follows the tensor cores. In each block of 128 columns, the thread `t` of a row's four needs the columns
32 j + 16 u + 8 v + 2 t + h, for j from 0 to 3 and the others 0 or 1. So word 4 t + 2 v + u of the block holds them,
with the four values of `j` in its half `h`. A thread then reads 16 bytes at once, and a shift and a mask give it a pair
of weights. All rows' words for one block lie together, so a tile is one run of memory, and needs no swizzle.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

BLOCK = 128
# In a half word, INT4 value `j` starts at bit 4 j. An FP4 value's magnitude starts at bit 3 j, and its sign is at one
# of these. Two of the four then lie as far from their sign as they do in bfloat16, and move there in one shift.
FP4_SIGNS = (13, 12, 15, 14)
# An FP4 group's scale is the byte after the sign of a float16, so 5 bits of exponent and 3 of mantissa, which hold
# MXFP4's and NVFP4's scales exactly. It counts for this much, which is what the kernels' multiplication gives.
_FP4_SCALE_UNIT = 2.0**-14
_LARGEST_FP4_EXPONENT = 15
SYMMETRIC_ZERO = 8
# With more tokens for each matrix, it takes less time to dequantize it than the 16-bit GEMMs gain.
MAX_PACKED_TOKENS = 768
# More weights than these, as in a large output head, would take too much memory that way.
_MOST_DEQUANTIZED = 1 << 29

Kind = Literal["int4", "uint4", "fp4"]  # "int4" has no zero points
Allocate = Callable[[tuple[int, ...], torch.dtype], Tensor]


class Codes(NamedTuple):
    """A matrix with a byte for each weight. A weight is its scale times its E2M1 value, or its code less its zero."""

    codes: Tensor  # uint8 [rows, columns]
    scales: Tensor  # float32 [rows, groups]
    zeros: Tensor | None = None  # uint8 [rows, groups]. None is 8.
    factor: float = 1.0  # of the whole matrix, in FP4 only

    @classmethod
    def of(cls, x: Tensor, group: int) -> "Codes":
        """INT4 by rounding to the nearest of 16 levels between each group's extremes."""
        groups = F.pad(x.float(), (0, -x.shape[1] % group)).unflatten(1, (-1, group))
        low, high = groups.amin(dim=2).clamp_(max=0), groups.amax(dim=2).clamp_(min=0)
        scales = ((high - low) / 15).to(x.dtype).float().clamp_(min=torch.finfo(x.dtype).smallest_normal)
        zeros = (-low / scales).round_().clamp_(0, 15)
        codes = (groups / scales[..., None]).round_().add_(zeros[..., None]).clamp_(0, 15)
        return cls(codes.flatten(1)[:, : x.shape[1]].byte(), scales, zeros.byte())


@dataclass(frozen=True)
class PackedTensor:
    """Rows can be cut and stacked anywhere.

    A block's scales fill whole words, the least that a GPU copies asynchronously. In "int4" they are of `dtype`, in
    "uint4" each is followed by its zero point in `dtype` too, and in "fp4" they are bytes.
    """

    kind: Kind
    words: Tensor  # int32 [blocks, ..., rows, 16]
    scales: Tensor  # int32 [words, ..., rows]
    factors: Tensor | None  # float32 [..., rows], in FP4
    order: Tensor | None  # int32 [..., depth]: under activation order, the input that each stored column multiplies
    group: int  # a power of two, up to a block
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
        if kind == "int4" and group == BLOCK:  # the rest of the word is free
            kind = "uint4"
        depth = padded(columns) if order is None else order.shape[-1]
        scale_bytes = depth // group * {"int4": dtype.itemsize, "uint4": 2 * dtype.itemsize, "fp4": 1}[kind]
        words, scales = (
            allocate((depth // BLOCK, rows, BLOCK // 8), torch.int32),
            allocate((scale_bytes // 4, rows), torch.int32),
        )
        factors = allocate((rows,), torch.float32) if kind == "fp4" else None
        return cls(kind, words, scales, factors, order, group, columns, dtype)

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.words.shape[1:-1], self.columns))

    @property
    def depth(self) -> int:
        """The stored columns."""
        return BLOCK * len(self.words)

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in (self.words, self.scales, self.factors, self.order) if x is not None)

    def __len__(self) -> int:
        return self.words.shape[1]

    def __getitem__(self, index: int | slice) -> "PackedTensor":
        """Some rows, or an expert."""
        factors = None if self.factors is None else self.factors[index]
        order = self.order[index] if self.order is not None and self.words.ndim == 4 else self.order
        return replace(self, words=self.words[:, index], scales=self.scales[:, index], factors=factors, order=order)

    def view(self, experts: int, rows: int, columns: int) -> "PackedTensor":
        return replace(
            self,
            words=self.words.view(-1, experts, rows, BLOCK // 8),
            scales=self.scales.view(-1, experts, rows),
            factors=None if self.factors is None else self.factors.view(experts, rows),
            order=None if self.order is None else self.order.view(experts, -1),
        )

    def fill(self, matrix: Codes) -> None:
        """From columns that are already in this tensor's order, and in groups of its size."""
        assert matrix.zeros is None or self.kind == "uint4"
        groups = self.depth // self.group
        codes, scales = _widened(matrix.codes, self.depth), _widened(matrix.scales, groups)
        if self.factors is not None:
            codes, scales, factors = _fp4_scales(codes, scales)
            self.factors.copy_(factors * matrix.factor)
        elif self.kind == "uint4":
            zeros = torch.full_like(scales, SYMMETRIC_ZERO) if matrix.zeros is None else _widened(matrix.zeros, groups)
            scales = torch.stack([scales, zeros.float()], dim=2)
        self.words.copy_(_pack(codes, self.kind))
        scales = scales if self.kind == "fp4" else scales.to(self.dtype)
        self.scales.copy_(scales.reshape(-1).view(torch.int32).view(len(self), -1).T)

    def fill_randomly(self, random: torch.Generator, spread: float) -> None:
        def integers(low: int, high: int, columns: int) -> Tensor:
            return torch.randint(low, high, (len(self), columns), generator=random, device=random.device)

        groups = padded(self.columns, self.group) // self.group
        # Powers of two, which every kind holds exactly.
        scales = 2.0 ** (integers(-1, 1, groups) + round(math.log2(spread / 3)))
        zeros = integers(7, 10, groups).byte() if self.kind == "uint4" else None
        self.fill(Codes(integers(1, 16, self.columns).byte(), scales, zeros))

    def dequantized(self, dtype: torch.dtype) -> Tensor:
        """With its columns where the inputs have them."""
        if self.words.ndim == 4:
            return torch.stack([self[expert].dequantized(dtype) for expert in range(len(self))])
        groups, scales = (len(self), self.depth // self.group, -1), self.scales.T.contiguous().view(-1)
        words = self.words.unflatten(2, (4, 2, 2)).permute(1, 0, 4, 3, 2)
        halves = words.reshape(len(self), -1, 1, BLOCK // 8).view(torch.int16)
        places = torch.arange(4, dtype=torch.int16, device=halves.device)[:, None]
        if self.factors is None:
            values, scales = (halves >> 4 * places & 15).float().view(groups), scales.view(self.dtype).view(groups)
            values.sub_(scales[..., 1:] if self.kind == "uint4" else SYMMETRIC_ZERO).mul_(scales[..., :1])
        else:
            # These are the bits of a float16 that is 2 ** -14 times the value.
            signs = torch.cat([halves << 15 - bit for bit in FP4_SIGNS], dim=2) & -0x8000
            values = ((halves >> 3 * places & 7) << 9 | signs).view(torch.float16).float().view(groups)
            scales = (scales.view(torch.uint8).short() << 7).view(torch.float16).view(groups)
            values.mul_(scales * self.factors[:, None, None])
        values = values.flatten(1)
        if self.order is not None:  # padding is zero
            values = values.new_zeros(len(self), self.columns).index_add_(1, self.order, values)
        return values[:, : self.columns].to(dtype)


def is_worth_dequantizing(tokens: float, weights: int) -> bool:
    return tokens > MAX_PACKED_TOKENS and weights <= _MOST_DEQUANTIZED


def padded(columns: int, unit: int = BLOCK) -> int:
    return -(-columns // unit) * unit


def nibbles(packed: Tensor) -> Tensor:
    """The 4-bit fields along the last dimension, lowest first, as bytes."""
    data = packed.contiguous().unsqueeze(-1).view(torch.uint8).flatten(-2)
    return torch.stack([data & 15, data >> 4], dim=-1).flatten(-2)


def _widened(x: Tensor, columns: int) -> Tensor:
    return F.pad(x, (0, columns - x.shape[1]))


def _pack(codes: Tensor, kind: Kind) -> Tensor:
    blocks = codes.contiguous().view(len(codes), -1, 4, BLOCK // 4)
    halves = torch.zeros_like(blocks[:, :, 0], dtype=torch.int16)
    for place, sign in enumerate(FP4_SIGNS):
        own = blocks[:, :, place].short()
        halves |= (own & 7) << 3 * place | (own >> 3) << sign if kind == "fp4" else own << 4 * place
    return halves.view(torch.int32).unflatten(2, (2, 2, 4)).permute(1, 0, 4, 3, 2).flatten(2)


def _fp4_scales(codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The codes, the scales as bytes, and a factor for each row that puts its largest scale at the top of their range.

    A group whose scale is 2 ** 29 times smaller than that becomes zero. The scale of a group of zeros can be anything.
    """
    groups = codes.reshape(*scales.shape, -1)
    scales = scales * (groups & 7).amax(dim=2).bool()
    exponents = scales.amax(dim=1).clamp(min=2.0**-100).frexp().exponent - 1
    units = ((exponents - _LARGEST_FP4_EXPONENT + 127) << 23).view(torch.float32)
    bits = (scales / units[:, None]).half().view(torch.int16) >> 7
    return (groups * (bits >= 8)[..., None]).flatten(1), bits.clamp(min=8).byte(), units / _FP4_SCALE_UNIT
