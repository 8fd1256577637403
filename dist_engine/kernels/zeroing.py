"""Zeroes blocks of the cache."""

from torch import Tensor


def zero_pieces(pieces: Tensor, indices: Tensor) -> None:
    """These pieces in every plane of contiguous [planes, pieces, bytes]."""
    pieces[:, indices] = 0
