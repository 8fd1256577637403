"""The routed experts.

By default each rank holds a slice of every expert's width. Under expert parallelism each rank of every
replica holds some whole experts, and the replicas exchange their tokens.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dist_engine.config.model import ModelSpec, MoESpec
from dist_engine.kernels.activation import SQUARED_RELU
from dist_engine.kernels.experts import NO_BIASES, ExpertBiases
from dist_engine.layers.context import BuildContext
from dist_engine.layers.expert_map import ExpertMap
from dist_engine.layers.forward_batch import ForwardBatch
from dist_engine.layers.lora.experts import ExpertAdapters
from dist_engine.layers.moe.dispatcher import AllToAllDispatcher, LocalDispatcher, MoEDispatcher
from dist_engine.layers.moe.router import Router
from dist_engine.layers.quantization import QuantizationMethod
from dist_engine.layers.quantization.base import LocalExperts
from dist_engine.layers.quantization.fp8 import Fp8Method
from dist_engine.layers.residual import ComputedNorm, Input, Normalized, as_tensor
from dist_engine.layers.source import Slice
from dist_engine.layers.weights import Weights
from dist_engine.parallel.balancing import first_placement
from dist_engine.parallel.exchange import ExpertExchange
from dist_engine.parallel.layout import split_evenly
from dist_engine.parallel.routed import NO_EXPERT, ExpertRanges
from dist_engine.parallel.workload import may_exchange_fp8, round_rows

_GATE_AND_UP = ("gate_proj", "up_proj")


def _first_matrices(model: ModelSpec) -> tuple[str, ...]:
    """The matrices of an expert that read its input."""
    return ("up_proj",) if model.activation == SQUARED_RELU else _GATE_AND_UP


class ExpertSlices(NamedTuple):
    gate_up: list[Slice]
    down: list[Slice]

    @classmethod
    def of(cls, experts: Sequence[str], context: BuildContext, width: int, columns: range) -> "ExpertSlices":
        """Return these `columns` of the width of each named expert."""
        hidden = context.model.routed_size
        kinds = _first_matrices(context.model)
        names = context.weights.stand_ins(experts, (*kinds, "down_proj"))
        distinct = dict.fromkeys(names)
        gate_up = {
            name: [Slice(f"{name}.{kind}.weight", (width, hidden), columns) for kind in kinds] for name in distinct
        }
        down = {name: Slice(f"{name}.down_proj.weight", (hidden, width), columns=columns) for name in distinct}
        return cls([part for name in names for part in gate_up[name]], [down[name] for name in names])


class FusedMoE:
    """Its output is this TP rank's term of the weighted sum of each token's experts."""

    def __init__(
        self,
        context: BuildContext,
        name: str,
        spec: MoESpec,
        router: Router,
        bias: bool = False,
        activation: str | None = None,
        shared_expert: str | None = None,
    ) -> None:
        """A `shared_expert` is stacked after the others, for a router that adds it to every token's choice."""
        rank = context.rank
        weights = context.weights
        hidden = context.model.routed_size
        first_matrices = _first_matrices(context.model)
        matrices = (*first_matrices, "down_proj")
        names = [f"{name}.{expert}" for expert in range(spec.count)]
        if shared_expert:
            names.append(shared_expert)
        local = range(len(names))
        columns = context.own_width(spec.width)
        eplb = None
        if context.config.settings.enable_expert_parallel:
            eplb = context.config.eplb
            # From here on there is a name for each slot, and a busy expert can have several.
            placement = first_placement(spec.count, spec.count + (eplb.num_redundant_experts if eplb else 0))
            names = [names[expert] for expert in placement]
            local = split_evenly(len(names), rank.ep_size)[rank.ep_rank]
            columns = range(spec.width)
        weights.elsewhere.update(f"{expert}.{kind}.weight" for expert in names for kind in matrices)
        if bias:
            weights.elsewhere.update(f"{expert}.{kind}.bias" for expert in names for kind in matrices)
        local_names = names[local.start : local.stop]
        slices = ExpertSlices.of(local_names, context, spec.width, columns)
        first_rows = len(first_matrices) * len(columns)
        method, gate_up = _declare_matrices(weights, slices.gate_up, (len(local), first_rows, hidden))
        _, down = _declare_matrices(weights, slices.down, (len(local), hidden, len(columns)))
        self._method = context.gemms(method, columns, context.width_cuts(spec.width))
        if context.lora and context.lora.config.adapts_experts:
            self._method = ExpertAdapters(context, name, spec, local, columns, self._method.leaves)
        self._experts = LocalExperts(
            gate_up=gate_up,
            down=down,
            first=local.start,
            activation=activation or context.model.activation,
            biases=_declare_biases(weights, local_names, hidden, spec.width, columns) if bias else NO_BIASES,
            num_experts=len(names),
        )
        self._router = router
        self._logged_ids = context.routing_log.of_layer(name, spec.active) if context.routing_log else None
        self._expert_map = None
        if eplb:
            self._expert_map = ExpertMap(name, placement, self._experts, context.groups.dp.rank, weights.device)
            context.expert_maps.append(self._expert_map)
        self._dispatcher: MoEDispatcher = LocalDispatcher(self._method, self._experts)
        if context.config.lockstep:
            exchange = _exchange(context, len(names))
            takes_fp8 = _takes_fp8(context, names, spec.width)
            self._dispatcher = AllToAllDispatcher(self._method, self._experts, exchange, takes_fp8)

    def normalize(self, x: Normalized) -> Tensor | ComputedNorm:
        """Compute a norm in the forms that the experts read, for them and for other layers."""
        if self._dispatcher.moves_tokens:
            return x.tensor()
        return self._method.normalize(x, self._experts.gate_up)

    def __call__(self, x: Input, batch: ForwardBatch, router_input: Input | None = None) -> Tensor:
        """By default the router reads `x` too."""
        if isinstance(x, Normalized):
            x = self.normalize(x)
        ids, weights = self._router(as_tensor(x) if router_input is None else router_input, batch)
        if self._logged_ids is not None:
            self._logged_ids[: len(ids)] = ids[:, : self._logged_ids.shape[1]]  # without a shared expert
        if batch.exchange:
            ids = ids.masked_fill(batch.exchange.padding_mask == 0, NO_EXPERT)
        if self._expert_map:
            ids = self._expert_map(ids)
        return self._dispatcher(x, ids, weights, batch)


def _exchange(context: BuildContext, num_experts: int) -> ExpertExchange:
    """Return the exchange with this rank's counterparts in the other replicas."""
    rank = context.rank
    experts_of_counterparts = split_evenly(num_experts, rank.ep_size)[rank.tp_rank :: rank.tp]
    return ExpertExchange(
        group=context.groups.dp,
        ranges=ExpertRanges.of(experts_of_counterparts, context.weights.device),
        max_rows=round_rows(context.config),
        output_dtype=context.kernels.term_dtype or context.weights.dtype,
    )


def _takes_fp8(context: BuildContext, experts: list[str], width: int) -> bool:
    """Whether the experts round their inputs to FP8. It asks of all ranks' experts, so that all ranks agree."""
    weights = context.weights
    if not may_exchange_fp8(context.config, weights.device):
        return False
    slices = ExpertSlices.of(experts, context, width, range(width))
    return isinstance(weights.method_for(slices.gate_up), Fp8Method)


def _declare_matrices(
    weights: Weights, slices: list[Slice], shape: tuple[int, int, int]
) -> tuple[QuantizationMethod[Any], Any]:
    """Return the slices' method, and the slices stacked as [experts, rows, columns]."""
    method = weights.method_for(slices)
    stacked = weights.matrix(method, slices, shape[0]) if slices else torch.empty(0, device=weights.device)
    return method, stacked.view(*shape)


def _declare_biases(weights: Weights, experts: list[str], hidden: int, width: int, columns: range) -> ExpertBiases:
    if not experts:
        return NO_BIASES
    slices = [Slice(f"{name}.{kind}.bias", (width,), columns) for name in experts for kind in _GATE_AND_UP]
    gate_up = weights.tensor(*slices).view(len(experts), 2 * len(columns))
    if columns.start:  # the sum over the ranks needs the other bias once
        return gate_up, None
    down = weights.tensor(*(Slice(f"{name}.down_proj.bias", (hidden,)) for name in experts))
    return gate_up, down.view(len(experts), hidden)
