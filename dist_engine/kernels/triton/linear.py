"""Products for small batches, where the time goes to reading the weights. Larger ones are left to cuBLAS."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dist_engine.kernels import linear
from dist_engine.kernels.ahead import launch
from dist_engine.kernels.fp8 import Fp8Tensor, Matrix, dequantized
from dist_engine.kernels.linear import Residual
from dist_engine.kernels.triton import fp8
from dist_engine.kernels.triton.elementwise import epilogue
from dist_engine.kernels.triton.launch import await_inputs, cdiv, next_power_of_2, pdl, stages

# With more tokens cuBLAS is as fast, and with fewer rows it is faster, since it also splits the depth.
_FEW_TOKENS = 32
_MANY_ROWS = 6144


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
    """Eight columns of each run, and the sum of their squares before the norm_weight."""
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
def _one_token(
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


@triton.jit(do_not_specialize=["tokens"])
def _few_tokens(
    weight, bias, x, out, tokens,
    N: tl.constexpr, K: tl.constexpr, ACTIVATION: tl.constexpr, TOKENS: tl.constexpr, ROWS: tl.constexpr,
    DEPTH: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    rows, depth = tl.minimum(tl.program_id(0) * ROWS + tl.arange(0, ROWS), N - 1), tl.arange(0, DEPTH)
    await_inputs(PDL)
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
        epilogue(sums, up_sums, bias, rows[:, None], N, ACTIVATION),
        index < tokens,
    )


def _one_token_tiling(width: int, depth: int, normed: bool, gated: bool, quantized: bool) -> tuple[int, int]:
    """Rows and warps. Deep programs keep enough loads in flight where rows are few."""
    if quantized:
        if width > 8192:
            return 4, 1
        return (8, next_power_of_2(cdiv(depth, 512))) if depth <= 4096 else (4 if normed else 2, 8)
    if gated:
        return 2, 2
    if normed:
        return 4, 8 if width <= 512 else 4 if depth > 2048 else 2
    return 4 if width > 2048 and depth <= 8192 else 2, 8 if depth > 2048 else 4


def _project_one(
    weight: Matrix, bias: Tensor | None, x: Tensor | Residual, norm_weight: Tensor | None, activation: str | None
) -> Tensor:
    source = x.total if isinstance(x, Residual) else x.contiguous()
    width, depth = len(weight) // (2 if activation else 1), weight.shape[1]
    values, scales, group = fp8.unpacked(weight)
    out, quantized = source.new_empty(1, width), scales is not None
    rows, warps = _one_token_tiling(width, depth, norm_weight is not None, activation is not None, quantized)
    update, total, eps, scale = None, None, 0.0, 1.0
    if isinstance(x, Residual):
        update, x.update, eps, scale = x.update, None, x.eps, float(x.scale)
        if update is not None:
            total = x.total = torch.empty_like(source)  # other programs still read the old one
    launch(_one_token, cdiv(width, rows))(
        values, scales, bias, source, update, norm_weight, total, out, eps, scale, width, depth, group, activation, rows,
        32 * warps, 16 if quantized else 8, num_warps=warps, num_stages=1, **pdl(out.device),
    )  # fmt: skip
    return out


def project(
    weight: Matrix,
    bias: Tensor | None,
    x: Tensor | Residual,
    norm_weight: Tensor | None = None,
    activation: str | None = None,
) -> Tensor:
    source = x.total if isinstance(x, Residual) else x
    tokens, width, depth = len(source), len(weight) // (2 if activation else 1), weight.shape[1]
    if isinstance(weight, Fp8Tensor) and not fp8.is_native(weight, source.dtype):
        weight = dequantized(weight, source.dtype)
        return linear.project.reference(
            weight, bias, x, norm_weight, activation
        )  # our kernels read their weights early
    if tokens == 1 and width and depth:
        return _project_one(weight, bias, x, norm_weight, activation)
    if isinstance(weight, Fp8Tensor):
        return fp8.multiply(weight, bias, fp8.quantize(x, norm_weight), source.dtype, activation)
    if not (depth and tokens <= _FEW_TOKENS and len(weight) >= _MANY_ROWS and weight.itemsize == 2):
        return linear.project.reference(weight, bias, x, norm_weight, activation)
    source = x.normalized(norm_weight) if isinstance(x, Residual) and norm_weight is not None else source.contiguous()
    out = source.new_empty(tokens, width)
    launch(_few_tokens, cdiv(width, 64))(
        weight, bias, source, out, tokens, width, depth, activation, _FEW_TOKENS, 64, 128,
        num_warps=4, num_stages=stages(weight.device, 4), **pdl(weight.device),
    )  # fmt: skip
    return out


def feed_forward(
    gate_up: Matrix,
    gate_up_bias: Tensor | None,
    down: Matrix,
    down_bias: Tensor | None,
    x: Tensor | Residual,
    norm_weight: Tensor | None,
    activation: str,
) -> Tensor:
    source = x.total if isinstance(x, Residual) else x
    # The library cannot apply the activation, so that joins the pass that quantizes its result.
    if len(source) > 1 and fp8.suits_cublas(gate_up, source.dtype) and fp8.suits_cublas(down, source.dtype):
        inner = fp8.quantize_product(gate_up, gate_up_bias, fp8.quantize(x, norm_weight), activation)
        return fp8.multiply(down, down_bias, inner, source.dtype)
    return project(down, down_bias, project(gate_up, gate_up_bias, x, norm_weight, activation))
