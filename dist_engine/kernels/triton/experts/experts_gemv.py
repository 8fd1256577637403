"""Experts for so few tokens that hardly any share an expert: a GEMV for each assignment, in 16 bits or FP8.

These need no lists of assignments, and the second kernel also sums a token's experts. Tiles are those of `gemv`.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from dist_engine.kernels.fp8 import Fp8Tensor, unpacked
from dist_engine.kernels.precompile import launch
from dist_engine.kernels.triton.activation import epilogue
from dist_engine.kernels.triton.experts.routing import Routing
from dist_engine.kernels.triton.gemm.gemv import dot_runs, input_columns, load_runs, load_scales
from dist_engine.kernels.triton.launch import await_inputs, cdiv, pdl, release_after_inputs


class ExpertGemvTiling(NamedTuple):
    rows: int
    runs: int  # of 16 bytes in each row, at a time
    warps: int
    # For `gate_up` where most experts are on other ranks. Starting a program for each assignment would take longer
    # than the few local ones do. So this many share those, and find them in a vector of `searched` assignments.
    sharers: int = 0
    searched: int = 0


@triton.jit
def _load_weights(
    weight, scales, first_row, last_row, start,
    N: tl.constexpr, K: tl.constexpr, BLOCK_ROWS: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr,
    RUNS: tl.constexpr, THREADS: tl.constexpr, RUN: tl.constexpr,
):  # fmt: skip
    """Return a tile of weights, and the scale of each of its runs."""
    one_block: tl.constexpr = BLOCK_ROWS % ROWS == 0 and N % ROWS == 0
    w = load_runs(weight, first_row, last_row, start, K, ROWS, RUNS, THREADS, RUN)
    if scales is None:
        run_scales = tl.full([1, THREADS], 1.0, tl.float32)
    else:
        run_scales = load_scales(
            scales, first_row, last_row, start, K, BLOCK_ROWS, GROUP, one_block, ROWS, RUNS, THREADS, RUN
        )
    return w, run_scales


@triton.jit
def _load_inputs(x, mask, start, K: tl.constexpr, RUNS: tl.constexpr, THREADS: tl.constexpr, RUN: tl.constexpr):
    """Return the first and the last eight inputs of each thread's run."""
    columns = input_columns(start, RUNS, THREADS, RUN)
    low = tl.load(x + columns, mask & (columns < K), 0.0)
    high = low if RUN == 8 else tl.load(x + columns + 8, mask & (columns + 8 < K), 0.0)
    return low, high


@triton.jit
def _products(weights, inputs):
    return dot_runs(weights[0], inputs[0].to(tl.float32), inputs[1].to(tl.float32)) * weights[1]


@triton.jit
def _row_totals(sums, ROWS: tl.constexpr, RUNS: tl.constexpr):
    return tl.sum(tl.reshape(sums, [ROWS, RUNS]), 1)


@triton.jit
def _gate_up_rows(
    x, weight, scales, bias, out, assignment, expert,
    N: tl.constexpr, K: tl.constexpr, ACTIVATION: tl.constexpr, BLOCK_ROWS: tl.constexpr, GROUP: tl.constexpr,
    TOP_K: tl.constexpr, ROWS: tl.constexpr, RUNS: tl.constexpr, THREADS: tl.constexpr, RUN: tl.constexpr,
):  # fmt: skip
    """Store this program's ROWS gated activations of one assignment."""
    first_row = expert * 2 * N + tl.program_id(0) * ROWS
    last_row = expert * 2 * N + N - 1
    gate = tl.zeros([ROWS * RUNS // THREADS, THREADS], tl.float32)
    up = gate
    for start in range(0, K, RUNS * RUN):
        gate_weights = _load_weights(
            weight, scales, first_row, last_row, start, N, K, BLOCK_ROWS, GROUP, ROWS, RUNS, THREADS, RUN
        )
        up_weights = _load_weights(
            weight, scales, first_row + N, last_row + N, start, N, K, BLOCK_ROWS, GROUP, ROWS, RUNS, THREADS, RUN
        )
        inputs = _load_inputs(x + assignment // TOP_K * K, expert >= 0, start, K, RUNS, THREADS, RUN)
        gate += _products(gate_weights, inputs)
        up += _products(up_weights, inputs)
    outputs = tl.minimum(tl.program_id(0) * ROWS + tl.arange(0, ROWS), N - 1)
    bias_rows = expert * 2 * N + outputs
    y = epilogue(_row_totals(gate, ROWS, RUNS), _row_totals(up, ROWS, RUNS), bias, bias_rows, N, ACTIVATION)
    tl.store(out + assignment * N + outputs, y)


@triton.jit(do_not_specialize=["first", "num_assignments"])
def _gate_up(
    x, weight, scales, bias, out, ids, first, num_assignments,
    N: tl.constexpr, K: tl.constexpr, ACTIVATION: tl.constexpr, BLOCK_ROWS: tl.constexpr, GROUP: tl.constexpr,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, SEARCHED: tl.constexpr, ROWS: tl.constexpr, RUNS: tl.constexpr,
    THREADS: tl.constexpr, RUN: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """The grid is [tiles of ROWS outputs, assignments]. With SEARCHED, its second axis shares the local ones out."""
    release_after_inputs(PDL)  # so that `_down` can read the routing before it waits
    if SEARCHED:
        candidates = tl.arange(0, SEARCHED)
        experts = tl.load(ids + candidates, candidates < num_assignments, -1) - first
        is_local = ((experts >= 0) & (experts < EXPERTS)).to(tl.int32)
        locals_so_far = tl.cumsum(is_local, 0)
        for nth in range(tl.program_id(1), tl.sum(is_local), tl.num_programs(1)):
            assignment = tl.sum((locals_so_far <= nth).to(tl.int32))
            _gate_up_rows(
                x, weight, scales, bias, out, assignment, tl.load(ids + assignment) - first,
                N, K, ACTIVATION, BLOCK_ROWS, GROUP, TOP_K, ROWS, RUNS, THREADS, RUN,
            )  # fmt: skip
    else:
        expert = tl.load(ids + tl.program_id(1)) - first
        if (expert >= 0) & (expert < EXPERTS):
            _gate_up_rows(
                x, weight, scales, bias, out, tl.program_id(1), expert,
                N, K, ACTIVATION, BLOCK_ROWS, GROUP, TOP_K, ROWS, RUNS, THREADS, RUN,
            )  # fmt: skip


@triton.jit(do_not_specialize=["first"])
def _down(
    x, weight, scales, bias, out, ids, routing_weights, first,
    N: tl.constexpr, K: tl.constexpr, BLOCK_ROWS: tl.constexpr, GROUP: tl.constexpr, EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr, PRELOADED: tl.constexpr, ROWS: tl.constexpr, RUNS: tl.constexpr, THREADS: tl.constexpr,
    RUN: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program computes ROWS outputs of one token, summed over its experts.

    With PRELOADED, the first tile of every expert is loaded while `_gate_up` still runs, and all loads overlap. That
    takes no branch, so an expert that is not local is replaced by the first, with inputs of zero.
    """
    first_assignment = tl.program_id(1) * TOP_K
    first_output = tl.program_id(0) * ROWS
    if not PRELOADED:
        await_inputs(PDL)
    experts = ()
    is_local = ()
    factors = ()
    for choice in tl.static_range(TOP_K):
        expert = tl.load(ids + first_assignment + choice) - first
        factor = tl.load(routing_weights + first_assignment + choice)
        is_local += ((expert >= 0) & (expert < EXPERTS),)  # type: ignore[assignment]
        experts += (tl.where(is_local[choice], expert, 0),)  # type: ignore[assignment]
        factors += (tl.where(is_local[choice], factor, 0.0),)  # type: ignore[assignment]
    tiles = ()
    for choice in tl.static_range(TOP_K if PRELOADED else 0):
        tile = _load_weights(
            weight, scales, experts[choice] * N + first_output, experts[choice] * N + N - 1, 0,
            N, K, BLOCK_ROWS, GROUP, ROWS, RUNS, THREADS, RUN,
        )  # fmt: skip
        tiles += (tile,)  # type: ignore[assignment]
    if PRELOADED:
        await_inputs(PDL)

    x += first_assignment * K
    sums = tl.zeros([ROWS * RUNS // THREADS, THREADS], tl.float32)
    for choice in tl.static_range(TOP_K if PRELOADED else 0):
        inputs = _load_inputs(x + choice * K, is_local[choice], 0, K, RUNS, THREADS, RUN)
        sums += _products(tiles[choice], inputs) * factors[choice]
    rest: tl.constexpr = RUNS * RUN if PRELOADED else 0
    for choice in tl.static_range(TOP_K if rest < K else 0):
        for start in range(rest, tl.where(is_local[choice], K, 0), RUNS * RUN):
            weights = _load_weights(
                weight, scales, experts[choice] * N + first_output, experts[choice] * N + N - 1, start,
                N, K, BLOCK_ROWS, GROUP, ROWS, RUNS, THREADS, RUN,
            )  # fmt: skip
            more_inputs = _load_inputs(x + choice * K, is_local[choice], start, K, RUNS, THREADS, RUN)
            sums += _products(weights, more_inputs) * factors[choice]

    outputs = tl.minimum(first_output + tl.arange(0, ROWS), N - 1)
    y = _row_totals(sums, ROWS, RUNS)
    for choice in tl.static_range(0 if bias is None else TOP_K):
        y += tl.load(bias + experts[choice] * N + outputs).to(tl.float32) * factors[choice]
    tl.store(out + tl.program_id(1) * N + outputs, y)


def gate_up(
    x: Tensor,
    matrices: Tensor | Fp8Tensor,
    bias: Tensor | None,
    activation: str,
    routing: Routing,
    tiling: ExpertGemvTiling,
) -> Tensor:
    """Return the gated activations [assignments, width]. The rows of other ranks' experts are not written."""
    values, scales, block_rows, group = unpacked(matrices)
    local_experts, height, k = values.shape
    out = x.new_empty(routing.ids.numel(), height // 2)
    launch(_gate_up, cdiv(height // 2, tiling.rows), tiling.sharers or len(out))(
        x.contiguous(), values, scales, bias, out, routing.ids, routing.first, len(out),
        N=height // 2, K=k, ACTIVATION=activation, BLOCK_ROWS=block_rows, GROUP=group, EXPERTS=local_experts,
        TOP_K=routing.ids.shape[1], SEARCHED=tiling.searched, ROWS=tiling.rows, RUNS=tiling.runs,
        THREADS=32 * tiling.warps, RUN=8 if scales is None else 16, num_warps=tiling.warps, **pdl(x.device),
    )  # fmt: skip
    return out


def down(
    x: Tensor,
    matrices: Tensor | Fp8Tensor,
    bias: Tensor | None,
    routing: Routing,
    mostly_local: bool,
    tiling: ExpertGemvTiling,
) -> Tensor:
    """Return each token's weighted sum [tokens, hidden]. `x` must come straight from `gate_up`."""
    values, scales, block_rows, group = unpacked(matrices)
    local_experts, hidden, k = values.shape
    tokens, top_k = routing.ids.shape
    out = x.new_empty(tokens, hidden)
    launch(_down, cdiv(hidden, tiling.rows), tokens)(
        x, values, scales, bias, out, routing.ids, routing.weights, routing.first,
        N=hidden, K=k, BLOCK_ROWS=block_rows, GROUP=group, EXPERTS=local_experts, TOP_K=top_k,
        PRELOADED=mostly_local, ROWS=tiling.rows, RUNS=tiling.runs, THREADS=32 * tiling.warps,
        RUN=8 if scales is None else 16, num_warps=tiling.warps, **pdl(x.device),
    )  # fmt: skip
    return out
