"""Batch-invariant GEMMs: one kernel for linear layers and experts, in every weight format.

Tensor cores add 16 columns at a time to their sums, in order. So tiles can follow the batch and the shape, as long as
a leaf is never split, and on Hopper `hopper_gemm` can take larger batches. Start-up proves that on the GPU at hand.
"""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from dist_engine.kernels.experts import ExpertBiases
from dist_engine.kernels.fp8 import Fp8Tensor, Matrix, dequantized
from dist_engine.kernels.gpu import gpu_of
from dist_engine.kernels.invariant import FIXED_POINT, MMA_K, ROUNDER, Leaves
from dist_engine.kernels.packed import BLOCK, PackedTensor
from dist_engine.kernels.precompile import launch
from dist_engine.kernels.triton.activation import epilogue
from dist_engine.kernels.triton.experts.routing import Routing, find_tile, route
from dist_engine.kernels.triton.gemm import hopper_gemm
from dist_engine.kernels.triton.gemm.unpack import Operands, load_tile, operands
from dist_engine.kernels.triton.gemm.weight_only import finished
from dist_engine.kernels.triton.launch import await_inputs, cdiv, next_power_of_2, pdl

_ROUNDER = tl.constexpr(ROUNDER)
# The counts of tokens up to one of these share their tiles. Start-up compiles a step in each range.
_BUCKETS = (16, 32, 64, 256, 1024)
# So many tiles of tokens run side by side and share their weights, which leaves room in L2 for their inputs.
_NEIGHBOURS = 8


@triton.jit
def _leaf(
    matrix, rows, inputs, real, start, stop,
    ALL_ROWS: tl.constexpr, K: tl.constexpr, KIND: tl.constexpr, BLOCK_ROWS: tl.constexpr, GROUP: tl.constexpr,
    DEPTH: tl.constexpr, UNIT: tl.constexpr,
):  # fmt: skip
    """float32 [rows, tokens], over the columns from `start` to `stop`, which are multiples of UNIT."""
    values, scales, factors = matrix
    by_block: tl.constexpr = KIND == "fp8" and GROUP > 0
    sums = tl.zeros([rows.shape[0], inputs.shape[0]], tl.float32)
    # Quantized tiles begin at multiples of their depth. The inputs before the leaf are zeros, which change no sum.
    for at in range(start if KIND is None else start // DEPTH * DEPTH, stop, DEPTH):
        at = tl.multiple_of(at, UNIT if KIND is None else DEPTH)
        columns = at + tl.arange(0, DEPTH)[None, :]
        inside = columns < stop if KIND is None else (columns >= start) & (columns < stop)
        x = tl.load(inputs[:, None] + columns, real[:, None] & inside, 0.0)
        if KIND is None:
            sums = tl.dot(tl.load(values + rows[:, None] * K + columns, inside, 0.0), x.T, sums, input_precision="ieee")
        else:
            starts = at + tl.zeros(rows.shape, tl.int32)
            tile, scale = load_tile(
                values, scales, rows, starts, x.dtype, ALL_ROWS, K, KIND, BLOCK_ROWS, GROUP, DEPTH, by_block
            )
            if factors is not None:
                scale = tl.load(factors + rows)[:, None]
            sums = finished(tl.dot((tile * scale).to(x.dtype), x.T, sums, input_precision="ieee"))
    return sums


@triton.jit(do_not_specialize=["tokens"])
def _gemm(
    values, scales, factors, bias, x, out, bounds, weights, lists, counts, tokens,
    N: tl.constexpr, K: tl.constexpr, WIDTH: tl.constexpr, KIND: tl.constexpr, BLOCK_ROWS: tl.constexpr,
    GROUP: tl.constexpr, ACTIVATION: tl.constexpr, LEAVES: tl.constexpr, UNIT: tl.constexpr, HELD: tl.constexpr,
    ACTIVE: tl.constexpr, TOKENS: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr, SPLITS: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """With `bounds` the result is in fixed point, and SPLITS programs share the leaves. With `lists`, of experts.

    Where several programs have terms of an output they add them atomically, to zeros.
    """
    await_inputs(PDL)
    gated: tl.constexpr = ACTIVATION is not None
    height: tl.constexpr = 2 * N if gated else N
    count: tl.constexpr = ROWS // 2 if gated else ROWS
    tile, first = tl.program_id(2) // SPLITS * tl.num_programs(0) + tl.program_id(0), tl.program_id(1) * count
    if lists is None:
        expert, place, length = 0, tile * TOKENS, tokens
    else:
        expert, place, length = find_tile(counts, tile, HELD, TOKENS)
    if place >= length:
        return
    pairs, index = place + tl.arange(0, TOKENS), tl.arange(0, ROWS)
    real = pairs < length
    if lists is not None:
        pairs = tl.load(lists + expert * tokens + pairs, real, 0)
    if gated:  # the halves alternate in eights, which gives a thread both for its outputs
        rows = tl.minimum(first + index // 16 * 8 + index % 8, N - 1) + index // 8 % 2 * N
    else:
        rows = tl.minimum(first + index, N - 1)
    pairs, rows, outputs = pairs.to(tl.int64), (expert * height + rows).to(tl.int64), first + tl.arange(0, count)
    matrix, own = (values, scales, factors), expert * height + tl.minimum(outputs, N - 1)[:, None]
    inside = (outputs < N)[:, None] & real[None, :]
    if bounds is None:
        inputs = x + pairs // ACTIVE * WIDTH
        y = _leaf(matrix, rows, inputs, real, 0, WIDTH, HELD * height, K, KIND, BLOCK_ROWS, GROUP, DEPTH, UNIT)
        up = y
        if gated:
            halves = tl.permute(tl.reshape(y, [ROWS // 16, 2, 8, TOKENS]), [0, 2, 3, 1])
            y, up = tl.split(tl.reshape(halves, [count, TOKENS, 2]))
        tl.store(out + pairs[None, :] * N + outputs[:, None], epilogue(y, up, bias, own, N, ACTIVATION), inside)
    else:
        total = tl.zeros([ROWS, TOKENS], tl.float64)
        for leaf in range(tl.program_id(2) % SPLITS, LEAVES, SPLITS):
            start = tl.multiple_of(tl.load(bounds + leaf), UNIT)
            stop = tl.multiple_of(tl.load(bounds + leaf + 1), UNIT)
            inputs = x + pairs * WIDTH
            y = _leaf(matrix, rows, inputs, real, start, stop, HELD * height, K, KIND, BLOCK_ROWS, GROUP, DEPTH, UNIT)
            if bias is not None:
                y += tl.where(leaf == 0, tl.load(bias + own).to(tl.float32), 0.0)
            if weights is not None:
                y *= tl.load(weights + pairs)[None, :]
            total += (y.to(tl.float64) + _ROUNDER) - _ROUNDER
        places = out + pairs[None, :] // ACTIVE * N + outputs[:, None]
        if SPLITS > 1 or lists is not None:
            tl.atomic_add(places, total, inside, sem="relaxed")
        else:
            tl.store(places, total, inside)


class InvariantTiling(NamedTuple):
    tokens: int
    rows: int
    depth: int
    warps: int
    stages: int


@cache
def _tiling(
    tokens: int, height: int, has_leaves: bool, quantized: bool, size: int, device: torch.device
) -> InvariantTiling:
    """For so many tokens of one matrix, with inputs of `size` bytes. A sum in fixed point takes two more registers."""
    gpu = gpu_of(device)
    if size == 4:
        tiling = InvariantTiling(16, 16, 128, 4, 3) if tokens <= 64 or quantized else InvariantTiling(64, 64, 32, 4, 3)
    elif tokens <= 64 or (quantized and has_leaves):
        tiling = InvariantTiling(min(tokens, 64), 64, 128, 4, 5 if tokens == 16 else 4)
    elif quantized:
        tiling = InvariantTiling(128, 128, BLOCK, 8, 3)
    elif cdiv(tokens, 128) * cdiv(height, 128) < gpu.multiprocessors:
        tiling = InvariantTiling(128 if tokens > 256 else 64, 64, 128, 4, 4)
    else:
        tiling = InvariantTiling(
            256 if tokens > 1024 and not has_leaves and gpu.fits_tuned_tiles else 128, 128, 64, 8, 4
        )
    stage = (tiling.tokens + tiling.rows) * tiling.depth * size
    return tiling._replace(stages=max(min(tiling.stages, gpu.shared_memory // stage), 1))


def _operands(weight: Matrix, leaves: Leaves | None, dtype: torch.dtype) -> tuple[Operands, bool]:
    """And whether they are still quantized. Those that do not suit the kernel have the same values in 16 bits."""
    reordered = isinstance(weight, PackedTensor) and weight.order is not None
    straddles = isinstance(weight, Fp8Tensor) and weight.group % MMA_K
    if isinstance(weight, Tensor) or reordered or straddles or (leaves and not leaves.aligned):
        return Operands(dequantized(weight, dtype).contiguous(), None, None, "", 1, 0, weight.shape[-1]), False
    return operands(weight), True


def _multiply(
    x: Tensor,
    weight: Matrix,
    bias: Tensor | None,
    activation: str | None,
    leaves: Leaves | None = None,
    routing: Routing | None = None,
) -> Tensor:
    """With a `routing`, a row of `x` or of the result is a token's, and between the two GEMMs a pair's."""
    (*matrix, kind, block_rows, group, depth), quantized = _operands(weight, leaves, x.dtype)
    (tokens, active), held = (routing.ids.shape, len(weight)) if routing else ((len(x), 1), 1)
    height, count = weight.shape[-2], len(leaves.bounds) - 1 if leaves else 1
    outputs, share = height // (2 if activation else 1), next((most for most in _BUCKETS if tokens <= most), 8192)
    if routing:  # room for twice an expert's mean share, so that few experts are read twice
        share = min(share, max(next_power_of_2(cdiv(2 * share * active, held)), 16))
    tiling = _tiling(share, height * held, leaves is not None, quantized, x.itemsize, x.device)
    # Few tokens would leave most of the GPU idle.
    splits = count if tokens <= 64 and not routing else 1
    if leaves:
        out = (x.new_zeros if routing or splits != 1 or not count else x.new_empty)(tokens, outputs, dtype=FIXED_POINT)
    else:
        out = x.new_empty(tokens * active, outputs)
    if not (count and out.numel()):
        return out
    tiles = min(held, tokens * active) + tokens * active // tiling.tokens if routing else cdiv(tokens, tiling.tokens)
    neighbours, step = min(tiles, _NEIGHBOURS), group & -group if kind == "fp8" and group else tiling.depth
    launch(_gemm, neighbours, cdiv(height, tiling.rows), cdiv(tiles, neighbours) * splits)(
        *matrix, bias, x.contiguous(), out, leaves and leaves.on_device, routing and routing.weights,
        routing and routing.lists, routing and routing.counts, tokens, outputs, depth, x.shape[1], kind or None,
        block_rows, group, activation, count, 1 if leaves and not leaves.aligned else MMA_K, held, active,
        tiling.tokens, tiling.rows, min(tiling.depth, step), splits, num_warps=tiling.warps, num_stages=tiling.stages,
        enable_fp_fusion=False, **pdl(x.device),
    )  # fmt: skip
    return out


def linear(x: Tensor, weight: Matrix, bias: Tensor | None = None, activation: str | None = None) -> Tensor:
    if isinstance(weight, Tensor) and hopper_gemm.suits(x, weight):
        return hopper_gemm.linear(x, weight, bias, activation)
    return _multiply(x, weight, bias, activation)


def row_parallel_linear(x: Tensor, weight: Matrix, bias: Tensor | None, leaves: Leaves) -> Tensor:
    if isinstance(weight, Tensor) and hopper_gemm.suits(x, weight, leaves):
        return hopper_gemm.row_parallel_linear(x, weight, bias, leaves)
    return _multiply(x, weight, bias, None, leaves)


def fused_experts(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Matrix,
    down: Matrix,
    first: int,
    activation: str,
    biases: ExpertBiases,
    leaves: Leaves,
) -> Tensor:
    held, _, width = down.shape
    if not held or not width:
        return torch.zeros_like(x, dtype=FIXED_POINT)
    routing = route(ids, weights, first, held)
    inner = _multiply(x, gate_up, biases[0], activation, None, routing)
    return _multiply(inner, down, biases[1], None, leaves, routing)


@triton.jit(do_not_specialize=["tokens"])
def _per_head_gemm(
    x, weight, out, tokens,
    X_STRIDES: tl.constexpr, STRIDES: tl.constexpr, OUT_STRIDES: tl.constexpr, K: tl.constexpr, N: tl.constexpr,
    TILE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    await_inputs(PDL)
    index = (tl.program_id(0) * TILE + tl.arange(0, TILE)).to(tl.int64)[:, None]
    outputs, head = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :], tl.program_id(2).to(tl.int64)
    x += index * X_STRIDES[0] + head * X_STRIDES[1]
    weight += head * STRIDES[0] + outputs * STRIDES[2]
    sums = tl.zeros([TILE, TILE], tl.float32)
    for start in range(0, K, TILE):
        depth = start + tl.arange(0, TILE)
        left = tl.load(x + depth[None, :] * X_STRIDES[2], (index < tokens) & (depth < K)[None, :], 0.0)
        right = tl.load(weight + depth[:, None] * STRIDES[1], (outputs < N) & (depth < K)[:, None], 0.0)
        sums = tl.dot(left, right, sums, input_precision="ieee")
    tl.store(out + index * OUT_STRIDES[0] + head * OUT_STRIDES[1] + outputs, sums, (index < tokens) & (outputs < N))


def per_head_linear(x: Tensor, weight: Tensor, out: Tensor) -> Tensor:
    heads, depth, width = weight.shape
    launch(_per_head_gemm, cdiv(len(x), 64), cdiv(width, 64), heads)(
        x, weight, out, len(x), x.stride(), weight.stride(), out.stride(), depth, width, 64, **pdl(x.device)
    )
    return out


@triton.jit(do_not_specialize=["tokens"])
def _add_fixed_point(residual, update, out, scale, tokens, WIDTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr):
    await_inputs(PDL)
    places = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = places < tokens.to(tl.int64) * WIDTH
    term = (tl.load(update + places, inside) * scale).to(tl.float32)
    tl.store(out + places, tl.load(residual + places, inside).to(tl.float32) + term, inside)


def add_fixed_point(residual: Tensor, update: Tensor, scale: float) -> Tensor:
    out = residual.new_empty(residual.shape)
    launch(_add_fixed_point, cdiv(out.numel(), 1024))(
        residual.contiguous(), update.contiguous(), out, float(scale), *out.shape, 1024, **pdl(out.device)
    )
    return out
