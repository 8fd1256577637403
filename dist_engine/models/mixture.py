"""A mixture-of-experts layer.

By default each rank holds a slice of every expert's width. With expert parallelism each rank of every
replica holds some whole experts, and the replicas exchange their tokens.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from dist_engine.kernels.experts import fused_experts, select_experts
from dist_engine.kernels.linear import Residual, project
from dist_engine.models.layers import BuildContext, FeedForward, Step
from dist_engine.models.weights import Slice
from dist_engine.parallel.layout import split_evenly

_MATRICES = ("gate_proj", "up_proj", "down_proj")


class MixtureOfExperts:
    def __init__(self, context: BuildContext, name: str) -> None:
        model, place, weights, spec = context.config.model, context.place, context.weights, context.config.model.experts
        assert spec is not None
        hidden, held, own = model.hidden_size, range(spec.count), context.own_width(spec.width)
        if context.config.settings.enable_expert_parallel:
            held, own = split_evenly(spec.count, place.dp * place.tp)[place.rank], range(spec.width)
        router_type = torch.float32 if spec.float32_router else None
        self._router = weights.declare(Slice(f"{name}.gate.weight", (spec.count, hidden)), dtype=router_type)
        self._bias = None
        if spec.scoring == "sigmoid":
            self._bias = weights.vector(f"{name}.gate.e_score_correction_bias", spec.count, torch.float32)

        names = [[f"{name}.experts.{expert}.{kind}.weight" for kind in _MATRICES] for expert in range(spec.count)]
        weights.elsewhere.update(each for expert in range(spec.count) if expert not in held for each in names[expert])
        gate_up = [Slice(each, (spec.width, hidden), own) for expert in held for each in names[expert][:2]]
        down = [Slice(names[expert][2], (hidden, spec.width), columns=own) for expert in held]
        nothing = self._router.new_empty(0, dtype=weights.dtype)
        self._gate_up = (weights.matrix(*gate_up) if held else nothing).view(len(held), 2 * len(own), hidden)
        self._down = (weights.matrix(*down) if held else nothing).view(len(held), hidden, len(own))
        self._shared = FeedForward(context, f"{name}.shared_experts", spec.shared_width) if spec.shared_width else None
        self._spec, self._first, self._activation, self._replicas = (
            spec,
            held.start,
            model.activation,
            context.groups.dp,
        )

    def __call__(self, stream: Residual, gain: Tensor, step: Step) -> Tensor:
        x = stream.normalized(gain)
        if (real := step.real_across_dp) is None:
            out = self._run(x, None)
        else:
            everyones = self._replicas.all_gather(F.pad(x, (0, 0, 0, real.shape[1] - len(x))))
            out = self._run(everyones.flatten(0, 1), real.view(-1, 1))
            out = self._replicas.reduce_scatter(out.view(everyones.shape))[: len(x)]
        return out if self._shared is None else out.add_(self._shared(x, None, step))

    def _run(self, x: Tensor, real: Tensor | None) -> Tensor:
        ids, weights = select_experts(project(self._router, None, x.to(self._router.dtype)), self._bias, self._spec)
        if real is not None:
            ids = ids.masked_fill(real == 0, -1)  # padding goes to no expert
        return fused_experts(x, ids, weights, self._gate_up, self._down, self._first, self._activation)
