"""Batch-invariant GEMMs, whose bits depend on neither the other tokens nor the TP size.

A dot product is summed in an order that only its length decides. Where TP can cut it, it is cut into the same *leaves*
at every TP size:

    columns    | leaf 0 | leaf 1 | leaf 2 | leaf 3 |
    TP 2       | rank 0          | rank 1          |
    TP 4       | rank 0 | rank 1 | rank 2 | rank 3 |

Each leaf's sum is rounded to fixed point. Sums of those are exact in any order, so the all-reduce, the experts and a
model's own `a + b` need no order at all.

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
# So many weights, and so many products with tokens, are taken at a time. They then stay in the processor's cache.
_WEIGHTS_AT_ONCE = 1 << 17
_PRODUCTS_AT_ONCE = 1 << 19

_ACTIVATIONS = {
    "silu": fixed_order.silu,
    "gelu": lambda x: 0.5 * x * (1 + (x * 0.5**0.5).erf()),
    "gelu_tanh": lambda x: x * fixed_order.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x)),
    "relu": torch.relu,
}


class Leaves(NamedTuple):
    """The leaves of one rank's columns of a row-parallel matrix."""

    bounds: tuple[int, ...]  # from 0 to the rank's width
    on_device: Tensor  # the same, in int32
    aligned: bool  # whether the leaves of all ranks start and end at multiples of `MMA_K`

    @classmethod
    def of(cls, columns: range, cuts: Iterable[int], device: torch.device) -> "Leaves":
        """Cut a rank's `columns` wherever some TP size would. Both count the columns of the whole matrix."""
        cuts = sorted({columns.start, columns.stop, *cuts})
        bounds = tuple(cut - columns.start for cut in cuts if columns.start <= cut <= columns.stop)
        aligned = all(cut % MMA_K == 0 for cut in cuts)
        return cls(bounds, torch.tensor(bounds, dtype=torch.int32, device=device), aligned)


def fixed_point(x: Tensor) -> Tensor:
    """Round to a multiple of 2 ** -32."""
    return (x.to(FIXED_POINT) + ROUNDER).sub_(ROUNDER)


def _dots(x: Tensor, weight: Matrix) -> Tensor:
    """Return `x` times the transposed weight, float32 [tokens, rows].

    BLAS would choose its order by the counts of tokens and rows. `sum` goes by the count of columns alone.
    """
    out = x.new_empty(len(x), len(weight), dtype=torch.float32)
    inputs = x.float().contiguous()[:, None]
    rows_at_once = _WEIGHTS_AT_ONCE // max(x.shape[1], 1) + 1
    for first_row in range(0, len(weight), rows_at_once):
        rows = slice(first_row, first_row + rows_at_once)
        w = dequantized(weight[rows], x.dtype).float().contiguous()
        tokens_at_once = _PRODUCTS_AT_ONCE // max(w.numel(), 1) + 1
        for first_token in range(0, len(x), tokens_at_once):
            tokens = slice(first_token, first_token + tokens_at_once)
            out[tokens, rows] = (inputs[tokens] * w).sum(dim=2)
    return out


def linear(x: Tensor, weight: Matrix, bias: Tensor | None = None, activation: str | None = None) -> Tensor:
    y = _dots(x, weight)
    if bias is not None:
        y = y + bias
    if activation is not None:
        y = gated_activation(y, activation)
    return y.to(x.dtype)


def row_parallel_linear(x: Tensor, weight: Matrix, bias: Tensor | None, leaves: Leaves) -> Tensor:
    """Return this rank's term of the result, in fixed point."""
    return sum_leaves(x, weight, bias, leaves, None)


def sum_leaves(x: Tensor, weight: Matrix, bias: Tensor | None, leaves: Leaves, scales: Tensor | None) -> Tensor:
    """Return the leaves' sum in fixed point. The bias joins the first leaf, and `scales` [tokens, 1] multiply each."""
    total = x.new_zeros(len(x), len(weight), dtype=FIXED_POINT)
    w = dequantized(weight, x.dtype)
    for start, stop in pairwise(leaves.bounds):
        leaf = _dots(x[:, start:stop], w[:, start:stop])
        if bias is not None and start == 0:
            leaf += bias
        total += fixed_point(leaf if scales is None else leaf * scales)
    return total


def per_head_linear(x: Tensor, weight: Tensor, out: Tensor) -> Tensor:
    """Fill `out` with `x` [tokens, heads, in] times `weight` [heads, in, out]. It can be columns of a wider tensor."""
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
    for expert, tokens, token_weights in experts.local_assignments(ids, weights, first, len(gate_up)):
        gate_up_bias, down_bias = experts.biases_of(expert, biases)
        inner = linear(x[tokens], gate_up[expert], gate_up_bias, activation)
        out[tokens] += sum_leaves(inner, down[expert], down_bias, leaves, token_weights)
    return out


def add_fixed_point(residual: Tensor, update: Tensor, scale: float) -> Tensor:
    """Return `residual + scale * update`, where `update` is in fixed point."""
    return (residual + (update * scale).float()).to(residual.dtype)


def gated_activation(gate_up: Tensor, activation: str) -> Tensor:
    gate, up = gate_up.float().tensor_split(2, dim=1)
    if activation != CLAMPED_SWIGLU:
        return (_ACTIVATIONS[activation](gate) * up).to(gate_up.dtype)
    gate = gate.clamp(max=SWIGLU_LIMIT)
    up = up.clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT)
    return (gate * fixed_order.sigmoid(SWIGLU_ALPHA * gate) * (up + 1)).to(gate_up.dtype)


def sigmoid_gate(x: Tensor, gate: Tensor) -> Tensor:
    return (x * fixed_order.sigmoid(gate.float())).to(x.dtype)


def select_experts(
    logits: Tensor,
    bias: Tensor | None,
    spec: MoESpec,
    expert_scales: Tensor | None = None,
    shared: bool = False,
    listed: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    assert not shared, "a shared expert runs on its own here"
    assert spec.scoring != "sqrt_softplus" and listed is None, "DeepSeek-V4 refuses --deterministic"
    scores = fixed_order.sigmoid(logits.float()) if spec.scoring == "sigmoid" else logits.float().softmax(dim=-1)
    return experts.top_experts(scores, bias, spec, expert_scales)


def log_softmax(logits: Tensor) -> Tensor:
    """Return float32 logprobs. On a GPU, torch's own sums a row in an order that depends on its address."""
    shifted = logits.float() - logits.amax(dim=1, keepdim=True)
    return shifted - fixed_point(shifted.exp()).sum(dim=1, keepdim=True).log().float()


def top_ids(logprobs: Tensor, count: int) -> Tensor:
    """Return each row's most likely ids. Of equal ones the lowest comes first, where `topk` would go by the shapes."""
    magnitude_bits = logprobs.abs().view(torch.int32).long()
    ids = torch.arange(logprobs.shape[1], device=logprobs.device)
    keys = (magnitude_bits << 32) | ids
    return keys.topk(count, largest=False).indices
