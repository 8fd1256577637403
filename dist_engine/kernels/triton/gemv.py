"""A linear layer for one token, in 16 bits or FP8, with the residual add and RMSNorm before it fused in."""

import triton
import triton.language as tl
from torch import Tensor

from dist_engine.kernels.ahead import launch
from dist_engine.kernels.fp8 import Matrix, unpacked
from dist_engine.kernels.norm import AddNorm
from dist_engine.kernels.triton.activation import epilogue
from dist_engine.kernels.triton.launch import await_inputs, cdiv, next_power_of_2, pdl
from dist_engine.kernels.triton.norm import pending_sum


@triton.jit
def _weights(rows, runs, K: tl.constexpr, RUN: tl.constexpr):
    """Past the end this reads the last columns again, since masking 8-bit loads takes longer than using them."""
    if K % RUN == 0:
        columns = tl.minimum(runs, K - RUN)[:, :, None] + tl.arange(0, RUN)[None, None, :]
    else:
        columns = tl.minimum(runs[:, :, None] + tl.arange(0, RUN)[None, None, :], K - 1)
    return tl.load(rows + columns, eviction_policy="evict_first")


@triton.jit
def _inputs(token, runs, K: tl.constexpr):
    """Eight columns of each run, and the sum of their squares before the norm's weight."""
    x, update, norm_weight, total, scale = token
    columns = runs[:, :, None] + tl.arange(0, 8)[None, None, :]
    value = tl.load(x + columns, columns < K, 0.0).to(tl.float32)
    if update is not None:
        value += tl.load(update + columns, columns < K, 0.0).to(tl.float32) * scale
        tl.store(total + columns, value, (columns < K) & (tl.program_id(0) == 0))
    squares = tl.sum(value * value, 2)
    if norm_weight is not None:
        value *= tl.load(norm_weight + columns, columns < K, 0.0).to(tl.float32)
    return value, squares


@triton.jit
def _dot(w, low, high):
    w = w.to(tl.float32)
    if w.shape[2] == 8:
        sums = tl.sum(w * low, 2)
    else:
        w_low, w_high = tl.split(tl.permute(tl.reshape(w, [w.shape[0], w.shape[1], 2, 8]), [0, 1, 3, 2]))
        sums = tl.sum(w_low * low, 2) + tl.sum(w_high * high, 2)
    return sums


@triton.jit
def _accumulate(
    state, w, w_up, token, runs, scales, rows,
    N: tl.constexpr, K: tl.constexpr, GROUP: tl.constexpr, GATED: tl.constexpr,
):  # fmt: skip
    sums, up_sums, squares = state
    low, more = _inputs(token, runs, K)
    high, squares = low, squares + more
    if w.shape[2] == 16:
        high, more = _inputs(token, runs + 8, K)
        squares += more
    if GROUP:
        scales += tl.minimum(runs, K - 1) // GROUP * (2 * N if GATED else N) + rows[None, :]
    sums += _dot(w, low, high) * (tl.load(scales) if GROUP else 1.0)
    if GATED:
        up_sums += _dot(w_up, low, high) * (tl.load(scales + N) if GROUP else 1.0)
    return sums, up_sums, squares


@triton.jit
def _gemv(
    weight, scales, bias, x, update, norm_weight, total, out, eps, scale,
    N: tl.constexpr, K: tl.constexpr, GROUP: tl.constexpr, ACTIVATION: tl.constexpr, ROWS: tl.constexpr,
    RUNS: tl.constexpr, RUN: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Each program normalises the token for itself. The norm's factor is a scalar, so it is applied last.

    Tiles are [runs, rows, columns of a run]. A thread takes one run of each row, which is 16 bytes of weights.
    """
    gated: tl.constexpr = ACTIVATION is not None
    rows, runs = tl.minimum(tl.program_id(0) * ROWS + tl.arange(0, ROWS), N - 1), tl.arange(0, RUNS)[:, None] * RUN
    starts, token = weight + rows[None, :, None].to(tl.int64) * K, (x, update, norm_weight, total, scale)
    # Weights depend on no earlier kernel, so the first are on their way before the input exists.
    w = _weights(starts, runs, K, RUN)
    w_up = _weights(starts + N * K, runs, K, RUN) if gated else w
    factors = tl.load(scales + rows) if scales is not None and not GROUP else 1.0
    up_factors = tl.load(scales + N + rows) if gated and scales is not None and not GROUP else 1.0
    await_inputs(PDL)
    state = tl.zeros([RUNS, ROWS], tl.float32), tl.zeros([RUNS, ROWS], tl.float32), tl.zeros([RUNS, 1], tl.float32)
    state = _accumulate(state, w, w_up, token, runs, scales, rows, N, K, GROUP, gated)
    for start in range(RUNS * RUN, K, RUNS * RUN):
        w = _weights(starts, start + runs, K, RUN)
        w_up = _weights(starts + N * K, start + runs, K, RUN) if gated else w
        state = _accumulate(state, w, w_up, token, start + runs, scales, rows, N, K, GROUP, gated)
    sums, up_sums, squares = state
    norm = tl.rsqrt(tl.sum(squares) / K + eps) if norm_weight is not None else 1.0
    y, up = tl.sum(sums, 0) * norm * factors, tl.sum(up_sums, 0) * norm * up_factors
    tl.store(out + rows, epilogue(y, up, bias, rows, N, ACTIVATION))


def _tiling(width: int, depth: int, normed: bool, gated: bool, quantized: bool) -> tuple[int, int]:
    """Rows and warps. Deep programs keep enough loads in flight where rows are few."""
    if quantized:
        if width > 8192:
            return 4, 1
        return (8, next_power_of_2(cdiv(depth, 512))) if depth <= 4096 else (4 if normed else 2, 8)
    if gated:
        return 2, 4 if depth >= 4096 and depth % 1024 == 0 else 2
    if normed:
        return 4, 8 if width <= 512 else 4 if depth > 2048 else 2
    return 4 if width > 2048 and depth <= 8192 else 2, 8 if depth > 2048 else 4


def gemv(
    x: Tensor, weight: Matrix, bias: Tensor | None, activation: str | None, norm: AddNorm | None = None
) -> tuple[Tensor, Tensor]:
    """With `norm`, `x` is its residual. Returns the result and the new residual."""
    width, depth = len(weight) // (2 if activation else 1), weight.shape[1]
    (values, scales, group), (update, total) = unpacked(weight), pending_sum(norm)
    out, quantized = x.new_empty(1, width), scales is not None
    rows, warps = _tiling(width, depth, norm is not None, activation is not None, quantized)
    norm_weight, eps, scale = (norm.weight, norm.eps, float(norm.scale)) if norm else (None, 0.0, 1.0)
    launch(_gemv, cdiv(width, rows))(
        values, scales, bias, x.contiguous(), update, norm_weight, total, out, eps, scale, width, depth, group,
        activation, rows, 32 * warps, 16 if quantized else 8, num_warps=warps, num_stages=1, **pdl(out.device),
    )  # fmt: skip
    return out, x if total is None else total
