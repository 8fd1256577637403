"""Sinkhorn-Knopp balancing, which makes the matrix that mixes residual streams nearly doubly stochastic."""

from torch import Tensor


def sinkhorn(logits: Tensor, iterations: int, eps: float) -> Tensor:
    """Return matrices whose rows and columns each sum to about 1. `logits` is float32 [tokens, streams, streams]."""
    matrices = logits.softmax(dim=2) + eps
    matrices = matrices / (matrices.sum(dim=1, keepdim=True) + eps)
    for _ in range(iterations - 1):
        matrices = matrices / (matrices.sum(dim=2, keepdim=True) + eps)
        matrices = matrices / (matrices.sum(dim=1, keepdim=True) + eps)
    return matrices
