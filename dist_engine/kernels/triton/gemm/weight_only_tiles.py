"""The tiles of the weight-only kernels. `benchmarks/quantized.py --sweep` times their alternatives."""

from functools import cache, partial
from typing import NamedTuple

import torch

from dist_engine.kernels.gpu import gpu_of
from dist_engine.kernels.packed import BLOCK, MAX_PACKED_TOKENS
from dist_engine.kernels.triton.launch import cdiv, next_power_of_2

# The counts of tokens up to one of these share their tiles. Start-up compiles a step in each range.
BUCKETS = (1, 4, 8, 16, 32, 64, 128, 192, 256, MAX_PACKED_TOKENS)
# What a kernel asks into L2 while the one before it still runs, which is 3 microseconds' worth on an H100.
_PREFETCHED_BYTES = 8 << 20
_PREFETCHED_ROW_BYTES = 2048


class WeightOnlyProblem(NamedTuple):
    """All that a tiling depends on."""

    rows: int  # of one matrix, with a gate's
    depth: int
    kind: str
    group: int
    gated: bool
    dtype: torch.dtype
    device: torch.device


class WeightOnlyTiling(NamedTuple):
    tokens: int
    rows: int  # counting each slice of a row
    slices: int
    depth: int  # of a slice, in one step
    warps: int
    stages: int
    splits: int = 1  # of the depth, over programs
    prefetched: int = 0  # blocks of each row


def _bucket(tokens: int) -> int:
    return next((most for most in BUCKETS if tokens <= most), 8192)


def columns_to_prefetch(rows: int, k: int, k_splits: int, itemsize: int) -> int:
    """Return how many columns of each K split of a matrix to ask into L2: a power of two, or 0 if too few."""
    columns = min(
        k // k_splits, _PREFETCHED_ROW_BYTES // itemsize, 2 * _PREFETCHED_BYTES // (rows * k_splits * itemsize)
    )
    return next_power_of_2(columns + 1) // 2 if columns >= BLOCK else 0


def dense_tiling(problem: WeightOnlyProblem, tokens: int) -> WeightOnlyTiling:
    return _dense_tiling(problem, _bucket(tokens))


@cache
def _dense_tiling(problem: WeightOnlyProblem, tokens: int) -> WeightOnlyTiling:
    tiling = _tile(problem, tokens, matrices=1)
    if tokens > 1:
        # Smaller tiles can fit the batch and the multiprocessors better.
        tilings = [tiling, _tile(problem, 64, matrices=1)] if 64 < tokens <= 256 else [tiling]
        splits = range(1, min(cdiv(problem.depth, tiling.slices * tiling.depth), 16) + 1)
        tiling = min((each._replace(splits=n) for each in tilings for n in splits), key=partial(_cost, problem, tokens))
    if tokens > 64:
        return tiling
    if problem.kind == "fp8":
        return tiling._replace(prefetched=columns_to_prefetch(problem.rows, problem.depth, tiling.splits, 1) // BLOCK)
    blocks = _PREFETCHED_BYTES // (problem.rows * tiling.splits * BLOCK // 2)
    return tiling._replace(prefetched=min(blocks, 32 * tiling.warps))


def expert_tiling(
    problem: WeightOnlyProblem, tokens: int, top_k: int, num_experts: int, local_experts: int
) -> WeightOnlyTiling:
    return _expert_tiling(problem, _bucket(tokens), top_k, num_experts, local_experts)


@cache
def _expert_tiling(
    problem: WeightOnlyProblem, tokens: int, top_k: int, num_experts: int, local_experts: int
) -> WeightOnlyTiling:
    """A tile has room for twice an expert's mean share of the tokens, so that few experts are read twice."""
    share = min(tokens, max(next_power_of_2(cdiv(2 * tokens * top_k, num_experts)), 8))
    local_assignments = cdiv(tokens * top_k * local_experts, num_experts)
    return _tile(problem, share, matrices=min(local_assignments, local_experts))


def _tile(problem: WeightOnlyProblem, tokens: int, matrices: int) -> WeightOnlyTiling:
    gpu = gpu_of(problem.device)
    if tokens <= 8:
        tiling = _few_tokens(problem, tokens, matrices * problem.rows / gpu.multiprocessors)
    elif problem.dtype == torch.float32:
        tiling = WeightOnlyTiling(16, 64, 1, BLOCK, 4, 2)
    elif tokens <= 64 or not gpu.fits_tuned_tiles:
        tiling = WeightOnlyTiling(min(tokens, 64), 128, 1, BLOCK, 4, 4 if tokens <= 32 else 3)
    else:  # two of these just fit a multiprocessor, and one unpacks while the other multiplies
        tiling = WeightOnlyTiling(128, 128, 1, BLOCK, 4, 3)
    return fitted(problem, tiling)


def _few_tokens(problem: WeightOnlyProblem, tokens: int, rows_per_multiprocessor: float) -> WeightOnlyTiling:
    """Slices add warps until there are enough to hide each other's waits.

    A warp takes 32 rows, over which it spreads the cost of its inputs. FP8 leaves it the time to take 16.
    """
    slices = 1
    while slices * tokens < 8 and rows_per_multiprocessor * slices < 512 and 4 * slices * BLOCK <= problem.depth:
        slices *= 2
    if problem.kind == "fp8":
        is_shallow = problem.depth <= 4 * BLOCK and slices == 1
        return (
            WeightOnlyTiling(tokens, 128, 1, BLOCK, 4, 3)
            if is_shallow
            else WeightOnlyTiling(tokens, 64, slices, BLOCK, 4, 4)
        )
    if slices == 8 and rows_per_multiprocessor <= 64:  # few programs, so each must keep more loads in flight
        return WeightOnlyTiling(tokens, 128, slices, BLOCK * (2 if rows_per_multiprocessor <= 32 else 1), 4, 5)
    # With the inputs of many slices in each stage, five stages would leave room for too few programs.
    return WeightOnlyTiling(tokens, 64, slices, BLOCK, 2, 3 if 1 < slices < 8 else 5)


def fitted(problem: WeightOnlyProblem, tiling: WeightOnlyTiling) -> WeightOnlyTiling:
    """Within what the kernels and the GPU's shared memory allow."""
    # A gated tile has 8 rows of each half or more, and an FP8 step has one scale for a row.
    rows = max(tiling.rows, 16 * tiling.slices * problem.gated)
    depth = (
        min(tiling.depth, problem.group & -problem.group) if problem.kind == "fp8" and problem.group else tiling.depth
    )
    inputs = max(tiling.tokens * tiling.slices, 8) * problem.dtype.itemsize * (3 if tiling.tokens == 1 else 1)
    stage = depth * (inputs + rows * (1 if problem.kind == "fp8" else 0.75))
    stages = max(min(tiling.stages, int(gpu_of(problem.device).shared_memory / stage)), 1)
    return tiling._replace(rows=rows, depth=depth, stages=stages)


def _cost(problem: WeightOnlyProblem, tokens: int, tiling: WeightOnlyTiling) -> float:
    """The busiest multiprocessor's time, in steps of a small tile. The terms are fitted to an H100."""
    steps = cdiv(cdiv(problem.depth, tiling.slices * tiling.depth), tiling.splits)
    programs = cdiv(problem.rows * tiling.slices, tiling.rows) * cdiv(tokens, tiling.tokens) * tiling.splits
    turns = cdiv(programs * tiling.warps, 4 * gpu_of(problem.device).multiprocessors)
    # Programs hide each other's waits until they fill the multiprocessor.
    step = max(turns, 1.1 + 0.65 * turns) * max(0.3 + tiling.tokens / 64, 1)
    # A program takes two steps to start. Splitting adds its stores, and a kernel that sums them.
    sums = tiling.splits * problem.rows * max(tokens, 32) / 170_000 + 4 if tiling.splits > 1 else 0
    return step * (steps + 2) + sums
