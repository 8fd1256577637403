"""Unquantized linear layers. Our kernels take batches that reading the weights limits, and cuBLAS most others."""

from functools import partial

import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from dist_engine.kernels.choices import LARGE_BATCHES, SMALL_BATCHES, Gemm, chosen_linear
from dist_engine.kernels.norm import AddNorm
from dist_engine.kernels.precompile import launch
from dist_engine.kernels.triton.activation import epilogue, gated_activation
from dist_engine.kernels.triton.gemm import hopper_gemm
from dist_engine.kernels.triton.gemm.gemv import gemv
from dist_engine.kernels.triton.gemm.small_batch import small_batch_linear
from dist_engine.kernels.triton.gemm.split_k import split_k_linear
from dist_engine.kernels.triton.launch import await_inputs, cdiv, pdl, stages
from dist_engine.kernels.triton.norm import add_rms_norm

# With more tokens cuBLAS is as fast as `_skinny_gemm`.
_MAX_SKINNY_TOKENS = 32
_SKINNY_TILE_N = 64
_SKINNY_TILE_K = 128
# With fewer rows cuBLAS is faster than the kernels that fuse the activation, since it also splits K.
_MIN_FUSED_ROWS = 6144
# Between these counts of tokens, cuBLAS and a kernel for the activation are faster than Hopper's fused GEMM.
_ONE_TILE_TOKENS = 128
_LONG_STEP_TOKENS = 1024
# Split-K is not tried with fewer columns, where it has little to gain, or with fewer rows, as a router has.
_MIN_SPLIT_K_COLUMNS = 4096
_MIN_SPLIT_K_ROWS = 1024


@triton.jit(do_not_specialize=["tokens"])
def _skinny_gemm(
    weight, bias, x, out, tokens,
    N: tl.constexpr, K: tl.constexpr, ACTIVATION: tl.constexpr, TILE_M: tl.constexpr, TILE_N: tl.constexpr,
    TILE_K: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program takes TILE_N outputs of all tokens."""
    rows = tl.minimum(tl.program_id(0) * TILE_N + tl.arange(0, TILE_N), N - 1)
    k = tl.arange(0, TILE_K)
    await_inputs(PDL)
    token = tl.arange(0, TILE_M)[None, :]
    w_pointers = weight + rows[:, None].to(tl.int64) * K + k[None, :]
    x_pointers = x + token * K + k[:, None]
    acc = tl.zeros([TILE_N, TILE_M], tl.float32)
    up_acc = tl.zeros([TILE_N, TILE_M], tl.float32)
    for k_start in range(0, K, TILE_K):
        k_mask = (k_start + k < K) | (K % TILE_K == 0)
        inputs = tl.load(x_pointers + k_start, k_mask[:, None] & (token < tokens), 0.0)
        w = tl.load(w_pointers + k_start, k_mask[None, :], 0.0)
        acc = tl.dot(w, inputs, acc)
        if ACTIVATION is not None:
            w_up = tl.load(w_pointers + N * K + k_start, k_mask[None, :], 0.0)
            up_acc = tl.dot(w_up, inputs, up_acc)
    pointers = out + token * N + rows[:, None]
    tl.store(pointers, epilogue(acc, up_acc, bias, rows[:, None], N, ACTIVATION), token < tokens)


def _skinny_linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
    tokens = len(x)
    all_rows, k = weight.shape
    n = all_rows // 2 if activation else all_rows
    out = x.new_empty(tokens, n)
    launch(_skinny_gemm, cdiv(n, _SKINNY_TILE_N))(
        weight, bias, x.contiguous(), out, tokens, n, k, activation, _MAX_SKINNY_TOKENS, _SKINNY_TILE_N, _SKINNY_TILE_K,
        num_warps=4, num_stages=stages(weight.device, 4), **pdl(weight.device),
    )  # fmt: skip
    return out


def cublas_linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
    y = F.linear(x, weight, bias)
    return y if activation is None else gated_activation(y, activation)


def _hopper_gemm_pays(x: Tensor, weight: Tensor) -> bool:
    tokens = len(x)
    if _ONE_TILE_TOKENS < tokens <= _LONG_STEP_TOKENS or not hopper_gemm.suits(x, weight):
        return False
    return tokens > _LONG_STEP_TOKENS or hopper_gemm.takes_one_wave(x, weight)


def _general_linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
    """Choose a kernel by the shapes alone."""
    all_rows, k = weight.shape
    if all_rows >= _MIN_FUSED_ROWS:
        if activation and _hopper_gemm_pays(x, weight):
            return hopper_gemm.linear(x, weight, bias, activation)
        if k > 0 and len(x) <= _MAX_SKINNY_TOKENS and weight.itemsize == 2:
            return _skinny_linear(x, weight, bias, activation)
    return cublas_linear(x, weight, bias, activation)


# The first serves unless start-up finds another to be faster.
CANDIDATES: dict[str, Gemm] = {"general": _general_linear}
CANDIDATES |= {f"{rows} rows": partial(small_batch_linear, rows=rows) for rows in (16, 32)}
DEEP_CANDIDATES: dict[str, Gemm] = {"general": _general_linear, "split-K": split_k_linear}


def _suits_split_k(weight: Tensor) -> bool:
    """Whether K is long for the rows, as in an MLP's down projection. Its halves must be aligned to 16 bytes."""
    rows, k = weight.shape
    return rows >= _MIN_SPLIT_K_ROWS and k >= max(2 * rows, _MIN_SPLIT_K_COLUMNS) and k % 16 == 0


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None) -> Tensor:
    if len(x) == 1 and weight.numel():
        return gemv(x, weight, bias, activation)[0]
    if len(x) > 1 and weight.numel() and weight.itemsize == 2:
        if len(x) <= SMALL_BATCHES[-1]:
            return chosen_linear(CANDIDATES, x, weight, bias, activation)
        if len(x) <= LARGE_BATCHES[-1] and _suits_split_k(weight):
            return chosen_linear(DEEP_CANDIDATES, x, weight, bias, activation)
    return _general_linear(x, weight, bias, activation)


def norm_linear(
    norm: AddNorm, weight: Tensor, bias: Tensor | None = None, activation: str | None = None
) -> tuple[Tensor, Tensor]:
    if len(norm.residual) == 1 and weight.numel():
        return gemv(norm.residual, weight, bias, activation, norm)
    x, residual = add_rms_norm(norm)
    return linear(x, weight, bias, activation), residual
