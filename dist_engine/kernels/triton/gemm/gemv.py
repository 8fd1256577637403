"""A linear layer for one token, in 16 bits or FP8, with the residual add and RMSNorm before it fused in.

A run is 16 bytes of a row of weights. A tile is [rows of a thread, threads, columns of a run], so a thread reads its
inputs once for all its rows. Tiles are loaded in two dimensions and then reshaped: of three, Triton 3.6 and 3.7 would
spread different ones over the threads, and the wrong choice sends every weight through shared memory.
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
from dist_engine.kernels.triton.norm import pending_sum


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
    x, update, norm_weight, total, scale = token
    value = tl.load(x + columns, columns < K, 0.0).to(tl.float32)
    if update is not None:
        value += tl.load(update + columns, columns < K, 0.0).to(tl.float32) * scale
        tl.store(total + columns, value, (columns < K) & (tl.program_id(0) == 0))
    squares = tl.sum(value * value, 1)
    if norm_weight is not None:
        value *= tl.load(norm_weight + columns, columns < K, 0.0).to(tl.float32)
    return value, squares


@triton.jit
def _accumulate(
    state, w, w_up, token, start, scales,
    N: tl.constexpr, K: tl.constexpr, BLOCK_ROWS: tl.constexpr, GROUP: tl.constexpr, GATED: tl.constexpr,
    ROWS: tl.constexpr, THREADS: tl.constexpr, RUN: tl.constexpr,
):  # fmt: skip
    one_block: tl.constexpr = BLOCK_ROWS % ROWS == 0 and (N % ROWS == 0 or not GATED)
    sums, up_sums, squares = state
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
    sums += products
    if GATED:
        products = dot_runs(w_up, low, high)
        if GROUP:
            products *= load_scales(
                scales, N + first_row, 2 * N - 1, start, K, BLOCK_ROWS, GROUP, one_block, ROWS, THREADS, THREADS, RUN
            )
        up_sums += products
    return sums, up_sums, squares


@triton.jit
def _gemv(
    weight, scales, bias, x, update, norm_weight, total, out, eps, scale,
    N: tl.constexpr, K: tl.constexpr, BLOCK_ROWS: tl.constexpr, GROUP: tl.constexpr, ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr, THREADS: tl.constexpr, RUN: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Each program normalises the token for itself. The norm's factor is a scalar, so it is applied last."""
    gated: tl.constexpr = ACTIVATION is not None
    first_row = tl.program_id(0) * ROWS
    rows = tl.minimum(first_row + tl.arange(0, ROWS), N - 1)
    token = (x, update, norm_weight, total, scale)
    # Weights depend on no earlier kernel, so the first are on their way before the input exists.
    w = load_runs(weight, first_row, N - 1, 0, K, ROWS, THREADS, THREADS, RUN)
    w_up = load_runs(weight, N + first_row, 2 * N - 1, 0, K, ROWS, THREADS, THREADS, RUN) if gated else w
    row_scales = tl.load(scales + rows) if scales is not None and not GROUP else 1.0
    up_scales = tl.load(scales + N + rows) if gated and scales is not None and not GROUP else 1.0
    await_inputs(PDL)
    zeros = tl.zeros([ROWS, THREADS], tl.float32)
    state = (zeros, zeros, tl.zeros([THREADS], tl.float32))
    state = _accumulate(state, w, w_up, token, 0, scales, N, K, BLOCK_ROWS, GROUP, gated, ROWS, THREADS, RUN)
    for start in range(THREADS * RUN, K, THREADS * RUN):
        w = load_runs(weight, first_row, N - 1, start, K, ROWS, THREADS, THREADS, RUN)
        w_up = load_runs(weight, N + first_row, 2 * N - 1, start, K, ROWS, THREADS, THREADS, RUN) if gated else w
        state = _accumulate(state, w, w_up, token, start, scales, N, K, BLOCK_ROWS, GROUP, gated, ROWS, THREADS, RUN)
    sums, up_sums, squares = state
    norm = tl.rsqrt(tl.sum(squares) / K + eps) if norm_weight is not None else 1.0
    y = tl.sum(sums, 1) * norm * row_scales
    up = tl.sum(up_sums, 1) * norm * up_scales
    tl.store(out + rows, epilogue(y, up, bias, rows, N, ACTIVATION))


def _tiling(width: int, depth: int, normed: bool, gated: bool, quantized: bool) -> tuple[int, int]:
    """Rows and warps. Deep programs keep enough loads in flight where rows are few."""
    if quantized:
        if width > 8192:
            return 4, 1
        return (8, next_power_of_2(cdiv(depth, 512))) if depth <= 4096 else (8 if normed else 2, 8)
    if gated:
        return 2, 4 if depth >= 4096 and depth % 1024 == 0 else 2
    if normed:
        return 4, 8 if width <= 512 else 4 if depth > 2048 else 2
    return 4 if width > 2048 and depth <= 8192 else 2, 8 if depth > 2048 else 4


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
    width = len(weight) // 2 if activation else len(weight)
    depth = weight.shape[1]
    update, total = pending_sum(norm)
    if out is None:
        out = x.new_empty(1, width)
    quantized = scales is not None
    rows, warps = _tiling(width, depth, norm is not None, activation is not None, quantized)
    norm_weight, eps, scale = (norm.weight, norm.eps, float(norm.scale)) if norm else (None, 0.0, 1.0)
    launch(_gemv, cdiv(width, rows))(
        values, scales, bias, x.contiguous(), update, norm_weight, total, out, eps, scale,
        N=width, K=depth, BLOCK_ROWS=block_rows, GROUP=group, ACTIVATION=activation, ROWS=rows, THREADS=32 * warps,
        RUN=16 if quantized else 8, num_warps=warps, num_stages=1, **pdl(out.device),
    )  # fmt: skip
    return out, x if total is None else total
