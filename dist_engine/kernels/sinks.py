"""Attention sinks, from the LSE of attention without them."""

from torch import Tensor

from dist_engine.kernels.fixed_order import sigmoid


def apply_sinks(out: Tensor, lse: Tensor, sinks: Tensor) -> Tensor:
    """Rescale attention's `out` [tokens, heads, dim] for `sinks` [heads], given its `lse` [tokens, heads].

    A sink only adds exp(sink) to the softmax's denominator.
    """
    return (out * (lse - sinks).sigmoid().unsqueeze(-1)).to(out.dtype)


def apply_sinks_invariant(out: Tensor, lse: Tensor, sinks: Tensor) -> Tensor:
    """As `apply_sinks`, with batch-invariant bits."""
    return (out * sigmoid(lse - sinks).unsqueeze(-1)).to(out.dtype)
