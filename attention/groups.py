"""Puts together how each cache group attends on a rank, with the scratch that the groups share."""

import math

import torch

from dist_engine.attention import mla, sparse
from dist_engine.attention.contract import AttentionBackend
from dist_engine.attention.dcp import ShardedAttention, scratch_shape
from dist_engine.attention.metadata import GroupAttention, LocalAttention
from dist_engine.attention.shapes import RankShapes
from dist_engine.config.engine import EngineConfig
from dist_engine.parallel.groups import Groups
from dist_engine.parallel.layout import ParallelRank, TokenLayout


def scratch_bytes(config: EngineConfig, rank: ParallelRank) -> int:
    """With a backend that expands MLA."""
    groups = RankShapes.of_each_cache_group(config, rank)
    return math.prod(_gather_shape(config, groups)) + max(_own_bytes(config, shapes, True) for shapes in groups)


def _gather_shape(config: EngineConfig, groups: list[RankShapes]) -> tuple[int, ...]:
    return scratch_shape(groups, TokenLayout.of(config), config.max_model_len) if config.dcp > 1 else (0,)


def _own_bytes(config: EngineConfig, shapes: RankShapes, expands: bool) -> int:
    """What a group needs during one `attend`, beside the keys that DCP gathers."""
    if shapes.spec.is_indexer:
        return sparse.scores_bytes(config)
    # The expanded form rounds differently from the absorbed one, which decodes need.
    return mla.expansion_bytes(config, shapes) if shapes.spec.mla and expands and not config.deterministic else 0


def group_attention(
    config: EngineConfig, rank: ParallelRank, groups: Groups, backend: AttentionBackend, device: torch.device
) -> list[GroupAttention]:
    """For each cache group. It allocates the scratch, so call it before the cache is sized."""
    each, layout = RankShapes.of_each_cache_group(config, rank), TokenLayout.of(config)
    sizes = [_own_bytes(config, shapes, backend.capabilities.expanded_mla) for shapes in each]
    gathered = torch.empty(_gather_shape(config, each), dtype=torch.uint8, device=device)
    shared = torch.empty(max(sizes), dtype=torch.uint8, device=device)

    def build(shapes: RankShapes, size: int) -> GroupAttention:
        dense: LocalAttention | ShardedAttention = LocalAttention(shapes)
        if config.dcp > 1:
            dense = ShardedAttention(shapes, layout, groups.dcp, config.max_model_len, gathered)
        if shapes.spec.is_indexer:
            return sparse.IndexerAttention(config, shapes, dense, groups, shared[:size])
        if not shapes.spec.mla:
            return dense
        expansion = mla.Expansion(shapes.expanded_layer, shared[:size]) if size else None
        picked = (
            sparse.SparseAttention(shapes, dense, sparse.key_shard(layout, rank.dcp_rank))
            if shapes.spec.top_k
            else None
        )
        return mla.LatentAttention(shapes, dense, expansion, picked, mla.COSTS[config.device])

    return list(map(build, each, sizes))
