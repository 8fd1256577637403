"""Turns a step's requests into a backend's batches, for the layers of one cache group."""

import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from dist_engine.attention.contract import (
    AttentionBackend,
    Batch,
    KVCache,
    LayerShape,
    TokensAcrossDP,
    starts_of,
    unroll,
)
from dist_engine.attention.shapes import RankShapes
from dist_engine.buffers import Buffers
from dist_engine.kernels import registry as kernels
from dist_engine.parallel.layout import ceil_div


class AttentionMetadata(Protocol):
    def attend(self, q: Tensor, cache: KVCache, learned: Any = None, /, *per_token: Tensor) -> Tensor:
        """From the rank's own query heads and a layer's cache, to their outputs.

        `learned` is what attention needs of the layer's weights: a sink's logit for each head, or MLA's up-projection.
        `per_token` tensors have a row for each query, and can have padding after those.
        """


@dataclass(frozen=True)
class Spans:
    """For each request of a step: its row, its number of query tokens, and its length with them."""

    rows: np.ndarray
    counts: np.ndarray
    lengths: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, requests: slice | np.ndarray) -> "Spans":
        return Spans(self.rows[requests], self.counts[requests], self.lengths[requests])

    def __add__(self, more: "Spans") -> "Spans":
        pairs = ((self.rows, more.rows), (self.counts, more.counts), (self.lengths, more.lengths))
        return Spans(*map(np.concatenate, pairs))

    def by_token(self) -> "Spans":
        """Each token as a decode of its own. That is the same attention, since a step writes all its keys first."""
        if self.counts.sum() == len(self):
            return self
        requests, nth = unroll(self.counts)
        return Spans(self.rows[requests], np.ones_like(nth), (self.lengths - self.counts)[requests] + nth + 1)


@dataclass(frozen=True)
class Pages:
    """Some requests' keys in one cache on this rank. The spans' rows are those of `table`."""

    spans: Spans
    table: Tensor

    @classmethod
    def of(cls, counts: np.ndarray, lengths: np.ndarray, table: Tensor) -> "Pages":
        return cls(Spans(np.arange(len(counts)), counts, lengths), table)


# Prepares attention over requests that have all their keys at hand.
Planner = Callable[[Pages], AttentionMetadata]


def runs_within(sizes: np.ndarray, room: int) -> Iterator[slice]:
    """Runs of consecutive requests that fit in `room` together. One that is larger is alone in its run."""
    start = used = 0
    for index, size in enumerate(sizes.tolist()):
        if used and used + size > room:
            yield slice(start, index)
            start, used = index, 0
        used += size
    if len(sizes):
        yield slice(start, len(sizes))


def carve(buffer: Tensor, shape: tuple[int, ...]) -> Tensor:
    return buffer[: math.prod(shape)].view(shape)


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

    def batch(self, name: str, layer: LayerShape, counts: np.ndarray, kv_lens: np.ndarray, table: Tensor) -> Batch:
        starts, lens = self.upload(f"{name} lengths", starts_of(counts), kv_lens)
        return Batch(layer, starts, lens, table, counts, kv_lens, self.buffers.persistent)

    def plan(self, name: str, layer: LayerShape, counts: np.ndarray, kv_lens: np.ndarray, table: Tensor) -> Any:
        return self.plan_batch(name, self.batch(name, layer, counts, kv_lens, table))

    def plan_batch(self, name: str, batch: Batch) -> Any:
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
    batch_invariant: bool = False

    def attend(self, q: Tensor, cache: KVCache, sinks: Tensor | None = None, *_: Tensor) -> Tensor:
        if sinks is None:
            return self.backend.attend(q, cache, self.plan)[0]
        out, lse = self.backend.attend(q, cache, self.plan, return_lse=True)
        assert lse is not None
        return (kernels.apply_sinks_invariant if self.batch_invariant else kernels.apply_sinks)(out, lse, sinks)


@dataclass(frozen=True)
class MixedMetadata:
    """Each part serves the next so many queries."""

    sizes: list[int]
    parts: list[AttentionMetadata]

    @classmethod
    def of(cls, parts: list[tuple[Spans, AttentionMetadata]]) -> AttentionMetadata:
        if len(parts) == 1:
            return parts[0][1]
        return cls([int(spans.counts.sum()) for spans, _ in parts], [part for _, part in parts])

    def attend(self, q: Tensor, cache: KVCache, learned: Any = None, *per_token: Tensor) -> Tensor:
        pieces = zip(self.parts, *(x[: len(q)].split(self.sizes) for x in (q, *per_token)), strict=True)
        return torch.cat([part.attend(own, cache, learned, *others) for part, own, *others in pieces])


class GroupAttention(Protocol):
    """How the layers of one cache group attend on this rank."""

    def metadata(self, spans: Spans, builder: MetadataBuilder) -> AttentionMetadata: ...


class LocalAttention:
    """Attention on a rank that holds all of its heads' keys."""

    def __init__(self, shapes: RankShapes) -> None:
        self._layer = shapes.own_layer

    def metadata(self, spans: Spans, builder: MetadataBuilder) -> AttentionMetadata:
        plan = builder.plan("local", self._layer, spans.counts, spans.lengths, self._table(spans, builder))
        return LocalMetadata(builder.backend, plan, self._layer.batch_invariant)

    def own_keys(self, spans: Spans, builder: MetadataBuilder) -> Pages:
        return Pages.of(spans.counts, spans.lengths, self._table(spans, builder))

    def with_all_keys(self, spans: Spans, builder: MetadataBuilder, planner: Planner) -> AttentionMetadata:
        return planner(self.own_keys(spans, builder))

    def _table(self, spans: Spans, builder: MetadataBuilder) -> Tensor:
        return builder.block_table("local", spans.rows, ceil_div(int(spans.lengths.max()), self._layer.block_size))
