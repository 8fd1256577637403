"""Split-K: a GEMM with few outputs fills the GPU by splitting K, and a second kernel adds up the splits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dist_engine.kernels.precompile import launch
from dist_engine.kernels.triton.activation import epilogue
from dist_engine.kernels.triton.launch import await_inputs, cdiv, pdl


@triton.jit(do_not_specialize=["tokens"])
def _sum_splits(
    partials, bias, out, tokens,
    N: tl.constexpr, ACTIVATION: tl.constexpr, K_SPLITS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    await_inputs(PDL)
    all_rows: tl.constexpr = N if ACTIVATION is None else 2 * N
    token = tl.program_id(0).to(tl.int64)
    outputs = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    y = tl.zeros([BLOCK], tl.float32)
    up = tl.zeros([BLOCK], tl.float32)
    for split in tl.static_range(K_SPLITS):
        pointers = partials + (split * tokens + token) * all_rows + outputs
        y += tl.load(pointers, outputs < N, 0.0)
        if ACTIVATION is not None:
            up += tl.load(pointers + N, outputs < N, 0.0)
    tl.store(out + token * N + outputs, epilogue(y, up, bias, tl.minimum(outputs, N - 1), N, ACTIVATION), outputs < N)


def sum_splits(partials: Tensor, bias: Tensor | None, activation: str | None, out: Tensor) -> Tensor:
    """Fill `out` with the sum of `partials` [K splits, tokens, all rows], after the bias and the activation."""
    tokens, n = out.shape
    block = 2048 // partials.itemsize  # 16 bytes for each thread
    launch(_sum_splits, tokens, cdiv(n, block))(
        partials, bias, out, tokens, n, activation, len(partials), block, **pdl(out.device)
    )
    return out


def split_k_linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
    """Multiply the halves of K as one batched GEMM, for which cuBLAS often picks better tiles than for its own split.

    Each half's result is rounded to 16 bits, as a rank's is at TP 2.
    """
    x_halves = x.unflatten(1, (2, -1)).transpose(0, 1)
    weight_halves = weight.unflatten(1, (2, -1)).permute(1, 2, 0)
    n = len(weight) // 2 if activation else len(weight)
    return sum_splits(torch.bmm(x_halves, weight_halves), bias, activation, x.new_empty(len(x), n))
