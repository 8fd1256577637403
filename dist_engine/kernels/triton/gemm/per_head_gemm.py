"""MLA's absorbed projections in a decode step: each head has a small matrix of its own.

cuBLAS would not start before the kernel in front of it has ended. Here the weights are in registers by then.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dist_engine.kernels.gemm import per_head_linear as cublas_per_head_linear
from dist_engine.kernels.gpu import gpu_of
from dist_engine.kernels.precompile import launch
from dist_engine.kernels.triton.launch import await_inputs, cdiv, next_power_of_2, pdl

# With more tokens or columns, cuBLAS is faster.
_MAX_TOKENS = 256
_MAX_K = 512


@triton.jit(do_not_specialize=["tokens"])
def _per_head_gemm(
    x, weight, out, tokens,
    X_STRIDES: tl.constexpr, WEIGHT_STRIDES: tl.constexpr, OUT_STRIDES: tl.constexpr, K: tl.constexpr, N: tl.constexpr,
    TAIL: tl.constexpr, TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program takes all of K. The TAIL columns of `x` after those are copied to the end of `out`."""
    token = tl.program_id(0) * TILE_M + tl.arange(0, TILE_M)[:, None]
    outputs = tl.program_id(1) * TILE_N + tl.arange(0, TILE_N)[None, :]
    head = tl.program_id(2)
    k = tl.arange(0, TILE_K)
    weight += head * WEIGHT_STRIDES[0] + k[:, None] * WEIGHT_STRIDES[1] + outputs * WEIGHT_STRIDES[2]
    w = tl.load(weight, (k[:, None] < K) & (outputs < N), 0.0)
    await_inputs(PDL)
    x += token * X_STRIDES[0] + head * X_STRIDES[1]
    out += token * OUT_STRIDES[0] + head * OUT_STRIDES[1]
    inputs = tl.load(x + k[None, :], (token < tokens) & (k[None, :] < K), 0.0)
    if TAIL:
        is_copied = (token < tokens) & (outputs < TAIL)
        tl.store(out + N + outputs, tl.load(x + K + outputs, is_copied), is_copied)
    tl.store(out + outputs, tl.dot(inputs, w, input_precision="ieee"), (token < tokens) & (outputs < N))


def _tile(tokens: int, k: int, device: torch.device) -> tuple[int, int]:
    """Return a program's tokens and outputs. Shared memory holds all of K for both."""
    if tokens <= 32:
        return 16, 16 if k > 256 else 32
    return (64, 64) if k <= 256 or gpu_of(device).fits_tuned_tiles else (32, 32)


def per_head_linear(x: Tensor, weight: Tensor, out: Tensor) -> Tensor:
    heads, k, n = weight.shape
    tokens = len(x)
    is_prefill = x.stride(1) == 0  # which expands one latent for all heads
    if is_prefill or tokens > _MAX_TOKENS or k > _MAX_K or x.itemsize != 2 or x.stride(2) != 1:
        return cublas_per_head_linear(x, weight, out)
    tail = x.shape[2] - k
    tile_m, tile_n = _tile(tokens, k, x.device)
    launch(_per_head_gemm, cdiv(tokens, tile_m), cdiv(max(n, tail), tile_n), heads)(
        x, weight, out, tokens,
        X_STRIDES=x.stride(), WEIGHT_STRIDES=weight.stride(), OUT_STRIDES=out.stride(), K=k, N=n, TAIL=tail,
        TILE_M=tile_m, TILE_N=tile_n, TILE_K=max(next_power_of_2(k), 16), **pdl(x.device),
    )  # fmt: skip
    return out
