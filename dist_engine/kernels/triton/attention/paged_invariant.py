"""Paged attention in which a row's bits depend only on its query and its keys.

The keys go in ranges of `RANGE` and tiles of `KEYS`, both counted from a request's start. Each range has a running
softmax of its own, and the ranges are folded together in order. A key that a row does not see changes no bit of that.
So a decode can deal its ranges to many programs and fold them afterwards, while a prefill folds as it goes.

Prefills and decodes run one compiled kernel, since another tile's shape could sum a row in another order.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from dist_engine.kernels.precompile import launch
from dist_engine.kernels.triton.attention.paged import ITEM, AttentionWork, load_rows, pipeline_depth, sweep, widths
from dist_engine.kernels.triton.launch import await_inputs, pdl

# Longer ranges leave a decode fewer programs, and shorter ones interrupt a prefill's pipeline more often.
RANGE = 1024
_RANGE = tl.constexpr(RANGE)
_WIDTH = tl.constexpr(len(ITEM))
_INF = tl.constexpr(math.inf)
_LN2 = tl.constexpr(math.log(2))


@triton.jit
def _empty(ROWS: tl.constexpr, VALUES: tl.constexpr):
    """A running softmax over no keys. Its maximum is finite, so that it never computes inf - inf."""
    return tl.zeros([ROWS, VALUES], tl.float32), tl.full([ROWS], -1e30, tl.float32), tl.zeros([ROWS], tl.float32)


@triton.jit
def _fold(total, top, mass, next_total, next_top, next_mass):
    """The multiply-adds are spelled out, so that both kernels round alike."""
    new_top = tl.maximum(top, next_top)
    decay, weight = tl.exp2(top - new_top), tl.exp2(next_top - new_top)
    total = tl.fma(total, tl.broadcast_to(decay[:, None], total.shape), next_total * weight[:, None])
    return total, new_top, tl.fma(mass, decay, next_mass * weight)


@triton.jit
def _finish(total, top, mass, out, lse, places, real, VALUE_DIM: tl.constexpr):
    columns, divisor = tl.arange(0, total.shape[1])[None, :], tl.where(mass > 0, mass, 1.0)
    total *= tl.div_rn(tl.full(divisor.shape, 1.0, tl.float32), divisor)[:, None]
    tl.store(out + places[:, None] * VALUE_DIM + columns, total, real[:, None] & (columns < VALUE_DIM))
    tl.store(lse + places, tl.where(mass > 0, (top + tl.log2(divisor)) * _LN2, -_INF), real)


@triton.jit(do_not_specialize=["window", "table_stride"])
def _attend(
    queries, keys, values, tables, kv_lens, items, out, lse, parts, part_stats, scale, window, table_stride,
    GROUP: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    MAIN: tl.constexpr, REST: tl.constexpr, VALUES: tl.constexpr, PAGE: tl.constexpr, WINDOW: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """An item with a `part` leaves one part for each of its ranges, from that one on."""
    item, kv_head = items + tl.program_id(0) // KV_HEADS * _WIDTH, tl.program_id(0) % KV_HEADS
    request, first_token, query_len, first_row = tl.load(item), tl.load(item + 1), tl.load(item + 2), tl.load(item + 3)
    start, stop, part = tl.load(item + 4) // KEYS * KEYS, tl.load(item + 5), tl.load(item + 6)
    if query_len == 0:
        return
    kv_len = tl.load(kv_lens + request)
    stop = tl.minimum(stop, kv_len)
    await_inputs(PDL)
    rows = first_row + tl.arange(0, ROWS)
    tokens, heads = tl.minimum(rows // GROUP, query_len - 1), kv_head * GROUP + rows % GROUP
    positions, real = kv_len - query_len + tokens, rows < query_len * GROUP
    places = (first_token + tokens).to(tl.int64) * (KV_HEADS * GROUP) + heads
    q = load_rows(queries + places * DIM, 0, MAIN, DIM)
    q_rest = load_rows(queries + places * DIM, MAIN, REST, DIM) if REST else q
    table = tables + request.to(tl.int64) * table_stride
    keys += kv_head * DIM
    if values is not None:
        values += kv_head * VALUE_DIM

    # Every row of a prefill tile sees the keys before its first token. A decode is faster with one loop.
    clear = tl.where(query_len > 1, (kv_len - query_len + first_row // GROUP + 1) // KEYS * KEYS, 0)
    folded_total, folded_top, folded_mass = _empty(ROWS, VALUES)
    for nth in range(start // _RANGE, tl.cdiv(stop, _RANGE)):
        first, last = tl.maximum(nth * _RANGE, start), tl.minimum((nth + 1) * _RANGE, stop)
        total, top, mass = _empty(ROWS, VALUES)
        if not WINDOW:
            unmasked = tl.maximum(tl.minimum(clear, last), first)
            total, top, mass = sweep(
                total, top, mass, q, q_rest, keys, values, table, positions, first, unmasked, scale, window,
                KV_HEADS, DIM, VALUE_DIM, MAIN, REST, VALUES, PAGE, WINDOW, KEYS, False,
            )  # fmt: skip
            first = unmasked
        total, top, mass = sweep(
            total, top, mass, q, q_rest, keys, values, table, positions, first, last, scale, window,
            KV_HEADS, DIM, VALUE_DIM, MAIN, REST, VALUES, PAGE, WINDOW, KEYS, True,
        )  # fmt: skip
        if part < 0:
            folded_total, folded_top, folded_mass = _fold(folded_total, folded_top, folded_mass, total, top, mass)
        else:
            own = (part + nth - start // _RANGE).to(tl.int64) * (KV_HEADS * GROUP) + heads
            tl.store(parts + own[:, None] * VALUES + tl.arange(0, VALUES)[None, :], total, real[:, None])
            tl.store(part_stats + 2 * own, top, real)
            tl.store(part_stats + 2 * own + 1, mass, real)
    if part < 0:
        _finish(folded_total, folded_top, folded_mass, out, lse, places, real, VALUE_DIM)


@triton.jit
def _fold_parts(
    parts, part_stats, ranges, out, lse,
    HEADS: tl.constexpr, VALUE_DIM: tl.constexpr, VALUES: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    token, head = tl.program_id(0), tl.program_id(1) + tl.arange(0, 1)
    start, stop = tl.load(ranges + 2 * token), tl.load(ranges + 2 * token + 1)
    await_inputs(PDL)  # even with nothing to fold: the next kernel waits for this one alone
    if start == stop:
        return
    total, top, mass = _empty(1, VALUES)
    for part in tl.range(start, stop, loop_unroll_factor=4):  # so that several parts' loads are in flight
        own = part * HEADS + head
        next_total = tl.load(parts + own[:, None] * VALUES + tl.arange(0, VALUES)[None, :])
        next_top, next_mass = tl.load(part_stats + 2 * own), tl.load(part_stats + 2 * own + 1)
        total, top, mass = _fold(total, top, mass, next_total, next_top, next_mass)
    _finish(total, top, mass, out, lse, token * HEADS + head, head < HEADS, VALUE_DIM)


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
    """As `attention.attend`. The items of a decode that is split start and stop with ranges."""
    (_, heads, dim), (_, page, kv_heads, _), value_dim, tiling = q.shape, keys.shape, out.shape[2], work.tiling
    main, rest, padded = widths(dim, value_dim)
    parts, stats = (lse.new_empty(max(work.num_splits, 1), heads, width) for width in (padded, 2))
    launch(_attend, len(work.items) * kv_heads)(
        q, keys, values, table, work.kv_lens, work.items, out, lse, parts, stats, scale / _LN2.value, window,
        table.stride(0), heads // kv_heads, kv_heads, dim, value_dim, main, rest, padded, page, window > 0,
        tiling.rows, tiling.keys, num_warps=tiling.warps, num_stages=pipeline_depth(keys, tiling), **pdl(q.device),
    )  # fmt: skip
    if work.split_ranges is not None:
        launch(_fold_parts, len(work.split_ranges), heads)(
            parts, stats, work.split_ranges, out, lse, heads, value_dim, padded, num_warps=1, **pdl(q.device)
        )
