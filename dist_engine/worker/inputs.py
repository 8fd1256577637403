"""Builds a forward pass's inputs from a step's plan."""

from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from dist_engine.attention.contract import AttentionBackend, TokensAcrossDP, unroll
from dist_engine.attention.dcp import ShardedAttention
from dist_engine.attention.shapes import RankShapes
from dist_engine.attention.step import Attend, LocalAttention, Planner, Spans
from dist_engine.config.engine import EngineConfig
from dist_engine.kernels.staging import Arena, Staging
from dist_engine.models.layers import Step
from dist_engine.parallel.groups import Groups
from dist_engine.parallel.layout import ParallelRank, TokenLayout
from dist_engine.protocol import StepPlan
from dist_engine.worker.rows import Rows


class StepInputs:
    def __init__(
        self, config: EngineConfig, place: ParallelRank, groups: Groups, backend: AttentionBackend, rows: Rows
    ) -> None:
        self._config, self._backend, self._rows = config, backend, rows
        self._layout, self._dcp_rank = TokenLayout.of(config), place.dcp_rank
        shapes, device = RankShapes.of(config, place), rows.tokens.device
        self._attention: LocalAttention | ShardedAttention = LocalAttention(shapes)
        if place.dcp > 1:
            self._attention = ShardedAttention(shapes, self._layout, groups.dcp, config.max_model_len, device)

    def arena(self) -> Arena:
        """Room for the largest static step: a few block tables for each window, and a dozen numbers a request."""
        tables = 2 * len(set(self._config.model.windows)) if self._config.dcp > 1 else 1
        each = tables * (self._rows.block_tables.shape[1] + self._layout.block_size + 16) + self._config.dp
        return Arena((self._config.max_num_seqs + 4) * each, self._rows.tokens.device)

    def build(
        self, plan: StepPlan, padded_to: int = 1, arena: Arena | None = None, captured: list[Any] | None = None
    ) -> tuple[Tensor, Step, list[Any]]:
        """Each token's place in the token table, the step, and the backend's plans.

        The step is padded to `padded_to` requests, so an idle replica computes one token that means nothing.
        """
        staging, spans = Staging(self._rows.tokens.device, arena), self._spans(plan, padded_to - len(plan.rows))
        places, rope_rows, slots = self._tokens(spans, staging)
        across_dp, real = self._across_dp(plan), None
        if across_dp and self._config.lockstep:
            width = max(across_dp.max_num_tokens_across_dp, padded_to)
            (real,) = staging.upload(np.arange(width) < np.array(across_dp.num_tokens_across_dp)[:, None])
        planner = Planner(self._backend, staging, self._rows.block_tables, across_dp, captured)
        step = Step(rope_rows, slots, self._attention.prepare(spans, planner), real)
        if len(places) > len(spans) and not plan.scored and real is None:
            (last,) = staging.upload(spans.counts.cumsum() - 1)
            spans, window = replace(spans, counts=np.ones_like(spans.counts)), self._config.model.windows[-1]
            attend = self._attention.prepare(spans, planner)[window]
            step = replace(step, last_tokens=last, attend_last=lambda q, cache: attend(q.index_select(0, last), cache))
        return places, step, planner.plans

    def build_tokens(self, plan: StepPlan, padded_to: int, arena: Arena) -> list[Tensor]:
        """What a forward pass needs outside attention, for so many tokens: places, RoPE rows and slots."""
        return self._tokens(self._spans(plan, padded_to - sum(plan.counts)), Staging(arena.memory.device, arena))

    def build_attention(self, plan: StepPlan) -> dict[int | None, Attend]:
        staging = Staging(self._rows.tokens.device)
        planner = Planner(self._backend, staging, self._rows.block_tables, self._across_dp(plan))
        return self._attention.prepare(self._spans(plan, 0), planner)

    def _spans(self, plan: StepPlan, padding: int) -> Spans:
        counts = np.array(plan.counts + [1] * padding)
        return Spans(
            np.array(plan.rows + [self._rows.spare] * padding), counts, np.array(plan.starts + [0] * padding) + counts
        )

    def _across_dp(self, plan: StepPlan) -> TokensAcrossDP | None:
        return TokensAcrossDP(tuple(plan.tokens_across_dp or [sum(plan.counts)])) if self._config.dp > 1 else None

    def _tokens(self, spans: Spans, staging: Staging) -> list[Tensor]:
        rows, positions = spans.rows, spans.lengths - spans.counts
        if spans.counts.sum() > len(rows):
            owners, nth = unroll(spans.counts)
            rows, positions = rows[owners], positions[owners] + nth
        return staging.upload(
            rows * self._rows.tokens.shape[1] + positions,
            positions + self._rows.settings["rope_offset"][rows],
            self._slots(rows, positions),
        )

    def _slots(self, rows: np.ndarray, positions: np.ndarray) -> np.ndarray:
        layout = self._layout
        place, offset = np.divmod(layout.local_index(positions), layout.block_size)
        slots = self._rows.host_block_tables[rows, place] * layout.block_size + offset
        return np.where((layout.owner(positions) == self._dcp_rank) & (rows != self._rows.spare), slots, -1)
