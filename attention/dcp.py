"""Decode context parallelism, as one wrapper around any backend.

Decode moves the queries to the keys: every rank attends over its own shard, and the results merge by LSE.
Prefill moves the keys to the queries. Which collectives run follows from global lengths, so all ranks agree.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dist_engine.attention.cache import CacheSpec
from dist_engine.attention.contract import KVCache, count_decodes, starts_of, unroll
from dist_engine.attention.shapes import RankShapes
from dist_engine.attention.step import Attend, Planner, Spans
from dist_engine.kernels.fp8 import as_bytes
from dist_engine.parallel.groups import Group
from dist_engine.parallel.layout import TokenLayout, ceil_div
from dist_engine.parallel.merge import merge_shards

# Attention over some of this rank's keys: the output, with the LSE as one more column, in float32.
Partial = Callable[[Tensor, KVCache], Tensor]


class ShardedAttention:
    def __init__(
        self, shapes: RankShapes, layout: TokenLayout, group: Group, max_len: int, device: torch.device
    ) -> None:
        self._shapes, self._layout, self._group = shapes, layout, group
        self._spec = CacheSpec(shapes.group_layer)
        # Collectives carry equal shares, so each rank's heads are padded to the largest share.
        self._padded = max(len(share.query) for share in shapes.shares)
        first = shapes.group.query.start
        real = [rank * self._padded + n for rank, share in enumerate(shapes.shares) for n in range(len(share.query))]
        dealt = [[*share.query, *[first] * self._padded][: self._padded] for share in shapes.shares]
        self._real_heads = torch.tensor(real, device=device)
        self._dealt_heads = torch.tensor(dealt, device=device).flatten() - first
        # Reserved before the cache is sized: one layer of a full-length request, as gathered and as reordered.
        self._scratch_blocks = layout.blocks_for(max_len)
        size, dtype = self._scratch_blocks * group.size * self._spec.block_bytes, shapes.group_layer.cache_dtype
        self._gathered, self._ordered = as_bytes(torch.empty(2, size // dtype.itemsize, dtype=dtype, device=device))

    def prepare(self, spans: Spans, planner: Planner) -> dict[int | None, Attend]:
        """This step's attention, for the layers of each window."""
        return {window: self._prepare(spans, window, planner) for window in self._shapes.windows}

    def _prepare(self, spans: Spans, window: int | None, planner: Planner) -> Attend:
        decodes = count_decodes(spans.counts)
        parts = [(decodes, self._decode(spans[:decodes], window, planner))] if decodes else []
        for requests in self._rounds(spans[decodes:]):
            parts.append((int(requests.counts.sum()), self._prefill(requests, window, planner)))
        if len(parts) == 1:
            return parts[0][1]
        sizes = [size for size, _ in parts]
        return lambda q, cache: torch.cat([run(x, cache) for x, (_, run) in zip(q.split(sizes), parts, strict=True)])

    def _decode(self, spans: Spans, window: int | None, planner: Planner) -> Attend:
        partial = self._shard(spans, planner) if window is None else self._windowed_shard(spans, window, planner)
        group, padded, own = self._group, self._padded, len(self._shapes.own.query)
        even = padded * group.size == len(self._real_heads)

        def attend(q: Tensor, cache: KVCache) -> Tensor:
            q = group.all_gather(q if own == padded else F.pad(q, (0, 0, 0, padded - own)))
            q = q.transpose(0, 1).flatten(1, 2)
            results = partial(q.contiguous() if even else q.index_select(1, self._real_heads), cache)
            results = results if even else results.index_select(1, self._dealt_heads)
            results = group.all_to_all(results.unflatten(1, (group.size, padded)).transpose(0, 1))[:, :, :own]
            return merge_shards(results[..., :-1], results[..., -1]).to(q.dtype)

        return attend

    def _partial(self, spans: Spans, kv_lens: np.ndarray, table: Tensor, planner: Planner) -> Partial:
        plan = planner.plan(self._shapes.group_layer, spans.counts, kv_lens, table)

        def attend(q: Tensor, cache: KVCache) -> Tensor:
            out, lse = planner.backend.attend(q, cache, plan, return_lse=True)
            assert lse is not None
            return torch.cat([out, lse.unsqueeze(-1)], dim=-1)

        return attend

    def _shard(self, spans: Spans, planner: Planner) -> Partial:
        table = planner.block_table(spans.rows, self._layout.blocks_for(int(spans.lengths.max())))
        return self._partial(spans, self._layout.local_count(spans.lengths, self._group.rank), table, planner)

    def _windowed_shard(self, spans: Spans, window: int, planner: Planner) -> Partial:
        """How many local keys the window covers varies by request, which no backend's one window can express.

        So the visible keys of the window's first block are copied out, and the later blocks are attended in place.
        """
        size, rank = self._layout.block_size, self._group.rank
        stop = self._layout.local_count(spans.lengths, rank)
        start = self._layout.local_count(np.maximum(spans.lengths - window, 0), rank)
        edge, offset = np.divmod(start, size)
        boundary = np.minimum((edge + 1) * size, stop)
        later = planner.block_table(spans.rows, ceil_div(int((stop - boundary).max()), size), edge + 1)
        rest = self._partial(spans, stop - boundary, later, planner)
        edge_blocks = planner.block_table(spans.rows, 1, edge)[:, :1]
        copies, sources = planner.staging.upload(
            np.arange(len(spans))[:, None], np.minimum(offset[:, None] + np.arange(size), size - 1)
        )
        first = self._partial(spans, boundary - start, copies, planner)

        def attend(q: Tensor, cache: KVCache) -> Tensor:
            copied = self._spec.view(torch.stack([x[edge_blocks, sources] for x in self._spec.stored(cache)]))
            both = torch.stack([first(q, copied), rest(q, cache)])
            lses = both[..., -1]
            return torch.cat([merge_shards(both[..., :-1], lses), lses.logsumexp(dim=0).unsqueeze(-1)], dim=-1)

        return attend

    def _rounds(self, spans: Spans) -> Iterator[Spans]:
        """Runs of requests whose keys fit in the scratch together."""
        start = used = 0
        for index, blocks in enumerate(self._layout.blocks_for(spans.lengths).tolist()):
            if used + blocks > self._scratch_blocks:
                yield spans[start:index]
                start, used = index, 0
            used += blocks
        if len(spans):
            yield spans[start:]

    def _prefill(self, spans: Spans, window: int | None, planner: Planner) -> Attend:
        layout, layer = self._layout, self._shapes.own_layer(window)
        skipped = np.maximum(spans.lengths - spans.counts - (window or np.inf) + 1, 0).astype(np.int64) // layout.span
        kv_lens = spans.lengths - skipped * layout.span
        sizes = layout.blocks_for(kv_lens)
        starts = starts_of(sizes)
        # Each gathered block becomes `dcp` blocks of the scratch, so a request's table there is a plain count.
        table = starts[:-1, None] * layout.dcp + np.arange(ceil_div(int(kv_lens.max()), layout.block_size))
        requests, nth = unroll(sizes)
        rows, columns, scratch_table = planner.staging.upload(
            spans.rows[requests], skipped[requests] + nth, np.minimum(table, starts[-1] * layout.dcp - 1)
        )
        blocks = planner.block_tables[rows, columns]
        plan: Any = planner.plan(layer, spans.counts, kv_lens, scratch_table) if layer.num_heads else None

        def attend(q: Tensor, cache: KVCache) -> Tensor:
            scratch = self._gather(cache, blocks)
            if not layer.num_heads:
                return q[..., : layer.value_dim]
            return planner.backend.attend(q, scratch, plan, return_lse=True)[0]

        return attend

    def _gather(self, cache: KVCache, blocks: Tensor) -> KVCache:
        """Every rank's part of `blocks`, for this rank's own KV heads, with the tokens in their order."""
        layout, stored = self._layout, self._spec.stored(cache)
        shape = (len(stored), len(blocks), *cache.keys.shape[1:])
        local = _carve(self._ordered, shape)
        for source, target in zip(stored, local, strict=True):
            torch.index_select(source, 0, blocks, out=target)
        gathered = self._group.all_gather(local, out=_carve(self._gathered, (layout.dcp, *shape)))
        own, group = self._shapes.own.kv, self._shapes.group.kv
        # [rank, tensor, block, round, token, head, dim], where a round deals `interleave` tokens to each rank.
        rounds = gathered.narrow(4, own.start - group.start, len(own)).unflatten(3, (-1, layout.interleave))
        rounds = rounds.permute(1, 2, 3, 0, 4, 5, 6)
        ordered = _carve(self._ordered, rounds.shape).copy_(rounds)
        return self._spec.view(ordered.view(len(stored), -1, layout.block_size, *ordered.shape[-2:]))


def _carve(buffer: Tensor, shape: tuple[int, ...]) -> Tensor:
    return buffer[: int(np.prod(shape))].view(shape)
