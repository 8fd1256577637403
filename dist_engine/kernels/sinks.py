"""Attention sinks, from the LSE of attention without them."""

from torch import Tensor

from dist_engine.kernels.fixed_order import sigmoid


def apply_sinks(out: Tensor, lse: Tensor, sinks: Tensor) -> Tensor:
    """[tokens, heads, dim], [tokens, heads] and [heads]. A sink only adds exp(sink) to the softmax's denominator."""
    return (out * (lse - sinks).sigmoid().unsqueeze(-1)).to(out.dtype)


def apply_sinks_invariant(out: Tensor, lse: Tensor, sinks: Tensor) -> Tensor:
    return (out * sigmoid(lse - sinks).unsqueeze(-1)).to(out.dtype)
