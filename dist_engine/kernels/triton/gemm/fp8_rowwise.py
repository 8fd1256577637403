"""FP8 GEMMs by cuBLAS, for weights with one scale for each row and inputs with one for each token."""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from dist_engine.kernels.fp8 import Fp8Activations, Fp8Tensor
from dist_engine.kernels.precompile import launch
from dist_engine.kernels.triton.activation import apply_gate
from dist_engine.kernels.triton.gemm.quantize import scale_for
from dist_engine.kernels.triton.launch import await_inputs, cdiv, next_power_of_2, pdl, previous_power_of_2

# Up to here cuBLAS is up to twice as fast without scales as with them, which pays for a pass that applies them.
_MAX_UNSCALED_TOKENS = 512
_BLOCK = 1024


@triton.jit
def _load_scaled(products, token, token_scale, weight_scales, bias, columns, N: tl.constexpr, STRIDE: tl.constexpr):
    """Load some of a token's products, and apply the scales and the bias. None stands for what cuBLAS has applied."""
    y = tl.load(products + token * STRIDE + columns, columns < N, 0.0).to(tl.float32)
    if weight_scales is not None:
        y *= token_scale * tl.load(weight_scales + columns, columns < N, 0.0)
    if bias is not None:
        y += tl.load(bias + columns, columns < N, 0.0).to(tl.float32)
    return y


@triton.jit
def _rescale(products, x_scales, weight_scales, bias, out, N: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr):
    await_inputs(PDL)
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    y = _load_scaled(products, token, tl.load(x_scales + token), weight_scales, bias, columns, N, STRIDE=N)
    tl.store(out + token * N + columns, y, columns < N)


@triton.jit
def _load_gated(products, token, token_scale, weight_scales, bias, columns, N: tl.constexpr, ACTIVATION: tl.constexpr):
    """Return some columns of the gated activation of `products` [tokens, 2 * N]."""
    gate = _load_scaled(products, token, token_scale, weight_scales, bias, columns, N, STRIDE=2 * N)
    up_scales = None if weight_scales is None else weight_scales + N
    up_bias = None if bias is None else bias + N
    up = _load_scaled(products + N, token, token_scale, up_scales, up_bias, columns, N, STRIDE=2 * N)
    return apply_gate(gate, up, ACTIVATION)


@triton.jit
def _quantize_gated(
    products, x_scales, weight_scales, bias, out, out_scales,
    N: tl.constexpr, ACTIVATION: tl.constexpr, MAIN: tl.constexpr, REST: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program rounds one token's gated activation to FP8.

    The token stays in registers, as MAIN and REST columns. A single power of two would leave up to half of them empty.
    """
    await_inputs(PDL)
    token = tl.program_id(0).to(tl.int64)
    main_columns = tl.arange(0, MAIN)
    rest_columns = MAIN + tl.arange(0, REST)
    token_scale = tl.load(x_scales + token)
    main = _load_gated(products, token, token_scale, weight_scales, bias, main_columns, N, ACTIVATION)
    rest = _load_gated(products, token, token_scale, weight_scales, bias, rest_columns, N, ACTIVATION)
    out_scale = scale_for(tl.maximum(tl.max(tl.abs(main)), tl.max(tl.abs(rest))))
    tl.store(out + token * N + main_columns, (main * (1 / out_scale)).to(tl.float8e4nv))
    tl.store(out + token * N + rest_columns, (rest * (1 / out_scale)).to(tl.float8e4nv), rest_columns < N)
    tl.store(out_scales + token, out_scale)


def suits(weight: Fp8Tensor) -> bool:
    return not weight.group and len(weight.shape) == 2 and all(size % 16 == 0 for size in weight.shape)


@cache
def _unit_scale(device: torch.device) -> Tensor:
    return torch.ones((), device=device)


def _cublas_gemm(x: Fp8Activations, weight: Fp8Tensor, scaled: bool, bias: Tensor | None = None) -> Tensor:
    """Return the products in bfloat16, whose range also holds the sums of unscaled values."""
    if scaled:
        x_scales = x.scales
        weight_scales = weight.scales.view(1, -1)
    else:
        x_scales = weight_scales = _unit_scale(x.values.device)
    return torch._scaled_mm(
        x.values, weight.values.T, x_scales, weight_scales, bias, out_dtype=torch.bfloat16, use_fast_accum=True
    )


def linear(x: Fp8Activations, weight: Fp8Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    tokens = len(x.values)
    if tokens > _MAX_UNSCALED_TOKENS and dtype == torch.bfloat16:
        return _cublas_gemm(x, weight, scaled=True, bias=bias)
    n = len(weight)
    products = _cublas_gemm(x, weight, scaled=False)
    out = products.new_empty(tokens, n, dtype=dtype)
    launch(_rescale, tokens, cdiv(n, _BLOCK))(
        products, x.scales, weight.scales, bias, out, n, _BLOCK, **pdl(out.device)
    )
    return out


def gated_linear(
    x: Fp8Activations, weight: Fp8Tensor, bias: Tensor | None, activation: str, out: Fp8Activations
) -> None:
    """Fill `out` with the gated activation of a GEMM."""
    tokens, n = out.values.shape
    scaled = tokens > _MAX_UNSCALED_TOKENS
    products = _cublas_gemm(x, weight, scaled)
    main = previous_power_of_2(n)
    rest = next_power_of_2(max(n - main, 16))
    warps = min(max(main // 512, 1), 16 if scaled else 32)
    launch(_quantize_gated, tokens)(
        products, x.scales, None if scaled else weight.scales, bias, out.values, out.scales, n, activation, main, rest,
        num_warps=warps, **pdl(products.device),
    )  # fmt: skip
