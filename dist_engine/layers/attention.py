"""Attention over the paged KV cache, from a layer's projections to its heads' outputs."""

import torch
from torch import Tensor

from dist_engine.attention.mla import UpProjection
from dist_engine.kernels import registry as kernels
from dist_engine.kernels.rotary import HeadNorms
from dist_engine.layers.context import BuildContext
from dist_engine.layers.forward_batch import ForwardBatch
from dist_engine.layers.linear import ColumnParallelLinear, Shard
from dist_engine.layers.residual import Input, Norm
from dist_engine.layers.rotary import rotary_embedding
from dist_engine.layers.source import Slice
from dist_engine.parallel.layout import scale


class QKVParallelLinear:
    """A rank's own query heads, and all the KV heads of its DCP group."""

    def __init__(self, context: BuildContext, name: str, index: int, bias: bool = False) -> None:
        layer, shapes = context.model.layers[index], context.shapes(index)
        query, kv, dim = shapes.own.query, shapes.group.kv, layer.attention.head_dim
        kinds = "" if layer.kv_from is not None else "k" if layer.k_is_v else "kv"
        self._linear = ColumnParallelLinear(
            context,
            context.model.hidden_size,
            Shard(f"{name}.q_proj", layer.attention.num_heads * dim, scale(query, dim)),
            *(Shard(f"{name}.{kind}_proj", layer.attention.num_kv_heads * dim, scale(kv, dim)) for kind in kinds),
            bias=bias,
        )
        self._dim, self._heads = dim, [len(query), *(len(kv) * (kind in kinds) for kind in "kv")]

    def __call__(self, x: Input) -> tuple[Tensor, ...]:
        """Queries, keys and values, each [tokens, heads, head dim]. One that the layer lacks has no heads."""
        return self._linear(x).unflatten(1, (-1, self._dim)).split_with_sizes(self._heads, dim=1)


class Attention:
    """The QK norm if any, RoPE and the cache write, which are one kernel, and then the backend.

    An FP8 cache's scales are undone on the queries and the output, so no backend has to know them.
    """

    def __init__(
        self,
        context: BuildContext,
        name: str,
        index: int,
        qk_norms: tuple[Norm, Norm] | None = None,
        value_norm: bool = False,
        up_projection: UpProjection | None = None,
        latent_norm: Norm | None = None,
    ) -> None:
        layer, weights, owner = context.model.layers[index], context.weights, context.cache_owner(index)
        self._index, self._group, mla = owner, context.cache_group(index), layer.attention.mla
        self._rotary = rotary_embedding(context, layer.rope, start=mla.kv_lora_rank if mla else 0)
        self._output_shape, self._norms = context.shapes(index).output_shape, None
        self._learned: Tensor | UpProjection | None = up_projection
        if qk_norms:
            self._norms = HeadNorms(qk_norms[0].weight, qk_norms[1].weight, qk_norms[0].eps, value_norm)
        if latent_norm:
            self._norms = HeadNorms(None, latent_norm.weight, latent_norm.eps)
        if layer.attention.sinks:
            part = Slice(f"{name}.sinks", (layer.attention.num_heads,), context.shapes(index).own.query)
            self._learned = weights.tensor(part, dtype=torch.float32)
        self._scales = (1.0, 1.0)
        if weights.source and context.config.fp8_cache:
            self._scales = weights.source.cache_scales(name.replace(f".{index}.", f".{owner}."))

    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor | None,
        batch: ForwardBatch,
        mean_squares: Tensor | None = None,
        picks: Tensor | None = None,
    ) -> Tensor:
        """[`batch.query_rows`, heads, value dim]. `v` is None under MLA, whose values are part of the keys.

        `mean_squares` [tokens, 2] is for QK norms that span all heads. `picks` [tokens, top k] is for sparse attention.
        """
        group, cache, rows = batch.groups[self._group], batch.caches[self._index], batch.query_rows
        q = kernels.rotate_and_cache(
            q, k, v, cache.keys, cache.values, batch.positions, group.slots, self._rotary, self._norms, self._scales,
            mean_squares,
        )  # fmt: skip
        if rows is not None and not len(rows):  # a drafter that only keeps its cache up to date
            return q.new_empty(0, *self._output_shape)
        per_token = [] if picks is None else [picks]
        if rows is not None:
            q, *per_token = (x.index_select(0, rows) for x in (q, *per_token))
        out = group.attention.attend(q, cache, self._learned, *per_token)
        value_scale = self._scales[0 if v is None else 1]
        return out if value_scale == 1 else out * value_scale
