"""Multi-head latent attention (MLA)."""

from torch import Tensor

from dist_engine.config.model import MLASpec
from dist_engine.layers.attention import Attention
from dist_engine.layers.context import BuildContext
from dist_engine.layers.forward_batch import ForwardBatch
from dist_engine.layers.linear import PerHeadLinear
from dist_engine.layers.norm import RMSNorm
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
        return self._queries(q, q.new_empty(*q.shape[:2], self._rank + q.shape[2] - self._nope))

    def values(self, latent: Tensor) -> Tensor:
        return self._values(latent)

    def expand(self, cached: Tensor, keys: Tensor, values: Tensor) -> None:
        cached = cached.expand(-1, keys.shape[1], -1)
        self._keys(cached, keys)
        self._values(cached[..., : self._rank], values)


class MLAAttention:
    """Caches the latent and one RoPE key for all heads. attention/mla.py chooses how each request attends to them."""

    def __init__(self, context: BuildContext, name: str, index: int, spec: MLASpec) -> None:
        heads, own = context.model.layers[index].attention.num_heads, context.shapes(index).own.query
        both = spec.nope_dim + spec.value_dim
        # Never quantized, since one half of it is applied transposed, across its scales.
        part = Slice(f"{name}.kv_b_proj.weight", (heads * both, spec.kv_lora_rank), scale(own, both))
        weight = context.weights.tensor(part).view(len(own), both, spec.kv_lora_rank)
        kv_b_proj = KVUpProjection(weight, spec, context.config.deterministic)
        latent_norm = RMSNorm(context, f"{name}.kv_a_layernorm", spec.kv_lora_rank)
        self._attention = Attention(context, name, index, up_projection=kv_b_proj, latent_norm=latent_norm)

    def __call__(self, q: Tensor, kv: Tensor, batch: ForwardBatch, picks: Tensor | None = None) -> Tensor:
        """`q` is [tokens, heads, nope dim | RoPE dim]. `kv` is [tokens, latent before its norm | RoPE dim]."""
        return self._attention(q, kv.unsqueeze(1), None, batch, picks=picks)
