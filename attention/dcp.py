"""Decode context parallelism (DCP), as one wrapper around any backend.

Decode moves the queries to the keys: every rank attends over its own shard, and the results merge by LSE.
Prefill moves the keys to the queries, unless it is so short that its queries are the smaller, and go as decodes.
Which collectives run follows from global lengths, so all ranks agree.
Under `--deterministic` every token goes as a decode, since merged shards round differently from gathered keys.

Every cache that is put together here starts with a block of zeros, as the real one does: kernels read block 0 past
a request's end, and another request's NaN there would reach the output even with no weight.
"""

from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dist_engine.attention.contract import KVCache, LayerShape, starts_of, unroll
from dist_engine.attention.kv_format import KVFormat
from dist_engine.attention.metadata import MetadataBuilder, PagedKeys, Planner, Sequences, carve, runs_within
from dist_engine.attention.plans import AttentionPlan, AttentionState, BackendPlan, Segment, merge
from dist_engine.attention.shapes import RankShapes
from dist_engine.kernels.fixed_order import softmax_sum
from dist_engine.parallel.groups import Group
from dist_engine.parallel.layout import TokenLayout, ceil_div
from dist_engine.step import NULL_BLOCK

# A step moves at most so many prefill tokens as decodes, since each needs a row of the block table.
MAX_MOVED_TOKENS = 512
# Gathering fewer keys takes no longer than the decodes' second collective.
_MIN_PREFIX_TO_MOVE_QUERIES = 1024


class Shards(NamedTuple):
    """How a rank's DCP group shares each request's keys."""

    layout: TokenLayout
    group: Group
    max_len: int
    scratch: Tensor  # uint8, of `gather_scratch_shape`. All cache groups share it.


def gather_scratch_shape(block_bytes: int, layout: TokenLayout, max_len: int) -> tuple[int, int]:
    """Return the bytes for one layer of a full-length request, twice: as gathered, and as put in order."""
    return 2, (1 + layout.blocks_for(max_len)) * layout.dcp * block_bytes


class ShardedKeys:
    """Finds requests' keys in this rank's shard, or gathers them from all shards."""

    def __init__(self, shards: Shards, cached: LayerShape, read_heads: range, window: int | None = None) -> None:
        """`cached` is the shape that the cache has. Of its KV heads, this rank's own queries read `read_heads`."""
        self._shards = shards
        self._layout = shards.layout
        self._format = KVFormat(cached)
        self._read_heads = read_heads
        self._window = window

    def on_this_rank(self, sequences: Sequences, builder: MetadataBuilder) -> PagedKeys:
        num_blocks = self._layout.blocks_for(int(sequences.kv_lens.max()))
        table = builder.block_table("shard", sequences.rows, num_blocks)
        local_lens = self._layout.local_count(sequences.kv_lens, self._shards.group.rank)
        return PagedKeys(Sequences.numbered(sequences.query_lens, local_lens), table)

    def whole(self, sequences: Sequences, builder: MetadataBuilder) -> list[PagedKeys]:
        """Return all keys, in rounds of as many consecutive requests as the scratch holds."""
        room = self._layout.blocks_for(self._shards.max_len)
        runs = runs_within(self._layout.blocks_for(sequences.kv_lens), room)
        return [self._round(sequences[run], builder) for run in runs]

    def _round(self, sequences: Sequences, builder: MetadataBuilder) -> PagedKeys:
        layout = self._layout
        first_blocks = np.zeros(len(sequences), dtype=np.int64)
        if self._window:
            first_blocks = np.maximum(sequences.prefix_lens - self._window + 1, 0) // layout.span
        kv_lens = sequences.kv_lens - first_blocks * layout.span
        num_blocks = layout.blocks_for(kv_lens)
        # Each gathered block becomes `dcp` blocks of the scratch, so a request's table there is a plain count.
        entries = np.arange(ceil_div(int(kv_lens.max()), layout.block_size))
        table = (1 + starts_of(num_blocks)[:-1, None]) * layout.dcp + entries
        table[entries >= num_blocks[:, None] * layout.dcp] = NULL_BLOCK
        requests, offsets = unroll(num_blocks)
        rows, columns, scratch_table = builder.upload(
            "prefill", sequences.rows[requests], first_blocks[requests] + offsets, table
        )
        blocks = F.pad(builder.block_tables[rows, columns], (1, 0), value=NULL_BLOCK)
        return PagedKeys(
            Sequences.numbered(sequences.query_lens, kv_lens), scratch_table, partial(self._gather, blocks)
        )

    def _gather(self, blocks: Tensor, cache: KVCache) -> KVCache:
        """Return every rank's part of `blocks`, for the KV heads that this rank reads, with the tokens in order."""
        layout = self._layout
        stored = self._format.stored(cache)
        gather_scratch, order_scratch = self._shards.scratch.view(stored[0].dtype)
        shape = (len(stored), len(blocks), *cache.keys.shape[1:])
        local = carve(order_scratch, shape)
        for source, target in zip(stored, local, strict=True):
            torch.index_select(source, 0, blocks, out=target)
        # [rank, tensor, block, token, head, dim]
        gathered = self._shards.group.all_gather(local, out=carve(gather_scratch, (layout.dcp, *shape)))
        gathered = gathered.narrow(4, self._read_heads.start, len(self._read_heads))
        # [tensor, block, turn, rank, token, head, dim], where a turn deals `interleave` tokens to each rank.
        turns = gathered.unflatten(3, (layout.block_size // layout.interleave, -1)).permute(1, 2, 3, 0, 4, 5, 6)
        ordered = carve(order_scratch, turns.shape).copy_(turns)
        return self._format.view(ordered.view(len(stored), -1, cache.keys.shape[1], *ordered.shape[-2:]))


class HeadExchange:
    """A decode's two collectives. They carry equal shares, so each rank's heads are padded to the largest share."""

    def __init__(self, shapes: RankShapes, group: Group, device: torch.device) -> None:
        self._group = group
        self._num_own_heads = len(shapes.own.query)
        self._batch_invariant = shapes.group_layer.batch_invariant
        self._returns_lse = shapes.spec.sinks
        self._share = max(len(share.query) for share in shapes.shares)
        unpadded: list[int] = []  # where the group's heads lie among the padded ones
        padded: list[int] = []  # the group's head at each of those places. Padding repeats its first.
        for share in shapes.shares:
            unpadded += range(len(padded), len(padded) + len(share.query))
            padded += [head - shapes.group.query.start for head in share.query]
            padded += [0] * (self._share - len(share.query))
        self._is_even = len(unpadded) == len(padded)
        self._unpadded_heads = torch.tensor(unpadded, device=device)
        self._padded_heads = torch.tensor(padded, device=device)

    def gather_queries(self, q: Tensor) -> Tensor:
        """From this rank's heads to all of the group's."""
        if self._num_own_heads < self._share:
            q = F.pad(q, (0, 0, 0, self._share - self._num_own_heads))
        q = self._group.gather_heads(q)
        return q if self._is_even else q.index_select(1, self._unpadded_heads)

    def merge_shards(self, state: AttentionState) -> AttentionState:
        """From all the group's heads over this rank's shard, to this rank's heads over all shards."""
        output, lse = state
        assert lse is not None
        if not self._is_even:
            output = output.index_select(1, self._padded_heads)
            lse = lse.index_select(1, self._padded_heads)
        if self._batch_invariant:
            return self._merge_in_fixed_order(output, lse)
        output, lse = self._group.merge_shards(output, lse, return_lse=self._returns_lse)
        output = output[:, : self._num_own_heads].contiguous()
        if lse is None or not self._returns_lse:
            return AttentionState(output, None)
        return AttentionState(output, lse[:, : self._num_own_heads])

    def _merge_in_fixed_order(self, output: Tensor, lse: Tensor) -> AttentionState:
        """The group's own merge chooses its kernel by the size of the step, so here it only carries the data."""
        packed = torch.cat([output, lse.unsqueeze(-1)], dim=-1)
        by_rank = packed.unflatten(1, (self._group.size, self._share)).transpose(0, 1)
        shards = self._group.all_to_all(by_rank)[:, :, : self._num_own_heads]
        return AttentionState(*softmax_sum(shards[..., -1], shards[..., :-1], 0))


class ShardedDecodePlan(NamedTuple):
    exchange: HeadExchange
    shard: AttentionPlan  # of all the group's heads over this rank's keys, with the LSE

    def attend(self, q: Tensor, cache: KVCache) -> AttentionState:
        return self.exchange.merge_shards(self.shard.attend(self.exchange.gather_queries(q), cache))


class CopiedEdgePlan(NamedTuple):
    """A window of a shard, for a backend with no key ranges.

    The visible keys of the window's first block are copied out, and the later blocks are attended in place.
    """

    kv_format: KVFormat
    edge_blocks: Tensor  # [requests, 1]
    edge_slots: Tensor  # [requests, block size]
    edge: BackendPlan
    later: BackendPlan

    def attend(self, q: Tensor, cache: KVCache) -> AttentionState:
        copies = torch.stack([tensor[self.edge_blocks, self.edge_slots] for tensor in self.kv_format.stored(cache)])
        copies = F.pad(copies, (0, 0, 0, 0, 0, 0, 1, 0))  # the block of zeros
        on_edge = self.edge.attend(q, self.kv_format.view(copies))
        return merge(on_edge, self.later.attend(q, cache), self.kv_format.layer.batch_invariant)


class _NoHeadsPlan:
    """The prefill of a rank with no query heads, which only lends its keys."""

    def attend(self, q: Tensor, cache: KVCache) -> AttentionState:
        return AttentionState(q[..., : cache.values.shape[-1]], q.new_empty(q.shape[:2], dtype=torch.float32))


def attends_key_ranges(shapes: RankShapes) -> bool:
    """Whether this group's decodes under DCP take key ranges, if the backend has them.

    How many of a rank's keys a window covers varies by request, which a backend's one window cannot express.
    """
    layer = shapes.group_layer
    return shapes.spec.window is not None and not layer.latent and not layer.batch_invariant


class ShardedPlanner(Planner):
    def __init__(self, shapes: RankShapes, shards: Shards) -> None:
        self.own_layer = shapes.own_layer
        self._shapes = shapes
        self._shards = shards
        self._window = shapes.spec.window
        first_kv_head = shapes.own.kv.start - shapes.group.kv.start
        read_heads = range(first_kv_head, first_kv_head + len(shapes.own.kv))
        self.keys = ShardedKeys(shards, shapes.group_layer, read_heads, self._window)
        self.exchange = HeadExchange(shapes, shards.group, shards.scratch.device)
        self.output_shape = shapes.output_shape
        self.output_dtype = shapes.own_layer.dtype
        if self._window is None:
            self.sharing_layer = shapes.group_layer

    def plan(self, sequences: Sequences, builder: MetadataBuilder) -> list[Segment[AttentionPlan]]:
        sequences = sequences.drafts_as_decodes
        if self._shapes.group_layer.batch_invariant:
            sequences = sequences.by_token()
        segments: list[Segment[AttentionPlan]] = []
        for run, moves_queries in self._runs(sequences, builder):
            if moves_queries:
                shard = self._plan_shard(run.by_token(), builder)
                segments.append(Segment(run.num_tokens, ShardedDecodePlan(self.exchange, shard)))
                continue
            for keys in self.keys.whole(run, builder):
                segments.append(Segment(keys.sequences.num_tokens, self._plan_prefill(keys, builder), keys.gather_keys))
        return segments

    def _runs(self, sequences: Sequences, builder: MetadataBuilder) -> list[tuple[Sequences, bool]]:
        """Return runs of consecutive requests, each with whether its queries move, or else its keys."""
        if sequences.only_decodes:
            return [(sequences, True)]
        moves_queries = np.logical_and.accumulate(sequences.query_lens == 1)  # the leading decodes
        # Any other backend would read the shard once for each token.
        if builder.backend.capabilities.shared_prefixes and self._window is None:
            is_short = ~moves_queries & self._has_smaller_queries(sequences)
            moves_queries |= is_short & (np.cumsum(sequences.query_lens * is_short) <= MAX_MOVED_TOKENS)
        changes = np.flatnonzero(moves_queries[1:] != moves_queries[:-1]) + 1
        bounds = pairwise([0, *changes.tolist(), len(sequences)])
        return [(sequences[start:stop], bool(moves_queries[start])) for start, stop in bounds]

    def _has_smaller_queries(self, sequences: Sequences) -> np.ndarray:
        """Return for each request whether its queries and their float32 outputs are fewer bytes than its keys."""
        layer = self._shapes.group_layer
        query_bytes = layer.num_heads * (layer.head_dim * layer.dtype.itemsize + layer.value_dim * 4)
        is_smaller = sequences.query_lens * query_bytes < sequences.kv_lens * layer.key_bytes
        is_short = sequences.query_lens <= MAX_MOVED_TOKENS
        return is_smaller & is_short & (sequences.prefix_lens >= _MIN_PREFIX_TO_MOVE_QUERIES)

    def _plan_prefill(self, keys: PagedKeys, builder: MetadataBuilder) -> AttentionPlan:
        layer = self.own_layer
        if not layer.num_heads:
            return _NoHeadsPlan()
        return builder.plan("prefill", layer, keys, returns_lse=self._shapes.spec.sinks)

    def _plan_shard(self, decodes: Sequences, builder: MetadataBuilder) -> AttentionPlan:
        layer = self._shapes.group_layer
        if self._window is None:
            keys = self.keys.on_this_rank(decodes, builder)
            shared = builder.shared_keys(layer, decodes.rows, keys, self._shards.layout.dcp)
            return builder.plan("shard", layer, keys, returns_lse=True, shared=shared)
        window_starts = np.maximum(decodes.kv_lens - self._window, 0)
        key_starts = self._shards.layout.local_count(window_starts, self._shards.group.rank)
        if builder.backend.capabilities.key_ranges and attends_key_ranges(self._shapes):
            batch = builder.batch("shard", layer, self.keys.on_this_rank(decodes, builder), key_starts=key_starts)
            return builder.plan_batch("shard", batch, returns_lse=True)
        return self._plan_copied_edge(decodes, key_starts, builder)

    def _plan_copied_edge(self, decodes: Sequences, key_starts: np.ndarray, builder: MetadataBuilder) -> CopiedEdgePlan:
        layer = self._shapes.group_layer
        size = layer.block_size
        key_stops = self._shards.layout.local_count(decodes.kv_lens, self._shards.group.rank)
        edge_columns, edge_offsets = np.divmod(key_starts, size)
        edge_stops = np.minimum((edge_columns + 1) * size, key_stops)

        later_lens = key_stops - edge_stops
        later_table = builder.block_table(
            "later", decodes.rows, ceil_div(int(later_lens.max()), size), edge_columns + 1
        )
        later_keys = PagedKeys(Sequences.numbered(decodes.query_lens, later_lens), later_table)

        copies = 1 + np.arange(len(decodes))[:, None]  # a block for each request, after the block of zeros
        slots = np.minimum(edge_offsets[:, None] + np.arange(size), size - 1)
        edge_table, edge_slots = builder.upload("edge copies", copies, slots)
        edge_keys = PagedKeys(Sequences.numbered(decodes.query_lens, edge_stops - key_starts), edge_table)
        return CopiedEdgePlan(
            kv_format=KVFormat(layer),
            edge_blocks=builder.block_table("edge", decodes.rows, 1, edge_columns)[:, :1],
            edge_slots=edge_slots,
            edge=builder.plan("edge", layer, edge_keys, returns_lse=True),
            later=builder.plan("later", layer, later_keys, returns_lse=True),
        )
