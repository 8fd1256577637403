"""Arithmetic in plain torch whose bits depend on neither a tensor's shape nor an element's place in it.

BLAS and torch's reductions choose their order by the shapes and the threads. On the CPU, torch's `sigmoid`, `silu`
and `softplus` round the last elements of a tensor differently from the others, which `exp` and `log1p` do not.
"""

import torch
from torch import Tensor


def fixed_sum(x: Tensor, dim: int = -1) -> Tensor:
    """Sum by adding the upper half to the lower until one term is left.

    Zeros before or after the terms change nothing.
    """
    x = x.movedim(dim, 0)
    while len(x) > 1:
        half = 1 << ((len(x) - 1).bit_length() - 1)  # the largest power of two below the count
        paired = len(x) - half
        sums = x[:paired] + x[half:]
        x = sums if paired == half else torch.cat([sums, x[paired:half]])
    return x[0]


def sigmoid(x: Tensor) -> Tensor:
    return 1 / (1 + (-x).exp())


def silu(x: Tensor) -> Tensor:
    return x * sigmoid(x)


def softplus(x: Tensor) -> Tensor:
    return x.clamp(min=0) + (-x.abs()).exp().log1p()


def softmax_sum(logits: Tensor, values: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """Return the sum of `values` weighted by the softmax of `logits`, and the LSE.

    `values` has one more dimension, at the end, and `dim` counts from the front. Where every logit is -inf, the results
    are 0 and -inf.
    """
    max_logit = logits.amax(dim, keepdim=True).clamp(min=-1e30)
    weights = (logits - max_logit).exp()
    denominator = fixed_sum(weights, dim)
    out = fixed_sum(weights.unsqueeze(-1) * values, dim) / denominator.clamp(min=1).unsqueeze(-1)
    return out, max_logit.squeeze(dim) + denominator.log()
