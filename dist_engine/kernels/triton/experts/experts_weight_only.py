"""Experts whose quantized weights are unpacked in registers, with inputs that keep their 16 bits."""

import triton
import triton.language as tl
from torch import Tensor

from dist_engine.kernels.packed import PackedTensor
from dist_engine.kernels.precompile import launch
from dist_engine.kernels.triton.activation import epilogue
from dist_engine.kernels.triton.experts.routing import Routing, find_tile
from dist_engine.kernels.triton.gemm.unpack import Quantized, weight_operands
from dist_engine.kernels.triton.gemm.weight_only import k_loop
from dist_engine.kernels.triton.gemm.weight_only_tiles import WeightOnlyTiling
from dist_engine.kernels.triton.launch import await_inputs, cdiv, pdl


@triton.jit(do_not_specialize=["first_expert", "tokens"])
def _gemm(
    values, scales, row_scales, bias, x, out, topk_ids, topk_weights, lists, counts, first_expert, tokens,
    EXPERTS: tl.constexpr, OUTPUTS_PER_INPUT: tl.constexpr, N: tl.constexpr, K: tl.constexpr, X_WIDTH: tl.constexpr,
    KIND: tl.constexpr, BLOCK_ROWS: tl.constexpr, GROUP: tl.constexpr, ACTIVATION: tl.constexpr, TILE_M: tl.constexpr,
    TILE_ROWS: tl.constexpr, SLICES: tl.constexpr, TILE_K: tl.constexpr, STAGES: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program takes a tile of one expert's list of assignments. With no `lists`, each assignment is a tile."""
    await_inputs(PDL)
    gated: tl.constexpr = ACTIVATION is not None
    expert_rows: tl.constexpr = 2 * N if gated else N
    tile_n: tl.constexpr = TILE_ROWS // SLICES // (2 if gated else 1)
    tile = tl.program_id(0) // tl.cdiv(N, tile_n)
    first_output = tl.program_id(0) % tl.cdiv(N, tile_n) * tile_n
    if lists is None:
        expert = tl.load(topk_ids + tile) - first_expert
        first_position = 0
        length = 1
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
    first_row = expert * expert_rows
    y, up = k_loop(
        (values, scales, row_scales), first_row, first_output, x, x_rows, slice_positions < length, None, 0, K,
        EXPERTS * expert_rows, N, K, X_WIDTH, KIND, BLOCK_ROWS, GROUP, gated, TILE_ROWS, SLICES, TILE_K, STAGES,
    )  # fmt: skip
    outputs = first_output + tl.arange(0, tile_n)[:, None]
    y = epilogue(y, up, bias, first_row + tl.minimum(outputs, N - 1), N, ACTIVATION)
    if not gated:
        y *= tl.load(topk_weights + assignments)[None, :]
    tl.store(out + assignments[None, :].to(tl.int64) * N + outputs, y, (outputs < N) & (positions < length)[None, :])


def gemm(
    x: Tensor,
    matrices: Quantized,
    bias: Tensor | None,
    activation: str | None,
    routing: Routing,
    tiling: WeightOnlyTiling,
) -> Tensor:
    """Return [assignments, outputs]. With an `activation`, `x` is [tokens, K], and without one [assignments, K]."""
    local_experts, expert_rows, _ = matrices.shape
    tokens, top_k = routing.ids.shape
    assignments = tokens * top_k
    if isinstance(matrices, PackedTensor) and matrices.order is not None:
        # Each expert has its own activation order, so each assignment gets its own copy of the inputs.
        local_ids = (routing.ids - routing.first).clamp_(0, local_experts - 1)
        columns = matrices.order[local_ids].view(len(x), -1).long()
        x = x.gather(1, columns).view(assignments, -1)
    matrix = weight_operands(matrices)
    n = expert_rows // 2 if activation else expert_rows
    out = x.new_empty(assignments, n)
    tiles = assignments if routing.lists is None else routing.most_tiles(local_experts, tiling.tokens)
    launch(_gemm, tiles * cdiv(expert_rows * tiling.slices, tiling.rows))(
        matrix.values, matrix.scales, matrix.row_scales, bias, x.contiguous(), out, routing.ids, routing.weights,
        routing.lists, routing.counts, routing.first, tokens,
        EXPERTS=local_experts, OUTPUTS_PER_INPUT=assignments // len(x), N=n, K=matrix.k, X_WIDTH=x.shape[1],
        KIND=matrix.kind, BLOCK_ROWS=matrix.block_rows, GROUP=matrix.group, ACTIVATION=activation,
        TILE_M=tiling.tokens, TILE_ROWS=tiling.rows, SLICES=tiling.slices, TILE_K=tiling.k, STAGES=tiling.stages,
        num_warps=tiling.warps, **pdl(x.device),
    )  # fmt: skip
    return out
