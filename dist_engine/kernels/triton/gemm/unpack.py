"""Turns a tile of INT4, FP4 or FP8 weights into the inputs' type, in registers, with no conversion instructions.

An H100's multiprocessor receives 27 4-bit weights in a cycle and issues 128 instructions, so a weight may cost about
two. Each step therefore works on a pair of 16-bit floats in one word.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from dist_engine.kernels import packed
from dist_engine.kernels.fp8 import Fp8Tensor
from dist_engine.kernels.packed import PackedTensor
from dist_engine.kernels.triton.gemm.quantize import weight_scale_offsets
from dist_engine.kernels.triton.launch import INTERPRETED

_SIGNS, _BLOCK = tl.constexpr(packed.FP4_SIGNS), tl.constexpr(packed.BLOCK)

Quantized = PackedTensor | Fp8Tensor


class Operands(NamedTuple):
    """A matrix as the kernels take it."""

    values: Tensor
    scales: Tensor | None  # for each group
    factors: Tensor | None  # for each row
    kind: str
    block_rows: int  # that share their scales
    group: int
    depth: int  # the stored columns


def operands(matrix: Quantized) -> Operands:
    assert matrix.scales.is_contiguous(), "the kernels take a whole matrix, and not some of its rows"
    if isinstance(matrix, PackedTensor):
        return Operands(matrix.words, matrix.scales, matrix.factors, matrix.kind, 1, matrix.group, matrix.depth)
    values, depth = matrix.values.view(torch.int8), matrix.shape[-1]  # Triton has no FP8 type for an A100
    if not matrix.group:
        return Operands(values, None, matrix.scales, "fp8", 1, 0, depth)
    return Operands(values, matrix.scales, None, "fp8", matrix.block_rows, matrix.group, depth)


@triton.jit
def _moved(x, BY: tl.constexpr):
    return x << BY if BY >= 0 else x >> -BY


@triton.jit
def _masked_or(x, MASK: tl.constexpr, other):
    """The compiler would take two instructions."""
    mask = tl.full([], MASK, tl.uint32)
    if INTERPRETED:
        x = x & mask | other
    else:
        x = tl.inline_asm_elementwise(
            "lop3.b32 $0, $1, $2, $3, 0xEA;", "=r,r,r,r", [x, mask, other], tl.uint32, True, 1
        )
    return x


@triton.jit
def _halves(x):
    """The low and the high one. Written as a move, taking a word apart and using it whole again costs nothing."""
    if INTERPRETED:
        low, high = x.to(tl.uint16), (x >> 16).to(tl.uint16)
    else:
        low, high = tl.inline_asm_elementwise("mov.b32 {$0, $1}, $2;", "=h,=h,r", [x], (tl.uint16, tl.uint16), True, 1)
    return tl.join(low, high)


@triton.jit
def _pair(words, PLACE: tl.constexpr, KIND: tl.constexpr, HALF: tl.constexpr):
    """The bits of two float16s, or else bfloat16s.

    An integer becomes the low bits of the mantissa of 1,024 or 128. An FP4 value's exponent becomes the low bits of a
    wider one, which leaves it 2 ** 14 or 2 ** 126 times too small, and its subnormal 0.5 subnormal.
    """
    start: tl.constexpr = 9 if HALF else 6
    if KIND != "fp4":
        bits = _masked_or(
            _moved(words, -4 * PLACE), 0x000F000F, tl.full([], 0x64006400 if HALF else 0x43004300, tl.uint32)
        )
    elif start - 3 * PLACE == 15 - _SIGNS[PLACE]:
        bits = _moved(words, start - 3 * PLACE) & (0x00070007 << start | 0x80008000)
    else:
        signs = _moved(words, 15 - _SIGNS[PLACE]) & 0x80008000
        bits = _masked_or(_moved(words, start - 3 * PLACE), 0x00070007 << start, signs)
    return _halves(bits)


@triton.jit
def _as_float(bits, dtype: tl.constexpr):
    """In float32 the bits are still bfloat16's."""
    if dtype == tl.float32:
        x = (bits.to(tl.uint32) << 16).to(dtype, bitcast=True)
    else:
        x = bits.to(tl.uint16).to(dtype, bitcast=True)
    return x


@triton.jit
def _scales(
    scales, blocks, dtype: tl.constexpr,
    ALL_ROWS: tl.constexpr, K: tl.constexpr, KIND: tl.constexpr, GROUP: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """[rows, numbers]: each group's scale, and any zero point after it. `scales` points at each row's first word."""
    size: tl.constexpr = 8 if KIND == "fp4" else dtype.primitive_bitwidth * (2 if KIND == "uint4" else 1)
    per_block: tl.constexpr = _BLOCK // GROUP * size // 32
    index = blocks[:, None] * per_block + tl.arange(0, DEPTH // _BLOCK * per_block)[None, :]
    words = tl.load(scales[:, None] + index.to(tl.int64) * ALL_ROWS, index < K // _BLOCK * per_block, 0).to(tl.uint32)
    if KIND == "fp4":
        fields = tl.join(tl.join(words, words >> 16), tl.join(words >> 8, words >> 24)) & 255
        # In bfloat16 the scale's exponent grows by 112, which is what the value's has lost beyond float16's.
        numbers = _as_float(fields << 7 if dtype == tl.float16 else fields << 4 | 224 << 7, dtype)
    elif dtype == tl.float32:
        numbers = words.to(dtype, bitcast=True)
    else:
        numbers = _as_float(_halves(words), dtype)
    return tl.reshape(numbers, [scales.shape[0], DEPTH // GROUP * (2 if KIND == "uint4" else 1)])


@triton.jit
def _packed_tile(
    values, scales, rows, blocks, dtype: tl.constexpr,
    ALL_ROWS: tl.constexpr, K: tl.constexpr, KIND: tl.constexpr, GROUP: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Triton leaves the tile in registers only if it is made of loads and constants, so no `arange` takes part."""
    height: tl.constexpr = rows.shape[0]
    half: tl.constexpr = dtype == tl.float16
    index = blocks[:, None, None] + tl.arange(0, DEPTH // _BLOCK)[None, :, None]
    places = (index.to(tl.int64) * ALL_ROWS + rows[:, None, None]) * 16 + tl.arange(0, 16)[None, None, :]
    words = tl.load(values + places, index < K // _BLOCK, 0).to(tl.uint32)
    words = tl.reshape(words, [height, DEPTH // _BLOCK, 4, 2, 2])
    even = tl.join(_pair(words, 0, KIND, half), _pair(words, 2, KIND, half))
    odd = tl.join(_pair(words, 1, KIND, half), _pair(words, 3, KIND, half))
    # From [row, block, t, v, u, h, j // 2, j % 2] to the order of the columns.
    bits = tl.permute(tl.join(even, odd), [0, 1, 6, 7, 4, 3, 2, 5])
    tile = _as_float(tl.reshape(bits, [height, DEPTH // GROUP, GROUP]), dtype)
    numbers = _scales(scales + rows, blocks, dtype, ALL_ROWS, K, KIND, GROUP, DEPTH)
    if KIND == "uint4":
        numbers, zeros = tl.split(tl.reshape(numbers, [height, DEPTH // GROUP, 2]))
        tile -= (zeros + (1024.0 if half else 128.0))[:, :, None]
    elif KIND == "int4":
        tile -= 1032.0 if half else 136.0
    return tile, numbers


@triton.jit
def _fp8_tile(values, rows, starts, dtype: tl.constexpr, K: tl.constexpr, DEPTH: tl.constexpr):
    """A byte is widened with its sign and shifted, which is FP4's way too."""
    half: tl.constexpr = dtype == tl.float16
    index = starts[:, None] + tl.arange(0, DEPTH)[None, :]
    data = tl.load(values + rows[:, None] * K + index, index < K, 0)
    if INTERPRETED or dtype == tl.float32:
        bits = data.to(tl.int32) << 7 & 0xBF80 if half else data.to(tl.int32) << 4 & 0x87F0
    else:
        code: tl.constexpr = _WIDEN_TO_FLOAT16 if half else _WIDEN_TO_BFLOAT16
        bits = tl.inline_asm_elementwise(code, "=r,=r,r", [data], tl.uint16, is_pure=True, pack=4)
    return _as_float(bits, dtype) * tl.full([], 2.0**8 if half else 2.0**120, dtype)


# Four bytes at once. A selector of 8 or more makes `prmt` repeat a byte's sign.
_WIDEN = """{{
.reg .b32 low, high;
prmt.b32 low, $2, 0, 0x9180;
prmt.b32 high, $2, 0, 0xB3A2;
shl.b32 low, low, {shift};
shl.b32 high, high, {shift};
and.b32 $0, low, {mask};
and.b32 $1, high, {mask};
}}"""
_WIDEN_TO_FLOAT16 = tl.constexpr(_WIDEN.format(shift=7, mask="0xBF80BF80"))
_WIDEN_TO_BFLOAT16 = tl.constexpr(_WIDEN.format(shift=4, mask="0x87F087F0"))


@triton.jit
def load_tile(
    values, scales, rows, starts, dtype: tl.constexpr,
    ALL_ROWS: tl.constexpr, K: tl.constexpr, KIND: tl.constexpr, BLOCK_ROWS: tl.constexpr, GROUP: tl.constexpr,
    DEPTH: tl.constexpr, DEFERRED: tl.constexpr,
):  # fmt: skip
    """[rows, DEPTH] from each row's own start, and finite past the end. Then what it has yet to be multiplied by.

    With DEFERRED that is a scale for each row, whose group must span the depth. The rows' factors are never included.
    """
    deferred = 1.0
    if KIND == "fp8":
        tile = _fp8_tile(values, rows, starts, dtype, K, DEPTH)
        if DEFERRED:
            offsets = weight_scale_offsets(rows, starts, K, BLOCK_ROWS, GROUP)
            deferred = tl.load(scales + offsets, starts < K, 0.0)[:, None]
    else:
        tile, numbers = _packed_tile(values, scales, rows, starts // _BLOCK, dtype, ALL_ROWS, K, KIND, GROUP, DEPTH)
        if DEFERRED:
            deferred = numbers.to(tl.float32)
        else:
            tile *= numbers[:, :, None]
        tile = tl.reshape(tile, [rows.shape[0], DEPTH])
    return tile, deferred
