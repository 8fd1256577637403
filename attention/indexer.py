"""The indexer's search, which finds the top k positions that each token of sparse attention attends to.

Top-k indices are positions in the request, int32 [tokens, top k], and -1 where it has fewer. They mean the same on
every rank and in every layer. Of equal scores the earlier position wins, so no layout changes a choice.

Under DCP a decode scores each rank's own keys. The global top k lie among the ranks' own top k, so the ranks exchange
those, and each finds the same indices in them. A prefill gathers the keys, as dense attention does.

Where the indexer pools its keys, all of this counts whole pools in place of tokens.
"""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dist_engine.attention.contract import KVCache, count_decodes, unroll
from dist_engine.attention.dcp import ShardedKeys
from dist_engine.attention.local import LocalKeys
from dist_engine.attention.metadata import MetadataBuilder, PagedKeys, Planner, Sequences, carve
from dist_engine.attention.plans import Segment
from dist_engine.attention.shapes import key_shard
from dist_engine.config.engine import EngineConfig
from dist_engine.config.model import IndexerSpec
from dist_engine.kernels import registry as kernels
from dist_engine.kernels.gpu import gpu_of
from dist_engine.kernels.indexer import ITEM, IndexWork, KeyShard, pooled_keys, tokens_in_tile
from dist_engine.parallel.groups import Group, Groups
from dist_engine.parallel.layout import TokenLayout, ceil_div

# The scratch for the scores, which takes as many tokens at a time as fit.
_SCORES_BYTES = 256 << 20
# Scoring splits its keys until there are about this many programs for each multiprocessor.
_PROGRAMS_PER_SM = 4
_SHORTEST_SPLIT = 256


def scores_bytes(config: EngineConfig) -> int:
    """Return the size of the scratch for the scores."""
    token_bytes = 4 * _padded(config.max_model_len)
    max_tokens = max(config.max_num_batched_tokens, config.max_num_seqs)
    return token_bytes * min(max(_SCORES_BYTES // token_bytes, 1), max_tokens)


def _padded(num_keys: int) -> int:
    return max(ceil_div(num_keys, _SHORTEST_SPLIT), 1) * _SHORTEST_SPLIT


class ScoringRound(NamedTuple):
    """As many tokens as the scratch holds scores for."""

    tokens: slice
    work: IndexWork
    kv_lens: Tensor  # int32 [tokens]
    scores: Tensor  # float32 [tokens, width], in the scratch


class Search(NamedTuple):
    """A search among keys that are on this rank."""

    rounds: list[ScoringRound]
    positions: Tensor  # int32 [width]: of a request's keys there
    top_k: int
    entries_per_key: int

    def best(self, q: Tensor, cache: KVCache, head_weights: Tensor) -> tuple[Tensor, Tensor]:
        """Return the scores and the positions of each token's top k."""
        keys = pooled_keys(cache.keys, self.entries_per_key, q.shape[2])
        results = []
        for tokens, work, kv_lens, scores in self.rounds:
            kernels.index_scores(q[tokens], head_weights[tokens], keys, work, scores)
            positions = self.positions[: scores.shape[1]].expand_as(scores)
            results.append(kernels.keep_top_k(scores, positions, kv_lens, self.top_k))
        if len(results) == 1:
            return results[0]
        top_scores, top_positions = zip(*results, strict=True)
        return torch.cat(top_scores), torch.cat(top_positions)


class DecodeSearch(NamedTuple):
    """Each rank of the DCP group searches its shard."""

    shard: Search
    dcp: Group

    def top_k_indices(self, q: Tensor, cache: KVCache, head_weights: Tensor) -> Tensor:
        scores, positions = self.shard.best(q, cache, head_weights)
        if self.dcp.size == 1:
            return positions
        gathered = self.dcp.all_gather(torch.stack([scores.view(torch.int32), positions]))  # [ranks, 2, tokens, k]
        scores, positions = gathered.permute(1, 2, 0, 3).flatten(2).contiguous()
        return kernels.keep_top_k(scores.view(torch.float32), positions, None, self.shard.top_k)[1]


class PrefillSearch(NamedTuple):
    """Every rank has all keys and would find the same indices, so each of `ranks` takes a share of the tokens."""

    own_share: Search  # with no rounds if no token is left for this rank
    ranks: Group

    def top_k_indices(self, q: Tensor, cache: KVCache, head_weights: Tensor) -> Tensor:
        if self.ranks.size == 1:
            return self.own_share.best(q, cache, head_weights)[1]
        share = ceil_div(len(q), self.ranks.size)
        if self.own_share.rounds:
            start = self.ranks.rank * share
            _, positions = self.own_share.best(q[start:], cache, head_weights[start:])
            positions = F.pad(positions, (0, 0, 0, share - len(positions)))
        else:
            positions = torch.zeros(share, self.own_share.top_k, dtype=torch.int32, device=q.device)
        return self.ranks.all_gather(positions).flatten(0, 1)[: len(q)]


IndexerPlan = DecodeSearch | PrefillSearch


class Searcher:
    """Plans searches over the keys of one shard, or over all keys."""

    def __init__(
        self, top_k: int, shard: KeyShard, max_len: int, scratch: Tensor, pool_size: int = 1, entries_per_key: int = 1
    ) -> None:
        """`shard`, `max_len` and the lengths that `plan` gets count tokens."""
        shard = shard.of_pools(pool_size)
        self._pool_size = pool_size
        self._entries_per_key = entries_per_key
        self._top_k = top_k
        self._scratch = scratch.view(torch.float32)
        self._widest = _padded(shard.max_keys(max_len // pool_size))
        self._positions = shard.positions(torch.arange(self._widest, dtype=torch.int32, device=scratch.device))

    def plan(self, tokens: Sequences, table: Tensor, builder: MetadataBuilder, tile: int) -> Search:
        """`tokens` has a sequence for each. Up to `tile` of one request are scored together, and share its loads."""
        if self._pool_size > 1:
            tokens = Sequences(tokens.rows, tokens.query_lens, tokens.kv_lens // self._pool_size)
        is_static = builder.buffers.persistent
        width = self._widest if is_static else _padded(int(tokens.kv_lens.max(initial=0)))
        tokens_per_round = len(self._scratch) // width
        rounds = []
        for start in range(0, len(tokens), tokens_per_round):
            in_round = tokens[start : start + tokens_per_round]
            items, kv_lens = builder.upload(f"scores {start}", self._items(in_round, tile, is_static), in_round.kv_lens)
            scores = carve(self._scratch, (len(in_round), width))
            work = IndexWork(table, items, tile)
            rounds.append(ScoringRound(slice(start, start + len(in_round)), work, kv_lens, scores))
        return Search(rounds, self._positions, self._top_k, self._entries_per_key)

    def _items(self, tokens: Sequences, tile: int, is_static: bool) -> np.ndarray:
        """Return the kernel's work items, whose columns `ITEM` names: each is a tile of tokens and a split of keys."""
        tile_starts = np.arange(len(tokens))
        if tile > 1:
            _, tokens_per_request = np.unique(tokens.rows, return_counts=True)
            _, offsets = unroll(tokens_per_request)
            tile_starts = np.flatnonzero(offsets % tile == 0)
        tile_sizes = np.diff(tile_starts, append=len(tokens))
        tile_kv_lens = tokens.kv_lens[tile_starts + tile_sizes - 1]

        num_programs = gpu_of(self._scratch.device).multiprocessors * _PROGRAMS_PER_SM
        split_len = _padded(ceil_div(int(tile_kv_lens.sum()), num_programs))
        tiles, splits = unroll(np.maximum(ceil_div(tile_kv_lens, split_len), 1))
        first_tokens = tile_starts[tiles]
        key_starts = splits * split_len
        key_stops = np.minimum(key_starts + split_len, tile_kv_lens[tiles])

        num_items = len(tokens) + num_programs if is_static else len(tiles)  # a graph's has room for any lengths
        items = np.zeros((num_items, len(ITEM)), dtype=np.int32)
        columns = [tokens.rows[first_tokens], first_tokens, tile_sizes[tiles], key_starts, key_stops]
        items[: len(tiles)] = np.stack(columns, axis=1)
        return items


class IndexerPlanner(Planner):
    def __init__(
        self, config: EngineConfig, spec: IndexerSpec, keys: LocalKeys | ShardedKeys, groups: Groups, scratch: Tensor
    ) -> None:
        self._top_k = spec.top_k
        self._keys = keys
        self._groups = groups
        self._tile = tokens_in_tile(spec.num_heads)
        own_shard = key_shard(TokenLayout.of(config), groups.dcp.rank)
        self._in_shard = Searcher(
            spec.top_k, own_shard, config.max_model_len, scratch, spec.pool_size, spec.entries_per_key
        )
        whole = KeyShard(config.settings.block_size)
        self._in_whole = Searcher(
            spec.top_k, whole, config.max_model_len, scratch, spec.pool_size, spec.entries_per_key
        )
        self.output_shape = (spec.top_k,)
        self.output_dtype = torch.int32

    def plan(self, sequences: Sequences, builder: MetadataBuilder) -> list[Segment[IndexerPlan]]:
        sequences = sequences.drafts_as_decodes
        segments: list[Segment[IndexerPlan]] = []
        num_decodes = count_decodes(sequences.query_lens)
        if num_decodes:
            keys = self._keys.on_this_rank(sequences[:num_decodes], builder)
            search = self._in_shard.plan(keys.sequences, keys.table, builder, tile=1)
            segments.append(Segment(num_decodes, DecodeSearch(search, self._groups.dcp)))
        if num_decodes < len(sequences):
            for keys in self._keys.whole(sequences[num_decodes:], builder):
                segments.append(Segment(keys.sequences.num_tokens, self._plan_prefill(keys, builder), keys.gather_keys))
        return segments

    def _plan_prefill(self, keys: PagedKeys, builder: MetadataBuilder) -> PrefillSearch:
        tokens = keys.sequences.by_token()
        # Up to the top k every key is chosen, which is too little work to share.
        ranks = self._groups.tp if tokens.kv_lens.max() > self._top_k else Group()
        share = ceil_div(len(tokens), ranks.size)
        own_tokens = tokens[ranks.rank * share : (ranks.rank + 1) * share]
        return PrefillSearch(self._in_whole.plan(own_tokens, keys.table, builder, self._tile), ranks)
