import torch
import triton
import triton.language as tl
from torch import Tensor

from dist_engine.kernels.ahead import launch
from dist_engine.kernels.triton.launch import await_inputs, cdiv, next_power_of_2, pdl


@triton.jit
def _rms_norm(
    x,
    weight,
    residual,
    out,
    eps,
    scale,
    X_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    norm_weight = tl.load(weight + columns, inside, 0.0).to(tl.float32)
    await_inputs(PDL)
    row = tl.load(x + token * X_STRIDE + columns, inside, 0.0).to(tl.float32)
    if residual is not None:
        place = residual + token * WIDTH + columns
        row = tl.load(place, inside, 0.0).to(tl.float32) + row * scale
        tl.store(place, row, inside)
    tl.store(out + token * WIDTH + columns, row * tl.rsqrt(tl.sum(row * row) / WIDTH + eps) * norm_weight, inside)


def rms_norm(x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None, scale: float = 1.0) -> Tensor:
    tokens, width = x.shape
    out, block = x.new_empty(tokens, width), next_power_of_2(width)
    warps = min(max(block // 512, 1), 16)
    launch(_rms_norm, tokens)(
        x, weight, residual, out, eps, float(scale), x.stride(0), width, block, num_warps=warps, **pdl(x.device)
    )
    return out


@triton.jit
def activate(x, ACTIVATION: tl.constexpr):
    if ACTIVATION == "silu":
        x = x * tl.sigmoid(x)
    elif ACTIVATION == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif ACTIVATION == "gelu_tanh":
        x = x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    else:
        x = tl.maximum(x, 0.0)
    return x


@triton.jit
def epilogue(y, up, bias, rows, N: tl.constexpr, ACTIVATION: tl.constexpr):
    if bias is not None:
        y += tl.load(bias + rows).to(tl.float32)
    if ACTIVATION is not None:
        if bias is not None:
            up += tl.load(bias + N + rows).to(tl.float32)
        y = activate(y, ACTIVATION) * up
    return y


@triton.jit
def _gated_activation(
    gate_up, out, WIDTH: tl.constexpr, ACTIVATION: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr
):
    await_inputs(PDL)
    parts: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    token = (tl.program_id(0) // parts).to(tl.int64)
    columns = tl.program_id(0) % parts * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    gate = tl.load(gate_up + token * 2 * WIDTH + columns, inside).to(tl.float32)
    up = tl.load(gate_up + token * 2 * WIDTH + WIDTH + columns, inside).to(tl.float32)
    tl.store(out + token * WIDTH + columns, activate(gate, ACTIVATION) * up, inside)


def gated_activation(gate_up: Tensor, activation: str) -> Tensor:
    tokens, width = gate_up.shape[0], gate_up.shape[1] // 2
    out = torch.empty(tokens, width, dtype=gate_up.dtype, device=gate_up.device)
    launch(_gated_activation, tokens * cdiv(width, 1024))(gate_up, out, width, activation, 1024, **pdl(out.device))
    return out
