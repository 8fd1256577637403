"""Which layouts fit a number of GPUs, worked out by the engine's own layout code with no GPU and no weights."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from msgspec import structs

from dist_engine.attention.shapes import RankShapes
from dist_engine.config.engine import EngineConfig
from dist_engine.parallel.layout import ParallelRank, TokenLayout, ceil_div
from dist_engine.worker import memory
from dist_engine.worker.worker import weight_bytes


@dataclass(frozen=True)
class Plan:
    tp: int
    dcp: int
    dp: int
    expert_parallel: bool
    # These two are for the fullest GPU.
    weight_bytes: int
    kv_cache_bytes: int
    kv_cache_tokens: int  # in each replica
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


def plan_layouts(config: EngineConfig, gpus: int, gpu_bytes: float) -> list[Plan]:
    """Every layout that uses all the GPUs, but for DCP sizes that hold hardly more than a smaller one."""
    plans = []
    for tp in (size for size in range(1, min(gpus, config.model.num_heads) + 1) if gpus % size == 0):
        for shared in (False, True)[: 1 + bool(config.model.experts and gpus > tp)]:
            best = -1.0
            for dcp in (size for size in range(1, tp + 1) if tp % size == 0):
                sizes: dict[str, Any] = {"tensor_parallel_size": tp, "decode_context_parallel_size": dcp}
                settings = replace(
                    config.settings, data_parallel_size=gpus // tp, enable_expert_parallel=shared, **sizes
                )
                plan = predict(structs.replace(config, settings=settings), gpu_bytes)
                if plan.kv_cache_tokens > 1.05 * best:
                    plans.append(plan)
                    best = plan.kv_cache_tokens
                if not plan.kv_cache_tokens:  # DCP saves no weights
                    break
    return plans


def recommend(plans: list[Plan]) -> tuple[Plan, str] | None:
    fitting = [plan for plan in plans if plan.fits]
    if not fitting:
        return None
    most = max(plan.total_tokens for plan in fitting)
    roomy = [plan for plan in fitting if 2 * plan.total_tokens >= most]
    best = min(roomy, key=lambda plan: (plan.sent_bytes_per_token, -plan.total_tokens))
    if len(fitting) == 1:
        return best, "It is the only layout that fits."
    return best, (
        "Of the layouts that cache at least half as many tokens as the roomiest, it communicates the least. "
        f"It caches {best.total_tokens:,} tokens in all, and the roomiest {most:,}."
    )


def predict(config: EngineConfig, gpu_bytes: float) -> Plan:
    layout, places = TokenLayout.of(config), [ParallelRank.of(config, rank) for rank in range(config.tp)]
    budget = int(gpu_bytes * config.settings.gpu_memory_utilization) - memory.outside_torch(config)
    # Widths and experts are dealt longest first, so the first rank with each count of heads is the fullest.
    kinds: dict[tuple[int, int], tuple[ParallelRank, RankShapes]] = {}
    for place in places:
        shapes = RankShapes.of(config, place)
        kinds.setdefault((len(shapes.own.query), len(shapes.group.kv)), (place, shapes))
    weights = {kind: weight_bytes(config, place) for kind, (place, _) in kinds.items()}
    blocks = min(
        max(budget - weights[kind] - _working_bytes(config, shapes), 0) // shapes.cache.block_bytes
        for kind, (_, shapes) in kinds.items()
    )
    return Plan(
        *(config.tp, config.dcp, config.dp, config.settings.enable_expert_parallel),
        weight_bytes=max(weights.values()),
        kv_cache_bytes=blocks * max(shapes.cache.block_bytes for _, shapes in kinds.values()),
        kv_cache_tokens=blocks * layout.span,
        sent_bytes_per_token=_sent_bytes(config, RankShapes.of(config, places[0])),
        fits=blocks >= layout.blocks_for(config.max_model_len),
    )


def _working_bytes(config: EngineConfig, shapes: RankShapes) -> int:
    """An estimate of what a real start measures: the largest step, the token tables and DCP's scratch."""
    model, tokens, item = config.model, config.max_num_batched_tokens, getattr(torch, config.dtype).itemsize
    widths = [3 * ceil_div(model.intermediate_size, config.tp), 4 * len(shapes.own.query) * model.head_dim]
    if experts := model.experts:
        widths.append((config.dp if config.lockstep else 1) * experts.active * (model.hidden_size + experts.width))
    step = tokens * (max(widths) + 5 * model.hidden_size) * item + config.max_num_seqs * model.vocab_size * (item + 6)
    blocks = TokenLayout.of(config).blocks_for(config.max_model_len)
    scratch = 2 * blocks * config.dcp * shapes.cache.block_bytes // model.num_layers if config.dcp > 1 else 0
    return step + scratch + 4 * config.max_num_seqs * (config.max_model_len + 2 * blocks)


def _sent_bytes(config: EngineConfig, shapes: RankShapes) -> int:
    """For ring collectives, in which a rank sends all of a tensor but its own share, and twice that to reduce."""
    model, item, others = config.model, getattr(torch, config.dtype).itemsize, (config.tp - 1) / config.tp
    sent = others * item * (2 * (2 * model.num_layers + 1) * model.hidden_size + model.vocab_size)
    heads, layer = max(len(share.query) for share in shapes.shares), shapes.group_layer
    sent += model.num_layers * (config.dcp - 1) * heads * (layer.head_dim * item + (layer.value_dim + 1) * 4)
    if config.lockstep and model.experts:
        sent += len(model.experts.layers) * 2 * (config.dp - 1) * model.hidden_size * item
    return round(sent)
