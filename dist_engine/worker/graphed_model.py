"""A model with all that runs it for a step: its batches, its CUDA graphs and its sampler."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from msgspec import structs
from torch import Tensor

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
        """Only a model that `reports` sends its tokens and log-probabilities to the host."""
        self.model = model
        self.builder = builder
        self.sampler = Sampler(model, inputs, reports)
        self._device = inputs.device
        self.decode: DecodeGraphs | None = None
        self._sharing: DecodeGraphs | None = None  # if steps can gain from reading shared keys once
        self._verify: DecodeGraphs | None = None  # if verifying drafts takes other kernels than decoding
        self._piecewise: PiecewiseGraphs | None = None

    def forward(self, step: SchedulerOutput) -> HiddenStates:
        for graphs in (self._whole_graphs(step), self._piecewise):
            size = graphs.size_for(step) if graphs else None
            if graphs and size:
                hidden = graphs.replay(step, size)
                rows = logits_rows(step)
                if rows is not None:
                    return HiddenStates(hidden.index_select(0, upload(self._device, rows)[0]))
                if graphs is self._sharing:
                    return self._as_decode_output(hidden, size)
                return HiddenStates(hidden, size if graphs is self.decode else None)
        return HiddenStates(self.model.forward(self.builder.for_eager(step)))

    def _whole_graphs(self, step: SchedulerOutput) -> DecodeGraphs | None:
        if step.verifying and self._verify:
            return self._verify
        if self._sharing and self.builder.sharing.of(step).pays:
            return self._sharing
        return self.decode

    def _as_decode_output(self, hidden: Tensor, size: int) -> HiddenStates:
        """Copy some rows to where the decode graph of a size leaves its own, since the sampler's graphs read that."""
        assert self.decode is not None
        graph_output = self.decode.graphs[size].hidden
        graph_output[: len(hidden)] = hidden
        return HiddenStates(graph_output, size)

    def select(self, hidden: Tensor, rows: list[int]) -> HiddenStates:
        """Return some rows to sample from."""
        if not rows:
            return HiddenStates(hidden[:0])
        if len(rows) == 1:
            chosen = hidden[rows[0] : rows[0] + 1]
        else:
            chosen = hidden.index_select(0, upload(self._device, np.array(rows))[0])
        size = self.decode.size_of(len(rows)) if self.decode else None
        return self._as_decode_output(chosen, size) if size else HiddenStates(chosen)

    def capture(
        self, dummy: DummyDecodes, report: Callable[[float], None], piecewise: bool
    ) -> list[Iterator[Replayed]]:
        """Capture the graphs, and return the replays that prove them."""
        model = self.model
        config = model.context.config
        self.builder.activations.fill_randomly()
        self.decode = DecodeGraphs(model, self.builder, self._device)
        replays = [self.decode.capture(dummy, report)]
        # Ranks with other heads can judge otherwise, and must still capture the same collectives.
        can_pay = torch.tensor([float(self.builder.sharing.can_pay)], device=self._device)
        shares_keys = bool(model.context.groups.tp.all_gather(can_pay).any())
        if shares_keys:
            self._sharing = DecodeGraphs(model, self.builder, self._device, shares_keys)
            replays.append(self._sharing.capture(dummy, report))
        verifies_as_decodes = all(planner.verifies_as_decodes for planner in self.builder.planners.values())
        if config.speculation and not verifies_as_decodes:
            verifications = DummyDecodes(
                alike=lambda size: _as_verification(dummy.alike(size)),
                varied=lambda size: _as_verification(dummy.varied(size)),
            )
            self._verify = DecodeGraphs(model, self.builder, self._device, shares_keys)
            replays.append(self._verify.capture(verifications, report))
        if piecewise:
            self._piecewise = PiecewiseGraphs(model, self.builder, self._device, config.max_num_batched_tokens)
            replays.append(self._piecewise.capture(dummy))
        if model.context.has_last_layer:
            replays.append(self.sampler.capture(self.decode, dummy))
        return replays
