"""A mixture of experts (MoE).

By default each rank holds a slice of every expert's width. Under expert parallelism each rank of every
replica holds some whole experts, and the replicas exchange their tokens.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dist_engine.config.model import MoESpec
from dist_engine.kernels import registry as kernels
from dist_engine.kernels.experts import NO_BIASES, ExpertBiases
from dist_engine.layers.context import BuildContext
from dist_engine.layers.forward_batch import ForwardBatch
from dist_engine.layers.linear import UnquantizedLinear
from dist_engine.layers.quantization import QuantizationMethod
from dist_engine.layers.residual import Input
from dist_engine.layers.source import Slice
from dist_engine.layers.weights import Weights
from dist_engine.parallel.layout import split_evenly

_MATRICES = ("gate_proj", "up_proj", "down_proj")


class Router:
    """With `expert_scales` [experts], each chosen expert's weight is multiplied by its own."""

    def __init__(
        self,
        context: BuildContext,
        name: str,
        spec: MoESpec,
        dtype: torch.dtype | None = None,
        bias: bool = False,
        expert_scales: Tensor | None = None,
    ) -> None:
        self._linear = UnquantizedLinear(context, name, context.model.hidden_size, spec.count, dtype, bias)
        self._spec, self._dtype, self._expert_scales, self._choice_bias = spec, dtype, expert_scales, None
        self._select = kernels.invariant_select_experts if context.config.deterministic else kernels.select_experts
        if spec.scoring == "sigmoid":
            self._choice_bias = context.weights.vector(f"{name}.e_score_correction_bias", spec.count, torch.float32)

    def logits(self, x: Input) -> Tensor:
        return self._linear(x.to(self._dtype) if self._dtype and isinstance(x, Tensor) else x)

    def select(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """The ids and the weights of each token's experts."""
        return self._select(logits, self._choice_bias, self._spec, self._expert_scales)


class FusedMoE:
    """The routed experts. Its output is this TP rank's term of their weighted sum."""

    def __init__(
        self,
        context: BuildContext,
        name: str,
        spec: MoESpec,
        router: Router,
        bias: bool = False,
        activation: str | None = None,
    ) -> None:
        rank, weights, hidden = context.rank, context.weights, context.model.hidden_size
        held, own = range(spec.count), context.own_width(spec.width)
        if context.config.settings.enable_expert_parallel:
            held, own = split_evenly(spec.count, rank.dp * rank.tp)[rank.ep_rank], range(spec.width)
        names = [[f"{name}.{expert}.{kind}.weight" for kind in _MATRICES] for expert in range(spec.count)]
        weights.elsewhere.update(each for expert in range(spec.count) if expert not in held for each in names[expert])
        gate_up = [Slice(each, (spec.width, hidden), own) for expert in held for each in names[expert][:2]]
        down = [Slice(names[expert][2], (hidden, spec.width), columns=own) for expert in held]
        method, self._gate_up = _declare_matrices(weights, gate_up, len(held), 2 * len(own), hidden)
        _, self._down = _declare_matrices(weights, down, len(held), hidden, len(own))
        self._method = context.gemms(method, own, context.width_cuts(spec.width))
        self._biases = _declare_biases(context, name, spec, held, own) if bias else NO_BIASES
        self._router, self._first = router, held.start
        self._activation, self._replicas = activation or context.model.activation, context.groups.dp

    def __call__(self, x: Tensor, batch: ForwardBatch, router_input: Input | None = None) -> Tensor:
        """By default the router reads `x` too."""
        if (real := batch.real_across_dp) is None:
            return self._run(x, *self._router.select(self._router.logits(x if router_input is None else router_input)))
        everyones = self._gather(x, real)
        if router_input is None:
            ids, weights = self._router.select(self._router.logits(everyones))
        else:
            ids, weights = self._router.select(self._gather(self._router.logits(router_input), real))
        out = self._run(everyones, ids.masked_fill(real.view(-1, 1) == 0, -1), weights)  # padding goes to no expert
        return self._replicas.reduce_scatter(out.view(*real.shape, -1))[: len(x)]

    def _gather(self, x: Tensor, real: Tensor) -> Tensor:
        """Every replica's rows, each padded to the same count."""
        return self._replicas.all_gather(F.pad(x, (0, 0, 0, real.shape[1] - len(x)))).flatten(0, 1)

    def _run(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        return self._method.experts(
            x, ids, weights, self._gate_up, self._down, self._first, self._activation, self._biases
        )


def _declare_matrices(
    weights: Weights, slices: list[Slice], held: int, height: int, width: int
) -> tuple[QuantizationMethod[Any], Any]:
    method = weights.method_for(slices)
    stacked = weights.matrix(method, slices, held) if held else torch.empty(0, device=weights.device)
    return method, stacked.view(held, height, width)


def _declare_biases(context: BuildContext, name: str, spec: MoESpec, held: range, own: range) -> ExpertBiases:
    weights, hidden = context.weights, context.model.hidden_size
    names = [[f"{name}.{expert}.{kind}.bias" for kind in _MATRICES] for expert in range(spec.count)]
    weights.elsewhere.update(each for expert in names for each in expert)
    if not held:
        return NO_BIASES
    gate_up = weights.tensor(*(Slice(each, (spec.width,), own) for expert in held for each in names[expert][:2]))
    if own.start:  # the sum over the ranks needs the other bias once
        return gate_up.view(len(held), 2 * len(own)), None
    down = weights.tensor(*(Slice(names[expert][2], (hidden,)) for expert in held))
    return gate_up.view(len(held), 2 * len(own)), down.view(len(held), hidden)
