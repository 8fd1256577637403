"""Adapters on MLA's `kv_b_proj`, in the absorbed form."""

import torch
from torch import Tensor

from dist_engine.config.model import MLASpec
from dist_engine.layers.kernel_table import KernelTable
from dist_engine.layers.lora.slots import AdaptedLayer, AdapterSlots, Capacity, FindMatrices
from dist_engine.layers.source import Slice


class LatentAdapters(AdaptedLayer):
    """All heads share `a`, and each has rows of `b` for its keys and for its values.

    absorbed query += query @ key rows of b @ a
    output         += weighted latent @ a.T @ (value rows of b).T
    """

    def __init__(self, slots: AdapterSlots, kernels: KernelTable, kv_b_proj: Slice, spec: MLASpec) -> None:
        rank = slots.config.max_lora_rank
        num_heads = len(kv_b_proj.ranges[0]) // (spec.nope_dim + spec.value_dim)
        self._slots = slots
        self._kernels = kernels.lora
        self._kv_b_proj = kv_b_proj
        self._spec = spec
        self._heads = torch.arange(num_heads, dtype=torch.int32, device=slots.device)
        self.capacities = {kv_b_proj.module: Capacity(kv_b_proj.shape, rank)}
        self._query_shrink = slots.allocate(num_heads, rank, spec.nope_dim)
        self._query_expand = slots.allocate(spec.kv_lora_rank, rank)
        self._value_shrink = slots.allocate(rank, spec.kv_lora_rank)
        self._value_expand = slots.allocate(num_heads, spec.value_dim, rank)
        self.buffers = [self._query_shrink, self._query_expand, self._value_shrink, self._value_expand]
        slots.layers.append(self)

    def pack(self, find: FindMatrices, *slot: Tensor) -> None:
        query_shrink, query_expand, value_shrink, value_expand = slot
        matrices = find(self._kv_b_proj.module)
        assert matrices
        rank = len(matrices.a)
        rows = self._kv_b_proj.ranges[0]
        by_head = matrices.b[rows.start : rows.stop].unflatten(0, (len(self._heads), -1))
        key_rows, value_rows = by_head.split_with_sizes([self._spec.nope_dim, self._spec.value_dim], dim=1)
        query_shrink[:, :rank] = key_rows.mT
        query_expand[:, :rank] = matrices.a.T
        value_shrink[:rank] = matrices.a
        value_expand[..., :rank] = value_rows

    def slots_of_heads(self, num_tokens: int, order: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return two int32 [tokens * heads]: each row's slot of a shared matrix, and of one that is by head.

        `order` is that in which the tokens attend. A token with no slot has negative ones in both.
        """
        slots = self._slots.of_tokens(num_tokens)
        if order is not None:
            slots = slots.index_select(0, order)
        num_heads = len(self._heads)
        return slots.repeat_interleave(num_heads), (slots[:, None] * num_heads + self._heads).flatten()

    def add_to_queries(self, latent_q: Tensor, q: Tensor, shared_slots: Tensor, head_slots: Tensor) -> None:
        """Both are [tokens, heads, dim], and end with the RoPE dim."""
        rows = q[..., : self._spec.nope_dim].flatten(0, 1).contiguous()
        terms = self._kernels.shrink(rows, head_slots, self._query_shrink.flatten(0, 1))
        out = latent_q.view(len(rows), -1)[:, : self._spec.kv_lora_rank]
        self._kernels.expand(terms, shared_slots, self._query_expand, None, out)

    def add_to_output(self, output: Tensor, latents: Tensor, shared_slots: Tensor, head_slots: Tensor) -> None:
        rows = latents[..., : self._spec.kv_lora_rank].flatten(0, 1).contiguous()
        terms = self._kernels.shrink(rows, shared_slots, self._value_shrink)
        self._kernels.expand(terms, head_slots, self._value_expand.flatten(0, 1), None, output.view(len(rows), -1))
