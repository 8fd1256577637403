"""Sparse attention: an indexer picks the top k positions for each token, which then attends to those alone.

Picks are positions in the request, int32 [tokens, top k], and -1 where it has fewer. They mean the same on every rank
and in every layer. Of equal scores the earlier position wins, so no layout changes a pick.

Under DCP a decode scores each rank's own keys. The global top k lie among the ranks' own top k, so the ranks exchange
those, and each finds the same picks in them. A prefill gathers the keys, as dense attention does.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dist_engine.attention.contract import Batch, KVCache, count_decodes, unroll
from dist_engine.attention.dcp import DecodeMetadata, Shard, ShardedAttention
from dist_engine.attention.metadata import (
    AttentionMetadata,
    LocalAttention,
    LocalMetadata,
    MetadataBuilder,
    MixedMetadata,
    Pages,
    Spans,
    carve,
)
from dist_engine.attention.shapes import RankShapes, sparse_layer
from dist_engine.config.engine import EngineConfig
from dist_engine.kernels import registry as kernels
from dist_engine.kernels.gpu import gpu_of
from dist_engine.kernels.indexer import ITEM, IndexWork, KeyShard, tokens_in_tile
from dist_engine.parallel.groups import Group, Groups
from dist_engine.parallel.layout import TokenLayout, ceil_div

# The scratch for an indexer's scores, which takes as many tokens at a time as fit.
_SCORES_BYTES = 256 << 20
# Scoring splits its keys until there are about this many programs for each multiprocessor.
_PROGRAMS_PER_SM = 4
_SHORTEST_SPLIT = 256


def scores_bytes(config: EngineConfig) -> int:
    row = 4 * _padded(config.max_model_len)
    return row * min(max(_SCORES_BYTES // row, 1), max(config.max_num_batched_tokens, config.max_num_seqs))


def _padded(width: int) -> int:
    return max(ceil_div(width, _SHORTEST_SPLIT), 1) * _SHORTEST_SPLIT


@dataclass(frozen=True)
class _Round:
    tokens: slice
    work: IndexWork
    lengths: Tensor  # int32 [tokens]: how many keys each sees
    scores: Tensor  # float32 [tokens, width], in the scratch


@dataclass(frozen=True)
class Search:
    """Finds the top k of some keys on this rank."""

    rounds: list[_Round]
    positions: Tensor  # of a request's keys there
    top_k: int

    def best(self, q: Tensor, cache: KVCache, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Their scores and their positions."""
        found = []
        for each in self.rounds:
            kernels.index_scores(q[each.tokens], weights[each.tokens], cache.keys, each.work, each.scores)
            positions = self.positions[: each.scores.shape[1]].expand_as(each.scores)
            found.append(kernels.keep_top_k(each.scores, positions, each.lengths, self.top_k))
        scores, picks = found[0] if len(found) == 1 else map(torch.cat, zip(*found, strict=True))
        return scores, picks

    def attend(self, q: Tensor, cache: KVCache, learned: Any = None, *weights: Tensor) -> Tensor:
        return self.best(q, cache, *weights)[1]


class Searcher:
    """Plans searches over the keys of one shard, or over all keys."""

    def __init__(self, top_k: int, shard: KeyShard, max_len: int, scratch: Tensor) -> None:
        self._top_k, self._scratch = top_k, scratch.view(torch.float32)
        self._widest = _padded(shard.max_keys(max_len))
        self._positions = shard.positions(torch.arange(self._widest, dtype=torch.int32, device=scratch.device))

    def plan(self, tokens: Spans, table: Tensor, builder: MetadataBuilder, tile: int) -> Search:
        """`tokens` has a span for each. Up to `tile` of one request are scored together, so they share its loads."""
        width = self._widest if builder.buffers.persistent else _padded(int(tokens.lengths.max()))
        step, rounds = len(self._scratch) // width, []
        for start in range(0, len(tokens), step):
            own = tokens[start : start + step]
            items, lengths = builder.upload(f"scores {start}", self._items(own, tile, builder), own.lengths)
            scores = carve(self._scratch, (len(own), width))
            rounds.append(_Round(slice(start, start + len(own)), IndexWork(table, items, tile), lengths, scores))
        return Search(rounds, self._positions, self._top_k)

    def _items(self, tokens: Spans, tile: int, builder: MetadataBuilder) -> np.ndarray:
        firsts = np.arange(len(tokens))
        if tile > 1:
            _, nth = unroll(np.unique(tokens.rows, return_counts=True)[1])
            firsts = np.flatnonzero(nth % tile == 0)
        counts = np.diff(firsts, append=len(tokens))
        stops, spare = (
            tokens.lengths[firsts + counts - 1],
            gpu_of(self._scratch.device).multiprocessors * _PROGRAMS_PER_SM,
        )
        split = _padded(ceil_div(int(stops.sum()), spare))
        tiles, nth = unroll(np.maximum(ceil_div(stops, split), 1))
        items = np.zeros((len(tokens) + spare if builder.buffers.persistent else len(tiles), len(ITEM)), dtype=np.int32)
        first, stop = firsts[tiles], np.minimum((nth + 1) * split, stops[tiles])
        items[: len(tiles)] = np.stack([tokens.rows[first], first, counts[tiles], nth * split, stop], axis=1)
        return items


@dataclass(frozen=True)
class _AcrossShards:
    own: Search
    dcp: Group

    def attend(self, q: Tensor, cache: KVCache, learned: Any = None, *weights: Tensor) -> Tensor:
        scores, picks = self.own.best(q, cache, *weights)
        gathered = self.dcp.all_gather(torch.stack([scores.view(torch.int32), picks]))
        scores, picks = gathered.permute(1, 2, 0, 3).flatten(2).contiguous()
        return kernels.keep_top_k(scores.view(torch.float32), picks, None, self.own.top_k)[1]


@dataclass(frozen=True)
class _SharedOut:
    """Every TP rank would find the same picks, so each takes a share of the tokens."""

    own: Search | None  # None if no token is left for this rank
    share: int
    top_k: int
    tp: Group

    def attend(self, q: Tensor, cache: KVCache, learned: Any = None, *weights: Tensor) -> Tensor:
        if self.own:
            start = self.tp.rank * self.share
            picks = self.own.attend(q[start:], cache, None, weights[0][start:])
            picks = F.pad(picks, (0, 0, 0, self.share - len(picks)))
        else:
            picks = torch.zeros(self.share, self.top_k, dtype=torch.int32, device=q.device)
        return self.tp.all_gather(picks).flatten(0, 1)[: len(q)]


class IndexerAttention:
    """Its `attend` takes the weights of each token's heads, and gives the picks."""

    def __init__(
        self,
        config: EngineConfig,
        shapes: RankShapes,
        keys: LocalAttention | ShardedAttention,
        groups: Groups,
        scratch: Tensor,
    ) -> None:
        self._keys, self._groups, self._top_k = keys, groups, shapes.top_k
        self._tile = tokens_in_tile(shapes.own_layer.num_heads)
        self._own, self._whole = (
            Searcher(shapes.top_k, shard, config.max_model_len, scratch)
            for shard in (key_shard(TokenLayout.of(config), groups.dcp.rank), KeyShard(config.settings.block_size))
        )

    def metadata(self, spans: Spans, builder: MetadataBuilder) -> AttentionMetadata:
        decodes, parts = count_decodes(spans.counts), list[tuple[Spans, AttentionMetadata]]()
        if decodes:
            own = self._keys.own_keys(spans[:decodes], builder)
            search, dcp = self._own.plan(own.spans, own.table, builder, tile=1), self._groups.dcp
            parts.append((own.spans, search if dcp.size == 1 else _AcrossShards(search, dcp)))
        if prefills := spans[decodes:]:
            parts.append((prefills, self._keys.with_all_keys(prefills, builder, partial(self._prefill, builder))))
        return MixedMetadata.of(parts)

    def _prefill(self, builder: MetadataBuilder, pages: Pages) -> AttentionMetadata:
        tokens, tp = pages.spans.by_token(), self._groups.tp
        if tp.size == 1 or tokens.lengths.max() <= self._top_k:
            return self._whole.plan(tokens, pages.table, builder, self._tile)
        share = ceil_div(len(tokens), tp.size)
        own = tokens[tp.rank * share : (tp.rank + 1) * share]
        return _SharedOut(
            self._whole.plan(own, pages.table, builder, self._tile) if own else None, share, self._top_k, tp
        )


def key_shard(layout: TokenLayout, rank: int) -> KeyShard:
    return KeyShard(layout.block_size, layout.dcp, layout.interleave, rank)


@dataclass(frozen=True)
class SparseMetadata:
    """Each token is a decode over blocks of one key, and its block table is where its picks lie in the cache."""

    rows: Tensor  # int32 [tokens]: of `table`
    lengths: Tensor  # int32 [tokens]: how many keys each sees there
    table: Tensor
    shard: KeyShard
    batch: Batch
    picked: AttentionMetadata

    def attend(self, q: Tensor, cache: KVCache, learned: Any = None, *picks: Tensor) -> Tensor:
        slots, counts = self.batch.block_table, self.batch.kv_lens
        kernels.find_slots(picks[0][: len(q)], self.table, self.rows, self.lengths, self.shard, slots, counts)
        keys, values = (x.view(-1, 1, *x.shape[2:]) for x in (cache.keys, cache.values))
        return self.picked.attend(q, KVCache(keys, values), learned)


class SparseAttention:
    """Its `attend` takes the picks."""

    def __init__(self, shapes: RankShapes, keys: LocalAttention | ShardedAttention, shard: KeyShard) -> None:
        self._keys, self._shard, self._top_k = keys, shard, shapes.top_k
        self._own_layer, self._group_layer = sparse_layer(shapes.own_layer), sparse_layer(shapes.group_layer)

    def metadata(self, spans: Spans, builder: MetadataBuilder) -> AttentionMetadata:
        if isinstance(self._keys, ShardedAttention) and spans.counts.sum() == len(spans):
            return self._plan(builder, self._keys.own_keys(spans, builder), self._keys)
        return self._keys.with_all_keys(spans, builder, partial(self._plan, builder))

    def _plan(self, builder: MetadataBuilder, pages: Pages, dcp: ShardedAttention | None = None) -> SparseMetadata:
        """With `dcp`, the pages are one shard."""
        tokens, backend = pages.spans.by_token(), builder.backend
        slots = builder.buffers.empty((builder.group, "picked slots"), len(tokens), self._top_k)
        if not builder.buffers.persistent:  # no kernel fills it while they compile ahead
            slots.zero_()
        layer, most = self._group_layer if dcp else self._own_layer, np.minimum(tokens.lengths, self._top_k)
        batch = builder.batch("sparse", layer, tokens.counts, most, slots)
        plan = builder.plan_batch("sparse", batch)
        rows, lengths = builder.upload("sparse rows", tokens.rows, tokens.lengths)
        shard = self._shard if dcp else KeyShard(self._shard.block_size)
        picked = DecodeMetadata(dcp, Shard(backend, plan)) if dcp else LocalMetadata(backend, plan)
        return SparseMetadata(rows, lengths, pages.table, shard, batch, picked)
