import torch
import triton
import triton.language as tl
from torch import Tensor

from dist_engine.kernels.norm import AddNorm
from dist_engine.kernels.precompile import launch
from dist_engine.kernels.triton.launch import await_inputs, next_power_of_2, pdl


@triton.jit
def _rms_norm(
    x, update, weight, total, out, eps, scale,
    X_STRIDE: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside, places = columns < WIDTH, token * WIDTH + columns
    factors = tl.load(weight + columns, inside, 0.0).to(tl.float32)
    await_inputs(PDL)
    row = tl.load(x + token * X_STRIDE + columns, inside, 0.0).to(tl.float32)
    if update is not None:
        row += tl.load(update + places, inside, 0.0).to(tl.float32) * scale
        tl.store(total + places, row, inside)
    tl.store(out + places, row * tl.rsqrt(tl.sum(row * row) / WIDTH + eps) * factors, inside)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return add_rms_norm(AddNorm(x, None, weight, eps))[0]


def add_rms_norm(norm: AddNorm) -> tuple[Tensor, Tensor]:
    if norm.normalized is not None:
        return norm.normalized, norm.residual
    x, (tokens, width) = norm.residual, norm.residual.shape
    (update, total), out, block = pending_sum(norm), x.new_empty(tokens, width), next_power_of_2(width)
    launch(_rms_norm, tokens)(
        x, update, norm.weight, total, out, norm.eps, float(norm.scale), x.stride(0), width, block,
        num_warps=min(max(block // 512, 1), 16), **pdl(x.device),
    )  # fmt: skip
    return out, x if total is None else total


def pending_sum(norm: AddNorm | None) -> tuple[Tensor, Tensor] | tuple[None, None]:
    """The update as a kernel reads it, and room for the sum."""
    if norm is None or norm.update is None:
        return None, None
    update = norm.update.contiguous()
    return update, torch.empty_like(update)


@triton.jit
def _add_normalized(
    residual, update, weight, scale, out, eps, WIDTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr
):
    columns = tl.arange(0, BLOCK)
    inside, places = columns < WIDTH, tl.program_id(0).to(tl.int64) * WIDTH + columns
    factors = tl.load(weight + columns, inside, 0.0).to(tl.float32)
    factor = 1.0 if scale is None else tl.load(scale).to(tl.float32)
    await_inputs(PDL)
    row = tl.load(update + places, inside, 0.0).to(tl.float32)
    total = tl.load(residual + places, inside, 0.0).to(tl.float32)
    tl.store(out + places, (total + row * tl.rsqrt(tl.sum(row * row) / WIDTH + eps) * factors) * factor, inside)


def add_normalized(residual: Tensor, update: Tensor, weight: Tensor, eps: float, scale: Tensor | None = None) -> Tensor:
    tokens, width = residual.shape
    out, block = residual.new_empty(tokens, width), next_power_of_2(width)
    launch(_add_normalized, tokens)(
        residual.contiguous(), update.contiguous(), weight, scale, out, eps, width, block,
        num_warps=min(max(block // 512, 1), 16), **pdl(out.device),
    )  # fmt: skip
    return out


@triton.jit
def _row_squares(row, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    x = tl.load(row + tl.arange(0, BLOCK), tl.arange(0, BLOCK) < WIDTH, 0.0).to(tl.float32)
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
    """`q` and `k` are columns of one tensor."""
    out, widths = q.new_empty(len(q), 2, dtype=torch.float32), (q.shape[1] * q.shape[2], k.shape[1] * k.shape[2])
    launch(_sum_squares, len(q))(
        q, k, out, q_share, k_share, k.stride(0), *widths, *map(next_power_of_2, widths), num_warps=8, **pdl(q.device)
    )
    return out
