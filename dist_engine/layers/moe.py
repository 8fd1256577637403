"""A mixture of experts (MoE).

By default each rank holds a slice of every expert's width. Under expert parallelism each rank of every
replica holds some whole experts, and the replicas exchange their tokens.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from dist_engine.config.model import MoESpec
from dist_engine.kernels import registry as kernels
from dist_engine.layers.context import BuildContext
from dist_engine.layers.forward_batch import ForwardBatch
from dist_engine.layers.linear import UnquantizedLinear
from dist_engine.layers.source import Slice
from dist_engine.parallel.layout import split_evenly

_MATRICES = ("gate_proj", "up_proj", "down_proj")


class Router:
    def __init__(self, context: BuildContext, name: str, spec: MoESpec, dtype: torch.dtype | None = None) -> None:
        self._spec, self._linear = spec, UnquantizedLinear(context, name, context.model.hidden_size, spec.count, dtype)
        self._bias = None
        if spec.scoring == "sigmoid":
            self._bias = context.weights.vector(f"{name}.e_score_correction_bias", spec.count, torch.float32)

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The ids and the weights of each token's experts."""
        return kernels.select_experts(self._linear(x.to(self._linear.weight.dtype)), self._bias, self._spec)


class FusedMoE:
    """The routed experts. Its output is this TP rank's term of their weighted sum."""

    def __init__(self, context: BuildContext, name: str, spec: MoESpec, router: Router) -> None:
        rank, weights, hidden = context.rank, context.weights, context.model.hidden_size
        held, own = range(spec.count), context.own_width(spec.width)
        if context.config.settings.enable_expert_parallel:
            held, own = split_evenly(spec.count, rank.dp * rank.tp)[rank.rank], range(spec.width)
        names = [[f"{name}.{expert}.{kind}.weight" for kind in _MATRICES] for expert in range(spec.count)]
        weights.elsewhere.update(each for expert in range(spec.count) if expert not in held for each in names[expert])
        gate_up = [Slice(each, (spec.width, hidden), own) for expert in held for each in names[expert][:2]]
        down = [Slice(names[expert][2], (hidden, spec.width), columns=own) for expert in held]
        self._method, nothing = weights.method_for(gate_up + down), torch.empty(0, device=weights.device)
        self._gate_up = (weights.matrix(self._method, gate_up) if held else nothing).view(
            len(held), 2 * len(own), hidden
        )
        self._down = (weights.matrix(self._method, down) if held else nothing).view(len(held), hidden, len(own))
        self._router, self._first = router, held.start
        self._activation, self._replicas = context.model.activation, context.groups.dp

    def __call__(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        if (real := batch.real_across_dp) is None:
            return self._run(x, None)
        everyones = self._replicas.all_gather(F.pad(x, (0, 0, 0, real.shape[1] - len(x))))
        out = self._run(everyones.flatten(0, 1), real.view(-1, 1))
        return self._replicas.reduce_scatter(out.view(everyones.shape))[: len(x)]

    def _run(self, x: Tensor, real: Tensor | None) -> Tensor:
        ids, weights = self._router(x)
        if real is not None:
            ids = ids.masked_fill(real == 0, -1)  # padding goes to no expert
        return self._method.experts(x, ids, weights, self._gate_up, self._down, self._first, self._activation)
