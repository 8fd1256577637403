"""RMSNorm, alone and with a residual add. A program takes one token."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dist_engine.kernels.norm import AddNorm
from dist_engine.kernels.precompile import launch
from dist_engine.kernels.triton.launch import await_inputs, next_power_of_2, pdl


def pending_sum(norm: AddNorm | None) -> tuple[Tensor, Tensor] | tuple[None, None]:
    """Return the contiguous update and an empty tensor for the new residual, if there is an update to add."""
    if norm is None or norm.update is None:
        return None, None
    update = norm.update.contiguous()
    return update, torch.empty_like(update)


def norm_operands(norm: AddNorm | None) -> tuple[Tensor | None, float, float]:
    """Return the weight, epsilon and the update's scale, for a kernel in which the norm is optional."""
    if norm is None:
        return None, 0.0, 1.0
    return norm.weight, norm.eps, float(norm.scale)


def _warps(block: int) -> int:
    return min(max(block // 512, 1), 16)


@triton.jit
def _rms_norm(
    residual, update, weight, new_residual, out, eps, update_scale,
    RESIDUAL_STRIDE: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    mask = columns < WIDTH
    offsets = token * WIDTH + columns
    w = tl.load(weight + columns, mask, 0.0).to(tl.float32)
    await_inputs(PDL)
    x = tl.load(residual + token * RESIDUAL_STRIDE + columns, mask, 0.0).to(tl.float32)
    if update is not None:
        x += tl.load(update + offsets, mask, 0.0).to(tl.float32) * update_scale
        tl.store(new_residual + offsets, x, mask)
    tl.store(out + offsets, x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * w, mask)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return add_rms_norm(AddNorm(x, None, weight, eps))[0]


def add_rms_norm(norm: AddNorm) -> tuple[Tensor, Tensor]:
    residual = norm.residual
    if norm.normalized is not None:
        return norm.normalized, residual
    tokens, width = residual.shape
    update, new_residual = pending_sum(norm)
    out = residual.new_empty(tokens, width)
    block = next_power_of_2(width)
    launch(_rms_norm, tokens)(
        residual, update, norm.weight, new_residual, out, norm.eps, float(norm.scale), residual.stride(0), width, block,
        num_warps=_warps(block), **pdl(residual.device),
    )  # fmt: skip
    return out, residual if new_residual is None else new_residual


@triton.jit
def _add_normalized(
    residual, update, weight, scale, out, eps, WIDTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr
):
    columns = tl.arange(0, BLOCK)
    mask = columns < WIDTH
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + columns
    w = tl.load(weight + columns, mask, 0.0).to(tl.float32)
    out_scale = 1.0 if scale is None else tl.load(scale).to(tl.float32)
    await_inputs(PDL)
    x = tl.load(update + offsets, mask, 0.0).to(tl.float32)
    old_residual = tl.load(residual + offsets, mask, 0.0).to(tl.float32)
    pointers = out + offsets
    normalized = x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * w
    tl.store(pointers, (old_residual + normalized) * out_scale, mask)


def add_normalized(residual: Tensor, update: Tensor, weight: Tensor, eps: float, scale: Tensor | None = None) -> Tensor:
    tokens, width = residual.shape
    out = residual.new_empty(tokens, width)
    block = next_power_of_2(width)
    launch(_add_normalized, tokens)(
        residual.contiguous(), update.contiguous(), weight, scale, out, eps, width, block,
        num_warps=_warps(block), **pdl(out.device),
    )  # fmt: skip
    return out


@triton.jit
def _row_squares(row, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    x = tl.load(row + columns, columns < WIDTH, 0.0).to(tl.float32)
    return tl.sum(x * x)


@triton.jit
def _sum_squares(
    q, k, out, q_share, k_share, STRIDE: tl.constexpr, Q_WIDTH: tl.constexpr, K_WIDTH: tl.constexpr,
    Q_BLOCK: tl.constexpr, K_BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    await_inputs(PDL)
    token = tl.program_id(0).to(tl.int64)
    tl.store(out + 2 * token, _row_squares(q + token * STRIDE, Q_WIDTH, Q_BLOCK) * q_share)
    tl.store(out + 2 * token + 1, _row_squares(k + token * STRIDE, K_WIDTH, K_BLOCK) * k_share)


def sum_squares(q: Tensor, k: Tensor, q_share: float, k_share: float) -> Tensor:
    """`q` and `k` must be columns of one tensor, since the kernel takes one stride for both."""
    tokens = len(q)
    q_width = q.shape[1] * q.shape[2]
    k_width = k.shape[1] * k.shape[2]
    out = q.new_empty(tokens, 2, dtype=torch.float32)
    launch(_sum_squares, tokens)(
        q, k, out, q_share, k_share, k.stride(0), q_width, k_width, next_power_of_2(q_width), next_power_of_2(k_width),
        num_warps=8, **pdl(q.device),
    )  # fmt: skip
    return out
