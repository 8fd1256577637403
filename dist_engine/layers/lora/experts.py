"""Adapters on routed experts."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from dist_engine.config.model import MoESpec
from dist_engine.kernels.invariant import Leaves
from dist_engine.layers.context import BuildContext
from dist_engine.layers.lora.linear import LowRankProduct, part_of
from dist_engine.layers.lora.slots import AdaptedLayer, Capacity, FindMatrices
from dist_engine.layers.quantization.base import Gemms, LocalExperts
from dist_engine.layers.residual import ComputedNorm, Input, as_tensor
from dist_engine.step import NO_SLOT


class ExpertAdapters(AdaptedLayer, Gemms[Any]):
    """Runs a layer's experts with their adapters. A row is an assignment, whose slot is its token's and its expert.

    An adapter comes between the first GEMM and the activation, where the fused kernels have no place for it. So the
    base weights go through the batch-invariant GEMMs, which read every format.
    """

    def __init__(
        self, context: BuildContext, name: str, spec: MoESpec, local: range, columns: range, leaves: Leaves | None
    ) -> None:
        """This rank has these `columns` of the `local` experts' width. `leaves` is given if its terms must be exact."""
        slots = context.lora
        assert slots is not None
        hidden = context.model.hidden_size
        rank = slots.config.max_expert_lora_rank
        fused_rank = 2 * rank  # PEFT doubles the rank where the gate and the up projection are one matrix
        self._slots = slots
        self._kernels = context.kernels
        self._local = local
        self._columns = columns
        self._base_leaves = leaves or Leaves.of(columns, (), slots.device)
        self.capacities = {
            f"{name}.gate_up_proj": Capacity((spec.count, 2 * spec.width, hidden), fused_rank),
            f"{name}.down_proj": Capacity((spec.count, hidden, spec.width), rank),
        }
        self.buffers = [
            slots.allocate(len(local), fused_rank, hidden),
            slots.allocate(len(local), 2 * len(columns), fused_rank),
            slots.allocate(len(local), rank, len(columns)),
            slots.allocate(len(local), hidden, rank),
        ]
        gate_up_a, gate_up_b, down_a, down_b = (buffer.flatten(0, 1) for buffer in self.buffers)
        self._gate_up = LowRankProduct(context.kernels, gate_up_a, gate_up_b)
        self._down = LowRankProduct(context.kernels, down_a, down_b, leaves=leaves)
        slots.layers.append(self)

    def pack(self, find: FindMatrices, *slot: Tensor) -> None:
        gate_up_a, gate_up_b, down_a, down_b = slot
        gate_up, down = map(find, self.capacities)
        if gate_up:
            a, b = (part_of(matrix, 0, self._local) for matrix in gate_up)
            rank = a.shape[1]
            gate_and_up = b.unflatten(1, (2, b.shape[1] // 2))
            gate_up_a[:, :rank] = a
            gate_up_b[..., :rank] = part_of(gate_and_up, 2, self._columns).flatten(1, 2)
        if down:
            a, b = (part_of(matrix, 0, self._local) for matrix in down)
            rank = a.shape[1]
            down_a[:, :rank] = part_of(a, 2, self._columns)
            down_b[..., :rank] = b

    def linear(self, x: Input, weight: Any, bias: Tensor | None, activation: str | None = None) -> Tensor:
        raise TypeError("These slots are for a layer's experts.")

    def experts(self, x: Tensor | ComputedNorm, ids: Tensor, weights: Tensor, experts: LocalExperts) -> Tensor:
        x = as_tensor(x)
        kernels = self._kernels.lora
        term_dtype = self._kernels.term_dtype or x.dtype
        if not (self._local and self._columns):
            return torch.zeros_like(x, dtype=term_dtype)
        num_tokens, top_k = ids.shape
        slots = self._slots_of_assignments(ids)
        gate_up_bias, down_bias = experts.biases

        gate_up = partial(kernels.expert_gate_up, x, ids, weights, experts.gate_up, experts.first, gate_up_bias)
        inner = self._gate_up.added_to_result(gate_up, x.repeat_interleave(top_k, dim=0), slots, experts.activation)

        out = kernels.expert_down(inner, ids, weights, experts.down, experts.first, down_bias, self._base_leaves)
        updates = x.new_zeros(num_tokens * top_k, x.shape[1], dtype=term_dtype)
        self._down.add_to(updates, (inner * weights.reshape(-1, 1)).to(x.dtype), slots)
        return out.add_(updates.unflatten(0, (num_tokens, top_k)).sum(dim=1)).to(term_dtype)

    def _slots_of_assignments(self, ids: Tensor) -> Tensor:
        token_slots = self._slots.of_tokens(len(ids))[:, None]
        local_ids = ids - self._local.start
        is_adapted = (token_slots != NO_SLOT) & (local_ids >= 0) & (local_ids < len(self._local))
        return torch.where(is_adapted, token_slots * len(self._local) + local_ids, NO_SLOT).flatten()
