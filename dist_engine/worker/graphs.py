"""CUDA graphs of the decode step and of its draw, one for each of a ladder of batch sizes."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dist_engine.kernels.capture import Recorder
from dist_engine.kernels.staging import Arena, Staging
from dist_engine.models.layers import Step
from dist_engine.protocol import StepPlan
from dist_engine.worker.inputs import StepInputs


def graph_sizes(most: int) -> list[int]:
    """Close where padding costs the most: up to 16 rows a step reads weights, and later it computes."""
    ladder = [1, 2, 4, 8, *range(16, 128, 16), *range(128, 513, 32)]
    return [size for size in ladder if size < most] + [min(most, ladder[-1])] * (most <= ladder[-1])


@dataclass(frozen=True)
class _Graph:
    graph: torch.cuda.CUDAGraph
    hidden: Tensor
    step: Step  # keeps alive the tensors that the graph reads
    plans: list[Any]


@dataclass(frozen=True)
class _Draw:
    graph: torch.cuda.CUDAGraph
    logits: Tensor
    tokens: Tensor


class DrawGraphs:
    """From a decode graph's hidden states to tokens. Only for small batches, whose steps the host would hold up."""

    LARGEST = 32

    def __init__(self, device: torch.device, draw: Callable[..., tuple[Tensor, Tensor]]) -> None:
        self._draw, self._draws = draw, dict[int, _Draw]()
        self._arena, self._recorder = Arena(8 * self.LARGEST, device), Recorder()

    def capture(self, hidden: Tensor, inputs: list[np.ndarray]) -> None:
        work = partial(self._draw, hidden, *Staging(hidden.device, self._arena).upload(*inputs))
        work()
        graph, results = self._recorder.capture(work)
        self._draws[id(hidden)] = _Draw(graph, *results)

    def covers(self, hidden: Tensor) -> bool:
        return id(hidden) in self._draws

    def replay(self, hidden: Tensor, inputs: list[np.ndarray]) -> tuple[Tensor, Tensor]:
        chosen = self._draws[id(hidden)]
        Staging(hidden.device, self._arena).upload(*inputs)
        chosen.graph.replay()
        return chosen.logits, chosen.tokens


class DecodeGraphs:
    def __init__(self, inputs: StepInputs, forward: Callable[[Tensor, Step], Tensor]) -> None:
        self._inputs, self._forward, self._arena = inputs, forward, inputs.arena()
        self._graphs: dict[int, _Graph] = {}
        self.sizes: list[int] = []

    def capture(self, plans: list[StepPlan], report: Callable[[float], None]) -> None:
        recorder = Recorder()
        # Largest first, so that the smaller ones fit in the memory that the pool has by then.
        for done, plan in enumerate(sorted(plans, key=lambda plan: -len(plan.rows))):
            size = len(plan.rows)
            places, step, backend_plans = self._inputs.build(plan, size, self._arena)
            self._forward(places, step)
            graph, hidden = recorder.capture(partial(self._forward, places, step))
            self._graphs[size] = _Graph(graph, hidden, step, backend_plans)
            report((done + 1) / len(plans))
        self.sizes = sorted(self._graphs)

    @property
    def outputs(self) -> list[Tensor]:
        return [graph.hidden for graph in self._graphs.values()]

    def replay(self, plan: StepPlan) -> Tensor | None:
        """The hidden states, or None if no graph fits. Replicas that step together all decide alike."""
        tokens = max(plan.tokens_across_dp or [sum(plan.counts)])
        decode = plan.decode_across_dp and sum(plan.counts) == len(plan.counts)
        if not (decode and self.sizes and tokens <= self.sizes[-1]):
            return None
        size = self.sizes[bisect_left(self.sizes, tokens)]
        chosen = self._graphs[size]
        self._inputs.build(plan, size, self._arena, chosen.plans)
        chosen.graph.replay()
        return chosen.hidden
