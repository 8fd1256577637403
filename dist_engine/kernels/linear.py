"""Matrix products, with the norm before them and the activation after them."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from dist_engine.kernels.dispatch import Fused
from dist_engine.kernels.elementwise import gated_activation, rms_norm
from dist_engine.kernels.fp8 import Matrix, dequantized


@dataclass(slots=True)
class Residual:
    """The residual stream is `total + scale * update`. The next norm does that sum, and so saves a kernel."""

    total: Tensor
    eps: float
    scale: float = 1.0
    update: Tensor | None = None

    def normalized(self, gain: Tensor) -> Tensor:
        update, self.update = self.update, None
        if update is None:
            return rms_norm(self.total, gain, self.eps)
        return rms_norm(update, gain, self.eps, self.total, self.scale)


@Fused
def project(
    weight: Matrix, bias: Tensor | None, x: Tensor | Residual, gain: Tensor | None = None, activation: str | None = None
) -> Tensor:
    """`x` times the transposed weight. A `Residual` is normalised with `gain` first, which settles its update.

    With an `activation`, the weight is a gate's rows and then as many others, and the result is half as wide.
    """
    if isinstance(x, Residual):
        assert gain is not None
        x = x.normalized(gain)
    y = F.linear(x, dequantized(weight, x.dtype), bias)
    return y if activation is None else gated_activation(y, activation)


@Fused
def feed_forward(
    gate_up: Matrix,
    gate_up_bias: Tensor | None,
    down: Matrix,
    down_bias: Tensor | None,
    x: Tensor | Residual,
    gain: Tensor | None,
    activation: str,
) -> Tensor:
    return project.twin(down, down_bias, project.twin(gate_up, gate_up_bias, x, gain, activation))
