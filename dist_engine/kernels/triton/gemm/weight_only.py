"""Weight-only GEMMs: INT4, FP4 or FP8 weights times inputs that keep their 16 bits, on the tensor cores.

The weights are the left operand, which the tensor cores take from registers, so the tokens can be as few as 8. With
fewer, the spare columns split the depth within a program: each slice of a row's depth is a row of the tile, each
slice of a token is a column, and the products of equal slices are added up. So a layer with few rows fills the GPU
with no second kernel. Larger batches split the depth over programs.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dist_engine.kernels.fp8 import dequantized
from dist_engine.kernels.norm import AddNorm
from dist_engine.kernels.packed import BLOCK, PackedTensor, is_worth_dequantizing
from dist_engine.kernels.precompile import launch
from dist_engine.kernels.triton.activation import epilogue
from dist_engine.kernels.triton.gemm.split_k import sum_spans
from dist_engine.kernels.triton.gemm.unpack import Quantized, load_tile, operands
from dist_engine.kernels.triton.gemm.unquantized import cublas_linear
from dist_engine.kernels.triton.gemm.weight_only_tiles import WeightOnlyProblem, WeightOnlyTiling, dense_tiling, fitted
from dist_engine.kernels.triton.launch import INTERPRETED, await_inputs, cdiv, pdl, prefetch_rows
from dist_engine.kernels.triton.norm import add_rms_norm, pending_sum

_BLOCK = tl.constexpr(BLOCK)
# Of "fp8" and "4 bits", those for which the kernels have failed their proof on this process's GPU.
FAILED: set[str] = set()


@triton.jit
def _normed(inputs, norm, places, inside, columns, WIDTH: tl.constexpr):
    """The inputs times the norm's weight, and their squares before that. The norm's factor is applied last."""
    update, norm_weight, total, keeps_total, _, scale = norm
    wide = inputs.to(tl.float32)
    if update is not None:
        wide += tl.load(update + places, inside, 0.0).to(tl.float32) * scale
        tl.store(total + places, wide, inside & keeps_total)
    return (wide * tl.load(norm_weight + columns, columns < WIDTH, 0.0).to(tl.float32)).to(inputs.dtype), wide * wide


@triton.jit
def finished(sums):
    """Uses the sums at no cost, so that a step waits for its products.

    Left to run on, they would read registers into which the next step unpacks: Triton 3.6 does not keep the two apart
    (github.com/triton-lang/triton/issues/9433). Other programs fill the tensor cores meanwhile.
    """
    if not INTERPRETED:
        sums = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [sums], tl.float32, is_pure=True, pack=1)
    return sums


@triton.jit
def multiply(
    matrix, first_row, first, x, sources, real, norm, start, stop,
    ALL_ROWS: tl.constexpr, N: tl.constexpr, K: tl.constexpr, WIDTH: tl.constexpr, KIND: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, GROUP: tl.constexpr, GATED: tl.constexpr, ROWS: tl.constexpr, SLICES: tl.constexpr,
    DEPTH: tl.constexpr, STAGES: tl.constexpr, NORMED: tl.constexpr = False,
):  # fmt: skip
    """[outputs, tokens] for the gate and for up, from output `first` of the matrix that begins at `first_row`.

    `sources` and `real` give the row of `x` for each slice of each token. `x` is WIDTH wide, and the weights K.
    NORMED says whether there is a `norm`, since Triton 3.6 cannot test a tuple that holds a None.
    """
    values, scales, factors = matrix
    height: tl.constexpr = ROWS // SLICES
    columns: tl.constexpr = sources.shape[0]
    # For few tokens, there are fewer sums to scale than weights.
    deferred: tl.constexpr = GROUP >= DEPTH and (KIND == "fp8" or columns <= 32)
    index, row_slices = tl.arange(0, ROWS) % height, tl.arange(0, ROWS) // height
    if GATED:  # the halves alternate in eights, which gives a thread both for its outputs
        rows = first_row + tl.minimum(first + index // 16 * 8 + index % 8, N - 1) + index // 8 % 2 * N
    else:
        rows = first_row + tl.minimum(first + index, N - 1)
    rows = rows.to(tl.int64)
    column_slices = tl.arange(0, columns) % SLICES
    depths = column_slices[:, None] * DEPTH + tl.arange(0, DEPTH)[None, :]
    sums, squares = tl.zeros([ROWS, columns], tl.float32), tl.zeros([columns, DEPTH], tl.float32)
    for at in tl.range(start, stop, SLICES * DEPTH, num_stages=STAGES):
        at = tl.multiple_of(at, DEPTH)
        places, inside = sources[:, None] * WIDTH + at + depths, real[:, None] & (at + depths < WIDTH)
        inputs = tl.load(x + places, inside, 0.0)
        if NORMED:
            inputs, more = _normed(inputs, norm, places, inside, at + depths, WIDTH)
            squares += more
        tile, scale = load_tile(
            values, scales, rows, at + row_slices * DEPTH, inputs.dtype,
            ALL_ROWS, K, KIND, BLOCK_ROWS, GROUP, DEPTH, deferred,
        )  # fmt: skip
        if deferred:
            sums += tl.dot(tile, inputs.T, input_precision="tf32x3") * scale
        else:
            sums = finished(tl.dot(tile, inputs.T, sums, input_precision="tf32x3"))
    if factors is not None:
        sums *= tl.load(factors + rows)[:, None]
    if SLICES > 1:
        sums = tl.where(row_slices[:, None] == column_slices[None, :], sums, 0.0)
        sums = tl.sum(tl.sum(tl.reshape(sums, [SLICES, height, columns // SLICES, SLICES]), 3), 0)
    if NORMED:
        mean = tl.sum(tl.reshape(tl.sum(squares, 1), [columns // SLICES, SLICES]), 1) / WIDTH
        sums *= tl.rsqrt(mean + norm[4])[None, :]
    up = sums
    if GATED:
        halves = tl.permute(tl.reshape(sums, [height // 16, 2, 8, columns // SLICES]), [0, 2, 3, 1])
        sums, up = tl.split(tl.reshape(halves, [height // 2, columns // SLICES, 2]))
    return sums, up


@triton.jit
def _prefetch(words, rows, start, stop, ALL_ROWS: tl.constexpr, THREADS: tl.constexpr):
    """Each thread has the copy engine bring one block of so many rows into L2. `words` points at their first."""
    blocks = start // _BLOCK + tl.arange(0, THREADS)
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.gt.s32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; mov.b32 $0, 0; }",
        "=r,l,r", [words + blocks.to(tl.int64) * (ALL_ROWS * 16), tl.where(blocks * _BLOCK < stop, rows * 64, 0)],
        tl.int32, is_pure=False, pack=1,
    )  # fmt: skip


@triton.jit(do_not_specialize=["tokens"])
def _gemm(
    values, scales, factors, bias, x, update, norm_weight, total, out, tokens, eps, scale,
    N: tl.constexpr, K: tl.constexpr, WIDTH: tl.constexpr, KIND: tl.constexpr, BLOCK_ROWS: tl.constexpr,
    GROUP: tl.constexpr, ACTIVATION: tl.constexpr, TOKENS: tl.constexpr, ROWS: tl.constexpr, SLICES: tl.constexpr,
    DEPTH: tl.constexpr, STAGES: tl.constexpr, SPAN: tl.constexpr, PREFETCHED: tl.constexpr, THREADS: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """A program takes SPAN columns of the depth. Unless that is all of it, `out` is [spans, tokens, all rows]."""
    gated: tl.constexpr = ACTIVATION is not None
    all_rows: tl.constexpr = 2 * N if gated else N
    outputs: tl.constexpr = ROWS // SLICES // (2 if gated else 1)
    batches = tl.cdiv(tokens, TOKENS) if TOKENS > 8 else 1  # neighbouring programs share their weights
    first, first_token = tl.program_id(0) // batches * outputs, tl.program_id(0) % batches * TOKENS
    start = tl.program_id(1) * SPAN if SPAN < K else 0
    stop = tl.minimum(start + SPAN, K) if SPAN < K else K
    if PDL and PREFETCHED:  # weights depend on no earlier kernel
        for half in tl.static_range(0, all_rows, N):
            if KIND == "fp8":
                own_rows = half + tl.minimum(first + tl.arange(0, outputs), N - 1)
                prefetch_rows(values, own_rows, start, K, PREFETCHED * _BLOCK)
            else:
                ahead = tl.minimum(start + PREFETCHED * _BLOCK, stop)
                _prefetch(values + (half + first) * 16, tl.minimum(N - first, outputs), start, ahead, all_rows, THREADS)
    await_inputs(PDL)
    sources = first_token + tl.arange(0, TOKENS * SLICES) // SLICES
    y, up = multiply(
        (values, scales, factors), 0, first, x, sources, sources < tokens,
        (update, norm_weight, total, first == 0, eps, scale), start, stop,
        all_rows, N, K, WIDTH, KIND, BLOCK_ROWS, GROUP, gated, ROWS, SLICES, DEPTH, STAGES, norm_weight is not None,
    )  # fmt: skip
    rows, index = first + tl.arange(0, outputs)[:, None], first_token + tl.arange(0, TOKENS)[None, :].to(tl.int64)
    inside = (rows < N) & (index < tokens)
    if SPAN >= K:
        tl.store(out + index * N + rows, epilogue(y, up, bias, tl.minimum(rows, N - 1), N, ACTIVATION), inside)
    else:
        places = out + (tl.program_id(1) * tokens + index) * all_rows + rows
        tl.store(places, y, inside)
        if gated:
            tl.store(places + N, up, inside)


@triton.jit
def _dequantize(
    values, scales, factors, out,
    N: tl.constexpr, K: tl.constexpr, WIDTH: tl.constexpr, KIND: tl.constexpr, BLOCK_ROWS: tl.constexpr,
    GROUP: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    index, start = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64), tl.program_id(1) * DEPTH
    rows, columns = tl.minimum(index, N - 1), start + tl.arange(0, DEPTH)[None, :]
    await_inputs(PDL)
    starts = start + tl.zeros([ROWS], tl.int32)
    dtype: tl.constexpr = out.dtype.element_ty
    deferred: tl.constexpr = KIND == "fp8" and GROUP > 0
    tile, scale = load_tile(values, scales, rows, starts, dtype, N, K, KIND, BLOCK_ROWS, GROUP, DEPTH, deferred)
    if factors is not None:
        scale = tl.load(factors + rows)[:, None]
    tl.store(out + index[:, None] * WIDTH + columns, tile * scale, (index[:, None] < N) & (columns < WIDTH))


def problem_of(weight: Quantized, activation: str | None, x: Tensor) -> WeightOnlyProblem:
    *_, kind, _, group, depth = operands(weight)
    return WeightOnlyProblem(weight.shape[-2], depth, kind, group, activation is not None, x.dtype, x.device)


def suits(weight: Quantized) -> bool:
    """The tensor cores sum 16 columns at a time, which in FP8 must share their scale."""
    if isinstance(weight, PackedTensor):
        return "4 bits" not in FAILED
    return "fp8" not in FAILED and weight.group % 16 == 0


def dequantize(weight: Quantized, x: Tensor) -> Tensor:
    """With the type and the columns of `x`."""
    (*matrix, kind, block_rows, group, depth), (rows, width) = operands(weight), (weight.shape[:-1].numel(), x.shape[1])
    out, step = (
        x.new_empty(rows, width),
        fitted(problem_of(weight, None, x), WeightOnlyTiling(1, 64, 1, BLOCK, 4, 1)).depth,
    )
    launch(_dequantize, cdiv(rows, 64), cdiv(width, step))(
        *matrix, out, rows, depth, width, kind, block_rows, group, 64, step, **pdl(x.device)
    )
    return out.view(*weight.shape[:-1], width)


def gemm(
    x: Tensor,
    weight: Quantized,
    bias: Tensor | None,
    activation: str | None,
    norm: AddNorm | None,
    tiling: WeightOnlyTiling,
) -> tuple[Tensor, Tensor]:
    """With `norm`, `x` is its residual, and the depth cannot be split. Returns the result and the new residual."""
    (*matrix, kind, block_rows, group, depth), (tokens, width) = operands(weight), x.shape
    outputs, step = len(weight) // (2 if activation else 1), tiling.slices * tiling.depth
    span = cdiv(cdiv(depth, step), tiling.splits) * step
    out, spans, (update, total) = x.new_empty(tokens, outputs), cdiv(depth, span), pending_sum(norm)
    sums = out if spans == 1 else x.new_empty(spans, tokens, len(weight), dtype=torch.float32)
    norm_weight, eps, scale = (norm.weight, norm.eps, float(norm.scale)) if norm else (None, 0.0, 1.0)
    launch(_gemm, cdiv(len(weight) * tiling.slices, tiling.rows) * cdiv(tokens, tiling.tokens), spans)(
        *matrix, bias, x.contiguous(), update, norm_weight, total, sums, tokens, eps, scale, outputs, depth, width,
        kind, block_rows, group, activation, tiling.tokens, tiling.rows, tiling.slices, tiling.depth, tiling.stages,
        span, tiling.prefetched, 32 * tiling.warps, num_warps=tiling.warps, **pdl(x.device),
    )  # fmt: skip
    if spans > 1:
        sum_spans(sums, bias, activation, out)
    return out, x if total is None else total


def linear(x: Tensor, weight: Quantized, bias: Tensor | None = None, activation: str | None = None) -> Tensor:
    if not suits(weight):
        # Not our kernels, which under PDL read their weights before the kernel that writes these has ended.
        return cublas_linear(x, dequantized(weight, x.dtype), bias, activation)
    if isinstance(weight, PackedTensor) and weight.order is not None:
        x = x.index_select(1, weight.order)
    if is_worth_dequantizing(len(x), weight.shape.numel()):
        return cublas_linear(x, dequantize(weight, x), bias, activation)
    return gemm(x, weight, bias, activation, None, dense_tiling(problem_of(weight, activation, x), len(x)))[0]


def norm_linear(
    norm: AddNorm, weight: Quantized, bias: Tensor | None = None, activation: str | None = None
) -> tuple[Tensor, Tensor]:
    x, reordered = norm.residual, isinstance(weight, PackedTensor) and weight.order is not None
    # The fused norm rounds the inputs before it has scaled them, which float16's range does not allow.
    if len(x) == 1 and x.dtype != torch.float16 and suits(weight) and not reordered:
        return gemm(x, weight, bias, activation, norm, dense_tiling(problem_of(weight, activation, x), 1))
    x, residual = add_rms_norm(norm)
    return linear(x, weight, bias, activation), residual
