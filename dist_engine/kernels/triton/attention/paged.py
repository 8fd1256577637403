"""Paged attention. One kernel serves prefill and decode; its reference implementation is the TORCH backend.

A program takes one work item (see `work_item.py`) for one KV head. The attention kernels share these parameters:

| Parameter | Meaning |
| --- | --- |
| GROUP | The query heads for each KV head |
| PAGE | The tokens in a block of the cache |
| ROWS, KEYS | A tile's query rows and keys |
| MAIN_DIM, REST_DIM, VALUE_BLOCK | The widths of tiles, from `tile_widths` |
| scale | The softmax's scale over ln 2, since the running softmax is in base 2 |
"""

import math
from dataclasses import dataclass, replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from dist_engine.kernels.gpu import Gpu
from dist_engine.kernels.precompile import launch
from dist_engine.kernels.triton.attention import work_item
from dist_engine.kernels.triton.launch import (
    await_inputs,
    cdiv,
    multiprocessors,
    next_power_of_2,
    pdl,
    prefetch,
    previous_power_of_2,
    stages,
)

INF = tl.constexpr(math.inf)
LN2 = tl.constexpr(math.log(2))
# A running max starts finite, so that a row that has seen no key yet never computes inf - inf.
INITIAL_MAX = tl.constexpr(-1e30)


@dataclass(frozen=True)
class AttentionTiling:
    rows: int
    keys: int
    warps: int
    stages: int
    programs: int = 4  # a decode splits its keys until there are about so many for each multiprocessor


@dataclass(frozen=True)
class AttentionWork:
    """The work items of one launch."""

    items: Tensor  # int32 [items, work_item.WIDTH]
    # int32 [requests]. A request's queries are its last tokens, so a length past its keys makes attention non-causal.
    kv_lens: Tensor
    tiling: AttentionTiling
    # Decode only, int32 [tokens, 2]: each token's range of KV splits, which is empty if its keys are not split.
    split_ranges: Tensor | None = None
    num_splits: int = 0  # that the scratch must hold
    late_lengths: bool = False  # whether the kernel just before this one writes `kv_lens`


@triton.jit
def load_rows(rows, START: tl.constexpr, BLOCK: tl.constexpr, STOP: tl.constexpr):
    """Load BLOCK columns from START on, at each of the pointers `rows`. Those from STOP on are zero."""
    columns = START + tl.arange(0, BLOCK)[None, :]
    if START + BLOCK <= STOP:
        x = tl.load(rows[:, None] + columns)
    else:
        x = tl.load(rows[:, None] + columns, columns < STOP, 0.0)
    return x


@triton.jit
def empty_softmax(ROWS: tl.constexpr, VALUE_BLOCK: tl.constexpr):
    """Return a running softmax over no keys: the weighted sum of values, the running max and the denominator."""
    acc = tl.zeros([ROWS, VALUE_BLOCK], tl.float32)
    running_max = tl.full([ROWS], INITIAL_MAX, tl.float32)
    denominator = tl.zeros([ROWS], tl.float32)
    return acc, running_max, denominator


@triton.jit
def kv_loop(
    acc, running_max, denominator, q, q_rest, keys, values, table, q_positions, start, stop, scale, window,
    KV_HEADS: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr, MAIN_DIM: tl.constexpr, REST_DIM: tl.constexpr,
    VALUE_BLOCK: tl.constexpr, PAGE: tl.constexpr, WINDOW: tl.constexpr, KEYS: tl.constexpr, MASKED: tl.constexpr,
):  # fmt: skip
    """Add the keys from `start` to `stop` to a running softmax. Unless MASKED, every row must see all of them."""
    for tile_start in range(start, stop, KEYS):
        positions = tile_start + tl.arange(0, KEYS)
        entries = table + positions // PAGE
        # Past the end this reads block 0, whose values are finite and get no weight.
        blocks = tl.load(entries, positions < stop, 0) if MASKED else tl.load(entries)
        slots = blocks.to(tl.int64) * PAGE + positions % PAGE
        key_rows = keys + slots * (KV_HEADS * DIM)
        k = load_rows(key_rows, 0, MAIN_DIM, DIM).to(q.dtype)  # the cache can be FP8
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if REST_DIM:
            k_rest = load_rows(key_rows, MAIN_DIM, REST_DIM, DIM).to(q.dtype)
            scores = tl.dot(q_rest, tl.trans(k_rest), scores, input_precision="ieee")
        if MASKED:
            visible = (positions[None, :] <= q_positions[:, None]) & (positions < stop)[None, :]
            if WINDOW:
                visible &= positions[None, :] > q_positions[:, None] - window
            scores = tl.where(visible, scores, -INF)
        new_max = tl.maximum(running_max, tl.max(scores, 1) * scale)
        weights = tl.exp2(scores * scale - new_max[:, None])
        rescale = tl.exp2(running_max - new_max)
        running_max = new_max
        denominator = denominator * rescale + tl.sum(weights, 1)
        if values is not None:
            v = load_rows(values + slots * (KV_HEADS * VALUE_DIM), 0, VALUE_BLOCK, VALUE_DIM)
        elif VALUE_BLOCK == MAIN_DIM:  # under MLA the values are the keys' first columns
            v = k
        else:
            v = load_rows(key_rows, 0, VALUE_BLOCK, VALUE_DIM)
        acc = tl.dot(weights.to(q.dtype), v.to(q.dtype), acc * rescale[:, None], input_precision="ieee")
    return acc, running_max, denominator


@triton.jit
def finish_softmax(acc, running_max, denominator):
    """Return a running softmax's output and LSE. A row that has seen no key gets 0 and -inf."""
    divisor = tl.where(denominator > 0, denominator, 1.0)
    acc /= divisor[:, None]
    return acc, tl.where(denominator > 0, (running_max + tl.log2(divisor)) * LN2, -INF)


@triton.jit
def _prefetch_rows(rows, WIDTH: tl.constexpr):
    """Bring WIDTH 16-bit columns at each of the pointers `rows` [rows, 1] into L2."""
    prefetch(rows + 32 * tl.arange(0, (WIDTH + 31) // 32)[None, :])


@triton.jit(do_not_specialize=["window", "table_stride"])
def _attend(
    queries, keys, values, tables, kv_lens, items, out, lse, split_outs, split_lses, scale, window, table_stride,
    GROUP: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    MAIN_DIM: tl.constexpr, REST_DIM: tl.constexpr, VALUE_BLOCK: tl.constexpr, PAGE: tl.constexpr, WINDOW: tl.constexpr,
    LATE_LENGTHS: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    is_decode: tl.constexpr = split_outs is not None
    item = items + tl.program_id(0) // KV_HEADS * work_item.WIDTH
    kv_head = tl.program_id(0) % KV_HEADS
    request = tl.load(item + work_item.REQUEST)
    first_token = tl.load(item + work_item.FIRST_TOKEN)
    query_len = tl.load(item + work_item.QUERY_LEN)
    first_row = tl.load(item + work_item.FIRST_ROW)
    start = tl.load(item + work_item.KEY_START)
    stop = tl.load(item + work_item.KEY_STOP)
    split = tl.load(item + work_item.SPLIT)
    if query_len == 0:
        return
    await_inputs(PDL and LATE_LENGTHS)
    kv_len = tl.load(kv_lens + request)
    stop = tl.minimum(stop, kv_len)
    table = tables + request.to(tl.int64) * table_stride
    keys += kv_head * DIM
    if values is not None:
        values += kv_head * VALUE_DIM
    if PDL and not LATE_LENGTHS and is_decode:  # memory idles while the kernel in front rotates the queries
        positions = tl.maximum(tl.minimum(start + tl.arange(0, KEYS), stop - 1), 0)[:, None]
        slots = tl.load(table + positions // PAGE).to(tl.int64) * PAGE + positions % PAGE
        _prefetch_rows(keys + slots * (KV_HEADS * DIM), MAIN_DIM)
        if values is not None:
            _prefetch_rows(values + slots * (KV_HEADS * VALUE_DIM), VALUE_BLOCK)
    await_inputs(PDL and not LATE_LENGTHS)

    rows = first_row + tl.arange(0, ROWS)
    tokens = tl.minimum(rows // GROUP, query_len - 1)
    heads = kv_head * GROUP + rows % GROUP
    q_positions = kv_len - query_len + tokens
    token_heads = (first_token + tokens).to(tl.int64) * (KV_HEADS * GROUP) + heads
    q = load_rows(queries + token_heads * DIM, 0, MAIN_DIM, DIM)
    q_rest = load_rows(queries + token_heads * DIM, MAIN_DIM, REST_DIM, DIM) if REST_DIM else q

    acc, running_max, denominator = empty_softmax(ROWS, VALUE_BLOCK)
    if not is_decode and not WINDOW:
        # Every row of a prefill tile sees the keys up to its first token, so those need no mask.
        unmasked_stop = tl.minimum(kv_len - query_len + first_row // GROUP + 1, stop) // KEYS * KEYS
        acc, running_max, denominator = kv_loop(
            acc, running_max, denominator, q, q_rest, keys, values, table, q_positions, 0, unmasked_stop, scale, window,
            KV_HEADS, DIM, VALUE_DIM, MAIN_DIM, REST_DIM, VALUE_BLOCK, PAGE, WINDOW, KEYS, MASKED=False,
        )  # fmt: skip
        start = unmasked_stop
    acc, running_max, denominator = kv_loop(
        acc, running_max, denominator, q, q_rest, keys, values, table, q_positions, start, stop, scale, window,
        KV_HEADS, DIM, VALUE_DIM, MAIN_DIM, REST_DIM, VALUE_BLOCK, PAGE, WINDOW, KEYS, MASKED=True,
    )  # fmt: skip

    acc, row_lses = finish_softmax(acc, running_max, denominator)
    columns = tl.arange(0, VALUE_BLOCK)[None, :]
    is_row = rows < query_len * GROUP
    mask = is_row[:, None] & (columns < VALUE_DIM)
    if not is_decode or split < 0:
        tl.store(out + token_heads[:, None] * VALUE_DIM + columns, acc, mask)
        tl.store(lse + token_heads, row_lses, is_row)
    if is_decode:  # noqa: SIM102 - decided while compiling
        if split >= 0:
            split_heads = split.to(tl.int64) * (KV_HEADS * GROUP) + heads
            tl.store(split_outs + split_heads[:, None] * VALUE_DIM + columns, acc, mask)
            tl.store(split_lses + split_heads, row_lses, is_row)


@triton.jit
def _merge_splits(
    split_outs, split_lses, split_ranges, out, lse, HEADS: tl.constexpr, VALUE_DIM: tl.constexpr,
    TILE_SPLITS: tl.constexpr, TILE_HEADS: tl.constexpr, TILE_COLUMNS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program takes some columns of some heads of one token. Tiles are [heads, splits, columns]."""
    token = tl.program_id(0)
    heads = tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS)[:, None]
    start = tl.load(split_ranges + 2 * token)
    stop = tl.load(split_ranges + 2 * token + 1)
    await_inputs(PDL)  # even with nothing to merge: the next kernel waits for this one alone
    if start == stop:
        return
    columns = tl.program_id(2) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)[None, :]
    mask = (heads < HEADS) & (columns < VALUE_DIM)
    acc = tl.zeros([TILE_HEADS, TILE_COLUMNS], tl.float32)
    denominator = tl.zeros([TILE_HEADS, 1], tl.float32)
    running_max = tl.full([TILE_HEADS, 1], INITIAL_MAX, tl.float32)
    for first_split in range(start, stop, TILE_SPLITS):
        splits = first_split + tl.arange(0, TILE_SPLITS)[None, :, None]
        split_heads = splits * HEADS + heads[:, None]
        outs = tl.load(split_outs + split_heads * VALUE_DIM + columns[:, None], (splits < stop) & mask[:, None], 0.0)
        lses = tl.load(split_lses + split_heads, (splits < stop) & (heads < HEADS)[:, None], -INF)
        new_max = tl.maximum(running_max, tl.max(lses, 1))
        weights = tl.exp(lses - new_max[:, None])
        rescale = tl.exp(running_max - new_max)
        acc = acc * rescale + tl.sum(outs * weights, 1)
        running_max = new_max
        denominator = denominator * rescale + tl.sum(weights, 1)
    divisor = tl.where(denominator > 0, denominator, 1.0)  # under sparse attention, every split can turn out empty
    tl.store(out + (token * HEADS + heads) * VALUE_DIM + columns, acc / divisor, mask)
    merged_lses = tl.where(denominator > 0, running_max + tl.log(divisor), -INF)
    tl.store(lse + token * HEADS + heads, merged_lses, (heads < HEADS) & (tl.program_id(2) == 0))


def tile_widths(dim: int, value_dim: int) -> tuple[int, int, int]:
    """Return the widths of a key's main tile, of its second tile or 0, and of a value's tile.

    `tl.dot` needs powers of two from 16 up, so 576 columns of keys go as 512 and 64.
    """
    main_dim = max(previous_power_of_2(dim), 16)
    rest_dim = max(next_power_of_2(dim - main_dim), 16) if dim > main_dim else 0
    return main_dim, rest_dim, max(next_power_of_2(value_dim), 16)


def fit_tiling(
    tiling: AttentionTiling, dim: int, value_dim: int, latent: bool, itemsize: int, gpu: Gpu
) -> AttentionTiling:
    """Halve a tiling that was tuned on Hopper until it fits this GPU's shared memory."""
    if gpu.fits_tuned_tiles and gpu.capability < (10, 0):
        return tiling
    if gpu.capability < (8, 0):  # Triton multiplies in float32 there, without tensor cores
        itemsize = 4
    main_dim, rest_dim, value_block = tile_widths(dim, value_dim)
    key_width = main_dim + rest_dim
    if gpu.capability[0] in (10, 11):  # their tensor cores read shared memory while the next tile arrives
        kv_width = 2 * (key_width + value_block)
    elif latent and value_block == main_dim:  # the keys serve as the values
        kv_width = key_width
    else:
        kv_width = key_width + value_block
    rows = tiling.rows
    keys = tiling.keys
    # Shared memory holds the queries, the keys with their values, and the scores.
    while (rows * key_width + keys * kv_width + rows * keys) * itemsize > gpu.shared_memory:
        if rows == keys == 16:
            break
        if rows > keys:
            rows //= 2
        else:
            keys //= 2
    return replace(tiling, rows=rows, keys=keys)


def pipeline_stages(keys: Tensor, tiling: AttentionTiling) -> int:
    if keys.itemsize == 1 and keys.shape[3] % 32:
        return 1  # Triton 3.6 misaligns its pipelined copies of FP8 rows that are no multiple of 32 bytes
    return stages(keys.device, tiling.stages)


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
    """Fill what `work` covers of `out` [tokens, heads, value dim] and `lse` [tokens, heads].

    `q` is [tokens, heads, dim], `keys` and `values` are [blocks, page, KV heads, dim], and `table` is [requests,
    blocks]. `values` is None for a latent. A `window` of 0 is no window.
    """
    _, heads, dim = q.shape
    _, page, kv_heads, _ = keys.shape
    value_dim = out.shape[2]
    tiling = work.tiling
    main_dim, rest_dim, value_block = tile_widths(dim, value_dim)
    split_outs, split_lses = (None, None) if work.split_ranges is None else new_split_scratch(work.num_splits, out)
    launch(_attend, len(work.items) * kv_heads)(
        q, keys, values, table, work.kv_lens, work.items, out, lse, split_outs, split_lses, scale / LN2.value, window,
        table.stride(0), heads // kv_heads, kv_heads, dim, value_dim, main_dim, rest_dim, value_block, page, window > 0,
        work.late_lengths, tiling.rows, tiling.keys,
        num_warps=tiling.warps, num_stages=pipeline_stages(keys, tiling), **pdl(q.device),
    )  # fmt: skip
    if split_outs is not None and split_lses is not None:
        merge_splits(split_outs, split_lses, work.split_ranges, out, lse)


def new_split_scratch(num_splits: int, out: Tensor) -> tuple[Tensor, Tensor]:
    """Return float32 room for the KV splits' outputs [splits, heads, value dim] and LSEs [splits, heads]."""
    split_outs = out.new_empty(num_splits, *out.shape[1:], dtype=torch.float32)
    return split_outs, split_outs.new_empty(split_outs.shape[:2])


def merge_splits(split_outs: Tensor, split_lses: Tensor, split_ranges: Tensor | None, out: Tensor, lse: Tensor) -> None:
    """Fill `out` and `lse` for the tokens whose keys were split."""
    assert split_ranges is not None
    _, heads, value_dim = out.shape
    tokens = len(split_ranges)
    if tokens * heads * cdiv(value_dim, 64) <= 4 * multiprocessors(out.device):
        # Few tokens have many splits each, which narrow programs share.
        tile_splits = 64
        tile_heads = 1
        tile_columns = 64
    else:
        # Many tokens need few programs, to start quickly.
        tile_splits = 8
        tile_columns = 64 if value_dim <= 64 else 128
        tile_heads = 512 // tile_columns
    launch(_merge_splits, tokens, cdiv(heads, tile_heads), cdiv(value_dim, tile_columns))(
        split_outs, split_lses, split_ranges, out, lse, heads, value_dim, tile_splits, tile_heads, tile_columns,
        **pdl(out.device),
    )  # fmt: skip
