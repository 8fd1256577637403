"""DeepSeek-V4's attention, from its projections to its heads' outputs. `kernels/compressed.py` has the layout."""

from typing import Any

import torch
from torch import Tensor

from dist_engine.attention.compressed import CompressedPlan
from dist_engine.attention.contract import KVCache
from dist_engine.attention.plans import Segment, run_segments
from dist_engine.attention.shapes import cache_shard
from dist_engine.cache.spec import CacheName, layer_caches
from dist_engine.config.model import LayerSpec
from dist_engine.kernels import registry
from dist_engine.kernels.compressed import LayerCaches, PagedEntries, Pooling, Tokens
from dist_engine.layers.context import BuildContext
from dist_engine.layers.forward_batch import ForwardBatch
from dist_engine.layers.indexer import find_top_k
from dist_engine.layers.linear import Linear
from dist_engine.layers.norm import RMSNorm
from dist_engine.layers.quantization import UNQUANTIZED
from dist_engine.layers.residual import ComputedNorm, Input
from dist_engine.layers.rotary import rotary_embedding
from dist_engine.layers.source import Slice


class Compressor:
    """The weights that pool tokens into entries, for attention and for any indexer. Every rank has them all.

    One GEMM, which is never quantized, gives a token's pool inputs and then the weights of the indexer's heads.
    """

    def __init__(self, context: BuildContext, name: str, layer: LayerSpec) -> None:
        spec = layer.attention.pooling
        assert spec is not None
        weights = context.weights
        hidden = context.model.hidden_size
        dims = {name: spec.head_dim}
        if layer.indexer:
            dims[f"{name}.indexer"] = spec.indexer_dim
        rows: list[Slice] = []
        self.poolings: list[Pooling] = []
        for module, dim in dims.items():
            width = spec.pools_per_entry * dim
            pooling = Pooling(
                first_column=sum(part.shape[0] for part in rows),
                position_bias=weights.tensor(Slice(f"{module}.position_bias", (spec.size, width)), dtype=torch.float32),
                norm=RMSNorm(context, f"{module}.kv_norm", dim).weight,
            )
            self.poolings.append(pooling)
            rows += [Slice(f"{module}.{kind}_proj.weight", (width, hidden)) for kind in ("kv", "gate")]
        if layer.indexer:
            rows.append(Slice(f"{name}.indexer.scorer.weights_proj.weight", (layer.indexer.num_heads, hidden)))
        self._linear = Linear(context.gemms(UNQUANTIZED), weights.tensor(*rows))
        self._input_width = spec.input_width

    def __call__(self, x: Input) -> tuple[Tensor, Tensor]:
        projected = self._linear(x.tensor() if isinstance(x, ComputedNorm) else x)
        return projected[:, : self._input_width], projected[:, self._input_width :]


class CompressedAttention:
    """All heads share one entry for a token, as its key and its value."""

    def __init__(self, context: BuildContext, name: str, index: int) -> None:
        layer = context.model.layers[index]
        spec = layer.attention
        self.kv_norm = RMSNorm(context, f"{name}.kv_norm", spec.head_dim)
        own_sinks = Slice(f"{name}.sinks", (spec.num_heads,), context.shapes(index).own.query)
        self.sinks = context.weights.tensor(own_sinks, dtype=torch.float32)
        self.compressor = Compressor(context, f"{name}.compressor", layer) if spec.pooling else None
        self._rope_table = rotary_embedding(context, layer.rope).table

        # Each of these is by cache name.
        specs = {cache.name: cache for cache in layer_caches(layer)}
        self._cache_ids = {name: context.cache_id(index, name) for name in specs}
        self._groups = {name: context.group_of_cache[cache_id] for name, cache_id in self._cache_ids.items()}
        self._shards = {name: cache_shard(context.config, context.rank, cache) for name, cache in specs.items()}

        self._rotate_and_store = context.kernels.proven(registry.rotate_and_store)
        self._pool_entries = context.kernels.proven(registry.pool_entries)
        self._list_slots = context.kernels.proven(registry.list_slots)
        self._finish_heads = context.kernels.proven(registry.finish_heads)

    def __call__(self, x: Input, q: Tensor, kv: Tensor, indexer_q: Tensor | None, batch: ForwardBatch) -> Tensor:
        """Return [tokens, heads, head dim]. `x` is the layer's input, and the queries are [tokens, heads, dim]."""
        tokens = Tokens(batch.rows, batch.positions)
        caches = self._caches(batch)
        eps = self.kv_norm.eps
        pool_inputs, head_weights = self.compressor(x) if self.compressor else (None, None)
        q, indexer_q = self._rotate_and_store(
            q, kv, indexer_q, pool_inputs, tokens, caches, self._rope_table, self.kv_norm.weight, eps
        )
        if self.compressor:
            self._pool_entries(self._rope_table, tokens, caches, self.compressor.poolings, eps)
        if not batch.has_queries:
            return q[:0]
        per_token = [q]
        if indexer_q is not None and head_weights is not None:
            indexer_cache = batch.caches[self._cache_ids["indexer"]]
            per_token.append(batch.mix(self._groups["indexer"], find_top_k, indexer_cache, indexer_q, head_weights))
        return batch.mix(self._groups["kv"], self._mix, caches, *per_token)

    def _caches(self, batch: ForwardBatch) -> LayerCaches:
        def paged(name: CacheName) -> PagedEntries:
            entries = batch.caches[self._cache_ids[name]].keys
            return PagedEntries(entries, batch.block_tables[self._groups[name]], self._shards[name])

        return LayerCaches.by_name({name: paged(name) for name in self._cache_ids})

    def _mix(self, segments: list[Segment[CompressedPlan]], caches: Any, *per_token: Tensor) -> Tensor:
        return run_segments(segments, self._attend, caches, *per_token)

    def _attend(
        self, plan: CompressedPlan, caches: LayerCaches, q: Tensor, top_k_indices: Tensor | None = None
    ) -> Tensor:
        choice = plan.choice._replace(top_k_indices=top_k_indices)
        self._list_slots(plan.batch.block_table, plan.batch.kv_lens, plan.tokens, caches, choice)
        entries, _, _ = caches.joined()
        output, lse = plan.on_listed.attend(q, KVCache(entries, entries))
        assert lse is not None
        return self._finish_heads(output, lse, self.sinks, plan.tokens.positions, self._rope_table, q.dtype)
