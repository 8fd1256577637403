"""A model with all that runs it for a step: its batches, its CUDA graphs and its sampler."""

from collections.abc import Callable, Iterator

import numpy as np
from msgspec import structs
from torch import Tensor

from dist_engine.attention.cache import StateSpec
from dist_engine.buffers import upload
from dist_engine.models.base import Model
from dist_engine.step import SchedulerOutput
from dist_engine.worker.batch_builder import BatchBuilder, logits_rows
from dist_engine.worker.cuda_graphs import DecodeGraphs, DummyDecodes, PiecewiseGraphs, Replayed
from dist_engine.worker.input_batch import InputBatch
from dist_engine.worker.sampler import HiddenStates, Sampler


def _as_verification(step: SchedulerOutput) -> SchedulerOutput:
    """Return the step with its first request verifying no drafts, which takes the kernels that verify."""
    first, *others = step.requests
    return structs.replace(step, requests=[structs.replace(first, drafts=[]), *others])


class GraphedModel:
    """It runs eagerly until `capture`, and afterwards where no graph fits."""

    def __init__(self, model: Model, builder: BatchBuilder, inputs: InputBatch, reports: bool) -> None:
        self.model, self.builder, self._device = model, builder, inputs.device
        self.sampler = Sampler(model, inputs, reports)
        self.decode: DecodeGraphs | None = None
        self._verify: DecodeGraphs | None = None  # if verifying drafts takes other kernels than decoding
        self._piecewise: PiecewiseGraphs | None = None

    def forward(self, step: SchedulerOutput) -> HiddenStates:
        for graphs in (self._verify if step.verifying and self._verify else self.decode, self._piecewise):
            if graphs and (size := graphs.size_for(step)):
                hidden, rows = graphs.replay(step, size), logits_rows(step)
                if rows is not None:
                    return HiddenStates(hidden.index_select(0, upload(self._device, rows)[0]))
                return HiddenStates(hidden, size if graphs is self.decode else None)
        return HiddenStates(self.model.forward(self.builder.for_eager(step)))

    def select(self, hidden: Tensor, rows: list[int]) -> HiddenStates:
        """Some rows to sample from. They go where a decode graph leaves its own, which the sampler's graphs read."""
        if len(rows) > 1:
            chosen = hidden.index_select(0, upload(self._device, np.array(rows))[0])
        else:
            chosen = hidden[rows[0] : rows[0] + 1] if rows else hidden[:0]
        if rows and self.decode and (size := self.decode.size_of(len(rows))):
            self.decode.graphs[size].hidden[: len(rows)] = chosen
            return HiddenStates(self.decode.graphs[size].hidden, size)
        return HiddenStates(chosen)

    def capture(
        self, dummy: DummyDecodes, report: Callable[[float], None], piecewise: bool, state: StateSpec | None
    ) -> list[Iterator[Replayed]]:
        """Returns the replays that prove the graphs."""
        model, config = self.model, self.model.context.config
        self.builder.activations.fill_randomly()
        self.decode = DecodeGraphs(model, self.builder, self._device, config.most_sampled)
        replays = [self.decode.capture(dummy, report)]
        if config.speculation and self.builder.has_states:
            self._verify = DecodeGraphs(model, self.builder, self._device, config.most_sampled)
            replays.append(self._verify.capture(lambda *keys: _as_verification(dummy(*keys)), report))
        if piecewise:
            self._piecewise = PiecewiseGraphs(model, self.builder, self._device, config.max_num_batched_tokens, state)
            replays.append(self._piecewise.capture(dummy))
        if model.context.has_last_layer:
            replays.append(self.sampler.capture(self.decode, dummy))
        return replays
