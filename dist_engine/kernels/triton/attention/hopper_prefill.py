"""Prefill attention for Hopper, in Gluon: Triton with the copies and the waits left to the programmer.

One program runs on each multiprocessor, through a share of the jobs. A job is a work item for one KV head. One warp,
the producer, copies its pages into a ring of tiles in shared memory. Two warp groups, the consumers, each take half of
its query rows. Keys and values take turns in the ring's slots, of which there are as many as the tiling has stages:

    ring    | keys | values | keys | values | ...

Each slot has a barrier `full`, on which the consumers wait, and a barrier `empty`, on which the producer does. Both
sides count the tiles that have passed, in `step`, which gives the slot and the barriers' phase.

A tile's width is a power of two. Expanded MLA's keys have REST_DIM = 64 columns more than its values, so those go in
tiles of their own, which share the barriers of the keys' slots. `paged.py` explains the other parameters.

With GROUPED, the items are those of `paged_groups.py`: groups of tokens that read the same keys, in KV splits.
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
from dist_engine.kernels.triton.attention import work_item
from dist_engine.kernels.triton.attention.paged import INF, INITIAL_MAX, LN2, AttentionWork
from dist_engine.kernels.triton.attention.paged_groups import AttentionResults, GroupWork
from dist_engine.kernels.triton.gluon_names import reinterpret, tma_load
from dist_engine.kernels.triton.launch import await_inputs, multiprocessors, pdl

_ROWS = gl.constexpr(64)  # of one consumer
_BAND = gl.constexpr(64)  # the columns of one copy: the 128 bytes over which shared memory is swizzled
_SWIZZLED = gl.NVMMASharedLayout(128, 16, 2)
_NO_WINDOW = 2**31 - 1


@gluon.constexpr_function
def mma_layout(columns):
    """Return the layout in which a warp group's tensor cores leave a product of 64 rows."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.jit
def by_row(x, acc):
    """Turn one number for each row into a column that broadcasts over `acc`."""
    return gl.convert_layout(x, gl.SliceLayout(1, acc.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def as_operand(weights, acc, dtype: gl.constexpr):
    """Turn softmax weights into the left operand of a product that is added to `acc`. They stay in registers."""
    return gl.convert_layout(weights.to(dtype), gl.DotOperandLayout(0, acc.type.layout, 2), assert_trivial=True)


@gluon.jit
def _job_at(turn):
    """Return this program's job in a turn. Jobs come longest first, so dealing back and forth evens out the loads."""
    program = gl.program_id(0)
    programs = gl.num_programs(0)
    return turn * programs + program + turn % 2 * (programs - 1 - 2 * program)


@gluon.jit
def _count_turns(num_jobs):
    """Return how many jobs this program has."""
    whole_turns = num_jobs // gl.num_programs(0)
    has_job_in_last_turn = _job_at(whole_turns) < num_jobs
    return whole_turns + has_job_in_last_turn.to(gl.int32)


@gluon.jit
def _copy_tile(descriptor, cache_slots, kv_head, pieces, ring, step, DIM: gl.constexpr, REST_DIM: gl.constexpr):
    """Start copying a tile into the ring. `cache_slots` has the first slot in the cache of each of its pieces."""
    tiles, full, empty, _ = ring
    bands: gl.constexpr = DIM // _BAND
    slot = step % tiles.shape[0]
    column = kv_head * (DIM + REST_DIM)
    mbarrier.wait(empty.index(slot), (step // tiles.shape[0] & 1) ^ 1)
    mbarrier.expect(full.index(slot), tiles.shape[1] * (DIM + REST_DIM) * 2)
    for piece in gl.static_range(len(cache_slots)):
        for band in gl.static_range(bands):
            target = pieces[0].index((slot * bands + band) * len(cache_slots) + piece)
            tma_load(descriptor, [cache_slots[piece], column + band * _BAND], full.index(slot), target)
        if REST_DIM:
            target = pieces[1].index(slot // 2 * len(cache_slots) + piece)
            tma_load(descriptor, [cache_slots[piece], column + DIM], full.index(slot), target)


@gluon.jit
def _produce(
    keys, values, tables, table_stride, items, num_jobs, pieces, ring,
    KV_HEADS: gl.constexpr, DIM: gl.constexpr, REST_DIM: gl.constexpr, PAGE: gl.constexpr, KEYS: gl.constexpr,
):  # fmt: skip
    """Copy each job's tiles of keys and values into the ring, from the last to the first."""
    piece_keys: gl.constexpr = pieces[0].shape[1]
    step = 0
    for turn in range(_count_turns(num_jobs)):
        job = _job_at(turn)
        item = items + job // KV_HEADS * work_item.WIDTH
        kv_head = job % KV_HEADS
        table = tables + gl.load(item + work_item.REQUEST).to(gl.int64) * table_stride
        start = gl.load(item + work_item.KEY_START)
        stop = gl.load(item + work_item.KEY_STOP)
        for tile in range((stop - 1) // KEYS, start // KEYS - 1, -1):
            cache_slots = ()
            for offset in gl.static_range(0, KEYS, piece_keys):
                position = tile * KEYS + offset
                # Past the end this reads the last block again, whose values are finite and get no weight.
                block = gl.load(table + gl.minimum(position, stop - 1) // PAGE)
                cache_slots += (block * PAGE + position % PAGE,)  # type: ignore[assignment]
            _copy_tile(keys, cache_slots, kv_head, pieces, ring, step, DIM, REST_DIM)
            _copy_tile(values, cache_slots, kv_head, pieces, ring, step + 1, DIM, 0)
            step += 2


@gluon.jit
def _await_tile(ring, step):
    tiles, full, _, _ = ring
    mbarrier.wait(full.index(step % tiles.shape[0]), step // tiles.shape[0] & 1)
    return tiles.index(step % tiles.shape[0])


@gluon.jit
def _release_tile(ring, step):
    tiles, _, empty, _ = ring
    mbarrier.arrive(empty.index(step % tiles.shape[0]))


@gluon.jit
def _start_scores(q, ring, step, KEYS: gl.constexpr):
    """Start the product of the queries and a tile of keys. `q` is the main columns, and the rest if there are any."""
    tiles, _, _, rest_tiles = ring
    unset = gl.zeros([_ROWS, KEYS], gl.float32, mma_layout(KEYS))
    pending = warpgroup_mma(q[0], _await_tile(ring, step).permute([1, 0]), unset, use_acc=False, is_async=True)
    if len(q) > 1:
        k_rest = rest_tiles[0].index(step % tiles.shape[0] // 2)
        pending = warpgroup_mma(q[1], k_rest.permute([1, 0]), pending, is_async=True)
    return pending


@gluon.jit
def _softmax_weights(scores, running_max, tile, q_positions, scale, window, masked, KEYS: gl.constexpr):
    """Return a tile's weights, and the new running max that they are relative to.

    A row sees the `window` keys up to its position. That is one number, or a column with one for each row.
    """
    if masked:
        from_tile_start = (q_positions - tile * KEYS)[:, None]
        distance = from_tile_start - gl.arange(0, KEYS, gl.SliceLayout(0, mma_layout(KEYS)))[None, :]
        # Unsigned, so that a key ahead of the query is further behind it than any window.
        scores = gl.where(distance.to(gl.uint32) < window.to(gl.uint32), scores, -INF)
    new_max = gl.maximum(running_max, gl.max(scores, 1) * scale)
    return gl.exp2(scores * scale - new_max[:, None]), new_max


@gluon.jit
def _kv_loop(
    q, ring, step, last_tile, first_tile, first_masked_tile, q_positions, scale, window,
    KEYS: gl.constexpr, MASKS_FIRST_TILE: gl.constexpr,
):  # fmt: skip
    """Run the softmax from the last tile down to the first. Return its state, and the ring's next step.

    While one tile's weights are computed, the tensor cores apply those of the tile before to its values.
    """
    dim: gl.constexpr = q[0].shape[1]
    scores = warpgroup_mma_wait(0, [_start_scores(q, ring, step, KEYS)])
    _release_tile(ring, step)
    running_max = gl.full([_ROWS], INITIAL_MAX, gl.float32, q_positions.type.layout)
    weights, running_max = _softmax_weights(scores, running_max, last_tile, q_positions, scale, window, True, KEYS)
    acc = gl.zeros([_ROWS, dim], gl.float32, mma_layout(dim))
    denominator = gl.sum(weights, 1)
    operand = as_operand(weights, acc, q[0].dtype)
    for tile in range(last_tile - 1, first_tile - 1, -1):
        step += 2  # this tile's keys, which follow the previous tile's values
        pending_scores = _start_scores(q, ring, step, KEYS)
        pending_acc = warpgroup_mma(operand, _await_tile(ring, step - 1), acc, is_async=True)
        scores = warpgroup_mma_wait(1, [pending_scores])
        _release_tile(ring, step)
        masked = tile >= first_masked_tile
        if MASKS_FIRST_TILE:
            masked |= tile == first_tile
        weights, new_max = _softmax_weights(scores, running_max, tile, q_positions, scale, window, masked, KEYS)
        rescale = gl.exp2(running_max - new_max)
        running_max = new_max
        denominator = denominator * rescale + gl.sum(weights, 1)
        # This has arrived already, but its branch keeps the assembler from moving the next wait before the softmax.
        _await_tile(ring, step - 1)
        acc, operand, weights, denominator = warpgroup_mma_wait(0, [pending_acc, operand, weights, denominator])
        _release_tile(ring, step - 1)
        acc *= by_row(rescale, acc)
        operand = as_operand(weights, acc, q[0].dtype)
    acc = warpgroup_mma(operand, _await_tile(ring, step + 1), acc)
    _release_tile(ring, step + 1)
    return acc, running_max, denominator, step + 2


@gluon.jit
def _load_item_rows(item, order, kv_head, HALF: gl.constexpr):
    """Return what `_find_rows` needs to know of a job."""
    first_token = gl.load(item + work_item.FIRST_TOKEN)
    query_len = gl.load(item + work_item.QUERY_LEN)
    first_row = gl.load(item + work_item.FIRST_ROW) + HALF * _ROWS
    return order, first_token, query_len, first_row, kv_head


@gluon.jit
def _find_rows(item_rows, LAYOUT: gl.constexpr, GROUP: gl.constexpr, GROUPED: gl.constexpr):
    """Return the token and the head of each of a consumer's rows, and which rows exist. The others repeat the last."""
    order, first_token, query_len, first_row, kv_head = item_rows
    rows = first_row + gl.arange(0, _ROWS, gl.SliceLayout(1, LAYOUT))
    exists = rows < query_len * GROUP
    rows = gl.minimum(rows, query_len * GROUP - 1)
    tokens = first_token + rows // GROUP
    if GROUPED:
        tokens = gl.load(order + tokens)
    return tokens, kv_head * GROUP + rows % GROUP, exists


@gluon.jit
def _copy_queries(
    q, queries, item_rows, GROUP: gl.constexpr, HEADS: gl.constexpr, STRIDE: gl.constexpr, GROUPED: gl.constexpr
):
    """Copy some columns of a consumer's queries to `q`, in shared memory."""
    width: gl.constexpr = q.shape[1]
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [256 // width, width // 8], [4, 1], [1, 0])
    tokens, heads, _ = _find_rows(item_rows, layout, GROUP, GROUPED)
    row_pointers = queries + (tokens * HEADS + heads).to(gl.int64)[:, None] * STRIDE
    q.store(gl.load(row_pointers + gl.arange(0, width, gl.SliceLayout(0, layout))[None, :]))


@gluon.jit
def _store_rows(out, lse, places, exists, acc, row_lses):
    """`places` are the rows' indices in a tensor [tokens * heads], or [KV splits * heads]."""
    dim: gl.constexpr = acc.shape[1]
    gl.store(lse + places, row_lses, exists)
    columns = gl.arange(0, dim, gl.SliceLayout(0, acc.type.layout))[None, :]
    gl.store(out + by_row(places, acc).to(gl.int64) * dim + columns, acc, by_row(exists, acc))


@gluon.jit
def _consume(
    queries, results, kv_lens, items, order, split_ranges, num_jobs, scale, window, q_tiles, ring,
    HALF: gl.constexpr, GROUP: gl.constexpr, KV_HEADS: gl.constexpr, REST_DIM: gl.constexpr, GROUPED: gl.constexpr,
):  # fmt: skip
    """Attend with one HALF of each job's query rows."""
    KEYS: gl.constexpr = ring[0].shape[1]
    DIM: gl.constexpr = ring[0].shape[2]
    HEADS: gl.constexpr = KV_HEADS * GROUP
    out, lse, split_outs, split_lses = results
    q = (q_tiles[0].index(HALF), q_tiles[1].index(HALF)) if REST_DIM else (q_tiles[0].index(HALF),)
    step = 0
    for turn in range(_count_turns(num_jobs)):
        job = _job_at(turn)
        item = items + job // KV_HEADS * work_item.WIDTH
        start = gl.load(item + work_item.KEY_START)
        stop = gl.load(item + work_item.KEY_STOP)
        item_rows = _load_item_rows(item, order, job % KV_HEADS, HALF)
        for index in gl.static_range(len(q)):
            _copy_queries(q[index], queries + index * DIM, item_rows, GROUP, HEADS, DIM + REST_DIM, GROUPED)
        fence_async_shared()

        tokens = _find_rows(item_rows, mma_layout(KEYS), GROUP, GROUPED)[0]
        if GROUPED:
            row_lens = gl.load(kv_lens + tokens)
            shortest = gl.min(row_lens, 0)
            longest = gl.max(row_lens, 0)
            # A KV split cuts each row's keys off at both ends, as a window of its own would.
            seen_keys = gl.maximum(gl.minimum(row_lens, stop) - gl.maximum(row_lens - window, start), 0)[:, None]
        else:
            first_token, query_len, first_row = item_rows[1:4]
            first_len = gl.load(kv_lens + gl.load(item + work_item.REQUEST)) - query_len + 1
            row_lens = first_len + tokens - first_token
            shortest = first_len + first_row // GROUP
            longest = stop
            seen_keys = window
        q_positions = gl.minimum(row_lens, stop) - 1
        # Where the window cuts nothing off, every row sees the tiles before the earliest row's token.
        first_masked_tile = shortest // KEYS if longest <= window else 0
        acc, running_max, denominator, step = _kv_loop(
            q, ring, step, (stop - 1) // KEYS, start // KEYS, first_masked_tile, q_positions, scale, seen_keys,
            KEYS, MASKS_FIRST_TILE=GROUPED,
        )  # fmt: skip

        acc *= by_row(gl.where(denominator > 0, 1 / denominator, 0.0), acc)
        row_lses = (running_max + gl.log2(denominator)) * LN2
        item_rows = _load_item_rows(item, order, job % KV_HEADS, HALF)  # again, since the loop has no register to spare
        tokens, heads, exists = _find_rows(item_rows, mma_layout(KEYS), GROUP, GROUPED)
        split = gl.load(item + work_item.SPLIT)
        if GROUPED and split >= 0:
            splits = gl.load(split_ranges + 2 * tokens) + split
            _store_rows(split_outs, split_lses, splits * HEADS + heads, exists, acc, row_lses)
        else:
            _store_rows(out, lse, tokens * HEADS + heads, exists, acc, row_lses)


@gluon.jit(do_not_specialize=["num_items", "window", "table_stride"])
def _prefill(
    queries, keys, values, tables, kv_lens, items, num_items, order, split_ranges, out, lse, split_outs, split_lses,
    scale, window, table_stride, GROUP: gl.constexpr, KV_HEADS: gl.constexpr, DIM: gl.constexpr, REST_DIM: gl.constexpr,
    PAGE: gl.constexpr, KEYS: gl.constexpr, SLOTS: gl.constexpr, GROUPED: gl.constexpr, PDL: gl.constexpr,
):  # fmt: skip
    """`keys` and `values` are descriptors, which copy one *piece*: one band of the keys that a page and a tile share.

    In shared memory a tile is one band after the other, so it can also be seen as a list of pieces:

        | band 0: piece 0, piece 1, ... | band 1: piece 0, piece 1, ... | ...
    """
    piece_keys: gl.constexpr = keys.block_shape[0]
    num_pieces: gl.constexpr = SLOTS * DIM // _BAND * KEYS // piece_keys
    # These three are tuples, which gain an entry if there is a REST_DIM.
    q_tiles = (gl.allocate_shared_memory(keys.dtype, [2, _ROWS, DIM], keys.layout),)
    tiles = gl.allocate_shared_memory(keys.dtype, [SLOTS, KEYS, DIM], keys.layout)
    pieces = (reinterpret(tiles, keys.dtype, [num_pieces, piece_keys, _BAND], keys.layout),)
    rest_tiles = ()
    if REST_DIM:
        gl.static_assert(REST_DIM == _BAND and SLOTS % 2 == 0)
        k_rest = gl.allocate_shared_memory(keys.dtype, [SLOTS // 2, KEYS, REST_DIM], keys.layout)
        num_rest_pieces: gl.constexpr = SLOTS // 2 * KEYS // piece_keys
        rest_pieces = reinterpret(k_rest, keys.dtype, [num_rest_pieces, piece_keys, REST_DIM], keys.layout)
        q_rest = gl.allocate_shared_memory(keys.dtype, [2, _ROWS, REST_DIM], keys.layout)
        q_tiles = (q_tiles[0], q_rest)  # type: ignore[assignment]
        pieces = (pieces[0], rest_pieces)  # type: ignore[assignment]
        rest_tiles = (k_rest,)  # type: ignore[assignment]
    full = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(SLOTS):
        mbarrier.init(full.index(slot), 1)
        mbarrier.init(empty.index(slot), 2)
    fence_async_shared()
    num_jobs = (gl.load(num_items) if GROUPED else num_items) * KV_HEADS  # a graph's table of items is padded
    await_inputs(PDL)
    results = (out, lse, split_outs, split_lses)
    ring = (tiles, full, empty, rest_tiles)
    # The last two lists are the warps, and the registers of a thread, in the second and third role.
    gl.warp_specialize([
        (_consume, (queries, results, kv_lens, items, order, split_ranges, num_jobs, scale, window, q_tiles, ring,
                    0, GROUP, KV_HEADS, REST_DIM, GROUPED)),
        (_consume, (queries, results, kv_lens, items, order, split_ranges, num_jobs, scale, window, q_tiles, ring,
                    1, GROUP, KV_HEADS, REST_DIM, GROUPED)),
        (_produce, (keys, values, tables, table_stride, items, num_jobs, pieces, ring,
                    KV_HEADS, DIM, REST_DIM, PAGE, KEYS)),
    ], [4, 1], [232, 40])  # fmt: skip


def _descriptor(cache: Tensor, tile_keys: int) -> TensorDescriptor:
    blocks, page, heads, dim = cache.shape
    piece = [math.gcd(page, tile_keys), _BAND.value]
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
    """As `paged.attend`, for prefill items of 128 query rows."""
    unused = work.items  # a warp group's arguments cannot be None
    work_arguments = (work.kv_lens, work.items, len(work.items), unused, unused, out, lse, unused, unused)
    _launch(q, keys, values, table, work, work_arguments, scale, window)


def attend_groups(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    table: Tensor,
    work: GroupWork,
    results: AttentionResults,
    scale: float,
    window: int,
) -> None:
    """As `paged_groups.attend`, for items of 128 query rows that have some keys. It reads whole blocks."""
    work_arguments = (work.kv_lens, work.items, work.num_items, work.order, work.split_ranges, *results)
    _launch(q, keys, values, table, work, work_arguments, scale, window)


def _launch(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    table: Tensor,
    work: AttentionWork | GroupWork,
    work_arguments: tuple[Tensor | int, ...],
    scale: float,
    window: int,
) -> None:
    _, heads, key_dim = q.shape
    _, page, kv_heads, dim = values.shape
    rest_dim = key_dim - dim
    tiling = work.tiling
    launch(_prefill, min(len(work.items) * kv_heads, multiprocessors(q.device)))(
        q, _descriptor(keys, tiling.keys), _descriptor(values, tiling.keys), table, *work_arguments, scale / LN2.value,
        window or _NO_WINDOW, table.stride(0), heads // kv_heads, kv_heads, dim, rest_dim, page, tiling.keys,
        tiling.stages, isinstance(work, GroupWork), num_warps=tiling.warps, **pdl(q.device),
    )  # fmt: skip
