"""The indexer of DeepSeek's sparse attention, which picks the keys that each token attends to."""

import torch.nn.functional as F
from torch import Tensor

from dist_engine.attention.cache import indexer_cache
from dist_engine.kernels import registry as kernels
from dist_engine.layers.context import BuildContext
from dist_engine.layers.forward_batch import ForwardBatch
from dist_engine.layers.linear import ReplicatedLinear, UnquantizedLinear
from dist_engine.layers.rotary import rotary_embedding
from dist_engine.parallel.cache_layout import cache_groups

_NORM_EPS = 1e-6


class Indexer:
    """A key's score is a weighted sum over many small query heads of ReLU(query . key). Each rank has them all."""

    def __init__(self, context: BuildContext, name: str, index: int) -> None:
        layer, hidden, weights = context.model.layers[index], context.model.hidden_size, context.weights
        assert layer.indexer and layer.attention.mla and layer.attention.mla.q_lora_rank
        spec = layer.indexer.attention
        heads, dim = self._shape = spec.num_heads, spec.head_dim
        self.wq_b = ReplicatedLinear(context, f"{name}.wq_b", layer.attention.mla.q_lora_rank, heads * dim)
        self.wk = ReplicatedLinear(context, f"{name}.wk", hidden, dim)
        self.k_norm = weights.vector(f"{name}.k_norm.weight", dim), weights.vector(f"{name}.k_norm.bias", dim)
        self.weights_proj = UnquantizedLinear(context, f"{name}.weights_proj", hidden, heads)
        self._rotary, self._cache = rotary_embedding(context, layer.indexer.rope), indexer_cache(index)
        self._group = [group.attention for group in cache_groups(context.model)].index(spec)

    def __call__(self, x: Tensor, compressed_queries: Tensor, batch: ForwardBatch) -> Tensor:
        """The picks of all the step's tokens, int32 [tokens, top k]."""
        group, cache = batch.groups[self._group], batch.caches[self._cache]
        q = self.wq_b(compressed_queries).unflatten(1, self._shape)
        k = F.layer_norm(self.wk(x), self._shape[1:], *self.k_norm, _NORM_EPS).unsqueeze(1)
        q = kernels.rotate_and_cache(q, k, None, cache.keys, cache.keys, batch.positions, group.slots, self._rotary)
        if batch.query_rows is not None and not len(batch.query_rows):  # no token attends
            return batch.query_rows
        return group.attention.attend(q, cache, None, self.weights_proj(x))
