"""Builds a step's forward batch."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dist_engine.attention.contract import AttentionBackend, KVCache, TokensAcrossDP, unroll
from dist_engine.attention.dcp import ShardedAttention, scratch_shape
from dist_engine.attention.metadata import AttentionMetadata, LocalAttention, MetadataBuilder, Spans
from dist_engine.attention.shapes import RankShapes
from dist_engine.attention.state import LocalStates, StateMetadata
from dist_engine.kernels.buffers import Buffers
from dist_engine.kernels.delta_net import StateCache
from dist_engine.layers.context import BuildContext
from dist_engine.layers.forward_batch import ForwardBatch, GroupBatch
from dist_engine.parallel.cache_layout import state_group
from dist_engine.parallel.layout import TokenLayout
from dist_engine.protocol import SchedulerOutput
from dist_engine.worker.input_batch import InputBatch

KeptPlans = dict[Hashable, Any]


class StepMetadata(NamedTuple):
    groups: list[AttentionMetadata]
    states: StateMetadata | None


def logits_rows(step: SchedulerOutput) -> np.ndarray | None:
    """The step's tokens that need logits: those that are sampled from, then those of scored prompts. None is all."""
    if len(step.sampled) == sum(step.counts):
        return None
    ends, counts = np.cumsum(step.counts), [1 + len(step.drafts.get(index, ())) for index in step.sampled]
    counts += [step.counts[index] for index in step.scored]
    owners, nth = unroll(np.array(counts, dtype=np.int64))
    return (ends[step.sampled + step.scored] - np.array(counts, dtype=np.int64))[owners] + nth


class BatchBuilder:
    def __init__(self, context: BuildContext, backend: AttentionBackend, inputs: InputBatch) -> None:
        config, self._backend, self._inputs = context.config, backend, inputs
        self._config, self._layout, self._dcp_rank = config, TokenLayout.of(config), context.rank.dcp_rank
        self._transient, self._has_states = Buffers(inputs.device), state_group(config.model) is not None
        last = config.model.num_layers - 1
        self._last_group = None if config.model.layers[last].delta_net else context.cache_group(last)
        self._block_tables = inputs.block_tables.unbind()
        self.shapes = RankShapes.of_each_cache_group(config, context.rank)
        self.caches: dict[int, KVCache] = {}
        self.state_caches: dict[int, StateCache] = {}
        self._attention: list[LocalAttention | ShardedAttention] = list(map(LocalAttention, self.shapes))
        if config.dcp > 1:
            size = scratch_shape(self.shapes, self._layout, config.max_model_len)
            scratch = torch.empty(size, dtype=torch.uint8, device=inputs.device)  # before the cache is sized
            self._attention = [
                ShardedAttention(shapes, self._layout, context.groups.dcp, config.max_model_len, scratch)
                for shapes in self.shapes
            ]

    def for_eager(self, step: SchedulerOutput) -> ForwardBatch:
        """An idle replica under expert parallelism computes one token that means nothing."""
        spans, rows = self._spans(step, 1 - len(step.rows)), logits_rows(step)
        batch = self._batch(step, spans, self._transient, self.metadata(step, spans))
        if rows is None:
            return batch
        if step.scored or step.drafts or batch.real_across_dp is not None or self._last_group is None:
            return replace(batch, logits_rows=self._transient.upload("logits rows", rows)[0])
        # Of all but each request's last token, the last layer needs only the keys and values.
        last, sampled = self._transient.upload("last", spans.counts.cumsum() - 1, np.array(step.sampled, dtype=int))
        groups, group = list(batch.groups), self._last_group
        attention = self._metadata(
            group, step, replace(spans, counts=np.ones_like(spans.counts)), self._transient, None
        )
        groups[group] = GroupBatch(groups[group].slots, attention)
        return replace(batch, last_layer=replace(batch, groups=groups, query_rows=last), logits_rows=sampled)

    def for_decode_graph(self, step: SchedulerOutput, size: int, buffers: Buffers, plans: KeptPlans) -> ForwardBatch:
        """Padded to `size` requests. Building it again refreshes `buffers` and `plans` in place."""
        spans = self._spans(step, size - len(step.rows))
        return self._batch(step, spans, buffers, self._step_metadata(step, spans, buffers, plans))

    def for_piecewise_graph(
        self, step: SchedulerOutput, size: int, buffers: Buffers, metadata: StepMetadata
    ) -> ForwardBatch:
        """Padded to `size` tokens."""
        return self._batch(step, self._spans(step, size - sum(step.counts)), buffers, metadata)

    def metadata(self, step: SchedulerOutput, spans: Spans | None = None) -> StepMetadata:
        """For use outside any graph."""
        return self._step_metadata(step, self._spans(step, 0) if spans is None else spans, self._transient, None)

    def _step_metadata(
        self, step: SchedulerOutput, spans: Spans, buffers: Buffers, plans: KeptPlans | None
    ) -> StepMetadata:
        groups = [self._metadata(group, step, spans, buffers, plans) for group in range(len(self._attention))]
        states = LocalStates.of(spans.counts, self._inputs.states[spans.rows], buffers) if self._has_states else None
        return StepMetadata(groups, states)

    def _spans(self, step: SchedulerOutput, padding: int) -> Spans:
        counts, rows = np.array(step.counts + [1] * padding), np.array(step.rows + [self._inputs.spare] * padding)
        return Spans(rows, counts, np.array(step.starts + [0] * padding) + counts)

    def _metadata(
        self, group: int, step: SchedulerOutput, spans: Spans, buffers: Buffers, plans: KeptPlans | None
    ) -> AttentionMetadata:
        across_dp = TokensAcrossDP(tuple(step.tokens_across_dp or [sum(step.counts)])) if self._config.dp > 1 else None
        builder = MetadataBuilder(self._backend, group, self._block_tables[group], buffers, across_dp, plans)
        return self._attention[group].metadata(spans, builder)

    def _batch(self, step: SchedulerOutput, spans: Spans, buffers: Buffers, metadata: StepMetadata) -> ForwardBatch:
        inputs, rows, positions = self._inputs, spans.rows, spans.lengths - spans.counts
        if spans.counts.sum() > len(rows):
            owners, nth = unroll(spans.counts)
            rows, positions = rows[owners], positions[owners] + nth
        token_index, rope_rows, *slots = buffers.upload(
            "tokens",
            rows * inputs.row_length + positions,
            positions + inputs.settings["rope_offset"][rows],
            *self._slots(rows, positions),
        )
        return ForwardBatch(
            token_table=inputs.flat_tokens,
            token_index=token_index,
            positions=rope_rows,
            caches=self.caches,
            groups=list(map(GroupBatch, slots, metadata.groups)),
            state_caches=self.state_caches,
            states=metadata.states,
            real_across_dp=self._real_across_dp(step, len(rows), buffers),
        )

    def _slots(self, rows: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """[groups, tokens]."""
        layout = self._layout
        column, offset = np.divmod(layout.local_index(positions), layout.block_size)
        slots = self._inputs.host_block_tables[:, rows, column] * layout.block_size + offset
        return np.where((layout.owner(positions) == self._dcp_rank) & (rows != self._inputs.spare), slots, -1)

    def _real_across_dp(self, step: SchedulerOutput, padded_tokens: int, buffers: Buffers) -> Tensor | None:
        if step.tokens_across_dp is None:
            return None
        counts = np.array(step.tokens_across_dp)
        return buffers.upload("real across DP", np.arange(max(counts.max(), padded_tokens)) < counts[:, None])[0]
