"""Builds each cache group's planner for a rank, with the scratch that the groups share."""

import math

import torch
from torch import Tensor

from dist_engine.attention import mla
from dist_engine.attention.compressed import CompressedPlanner, PoolingPlanner
from dist_engine.attention.contract import AttentionBackend
from dist_engine.attention.dcp import HeadExchange, ShardedKeys, ShardedPlanner, Shards, gather_scratch_shape
from dist_engine.attention.indexer import IndexerPlanner, scores_bytes
from dist_engine.attention.local import LocalKeys, LocalPlanner
from dist_engine.attention.metadata import Planner
from dist_engine.attention.ngrams import NgramPlanner
from dist_engine.attention.recurrent import RecurrentPlanner
from dist_engine.attention.shapes import RankShapes, indexer_layer, key_shard
from dist_engine.attention.sparse import SparsePlanner
from dist_engine.attention.sparse_gqa import SparseGqaPlanner
from dist_engine.cache.spec import CacheSpec, MixerSpec, cache_groups
from dist_engine.config.engine import EngineConfig
from dist_engine.config.model import AttentionSpec, IndexerSpec, PoolingSpec, RecurrenceSpec
from dist_engine.config.ngrams import NgramSpec
from dist_engine.parallel.groups import Groups
from dist_engine.parallel.layout import ParallelRank, TokenLayout


def scratch_bytes(config: EngineConfig, rank: ParallelRank) -> int:
    """Return what `build_planners` allocates, with a backend that expands MLA."""
    mixers = [group.spec.mixer for group in cache_groups(config.model)]
    layer_scratch = max(_layer_scratch_bytes(config, rank, mixer, expands_mla=True) for mixer in mixers)
    return math.prod(_gather_scratch_shape(config, rank)) + layer_scratch


def _gather_scratch_shape(config: EngineConfig, rank: ParallelRank) -> tuple[int, ...]:
    if config.dcp == 1:
        return (0,)
    specs = [group.spec for group in cache_groups(config.model)]
    gathered = [spec for spec in specs if spec.is_dcp_sharded and spec.name in ("kv", "indexer")]
    block_bytes = max((sum(spec.block_bytes(config, rank)) for spec in gathered), default=0)
    return gather_scratch_shape(block_bytes, TokenLayout.of(config), config.max_model_len)


def _layer_scratch_bytes(config: EngineConfig, rank: ParallelRank, mixer: MixerSpec, expands_mla: bool) -> int:
    """Return what a layer needs while it attends, beside the keys that DCP gathers."""
    if config.lora and config.lora.adapts("kv_b_proj"):  # whose adapters apply only in the absorbed form
        expands_mla = False
    match mixer:
        case IndexerSpec():
            return scores_bytes(config)
        # The expanded form rounds differently from the absorbed one, which decodes need.
        case AttentionSpec() if mixer.mla and expands_mla and not config.deterministic:
            return mla.expansion_bytes(config, RankShapes.of(config, rank, mixer))
        case _:
            return 0


def dcp_bytes_per_token(config: EngineConfig, mixer: MixerSpec) -> int:
    """Return what a rank sends each other rank of its DCP group, to decode a token in one layer."""
    match mixer:
        case IndexerSpec():
            return mixer.top_k * 8  # a score and a position for each of the rank's own top k
        case AttentionSpec() if mixer.pooling or not mixer.compressed:  # a compressed layer's window is not sharded
            shapes = RankShapes.of(config, ParallelRank.of(config, 0), mixer)
            layer = shapes.group_layer
            query_bytes = layer.head_dim * layer.dtype.itemsize
            output_and_lse_bytes = (layer.value_dim + 1) * 4
            return max(len(share.query) for share in shapes.shares) * (query_bytes + output_and_lse_bytes)
        case _:
            return 0


def build_planners(
    config: EngineConfig, rank: ParallelRank, groups: Groups, backend: AttentionBackend, device: torch.device
) -> list[Planner]:
    """Return a planner for each cache group. This allocates the scratch, so call it before the cache is sized."""
    specs = [group.spec for group in cache_groups(config.model)]
    sizes = [_layer_scratch_bytes(config, rank, spec.mixer, backend.capabilities.expanded_mla) for spec in specs]
    layer_scratch = torch.empty(max(sizes), dtype=torch.uint8, device=device)
    shards = None
    if config.dcp > 1:
        gather_scratch = torch.empty(_gather_scratch_shape(config, rank), dtype=torch.uint8, device=device)
        shards = Shards(TokenLayout.of(config), groups.dcp, config.max_model_len, gather_scratch)

    def build(spec: CacheSpec, scratch: Tensor) -> Planner:
        match spec.mixer:
            case AttentionSpec() as attention:
                return _attention_planner(config, rank, attention, shards, scratch)
            case IndexerSpec() as indexer:
                layer = indexer_layer(config, indexer)
                keys = ShardedKeys(shards, layer, read_heads=range(1)) if shards else LocalKeys(layer.block_size)
                return IndexerPlanner(config, indexer, keys, groups, scratch)
            case NgramSpec() as ngrams:
                return NgramPlanner(ngrams.conv_channels, getattr(torch, config.dtype))
            case PoolingSpec():
                return PoolingPlanner()
            case RecurrenceSpec() as recurrence:
                output_width = spec.tensors[0].local_heads(rank) * recurrence.value_dim
                return RecurrentPlanner(output_width, getattr(torch, config.dtype), config.deterministic)

    return [build(spec, layer_scratch[:size]) for spec, size in zip(specs, sizes, strict=True)]


def _attention_planner(
    config: EngineConfig, rank: ParallelRank, spec: AttentionSpec, shards: Shards | None, scratch: Tensor
) -> Planner:
    shapes = RankShapes.of(config, rank, spec)
    if spec.compressed:
        exchange = HeadExchange(shapes, shards.group, scratch.device) if shards and spec.pooling else None
        has_window = exchange is None or rank.dcp_rank == 0
        return CompressedPlanner(shapes, config.max_model_len, exchange, has_window)
    dense = ShardedPlanner(shapes, shards) if shards else LocalPlanner(shapes)
    sparse = SparsePlanner(shapes, dense, key_shard(TokenLayout.of(config), rank.dcp_rank)) if spec.top_k else None
    if not spec.mla:
        return SparseGqaPlanner(shapes, dense, sparse) if sparse else dense
    expansion = mla.Expansion(shapes.expanded_layer, scratch) if len(scratch) else None
    return mla.MLAPlanner(shapes, dense, expansion, sparse, mla.COSTS[config.device])
