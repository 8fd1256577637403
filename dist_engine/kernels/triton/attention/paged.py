"""Paged attention. One kernel serves prefill and decode; its reference implementation is the TORCH backend.

A program takes one work item for one KV head. An item is a tile of rows, where a row is one query head of
one token, against a range of that request's keys. So the heads that share a KV head share its loads.
"""

from dataclasses import dataclass, replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from dist_engine.kernels.gpu import Gpu
from dist_engine.kernels.precompile import launch
from dist_engine.kernels.triton.launch import (
    await_inputs,
    cdiv,
    multiprocessors,
    next_power_of_2,
    pdl,
    prefetch,
    stages,
)

# An item's columns. `part` is its place in the scratch for partial results, or -1 if it covers all its keys.
ITEM = ("request", "first_token", "query_len", "first_row", "key_start", "key_stop", "part")
_WIDTH = tl.constexpr(len(ITEM))
_INF = tl.constexpr(float("inf"))
_LN2 = tl.constexpr(0.6931471805599453)


@dataclass(frozen=True)
class AttentionTiling:
    rows: int
    keys: int
    warps: int
    stages: int
    programs: int = 4  # a decode splits its keys until there are about so many for each multiprocessor


@triton.jit
def load_rows(rows, START: tl.constexpr, BLOCK: tl.constexpr, STOP: tl.constexpr):
    columns = START + tl.arange(0, BLOCK)[None, :]
    if START + BLOCK <= STOP:
        x = tl.load(rows[:, None] + columns)
    else:
        x = tl.load(rows[:, None] + columns, columns < STOP, 0.0)
    return x


@triton.jit
def sweep(
    total, top, mass, q, q_rest, keys, values, table, positions, start, stop, scale, window,
    KV_HEADS: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr, MAIN: tl.constexpr, REST: tl.constexpr,
    VALUES: tl.constexpr, PAGE: tl.constexpr, WINDOW: tl.constexpr, KEYS: tl.constexpr, MASKED: tl.constexpr,
):  # fmt: skip
    """Fold keys `start` to `stop` into a running softmax in base 2: its weighted sum, maximum and denominator."""
    for first in range(start, stop, KEYS):
        index = first + tl.arange(0, KEYS)
        # Past the end this reads block 0, whose values are finite and get no weight.
        blocks = tl.load(table + index // PAGE, index < stop, 0) if MASKED else tl.load(table + index // PAGE)
        slots = blocks.to(tl.int64) * PAGE + index % PAGE
        places = slots * (KV_HEADS * DIM)
        k = load_rows(keys + places, 0, MAIN, DIM).to(q.dtype)  # the cache can be FP8
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if REST:
            k_rest = load_rows(keys + places, MAIN, REST, DIM).to(q.dtype)
            scores = tl.dot(q_rest, tl.trans(k_rest), scores, input_precision="ieee")
        if MASKED:
            visible = (index[None, :] <= positions[:, None]) & (index < stop)[None, :]
            if WINDOW:
                visible &= index[None, :] > positions[:, None] - window
            scores = tl.where(visible, scores, -_INF)
        new_top = tl.maximum(top, tl.max(scores, 1) * scale)
        weights = tl.exp2(scores * scale - new_top[:, None])
        decay = tl.exp2(top - new_top)
        top, mass = new_top, mass * decay + tl.sum(weights, 1)
        if values is not None:
            v = load_rows(values + slots * (KV_HEADS * VALUE_DIM), 0, VALUES, VALUE_DIM)
        elif VALUES == MAIN:
            v = k
        else:
            v = load_rows(keys + places, 0, VALUES, VALUE_DIM)
        total = tl.dot(weights.to(q.dtype), v.to(q.dtype), total * decay[:, None], input_precision="ieee")
    return total, top, mass


@triton.jit
def _prefetch_rows(rows, WIDTH: tl.constexpr):
    prefetch(rows + 32 * tl.arange(0, (WIDTH + 31) // 32)[None, :])


@triton.jit(do_not_specialize=["window", "table_stride"])
def _attend(
    queries, keys, values, tables, kv_lens, items, out, lse, parts, part_lses, scale, window, table_stride,
    GROUP: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    MAIN: tl.constexpr, REST: tl.constexpr, VALUES: tl.constexpr, PAGE: tl.constexpr, WINDOW: tl.constexpr,
    LATE_LENGTHS: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    item, kv_head = items + tl.program_id(0) // KV_HEADS * _WIDTH, tl.program_id(0) % KV_HEADS
    request, first_token, query_len, first_row = tl.load(item), tl.load(item + 1), tl.load(item + 2), tl.load(item + 3)
    start, stop, part = tl.load(item + 4), tl.load(item + 5), tl.load(item + 6)
    if query_len == 0:
        return
    await_inputs(PDL and LATE_LENGTHS)
    kv_len = tl.load(kv_lens + request)
    stop = tl.minimum(stop, kv_len)
    table = tables + request.to(tl.int64) * table_stride
    keys += kv_head * DIM
    if values is not None:
        values += kv_head * VALUE_DIM
    if PDL and not LATE_LENGTHS and parts is not None:  # memory idles while the kernel in front turns the queries
        index = tl.maximum(tl.minimum(start + tl.arange(0, KEYS), stop - 1), 0)[:, None]
        slots = tl.load(table + index // PAGE).to(tl.int64) * PAGE + index % PAGE
        _prefetch_rows(keys + slots * (KV_HEADS * DIM), MAIN)
        if values is not None:
            _prefetch_rows(values + slots * (KV_HEADS * VALUE_DIM), VALUES)
    await_inputs(PDL and not LATE_LENGTHS)
    rows = first_row + tl.arange(0, ROWS)
    tokens, heads = tl.minimum(rows // GROUP, query_len - 1), kv_head * GROUP + rows % GROUP
    positions = kv_len - query_len + tokens
    places = (first_token + tokens).to(tl.int64) * (KV_HEADS * GROUP) + heads
    q = load_rows(queries + places * DIM, 0, MAIN, DIM)
    q_rest = load_rows(queries + places * DIM, MAIN, REST, DIM) if REST else q

    # The maximum starts finite, so that a row that sees no key yet never computes inf - inf.
    total, top = tl.zeros([ROWS, VALUES], tl.float32), tl.full([ROWS], -1e30, tl.float32)
    mass = tl.zeros([ROWS], tl.float32)
    if parts is None and not WINDOW:
        # Every row of a prefill tile sees the keys before its first token, so those need no mask.
        clear = tl.minimum(kv_len - query_len + first_row // GROUP + 1, stop) // KEYS * KEYS
        total, top, mass = sweep(
            total, top, mass, q, q_rest, keys, values, table, positions, 0, clear, scale, window,
            KV_HEADS, DIM, VALUE_DIM, MAIN, REST, VALUES, PAGE, WINDOW, KEYS, False,
        )  # fmt: skip
        start = clear
    total, top, mass = sweep(
        total, top, mass, q, q_rest, keys, values, table, positions, start, stop, scale, window,
        KV_HEADS, DIM, VALUE_DIM, MAIN, REST, VALUES, PAGE, WINDOW, KEYS, True,
    )  # fmt: skip

    divisor = tl.where(mass > 0, mass, 1.0)
    total, log_mass = total / divisor[:, None], tl.where(mass > 0, (top + tl.log2(divisor)) * _LN2, -_INF)
    columns, real = tl.arange(0, VALUES)[None, :], rows < query_len * GROUP
    inside = real[:, None] & (columns < VALUE_DIM)
    if parts is None or part < 0:
        tl.store(out + places[:, None] * VALUE_DIM + columns, total, inside)
        tl.store(lse + places, log_mass, real)
    if parts is not None:  # noqa: SIM102 - decided while compiling
        if part >= 0:
            places = part.to(tl.int64) * (KV_HEADS * GROUP) + heads
            tl.store(parts + places[:, None] * VALUE_DIM + columns, total, inside)
            tl.store(part_lses + places, log_mass, real)


@triton.jit
def _merge_parts(
    parts, part_lses, ranges, out, lse, HEADS: tl.constexpr, VALUE_DIM: tl.constexpr,
    PARTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program takes some COLUMNS of ROWS heads of one token. Tiles are [heads, parts, columns]."""
    token, heads = tl.program_id(0), tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    start, stop = tl.load(ranges + 2 * token), tl.load(ranges + 2 * token + 1)
    await_inputs(PDL)  # even with nothing to merge: the next kernel waits for this one alone
    if start == stop:
        return
    columns = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (heads < HEADS) & (columns < VALUE_DIM)
    total, mass = tl.zeros([ROWS, COLUMNS], tl.float32), tl.zeros([ROWS, 1], tl.float32)
    top = mass - 1e30
    for first in range(start, stop, PARTS):
        index = first + tl.arange(0, PARTS)[None, :, None]
        places = index * HEADS + heads[:, None]
        x = tl.load(parts + places * VALUE_DIM + columns[:, None], (index < stop) & inside[:, None], 0.0)
        logs = tl.load(part_lses + places, (index < stop) & (heads < HEADS)[:, None], -_INF)
        new_top = tl.maximum(top, tl.max(logs, 1))
        weights, decay = tl.exp(logs - new_top[:, None]), tl.exp(top - new_top)
        total, top, mass = total * decay + tl.sum(x * weights, 1), new_top, mass * decay + tl.sum(weights, 1)
    divisor = tl.where(mass > 0, mass, 1.0)  # under sparse attention, every part can turn out empty
    tl.store(out + (token * HEADS + heads) * VALUE_DIM + columns, total / divisor, inside)
    log_mass = tl.where(mass > 0, top + tl.log(divisor), -_INF)
    tl.store(lse + token * HEADS + heads, log_mass, (heads < HEADS) & (tl.program_id(2) == 0))


@dataclass(frozen=True)
class AttentionWork:
    items: Tensor  # int32 [items, len(ITEM)]. One with no query tokens is padding.
    kv_lens: Tensor  # which place the queries. With more than an item's last key, the attention is not causal.
    tiling: AttentionTiling
    # Decode only: each token's range of parts, which is empty if its keys are not split, and how many there can be.
    split_ranges: Tensor | None = None
    num_splits: int = 0
    late_lengths: bool = False  # the kernel before this one writes `kv_lens`


def widths(dim: int, value_dim: int) -> tuple[int, int, int]:
    """tl.dot needs powers of two from 16 up, so 576 columns of keys go as 512 and 64. The third is the values'."""
    main = max(1 << (dim.bit_length() - 1), 16)
    rest = max(next_power_of_2(dim - main), 16) if dim > main else 0
    return main, rest, max(next_power_of_2(value_dim), 16)


def fit_tiling(
    tiling: AttentionTiling, dim: int, value_dim: int, latent: bool, itemsize: int, gpu: Gpu
) -> AttentionTiling:
    """A tiling that was tuned on Hopper, halved until it fits this GPU's shared memory."""
    if gpu.fits_tuned_tiles and gpu.capability < (10, 0):
        return tiling
    if gpu.capability < (8, 0):  # Triton multiplies in float32 there, without tensor cores
        itemsize = 4
    main, rest, values = widths(dim, value_dim)
    if gpu.capability[0] in (10, 11):  # their tensor cores read shared memory while the next tile arrives
        key_columns = 2 * (main + rest + values)
    else:  # under MLA the keys serve as the values
        key_columns = main + rest + (0 if latent and values == main else values)
    rows, keys = tiling.rows, tiling.keys
    # Shared memory holds the queries, the keys with their values, and the scores.
    while (rows * (main + rest) + keys * key_columns + rows * keys) * itemsize > gpu.shared_memory:
        if rows == keys == 16:
            break
        rows, keys = (rows // 2, keys) if rows > keys else (rows, keys // 2)
    return replace(tiling, rows=rows, keys=keys)


def pipeline_depth(keys: Tensor, tiling: AttentionTiling) -> int:
    """Triton 3.6 misaligns its pipelined copies of FP8 rows that are no multiple of 32 bytes."""
    return 1 if keys.itemsize == 1 and keys.shape[3] % 32 else stages(keys.device, tiling.stages)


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
    """Fill the rows of `out` and `lse` that `work` covers. `values` is None for a latent, and a window of 0 is none."""
    (_, heads, dim), (_, page, kv_heads, _), value_dim, tiling = q.shape, keys.shape, out.shape[2], work.tiling
    main, rest, padded = widths(dim, value_dim)
    depth = pipeline_depth(keys, tiling)
    parts, part_lses = (None, None) if work.split_ranges is None else new_split_scratch(work, out)
    launch(_attend, len(work.items) * kv_heads)(
        q, keys, values, table, work.kv_lens, work.items, out, lse, parts, part_lses, scale / _LN2.value, window,
        table.stride(0), heads // kv_heads, kv_heads, dim, value_dim, main, rest, padded, page, window > 0,
        work.late_lengths, tiling.rows, tiling.keys, num_warps=tiling.warps, num_stages=depth, **pdl(q.device),
    )  # fmt: skip
    if parts is not None and part_lses is not None:
        merge_splits(parts, part_lses, work, out, lse)


def new_split_scratch(work: AttentionWork, out: Tensor) -> tuple[Tensor, Tensor]:
    """The scratch for partial outputs, and for their LSEs."""
    parts = out.new_empty(work.num_splits, *out.shape[1:], dtype=torch.float32)
    return parts, parts.new_empty(parts.shape[:2])


def merge_splits(parts: Tensor, part_lses: Tensor, work: AttentionWork, out: Tensor, lse: Tensor) -> None:
    """Few tokens have many parts each, which narrow programs share. Many tokens need few programs to start quickly."""
    assert work.split_ranges is not None
    (_, heads, value_dim), tokens = out.shape, len(work.split_ranges)
    if tokens * heads * cdiv(value_dim, 64) <= 4 * multiprocessors(out.device):
        at_a_time, rows, columns = 64, 1, 64
    else:
        at_a_time, rows, columns = (8, 8, 64) if value_dim <= 64 else (8, 4, 128)
    launch(_merge_parts, tokens, cdiv(heads, rows), cdiv(value_dim, columns))(
        parts, part_lses, work.split_ranges, out, lse, heads, value_dim, at_a_time, rows, columns, **pdl(out.device)
    )
