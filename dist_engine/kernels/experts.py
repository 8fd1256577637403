"""A mixture of experts: choosing each token's experts, and running them."""

from collections.abc import Callable

import torch
from torch import Tensor

from dist_engine.config.model import MoESpec
from dist_engine.kernels.fp8 import Matrix
from dist_engine.kernels.gemm import linear

# Of `gate_up` [held, 2 * width], and of `down` [held, hidden].
ExpertBiases = tuple[Tensor | None, Tensor | None]
NO_BIASES: ExpertBiases = (None, None)


def select_experts(
    logits: Tensor, bias: Tensor | None, spec: MoESpec, expert_scales: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """From router logits [tokens, experts], the int32 ids and float32 weights [tokens, active] of the chosen."""
    scores = logits.float().sigmoid() if spec.scoring == "sigmoid" else logits.float().softmax(dim=-1)
    return top_experts(scores, bias, spec, expert_scales)


def top_experts(
    scores: Tensor, bias: Tensor | None, spec: MoESpec, expert_scales: Tensor | None
) -> tuple[Tensor, Tensor]:
    merits = scores if bias is None else scores + bias
    if spec.active_groups < spec.groups:
        grouped = merits.unflatten(1, (spec.groups, -1))
        ratings = grouped.topk(2 if spec.scoring == "sigmoid" else 1).values.sum(dim=-1)
        shut = torch.ones_like(ratings, dtype=torch.bool).scatter_(1, ratings.topk(spec.active_groups).indices, False)
        merits = grouped.masked_fill(shut.unsqueeze(-1), -torch.inf).flatten(1)
    ids = merits.topk(spec.active).indices
    weights = scores.gather(1, ids)
    if spec.normalize:
        weights = weights / (weights.sum(dim=-1, keepdim=True) + 1e-20)
    if expert_scales is not None:
        weights = weights * expert_scales[ids]
    return ids.int(), weights * spec.scale


def fused_experts(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Matrix,
    down: Matrix,
    first: int,
    activation: str,
    biases: ExpertBiases = NO_BIASES,
) -> Tensor:
    """The weighted sum of the chosen experts' outputs, over the experts held here, which are those from `first` on.

    `gate_up` is [held, 2 * width, hidden] and `down` is [held, hidden, width].
    """
    return each_expert(linear, x, ids, weights, gate_up, down, first, activation, biases)


def each_expert(
    linear: Callable[..., Tensor],
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Matrix,
    down: Matrix,
    first: int,
    activation: str,
    biases: ExpertBiases = NO_BIASES,
) -> Tensor:
    out = torch.zeros(x.shape, dtype=torch.float32, device=x.device)
    for expert in ids.unique().tolist():
        if 0 <= (held := expert - first) < len(gate_up):
            tokens, choices = (ids == expert).nonzero(as_tuple=True)
            gate_up_bias, down_bias = (None if bias is None else bias[held] for bias in biases)
            y = linear(linear(x[tokens], gate_up[held], gate_up_bias, activation), down[held], down_bias)
            out.index_add_(0, tokens, y * weights[tokens, choices, None])
    return out.to(x.dtype)
