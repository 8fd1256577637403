"""Zeroes blocks of the cache."""

import triton
import triton.language as tl
from torch import Tensor

from dist_engine.kernels.precompile import launch
from dist_engine.kernels.triton.launch import cdiv

_BLOCK = tl.constexpr(16384)


@triton.jit(do_not_specialize=["pieces_per_plane"])
def _zero_pieces(pieces, indices, pieces_per_plane, PIECE_BYTES: tl.constexpr):
    programs_per_piece: tl.constexpr = (PIECE_BYTES + _BLOCK - 1) // _BLOCK
    plane = tl.program_id(1).to(tl.int64)
    piece = plane * pieces_per_plane + tl.load(indices + tl.program_id(0) // programs_per_piece)
    offsets = tl.program_id(0) % programs_per_piece * _BLOCK + tl.arange(0, _BLOCK)
    tl.store(pieces + piece * PIECE_BYTES + offsets, 0, offsets < PIECE_BYTES)


def zero_pieces(pieces: Tensor, indices: Tensor) -> None:
    planes, pieces_per_plane, piece_bytes = pieces.shape
    programs = len(indices) * cdiv(piece_bytes, _BLOCK.value)
    launch(_zero_pieces, programs, planes)(pieces, indices, pieces_per_plane, piece_bytes)
