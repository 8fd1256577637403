"""Block-FP8 experts for long steps on Hopper, in Gluon.

A program takes a share of the jobs. A job is one tile of an expert's assignments times some panels of its weights.
A panel is two blocks of rows: one of the gate and one of the up projection, or two of the down matrix.

    ring slot:  | inputs 64 x 128 | inputs 64 x 128 | weights 128 x 128 | weights 128 x 128 |

One warp group fills a ring of such slots. Two others each multiply one half of the inputs by both blocks. While one
scales its products, the other has the tensor cores.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from dist_engine.kernels.fp8 import Fp8Activations, Fp8Tensor
from dist_engine.kernels.precompile import launch
from dist_engine.kernels.triton.activation import apply_gate
from dist_engine.kernels.triton.experts.routing import Routing, find_tile
from dist_engine.kernels.triton.gemm.quantize import scale_for, weight_scale_offsets
from dist_engine.kernels.triton.gluon_names import async_load, tma_load
from dist_engine.kernels.triton.launch import await_inputs, multiprocessors, pdl

TILE_SIZE = 128
# Up to here, a job takes two panels, over which it spreads the cost of reading its tile.
_SHORT_K = 256
# From here on, each job of the gate-up GEMM gets a program of its own.
_LONG_K = 4096
_HALF_TILE = gl.constexpr(TILE_SIZE // 2)
_BLOCK = gl.constexpr(128)
_SLOTS = gl.constexpr(4)
_SWIZZLED = gl.NVMMASharedLayout(128, 8, 2)
_MMA = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 32]))
# Each thread takes 16 bytes of a row.
_FP8_ROWS = gl.constexpr(gl.BlockedLayout([1, 16], [4, 8], [4, 1], [1, 0]))
_WIDE_ROWS = gl.constexpr(gl.BlockedLayout([1, 8], [2, 16], [4, 1], [1, 0]))


class ExpertTiles(NamedTuple):
    """The experts' lists of assignments, cut into tiles."""

    experts: Tensor  # int32 [most tiles], counted from the first local expert
    assignments: Tensor  # int32 [most tiles, tile size], padded with -1
    num_tiles: Tensor  # int32 [1]: how many tiles there are


@triton.jit(do_not_specialize=["tokens"])
def _cut_tiles(
    lists, counts, tile_experts, tile_assignments, tile_count, tokens,
    EXPERTS: tl.constexpr, TILE_SIZE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    await_inputs(PDL)
    tile = tl.program_id(0)
    expert, start, length = find_tile(counts, tile, EXPERTS, TILE_SIZE)
    positions = start + tl.arange(0, TILE_SIZE)
    assignments = tl.load(lists + expert * tokens + positions, positions < length, -1)
    tl.store(tile_experts + tile, expert)
    tl.store(tile_assignments + tile * TILE_SIZE + tl.arange(0, TILE_SIZE), assignments)
    if tile == 0:
        experts = tl.arange(0, triton.next_power_of_2(EXPERTS))
        tl.store(tile_count, tl.sum(tl.cdiv(tl.load(counts + experts, experts < EXPERTS, 0), TILE_SIZE)))


def cut_tiles(routing: Routing, local_experts: int) -> ExpertTiles:
    max_tiles = routing.most_tiles(local_experts, TILE_SIZE)
    tiles = ExpertTiles(
        experts=routing.ids.new_empty(max_tiles),
        assignments=routing.ids.new_empty(max_tiles, TILE_SIZE),
        num_tiles=routing.ids.new_empty(1),
    )
    launch(_cut_tiles, max_tiles)(
        routing.lists, routing.counts, *tiles, len(routing.ids),
        EXPERTS=local_experts, TILE_SIZE=TILE_SIZE, num_warps=1, **pdl(routing.ids.device),
    )  # fmt: skip
    return tiles


@gluon.jit
def _load_assignments(tile_assignments, tile, half, LAYOUT: gl.constexpr):
    rows = gl.arange(0, _HALF_TILE, gl.SliceLayout(1, LAYOUT))
    return gl.load(tile_assignments + (2 * tile + half) * _HALF_TILE + rows)


@gluon.jit
def _panel_rows(expert, panel, N: gl.constexpr, GATED: gl.constexpr):
    """Return the first row of each of a panel's blocks, in the stack of all local experts' matrices."""
    if GATED:
        first_row = expert * 2 * N + panel * _BLOCK
        second_row = first_row + N
    else:
        first_row = expert * N + panel * 2 * _BLOCK
        second_row = first_row + _BLOCK
    return first_row, second_row


@gluon.jit
def _fill_ring(
    x, descriptor, tiles, num_jobs, ring,
    N: gl.constexpr, K: gl.constexpr, GATED: gl.constexpr, OUTPUTS_PER_INPUT: gl.constexpr,
    JOBS_PER_TILE: gl.constexpr, PANELS_PER_JOB: gl.constexpr,
):  # fmt: skip
    tile_experts, tile_assignments = tiles
    inputs, weights, full, empty = ring
    columns = gl.arange(0, _BLOCK, gl.SliceLayout(0, _FP8_ROWS))[None, :]
    step = 0
    for job in range(gl.program_id(0), num_jobs, gl.num_programs(0)):
        tile = job // JOBS_PER_TILE
        expert = gl.load(tile_experts + tile)
        upper = _load_assignments(tile_assignments, tile, 0, _FP8_ROWS)[:, None]
        lower = _load_assignments(tile_assignments, tile, 1, _FP8_ROWS)[:, None]
        for panel in range(job % JOBS_PER_TILE * PANELS_PER_JOB, (job % JOBS_PER_TILE + 1) * PANELS_PER_JOB):
            first_row, second_row = _panel_rows(expert, panel, N, GATED)
            for start in range(0, K, _BLOCK):
                slot = step % _SLOTS
                mbarrier.wait(empty.index(slot), (step // _SLOTS & 1) ^ 1)
                mbarrier.expect(full.index(slot), 2 * _BLOCK * _BLOCK)
                tma_load(descriptor, [first_row, start], full.index(slot), weights.index(2 * slot))
                tma_load(descriptor, [second_row, start], full.index(slot), weights.index(2 * slot + 1))
                sources = x + start + columns
                async_load(inputs.index(2 * slot), sources + (upper // OUTPUTS_PER_INPUT).to(gl.int64) * K, upper >= 0)
                async_load(
                    inputs.index(2 * slot + 1), sources + (lower // OUTPUTS_PER_INPUT).to(gl.int64) * K, lower >= 0
                )
                async_copy.mbarrier_arrive(full.index(slot), increment_count=False)
                step += 1


@gluon.jit
def _products(inputs, weights):
    unset = gl.zeros([_HALF_TILE, _BLOCK], gl.float32, _MMA)
    pending = warpgroup_mma(inputs, weights.permute([1, 0]), unset, use_acc=False, is_async=True)
    return warpgroup_mma_wait(0, [pending])


@gluon.jit
def _multiply_panel(x_scales, scales, first_row, second_row, ring, step, HALF: gl.constexpr, K: gl.constexpr):
    """Return the sums for each of a panel's blocks. `x_scales` points at each input row's first scale."""
    inputs, weights, full, empty = ring
    first_sums = gl.zeros([_HALF_TILE, _BLOCK], gl.float32, _MMA)
    second_sums = gl.zeros([_HALF_TILE, _BLOCK], gl.float32, _MMA)
    for start in range(0, K, _BLOCK):
        input_scales = gl.load(x_scales + start // _BLOCK)
        first_scale = gl.load(scales + weight_scale_offsets(first_row, start, K, _BLOCK, _BLOCK))
        second_scale = gl.load(scales + weight_scale_offsets(second_row, start, K, _BLOCK, _BLOCK))
        slot = step % _SLOTS
        mbarrier.wait(full.index(slot), step // _SLOTS & 1)
        fence_async_shared()
        products = _products(inputs.index(2 * slot + HALF), weights.index(2 * slot))
        first_sums += products * (input_scales * first_scale)[:, None]
        products = _products(inputs.index(2 * slot + HALF), weights.index(2 * slot + 1))
        mbarrier.arrive(empty.index(slot))
        second_sums += products * (input_scales * second_scale)[:, None]
        step += 1
    return first_sums, second_sums


@gluon.jit
def _store_block(out, y, assignments, first_column, N: gl.constexpr):
    """Store a block of results in their assignments' rows. `assignments` has the layout in which they are stored."""
    layout: gl.constexpr = assignments.type.layout.parent
    columns = first_column + gl.arange(0, _BLOCK, gl.SliceLayout(0, layout))[None, :]
    rows = gl.convert_layout(y.to(out.dtype.element_ty), layout)
    gl.store(out + assignments[:, None].to(gl.int64) * N + columns, rows, assignments[:, None] >= 0)


@gluon.jit
def _compute(
    x_scales, scales, out, extra, tiles, num_jobs, ring,
    HALF: gl.constexpr, N: gl.constexpr, K: gl.constexpr, GATED: gl.constexpr, ACTIVATION: gl.constexpr,
    OUTPUTS_PER_INPUT: gl.constexpr, JOBS_PER_TILE: gl.constexpr, PANELS_PER_JOB: gl.constexpr,
):  # fmt: skip
    """Multiply one HALF of each job's tile. `extra` is the output's scales if GATED, and else the routing's weights."""
    tile_experts, tile_assignments = tiles
    _, _, full, empty = ring
    step = 0
    for job in range(gl.program_id(0), num_jobs, gl.num_programs(0)):
        tile = job // JOBS_PER_TILE
        expert = gl.load(tile_experts + tile)
        assignments = _load_assignments(tile_assignments, tile, HALF, _MMA)
        stored_rows = _load_assignments(tile_assignments, tile, HALF, _FP8_ROWS if GATED else _WIDE_ROWS)
        if gl.load(tile_assignments + (2 * tile + HALF) * _HALF_TILE) < 0:  # this half is all padding
            for skipped in range(step, step + PANELS_PER_JOB * (K // _BLOCK)):
                mbarrier.wait(full.index(skipped % _SLOTS), skipped // _SLOTS & 1)
                mbarrier.arrive(empty.index(skipped % _SLOTS))
        else:
            row_scales = x_scales + gl.maximum(assignments, 0) // OUTPUTS_PER_INPUT * (K // _BLOCK)
            for panel_in_job in range(PANELS_PER_JOB):
                panel = job % JOBS_PER_TILE * PANELS_PER_JOB + panel_in_job
                first_row, second_row = _panel_rows(expert, panel, N, GATED)
                first, second = _multiply_panel(
                    row_scales, scales, first_row, second_row, ring, step + panel_in_job * (K // _BLOCK), HALF, K
                )
                if GATED:
                    y = apply_gate(first, second, ACTIVATION)
                    y_scales = scale_for(gl.max(gl.abs(y), 1))
                    gl.store(extra + assignments * (N // _BLOCK) + panel, y_scales, assignments >= 0)
                    _store_block(out, y * (1 / y_scales)[:, None], stored_rows, panel * _BLOCK, N)
                else:
                    routing_weights = gl.load(extra + gl.maximum(assignments, 0))[:, None]
                    _store_block(out, first * routing_weights, stored_rows, 2 * panel * _BLOCK, N)
                    _store_block(out, second * routing_weights, stored_rows, (2 * panel + 1) * _BLOCK, N)
        step += PANELS_PER_JOB * (K // _BLOCK)


@gluon.jit
def _experts_gemm(
    x, x_scales, descriptor, scales, out, extra, tile_experts, tile_assignments, tile_count,
    N: gl.constexpr, K: gl.constexpr, GATED: gl.constexpr, ACTIVATION: gl.constexpr, OUTPUTS_PER_INPUT: gl.constexpr,
    JOBS_PER_TILE: gl.constexpr, PANELS_PER_JOB: gl.constexpr, PDL: gl.constexpr,
):  # fmt: skip
    inputs = gl.allocate_shared_memory(descriptor.dtype, [2 * _SLOTS, _HALF_TILE, _BLOCK], descriptor.layout)
    weights = gl.allocate_shared_memory(descriptor.dtype, [2 * _SLOTS, _BLOCK, _BLOCK], descriptor.layout)
    full = gl.allocate_shared_memory(gl.int64, [_SLOTS, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [_SLOTS, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(_SLOTS):
        # Each of the 128 loading threads arrives when its inputs have landed, and one more for the weights.
        mbarrier.init(full.index(slot), 128 + 1)
        mbarrier.init(empty.index(slot), 2)
    fence_async_shared()
    ring = (inputs, weights, full, empty)
    tiles = (tile_experts, tile_assignments)
    await_inputs(PDL)
    num_jobs = gl.load(tile_count) * JOBS_PER_TILE
    # The last two lists are the warps, and the registers of a thread, in the second and third role.
    gl.warp_specialize([
        (_compute, (x_scales, scales, out, extra, tiles, num_jobs, ring, 0, N, K, GATED, ACTIVATION,
                    OUTPUTS_PER_INPUT, JOBS_PER_TILE, PANELS_PER_JOB)),
        (_compute, (x_scales, scales, out, extra, tiles, num_jobs, ring, 1, N, K, GATED, ACTIVATION,
                    OUTPUTS_PER_INPUT, JOBS_PER_TILE, PANELS_PER_JOB)),
        (_fill_ring, (x, descriptor, tiles, num_jobs, ring, N, K, GATED, OUTPUTS_PER_INPUT, JOBS_PER_TILE,
                      PANELS_PER_JOB)),
    ], [4, 4], [224, 56])  # fmt: skip


def suits(gate_up: Fp8Tensor, down: Fp8Tensor) -> bool:
    """Whether the matrices are whole panels, with a scale for each block."""
    _, hidden, width = down.shape
    block = _BLOCK.value
    has_block_scales = all((matrix.block_rows, matrix.group) == (block, block) for matrix in (gate_up, down))
    return has_block_scales and width % block == 0 and hidden % (2 * block) == 0


def _launch(
    x: Fp8Activations,
    matrices: Fp8Tensor,
    out: Tensor,
    extra: Tensor,
    activation: str,
    tiles: ExpertTiles,
    programs: int,
) -> None:
    _, expert_rows, k = matrices.shape
    block = _BLOCK.value
    panels = expert_rows // (2 * block)
    panels_per_job = 2 if k <= _SHORT_K and panels % 2 == 0 else 1
    descriptor = TensorDescriptor.from_tensor(matrices.values.flatten(0, 1), [block, block], _SWIZZLED)
    launch(_experts_gemm, programs)(
        x.values, x.scales, descriptor, matrices.scales, out, extra, *tiles,
        N=out.shape[1], K=k, GATED=bool(activation), ACTIVATION=activation, OUTPUTS_PER_INPUT=len(out) // len(x.values),
        JOBS_PER_TILE=panels // panels_per_job, PANELS_PER_JOB=panels_per_job, num_warps=4, **pdl(out.device),
    )  # fmt: skip


def gate_up(
    x: Fp8Activations, matrices: Fp8Tensor, activation: str, routing: Routing, tiles: ExpertTiles, likely_tiles: int
) -> Fp8Activations:
    """Return the gated activations [assignments, width] of the tokens in `x`.

    Jobs that share weights or inputs find them in L2 only if they run at the same time. Programs that take long jobs
    one after the other drift apart, so each of those gets a program of its own, which the GPU starts in order.
    """
    _, expert_rows, k = matrices.shape
    device = x.values.device
    out = Fp8Activations.empty(routing.ids.numel(), expert_rows // 2, _BLOCK.value, device)
    programs = likely_tiles * expert_rows // (2 * _BLOCK.value) if k >= _LONG_K else multiprocessors(device)
    _launch(x, matrices, out.values, out.scales, activation, tiles, programs)
    return out


def down(x: Fp8Activations, matrices: Fp8Tensor, dtype: torch.dtype, routing: Routing, tiles: ExpertTiles) -> Tensor:
    """Return each assignment's output [assignments, hidden], times its routing weight."""
    out = x.values.new_empty(len(x.values), matrices.shape[1], dtype=dtype)
    _launch(x, matrices, out, routing.weights, "", tiles, multiprocessors(out.device))
    return out
