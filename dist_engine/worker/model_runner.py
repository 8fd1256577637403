"""Runs a step on one rank: its stage's layers, and in the last stage the sampler and the drafter."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from msgspec import structs

from dist_engine.attention.cache import CacheMemory
from dist_engine.attention.contract import AttentionBackend
from dist_engine.attention.groups import group_attention
from dist_engine.attention.state import DraftRollback
from dist_engine.models.base import FEATURES, Model
from dist_engine.parallel.cache_layout import NULL_BLOCK, CacheLayout
from dist_engine.protocol import ON_DEVICE, Prompt, Sampling
from dist_engine.step import (
    Admission,
    CacheOperation,
    Masks,
    MoveState,
    ScheduledRequest,
    SchedulerOutput,
    SetBlocks,
    StepResult,
)
from dist_engine.worker import cuda_graphs
from dist_engine.worker.batch_builder import BatchBuilder
from dist_engine.worker.drafting import Drafting, HeadDrafting, ModelDrafting
from dist_engine.worker.graphed_model import GraphedModel
from dist_engine.worker.input_batch import InputBatch
from dist_engine.worker.sampler import HiddenStates, PendingResult


class PendingStep(NamedTuple):
    sampled: PendingResult
    read_drafts: Callable[[], list[list[int]]] | None = None  # None leaves them on the device

    def wait(self) -> StepResult:
        result, step = self.sampled.wait(), self.sampled.step
        if step.drafting:
            unread = [[ON_DEVICE] * step.draft_length] * len(step.drafting)
            result.drafts = self.read_drafts() if self.read_drafts else unread
        return result


class ModelRunner:
    """On a GPU, `forward` and `sample` return before their work has run."""

    def __init__(self, model: Model, drafter: Model | None, backend: AttentionBackend, device: torch.device) -> None:
        self.model, context, self._device = model, model.context, device
        config = self._config = context.config
        self.memory = CacheMemory(config, context.rank)
        inputs = self.inputs = InputBatch(config, self.memory, device)
        groups = group_attention(config, context.rank, context.groups, backend, device)
        self.target = GraphedModel(model, BatchBuilder(model, backend, inputs, groups), inputs, context.rank.is_leader)
        self._activations, self.models = self.target.builder.activations, [self.target]
        self._drafting: Drafting | None = None
        if drafter:
            self.models.append(
                own := GraphedModel(drafter, BatchBuilder(drafter, backend, inputs, groups), inputs, False)
            )
            if drafter.reads_hidden:
                self._drafting = HeadDrafting(own, inputs, self._activations.passed_on[FEATURES])
            else:
                self._drafting = ModelDrafting(own, inputs)

    @property
    def num_decode_graphs(self) -> int:
        return len(self.target.decode.sizes) if self.target.decode else 0

    def forward(self, step: SchedulerOutput, alone: bool = False) -> HiddenStates:
        """`alone` leaves the other pipeline stages out."""
        self.inputs.update(step)
        tokens = 0 if alone or self._config.pp == 1 else step.num_tokens
        if tokens:
            self._activations.receive(tokens)
        hidden = self.target.forward(step)
        if tokens and not self.model.context.has_last_layer:
            self._activations.send(tokens)
        return hidden

    def sample(self, step: SchedulerOutput, hidden: HiddenStates, masks: Masks | None = None) -> PendingStep:
        sampled = self.target.sampler.sample(step, hidden, masks)
        if self._drafting is None:
            return PendingStep(sampled)
        read_drafts = self._drafting.run(step, sampled)
        # A grammar's masks follow the drafts, and the first pipeline stage must be told them.
        return PendingStep(sampled, read_drafts if step.masked or self._config.pp > 1 else None)

    def allocate_cache(self, slabs: int) -> None:
        caches, states = self.memory.allocate(slabs, self._device)
        for each in self.models:
            each.builder.caches, each.builder.state_caches = caches, states
        self.inputs.rollback = DraftRollback(states) if states and self._config.speculation else None

    def dummy_step(self, counts: list[int], sampling: Sampling, starts: list[int] | None = None) -> SchedulerOutput:
        """Return a step with so many tokens for each request. All are on the spare row, so it changes no real one."""
        spare = self.inputs.dummy_row
        requests = [
            ScheduledRequest(spare, start, count, samples=True)
            for start, count in zip(starts or [0] * len(counts), counts, strict=True)
        ]
        return self.on_all_replicas(
            SchedulerOutput(requests, [Admission(spare, Prompt.of([0]).tokens, 1, sampling, long_rope=False)])
        )

    def on_all_replicas(self, step: SchedulerOutput) -> SchedulerOutput:
        """Return the step as it is when every replica runs its like."""
        return structs.replace(step, across_dp=[step.size] * self._config.dp) if self._config.lockstep else step

    def dummy_decodes_of_many_tokens(self, count: int) -> SchedulerOutput:
        """Return decodes of different tokens. Those of one token would all go to the same experts."""
        tokens = self._spread_tokens(min(64, self._config.max_model_len))
        step = self.dummy_step([1] * count, Sampling(), [index % max(len(tokens) - 1, 1) for index in range(count)])
        admission = Admission(self.inputs.dummy_row, Prompt.of(tokens).tokens, len(tokens), Sampling(), long_rope=False)
        return structs.replace(step, admitted=[admission])

    def _spread_tokens(self, count: int) -> list[int]:
        return np.linspace(0, self._config.model.vocab_size - 1, count + 2, dtype=int)[1:-1].tolist()

    def capture_graphs(self, announce: Callable[[str], Callable[[float], None]]) -> None:
        """Capture every graph and prove it, so that none first runs on a user's request."""
        tp, length = self.model.context.groups.tp, self._cache_a_prompt()
        dummy = partial(self._dummy_decodes, length)
        # One model after the other, since proving a sampler changes the spare row's tokens.
        for each in self.models:
            # Under expert parallelism, the replicas would have to agree on the size of a piecewise graph.
            piecewise = each is self.target and not self._config.lockstep
            replays = each.capture(dummy, announce("capturing CUDA graphs"), piecewise, self.memory.state_spec)
            announce("checking CUDA graphs")
            for replay in replays:
                cuda_graphs.prove(replay, tp)
        self.inputs.update(self.dummy_step([1], Sampling()))  # which takes the prompt's blocks from the spare row
        self.memory.zero_slabs(1 + np.arange(len(CacheLayout.of(self._config).blocks_per_slab)))

    def _cache_a_prompt(self) -> int:
        """Compute up to a block of tokens in each group's own slab, for the spare row to read. Returns how many."""
        layout = CacheLayout.of(self._config)
        spare = self.inputs.dummy_row
        rows = (0, spare)
        length = min(layout.tokens.span, self._config.max_model_len, self._config.max_num_batched_tokens)
        tokens = self._spread_tokens(length)
        blocks = [(1 + group) * per_slab for group, per_slab in enumerate(layout.blocks_per_slab)]
        operations: list[CacheOperation] = [
            SetBlocks(group, row, 0, [blocks[group]]) for group in range(len(layout.windows)) for row in rows
        ]
        if layout.has_states:
            operations += [MoveState(0, NULL_BLOCK, blocks[-1]), MoveState(spare, blocks[-1], NULL_BLOCK)]
        step = SchedulerOutput(
            requests=[ScheduledRequest(row=0, start=0, num_tokens=length, samples=True)],
            admitted=[Admission(row, Prompt.of(tokens).tokens, length, Sampling(), long_rope=False) for row in rows],
            operations=operations,
        )
        self.forward(self.on_all_replicas(step), alone=True)
        return length

    def _dummy_decodes(self, length: int, count: int, varied: bool) -> SchedulerOutput:
        starts = [length - 1 - index % length for index in range(count)] if varied else None
        return self.dummy_step([1] * count, Sampling(), starts)
