"""Random weights that are the same under every layout: a value follows from its tensor's name, its row and its column.

`--load-format dummy` is quicker, but seeds each slice on its own.
"""

import math
import zlib
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from dist_engine.layers.source import Slice
from dist_engine.layers.weights import Target

_TABLE_SIZE = 1 << 20  # a power of two, so that the XOR of two indices is an index
_VALUES_AT_ONCE = 1 << 24


def fill_seeded(targets: Iterable[Target], device: torch.device) -> None:
    """Fill unquantized weights. A value is the entry of one random table at its row's key XOR its column's."""
    table = torch.from_numpy(np.random.default_rng(0).standard_normal(_TABLE_SIZE, dtype=np.float32)).to(device)
    for target in targets:
        row_keys, column_keys = _keys(target.part, device)
        mean, deviation = _distribution(target.part)
        rows_at_once = max(_VALUES_AT_ONCE // max(len(column_keys), 1), 1)
        for start in range(0, len(row_keys), rows_at_once):
            rows = slice(start, start + rows_at_once)
            values = table[row_keys[rows, None] ^ column_keys]
            piece = target.data[rows]
            piece.copy_(values.mul_(deviation).add_(mean).view(piece.shape))


def _keys(part: Slice, device: torch.device) -> tuple[Tensor, Tensor]:
    """A random key for each of the slice's rows, and one for each value in a row.

    They are drawn for the whole tensor and then cut, so that they do not depend on the slice.
    """
    random = np.random.default_rng(zlib.crc32(part.name.encode()))
    rows, *columns = (slice(indices.start, indices.stop) for indices in part.ranges)
    row_keys = random.integers(_TABLE_SIZE, size=part.shape[0])[rows]
    column_keys = random.integers(_TABLE_SIZE, size=part.shape[1:])[tuple(columns)]
    return torch.tensor(row_keys, device=device), torch.tensor(column_keys, device=device).flatten()


def _distribution(part: Slice) -> tuple[float, float]:
    """The mean and the standard deviation.

    A matrix keeps the size of its inputs, so that every layer has a share in the result at any width.
    """
    if len(part.shape) > 1:
        return 0.0, part.factor / math.sqrt(math.prod(part.shape[1:]))
    mean = part.factor if part.is_multiplier else 0.0
    return mean, 0.1 * part.factor
