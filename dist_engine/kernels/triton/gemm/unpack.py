"""Turns a tile of INT4, FP4 or FP8 weights into the inputs' type, in registers, with no conversion instructions.

An H100's multiprocessor receives 27 4-bit weights in a cycle and issues 128 instructions, so a weight may cost about
two. Each step therefore works on a pair of 16-bit floats in one word. `kernels/packed.py` has the 4-bit layout.

The kernels that read quantized weights share these parameters:

| Parameter | Meaning |
| --- | --- |
| ALL_ROWS | The stored rows, of both halves of a gate-up matrix and of all experts |
| K | The stored columns, padding included |
| KIND | "int4", "uint4", "fp4" or "fp8" |
| BLOCK_ROWS, GROUP | The rows and the columns that share a scale |
| TILE_K | The columns of a tile |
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

_SIGN_BITS = tl.constexpr(packed.FP4_SIGNS)
_SYMMETRIC_ZERO = tl.constexpr(packed.SYMMETRIC_ZERO)
_BLOCK = tl.constexpr(packed.BLOCK)
_WORDS_PER_BLOCK = tl.constexpr(packed.WORDS_PER_BLOCK)

# Widens four FP8 bytes at once. A selector of 8 or more makes `prmt` repeat a byte's sign.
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

Quantized = PackedTensor | Fp8Tensor


class WeightOperands(NamedTuple):
    """A matrix as the kernels take it."""

    values: Tensor
    scales: Tensor | None  # one for each group
    row_scales: Tensor | None
    kind: str | None  # None is unquantized
    block_rows: int
    group: int
    k: int  # the stored columns


def weight_operands(matrix: Quantized) -> WeightOperands:
    assert matrix.scales.is_contiguous(), "the kernels take a whole matrix, and not some of its rows"
    if isinstance(matrix, PackedTensor):
        k = matrix.stored_columns
        return WeightOperands(matrix.words, matrix.scales, matrix.factors, matrix.kind, 1, matrix.group, k)
    values = matrix.values.view(torch.int8)  # Triton has no FP8 type for an A100
    k = matrix.shape[-1]
    if not matrix.group:
        return WeightOperands(values, None, matrix.scales, "fp8", 1, 0, k)
    return WeightOperands(values, matrix.scales, None, "fp8", matrix.block_rows, matrix.group, k)


def fit_tile_k(tile_k: int, kind: str | None, group: int) -> int:
    """Narrow a tile of FP8 weights until it lies within one group, since it gets one scale for each row."""
    if kind != "fp8" or not group:
        return tile_k
    largest_power_of_2_factor = group & -group
    return min(tile_k, largest_power_of_2_factor)


@triton.jit
def _shift_left(x, BY: tl.constexpr):
    """A negative count shifts to the right."""
    return x << BY if BY >= 0 else x >> -BY


@triton.jit
def _masked_or(x, MASK: tl.constexpr, other):
    """Return `x & MASK | other` in one instruction, where the compiler would take two."""
    mask = tl.full([], MASK, tl.uint32)
    if INTERPRETED:
        x = x & mask | other
    else:
        code: tl.constexpr = "lop3.b32 $0, $1, $2, $3, 0xEA;"
        x = tl.inline_asm_elementwise(code, "=r,r,r,r", [x, mask, other], tl.uint32, is_pure=True, pack=1)
    return x


@triton.jit
def _split_words(words):
    """Return each word's low and high half, along a new last dimension.

    It is written as a move, so that taking a word apart and using it whole again costs nothing.
    """
    if INTERPRETED:
        low = words.to(tl.uint16)
        high = (words >> 16).to(tl.uint16)
    else:
        code: tl.constexpr = "mov.b32 {$0, $1}, $2;"
        low, high = tl.inline_asm_elementwise(code, "=h,=h,r", [words], (tl.uint16, tl.uint16), is_pure=True, pack=1)
    return tl.join(low, high)


@triton.jit
def _extract_pair(words, J: tl.constexpr, KIND: tl.constexpr, FLOAT16: tl.constexpr):
    """Return value J of both halves of each word, as the bits of two float16s, or else of two bfloat16s.

    An integer becomes the low bits of the mantissa of 1,024 in float16, or of 128 in bfloat16. An FP4 value's exponent
    becomes the low bits of a wider exponent. That leaves the value 2 ** 14 or 2 ** 126 times too small, and keeps its
    subnormal 0.5 subnormal.
    """
    magnitude_bit: tl.constexpr = 9 if FLOAT16 else 6
    magnitude_mask: tl.constexpr = 0x00070007 << magnitude_bit
    magnitude_shift: tl.constexpr = magnitude_bit - 3 * J
    sign_shift: tl.constexpr = 15 - _SIGN_BITS[J]
    if KIND != "fp4":
        bias_bits: tl.constexpr = 0x64006400 if FLOAT16 else 0x43004300
        bits = _masked_or(_shift_left(words, -4 * J), 0x000F000F, tl.full([], bias_bits, tl.uint32))
    elif magnitude_shift == sign_shift:
        bits = _shift_left(words, magnitude_shift) & (magnitude_mask | 0x80008000)
    else:
        signs = _shift_left(words, sign_shift) & 0x80008000
        bits = _masked_or(_shift_left(words, magnitude_shift), magnitude_mask, signs)
    return _split_words(bits)


@triton.jit
def _as_float(bits, dtype: tl.constexpr):
    """Read 16 bits as a float. For float32 they are those of a bfloat16."""
    if dtype == tl.float32:
        x = (bits.to(tl.uint32) << 16).to(dtype, bitcast=True)
    else:
        x = bits.to(tl.uint16).to(dtype, bitcast=True)
    return x


@triton.jit
def _load_group_scales(
    scales, first_blocks, dtype: tl.constexpr,
    ALL_ROWS: tl.constexpr, K: tl.constexpr, KIND: tl.constexpr, GROUP: tl.constexpr, TILE_K: tl.constexpr,
):  # fmt: skip
    """Return a tile's scales [rows, groups]. In "uint4" each is followed by its zero point, so there are twice as many.

    `scales` points at each row's first word.
    """
    per_group: tl.constexpr = 2 if KIND == "uint4" else 1
    bits_per_group: tl.constexpr = 8 if KIND == "fp4" else dtype.primitive_bitwidth * per_group
    words_per_block: tl.constexpr = _BLOCK // GROUP * bits_per_group // 32
    index = first_blocks[:, None] * words_per_block + tl.arange(0, TILE_K // _BLOCK * words_per_block)[None, :]
    pointers = scales[:, None] + index.to(tl.int64) * ALL_ROWS
    words = tl.load(pointers, index < K // _BLOCK * words_per_block, 0).to(tl.uint32)
    if KIND == "fp4":
        scale_bytes = tl.join(tl.join(words, words >> 16), tl.join(words >> 8, words >> 24)) & 255
        # In bfloat16 the scale's exponent grows by 112, which is what the value's has lost beyond float16's.
        bits = scale_bytes << 7 if dtype == tl.float16 else scale_bytes << 4 | 224 << 7
        group_scales = _as_float(bits, dtype)
    elif dtype == tl.float32:
        group_scales = words.to(dtype, bitcast=True)
    else:
        group_scales = _as_float(_split_words(words), dtype)
    return tl.reshape(group_scales, [scales.shape[0], TILE_K // GROUP * per_group])


@triton.jit
def _load_4_bit_tile(
    values, scales, rows, first_blocks, dtype: tl.constexpr,
    ALL_ROWS: tl.constexpr, K: tl.constexpr, KIND: tl.constexpr, GROUP: tl.constexpr, TILE_K: tl.constexpr,
):  # fmt: skip
    """Return unscaled weights [rows, groups, GROUP] and their scales [rows, groups].

    Triton leaves the tile in registers only if its values are made of loads and constants, so no `arange` takes part.
    """
    num_rows: tl.constexpr = rows.shape[0]
    num_groups: tl.constexpr = TILE_K // GROUP
    float16: tl.constexpr = dtype == tl.float16
    blocks = first_blocks[:, None, None] + tl.arange(0, TILE_K // _BLOCK)[None, :, None]
    first_words = (blocks.to(tl.int64) * ALL_ROWS + rows[:, None, None]) * _WORDS_PER_BLOCK
    offsets = first_words + tl.arange(0, _WORDS_PER_BLOCK)[None, None, :]
    words = tl.load(values + offsets, blocks < K // _BLOCK, 0).to(tl.uint32)
    words = tl.reshape(words, [num_rows, TILE_K // _BLOCK, 4, 2, 2])
    even_j = tl.join(_extract_pair(words, 0, KIND, float16), _extract_pair(words, 2, KIND, float16))
    odd_j = tl.join(_extract_pair(words, 1, KIND, float16), _extract_pair(words, 3, KIND, float16))
    # From [row, block, t, v, u, h, j // 2, j % 2] to the order of the columns.
    bits = tl.permute(tl.join(even_j, odd_j), [0, 1, 6, 7, 4, 3, 2, 5])
    tile = _as_float(tl.reshape(bits, [num_rows, num_groups, GROUP]), dtype)
    group_scales = _load_group_scales(scales + rows, first_blocks, dtype, ALL_ROWS, K, KIND, GROUP, TILE_K)
    bias: tl.constexpr = 1024.0 if float16 else 128.0  # which `_extract_pair` added to an integer
    if KIND == "uint4":
        group_scales, zero_points = tl.split(tl.reshape(group_scales, [num_rows, num_groups, 2]))
        tile -= (zero_points + bias)[:, :, None]
    elif KIND == "int4":
        tile -= bias + _SYMMETRIC_ZERO
    return tile, group_scales


@triton.jit
def _load_fp8_tile(values, rows, first_columns, dtype: tl.constexpr, K: tl.constexpr, TILE_K: tl.constexpr):
    """Return unscaled weights [rows, TILE_K].

    Each byte is widened with its sign and shifted. As in FP4, its exponent becomes the low bits of a wider one.
    """
    float16: tl.constexpr = dtype == tl.float16
    columns = first_columns[:, None] + tl.arange(0, TILE_K)[None, :]
    data = tl.load(values + rows[:, None] * K + columns, columns < K, 0)
    if INTERPRETED or dtype == tl.float32:
        bits = data.to(tl.int32) << 7 & 0xBF80 if float16 else data.to(tl.int32) << 4 & 0x87F0
    else:
        code: tl.constexpr = _WIDEN_TO_FLOAT16 if float16 else _WIDEN_TO_BFLOAT16
        bits = tl.inline_asm_elementwise(code, "=r,=r,r", [data], tl.uint16, is_pure=True, pack=4)
    exponent_correction: tl.constexpr = 2.0**8 if float16 else 2.0**120
    return _as_float(bits, dtype) * tl.full([], exponent_correction, dtype)


@triton.jit
def load_tile(
    values, scales, rows, first_columns, dtype: tl.constexpr,
    ALL_ROWS: tl.constexpr, K: tl.constexpr, KIND: tl.constexpr, BLOCK_ROWS: tl.constexpr, GROUP: tl.constexpr,
    TILE_K: tl.constexpr, DEFER_SCALE: tl.constexpr,
):  # fmt: skip
    """Return weights [rows, TILE_K], each row from its own first column, and the scale that is still to be applied.

    With DEFER_SCALE that is [rows, 1], and a group must cover the tile's columns. Otherwise it is 1. The caller
    applies a matrix's `row_scales` either way. Past K the weights are finite.
    """
    deferred_scale = 1.0
    if KIND == "fp8":
        tile = _load_fp8_tile(values, rows, first_columns, dtype, K, TILE_K)
        if DEFER_SCALE:
            offsets = weight_scale_offsets(rows, first_columns, K, BLOCK_ROWS, GROUP)
            deferred_scale = tl.load(scales + offsets, first_columns < K, 0.0)[:, None]
    else:
        first_blocks = first_columns // _BLOCK
        tile, group_scales = _load_4_bit_tile(
            values, scales, rows, first_blocks, dtype, ALL_ROWS, K, KIND, GROUP, TILE_K
        )
        if DEFER_SCALE:
            deferred_scale = group_scales.to(tl.float32)
        else:
            tile *= group_scales[:, :, None]
        tile = tl.reshape(tile, [rows.shape[0], TILE_K])
    return tile, deferred_scale


@triton.jit
def await_dot(acc):
    """Make an iteration of a K loop wait for its dot, by a use of the sums that costs nothing.

    Left to run on, the dot would read registers into which the next iteration unpacks: Triton 3.6 does not keep the two
    apart (github.com/triton-lang/triton/issues/9433). Other programs fill the tensor cores meanwhile.
    """
    if not INTERPRETED:
        acc = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [acc], tl.float32, is_pure=True, pack=1)
    return acc
