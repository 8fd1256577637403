"""Attention over the paged KV cache, from a layer's projections to its heads' outputs."""

from torch import Tensor

from dist_engine.kernels import registry as kernels
from dist_engine.kernels.rotary import HeadNorms
from dist_engine.layers.context import BuildContext
from dist_engine.layers.forward_batch import ForwardBatch
from dist_engine.layers.linear import ColumnParallelLinear, Shard
from dist_engine.layers.norm import RMSNorm
from dist_engine.layers.residual import Input
from dist_engine.layers.rotary import rotary_embedding
from dist_engine.parallel.layout import scale


class QKVParallelLinear:
    """A rank's own query heads, and all the KV heads of its DCP group."""

    def __init__(self, context: BuildContext, name: str, index: int, bias: bool = False) -> None:
        spec, shapes = context.model.layers[index].attention, context.shapes(index)
        query, kv, dim = shapes.own.query, shapes.group.kv, spec.head_dim
        self._linear = ColumnParallelLinear(
            context,
            context.model.hidden_size,
            Shard(f"{name}.q_proj", spec.num_heads * dim, scale(query, dim)),
            Shard(f"{name}.k_proj", spec.num_kv_heads * dim, scale(kv, dim)),
            Shard(f"{name}.v_proj", spec.num_kv_heads * dim, scale(kv, dim)),
            bias=bias,
        )
        self._dim, self._heads = dim, [len(query), len(kv), len(kv)]

    def __call__(self, x: Input) -> tuple[Tensor, ...]:
        """Queries, keys and values, each [tokens, heads, head dim]."""
        return self._linear(x).unflatten(1, (-1, self._dim)).split_with_sizes(self._heads, dim=1)


class Attention:
    """The QK norm if any, RoPE and the cache write, which are one kernel, and then the backend.

    An FP8 cache's scales are undone on the queries and the output, so no backend has to know them.
    """

    def __init__(
        self, context: BuildContext, name: str, index: int, qk_norms: tuple[RMSNorm, RMSNorm] | None = None
    ) -> None:
        layer, source = context.model.layers[index], context.weights.source
        self._index, self._group, mla = index, context.cache_group(index), layer.attention.mla
        self._rotary = rotary_embedding(context, layer.rope, start=mla.kv_lora_rank if mla else 0)
        self._norms = HeadNorms(qk_norms[0].weight, qk_norms[1].weight, qk_norms[0].eps) if qk_norms else None
        self._scales = source.cache_scales(name) if source and context.config.fp8_cache else (1.0, 1.0)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor | None, batch: ForwardBatch) -> Tensor:
        """[`batch.query_rows`, heads, value dim]. `v` is None under MLA, whose values are part of the keys."""
        group, cache = batch.groups[self._group], batch.caches[self._index]
        q = kernels.rotate_and_cache(
            q, k, v, cache.keys, cache.values, batch.positions, group.slots, self._rotary, self._norms, self._scales
        )
        out = group.attention.attend(q if batch.query_rows is None else q.index_select(0, batch.query_rows), cache)
        value_scale = self._scales[0 if v is None else 1]
        return out if value_scale == 1 else out * value_scale
