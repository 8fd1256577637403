"""Which scale group each column of a 4-bit matrix is in, and how to sort the columns so that a group's are neighbours.

    a rank's columns   0  1  2  3  4           sorted, in runs of 2   1  3 | 4 -1 | 0  2
    their groups       1  0  1  0  0           each run's group          0 |    0 |    1

A run is what the kernels take as a group. -1 is padding.
"""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor


class SortedColumns(NamedTuple):
    order: Tensor  # [runs * run size]: the column at each place, or -1
    run_groups: Tensor  # [runs]: the group whose scale each run takes


@cache
def consecutive_groups(width: int, group_size: int) -> Tensor:
    """Each column's group, with no activation order."""
    return torch.arange(width) // group_size


@cache
def shuffled_groups(width: int, group_size: int) -> Tensor:
    """An activation order for `plan` and for random weights, which needs about as much padding as a real one."""
    return torch.randperm(width, generator=torch.Generator().manual_seed(0)) // group_size


def sorted_width(groups: Tensor, run_size: int) -> int:
    """The length of `sort_columns`' order."""
    counts = groups.bincount()
    return int((counts + _padding(counts, run_size)).sum())


def sort_columns(groups: Tensor, run_size: int) -> SortedColumns:
    """Sort columns by their `groups`, and pad each group to whole runs."""
    counts = groups.bincount()
    padding = _padding(counts, run_size)
    padding_before = padding.cumsum(0) - padding
    columns = groups.argsort(stable=True)
    places = torch.arange(len(groups)) + padding_before[groups[columns]]
    lengths = counts + padding
    order = torch.full([int(lengths.sum())], -1)
    order[places] = columns
    return SortedColumns(order, torch.repeat_interleave(lengths // run_size))


def _padding(counts: Tensor, run_size: int) -> Tensor:
    return -counts % run_size
