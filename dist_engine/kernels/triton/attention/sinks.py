"""Scales attention's outputs by the share of the softmax that the sinks leave to the keys."""

import triton
import triton.language as tl
from torch import Tensor

from dist_engine.kernels.precompile import launch
from dist_engine.kernels.triton.launch import await_inputs, cdiv, next_power_of_2, pdl

_TILE_HEADS = 16


@triton.jit
def _apply_sinks(
    x, lse, sinks, out, HEADS: tl.constexpr, DIM: tl.constexpr, TILE_HEADS: tl.constexpr, BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    heads = tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS)
    columns = tl.arange(0, BLOCK)[None, :]
    token_heads = tl.program_id(0).to(tl.int64) * HEADS + heads
    head_sinks = tl.load(sinks + heads, heads < HEADS, 0.0)
    await_inputs(PDL)
    share = tl.sigmoid(tl.load(lse + token_heads, heads < HEADS, 0.0) - head_sinks)[:, None]
    offsets = token_heads[:, None] * DIM + columns
    mask = (heads < HEADS)[:, None] & (columns < DIM)
    tl.store(out + offsets, tl.load(x + offsets, mask).to(tl.float32) * share, mask)


def apply_sinks(out: Tensor, lse: Tensor, sinks: Tensor) -> Tensor:
    tokens, heads, dim = out.shape
    scaled = out.new_empty(out.shape)
    if heads:
        launch(_apply_sinks, tokens, cdiv(heads, _TILE_HEADS))(
            out.contiguous(), lse.contiguous(), sinks, scaled, heads, dim, _TILE_HEADS, next_power_of_2(dim),
            **pdl(out.device),
        )  # fmt: skip
    return scaled
