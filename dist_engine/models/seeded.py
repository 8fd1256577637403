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

_TABLE = 1 << 20
_VALUES_AT_ONCE = 1 << 24


def fill_seeded(targets: Iterable[Target], device: torch.device) -> None:
    """For unquantized weights."""
    table = torch.from_numpy(np.random.default_rng(0).standard_normal(_TABLE, dtype=np.float32)).to(device)
    for part, _, data in targets:
        (rows, columns), (mean, deviation) = _keys(part, device), _distribution(part)
        step = max(_VALUES_AT_ONCE // max(len(columns), 1), 1)
        for start in range(0, len(rows), step):
            piece, values = data[start : start + step], table[rows[start : start + step, None] ^ columns]
            piece.copy_(values.mul_(deviation).add_(mean).view(piece.shape))


def _keys(part: Slice, device: torch.device) -> tuple[Tensor, Tensor]:
    """A random place in the table for each of the slice's rows, and one for each value in a row."""
    random = np.random.default_rng(zlib.crc32(part.name.encode()))
    own_rows, *own_columns = (slice(each.start, each.stop) for each in part.ranges)
    rows = random.integers(_TABLE, size=part.shape[0])[own_rows]
    columns = random.integers(_TABLE, size=part.shape[1:])[tuple(own_columns)]
    return torch.tensor(rows, device=device), torch.tensor(columns, device=device).flatten()


def _distribution(part: Slice) -> tuple[float, float]:
    """A matrix keeps the size of its inputs, so that every layer has a share in the result at any width."""
    if len(part.shape) > 1:
        return 0.0, part.factor / math.sqrt(math.prod(part.shape[1:]))
    multiplies = "norm" in part.name or part.name.endswith(("scale", "scalar"))
    return part.factor * multiplies, 0.1 * part.factor
