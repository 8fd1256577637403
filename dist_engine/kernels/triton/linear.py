"""Products for small batches, where the time goes to reading the weights. Larger ones are left to cuBLAS."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dist_engine.kernels import linear
from dist_engine.kernels.fp8 import Matrix, Scaled, dequantized
from dist_engine.kernels.linear import Residual
from dist_engine.kernels.triton import fp8
from dist_engine.kernels.triton.elementwise import finish_product
from dist_engine.kernels.triton.launch import await_inputs, cdiv, early, stages

# With more tokens cuBLAS is as fast, and with fewer rows it is faster, since it also splits the depth.
_FEW_TOKENS = 32
_MANY_ROWS = 6144


@triton.jit
def _weights(places, inside):
    return tl.load(places, inside, 0.0, eviction_policy="evict_first")


@triton.jit
def _one_token(
    weight, scales, bias, x, update, gain, total, out, eps, scale,
    N: tl.constexpr, K: tl.constexpr, GROUP: tl.constexpr, ACTIVATION: tl.constexpr, ROWS: tl.constexpr,
    DEPTH: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """Each program normalises the token for itself. The norm's factor is a scalar, so it is applied last."""
    rows = tl.minimum(tl.program_id(0) * ROWS + tl.arange(0, ROWS), N - 1)
    # [runs, rows, 8]: a thread takes 8 columns of weights and inputs alike, whatever their types.
    runs = tl.arange(0, DEPTH // 8)[:, None] * 8
    depth = runs[:, :, None] + tl.arange(0, 8)[None, None, :]
    tile = weight + rows[None, :, None].to(tl.int64) * K + depth
    # Weights depend on no earlier kernel, so the first are on their way before the input exists.
    w = _weights(tile, depth < K)
    w_up = w if ACTIVATION is None else _weights(tile + N * K, depth < K)
    await_inputs(EARLY)
    sums, up_sums = tl.zeros([DEPTH // 8, ROWS], tl.float32), tl.zeros([DEPTH // 8, ROWS], tl.float32)
    squares = tl.zeros([DEPTH // 8, 1], tl.float32)
    for start in range(0, K, DEPTH):
        columns = start + depth
        inside, ahead = columns < K, columns + DEPTH < K
        value = tl.load(x + columns, inside, 0.0).to(tl.float32)
        if update is not None:
            value += tl.load(update + columns, inside, 0.0).to(tl.float32) * scale
            tl.store(total + columns, value, inside & (tl.program_id(0) == 0))
        if gain is not None:
            squares += tl.sum(value * value, 2)
            value *= tl.load(gain + columns, inside, 0.0).to(tl.float32)
        if GROUP:
            own = (
                scales + tl.minimum(start + runs, K - 1) // GROUP * (N if ACTIVATION is None else 2 * N) + rows[None, :]
            )
        sums += tl.sum(w.to(tl.float32) * value, 2) * (tl.load(own) if GROUP else 1.0)
        w = _weights(tile + start + DEPTH, ahead)
        if ACTIVATION is not None:
            up_sums += tl.sum(w_up.to(tl.float32) * value, 2) * (tl.load(own + N) if GROUP else 1.0)
            w_up = _weights(tile + N * K + start + DEPTH, ahead)
    factor = tl.rsqrt(tl.sum(squares) / K + eps) if gain is not None else 1.0
    y, up = tl.sum(sums, 0) * factor, tl.sum(up_sums, 0) * factor
    if scales is not None and not GROUP:
        y *= tl.load(scales + rows)
        if ACTIVATION is not None:
            up *= tl.load(scales + N + rows)
    tl.store(out + rows, finish_product(y, up, bias, rows, N, ACTIVATION))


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
        out + index * N + rows[:, None],
        finish_product(sums, up_sums, bias, rows[:, None], N, ACTIVATION),
        index < tokens,
    )


def _one_token_tiling(width: int, depth: int, normed: bool, quantized: bool) -> tuple[int, int]:
    """Rows and depth, of which a warp takes 256. Deep programs keep enough loads in flight where rows are few."""
    if quantized:
        return 4, 512 if width > 8192 or depth <= 2048 else 4096 if depth <= 4096 else 2048
    if normed or depth < 2048:
        return 2 if depth > 2048 and width > 8192 else 4, 1024
    return 2, 1024 if width > 2048 else 2048


def _project_one(
    weight: Matrix, bias: Tensor | None, x: Tensor | Residual, gain: Tensor | None, activation: str | None
) -> Tensor:
    source = x.total if isinstance(x, Residual) else x.contiguous()
    width, depth = len(weight) // (2 if activation else 1), weight.shape[1]
    values, scales, group = fp8.unpacked(weight)
    out, (rows, step) = (
        source.new_empty(1, width),
        _one_token_tiling(width, depth, gain is not None, scales is not None),
    )
    update, total, eps, scale = None, None, 0.0, 1.0
    if isinstance(x, Residual):
        update, x.update, eps, scale = x.update, None, x.eps, float(x.scale)
        if update is not None:
            total = x.total = torch.empty_like(source)  # other programs still read the old one
    _one_token[(cdiv(width, rows),)](
        values, scales, bias, source, update, gain, total, out, eps, scale, width, depth, group, activation, rows, step,
        num_warps=step // 256, num_stages=1, **early(out.device),
    )  # fmt: skip
    return out


def project(
    weight: Matrix, bias: Tensor | None, x: Tensor | Residual, gain: Tensor | None = None, activation: str | None = None
) -> Tensor:
    source = x.total if isinstance(x, Residual) else x
    tokens, width, depth = len(source), len(weight) // (2 if activation else 1), weight.shape[1]
    if isinstance(weight, Scaled) and not fp8.is_native(weight, source.dtype):
        weight = dequantized(weight, source.dtype)
        return linear.project.twin(weight, bias, x, gain, activation)  # our kernels read their weights early
    if tokens == 1 and width and depth:
        return _project_one(weight, bias, x, gain, activation)
    if isinstance(weight, Scaled):
        return fp8.multiply(weight, bias, fp8.quantize(x, gain), source.dtype, activation)
    if not (depth and tokens <= _FEW_TOKENS and len(weight) >= _MANY_ROWS and weight.itemsize == 2):
        return linear.project.twin(weight, bias, x, gain, activation)
    source = x.normalized(gain) if isinstance(x, Residual) and gain is not None else source.contiguous()
    out = source.new_empty(tokens, width)
    _few_tokens[(cdiv(width, 64),)](
        weight, bias, source, out, tokens, width, depth, activation, _FEW_TOKENS, 64, 128,
        num_warps=4, num_stages=stages(weight.device, 4), **early(weight.device),
    )  # fmt: skip
    return out


def feed_forward(
    gate_up: Matrix,
    gate_up_bias: Tensor | None,
    down: Matrix,
    down_bias: Tensor | None,
    x: Tensor | Residual,
    gain: Tensor | None,
    activation: str,
) -> Tensor:
    source = x.total if isinstance(x, Residual) else x
    # The library cannot apply the activation, so that joins the pass that quantizes its result.
    if len(source) > 1 and fp8.suits_library(gate_up, source.dtype) and fp8.suits_library(down, source.dtype):
        inner = fp8.quantize_product(gate_up, gate_up_bias, fp8.quantize(x, gain), activation)
        return fp8.multiply(down, down_bias, inner, source.dtype)
    return project(down, down_bias, project(gate_up, gate_up_bias, x, gain, activation))
