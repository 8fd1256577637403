"""Linear layers and experts through the GEMV in kernels.c. What it does not serve goes to the references."""

from functools import partial

import torch
from torch import Tensor

from dist_engine.kernels import experts, gemm
from dist_engine.kernels.cpu.library import addresses, library
from dist_engine.kernels.fp8 import Matrix
from dist_engine.kernels.norm import AddNorm

# With more, a blocked GEMM in float32 is faster.
_MAX_TOKENS = 16
_NO_NORM = (None, None, 0.0, 1.0)


def linear(x: Tensor, weight: Matrix, bias: Tensor | None = None, activation: str | None = None) -> Tensor:
    if isinstance(weight, Tensor) and _suits_gemv(x, weight, activation):
        return _gemv(x.contiguous(), weight, bias, activation, None)[0]
    return gemm.linear(x, weight, bias, activation)


def norm_linear(
    norm: AddNorm, weight: Matrix, bias: Tensor | None = None, activation: str | None = None
) -> tuple[Tensor, Tensor]:
    if isinstance(weight, Tensor) and _suits_gemv(norm.residual, weight, activation):
        return _gemv(norm.residual.contiguous(), weight, bias, activation, norm)
    return gemm.norm_linear(norm, weight, bias, activation)


fused_experts = partial(experts.experts_with_linear, linear)


def _suits_gemv(x: Tensor, weight: Tensor, activation: str | None) -> bool:
    tokens, k = x.shape
    if tokens > _MAX_TOKENS or k % 32 or activation not in (None, "silu") or weight.dtype != torch.bfloat16:
        return False
    return library() is not None


def _gemv(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, norm: AddNorm | None
) -> tuple[Tensor, Tensor]:
    """Return the result and the new residual. With `norm`, `x` is its residual."""
    kernels = library()
    assert kernels is not None
    tokens, k = x.shape
    gated = activation is not None
    n = len(weight) // 2 if gated else len(weight)
    update, norm_weight, eps, scale = (norm.update, norm.weight, norm.eps, norm.scale) if norm else _NO_NORM
    if update is not None:
        update = update.contiguous()
        x = x.clone()  # the kernel leaves the sum in it
    out = x.new_empty(tokens, n)
    pointers = addresses(weight, bias, x, update, norm_weight, out)
    norm_itemsize = norm.weight.itemsize if norm else 0
    kernels.gemv(*pointers, tokens, n, k, gated, torch.get_num_threads(), norm_itemsize, eps, scale)
    return out, x
