"""Builds a step's forward batch."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import accumulate, chain
from typing import Any

import numpy as np
from torch import Tensor

from dist_engine.attention.bidirectional import plan_with_runs
from dist_engine.attention.contract import AttentionBackend, TokensAcrossDP
from dist_engine.attention.dcp import ShardedPlanner
from dist_engine.attention.local import LocalPlanner
from dist_engine.attention.metadata import KeptPlans, MetadataBuilder, Planner, Sequences
from dist_engine.attention.shared_prefixes import PrefixTree
from dist_engine.buffers import Buffers, as_int64
from dist_engine.cache.spec import CacheId
from dist_engine.layers.forward_batch import LARGEST_GRAPH, ExchangeShape, ForwardBatch
from dist_engine.models.base import Model
from dist_engine.parallel.layout import TokenLayout
from dist_engine.step import SchedulerOutput, StepImages
from dist_engine.worker.activations import Activations
from dist_engine.worker.image_encoder import ImageEncoder
from dist_engine.worker.input_batch import InputBatch
from dist_engine.worker.mrope import axis_of_columns
from dist_engine.worker.prefix_sharing import PrefixSharing


def logits_rows(step: SchedulerOutput) -> np.ndarray | None:
    """Return the step's tokens that need logits: those that are sampled from, then scored prompts'. None is all."""
    if len(step.sampled) + step.num_drafts == step.num_tokens:
        return None
    ends = list(zip(step.requests, accumulate(step.counts), strict=True))
    sampled = [range(end - request.num_drafts - 1, end) for request, end in ends if request.samples]
    scored = [range(end - request.num_tokens, end) for request, end in ends if request.scores_prompt]
    return np.fromiter(chain(*sampled, *scored), dtype=np.int64)


class BatchBuilder:
    """For one model's layers on this rank."""

    def __init__(self, model: Model, backend: AttentionBackend, inputs: InputBatch, planners: list[Planner]) -> None:
        """`planners` has that of every cache group."""
        context = model.context
        config = context.config
        self._config = config
        self._backend = backend
        self._inputs = inputs
        self._layout = TokenLayout.of(config)
        self._replicas = context.groups.dp
        self._lora = context.lora
        self._dcp_rank = context.rank.dcp_rank
        self._transient = Buffers(inputs.device)
        self._token_offset = 1 if model.reads_hidden else 0  # a draft head embeds the token after its position
        self._has_one_layer = len(context.layers) == 1
        self.activations = Activations(model, max(config.max_num_batched_tokens, LARGEST_GRAPH), inputs.device)
        self.caches: Mapping[CacheId, Any] = {}
        self.encoder = ImageEncoder(model.tower, context) if model.tower else None
        self._vision = config.vision  # a drafter has none, and takes images' tokens for text

        groups = {group for cache, group in context.group_of_cache.items() if cache.layer in context.layers}
        self.planners = {group: planners[group] for group in sorted(groups)}
        self.sharing = PrefixSharing(config, backend, self.planners, inputs.block_tables)
        self._slot_groups = [group for group, planner in self.planners.items() if planner.writes_slots]
        # The last layer's group, if only the tokens that are sampled from need that layer's output.
        self._last_group: int | None = None
        is_output_passed_on = not context.has_last_layer or context.layers.stop in config.model.feature_layers
        last_groups = context.groups_read_by(context.layers[-1])  # none, if it has no mixer
        needs_all_tokens = is_output_passed_on or config.settings.enable_return_routed_experts
        if last_groups and planners[last_groups[0]].writes_slots and not needs_all_tokens:
            self._last_group = last_groups[0]

    def for_eager(self, step: SchedulerOutput) -> ForwardBatch:
        """An idle replica under expert parallelism computes one token of padding."""
        sequences = self._sequences(step, padding=0 if step.requests else 1)
        batch = self._batch(step, sequences, self._transient, self._eager_metadata(step, sequences))
        if step.images and self._vision:
            batch = self._with_images(batch, step.images, sequences)
        rows = logits_rows(step)
        if rows is None:
            return batch
        if step.scored or step.verifying or step.images or batch.exchange or self._last_group is None:
            return replace(batch, logits_rows=self._transient.upload("logits rows", rows)[0])

        # Of all but each request's last token, the last layer needs only the keys and values.
        samples = [request.samples for request in step.requests]
        last_tokens, sampled = self._transient.upload(
            "last", sequences.query_lens.cumsum() - 1, np.flatnonzero(samples)
        )
        if self._lora:
            self._lora.keep(last_tokens)
        decodes = Sequences(sequences.rows, np.ones_like(sequences.query_lens), sequences.kv_lens)
        last_plan = self._plan(self._last_group, step, decodes, self._transient, self.sharing.of(step).prefixes)
        metadata = batch.metadata | {self._last_group: last_plan}
        last_layer = replace(batch, metadata=metadata, query_rows=last_tokens)
        return replace(batch, last_layer=last_layer, logits_rows=sampled)

    def _with_images(self, batch: ForwardBatch, images: StepImages, sequences: Sequences) -> ForwardBatch:
        assert self._vision
        if self.encoder:
            batch = replace(batch, images=self.encoder.embeddings(images))
        if self._vision.mrope_section:
            tokens = sequences.by_token()
            axes = axis_of_columns(self._vision.mrope_section, self._config.model.layers[-1].rope.dim)
            positions, columns = self._transient.upload(
                "M-RoPE", as_int64(self._inputs.mrope_rows(tokens.rows, tokens.prefix_lens)), axes
            )
            batch = replace(batch, positions_by_column=positions.index_select(1, columns))
        return batch

    def for_cache_only(self, step: SchedulerOutput) -> ForwardBatch:
        """For a draft head, whose last layer then writes its keys and values and computes nothing more."""
        sequences = self._sequences(step)
        metadata = {} if self._has_one_layer else self._eager_metadata(step, sequences)
        batch = self._batch(step, sequences, self._transient, metadata)
        last_layer = replace(batch, query_rows=batch.positions[:0])
        return last_layer if self._has_one_layer else replace(batch, last_layer=last_layer)

    def for_decode_graph(
        self, step: SchedulerOutput, size: int, buffers: Buffers, plans: KeptPlans, shares_keys: bool
    ) -> ForwardBatch:
        """Padded to `size` tokens."""
        sequences = self._sequences(step, padding=size - step.num_tokens)
        metadata = self._graph_metadata(step, sequences, buffers, plans, shares_keys)
        return self._batch(step, sequences, buffers, metadata)

    def refresh_decode_graph(
        self, step: SchedulerOutput, size: int, buffers: Buffers, plans: KeptPlans, shares_keys: bool
    ) -> None:
        """Write a step into the tensors and plans of the batch that `for_decode_graph` made with these arguments."""
        sequences = self._sequences(step, padding=size - step.num_tokens)
        self._graph_metadata(step, sequences, buffers, plans, shares_keys)
        self._upload_tokens(sequences, buffers)
        self._exchange_shape(step, size, buffers)

    def for_piecewise_graph(
        self, step: SchedulerOutput, size: int, buffers: Buffers, graph_breaks: Mapping[int, Callable[..., Tensor]]
    ) -> ForwardBatch:
        """Padded to `size` tokens. Its mixers run between the graphs, with `eager_metadata`."""
        sequences = self._sequences(step, padding=size - step.num_tokens)
        return self._batch(step, sequences, buffers, {}, graph_breaks)

    def eager_metadata(self, step: SchedulerOutput) -> dict[int, Any]:
        """Return each cache group's metadata, for use outside any graph."""
        return self._eager_metadata(step, self._sequences(step))

    def _sequences(self, step: SchedulerOutput, padding: int = 0) -> Sequences:
        """Return the step's requests, and after them so many decodes on the dummy row."""
        rows = np.array(step.rows + [self._inputs.dummy_row] * padding)
        query_lens = np.array(step.counts + [1] * padding)
        kv_lens = np.array(step.starts + [0] * padding) + query_lens
        verifying = None
        if step.verifying:
            verifying = np.array([request.drafts is not None for request in step.requests] + [False] * padding)
        return Sequences(rows, query_lens, kv_lens, verifying)

    def _eager_metadata(self, step: SchedulerOutput, sequences: Sequences) -> dict[int, Any]:
        prefixes = self.sharing.of(step).prefixes
        return {group: self._plan(group, step, sequences, self._transient, prefixes) for group in self.planners}

    def _graph_metadata(
        self, step: SchedulerOutput, sequences: Sequences, buffers: Buffers, plans: KeptPlans, shares_keys: bool
    ) -> dict[int, Any]:
        prefixes = self.sharing.of(step).prefixes if shares_keys else None
        return {group: self._plan(group, step, sequences, buffers, prefixes, plans) for group in self.planners}

    def _plan(
        self,
        group: int,
        step: SchedulerOutput,
        sequences: Sequences,
        buffers: Buffers,
        prefixes: PrefixTree | None,
        plans: KeptPlans | None = None,
    ) -> Any:
        tokens_across_dp = None
        if self._config.dp > 1:
            tokens_across_dp = TokensAcrossDP(tuple(size.num_tokens for size in step.across_dp or [step.size]))
        builder = MetadataBuilder(
            backend=self._backend,
            group=group,
            block_tables=self._inputs.block_tables.on_device[group],
            buffers=buffers,
            tokens_across_dp=tokens_across_dp,
            kept_plans=plans,
            host_block_tables=self._inputs.block_tables.on_host[group],
            prefixes=prefixes,
        )
        planner = self.planners[group]
        if step.images and self._vision and isinstance(planner, LocalPlanner | ShardedPlanner):
            layers = self._vision.bidirectional
            if layers == "all" or (layers == "windowed" and planner.own_layer.window):
                return plan_with_runs(planner, sequences, builder, [part.in_step for part in step.images.slices])
        return planner.plan(sequences, builder)

    def _batch(
        self,
        step: SchedulerOutput,
        sequences: Sequences,
        buffers: Buffers,
        metadata: dict[int, Any],
        graph_breaks: Mapping[int, Callable[..., Tensor]] | None = None,
    ) -> ForwardBatch:
        token_index, rope_rows, rows, *slots = self._upload_tokens(sequences, buffers)
        places = slots.pop() if self._inputs.shifts_positions else rope_rows
        activations = self.activations
        num_tokens = sequences.num_tokens
        return ForwardBatch(
            token_table=self._inputs.flat_tokens,
            token_index=token_index,
            positions=rope_rows,
            places=places,
            caches=self.caches,
            slots=dict(zip(self._slot_groups, slots, strict=True)),
            metadata=metadata,
            block_tables=self._inputs.block_tables.on_device,
            rows=rows,
            graph_breaks=graph_breaks,
            exchange=self._exchange_shape(step, num_tokens, buffers),
            received={name: buffer[:num_tokens] for name, buffer in activations.received.items()},
            passed_on={name: buffer[:num_tokens] for name, buffer in activations.passed_on.items()},
            target_hidden=None if activations.target_hidden is None else activations.target_hidden[:num_tokens],
        )

    def _upload_tokens(self, sequences: Sequences, buffers: Buffers) -> list[Tensor]:
        """Return each token's place in the token table, its rows of the RoPE and block tables, and its slots.

        Last comes its place in its request, if that can differ from its row of the RoPE table.
        """
        inputs = self._inputs
        tokens = sequences.by_token()
        rows = tokens.rows
        positions = tokens.prefix_lens
        if self._lora:
            self._lora.select(inputs.settings["adapter_slot"][rows])
        is_cached_here = rows != inputs.dummy_row
        written_rows = np.where(is_cached_here, rows, -1)
        if self._layout.dcp > 1:
            is_cached_here &= self._layout.owner(positions) == self._dcp_rank
        return buffers.upload(
            "tokens",
            as_int64(rows * inputs.row_length + positions + self._token_offset),
            inputs.rope_rows(rows, positions),
            written_rows,
            *np.where(is_cached_here, inputs.block_tables.slots(self._slot_groups, rows, positions), -1),
            *([positions] if inputs.shifts_positions else []),
        )

    def _exchange_shape(self, step: SchedulerOutput, num_tokens: int, buffers: Buffers) -> ExchangeShape | None:
        """`num_tokens` includes padding. Persistent `buffers` are a graph's, which needs fixed slots."""
        if step.across_dp is None or not self._config.lockstep:  # as a draft model never is
            return None
        (padding_mask,) = buffers.upload("padding mask", np.arange(num_tokens)[:, None] < step.num_tokens)
        busiest_tokens = max(size.num_tokens for size in step.across_dp)
        takes_slots = buffers.persistent or busiest_tokens <= self._replicas.max_slot_tokens
        return ExchangeShape(
            padding_mask=padding_mask,
            slot_tokens=max(busiest_tokens, num_tokens) if takes_slots else 0,
            busiest_tokens=busiest_tokens,
            is_dummy=self._inputs.dummy_row in step.rows,
        )
