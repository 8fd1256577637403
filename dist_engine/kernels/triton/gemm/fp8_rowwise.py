"""FP8 GEMMs by cuBLAS, for weights with one scale for a row and inputs with one for a token."""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from dist_engine.kernels.fp8 import Fp8Activations, Fp8Tensor
from dist_engine.kernels.precompile import launch
from dist_engine.kernels.triton.activation import apply_gate
from dist_engine.kernels.triton.gemm.quantize import scale_for
from dist_engine.kernels.triton.launch import await_inputs, cdiv, next_power_of_2, pdl

# Up to here cuBLAS is up to twice as fast without scales as with them, which pays for a pass that applies them.
_RESCALED_TOKENS = 512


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
    factor = scale_for(tl.maximum(tl.max(tl.abs(main)), tl.max(tl.abs(rest))))
    tl.store(values + token * N + first, (main * (1 / factor)).to(tl.float8e4nv))
    tl.store(values + token * N + second, (rest * (1 / factor)).to(tl.float8e4nv), second < N)
    tl.store(factors + token, factor)


def suits(weight: Fp8Tensor) -> bool:
    return not weight.group and len(weight.shape) == 2 and all(size % 16 == 0 for size in weight.shape)


@cache
def _one(device: torch.device) -> Tensor:
    return torch.ones((), device=device)


def _cublas_gemm(x: Fp8Activations, weight: Fp8Tensor, scaled: bool, bias: Tensor | None = None) -> Tensor:
    """In bfloat16, whose range holds the sums of unscaled values too."""
    scales = (x.scales, weight.scales.view(1, -1)) if scaled else (_one(x.values.device),) * 2
    return torch._scaled_mm(x.values, weight.values.T, *scales, bias, out_dtype=torch.bfloat16, use_fast_accum=True)


def linear(x: Fp8Activations, weight: Fp8Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    tokens, width = len(x.values), len(weight)
    if tokens > _RESCALED_TOKENS and dtype == torch.bfloat16:
        return _cublas_gemm(x, weight, scaled=True, bias=bias)
    raw = _cublas_gemm(x, weight, scaled=False)
    out = raw.new_empty(tokens, width, dtype=dtype)
    launch(_rescale, tokens, cdiv(width, 1024))(raw, x.scales, weight.scales, bias, out, width, 1024, **pdl(out.device))
    return out


def gated_linear(
    x: Fp8Activations, weight: Fp8Tensor, bias: Tensor | None, activation: str, out: Fp8Activations
) -> None:
    """Fill `out` with the gated activation of a GEMM."""
    tokens, width = out.values.shape
    scaled = tokens > _RESCALED_TOKENS
    raw = _cublas_gemm(x, weight, scaled)
    main = 1 << width.bit_length() - 1
    launch(_quantize_gated, tokens)(
        raw, x.scales, None if scaled else weight.scales, bias, out.values, out.scales, width, activation, main,
        next_power_of_2(max(width - main, 16)), num_warps=min(max(main // 512, 1), 16 if scaled else 32),
        **pdl(raw.device),
    )  # fmt: skip
