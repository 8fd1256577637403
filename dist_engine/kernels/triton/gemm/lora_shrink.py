"""LoRA's first GEMM, from a layer's input to the ranks.

It has few outputs, so it finds more programs in two ways: each *lane* of programs takes its own share of the slots, and
a short step splits K.
"""

from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from dist_engine.kernels.precompile import launch
from dist_engine.kernels.triton.gemm.lora_rows import MAX_SHORT_ROWS, RowTiling, rank_tile, rows_of_tile
from dist_engine.kernels.triton.launch import await_inputs, cdiv, pdl, prefetch_rows, stages

_MAX_LANES = 8
_MAX_K_SPLITS = 16
# The fewest columns in a K split, by the most rows. The expand reads every split, so more rows get fewer splits.
_SPLIT_COLUMNS = {32: 512, MAX_SHORT_ROWS: 1024}
_PREFETCHED_COLUMNS = tl.constexpr(1024)
# The bytes of a row that one iteration takes, and the stages of that loop, by the rows of a tile.
_LOOPS = {16: (512, 4), 32: (256, 5), 64: (256, 5)}


@triton.jit
def _in_lane(row_slots):
    """Return the slots, with none in place of those of another lane."""
    return tl.where(row_slots % tl.num_programs(2) == tl.program_id(2), row_slots, -1)


@triton.jit(do_not_specialize=["num_rows"])
def _shrink(
    x, a, terms, slots, order, num_rows,
    X_STRIDE: tl.constexpr, A_STRIDE: tl.constexpr, K: tl.constexpr, RANKS: tl.constexpr, K_SPLITS: tl.constexpr,
    ROWS: tl.constexpr, TILE_M: tl.constexpr, TILE_R: tl.constexpr, TILE_K: tl.constexpr, PREFETCH: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """The grid is [tiles of rows, tiles of ranks times K splits, lanes]."""
    split_size: tl.constexpr = (K + K_SPLITS * TILE_K - 1) // (K_SPLITS * TILE_K) * TILE_K
    split = tl.program_id(1) % K_SPLITS
    first_column = split * split_size
    ranks = tl.program_id(1) // K_SPLITS * TILE_R + tl.arange(0, TILE_R)
    is_rank = (ranks < RANKS)[None, :]
    if PDL and PREFETCH:
        _, _, early_slots = rows_of_tile(tl.program_id(0), slots, None, num_rows, ROWS, TILE_M)
        likely_slot = tl.max(_in_lane(early_slots))
        if likely_slot >= 0:
            likely_rows = likely_slot * RANKS + tl.minimum(ranks, RANKS - 1)
            prefetch_rows(a, likely_rows, first_column, A_STRIDE, _PREFETCHED_COLUMNS)
    await_inputs(PDL)

    rows, _is_row, row_slots = rows_of_tile(tl.program_id(0), slots, order, num_rows, ROWS, TILE_M)
    pending = _in_lane(row_slots)
    slot = tl.max(pending)
    while slot >= 0:
        in_slot = pending == slot
        a_rows = a + (slot.to(tl.int64) * RANKS + ranks) * A_STRIDE
        acc = tl.zeros([TILE_M, TILE_R], tl.float32)
        for start in range(0, split_size, TILE_K):
            k = first_column + start + tl.arange(0, TILE_K)
            inputs = tl.load(x + rows[:, None] * X_STRIDE + k[None, :], in_slot[:, None] & (k < K)[None, :], 0.0)
            weights = tl.load(a_rows[None, :] + k[:, None], is_rank & (k < K)[:, None], 0.0)
            acc = tl.dot(inputs, weights, acc, input_precision="ieee")
        tl.store(terms + (split * num_rows + rows[:, None]) * RANKS + ranks[None, :], acc, in_slot[:, None] & is_rank)
        pending = tl.where(in_slot, -1, pending)
        slot = tl.max(pending)


def _k_splits(num_rows: int, k: int) -> int:
    for max_rows, columns in _SPLIT_COLUMNS.items():
        if num_rows <= max_rows:
            return min(cdiv(k, columns), _MAX_K_SPLITS)
    return 1


def _launch(is_invariant: bool, x: Tensor, slots: Tensor, a: Tensor) -> Tensor:
    """A batch-invariant launch does not split K."""
    num_rows, k = x.shape
    num_slots, ranks, _ = a.shape
    rows = RowTiling.of(slots, num_slots, is_invariant)
    has_mixed_tiles = rows.per_program > 1 and rows.order is None
    lanes = min(num_slots, _MAX_LANES) if has_mixed_tiles else 1
    k_splits = 1 if is_invariant else _k_splits(num_rows, k)
    k_bytes, num_stages = _LOOPS[rows.tile]
    terms = x.new_empty(k_splits, num_rows, ranks, dtype=torch.float32)
    launch(_shrink, cdiv(num_rows, rows.per_program), cdiv(ranks, rank_tile(ranks)) * k_splits, lanes)(
        x, a, terms, slots, rows.order, num_rows,
        x.stride(0), a.stride(1), k, ranks, k_splits, rows.per_program, rows.tile, rank_tile(ranks),
        k_bytes // x.itemsize, rows.is_short, num_stages=stages(x.device, num_stages), **pdl(x.device),
    )  # fmt: skip
    return terms


shrink = partial(_launch, False)
invariant_shrink = partial(_launch, True)
