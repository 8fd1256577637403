"""Turns a step's requests into a backend's batches, for the layers of one cache group."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from dist_engine.attention.contract import AttentionBackend, Batch, KVCache, LayerShape, TokensAcrossDP, starts_of
from dist_engine.attention.shapes import RankShapes
from dist_engine.kernels import registry as kernels
from dist_engine.kernels.buffers import Buffers
from dist_engine.parallel.layout import ceil_div


class AttentionMetadata(Protocol):
    def attend(self, q: Tensor, cache: KVCache, sinks: Tensor | None = None) -> Tensor:
        """From the rank's own query heads and a layer's cache, to their outputs. `sinks` has a logit for each head."""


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


@dataclass(frozen=True)
class MetadataBuilder:
    """Builds one group's batches for one step. A name tells apart the batches of a step that has several."""

    backend: AttentionBackend
    group: int
    block_tables: Tensor  # of all running requests
    buffers: Buffers
    tokens_across_dp: TokensAcrossDP | None
    # For a CUDA graph: its backend plans. One that is here already is refreshed.
    kept_plans: dict[Hashable, Any] | None = None

    def upload(self, name: str, *arrays: np.ndarray) -> list[Tensor]:
        return self.buffers.upload((self.group, name), *arrays)

    def plan(self, name: str, layer: LayerShape, counts: np.ndarray, kv_lens: np.ndarray, block_table: Tensor) -> Any:
        starts, lens = self.upload(f"{name} lengths", starts_of(counts), kv_lens)
        batch = Batch(layer, starts, lens, block_table, counts, kv_lens, self.buffers.persistent)
        options = {} if self.tokens_across_dp is None else {"tokens_across_dp": self.tokens_across_dp}
        if self.kept_plans is None:
            return self.backend.plan(batch, **options)
        if (key := (self.group, name)) in self.kept_plans:
            self.backend.refresh(self.kept_plans[key], batch, **options)
        else:
            self.kept_plans[key] = self.backend.plan(batch, **options)
        return self.kept_plans[key]

    def block_table(self, name: str, rows: np.ndarray, blocks: int, first: np.ndarray | None = None) -> Tensor:
        """At least `blocks` entries of each row's block table, from its entry `first` on."""
        widest = self.block_tables.shape[1]
        width = widest if self.buffers.persistent else max(blocks, 1)
        table = self.buffers.empty((self.group, name, "table"), len(rows), width)
        if first is None:
            (index,) = self.upload(f"{name} rows", rows)
            return torch.index_select(self.block_tables[:, :width], 0, index, out=table)
        index, offsets = self.upload(f"{name} rows", rows, first)
        columns = (offsets[:, None] + torch.arange(width, device=table.device)).clamp_(max=widest - 1)
        return table.copy_(self.block_tables[index[:, None], columns])


@dataclass(frozen=True)
class LocalMetadata:
    backend: AttentionBackend
    plan: Any

    def attend(self, q: Tensor, cache: KVCache, sinks: Tensor | None = None) -> Tensor:
        if sinks is None:
            return self.backend.attend(q, cache, self.plan)[0]
        out, lse = self.backend.attend(q, cache, self.plan, return_lse=True)
        assert lse is not None
        return kernels.apply_sinks(out, lse, sinks)


class LocalAttention:
    """Attention on a rank that holds all of its heads' keys."""

    def __init__(self, shapes: RankShapes) -> None:
        self._layer = shapes.own_layer

    def metadata(self, spans: Spans, builder: MetadataBuilder) -> AttentionMetadata:
        table = builder.block_table("local", spans.rows, ceil_div(int(spans.lengths.max()), self._layer.block_size))
        return LocalMetadata(builder.backend, builder.plan("local", self._layer, spans.counts, spans.lengths, table))
