"""Multi-head latent attention (MLA). `attention/mla.py` chooses the form in which each request attends."""

import torch
from torch import Tensor

from dist_engine.attention.contract import KVCache
from dist_engine.attention.mla import ExpansionPass, MLAMetadata
from dist_engine.attention.plans import AttentionPlan, AttentionState, merge, run_segments
from dist_engine.attention.sparse import attend_by
from dist_engine.config.model import MLASpec
from dist_engine.kernels.fp8 import as_bytes
from dist_engine.kernels.rotary import HeadNorms
from dist_engine.layers.attention import CachedAttention
from dist_engine.layers.context import BuildContext
from dist_engine.layers.forward_batch import ForwardBatch
from dist_engine.layers.kernel_table import KernelTable
from dist_engine.layers.lora.mla import LatentAdapters
from dist_engine.layers.norm import RMSNorm
from dist_engine.layers.source import Slice
from dist_engine.parallel.layout import scale


def attend_on_latent(plan: AttentionPlan, cache: KVCache, q: Tensor, top_k_indices: Tensor | None = None) -> Tensor:
    """Return each head's weighted sum of latents, for queries that have absorbed the up-projection."""
    return attend_by(plan, cache, q, top_k_indices).output.to(q.dtype)


class LatentMixer:
    """Attends with `kv_b_proj`, which expands the latent into keys and values, or is absorbed by the queries."""

    def __init__(
        self, kv_b_proj: Tensor, spec: MLASpec, kernels: KernelTable, adapters: LatentAdapters | None = None
    ) -> None:
        """`kv_b_proj` is [heads, nope dim + value dim, latent]. With `adapters`, no request may be expanded."""
        self._spec = spec
        self._adapters = adapters
        self._per_head_linear = kernels.per_head_linear
        key_rows, value_rows = kv_b_proj.split_with_sizes([spec.nope_dim, spec.value_dim], dim=1)
        # Each is [heads, in, out].
        self._query_to_latent = key_rows
        self._latent_to_key = key_rows.mT
        self._latent_to_value = value_rows.mT

    def __call__(self, metadata: MLAMetadata, cache: KVCache, *per_token: Tensor) -> Tensor:
        """`per_token` is the queries [tokens, heads, nope dim | RoPE dim], and then any top-k indices."""
        if metadata.order is not None:
            per_token = tuple(tensor.index_select(0, metadata.order) for tensor in per_token)
        if not metadata.expanded:
            output = self._absorbed(metadata, cache, *per_token)
        elif not metadata.on_latent:
            output = run_segments(metadata.expanded, self._expanded, cache, per_token[0])
        else:
            num_absorbed = sum(segment.num_tokens for segment in metadata.on_latent)
            absorbed = self._absorbed(metadata, cache, *[tensor[:num_absorbed] for tensor in per_token])
            expanded = run_segments(metadata.expanded, self._expanded, cache, per_token[0][num_absorbed:])
            output = torch.cat([absorbed, expanded])
        return output if metadata.inverse_order is None else output.index_select(0, metadata.inverse_order)

    def _absorbed(self, metadata: MLAMetadata, cache: KVCache, q: Tensor, *top_k_indices: Tensor) -> Tensor:
        num_tokens, num_heads, query_dim = q.shape
        rope_dim = query_dim - self._spec.nope_dim
        latent_q = q.new_empty(num_tokens, num_heads, self._spec.kv_lora_rank + rope_dim)
        latent_q = self._per_head_linear(q, self._query_to_latent, latent_q)
        if self._adapters:
            slots = self._adapters.slots_of_heads(num_tokens, metadata.order)
            self._adapters.add_to_queries(latent_q, q, *slots)
        latents = run_segments(metadata.on_latent, attend_on_latent, cache, latent_q, *top_k_indices)
        output = q.new_empty(num_tokens, num_heads, self._spec.value_dim)
        output = self._per_head_linear(latents, self._latent_to_value, output)
        if self._adapters:
            self._adapters.add_to_output(output, latents, *slots)
        return output

    def _expanded(self, passes: list[ExpansionPass], cache: KVCache, q: Tensor) -> Tensor:
        state = self._expand_and_attend(passes[0], cache, q)
        for later_pass in passes[1:]:
            state = merge(state, self._expand_and_attend(later_pass, cache, q))
        return state.output.to(q.dtype)

    def _expand_and_attend(self, expansion: ExpansionPass, cache: KVCache, q: Tensor) -> AttentionState:
        cached = as_bytes(cache.keys).index_select(0, expansion.blocks).view(cache.keys.dtype).to(q.dtype)
        # Each is [keys, heads, dim].
        keys = expansion.scratch.keys.flatten(0, 1)
        values = expansion.scratch.values.flatten(0, 1)
        cached = cached.flatten(0, 1).expand(-1, keys.shape[1], -1)
        self._per_head_linear(cached, self._latent_to_key, keys)
        self._per_head_linear(cached[..., : self._spec.kv_lora_rank], self._latent_to_value, values)
        return expansion.plan.attend(q, expansion.scratch)


class MLAAttention:
    """Caches the latent and one RoPE key, which all heads share."""

    def __init__(self, context: BuildContext, name: str, index: int, spec: MLASpec) -> None:
        num_heads = context.model.layers[index].attention.num_heads
        own_heads = context.shapes(index).own.query
        rows_per_head = spec.nope_dim + spec.value_dim
        # Never quantized, since one half of it is applied transposed, across its scales.
        shape = (num_heads * rows_per_head, spec.kv_lora_rank)
        own_rows = Slice(f"{name}.kv_b_proj.weight", shape, scale(own_heads, rows_per_head))
        kv_b_proj = context.weights.tensor(own_rows).view(len(own_heads), rows_per_head, spec.kv_lora_rank)
        adapters = None
        if context.lora and context.adapts(own_rows):
            adapters = LatentAdapters(context.lora, context.kernels, own_rows, spec)
        mixer = LatentMixer(kv_b_proj, spec, context.kernels, adapters)
        latent_norm = RMSNorm(context, f"{name}.kv_a_layernorm", spec.kv_lora_rank)
        norms = HeadNorms(None, latent_norm.weight, latent_norm.eps)
        self._attention = CachedAttention(context, name, index, norms, mixer)

    def __call__(self, q: Tensor, kv: Tensor, batch: ForwardBatch, top_k_indices: Tensor | None = None) -> Tensor:
        """`q` is [tokens, heads, nope dim | RoPE dim]. `kv` is [tokens, latent before its norm | RoPE dim]."""
        return self._attention(q, kv.unsqueeze(1), None, batch, top_k_indices=top_k_indices)
