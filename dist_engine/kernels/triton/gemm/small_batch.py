"""A 16-bit linear layer for 2 to 8 tokens, as when a request verifies drafts. It only waits for the weights.

cuBLAS fills the GPU by splitting the depth over programs, which takes a second kernel for the sum, and it does not
start before the kernel in front of it has ended. Here a program has few rows and each of its warps takes a part of
the depth. The first weights come into L2 while the kernels in front, such as the norm, still run.
"""

import triton
import triton.language as tl
from torch import Tensor

from dist_engine.kernels.gemm_choice import SMALL_BATCHES
from dist_engine.kernels.gpu import gpu_of
from dist_engine.kernels.precompile import launch
from dist_engine.kernels.triton.activation import epilogue
from dist_engine.kernels.triton.launch import await_inputs, cdiv, pdl, prefetch_rows

_WARPS = 4
# The weights that a program takes at a time, 16 KiB, and those that it prefetches: about 3 µs' worth over the GPU.
_TILE, _PREFETCHED = 8192, tl.constexpr(16384)


@triton.jit(do_not_specialize=["tokens"])
def _small_batch_gemm(
    weight, bias, x, out, tokens,
    N: tl.constexpr, K: tl.constexpr, ACTIVATION: tl.constexpr, TOKENS: tl.constexpr, ROWS: tl.constexpr,
    PARTS: tl.constexpr, DEPTH: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Tiles are [parts, rows, depth] and [parts, tokens, depth]. A batched dot gives each warp one part."""
    gated: tl.constexpr = ACTIVATION is not None
    first_row, up_offset = tl.program_id(0) * ROWS, tl.full([], N, tl.int64) * K
    rows, index = tl.minimum(first_row + tl.arange(0, ROWS), N - 1), tl.arange(0, TOKENS)
    if PDL:
        prefetch_rows(weight, rows, 0, K, _PREFETCHED // ROWS // (2 if gated else 1))
        if gated:
            prefetch_rows(weight, N + rows, 0, K, _PREFETCHED // ROWS // 2)
    await_inputs(PDL)
    depth = tl.arange(0, PARTS)[:, None] * DEPTH + tl.arange(0, DEPTH)[None, :]
    tile = weight + rows[None, :, None].to(tl.int64) * K + depth[:, None, :]
    inputs, real = x + index[None, :, None] * K + depth[:, None, :], index[None, :, None] < tokens
    sums, up_sums = tl.zeros([PARTS, ROWS, TOKENS], tl.float32), tl.zeros([PARTS, ROWS, TOKENS], tl.float32)
    for start in range(0, K, PARTS * DEPTH):
        inside = (start + depth < K) | (K % (PARTS * DEPTH) == 0)
        # Loaded in the other order, the tokens would share their banks of shared memory.
        value = tl.permute(tl.load(inputs + start, inside[:, None, :] & real, 0.0), [0, 2, 1])
        sums = tl.dot(tl.load(tile + start, inside[:, None, :], 0.0), value, sums)
        if gated:
            up_sums = tl.dot(tl.load(tile + up_offset + start, inside[:, None, :], 0.0), value, up_sums)
    y = epilogue(tl.sum(sums, 0), tl.sum(up_sums, 0), bias, rows[:, None], N, ACTIVATION)
    tl.store(out + index[None, :] * N + rows[:, None], y, index[None, :] < tokens)


def small_batch_linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, *, rows: int) -> Tensor:
    """With 16 `rows` for each program there are more programs, and with 32 they read the tokens half as often."""
    matrices = 2 if activation else 1
    width, depth = len(weight) // matrices, weight.shape[1]
    out, stages = x.new_empty(len(x), width), 4 if gpu_of(x.device).shared_memory >= 72 << 10 else 2
    launch(_small_batch_gemm, cdiv(width, rows))(
        weight, bias, x.contiguous(), out, len(x), width, depth, activation, SMALL_BATCHES[-1], rows, _WARPS,
        _TILE // (matrices * rows * _WARPS), num_warps=_WARPS, num_stages=stages, **pdl(x.device),
    )  # fmt: skip
    return out
