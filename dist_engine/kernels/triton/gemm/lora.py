"""LoRA's GEMMs. `kernels/lora.py` has their references and shapes.

A program takes a tile of rows, and multiplies it once for each slot that occurs in it, with the other rows masked.
So a step needs no plan from the host, and a graph serves any mix of adapters. In a small step, each *lane* of programs
takes its own share of the slots, and the shrink splits K.
"""

from functools import partial
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from dist_engine.kernels.precompile import launch
from dist_engine.kernels.triton.launch import cdiv, next_power_of_2

_MAX_SMALL_ROWS = 256
_MAX_LANES = 8
_MAX_K_SPLITS = 16
_MIN_SPLIT_COLUMNS = 512
# With more slots than this, as experts and heads have, a long step takes its rows in the order of their slots.
_MAX_UNSORTED_SLOTS = 32
_TILE_K = 128
_TILE_N = 128


@triton.jit
def _rows_of_tile(slots, order, num_rows, TILE_M: tl.constexpr, LANES: tl.constexpr):
    """Return a program's rows, and their slots. Those of another lane count as none."""
    rows = tl.program_id(0).to(tl.int64) * TILE_M + tl.arange(0, TILE_M)
    is_row = rows < num_rows
    if order is not None:
        rows = tl.load(order + rows, is_row, 0)
    row_slots = tl.load(slots + rows, is_row, -1)
    return rows, tl.where(row_slots % LANES == tl.program_id(2), row_slots, -1)


@triton.jit(do_not_specialize=["num_rows"])
def _shrink(
    x, a, terms, slots, order, num_rows,
    X_STRIDE: tl.constexpr, A_STRIDE: tl.constexpr, K: tl.constexpr, RANKS: tl.constexpr, K_SPLITS: tl.constexpr,
    LANES: tl.constexpr, TILE_M: tl.constexpr, TILE_R: tl.constexpr, TILE_K: tl.constexpr,
):  # fmt: skip
    rows, pending = _rows_of_tile(slots, order, num_rows, TILE_M, LANES)
    split = tl.program_id(1) % K_SPLITS
    ranks = tl.program_id(1) // K_SPLITS * TILE_R + tl.arange(0, TILE_R)
    is_rank = (ranks < RANKS)[None, :]
    slot = tl.max(pending)
    while slot >= 0:
        in_slot = pending == slot
        a_rows = a + (slot.to(tl.int64) * RANKS + ranks) * A_STRIDE
        acc = tl.zeros([TILE_M, TILE_R], tl.float32)
        for k_tile in range(split, (K + TILE_K - 1) // TILE_K, K_SPLITS):
            k = k_tile * TILE_K + tl.arange(0, TILE_K)
            inputs = tl.load(x + rows[:, None] * X_STRIDE + k[None, :], in_slot[:, None] & (k < K)[None, :], 0.0)
            weights = tl.load(a_rows[None, :] + k[:, None], is_rank & (k < K)[:, None], 0.0)
            acc = tl.dot(inputs, weights, acc, input_precision="ieee")
        tl.store(terms + (split * num_rows + rows[:, None]) * RANKS + ranks[None, :], acc, in_slot[:, None] & is_rank)
        pending = tl.where(in_slot, -1, pending)
        slot = tl.max(pending)


@triton.jit(do_not_specialize=["num_rows"])
def _expand(
    terms, b, out, modules, slots, order, num_rows,
    OUT_STRIDE: tl.constexpr, N: tl.constexpr, RANK: tl.constexpr, RANKS: tl.constexpr, K_SPLITS: tl.constexpr,
    LANES: tl.constexpr, TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_R: tl.constexpr,
):  # fmt: skip
    rows, pending = _rows_of_tile(slots, order, num_rows, TILE_M, LANES)
    outputs = tl.program_id(1) * TILE_N + tl.arange(0, TILE_N)
    is_output = outputs < N
    output_modules = tl.zeros([TILE_N], tl.int32)
    if modules is not None:
        output_modules = tl.load(modules + tl.minimum(outputs, N - 1))
    first_module = tl.min(output_modules)
    last_module = tl.max(output_modules)
    slot = tl.max(pending)
    while slot >= 0:
        in_slot = pending == slot
        b_rows = b + (slot.to(tl.int64) * N + outputs) * RANK
        acc = tl.zeros([TILE_M, TILE_N], tl.float32)
        for module in range(first_module, last_module + 1):
            in_module = is_output & (output_modules == module)
            for first_rank in range(0, RANK, TILE_R):
                ranks = first_rank + tl.arange(0, TILE_R)
                is_term = in_slot[:, None] & (ranks < RANK)[None, :]
                first_terms = terms + rows[:, None] * RANKS + module * RANK + ranks[None, :]
                shrunk = tl.zeros([TILE_M, TILE_R], tl.float32)
                for split in tl.static_range(K_SPLITS):
                    shrunk += tl.load(first_terms + split * num_rows * RANKS, is_term, 0.0)
                weights = tl.load(b_rows[None, :] + ranks[:, None], in_module[None, :] & (ranks < RANK)[:, None], 0.0)
                acc = tl.dot(shrunk.to(weights.dtype), weights, acc, input_precision="ieee")
        pointers = out + rows[:, None] * OUT_STRIDE + outputs[None, :]
        mask = in_slot[:, None] & is_output[None, :]
        tl.store(pointers, tl.load(pointers, mask).to(tl.float32) + acc, mask)
        pending = tl.where(in_slot, -1, pending)
        slot = tl.max(pending)


class _Rows(NamedTuple):
    """How a launch deals its rows to its programs."""

    tile: int
    lanes: int
    order: Tensor | None

    @classmethod
    def of(cls, slots: Tensor, num_slots: int, is_invariant: bool) -> "_Rows":
        if len(slots) <= _MAX_SMALL_ROWS:
            return cls(tile=16, lanes=min(num_slots, _MAX_LANES), order=None)
        order = slots.argsort() if num_slots > _MAX_UNSORTED_SLOTS else None
        return cls(tile=16 if is_invariant else 64, lanes=1, order=order)


def _rank_tile(ranks: int) -> int:
    return min(max(next_power_of_2(ranks), 16), 64)


def _launch_shrink(is_invariant: bool, x: Tensor, slots: Tensor, a: Tensor) -> Tensor:
    """A batch-invariant launch has one tile and one K split for any number of rows."""
    num_rows, k = x.shape
    num_slots, ranks, _ = a.shape
    rows = _Rows.of(slots, num_slots, is_invariant)
    k_splits = 1
    if num_rows <= _MAX_SMALL_ROWS and not is_invariant:
        k_splits = min(cdiv(k, _MIN_SPLIT_COLUMNS), _MAX_K_SPLITS)
    terms = x.new_empty(k_splits, num_rows, ranks, dtype=torch.float32)
    rank_tile = _rank_tile(ranks)
    k_tile = 2 * _TILE_K // x.itemsize
    launch(_shrink, cdiv(num_rows, rows.tile), cdiv(ranks, rank_tile) * k_splits, rows.lanes)(
        x, a, terms, slots, rows.order, num_rows,
        x.stride(0), a.stride(1), k, ranks, k_splits, rows.lanes, rows.tile, rank_tile, k_tile, num_stages=2,
    )  # fmt: skip
    return terms


def _launch_expand(
    is_invariant: bool, terms: Tensor, slots: Tensor, b: Tensor, modules: Tensor | None, out: Tensor
) -> Tensor:
    k_splits, num_rows, ranks = terms.shape
    num_slots, n, rank = b.shape
    rows = _Rows.of(slots, num_slots, is_invariant)
    launch(_expand, cdiv(num_rows, rows.tile), cdiv(n, _TILE_N), rows.lanes)(
        terms, b, out, modules, slots, rows.order, num_rows,
        out.stride(0), n, rank, ranks, k_splits, rows.lanes, rows.tile, _TILE_N, _rank_tile(rank), num_stages=1,
    )  # fmt: skip
    return out


shrink = partial(_launch_shrink, False)
expand = partial(_launch_expand, False)
invariant_shrink = partial(_launch_shrink, True)
invariant_expand = partial(_launch_expand, True)
