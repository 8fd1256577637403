"""Paged attention for groups of tokens that read the same keys: a shared prefix, drafts, or a long prefill's KV splits.

Its work items differ from those of `work_item.py` in three columns:

| Column | Here |
| --- | --- |
| FIRST_TOKEN, QUERY_LEN | The group's run in `order`, which lists tokens of the batch |
| SPLIT | Which of each token's own KV splits it fills, or -1 if the item covers all their keys |

`paged.py` explains the parameters.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from dist_engine.kernels.precompile import launch
from dist_engine.kernels.triton.attention import work_item
from dist_engine.kernels.triton.attention.paged import (
    LN2,
    AttentionTiling,
    empty_softmax,
    finish_softmax,
    kv_loop,
    load_rows,
    pipeline_stages,
    tile_widths,
)
from dist_engine.kernels.triton.launch import await_inputs, pdl


class GroupWork(NamedTuple):
    """The work items of one launch. All tensors are int32."""

    items: Tensor  # [items, work_item.WIDTH]
    num_items: Tensor  # [1]: how many of them are not padding
    tiling: AttentionTiling
    order: Tensor
    kv_lens: Tensor  # [tokens]: how many keys each sees
    split_ranges: Tensor  # [tokens, 2]: each one's KV splits in the scratch


class AttentionResults(NamedTuple):
    """Where several launches leave their results, until `merge_splits` completes the first two."""

    out: Tensor  # [tokens, heads, value dim]
    lse: Tensor  # float32 [tokens, heads]
    split_outs: Tensor  # from `new_split_scratch`
    split_lses: Tensor


@triton.jit(do_not_specialize=["window", "table_stride"])
def _attend(
    queries, keys, values, tables, kv_lens, items, order, split_ranges, out, lse, split_outs, split_lses, scale, window,
    table_stride, GROUP: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    MAIN_DIM: tl.constexpr, REST_DIM: tl.constexpr, VALUE_BLOCK: tl.constexpr, PAGE: tl.constexpr, WINDOW: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    item = items + tl.program_id(0) // KV_HEADS * work_item.WIDTH
    kv_head = tl.program_id(0) % KV_HEADS
    request = tl.load(item + work_item.REQUEST)
    first_token = tl.load(item + work_item.FIRST_TOKEN)
    num_tokens = tl.load(item + work_item.QUERY_LEN)
    first_row = tl.load(item + work_item.FIRST_ROW)
    start = tl.load(item + work_item.KEY_START)
    stop = tl.load(item + work_item.KEY_STOP)
    split = tl.load(item + work_item.SPLIT)
    if num_tokens == 0:
        if tl.program_id(0) == 0:  # the launch is all padding, and the next kernel waits for this one alone
            await_inputs(PDL)
        return

    rows = first_row + tl.arange(0, ROWS)
    tokens = tl.load(order + first_token + tl.minimum(rows // GROUP, num_tokens - 1))
    heads = kv_head * GROUP + rows % GROUP
    row_lens = tl.load(kv_lens + tokens)
    stop = tl.minimum(stop, tl.max(row_lens, 0))
    table = tables + request.to(tl.int64) * table_stride
    keys += kv_head * DIM
    if values is not None:
        values += kv_head * VALUE_DIM
    await_inputs(PDL)
    token_heads = tokens.to(tl.int64) * (KV_HEADS * GROUP) + heads
    q = load_rows(queries + token_heads * DIM, 0, MAIN_DIM, DIM)
    q_rest = load_rows(queries + token_heads * DIM, MAIN_DIM, REST_DIM, DIM) if REST_DIM else q

    acc, running_max, denominator = empty_softmax(ROWS, VALUE_BLOCK)
    if ROWS > 16 and not WINDOW:  # with so many rows, arithmetic sets the time, and so the masks count
        seen_by_all = tl.maximum(tl.minimum(tl.min(row_lens, 0), stop) - start, 0)
        unmasked_stop = start + seen_by_all // KEYS * KEYS
        acc, running_max, denominator = kv_loop(
            acc, running_max, denominator, q, q_rest, keys, values, table, row_lens - 1, start, unmasked_stop, scale,
            window, KV_HEADS, DIM, VALUE_DIM, MAIN_DIM, REST_DIM, VALUE_BLOCK, PAGE, WINDOW, KEYS, MASKED=False,
        )  # fmt: skip
        start = unmasked_stop
    acc, running_max, denominator = kv_loop(
        acc, running_max, denominator, q, q_rest, keys, values, table, row_lens - 1, start, stop, scale, window,
        KV_HEADS, DIM, VALUE_DIM, MAIN_DIM, REST_DIM, VALUE_BLOCK, PAGE, WINDOW, KEYS, MASKED=True,
    )  # fmt: skip

    acc, row_lses = finish_softmax(acc, running_max, denominator)
    columns = tl.arange(0, VALUE_BLOCK)[None, :]
    is_row = rows < num_tokens * GROUP
    mask = is_row[:, None] & (columns < VALUE_DIM)
    if split < 0:
        tl.store(out + token_heads[:, None] * VALUE_DIM + columns, acc, mask)
        tl.store(lse + token_heads, row_lses, is_row)
    else:
        splits = tl.load(split_ranges + 2 * tokens) + split
        split_heads = splits.to(tl.int64) * (KV_HEADS * GROUP) + heads
        tl.store(split_outs + split_heads[:, None] * VALUE_DIM + columns, acc, mask)
        tl.store(split_lses + split_heads, row_lses, is_row)


def attend(
    q: Tensor,
    keys: Tensor,
    values: Tensor | None,
    table: Tensor,
    work: GroupWork,
    results: AttentionResults,
    scale: float,
    window: int,
) -> None:
    """Fill what `work` covers of the `results`. The other arguments are those of `paged.attend`."""
    _, heads, dim = q.shape
    _, page, kv_heads, _ = keys.shape
    value_dim = results.out.shape[2]
    tiling = work.tiling
    main_dim, rest_dim, value_block = tile_widths(dim, value_dim)
    launch(_attend, len(work.items) * kv_heads)(
        q, keys, values, table, work.kv_lens, work.items, work.order, work.split_ranges, *results, scale / LN2.value,
        window, table.stride(0), heads // kv_heads, kv_heads, dim, value_dim, main_dim, rest_dim, value_block, page,
        window > 0, tiling.rows, tiling.keys,
        num_warps=tiling.warps, num_stages=pipeline_stages(keys, tiling), **pdl(q.device),
    )  # fmt: skip
