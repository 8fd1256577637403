"""Batch-invariant GEMMs, whose bits depend on neither the other tokens nor the TP size.

A dot product is summed in an order that only its length decides. Where TP can cut it, it is cut into the same leaves
at every TP size, and each leaf is rounded to fixed point. Sums of those are exact in any order, so the all-reduce, the
experts and a model's own `a + b` need no order at all.

A quantized weight counts as its dequantized value in the type of the inputs, which are never quantized.
"""

from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from dist_engine.config.model import MoESpec
from dist_engine.kernels import experts, fixed_order
from dist_engine.kernels.activation import CLAMPED_SWIGLU, SWIGLU_ALPHA, SWIGLU_LIMIT
from dist_engine.kernels.experts import ExpertBiases
from dist_engine.kernels.fp8 import Matrix, dequantized

# The type of fixed-point terms, which unlike an integer keeps NaN. Sums below 2 ** 21 are exact.
FIXED_POINT = torch.float64
# Adding this leaves no bit below 2 ** -32.
ROUNDER = 1.5 * 2.0**20
# Tensor cores sum so many columns at once.
MMA_K = 16
# Weights, and their products with some tokens, which then stay in the processor's cache.
_WEIGHTS_AT_ONCE, _PRODUCTS_AT_ONCE = 1 << 17, 1 << 19

_ACTIVATIONS = {
    "silu": fixed_order.silu,
    "gelu": lambda x: 0.5 * x * (1 + (x * 0.5**0.5).erf()),
    "gelu_tanh": lambda x: x * fixed_order.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x)),
    "relu": torch.relu,
}


class Leaves(NamedTuple):
    """The pieces of one rank's columns of a row-parallel matrix."""

    bounds: tuple[int, ...]  # from 0 to the rank's width
    on_device: Tensor  # the same, in int32
    aligned: bool  # whether the leaves of all ranks start and end at multiples of `MMA_K`

    @classmethod
    def of(cls, own: range, cuts: Iterable[int], device: torch.device) -> "Leaves":
        """`own` and `cuts` count the columns of the whole matrix."""
        cuts = sorted({own.start, own.stop, *cuts})
        bounds = tuple(cut - own.start for cut in cuts if own.start <= cut <= own.stop)
        aligned = all(cut % MMA_K == 0 for cut in cuts)
        return cls(bounds, torch.tensor(bounds, dtype=torch.int32, device=device), aligned)


def fixed_point(x: Tensor) -> Tensor:
    return (x.to(FIXED_POINT) + ROUNDER).sub_(ROUNDER)


def _dots(x: Tensor, weight: Matrix) -> Tensor:
    """float32 [tokens, rows]. BLAS would choose its order by both counts, and `sum` goes by a row's length alone."""
    out, wide = x.new_empty(len(x), len(weight), dtype=torch.float32), x.float().contiguous()[:, None]
    step = _WEIGHTS_AT_ONCE // max(x.shape[1], 1) + 1
    for start in range(0, len(weight), step):
        rows = dequantized(weight[start : start + step], x.dtype).float().contiguous()
        tokens = _PRODUCTS_AT_ONCE // max(rows.numel(), 1) + 1
        for first in range(0, len(x), tokens):
            out[first : first + tokens, start : start + step] = (wide[first : first + tokens] * rows).sum(dim=2)
    return out


def linear(x: Tensor, weight: Matrix, bias: Tensor | None = None, activation: str | None = None) -> Tensor:
    y = _dots(x, weight) if bias is None else _dots(x, weight) + bias
    return (y if activation is None else gated_activation(y, activation)).to(x.dtype)


def row_parallel_linear(x: Tensor, weight: Matrix, bias: Tensor | None, leaves: Leaves) -> Tensor:
    return _sum_leaves(x, weight, bias, leaves, None)


def _sum_leaves(x: Tensor, weight: Matrix, bias: Tensor | None, leaves: Leaves, scales: Tensor | None) -> Tensor:
    """In fixed point. The bias joins the first leaf, and `scales` [tokens, 1] multiply each leaf."""
    total, whole = x.new_zeros(len(x), len(weight), dtype=FIXED_POINT), dequantized(weight, x.dtype)
    for start, stop in pairwise(leaves.bounds):
        leaf = _dots(x[:, start:stop], whole[:, start:stop])
        if bias is not None and not start:
            leaf += bias
        total += fixed_point(leaf if scales is None else leaf * scales)
    return total


def per_head_linear(x: Tensor, weight: Tensor, out: Tensor) -> Tensor:
    """[tokens, heads, in] times [heads, in, out]. `out` can be some columns of a wider tensor."""
    for head, matrix in enumerate(weight):
        out[:, head] = _dots(x[:, head], matrix.T)
    return out


def fused_experts(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Matrix,
    down: Matrix,
    first: int,
    activation: str,
    biases: ExpertBiases,
    leaves: Leaves,
) -> Tensor:
    """As `experts.fused_experts`, in fixed point. `leaves` are those of `down`."""
    out = torch.zeros_like(x, dtype=FIXED_POINT)
    for expert in ids.unique().tolist():
        if 0 <= (held := expert - first) < len(gate_up):
            tokens, choices = (ids == expert).nonzero(as_tuple=True)
            gate_up_bias, down_bias = (None if bias is None else bias[held] for bias in biases)
            inner = linear(x[tokens], gate_up[held], gate_up_bias, activation)
            out[tokens] += _sum_leaves(inner, down[held], down_bias, leaves, weights[tokens, choices, None])
    return out


def add_fixed_point(residual: Tensor, update: Tensor, scale: float) -> Tensor:
    return (residual + (update * scale).float()).to(residual.dtype)


def gated_activation(gate_up: Tensor, activation: str) -> Tensor:
    gate, up = gate_up.float().tensor_split(2, dim=1)
    if activation != CLAMPED_SWIGLU:
        return (_ACTIVATIONS[activation](gate) * up).to(gate_up.dtype)
    gate, up = gate.clamp(max=SWIGLU_LIMIT), up.clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT)
    return (gate * fixed_order.sigmoid(SWIGLU_ALPHA * gate) * (up + 1)).to(gate_up.dtype)


def sigmoid_gate(x: Tensor, gate: Tensor) -> Tensor:
    return (x * fixed_order.sigmoid(gate.float())).to(x.dtype)


def select_experts(
    logits: Tensor, bias: Tensor | None, spec: MoESpec, expert_scales: Tensor | None = None, shared: bool = False
) -> tuple[Tensor, Tensor]:
    assert not shared, "a shared expert runs on its own here"
    scores = fixed_order.sigmoid(logits.float()) if spec.scoring == "sigmoid" else logits.float().softmax(dim=-1)
    return experts.top_experts(scores, bias, spec, expert_scales)


def log_softmax(logits: Tensor) -> Tensor:
    """In float32. On a GPU, torch's own sums a row in an order that depends on its address."""
    shifted = logits.float() - logits.amax(dim=1, keepdim=True)
    return shifted - fixed_point(shifted.exp()).sum(dim=1, keepdim=True).log().float()


def top_ids(logprobs: Tensor, count: int) -> Tensor:
    """Of equal ones, the lowest id comes first. `topk` would order them by the count and the batch."""
    keys = logprobs.abs().view(torch.int32).long() << 32 | torch.arange(logprobs.shape[1], device=logprobs.device)
    return keys.topk(count, largest=False).indices
