import torch
from torch import Tensor

from dist_engine.kernels import linear
from dist_engine.kernels.cpu.library import addresses, library
from dist_engine.kernels.fp8 import Matrix
from dist_engine.kernels.linear import Residual

# With more, a blocked product in float32 is faster.
_FEW_TOKENS = 16


def project(
    weight: Matrix,
    bias: Tensor | None,
    x: Tensor | Residual,
    norm_weight: Tensor | None = None,
    activation: str | None = None,
) -> Tensor:
    source = x.total if isinstance(x, Residual) else x.contiguous()
    (tokens, depth), gated = source.shape, activation is not None
    fits = tokens <= _FEW_TOKENS and depth % 32 == 0 and activation in (None, "silu")
    if not (fits and isinstance(weight, Tensor) and weight.dtype == torch.bfloat16 and (kernels := library())):
        return linear.project.reference(weight, bias, x, norm_weight, activation)
    update, eps, scale, width = None, 0.0, 1.0, weight.shape[0] // (1 + gated)
    if isinstance(x, Residual):
        update, x.update, eps, scale = None if x.update is None else x.update.contiguous(), None, x.eps, x.scale
    out = source.new_empty(tokens, width)
    tensors = addresses(weight, bias, source, update, norm_weight, out)
    kernels.project(*tensors, tokens, width, depth, gated, torch.get_num_threads(), eps, scale)
    return out


def feed_forward(
    gate_up: Matrix,
    gate_up_bias: Tensor | None,
    down: Matrix,
    down_bias: Tensor | None,
    x: Tensor | Residual,
    norm_weight: Tensor | None,
    activation: str,
) -> Tensor:
    return project(down, down_bias, project(gate_up, gate_up_bias, x, norm_weight, activation))
