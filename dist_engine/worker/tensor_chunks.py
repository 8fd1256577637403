"""A list of tensors as chunks of bytes, in the layout of vLLM's packed broadcast.

The tensors form one stream, in which each starts at a multiple of 16. That is cut every `capacity` bytes:

    stream   | a a a . | b b b b b b b b b . | c c |
    chunks   | a a a .   b b b b | b b b b b .   c c |

A chunk ends with the last byte of a tensor in it, and never with padding.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dist_engine.errors import Refusal
from dist_engine.parallel.layout import ceil_div
from dist_engine.weight_commands import TensorSpec

_ALIGNMENT = 16


class Piece(NamedTuple):
    """Some consecutive bytes of one tensor."""

    tensor: int  # its index in the list
    in_tensor: slice
    in_chunk: slice


def dtype_of(spec: TensorSpec) -> torch.dtype:
    dtype = vars(torch).get(spec.dtype)
    if not isinstance(dtype, torch.dtype):
        raise Refusal(f"Tensor {spec.name!r:.200} has the type {spec.dtype!r:.60}, which torch does not know.")
    return dtype


def num_bytes(spec: TensorSpec) -> int:
    return math.prod(spec.shape) * dtype_of(spec).itemsize


def as_bytes(tensor: Tensor) -> Tensor:
    """Return a flat view of a contiguous tensor's bytes, or a copy of any other's."""
    return tensor.detach().contiguous().view(-1).view(torch.uint8)


def chunk_bytes(pieces: list[Piece]) -> int:
    return pieces[-1].in_chunk.stop


def packed_chunks(specs: Sequence[TensorSpec], capacity: int) -> Iterator[list[Piece]]:
    """Yield the pieces of each chunk."""
    capacity -= capacity % _ALIGNMENT
    pieces: list[Piece] = []
    used = 0
    for index, spec in enumerate(specs):
        size = num_bytes(spec)
        start = 0
        while start < size:
            length = min(size - start, capacity - used)
            pieces.append(Piece(index, slice(start, start + length), slice(used, used + length)))
            start += length
            used = ceil_div(used + length, _ALIGNMENT) * _ALIGNMENT
            if used == capacity:
                yield pieces
                pieces = []
                used = 0
    if pieces:
        yield pieces


def unpacked_chunks(specs: Sequence[TensorSpec]) -> Iterator[list[Piece]]:
    """Yield a chunk for each tensor."""
    for index, spec in enumerate(specs):
        whole = slice(0, num_bytes(spec))
        if whole.stop:
            yield [Piece(index, whole, whole)]


class Unpacker:
    """Puts tensors together from their chunks, which must come in order."""

    def __init__(self, specs: Sequence[TensorSpec]) -> None:
        self._specs = specs
        self._partial = torch.empty(0)  # the bytes of a tensor that goes on in the next chunk

    def unpack(self, chunk: Tensor, pieces: list[Piece]) -> dict[str, Tensor]:
        """Return the tensors that end in this chunk. Those that also begin in it are views of it."""
        tensors = {}
        for index, in_tensor, in_chunk in pieces:
            spec = self._specs[index]
            size = num_bytes(spec)
            data = chunk[in_chunk]
            if len(data) < size:
                if in_tensor.start == 0:
                    self._partial = chunk.new_empty(size)
                self._partial[in_tensor] = data
                data = self._partial
            if in_tensor.stop == size:
                tensors[spec.name] = data.view(dtype_of(spec)).view(spec.shape)
        return tensors
