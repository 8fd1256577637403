"""Builds a step's forward batch."""

from collections.abc import Hashable
from dataclasses import replace
from itertools import accumulate, chain
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from dist_engine.attention.contract import AttentionBackend, KVCache, TokensAcrossDP, unroll
from dist_engine.attention.metadata import AttentionMetadata, GroupAttention, MetadataBuilder, Spans
from dist_engine.attention.shapes import RankShapes
from dist_engine.attention.state import LocalStates, RecurrentStates, StateMetadata
from dist_engine.buffers import Buffers, as_int64
from dist_engine.kernels.delta_net import StateCache
from dist_engine.layers.forward_batch import ForwardBatch, GroupBatch
from dist_engine.models.base import Model
from dist_engine.parallel.cache_layout import groups_of
from dist_engine.parallel.layout import TokenLayout
from dist_engine.step import SchedulerOutput
from dist_engine.worker.activations import Activations
from dist_engine.worker.input_batch import InputBatch

KeptPlans = dict[Hashable, Any]
# Graphs pad a step, even past a smaller token budget. Larger steps gain nothing from graphs: the GPU idles for under
# 1% of an eager step of thousands of tokens.
_LARGEST_GRAPH = 512


class StepMetadata(NamedTuple):
    groups: dict[int, AttentionMetadata]
    states: StateMetadata | None


def logits_rows(step: SchedulerOutput) -> np.ndarray | None:
    """The step's tokens that need logits: those that are sampled from, then those of scored prompts. None is all."""
    if len(step.sampled) + step.num_drafts == step.num_tokens:
        return None
    ends = list(zip(step.requests, accumulate(step.counts), strict=True))
    sampled = [range(end - request.num_drafts - 1, end) for request, end in ends if request.samples]
    scored = [range(end - request.num_tokens, end) for request, end in ends if request.scores_prompt]
    return np.fromiter(chain(*sampled, *scored), dtype=np.int64)


class _NoQueries:
    def attend(self, q: Tensor, cache: KVCache, learned: Any = None, *_: Tensor) -> Tensor:
        return q[..., : cache.values.shape[-1]]


class BatchBuilder:
    """For one model's layers on this rank. `attention` is that of each cache group."""

    def __init__(
        self, model: Model, backend: AttentionBackend, inputs: InputBatch, attention: list[GroupAttention]
    ) -> None:
        context, config, self._backend, self._inputs = model.context, model.context.config, backend, inputs
        self._config, self._layout, self._dcp_rank = config, TokenLayout.of(config), context.rank.dcp_rank
        self._transient, self._block_tables = Buffers(inputs.device), inputs.block_tables.unbind()
        self.activations = Activations(model, max(config.max_num_batched_tokens, _LARGEST_GRAPH), inputs.device)
        self._token_offset, self._has_one_layer = int(model.reads_hidden), len(context.layers) == 1
        attending = [index for index in context.layers if not config.model.layers[index].delta_net]
        self.has_states, last = len(attending) < len(context.layers), context.layers[-1]
        # The last layer's group, if only the tokens that are sampled from need that layer's output.
        needed_by_others = not context.has_last_layer or context.layers.stop in config.model.feature_layers
        self._last_group = context.cache_group(last) if last in attending and not needed_by_others else None
        shapes = RankShapes.of_each_cache_group(config, context.rank)
        self.shapes = {group: shapes[group] for group in groups_of(config.model, context.layers)}
        self.caches: dict[int, KVCache] = {}
        self.state_caches: dict[int, StateCache] = {}
        self._attention = {group: attention[group] for group in self.shapes}

    def for_eager(self, step: SchedulerOutput) -> ForwardBatch:
        """An idle replica under expert parallelism computes one token that means nothing."""
        spans, rows = self._spans(step, 1 - len(step.rows)), logits_rows(step)
        batch = self._batch(step, spans, self._transient, self.metadata(step, spans))
        if rows is None:
            return batch
        if step.scored or step.verifying or batch.real_across_dp is not None or self._last_group is None:
            return replace(batch, logits_rows=self._transient.upload("logits rows", rows)[0])
        # Of all but each request's last token, the last layer needs only the keys and values.
        samples = [request.samples for request in step.requests]
        last, sampled = self._transient.upload("last", spans.counts.cumsum() - 1, np.flatnonzero(samples))
        groups, group = dict(batch.groups), self._last_group
        attention = self._metadata(
            group, step, replace(spans, counts=np.ones_like(spans.counts)), self._transient, None
        )
        groups[group] = GroupBatch(groups[group].slots, attention)
        return replace(batch, last_layer=replace(batch, groups=groups, query_rows=last), logits_rows=sampled)

    def for_cache_only(self, step: SchedulerOutput) -> ForwardBatch:
        """For a draft head, whose last layer then writes its keys and values and computes nothing more."""
        spans, no_queries = self._spans(step, 0), StepMetadata(dict.fromkeys(self._attention, _NoQueries()), None)
        last = self._batch(step, spans, self._transient, no_queries)
        last = replace(last, query_rows=last.positions[:0], real_across_dp=None)
        if self._has_one_layer:
            return last
        return replace(self._batch(step, spans, self._transient, self.metadata(step, spans)), last_layer=last)

    def for_decode_graph(self, step: SchedulerOutput, size: int, buffers: Buffers, plans: KeptPlans) -> ForwardBatch:
        """Padded to `size` tokens. Building it again refreshes `buffers` and `plans` in place."""
        spans = self._spans(step, size - step.num_tokens)
        return self._batch(step, spans, buffers, self._step_metadata(step, spans, buffers, plans))

    def for_piecewise_graph(
        self, step: SchedulerOutput, size: int, buffers: Buffers, metadata: StepMetadata
    ) -> ForwardBatch:
        """Padded to `size` tokens."""
        return self._batch(step, self._spans(step, size - step.num_tokens), buffers, metadata)

    def metadata(self, step: SchedulerOutput, spans: Spans | None = None) -> StepMetadata:
        """For use outside any graph."""
        return self._step_metadata(step, self._spans(step, 0) if spans is None else spans, self._transient, None)

    def _step_metadata(
        self, step: SchedulerOutput, spans: Spans, buffers: Buffers, plans: KeptPlans | None
    ) -> StepMetadata:
        tokens = self._split_verifications(step, spans) if step.verifying else spans
        groups = {group: self._metadata(group, step, tokens, buffers, plans) for group in self._attention}
        if not self.has_states:
            return StepMetadata(groups, None)
        verifying = self._verifying(step, spans) if step.verifying else None
        states = RecurrentStates if self._config.deterministic else LocalStates
        return StepMetadata(groups, states.of(spans.counts, self._inputs.states[spans.rows], buffers, verifying))

    def _spans(self, step: SchedulerOutput, padding: int) -> Spans:
        counts, rows = np.array(step.counts + [1] * padding), np.array(step.rows + [self._inputs.dummy_row] * padding)
        return Spans(rows, counts, np.array(step.starts + [0] * padding) + counts)

    def _verifying(self, step: SchedulerOutput, spans: Spans) -> np.ndarray:
        verifying = np.zeros(len(spans), dtype=bool)
        verifying[: len(step.requests)] = [request.drafts is not None for request in step.requests]
        return verifying

    def _split_verifications(self, step: SchedulerOutput, spans: Spans) -> Spans:
        """Each draft attends as a decode of its own, so verification needs no other kernel, graph or collective."""
        verifying = self._verifying(step, spans)
        owners, nth = unroll(np.where(verifying, spans.counts, 1))
        counts, lengths, split = spans.counts[owners], spans.lengths[owners], verifying[owners]
        return Spans(
            spans.rows[owners], np.where(split, 1, counts), np.where(split, lengths - counts + nth + 1, lengths)
        )

    def _metadata(
        self, group: int, step: SchedulerOutput, spans: Spans, buffers: Buffers, plans: KeptPlans | None
    ) -> AttentionMetadata:
        across_dp = None
        if self._config.dp > 1:
            across_dp = TokensAcrossDP(tuple(size.num_tokens for size in step.across_dp or [step.size]))
        builder = MetadataBuilder(self._backend, group, self._block_tables[group], buffers, across_dp, plans)
        return self._attention[group].metadata(spans, builder)

    def _batch(self, step: SchedulerOutput, spans: Spans, buffers: Buffers, metadata: StepMetadata) -> ForwardBatch:
        inputs, rows, positions = self._inputs, spans.rows, spans.lengths - spans.counts
        if spans.counts.sum() > len(rows):
            owners, nth = unroll(spans.counts)
            rows, positions = rows[owners], positions[owners] + nth
        token_index, rope_rows, *slots = buffers.upload(
            "tokens",
            as_int64(rows * inputs.row_length + positions + self._token_offset),
            positions + inputs.settings["rope_offset"][rows],
            *self._slots(rows, positions),
        )
        buffered, tokens = self.activations, len(rows)
        return ForwardBatch(
            token_table=inputs.flat_tokens,
            token_index=token_index,
            positions=rope_rows,
            caches=self.caches,
            groups={group: GroupBatch(slots[group], attention) for group, attention in metadata.groups.items()},
            state_caches=self.state_caches,
            states=metadata.states,
            real_across_dp=self._real_across_dp(step, tokens, buffers),
            received={name: x[:tokens] for name, x in buffered.received.items()},
            passed_on={name: x[:tokens] for name, x in buffered.passed_on.items()},
            target_hidden=None if buffered.target_hidden is None else buffered.target_hidden[:tokens],
        )

    def _slots(self, rows: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """[groups, tokens]."""
        layout = self._layout
        column, offset = np.divmod(layout.local_index(positions), layout.block_size)
        slots = self._inputs.host_block_tables[:, rows, column] * layout.block_size + offset
        return np.where((layout.owner(positions) == self._dcp_rank) & (rows != self._inputs.dummy_row), slots, -1)

    def _real_across_dp(self, step: SchedulerOutput, padded_tokens: int, buffers: Buffers) -> Tensor | None:
        if step.across_dp is None or not self._config.lockstep:  # as a draft model never is
            return None
        counts = np.array([size.num_tokens for size in step.across_dp])
        return buffers.upload("real across DP", np.arange(max(counts.max(), padded_tokens)) < counts[:, None])[0]
