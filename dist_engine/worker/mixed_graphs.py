"""CUDA graphs for small steps that hold a prefill, whose hundreds of launches would take longer than their work.

Attention's shapes differ from step to step, so it runs eagerly, between graphs of everything else.
"""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from dist_engine.attention.contract import KVCache
from dist_engine.attention.shapes import RankShapes
from dist_engine.kernels.capture import Recorder
from dist_engine.kernels.staging import Arena
from dist_engine.models.layers import Step
from dist_engine.protocol import StepPlan
from dist_engine.worker.inputs import StepInputs

_LADDER = (16, 32, *range(64, 513, 64))


@dataclass
class _Chain:
    graphs: list[torch.cuda.CUDAGraph] = field(default_factory=list)
    gaps: list[tuple[int | None, KVCache]] = field(default_factory=list)  # each layer's window and cache
    hidden: Tensor = field(default_factory=Tensor)


class MixedGraphs:
    def __init__(
        self,
        inputs: StepInputs,
        forward: Callable[[Tensor, Step], Tensor],
        shapes: RankShapes,
        most: int,
        device: torch.device,
    ) -> None:
        self._inputs, self._forward, self._windows = inputs, forward, shapes.windows
        self._sizes, layer = _LADDER[: bisect_left(_LADDER, most) + 1], shapes.own_layer(None)
        self._arena = Arena(3 * self._sizes[-1], device)
        # Every layer of every size hands over through these two, so no graph keeps memory of its own.
        self._queries, self._outputs = (
            torch.zeros(self._sizes[-1], layer.num_heads, dim, dtype=layer.dtype, device=device)
            for dim in (layer.head_dim, layer.value_dim)
        )
        self._chains: dict[int, _Chain] = {}

    def capture(self) -> None:
        recorder = Recorder()
        for size in reversed(self._sizes):
            tokens, chain = self._inputs.build_tokens(StepPlan(), size, self._arena), _Chain()
            self._run(tokens, _Chain(), lambda: None)
            chain.graphs, chain.hidden = recorder.capture_in_pieces(partial(self._run, tokens, chain))
            self._chains[size] = chain

    def _run(self, tokens: list[Tensor], chain: _Chain, cut: Callable[[], None]) -> Tensor:
        def hand_over(window: int | None, q: Tensor, cache: KVCache) -> Tensor:
            self._queries[: len(q)] = q
            chain.gaps.append((window, cache))
            cut()
            return self._outputs[: len(q)]

        places, rope_rows, slots = tokens
        return self._forward(places, Step(rope_rows, slots, {each: partial(hand_over, each) for each in self._windows}))

    def replay(self, plan: StepPlan) -> Tensor | None:
        """The hidden states, or None if the step is too large."""
        count = sum(plan.counts)
        if not self._chains or count > self._sizes[-1]:
            return None
        size = self._sizes[bisect_left(self._sizes, count)]
        chain, q, out = self._chains[size], self._queries[:count], self._outputs[:count]
        self._inputs.build_tokens(plan, size, self._arena)
        chain.graphs[0].replay()
        attend = self._inputs.build_attention(plan)
        for (window, cache), graph in zip(chain.gaps, chain.graphs[1:], strict=True):
            out.copy_(attend[window](q, cache))
            graph.replay()
        return chain.hidden[:count]
