"""A mixture of experts: choosing each token's experts, and running them."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from dist_engine.config.model import MoESpec
from dist_engine.kernels import gemm
from dist_engine.kernels.activation import SQUARED_RELU, squared_relu_
from dist_engine.kernels.fp8 import Fp8Activations, Matrix

# The biases of `gate_up` [local experts, 2 * width], and of `down` [local experts, hidden].
ExpertBiases = tuple[Tensor | None, Tensor | None]
NO_BIASES: ExpertBiases = (None, None)
_SCORINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": lambda logits: logits.softmax(dim=-1),
    "sigmoid": torch.sigmoid,
    "sqrt_softplus": lambda logits: F.softplus(logits).sqrt(),
}


def router_logits(x: Tensor, weight: Tensor) -> Tensor:
    """Return float32 logits [tokens, experts]. A kernel may return their terms instead, [K splits, tokens, experts]."""
    return F.linear(x.float(), weight.float())


def select_experts(
    logits: Tensor,
    bias: Tensor | None,
    spec: MoESpec,
    expert_scales: Tensor | None = None,
    shared: bool = False,
    listed: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the int32 ids and float32 weights [tokens, top k] of the experts that a router's logits choose.

    With `shared`, every token also takes the expert after the last. Its weight is 1, or if the logits have a column
    for it, the sigmoid of that.

    `listed` [tokens, top k] names the experts, which the scores then only weigh. A token's ids are always distinct, so
    an expert that is listed twice gets twice its weight, and some other expert fills the place with a weight of 0.
    """
    logits = logits.float() if logits.ndim == 2 else logits.sum(dim=0)
    routed, shared_gate = logits.tensor_split([spec.count], dim=1)
    scores = _SCORINGS[spec.scoring](routed)
    if listed is not None:
        times_listed = (listed.unsqueeze(2) == torch.arange(spec.count, device=listed.device)).sum(dim=1)
        scores = scores * times_listed
        bias = times_listed.clamp(max=1)
    ids, weights = top_experts(scores, bias, spec, expert_scales)
    if not shared:
        return ids, weights
    shared_weight = shared_gate.sigmoid() if shared_gate.shape[1] else weights.new_ones(len(weights), 1)
    return F.pad(ids, (0, 1), value=spec.count), torch.cat([weights, shared_weight], dim=1)


def top_experts(
    scores: Tensor, bias: Tensor | None, spec: MoESpec, expert_scales: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return the top-k ids and weights of `scores` [tokens, experts]. The bias affects only which are chosen."""
    biased_scores = scores if bias is None else scores + bias
    if spec.active_groups < spec.groups:
        grouped = biased_scores.unflatten(1, (spec.groups, -1))
        group_scores = grouped.topk(2 if spec.scoring == "sigmoid" else 1).values.sum(dim=-1)
        best_groups = group_scores.topk(spec.active_groups).indices
        is_excluded = torch.ones_like(group_scores, dtype=torch.bool).scatter_(1, best_groups, False)
        biased_scores = grouped.masked_fill(is_excluded.unsqueeze(-1), -torch.inf).flatten(1)
    ids = biased_scores.topk(spec.active).indices
    weights = scores.gather(1, ids)
    if spec.normalize:
        weights = weights / (weights.sum(dim=-1, keepdim=True) + 1e-20)
    if expert_scales is not None:
        weights = weights * expert_scales[ids]
    return ids.int(), weights * spec.scale


def local_assignments(
    ids: Tensor, weights: Tensor, first: int, local_experts: int
) -> Iterator[tuple[int, Tensor, Tensor]]:
    """For each local expert that was chosen, yield its local index, its tokens, and their weights [tokens, 1]."""
    for expert in ids.unique().tolist():
        if first <= expert < first + local_experts:
            tokens, choices = (ids == expert).nonzero(as_tuple=True)
            yield expert - first, tokens, weights[tokens, choices, None]


def biases_of(local_expert: int, biases: ExpertBiases) -> tuple[Tensor | None, ...]:
    return tuple(None if bias is None else bias[local_expert] for bias in biases)


def experts_with_linear(
    linear: Callable[..., Tensor],
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Matrix,
    down: Matrix,
    first: int,
    activation: str,
    biases: ExpertBiases = NO_BIASES,
    num_experts: int | None = None,
    rounded: Fp8Activations | None = None,
) -> Tensor:
    """Return each token's weighted sum of its chosen experts, over the local ones, which are those from `first` on.

    `gate_up` is [local experts, 2 * width, hidden] and `down` is [local experts, hidden, width]. For a kernel,
    `num_experts` counts those on all ranks, and `rounded` is `x` in FP8 if that is at hand. Here `linear`
    does the GEMMs. Under squared ReLU, `gate_up` has only the up projection.
    """
    out = torch.zeros(x.shape, dtype=torch.float32, device=x.device)
    for expert, tokens, token_weights in local_assignments(ids, weights, first, len(gate_up)):
        gate_up_bias, down_bias = biases_of(expert, biases)
        if activation == SQUARED_RELU:
            inner = squared_relu_(linear(x[tokens], gate_up[expert], gate_up_bias))
        else:
            inner = linear(x[tokens], gate_up[expert], gate_up_bias, activation)
        out.index_add_(0, tokens, linear(inner, down[expert], down_bias) * token_weights)
    return out.to(x.dtype)


fused_experts = partial(experts_with_linear, gemm.linear)
