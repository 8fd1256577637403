"""Runs a step on one rank: its stage's layers, and in the last stage the sampler and the drafter."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from dist_engine.attention.contract import AttentionBackend
from dist_engine.attention.planners import build_planners
from dist_engine.models.base import FEATURES, Model
from dist_engine.parallel.virtual_memory import Region
from dist_engine.protocol import ON_DEVICE
from dist_engine.step import Masks, SchedulerOutput, StepResult
from dist_engine.worker.adapter_cache import AdapterCache
from dist_engine.worker.batch_builder import BatchBuilder
from dist_engine.worker.cache_memory import CacheMemory
from dist_engine.worker.drafting import Drafting, HeadDrafting, ModelDrafting
from dist_engine.worker.graphed_model import GraphedModel
from dist_engine.worker.input_batch import InputBatch
from dist_engine.worker.sampler import HiddenStates, PendingResult
from dist_engine.worker.store_copies import StoreCopier


class PendingStep(NamedTuple):
    """A step whose work has been launched."""

    sampled: PendingResult
    read_drafts: Callable[[], list[list[int]]] | None = None  # None leaves them on the device

    def wait(self) -> StepResult:
        result = self.sampled.wait()
        step = self.sampled.step
        if step.drafting:
            unread = [[ON_DEVICE] * step.draft_length] * len(step.drafting)
            result.drafts = self.read_drafts() if self.read_drafts else unread
        return result


class ModelRunner:
    """On a GPU, `forward` and `sample` return before their work has run."""

    def __init__(self, model: Model, drafter: Model | None, backend: AttentionBackend, device: torch.device) -> None:
        context = model.context
        self.model = model
        self._config = context.config
        self._device = device
        self.memory = CacheMemory(context.config, context.rank)
        self.inputs = InputBatch(context.config, self.memory, device)
        planners = build_planners(context.config, context.rank, context.groups, backend, device)

        def graphed(model: Model, reports: bool) -> GraphedModel:
            return GraphedModel(model, BatchBuilder(model, backend, self.inputs, planners), self.inputs, reports)

        self.target = graphed(model, reports=context.rank.is_leader)
        self.models = [self.target]
        self._activations = self.target.builder.activations
        self.adapters = AdapterCache(context.lora) if context.lora else None
        self.copier: StoreCopier | None = None
        self._drafting: Drafting | None = None
        if drafter:
            graphed_drafter = graphed(drafter, reports=False)
            self.models.append(graphed_drafter)
            if drafter.reads_hidden:
                self._drafting = HeadDrafting(graphed_drafter, self.inputs, self._activations.passed_on[FEATURES])
            else:
                self._drafting = ModelDrafting(graphed_drafter, self.inputs)

    @property
    def num_decode_graphs(self) -> int:
        return len(self.target.decode.sizes) if self.target.decode else 0

    def allocate_cache(self, slabs: int, region: Region | None = None) -> None:
        caches = self.memory.allocate(slabs, self._device, region)
        for model in self.models:
            model.builder.caches = caches

    def prepare(self, step: SchedulerOutput) -> None:
        """Admit the step's requests, apply its operations, and start its copies."""
        self.inputs.update(step)
        if step.adapters:
            assert self.adapters
            self.adapters.apply(step.adapters)
        if step.copies:
            assert self.copier
            self.copier.start(step.copies)

    def forward(self, step: SchedulerOutput, alone: bool = False) -> HiddenStates:
        """Prepare the step, and run this stage's layers. `alone` leaves the other stages out."""
        self.prepare(step)
        crosses_stages = self._config.pp > 1 and step.num_tokens > 0 and not alone
        if crosses_stages:
            self._activations.receive(step.num_tokens)
        hidden = self.target.forward(step)
        if crosses_stages and not self.model.context.has_last_layer:
            self._activations.send(step.num_tokens)
        return hidden

    def sample(self, step: SchedulerOutput, hidden: HiddenStates, masks: Masks | None = None) -> PendingStep:
        routing_log = self.model.context.routing_log
        routed_experts = routing_log.to_host(step.num_tokens) if routing_log else None  # before the sampler's event
        sampled = self.target.sampler.sample(step, hidden, masks)
        sampled.routed_experts = routed_experts
        if self._drafting is None:
            return PendingStep(sampled)
        read_drafts = self._drafting.run(step, sampled)
        # A grammar's masks follow the drafts, and the first pipeline stage must be told them.
        return PendingStep(sampled, read_drafts if step.masked or self._config.pp > 1 else None)
