"""The two kinds of attention layer. Each rank projects its own query heads and all its group's KV heads."""

import torch
from torch import Tensor

from dist_engine.attention.contract import KVCache
from dist_engine.kernels.elementwise import rms_norm
from dist_engine.kernels.linear import Residual
from dist_engine.kernels.rotary import HeadNorms, Rotary, rotate_and_cache
from dist_engine.models.layers import Linear, Site, Step
from dist_engine.parallel.layout import scale

# DeepSeek's two inner norms ignore rms_norm_eps.
_LATENT_EPS = 1e-6


class GroupedAttention:
    def __init__(self, site: Site, name: str, rotary: Rotary, window: int | None) -> None:
        model, query, kv = site.config.model, site.shapes.own.query, site.shapes.group.kv
        hidden, dim = model.hidden_size, model.head_dim
        self._qkv = Linear.of_rows(
            site,
            hidden,
            (f"{name}.q_proj", model.num_heads * dim, scale(query, dim)),
            (f"{name}.k_proj", model.num_kv_heads * dim, scale(kv, dim)),
            (f"{name}.v_proj", model.num_kv_heads * dim, scale(kv, dim)),
            bias=model.qkv_bias,
        )
        shape = (hidden, model.num_heads * dim)
        self._out = Linear.of_columns(site, f"{name}.o_proj", shape, scale(query, dim), model.output_bias)
        self._norms = None
        if model.qk_norm:
            q_gain, k_gain = (site.weights.vector(f"{name}.{kind}_norm.weight", dim) for kind in "qk")
            self._norms = HeadNorms(q_gain, k_gain, model.norm_eps)
        self._rotary, self._window, self._dim, self._heads = rotary, window, dim, [len(query), len(kv), len(kv)]

    def __call__(self, stream: Residual, gain: Tensor, cache: KVCache, step: Step) -> Tensor:
        q, k, v = self._qkv(stream, gain).unflatten(1, (-1, self._dim)).split_with_sizes(self._heads, dim=1)
        q = rotate_and_cache(q, k, v, cache.keys, cache.values, step.positions, step.slots, self._rotary, self._norms)
        return self._out(step.attend[self._window](q, cache).flatten(1))


class LatentAttention:
    """Attends on the cached latent itself: the key expansion is applied to the query, and the value's to the output."""

    def __init__(self, site: Site, name: str, rotary: Rotary, window: int | None) -> None:
        model, own, latent = site.config.model, site.shapes.own.query, site.config.model.latent
        assert latent is not None
        hidden, heads, query_dim = model.hidden_size, model.num_heads, latent.plain_dim + model.rope.dim
        self._compress_query = self._query_gain = None
        if rank := latent.query_rank:
            self._compress_query = Linear.of_rows(site, hidden, (f"{name}.q_a_proj", rank, None), bias=model.qkv_bias)
            self._query_gain = site.weights.vector(f"{name}.q_a_layernorm.weight", rank)
        query_part = (f"{name}.{'q_b_proj' if rank else 'q_proj'}", heads * query_dim, scale(own, query_dim))
        self._query = Linear.of_rows(site, rank or hidden, query_part)
        key_part = (f"{name}.kv_a_proj_with_mqa", model.head_dim, None)
        self._compress = Linear.of_rows(site, hidden, key_part, bias=model.qkv_bias)
        self._gain = site.weights.vector(f"{name}.kv_a_layernorm.weight", latent.kv_rank)
        both = latent.plain_dim + latent.value_dim
        expansion = Linear.of_rows(site, latent.kv_rank, (f"{name}.kv_b_proj", heads * both, scale(own, both))).weight
        expansion = expansion.view(len(own), both, latent.kv_rank)
        self._to_keys, self._to_values = expansion[:, : latent.plain_dim], expansion[:, latent.plain_dim :].mT
        shape, columns = (hidden, heads * latent.value_dim), scale(own, latent.value_dim)
        self._out = Linear.of_columns(site, f"{name}.o_proj", shape, columns, model.output_bias)
        self._rotary, self._window, self._latent, self._query_shape = rotary, window, latent, (len(own), query_dim)

    def __call__(self, stream: Residual, gain: Tensor, cache: KVCache, step: Step) -> Tensor:
        plain, rank = self._latent.plain_dim, self._latent.kv_rank
        source = x = stream.normalized(gain)
        if self._compress_query is not None and self._query_gain is not None:
            source = rms_norm(self._compress_query(x), self._query_gain, _LATENT_EPS)
        q, k = self._query(source).view(len(x), *self._query_shape), self._compress(x)
        q = torch.cat([_for_each_head(q[..., :plain], self._to_keys), q[..., plain:]], dim=-1)
        k = torch.cat([rms_norm(k[:, :rank], self._gain, _LATENT_EPS), k[:, rank:]], dim=-1).unsqueeze(1)
        q = rotate_and_cache(q, k, None, cache.keys, cache.values, step.positions, step.slots, self._rotary)
        return self._out(_for_each_head(step.attend[self._window](q, cache), self._to_values).flatten(1))


def _for_each_head(x: Tensor, matrices: Tensor) -> Tensor:
    """[tokens, heads, a] times [heads, a, b]."""
    return torch.bmm(x.transpose(0, 1), matrices).transpose(0, 1)
