"""Experts whose quantized weights are unpacked in registers, with inputs that keep their 16 bits."""

import triton
import triton.language as tl
from torch import Tensor

from dist_engine.kernels.packed import PackedTensor
from dist_engine.kernels.precompile import launch
from dist_engine.kernels.triton.activation import epilogue
from dist_engine.kernels.triton.experts.routing import Routing, find_tile
from dist_engine.kernels.triton.gemm.unpack import Quantized, operands
from dist_engine.kernels.triton.gemm.weight_only import multiply
from dist_engine.kernels.triton.gemm.weight_only_tiles import WeightOnlyTiling
from dist_engine.kernels.triton.launch import await_inputs, cdiv, pdl


@triton.jit(do_not_specialize=["first", "tokens"])
def _gemm(
    values, scales, factors, bias, x, out, ids, routing_weights, lists, counts, first, tokens,
    EXPERTS: tl.constexpr, OUTPUTS_PER_INPUT: tl.constexpr, N: tl.constexpr, K: tl.constexpr, WIDTH: tl.constexpr,
    KIND: tl.constexpr, BLOCK_ROWS: tl.constexpr, GROUP: tl.constexpr, ACTIVATION: tl.constexpr, TILE_M: tl.constexpr,
    ROWS: tl.constexpr, SLICES: tl.constexpr, DEPTH: tl.constexpr, STAGES: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program takes a tile of one expert's assignments. With no `lists`, each assignment is a tile."""
    await_inputs(PDL)
    gated: tl.constexpr = ACTIVATION is not None
    height: tl.constexpr = 2 * N if gated else N
    tile_n: tl.constexpr = ROWS // SLICES // (2 if gated else 1)
    tile = tl.program_id(0) // tl.cdiv(N, tile_n)
    first_output = tl.program_id(0) % tl.cdiv(N, tile_n) * tile_n
    if lists is None:
        expert, first_position, length = tl.load(ids + tile) - first, 0, 1
    else:
        expert, first_position, length = find_tile(counts, tile, EXPERTS, TILE_M)
    if (expert < 0) | (expert >= EXPERTS):
        return
    positions = first_position + tl.arange(0, TILE_M)
    slice_positions = first_position + tl.arange(0, TILE_M * SLICES) // SLICES
    if lists is None:
        assignments = tile + positions
        slice_assignments = tile + slice_positions
    else:
        assignments = tl.load(lists + expert * tokens + positions, positions < length, 0)
        slice_assignments = tl.load(lists + expert * tokens + slice_positions, slice_positions < length, 0)
    x_rows = slice_assignments.to(tl.int64) // OUTPUTS_PER_INPUT
    y, up = multiply(
        (values, scales, factors), expert * height, first_output, x, x_rows, slice_positions < length, None, 0, K,
        EXPERTS * height, N, K, WIDTH, KIND, BLOCK_ROWS, GROUP, gated, ROWS, SLICES, DEPTH, STAGES,
    )  # fmt: skip
    outputs = first_output + tl.arange(0, tile_n)[:, None]
    y = epilogue(y, up, bias, expert * height + tl.minimum(outputs, N - 1), N, ACTIVATION)
    if not gated:
        y *= tl.load(routing_weights + assignments)[None, :]
    tl.store(out + assignments[None, :].to(tl.int64) * N + outputs, y, (outputs < N) & (positions < length)[None, :])


def gemm(
    x: Tensor,
    matrices: Quantized,
    bias: Tensor | None,
    activation: str | None,
    routing: Routing,
    tiling: WeightOnlyTiling,
) -> Tensor:
    """Return [assignments, outputs]. With an `activation`, `x` has a row for each token, and else for each of those."""
    local_experts, height, _ = matrices.shape
    tokens, top_k = routing.ids.shape
    assignments = tokens * top_k
    if isinstance(matrices, PackedTensor) and matrices.order is not None:
        # Each expert has its own activation order, so each assignment gets its own copy of the inputs.
        orders = matrices.order[(routing.ids - routing.first).clamp_(0, local_experts - 1)]
        x = x.gather(1, orders.view(len(x), -1).long()).view(assignments, -1)
    *matrix, kind, block_rows, group, depth = operands(matrices)
    out = x.new_empty(assignments, height // 2 if activation else height)
    tiles = assignments if routing.lists is None else routing.most_tiles(local_experts, tiling.tokens)
    launch(_gemm, tiles * cdiv(height * tiling.slices, tiling.rows))(
        *matrix, bias, x.contiguous(), out, routing.ids, routing.weights, routing.lists, routing.counts, routing.first,
        tokens, EXPERTS=local_experts, OUTPUTS_PER_INPUT=assignments // len(x), N=out.shape[1], K=depth,
        WIDTH=x.shape[1], KIND=kind, BLOCK_ROWS=block_rows, GROUP=group, ACTIVATION=activation, TILE_M=tiling.tokens,
        ROWS=tiling.rows, SLICES=tiling.slices, DEPTH=tiling.depth, STAGES=tiling.stages,
        num_warps=tiling.warps, **pdl(x.device),
    )  # fmt: skip
    return out
