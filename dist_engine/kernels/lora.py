"""LoRA's two GEMMs, in which each row has the matrices of its own slot, and the experts' GEMMs that they go between."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from dist_engine.kernels import invariant
from dist_engine.kernels.activation import gated_activation
from dist_engine.kernels.fp8 import Matrix

_Linear = Callable[[Tensor, Tensor], Tensor]


def _rows_by_slot(slots: Tensor) -> Iterator[tuple[int, Tensor]]:
    for slot in slots.unique().tolist():
        if slot >= 0:
            yield slot, (slots == slot).nonzero()[:, 0]


def _shrink(linear: _Linear, x: Tensor, slots: Tensor, a: Tensor) -> Tensor:
    """Multiply `x` [rows, in] by each row's slot of `a` [slots, ranks, in]. A negative slot is none.

    Returns the terms of the result, float32 [K splits, rows, ranks]. They are undefined in a row with no slot.
    """
    terms = x.new_zeros(1, len(x), a.shape[1], dtype=torch.float32)
    for slot, rows in _rows_by_slot(slots):
        terms[0, rows] = linear(x[rows].float(), a[slot].float())
    return terms


def _expand(
    linear: _Linear,
    activate: Callable[[Tensor, str], Tensor],
    terms: Tensor,
    slots: Tensor,
    b: Tensor,
    modules: Tensor | None,
    base: Tensor,
    activation: str | None = None,
) -> Tensor:
    """Add a shrink's result times each row's slot of `b` [slots, out, rank] to `base` [rows, out], and return that.

    With a gated `activation`, return the activated sum instead, and leave `base` undefined. Each half has one module.

    If several modules share the GEMM, the shrink has `rank` columns for each, and `modules` [out] names each output's.
    """
    by_module = terms.sum(dim=0).to(b.dtype).float().split(b.shape[2], dim=1)
    for slot, rows in _rows_by_slot(slots):
        update = terms.new_empty(len(rows), base.shape[1])
        for module, shrunk in enumerate(by_module):
            outputs = slice(None) if modules is None else modules == module
            update[:, outputs] = linear(shrunk[rows], b[slot, outputs].float())
        base[rows] = (base[rows] + update).to(base.dtype)
    return activate(base, activation) if activation else base


shrink = partial(_shrink, F.linear)
expand = partial(_expand, F.linear, gated_activation)
invariant_shrink = partial(_shrink, invariant.linear)
invariant_expand = partial(_expand, invariant.linear, invariant.gated_activation)


def expert_gate_up(x: Tensor, ids: Tensor, weights: Tensor, gate_up: Matrix, first: int, bias: Tensor | None) -> Tensor:
    """Return each assignment's gate and up projection, [tokens * top k, 2 * width]. It is batch-invariant.

    The rows of other ranks' experts are undefined.
    """
    out = x.new_zeros(ids.numel(), gate_up.shape[1])
    for expert, assignments in _local_assignments(ids, first, len(gate_up)):
        tokens = assignments // ids.shape[1]
        out[assignments] = invariant.linear(x[tokens], gate_up[expert], None if bias is None else bias[expert])
    return out


def expert_down(
    inner: Tensor, ids: Tensor, weights: Tensor, down: Matrix, first: int, bias: Tensor | None, leaves: invariant.Leaves
) -> Tensor:
    """From each assignment's activations to each token's weighted sum over the local experts, in fixed point."""
    out = inner.new_zeros(len(ids), down.shape[1], dtype=invariant.FIXED_POINT)
    for expert, assignments in _local_assignments(ids, first, len(down)):
        expert_bias = None if bias is None else bias[expert]
        scales = weights.flatten()[assignments, None]
        tokens = assignments // ids.shape[1]
        out[tokens] += invariant.sum_leaves(inner[assignments], down[expert], expert_bias, leaves, scales)
    return out


def _local_assignments(ids: Tensor, first: int, num_local: int) -> Iterator[tuple[int, Tensor]]:
    return ((expert, rows) for expert, rows in _rows_by_slot(ids.flatten() - first) if expert < num_local)
