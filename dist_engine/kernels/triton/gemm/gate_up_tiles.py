"""A tile of weights that holds rows of both halves of a gate-up matrix.

The halves alternate in eights. The tensor cores then give one thread both the gate and the up sum of an output, so the
activation needs no exchange between threads.

    tile row     0 .. 7    8 .. 15    16 .. 23    24 .. 31
    matrix row   gate 0-7  up 0-7     gate 8-15   up 8-15
"""

import triton
import triton.language as tl


@triton.jit
def matrix_rows(first_row, first_output, tile_rows, N: tl.constexpr, GATED: tl.constexpr):
    """Return the row that each of `tile_rows` reads, in a matrix of N outputs that starts at `first_row`.

    Past the last output, the last is read again.
    """
    if GATED:
        gate_rows = first_row + tl.minimum(first_output + tile_rows // 16 * 8 + tile_rows % 8, N - 1)
        half = tile_rows // 8 % 2
        rows = gate_rows + half * N
    else:
        rows = first_row + tl.minimum(first_output + tile_rows, N - 1)
    return rows


@triton.jit
def split_gate_up(acc):
    """Split sums [tile rows, tokens] into the gate's and the up projection's, each [outputs, tokens]."""
    rows: tl.constexpr = acc.shape[0]
    tokens: tl.constexpr = acc.shape[1]
    halves_last = tl.permute(tl.reshape(acc, [rows // 16, 2, 8, tokens]), [0, 2, 3, 1])
    return tl.split(tl.reshape(halves_last, [rows // 2, tokens, 2]))
