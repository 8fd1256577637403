"""The tiles of `tiled_gemm` and of the experts' GEMVs, tuned on an H100. `benchmarks/experts.py` times them."""

import math
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from dist_engine.kernels.fp8 import Fp8Tensor
from dist_engine.kernels.gpu import gpu_of
from dist_engine.kernels.triton.experts.experts_gemv import ExpertGemvTiling
from dist_engine.kernels.triton.gemm.tiled_gemm import GemmTiling
from dist_engine.kernels.triton.gemm.weight_only_tiles import columns_to_prefetch
from dist_engine.kernels.triton.launch import cdiv, next_power_of_2, round_up_to_bucket

# The counts of tokens up to one of these share their tiles. Start-up compiles a step in each range.
_BUCKETS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048)
_LONG_STEP = 8192


def bucket(tokens: int) -> int:
    """Return the count of tokens that this one shares its tiles with."""
    return round_up_to_bucket(tokens, _BUCKETS)


def dense_tiling(tokens: int, height: int, k: int, gated: bool, device: torch.device) -> GemmTiling:
    return _dense_tiling(bucket(tokens), height, k, gated, device)


@cache
def _dense_tiling(tokens: int, height: int, k: int, gated: bool, device: torch.device) -> GemmTiling:
    """For FP8. Up to a few hundred tokens, K is split until each multiprocessor has a program or two."""
    if tokens > 256:
        return GemmTiling(tokens=128, outputs=64 if gated else 128, k=128, warps=8, stages=3, tma=True)
    multiprocessors = gpu_of(device).multiprocessors
    width = height // 2 if gated else height
    if tokens <= 32:
        tiling = GemmTiling(tokens=16, outputs=64, k=128, warps=4, stages=4 if gated else 6, swapped=True, tma=True)
    else:
        tiling = GemmTiling(tokens=64, outputs=64, k=128, warps=4, stages=4 if gated else 6, tma=True)
    programs = cdiv(tokens, tiling.tokens) * cdiv(width, tiling.outputs)
    if tokens > 32 and programs > 2 * multiprocessors and not gated:
        tiling = tiling._replace(outputs=128, stages=4)
    k_splits = _count_k_splits(programs, cdiv(k, tiling.k), multiprocessors)
    return tiling._replace(k_splits=k_splits, prefetched=columns_to_prefetch(height, k, k_splits, itemsize=1))


def _count_k_splits(programs: int, k_tiles: int, multiprocessors: int) -> int:
    """Return the most equal splits that all run at once. On a GPU that is mostly busy, only long splits pay."""
    is_mostly_busy = 3 * programs >= 2 * multiprocessors
    shortest_split = 12 if is_mostly_busy else 3
    most_splits = max(min(2 * multiprocessors // programs, k_tiles // shortest_split), 1)
    return max(splits for splits in range(1, most_splits + 1) if k_tiles % splits == 0)


def router_tiling(tokens: int, num_experts: int, k: int) -> GemmTiling:
    return _router_tiling(bucket(tokens), num_experts, k)


@cache
def _router_tiling(tokens: int, num_experts: int, k: int) -> GemmTiling:
    """A router has few rows, so all but long steps split K. `select_experts` adds up the splits."""
    most_splits = max(k // 512, 1)
    if tokens > 1024:
        splits = min(most_splits, _LONG_STEP // tokens)
        if num_experts % 512 == 0:  # even wide tiles then fill the GPU
            return GemmTiling(tokens=128, outputs=256, k=64, warps=8, stages=4, k_splits=splits, tma=True)
        outputs = 128 if num_experts > 64 else 64
        num_stages = 6 if splits == 1 else 4
        return GemmTiling(tokens=128, outputs=outputs, k=64, warps=8, stages=num_stages, k_splits=splits, tma=True)
    if tokens > 256:
        return GemmTiling(tokens=64, outputs=128, k=64, warps=4, stages=4, k_splits=min(most_splits, 4), tma=True)
    if tokens > 32:
        outputs = 64 if most_splits >= 8 else 32
        tiling = GemmTiling(tokens=64, outputs=outputs, k=128, warps=4, stages=4, k_splits=min(most_splits, 8))
    else:
        tiling = GemmTiling(tokens=16, outputs=64, k=128, warps=4, stages=4, k_splits=min(most_splits, 8), swapped=True)
    return tiling._replace(prefetched=columns_to_prefetch(num_experts, k, tiling.k_splits, itemsize=2))


class ExpertLoad(NamedTuple):
    """What a rank's experts can expect of a step, if tokens choose them evenly."""

    tokens: int
    top_k: int
    num_experts: int  # on all ranks
    local_experts: int

    @property
    def tokens_per_expert(self) -> float:
        return self.tokens * self.top_k / self.num_experts

    @property
    def bucket_share(self) -> float:
        """The tokens that an expert gets in the largest step that shares this one's kernels."""
        return bucket(self.tokens) * self.top_k / self.num_experts

    @property
    def local_share(self) -> float:
        return self.local_experts / self.num_experts

    @property
    def local_assignments(self) -> float:
        return self.tokens * self.top_k * self.local_share

    @property
    def is_mostly_local(self) -> bool:
        return self.local_share > 0.5


def expert_tiling(load: ExpertLoad, matrices: Tensor | Fp8Tensor, gated: bool) -> GemmTiling:
    """A tile has room for about twice an expert's share of the tokens, so that few experts are read twice."""
    if isinstance(matrices, Fp8Tensor):
        return _fp8_expert_tiling(load.bucket_share, matrices.shape[1], gated)
    if matrices.dtype == torch.float32:
        return GemmTiling(tokens=16, outputs=32, k=32, warps=4, stages=2)
    return _16_bit_expert_tiling(load.bucket_share, gated)


def _fp8_expert_tiling(share: float, height: int, gated: bool) -> GemmTiling:
    if share <= 20:
        if gated:
            num_stages = 6 if share <= 2 else 3
            return GemmTiling(tokens=16, outputs=64, k=128, warps=4, stages=num_stages, swapped=True, tma=True)
        return GemmTiling(tokens=16, outputs=256, k=64, warps=4, stages=3, swapped=True, tma=True)
    if not gated:
        return GemmTiling(tokens=64, outputs=128, k=128, warps=4, stages=3, tma=True, pipelines_scales=True)
    if share <= 80 or height % 256:
        return GemmTiling(tokens=64, outputs=64, k=128, warps=4, stages=3, tma=True)
    return GemmTiling(tokens=128, outputs=128, k=128, warps=8, stages=4, tma=True)


def _16_bit_expert_tiling(share: float, gated: bool) -> GemmTiling:
    if share <= 20:
        if gated:
            return GemmTiling(tokens=16, outputs=64, k=128, warps=4, stages=3, swapped=True, tma=True)
        return GemmTiling(tokens=16, outputs=128, k=64, warps=4, stages=4, swapped=True, tma=True)
    if share <= 40:
        return GemmTiling(tokens=64, outputs=64 if gated else 128, k=64, warps=4, stages=4, tma=True)
    return GemmTiling(tokens=128, outputs=128 if gated else 256, k=64, warps=8, stages=4, tma=True)


def expert_gemv_tiling(load: ExpertLoad, matrices: Tensor | Fp8Tensor, gated: bool) -> ExpertGemvTiling:
    is_fp8 = isinstance(matrices, Fp8Tensor)
    runs = next_power_of_2(cdiv(matrices.shape[2], 16 if is_fp8 else 8))
    if gated:
        warps = min(max(runs // 32, 1), 4 if is_fp8 else 2)
        tiling = ExpertGemvTiling(rows=4, runs=32 * warps, warps=warps)
        if load.is_mostly_local:
            return tiling
        searched = next_power_of_2(bucket(load.tokens) * load.top_k)
        return tiling._replace(sharers=math.ceil(2 * load.local_assignments) + 1, searched=searched)
    runs = min(runs, 32)
    rows_of_a_thread = 2 if load.is_mostly_local else 4
    return ExpertGemvTiling(rows=rows_of_a_thread * 128 // runs, runs=runs, warps=4)
