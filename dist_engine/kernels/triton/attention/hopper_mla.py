"""MLA decode attention for Hopper, in Gluon, for so many heads that arithmetic limits it and memory does not.

A program takes one work item of 64 heads. Their sums over a latent of 512 fill the registers of two warp groups, so
each keeps half of the columns. The first computes the scores and the softmax, and hands the weights to the second
through shared memory. A third copies the keys into a ring of two tiles, a row at a time, so that blocks can have any
size, down to the single keys of sparse attention.
"""

import math

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from dist_engine.kernels.precompile import launch
from dist_engine.kernels.triton.attention.hopper_prefill import as_operand, by_row, mma_layout
from dist_engine.kernels.triton.attention.paged import ITEM, AttentionWork, merge_splits, new_split_scratch
from dist_engine.kernels.triton.gluon_names import async_load, sync_warps
from dist_engine.kernels.triton.launch import await_inputs, pdl

_WIDTH = gl.constexpr(len(ITEM))
_INF = gl.constexpr(float("inf"))
_LN2 = gl.constexpr(math.log(2))
_ROWS, _KEYS, _STAGES = gl.constexpr(64), gl.constexpr(64), gl.constexpr(2)
# A key is two halves of the latent, and the rotary columns.
_HALF, _ROPE, _DIM = gl.constexpr(256), gl.constexpr(64), gl.constexpr(576)
_SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(128, 16, 2))
_LOADING = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))


@gluon.jit
def _parts(rows):
    """Pointers to the three parts of each row."""
    half = rows[:, None] + gl.arange(0, _HALF, gl.SliceLayout(0, _LOADING))[None, :]
    return half, half + _HALF, rows[:, None] + 2 * _HALF + gl.arange(0, _ROPE, gl.SliceLayout(0, _LOADING))[None, :]


@gluon.jit
def _slot(ring, count):
    halves, ropes = ring[0], ring[1]
    slot = count % _STAGES
    return halves.index(2 * slot), halves.index(2 * slot + 1), ropes.index(slot)


@gluon.jit
def _publish(barrier):
    """After stores to shared memory that another warp group or the tensor cores will read."""
    fence_async_shared()
    sync_warps()
    mbarrier.arrive(barrier)


@gluon.jit
def _feed(keys, table, start, stop, ring, PAGE: gl.constexpr):
    full, empty = ring[2], ring[3]
    for count in range(gl.cdiv(stop - start, _KEYS)):
        # Past the end this reads the last key again, which is finite and gets no weight.
        index = gl.minimum(start + count * _KEYS + gl.arange(0, _KEYS, gl.SliceLayout(1, _LOADING)), stop - 1)
        slots = gl.load(table + index // PAGE).to(gl.int64) * PAGE + index % PAGE
        sources, targets = _parts(keys + slots * _DIM), _slot(ring, count)
        if keys.dtype.element_ty.is_fp8():
            loaded = (gl.load(sources[0]), gl.load(sources[1]), gl.load(sources[2]))
            mbarrier.wait(empty.index(count % _STAGES), (count // _STAGES & 1) ^ 1)
            for part in gl.static_range(3):
                targets[part].store(loaded[part].to(targets[part].dtype))
            _publish(full.index(count % _STAGES))
        else:
            mbarrier.wait(empty.index(count % _STAGES), (count // _STAGES & 1) ^ 1)
            for part in gl.static_range(3):
                async_load(targets[part], sources[part])
            async_copy.mbarrier_arrive(full.index(count % _STAGES), increment_count=False)


@gluon.jit
def _take(ring, count):
    mbarrier.wait(ring[2].index(count % _STAGES), count // _STAGES & 1)
    fence_async_shared()
    return _slot(ring, count)


@gluon.jit
def _store(total, out, parts, place, part, heads_left, HALF: gl.constexpr):
    """`place` is that of the item's first head, in `out` or in `parts`."""
    rows = gl.arange(0, _ROWS, gl.SliceLayout(1, mma_layout(_HALF)))[:, None]
    columns = HALF * _HALF + gl.arange(0, _HALF, gl.SliceLayout(0, mma_layout(_HALF)))[None, :]
    if part < 0:
        gl.store(out + place * (2 * _HALF) + (rows * (2 * _HALF) + columns), total, rows < heads_left)
    else:
        gl.store(parts + place * (2 * _HALF) + (rows * (2 * _HALF) + columns), total, rows < heads_left)


@gluon.jit
def _lead(queries, out, lse, parts, part_lses, place, part, heads_left, start, stop, scale, staged, ring, handover):
    """A running softmax in base 2, and the first half of the sums."""
    shared_weights, factors, ready, taken = handover
    rows = gl.arange(0, _ROWS, gl.SliceLayout(1, _LOADING))
    sources, q = _parts(queries + rows * _DIM), _slot(staged, 0)
    for nth in gl.static_range(3):
        async_load(q[nth], sources[nth], (rows < heads_left)[:, None])
    async_copy.commit_group()
    async_copy.wait_group(0)
    fence_async_shared()
    sync_warps()

    layout: gl.constexpr = mma_layout(_KEYS)
    top = gl.full([_ROWS], -_INF, gl.float32, gl.SliceLayout(1, layout))
    mass = gl.zeros([_ROWS], gl.float32, gl.SliceLayout(1, layout))
    total = gl.zeros([_ROWS, _HALF], gl.float32, mma_layout(_HALF))
    tiles = gl.cdiv(stop - start, _KEYS)
    for count in range(tiles):
        k, unset = _take(ring, count), gl.zeros([_ROWS, _KEYS], gl.float32, layout)
        pending = warpgroup_mma(q[0], k[0].permute([1, 0]), unset, use_acc=False, is_async=True)
        pending = warpgroup_mma(q[1], k[1].permute([1, 0]), pending, is_async=True)
        pending = warpgroup_mma(q[2], k[2].permute([1, 0]), pending, is_async=True)
        scores = warpgroup_mma_wait(0, [pending])
        if count == tiles - 1:
            inside = gl.arange(0, _KEYS, gl.SliceLayout(0, layout)) < stop - start - count * _KEYS
            scores = gl.where(inside[None, :], scores, -_INF)
        new_top = gl.maximum(top, gl.max(scores, 1) * scale)
        weights, decay = gl.exp2(scores * scale - new_top[:, None]), gl.exp2(top - new_top)
        mbarrier.wait(taken, (count & 1) ^ 1)
        shared_weights.store(weights.to(shared_weights.dtype))
        factors.store(decay)
        _publish(ready)
        top, mass = new_top, mass * decay + gl.sum(weights, 1)
        total = warpgroup_mma(as_operand(weights, total, shared_weights.dtype), k[0], total * by_row(decay, total))
        sync_warps()
        mbarrier.arrive(ring[3].index(count % _STAGES))

    inverse = gl.where(mass > 0, 1 / mass, 0.0)
    mbarrier.wait(taken, (tiles & 1) ^ 1)
    factors.store(inverse)
    _publish(ready)
    _store(total * by_row(inverse, total), out, parts, place, part, heads_left, 0)
    heads = gl.arange(0, _ROWS, gl.SliceLayout(1, layout))
    gl.store((lse if part < 0 else part_lses) + place + heads, (top + gl.log2(mass)) * _LN2, heads < heads_left)


@gluon.jit
def _follow(out, parts, place, part, heads_left, start, stop, ring, handover):
    """The second half of the sums. They take each factor that is handed over, the last of which normalises them."""
    shared_weights, factors, ready, taken = handover
    by_head: gl.constexpr = gl.SliceLayout(1, mma_layout(_HALF))
    total, tiles = gl.zeros([_ROWS, _HALF], gl.float32, mma_layout(_HALF)), gl.cdiv(stop - start, _KEYS)
    for count in range(tiles):
        k = _take(ring, count)
        mbarrier.wait(ready, count & 1)
        total = warpgroup_mma(shared_weights, k[1], total * factors.load(by_head)[:, None])
        sync_warps()
        mbarrier.arrive(ring[3].index(count % _STAGES))
        mbarrier.arrive(taken)
    mbarrier.wait(ready, tiles & 1)
    _store(total * factors.load(by_head)[:, None], out, parts, place, part, heads_left, 1)


@gluon.jit(do_not_specialize=["table_stride"])
def _decode(
    queries, keys, tables, kv_lens, items, out, lse, parts, part_lses, scale, table_stride,
    HEADS: gl.constexpr, PAGE: gl.constexpr, PDL: gl.constexpr,
):  # fmt: skip
    dtype: gl.constexpr = queries.dtype.element_ty
    staged = (
        gl.allocate_shared_memory(dtype, [2, _ROWS, _HALF], _SWIZZLED),
        gl.allocate_shared_memory(dtype, [1, _ROWS, _ROPE], _SWIZZLED),
    )
    halves = gl.allocate_shared_memory(dtype, [2 * _STAGES, _KEYS, _HALF], _SWIZZLED)
    ropes = gl.allocate_shared_memory(dtype, [_STAGES, _KEYS, _ROPE], _SWIZZLED)
    weights = gl.allocate_shared_memory(dtype, [_ROWS, _KEYS], _SWIZZLED)
    factors = gl.allocate_shared_memory(gl.float32, [_ROWS], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    full = gl.allocate_shared_memory(gl.int64, [_STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [_STAGES, 1], mbarrier.MBarrierLayout())
    ready = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    taken = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(_STAGES):
        # With asynchronous copies, each of the warp group's threads arrives when its own have landed.
        mbarrier.init(full.index(slot), 1 if keys.dtype.element_ty.is_fp8() else 128)
        mbarrier.init(empty.index(slot), 2)
    mbarrier.init(ready, 1)
    mbarrier.init(taken, 1)
    ring, handover = (halves, ropes, full, empty), (weights, factors, ready, taken)

    # An item of padding has no query, and so no heads and no keys.
    item = items + gl.program_id(0) * _WIDTH
    request, token, query_len, first_head = gl.load(item), gl.load(item + 1), gl.load(item + 2), gl.load(item + 3)
    start, stop, part = gl.load(item + 4), gl.load(item + 5), gl.load(item + 6)
    await_inputs(PDL)
    stop, heads_left = gl.maximum(gl.minimum(stop, gl.load(kv_lens + request)), start), query_len * HEADS - first_head
    own = queries + (token.to(gl.int64) * HEADS + first_head) * _DIM
    place = gl.where(part < 0, token, part).to(gl.int64) * HEADS + first_head
    table = tables + request.to(gl.int64) * table_stride
    # The last two lists are the warps, and the registers of a thread, in the second and third role.
    gl.warp_specialize([
        (_lead, (own, out, lse, parts, part_lses, place, part, heads_left, start, stop, scale, staged, ring, handover)),
        (_follow, (out, parts, place, part, heads_left, start, stop, ring, handover)),
        (_feed, (keys, table, start, stop, ring, PAGE)),
    ], [4, 4], [168, 120])  # fmt: skip


def attend(
    q: Tensor,
    keys: Tensor,
    values: None,
    table: Tensor,
    work: AttentionWork,
    out: Tensor,
    lse: Tensor,
    scale: float,
    window: int,
) -> None:
    """As `attention.attend`, for decode items of 64 rows over a latent of 512 and 64 rotary columns, with no window."""
    parts, part_lses = new_split_scratch(work, out)
    launch(_decode, len(work.items))(
        q, keys, table, work.kv_lens, work.items, out, lse, parts, part_lses, scale / _LN2.value, table.stride(0),
        q.shape[1], keys.shape[1], num_warps=4, **pdl(q.device),
    )  # fmt: skip
    merge_splits(parts, part_lses, work, out, lse)
