import torch
import triton
import triton.language as tl
from torch import Tensor

from dist_engine.kernels.indexer import ITEM, IndexWork, KeyShard
from dist_engine.kernels.precompile import launch
from dist_engine.kernels.triton.launch import await_inputs, cdiv, multiprocessors, next_power_of_2, pdl, stages

_WIDTH = tl.constexpr(len(ITEM))
_INF = tl.constexpr(float("inf"))
_LOWEST, _HIGHEST = tl.constexpr(-(2**31)), tl.constexpr(2**31 - 1)
# Scoring's keys in a tile, warps and stages. `benchmarks/mla.py indexer` sweeps this and the next.
SCORE_TILING = (64, 4, 3)
# The most scores that a program of the top k holds in registers, and how many of them each thread has.
TOP_K_TILING = (8192, 32)


@triton.jit(do_not_specialize=["table_stride"])
def _index_scores(
    queries, weights, keys, tables, items, scores, table_stride, width,
    HEADS: tl.constexpr, DIM: tl.constexpr, PADDED_HEADS: tl.constexpr, PADDED_DIM: tl.constexpr, PAGE: tl.constexpr,
    TOKENS: tl.constexpr, KEYS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    item = items + tl.program_id(0) * _WIDTH
    request, first_token, count = tl.load(item), tl.load(item + 1).to(tl.int64), tl.load(item + 2)
    start, stop = tl.load(item + 3), tl.load(item + 4)
    await_inputs(PDL)
    if count == 0:
        return
    # Keys are the product's rows, so that the sum over the heads stays within a few threads.
    columns, dims = tl.arange(0, TOKENS * PADDED_HEADS), tl.arange(0, PADDED_DIM)
    real = (columns // PADDED_HEADS < count) & (columns % PADDED_HEADS < HEADS)
    places = (first_token + columns // PADDED_HEADS) * HEADS + columns % PADDED_HEADS
    q = tl.load(queries + places[None, :] * DIM + dims[:, None], real[None, :] & (dims < DIM)[:, None], 0.0)
    weight = tl.load(weights + places, real, 0.0).to(tl.float32)
    table, tokens = tables + request.to(tl.int64) * table_stride, tl.arange(0, TOKENS)[None, :]
    for first in range(start, stop, KEYS):
        index = first + tl.arange(0, KEYS)
        slots = tl.load(table + index // PAGE, index < stop, 0).to(tl.int64) * PAGE + index % PAGE
        k = tl.load(keys + slots[:, None] * DIM + dims[None, :], (dims < DIM)[None, :], 0.0).to(q.dtype)
        by_head = tl.maximum(tl.dot(k, q, input_precision="tf32x3"), 0.0) * weight[None, :]
        total = tl.sum(tl.reshape(by_head, [KEYS, TOKENS, PADDED_HEADS]), 2)
        tl.store(
            scores + (first_token + tokens) * width + index[:, None], total, (index < stop)[:, None] & (tokens < count)
        )


def index_scores(q: Tensor, weights: Tensor, keys: Tensor, work: IndexWork, scores: Tensor) -> None:
    (_, heads, dim), (tile_keys, warps, depth) = q.shape, SCORE_TILING
    # float32 tiles are twice as large, and Triton 3.6 misaligns pipelined FP8 rows that are no multiple of 32 bytes.
    depth = 1 if q.itemsize == 4 or (keys.itemsize == 1 and dim % 32) else stages(q.device, depth)
    launch(_index_scores, len(work.items))(
        q, weights.contiguous(), keys, work.table, work.items, scores, work.table.stride(0), scores.stride(0),
        heads, dim, max(next_power_of_2(heads), 16), max(next_power_of_2(dim), 16), keys.shape[1], work.tile,
        tile_keys, num_warps=warps, num_stages=depth, **pdl(q.device),
    )  # fmt: skip


@triton.jit
def _threshold(order, count, k):
    """Bisects for a value that exactly `k` of the `count` valid ones reach. Ties can leave it at the kth, with more."""
    low, high = tl.full([], _LOWEST + 1, tl.int64), tl.full([], _HIGHEST, tl.int64)
    while (count > k) & (low < high):
        middle = (low + high + 1) >> 1
        reached = tl.sum((order >= middle.to(tl.int32)).to(tl.int32))
        enough = reached >= k
        low, high = tl.where(enough, middle, low), tl.where(enough, high, middle - 1)
        count = tl.where(enough, reached, count)
    return low.to(tl.int32), count


@triton.jit
def _keep_top_k(
    scores, ids, lengths, kept_scores, kept_ids, kept_lengths, width, ids_stride, kept_width,
    K: tl.constexpr, PADDED_K: tl.constexpr, CHUNK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Keeps K of each chunk of a row."""
    row = tl.program_id(0).to(tl.int64)
    await_inputs(PDL)
    length = width if lengths is None else tl.load(lengths + row)
    chunks = tl.maximum(tl.cdiv(length, CHUNK), 1)
    if tl.program_id(1) == 0:
        tl.store(kept_lengths + row, chunks * K)
    for chunk in range(tl.program_id(1), chunks, tl.num_programs(1)):
        index = chunk * CHUNK + tl.arange(0, CHUNK)
        own_ids, kept = ids + row * ids_stride + index, row * kept_width + chunk * K
        # `width` is known to be aligned, which lets a thread load several scores at once.
        x = tl.load(scores + row * width + index, index < width, -_INF)
        # Integers in the order of the floats, which are a sign and a magnitude.
        bits = x.to(tl.int32, bitcast=True)
        order = tl.where((index < length) & (x != -_INF), tl.where(bits < 0, -(bits & _HIGHEST), bits), _LOWEST)
        least, count = _threshold(order, tl.sum((order > _LOWEST).to(tl.int32)), K)
        if count > K:
            by_id = -tl.load(own_ids, index < width, 0)
            order = tl.where(order > least, _HIGHEST, tl.where(order == least, by_id, _LOWEST))
            least, count = _threshold(order, count, K)
        chosen = order >= least
        places = tl.cumsum(chosen.to(tl.int32)) - 1
        chosen &= places < K  # only ids that repeat could give more
        tl.store(kept_scores + kept + places, tl.load(scores + row * width + index, index < width), chosen)
        tl.store(kept_ids + kept + places, tl.load(own_ids, index < width), chosen)
        rest = tl.arange(0, PADDED_K)
        tl.store(kept_scores + kept + rest, -_INF, (rest >= count) & (rest < K))
        tl.store(kept_ids + kept + rest, -1, (rest >= count) & (rest < K))


def keep_top_k(scores: Tensor, ids: Tensor, lengths: Tensor | None, k: int) -> tuple[Tensor, Tensor]:
    """A row's top k lie among those of its chunks, so each launch shortens the rows until one chunk is left."""
    padded, (most, per_thread) = next_power_of_2(k), TOP_K_TILING
    chunk = max(min(8 * padded, most), 2 * padded)
    while True:
        rows, width = scores.shape
        chunks = cdiv(width, chunk)
        kept = scores.new_empty(rows, chunks * k), ids.new_empty(rows, chunks * k)
        kept_lengths = torch.empty(rows, dtype=torch.int32, device=scores.device)
        # In a graph most chunks lie past the rows' ends, and a program for each would cost more than the work.
        launch(_keep_top_k, rows, min(chunks, max(multiprocessors(scores.device) // rows, 4)))(
            scores, ids, lengths, *kept, kept_lengths, width, ids.stride(0), chunks * k, k, padded, chunk,
            num_warps=min(max(chunk // (32 * per_thread), 1), 32), **pdl(scores.device),
        )  # fmt: skip
        if chunks == 1:
            return kept
        (scores, ids), lengths = kept, kept_lengths


@triton.jit(do_not_specialize=["table_stride", "rank"])
def _find_slots(
    picks, tables, rows, lengths, slots, counts, table_stride, rank,
    K: tl.constexpr, PADDED_K: tl.constexpr, PAGE: tl.constexpr, DCP: tl.constexpr, INTERLEAVE: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED_K)
    table, length = tables + tl.load(rows + token).to(tl.int64) * table_stride, tl.load(lengths + token)
    await_inputs(PDL)
    position = tl.load(picks + token * K + columns, columns < K, -1)
    index = position // (INTERLEAVE * DCP) * INTERLEAVE + position % INTERLEAVE
    own = (position >= 0) & (position // INTERLEAVE % DCP == rank) & (index < length)
    found, places = tl.load(table + index // PAGE, own, 0) * PAGE + index % PAGE, tl.cumsum(own.to(tl.int32)) - 1
    count = tl.minimum(tl.sum(own.to(tl.int32)), length)
    tl.store(slots + token * K + places, found, own & (places < count))
    tl.store(slots + token * K + columns, 0, (columns >= count) & (columns < K))
    tl.store(counts + token, count)


def find_slots(
    picks: Tensor, table: Tensor, rows: Tensor, lengths: Tensor, shard: KeyShard, slots: Tensor, counts: Tensor
) -> None:
    tokens, k = picks.shape
    launch(_find_slots, tokens)(
        picks, table, rows, lengths, slots, counts, table.stride(0), shard.rank, k, next_power_of_2(k),
        shard.block_size, shard.dcp, shard.interleave, num_warps=8, **pdl(picks.device),
    )  # fmt: skip
