"""Multi-head latent attention (MLA)."""

import torch
from torch import Tensor

from dist_engine.config.model import MLASpec
from dist_engine.layers.attention import Attention
from dist_engine.layers.context import BuildContext
from dist_engine.layers.forward_batch import ForwardBatch
from dist_engine.layers.linear import PerHeadLinear
from dist_engine.layers.source import Slice
from dist_engine.parallel.layout import scale


class KVUpProjection:
    """`kv_b_proj`, which either expands the latent into keys and values, or is absorbed into queries and outputs."""

    def __init__(self, weight: Tensor, spec: MLASpec, deterministic: bool = False) -> None:
        """`weight` is [heads, nope dim + value dim, latent]."""
        self._nope, self._rank = spec.nope_dim, spec.kv_lora_rank
        keys, values = weight.split_with_sizes([spec.nope_dim, spec.value_dim], dim=1)
        self._queries, self._keys, self._values = (
            PerHeadLinear(each, deterministic) for each in (keys, keys.mT, values.mT)
        )

    def absorb(self, q: Tensor) -> Tensor:
        out = q.new_empty(*q.shape[:2], self._rank + q.shape[2] - self._nope)
        self._queries(q[..., : self._nope], out[..., : self._rank])
        out[..., self._rank :] = q[..., self._nope :]
        return out

    def values(self, latent: Tensor) -> Tensor:
        return self._values(latent)

    def expand(self, cached: Tensor, keys: Tensor, values: Tensor) -> None:
        latent = cached[..., : self._rank].expand(-1, keys.shape[1], -1)
        self._keys(latent, keys[..., : self._nope])
        keys[..., self._nope :] = cached[..., self._rank :]
        self._values(latent, values)


class MLAAttention:
    """Caches the latent and one RoPE key for all heads. attention/mla.py chooses how each request attends to them."""

    def __init__(self, context: BuildContext, name: str, index: int, spec: MLASpec) -> None:
        heads, own = context.model.layers[index].attention.num_heads, context.shapes(index).own.query
        both = spec.nope_dim + spec.value_dim
        # Never quantized, since one half of it is applied transposed, across its scales.
        part = Slice(f"{name}.kv_b_proj.weight", (heads * both, spec.kv_lora_rank), scale(own, both))
        weight = context.weights.tensor(part).view(len(own), both, spec.kv_lora_rank)
        kv_b_proj = KVUpProjection(weight, spec, context.config.deterministic)
        self._attention = Attention(context, name, index, up_projection=kv_b_proj)

    def __call__(
        self, q: Tensor, latent: Tensor, k_rope: Tensor, batch: ForwardBatch, picks: Tensor | None = None
    ) -> Tensor:
        """`q` is [tokens, heads, nope dim + RoPE dim], and all heads share the next two, [tokens, dim]."""
        return self._attention(q, torch.cat([latent, k_rope], dim=-1).unsqueeze(1), None, batch, picks=picks)
