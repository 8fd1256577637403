"""The indexers of sparse attention, which select the keys that each token attends to."""

import torch
import torch.nn.functional as F
from torch import Tensor

from dist_engine.attention.contract import KVCache
from dist_engine.attention.indexer import IndexerPlan
from dist_engine.attention.plans import Segment, run_segments
from dist_engine.kernels import registry as kernels
from dist_engine.kernels.rotary import HeadNorms
from dist_engine.layers.context import BuildContext
from dist_engine.layers.forward_batch import LARGEST_GRAPH, ForwardBatch
from dist_engine.layers.linear import ReplicatedLinear, UnquantizedLinear
from dist_engine.layers.norm import RMSNorm
from dist_engine.layers.rotary import rotary_embedding
from dist_engine.layers.source import Slice

_NORM_EPS = 1e-6


def find_top_k(segments: list[Segment[IndexerPlan]], cache: KVCache, q: Tensor, head_weights: Tensor) -> Tensor:
    """The indexer's mixer. `q` is [tokens, heads, head dim], and `head_weights` [tokens, heads]."""
    return run_segments(segments, _search, cache, q, head_weights)


def _search(plan: IndexerPlan, cache: KVCache, q: Tensor, head_weights: Tensor) -> Tensor:
    return plan.top_k_indices(q, cache, head_weights)


class _KeySelector:
    """What all indexers do once their keys are cached.

    A key's score is a weighted sum over small query heads of ReLU(query . key). Each rank has them all. Where keys are
    pooled, a token attends to the top-k pools, and to its own pool while that is unfinished.
    """

    def __init__(self, context: BuildContext, index: int) -> None:
        spec = context.model.layers[index].indexer
        assert spec is not None
        self._spec = spec
        self._rotary = rotary_embedding(context, spec.rope)
        self._cache_id = context.cache_id(index, "indexer")
        self._group = context.group_of_cache[self._cache_id]
        self._expand_pools = context.kernels.proven(kernels.expand_pools)

    def _select(self, q: Tensor, head_weights: Tensor, batch: ForwardBatch) -> Tensor:
        """Return the positions that each of the step's tokens attends to, in int32, with -1 for none."""
        top_k = batch.mix(self._group, find_top_k, batch.caches[self._cache_id], q, head_weights)
        pool_size = self._spec.pool_size
        return top_k if pool_size == 1 else self._expand_pools(top_k, batch.places, pool_size)


class Indexer(_KeySelector):
    """DeepSeek's, whose queries come from MLA's compressed ones. It learns each head's weight."""

    def __init__(self, context: BuildContext, name: str, index: int) -> None:
        super().__init__(context, index)
        hidden = context.model.hidden_size
        spec = self._spec
        mla = context.model.layers[index].attention.mla
        assert mla and mla.q_lora_rank
        self.wq_b = ReplicatedLinear(context, f"{name}.wq_b", mla.q_lora_rank, spec.num_heads * spec.head_dim)
        self.wk = ReplicatedLinear(context, f"{name}.wk", hidden, spec.head_dim)
        self.k_norm_weight = context.weights.vector(f"{name}.k_norm.weight", spec.head_dim)
        self.k_norm_bias = context.weights.vector(f"{name}.k_norm.bias", spec.head_dim)
        self.weights_proj = UnquantizedLinear(context, f"{name}.weights_proj", hidden, spec.num_heads)

    def __call__(self, x: Tensor, compressed_queries: Tensor, batch: ForwardBatch) -> Tensor:
        spec = self._spec
        q = self.wq_b(compressed_queries).unflatten(1, (spec.num_heads, spec.head_dim))
        k = F.layer_norm(self.wk(x), (spec.head_dim,), self.k_norm_weight, self.k_norm_bias, _NORM_EPS).unsqueeze(1)
        q = self._cache_keys(q, k, x, batch)
        if not batch.has_queries:
            return q.new_empty(0, spec.top_k, dtype=torch.int32)
        return self._select(q, self.weights_proj(x), batch)

    def _cache_keys(self, q: Tensor, k: Tensor, x: Tensor, batch: ForwardBatch) -> Tensor:
        """Store the step's keys, and return the rotated queries."""
        return self._rotate_and_cache(q, k, batch.slots[self._group], batch)

    def _rotate_and_cache(self, q: Tensor, entries: Tensor, slots: Tensor, batch: ForwardBatch) -> Tensor:
        cached = batch.caches[self._cache_id].keys
        return kernels.rotate_and_cache(q, entries, None, cached, cached, batch.positions, slots, self._rotary)


class PooledIndexer(Indexer):
    """Scores one key for each pool of tokens: their keys' mean, weighted in each channel by a softmax of gates.

    `pooled_keys` has the layout.
    """

    def __init__(self, context: BuildContext, name: str, index: int) -> None:
        super().__init__(context, name, index)
        spec = self._spec
        weights = context.weights
        self.gate = weights.tensor(
            Slice(f"{name}.index_kpool_compress_gate", (spec.head_dim, context.model.hidden_size))
        )
        position_bias = Slice(f"{name}.index_kpool_compress_ape", (spec.pool_size, spec.head_dim))
        self.position_bias = weights.tensor(position_bias, dtype=torch.float32)

    def _cache_keys(self, q: Tensor, k: Tensor, x: Tensor, batch: ForwardBatch) -> Tensor:
        """Store the step's keys and gates, and then the keys of the pools that those finish."""
        pool_size = self._spec.pool_size
        slots = batch.slots[self._group]
        gates = F.linear(x, self.gate).unsqueeze(1)
        q = self._rotate_and_cache(q, torch.cat([k, gates], dim=2), slots, batch)

        all_pools = batch.caches[self._cache_id].keys.view(-1, pool_size, self._spec.entry_dim)
        pools = all_pools.index_select(0, slots.clamp(min=0) // pool_size)
        pool_keys, pool_gates = pools.float().chunk(2, dim=2)
        shares = (pool_gates + self.position_bias).softmax(dim=1)
        pooled = (shares * pool_keys).sum(dim=1, keepdim=True).to(k.dtype)
        finishing_slots = slots.masked_fill(slots % pool_size != pool_size - 1, -1)
        return self._rotate_and_cache(q, torch.cat([pooled, gates], dim=2), finishing_slots, batch)


class MeanPoolIndexer(_KeySelector):
    """Qwen's. It scores the mean of each pool's keys, and all heads weigh alike. `kernels/pools.py` has the layout."""

    def __init__(self, context: BuildContext, name: str, index: int) -> None:
        super().__init__(context, index)
        spec = self._spec
        weights = context.weights
        width = (spec.num_heads + 1) * spec.head_dim
        self.qk_proj = ReplicatedLinear(context, f"{name}.index_qk_proj", context.model.hidden_size, width)
        q_norm = RMSNorm(context, f"{name}.q_layernorm", spec.head_dim, offset=1.0)
        k_norm = RMSNorm(context, f"{name}.k_layernorm", spec.head_dim, offset=1.0)
        self._norms = HeadNorms(q_norm.weight, k_norm.weight, q_norm.eps)
        max_tokens = max(context.config.max_num_batched_tokens, LARGEST_GRAPH)
        self._head_weights = torch.ones(max_tokens, spec.num_heads, dtype=weights.dtype, device=weights.device)
        self._cache_pools = context.kernels.proven(kernels.cache_mean_pools)

    def __call__(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        spec = self._spec
        qk = self.qk_proj(x).unflatten(1, (-1, spec.head_dim))
        rotary, positions = batch.rotation(self._rotary)
        entries = batch.caches[self._cache_id].keys
        slots = batch.slots[self._group]
        q = self._cache_pools(qk, entries, positions, slots, rotary.table, self._norms, spec.pool_size)
        if not batch.has_queries:
            return q.new_empty(0, spec.top_k, dtype=torch.int32)
        return self._select(q, self._head_weights[: len(q)], batch)
