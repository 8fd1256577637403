"""One tiled GEMM for experts and for dense layers, with both operands in the model's type or both in FP8.

In FP8 the tensor cores sum one tile of K at a time. That sum is scaled and added in float32, since their own sums keep
only 14 bits. For few tokens the operands are swapped: the left one needs 64 rows, which the weights always have.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from dist_engine.kernels.fp8 import Fp8Activations, Fp8Tensor, unpacked
from dist_engine.kernels.gpu import gpu_of
from dist_engine.kernels.precompile import launch
from dist_engine.kernels.triton.activation import epilogue
from dist_engine.kernels.triton.experts.routing import Routing, find_tile_if_routed
from dist_engine.kernels.triton.gemm.quantize import round_rows, weight_scale_offsets
from dist_engine.kernels.triton.launch import await_inputs, cdiv, pdl, prefetch_rows, stages

# So many tiles of tokens run side by side and share their weights, which leaves room in L2 for their inputs.
_NEIGHBOURS = 8


class GemmTiling(NamedTuple):
    tokens: int
    outputs: int  # with an activation, a program takes as many rows of the gate and of the other half
    k: int
    warps: int
    stages: int
    k_splits: int = 1
    swapped: bool = False
    tma: bool = False  # whether the tensor memory accelerator loads the weights, where there is one
    pipelines_scales: bool = False
    prefetched: int = 0  # the columns of a dense layer's weights that a program asks into L2 before its inputs exist


@triton.jit
def _load_columns(rows, mask, start, K: tl.constexpr, TILE_K: tl.constexpr):
    """Load a tile of K from the pointers `rows`. `mask` can be None."""
    columns = start + tl.arange(0, TILE_K)[None, :]
    if K % TILE_K:
        mask = columns < K if mask is None else mask & (columns < K)
    return tl.load(rows[:, None] + columns, mask, None if mask is None else 0.0)


@triton.jit
def _add_products(
    sums, x, x_scales, weight, descriptor, scales, first_row, rows, start,
    K: tl.constexpr, TILE_K: tl.constexpr, BLOCK_ROWS: tl.constexpr, GROUP: tl.constexpr, ONE_BLOCK: tl.constexpr,
    SWAPPED: tl.constexpr,
):  # fmt: skip
    """Add one tile of K to `sums`, which are [tokens, rows], or [rows, tokens] if SWAPPED."""
    if descriptor is None:
        w = _load_columns(weight + rows.to(tl.int64) * K, None, start, K, TILE_K)
    else:
        w = descriptor.load([first_row, start])
    left = w if SWAPPED else x
    right = x.T if SWAPPED else w.T
    if scales is None:
        sums = tl.dot(left, right, sums, input_precision="ieee")
    else:
        token_axis: tl.constexpr = 1 if SWAPPED else 0
        if ONE_BLOCK:
            w_scales = tl.load(scales + weight_scale_offsets(first_row, start, K, BLOCK_ROWS, GROUP))
        else:
            w_scales = tl.load(scales + weight_scale_offsets(rows, start, K, BLOCK_ROWS, GROUP))
            w_scales = tl.expand_dims(w_scales, token_axis)
        sums += tl.dot(left, right) * (tl.expand_dims(x_scales, 1 - token_axis) * w_scales)
    return sums


@triton.jit(do_not_specialize=["tokens", "x_token_stride", "x_group_stride"])
def _gemm(
    x, x_scales, weight, descriptor, scales, bias, out, out_scales, routing_weights, lists, counts,
    tokens, x_token_stride, x_group_stride,
    N: tl.constexpr, K: tl.constexpr, ACTIVATION: tl.constexpr, BLOCK_ROWS: tl.constexpr, GROUP: tl.constexpr,
    X_GROUP: tl.constexpr, EXPERTS: tl.constexpr, OUTPUTS_PER_INPUT: tl.constexpr, TILE_M: tl.constexpr,
    TILE_N: tl.constexpr, TILE_K: tl.constexpr, K_SPLITS: tl.constexpr, SWAPPED: tl.constexpr, STAGES: tl.constexpr,
    PREFETCHED: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """The grid is [neighbouring tiles of tokens, tiles of outputs, bands of such neighbours times K splits]."""
    gated: tl.constexpr = ACTIVATION is not None
    height: tl.constexpr = 2 * N if gated else N
    # Whether all of a program's rows share their scales.
    one_block: tl.constexpr = BLOCK_ROWS % TILE_N == 0 and (N % TILE_N == 0 or (not gated and lists is None))
    tile = tl.program_id(2) // K_SPLITS * tl.num_programs(0) + tl.program_id(0)
    split = tl.program_id(2) % K_SPLITS
    split_size: tl.constexpr = (K + K_SPLITS * TILE_K - 1) // (K_SPLITS * TILE_K) * TILE_K
    first_column = split * split_size if K_SPLITS > 1 else 0
    outputs = tl.program_id(1) * TILE_N + tl.arange(0, TILE_N)

    if PDL and PREFETCHED:  # noqa: SIM102 - this is decided while compiling
        if tile == 0:
            for half in tl.static_range(0, height, N):
                prefetch_rows(weight, half + tl.minimum(outputs, N - 1), first_column, K, PREFETCHED)
    await_inputs(PDL)

    # This program's rows: of the output, of the input and of the weights.
    expert, first_position, length = find_tile_if_routed(counts, tile, tokens, EXPERTS, TILE_M)
    if first_position >= length:
        return
    out_rows = first_position + tl.arange(0, TILE_M)
    is_real = out_rows < length
    if lists is not None:
        out_rows = tl.load(lists + expert * tokens + out_rows, is_real, 0)
    x_rows = out_rows // OUTPUTS_PER_INPUT
    first_row = expert * height + tl.program_id(1) * TILE_N
    rows = expert * height + tl.minimum(outputs, N - 1)

    sums = tl.zeros([TILE_N, TILE_M] if SWAPPED else [TILE_M, TILE_N], tl.float32)
    up_sums = sums
    stop = tl.minimum(first_column + split_size, K) if K_SPLITS > 1 else K
    for start in tl.range(first_column, stop, TILE_K, num_stages=STAGES):
        inputs = _load_columns(x + x_rows.to(tl.int64) * K, is_real[:, None], start, K, TILE_K)
        input_scales = 1.0
        if x_scales is not None:
            input_scales = tl.load(x_scales + x_rows * x_token_stride + start // X_GROUP * x_group_stride, is_real, 0.0)
        sums = _add_products(
            sums, inputs, input_scales, weight, descriptor, scales, first_row, rows, start,
            K, TILE_K, BLOCK_ROWS, GROUP, one_block, SWAPPED,
        )  # fmt: skip
        if gated:
            up_sums = _add_products(
                up_sums, inputs, input_scales, weight, descriptor, scales, first_row + N, rows + N, start,
                K, TILE_K, BLOCK_ROWS, GROUP, one_block, SWAPPED,
            )  # fmt: skip
    if SWAPPED:
        sums = sums.T
        up_sums = up_sums.T

    out_rows = out_rows.to(tl.int64)
    inside = is_real[:, None] & (outputs < N)[None, :]
    if K_SPLITS > 1:
        partials = out + (split * tokens + out_rows[:, None]) * height + outputs[None, :]
        tl.store(partials, sums, inside)
        if gated:
            tl.store(partials + N, up_sums, inside)
    else:
        y = epilogue(sums, up_sums, bias, rows[None, :], N, ACTIVATION)
        if routing_weights is not None:
            y *= tl.load(routing_weights + out_rows)[:, None]
        if out_scales is not None:
            y, y_scales = round_rows(tl.where((outputs < N)[None, :], y, 0.0))
            tl.store(out_scales + out_rows * tl.num_programs(1) + tl.program_id(1), y_scales, is_real)
        tl.store(out + out_rows[:, None] * N + outputs[None, :], y, inside)


def largest_k_tile(group: int, wanted: int) -> int:
    """Return the largest tile up to `wanted` whose columns share a scale. A `group` of 0 is the whole row."""
    return min(wanted, group & -group) if group else wanted


def gemm(
    x: Tensor | Fp8Activations,
    weight: Tensor | Fp8Tensor,
    bias: Tensor | None,
    activation: str | None,
    out: Tensor | Fp8Activations,
    tiling: GemmTiling,
    routing: Routing | None = None,
) -> None:
    """Fill `out` [tokens, outputs], which in FP8 has a scale for each tile of outputs.

    With K splits, `out` is their float32 sums [splits, tokens, all rows], before the bias and the activation.
    With a `routing`, `weight` is [local experts, rows, K] and `out` has a row for each assignment. So has `x` unless
    there is an `activation`, and then the results are multiplied by the routing's weights.
    """
    values, scales, block_rows, group = unpacked(weight)
    height, k = values.shape[-2:]
    inputs, input_scales, input_group = _values_and_scales(x)
    results, result_scales, _ = _values_and_scales(out)
    input_scale_strides = (0, 0) if input_scales is None else input_scales.stride()
    tile_k = largest_k_tile(group, tiling.k)
    if input_group < k:
        tile_k = largest_k_tile(input_group, tile_k)
    outputs = height // 2 if activation else height
    if routing:
        tokens, top_k = routing.ids.shape
        tiles = routing.most_tiles(len(values), tiling.tokens)
        routing_weights = None if activation else routing.weights
        lists = (routing_weights, routing.lists, routing.counts)
    else:
        tokens = results.shape[-2]
        top_k = 1
        tiles = cdiv(tokens, tiling.tokens)
        lists = (None, None, None)
    neighbours = min(tiles, _NEIGHBOURS)
    num_stages = stages(values.device, tiling.stages)
    launch(_gemm, neighbours, cdiv(outputs, tiling.outputs), cdiv(tiles, neighbours) * tiling.k_splits)(
        inputs.contiguous(), input_scales, values, _descriptor(values, tiling, tile_k), scales, bias,
        results, result_scales, *lists, tokens, *input_scale_strides,
        N=outputs, K=k, ACTIVATION=activation, BLOCK_ROWS=block_rows, GROUP=group, X_GROUP=input_group,
        EXPERTS=len(values) if routing else 1, OUTPUTS_PER_INPUT=top_k if activation else 1,
        TILE_M=tiling.tokens, TILE_N=tiling.outputs, TILE_K=tile_k, K_SPLITS=tiling.k_splits, SWAPPED=tiling.swapped,
        STAGES=num_stages if tiling.pipelines_scales else None, PREFETCHED=tiling.prefetched,
        num_warps=tiling.warps, num_stages=num_stages, **pdl(values.device),
    )  # fmt: skip


def _values_and_scales(x: Tensor | Fp8Activations) -> tuple[Tensor, Tensor | None, int]:
    """Return activations' values, their scales if they have any, and how many columns share a scale."""
    return x if isinstance(x, Fp8Activations) else (x, None, 0)


def _descriptor(values: Tensor, tiling: GemmTiling, tile_k: int) -> TensorDescriptor | None:
    """Describe the weights for TMA, or return None if they are loaded plainly."""
    has_aligned_rows = values.shape[-1] * values.itemsize % 16 == 0
    if tiling.tma and gpu_of(values.device).has_tma and has_aligned_rows and values.dtype != torch.float32:
        return TensorDescriptor.from_tensor(values.flatten(0, -2), [tiling.outputs, tile_k])
    return None
