"""Prefill attention for Hopper, in Gluon: Triton with the copies and the waits left to the programmer.

One program runs on each multiprocessor, through a share of the jobs. A job is a work item for one KV head. One warp
copies its pages into a ring of tiles in shared memory, and two warp groups each take half of its rows. Keys and values
take turns in the ring's slots, of which there are as many as the tiling has stages.

A tile's width is a power of two. Expanded MLA's keys have 64 columns more than its values, so those go in tiles of
their own, which share the barriers of the keys' slots.
"""

import math

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from dist_engine.kernels.precompile import launch
from dist_engine.kernels.triton.attention.paged import ITEM, AttentionWork
from dist_engine.kernels.triton.gluon_names import reinterpret, tma_load
from dist_engine.kernels.triton.launch import await_inputs, multiprocessors, pdl

_WIDTH = gl.constexpr(len(ITEM))
_INF = gl.constexpr(float("inf"))
_LN2 = gl.constexpr(math.log(2))
_ROWS = gl.constexpr(64)  # of one warp group
_COLUMNS = gl.constexpr(64)  # of one copy: the 128 bytes over which shared memory is swizzled
_SWIZZLED = gl.NVMMASharedLayout(128, 16, 2)


@gluon.jit
def _nth_job(turn):
    """Jobs come longest first, so dealing them back and forth evens out the programs' loads."""
    program, programs = gl.program_id(0), gl.num_programs(0)
    return turn * programs + program + turn % 2 * (programs - 1 - 2 * program)


@gluon.jit
def _count_turns(jobs):
    whole = jobs // gl.num_programs(0)
    return whole + (_nth_job(whole) < jobs).to(gl.int32)


@gluon.jit
def _fetch(source, rows, head, pieces, ring, count, DIM: gl.constexpr, REST: gl.constexpr):
    tiles, full, empty, _ = ring
    slot, column = count % tiles.shape[0], head * (DIM + REST)
    mbarrier.wait(empty.index(slot), (count // tiles.shape[0] & 1) ^ 1)
    mbarrier.expect(full.index(slot), tiles.shape[1] * (DIM + REST) * 2)
    for piece in gl.static_range(len(rows)):
        for band in gl.static_range(DIM // _COLUMNS):
            target = pieces[0].index((slot * (DIM // _COLUMNS) + band) * len(rows) + piece)
            tma_load(source, [rows[piece], column + band * _COLUMNS], full.index(slot), target)
        if REST:
            target = pieces[1].index(slot // 2 * len(rows) + piece)
            tma_load(source, [rows[piece], column + DIM], full.index(slot), target)


@gluon.jit
def _feed(
    keys, values, tables, table_stride, items, jobs, pieces, ring,
    KV_HEADS: gl.constexpr, DIM: gl.constexpr, REST: gl.constexpr, PAGE: gl.constexpr, KEYS: gl.constexpr,
):  # fmt: skip
    """Copy each job's tiles of keys and values into the ring, from the last to the first."""
    height: gl.constexpr = pieces[0].shape[1]
    count = 0
    for turn in range(_count_turns(jobs)):
        job = _nth_job(turn)
        item, head = items + job // KV_HEADS * _WIDTH, job % KV_HEADS
        table = tables + gl.load(item).to(gl.int64) * table_stride
        start, stop = gl.load(item + 4), gl.load(item + 5)
        for tile in range((stop - 1) // KEYS, start // KEYS - 1, -1):
            rows = ()
            for offset in gl.static_range(0, KEYS, height):
                key = tile * KEYS + offset
                # Past the end this reads the last block again, whose values are finite and get no weight.
                block = gl.load(table + gl.minimum(key, stop - 1) // PAGE)
                rows += (block * PAGE + key % PAGE,)  # type: ignore[assignment]
            _fetch(keys, rows, head, pieces, ring, count, DIM, REST)
            _fetch(values, rows, head, pieces, ring, count + 1, DIM, 0)
            count += 2


@gluon.jit
def _take(ring, count):
    tiles, full = ring[0], ring[1]
    mbarrier.wait(full.index(count % tiles.shape[0]), count // tiles.shape[0] & 1)
    return tiles.index(count % tiles.shape[0])


@gluon.jit
def _release(ring, count):
    tiles, empty = ring[0], ring[2]
    mbarrier.arrive(empty.index(count % tiles.shape[0]))


@gluon.constexpr_function
def mma_layout(columns):
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.jit
def by_row(x, total):
    return gl.convert_layout(x, gl.SliceLayout(1, total.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def as_operand(weights, total, dtype: gl.constexpr):
    return gl.convert_layout(weights.to(dtype), gl.DotOperandLayout(0, total.type.layout, 2), assert_trivial=True)


@gluon.jit
def _start_scores(q, ring, count, KEYS: gl.constexpr):
    unset = gl.zeros([_ROWS, KEYS], gl.float32, mma_layout(KEYS))
    pending = warpgroup_mma(q[0], _take(ring, count).permute([1, 0]), unset, use_acc=False, is_async=True)
    if len(q) > 1:
        rest = ring[3][0].index(count % ring[0].shape[0] // 2)
        pending = warpgroup_mma(q[1], rest.permute([1, 0]), pending, is_async=True)
    return pending


@gluon.jit
def _weigh(scores, top, tile, positions, scale, window, masked, KEYS: gl.constexpr):
    if masked:
        behind = (positions - tile * KEYS)[:, None] - gl.arange(0, KEYS, gl.SliceLayout(0, mma_layout(KEYS)))[None, :]
        # Unsigned, so that a key ahead of the query is further behind it than any window.
        scores = gl.where(behind.to(gl.uint32) < window.to(gl.uint32), scores, -_INF)
    new_top = gl.maximum(top, gl.max(scores, 1) * scale)
    return gl.exp2(scores * scale - new_top[:, None]), new_top


@gluon.jit
def _sweep(q, ring, count, last, first, clear, positions, scale, window, KEYS: gl.constexpr):
    """A running softmax in base 2 over tiles `last` down to `first`. Those below `clear` need no mask.

    While one tile's weights are computed, the tensor cores apply those of the tile before.
    """
    scores = warpgroup_mma_wait(0, [_start_scores(q, ring, count, KEYS)])
    _release(ring, count)
    # The maximum starts finite, so that a row that sees no key yet never computes inf - inf.
    top = gl.full([_ROWS], -1e30, gl.float32, positions.type.layout)
    weights, top = _weigh(scores, top, last, positions, scale, window, True, KEYS)
    dim: gl.constexpr = q[0].shape[1]
    total, mass = gl.zeros([_ROWS, dim], gl.float32, mma_layout(dim)), gl.sum(weights, 1)
    operand = as_operand(weights, total, q[0].dtype)
    for tile in range(last - 1, first - 1, -1):
        count += 2
        pending_scores = _start_scores(q, ring, count, KEYS)
        pending_total = warpgroup_mma(operand, _take(ring, count - 1), total, is_async=True)
        scores = warpgroup_mma_wait(1, [pending_scores])
        _release(ring, count)
        weights, new_top = _weigh(scores, top, tile, positions, scale, window, tile >= clear, KEYS)
        decay, top = gl.exp2(top - new_top), new_top
        mass = mass * decay + gl.sum(weights, 1)
        # This has arrived already, but its branch keeps the assembler from moving the next wait before the softmax.
        _take(ring, count - 1)
        total, operand, weights, mass = warpgroup_mma_wait(0, [pending_total, operand, weights, mass])
        _release(ring, count - 1)
        total *= by_row(decay, total)
        operand = as_operand(weights, total, q[0].dtype)
    total = warpgroup_mma(operand, _take(ring, count + 1), total)
    _release(ring, count + 1)
    return total, top, mass, count + 2


@gluon.jit
def _stage(q, queries, base, first_row, last_row, GROUP: gl.constexpr, KV_HEADS: gl.constexpr, STRIDE: gl.constexpr):
    """Copy some columns of a warp group's queries to shared memory."""
    width: gl.constexpr = q.shape[1]
    loading: gl.constexpr = gl.BlockedLayout([1, 8], [256 // width, width // 8], [4, 1], [1, 0])
    rows = gl.minimum(first_row + gl.arange(0, _ROWS, gl.SliceLayout(1, loading)), last_row)
    places = base + (rows // GROUP * (KV_HEADS * GROUP) + rows % GROUP)
    q.store(gl.load(queries + places[:, None] * STRIDE + gl.arange(0, width, gl.SliceLayout(0, loading))[None, :]))


@gluon.jit
def _compute(
    queries, out, lse, kv_lens, items, jobs, scale, window, staged, ring,
    HALF: gl.constexpr, GROUP: gl.constexpr, KV_HEADS: gl.constexpr, REST: gl.constexpr,
):  # fmt: skip
    KEYS: gl.constexpr = ring[0].shape[1]
    DIM: gl.constexpr = ring[0].shape[2]
    q, count = (staged[0].index(HALF), staged[1].index(HALF)) if REST else (staged[0].index(HALF),), 0
    for turn in range(_count_turns(jobs)):
        job = _nth_job(turn)
        item = items + job // KV_HEADS * _WIDTH
        kv_len, first_token, query_len = gl.load(kv_lens + gl.load(item)), gl.load(item + 1), gl.load(item + 2)
        first_row, start, stop = gl.load(item + 3) + HALF * _ROWS, gl.load(item + 4), gl.load(item + 5)
        base = (first_token.to(gl.int64) * KV_HEADS + job % KV_HEADS) * GROUP
        for nth in gl.static_range(len(q)):
            _stage(q[nth], queries + nth * DIM, base, first_row, query_len * GROUP - 1, GROUP, KV_HEADS, DIM + REST)
        fence_async_shared()

        rows = first_row + gl.arange(0, _ROWS, gl.SliceLayout(1, mma_layout(KEYS)))
        positions = kv_len - query_len + gl.minimum(rows // GROUP, query_len - 1)
        positions = gl.minimum(positions, stop - 1)  # which they are past only if the attention is not causal
        # Where the window cuts nothing off, every row sees the tiles before the first row's token.
        clear = (kv_len - query_len + first_row // GROUP + 1) // KEYS if stop <= window else 0
        last, first = (stop - 1) // KEYS, start // KEYS
        total, top, mass, count = _sweep(q, ring, count, last, first, clear, positions, scale, window, KEYS)

        places, real = base + (rows // GROUP * (KV_HEADS * GROUP) + rows % GROUP), rows < query_len * GROUP
        gl.store(lse + places, (top + gl.log2(mass)) * _LN2, real)
        total *= by_row(gl.where(mass > 0, 1 / mass, 0.0), total)
        columns = gl.arange(0, DIM, gl.SliceLayout(0, mma_layout(DIM)))[None, :]
        gl.store(out + by_row(places, total) * DIM + columns, total, by_row(real, total))


@gluon.jit(do_not_specialize=["jobs", "window", "table_stride"])
def _prefill(
    queries, keys, values, tables, kv_lens, items, out, lse, scale, jobs, window, table_stride,
    GROUP: gl.constexpr, KV_HEADS: gl.constexpr, DIM: gl.constexpr, REST: gl.constexpr, PAGE: gl.constexpr,
    KEYS: gl.constexpr, SLOTS: gl.constexpr, PDL: gl.constexpr,
):  # fmt: skip
    height: gl.constexpr = keys.block_shape[0]
    staged = (gl.allocate_shared_memory(keys.dtype, [2, _ROWS, DIM], keys.layout),)
    tiles = gl.allocate_shared_memory(keys.dtype, [SLOTS, KEYS, DIM], keys.layout)
    # A tile is stored as bands of 64 columns, one after the other, so a page is one piece of each band.
    count: gl.constexpr = SLOTS * DIM // _COLUMNS * KEYS // height
    pieces, rests = (reinterpret(tiles, keys.dtype, [count, height, _COLUMNS], keys.layout),), ()
    if REST:
        gl.static_assert(REST == _COLUMNS and SLOTS % 2 == 0)
        rest = gl.allocate_shared_memory(keys.dtype, [SLOTS // 2, KEYS, REST], keys.layout)
        rest_pieces = reinterpret(rest, keys.dtype, [SLOTS // 2 * KEYS // height, height, REST], keys.layout)
        rest_staged = gl.allocate_shared_memory(keys.dtype, [2, _ROWS, REST], keys.layout)
        staged, rests, pieces = (staged[0], rest_staged), (rest,), (pieces[0], rest_pieces)  # type: ignore[assignment]
    full = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(SLOTS):
        mbarrier.init(full.index(slot), 1)
        mbarrier.init(empty.index(slot), 2)
    fence_async_shared()
    await_inputs(PDL)
    ring = (tiles, full, empty, rests)
    # The last two lists are the warps, and the registers of a thread, in the second and third role.
    gl.warp_specialize([
        (_compute, (queries, out, lse, kv_lens, items, jobs, scale, window, staged, ring, 0, GROUP, KV_HEADS, REST)),
        (_compute, (queries, out, lse, kv_lens, items, jobs, scale, window, staged, ring, 1, GROUP, KV_HEADS, REST)),
        (_feed, (keys, values, tables, table_stride, items, jobs, pieces, ring, KV_HEADS, DIM, REST, PAGE, KEYS)),
    ], [4, 1], [232, 40])  # fmt: skip


def _descriptor(cache: Tensor, keys: int) -> TensorDescriptor:
    blocks, page, heads, dim = cache.shape
    piece = [math.gcd(page, keys), _COLUMNS.value]
    return TensorDescriptor(cache, [blocks * page, heads * dim], [heads * dim, 1], piece, _SWIZZLED)


def attend(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    table: Tensor,
    work: AttentionWork,
    out: Tensor,
    lse: Tensor,
    scale: float,
    window: int,
) -> None:
    """As `attention.attend`, for prefill items of 128 rows."""
    (_, heads, key_dim), (_, page, kv_heads, dim), tiling = q.shape, values.shape, work.tiling
    jobs = len(work.items) * kv_heads
    launch(_prefill, min(jobs, multiprocessors(q.device)))(
        q, _descriptor(keys, tiling.keys), _descriptor(values, tiling.keys), table, work.kv_lens, work.items, out, lse,
        scale / _LN2.value, jobs, window or 2**31 - 1, table.stride(0), heads // kv_heads, kv_heads, dim,
        key_dim - dim, page, tiling.keys, tiling.stages, num_warps=tiling.warps, **pdl(q.device),
    )  # fmt: skip
