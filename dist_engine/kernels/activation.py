"""The activation of an MLP: gated, as SwiGLU is, or squared ReLU."""

from collections.abc import Callable
from functools import partial

import torch.nn.functional as F
from torch import Tensor

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
}
# gpt-oss's SwiGLU clamps both halves, has a steeper sigmoid, and adds 1 to the second half.
CLAMPED_SWIGLU = "clamped_swiglu"
SWIGLU_LIMIT = 7.0
SWIGLU_ALPHA = 1.702
# GLM-5.3-Flash's only clamps both halves.
CLAMPED_SILU = "clamped_silu"
SILU_LIMIT = 10.0
# The one activation with no gate.
SQUARED_RELU = "relu2"


def gated_activation(gate_up: Tensor, activation: str) -> Tensor:
    """Return [tokens, width]: the activated first half of `gate_up` [tokens, 2 * width], times the second."""
    width = gate_up.shape[-1] // 2
    gate = gate_up[:, :width]
    up = gate_up[:, width:]
    if activation == CLAMPED_SWIGLU:
        gate = gate.clamp(max=SWIGLU_LIMIT)
        up = up.clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT)
        return gate * (SWIGLU_ALPHA * gate).sigmoid() * (up + 1)
    if activation == CLAMPED_SILU:
        return F.silu(gate.clamp(max=SILU_LIMIT)) * up.clamp(-SILU_LIMIT, SILU_LIMIT)
    return ACTIVATIONS[activation](gate) * up


def squared_relu_(x: Tensor) -> Tensor:
    """In place."""
    return x.relu_().square_()


def sigmoid_gate(x: Tensor, gate: Tensor) -> Tensor:
    """Return `x` times the sigmoid of `gate`. Both are [tokens, width]."""
    return (x * gate.float().sigmoid()).to(x.dtype)
