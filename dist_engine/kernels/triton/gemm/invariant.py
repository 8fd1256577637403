"""Batch-invariant GEMMs: one kernel for linear layers and experts, in every weight format.

Tensor cores add 16 columns at a time to their sums, in order. So tiles can follow the batch and the shape, as long as
a leaf is never split, and on Hopper `hopper_gemm` can take larger batches. Start-up proves that on the GPU at hand.
`kernels/invariant.py` explains leaves, and `unpack.py` the parameters that describe the weights.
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
from dist_engine.kernels.triton.experts.routing import Routing, find_tile_if_routed, route
from dist_engine.kernels.triton.gemm import hopper_gemm
from dist_engine.kernels.triton.gemm.gate_up_tiles import matrix_rows, split_gate_up
from dist_engine.kernels.triton.gemm.unpack import WeightOperands, await_dot, fit_tile_k, load_tile, weight_operands
from dist_engine.kernels.triton.launch import await_inputs, cdiv, next_power_of_2, pdl, round_up_to_bucket

_ROUNDER = tl.constexpr(ROUNDER)
# The counts of tokens up to one of these share their tiles. Start-up compiles a step in each range.
_BUCKETS = (16, 32, 64, 256, 1024)
# So many tiles of tokens run side by side and share their weights, which leaves room in L2 for their inputs.
_NEIGHBOURS = 8
_PER_HEAD_TILE = 64
_ADD_BLOCK = 1024


@triton.jit
def _k_loop(
    matrix, rows, x_rows, is_token, k_start, k_stop,
    ALL_ROWS: tl.constexpr, K: tl.constexpr, KIND: tl.constexpr, BLOCK_ROWS: tl.constexpr, GROUP: tl.constexpr,
    TILE_K: tl.constexpr, ALIGNMENT: tl.constexpr,
):  # fmt: skip
    """Return float32 sums [rows, tokens] over a range of K, whose ends are multiples of ALIGNMENT.

    `x_rows` points at each token's inputs. KIND is None for unquantized weights.
    """
    values, scales, row_scales = matrix
    is_block_fp8: tl.constexpr = KIND == "fp8" and GROUP > 0
    acc = tl.zeros([rows.shape[0], x_rows.shape[0]], tl.float32)
    # Quantized tiles begin at multiples of TILE_K. The inputs before the range count as zeros, which change no sum.
    first_k = k_start if KIND is None else k_start // TILE_K * TILE_K
    for k in range(first_k, k_stop, TILE_K):
        k = tl.multiple_of(k, ALIGNMENT if KIND is None else TILE_K)
        columns = k + tl.arange(0, TILE_K)[None, :]
        in_range = columns < k_stop if KIND is None else (columns >= k_start) & (columns < k_stop)
        x = tl.load(x_rows[:, None] + columns, is_token[:, None] & in_range, 0.0)
        if KIND is None:
            tile = tl.load(values + rows[:, None] * K + columns, in_range, 0.0)
            acc = tl.dot(tile, x.T, acc, input_precision="ieee")
        else:
            first_columns = k + tl.zeros(rows.shape, tl.int32)
            tile, scale = load_tile(
                values, scales, rows, first_columns, x.dtype, ALL_ROWS, K, KIND, BLOCK_ROWS, GROUP, TILE_K, is_block_fp8
            )
            if row_scales is not None:
                scale = tl.load(row_scales + rows)[:, None]
            acc = await_dot(tl.dot((tile * scale).to(x.dtype), x.T, acc, input_precision="ieee"))
    return acc


@triton.jit(do_not_specialize=["tokens"])
def _gemm(
    values, scales, row_scales, bias, x, out, leaf_bounds, topk_weights, lists, counts, tokens,
    N: tl.constexpr, K: tl.constexpr, X_WIDTH: tl.constexpr, KIND: tl.constexpr, BLOCK_ROWS: tl.constexpr,
    GROUP: tl.constexpr, ACTIVATION: tl.constexpr, LEAVES: tl.constexpr, ALIGNMENT: tl.constexpr, EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr, TILE_M: tl.constexpr, TILE_ROWS: tl.constexpr, TILE_K: tl.constexpr, K_SPLITS: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """A program takes a tile of one expert's assignments. With no `lists`, there is one expert and TOP_K is 1.

    With `leaf_bounds` the result is in fixed point, and K_SPLITS programs share the leaves. Where several programs have
    terms of one output, they add them atomically to a zeroed `out`.
    """
    await_inputs(PDL)
    gated: tl.constexpr = ACTIVATION is not None
    expert_rows: tl.constexpr = 2 * N if gated else N
    all_rows: tl.constexpr = EXPERTS * expert_rows
    tile_n: tl.constexpr = TILE_ROWS // 2 if gated else TILE_ROWS
    tile = tl.program_id(2) // K_SPLITS * tl.num_programs(0) + tl.program_id(0)
    first_output = tl.program_id(1) * tile_n
    expert, first_position, length = find_tile_if_routed(counts, tile, tokens, EXPERTS, TILE_M)
    if first_position >= length:
        return
    assignments = first_position + tl.arange(0, TILE_M)
    tile_rows = tl.arange(0, TILE_ROWS)
    is_token = assignments < length
    if lists is not None:
        assignments = tl.load(lists + expert * tokens + assignments, is_token, 0)
    rows = matrix_rows(0, first_output, tile_rows, N, gated)
    assignments = assignments.to(tl.int64)
    rows = (expert * expert_rows + rows).to(tl.int64)
    outputs = first_output + tl.arange(0, tile_n)
    matrix = (values, scales, row_scales)
    bias_rows = expert * expert_rows + tl.minimum(outputs, N - 1)[:, None]
    mask = (outputs < N)[:, None] & is_token[None, :]
    if leaf_bounds is None:
        x_rows = x + assignments // TOP_K * X_WIDTH
        y = _k_loop(matrix, rows, x_rows, is_token, 0, X_WIDTH, all_rows, K, KIND, BLOCK_ROWS, GROUP, TILE_K, ALIGNMENT)
        up = y
        if gated:
            y, up = split_gate_up(y)
        pointers = out + assignments[None, :] * N + outputs[:, None]
        tl.store(pointers, epilogue(y, up, bias, bias_rows, N, ACTIVATION), mask)
    else:
        total = tl.zeros([TILE_ROWS, TILE_M], tl.float64)
        for leaf in range(tl.program_id(2) % K_SPLITS, LEAVES, K_SPLITS):
            k_start = tl.multiple_of(tl.load(leaf_bounds + leaf), ALIGNMENT)
            k_stop = tl.multiple_of(tl.load(leaf_bounds + leaf + 1), ALIGNMENT)
            x_rows = x + assignments * X_WIDTH
            y = _k_loop(
                matrix, rows, x_rows, is_token, k_start, k_stop, all_rows, K, KIND, BLOCK_ROWS, GROUP, TILE_K, ALIGNMENT
            )
            if bias is not None:
                y += tl.where(leaf == 0, tl.load(bias + bias_rows).to(tl.float32), 0.0)
            if topk_weights is not None:
                y *= tl.load(topk_weights + assignments)[None, :]
            total += (y.to(tl.float64) + _ROUNDER) - _ROUNDER
        pointers = out + assignments[None, :] // TOP_K * N + outputs[:, None]
        if K_SPLITS > 1 or lists is not None:
            tl.atomic_add(pointers, total, mask, sem="relaxed")
        else:
            tl.store(pointers, total, mask)


class InvariantTiling(NamedTuple):
    tokens: int
    rows: int
    k: int
    warps: int
    stages: int


@cache
def _tiling(
    tokens: int, all_rows: int, has_leaves: bool, quantized: bool, itemsize: int, device: torch.device
) -> InvariantTiling:
    """Return the tiling for so many tokens of one matrix.

    Leaves get smaller tiles, since each sum in fixed point takes two more registers.
    """
    gpu = gpu_of(device)
    if itemsize == 4 and (tokens <= 64 or quantized):
        tiling = InvariantTiling(tokens=16, rows=16, k=128, warps=4, stages=3)
    elif itemsize == 4:
        tiling = InvariantTiling(tokens=64, rows=64, k=32, warps=4, stages=3)
    elif tokens <= 64 or (quantized and has_leaves):
        tiling = InvariantTiling(tokens=min(tokens, 64), rows=64, k=128, warps=4, stages=5 if tokens == 16 else 4)
    elif quantized:
        tiling = InvariantTiling(tokens=128, rows=128, k=BLOCK, warps=8, stages=3)
    elif cdiv(tokens, 128) * cdiv(all_rows, 128) < gpu.multiprocessors:
        tiling = InvariantTiling(tokens=128 if tokens > 256 else 64, rows=64, k=128, warps=4, stages=4)
    elif tokens > 1024 and not has_leaves and gpu.fits_tuned_tiles:
        tiling = InvariantTiling(tokens=256, rows=128, k=64, warps=8, stages=4)
    else:
        tiling = InvariantTiling(tokens=128, rows=128, k=64, warps=8, stages=4)
    stage_bytes = (tiling.tokens + tiling.rows) * tiling.k * itemsize
    return tiling._replace(stages=max(min(tiling.stages, gpu.shared_memory // stage_bytes), 1))


def _operands(weight: Matrix, leaves: Leaves | None, dtype: torch.dtype) -> WeightOperands:
    """Return the weight for the kernel. One that it cannot unpack is dequantized, which gives the same values."""
    is_reordered = isinstance(weight, PackedTensor) and weight.order is not None
    has_unaligned_groups = isinstance(weight, Fp8Tensor) and weight.group % MMA_K != 0
    has_unaligned_leaves = leaves is not None and not leaves.aligned
    if isinstance(weight, Tensor) or is_reordered or has_unaligned_groups or has_unaligned_leaves:
        values = dequantized(weight, dtype).contiguous()
        return WeightOperands(values, None, None, kind=None, block_rows=1, group=0, k=weight.shape[-1])
    return weight_operands(weight)


def _multiply(
    x: Tensor,
    weight: Matrix,
    bias: Tensor | None,
    activation: str | None,
    leaves: Leaves | None = None,
    routing: Routing | None = None,
) -> Tensor:
    """Launch `_gemm`. With `leaves` the result is in fixed point.

    With a `routing`, the gate-up GEMM goes from tokens to assignments, and the down GEMM, which has leaves, goes back.
    """
    matrix = _operands(weight, leaves, x.dtype)
    tokens, top_k = routing.ids.shape if routing else (len(x), 1)
    assignments = tokens * top_k
    local_experts = len(weight) if routing else 1
    expert_rows = weight.shape[-2]
    n = expert_rows // 2 if activation else expert_rows
    num_leaves = len(leaves.bounds) - 1 if leaves else 1

    tokens_per_matrix = round_up_to_bucket(tokens, _BUCKETS)
    if routing:  # room for twice an expert's mean share, so that few experts are read twice
        twice_the_share = next_power_of_2(cdiv(2 * tokens_per_matrix * top_k, local_experts))
        tokens_per_matrix = min(tokens_per_matrix, max(twice_the_share, 16))
    quantized = matrix.kind is not None
    all_rows = expert_rows * local_experts
    tiling = _tiling(tokens_per_matrix, all_rows, leaves is not None, quantized, x.itemsize, x.device)
    # Without splits, few tokens would leave most of the GPU idle.
    k_splits = num_leaves if tokens <= 64 and not routing else 1

    if leaves is None:
        out = x.new_empty(assignments, n)
    elif routing or k_splits != 1 or num_leaves == 0:
        out = x.new_zeros(tokens, n, dtype=FIXED_POINT)
    else:
        out = x.new_empty(tokens, n, dtype=FIXED_POINT)
    if num_leaves == 0 or out.numel() == 0:
        return out

    tiles = routing.most_tiles(local_experts, tiling.tokens) if routing else cdiv(tokens, tiling.tokens)
    neighbours = min(tiles, _NEIGHBOURS)
    alignment = 1 if leaves and not leaves.aligned else MMA_K
    tile_k = fit_tile_k(tiling.k, matrix.kind, matrix.group)
    launch(_gemm, neighbours, cdiv(expert_rows, tiling.rows), cdiv(tiles, neighbours) * k_splits)(
        matrix.values, matrix.scales, matrix.row_scales, bias, x.contiguous(), out, leaves and leaves.on_device,
        routing and routing.weights, routing and routing.lists, routing and routing.counts, tokens,
        n, matrix.k, x.shape[1], matrix.kind, matrix.block_rows, matrix.group, activation, num_leaves, alignment,
        local_experts, top_k, tiling.tokens, tiling.rows, tile_k, k_splits,
        num_warps=tiling.warps, num_stages=tiling.stages, enable_fp_fusion=False, **pdl(x.device),
    )  # fmt: skip
    return out


def linear(x: Tensor, weight: Matrix, bias: Tensor | None = None, activation: str | None = None) -> Tensor:
    if isinstance(weight, Tensor) and hopper_gemm.suits(x, weight):
        return hopper_gemm.linear(x, weight, bias, activation)
    return _multiply(x, weight, bias, activation)


def row_parallel_linear(x: Tensor, weight: Matrix, bias: Tensor | None, leaves: Leaves) -> Tensor:
    if isinstance(weight, Tensor) and hopper_gemm.suits(x, weight, leaves):
        return hopper_gemm.row_parallel_linear(x, weight, bias, leaves)
    return _multiply(x, weight, bias, activation=None, leaves=leaves)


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
    local_experts, _, width = down.shape
    if not local_experts or not width:
        return torch.zeros_like(x, dtype=FIXED_POINT)
    gate_up_bias, down_bias = biases
    routing = route(ids, weights, first, local_experts)
    inner = _multiply(x, gate_up, gate_up_bias, activation, routing=routing)
    return _multiply(inner, down, down_bias, activation=None, leaves=leaves, routing=routing)


def expert_gate_up(x: Tensor, ids: Tensor, weights: Tensor, gate_up: Matrix, first: int, bias: Tensor | None) -> Tensor:
    return _multiply(x, gate_up, bias, activation=None, routing=route(ids, weights, first, len(gate_up)))


def expert_down(
    inner: Tensor, ids: Tensor, weights: Tensor, down: Matrix, first: int, bias: Tensor | None, leaves: Leaves
) -> Tensor:
    return _multiply(inner, down, bias, activation=None, leaves=leaves, routing=route(ids, weights, first, len(down)))


@triton.jit(do_not_specialize=["tokens"])
def _per_head_gemm(
    x, weight, out, tokens,
    X_STRIDES: tl.constexpr, WEIGHT_STRIDES: tl.constexpr, OUT_STRIDES: tl.constexpr, K: tl.constexpr, N: tl.constexpr,
    TILE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    await_inputs(PDL)
    token = (tl.program_id(0) * TILE + tl.arange(0, TILE)).to(tl.int64)[:, None]
    outputs = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    head = tl.program_id(2).to(tl.int64)
    x += token * X_STRIDES[0] + head * X_STRIDES[1]
    weight += head * WEIGHT_STRIDES[0] + outputs * WEIGHT_STRIDES[2]
    acc = tl.zeros([TILE, TILE], tl.float32)
    for k_start in range(0, K, TILE):
        k = k_start + tl.arange(0, TILE)
        inputs = tl.load(x + k[None, :] * X_STRIDES[2], (token < tokens) & (k < K)[None, :], 0.0)
        w = tl.load(weight + k[:, None] * WEIGHT_STRIDES[1], (outputs < N) & (k < K)[:, None], 0.0)
        acc = tl.dot(inputs, w, acc, input_precision="ieee")
    tl.store(out + token * OUT_STRIDES[0] + head * OUT_STRIDES[1] + outputs, acc, (token < tokens) & (outputs < N))


def per_head_linear(x: Tensor, weight: Tensor, out: Tensor) -> Tensor:
    heads, k, n = weight.shape
    tokens = len(x)
    launch(_per_head_gemm, cdiv(tokens, _PER_HEAD_TILE), cdiv(n, _PER_HEAD_TILE), heads)(
        x, weight, out, tokens, x.stride(), weight.stride(), out.stride(), k, n, _PER_HEAD_TILE, **pdl(x.device),
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["tokens"])
def _add_fixed_point(residual, update, out, scale, tokens, WIDTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr):
    await_inputs(PDL)
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = offsets < tokens.to(tl.int64) * WIDTH
    scaled_update = (tl.load(update + offsets, mask) * scale).to(tl.float32)
    tl.store(out + offsets, tl.load(residual + offsets, mask).to(tl.float32) + scaled_update, mask)


def add_fixed_point(residual: Tensor, update: Tensor, scale: float) -> Tensor:
    tokens, width = residual.shape
    out = residual.new_empty(tokens, width)
    launch(_add_fixed_point, cdiv(tokens * width, _ADD_BLOCK))(
        residual.contiguous(), update.contiguous(), out, float(scale), tokens, width, _ADD_BLOCK, **pdl(out.device)
    )
    return out
