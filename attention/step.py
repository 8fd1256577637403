"""Turns a step's requests into a backend's batches."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dist_engine.attention.contract import AttentionBackend, Batch, KVCache, LayerShape, TokensAcrossDP, starts_of
from dist_engine.attention.shapes import RankShapes
from dist_engine.kernels.staging import Staging
from dist_engine.parallel.layout import ceil_div

# A layer's attention: from the rank's own query heads and the layer's cache, to their outputs.
Attend = Callable[[Tensor, KVCache], Tensor]


@dataclass(frozen=True)
class Spans:
    """For each request of a step: its row, its number of query tokens, and its length with them."""

    rows: np.ndarray
    counts: np.ndarray
    lengths: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, requests: slice) -> "Spans":
        return Spans(self.rows[requests], self.counts[requests], self.lengths[requests])


class Planner:
    """Builds and plans the batches of one step. Given the plans that a graph captured, it refreshes those."""

    def __init__(
        self,
        backend: AttentionBackend,
        staging: Staging,
        block_tables: Tensor,
        tokens_across_dp: TokensAcrossDP | None,
        captured: list[Any] | None = None,
    ) -> None:
        self.backend, self.staging, self.block_tables = backend, staging, block_tables
        self.plans: list[Any] = []
        self._captured = captured
        self._options = {} if tokens_across_dp is None else {"tokens_across_dp": tokens_across_dp}

    def plan(self, layer: LayerShape, counts: np.ndarray, kv_lens: np.ndarray, block_table: Tensor) -> Any:
        starts, lens = self.staging.upload(starts_of(counts), kv_lens)
        batch = Batch(layer, starts, lens, block_table, counts, kv_lens, self.staging.static)
        if self._captured is None:
            self.plans.append(self.backend.plan(batch, **self._options))
        else:
            self.plans.append(self._captured[len(self.plans)])
            self.backend.refresh(self.plans[-1], batch, **self._options)
        return self.plans[-1]

    def block_table(self, rows: np.ndarray, blocks: int, first: np.ndarray | None = None) -> Tensor:
        """At least `blocks` entries of each row's block table, from its entry `first` on."""
        widest = self.block_tables.shape[1]
        width = widest if self.staging.static else max(blocks, 1)
        table = self.staging.empty(len(rows) * width).view(len(rows), width)
        if first is None:
            (index,) = self.staging.upload(rows)
            return torch.index_select(self.block_tables[:, :width], 0, index, out=table)
        index, offsets = self.staging.upload(rows, first)
        columns = (offsets[:, None] + torch.arange(width, device=table.device)).clamp_(max=widest - 1)
        return table.copy_(self.block_tables[index[:, None], columns])


class LocalAttention:
    """Attention on a rank that holds all of its heads' keys."""

    def __init__(self, shapes: RankShapes) -> None:
        self._layers = {window: shapes.own_layer(window) for window in shapes.windows}
        self._block_size = shapes.group_layer.block_size

    def prepare(self, spans: Spans, planner: Planner) -> dict[int | None, Attend]:
        """This step's attention, for the layers of each window."""
        table = planner.block_table(spans.rows, ceil_div(int(spans.lengths.max()), self._block_size))

        def bind(plan: Any) -> Attend:
            return lambda q, cache: planner.backend.attend(q, cache, plan)[0]

        layers = self._layers.items()
        return {window: bind(planner.plan(layer, spans.counts, spans.lengths, table)) for window, layer in layers}
