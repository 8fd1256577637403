"""What every recurrence has in common."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from torch import Tensor

from dist_engine.config.model import RecurrenceSpec
from dist_engine.kernels.states import StateBatch
from dist_engine.layers.context import BuildContext
from dist_engine.layers.forward_batch import ForwardBatch
from dist_engine.parallel.layout import ParallelRank, ceil_div, split_evenly

# The kernels need each row of the projections' output to start at a multiple of so many columns.
ROW_ALIGNMENT = 8


class LocalHeads(NamedTuple):
    """A TP rank's value heads, and the key heads that those read."""

    value: range
    key: range
    group: int  # the value heads that share a key head
    offset: int  # of the first value head in its group

    @classmethod
    def of(cls, spec: RecurrenceSpec, rank: ParallelRank) -> "LocalHeads":
        group = spec.value_heads // spec.key_heads
        value = split_evenly(spec.value_heads, rank.tp)[rank.tp_rank]
        key = range(value.start // group, ceil_div(value.stop, group))
        return cls(value, key, group, value.start % group)


class RecurrentLayer(ABC):
    """A subclass projects its input, calls `advance`, and projects the result."""

    def __init__(self, context: BuildContext, index: int) -> None:
        self._cache_id = context.cache_id(index, "state")
        self._group = context.group_of_cache[self._cache_id]

    def advance(self, batch: ForwardBatch, *per_token: Tensor) -> Tensor:
        """Take each request's state through its tokens of this step, and return their outputs."""
        return batch.mix(self._group, self._recur, batch.caches[self._cache_id], *per_token)

    @abstractmethod
    def _recur(self, requests: StateBatch, cache: Any, *per_token: Tensor) -> Tensor:
        """Launch the recurrence's kernels."""
