"""Products in FP8. The inputs are scaled token by token as they come, so no token affects another."""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from dist_engine.kernels.fp8 import FP8, LARGEST, SMALLEST_SCALE, Matrix, Scaled, has_fp8_products
from dist_engine.kernels.linear import Residual
from dist_engine.kernels.triton.elementwise import activate, finish_product
from dist_engine.kernels.triton.launch import await_inputs, early

_LARGEST, _SMALLEST_SCALE = tl.constexpr(LARGEST), tl.constexpr(SMALLEST_SCALE)
# Up to here the time goes to reading the weights.
FEW_TOKENS = 64


def is_native(matrix: Scaled, dtype: torch.dtype) -> bool:
    """Whether the kernels take it. The tensor cores sum 32 columns at a time, which must share their scale."""
    return _takes(matrix.values.device, dtype) and (len(matrix.scales) == 1 or matrix.group % 32 == 0)


@cache
def _takes(device: torch.device, dtype: torch.dtype) -> bool:
    return has_fp8_products(device, dtype) or (device.type == "cpu" and dtype.itemsize == 2)  # the interpreter


def unpacked(matrix: Matrix) -> tuple[Tensor, Tensor | None, int]:
    """Values, scales and group as the kernels take them. The group is 0 unless a row has several scales."""
    if isinstance(matrix, Tensor):
        return matrix, None, 0
    return matrix.values, matrix.scales, matrix.group if len(matrix.scales) > 1 else 0


def depth_within(group: int, wanted: int) -> int:
    return min(wanted, group & -group) if group else wanted


@triton.jit
def _quantize(
    x, update, gain, values, scales, eps, scale,
    WIDTH: tl.constexpr, ACTIVATION: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    await_inputs(EARLY)
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside, place = columns < WIDTH, x + token * WIDTH * (1 if ACTIVATION is None else 2) + columns
    row = tl.load(place, inside, 0.0).to(tl.float32)
    if ACTIVATION is not None:
        row = activate(row, ACTIVATION) * tl.load(place + WIDTH, inside, 0.0).to(tl.float32)
    if update is not None:
        stored = (row + tl.load(update + token * WIDTH + columns, inside, 0.0).to(tl.float32) * scale).to(
            x.dtype.element_ty
        )
        tl.store(place, stored, inside)
        row = stored.to(tl.float32)
    if gain is not None:
        row *= tl.rsqrt(tl.sum(row * row) / WIDTH + eps) * tl.load(gain + columns, inside, 0.0).to(tl.float32)
    factor = tl.maximum(tl.max(tl.abs(row)) / _LARGEST, _SMALLEST_SCALE)
    tl.store(values + token * WIDTH + columns, (row * (1 / factor)).to(tl.float8e4nv), inside)
    tl.store(scales + token, factor)


def quantize(x: Tensor | Residual, gain: Tensor | None = None, activation: str | None = None) -> Scaled:
    """`Scaled.of`, after the norm of a `Residual` or after a gated activation, in one pass."""
    source, update, eps, scale = (x.total, x.update, x.eps, x.scale) if isinstance(x, Residual) else (x, None, 0.0, 1.0)
    if isinstance(x, Residual):
        x.update = None
    tokens, width = len(source), source.shape[1] // (2 if activation else 1)
    values, scales = source.new_empty(tokens, width, dtype=FP8), source.new_empty(1, tokens, dtype=torch.float32)
    block = triton.next_power_of_2(width)
    _quantize[(tokens,)](
        source.contiguous(), update, gain, values, scales, eps, float(scale), width, activation, block,
        num_warps=min(max(block // 512, 1), 32), **early(source.device),
    )  # fmt: skip
    return Scaled(values, scales, width)


@triton.jit
def scaled_dot(left, right, total, scales, start, ALL_ROWS: tl.constexpr, GROUP: tl.constexpr):
    """One step of a product's depth. `scales` points at the first group's, for each column of `right`."""
    if right.dtype != left.dtype:
        right = right.to(left.dtype)
    if GROUP:
        total += tl.dot(left, right) * tl.load(scales + start // GROUP * ALL_ROWS)[None, :]
    elif left.dtype == tl.float8e4nv:
        total = tl.dot(left, right, total, max_num_imprecise_acc=left.shape[1])  # FP8's own sums keep only 14 bits
    else:
        total = tl.dot(left, right, total, input_precision="ieee")
    return total


@triton.jit(do_not_specialize=["tokens"])
def _multiply(
    weight, scales, bias, x, x_scales, out, tokens,
    N: tl.constexpr, K: tl.constexpr, GROUP: tl.constexpr, ACTIVATION: tl.constexpr,
    TOKENS: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    all_rows: tl.constexpr = N if ACTIVATION is None else 2 * N
    # Neighbouring programs share a tile of the weight, across a band of up to 16 tiles of tokens.
    band, place = tl.program_id(0) // (16 * tl.cdiv(N, ROWS)), tl.program_id(0) % (16 * tl.cdiv(N, ROWS))
    height = tl.minimum(tl.cdiv(tokens, TOKENS) - 16 * band, 16)
    index = ((16 * band + place % height) * TOKENS + tl.arange(0, TOKENS)).to(tl.int64)
    rows, depth = place // height * ROWS + tl.arange(0, ROWS), tl.arange(0, DEPTH)
    own, real = rows % N, index < tokens
    tile, inputs = weight + own[None, :].to(tl.int64) * K + depth[:, None], x + index[:, None] * K + depth[None, :]
    await_inputs(EARLY)
    total, up = tl.zeros([TOKENS, ROWS], tl.float32), tl.zeros([TOKENS, ROWS], tl.float32)
    for start in range(0, K, DEPTH):
        inside = (start + depth < K) | (K % DEPTH == 0)
        left = tl.load(inputs + start, real[:, None] & inside[None, :], 0.0)
        total = scaled_dot(
            left, tl.load(tile + start, inside[:, None], 0.0), total, scales + own, start, all_rows, GROUP
        )
        if ACTIVATION is not None:
            right = tl.load(tile + N * K + start, inside[:, None], 0.0)
            up = scaled_dot(left, right, up, scales + N + own, start, all_rows, GROUP)
    if not GROUP:
        total *= tl.load(scales + own)[None, :]
        if ACTIVATION is not None:
            up *= tl.load(scales + N + own)[None, :]
    factors = tl.load(x_scales + index, real, 0.0)[:, None]
    y = finish_product(total * factors, up * factors, bias, own[None, :], N, ACTIVATION)
    tl.store(out + index[:, None] * N + rows[None, :], y, real[:, None] & (rows < N)[None, :])


def _tiling(tokens: int, width: int, gated: bool) -> tuple[int, int, int, int, int]:
    """Tokens, rows, depth, warps and stages."""
    if tokens <= FEW_TOKENS:
        return (64, 64, 128, 4, 4) if width >= 8192 else (64, 32, 256, 4, 6)
    return 128, 64 if gated else 128, 128, 8, 4


def multiply(
    weight: Scaled, bias: Tensor | None, x: Scaled, dtype: torch.dtype, activation: str | None = None
) -> Tensor:
    tokens, width, depth = len(x), len(weight) // (2 if activation else 1), weight.shape[1]
    if activation is None and uses_library(weight, tokens, dtype):
        return torch._scaled_mm(
            x.values, weight.values.T, x.scales.view(-1, 1), weight.scales, bias, out_dtype=dtype, use_fast_accum=True
        )
    out, (values, scales, group) = x.values.new_empty(tokens, width, dtype=dtype), unpacked(weight)
    height, rows, step, warps, stages = _tiling(tokens, width, activation is not None)
    _multiply[(triton.cdiv(tokens, height) * triton.cdiv(width, rows),)](
        values, scales, bias, x.values, x.scales, out, tokens, width, depth, group, activation,
        height, rows, depth_within(group, step), num_warps=warps, num_stages=stages, **early(out.device),
    )  # fmt: skip
    return out


def uses_library(weight: Matrix, tokens: int, dtype: torch.dtype) -> bool:
    """torch's product is the faster for many tokens, but takes only one scale for a row."""
    fits = isinstance(weight, Scaled) and len(weight.scales) == 1 and not any(size % 16 for size in weight.shape)
    return fits and tokens > FEW_TOKENS and dtype == torch.bfloat16 and weight.is_cuda
