"""What every recurrence has in common."""

from abc import ABC, abstractmethod
from typing import Any

from torch import Tensor

from dist_engine.kernels.delta_net import StateBatch
from dist_engine.layers.context import BuildContext
from dist_engine.layers.forward_batch import ForwardBatch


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
