"""Runs the drafter after a step: it keeps the drafter's cache up to date, and writes drafts into the token table.

A draft is sampled as the target will sample that position, with the same settings and the same noise. The passes are
only launched here, so the device is still busy with them while the host finishes the step and launches the next.
"""

from abc import ABC, abstractmethod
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
    kept_by_sampled = iter(kept)
    lengths = []
    for request in step.requests:
        if request.samples:
            num_new = len(next(kept_by_sampled))
            lengths.append(request.end - request.num_drafts + num_new)
        else:
            lengths.append(request.end)
    return lengths


def _of_drafting(step: SchedulerOutput, values: list[int]) -> list[int]:
    """From a value for each request, return those of the requests that want drafts."""
    return [value for request, value in zip(step.requests, values, strict=True) if request.wants_drafts]


def _without_scores(step: SchedulerOutput) -> SchedulerOutput:
    """Return the step with no prompt log-probabilities, which only the target computes."""
    if not step.scored:
        return step
    return structs.replace(step, requests=[structs.replace(request, scores_prompt=False) for request in step.requests])


class Drafting(ABC):
    """What a draft head and a draft model have in common: the passes after the first."""

    def __init__(self, drafter: GraphedModel, inputs: InputBatch) -> None:
        self.drafter = drafter
        self._inputs = inputs
        self._lockstep = drafter.model.context.config.lockstep

    def run(self, step: SchedulerOutput, sampled: PendingResult) -> Callable[[], list[list[int]]]:
        """Launch a pass for each draft token. Returns a function that waits for the drafts and reads them."""
        hidden, lengths = self._first_pass(step, sampled)
        rows = [request.row for request in step.drafting]
        peers = self._peers(step)
        # Under expert parallelism, a replica with shorter drafts still serves the others' passes.
        num_passes = max(size.draft_length for size in peers or [step.size])
        for index in range(num_passes):
            requests = []
            if index < step.draft_length:
                for row, length in zip(rows, lengths, strict=True):
                    requests.append(ScheduledRequest(row, length + index - 1, 1, samples=True))
            sizes = [StepSize(size.num_drafting if index < size.draft_length else 0) for size in peers]
            last_tokens = SchedulerOutput(requests, across_dp=sizes or None)
            if index > 0:
                hidden = self._next_pass(last_tokens, hidden.tensor)
            self.drafter.sampler.sample(last_tokens, hidden)
        return lambda: self._read(rows, lengths, step.draft_length)

    def _peers(self, step: SchedulerOutput) -> list[StepSize]:
        """Return the steps of the replicas whose drafters share experts with this one, its own included."""
        return step.across_dp if step.across_dp and self._lockstep else []

    @abstractmethod
    def _first_pass(self, step: SchedulerOutput, sampled: PendingResult) -> tuple[HiddenStates, list[int]]:
        """Bring the drafter's cache up to date with the step.

        Returns, for each of `step.drafting`, the hidden states that its first draft is sampled from, and its length.
        """

    def _next_pass(self, last_tokens: SchedulerOutput, hidden: Tensor) -> HiddenStates:
        """Run the drafter on each request's newest draft token. `hidden` is the output of the pass before."""
        return self.drafter.forward(last_tokens)

    def _read(self, rows: list[int], lengths: list[int], count: int) -> list[list[int]]:
        """The `count` draft tokens that follow each row's own in the token table."""
        first_places = np.array(rows) * self._inputs.row_length + lengths
        places = first_places[:, None] + np.arange(count)
        (index,) = upload(self._inputs.device, as_int64(places))
        return self._inputs.flat_tokens[index].tolist()


class HeadDrafting(Drafting):
    """Drafts with a head, whose input at each position is the target's hidden states and the next token.

    The target's states last for only one step, so the head runs after every step. If no request wants drafts, it
    computes only its keys and values.
    """

    def __init__(self, drafter: GraphedModel, inputs: InputBatch, features: Tensor) -> None:
        super().__init__(drafter, inputs)
        target_hidden = drafter.builder.activations.target_hidden
        assert isinstance(drafter.model, DraftHead) and target_hidden is not None
        self._head = drafter.model
        self._features = features
        self._target_hidden = target_hidden

    def _first_pass(self, step: SchedulerOutput, sampled: PendingResult) -> tuple[HiddenStates, list[int]]:
        tokens = step.num_tokens
        if tokens:
            self._target_hidden[:tokens] = self._head.combine(self._features[:tokens])
        if not step.drafting and not any(size.num_drafting for size in self._peers(step)):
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
    """Drafts with a whole model. That needs only tokens, so it skips decode steps with no drafts and catches up later.

    It does run on every prompt, whose blocks other requests will find in the prefix cache.
    """

    def __init__(self, drafter: GraphedModel, inputs: InputBatch) -> None:
        super().__init__(drafter, inputs)
        config = drafter.model.context.config
        self._token_budget = config.max_num_batched_tokens
        self._window = config.model.shortest_window
        num_rows = inputs.dummy_row + 1
        self._num_computed = [0] * num_rows  # each row's own tokens that are in the drafter's cache
        self._num_cached_drafts = [0] * num_rows  # the drafts that it last cached after those

    def _first_pass(self, step: SchedulerOutput, sampled: PendingResult) -> tuple[HiddenStates, list[int]]:
        admitted = {new.row for new in step.admitted}
        if step.only_decodes and not (step.drafting or step.verifying or admitted):
            return HiddenStates(self._inputs.tokens[:0]), []
        lengths = _lengths_after(step, sampled.kept_positions())
        # Tokens further back than this stay missing from its cache, which can only make the drafts worse.
        max_catch_up = self._token_budget // len(step.requests)
        if self._window:
            max_catch_up = min(max_catch_up, self._window - 1)
        requests = []
        for request, length in zip(step.requests, lengths, strict=True):
            row = request.row
            num_computed = request.start if row in admitted else self._num_computed[row]
            if request.drafts:  # of which the accepted ones are cached as they should be
                num_computed = min(num_computed + self._num_cached_drafts[row], length - 1)
            else:
                num_computed = min(num_computed, request.start)
            is_prefill = request.num_tokens > 1 and not request.drafts
            if request.wants_drafts or is_prefill:
                start = max(num_computed, request.start - max_catch_up)
                end = length if request.wants_drafts else request.end
                requests.append(_catching_up(row, start, end, samples=request.wants_drafts))
                num_computed = end
                self._num_cached_drafts[row] = step.draft_length - 1 if request.wants_drafts else 0
            self._num_computed[row] = num_computed
        catch_up = SchedulerOutput(requests)
        hidden = self.drafter.forward(catch_up).tensor if requests else self._inputs.tokens
        ends = accumulate(1 + request.num_drafts for request in catch_up.sampled)
        last_rows = [end - 1 for end in ends]
        return self.drafter.select(hidden, last_rows), _of_drafting(step, lengths)


def _catching_up(row: int, start: int, end: int, samples: bool) -> ScheduledRequest:
    """Return a draft model's request for the tokens that its cache lacks."""
    request = ScheduledRequest(row, start, end - start, samples)
    if samples and request.num_tokens == 2:  # as after drafts that were all accepted
        request.drafts = [ON_DEVICE]  # so that both go the decode way, in a graph
    return request
