"""Linear layers with FP8 weights: which kernel serves which batch.

| Tokens | Inputs | Kernel |
| --- | --- | --- |
| One | 16 bits | `gemv` |
| Up to `WEIGHT_ONLY_TOKENS` | 16 bits | `weight_only` |
| More, with one scale for a row of weights | FP8, one scale for a token | cuBLAS, in `fp8_rowwise` |
| Long steps, and large batches on tall matrices, with blocks of 128 by 128 | FP8, one scale for 128 columns | cuBLAS |
| Others | The same | `tiled_gemm` |
"""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from dist_engine.kernels.fp8 import BLOCK, WEIGHT_ONLY_TOKENS, Fp8Activations, Fp8Tensor, has_fp8_gemm
from dist_engine.kernels.gpu import gpu_of
from dist_engine.kernels.norm import AddNorm
from dist_engine.kernels.triton.gemm import fp8_rowwise, tiled_gemm, weight_only
from dist_engine.kernels.triton.gemm.gemv import gemv
from dist_engine.kernels.triton.gemm.quantize import quantize, quantize_gated
from dist_engine.kernels.triton.gemm.split_k import sum_splits
from dist_engine.kernels.triton.gemm.tiles import dense_tiling
from dist_engine.kernels.triton.norm import add_rms_norm

# Up to here our kernel is the faster, since it can split K and starts before the kernel in front of it has ended.
_MOST_TILED_TOKENS = 256
# With so many rows cuBLAS's tiles fill the GPU, and it wins from fewer tokens on.
_TALL_ROWS = 6144
_MOST_TILED_TOKENS_IF_TALL = 64


def is_native(matrix: Fp8Tensor, dtype: torch.dtype) -> bool:
    """Whether the FP8 kernels take it. The tensor cores sum 32 columns at a time, which must share their scale."""
    return _has_fp8_kernels(matrix.values.device, dtype) and matrix.group % 32 == 0


@cache
def _has_fp8_kernels(device: torch.device, dtype: torch.dtype) -> bool:
    is_interpreted = device.type == "cpu"
    return has_fp8_gemm(device, dtype) or (is_interpreted and dtype.itemsize == 2)


def rounds_inputs(weight: Fp8Tensor, tokens: int, dtype: torch.dtype) -> bool:
    """Whether so many tokens are rounded to FP8 before they meet this matrix, or this stack of experts."""
    if tokens == 1 or not is_native(weight, dtype):
        return False
    return tokens > WEIGHT_ONLY_TOKENS or not weight_only.suits(weight)


def _is_for_cublas(weight: Fp8Tensor, tokens: int) -> bool:
    """Whether cuBLAS multiplies with block scales, which it can only on Hopper, and from CUDA 12.9 on."""
    most_tiled = _MOST_TILED_TOKENS_IF_TALL if weight.shape[-2] >= _TALL_ROWS else _MOST_TILED_TOKENS
    if tokens <= most_tiled or not gpu_of(weight.values.device).has_tma:
        return False
    has_whole_blocks = (weight.block_rows, weight.group) == (BLOCK, BLOCK) and weight.shape[-1] % BLOCK == 0
    is_dense = len(weight.shape) == 2 and len(weight) % 16 == 0
    cuda_version = tuple(map(int, (torch.version.cuda or "0").split(".")))
    return has_whole_blocks and is_dense and cuda_version >= (12, 9)


def new_inputs(weight: Fp8Tensor, tokens: int) -> Fp8Activations:
    """Return room for the inputs to this matrix, or this stack of experts, in the form that its kernel takes."""
    width = weight.shape[-1]
    device = weight.values.device
    if fp8_rowwise.suits(weight):
        return Fp8Activations.empty(tokens, width, width, device)
    if _is_for_cublas(weight, tokens):
        return Fp8Activations.empty_for_cublas(tokens, width, device)
    return Fp8Activations.empty(tokens, width, BLOCK, device)


def add_norm(norm: AddNorm, weight: Fp8Tensor) -> tuple[AddNorm, Tensor]:
    """Compute a norm in 16 bits, and in FP8 too if `weight` takes that. Return it, and the new residual."""
    x = norm.residual
    if not rounds_inputs(weight, len(x), x.dtype):
        normalized, residual = add_rms_norm(norm)
        return norm.computed(residual, normalized), residual
    rounded = new_inputs(weight, len(x))
    normalized = x.new_empty(x.shape)
    residual = quantize(x, rounded, norm, normalized)
    return norm.computed(residual, normalized, rounded), residual


def _round_inputs(x: Tensor, weight: Fp8Tensor, norm: AddNorm | None) -> tuple[Fp8Activations, Tensor]:
    """Return the inputs in FP8, and the new residual."""
    if norm and norm.rounded:
        return norm.rounded, x
    rounded = new_inputs(weight, len(x))
    return rounded, quantize(x, rounded, norm)


def _cublas_gemm(x: Fp8Activations, weight: Fp8Tensor, dtype: torch.dtype) -> Tensor:
    by_group = F.ScalingType.BlockWise1x128
    by_block = F.ScalingType.BlockWise128x128
    return F.scaled_mm(x.values, weight.values.T, x.scales, by_group, weight.scales.T, by_block, output_dtype=dtype)


def _multiply(
    x: Fp8Activations, weight: Fp8Tensor, bias: Tensor | None, activation: str | None, like: Tensor
) -> Tensor:
    """Return as many rows as `like` has, in its type. `x` can have rows of padding after those."""
    tokens = len(like)
    if activation is None and fp8_rowwise.suits(weight):
        return fp8_rowwise.linear(x, weight, bias, like.dtype)
    if activation is None and bias is None and _is_for_cublas(weight, tokens):
        return _cublas_gemm(x, weight, like.dtype)[:tokens]
    out = like.new_empty(tokens, len(weight) // 2 if activation else len(weight))
    tiling = dense_tiling(tokens, len(weight), weight.shape[1], activation is not None, like.device)
    if tiling.k_splits == 1:
        tiled_gemm.gemm(x, weight, bias, activation, out, tiling)
        return out
    partials = like.new_empty(tiling.k_splits, tokens, len(weight), dtype=torch.float32)
    tiled_gemm.gemm(x, weight, None, activation, partials, tiling)
    return sum_splits(partials, bias, activation, out)


def _linear(
    x: Tensor, weight: Fp8Tensor, bias: Tensor | None, activation: str | None, norm: AddNorm | None
) -> tuple[Tensor, Tensor]:
    """Return the result and the new residual. With a `norm`, `x` is its residual."""
    if rounds_inputs(weight, len(x), x.dtype):
        rounded, residual = _round_inputs(x, weight, norm)
        return _multiply(rounded, weight, bias, activation, x), residual
    if len(x) == 1 and is_native(weight, x.dtype):
        return gemv(x, weight, bias, activation, norm)
    if norm:
        return weight_only.norm_linear(norm, weight, bias, activation)
    return weight_only.linear(x, weight, bias, activation), x


def _mlp(
    x: Tensor,
    gate_up: Fp8Tensor,
    gate_up_bias: Tensor | None,
    down: Fp8Tensor,
    down_bias: Tensor | None,
    activation: str,
    norm: AddNorm | None,
) -> tuple[Tensor, Tensor]:
    """Return a gated MLP's result and the new residual.

    cuBLAS cannot apply the activation, so after its GEMM that joins the pass that rounds the inputs of `down`.
    """
    tokens = len(x)
    is_rowwise = fp8_rowwise.suits(gate_up) and fp8_rowwise.suits(down)
    is_blockwise = _is_for_cublas(gate_up, tokens) and gate_up_bias is None and is_native(down, x.dtype)
    if not (rounds_inputs(gate_up, tokens, x.dtype) and (is_rowwise or is_blockwise)):
        inner, residual = _linear(x, gate_up, gate_up_bias, activation, norm)
        return linear(inner, down, down_bias), residual
    rounded, residual = _round_inputs(x, gate_up, norm)
    gated = new_inputs(down, tokens)
    if is_rowwise:
        fp8_rowwise.gated_linear(rounded, gate_up, gate_up_bias, activation, gated)
    else:
        quantize_gated(_cublas_gemm(rounded, gate_up, x.dtype)[:tokens], activation, gated)
    return _multiply(gated, down, down_bias, None, x), residual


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
