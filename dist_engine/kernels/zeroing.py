"""Zeroes blocks of the cache."""

from torch import Tensor


def zero_pieces(pieces: Tensor, indices: Tensor) -> None:
    """Zero the pieces at `indices` in every plane of `pieces`, which is a contiguous [planes, pieces, bytes]."""
    pieces[:, indices] = 0
