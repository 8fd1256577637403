"""RMSNorm, alone and after a residual add."""

from typing import NamedTuple

import torch
from torch import Tensor

from dist_engine.kernels.fp8 import Fp8Activations


class AddNorm(NamedTuple):
    """The operands of RMSNorm(residual + scale * update). A kernel that takes them also returns that sum."""

    residual: Tensor  # [tokens, width]
    update: Tensor | None
    weight: Tensor
    eps: float
    scale: float = 1.0
    # The result, if an all-reduce or an earlier kernel has computed it, and the same in FP8. A kernel may use either.
    normalized: Tensor | None = None
    rounded: Fp8Activations | None = None

    def computed(self, residual: Tensor, normalized: Tensor, rounded: Fp8Activations | None = None) -> "AddNorm":
        """Return the operands for later kernels, once the sum and its norm are known."""
        return AddNorm(residual, None, self.weight, self.eps, normalized=normalized, rounded=rounded)

    @property
    def is_cuda(self) -> bool:
        return self.residual.is_cuda


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Normalise the last dimension of `x` [tokens, width]."""
    values = x.float()
    inverse_rms = torch.rsqrt(values.square().mean(dim=-1, keepdim=True) + eps)
    return (values * inverse_rms * weight).to(x.dtype)


def add_rms_norm(norm: AddNorm) -> tuple[Tensor, Tensor]:
    """Return the normalised sum, and the sum, which is the new residual."""
    residual = norm.residual
    if norm.update is not None:
        total = torch.add(residual, norm.update.float(), alpha=norm.scale)  # the norm sees the sum before it is rounded
        return rms_norm(total, norm.weight, norm.eps).to(residual.dtype), total.to(residual.dtype)
    if norm.normalized is not None:
        return norm.normalized, residual
    return rms_norm(residual, norm.weight, norm.eps), residual


def add_normalized(residual: Tensor, update: Tensor, weight: Tensor, eps: float, scale: Tensor | None = None) -> Tensor:
    """Return (residual + RMSNorm(update)) * scale, where `scale` has one element."""
    total = residual + rms_norm(update.float(), weight, eps)
    return (total if scale is None else total * scale).to(residual.dtype)


def sum_squares(q: Tensor, k: Tensor, q_share: float, k_share: float) -> Tensor:
    """Return float32 [tokens, 2]: the sums of squares of `q` and `k` [tokens, heads, dim], each times its share."""
    q_squares = q.float().square().sum(dim=(1, 2)) * q_share
    k_squares = k.float().square().sum(dim=(1, 2)) * k_share
    return torch.stack([q_squares, k_squares], dim=1)
