"""Unquantized linear layers. Small batches only wait for the weights, and larger ones are left to cuBLAS."""

from functools import partial

import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from dist_engine.kernels.gemm_choice import LARGE_BATCHES, SMALL_BATCHES, Gemm, chosen_linear
from dist_engine.kernels.norm import AddNorm
from dist_engine.kernels.precompile import launch
from dist_engine.kernels.triton.activation import epilogue, gated_activation
from dist_engine.kernels.triton.gemm import hopper_gemm
from dist_engine.kernels.triton.gemm.gemv import gemv
from dist_engine.kernels.triton.gemm.small_batch import small_batch_linear
from dist_engine.kernels.triton.gemm.split_k import split_k_linear
from dist_engine.kernels.triton.launch import await_inputs, cdiv, pdl, stages
from dist_engine.kernels.triton.norm import add_rms_norm

# With more tokens cuBLAS is as fast, and with fewer rows it is faster, since it also splits the depth.
_FEW_TOKENS = 32
_MANY_ROWS = 6144
# Between these counts of tokens, cuBLAS and a kernel for the activation are faster than Hopper's fused GEMM.
_ONE_TILE, _MANY_TOKENS = 128, 1024
# Split-K is not tried with fewer columns, where it has little to gain, or with fewer rows, as a router has.
_DEEP, _FEW_ROWS = 4096, 1024


@triton.jit(do_not_specialize=["tokens"])
def _skinny_gemm(
    weight, bias, x, out, tokens,
    N: tl.constexpr, K: tl.constexpr, ACTIVATION: tl.constexpr, TOKENS: tl.constexpr, ROWS: tl.constexpr,
    DEPTH: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    rows, depth = tl.minimum(tl.program_id(0) * ROWS + tl.arange(0, ROWS), N - 1), tl.arange(0, DEPTH)
    await_inputs(PDL)
    index = tl.arange(0, TOKENS)[None, :]
    tile, inputs = weight + rows[:, None].to(tl.int64) * K + depth[None, :], x + index * K + depth[:, None]
    sums, up_sums = tl.zeros([ROWS, TOKENS], tl.float32), tl.zeros([ROWS, TOKENS], tl.float32)
    for start in range(0, K, DEPTH):
        inside = (start + depth < K) | (K % DEPTH == 0)
        value = tl.load(inputs + start, inside[:, None] & (index < tokens), 0.0)
        sums = tl.dot(tl.load(tile + start, inside[None, :], 0.0), value, sums)
        if ACTIVATION is not None:
            up_sums = tl.dot(tl.load(tile + N * K + start, inside[None, :], 0.0), value, up_sums)
    tl.store(
        out + index * N + rows[:, None],
        epilogue(sums, up_sums, bias, rows[:, None], N, ACTIVATION),
        index < tokens,
    )


def cublas_linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
    y = F.linear(x, weight, bias)
    return y if activation is None else gated_activation(y, activation)


def _fusing_pays(x: Tensor, weight: Tensor) -> bool:
    if _ONE_TILE < len(x) <= _MANY_TOKENS or not hopper_gemm.suits(x, weight):
        return False
    return len(x) > _MANY_TOKENS or hopper_gemm.takes_one_wave(x, weight)


def _general_linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
    tokens, (height, depth) = len(x), weight.shape
    if activation and height >= _MANY_ROWS and _fusing_pays(x, weight):
        return hopper_gemm.linear(x, weight, bias, activation)
    if not (depth and tokens <= _FEW_TOKENS and height >= _MANY_ROWS and weight.itemsize == 2):
        return cublas_linear(x, weight, bias, activation)
    width = height // (2 if activation else 1)
    out = x.new_empty(tokens, width)
    launch(_skinny_gemm, cdiv(width, 64))(
        weight, bias, x.contiguous(), out, tokens, width, depth, activation, _FEW_TOKENS, 64, 128,
        num_warps=4, num_stages=stages(weight.device, 4), **pdl(weight.device),
    )  # fmt: skip
    return out


# The first serves unless start-up finds another to be faster.
CANDIDATES: dict[str, Gemm] = {"general": _general_linear}
CANDIDATES |= {f"{rows} rows": partial(small_batch_linear, rows=rows) for rows in (16, 32)}
DEEP_CANDIDATES: dict[str, Gemm] = {"general": _general_linear, "split-K": split_k_linear}


def _is_deep(weight: Tensor) -> bool:
    """As an MLP's down projection is. Its halves must start at multiples of 16 bytes."""
    height, depth = weight.shape
    return height >= _FEW_ROWS and depth >= max(2 * height, _DEEP) and depth % 16 == 0


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None) -> Tensor:
    if len(x) == 1 and weight.numel():
        return gemv(x, weight, bias, activation)[0]
    if len(x) > 1 and weight.numel() and weight.itemsize == 2:
        if len(x) <= SMALL_BATCHES[-1]:
            return chosen_linear(CANDIDATES, x, weight, bias, activation)
        if len(x) <= LARGE_BATCHES[-1] and _is_deep(weight):
            return chosen_linear(DEEP_CANDIDATES, x, weight, bias, activation)
    return _general_linear(x, weight, bias, activation)


def norm_linear(
    norm: AddNorm, weight: Tensor, bias: Tensor | None = None, activation: str | None = None
) -> tuple[Tensor, Tensor]:
    if len(norm.residual) == 1 and weight.numel():
        return gemv(norm.residual, weight, bias, activation, norm)
    x, residual = add_rms_norm(norm)
    return linear(x, weight, bias, activation), residual
