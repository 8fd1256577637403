"""Split-K: a GEMM with few outputs fills the GPU by splitting its depth, and a second kernel adds up the parts."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dist_engine.kernels.precompile import launch
from dist_engine.kernels.triton.activation import epilogue
from dist_engine.kernels.triton.launch import await_inputs, cdiv, pdl


@triton.jit(do_not_specialize=["tokens"])
def _sum_spans(
    spans, bias, out, tokens,
    N: tl.constexpr, ACTIVATION: tl.constexpr, SPANS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    await_inputs(PDL)
    token, rows = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    y, up = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    for span in tl.static_range(SPANS):
        places = spans + (span * tokens + token) * (N if ACTIVATION is None else 2 * N) + rows
        y += tl.load(places, rows < N, 0.0)
        if ACTIVATION is not None:
            up += tl.load(places + N, rows < N, 0.0)
    tl.store(out + token * N + rows, epilogue(y, up, bias, tl.minimum(rows, N - 1), N, ACTIVATION), rows < N)


def sum_spans(spans: Tensor, bias: Tensor | None, activation: str | None, out: Tensor) -> Tensor:
    """`spans` is [parts of the depth, tokens, all rows]."""
    tokens, outputs = out.shape
    block = 2048 // spans.itemsize  # 16 bytes for each thread
    launch(_sum_spans, tokens, cdiv(outputs, block))(
        spans, bias, out, tokens, outputs, activation, len(spans), block, **pdl(out.device)
    )
    return out


def split_k_linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
    """The halves of the depth as one batched GEMM, for which cuBLAS often picks better tiles than for its own split.

    Each half is rounded to 16 bits, as a rank's is at TP 2.
    """
    halves = torch.bmm(x.unflatten(1, (2, -1)).transpose(0, 1), weight.unflatten(1, (2, -1)).permute(1, 2, 0))
    return sum_spans(halves, bias, activation, x.new_empty(len(x), len(weight) // (2 if activation else 1)))
