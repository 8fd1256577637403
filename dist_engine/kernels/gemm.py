"""Linear layers, with the norm before them and the activation after them."""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from dist_engine.kernels.activation import gated_activation
from dist_engine.kernels.fp8 import BLOCK, Matrix, dequantized
from dist_engine.kernels.norm import AddNorm, add_rms_norm

# So many weights are converted to float32 at a time, and then stay in the processor's cache.
_WEIGHTS_AT_ONCE = 1 << 20


@cache
def _is_slow_on_cpu(dtype: torch.dtype) -> bool:
    """Whether this is a 16-bit type that the CPU has no instructions for. torch then has a tenth of float32's speed."""
    probe = {torch.bfloat16: "_is_mkldnn_bf16_supported", torch.float16: "_is_mkldnn_fp16_supported"}.get(dtype)
    if probe is None:
        return False
    is_supported = torch.backends.mkldnn.is_available() and getattr(torch.ops.mkldnn, probe)()
    return not is_supported


def _float32_gemm(x: Tensor, weight: Matrix, bias: Tensor | None) -> Tensor:
    inputs = x.float().T
    out = x.new_empty(len(x), len(weight))
    rows_at_once = (_WEIGHTS_AT_ONCE // max(x.shape[1], 1) // BLOCK + 1) * BLOCK
    for start in range(0, len(weight), rows_at_once):
        rows = slice(start, start + rows_at_once)
        out[:, rows] = (dequantized(weight[rows], torch.float32).float() @ inputs).T
    return out if bias is None else out.add_(bias)


def linear(x: Tensor, weight: Matrix, bias: Tensor | None = None, activation: str | None = None) -> Tensor:
    """Return `x` [tokens, in] times the transposed weight [out, in].

    With an `activation`, the weight is the gate's rows and then the up projection's, and the result is half as wide.
    """
    if x.is_cpu and len(x) > 3 and _is_slow_on_cpu(x.dtype):
        y = _float32_gemm(x, weight, bias)
    else:
        y = F.linear(x, dequantized(weight, x.dtype), bias)
    return y if activation is None else gated_activation(y, activation)


def norm_linear(
    norm: AddNorm, weight: Matrix, bias: Tensor | None = None, activation: str | None = None
) -> tuple[Tensor, Tensor]:
    """Return `linear` of the norm, and the new residual."""
    x, residual = add_rms_norm(norm)
    return linear(x, weight, bias, activation), residual


def add_norm(norm: AddNorm, weight: Matrix) -> tuple[AddNorm, Tensor]:
    """Compute a norm for several layers, of which `weight` is one. A kernel may also round the result for that."""
    normalized, residual = add_rms_norm(norm)
    return norm.computed(residual, normalized), residual


def per_head_linear(x: Tensor, weight: Tensor, out: Tensor) -> Tensor:
    """Fill `out` [tokens, heads, out] with `x` [tokens, heads, in] times `weight` [heads, in, out].

    If `x` has more columns, those are copied to further columns of `out`.
    """
    _, k, n = weight.shape
    torch.bmm(x[..., :k].transpose(0, 1), weight, out=out[..., :n].transpose(0, 1))
    if x.shape[2] > k:
        out[..., n:] = x[..., k:]
    return out


def mlp(
    x: Tensor, gate_up: Matrix, gate_up_bias: Tensor | None, down: Matrix, down_bias: Tensor | None, activation: str
) -> Tensor:
    return linear(linear(x, gate_up, gate_up_bias, activation), down, down_bias)


def norm_mlp(
    norm: AddNorm, gate_up: Matrix, gate_up_bias: Tensor | None, down: Matrix, down_bias: Tensor | None, activation: str
) -> tuple[Tensor, Tensor]:
    """Return `mlp` of the norm, and the new residual."""
    x, residual = add_rms_norm(norm)
    return mlp(x, gate_up, gate_up_bias, down, down_bias, activation), residual
