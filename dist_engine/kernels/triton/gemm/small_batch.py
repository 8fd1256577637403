"""A 16-bit linear layer for 2 to 8 tokens, as when a request verifies drafts. Only reading the weights limits it.

cuBLAS fills the GPU by splitting K over programs, which takes a second kernel for the sum, and it does not start before
the kernel in front of it has ended. Here a program has few rows, and each of its warps takes a slice of K. The first
weights come into L2 while the kernels in front, such as the norm, still run.
"""

import triton
import triton.language as tl
from torch import Tensor

from dist_engine.kernels.choices import SMALL_BATCHES
from dist_engine.kernels.gpu import gpu_of
from dist_engine.kernels.precompile import launch
from dist_engine.kernels.triton.activation import epilogue
from dist_engine.kernels.triton.launch import await_inputs, cdiv, pdl, prefetch_rows

_WARPS = 4
# The weights that a program takes in one iteration: 16 KiB.
_TILE_WEIGHTS = 8192
# The weights that a program prefetches: about 3 µs' worth over the GPU.
_PREFETCHED_WEIGHTS = tl.constexpr(16384)


@triton.jit(do_not_specialize=["tokens"])
def _small_batch_gemm(
    weight, bias, x, out, tokens,
    N: tl.constexpr, K: tl.constexpr, ACTIVATION: tl.constexpr, TILE_M: tl.constexpr, TILE_N: tl.constexpr,
    SLICES: tl.constexpr, TILE_K: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Tiles are [SLICES, TILE_N, TILE_K] and [SLICES, TILE_M, TILE_K]. A batched dot gives each warp one slice."""
    gated: tl.constexpr = ACTIVATION is not None
    first_row = tl.program_id(0) * TILE_N
    up_offset = tl.full([], N, tl.int64) * K
    rows = tl.minimum(first_row + tl.arange(0, TILE_N), N - 1)
    token = tl.arange(0, TILE_M)
    if PDL:
        prefetched_columns: tl.constexpr = _PREFETCHED_WEIGHTS // TILE_N // (2 if gated else 1)
        prefetch_rows(weight, rows, 0, K, prefetched_columns)
        if gated:
            prefetch_rows(weight, N + rows, 0, K, prefetched_columns)
    await_inputs(PDL)
    k = tl.arange(0, SLICES)[:, None] * TILE_K + tl.arange(0, TILE_K)[None, :]
    w_pointers = weight + rows[None, :, None].to(tl.int64) * K + k[:, None, :]
    x_pointers = x + token[None, :, None] * K + k[:, None, :]
    is_token = token[None, :, None] < tokens
    acc = tl.zeros([SLICES, TILE_N, TILE_M], tl.float32)
    up_acc = tl.zeros([SLICES, TILE_N, TILE_M], tl.float32)
    for k_start in range(0, K, SLICES * TILE_K):
        k_mask = (k_start + k < K) | (K % (SLICES * TILE_K) == 0)
        # Loaded in the other order, the tokens would share their banks of shared memory.
        inputs = tl.permute(tl.load(x_pointers + k_start, k_mask[:, None, :] & is_token, 0.0), [0, 2, 1])
        w = tl.load(w_pointers + k_start, k_mask[:, None, :], 0.0)
        acc = tl.dot(w, inputs, acc)
        if gated:
            w_up = tl.load(w_pointers + up_offset + k_start, k_mask[:, None, :], 0.0)
            up_acc = tl.dot(w_up, inputs, up_acc)
    y = epilogue(tl.sum(acc, 0), tl.sum(up_acc, 0), bias, rows[:, None], N, ACTIVATION)
    tl.store(out + token[None, :] * N + rows[:, None], y, token[None, :] < tokens)


def small_batch_linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, *, rows: int) -> Tensor:
    """`rows` is a program's outputs. With 16 there are more programs, and with 32 they read `x` half as often."""
    halves = 2 if activation else 1
    all_rows, k = weight.shape
    n = all_rows // halves
    tokens = len(x)
    out = x.new_empty(tokens, n)
    tile_k = _TILE_WEIGHTS // (halves * rows * _WARPS)
    stages = 4 if gpu_of(x.device).shared_memory >= 72 << 10 else 2
    launch(_small_batch_gemm, cdiv(n, rows))(
        weight, bias, x.contiguous(), out, tokens, n, k, activation, SMALL_BATCHES[-1], rows, _WARPS, tile_k,
        num_warps=_WARPS, num_stages=stages, **pdl(x.device),
    )  # fmt: skip
    return out
