"""MLA decode attention for Hopper, in Gluon, for so many heads that arithmetic limits it and memory does not.

A program takes one work item of 64 heads. Their weighted sums over a latent of 512 fill the registers of two warp
groups, so each keeps half of the columns. Queries and keys therefore lie in shared memory as three segments:

    | latent, columns 0-255 | latent, columns 256-511 | 64 rotary columns |

| Warp group | Job |
| --- | --- |
| `_produce` | Copies keys into a ring of two tiles. It goes key by key, so that blocks can have any size, down to 1. |
| `_lead` | Computes the scores, the softmax and the first half of the sums. It hands its weights to the follower. |
| `_follow` | Computes the second half of the sums. |

For groups of tokens (see `paged_groups.py`), the 64 rows are the heads of several tokens, which all see the same keys.

Each slot of the ring has a barrier `full` and a barrier `empty`. The hand-over has the barriers `ready` and `taken`.
"""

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
from dist_engine.kernels.triton.attention import work_item
from dist_engine.kernels.triton.attention.hopper_prefill import as_operand, by_row, mma_layout
from dist_engine.kernels.triton.attention.paged import INF, LN2, AttentionWork, merge_splits, new_split_scratch
from dist_engine.kernels.triton.attention.paged_groups import AttentionResults, GroupWork
from dist_engine.kernels.triton.gluon_names import async_load, sync_warps
from dist_engine.kernels.triton.launch import await_inputs, pdl

_ROWS = gl.constexpr(64)
_KEYS = gl.constexpr(64)
_SLOTS = gl.constexpr(2)
_LATENT = gl.constexpr(512)
_HALF = gl.constexpr(256)
_ROPE = gl.constexpr(64)
_DIM = gl.constexpr(576)
_SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(128, 16, 2))
_LOADING = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))


@gluon.jit
def _segment_pointers(rows):
    """Return pointers to the three segments of the queries or keys at the pointers `rows`."""
    first_half = rows[:, None] + gl.arange(0, _HALF, gl.SliceLayout(0, _LOADING))[None, :]
    second_half = first_half + _HALF
    rope = rows[:, None] + _LATENT + gl.arange(0, _ROPE, gl.SliceLayout(0, _LOADING))[None, :]
    return first_half, second_half, rope


@gluon.jit
def _segments(tiles, tile):
    """Return a tile's three segments in shared memory. `tiles` is the ring, or the queries' memory."""
    halves = tiles[0]
    ropes = tiles[1]
    slot = tile % _SLOTS
    return halves.index(2 * slot), halves.index(2 * slot + 1), ropes.index(slot)


@gluon.jit
def _publish(barrier):
    """Arrive at a barrier, after stores to shared memory that another warp group or the tensor cores will read."""
    fence_async_shared()
    sync_warps()
    mbarrier.arrive(barrier)


@gluon.jit
def _produce(keys, table, start, stop, ring, PAGE: gl.constexpr):
    _, _, full, empty = ring
    for tile in range(gl.cdiv(stop - start, _KEYS)):
        # Past the end this reads the last key again, which is finite and gets no weight.
        positions = gl.minimum(start + tile * _KEYS + gl.arange(0, _KEYS, gl.SliceLayout(1, _LOADING)), stop - 1)
        cache_slots = gl.load(table + positions // PAGE).to(gl.int64) * PAGE + positions % PAGE
        sources = _segment_pointers(keys + cache_slots * _DIM)
        targets = _segments(ring, tile)
        if keys.dtype.element_ty.is_fp8():
            loaded = (gl.load(sources[0]), gl.load(sources[1]), gl.load(sources[2]))
            mbarrier.wait(empty.index(tile % _SLOTS), (tile // _SLOTS & 1) ^ 1)
            for segment in gl.static_range(3):
                targets[segment].store(loaded[segment].to(targets[segment].dtype))
            _publish(full.index(tile % _SLOTS))
        else:
            mbarrier.wait(empty.index(tile % _SLOTS), (tile // _SLOTS & 1) ^ 1)
            for segment in gl.static_range(3):
                async_load(targets[segment], sources[segment])
            async_copy.mbarrier_arrive(full.index(tile % _SLOTS), increment_count=False)


@gluon.jit
def _await_tile(ring, tile):
    _, _, full, _ = ring
    mbarrier.wait(full.index(tile % _SLOTS), tile // _SLOTS & 1)
    fence_async_shared()
    return _segments(ring, tile)


@gluon.jit
def _release_tile(ring, tile):
    _, _, _, empty = ring
    sync_warps()
    mbarrier.arrive(empty.index(tile % _SLOTS))


@gluon.jit
def _find_rows(item_rows, split, LAYOUT: gl.constexpr, HEADS: gl.constexpr, GROUPED: gl.constexpr):
    """Return where an item's rows lie in a tensor [tokens * heads], or [KV splits * heads], and which of them exist."""
    order, split_ranges, first_token, num_tokens, first_row = item_rows
    rows = first_row + gl.arange(0, _ROWS, gl.SliceLayout(1, LAYOUT))
    exists = rows < num_tokens * HEADS
    if GROUPED:
        tokens = gl.load(order + first_token + rows // HEADS, exists, 0)
        splits = gl.load(split_ranges + 2 * tokens) + split
        places = gl.where(split < 0, tokens, splits).to(gl.int64) * HEADS + rows % HEADS
    else:
        places = gl.where(split < 0, first_token, split).to(gl.int64) * HEADS + rows
    return places, exists


@gluon.jit
def _store_half(acc, out, split_outs, item_rows, split, HALF: gl.constexpr, HEADS: gl.constexpr, GROUPED: gl.constexpr):
    """Store one HALF of the columns, in `out` or for a KV split in `split_outs`."""
    places, exists = _find_rows(item_rows, split, mma_layout(_HALF), HEADS, GROUPED)
    columns = HALF * _HALF + gl.arange(0, _HALF, gl.SliceLayout(0, mma_layout(_HALF)))[None, :]
    if split < 0:
        gl.store((out + places * _LATENT)[:, None] + columns, acc, exists[:, None])
    else:
        gl.store((split_outs + places * _LATENT)[:, None] + columns, acc, exists[:, None])


@gluon.jit
def _lead(
    queries, out, lse, split_outs, split_lses, item_rows, split, start, stop, scale, q_tiles, ring, handover,
    HEADS: gl.constexpr, GROUPED: gl.constexpr,
):  # fmt: skip
    shared_weights, shared_rescale, ready, taken = handover
    query_rows, is_query = _find_rows(item_rows, -1, _LOADING, HEADS, GROUPED)
    sources = _segment_pointers(queries + query_rows * _DIM)
    q = _segments(q_tiles, 0)
    for segment in gl.static_range(3):
        async_load(q[segment], sources[segment], is_query[:, None])
    async_copy.commit_group()
    async_copy.wait_group(0)
    fence_async_shared()
    sync_warps()

    layout: gl.constexpr = mma_layout(_KEYS)
    running_max = gl.full([_ROWS], -INF, gl.float32, gl.SliceLayout(1, layout))
    denominator = gl.zeros([_ROWS], gl.float32, gl.SliceLayout(1, layout))
    acc = gl.zeros([_ROWS, _HALF], gl.float32, mma_layout(_HALF))
    num_tiles = gl.cdiv(stop - start, _KEYS)
    for tile in range(num_tiles):
        k = _await_tile(ring, tile)
        unset = gl.zeros([_ROWS, _KEYS], gl.float32, layout)
        pending = warpgroup_mma(q[0], k[0].permute([1, 0]), unset, use_acc=False, is_async=True)
        pending = warpgroup_mma(q[1], k[1].permute([1, 0]), pending, is_async=True)
        pending = warpgroup_mma(q[2], k[2].permute([1, 0]), pending, is_async=True)
        scores = warpgroup_mma_wait(0, [pending])
        if tile == num_tiles - 1:
            is_key = gl.arange(0, _KEYS, gl.SliceLayout(0, layout)) < stop - start - tile * _KEYS
            scores = gl.where(is_key[None, :], scores, -INF)
        new_max = gl.maximum(running_max, gl.max(scores, 1) * scale)
        weights = gl.exp2(scores * scale - new_max[:, None])
        rescale = gl.exp2(running_max - new_max)
        mbarrier.wait(taken, (tile & 1) ^ 1)
        shared_weights.store(weights.to(shared_weights.dtype))
        shared_rescale.store(rescale)
        _publish(ready)
        running_max = new_max
        denominator = denominator * rescale + gl.sum(weights, 1)
        acc = warpgroup_mma(as_operand(weights, acc, shared_weights.dtype), k[0], acc * by_row(rescale, acc))
        _release_tile(ring, tile)

    # One last rescale normalises both halves.
    inverse = gl.where(denominator > 0, 1 / denominator, 0.0)
    mbarrier.wait(taken, (num_tiles & 1) ^ 1)
    shared_rescale.store(inverse)
    _publish(ready)
    _store_half(acc * by_row(inverse, acc), out, split_outs, item_rows, split, 0, HEADS, GROUPED)
    places, exists = _find_rows(item_rows, split, layout, HEADS, GROUPED)
    gl.store((lse if split < 0 else split_lses) + places, (running_max + gl.log2(denominator)) * LN2, exists)


@gluon.jit
def _follow(out, split_outs, item_rows, split, start, stop, ring, handover, HEADS: gl.constexpr, GROUPED: gl.constexpr):
    shared_weights, shared_rescale, ready, taken = handover
    by_head: gl.constexpr = gl.SliceLayout(1, mma_layout(_HALF))
    acc = gl.zeros([_ROWS, _HALF], gl.float32, mma_layout(_HALF))
    num_tiles = gl.cdiv(stop - start, _KEYS)
    for tile in range(num_tiles):
        k = _await_tile(ring, tile)
        mbarrier.wait(ready, tile & 1)
        acc = warpgroup_mma(shared_weights, k[1], acc * shared_rescale.load(by_head)[:, None])
        _release_tile(ring, tile)
        mbarrier.arrive(taken)
    mbarrier.wait(ready, num_tiles & 1)
    _store_half(acc * shared_rescale.load(by_head)[:, None], out, split_outs, item_rows, split, 1, HEADS, GROUPED)


@gluon.jit(do_not_specialize=["table_stride"])
def _decode(
    queries, keys, tables, kv_lens, items, order, split_ranges, out, lse, split_outs, split_lses, scale, table_stride,
    HEADS: gl.constexpr, PAGE: gl.constexpr, GROUPED: gl.constexpr, PDL: gl.constexpr,
):  # fmt: skip
    dtype: gl.constexpr = queries.dtype.element_ty
    q_halves = gl.allocate_shared_memory(dtype, [2, _ROWS, _HALF], _SWIZZLED)
    q_rope = gl.allocate_shared_memory(dtype, [1, _ROWS, _ROPE], _SWIZZLED)
    k_halves = gl.allocate_shared_memory(dtype, [2 * _SLOTS, _KEYS, _HALF], _SWIZZLED)
    k_ropes = gl.allocate_shared_memory(dtype, [_SLOTS, _KEYS, _ROPE], _SWIZZLED)
    shared_weights = gl.allocate_shared_memory(dtype, [_ROWS, _KEYS], _SWIZZLED)
    shared_rescale = gl.allocate_shared_memory(gl.float32, [_ROWS], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    full = gl.allocate_shared_memory(gl.int64, [_SLOTS, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [_SLOTS, 1], mbarrier.MBarrierLayout())
    ready = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    taken = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(_SLOTS):
        # With asynchronous copies, each of the producer's threads arrives when its own have landed.
        mbarrier.init(full.index(slot), 1 if keys.dtype.element_ty.is_fp8() else 128)
        mbarrier.init(empty.index(slot), 2)
    mbarrier.init(ready, 1)
    mbarrier.init(taken, 1)
    q_tiles = (q_halves, q_rope)
    ring = (k_halves, k_ropes, full, empty)
    handover = (shared_weights, shared_rescale, ready, taken)

    item = items + gl.program_id(0) * work_item.WIDTH
    request = gl.load(item + work_item.REQUEST)
    first_token = gl.load(item + work_item.FIRST_TOKEN)
    query_len = gl.load(item + work_item.QUERY_LEN)
    first_row = gl.load(item + work_item.FIRST_ROW)
    start = gl.load(item + work_item.KEY_START)
    stop = gl.load(item + work_item.KEY_STOP)
    split = gl.load(item + work_item.SPLIT)
    await_inputs(PDL)
    if query_len == 0:
        return
    stop = gl.maximum(gl.minimum(stop, gl.load(kv_lens + request)), start)
    item_rows = (order, split_ranges, first_token, query_len, first_row)
    table = tables + request.to(gl.int64) * table_stride
    # The last two lists are the warps, and the registers of a thread, in the second and third role.
    gl.warp_specialize([
        (_lead, (queries, out, lse, split_outs, split_lses, item_rows, split, start, stop, scale, q_tiles, ring,
                 handover, HEADS, GROUPED)),
        (_follow, (out, split_outs, item_rows, split, start, stop, ring, handover, HEADS, GROUPED)),
        (_produce, (keys, table, start, stop, ring, PAGE)),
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
    """As `paged.attend`, for decode items of 64 heads over a latent of 512 and 64 rotary columns, with no window."""
    heads = q.shape[1]
    page = keys.shape[1]
    unused = work.items  # a warp group's arguments cannot be None
    split_outs, split_lses = new_split_scratch(work.num_splits, out)
    launch(_decode, len(work.items))(
        q, keys, table, work.kv_lens, work.items, unused, unused, out, lse, split_outs, split_lses, scale / LN2.value,
        table.stride(0), heads, page, GROUPED=False, num_warps=4, **pdl(q.device),
    )  # fmt: skip
    merge_splits(split_outs, split_lses, work.split_ranges, out, lse)


def attend_groups(
    q: Tensor,
    keys: Tensor,
    values: None,
    table: Tensor,
    work: GroupWork,
    results: AttentionResults,
    scale: float,
    window: int,
) -> None:
    """As `paged_groups.attend`, in the same shape. An item's tokens must all see as many of its keys as its request."""
    launch(_decode, len(work.items))(
        q, keys, table, work.kv_lens, work.items, work.order, work.split_ranges, *results, scale / LN2.value,
        table.stride(0), HEADS=q.shape[1], PAGE=keys.shape[1], GROUPED=True, num_warps=4, **pdl(q.device),
    )  # fmt: skip
