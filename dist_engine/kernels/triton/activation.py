"""Gated activations, as kernels of their own and as the epilogue of a GEMM."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dist_engine.kernels.activation import SILU_LIMIT, SWIGLU_ALPHA, SWIGLU_LIMIT
from dist_engine.kernels.precompile import launch
from dist_engine.kernels.triton.launch import await_inputs, cdiv, pdl

_ALPHA = tl.constexpr(SWIGLU_ALPHA)
_LIMIT = tl.constexpr(SWIGLU_LIMIT)
_SILU_LIMIT = tl.constexpr(SILU_LIMIT)
_BLOCK = 1024


@triton.jit
def activate(x, ACTIVATION: tl.constexpr):
    if ACTIVATION == "silu":
        x = x * tl.sigmoid(x)
    elif ACTIVATION == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif ACTIVATION == "gelu_tanh":
        x = x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    else:  # ReLU
        x = tl.maximum(x, 0.0)
    return x


@triton.jit
def apply_gate(gate, up, ACTIVATION: tl.constexpr):
    if ACTIVATION == "clamped_swiglu":
        gate = tl.minimum(gate, _LIMIT, tl.PropagateNan.ALL)
        activated = gate * tl.sigmoid(gate * _ALPHA)
        y = activated * (tl.clamp(up, -_LIMIT, _LIMIT, tl.PropagateNan.ALL) + 1)
    elif ACTIVATION == "clamped_silu":
        gate = tl.minimum(gate, _SILU_LIMIT, tl.PropagateNan.ALL)
        y = gate * tl.sigmoid(gate) * tl.clamp(up, -_SILU_LIMIT, _SILU_LIMIT, tl.PropagateNan.ALL)
    else:
        y = activate(gate, ACTIVATION) * up
    return y


@triton.jit
def epilogue(y, up, bias, rows, N: tl.constexpr, ACTIVATION: tl.constexpr):
    """Apply a GEMM's bias and gated activation. `y` are the sums of `rows`, and `up` those of the rows N further on."""
    if bias is not None:
        y += tl.load(bias + rows).to(tl.float32)
    if ACTIVATION is not None:
        if bias is not None:
            up += tl.load(bias + N + rows).to(tl.float32)
        y = apply_gate(y, up, ACTIVATION)
    return y


@triton.jit
def _gated_activation(
    gate_up, out, WIDTH: tl.constexpr, ACTIVATION: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr
):
    await_inputs(PDL)
    programs_per_token: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    token = (tl.program_id(0) // programs_per_token).to(tl.int64)
    columns = tl.program_id(0) % programs_per_token * BLOCK + tl.arange(0, BLOCK)
    mask = columns < WIDTH
    gate = tl.load(gate_up + token * 2 * WIDTH + columns, mask).to(tl.float32)
    up = tl.load(gate_up + token * 2 * WIDTH + WIDTH + columns, mask).to(tl.float32)
    tl.store(out + token * WIDTH + columns, apply_gate(gate, up, ACTIVATION), mask)


def gated_activation(gate_up: Tensor, activation: str) -> Tensor:
    tokens = len(gate_up)
    width = gate_up.shape[1] // 2
    out = torch.empty(tokens, width, dtype=gate_up.dtype, device=gate_up.device)
    launch(_gated_activation, tokens * cdiv(width, _BLOCK))(gate_up, out, width, activation, _BLOCK, **pdl(out.device))
    return out


@triton.jit
def _sigmoid_gate(x, gate, out, GATE_STRIDE: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr):
    await_inputs(PDL)
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    factors = tl.sigmoid(tl.load(gate + token * GATE_STRIDE + columns, columns < WIDTH).to(tl.float32))
    offsets = token * WIDTH + columns
    tl.store(out + offsets, tl.load(x + offsets, columns < WIDTH) * factors, columns < WIDTH)


def sigmoid_gate(x: Tensor, gate: Tensor) -> Tensor:
    tokens, width = x.shape
    out = x.new_empty(tokens, width)
    launch(_sigmoid_gate, tokens, cdiv(width, _BLOCK))(
        x.contiguous(), gate, out, gate.stride(0), width, _BLOCK, **pdl(x.device)
    )
    return out
