"""The gated activation of an MLP, such as SwiGLU."""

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
CLAMPED_SWIGLU, SWIGLU_LIMIT, SWIGLU_ALPHA = "clamped_swiglu", 7.0, 1.702


def gated_activation(gate_up: Tensor, activation: str) -> Tensor:
    """[tokens, 2 * width] to [tokens, width]: the activated first half times the second."""
    width = gate_up.shape[-1] // 2
    if activation == CLAMPED_SWIGLU:
        gate, up = gate_up[:, :width].clamp(max=SWIGLU_LIMIT), gate_up[:, width:].clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT)
        return gate * (SWIGLU_ALPHA * gate).sigmoid() * (up + 1)
    return ACTIVATIONS[activation](gate_up[:, :width]) * gate_up[:, width:]


def sigmoid_gate(x: Tensor, gate: Tensor) -> Tensor:
    """Both are [tokens, width]."""
    return (x * gate.float().sigmoid()).to(x.dtype)
