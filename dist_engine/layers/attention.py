"""Attention over the paged KV cache, from a layer's projections to its heads' outputs."""

from collections.abc import Callable

import torch
from torch import Tensor

from dist_engine.attention.contract import KVCache
from dist_engine.attention.plans import AttentionPlan, Segment, run_segments
from dist_engine.attention.sparse import attend_by
from dist_engine.kernels import registry as kernels
from dist_engine.kernels.rotary import HeadNorms
from dist_engine.layers.context import BuildContext
from dist_engine.layers.forward_batch import ForwardBatch, Mixer
from dist_engine.layers.linear import ColumnParallelLinear, Shard
from dist_engine.layers.residual import Input, Norm
from dist_engine.layers.rotary import rotary_embedding
from dist_engine.layers.source import Slice
from dist_engine.parallel.layout import scale


class QKVParallelLinear:
    """A rank's own query heads, and all the KV heads of its DCP group."""

    def __init__(self, context: BuildContext, name: str, index: int, bias: bool = False) -> None:
        layer = context.model.layers[index]
        spec = layer.attention
        shapes = context.shapes(index)
        has_keys = layer.kv_from is None
        has_values = has_keys and not layer.k_is_v
        shards = [Shard(f"{name}.q_proj", spec.num_heads * spec.head_dim, scale(shapes.own.query, spec.head_dim))]
        self._num_heads = [len(shapes.own.query)]
        for projection, is_present in (("k_proj", has_keys), ("v_proj", has_values)):
            self._num_heads.append(len(shapes.group.kv) if is_present else 0)
            if is_present:
                rows = scale(shapes.group.kv, spec.head_dim)
                shards.append(Shard(f"{name}.{projection}", spec.num_kv_heads * spec.head_dim, rows))
        self._linear = ColumnParallelLinear(context, context.model.hidden_size, *shards, bias=bias)
        self._head_dim = spec.head_dim

    def __call__(self, x: Input) -> tuple[Tensor, ...]:
        """Return queries, keys and values, each [tokens, heads, head dim]. One that the layer lacks has no heads."""
        return self._linear(x).unflatten(1, (-1, self._head_dim)).split_with_sizes(self._num_heads, dim=1)


class CachedAttention:
    """What all attention does around its mixer. First come the norms, RoPE and the cache write, in one kernel.

    An FP8 cache's scales are undone on the queries and the output, so no backend has to know them.
    """

    def __init__(self, context: BuildContext, name: str, index: int, norms: HeadNorms | None, mixer: Mixer) -> None:
        layer = context.model.layers[index]
        mla = layer.attention.mla
        self._cache_id = context.cache_id(index, "kv")
        self._group = context.group_of_cache[self._cache_id]
        self._rotary = rotary_embedding(context, layer.rope, start=mla.kv_lora_rank if mla else 0)
        self._output_shape = context.shapes(index).output_shape
        self._norms = norms
        self._mixer = mixer
        self._scales = (1.0, 1.0)  # of the keys and the values
        source = context.weights.source
        if source and context.config.fp8_cache:
            self._scales = source.cache_scales(name.replace(f".{index}.", f".{self._cache_id.layer}."))

    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor | None,
        batch: ForwardBatch,
        mean_squares: Tensor | None = None,
        top_k_indices: Tensor | None = None,
    ) -> Tensor:
        """Return [`batch.query_rows`, heads, value dim]. `v` is None under MLA, whose values are part of the keys.

        `mean_squares` [tokens, 2] is for QK norms that span all heads. `top_k_indices` is for sparse attention.
        """
        cache = batch.caches[self._cache_id]
        rotary, positions = batch.rotation(self._rotary)
        q = kernels.rotate_and_cache(
            q, k, v, cache.keys, cache.values, positions, batch.slots[self._group], rotary, self._norms,
            self._scales, mean_squares,
        )  # fmt: skip
        per_token = [q] if top_k_indices is None else [q, top_k_indices]
        if batch.query_rows is not None:
            if not batch.has_queries:
                return q.new_empty(0, *self._output_shape)
            per_token = [tensor.index_select(0, batch.query_rows) for tensor in per_token]
        out = batch.mix(self._group, self._mixer, cache, *per_token)
        value_scale = self._scales[0] if v is None else self._scales[1]
        return out if value_scale == 1 else out * value_scale


class Attention(CachedAttention):
    """Grouped-query attention, with a norm on each query and key head if given, and with the layer's sinks if any."""

    def __init__(
        self,
        context: BuildContext,
        name: str,
        index: int,
        qk_norms: tuple[Norm, Norm] | None = None,
        value_norm: bool = False,
    ) -> None:
        spec = context.model.layers[index].attention
        norms = None
        if qk_norms:
            q_norm, k_norm = qk_norms
            norms = HeadNorms(q_norm.weight, k_norm.weight, q_norm.eps, value_norm)
        sinks = None
        if spec.sinks:
            own_sinks = Slice(f"{name}.sinks", (spec.num_heads,), context.shapes(index).own.query)
            sinks = context.weights.tensor(own_sinks, dtype=torch.float32)
        super().__init__(context, name, index, norms, _GqaMixer(sinks, context.kernels.apply_sinks))


class _GqaMixer:
    def __init__(self, sinks: Tensor | None, apply_sinks: Callable[[Tensor, Tensor, Tensor], Tensor]) -> None:
        self._sinks = sinks
        self._apply_sinks = apply_sinks

    def __call__(self, segments: list[Segment[AttentionPlan]], cache: KVCache, *per_token: Tensor) -> Tensor:
        """`per_token` is the queries, and then any top-k indices."""
        return run_segments(segments, self._attend, cache, *per_token)

    def _attend(self, plan: AttentionPlan, cache: KVCache, q: Tensor, top_k_indices: Tensor | None = None) -> Tensor:
        output, lse = attend_by(plan, cache, q, top_k_indices)
        if self._sinks is not None:  # only now, since on each of DCP's shards a sink would count once for every rank
            assert lse is not None
            output = self._apply_sinks(output, lse, self._sinks)
        return output if output.dtype == q.dtype else output.to(q.dtype)
