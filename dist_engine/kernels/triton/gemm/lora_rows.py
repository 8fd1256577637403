"""How LoRA's kernels deal their rows to programs. `kernels/lora.py` has their references and shapes.

A program takes a tile of rows, and multiplies it by each slot that occurs in it, with the other rows masked. So a step
needs no plan from the host, and a graph serves any mix of adapters.

In a short step, the kernels ask for their weights while the kernel before them still runs. The slots that they read
for this may be stale, so they read them again.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from dist_engine.kernels.triton.launch import next_power_of_2

MAX_SHORT_ROWS = 1024
# With more slots than this, as experts and heads have, a tile of neighbouring rows would hold too many. A long step
# then sorts its rows by their slots, and a short one gives each row a program.
MAX_UNSORTED_SLOTS = 32


class RowTiling(NamedTuple):
    per_program: int
    tile: int
    order: Tensor | None
    is_short: bool

    @classmethod
    def of(cls, slots: Tensor, num_slots: int, is_invariant: bool) -> "RowTiling":
        """A batch-invariant launch has one tile for any number of rows."""
        num_rows = len(slots)
        is_short = num_rows <= MAX_SHORT_ROWS
        has_many_slots = num_slots > MAX_UNSORTED_SLOTS
        if num_rows == 1 or (has_many_slots and is_short):
            return cls(per_program=1, tile=16, order=None, is_short=True)
        tile = 16 if is_invariant else min(max(next_power_of_2(num_rows), 32), 64)
        return cls(per_program=tile, tile=tile, order=slots.argsort() if has_many_slots else None, is_short=is_short)


def rank_tile(ranks: int) -> int:
    return min(max(next_power_of_2(ranks), 16), 64)


@triton.jit
def rows_of_tile(tile, slots, order, num_rows, ROWS: tl.constexpr, TILE_M: tl.constexpr):
    """Return a tile's rows, which of them exist, and their slots. The first ROWS of a tile's places are used."""
    places = tl.arange(0, TILE_M)
    rows = tile.to(tl.int64) * ROWS + places
    is_row = (places < ROWS) & (rows < num_rows)
    if order is not None:
        rows = tl.load(order + rows, is_row, 0)
    return rows, is_row, tl.load(slots + rows, is_row, -1)
