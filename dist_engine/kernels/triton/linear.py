"""Products for small batches, where the time goes to reading the weights. Larger ones are left to cuBLAS."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dist_engine.kernels import linear
from dist_engine.kernels.linear import Residual
from dist_engine.kernels.triton.elementwise import activate
from dist_engine.kernels.triton.launch import await_inputs, early


@triton.jit
def _finish(y, up, bias, rows, N: tl.constexpr, ACTIVATION: tl.constexpr):
    if bias is not None:
        y += tl.load(bias + rows).to(tl.float32)
    if ACTIVATION is not None:
        if bias is not None:
            up += tl.load(bias + N + rows).to(tl.float32)
        y = activate(y, ACTIVATION) * up
    return y


@triton.jit
def _one_token(
    weight, bias, x, update, gain, total, out, eps, scale,
    N: tl.constexpr, K: tl.constexpr, ACTIVATION: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr,
    EARLY: tl.constexpr,
):  # fmt: skip
    """Each program normalises the token for itself. The norm's factor is a scalar, so it is applied last."""
    rows, depth = tl.minimum(tl.program_id(0) * ROWS + tl.arange(0, ROWS), N - 1), tl.arange(0, DEPTH)
    tile = weight + rows[:, None].to(tl.int64) * K + depth[None, :]
    # Weights depend on no earlier kernel, so the first are on their way before the input exists.
    w = tl.load(tile, depth[None, :] < K, 0.0, eviction_policy="evict_first")
    w_up = tl.load(tile + N * K, depth[None, :] < K, 0.0, eviction_policy="evict_first") if ACTIVATION is not None else w
    await_inputs(EARLY)
    sums, up_sums = tl.zeros([ROWS, DEPTH], tl.float32), tl.zeros([ROWS, DEPTH], tl.float32)
    squares = tl.zeros([1, DEPTH], tl.float32)
    for start in range(0, K, DEPTH):
        columns = start + depth[None, :]
        inside, ahead = columns < K, columns + DEPTH < K
        value = tl.load(x + columns, inside, 0.0)
        if update is not None:
            value = (value.to(tl.float32) + tl.load(update + columns, inside, 0.0).to(tl.float32) * scale).to(value.dtype)
            tl.store(total + columns, value, inside & (tl.program_id(0) == 0))
        value = value.to(tl.float32)
        if gain is not None:
            squares += value * value
            value *= tl.load(gain + columns, inside, 0.0).to(tl.float32)
        sums += w.to(tl.float32) * value
        w = tl.load(tile + start + DEPTH, ahead, 0.0, eviction_policy="evict_first")
        if ACTIVATION is not None:
            up_sums += w_up.to(tl.float32) * value
            w_up = tl.load(tile + N * K + start + DEPTH, ahead, 0.0, eviction_policy="evict_first")
    factor = tl.rsqrt(tl.sum(squares) / K + eps) if gain is not None else 1.0
    tl.store(out + rows, _finish(tl.sum(sums, 1) * factor, tl.sum(up_sums, 1) * factor, bias, rows, N, ACTIVATION))


@triton.jit(do_not_specialize=["tokens"])
def _few_tokens(
    weight, bias, x, out, tokens,
    N: tl.constexpr, K: tl.constexpr, ACTIVATION: tl.constexpr, TOKENS: tl.constexpr, ROWS: tl.constexpr,
    DEPTH: tl.constexpr, AHEAD: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    rows, depth = tl.minimum(tl.program_id(0) * ROWS + tl.arange(0, ROWS), N - 1), tl.arange(0, DEPTH)
    if EARLY and AHEAD and K % 8 == 0:
        size: tl.constexpr = min(AHEAD, K) * 2
        for half in tl.static_range(1 if ACTIVATION is None else 2):
            tl.inline_asm_elementwise(
                "{ .reg .pred p; setp.ne.s32 p, $3, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; mov.u32 $0, 0; }",
                "=r,l,r,r",
                [
                    weight + (half * N + tl.minimum(tl.program_id(0) * ROWS + tl.arange(0, 128), N - 1)).to(tl.int64) * K,
                    tl.full([128], size, tl.int32),
                    (tl.arange(0, 128) < ROWS).to(tl.int32),
                ],
                tl.int32, False, 1,
            )  # fmt: skip
    await_inputs(EARLY)
    index = tl.arange(0, TOKENS)[None, :]
    tile, inputs = weight + rows[:, None].to(tl.int64) * K + depth[None, :], x + index * K + depth[:, None]
    sums, up_sums = tl.zeros([ROWS, TOKENS], tl.float32), tl.zeros([ROWS, TOKENS], tl.float32)
    for start in range(0, K, DEPTH):
        inside = (start + depth < K) | (K % DEPTH == 0)
        value = tl.load(inputs + start, inside[:, None] & (index < tokens), 0.0)
        sums = tl.dot(tl.load(tile + start, inside[None, :], 0.0), value, sums)
        if ACTIVATION is not None:
            up_sums = tl.dot(tl.load(tile + N * K + start, inside[None, :], 0.0), value, up_sums)
    tl.store(out + index * N + rows[:, None], _finish(sums, up_sums, bias, rows[:, None], N, ACTIVATION), index < tokens)


def one_token_tiling(width: int, depth: int, gated: bool) -> tuple[int, int, int]:
    """Rows, depth and warps."""
    return 2 if gated else 4, 1024 if depth % 1024 == 0 else 512, 4


def few_tokens_tiling(tokens: int, width: int, depth: int, gated: bool) -> tuple[int, int, int, int, int] | None:
    """Rows, depth, columns to prefetch, warps and stages, or None where cuBLAS is faster."""
    return None


def project(
    weight: Tensor, bias: Tensor | None, x: Tensor | Residual, gain: Tensor | None = None, activation: str | None = None
) -> Tensor:
    source, gated = x.total if isinstance(x, Residual) else x, activation is not None
    tokens, width, depth = len(source), len(weight) // (1 + gated), weight.shape[1]
    small = weight.numel() and source.is_contiguous()
    if small and tokens == 1:
        out, (rows, step, warps) = source.new_empty(1, width), one_token_tiling(width, depth, gated)
        update, total, eps, scale = None, None, 0.0, 1.0
        if isinstance(x, Residual):
            update, x.update, eps, scale = x.update, None, x.eps, float(x.scale)
            if update is not None:
                total = x.total = torch.empty_like(source)  # other programs still read the old one
        _one_token[(triton.cdiv(width, rows),)](
            weight, bias, source, update, gain, total, out, eps, scale, width, depth, activation, rows, step,
            num_warps=warps, num_stages=1, **early(weight.device),
        )  # fmt: skip
        return out
    tiling = few_tokens_tiling(tokens, width, depth, gated) if small and weight.itemsize == 2 else None
    if tiling is None:
        return linear.project.twin(weight, bias, x, gain, activation)
    source = x.normalized(gain) if isinstance(x, Residual) and gain is not None else source
    out, (rows, step, ahead, warps, stages) = source.new_empty(tokens, width), tiling
    _few_tokens[(triton.cdiv(width, rows),)](
        weight, bias, source, out, tokens, width, depth, activation, max(triton.next_power_of_2(tokens), 16), rows, step,
        ahead, num_warps=warps, num_stages=stages, **early(weight.device),
    )  # fmt: skip
    return out
