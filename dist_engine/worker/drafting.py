"""Runs the drafter after a step: it keeps the drafter's cache up to date, and writes drafts into the token table.

A draft is sampled as the target will sample that position, with the same settings and the same noise. The passes are
only launched here, so the device is still busy with them while the host finishes the step and launches the next.
"""

from collections.abc import Callable
from itertools import accumulate

import numpy as np
from msgspec import structs
from torch import Tensor

from dist_engine.buffers import as_int64, upload
from dist_engine.models.drafter import DraftHead
from dist_engine.protocol import ON_DEVICE
from dist_engine.step import ScheduledRequest, SchedulerOutput, StepSize
from dist_engine.worker.graphed_model import GraphedModel
from dist_engine.worker.input_batch import InputBatch
from dist_engine.worker.sampler import HiddenStates, PendingResult


def _lengths_after(step: SchedulerOutput, kept: list[range]) -> list[int]:
    """Return the tokens that each request has after the step, with its accepted drafts and its new token."""
    num_new = iter(map(len, kept))
    return [
        request.end - request.num_drafts + next(num_new) if request.samples else request.end
        for request in step.requests
    ]


def _of_drafting(step: SchedulerOutput, values: list[int]) -> list[int]:
    """From a value for each request, return those of the requests that want drafts."""
    return [value for request, value in zip(step.requests, values, strict=True) if request.wants_drafts]


def _without_scores(step: SchedulerOutput) -> SchedulerOutput:
    if not step.scored:
        return step
    return structs.replace(step, requests=[structs.replace(request, scores_prompt=False) for request in step.requests])


class Drafting:
    """What a draft head and a draft model have in common: the passes after the first."""

    def __init__(self, drafter: GraphedModel, inputs: InputBatch) -> None:
        self.drafter, self._inputs = drafter, inputs
        self._lockstep = drafter.model.context.config.lockstep

    def run(self, step: SchedulerOutput, sampled: PendingResult) -> Callable[[], list[list[int]]]:
        """Returns a function that waits for the drafts and reads them."""
        hidden, lengths = self._first_pass(step, sampled)
        rows = [request.row for request in step.drafting]
        peers = self._peers(step)
        for nth in range(max(size.draft_length for size in peers or [step.size])):
            # Under expert parallelism, a replica with shorter drafts still serves the others' passes.
            requests = []
            if nth < step.draft_length:
                starts = [length + nth - 1 for length in lengths]
                requests = [
                    ScheduledRequest(row, start, 1, samples=True) for row, start in zip(rows, starts, strict=True)
                ]
            sizes = [StepSize(size.num_drafting if nth < size.draft_length else 0) for size in peers]
            last_tokens = SchedulerOutput(requests, across_dp=sizes or None)
            if nth:
                hidden = self._next_pass(last_tokens, hidden.tensor)
            self.drafter.sampler.sample(last_tokens, hidden)
        return lambda: self._read(rows, lengths, step.draft_length)

    def _peers(self, step: SchedulerOutput) -> list[StepSize]:
        """Return the steps of the replicas whose drafters share experts with this one, its own included."""
        return step.across_dp if step.across_dp and self._lockstep else []

    def _first_pass(self, step: SchedulerOutput, sampled: PendingResult) -> tuple[HiddenStates, list[int]]:
        """For each of `step.drafting`: the hidden states that its first draft is sampled from, and its length."""
        raise NotImplementedError

    def _next_pass(self, last_tokens: SchedulerOutput, hidden: Tensor) -> HiddenStates:
        return self.drafter.forward(last_tokens)

    def _read(self, rows: list[int], lengths: list[int], count: int) -> list[list[int]]:
        places = (np.array(rows) * self._inputs.row_length + lengths)[:, None] + np.arange(count)
        return self._inputs.flat_tokens[upload(self._inputs.device, as_int64(places))[0]].tolist()


class HeadDrafting(Drafting):
    """At each position, a draft head caches what the target's hidden states and the next token give.

    The target's states last for one step, so it takes every step. One that nothing is drafted from costs it only
    its keys and values.
    """

    def __init__(self, drafter: GraphedModel, inputs: InputBatch, features: Tensor) -> None:
        super().__init__(drafter, inputs)
        head, buffer = drafter.model, drafter.builder.activations.target_hidden
        assert isinstance(head, DraftHead) and buffer is not None
        self._head, self._features, self._target_hidden = head, features, buffer

    def _first_pass(self, step: SchedulerOutput, sampled: PendingResult) -> tuple[HiddenStates, list[int]]:
        tokens = step.num_tokens
        if tokens:
            self._target_hidden[:tokens] = self._head.combine(self._features[:tokens])
        if not (step.drafting or any(size.num_drafting for size in self._peers(step))):
            if tokens:
                self._head.forward(self.drafter.builder.for_cache_only(step))
            return HiddenStates(self._target_hidden[:0]), []
        # Rejected drafts go through it too, so that it is running while the host waits to learn which those are.
        hidden = self.drafter.forward(_without_scores(step)).tensor
        kept = sampled.kept_positions()
        last_kept = [
            positions[-1] for request, positions in zip(step.sampled, kept, strict=True) if request.wants_drafts
        ]
        return self.drafter.select(hidden, last_kept), _of_drafting(step, _lengths_after(step, kept))

    def _next_pass(self, last_tokens: SchedulerOutput, hidden: Tensor) -> HiddenStates:
        count = len(last_tokens.requests)
        self._target_hidden[:count] = hidden[:count]
        # A head's position is that of the token before the one that it embeds.
        requests = [structs.replace(request, start=request.start - 1) for request in last_tokens.requests]
        return self.drafter.forward(structs.replace(last_tokens, requests=requests))


class ModelDrafting(Drafting):
    """A draft model needs only tokens. So it sits out the decode steps with no drafting, and catches up later.

    It does take every prompt, whose blocks other requests will find in the prefix cache.
    """

    def __init__(self, drafter: GraphedModel, inputs: InputBatch) -> None:
        super().__init__(drafter, inputs)
        config = drafter.model.context.config
        self._budget, self._window = config.max_num_batched_tokens, config.model.shortest_window
        # For each row: its known tokens in the drafter's cache, and the drafts that it last cached after them.
        self._computed, self._drafted = [0] * (inputs.dummy_row + 1), [0] * (inputs.dummy_row + 1)

    def _first_pass(self, step: SchedulerOutput, sampled: PendingResult) -> tuple[HiddenStates, list[int]]:
        admitted = {new.row for new in step.admitted}
        if step.only_decodes and not (step.drafting or step.verifying or admitted):
            return HiddenStates(self._inputs.tokens[:0]), []
        lengths = _lengths_after(step, sampled.kept_positions())
        # What lies further back than this stays missing from its cache, which can only make the drafts worse.
        reach = min(self._budget // len(step.requests), (self._window or self._budget + 1) - 1)
        requests = []
        for request, length in zip(step.requests, lengths, strict=True):
            row = request.row
            if row in admitted:
                self._computed[row] = request.start
            if request.drafts:  # of which the accepted ones are cached as they should be
                self._computed[row] = min(self._computed[row] + self._drafted[row], length - 1)
            else:
                self._computed[row] = min(self._computed[row], request.start)
            is_prefill = request.num_tokens > 1 and not request.drafts
            if request.wants_drafts or is_prefill:
                start = max(self._computed[row], request.start - reach)
                end = length if request.wants_drafts else request.end
                requests.append(_catching_up(row, start, end, samples=request.wants_drafts))
                self._computed[row] = end
                self._drafted[row] = step.draft_length - 1 if request.wants_drafts else 0
        catch_up = SchedulerOutput(requests)
        hidden = self.drafter.forward(catch_up).tensor if requests else self._inputs.tokens
        ends = accumulate(1 + request.num_drafts for request in catch_up.sampled)
        return self.drafter.select(hidden, [end - 1 for end in ends]), _of_drafting(step, lengths)


def _catching_up(row: int, start: int, end: int, samples: bool) -> ScheduledRequest:
    """Return a draft model's request for the tokens that its cache lacks."""
    request = ScheduledRequest(row, start, end - start, samples)
    if samples and request.num_tokens == 2:  # as after drafts that were all accepted
        request.drafts = [ON_DEVICE]  # so that both go the decode way, in a graph
    return request
