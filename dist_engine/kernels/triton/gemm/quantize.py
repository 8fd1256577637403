"""Rounds activations to FP8, with a scale for each group of a token's columns, so that no token affects another."""

import triton
import triton.language as tl
from torch import Tensor

from dist_engine.kernels.fp8 import BLOCK, LARGEST, SCALE_ALIGNMENT, SMALLEST_SCALE, Fp8Activations
from dist_engine.kernels.norm import AddNorm
from dist_engine.kernels.precompile import launch
from dist_engine.kernels.triton.activation import apply_gate
from dist_engine.kernels.triton.experts.routing import Routing, has_local_expert
from dist_engine.kernels.triton.launch import await_inputs, cdiv, next_power_of_2, pdl
from dist_engine.kernels.triton.norm import pending_sum

_LARGEST = tl.constexpr(LARGEST)
_SMALLEST_SCALE = tl.constexpr(SMALLEST_SCALE)
_SCALE_ALIGNMENT = tl.constexpr(SCALE_ALIGNMENT)
_VALUES_IN_A_PROGRAM = 2048


@triton.jit
def weight_scale_offsets(rows, columns, K: tl.constexpr, BLOCK_ROWS: tl.constexpr, GROUP: tl.constexpr):
    """Where in `Fp8Tensor.scales` the scale of each weight is. A GROUP of 0 means one scale for a row."""
    if GROUP:
        stride: tl.constexpr = (K + GROUP * _SCALE_ALIGNMENT - 1) // (GROUP * _SCALE_ALIGNMENT) * _SCALE_ALIGNMENT
        rows = rows // BLOCK_ROWS * stride + columns // GROUP
    return rows


@triton.jit
def scale_for(magnitude):
    """The scale that maps this largest magnitude to FP8's largest value."""
    return tl.maximum(magnitude / _LARGEST, _SMALLEST_SCALE)


@triton.jit
def round_rows(x):
    """Return each row in FP8, and its scale."""
    scales = scale_for(tl.max(tl.abs(x), 1))
    return (x * (1 / scales)[:, None]).to(tl.float8e4nv), scales


@triton.jit(do_not_specialize=["token_stride", "group_stride"])
def _quantize(
    x, update, norm_weight, total, normalized, values, scales, token_stride, group_stride, eps, update_scale,
    X_STRIDE: tl.constexpr, WIDTH: tl.constexpr, ACTIVATION: tl.constexpr, GROUPS: tl.constexpr, GROUP: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """A program takes a tile of [groups, columns of a group] of one token. With a norm, that is the whole token."""
    tiles: tl.constexpr = (WIDTH + GROUPS * GROUP - 1) // (GROUPS * GROUP)
    token = (tl.program_id(0) // tiles).to(tl.int64)
    groups = tl.program_id(0) % tiles * GROUPS + tl.arange(0, GROUPS)
    columns = groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    inside = columns < WIDTH
    offsets = token * WIDTH + columns
    await_inputs(PDL)
    row = tl.load(x + token * X_STRIDE + columns, inside, 0.0).to(tl.float32)
    if ACTIVATION is not None:
        up = tl.load(x + token * X_STRIDE + WIDTH + columns, inside, 0.0).to(tl.float32)
        row = apply_gate(row, up, ACTIVATION)
    if update is not None:
        row += tl.load(update + offsets, inside, 0.0).to(tl.float32) * update_scale
        tl.store(total + offsets, row, inside)
    if norm_weight is not None:
        mean_square = tl.sum(tl.sum(row * row, 1), 0) / WIDTH
        row *= tl.rsqrt(mean_square + eps) * tl.load(norm_weight + columns, inside, 0.0).to(tl.float32)
    if normalized is not None:
        tl.store(normalized + offsets, row, inside)
    rounded, group_scales = round_rows(row)
    tl.store(values + offsets, rounded, inside)
    tl.store(scales + token * token_stride + groups * group_stride, group_scales, groups * GROUP < WIDTH)


@triton.jit(do_not_specialize=["first"])
def _quantize_routed(
    x, values, scales, ids, first,
    X_STRIDE: tl.constexpr, WIDTH: tl.constexpr, GROUP: tl.constexpr, EXPERTS: tl.constexpr, TOP_K: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """A program takes one token, as a tile of [groups, columns of a group]."""
    num_groups: tl.constexpr = (WIDTH + GROUP - 1) // GROUP
    token = tl.program_id(0).to(tl.int64)
    await_inputs(PDL)
    if has_local_expert(ids, token, first, EXPERTS, TOP_K):
        groups = tl.arange(0, triton.next_power_of_2(num_groups))
        columns = groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
        row = tl.load(x + token * X_STRIDE + columns, columns < WIDTH, 0.0).to(tl.float32)
        rounded, group_scales = round_rows(row)
        tl.store(values + token * WIDTH + columns, rounded, columns < WIDTH)
        tl.store(scales + token * num_groups + groups, group_scales, groups < num_groups)


def quantize_routed(x: Tensor, routing: Routing, local_experts: int) -> Fp8Activations:
    """Return `x` in FP8. Only the tokens that have a local expert are written, which under wide EP are few."""
    tokens, width = x.shape
    out = Fp8Activations.empty(tokens, width, BLOCK, x.device)
    launch(_quantize_routed, tokens)(
        x, out.values, out.scales, routing.ids, routing.first,
        X_STRIDE=x.stride(0), WIDTH=width, GROUP=BLOCK, EXPERTS=local_experts, TOP_K=routing.ids.shape[1],
        num_warps=8 if width > 2048 else 4, **pdl(x.device),
    )  # fmt: skip
    return out


def _launch(
    x: Tensor, out: Fp8Activations, activation: str | None, norm: AddNorm | None, normalized: Tensor | None
) -> Tensor:
    width = out.values.shape[1]
    update, total = pending_sum(norm)
    group = next_power_of_2(out.group)
    groups = next_power_of_2(cdiv(width, group))
    if norm is None:
        groups = min(groups, cdiv(_VALUES_IN_A_PROGRAM, group))
    norm_weight = norm.weight if norm else None
    eps = norm.eps if norm else 0.0
    update_scale = float(norm.scale) if norm else 1.0
    launch(_quantize, len(x) * cdiv(width, groups * group))(
        x, update, norm_weight, total, normalized, out.values, out.scales, *out.scales.stride(), eps, update_scale,
        X_STRIDE=x.stride(0), WIDTH=width, ACTIVATION=activation, GROUPS=groups, GROUP=group,
        num_warps=min(max(groups * group // 512, 1), 16), **pdl(x.device),
    )  # fmt: skip
    return x if total is None else total


def quantize(x: Tensor, out: Fp8Activations, norm: AddNorm | None = None, normalized: Tensor | None = None) -> Tensor:
    """Fill `out` from `x`, and return `x`.

    With a `norm`, `x` is its residual, the norm's result is what is rounded, and the new residual is returned.
    That result is also written to `normalized`, if given, for layers that read it in 16 bits.
    """
    return _launch(x, out, None, norm, normalized)


def round_to_fp8(x: Tensor) -> Fp8Activations:
    tokens, width = x.shape
    rounded = Fp8Activations.empty(tokens, width, BLOCK, x.device)
    quantize(x, rounded)
    return rounded


def quantize_gated(gate_up: Tensor, activation: str, out: Fp8Activations) -> None:
    """Fill `out` with the gated activation of `gate_up` [tokens, gate | up]."""
    _launch(gate_up, out, activation, None, None)
