"""DeepSeek-V4's attention, around the backend's call: writing the caches, listing a query's keys, and finishing.

A token's entry is both its key and its value. It stays for the window. Each pool of tokens also makes one pooled
entry, which stays for good, and belongs to the pool's last token. With pools of 4 and a window of 5, at position 10:

    position          0  1  2  3  4  5  6  7  8  9 10
    window                              x  x  x  x  x
    pooled entries             x           x

In all of these, `rope_table` is a `Rotary`'s. It rotates the last columns of a head, in neighbouring pairs.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dist_engine.kernels.fp8 import as_bytes, saturated
from dist_engine.kernels.indexer import KeyShard
from dist_engine.kernels.rotary import rotate
from dist_engine.kernels.sinks import apply_sinks


class Tokens(NamedTuple):
    """Each is int32 [tokens]."""

    rows: Tensor  # in the block tables. A token of padding has -1, and writes nothing.
    positions: Tensor


class PagedEntries(NamedTuple):
    """One layer's cache, with all that finds an entry in it."""

    entries: Tensor  # [blocks, entries in a block, 1, width]
    table: Tensor  # int32 [rows, blocks]
    shard: KeyShard  # in tokens

    def slots(self, rows: Tensor, positions: Tensor) -> Tensor:
        """Return where the entries of these tokens lie, or -1 for another rank's, or for a row or position below 0."""
        block_size, dcp, interleave, rank = self.shard
        entries_per_block = self.entries.shape[1]
        is_here = (rows >= 0) & (positions >= 0) & (positions // interleave % dcp == rank)
        local_index = torch.where(is_here, positions // (interleave * dcp) * interleave + positions % interleave, 0)
        blocks = self.table[rows.clamp(min=0), local_index // block_size]
        places = local_index % block_size // (block_size // entries_per_block)
        return torch.where(is_here, blocks * entries_per_block + places, -1)

    def write(self, tokens: Tokens, values: Tensor) -> None:
        """`values` is [tokens, width]."""
        slots = self.slots(*tokens)
        is_stored = slots >= 0
        stored = saturated(values[is_stored], self.entries.dtype)
        as_bytes(self.entries).flatten(0, 2).index_copy_(0, slots[is_stored].long(), as_bytes(stored))


class LayerCaches(NamedTuple):
    """A layer with only a window has no other. Their tables are columns of one matrix, as in `BlockTables`."""

    window: PagedEntries
    pool_inputs: PagedEntries | None = None  # of the last tokens, which a pool can still need
    pooled: PagedEntries | None = None
    indexer: PagedEntries | None = None  # its pooled keys

    @classmethod
    def by_name(cls, caches: Mapping[Any, PagedEntries]) -> "LayerCaches":
        """The keys are the names of `CacheSpec`s."""
        return cls(caches["kv"], caches.get("pool_inputs"), caches.get("pooled"), caches.get("indexer"))

    def joined(self) -> tuple[Tensor, int, int]:
        """Return one view [entries, 1, 1, width] of the window's and the pooled entries, and where each starts in it.

        All caches lie in one memory, so a backend can read both as one cache, in one call.
        """
        window = self.window.entries
        pooled = (self.pooled or self.window).entries
        width = window.shape[3]
        start = min(int(window.storage_offset()), int(pooled.storage_offset()))
        window_start = (int(window.storage_offset()) - start) // width
        pooled_start = (int(pooled.storage_offset()) - start) // width
        num_entries = max(window_start + window.numel() // width, pooled_start + pooled.numel() // width)
        view = window.as_strided((num_entries, 1, 1, width), (width, width, width, 1), start)
        return view, window_start, pooled_start


class Pooling(NamedTuple):
    """The weights that make one kind of pooled entry, whose width is that of `norm`.

    A token's inputs are its values and then its gates. If pools overlap, each of those is two entries wide: the first
    half is for the next pool, and the second for the token's own.
    """

    first_column: int  # of those inputs, in an entry of `pool_inputs`
    position_bias: Tensor  # float32 [pool size, the gates' width]
    norm: Tensor


class KeyChoice(NamedTuple):
    """Which entries a query sees."""

    window: int  # 0 on a DCP rank that leaves the window to another
    pool_size: int  # 0 with no pooled entries
    top_k_indices: Tensor | None = None  # int32 [tokens, top k]: of pools. With None, it sees all that are finished.


def _rotated(x: Tensor, rope_table: Tensor, positions: Tensor, backwards: bool = False) -> Tensor:
    """`x` is [tokens, heads, dim]. The result is float32."""
    cos, sin = rope_table.index_select(0, positions).unsqueeze(1).chunk(2, dim=2)
    cos_sin = torch.cat([cos, -sin if backwards else sin], dim=2)
    return rotate(x, cos_sin, x.shape[2] - rope_table.shape[1], interleaved=True)


def _normalized(x: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x.float(), x.shape[-1:], eps=eps)


def rotate_and_store(
    q: Tensor,
    kv: Tensor,
    indexer_q: Tensor | None,
    pool_inputs: Tensor | None,
    tokens: Tokens,
    caches: LayerCaches,
    rope_table: Tensor,
    kv_norm: Tensor,
    eps: float,
) -> tuple[Tensor, Tensor | None]:
    """Cache each token's entry and its pool inputs. Return the queries and the indexer's, rotated.

    The queries are [tokens, heads, dim], and the others [tokens, width]. `q` and `kv` are normalised first.
    """
    positions = tokens.positions
    entries = _rotated((_normalized(kv, eps) * kv_norm).unsqueeze(1), rope_table, positions)
    caches.window.write(tokens, entries.squeeze(1))
    if caches.pool_inputs and pool_inputs is not None:
        caches.pool_inputs.write(tokens, pool_inputs)
    if indexer_q is not None:
        indexer_q = _rotated(indexer_q, rope_table, positions).to(q.dtype)
    return _rotated(_normalized(q, eps), rope_table, positions).to(q.dtype), indexer_q


def pool_entries(
    rope_table: Tensor, tokens: Tokens, caches: LayerCaches, poolings: Sequence[Pooling], eps: float
) -> None:
    """Cache the entries of the pools that these tokens finish. `poolings` has attention's, and then any indexer's.

    An entry is the sum of its tokens' values, weighted in each column by a softmax of their gates. It is normalised,
    and rotated by its pool's first position.
    """
    assert caches.pool_inputs
    pool_size = len(poolings[0].position_bias)
    is_last = (tokens.rows >= 0) & (tokens.positions % pool_size == pool_size - 1)
    last_tokens = Tokens(tokens.rows[is_last], tokens.positions[is_last])
    for pooling, target in zip(poolings, (caches.pooled, caches.indexer), strict=False):
        assert target
        pooled = _normalized(_weighted_sums(last_tokens, caches.pool_inputs, pooling), eps) * pooling.norm
        first_positions = last_tokens.positions - (pool_size - 1)
        target.write(last_tokens, _rotated(pooled.unsqueeze(1), rope_table, first_positions).squeeze(1))


def _weighted_sums(last_tokens: Tokens, inputs: PagedEntries, pooling: Pooling) -> Tensor:
    pool_size, gates_width = pooling.position_bias.shape
    num_pools = gates_width // len(pooling.norm)  # that an entry reads
    offsets = torch.arange(1 - num_pools * pool_size, 1, device=pooling.norm.device)
    slots = inputs.slots(last_tokens.rows[:, None], last_tokens.positions[:, None] + offsets)
    read = inputs.entries.flatten(0, 2)[slots.clamp(min=0)].narrow(2, pooling.first_column, 2 * gates_width)
    values, gates = read.float().chunk(2, dim=2)
    gates = (gates + pooling.position_bias.repeat(num_pools, 1)).masked_fill(slots.unsqueeze(2) < 0, -torch.inf)

    def own_columns(x: Tensor) -> Tensor:
        pools = x.split(pool_size, dim=1)
        return torch.cat([pool.chunk(num_pools, dim=2)[index] for index, pool in enumerate(pools)], dim=1)

    return (own_columns(gates).softmax(dim=1) * own_columns(values)).sum(dim=1)


def list_slots(slots: Tensor, counts: Tensor, tokens: Tokens, caches: LayerCaches, choice: KeyChoice) -> None:
    """Fill `slots` [tokens, width] with each query's entries in `caches.joined()`, and `counts` with how many.

    The window comes first. The rest of a row is 0.
    """
    _, window_start, pooled_start = caches.joined()
    rows = tokens.rows[:, None]
    lengths = tokens.positions[:, None] + 1
    columns = torch.arange(slots.shape[1], device=slots.device)
    in_window = caches.window.slots(rows, lengths - choice.window + columns[: choice.window])
    listed = torch.where(in_window >= 0, window_start + in_window, -1)
    if caches.pooled:
        pools = columns[: slots.shape[1] - choice.window] if choice.top_k_indices is None else choice.top_k_indices
        last_positions = (pools + 1) * choice.pool_size - 1
        pooled = caches.pooled.slots(rows, torch.where(last_positions < lengths, last_positions, -1))
        listed = torch.cat([listed, torch.where(pooled >= 0, pooled_start + pooled, -1)], dim=1)
    seen_first = (listed < 0).byte().argsort(dim=1, stable=True)
    slots.copy_(listed.gather(1, seen_first).clamp(min=0))
    counts.copy_((listed >= 0).sum(dim=1))


def finish_heads(
    out: Tensor, lse: Tensor, sinks: Tensor, positions: Tensor, rope_table: Tensor, dtype: torch.dtype
) -> Tensor:
    """Apply the sinks to `out` [tokens, heads, dim]. The values were rotated, so rotate it back by its position."""
    return _rotated(apply_sinks(out.float(), lse, sinks), rope_table, positions, backwards=True).to(dtype)
