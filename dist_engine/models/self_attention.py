"""The two kinds of attention layer. Each rank projects its own query heads and all its group's KV heads."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dist_engine.attention.contract import KVCache
from dist_engine.kernels.elementwise import rms_norm
from dist_engine.kernels.linear import Residual
from dist_engine.kernels.rotary import HeadNorms, Rotary, rotate_and_cache
from dist_engine.models.layers import BuildContext, Linear, Step
from dist_engine.models.weights import Slice
from dist_engine.parallel.layout import scale

# DeepSeek's two inner norms ignore rms_norm_eps.
_LATENT_EPS = 1e-6


@dataclass(frozen=True)
class Core:
    """From the projections to the attention's output.

    An FP8 cache's scales are undone on the queries and the output, so no backend has to know them.
    """

    rotary: Rotary
    window: int | None
    scales: tuple[float, float]
    norms: HeadNorms | None = None

    def __call__(self, q: Tensor, k: Tensor, v: Tensor | None, cache: KVCache, step: Step) -> Tensor:
        places = (cache.keys, cache.values, step.positions, step.slots)
        out = step.attend[self.window](rotate_and_cache(q, k, v, *places, self.rotary, self.norms, self.scales), cache)
        scale = self.scales[v is not None]
        return out if scale == 1 else out * scale


def _cache_scales(context: BuildContext, name: str) -> tuple[float, float]:
    return context.weights.catalog.cache_scales(name) if context.config.fp8_cache else (1.0, 1.0)


class GroupedAttention:
    def __init__(self, context: BuildContext, name: str, rotary: Rotary, window: int | None) -> None:
        model, query, kv = context.config.model, context.shapes.own.query, context.shapes.group.kv
        hidden, dim = model.hidden_size, model.head_dim
        self._qkv = Linear.of_rows(
            context,
            hidden,
            (f"{name}.q_proj", model.num_heads * dim, scale(query, dim)),
            (f"{name}.k_proj", model.num_kv_heads * dim, scale(kv, dim)),
            (f"{name}.v_proj", model.num_kv_heads * dim, scale(kv, dim)),
            bias=model.qkv_bias,
        )
        shape = (hidden, model.num_heads * dim)
        self._out = Linear.of_columns(context, f"{name}.o_proj", shape, scale(query, dim), model.output_bias)
        norms = None
        if model.qk_norm:
            q_gain, k_gain = (context.weights.vector(f"{name}.{kind}_norm.weight", dim) for kind in "qk")
            norms = HeadNorms(q_gain, k_gain, model.norm_eps)
        self._core = Core(rotary, window, _cache_scales(context, name), norms)
        self._dim, self._heads = dim, [len(query), len(kv), len(kv)]

    def __call__(self, stream: Residual, gain: Tensor, cache: KVCache, step: Step) -> Tensor:
        q, k, v = self._qkv(stream, gain).unflatten(1, (-1, self._dim)).split_with_sizes(self._heads, dim=1)
        return self._out(self._core(q, k, v, cache, step).flatten(1))


class LatentAttention:
    """Attends on the cached latent itself: the key expansion is applied to the query, and the value's to the output."""

    def __init__(self, context: BuildContext, name: str, rotary: Rotary, window: int | None) -> None:
        model, own, latent = context.config.model, context.shapes.own.query, context.config.model.latent
        assert latent is not None
        hidden, heads, query_dim = model.hidden_size, model.num_heads, latent.plain_dim + model.rope.dim
        self._compress_query = self._query_gain = None
        if rank := latent.query_rank:
            self._compress_query = Linear.of_rows(
                context, hidden, (f"{name}.q_a_proj", rank, None), bias=model.qkv_bias
            )
            self._query_gain = context.weights.vector(f"{name}.q_a_layernorm.weight", rank)
        query_part = (f"{name}.{'q_b_proj' if rank else 'q_proj'}", heads * query_dim, scale(own, query_dim))
        self._query = Linear.of_rows(context, rank or hidden, query_part)
        key_part = (f"{name}.kv_a_proj_with_mqa", model.head_dim, None)
        self._compress = Linear.of_rows(context, hidden, key_part, bias=model.qkv_bias)
        self._gain = context.weights.vector(f"{name}.kv_a_layernorm.weight", latent.kv_rank)
        both = latent.plain_dim + latent.value_dim
        # Never kept in FP8, since one half of it is applied transposed, across its scales.
        expansion = context.weights.declare(
            Slice(f"{name}.kv_b_proj.weight", (heads * both, latent.kv_rank), scale(own, both))
        )
        expansion = expansion.view(len(own), both, latent.kv_rank)
        self._to_keys, self._to_values = expansion[:, : latent.plain_dim], expansion[:, latent.plain_dim :].mT
        shape, columns = (hidden, heads * latent.value_dim), scale(own, latent.value_dim)
        self._out = Linear.of_columns(context, f"{name}.o_proj", shape, columns, model.output_bias)
        self._core = Core(rotary, window, _cache_scales(context, name))
        self._latent, self._query_shape = latent, (len(own), query_dim)

    def __call__(self, stream: Residual, gain: Tensor, cache: KVCache, step: Step) -> Tensor:
        plain, rank = self._latent.plain_dim, self._latent.kv_rank
        source = x = stream.normalized(gain)
        if self._compress_query is not None and self._query_gain is not None:
            source = rms_norm(self._compress_query(x), self._query_gain, _LATENT_EPS)
        q, k = self._query(source).view(len(x), *self._query_shape), self._compress(x)
        q = torch.cat([_for_each_head(q[..., :plain], self._to_keys), q[..., plain:]], dim=-1)
        k = torch.cat([rms_norm(k[:, :rank], self._gain, _LATENT_EPS), k[:, rank:]], dim=-1).unsqueeze(1)
        return self._out(_for_each_head(self._core(q, k, None, cache, step), self._to_values).flatten(1))


def _for_each_head(x: Tensor, matrices: Tensor) -> Tensor:
    """[tokens, heads, a] times [heads, a, b]."""
    return torch.bmm(x.transpose(0, 1), matrices).transpose(0, 1)
