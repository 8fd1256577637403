"""The tiles of the weight-only kernels. `benchmarks/quantized.py --sweep` times their alternatives."""

from functools import cache, partial
from typing import NamedTuple

import torch

from dist_engine.kernels.gpu import gpu_of
from dist_engine.kernels.packed import BLOCK, MAX_PACKED_TOKENS
from dist_engine.kernels.triton.gemm.unpack import fit_tile_k
from dist_engine.kernels.triton.launch import cdiv, next_power_of_2, round_up_to_bucket

# The counts of tokens up to one of these share their tiles. Start-up compiles a step in each range.
BUCKETS = (1, 4, 8, 16, 32, 64, 128, 192, 256, MAX_PACKED_TOKENS)
# What a kernel asks into L2 while the one before it still runs, which is 3 microseconds' worth on an H100.
_PREFETCHED_BYTES = 8 << 20
_PREFETCHED_ROW_BYTES = 2048
_MAX_K_SPLITS = 16


class WeightOnlyProblem(NamedTuple):
    """All that a tiling depends on, apart from the count of tokens."""

    rows: int  # of one matrix, both halves of a gate-up matrix included
    k: int
    kind: str | None
    group: int
    gated: bool
    dtype: torch.dtype
    device: torch.device


class WeightOnlyTiling(NamedTuple):
    """A program's tile. `weight_only.py` explains slices and K splits."""

    tokens: int
    rows: int  # each slice of a matrix row counts as one
    slices: int
    k: int  # the columns of one slice, in one iteration
    warps: int
    stages: int
    k_splits: int = 1
    prefetched_blocks: int = 0  # of each row


def columns_to_prefetch(rows: int, k: int, k_splits: int, itemsize: int) -> int:
    """Return how many columns of each K split of a matrix to ask into L2: a power of two, or 0 if too few."""
    within_budget = 2 * _PREFETCHED_BYTES // (rows * k_splits * itemsize)
    columns = min(k // k_splits, _PREFETCHED_ROW_BYTES // itemsize, within_budget)
    if columns < BLOCK:
        return 0
    return next_power_of_2(columns + 1) // 2


def dense_tiling(problem: WeightOnlyProblem, tokens: int) -> WeightOnlyTiling:
    return _dense_tiling(problem, round_up_to_bucket(tokens, BUCKETS))


@cache
def _dense_tiling(problem: WeightOnlyProblem, tokens: int) -> WeightOnlyTiling:
    tiling = _base_tiling(problem, tokens, matrices=1)
    if tokens > 1:
        tiling = _with_cheapest_k_splits(problem, tokens, tiling)
    if tokens > 64:
        return tiling
    return tiling._replace(prefetched_blocks=_blocks_to_prefetch(problem, tiling))


def _with_cheapest_k_splits(problem: WeightOnlyProblem, tokens: int, tiling: WeightOnlyTiling) -> WeightOnlyTiling:
    tilings = [tiling]
    if 64 < tokens <= 256:  # smaller tiles can fit the batch and the multiprocessors better
        tilings.append(_base_tiling(problem, 64, matrices=1))
    max_splits = min(cdiv(problem.k, tiling.slices * tiling.k), _MAX_K_SPLITS)
    candidates = [base._replace(k_splits=splits) for base in tilings for splits in range(1, max_splits + 1)]
    return min(candidates, key=partial(_estimate_time, problem, tokens))


def _blocks_to_prefetch(problem: WeightOnlyProblem, tiling: WeightOnlyTiling) -> int:
    if problem.kind == "fp8":
        return columns_to_prefetch(problem.rows, problem.k, tiling.k_splits, itemsize=1) // BLOCK
    bytes_per_block = problem.rows * tiling.k_splits * BLOCK // 2
    threads = 32 * tiling.warps  # each asks for one block
    return min(_PREFETCHED_BYTES // bytes_per_block, threads)


def expert_tiling(
    problem: WeightOnlyProblem, tokens: int, top_k: int, num_experts: int, local_experts: int
) -> WeightOnlyTiling:
    return _expert_tiling(problem, round_up_to_bucket(tokens, BUCKETS), top_k, num_experts, local_experts)


@cache
def _expert_tiling(
    problem: WeightOnlyProblem, tokens: int, top_k: int, num_experts: int, local_experts: int
) -> WeightOnlyTiling:
    """A tile has room for twice an expert's mean share of the tokens, so that few experts are read twice."""
    twice_the_share = next_power_of_2(cdiv(2 * tokens * top_k, num_experts))
    tile_tokens = min(tokens, max(twice_the_share, 8))
    local_assignments = cdiv(tokens * top_k * local_experts, num_experts)
    return _base_tiling(problem, tile_tokens, matrices=min(local_assignments, local_experts))


def _base_tiling(problem: WeightOnlyProblem, tokens: int, matrices: int) -> WeightOnlyTiling:
    """Return the tiling without K splits, for a launch that multiplies `tokens` by each of so many matrices."""
    gpu = gpu_of(problem.device)
    if tokens <= 8:
        tiling = _sliced_tiling(problem, tokens, matrices * problem.rows / gpu.multiprocessors)
    elif problem.dtype == torch.float32:
        tiling = WeightOnlyTiling(tokens=16, rows=64, slices=1, k=BLOCK, warps=4, stages=2)
    elif tokens <= 64 or not gpu.fits_tuned_tiles:
        stages = 4 if tokens <= 32 else 3
        tiling = WeightOnlyTiling(tokens=min(tokens, 64), rows=128, slices=1, k=BLOCK, warps=4, stages=stages)
    else:  # two of these just fit a multiprocessor, and one unpacks while the other multiplies
        tiling = WeightOnlyTiling(tokens=128, rows=128, slices=1, k=BLOCK, warps=4, stages=3)
    return fitted(problem, tiling)


def _sliced_tiling(problem: WeightOnlyProblem, tokens: int, rows_per_multiprocessor: float) -> WeightOnlyTiling:
    """Return the tiling for up to 8 tokens. Slices add warps until there are enough to hide each other's waits.

    A warp takes 32 rows, over which it spreads the cost of its inputs. FP8 leaves it the time to take 16.
    """
    slices = 1
    while slices * tokens < 8 and rows_per_multiprocessor * slices < 512 and 4 * slices * BLOCK <= problem.k:
        slices *= 2
    if problem.kind == "fp8":
        if problem.k <= 4 * BLOCK and slices == 1:
            return WeightOnlyTiling(tokens, rows=128, slices=1, k=BLOCK, warps=4, stages=3)
        return WeightOnlyTiling(tokens, rows=64, slices=slices, k=BLOCK, warps=4, stages=4)
    if slices == 8 and rows_per_multiprocessor <= 64:  # few programs, so each must keep more loads in flight
        k = 2 * BLOCK if rows_per_multiprocessor <= 32 else BLOCK
        return WeightOnlyTiling(tokens, rows=128, slices=slices, k=k, warps=4, stages=5)
    # With the inputs of many slices in each stage, five stages would leave room for too few programs.
    stages = 3 if 1 < slices < 8 else 5
    return WeightOnlyTiling(tokens, rows=64, slices=slices, k=BLOCK, warps=2, stages=stages)


def fitted(problem: WeightOnlyProblem, tiling: WeightOnlyTiling) -> WeightOnlyTiling:
    """Adjust a tiling to what the kernels and the GPU's shared memory allow."""
    rows = tiling.rows
    if problem.gated:  # a slice needs 8 rows of each half
        rows = max(rows, 16 * tiling.slices)
    k = fit_tile_k(tiling.k, problem.kind, problem.group)
    # The bytes that a stage holds for each column.
    input_bytes = max(tiling.tokens * tiling.slices, 8) * problem.dtype.itemsize
    if tiling.tokens == 1:  # a fused norm also loads its update and its weight
        input_bytes *= 3
    weight_bytes = rows * (1 if problem.kind == "fp8" else 0.75)
    stages_that_fit = int(gpu_of(problem.device).shared_memory / (k * (input_bytes + weight_bytes)))
    return tiling._replace(rows=rows, k=k, stages=max(min(tiling.stages, stages_that_fit), 1))


def _estimate_time(problem: WeightOnlyProblem, tokens: int, tiling: WeightOnlyTiling) -> float:
    """Return the busiest multiprocessor's time, in iterations of a small tile. The terms are fitted to an H100."""
    iterations = cdiv(cdiv(problem.k, tiling.slices * tiling.k), tiling.k_splits)
    programs = cdiv(problem.rows * tiling.slices, tiling.rows) * cdiv(tokens, tiling.tokens) * tiling.k_splits
    waves = cdiv(programs * tiling.warps, 4 * gpu_of(problem.device).multiprocessors)
    # Programs hide each other's waits until they fill the multiprocessor.
    iteration_time = max(waves, 1.1 + 0.65 * waves) * max(0.3 + tiling.tokens / 64, 1)
    time = iteration_time * (iterations + 2)  # a program takes two iterations to start
    if tiling.k_splits > 1:  # the stores of the partial sums, and a kernel that adds them up
        time += tiling.k_splits * problem.rows * max(tokens, 32) / 170_000 + 4
    return time
