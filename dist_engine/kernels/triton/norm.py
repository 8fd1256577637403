import torch
import triton
import triton.language as tl
from torch import Tensor

from dist_engine.kernels.ahead import launch
from dist_engine.kernels.norm import AddNorm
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
