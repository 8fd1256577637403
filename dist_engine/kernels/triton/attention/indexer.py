"""The sparse indexer's kernels. `kernels/indexer.py` says what each computes."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from dist_engine.kernels.indexer import ITEM, IndexWork, KeyShard
from dist_engine.kernels.precompile import launch
from dist_engine.kernels.triton.launch import await_inputs, cdiv, multiprocessors, next_power_of_2, pdl, stages

_ITEM_WIDTH = tl.constexpr(len(ITEM))
_INF = tl.constexpr(float("inf"))
_INT32_MIN = tl.constexpr(-(2**31))
_INT32_MAX = tl.constexpr(2**31 - 1)


class ScoreTiling(NamedTuple):
    keys: int
    warps: int
    stages: int


class TopKTiling(NamedTuple):
    max_scores: int  # that a program holds in registers
    scores_per_thread: int


# `benchmarks/mla.py indexer` sweeps these.
SCORE_TILING = ScoreTiling(keys=64, warps=4, stages=3)
TOP_K_TILING = TopKTiling(max_scores=8192, scores_per_thread=32)


@triton.jit(do_not_specialize=["table_stride"], do_not_specialize_on_alignment=["weights"])
def _index_scores(
    queries, weights, keys, tables, items, scores, table_stride, scores_stride,
    HEADS: tl.constexpr, DIM: tl.constexpr, PADDED_HEADS: tl.constexpr, PADDED_DIM: tl.constexpr, PAGE: tl.constexpr,
    KEY_STRIDE: tl.constexpr, TOKENS: tl.constexpr, KEYS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program takes one item. A product is [keys, tokens * heads], so a sum over heads stays within a few threads."""
    item = items + tl.program_id(0) * _ITEM_WIDTH
    request = tl.load(item)
    first_token = tl.load(item + 1).to(tl.int64)
    num_tokens = tl.load(item + 2)
    start = tl.load(item + 3)
    stop = tl.load(item + 4)
    await_inputs(PDL)
    if num_tokens == 0:
        return
    columns = tl.arange(0, TOKENS * PADDED_HEADS)
    dims = tl.arange(0, PADDED_DIM)
    is_query = (columns // PADDED_HEADS < num_tokens) & (columns % PADDED_HEADS < HEADS)
    token_heads = (first_token + columns // PADDED_HEADS) * HEADS + columns % PADDED_HEADS
    q = tl.load(queries + token_heads[None, :] * DIM + dims[:, None], is_query[None, :] & (dims < DIM)[:, None], 0.0)
    head_weights = tl.load(weights + token_heads, is_query, 0.0).to(tl.float32)
    table = tables + request.to(tl.int64) * table_stride
    tokens = tl.arange(0, TOKENS)[None, :]
    for tile_start in range(start, stop, KEYS):
        index = tile_start + tl.arange(0, KEYS)
        slots = tl.load(table + index // PAGE, index < stop, 0).to(tl.int64) * PAGE + index % PAGE
        k = tl.load(keys + slots[:, None] * KEY_STRIDE + dims[None, :], (dims < DIM)[None, :], 0.0).to(q.dtype)
        by_head = tl.maximum(tl.dot(k, q, input_precision="tf32x3"), 0.0) * head_weights[None, :]
        tile_scores = tl.sum(tl.reshape(by_head, [KEYS, TOKENS, PADDED_HEADS]), 2)
        pointers = scores + (first_token + tokens) * scores_stride + index[:, None]
        tl.store(pointers, tile_scores, (index < stop)[:, None] & (tokens < num_tokens))


def index_scores(q: Tensor, weights: Tensor, keys: Tensor, work: IndexWork, scores: Tensor) -> None:
    _, heads, dim = q.shape
    padded_heads = max(next_power_of_2(heads), 16 // work.max_tokens)  # a product has 16 columns or more
    padded_dim = max(next_power_of_2(dim), 16)
    page = keys.shape[1]
    key_stride = dim if keys.is_contiguous() else keys.stride(0) // page  # pooled keys lie further apart
    # float32 tiles are twice as large, and Triton 3.6 misaligns pipelined FP8 rows that are no multiple of 32 bytes.
    cannot_pipeline = q.itemsize == 4 or (keys.itemsize == 1 and dim % 32 != 0)
    num_stages = 1 if cannot_pipeline else stages(q.device, SCORE_TILING.stages)
    launch(_index_scores, len(work.items))(
        q, weights.contiguous(), keys, work.table, work.items, scores, work.table.stride(0), scores.stride(0),
        heads, dim, padded_heads, padded_dim, page, key_stride, work.max_tokens, SCORE_TILING.keys,
        num_warps=SCORE_TILING.warps, num_stages=num_stages, **pdl(q.device),
    )  # fmt: skip


@triton.jit
def _bisect(sort_keys, count, k):
    """Return a threshold that exactly `k` of the `count` valid sort keys reach, and how many do reach it.

    Ties can leave it at the kth, with more.
    """
    low = tl.full([], _INT32_MIN + 1, tl.int64)
    high = tl.full([], _INT32_MAX, tl.int64)
    while (count > k) & (low < high):
        middle = (low + high + 1) >> 1
        reached = tl.sum((sort_keys >= middle.to(tl.int32)).to(tl.int32))
        enough = reached >= k
        low = tl.where(enough, middle, low)
        high = tl.where(enough, high, middle - 1)
        count = tl.where(enough, reached, count)
    return low.to(tl.int32), count


@triton.jit
def _keep_top_k(
    scores, ids, lengths, kept_scores, kept_ids, kept_lengths, width, ids_stride, kept_width,
    K: tl.constexpr, PADDED_K: tl.constexpr, CHUNK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Keep the top K of each chunk of a row."""
    row = tl.program_id(0).to(tl.int64)
    await_inputs(PDL)
    length = width if lengths is None else tl.load(lengths + row)
    chunks = tl.maximum(tl.cdiv(length, CHUNK), 1)
    if tl.program_id(1) == 0:
        tl.store(kept_lengths + row, chunks * K)
    for chunk in range(tl.program_id(1), chunks, tl.num_programs(1)):
        index = chunk * CHUNK + tl.arange(0, CHUNK)
        chunk_ids = ids + row * ids_stride + index
        kept_start = row * kept_width + chunk * K
        # The mask is by `width`, which is known to be aligned, so that a thread can load several scores at once.
        x = tl.load(scores + row * width + index, index < width, -_INF)
        # Integers in the order of the floats, which are a sign and a magnitude.
        bits = x.to(tl.int32, bitcast=True)
        is_valid = (index < length) & (x != -_INF)
        sort_keys = tl.where(is_valid, tl.where(bits < 0, -(bits & _INT32_MAX), bits), _INT32_MIN)
        threshold, count = _bisect(sort_keys, tl.sum((sort_keys > _INT32_MIN).to(tl.int32)), K)
        if count > K:  # of the scores that tie at the threshold, the lowest ids win
            by_id = -tl.load(chunk_ids, index < width, 0)
            is_above = sort_keys > threshold
            sort_keys = tl.where(is_above, _INT32_MAX, tl.where(sort_keys == threshold, by_id, _INT32_MIN))
            threshold, count = _bisect(sort_keys, count, K)
        is_kept = sort_keys >= threshold
        targets = tl.cumsum(is_kept.to(tl.int32)) - 1
        is_kept &= targets < K  # only ids that repeat could give more
        tl.store(kept_scores + kept_start + targets, tl.load(scores + row * width + index, index < width), is_kept)
        tl.store(kept_ids + kept_start + targets, tl.load(chunk_ids, index < width), is_kept)
        columns = tl.arange(0, PADDED_K)
        tl.store(kept_scores + kept_start + columns, -_INF, (columns >= count) & (columns < K))
        tl.store(kept_ids + kept_start + columns, -1, (columns >= count) & (columns < K))


def keep_top_k(scores: Tensor, ids: Tensor, lengths: Tensor | None, k: int) -> tuple[Tensor, Tensor]:
    """A row's top k lie among those of its chunks, so each launch shortens the rows until one chunk is left."""
    padded_k = next_power_of_2(k)
    chunk = max(min(8 * padded_k, TOP_K_TILING.max_scores), 2 * padded_k)
    warps = min(max(chunk // (32 * TOP_K_TILING.scores_per_thread), 1), 32)
    while True:
        rows, width = scores.shape
        chunks = cdiv(width, chunk)
        kept_width = chunks * k
        kept_scores = scores.new_empty(rows, kept_width)
        kept_ids = ids.new_empty(rows, kept_width)
        kept_lengths = torch.empty(rows, dtype=torch.int32, device=scores.device)
        # In a graph most chunks lie past the rows' ends, and a program for each would cost more than the work.
        programs_per_row = min(chunks, max(multiprocessors(scores.device) // rows, 4))
        launch(_keep_top_k, rows, programs_per_row)(
            scores, ids, lengths, kept_scores, kept_ids, kept_lengths, width, ids.stride(0), kept_width,
            k, padded_k, chunk, num_warps=warps, **pdl(scores.device),
        )  # fmt: skip
        if chunks == 1:
            return kept_scores, kept_ids
        scores = kept_scores
        ids = kept_ids
        lengths = kept_lengths


# With pooled keys K is odd, so some segments' indices are not aligned.
@triton.jit(do_not_specialize=["table_stride", "rank"], do_not_specialize_on_alignment=["topk_indices"])
def _find_slots(
    topk_indices, tables, requests, lengths, slots, counts, table_stride, rank,
    K: tl.constexpr, PADDED_K: tl.constexpr, PAGE: tl.constexpr, DCP: tl.constexpr, INTERLEAVE: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """A program takes one token."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, PADDED_K)
    table = tables + tl.load(requests + token).to(tl.int64) * table_stride
    length = tl.load(lengths + token)
    await_inputs(PDL)
    positions = tl.load(topk_indices + token * K + columns, columns < K, -1)
    local_index = positions // (INTERLEAVE * DCP) * INTERLEAVE + positions % INTERLEAVE
    is_local = (positions >= 0) & (positions // INTERLEAVE % DCP == rank) & (local_index < length)
    found_slots = tl.load(table + local_index // PAGE, is_local, 0) * PAGE + local_index % PAGE
    targets = tl.cumsum(is_local.to(tl.int32)) - 1
    count = tl.minimum(tl.sum(is_local.to(tl.int32)), length)
    tl.store(slots + token * K + targets, found_slots, is_local & (targets < count))
    tl.store(slots + token * K + columns, 0, (columns >= count) & (columns < K))
    tl.store(counts + token, count)


def find_slots(
    topk_indices: Tensor,
    table: Tensor,
    requests: Tensor,
    lengths: Tensor,
    shard: KeyShard,
    slots: Tensor,
    counts: Tensor,
) -> None:
    tokens, k = topk_indices.shape
    launch(_find_slots, tokens)(
        topk_indices, table, requests, lengths, slots, counts, table.stride(0), shard.rank, k, next_power_of_2(k),
        shard.block_size, shard.dcp, shard.interleave, num_warps=8, **pdl(topk_indices.device),
    )  # fmt: skip
