"""Brings tokens to the ranks that hold their experts, and the experts' outputs back."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from dist_engine.layers.forward_batch import ForwardBatch
from dist_engine.layers.moe.router import Router
from dist_engine.layers.residual import ComputedNorm, Input, as_tensor
from dist_engine.parallel.groups import Group


class Dispatched(NamedTuple):
    """The tokens that this rank's experts get."""

    tokens: Tensor | ComputedNorm  # [tokens, hidden]
    expert_ids: Tensor  # int32 [tokens, active experts]. -1 is no expert.
    expert_weights: Tensor  # float32 [tokens, active experts]


class MoEDispatcher(ABC):
    """It also routes, since where that is cheapest depends on how the tokens travel."""

    # Whether tokens leave the rank, so that their norm cannot be prepared in the form that the experts read.
    moves_tokens: bool

    @abstractmethod
    def dispatch(
        self, x: Tensor | ComputedNorm, router: Router, router_input: Input | None, batch: ForwardBatch
    ) -> Dispatched:
        """The router reads `router_input`, or else `x`."""

    @abstractmethod
    def combine(self, output: Tensor, x: Tensor | ComputedNorm) -> Tensor:
        """From the local experts' output for the dispatched tokens, to this TP rank's term for the tokens of `x`."""


class LocalDispatcher(MoEDispatcher):
    """The replica holds all experts, and each of its ranks has all of its tokens."""

    moves_tokens = False

    def dispatch(
        self, x: Tensor | ComputedNorm, router: Router, router_input: Input | None, batch: ForwardBatch
    ) -> Dispatched:
        return Dispatched(x, *router(as_tensor(x) if router_input is None else router_input))

    def combine(self, output: Tensor, x: Tensor | ComputedNorm) -> Tensor:
        return output


class AllGatherDispatcher(MoEDispatcher):
    """Experts are spread over the replicas. Every rank gets every replica's tokens, each padded to the same count."""

    moves_tokens = True

    def __init__(self, replicas: Group) -> None:
        self._replicas = replicas

    def dispatch(
        self, x: Tensor | ComputedNorm, router: Router, router_input: Input | None, batch: ForwardBatch
    ) -> Dispatched:
        padding_mask = batch.padding_mask
        assert padding_mask is not None
        padded_tokens = padding_mask.shape[1]
        gathered = self._gather(as_tensor(x), padded_tokens)
        if router_input is None:
            ids, weights = router(gathered)
        else:
            ids, weights = router.select(self._gather(router.logits(router_input), padded_tokens))
        return Dispatched(gathered, ids.masked_fill(padding_mask.view(-1, 1) == 0, -1), weights)

    def combine(self, output: Tensor, x: Tensor | ComputedNorm) -> Tensor:
        by_replica = output.view(self._replicas.size, -1, output.shape[1])
        return self._replicas.reduce_scatter(by_replica)[: len(as_tensor(x))]

    def _gather(self, x: Tensor, padded_tokens: int) -> Tensor:
        return self._replicas.all_gather(F.pad(x, (0, 0, 0, padded_tokens - len(x)))).flatten(0, 1)
