"""Products for small batches, where the time goes to reading the weights. Larger ones are left to cuBLAS."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dist_engine.kernels import linear
from dist_engine.kernels.linear import Residual
from dist_engine.kernels.triton.elementwise import activate
from dist_engine.kernels.triton.launch import await_inputs, early, stages

# With more tokens cuBLAS is as fast, and with fewer rows it is faster, since it also splits the depth.
_FEW_TOKENS = 32
_MANY_ROWS = 6144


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
    w_up = (
        tl.load(tile + N * K, depth[None, :] < K, 0.0, eviction_policy="evict_first") if ACTIVATION is not None else w
    )
    await_inputs(EARLY)
    sums, up_sums = tl.zeros([ROWS, DEPTH], tl.float32), tl.zeros([ROWS, DEPTH], tl.float32)
    squares = tl.zeros([1, DEPTH], tl.float32)
    for start in range(0, K, DEPTH):
        columns = start + depth[None, :]
        inside, ahead = columns < K, columns + DEPTH < K
        value = tl.load(x + columns, inside, 0.0)
        if update is not None:
            value = (value.to(tl.float32) + tl.load(update + columns, inside, 0.0).to(tl.float32) * scale).to(
                value.dtype
            )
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
    DEPTH: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    rows, depth = tl.minimum(tl.program_id(0) * ROWS + tl.arange(0, ROWS), N - 1), tl.arange(0, DEPTH)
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
    tl.store(
        out + index * N + rows[:, None], _finish(sums, up_sums, bias, rows[:, None], N, ACTIVATION), index < tokens
    )


def _one_token_tiling(width: int, depth: int, normed: bool) -> tuple[int, int, int]:
    """Rows, depth and warps. Wide programs keep enough loads in flight for few rows, but make a norm dearer."""
    if normed or width > 8192 or depth < 2048:
        return 4 if depth <= 2048 else 2, 512, 2
    return 2, 2048, 8


def project(
    weight: Tensor, bias: Tensor | None, x: Tensor | Residual, gain: Tensor | None = None, activation: str | None = None
) -> Tensor:
    source, gated = x.total if isinstance(x, Residual) else x, activation is not None
    tokens, width, depth = len(source), len(weight) // (1 + gated), weight.shape[1]
    small = weight.numel() and source.is_contiguous()
    if small and tokens == 1:
        out, (rows, step, warps) = source.new_empty(1, width), _one_token_tiling(width, depth, gain is not None)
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
    if not (small and tokens <= _FEW_TOKENS and len(weight) >= _MANY_ROWS and weight.itemsize == 2):
        return linear.project.twin(weight, bias, x, gain, activation)
    source = x.normalized(gain) if isinstance(x, Residual) and gain is not None else source
    out = source.new_empty(tokens, width)
    _few_tokens[(triton.cdiv(width, 64),)](
        weight, bias, source, out, tokens, width, depth, activation, _FEW_TOKENS, 64, 128,
        num_warps=4, num_stages=stages(weight.device, 4), **early(weight.device),
    )  # fmt: skip
    return out
