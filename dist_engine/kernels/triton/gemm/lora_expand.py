"""LoRA's second GEMM, from the ranks to a layer's outputs. It adds to those, and can apply a gated activation.

Several slots lie side by side along K, and each row has zeros for the others'. Those add nothing, since an adapter's
weights are finite:

    K       | slot 2's ranks | slot 3's ranks |
    row 0   | its terms      | 0              |
    row 1   | 0              | its terms      |

`_expand` takes any slots and modules. `_expand_at_once` is for a short step whose slots all fit side by side. It builds
that matrix once, and streams many tiles of outputs past it.
"""

from functools import partial

import triton
import triton.language as tl
from torch import Tensor

from dist_engine.kernels.gpu import gpu_of
from dist_engine.kernels.precompile import launch
from dist_engine.kernels.triton.activation import apply_gate
from dist_engine.kernels.triton.gemm.lora_rows import RowTiling, rank_tile, rows_of_tile
from dist_engine.kernels.triton.launch import (
    await_inputs,
    cdiv,
    multiprocessors,
    next_power_of_2,
    pdl,
    prefetch,
)

_NO_SLOT_YET = tl.constexpr(1 << 30)
_SIDE_BY_SIDE_BYTES = 256
_TILE_N = 64
# Of `_expand_at_once`, by the rows of a tile: its outputs, its warps, and the programs on a multiprocessor.
_STREAMING = {16: (128, 4, 4), 32: (128, 8, 1), 64: (32, 4, 1)}


@triton.jit
def _slot_range(row_slots):
    """Return the lowest slot and the one after the highest. They are equal if no row has a slot."""
    stop = tl.maximum(tl.max(row_slots) + 1, 0)
    return tl.minimum(tl.min(tl.where(row_slots < 0, _NO_SLOT_YET, row_slots)), stop), stop


@triton.jit
def _prefetch_weights(
    b, row_slots, first_output, N: tl.constexpr, RANK: tl.constexpr, WIDTH: tl.constexpr, TILE_VALUES: tl.constexpr
):
    """Bring the slots' weights for one tile of outputs into L2, in the gate and in any up projection."""
    per_prefetch: tl.constexpr = 512 // b.dtype.element_ty.primitive_bitwidth
    offsets = tl.arange(0, TILE_VALUES // per_prefetch) * per_prefetch
    first_slot, stop_slot = _slot_range(row_slots)
    for slot in range(first_slot, tl.minimum(stop_slot, first_slot + row_slots.shape[0])):
        for half in tl.static_range(0, N, WIDTH):
            prefetch(b + (tl.cast(slot, tl.int64) * N + half + first_output) * RANK + offsets)


@triton.jit
def _load_terms(
    terms, num_rows, rows, row_slots, module, first_rank, dtype: tl.constexpr,
    RANK: tl.constexpr, RANKS: tl.constexpr, K_SPLITS: tl.constexpr, TILE_R: tl.constexpr, TILE_SLOTS: tl.constexpr,
):  # fmt: skip
    """Return a tile of one module's ranks, summed over the K splits, and repeated for each slot."""
    ranks = first_rank + tl.arange(0, TILE_R)
    is_term = (row_slots >= 0)[:, None] & (ranks < RANK)[None, :]
    pointers = terms + rows[:, None] * RANKS + module * RANK + ranks[None, :]
    sums = tl.load(pointers, is_term, 0.0)
    for split in tl.static_range(1, K_SPLITS):
        sums += tl.load(pointers + split * num_rows * RANKS, is_term, 0.0)
    copies = tl.broadcast_to(sums.to(dtype)[:, None, :], [rows.shape[0], TILE_SLOTS, TILE_R])
    return tl.reshape(copies, [rows.shape[0], TILE_SLOTS * TILE_R])


@triton.jit
def _in_own_slots(repeated, row_slots, first_slot, TILE_R: tl.constexpr):
    k_slots = first_slot + tl.arange(0, repeated.shape[1]) // TILE_R
    return tl.where(row_slots[:, None] == k_slots[None, :], repeated, 0.0)


@triton.jit
def _load_weights(
    b, first_slot, stop_slot, first_rank, outputs, is_output,
    N: tl.constexpr, RANK: tl.constexpr, TILE_R: tl.constexpr, TILE_SLOTS: tl.constexpr,
):  # fmt: skip
    """Return [slots * ranks, outputs]."""
    k = tl.arange(0, TILE_SLOTS * TILE_R)[:, None]
    ranks = first_rank + k % TILE_R
    offsets = (k // TILE_R * N + outputs[None, :]) * RANK + ranks
    is_weight = (first_slot + k // TILE_R < stop_slot) & (ranks < RANK) & is_output[None, :]
    return tl.load(b + tl.cast(first_slot, tl.int64) * (N * RANK) + offsets, is_weight, 0.0)


@triton.jit
def _modules_of(modules, outputs, N: tl.constexpr):
    """Return the module of each output, the first of them and the one after the last."""
    output_modules = tl.zeros_like(outputs)
    if modules is not None:
        output_modules = tl.load(modules + tl.minimum(outputs, N - 1))
    return output_modules, tl.min(output_modules), tl.max(output_modules) + 1


@triton.jit
def _add_update(
    base, terms, b, num_rows, rows, row_slots, slot_range, outputs, is_output, modules,
    N: tl.constexpr, RANK: tl.constexpr, RANKS: tl.constexpr, K_SPLITS: tl.constexpr, TILE_R: tl.constexpr,
    TILE_SLOTS: tl.constexpr,
):  # fmt: skip
    """Return a tile [rows, outputs] of the base layer's results, plus each row's update."""
    first_slot, stop_slot = slot_range
    output_modules, first_module, stop_module = modules
    acc = base.to(tl.float32)
    for module in range(first_module, stop_module):
        in_module = is_output & (output_modules == module)
        for first_rank in range(0, RANK, TILE_R):
            repeated = _load_terms(
                terms, num_rows, rows, row_slots, module, first_rank, b.dtype.element_ty,
                RANK, RANKS, K_SPLITS, TILE_R, TILE_SLOTS,
            )  # fmt: skip
            for slot in range(first_slot, stop_slot, TILE_SLOTS):
                weights = _load_weights(b, slot, stop_slot, first_rank, outputs, in_module, N, RANK, TILE_R, TILE_SLOTS)
                acc = tl.dot(_in_own_slots(repeated, row_slots, slot, TILE_R), weights, acc, input_precision="ieee")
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
        _, _, early_slots = rows_of_tile(row_tile, slots, None, num_rows, ROWS, TILE_M)
        _prefetch_weights(b, early_slots, first_output, N, RANK, width, TILE_N * TILE_R)
    await_inputs(PDL)

    rows, is_row, row_slots = rows_of_tile(row_tile, slots, order, num_rows, ROWS, TILE_M)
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


@triton.jit(do_not_specialize=["num_rows"])
def _expand_at_once(
    terms, b, base, out, modules, slots, num_rows,
    BASE_STRIDE: tl.constexpr, N: tl.constexpr, RANK: tl.constexpr, RANKS: tl.constexpr, K_SPLITS: tl.constexpr,
    ACTIVATION: tl.constexpr, ROWS: tl.constexpr, TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_R: tl.constexpr,
    TILE_SLOTS: tl.constexpr, STAGES: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """As `_expand`, for one module, or one in each half. The grid is [tiles of rows, programs that share one]."""
    gated: tl.constexpr = ACTIVATION is not None
    width: tl.constexpr = N // 2 if gated else N
    dtype: tl.constexpr = b.dtype.element_ty
    first_output = tl.program_id(1) * TILE_N
    gate_module = 0 if modules is None else tl.load(modules)
    up_module = 0 if modules is None else tl.load(modules + N - 1)
    if PDL:
        _, _, early_slots = rows_of_tile(tl.program_id(0), slots, None, num_rows, ROWS, TILE_M)
        _prefetch_weights(b, early_slots, first_output, N, RANK, width, TILE_N * TILE_R)
    await_inputs(PDL)

    rows, is_row, row_slots = rows_of_tile(tl.program_id(0), slots, None, num_rows, ROWS, TILE_M)
    first_slot, stop_slot = _slot_range(row_slots)
    is_changed = is_row if gated else row_slots >= 0
    gate_terms = _load_terms(
        terms, num_rows, rows, row_slots, gate_module, 0, dtype, RANK, RANKS, K_SPLITS, TILE_R, TILE_SLOTS
    )
    up_terms = gate_terms
    if gated:
        up_terms = _load_terms(
            terms, num_rows, rows, row_slots, up_module, 0, dtype, RANK, RANKS, K_SPLITS, TILE_R, TILE_SLOTS
        )
    gate_terms = _in_own_slots(gate_terms, row_slots, first_slot, TILE_R)
    up_terms = _in_own_slots(up_terms, row_slots, first_slot, TILE_R)
    for start in tl.range(first_output, width, tl.num_programs(1) * TILE_N, num_stages=STAGES):
        outputs = tl.multiple_of(start, TILE_N) + tl.arange(0, TILE_N)
        is_output = outputs < width
        is_written = is_changed[:, None] & is_output[None, :]
        pointers = base + rows[:, None] * BASE_STRIDE + outputs[None, :]
        weights = _load_weights(b, first_slot, stop_slot, 0, outputs, is_output, N, RANK, TILE_R, TILE_SLOTS)
        y = tl.load(pointers, is_written)
        if gated:
            up_weights = _load_weights(
                b, first_slot, stop_slot, 0, width + outputs, is_output, N, RANK, TILE_R, TILE_SLOTS
            )
            up = tl.load(pointers + width, is_written)
        y = tl.dot(gate_terms, weights, y.to(tl.float32), input_precision="ieee")
        if gated:
            up = tl.dot(up_terms, up_weights, up.to(tl.float32), input_precision="ieee")
            tl.store(out + rows[:, None] * width + outputs[None, :], apply_gate(y, up, ACTIVATION), is_written)
        else:
            tl.store(pointers, y, is_written)


def _launch(
    is_invariant: bool,
    terms: Tensor,
    slots: Tensor,
    b: Tensor,
    modules: Tensor | None,
    base: Tensor,
    activation: str | None = None,
) -> Tensor:
    """A batch-invariant launch takes one slot at a time, so that a row's place along K is always the same."""
    k_splits, num_rows, ranks = terms.shape
    num_slots, n, rank = b.shape
    rows = RowTiling.of(slots, num_slots, is_invariant)
    row_tiles = cdiv(num_rows, rows.per_program)
    out = base.new_empty(num_rows, n // 2) if activation else base
    sizes = (base.stride(0), n, rank, ranks, k_splits, activation, rows.per_program, rows.tile)
    slots_in_tile = 1 if rows.per_program == 1 else num_slots  # at most
    slot_tile = 1
    if rows.is_short and not is_invariant:  # the tiles of a long step mostly have one slot
        slot_tile = min(next_power_of_2(slots_in_tile), _SIDE_BY_SIDE_BYTES // b.itemsize // rank_tile(rank))
    fits_side_by_side = slots_in_tile <= slot_tile and rank <= rank_tile(rank)
    if rows.is_short and not is_invariant and fits_side_by_side and (activation or modules is None):
        tile_n, warps, resident = _STREAMING[rows.tile]
        num_stages = 3 if rows.per_program > 1 and gpu_of(b.device).fits_tuned_tiles else 1
        output_tiles = cdiv(out.shape[1], tile_n)
        tiles_per_program = cdiv(output_tiles * row_tiles, resident * multiprocessors(b.device))
        launch(_expand_at_once, row_tiles, cdiv(output_tiles, tiles_per_program))(
            terms, b, base, out, modules, slots, num_rows, *sizes, tile_n, rank_tile(rank), slot_tile,
            num_stages, num_warps=warps, **pdl(b.device),
        )  # fmt: skip
    else:
        launch(_expand, row_tiles * cdiv(out.shape[1], _TILE_N))(
            terms, b, base, out, modules, slots, rows.order, num_rows, *sizes, _TILE_N, rank_tile(rank), slot_tile,
            rows.is_short, num_stages=1, **pdl(b.device),
        )  # fmt: skip
    return out


expand = partial(_launch, False)
invariant_expand = partial(_launch, True)
