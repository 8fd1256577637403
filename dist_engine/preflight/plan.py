"""Which layouts fit a number of GPUs, worked out by the engine's own layout code with no GPU and no weights."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from msgspec import structs

from dist_engine.attention.cache import CacheMemory
from dist_engine.attention.contract import LayerShape
from dist_engine.attention.shapes import RankShapes
from dist_engine.config.engine import EngineConfig
from dist_engine.config.stages import max_stages
from dist_engine.models.drafter_loader import drafter_bytes
from dist_engine.models.loader import weight_bytes
from dist_engine.parallel.cache_layout import CacheLayout, cache_groups, group_capacities
from dist_engine.parallel.layout import ParallelRank
from dist_engine.protocol import GroupCapacity
from dist_engine.worker import memory


@dataclass(frozen=True)
class Estimate:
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
        sizes = {"tensor": self.tp, "decode-context": self.dcp, "pipeline": self.pp, "data": self.dp}
        words = [f"--{kind}-parallel-size {size}" for kind, size in sizes.items() if size > 1]
        return " ".join(words + ["--enable-expert-parallel"] * self.expert_parallel)

    def layers_cross_nodes(self, gpus_per_node: int) -> bool:
        """Whether the collectives inside a layer go over the network, and not only the activations between stages."""
        several_nodes = self.tp * self.pp * self.dp > gpus_per_node
        return several_nodes and (self.expert_parallel or gpus_per_node % self.tp > 0)


def estimate_layouts(config: EngineConfig, gpus: int, gpu_bytes: float) -> list[Estimate]:
    """Every layout that uses all the GPUs, but for DCP sizes that hold hardly more than a smaller one."""
    drafter = config.speculation.model if config.speculation else None  # which is split like its target
    heads = min(config.model.num_heads, (drafter or config.model).num_heads)
    estimates: list[Estimate] = []
    for pp in _divisors(gpus, max_stages(config.model)):
        for tp in _divisors(gpus // pp, heads):
            dp = gpus // (pp * tp)
            sizes: dict[str, Any] = {"pipeline_parallel_size": pp, "tensor_parallel_size": tp, "data_parallel_size": dp}
            for spread in (False, True)[: 1 + bool(config.model.is_moe and dp > 1)]:
                settings = replace(config.settings, enable_expert_parallel=spread, **sizes)
                estimates += _with_each_dcp(structs.replace(config, settings=settings), gpu_bytes)
    return estimates


def _with_each_dcp(config: EngineConfig, gpu_bytes: float) -> Iterator[Estimate]:
    best = -1.0
    for dcp in _divisors(config.tp, config.tp):
        settings = replace(config.settings, decode_context_parallel_size=dcp)
        each = predict(structs.replace(config, settings=settings), gpu_bytes)
        if each.kv_cache_tokens > 1.05 * best:
            yield each
            best = each.kv_cache_tokens
        if not each.kv_cache_tokens:  # DCP saves no weights
            return


def _divisors(number: int, most: int) -> list[int]:
    return [size for size in range(1, min(number, most) + 1) if number % size == 0]


def recommend(estimates: list[Estimate], gpus_per_node: int) -> tuple[Estimate, str] | None:
    fitting = [each for each in estimates if each.fits]
    if not fitting:
        return None
    if len(fitting) == 1:
        return fitting[0], "It is the only layout that fits."
    most = max(each.total_tokens for each in fitting)
    roomy = [each for each in fitting if 2 * each.total_tokens >= most]
    within_nodes = [each for each in roomy if not each.layers_cross_nodes(gpus_per_node)]
    # Stages send the least, but they run one after another, and so make no token faster.
    best = min(within_nodes or roomy, key=lambda each: (each.pp, each.sent_bytes_per_token, -each.total_tokens))
    among = " and keep each layer within a node" * (0 < len(within_nodes) < len(roomy))
    return best, (
        f"Of the layouts that cache at least half as many tokens as the roomiest{among}, it has the fewest stages, "
        f"and then communicates the least. It caches {best.total_tokens:,} tokens in all, and the roomiest {most:,}."
    )


def lost_failover(best: Estimate, estimates: list[Estimate], gpus_per_node: int) -> str | None:
    """What a dead GPU costs under this layout, and the alternative, unless its requests just move to other replicas."""
    if best.failover:
        return None
    why = "its replicas share their experts and restart together" if best.dp > 1 else "it has one replica"
    lost = f"This layout gives up failover: {why}, so when a GPU fails, all requests wait for a restart."
    if (advice := recommend([each for each in estimates if each.failover], gpus_per_node)) is None:
        return f"{lost} No layout with failover fits these GPUs."
    return f"{lost} For failover, use {advice[0].flags}, which caches {advice[0].total_tokens:,} tokens in all."


def predict(config: EngineConfig, gpu_bytes: float) -> Estimate:
    # Widths and experts are dealt longest first, so a stage's first rank with each count of heads is its fullest.
    kinds: dict[tuple[int, tuple[LayerShape, ...]], ParallelRank] = {}
    for rank in (ParallelRank.of(config, index) for index in range(config.settings.replica_size)):
        groups = RankShapes.of_each_cache_group(config, rank)
        shapes = tuple(layer for each in groups for layer in (each.own_layer, each.group_layer))
        kinds.setdefault((rank.stage, shapes), rank)
    drafters = {rank: drafter_bytes(config, rank) for rank in kinds.values()}
    weights = {rank: weight_bytes(config, rank) + drafter for rank, drafter in drafters.items()}
    caches, budget = {rank: CacheMemory(config, rank) for rank in weights}, memory.gpu_budget(config, gpu_bytes)
    slabs = min(
        memory.slabs_in(caches[rank], budget - weights[rank] - memory.estimate_working_bytes(config, rank))
        for rank in weights
    )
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


def _sent_bytes(config: EngineConfig) -> int:
    """For ring collectives, in which a rank sends all of a tensor but its own share, and twice that to reduce."""
    model, item, others = config.model, getattr(torch, config.dtype).itemsize, (config.tp - 1) / config.tp
    sent = others * item * (2 * (2 * model.num_layers + 1) * model.hidden_size + model.vocab_size)
    for group in cache_groups(model):
        shapes = RankShapes.of(config, ParallelRank.of(config, 0), group.attention)
        heads, layer = max(len(share.query) for share in shapes.shares), shapes.group_layer
        to_each = heads * (layer.head_dim * item + (layer.value_dim + 1) * 4)
        if shapes.spec.is_indexer:  # a score and a position for each of the rank's own top k
            to_each = shapes.top_k * 8
        sent += len(group.layers) * (config.dcp - 1) * to_each
    if config.lockstep:
        sent += sum(layer.moe is not None for layer in model.layers) * 2 * (config.dp - 1) * model.hidden_size * item
    # A GPU runs one stage's share of the layers, and passes their result on.
    return round(sent / config.pp + (config.pp > 1) * model.hidden_size * item)
