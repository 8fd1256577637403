"""The kernels around DeepSeek-V4's attention. `kernels/compressed.py` says what each computes.

| Parameter | Meaning |
| --- | --- |
| SPAN | The tokens that one entry of a block table covers, on all DCP ranks together |
| DCP, INTERLEAVE, rank | The shard of the pooled entries. All ranks have the window and the pool inputs. |
| ENTRIES | The pooled entries in a rank's block |
| ROPE | The columns that rotate |
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from dist_engine.kernels.compressed import KeyChoice, LayerCaches, Pooling, Tokens
from dist_engine.kernels.precompile import launch
from dist_engine.kernels.triton.launch import await_inputs, cdiv, next_power_of_2, pdl

_INF = tl.constexpr(float("inf"))
_FP8_MAX = tl.constexpr(448.0)
_TILE_HEADS = 8
_TILE_TOKENS = 8  # of a pool
_TILE_SLOTS = 1024


@triton.jit
def _rotated(x, cos_sin, DIM: tl.constexpr, ROPE: tl.constexpr, SIGN: tl.constexpr):
    """Rotate the last ROPE of the DIM columns of `x` [heads, padded dim]. `cos_sin` is a row of the RoPE table."""
    pairs = tl.arange(0, x.shape[1] // 2)[None, :] - (DIM - ROPE) // 2
    rotates = (pairs >= 0) & (pairs < ROPE // 2)
    cos = tl.load(cos_sin + pairs, rotates, 1.0)
    sin = tl.load(cos_sin + ROPE // 2 + pairs, rotates, 0.0) * SIGN
    first, second = tl.split(tl.reshape(x, [x.shape[0], x.shape[1] // 2, 2]))
    return tl.reshape(tl.join(first * cos - second * sin, second * cos + first * sin), x.shape)


@triton.jit
def _normalized(x, eps, DIM: tl.constexpr):
    return x * tl.rsqrt(tl.sum(x * x, 1) / DIM + eps)[:, None]


@triton.jit
def _store_entry(cache, slot, x, cos_sin, norm, eps, DIM: tl.constexpr, ROPE: tl.constexpr):
    """Normalise, rotate and cache `x` [1, padded dim]."""
    columns = tl.arange(0, x.shape[1])[None, :]
    x = _normalized(x, eps, DIM) * tl.load(norm + columns, columns < DIM, 0.0).to(tl.float32)
    x = _rotated(x, cos_sin, DIM, ROPE, 1.0)
    if cache.dtype.element_ty.primitive_bitwidth == 8:
        x = tl.clamp(x, -_FP8_MAX, _FP8_MAX, propagate_nan=tl.PropagateNan.ALL)
    tl.store(cache + slot.to(tl.int64) * DIM + columns, x.to(cache.dtype.element_ty), columns < DIM)


@triton.jit
def _token_slots(table, positions, mask, SPAN: tl.constexpr):
    """Return the slots in a cache that has every token. `table` is a request's row."""
    return tl.load(table + positions // SPAN, mask, 0) * SPAN + positions % SPAN


@triton.jit
def _pooled_slots(
    table, last_positions, mask, SPAN: tl.constexpr, DCP: tl.constexpr, INTERLEAVE: tl.constexpr, ENTRIES: tl.constexpr
):
    """Return the slots of the pools that end at these positions, which this rank must own."""
    local_index = last_positions % SPAN // (INTERLEAVE * DCP) * INTERLEAVE + last_positions % INTERLEAVE
    return tl.load(table + last_positions // SPAN, mask, 0) * ENTRIES + local_index // (SPAN // DCP // ENTRIES)


@triton.jit
def _head_tile(tile, HEADS: tl.constexpr, DIM: tl.constexpr, TILE_HEADS: tl.constexpr):
    """Return the offsets of a tile of one token's heads, and their mask."""
    heads = tile * TILE_HEADS + tl.arange(0, TILE_HEADS)[:, None]
    columns = tl.arange(0, triton.next_power_of_2(DIM))[None, :]
    return heads * DIM + columns, (heads < HEADS) & (columns < DIM)


@triton.jit(do_not_specialize=["table_stride"])
def _rotate_and_store(
    q, kv, indexer_q, pool_inputs, rows, positions, new_q, new_indexer_q, window, window_tables, inputs, inputs_tables,
    rope_table, kv_norm, eps, table_stride,
    Q_STRIDE: tl.constexpr, KV_STRIDE: tl.constexpr, INDEXER_STRIDE: tl.constexpr, INPUTS_STRIDE: tl.constexpr,
    HEADS: tl.constexpr, DIM: tl.constexpr, INDEXER_HEADS: tl.constexpr, INDEXER_DIM: tl.constexpr,
    INPUT_WIDTH: tl.constexpr, ROPE: tl.constexpr, SPAN: tl.constexpr, TILE_HEADS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A token has a program for its caches, and one for each tile of its heads and then of the indexer's."""
    token = tl.program_id(0).to(tl.int64)
    tile = tl.program_id(1) - 1
    head_tiles: tl.constexpr = (HEADS + TILE_HEADS - 1) // TILE_HEADS
    await_inputs(PDL)
    position = tl.load(positions + token)
    cos_sin = rope_table + position.to(tl.int64) * ROPE
    if tile < 0:
        row = tl.load(rows + token).to(tl.int64)
        if row >= 0:
            columns = tl.arange(0, triton.next_power_of_2(DIM))[None, :]
            entry = tl.load(kv + token * KV_STRIDE + columns, columns < DIM, 0.0).to(tl.float32)
            slot = _token_slots(window_tables + row * table_stride, position, row >= 0, SPAN)
            _store_entry(window, slot, entry, cos_sin, kv_norm, eps, DIM, ROPE)
            if pool_inputs is not None:
                input_columns = tl.arange(0, triton.next_power_of_2(INPUT_WIDTH))
                copied = tl.load(pool_inputs + token * INPUTS_STRIDE + input_columns, input_columns < INPUT_WIDTH)
                input_slot = _token_slots(inputs_tables + row * table_stride, position, row >= 0, SPAN).to(tl.int64)
                tl.store(inputs + input_slot * INPUT_WIDTH + input_columns, copied, input_columns < INPUT_WIDTH)
    elif tile < head_tiles:
        offsets, mask = _head_tile(tile, HEADS, DIM, TILE_HEADS)
        x = _normalized(tl.load(q + token * Q_STRIDE + offsets, mask, 0.0).to(tl.float32), eps, DIM)
        tl.store(new_q + token * (HEADS * DIM) + offsets, _rotated(x, cos_sin, DIM, ROPE, 1.0), mask)
    elif indexer_q is not None:
        small_offsets, small_mask = _head_tile(tile - head_tiles, INDEXER_HEADS, INDEXER_DIM, 4 * TILE_HEADS)
        small = tl.load(indexer_q + token * INDEXER_STRIDE + small_offsets, small_mask, 0.0).to(tl.float32)
        small = _rotated(small, cos_sin, INDEXER_DIM, ROPE, 1.0)
        tl.store(new_indexer_q + token * (INDEXER_HEADS * INDEXER_DIM) + small_offsets, small, small_mask)


def _row_stride(x: Tensor | None) -> int:
    return 0 if x is None else x.stride(0)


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
    num_tokens, heads, dim = q.shape
    _, indexer_heads, indexer_dim = (0, 0, 0) if indexer_q is None else indexer_q.shape
    new_q = q.new_empty(q.shape)
    new_indexer_q = None if indexer_q is None else q.new_empty(indexer_q.shape)
    window = caches.window
    inputs = caches.pool_inputs or window
    num_tiles = cdiv(heads, _TILE_HEADS) + cdiv(indexer_heads, 4 * _TILE_HEADS)
    launch(_rotate_and_store, num_tokens, 1 + num_tiles)(
        q, kv, indexer_q, pool_inputs, *tokens, new_q, new_indexer_q, window.entries, window.table, inputs.entries,
        inputs.table, rope_table, kv_norm, eps, window.table.stride(0),
        q.stride(0), kv.stride(0), _row_stride(indexer_q), _row_stride(pool_inputs), heads, dim, indexer_heads,
        indexer_dim, inputs.entries.shape[3], rope_table.shape[1], window.shard.block_size, _TILE_HEADS,
        **pdl(q.device),
    )  # fmt: skip
    return new_q, new_indexer_q


@triton.jit
def _weighted_sum(
    inputs, table, position_bias, last_position,
    INPUT_WIDTH: tl.constexpr, DIM: tl.constexpr, POOL: tl.constexpr, POOLS: tl.constexpr, SPAN: tl.constexpr,
    TOKENS: tl.constexpr,
):  # fmt: skip
    """Return [1, padded dim]. An entry reads POOLS pools. Each place of a tile has a running softmax of its own."""
    columns = tl.arange(0, triton.next_power_of_2(DIM))[None, :]
    running_max = tl.full([TOKENS, triton.next_power_of_2(DIM)], -1e30, tl.float32)
    denominator = tl.zeros_like(running_max)
    acc = tl.zeros_like(running_max)
    for start in range(0, POOLS * POOL, TOKENS):
        offsets = start + tl.arange(0, TOKENS)[:, None]
        positions = last_position + 1 - POOLS * POOL + offsets
        mask = (positions >= 0) & (columns < DIM)
        own_columns = offsets // POOL * DIM + columns
        values = inputs + _token_slots(table, positions, positions >= 0, SPAN).to(tl.int64) * INPUT_WIDTH + own_columns
        gates = tl.load(values + POOLS * DIM, mask, 0.0).to(tl.float32)
        gates += tl.load(position_bias + offsets % POOL * (POOLS * DIM) + own_columns, mask, 0.0)
        gates = tl.where(positions >= 0, gates, -_INF)
        new_max = tl.maximum(running_max, gates)
        rescale = tl.exp(running_max - new_max)
        weights = tl.exp(gates - new_max)
        acc = acc * rescale + weights * tl.load(values, mask, 0.0).to(tl.float32)
        denominator = denominator * rescale + weights
        running_max = new_max
    shares = tl.exp(running_max - tl.max(running_max, 0)[None, :])
    return (tl.sum(acc * shares, 0) / tl.sum(denominator * shares, 0))[None, :]


@triton.jit(do_not_specialize=["table_stride", "rank"])
def _pool_entries(
    rows, positions, inputs, inputs_tables, pooled, pooled_tables, position_bias, norm, indexer, indexer_tables,
    indexer_bias, indexer_norm, rope_table, eps, table_stride, rank,
    INPUT_WIDTH: tl.constexpr, DIM: tl.constexpr, INDEXER_DIM: tl.constexpr, INDEXER_COLUMN: tl.constexpr,
    POOL: tl.constexpr, POOLS: tl.constexpr, ROPE: tl.constexpr, SPAN: tl.constexpr, DCP: tl.constexpr,
    INTERLEAVE: tl.constexpr, ENTRIES: tl.constexpr, TOKENS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A token has a program for attention's entry, and one for any indexer's. Most end at once."""
    await_inputs(PDL)
    row = tl.load(rows + tl.program_id(0)).to(tl.int64)
    position = tl.load(positions + tl.program_id(0))
    if (row < 0) | (position % POOL != POOL - 1) | (position // INTERLEAVE % DCP != rank):
        return
    cos_sin = rope_table + (position + 1 - POOL).to(tl.int64) * ROPE
    table = inputs_tables + row * table_stride
    if tl.program_id(1) == 0:
        entry = _weighted_sum(inputs, table, position_bias, position, INPUT_WIDTH, DIM, POOL, POOLS, SPAN, TOKENS)
        slot = _pooled_slots(pooled_tables + row * table_stride, position, row >= 0, SPAN, DCP, INTERLEAVE, ENTRIES)
        _store_entry(pooled, slot, entry, cos_sin, norm, eps, DIM, ROPE)
    elif INDEXER_DIM:
        own_inputs = inputs + INDEXER_COLUMN
        key = _weighted_sum(
            own_inputs, table, indexer_bias, position, INPUT_WIDTH, INDEXER_DIM, POOL, POOLS, SPAN, TOKENS
        )
        own_table = indexer_tables + row * table_stride
        key_slot = _pooled_slots(own_table, position, row >= 0, SPAN, DCP, INTERLEAVE, ENTRIES)
        _store_entry(indexer, key_slot, key, cos_sin, indexer_norm, eps, INDEXER_DIM, ROPE)


def pool_entries(
    rope_table: Tensor, tokens: Tokens, caches: LayerCaches, poolings: Sequence[Pooling], eps: float
) -> None:
    inputs = caches.pool_inputs
    pooled = caches.pooled
    assert inputs and pooled
    indexer = caches.indexer or pooled
    first = poolings[0]
    last = poolings[-1]
    pool_size, gates_width = first.position_bias.shape
    dim = len(first.norm)
    num_pools = gates_width // dim
    launch(_pool_entries, len(tokens.rows), len(poolings))(
        *tokens, inputs.entries, inputs.table, pooled.entries, pooled.table, first.position_bias, first.norm,
        indexer.entries, indexer.table, last.position_bias, last.norm, rope_table, eps, inputs.table.stride(0),
        pooled.shard.rank,
        inputs.entries.shape[3], dim, len(last.norm) if caches.indexer else 0, last.first_column, pool_size, num_pools,
        rope_table.shape[1], inputs.shard.block_size, pooled.shard.dcp, pooled.shard.interleave,
        pooled.entries.shape[1], min(_TILE_TOKENS, num_pools * pool_size), num_warps=8, **pdl(rope_table.device),
    )  # fmt: skip


@triton.jit(do_not_specialize=["window_start", "pooled_start", "width", "table_stride", "rank"])
def _list_slots(
    slots, counts, rows, positions, top_k_indices, window_tables, pooled_tables, window_start, pooled_start, width,
    table_stride, rank,
    WINDOW: tl.constexpr, POOL: tl.constexpr, SPAN: tl.constexpr, DCP: tl.constexpr, INTERLEAVE: tl.constexpr,
    ENTRIES: tl.constexpr, TILE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program takes one token."""
    token = tl.program_id(0).to(tl.int64)
    own_slots = slots + token * width
    await_inputs(PDL)
    table_start = tl.load(rows + token).to(tl.int64) * table_stride
    length = tl.load(positions + token) + 1
    count = tl.minimum(length, WINDOW)
    for start in range(0, count, TILE):
        columns = start + tl.arange(0, TILE)
        in_window = _token_slots(window_tables + table_start, length - count + columns, columns < count, SPAN)
        tl.store(own_slots + columns, window_start + in_window, columns < count)
    if POOL:
        num_candidates = width - WINDOW
        if top_k_indices is None:
            num_candidates = tl.minimum(num_candidates, length // POOL)
        for start in range(0, num_candidates, TILE):
            pools = start + tl.arange(0, TILE)
            is_seen = pools < num_candidates
            if top_k_indices is not None:
                pools = tl.load(top_k_indices + token * num_candidates + pools, is_seen, -1)
            last_positions = (pools + 1) * POOL - 1
            is_seen &= (pools >= 0) & (last_positions < length) & (last_positions // INTERLEAVE % DCP == rank)
            pooled = _pooled_slots(pooled_tables + table_start, last_positions, is_seen, SPAN, DCP, INTERLEAVE, ENTRIES)
            tl.store(own_slots + count + tl.cumsum(is_seen.to(tl.int32)) - 1, pooled_start + pooled, is_seen)
            count += tl.sum(is_seen.to(tl.int32))
    tl.store(counts + token, count)
    for start in range(count, width, TILE):
        rest = start + tl.arange(0, TILE)
        tl.store(own_slots + rest, 0, rest < width)


def list_slots(slots: Tensor, counts: Tensor, tokens: Tokens, caches: LayerCaches, choice: KeyChoice) -> None:
    _, window_start, pooled_start = caches.joined()
    window = caches.window
    pooled = caches.pooled or window
    launch(_list_slots, len(slots))(
        slots, counts, *tokens, choice.top_k_indices, window.table, pooled.table, window_start, pooled_start,
        slots.shape[1], window.table.stride(0), pooled.shard.rank,
        choice.window, choice.pool_size, window.shard.block_size, pooled.shard.dcp, pooled.shard.interleave,
        pooled.entries.shape[1], _TILE_SLOTS, num_warps=8, **pdl(slots.device),
    )  # fmt: skip


@triton.jit
def _finish_heads(
    out, lse, sinks, positions, rope_table, finished,
    HEADS: tl.constexpr, DIM: tl.constexpr, ROPE: tl.constexpr, TILE_HEADS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    offsets, mask = _head_tile(tl.program_id(1), HEADS, DIM, TILE_HEADS)
    offsets += token * (HEADS * DIM)
    heads = tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS)[:, None]
    own_sinks = tl.load(sinks + heads, heads < HEADS, 0.0)
    await_inputs(PDL)
    shares = tl.sigmoid(tl.load(lse + token * HEADS + heads, heads < HEADS, 0.0) - own_sinks)
    x = tl.load(out + offsets, mask, 0.0).to(tl.float32) * shares
    cos_sin = rope_table + tl.load(positions + token).to(tl.int64) * ROPE
    tl.store(finished + offsets, _rotated(x, cos_sin, DIM, ROPE, -1.0), mask)


def finish_heads(
    out: Tensor, lse: Tensor, sinks: Tensor, positions: Tensor, rope_table: Tensor, dtype: torch.dtype
) -> Tensor:
    tokens, heads, dim = out.shape
    finished = out.new_empty(out.shape, dtype=dtype)
    tile_heads = min(next_power_of_2(heads), _TILE_HEADS)
    launch(_finish_heads, tokens, cdiv(heads, tile_heads))(
        out.contiguous(), lse.contiguous(), sinks, positions, rope_table, finished,
        heads, dim, rope_table.shape[1], tile_heads, **pdl(out.device),
    )  # fmt: skip
    return finished
