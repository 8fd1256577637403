"""Which layouts fit a number of GPUs, worked out by the engine's own layout code with no GPU and no weights."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from msgspec import structs

from dist_engine.attention.cache import CacheMemory
from dist_engine.attention.contract import LayerShape
from dist_engine.attention.shapes import RankShapes
from dist_engine.config.engine import EngineConfig
from dist_engine.models.loader import weight_bytes
from dist_engine.parallel.cache_layout import CacheLayout, cache_groups, group_capacities
from dist_engine.parallel.layout import ParallelRank
from dist_engine.protocol import GroupCapacity
from dist_engine.worker import memory


@dataclass(frozen=True)
class Estimate:
    tp: int
    dcp: int
    dp: int
    expert_parallel: bool
    # These two are for the fullest GPU.
    weight_bytes: int
    kv_cache_bytes: int
    kv_cache_tokens: int  # in each replica
    kv_cache_groups: list[GroupCapacity]
    max_model_len: int  # the longest request that fits, up to the one asked for
    sent_bytes_per_token: int  # by one GPU, for a decoded token
    fits: bool

    @property
    def total_tokens(self) -> int:
        return self.dp * self.kv_cache_tokens

    @property
    def flags(self) -> str:
        sizes = {"tensor": self.tp, "decode-context": self.dcp, "data": self.dp}
        words = [f"--{kind}-parallel-size {size}" for kind, size in sizes.items() if size > 1]
        return " ".join(words + ["--enable-expert-parallel"] * self.expert_parallel)


def estimate_layouts(config: EngineConfig, gpus: int, gpu_bytes: float) -> list[Estimate]:
    """Every layout that uses all the GPUs, but for DCP sizes that hold hardly more than a smaller one."""
    estimates = []
    for tp in (size for size in range(1, min(gpus, config.model.num_heads) + 1) if gpus % size == 0):
        for spread in (False, True)[: 1 + bool(config.model.is_moe and gpus > tp)]:
            best = -1.0
            for dcp in (size for size in range(1, tp + 1) if tp % size == 0):
                sizes: dict[str, Any] = {"tensor_parallel_size": tp, "decode_context_parallel_size": dcp}
                settings = replace(
                    config.settings, data_parallel_size=gpus // tp, enable_expert_parallel=spread, **sizes
                )
                each = predict(structs.replace(config, settings=settings), gpu_bytes)
                if each.kv_cache_tokens > 1.05 * best:
                    estimates.append(each)
                    best = each.kv_cache_tokens
                if not each.kv_cache_tokens:  # DCP saves no weights
                    break
    return estimates


def recommend(estimates: list[Estimate]) -> tuple[Estimate, str] | None:
    fitting = [each for each in estimates if each.fits]
    if not fitting:
        return None
    most = max(each.total_tokens for each in fitting)
    roomy = [each for each in fitting if 2 * each.total_tokens >= most]
    best = min(roomy, key=lambda each: (each.sent_bytes_per_token, -each.total_tokens))
    if len(fitting) == 1:
        return best, "It is the only layout that fits."
    return best, (
        "Of the layouts that cache at least half as many tokens as the roomiest, it communicates the least. "
        f"It caches {best.total_tokens:,} tokens in all, and the roomiest {most:,}."
    )


def predict(config: EngineConfig, gpu_bytes: float) -> Estimate:
    # Widths and experts are dealt longest first, so the first rank with each count of heads is the fullest.
    kinds: dict[tuple[LayerShape, ...], ParallelRank] = {}
    for rank in (ParallelRank.of(config, index) for index in range(config.tp)):
        groups = RankShapes.of_each_cache_group(config, rank)
        kinds.setdefault(tuple(layer for each in groups for layer in (each.own_layer, each.group_layer)), rank)
    weights = {rank: weight_bytes(config, rank) for rank in kinds.values()}
    caches, budget = {rank: CacheMemory(config, rank) for rank in weights}, memory.gpu_budget(config, gpu_bytes)
    slabs = min(
        memory.slabs_in(caches[rank], budget - weights[rank] - memory.estimate_working_bytes(config, rank))
        for rank in weights
    )
    longest = memory.longest_request(config, slabs)
    return Estimate(
        tp=config.tp,
        dcp=config.dcp,
        dp=config.dp,
        expert_parallel=config.settings.enable_expert_parallel,
        weight_bytes=max(weights.values()),
        kv_cache_bytes=slabs * max(cache.slab_bytes for cache in caches.values()),
        kv_cache_tokens=CacheLayout.of(config).capacity(slabs, max(longest, 1)),
        kv_cache_groups=group_capacities(config, slabs, max(longest, 1)),
        max_model_len=longest,
        sent_bytes_per_token=_sent_bytes(config),
        fits=longest > 1 if config.fits_context_to_memory else longest == config.max_model_len,
    )


def _sent_bytes(config: EngineConfig) -> int:
    """For ring collectives, in which a rank sends all of a tensor but its own share, and twice that to reduce."""
    model, item, others = config.model, getattr(torch, config.dtype).itemsize, (config.tp - 1) / config.tp
    sent = others * item * (2 * (2 * model.num_layers + 1) * model.hidden_size + model.vocab_size)
    for group in cache_groups(model):
        shapes = RankShapes.of(config, ParallelRank.of(config, 0), group.attention)
        heads, layer = max(len(share.query) for share in shapes.shares), shapes.group_layer
        sent += len(group.layers) * (config.dcp - 1) * heads * (layer.head_dim * item + (layer.value_dim + 1) * 4)
    if config.lockstep:
        sent += sum(layer.moe is not None for layer in model.layers) * 2 * (config.dp - 1) * model.hidden_size * item
    return round(sent)
