"""GEMMs in FP8. The inputs are scaled token by token as they come, so no token affects another."""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from dist_engine.kernels.ahead import launch
from dist_engine.kernels.fp8 import FP8, LARGEST, SMALLEST_SCALE, WEIGHT_ONLY_TOKENS, Fp8Tensor, has_fp8_gemm, unpacked
from dist_engine.kernels.norm import AddNorm
from dist_engine.kernels.triton import weight_only
from dist_engine.kernels.triton.activation import apply_gate, epilogue
from dist_engine.kernels.triton.gemv import gemv
from dist_engine.kernels.triton.launch import await_inputs, cdiv, next_power_of_2, pdl, stages
from dist_engine.kernels.triton.norm import pending_sum

_LARGEST, _SMALLEST_SCALE = tl.constexpr(LARGEST), tl.constexpr(SMALLEST_SCALE)
# Up to here the time goes to reading the weights.
_FEW_TOKENS = 64
# Up to here cuBLAS is up to twice as fast without scales as with them, which pays for a pass that applies them.
_RESCALED_TOKENS = 512


def is_native(matrix: Fp8Tensor, dtype: torch.dtype) -> bool:
    """Whether the kernels take it. The tensor cores sum 32 columns at a time, which must share their scale."""
    return _takes(matrix.values.device, dtype) and (len(matrix.scales) == 1 or matrix.group % 32 == 0)


@cache
def _takes(device: torch.device, dtype: torch.dtype) -> bool:
    return has_fp8_gemm(device, dtype) or (device.type == "cpu" and dtype.itemsize == 2)  # the interpreter


def depth_within(group: int, wanted: int) -> int:
    return min(wanted, group & -group) if group else wanted


@triton.jit
def _quantize(
    x, update, norm_weight, total, values, scales, eps, scale,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    await_inputs(PDL)
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside = columns < WIDTH
    row = tl.load(x + token * WIDTH + columns, inside, 0.0).to(tl.float32)
    if update is not None:
        row += tl.load(update + token * WIDTH + columns, inside, 0.0).to(tl.float32) * scale
        tl.store(total + token * WIDTH + columns, row, inside)
    if norm_weight is not None:
        row *= tl.rsqrt(tl.sum(row * row) / WIDTH + eps) * tl.load(norm_weight + columns, inside, 0.0).to(tl.float32)
    factor = tl.maximum(tl.max(tl.abs(row)) / _LARGEST, _SMALLEST_SCALE)
    tl.store(values + token * WIDTH + columns, (row * (1 / factor)).to(tl.float8e4nv), inside)
    tl.store(scales + token, factor)


def quantize(x: Tensor, norm: AddNorm | None = None) -> tuple[Fp8Tensor, Tensor]:
    """`Fp8Tensor.of`. With `norm`, `x` is its residual, and the new residual is returned too."""
    (tokens, width), (update, total) = x.shape, pending_sum(norm)
    norm_weight, eps, scale = (norm.weight, norm.eps, float(norm.scale)) if norm else (None, 0.0, 1.0)
    values, scales = x.new_empty(tokens, width, dtype=FP8), x.new_empty(1, tokens, dtype=torch.float32)
    block = next_power_of_2(width)
    launch(_quantize, tokens)(
        x.contiguous(), update, norm_weight, total, values, scales, eps, scale, width, block,
        num_warps=min(max(block // 512, 1), 32), **pdl(x.device),
    )  # fmt: skip
    return Fp8Tensor(values, scales, width), x if total is None else total


@triton.jit
def scaled_dot(left, right, total, scales, start, ALL_ROWS: tl.constexpr, GROUP: tl.constexpr):
    """One step of a GEMM's depth. `scales` points at the first group's, for each column of `right`."""
    if right.dtype != left.dtype:
        right = right.to(left.dtype)
    if GROUP:
        total += tl.dot(left, right) * tl.load(scales + start // GROUP * ALL_ROWS)[None, :]
    elif left.dtype == tl.float8e4nv:
        total = tl.dot(left, right, total, max_num_imprecise_acc=left.shape[1])  # FP8's own sums keep only 14 bits
    else:
        total = tl.dot(left, right, total, input_precision="ieee")
    return total


@triton.jit(do_not_specialize=["tokens"])
def _gemm(
    weight, scales, bias, x, x_scales, out, tokens,
    N: tl.constexpr, K: tl.constexpr, GROUP: tl.constexpr, ACTIVATION: tl.constexpr,
    TOKENS: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    all_rows: tl.constexpr = N if ACTIVATION is None else 2 * N
    # Neighbouring programs share a tile of the weight, across a band of up to 16 tiles of tokens.
    band, place = tl.program_id(0) // (16 * tl.cdiv(N, ROWS)), tl.program_id(0) % (16 * tl.cdiv(N, ROWS))
    height = tl.minimum(tl.cdiv(tokens, TOKENS) - 16 * band, 16)
    index = ((16 * band + place % height) * TOKENS + tl.arange(0, TOKENS)).to(tl.int64)
    rows, depth = place // height * ROWS + tl.arange(0, ROWS), tl.arange(0, DEPTH)
    own, real = rows % N, index < tokens
    tile, inputs = weight + own[None, :].to(tl.int64) * K + depth[:, None], x + index[:, None] * K + depth[None, :]
    await_inputs(PDL)
    total, up = tl.zeros([TOKENS, ROWS], tl.float32), tl.zeros([TOKENS, ROWS], tl.float32)
    for start in range(0, K, DEPTH):
        inside = (start + depth < K) | (K % DEPTH == 0)
        left = tl.load(inputs + start, real[:, None] & inside[None, :], 0.0)
        total = scaled_dot(
            left, tl.load(tile + start, inside[:, None], 0.0), total, scales + own, start, all_rows, GROUP
        )
        if ACTIVATION is not None:
            right = tl.load(tile + N * K + start, inside[:, None], 0.0)
            up = scaled_dot(left, right, up, scales + N + own, start, all_rows, GROUP)
    if not GROUP:
        total *= tl.load(scales + own)[None, :]
        if ACTIVATION is not None:
            up *= tl.load(scales + N + own)[None, :]
    factors = tl.load(x_scales + index, real, 0.0)[:, None]
    y = epilogue(total * factors, up * factors, bias, own[None, :], N, ACTIVATION)
    tl.store(out + index[:, None] * N + rows[None, :], y, real[:, None] & (rows < N)[None, :])


@triton.jit
def _rescaled(raw, token, factor, scales, bias, columns, N: tl.constexpr, HEIGHT: tl.constexpr):
    y = tl.load(raw + token * HEIGHT + columns, columns < N, 0.0).to(tl.float32)
    if scales is not None:
        y *= factor * tl.load(scales + columns, columns < N, 0.0)
    if bias is not None:
        y += tl.load(bias + columns, columns < N, 0.0).to(tl.float32)
    return y


@triton.jit
def _rescale(raw, x_scales, scales, bias, out, N: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr):
    await_inputs(PDL)
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    y = _rescaled(raw, token, tl.load(x_scales + token), scales, bias, columns, N, N)
    tl.store(out + token * N + columns, y, columns < N)


@triton.jit
def _gated(raw, token, factor, scales, bias, columns, N: tl.constexpr, ACTIVATION: tl.constexpr):
    gate = _rescaled(raw, token, factor, scales, bias, columns, N, 2 * N)
    up_scales, up_bias = None if scales is None else scales + N, None if bias is None else bias + N
    return apply_gate(gate, _rescaled(raw + N, token, factor, up_scales, up_bias, columns, N, 2 * N), ACTIVATION)


@triton.jit
def _quantize_gated(
    raw, x_scales, scales, bias, values, factors,
    N: tl.constexpr, ACTIVATION: tl.constexpr, MAIN: tl.constexpr, REST: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A row stays in registers, as two powers of two, since one would leave up to half of them empty."""
    await_inputs(PDL)
    token, first, second = tl.program_id(0).to(tl.int64), tl.arange(0, MAIN), MAIN + tl.arange(0, REST)
    factor = tl.load(x_scales + token)
    main = _gated(raw, token, factor, scales, bias, first, N, ACTIVATION)
    rest = _gated(raw, token, factor, scales, bias, second, N, ACTIVATION)
    factor = tl.maximum(tl.maximum(tl.max(tl.abs(main)), tl.max(tl.abs(rest))) / _LARGEST, _SMALLEST_SCALE)
    tl.store(values + token * N + first, (main * (1 / factor)).to(tl.float8e4nv))
    tl.store(values + token * N + second, (rest * (1 / factor)).to(tl.float8e4nv), second < N)
    tl.store(factors + token, factor)


def _suits_cublas(weight: Fp8Tensor, dtype: torch.dtype) -> bool:
    """cuBLAS is faster than our GEMM, but takes only one scale for a row."""
    return len(weight.scales) == 1 and is_native(weight, dtype) and not (weight.shape[0] % 16 or weight.shape[1] % 16)


@cache
def _one(device: torch.device) -> Tensor:
    return torch.ones((), device=device)


def _cublas_gemm(weight: Fp8Tensor, x: Fp8Tensor, scaled: bool, bias: Tensor | None = None) -> Tensor:
    """In bfloat16, whose range holds the sums of unscaled values too."""
    scales = (x.scales.view(-1, 1), weight.scales) if scaled else (_one(x.values.device),) * 2
    return torch._scaled_mm(x.values, weight.values.T, *scales, bias, out_dtype=torch.bfloat16, use_fast_accum=True)


def _gated_in_fp8(weight: Fp8Tensor, bias: Tensor | None, x: Fp8Tensor, activation: str) -> Fp8Tensor:
    """The gated activation of a GEMM, in FP8."""
    tokens, width, scaled = len(x), len(weight) // 2, len(x) > _RESCALED_TOKENS
    raw, main = _cublas_gemm(weight, x, scaled), 1 << width.bit_length() - 1
    out = Fp8Tensor(x.values.new_empty(tokens, width), torch.empty_like(x.scales), width)
    launch(_quantize_gated, tokens)(
        raw, x.scales, None if scaled else weight.scales, bias, out.values, out.scales, width, activation, main,
        next_power_of_2(max(width - main, 16)), num_warps=min(max(main // 512, 1), 16 if scaled else 32),
        **pdl(raw.device),
    )  # fmt: skip
    return out


def _tiling(tokens: int, width: int, gated: bool) -> tuple[int, int, int, int, int]:
    """Tokens, rows, depth, warps and stages."""
    if tokens <= _FEW_TOKENS:
        return (64, 64, 256, 4, 4) if width * (1 + gated) > 4096 else (64, 32, 256, 4, 6)
    return 128, 64 if gated else 128, 128, 8, 4


def _multiply(
    weight: Fp8Tensor, bias: Tensor | None, x: Fp8Tensor, dtype: torch.dtype, activation: str | None = None
) -> Tensor:
    tokens, width, depth = len(x), len(weight) // (2 if activation else 1), weight.shape[1]
    by_cublas = activation is None and _suits_cublas(weight, dtype)
    if by_cublas and tokens > _RESCALED_TOKENS and dtype == torch.bfloat16:
        return _cublas_gemm(weight, x, scaled=True, bias=bias)
    out, (values, row_scales, group) = x.values.new_empty(tokens, width, dtype=dtype), unpacked(weight)
    if by_cublas:
        raw, grid = _cublas_gemm(weight, x, scaled=False), (tokens, cdiv(width, 1024))
        launch(_rescale, *grid)(raw, x.scales, row_scales, bias, out, width, 1024, **pdl(out.device))
        return out
    height, rows, step, warps, deep = _tiling(tokens, width, activation is not None)
    launch(_gemm, cdiv(tokens, height) * cdiv(width, rows))(
        values, row_scales, bias, x.values, x.scales, out, tokens, width, depth, group, activation,
        height, rows, depth_within(group, step), num_warps=warps, num_stages=stages(out.device, deep),
        **pdl(out.device),
    )  # fmt: skip
    return out


def _linear(
    x: Tensor, weight: Fp8Tensor, bias: Tensor | None, activation: str | None, norm: AddNorm | None
) -> tuple[Tensor, Tensor]:
    native = is_native(weight, x.dtype)
    if native and len(x) == 1:
        return gemv(x, weight, bias, activation, norm)
    if not native or (len(x) <= WEIGHT_ONLY_TOKENS and weight_only.suits(weight)):
        if norm:
            return weight_only.norm_linear(norm, weight, bias, activation)
        return weight_only.linear(x, weight, bias, activation), x
    quantized, residual = quantize(x, norm)
    return _multiply(weight, bias, quantized, x.dtype, activation), residual


def _mlp(
    x: Tensor,
    gate_up: Fp8Tensor,
    gate_up_bias: Tensor | None,
    down: Fp8Tensor,
    down_bias: Tensor | None,
    activation: str,
    norm: AddNorm | None,
) -> tuple[Tensor, Tensor]:
    # cuBLAS cannot apply the activation, so that joins the pass that quantizes its result.
    if len(x) > WEIGHT_ONLY_TOKENS and _suits_cublas(gate_up, x.dtype) and _suits_cublas(down, x.dtype):
        quantized, residual = quantize(x, norm)
        return _multiply(
            down, down_bias, _gated_in_fp8(gate_up, gate_up_bias, quantized, activation), x.dtype
        ), residual
    inner, residual = _linear(x, gate_up, gate_up_bias, activation, norm)
    return linear(inner, down, down_bias), residual


def linear(x: Tensor, weight: Fp8Tensor, bias: Tensor | None = None, activation: str | None = None) -> Tensor:
    return _linear(x, weight, bias, activation, None)[0]


def norm_linear(
    norm: AddNorm, weight: Fp8Tensor, bias: Tensor | None = None, activation: str | None = None
) -> tuple[Tensor, Tensor]:
    return _linear(norm.residual, weight, bias, activation, norm)


def mlp(
    x: Tensor,
    gate_up: Fp8Tensor,
    gate_up_bias: Tensor | None,
    down: Fp8Tensor,
    down_bias: Tensor | None,
    activation: str,
) -> Tensor:
    return _mlp(x, gate_up, gate_up_bias, down, down_bias, activation, None)[0]


def norm_mlp(
    norm: AddNorm,
    gate_up: Fp8Tensor,
    gate_up_bias: Tensor | None,
    down: Fp8Tensor,
    down_bias: Tensor | None,
    activation: str,
) -> tuple[Tensor, Tensor]:
    return _mlp(norm.residual, gate_up, gate_up_bias, down, down_bias, activation, norm)
