from functools import partial

import torch
from torch import Tensor

from dist_engine.kernels import experts, gemm
from dist_engine.kernels.cpu.library import addresses, library
from dist_engine.kernels.fp8 import Matrix
from dist_engine.kernels.norm import AddNorm

# With more, a blocked GEMM in float32 is faster.
_FEW_TOKENS = 16


def linear(x: Tensor, weight: Matrix, bias: Tensor | None = None, activation: str | None = None) -> Tensor:
    if isinstance(weight, Tensor) and _fits(x, weight, activation):
        return _gemv(x.contiguous(), weight, bias, activation, None)[0]
    return gemm.linear(x, weight, bias, activation)


def norm_linear(
    norm: AddNorm, weight: Matrix, bias: Tensor | None = None, activation: str | None = None
) -> tuple[Tensor, Tensor]:
    if isinstance(weight, Tensor) and _fits(norm.residual, weight, activation):
        return _gemv(norm.residual.contiguous(), weight, bias, activation, norm)
    return gemm.norm_linear(norm, weight, bias, activation)


fused_experts = partial(experts.experts_with_linear, linear)


def _fits(x: Tensor, weight: Tensor, activation: str | None) -> bool:
    shaped = len(x) <= _FEW_TOKENS and x.shape[1] % 32 == 0 and activation in (None, "silu")
    return shaped and weight.dtype == torch.bfloat16 and library() is not None


def _gemv(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, norm: AddNorm | None
) -> tuple[Tensor, Tensor]:
    (tokens, depth), gated, kernels = x.shape, activation is not None, library()
    assert kernels is not None
    update, norm_weight, eps, scale = (norm.update, norm.weight, norm.eps, norm.scale) if norm else (None, None, 0, 1)
    if update is not None:
        x, update = x.clone(), update.contiguous()  # the kernel leaves the sum in `x`
    out = x.new_empty(tokens, len(weight) // (1 + gated))
    tensors = addresses(weight, bias, x, update, norm_weight, out)
    norm_itemsize = norm.weight.itemsize if norm else 0
    kernels.gemv(*tensors, tokens, out.shape[1], depth, gated, torch.get_num_threads(), norm_itemsize, eps, scale)
    return out, x
