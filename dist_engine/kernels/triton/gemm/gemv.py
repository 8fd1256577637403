"""A linear layer for one token, in 16 bits or FP8, with the residual add and RMSNorm before it fused in.

A *run* is 16 bytes of a row of weights: 8 weights in 16 bits, or 16 in FP8. A tile is [rows, threads, columns of a
run], so a thread reads its inputs once for all its rows:

             thread 0   thread 1   ...
    row 0    run 0      run 1
    row 1    run 0      run 1

Tiles are loaded in two dimensions and then reshaped. Of three dimensions, Triton 3.6 and 3.7 would spread different
ones over the threads, and the wrong choice sends every weight through shared memory.
"""

import triton
import triton.language as tl
from torch import Tensor

from dist_engine.kernels.fp8 import Matrix, unpacked
from dist_engine.kernels.norm import AddNorm
from dist_engine.kernels.precompile import launch
from dist_engine.kernels.triton.activation import epilogue
from dist_engine.kernels.triton.gemm.quantize import weight_scale_offsets
from dist_engine.kernels.triton.launch import await_inputs, cdiv, next_power_of_2, pdl
from dist_engine.kernels.triton.norm import norm_operands, pending_sum


@triton.jit
def load_runs(
    weight, first_row, last_row, start,
    K: tl.constexpr, ROWS: tl.constexpr, RUNS: tl.constexpr, THREADS: tl.constexpr, RUN: tl.constexpr,
):  # fmt: skip
    """Return a tile of weights from column `start` on: RUNS runs of each of ROWS rows.

    Past the end this reads the last row or columns again, since masking 8-bit loads takes longer than using them.
    """
    index = tl.arange(0, ROWS * RUNS)[:, None]
    rows = tl.minimum(first_row + index // RUNS, last_row).to(tl.int64)
    run_starts = start + index % RUNS * RUN
    if K % RUN == 0:
        columns = tl.minimum(run_starts, K - RUN) + tl.arange(0, RUN)[None, :]
    else:
        columns = tl.minimum(run_starts + tl.arange(0, RUN)[None, :], K - 1)
    tile = tl.load(weight + rows * K + columns, eviction_policy="evict_first")
    return tl.reshape(tile, [ROWS * RUNS // THREADS, THREADS, RUN])


@triton.jit
def load_scales(
    scales, first_row, last_row, start,
    K: tl.constexpr, BLOCK_ROWS: tl.constexpr, GROUP: tl.constexpr, ONE_BLOCK: tl.constexpr,
    ROWS: tl.constexpr, RUNS: tl.constexpr, THREADS: tl.constexpr, RUN: tl.constexpr,
):  # fmt: skip
    """Return the scale of each run of a tile. With ONE_BLOCK all rows have the same, and this is [1, threads]."""
    count: tl.constexpr = THREADS if ONE_BLOCK else ROWS * RUNS
    index = tl.arange(0, count)
    rows = first_row if ONE_BLOCK else tl.minimum(first_row + index // RUNS, last_row)
    columns = tl.minimum(start + index % RUNS * RUN, K - 1)
    run_scales = tl.load(scales + weight_scale_offsets(rows, columns, K, BLOCK_ROWS, GROUP))
    return tl.reshape(run_scales, [count // THREADS, THREADS])


@triton.jit
def input_columns(start, RUNS: tl.constexpr, THREADS: tl.constexpr, RUN: tl.constexpr):
    """Return the first eight columns of each thread's run. Eight inputs are 16 bytes too."""
    return start + tl.arange(0, THREADS)[:, None] % RUNS * RUN + tl.arange(0, 8)[None, :]


@triton.jit
def dot_runs(w, low, high):
    """Return each run's products, summed. `low` and `high` are its first and last eight inputs."""
    w = w.to(tl.float32)
    if w.shape[2] == 8:
        sums = tl.sum(w * low[None, :, :], 2)
    else:
        w_low, w_high = tl.split(tl.permute(tl.reshape(w, [w.shape[0], w.shape[1], 2, 8]), [0, 1, 3, 2]))
        sums = tl.sum(w_low * low[None, :, :], 2) + tl.sum(w_high * high[None, :, :], 2)
    return sums


@triton.jit
def _load_inputs(token, columns, K: tl.constexpr):
    """Return the inputs times the norm's weight, and each thread's sum of their squares before that."""
    x, update, norm_weight, new_residual, update_scale = token
    inputs = tl.load(x + columns, columns < K, 0.0).to(tl.float32)
    if update is not None:
        inputs += tl.load(update + columns, columns < K, 0.0).to(tl.float32) * update_scale
        tl.store(new_residual + columns, inputs, (columns < K) & (tl.program_id(0) == 0))
    squares = tl.sum(inputs * inputs, 1)
    if norm_weight is not None:
        inputs *= tl.load(norm_weight + columns, columns < K, 0.0).to(tl.float32)
    return inputs, squares


@triton.jit
def _accumulate(
    sums, w, w_up, token, start, scales,
    N: tl.constexpr, K: tl.constexpr, BLOCK_ROWS: tl.constexpr, GROUP: tl.constexpr, GATED: tl.constexpr,
    ROWS: tl.constexpr, THREADS: tl.constexpr, RUN: tl.constexpr,
):  # fmt: skip
    """Add the tile from column `start` on to each thread's sums: of the gate, of the up projection and of squares."""
    one_block: tl.constexpr = BLOCK_ROWS % ROWS == 0 and (N % ROWS == 0 or not GATED)
    acc, up_acc, squares = sums
    low, low_squares = _load_inputs(token, input_columns(start, THREADS, THREADS, RUN), K)
    squares += low_squares
    high = low
    if RUN == 16:
        high, high_squares = _load_inputs(token, input_columns(start + 8, THREADS, THREADS, RUN), K)
        squares += high_squares
    first_row = tl.program_id(0) * ROWS
    products = dot_runs(w, low, high)
    if GROUP:
        products *= load_scales(
            scales, first_row, N - 1, start, K, BLOCK_ROWS, GROUP, one_block, ROWS, THREADS, THREADS, RUN
        )
    acc += products
    if GATED:
        products = dot_runs(w_up, low, high)
        if GROUP:
            products *= load_scales(
                scales, N + first_row, 2 * N - 1, start, K, BLOCK_ROWS, GROUP, one_block, ROWS, THREADS, THREADS, RUN
            )
        up_acc += products
    return acc, up_acc, squares


@triton.jit
def _gemv(
    weight, scales, bias, x, update, norm_weight, new_residual, out, eps, update_scale,
    N: tl.constexpr, K: tl.constexpr, BLOCK_ROWS: tl.constexpr, GROUP: tl.constexpr, ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr, THREADS: tl.constexpr, RUN: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program takes ROWS outputs, and normalises the token for itself. The inverse RMS is applied last."""
    gated: tl.constexpr = ACTIVATION is not None
    has_row_scales: tl.constexpr = scales is not None and not GROUP
    first_row = tl.program_id(0) * ROWS
    rows = tl.minimum(first_row + tl.arange(0, ROWS), N - 1)
    token = (x, update, norm_weight, new_residual, update_scale)
    # Weights depend on no earlier kernel, so the first are on their way before the input exists.
    w = load_runs(weight, first_row, N - 1, 0, K, ROWS, THREADS, THREADS, RUN)
    w_up = load_runs(weight, N + first_row, 2 * N - 1, 0, K, ROWS, THREADS, THREADS, RUN) if gated else w
    row_scales = tl.load(scales + rows) if has_row_scales else 1.0
    up_scales = tl.load(scales + N + rows) if gated and has_row_scales else 1.0
    await_inputs(PDL)
    zeros = tl.zeros([ROWS, THREADS], tl.float32)
    sums = (zeros, zeros, tl.zeros([THREADS], tl.float32))
    sums = _accumulate(sums, w, w_up, token, 0, scales, N, K, BLOCK_ROWS, GROUP, gated, ROWS, THREADS, RUN)
    for start in range(THREADS * RUN, K, THREADS * RUN):
        w = load_runs(weight, first_row, N - 1, start, K, ROWS, THREADS, THREADS, RUN)
        w_up = load_runs(weight, N + first_row, 2 * N - 1, start, K, ROWS, THREADS, THREADS, RUN) if gated else w
        sums = _accumulate(sums, w, w_up, token, start, scales, N, K, BLOCK_ROWS, GROUP, gated, ROWS, THREADS, RUN)
    acc, up_acc, squares = sums
    inverse_rms = tl.rsqrt(tl.sum(squares) / K + eps) if norm_weight is not None else 1.0
    y = tl.sum(acc, 1) * inverse_rms * row_scales
    up = tl.sum(up_acc, 1) * inverse_rms * up_scales
    tl.store(out + rows, epilogue(y, up, bias, rows, N, ACTIVATION))


def _rows_and_warps(n: int, k: int, normed: bool, gated: bool, quantized: bool) -> tuple[int, int]:
    """Return a program's rows and warps. Where rows are few, more warps along K keep enough loads in flight."""
    if quantized:
        if n > 8192:
            return 4, 1
        if k <= 4096:
            return 8, next_power_of_2(cdiv(k, 512))
        rows = 8 if normed else 2
        return rows, 8
    if gated:
        warps = 4 if k >= 4096 and k % 1024 == 0 else 2
        return 2, warps
    if normed:
        if n <= 512:
            return 4, 8
        warps = 4 if k > 2048 else 2
        return 4, warps
    rows = 4 if n > 2048 and k <= 8192 else 2
    warps = 8 if k > 2048 else 4
    return rows, warps


def gemv(
    x: Tensor,
    weight: Matrix,
    bias: Tensor | None,
    activation: str | None,
    norm: AddNorm | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the result, in `out` if given, and the new residual. With `norm`, `x` is its residual."""
    values, scales, block_rows, group = unpacked(weight)
    all_rows, k = weight.shape
    n = all_rows // 2 if activation else all_rows
    update, new_residual = pending_sum(norm)
    norm_weight, eps, update_scale = norm_operands(norm)
    if out is None:
        out = x.new_empty(1, n)
    quantized = scales is not None
    rows, warps = _rows_and_warps(n, k, normed=norm is not None, gated=activation is not None, quantized=quantized)
    launch(_gemv, cdiv(n, rows))(
        values, scales, bias, x.contiguous(), update, norm_weight, new_residual, out, eps, update_scale,
        N=n, K=k, BLOCK_ROWS=block_rows, GROUP=group, ACTIVATION=activation, ROWS=rows, THREADS=32 * warps,
        RUN=16 if quantized else 8, num_warps=warps, num_stages=1, **pdl(out.device),
    )  # fmt: skip
    return out, x if new_residual is None else new_residual
