"""Copies rows of bytes between a rank's cache and its host's store, which the GPU reaches as pinned memory."""

import math

import triton
import triton.language as tl
from torch import Tensor

from dist_engine.kernels.precompile import launch

# A few programs with large tiles fill the host link, and leave the other multiprocessors to the steps.
_PROGRAMS = 8
_TILE_BYTES = 32768
_WARPS = 16


@triton.jit(do_not_specialize=["num_outer", "num_rows"])
def _copy_rows(
    outer, inner, source, target, num_outer, num_rows,
    ROW_BYTES: tl.constexpr, ALIGNMENT: tl.constexpr, TILE_ROWS: tl.constexpr, TILE_COLUMNS: tl.constexpr,
):  # fmt: skip
    tiles_per_row: tl.constexpr = (ROW_BYTES + TILE_COLUMNS - 1) // TILE_COLUMNS
    num_tiles = tl.cdiv(num_rows, TILE_ROWS) * tiles_per_row
    for tile in range(tl.program_id(0), num_tiles, tl.num_programs(0)):
        # The outer offset changes fastest, since a page's tokens lie side by side in the store.
        rows = tile // tiles_per_row * TILE_ROWS + tl.arange(0, TILE_ROWS)
        is_row = rows < num_rows
        outers = outer + 2 * (rows % num_outer)
        inners = inner + 2 * (rows // num_outer)
        source_starts = tl.load(outers, is_row, other=0) + tl.load(inners, is_row, other=0)
        target_starts = tl.load(outers + 1, is_row, other=0) + tl.load(inners + 1, is_row, other=0)
        source_starts = tl.multiple_of(source_starts, ALIGNMENT)
        target_starts = tl.multiple_of(target_starts, ALIGNMENT)
        columns = tile % tiles_per_row * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)
        mask = is_row[:, None] & (columns < ROW_BYTES)[None, :]
        values = tl.load(source + source_starts[:, None] + columns[None, :], mask)
        tl.store(target + target_starts[:, None] + columns[None, :], values, mask)


def copy_rows(outer: Tensor, inner: Tensor, source: Tensor, target: Tensor, row_bytes: int) -> None:
    tile_columns = min(triton.next_power_of_2(row_bytes), _TILE_BYTES)
    launch(_copy_rows, _PROGRAMS)(
        outer,
        inner,
        source,
        target,
        len(outer),
        len(outer) * len(inner),
        ROW_BYTES=row_bytes,
        ALIGNMENT=math.gcd(row_bytes, 16),
        TILE_ROWS=_TILE_BYTES // tile_columns,
        TILE_COLUMNS=tile_columns,
        num_warps=_WARPS,
    )
