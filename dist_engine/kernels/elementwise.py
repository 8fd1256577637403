"""The norm with its residual sum, and the gated activation."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from dist_engine.kernels.dispatch import Fused

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
}


@Fused
def rms_norm(x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None, scale: float = 1.0) -> Tensor:
    """Normalise `x` [tokens, width]. With `residual`, add `scale * x` to that in place, and normalise the sum."""
    wide = x.float()
    if residual is not None:
        wide = torch.add(residual, wide, alpha=scale)  # the norm sees the sum before it is rounded
        residual.copy_(wide)
    return (wide * torch.rsqrt(wide.square().mean(dim=-1, keepdim=True) + eps) * weight).to(x.dtype)


@Fused
def gated_activation(gate_up: Tensor, activation: str) -> Tensor:
    """[tokens, 2 * width] to [tokens, width]: the activated first half times the second."""
    width = gate_up.shape[-1] // 2
    return ACTIVATIONS[activation](gate_up[:, :width]) * gate_up[:, width:]
