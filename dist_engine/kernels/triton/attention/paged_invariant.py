"""Paged attention in which a query row's bits depend only on its query and its keys.

The keys go in ranges of `RANGE` and tiles of `KEYS`, both counted from a request's start. Each range has a running
softmax of its own, and the ranges are merged in order. A key that a row does not see changes no bit of that.
So a decode can make each range a KV split and merge them afterwards, while a prefill merges as it goes.

Prefills and decodes run one compiled kernel, since another tile's shape could sum a row in another order.
`paged.py` explains the parameters.
"""

import triton
import triton.language as tl
from torch import Tensor

from dist_engine.kernels.precompile import launch
from dist_engine.kernels.triton.attention import work_item
from dist_engine.kernels.triton.attention.paged import (
    INF,
    LN2,
    AttentionWork,
    empty_softmax,
    kv_loop,
    load_rows,
    pipeline_stages,
    tile_widths,
)
from dist_engine.kernels.triton.launch import await_inputs, pdl

# Longer ranges leave a decode fewer programs, and shorter ones interrupt a prefill's pipeline more often.
RANGE = 1024
_RANGE = tl.constexpr(RANGE)


@triton.jit
def _merge(acc, running_max, denominator, range_acc, range_max, range_denominator):
    """Merge the next range into a running softmax. The multiply-adds are explicit, so both kernels round alike."""
    new_max = tl.maximum(running_max, range_max)
    rescale = tl.exp2(running_max - new_max)
    range_rescale = tl.exp2(range_max - new_max)
    acc = tl.fma(acc, tl.broadcast_to(rescale[:, None], acc.shape), range_acc * range_rescale[:, None])
    denominator = tl.fma(denominator, rescale, range_denominator * range_rescale)
    return acc, new_max, denominator


@triton.jit
def _store_result(acc, running_max, denominator, out, lse, token_heads, is_row, VALUE_DIM: tl.constexpr):
    columns = tl.arange(0, acc.shape[1])[None, :]
    divisor = tl.where(denominator > 0, denominator, 1.0)
    acc *= tl.div_rn(tl.full(divisor.shape, 1.0, tl.float32), divisor)[:, None]
    tl.store(out + token_heads[:, None] * VALUE_DIM + columns, acc, is_row[:, None] & (columns < VALUE_DIM))
    tl.store(lse + token_heads, tl.where(denominator > 0, (running_max + tl.log2(divisor)) * LN2, -INF), is_row)


@triton.jit(do_not_specialize=["window", "table_stride"])
def _attend(
    queries, keys, values, tables, kv_lens, items, out, lse, split_accs, split_stats, scale, window, table_stride,
    GROUP: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    MAIN_DIM: tl.constexpr, REST_DIM: tl.constexpr, VALUE_BLOCK: tl.constexpr, PAGE: tl.constexpr, WINDOW: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """An item that names a KV split fills one for each of its ranges, from that one on.

    A split is a running softmax: `split_accs` is [splits, heads, VALUE_BLOCK], and `split_stats` is [splits, heads,
    running max | denominator].
    """
    item = items + tl.program_id(0) // KV_HEADS * work_item.WIDTH
    kv_head = tl.program_id(0) % KV_HEADS
    request = tl.load(item + work_item.REQUEST)
    first_token = tl.load(item + work_item.FIRST_TOKEN)
    query_len = tl.load(item + work_item.QUERY_LEN)
    first_row = tl.load(item + work_item.FIRST_ROW)
    start = tl.load(item + work_item.KEY_START) // KEYS * KEYS
    stop = tl.load(item + work_item.KEY_STOP)
    first_split = tl.load(item + work_item.SPLIT)
    if query_len == 0:
        return
    kv_len = tl.load(kv_lens + request)
    stop = tl.minimum(stop, kv_len)
    await_inputs(PDL)

    rows = first_row + tl.arange(0, ROWS)
    tokens = tl.minimum(rows // GROUP, query_len - 1)
    heads = kv_head * GROUP + rows % GROUP
    q_positions = kv_len - query_len + tokens
    is_row = rows < query_len * GROUP
    token_heads = (first_token + tokens).to(tl.int64) * (KV_HEADS * GROUP) + heads
    q = load_rows(queries + token_heads * DIM, 0, MAIN_DIM, DIM)
    q_rest = load_rows(queries + token_heads * DIM, MAIN_DIM, REST_DIM, DIM) if REST_DIM else q
    table = tables + request.to(tl.int64) * table_stride
    keys += kv_head * DIM
    if values is not None:
        values += kv_head * VALUE_DIM

    # Every row of a prefill tile sees the keys up to its first token. A decode is faster with one loop, the masked.
    seen_by_all = tl.where(query_len > 1, (kv_len - query_len + first_row // GROUP + 1) // KEYS * KEYS, 0)
    merged_acc, merged_max, merged_denominator = empty_softmax(ROWS, VALUE_BLOCK)
    for key_range in range(start // _RANGE, tl.cdiv(stop, _RANGE)):
        range_start = tl.maximum(key_range * _RANGE, start)
        range_stop = tl.minimum((key_range + 1) * _RANGE, stop)
        acc, running_max, denominator = empty_softmax(ROWS, VALUE_BLOCK)
        if not WINDOW:
            unmasked_stop = tl.maximum(tl.minimum(seen_by_all, range_stop), range_start)
            acc, running_max, denominator = kv_loop(
                acc, running_max, denominator, q, q_rest, keys, values, table, q_positions, range_start, unmasked_stop,
                scale, window, KV_HEADS, DIM, VALUE_DIM, MAIN_DIM, REST_DIM, VALUE_BLOCK, PAGE, WINDOW, KEYS,
                MASKED=False,
            )  # fmt: skip
            range_start = unmasked_stop
        acc, running_max, denominator = kv_loop(
            acc, running_max, denominator, q, q_rest, keys, values, table, q_positions, range_start, range_stop,
            scale, window, KV_HEADS, DIM, VALUE_DIM, MAIN_DIM, REST_DIM, VALUE_BLOCK, PAGE, WINDOW, KEYS, MASKED=True,
        )  # fmt: skip
        if first_split < 0:
            merged_acc, merged_max, merged_denominator = _merge(
                merged_acc, merged_max, merged_denominator, acc, running_max, denominator
            )
        else:
            split = first_split + key_range - start // _RANGE
            split_heads = split.to(tl.int64) * (KV_HEADS * GROUP) + heads
            pointers = split_accs + split_heads[:, None] * VALUE_BLOCK + tl.arange(0, VALUE_BLOCK)[None, :]
            tl.store(pointers, acc, is_row[:, None])
            tl.store(split_stats + 2 * split_heads, running_max, is_row)
            tl.store(split_stats + 2 * split_heads + 1, denominator, is_row)
    if first_split < 0:
        _store_result(merged_acc, merged_max, merged_denominator, out, lse, token_heads, is_row, VALUE_DIM)


@triton.jit
def _merge_splits(
    split_accs, split_stats, split_ranges, out, lse,
    HEADS: tl.constexpr, VALUE_DIM: tl.constexpr, VALUE_BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program takes one head of one token."""
    token = tl.program_id(0)
    head = tl.program_id(1) + tl.arange(0, 1)
    start = tl.load(split_ranges + 2 * token)
    stop = tl.load(split_ranges + 2 * token + 1)
    await_inputs(PDL)  # even with nothing to merge: the next kernel waits for this one alone
    if start == stop:
        return
    acc, running_max, denominator = empty_softmax(1, VALUE_BLOCK)
    for split in tl.range(start, stop, loop_unroll_factor=4):  # so that several splits' loads are in flight
        split_head = split * HEADS + head
        range_acc = tl.load(split_accs + split_head[:, None] * VALUE_BLOCK + tl.arange(0, VALUE_BLOCK)[None, :])
        range_max = tl.load(split_stats + 2 * split_head)
        range_denominator = tl.load(split_stats + 2 * split_head + 1)
        acc, running_max, denominator = _merge(acc, running_max, denominator, range_acc, range_max, range_denominator)
    _store_result(acc, running_max, denominator, out, lse, token * HEADS + head, head < HEADS, VALUE_DIM)


def attend(
    q: Tensor,
    keys: Tensor,
    values: Tensor | None,
    table: Tensor,
    work: AttentionWork,
    out: Tensor,
    lse: Tensor,
    scale: float,
    window: int,
) -> None:
    """As `paged.attend`. Where a decode is split, its items must meet at the ends of ranges."""
    _, heads, dim = q.shape
    _, page, kv_heads, _ = keys.shape
    value_dim = out.shape[2]
    tiling = work.tiling
    main_dim, rest_dim, value_block = tile_widths(dim, value_dim)
    num_splits = max(work.num_splits, 1)
    split_accs = lse.new_empty(num_splits, heads, value_block)
    split_stats = lse.new_empty(num_splits, heads, 2)
    launch(_attend, len(work.items) * kv_heads)(
        q, keys, values, table, work.kv_lens, work.items, out, lse, split_accs, split_stats, scale / LN2.value, window,
        table.stride(0), heads // kv_heads, kv_heads, dim, value_dim, main_dim, rest_dim, value_block, page, window > 0,
        tiling.rows, tiling.keys, num_warps=tiling.warps, num_stages=pipeline_stages(keys, tiling), **pdl(q.device),
    )  # fmt: skip
    if work.split_ranges is not None:
        launch(_merge_splits, len(work.split_ranges), heads)(
            split_accs, split_stats, work.split_ranges, out, lse, heads, value_dim, value_block,
            num_warps=1, **pdl(q.device),
        )  # fmt: skip
