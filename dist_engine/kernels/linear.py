"""Matrix products, with the norm before them and the activation after them."""

from dataclasses import dataclass
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from dist_engine.kernels.dispatch import Fused
from dist_engine.kernels.elementwise import gated_activation, rms_norm
from dist_engine.kernels.fp8 import Matrix, dequantized

# Weights, which then stay in the processor's cache.
_WIDENED_AT_ONCE = 1 << 20


@dataclass(slots=True)
class Residual:
    """The residual stream is `total + scale * update`. The next norm does that sum, and so saves a kernel."""

    total: Tensor
    eps: float
    scale: float = 1.0
    update: Tensor | None = None

    def normalized(self, norm_weight: Tensor) -> Tensor:
        update, self.update = self.update, None
        if update is None:
            return rms_norm(self.total, norm_weight, self.eps)
        return rms_norm(update, norm_weight, self.eps, self.total, self.scale)


@cache
def _is_slow_on_cpu(dtype: torch.dtype) -> bool:
    """With no instructions for a 16-bit type, torch multiplies in it at a tenth of float32's speed."""
    probe = {torch.bfloat16: "_is_mkldnn_bf16_supported", torch.float16: "_is_mkldnn_fp16_supported"}.get(dtype)
    return probe is not None and not (torch.backends.mkldnn.is_available() and getattr(torch.ops.mkldnn, probe)())


def _float32_gemm(weight: Matrix, bias: Tensor | None, x: Tensor) -> Tensor:
    wide, out, step = x.float().T, x.new_empty(len(x), len(weight)), _WIDENED_AT_ONCE // max(x.shape[1], 1) + 1
    for start in range(0, len(weight), step):
        rows = slice(start, start + step)
        out[:, rows] = (dequantized(weight[rows], torch.float32).float() @ wide).T
    return out if bias is None else out.add_(bias)


@Fused
def project(
    weight: Matrix,
    bias: Tensor | None,
    x: Tensor | Residual,
    norm_weight: Tensor | None = None,
    activation: str | None = None,
) -> Tensor:
    """`x` times the transposed weight. A `Residual` is normalised with `norm_weight` first, which settles its update.

    With an `activation`, the weight is a gate's rows and then as many others, and the result is half as wide.
    """
    if isinstance(x, Residual):
        assert norm_weight is not None
        x = x.normalized(norm_weight)
    if x.is_cpu and len(x) > 3 and _is_slow_on_cpu(x.dtype):
        y = _float32_gemm(weight, bias, x)
    else:
        y = F.linear(x, dequantized(weight, x.dtype), bias)
    return y if activation is None else gated_activation(y, activation)


@Fused
def feed_forward(
    gate_up: Matrix,
    gate_up_bias: Tensor | None,
    down: Matrix,
    down_bias: Tensor | None,
    x: Tensor | Residual,
    norm_weight: Tensor | None,
    activation: str,
) -> Tensor:
    return project.reference(down, down_bias, project.reference(gate_up, gate_up_bias, x, norm_weight, activation))
