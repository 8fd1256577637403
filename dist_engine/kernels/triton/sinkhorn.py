"""All of Sinkhorn-Knopp's iterations in one launch."""

import triton
import triton.language as tl
from torch import Tensor

from dist_engine.kernels.precompile import launch
from dist_engine.kernels.triton.launch import next_power_of_2


@triton.jit
def _sinkhorn(logits, out, eps, ITERATIONS: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    """A program takes one token's matrix."""
    rows = tl.arange(0, BLOCK)[:, None]
    columns = tl.arange(0, BLOCK)[None, :]
    offsets = (tl.program_id(0).to(tl.int64) * SIZE + rows) * SIZE + columns
    mask = (rows < SIZE) & (columns < SIZE)
    matrix = tl.where(columns < SIZE, tl.load(logits + offsets, mask, 0.0), -float("inf"))
    matrix = tl.exp(matrix - tl.max(matrix, 1)[:, None])
    matrix = tl.where(mask, matrix / tl.sum(matrix, 1)[:, None] + eps, 0.0)
    matrix /= tl.sum(matrix, 0)[None, :] + eps
    for _ in range(ITERATIONS - 1):
        matrix /= tl.sum(matrix, 1)[:, None] + eps
        matrix /= tl.sum(matrix, 0)[None, :] + eps
    tl.store(out + offsets, matrix, mask)


def sinkhorn(logits: Tensor, iterations: int, eps: float) -> Tensor:
    tokens, size, _ = logits.shape
    out = logits.new_empty(logits.shape)
    if tokens:
        launch(_sinkhorn, tokens)(logits.contiguous(), out, eps, iterations, size, next_power_of_2(size), num_warps=1)
    return out
