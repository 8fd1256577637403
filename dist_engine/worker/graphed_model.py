"""A model with all that runs it for a step: its batches, its CUDA graphs and its sampler."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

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


class _Kind(NamedTuple):
    """Which set of whole graphs serves a step."""

    verifies: bool  # drafts, with other kernels than decoding has
    shares_keys: bool


_PLAIN_DECODE = _Kind(verifies=False, shares_keys=False)
_SHARING_DECODE = _Kind(verifies=False, shares_keys=True)


class GraphedModel:
    """It runs eagerly until `capture`, and afterwards where no graph fits."""

    def __init__(self, model: Model, builder: BatchBuilder, inputs: InputBatch, reports: bool) -> None:
        """Only a model that `reports` sends its tokens and log-probabilities to the host."""
        self.model = model
        self.builder = builder
        self.sampler = Sampler(model, inputs, reports)
        self._device = inputs.device
        self.decode: DecodeGraphs | None = None
        self._whole: dict[_Kind, DecodeGraphs] = {}  # `decode` is one of them
        self._verifies_as_decodes = all(planner.verifies_as_decodes for planner in builder.planners.values())
        self._piecewise: PiecewiseGraphs | None = None

    def forward(self, step: SchedulerOutput) -> HiddenStates:
        for graphs in (self._whole_graphs(step), self._piecewise):
            size = graphs.size_for(step) if graphs and step.images is None else None
            if graphs and size:
                hidden = graphs.replay(step, size)
                rows = logits_rows(step)
                if rows is not None:
                    return HiddenStates(hidden.index_select(0, upload(self._device, rows)[0]))
                if graphs is self.decode:
                    return HiddenStates(hidden, size)
                if graphs is self._whole.get(_SHARING_DECODE):
                    return self._as_decode_output(hidden, size)
                return HiddenStates(hidden)
        return HiddenStates(self.model.forward(self.builder.for_eager(step)))

    def _whole_graphs(self, step: SchedulerOutput) -> DecodeGraphs | None:
        verifies = bool(step.verifying) and not self._verifies_as_decodes
        return self._whole.get(_Kind(verifies, shares_keys=self.builder.sharing.of(step).pays))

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

    def _kinds(self) -> list[_Kind]:
        """Return the sets of whole graphs that steps can need."""
        context = self.model.context
        # Ranks with other heads can judge otherwise, and must still capture the same collectives.
        can_pay = torch.tensor([float(self.builder.sharing.can_pay)], device=self._device)
        sharing = (False, True) if context.groups.tp.all_gather(can_pay).any() else (False,)
        verifying = (False, True) if context.config.speculation and not self._verifies_as_decodes else (False,)
        return [_Kind(verifies, shares_keys) for verifies in verifying for shares_keys in sharing]

    def capture(
        self, dummy: DummyDecodes, report: Callable[[float], None], piecewise: bool
    ) -> list[Iterator[Replayed]]:
        """Capture the graphs, and return the replays that prove them."""
        model = self.model
        config = model.context.config
        self.builder.activations.fill_randomly()
        verifications = DummyDecodes(
            alike=lambda size: _as_verification(dummy.alike(size)),
            varied=lambda size: _as_verification(dummy.varied(size)),
        )
        replays = []
        for kind in self._kinds():
            graphs = DecodeGraphs(model, self.builder, self._device, kind.shares_keys)
            self._whole[kind] = graphs
            replays.append(graphs.capture(verifications if kind.verifies else dummy, report))
        self.decode = self._whole[_PLAIN_DECODE]
        if piecewise:
            self._piecewise = PiecewiseGraphs(model, self.builder, self._device, config.max_num_batched_tokens)
            replays.append(self._piecewise.capture(dummy))
        if model.context.has_last_layer:
            replays.append(self.sampler.capture(self.decode, dummy))
        return replays
