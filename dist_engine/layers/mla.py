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


class MLAAttention:
    """Attends on the cached latent itself, with `kv_b_proj` absorbed into the queries and the output."""

    def __init__(self, context: BuildContext, name: str, index: int, spec: MLASpec) -> None:
        heads, own = context.model.layers[index].attention.num_heads, context.shapes(index).own.query
        both = spec.nope_dim + spec.value_dim
        # Never quantized, since one half of it is applied transposed, across its scales.
        part = Slice(f"{name}.kv_b_proj.weight", (heads * both, spec.kv_lora_rank), scale(own, both))
        kv_b_proj = context.weights.tensor(part).view(len(own), both, spec.kv_lora_rank)
        self._absorb_keys = PerHeadLinear(kv_b_proj[:, : spec.nope_dim])
        self._expand_values = PerHeadLinear(kv_b_proj[:, spec.nope_dim :].mT)
        self._attention, self._nope_dim = Attention(context, name, index), spec.nope_dim

    def __call__(self, q: Tensor, latent: Tensor, k_rope: Tensor, batch: ForwardBatch) -> Tensor:
        """`q` is [tokens, heads, nope dim + RoPE dim], and all heads share the other two, [tokens, dim]."""
        q = torch.cat([self._absorb_keys(q[..., : self._nope_dim]), q[..., self._nope_dim :]], dim=-1)
        k = torch.cat([latent, k_rope], dim=-1).unsqueeze(1)
        return self._expand_values(self._attention(q, k, None, batch))
