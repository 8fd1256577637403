"""LoRA's GEMMs. `kernels/lora.py` has their references and shapes.

A program takes a tile of rows, and multiplies it by each slot that occurs in it, with the other rows masked. So a step
needs no plan from the host, and a graph serves any mix of adapters.

The shrink has few outputs, so it finds more programs in two ways: each *lane* of programs takes its own share of the
slots, and a short step splits K. The expand lays several slots side by side along K, and gives each row zeros for the
others. Those add nothing, since an adapter's weights are finite.

In a short step, both kernels ask for their weights while the kernel before them still runs. The slots that they read
for this may be stale, so they read them again.
"""

from functools import partial
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from dist_engine.kernels.precompile import launch
from dist_engine.kernels.triton.activation import apply_gate
from dist_engine.kernels.triton.launch import await_inputs, cdiv, next_power_of_2, pdl, prefetch, prefetch_rows, stages

_MAX_LANES = 8
_MAX_K_SPLITS = 16
_MAX_SHORT_ROWS = 1024
# The fewest columns in a K split, by the most rows. The expand reads every split, so more rows get fewer splits.
_SPLIT_COLUMNS = {32: 512, _MAX_SHORT_ROWS: 1024}
# With more slots than this, as experts and heads have, a tile of neighbouring rows would hold too many. A long step
# then sorts its rows by their slots, and a short one gives each row a program.
_MAX_UNSORTED_SLOTS = 32
_NO_FIRST_SLOT = tl.constexpr(1 << 30)
_PREFETCHED_COLUMNS = tl.constexpr(1024)
_TILE_K_BYTES = 256
_TILE_N = 64


@triton.jit
def _rows_of_tile(tile, slots, order, num_rows, ROWS: tl.constexpr, TILE_M: tl.constexpr):
    """Return a tile's rows, which of them exist, and their slots. The first ROWS of a tile's places are used."""
    places = tl.arange(0, TILE_M)
    rows = tile.to(tl.int64) * ROWS + places
    is_row = (places < ROWS) & (rows < num_rows)
    if order is not None:
        rows = tl.load(order + rows, is_row, 0)
    return rows, is_row, tl.load(slots + rows, is_row, -1)


@triton.jit
def _in_lane(row_slots):
    """Return the slots, with none in place of those of another lane."""
    return tl.where(row_slots % tl.num_programs(2) == tl.program_id(2), row_slots, -1)


@triton.jit
def _slot_range(row_slots):
    """Return the lowest slot and the one after the highest. The range is empty if no row has a slot."""
    return tl.min(tl.where(row_slots < 0, _NO_FIRST_SLOT, row_slots)), tl.max(row_slots) + 1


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
        _, _, early_slots = _rows_of_tile(tl.program_id(0), slots, None, num_rows, ROWS, TILE_M)
        likely_slot = tl.max(_in_lane(early_slots))
        if likely_slot >= 0:
            likely_rows = likely_slot * RANKS + tl.minimum(ranks, RANKS - 1)
            prefetch_rows(a, likely_rows, first_column, A_STRIDE, _PREFETCHED_COLUMNS)
    await_inputs(PDL)

    rows, _is_row, row_slots = _rows_of_tile(tl.program_id(0), slots, order, num_rows, ROWS, TILE_M)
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


@triton.jit
def _prefetch_b(b, slot, first_output, N: tl.constexpr, RANK: tl.constexpr, TILE_N: tl.constexpr, TILE_R: tl.constexpr):
    """Bring a slot's rows for one tile of outputs into L2. They lie side by side."""
    per_prefetch: tl.constexpr = 512 // b.dtype.element_ty.primitive_bitwidth
    offsets = tl.arange(0, TILE_N * TILE_R // per_prefetch) * per_prefetch
    prefetch(b + (slot * N + first_output).to(tl.int64) * RANK + offsets)


@triton.jit
def _modules_of(modules, outputs, N: tl.constexpr):
    """Return the module of each output, the first of them and the one after the last."""
    output_modules = tl.zeros_like(outputs)
    if modules is not None:
        output_modules = tl.load(modules + tl.minimum(outputs, N - 1))
    return output_modules, tl.min(output_modules), tl.max(output_modules) + 1


@triton.jit
def _repeat_columns(x, TIMES: tl.constexpr):
    copies = tl.broadcast_to(x[:, None, :], [x.shape[0], TIMES, x.shape[1]])
    return tl.reshape(copies, [x.shape[0], TIMES * x.shape[1]])


@triton.jit
def _add_update(
    base, terms, b, num_rows, rows, row_slots, slot_range, outputs, is_output, modules,
    N: tl.constexpr, RANK: tl.constexpr, RANKS: tl.constexpr, K_SPLITS: tl.constexpr, TILE_R: tl.constexpr,
    TILE_SLOTS: tl.constexpr,
):  # fmt: skip
    """Return a tile [rows, outputs] of the base layer's results, plus each row's update."""
    first_slot, stop_slot = slot_range
    output_modules, first_module, stop_module = modules
    k = tl.arange(0, TILE_SLOTS * TILE_R)
    acc = base.to(tl.float32)
    for module in range(first_module, stop_module):
        in_module = (is_output & (output_modules == module))[None, :]
        for first_rank in range(0, RANK, TILE_R):
            ranks = first_rank + tl.arange(0, TILE_R)
            is_term = (row_slots >= 0)[:, None] & (ranks < RANK)[None, :]
            first_terms = terms + rows[:, None] * RANKS + module * RANK + ranks[None, :]
            shrunk = tl.load(first_terms, is_term, 0.0)
            for split in tl.static_range(1, K_SPLITS):
                shrunk += tl.load(first_terms + split * num_rows * RANKS, is_term, 0.0)
            repeated = _repeat_columns(shrunk.to(b.dtype.element_ty), TILE_SLOTS)
            k_ranks = first_rank + k % TILE_R
            offsets = ((k // TILE_R)[:, None] * N + outputs[None, :]) * RANK + k_ranks[:, None]
            for slot in range(first_slot, stop_slot, TILE_SLOTS):
                k_slots = slot + k // TILE_R
                is_weight = ((k_slots < stop_slot) & (k_ranks < RANK))[:, None] & in_module
                weights = tl.load(b + tl.cast(slot, tl.int64) * (N * RANK) + offsets, is_weight, 0.0)
                own_terms = tl.where(row_slots[:, None] == k_slots[None, :], repeated, 0.0)
                acc = tl.dot(own_terms, weights, acc, input_precision="ieee")
    return acc


@triton.jit(do_not_specialize=["num_rows"])
def _expand(
    terms, b, base, out, modules, slots, order, num_rows,
    BASE_STRIDE: tl.constexpr, N: tl.constexpr, RANK: tl.constexpr, RANKS: tl.constexpr, K_SPLITS: tl.constexpr,
    ACTIVATION: tl.constexpr, ROWS: tl.constexpr, TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_R: tl.constexpr,
    TILE_SLOTS: tl.constexpr, PREFETCH: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Update `base` in place. With an activation, write the activated gate times the up projection to `out`."""
    gated: tl.constexpr = ACTIVATION is not None
    width: tl.constexpr = N // 2 if gated else N
    output_tiles: tl.constexpr = (width + TILE_N - 1) // TILE_N
    row_tile = tl.program_id(0) // output_tiles
    first_output = tl.program_id(0) % output_tiles * TILE_N
    outputs = first_output + tl.arange(0, TILE_N)
    is_output = outputs < width
    gate_modules = _modules_of(modules, outputs, N)
    up_modules = _modules_of(modules, width + outputs, N) if gated else gate_modules
    if PDL and PREFETCH:
        _, _, early_slots = _rows_of_tile(row_tile, slots, None, num_rows, ROWS, TILE_M)
        first_likely, stop_likely = _slot_range(early_slots)
        for likely_slot in range(first_likely, tl.minimum(stop_likely, first_likely + TILE_M)):
            for half in tl.static_range(0, N, width):
                _prefetch_b(b, likely_slot, half + first_output, N, RANK, TILE_N, TILE_R)
    await_inputs(PDL)

    rows, is_row, row_slots = _rows_of_tile(row_tile, slots, order, num_rows, ROWS, TILE_M)
    is_written = (is_row if gated else row_slots >= 0)[:, None] & is_output[None, :]
    pointers = base + rows[:, None] * BASE_STRIDE + outputs[None, :]
    y = tl.load(pointers, is_written)
    up = tl.load(pointers + width, is_written) if gated else y
    slot_range = _slot_range(row_slots)
    y = _add_update(
        y, terms, b, num_rows, rows, row_slots, slot_range, outputs, is_output, gate_modules,
        N, RANK, RANKS, K_SPLITS, TILE_R, TILE_SLOTS,
    )  # fmt: skip
    if gated:
        up = _add_update(
            up, terms, b, num_rows, rows, row_slots, slot_range, width + outputs, is_output, up_modules,
            N, RANK, RANKS, K_SPLITS, TILE_R, TILE_SLOTS,
        )  # fmt: skip
        tl.store(out + rows[:, None] * width + outputs[None, :], apply_gate(y, up, ACTIVATION), is_written)
    else:
        tl.store(pointers, y, is_written)


class _Rows(NamedTuple):
    """How a launch deals its rows to its programs."""

    per_program: int
    tile: int
    lanes: int
    order: Tensor | None
    is_short: bool

    @classmethod
    def of(cls, slots: Tensor, num_slots: int, is_invariant: bool) -> "_Rows":
        """A batch-invariant launch has one tile for any number of rows."""
        num_rows = len(slots)
        is_short = num_rows <= _MAX_SHORT_ROWS
        has_many_slots = num_slots > _MAX_UNSORTED_SLOTS
        if num_rows == 1 or (has_many_slots and is_short):
            return cls(per_program=1, tile=16, lanes=1, order=None, is_short=True)
        tile = 16 if is_invariant else min(max(next_power_of_2(num_rows), 32), 64)
        if has_many_slots:
            return cls(per_program=tile, tile=tile, lanes=1, order=slots.argsort(), is_short=False)
        return cls(per_program=tile, tile=tile, lanes=min(num_slots, _MAX_LANES), order=None, is_short=is_short)


def _rank_tile(ranks: int) -> int:
    return min(max(next_power_of_2(ranks), 16), 64)


def _k_splits(num_rows: int, k: int) -> int:
    for max_rows, columns in _SPLIT_COLUMNS.items():
        if num_rows <= max_rows:
            return min(cdiv(k, columns), _MAX_K_SPLITS)
    return 1


def _launch_shrink(is_invariant: bool, x: Tensor, slots: Tensor, a: Tensor) -> Tensor:
    """A batch-invariant launch does not split K."""
    num_rows, k = x.shape
    num_slots, ranks, _ = a.shape
    rows = _Rows.of(slots, num_slots, is_invariant)
    k_splits = 1 if is_invariant else _k_splits(num_rows, k)
    terms = x.new_empty(k_splits, num_rows, ranks, dtype=torch.float32)
    rank_tile = _rank_tile(ranks)
    launch(_shrink, cdiv(num_rows, rows.per_program), cdiv(ranks, rank_tile) * k_splits, rows.lanes)(
        x, a, terms, slots, rows.order, num_rows,
        x.stride(0), a.stride(1), k, ranks, k_splits, rows.per_program, rows.tile, rank_tile,
        _TILE_K_BYTES // x.itemsize, rows.is_short, num_stages=stages(x.device, 5), **pdl(x.device),
    )  # fmt: skip
    return terms


def _launch_expand(
    is_invariant: bool,
    terms: Tensor,
    slots: Tensor,
    b: Tensor,
    modules: Tensor | None,
    base: Tensor,
    activation: str | None = None,
) -> Tensor:
    k_splits, num_rows, ranks = terms.shape
    num_slots, n, rank = b.shape
    rows = _Rows.of(slots, num_slots, is_invariant)
    out = base.new_empty(num_rows, n // 2) if activation else base
    rank_tile = _rank_tile(rank)
    slot_tile = 1
    if rows.is_short and rows.per_program > 1 and not is_invariant:  # the tiles of a long step mostly have one slot
        slot_tile = min(next_power_of_2(num_slots), _TILE_K_BYTES // b.itemsize // rank_tile)
    launch(_expand, cdiv(num_rows, rows.per_program) * cdiv(out.shape[1], _TILE_N))(
        terms, b, base, out, modules, slots, rows.order, num_rows,
        base.stride(0), n, rank, ranks, k_splits, activation, rows.per_program, rows.tile, _TILE_N, rank_tile,
        slot_tile, rows.is_short, num_stages=1, **pdl(b.device),
    )  # fmt: skip
    return out


shrink = partial(_launch_shrink, False)
expand = partial(_launch_expand, False)
invariant_shrink = partial(_launch_shrink, True)
invariant_expand = partial(_launch_expand, True)
