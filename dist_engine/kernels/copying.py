"""Copies rows of bytes between a rank's cache and its host's store."""

import numpy as np
from torch import Tensor


def copy_rows(outer: Tensor, inner: Tensor, source: Tensor, target: Tensor, row_bytes: int) -> None:
    """Copy a row for each pair of an outer and an inner offset, such as a token's and a head's.

    `outer` and `inner` are int64 [offsets, source | target], and a row starts at the sum of its two offsets. Those are
    multiples of gcd(row_bytes, 16). `source` and `target` are flat bytes.
    """
    source_rows = np.lib.stride_tricks.sliding_window_view(source.numpy(), row_bytes)
    target_rows = np.lib.stride_tricks.sliding_window_view(target.numpy(), row_bytes, writeable=True)
    source_starts, target_starts = outer.numpy().T
    for source_offset, target_offset in inner.tolist():
        target_rows[target_starts + target_offset] = source_rows[source_starts + source_offset]
