import triton
import triton.language as tl
from torch import Tensor

from dist_engine.kernels.precompile import launch
from dist_engine.kernels.triton.launch import cdiv

_BLOCK = tl.constexpr(16384)


@triton.jit(do_not_specialize=["count"])
def _zero_pieces(pieces, indices, count, SIZE: tl.constexpr):
    parts: tl.constexpr = (SIZE + _BLOCK - 1) // _BLOCK
    piece = tl.program_id(1).to(tl.int64) * count + tl.load(indices + tl.program_id(0) // parts)
    places = tl.program_id(0) % parts * _BLOCK + tl.arange(0, _BLOCK)
    tl.store(pieces + piece * SIZE + places, 0, places < SIZE)


def zero_pieces(pieces: Tensor, indices: Tensor) -> None:
    planes, count, size = pieces.shape
    launch(_zero_pieces, len(indices) * cdiv(size, _BLOCK.value), planes)(pieces, indices, count, size)
