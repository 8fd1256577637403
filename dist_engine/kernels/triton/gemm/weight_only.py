"""Weight-only GEMMs: INT4, FP4 or FP8 weights times inputs that keep their 16 bits, on the tensor cores.

The weights are the left operand, which the tensor cores take from registers, so a tile needs only 8 tokens. With fewer,
the spare columns split K within the program, into *slices*. Each slice of a matrix row is a row of the tile, and each
slice of a token is a column. Only the products of equal slices count, and those are added up:

                          token 0             token 1
                      slice 0  slice 1    slice 0  slice 1
    slice 0 of rows      x        .          x        .
    slice 1 of rows      .        x          .        x

So a layer with few rows fills the GPU with no second kernel. Larger batches split K over programs, into *K splits*.
`unpack.py` explains the parameters that describe the weights.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dist_engine.kernels.choices import rank_choices
from dist_engine.kernels.fp8 import dequantized
from dist_engine.kernels.norm import AddNorm
from dist_engine.kernels.packed import BLOCK, WORDS_PER_BLOCK, PackedTensor, is_worth_dequantizing
from dist_engine.kernels.precompile import launch
from dist_engine.kernels.triton.activation import epilogue
from dist_engine.kernels.triton.gemm.gate_up_tiles import matrix_rows, split_gate_up
from dist_engine.kernels.triton.gemm.split_k import sum_splits
from dist_engine.kernels.triton.gemm.unpack import Quantized, await_dot, fit_tile_k, load_tile, weight_operands
from dist_engine.kernels.triton.gemm.unquantized import cublas_linear
from dist_engine.kernels.triton.gemm.weight_only_tiles import WeightOnlyProblem, WeightOnlyTiling, dense_tiling
from dist_engine.kernels.triton.launch import await_inputs, cdiv, pdl, prefetch_rows
from dist_engine.kernels.triton.norm import add_rms_norm, norm_operands, pending_sum

_BLOCK = tl.constexpr(BLOCK)
_WORDS_PER_BLOCK = tl.constexpr(WORDS_PER_BLOCK)
_DEQUANTIZED_ROWS = 64


@triton.jit
def _add_and_weigh(inputs, norm, offsets, mask, columns, X_WIDTH: tl.constexpr):
    """Add the update to a tile of the residual. Return the sum times the norm's weight, and the sum's squares."""
    update, norm_weight, new_residual, stores_residual, _, update_scale = norm
    x = inputs.to(tl.float32)
    if update is not None:
        x += tl.load(update + offsets, mask, 0.0).to(tl.float32) * update_scale
        tl.store(new_residual + offsets, x, mask & stores_residual)
    weighted = x * tl.load(norm_weight + columns, columns < X_WIDTH, 0.0).to(tl.float32)
    return weighted.to(inputs.dtype), x * x


@triton.jit
def k_loop(
    matrix, first_row, first_output, x, x_rows, is_token, norm, k_start, k_stop,
    ALL_ROWS: tl.constexpr, N: tl.constexpr, K: tl.constexpr, X_WIDTH: tl.constexpr, KIND: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, GROUP: tl.constexpr, GATED: tl.constexpr, TILE_ROWS: tl.constexpr, SLICES: tl.constexpr,
    TILE_K: tl.constexpr, STAGES: tl.constexpr, NORMED: tl.constexpr = False,
):  # fmt: skip
    """Multiply one tile over a range of K. Return the gate's sums and the up projection's, each [outputs, tokens].

    Unless GATED, both are the plain result. The matrix starts at `first_row` of the weights. `x_rows` and `is_token`
    have an entry for each slice of each token. `x` has X_WIDTH columns, which is K less the weights' padding.
    NORMED says whether there is a `norm`, since Triton 3.6 cannot test a tuple that holds a None.
    """
    values, scales, row_scales = matrix
    slice_rows: tl.constexpr = TILE_ROWS // SLICES
    tile_columns: tl.constexpr = x_rows.shape[0]
    tile_m: tl.constexpr = tile_columns // SLICES
    # For few tokens, there are fewer sums to scale than weights.
    scale_the_sums: tl.constexpr = GROUP >= TILE_K and (KIND == "fp8" or tile_columns <= 32)
    row_in_slice = tl.arange(0, TILE_ROWS) % slice_rows
    slice_of_row = tl.arange(0, TILE_ROWS) // slice_rows
    rows = matrix_rows(first_row, first_output, row_in_slice, N, GATED).to(tl.int64)
    slice_of_column = tl.arange(0, tile_columns) % SLICES
    k_offsets = slice_of_column[:, None] * TILE_K + tl.arange(0, TILE_K)[None, :]
    acc = tl.zeros([TILE_ROWS, tile_columns], tl.float32)
    squares = tl.zeros([tile_columns, TILE_K], tl.float32)
    for k in tl.range(k_start, k_stop, SLICES * TILE_K, num_stages=STAGES):
        k = tl.multiple_of(k, TILE_K)
        offsets = x_rows[:, None] * X_WIDTH + k + k_offsets
        mask = is_token[:, None] & (k + k_offsets < X_WIDTH)
        inputs = tl.load(x + offsets, mask, 0.0)
        if NORMED:
            inputs, tile_squares = _add_and_weigh(inputs, norm, offsets, mask, k + k_offsets, X_WIDTH)
            squares += tile_squares
        tile, scale = load_tile(
            values, scales, rows, k + slice_of_row * TILE_K, inputs.dtype,
            ALL_ROWS, K, KIND, BLOCK_ROWS, GROUP, TILE_K, DEFER_SCALE=scale_the_sums,
        )  # fmt: skip
        if scale_the_sums:
            acc += tl.dot(tile, inputs.T, input_precision="tf32x3") * scale
        else:
            acc = await_dot(tl.dot(tile, inputs.T, acc, input_precision="tf32x3"))
    if row_scales is not None:
        acc *= tl.load(row_scales + rows)[:, None]
    if SLICES > 1:
        acc = tl.where(slice_of_row[:, None] == slice_of_column[None, :], acc, 0.0)
        acc = tl.sum(tl.sum(tl.reshape(acc, [SLICES, slice_rows, tile_m, SLICES]), 3), 0)
    if NORMED:  # the inverse RMS is one number for a token, so it can be applied last
        eps = norm[4]
        mean_square = tl.sum(tl.reshape(tl.sum(squares, 1), [tile_m, SLICES]), 1) / X_WIDTH
        acc *= tl.rsqrt(mean_square + eps)[None, :]
    up = acc
    if GATED:
        acc, up = split_gate_up(acc)
    return acc, up


@triton.jit
def _prefetch_blocks(words, num_rows, k_start, k_stop, ALL_ROWS: tl.constexpr, THREADS: tl.constexpr):
    """Have the copy engine bring 4-bit rows into L2, one block for each thread. `words` points at the first row."""
    code: tl.constexpr = (
        "{ .reg .pred p; setp.gt.s32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; mov.b32 $0, 0; }"
    )
    blocks = k_start // _BLOCK + tl.arange(0, THREADS)
    pointers = words + blocks.to(tl.int64) * (ALL_ROWS * _WORDS_PER_BLOCK)
    num_bytes = tl.where(blocks * _BLOCK < k_stop, num_rows * (4 * _WORDS_PER_BLOCK), 0)
    tl.inline_asm_elementwise(code, "=r,l,r", [pointers, num_bytes], tl.int32, is_pure=False, pack=1)


@triton.jit(do_not_specialize=["tokens"])
def _gemm(
    values, scales, row_scales, bias, x, update, norm_weight, new_residual, out, tokens, eps, update_scale,
    N: tl.constexpr, K: tl.constexpr, X_WIDTH: tl.constexpr, KIND: tl.constexpr, BLOCK_ROWS: tl.constexpr,
    GROUP: tl.constexpr, ACTIVATION: tl.constexpr, TILE_M: tl.constexpr, TILE_ROWS: tl.constexpr, SLICES: tl.constexpr,
    TILE_K: tl.constexpr, STAGES: tl.constexpr, K_PER_SPLIT: tl.constexpr, PREFETCHED_BLOCKS: tl.constexpr,
    THREADS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program takes one K split of one tile. With several splits, `out` is [K splits, tokens, all rows]."""
    gated: tl.constexpr = ACTIVATION is not None
    all_rows: tl.constexpr = 2 * N if gated else N
    tile_n: tl.constexpr = TILE_ROWS // SLICES // (2 if gated else 1)
    is_split: tl.constexpr = K_PER_SPLIT < K
    token_tiles = tl.cdiv(tokens, TILE_M) if TILE_M > 8 else 1
    # Neighbouring programs take different tokens, and so share their weights.
    first_output = tl.program_id(0) // token_tiles * tile_n
    first_token = tl.program_id(0) % token_tiles * TILE_M
    k_start = tl.program_id(1) * K_PER_SPLIT if is_split else 0
    k_stop = tl.minimum(k_start + K_PER_SPLIT, K) if is_split else K
    if PDL and PREFETCHED_BLOCKS:  # weights depend on no earlier kernel
        for half_start in tl.static_range(0, all_rows, N):
            if KIND == "fp8":
                rows = half_start + tl.minimum(first_output + tl.arange(0, tile_n), N - 1)
                prefetch_rows(values, rows, k_start, K, PREFETCHED_BLOCKS * _BLOCK)
            else:
                prefetch_stop = tl.minimum(k_start + PREFETCHED_BLOCKS * _BLOCK, k_stop)
                words = values + (half_start + first_output) * _WORDS_PER_BLOCK
                num_rows = tl.minimum(N - first_output, tile_n)
                _prefetch_blocks(words, num_rows, k_start, prefetch_stop, all_rows, THREADS)
    await_inputs(PDL)

    x_rows = first_token + tl.arange(0, TILE_M * SLICES) // SLICES
    is_token = x_rows < tokens
    stores_residual = first_output == 0
    y, up = k_loop(
        (values, scales, row_scales), 0, first_output, x, x_rows, is_token,
        (update, norm_weight, new_residual, stores_residual, eps, update_scale), k_start, k_stop,
        all_rows, N, K, X_WIDTH, KIND, BLOCK_ROWS, GROUP, gated, TILE_ROWS, SLICES, TILE_K, STAGES,
        NORMED=norm_weight is not None,
    )  # fmt: skip

    outputs = first_output + tl.arange(0, tile_n)[:, None]
    token = first_token + tl.arange(0, TILE_M)[None, :].to(tl.int64)
    mask = (outputs < N) & (token < tokens)
    if is_split:
        partials = out + (tl.program_id(1) * tokens + token) * all_rows + outputs
        tl.store(partials, y, mask)
        if gated:
            tl.store(partials + N, up, mask)
    else:
        pointers = out + token * N + outputs
        tl.store(pointers, epilogue(y, up, bias, tl.minimum(outputs, N - 1), N, ACTIVATION), mask)


@triton.jit
def _dequantize(
    values, scales, row_scales, out,
    ALL_ROWS: tl.constexpr, K: tl.constexpr, X_WIDTH: tl.constexpr, KIND: tl.constexpr, BLOCK_ROWS: tl.constexpr,
    GROUP: tl.constexpr, TILE_ROWS: tl.constexpr, TILE_K: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    out_rows = (tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)).to(tl.int64)
    k_start = tl.program_id(1) * TILE_K
    rows = tl.minimum(out_rows, ALL_ROWS - 1)
    columns = k_start + tl.arange(0, TILE_K)[None, :]
    await_inputs(PDL)
    first_columns = k_start + tl.zeros([TILE_ROWS], tl.int32)
    dtype: tl.constexpr = out.dtype.element_ty
    is_block_fp8: tl.constexpr = KIND == "fp8" and GROUP > 0
    tile, scale = load_tile(
        values, scales, rows, first_columns, dtype, ALL_ROWS, K, KIND, BLOCK_ROWS, GROUP, TILE_K, is_block_fp8
    )
    if row_scales is not None:
        scale = tl.load(row_scales + rows)[:, None]
    pointers = out + out_rows[:, None] * X_WIDTH + columns
    tl.store(pointers, tile * scale, (out_rows[:, None] < ALL_ROWS) & (columns < X_WIDTH))


def problem_of(weight: Quantized, activation: str | None, x: Tensor) -> WeightOnlyProblem:
    matrix = weight_operands(weight)
    gated = activation is not None
    return WeightOnlyProblem(weight.shape[-2], matrix.k, matrix.kind, matrix.group, gated, x.dtype, x.device)


def suits(weight: Quantized) -> bool:
    """Whether the kernels serve this weight. Tensor cores sum 16 columns at a time, which must share an FP8 scale."""
    if isinstance(weight, PackedTensor):
        return "4 bits" not in rank_choices().dequantized_formats
    return "fp8" not in rank_choices().dequantized_formats and weight.group % 16 == 0


def dequantize(weight: Quantized, x: Tensor) -> Tensor:
    """Return the weight in the type of `x`, with as many columns. They stay in their stored order."""
    matrix = weight_operands(weight)
    all_rows = weight.shape[:-1].numel()
    x_width = x.shape[1]
    out = x.new_empty(all_rows, x_width)
    tile_k = fit_tile_k(BLOCK, matrix.kind, matrix.group)
    launch(_dequantize, cdiv(all_rows, _DEQUANTIZED_ROWS), cdiv(x_width, tile_k))(
        matrix.values, matrix.scales, matrix.row_scales, out, all_rows, matrix.k, x_width, matrix.kind,
        matrix.block_rows, matrix.group, _DEQUANTIZED_ROWS, tile_k, **pdl(x.device),
    )  # fmt: skip
    return out.view(*weight.shape[:-1], x_width)


def gemm(
    x: Tensor,
    weight: Quantized,
    bias: Tensor | None,
    activation: str | None,
    norm: AddNorm | None,
    tiling: WeightOnlyTiling,
) -> tuple[Tensor, Tensor]:
    """Return the result and the new residual. With `norm`, `x` is its residual, and the tiling must not split K."""
    matrix = weight_operands(weight)
    tokens, x_width = x.shape
    all_rows = len(weight)
    n = all_rows // 2 if activation else all_rows
    k_per_iteration = tiling.slices * tiling.k
    k_per_split = cdiv(cdiv(matrix.k, k_per_iteration), tiling.k_splits) * k_per_iteration
    k_splits = cdiv(matrix.k, k_per_split)
    out = x.new_empty(tokens, n)
    partials = out if k_splits == 1 else x.new_empty(k_splits, tokens, all_rows, dtype=torch.float32)
    update, new_residual = pending_sum(norm)
    norm_weight, eps, update_scale = norm_operands(norm)
    tiles = cdiv(all_rows * tiling.slices, tiling.rows) * cdiv(tokens, tiling.tokens)
    launch(_gemm, tiles, k_splits)(
        matrix.values, matrix.scales, matrix.row_scales, bias, x.contiguous(), update, norm_weight, new_residual,
        partials, tokens, eps, update_scale, n, matrix.k, x_width, matrix.kind, matrix.block_rows, matrix.group,
        activation, tiling.tokens, tiling.rows, tiling.slices, tiling.k, tiling.stages, k_per_split,
        tiling.prefetched_blocks, 32 * tiling.warps, num_warps=tiling.warps, **pdl(x.device),
    )  # fmt: skip
    if k_splits > 1:
        sum_splits(partials, bias, activation, out)
    return out, x if new_residual is None else new_residual


def linear(x: Tensor, weight: Quantized, bias: Tensor | None = None, activation: str | None = None) -> Tensor:
    if not suits(weight):
        # cuBLAS, since under PDL our kernels would read the dequantized weight before it is written.
        return cublas_linear(x, dequantized(weight, x.dtype), bias, activation)
    if isinstance(weight, PackedTensor) and weight.order is not None:
        x = x.index_select(1, weight.order)
    if is_worth_dequantizing(len(x), weight.shape.numel()):
        return cublas_linear(x, dequantize(weight, x), bias, activation)
    tiling = dense_tiling(problem_of(weight, activation, x), len(x))
    return gemm(x, weight, bias, activation, None, tiling)[0]


def norm_linear(
    norm: AddNorm, weight: Quantized, bias: Tensor | None = None, activation: str | None = None
) -> tuple[Tensor, Tensor]:
    x = norm.residual
    is_reordered = isinstance(weight, PackedTensor) and weight.order is not None
    # The fused norm rounds the inputs before it has scaled them, which float16's range does not allow.
    if len(x) == 1 and x.dtype != torch.float16 and suits(weight) and not is_reordered:
        tiling = dense_tiling(problem_of(weight, activation, x), tokens=1)
        return gemm(x, weight, bias, activation, norm, tiling)
    normalized, residual = add_rms_norm(norm)
    return linear(normalized, weight, bias, activation), residual
