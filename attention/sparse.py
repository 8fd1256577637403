"""Sparse attention: each token attends only to the keys that an indexer's top-k indices name.

To the backend, each token is a decode over blocks of one key, whose block table lists those keys' slots.
"""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from dist_engine.attention.contract import Batch, KVCache, LayerShape
from dist_engine.attention.dcp import ShardedDecodePlan, ShardedPlanner
from dist_engine.attention.local import LocalPlanner
from dist_engine.attention.metadata import MetadataBuilder, PagedKeys, Sequences
from dist_engine.attention.plans import AttentionPlan, AttentionState, Segment
from dist_engine.attention.shapes import RankShapes, sparse_layer
from dist_engine.kernels import registry as kernels
from dist_engine.kernels.indexer import KeyShard


class SparsePlan(NamedTuple):
    """Each layer calls `select_keys` before it attends."""

    table: Tensor  # of the cache that the indices are looked up in
    rows: Tensor  # int32 [tokens]: of `table`
    kv_lens: Tensor  # int32 [tokens]: how many keys each sees there
    shard: KeyShard
    batch: Batch  # whose block table and lengths `select_keys` fills
    on_selected: AttentionPlan

    def select_keys(self, top_k_indices: Tensor) -> None:
        slots = self.batch.block_table
        kernels.find_slots(top_k_indices, self.table, self.rows, self.kv_lens, self.shard, slots, self.batch.kv_lens)

    def attend(self, q: Tensor, cache: KVCache) -> AttentionState:
        keys = cache.keys.view(-1, 1, *cache.keys.shape[2:])
        values = cache.values.view(-1, 1, *cache.values.shape[2:])
        return self.on_selected.attend(q, KVCache(keys, values))


def attend_by(plan: AttentionPlan, cache: KVCache, q: Tensor, top_k_indices: Tensor | None) -> AttentionState:
    """Run a plan, which is sparse or dense. Only a sparse one reads the indices."""
    if isinstance(plan, SparsePlan):
        assert top_k_indices is not None
        plan.select_keys(top_k_indices)
    return plan.attend(q, cache)


class SparsePlanner:
    def __init__(self, shapes: RankShapes, dense: LocalPlanner | ShardedPlanner, shard: KeyShard) -> None:
        self._dense = dense
        self._shard = shard
        self._top_k = shapes.top_k
        self._own_layer = sparse_layer(shapes.own_layer)
        self._group_layer = sparse_layer(shapes.group_layer)

    def plan(self, sequences: Sequences, builder: MetadataBuilder) -> list[Segment[AttentionPlan]]:
        dense = self._dense
        if isinstance(dense, ShardedPlanner) and sequences.only_decodes:
            keys = dense.keys.on_this_rank(sequences, builder)
            plan = self._plan(keys, self._group_layer, self._shard, builder, returns_lse=True)
            plan = plan._replace(on_selected=ShardedDecodePlan(dense.exchange, plan.on_selected))
            return [Segment(sequences.num_tokens, plan)]
        segments: list[Segment[AttentionPlan]] = []
        for keys in dense.keys.whole(sequences, builder):
            plan = self._plan(keys, self._own_layer, KeyShard(self._shard.block_size), builder, returns_lse=False)
            segments.append(Segment(keys.sequences.num_tokens, plan, keys.gather_keys))
        return segments

    def _plan(
        self, keys: PagedKeys, layer: LayerShape, shard: KeyShard, builder: MetadataBuilder, returns_lse: bool
    ) -> SparsePlan:
        tokens = keys.sequences.by_token()
        slots = builder.buffers.empty((builder.group, "selected slots"), len(tokens), self._top_k)
        if not builder.buffers.persistent:  # no kernel fills it while they are precompiled
            slots.zero_()
        upper_bounds = np.minimum(tokens.kv_lens, self._top_k)
        batch = builder.batch("sparse", layer, PagedKeys(Sequences.numbered(tokens.query_lens, upper_bounds), slots))
        on_selected = builder.plan_batch("sparse", batch, returns_lse)
        rows, kv_lens = builder.upload("sparse rows", tokens.rows, tokens.kv_lens)
        return SparsePlan(keys.table, rows, kv_lens, shard, batch, on_selected)
