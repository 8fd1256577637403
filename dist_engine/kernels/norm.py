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
    """Over the last dimension of [tokens, width]."""
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(dim=-1, keepdim=True) + eps) * weight).to(x.dtype)


def add_rms_norm(norm: AddNorm) -> tuple[Tensor, Tensor]:
    """The normalised sum, and the sum."""
    residual, update, weight, eps, scale, normalized, _ = norm
    if update is None:
        return rms_norm(residual, weight, eps) if normalized is None else normalized, residual
    total = torch.add(residual, update.float(), alpha=scale)  # the norm sees the sum before it is rounded
    return rms_norm(total, weight, eps).to(residual.dtype), total.to(residual.dtype)


def add_normalized(residual: Tensor, update: Tensor, weight: Tensor, eps: float, scale: Tensor | None = None) -> Tensor:
    """(residual + RMSNorm(update)) * scale, where `scale` has one element."""
    total = residual + rms_norm(update.float(), weight, eps)
    return (total if scale is None else total * scale).to(residual.dtype)


def sum_squares(q: Tensor, k: Tensor, q_share: float, k_share: float) -> Tensor:
    """float32 [tokens, 2]: each one's sum of squares over its [heads, dim], times its share."""
    return torch.stack([x.float().square().sum(dim=(1, 2)) * share for x, share in ((q, q_share), (k, k_share))], dim=1)
