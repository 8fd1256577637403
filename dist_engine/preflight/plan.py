"""Which layouts fit a number of GPUs, worked out by the engine's own layout code with no GPU and no weights."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from msgspec import structs

from dist_engine.attention.contract import LayerShape
from dist_engine.attention.planners import dcp_bytes_per_token
from dist_engine.attention.shapes import RankShapes
from dist_engine.cache.layout import CacheLayout, group_capacities
from dist_engine.cache.spec import cache_groups
from dist_engine.config.engine import EngineConfig
from dist_engine.config.stages import max_stages
from dist_engine.models.drafter_loader import drafter_bytes
from dist_engine.models.loader import weight_bytes
from dist_engine.parallel.layout import ParallelRank
from dist_engine.protocol import GroupCapacity
from dist_engine.store.entries import bytes_per_token, whole_forms
from dist_engine.worker import memory
from dist_engine.worker.cache_memory import CacheMemory

_MIN_DCP_GAIN = 1.05  # a DCP size is listed only if it caches this many times the tokens of a smaller one
_STORE_PER_CACHE = 3  # in tokens
_FLOAT32_BYTES = 4
_CANDIDATE_BYTES = 8  # an indexer's score and a position


@dataclass(frozen=True)
class Estimate:
    """A layout, and what it would hold."""

    tp: int
    dcp: int
    pp: int
    dp: int
    expert_parallel: bool
    failover: bool  # whether other replicas serve on when one dies
    # These two are for the fullest GPU.
    weight_bytes: int
    kv_cache_bytes: int
    drafter_bytes: int  # among the weights of a GPU in the last stage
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
        """The flags of `serve` that choose this layout."""
        sizes = {"tensor": self.tp, "decode-context": self.dcp, "pipeline": self.pp, "data": self.dp}
        words = [f"--{kind}-parallel-size {size}" for kind, size in sizes.items() if size > 1]
        if self.expert_parallel:
            words.append("--enable-expert-parallel")
        return " ".join(words)

    def layers_cross_nodes(self, gpus_per_node: int) -> bool:
        """Whether the collectives inside a layer go over the network, and not only the activations between stages."""
        several_nodes = self.tp * self.pp * self.dp > gpus_per_node
        return several_nodes and (self.expert_parallel or gpus_per_node % self.tp > 0)


@dataclass(frozen=True)
class Recommendation:
    layout: Estimate
    reason: str


def estimate_layouts(config: EngineConfig, gpus: int, gpu_bytes: float) -> list[Estimate]:
    """Every layout that uses all the GPUs, but for DCP sizes that hold hardly more than a smaller one."""
    max_tp = config.model.num_heads
    if config.speculation and config.speculation.model:  # a drafter is split like its target
        max_tp = min(max_tp, config.speculation.model.num_heads)
    estimates: list[Estimate] = []
    for pp in _divisors(gpus, max_stages(config.model)):
        for tp in _divisors(gpus // pp, max_tp):
            dp = gpus // (pp * tp)
            layout = _with_settings(config, pipeline_parallel_size=pp, tensor_parallel_size=tp, data_parallel_size=dp)
            estimates += _for_each_dcp(_with_settings(layout, enable_expert_parallel=False), gpu_bytes)
            if config.model.is_moe and dp > 1:
                estimates += _for_each_dcp(_with_settings(layout, enable_expert_parallel=True), gpu_bytes)
    return estimates


def _for_each_dcp(config: EngineConfig, gpu_bytes: float) -> Iterator[Estimate]:
    most_tokens = -1
    for dcp in _divisors(config.tp, config.tp):
        estimate = predict(_with_settings(config, decode_context_parallel_size=dcp), gpu_bytes)
        if estimate.kv_cache_tokens > _MIN_DCP_GAIN * most_tokens:
            yield estimate
            most_tokens = estimate.kv_cache_tokens
        if not estimate.kv_cache_tokens:  # the weights do not fit, and DCP saves none of them
            return


def _with_settings(config: EngineConfig, **changes: Any) -> EngineConfig:
    return structs.replace(config, settings=replace(config.settings, **changes))


def _divisors(number: int, largest: int) -> list[int]:
    return [size for size in range(1, min(number, largest) + 1) if number % size == 0]


def recommend(estimates: list[Estimate], gpus_per_node: int) -> Recommendation | None:
    """The best of the layouts, or None if none fits."""
    fitting = [layout for layout in estimates if layout.fits]
    if not fitting:
        return None
    if len(fitting) == 1:
        return Recommendation(fitting[0], "It is the only layout that fits.")
    most = max(layout.total_tokens for layout in fitting)
    roomy = [layout for layout in fitting if 2 * layout.total_tokens >= most]
    within_nodes = [layout for layout in roomy if not layout.layers_cross_nodes(gpus_per_node)]
    # Stages send the least, but they run one after another, and so make no token faster.
    best = min(within_nodes or roomy, key=lambda layout: (layout.pp, layout.sent_bytes_per_token, -layout.total_tokens))
    among = " and keep each layer within a node" if 0 < len(within_nodes) < len(roomy) else ""
    reason = (
        f"Of the layouts that cache at least half as many tokens as the roomiest{among}, it has the fewest stages, "
        f"and then communicates the least. It caches {best.total_tokens:,} tokens in all, and the roomiest {most:,}."
    )
    return Recommendation(best, reason)


def failover_warning(best: Estimate, estimates: list[Estimate], gpus_per_node: int) -> str | None:
    """For a layout with no failover: what a dead GPU costs, and the best layout that has failover."""
    if best.failover:
        return None
    why = "its replicas share their experts and restart together" if best.dp > 1 else "it has one replica"
    lost = f"This layout gives up failover: {why}, so when a GPU fails, all requests wait for a restart."
    alternative = recommend([layout for layout in estimates if layout.failover], gpus_per_node)
    if alternative is None:
        return f"{lost} No layout with failover fits these GPUs."
    other = alternative.layout
    return f"{lost} For failover, use {other.flags}, which caches {other.total_tokens:,} tokens in all."


@dataclass(frozen=True)
class StoreAdvice:
    gib: int  # for --kv-offloading-size
    tokens: int


def advise_store(config: EngineConfig, layout: Estimate) -> StoreAdvice:
    """A store repeats what the GPUs cache, so it gains only by being several times as large."""
    token_bytes = bytes_per_token(whole_forms(config))
    gib = math.ceil(_STORE_PER_CACHE * layout.total_tokens * token_bytes / memory.GIB)
    return StoreAdvice(gib, int(gib * memory.GIB / token_bytes))


def predict(config: EngineConfig, gpu_bytes: float) -> Estimate:
    """What one layout would hold on GPUs of this size."""
    ranks = _fullest_ranks(config)
    drafters = {rank: drafter_bytes(config, rank) for rank in ranks}
    weights = {rank: weight_bytes(config, rank) + drafters[rank] for rank in ranks}
    caches = {rank: CacheMemory(config, rank) for rank in ranks}
    budget = memory.gpu_budget(config, gpu_bytes)
    free_bytes = {rank: budget - weights[rank] - memory.estimate_working_bytes(config, rank) for rank in ranks}
    slabs = min(memory.slabs_in(caches[rank], free_bytes[rank]) for rank in ranks)
    longest = memory.longest_request(config, slabs)
    return Estimate(
        tp=config.tp,
        dcp=config.dcp,
        pp=config.pp,
        dp=config.dp,
        expert_parallel=config.settings.enable_expert_parallel,
        failover=config.dp > 1 and not config.lockstep,
        weight_bytes=max(weights.values()),
        kv_cache_bytes=slabs * max(cache.slab_bytes for cache in caches.values()),
        drafter_bytes=max(drafters.values()),
        kv_cache_tokens=CacheLayout.of(config).capacity(slabs, max(longest, 1)),
        kv_cache_groups=group_capacities(config, slabs, max(longest, 1)),
        max_model_len=longest,
        sent_bytes_per_token=_sent_bytes(config),
        fits=longest > 1 if config.fits_context_to_memory else longest == config.max_model_len,
    )


def _fullest_ranks(config: EngineConfig) -> list[ParallelRank]:
    """The ranks of a replica that could be the first to run out of memory.

    Widths and experts are dealt longest first, so a stage's first rank with each count of heads is its fullest.
    """
    first_of_kind: dict[tuple[int, tuple[LayerShape, ...]], ParallelRank] = {}
    for index in range(config.settings.replica_size):
        rank = ParallelRank.of(config, index)
        layers: list[LayerShape] = []
        for shapes in RankShapes.of_each_attention(config, rank):
            layers += [shapes.own_layer, shapes.group_layer]
        first_of_kind.setdefault((rank.stage, tuple(layers)), rank)
    return list(first_of_kind.values())


def _sent_bytes(config: EngineConfig) -> int:
    """What one GPU sends for a decoded token."""
    model = config.model
    itemsize = getattr(torch, config.dtype).itemsize
    hidden_bytes = model.hidden_size * itemsize

    # In a ring, a rank sends all of a tensor but its own share to gather it, and twice that to reduce it.
    num_all_reduces = 2 * model.num_layers + 1  # after attention and the MLP, and after the embedding
    logits_bytes = model.vocab_size * itemsize
    sent = (config.tp - 1) / config.tp * (2 * num_all_reduces * hidden_bytes + logits_bytes)
    sent += _dcp_sent_bytes(config, itemsize)
    if config.lockstep:  # a dispatch and a combine
        num_moe_layers = sum(1 for layer in model.layers if layer.moe)
        sent += num_moe_layers * 2 * (config.dp - 1) * hidden_bytes
    if config.pp > 1:  # a GPU runs one stage's share of the layers, and passes their result on
        sent = sent / config.pp + hidden_bytes
    return round(sent)


def _dcp_sent_bytes(config: EngineConfig, itemsize: int) -> int:
    """What one GPU sends to the others of its DCP group for a decoded token, over all layers."""
    sent = 0
    for group in cache_groups(config.model):
        sent += len(group.layers) * (config.dcp - 1) * dcp_bytes_per_token(config, group.spec.mixer)
    return sent
