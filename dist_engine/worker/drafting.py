"""Runs the drafter after a step: it keeps the drafter's cache up to date, and writes drafts into the token table.

A draft is sampled as the target will sample that position, with the same settings and the same noise. The passes are
only launched here, so the device is still busy with them while the host finishes the step and launches the next.
"""

from collections.abc import Callable
from itertools import accumulate

import numpy as np
from msgspec import structs
from torch import Tensor

from dist_engine.kernels.buffers import as_int64, upload
from dist_engine.models.drafter import DraftHead
from dist_engine.protocol import ON_DEVICE, SchedulerOutput
from dist_engine.worker.graphed_model import GraphedModel
from dist_engine.worker.input_batch import InputBatch
from dist_engine.worker.sampler import HiddenStates, PendingResult


def _known_lengths(step: SchedulerOutput, kept: list[range]) -> dict[int, int]:
    """For each request that sampled, by its index: its tokens, with the accepted drafts and the new one."""
    return {
        index: step.starts[index] + step.counts[index] - len(step.drafts.get(index, ())) + len(positions)
        for index, positions in zip(step.sampled, kept, strict=True)
    }


def _one_token_each(rows: list[int], positions: list[int]) -> SchedulerOutput:
    return SchedulerOutput(rows=rows, starts=positions, counts=[1] * len(rows), sampled=list(range(len(rows))))


class Drafting:
    """What a draft head and a draft model have in common: the passes after the first."""

    def __init__(self, drafter: GraphedModel, inputs: InputBatch) -> None:
        self.drafter, self._inputs = drafter, inputs
        self._lockstep = drafter.model.context.config.lockstep

    def run(self, step: SchedulerOutput, sampled: PendingResult) -> Callable[[], list[list[int]]]:
        """Returns a function that waits for the drafts and reads them."""
        hidden, lengths = self._first_pass(step, sampled)
        rows = [step.rows[step.sampled[place]] for place in step.drafting]
        everyones = step.drafting_across_dp if self._lockstep else None
        for nth in range(max(length for _, length in everyones or [(0, step.draft_length)])):
            # Under expert parallelism, a replica with shorter drafts still serves the others' passes.
            own = rows if nth < step.draft_length else []
            last_tokens = _one_token_each(own, [length + nth - 1 for length in lengths[: len(own)]])
            if nth:
                across = [count * (nth < length) for count, length in everyones] if everyones else None
                hidden = self._next_pass(structs.replace(last_tokens, tokens_across_dp=across), hidden.tensor)
            self.drafter.sampler.sample(last_tokens, hidden)
        return lambda: self._read(rows, lengths, step.draft_length)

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
        tokens, others = sum(step.counts), step.drafting_across_dp if self._lockstep else None
        if tokens:
            self._target_hidden[:tokens] = self._head.combine(self._features[:tokens])
        if not (step.drafting or any(count for count, _ in others or ())):
            if tokens:
                self._head.forward(self.drafter.builder.for_cache_only(step))
            return HiddenStates(self._target_hidden[:0]), []
        # Rejected drafts go through it too, so that it is running while the host waits to learn which those are.
        hidden = self.drafter.forward(structs.replace(step, scored=[])).tensor
        kept = sampled.kept_positions()
        lengths = _known_lengths(step, kept)
        last = self.drafter.select(hidden, [kept[place][-1] for place in step.drafting])
        return last, [lengths[step.sampled[place]] for place in step.drafting]

    def _next_pass(self, last_tokens: SchedulerOutput, hidden: Tensor) -> HiddenStates:
        count = len(last_tokens.rows)
        self._target_hidden[:count] = hidden[:count]
        return self.drafter.forward(structs.replace(last_tokens, starts=[start - 1 for start in last_tokens.starts]))


class ModelDrafting(Drafting):
    """A draft model needs only tokens. So it sits out the decode steps with no drafting, and catches up later.

    It does take every prompt, whose blocks other requests will find in the prefix cache.
    """

    def __init__(self, drafter: GraphedModel, inputs: InputBatch) -> None:
        super().__init__(drafter, inputs)
        config = drafter.model.context.config
        self._budget, self._window = config.max_num_batched_tokens, config.model.shortest_window
        # For each row: its known tokens in the drafter's cache, and the drafts that it last cached after them.
        self._computed, self._drafted = [0] * (inputs.spare + 1), [0] * (inputs.spare + 1)

    def _first_pass(self, step: SchedulerOutput, sampled: PendingResult) -> tuple[HiddenStates, list[int]]:
        admitted = {new.row for new in step.admitted}
        if not (step.drafting or step.drafts or admitted) and step.only_decodes:
            return HiddenStates(self._inputs.tokens[:0]), []
        lengths, drafting = _known_lengths(step, sampled.kept_positions()), [step.sampled[n] for n in step.drafting]
        # What lies further back than this stays missing from its cache, which can only make the drafts worse.
        reach = min(self._budget // len(step.rows), (self._window or self._budget + 1) - 1)
        catch_up, wanted = SchedulerOutput(), set(drafting)
        for index, (row, start, count) in enumerate(zip(step.rows, step.starts, step.counts, strict=True)):
            computed = start if row in admitted else self._computed[row]
            if index in step.drafts:  # of which the accepted ones are cached as they should be
                computed = min(computed + self._drafted[row], lengths[index] - 1)
            else:
                computed = min(computed, start)
            self._computed[row] = computed
            if index in wanted or (count > 1 and index not in step.drafts):
                first, end = max(computed, start - reach), lengths[index] if index in wanted else start + count
                self._add(catch_up, row, first, end, samples=index in wanted)
                self._computed[row], self._drafted[row] = end, (step.draft_length - 1) * (index in wanted)
        hidden = self.drafter.forward(catch_up).tensor if catch_up.rows else self._inputs.tokens
        ends = accumulate(1 + len(catch_up.drafts.get(index, ())) for index in catch_up.sampled)
        return self.drafter.select(hidden, [end - 1 for end in ends]), [lengths[index] for index in drafting]

    def _add(self, step: SchedulerOutput, row: int, first: int, end: int, samples: bool) -> None:
        if samples:
            if end - first == 2:  # as after drafts that were all accepted: these go the decode way, in a graph
                step.drafts[len(step.rows)] = [ON_DEVICE]
            step.sampled.append(len(step.rows))
        step.rows.append(row)
        step.starts.append(first)
        step.counts.append(end - first)
