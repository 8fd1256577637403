"""The indexer of DeepSeek's sparse attention, which selects the keys that each token attends to."""

import torch
import torch.nn.functional as F
from torch import Tensor

from dist_engine.attention.contract import KVCache
from dist_engine.attention.indexer import IndexerPlan
from dist_engine.attention.plans import Segment, run_segments
from dist_engine.kernels import registry as kernels
from dist_engine.layers.context import BuildContext
from dist_engine.layers.forward_batch import ForwardBatch
from dist_engine.layers.linear import ReplicatedLinear, UnquantizedLinear
from dist_engine.layers.rotary import rotary_embedding

_NORM_EPS = 1e-6


def find_top_k(segments: list[Segment[IndexerPlan]], cache: KVCache, q: Tensor, head_weights: Tensor) -> Tensor:
    """The indexer's mixer. `q` is [tokens, heads, head dim], and `head_weights` [tokens, heads]."""
    return run_segments(segments, _search, cache, q, head_weights)


def _search(plan: IndexerPlan, cache: KVCache, q: Tensor, head_weights: Tensor) -> Tensor:
    return plan.top_k_indices(q, cache, head_weights)


class Indexer:
    """A key's score is a weighted sum over many small query heads of ReLU(query . key). Each rank has them all."""

    def __init__(self, context: BuildContext, name: str, index: int) -> None:
        layer = context.model.layers[index]
        hidden = context.model.hidden_size
        spec = layer.indexer
        mla = layer.attention.mla
        assert spec and mla and mla.q_lora_rank
        self._spec = spec
        self.wq_b = ReplicatedLinear(context, f"{name}.wq_b", mla.q_lora_rank, spec.num_heads * spec.head_dim)
        self.wk = ReplicatedLinear(context, f"{name}.wk", hidden, spec.head_dim)
        self.k_norm_weight = context.weights.vector(f"{name}.k_norm.weight", spec.head_dim)
        self.k_norm_bias = context.weights.vector(f"{name}.k_norm.bias", spec.head_dim)
        self.weights_proj = UnquantizedLinear(context, f"{name}.weights_proj", hidden, spec.num_heads)
        self._rotary = rotary_embedding(context, spec.rope)
        self._cache_id = context.cache_id(index, "indexer")
        self._group = context.group_of_cache[self._cache_id]

    def __call__(self, x: Tensor, compressed_queries: Tensor, batch: ForwardBatch) -> Tensor:
        """Return the top-k indices of all the step's tokens, int32 [tokens, top k]."""
        spec = self._spec
        cache = batch.caches[self._cache_id]
        slots = batch.slots[self._group]
        q = self.wq_b(compressed_queries).unflatten(1, (spec.num_heads, spec.head_dim))
        k = F.layer_norm(self.wk(x), (spec.head_dim,), self.k_norm_weight, self.k_norm_bias, _NORM_EPS).unsqueeze(1)
        q = kernels.rotate_and_cache(q, k, None, cache.keys, cache.keys, batch.positions, slots, self._rotary)
        if not batch.has_queries:
            return q.new_empty(0, spec.top_k, dtype=torch.int32)
        return batch.mix(self._group, find_top_k, cache, q, self.weights_proj(x))
