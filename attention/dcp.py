"""Decode context parallelism (DCP), as one wrapper around any backend.

Decode moves the queries to the keys: every rank attends over its own shard, and the results merge by LSE.
Prefill moves the keys to the queries. Which collectives run follows from global lengths, so all ranks agree.
Under `--deterministic` every token goes as a decode, since merged shards round differently from gathered keys.

Every cache that is put together here starts with a block of zeros, as the real one does: kernels read block 0 past
a request's end, and another request's NaN there would reach the output even with no weight.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dist_engine.attention.cache import CacheSpec
from dist_engine.attention.contract import AttentionBackend, KVCache, count_decodes, starts_of, unroll
from dist_engine.attention.metadata import (
    AttentionMetadata,
    LocalMetadata,
    MetadataBuilder,
    MixedMetadata,
    Pages,
    Planner,
    Spans,
    carve,
    runs_within,
)
from dist_engine.attention.shapes import RankShapes
from dist_engine.kernels import registry as kernels
from dist_engine.kernels.fixed_order import softmax_sum
from dist_engine.parallel.cache_layout import NULL_BLOCK
from dist_engine.parallel.groups import Group
from dist_engine.parallel.layout import TokenLayout, ceil_div
from dist_engine.parallel.merge import merge_shards


def scratch_shape(groups: list[RankShapes], layout: TokenLayout, max_len: int) -> tuple[int, int]:
    """In bytes: one layer of a full-length request, as gathered and as reordered. All cache groups share it."""
    block_bytes = max(CacheSpec(shapes.group_layer).block_bytes for shapes in groups)
    return 2, (layout.blocks_for(max_len) + 1) * layout.dcp * block_bytes


@dataclass(frozen=True)
class Shard:
    """Some of this rank's keys. Its `attend` gives the output and the LSE."""

    backend: AttentionBackend
    plan: Any

    def attend(self, q: Tensor, cache: KVCache) -> tuple[Tensor, Tensor]:
        out, lse = self.backend.attend(q, cache, self.plan, return_lse=True)
        assert lse is not None
        return out, lse


@dataclass(frozen=True)
class WindowedShard:
    """How many local keys a window covers varies by request, which no backend's one window can express.

    So the visible keys of the window's first block are copied out, and the later blocks are attended in place.
    """

    spec: CacheSpec
    edge_blocks: Tensor  # [requests, 1]
    edge_slots: Tensor  # [requests, block size]
    edge: Shard
    later: Shard

    def attend(self, q: Tensor, cache: KVCache) -> tuple[Tensor, Tensor]:
        copied = torch.stack([x[self.edge_blocks, self.edge_slots] for x in self.spec.stored(cache)])
        copied = F.pad(copied, (0, 0, 0, 0, 0, 0, 1, 0))
        parts = self.edge.attend(q, self.spec.view(copied)), self.later.attend(q, cache)
        outputs, lses = (torch.stack(each) for each in zip(*parts, strict=True))
        if self.spec.layer.batch_invariant:
            return softmax_sum(lses, outputs, 0)
        return merge_shards(outputs, lses), lses.logsumexp(dim=0)


@dataclass(frozen=True)
class DecodeMetadata:
    dcp: "ShardedAttention"
    shard: Shard | WindowedShard

    def attend(self, q: Tensor, cache: KVCache, sinks: Tensor | None = None, *_: Tensor) -> Tensor:
        return self.dcp.merge(*self.shard.attend(self.dcp.gather_queries(q), cache), sinks).to(q.dtype)


@dataclass(frozen=True)
class PrefillMetadata:
    dcp: "ShardedAttention"
    blocks: Tensor
    gathered: AttentionMetadata  # over the scratch

    def attend(self, q: Tensor, cache: KVCache, learned: Any = None, *per_token: Tensor) -> Tensor:
        return self.gathered.attend(q, self.dcp.gather_keys(cache, self.blocks), learned, *per_token)


class _NoHeads:
    """A rank with no query heads only lends its keys."""

    def attend(self, q: Tensor, cache: KVCache, learned: Any = None, *_: Tensor) -> Tensor:
        return q[..., : cache.values.shape[-1]]


class ShardedAttention:
    def __init__(self, shapes: RankShapes, layout: TokenLayout, group: Group, max_len: int, scratch: Tensor) -> None:
        self._shapes, self._layout, self._group = shapes, layout, group
        self._spec, self._window = CacheSpec(shapes.group_layer), shapes.own_layer.window
        self._scratch, self._scratch_blocks = scratch, layout.blocks_for(max_len)
        # Collectives carry equal shares, so each rank's heads are padded to the largest share.
        self._padded = max(len(share.query) for share in shapes.shares)
        first = shapes.group.query.start
        real = [rank * self._padded + n for rank, share in enumerate(shapes.shares) for n in range(len(share.query))]
        dealt = [[*share.query, *[first] * self._padded][: self._padded] for share in shapes.shares]
        self._even = self._padded * group.size == len(real)
        self._real_heads = torch.tensor(real, device=scratch.device)
        self._dealt_heads = torch.tensor(dealt, device=scratch.device).flatten() - first

    def metadata(self, spans: Spans, builder: MetadataBuilder) -> AttentionMetadata:
        parts = list[tuple[Spans, AttentionMetadata]]()
        if self._spec.layer.batch_invariant:
            spans = spans.by_token()
        if decodes := count_decodes(spans.counts):
            shard = (self._shard if self._window is None else self._windowed_shard)(spans[:decodes], builder)
            parts.append((spans[:decodes], DecodeMetadata(self, shard)))
        if prefills := spans[decodes:]:
            parts.append((prefills, self.with_all_keys(prefills, builder, partial(self._plan_prefill, builder))))
        return MixedMetadata.of(parts)

    # Decode.

    def gather_queries(self, q: Tensor) -> Tensor:
        """From this rank's heads to all of the group's."""
        q = q if q.shape[1] == self._padded else F.pad(q, (0, 0, 0, self._padded - q.shape[1]))
        q = self._group.gather_heads(q)
        return q if self._even else q.index_select(1, self._real_heads)

    def merge(self, outputs: Tensor, lses: Tensor, sinks: Tensor | None) -> Tensor:
        """From all the group's heads over this rank's shard, to this rank's heads over all shards."""
        if not self._even:
            outputs, lses = outputs.index_select(1, self._dealt_heads), lses.index_select(1, self._dealt_heads)
        own = len(self._shapes.own.query)
        if self._spec.layer.batch_invariant:
            return self._merge_in_fixed_order(outputs, lses, own, sinks)
        out, lse = self._group.merge_shards(outputs, lses, return_lse=sinks is not None)
        out = out[:, :own].contiguous()
        # On each shard, a sink would count once for every rank.
        return out if sinks is None or lse is None else kernels.apply_sinks(out, lse[:, :own], sinks)

    def _merge_in_fixed_order(self, outputs: Tensor, lses: Tensor, own: int, sinks: Tensor | None) -> Tensor:
        """The group's own merge chooses its kernel by the size of the step, so here it only carries the data."""
        both = torch.cat([outputs, lses.unsqueeze(-1)], dim=-1).unflatten(1, (self._group.size, self._padded))
        both = self._group.all_to_all(both.transpose(0, 1))[:, :, :own]
        out, lse = softmax_sum(both[..., -1], both[..., :-1], 0)
        return out if sinks is None else kernels.apply_sinks_invariant(out, lse, sinks)

    def _plan(self, name: str, spans: Spans, kv_lens: np.ndarray, table: Tensor, builder: MetadataBuilder) -> Shard:
        return Shard(builder.backend, builder.plan(name, self._shapes.group_layer, spans.counts, kv_lens, table))

    def own_keys(self, spans: Spans, builder: MetadataBuilder) -> Pages:
        table = builder.block_table("shard", spans.rows, self._layout.blocks_for(int(spans.lengths.max())))
        return Pages.of(spans.counts, self._layout.local_count(spans.lengths, self._group.rank), table)

    def _shard(self, spans: Spans, builder: MetadataBuilder) -> Shard:
        own = self.own_keys(spans, builder)
        return self._plan("shard", spans, own.spans.lengths, own.table, builder)

    def _windowed_shard(self, spans: Spans, builder: MetadataBuilder) -> WindowedShard:
        size, rank = self._layout.block_size, self._group.rank
        stop = self._layout.local_count(spans.lengths, rank)
        start = self._layout.local_count(np.maximum(spans.lengths - (self._window or 0), 0), rank)
        edge, offset = np.divmod(start, size)
        boundary = np.minimum((edge + 1) * size, stop)
        later = builder.block_table("later", spans.rows, ceil_div(int((stop - boundary).max()), size), edge + 1)
        copies, edge_slots = builder.upload(
            "edge copies", 1 + np.arange(len(spans))[:, None], np.minimum(offset[:, None] + np.arange(size), size - 1)
        )
        return WindowedShard(
            self._spec,
            edge_blocks=builder.block_table("edge", spans.rows, 1, edge)[:, :1],
            edge_slots=edge_slots,
            edge=self._plan("edge", spans, boundary - start, copies, builder),
            later=self._plan("later", spans, stop - boundary, later, builder),
        )

    # Prefill.

    def _plan_prefill(self, builder: MetadataBuilder, pages: Pages) -> AttentionMetadata:
        layer, spans = self._shapes.own_layer, pages.spans
        if not layer.num_heads:
            return _NoHeads()
        return LocalMetadata(builder.backend, builder.plan("prefill", layer, spans.counts, spans.lengths, pages.table))

    def with_all_keys(self, spans: Spans, builder: MetadataBuilder, planner: Planner) -> AttentionMetadata:
        """In rounds of as many requests as the scratch holds."""
        rounds = (spans[run] for run in runs_within(self._layout.blocks_for(spans.lengths), self._scratch_blocks))
        return MixedMetadata.of([(each, self._gathered(each, builder, planner)) for each in rounds])

    def _gathered(self, spans: Spans, builder: MetadataBuilder, planner: Planner) -> PrefillMetadata:
        layout, window = self._layout, self._window or np.inf
        skipped = np.maximum(spans.lengths - spans.counts - window + 1, 0).astype(np.int64) // layout.span
        kv_lens = spans.lengths - skipped * layout.span
        sizes = layout.blocks_for(kv_lens)
        # Each gathered block becomes `dcp` blocks of the scratch, so a request's table there is a plain count.
        entries = np.arange(ceil_div(int(kv_lens.max()), layout.block_size))
        table = (1 + starts_of(sizes)[:-1, None]) * layout.dcp + entries
        table[entries >= sizes[:, None] * layout.dcp] = NULL_BLOCK
        requests, nth = unroll(sizes)
        rows, columns, scratch_table = builder.upload("prefill", spans.rows[requests], skipped[requests] + nth, table)
        blocks = F.pad(builder.block_tables[rows, columns], (1, 0), value=NULL_BLOCK)
        return PrefillMetadata(self, blocks, planner(Pages.of(spans.counts, kv_lens, scratch_table)))

    def gather_keys(self, cache: KVCache, blocks: Tensor) -> KVCache:
        """Every rank's part of `blocks`, for this rank's own KV heads, with the tokens in their order."""
        layout, stored = self._layout, self._spec.stored(cache)
        for_gather, for_order = self._scratch.view(stored[0].dtype)
        shape = (len(stored), len(blocks), *cache.keys.shape[1:])
        local = carve(for_order, shape)
        for source, target in zip(stored, local, strict=True):
            torch.index_select(source, 0, blocks, out=target)
        gathered = self._group.all_gather(local, out=carve(for_gather, (layout.dcp, *shape)))
        own, group = self._shapes.own.kv, self._shapes.group.kv
        # [rank, tensor, block, round, token, head, dim], where a round deals `interleave` tokens to each rank.
        rounds = gathered.narrow(4, own.start - group.start, len(own)).unflatten(3, (-1, layout.interleave))
        rounds = rounds.permute(1, 2, 3, 0, 4, 5, 6)
        ordered = carve(for_order, rounds.shape).copy_(rounds)
        return self._spec.view(ordered.view(len(stored), -1, layout.block_size, *ordered.shape[-2:]))
