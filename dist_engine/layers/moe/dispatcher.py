"""Brings routed tokens to the ranks that hold their experts, and the experts' outputs back."""

from abc import ABC, abstractmethod
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from dist_engine.kernels.fp8 import WEIGHT_ONLY_TOKENS
from dist_engine.layers.forward_batch import ForwardBatch
from dist_engine.layers.quantization.base import Gemms, LocalExperts
from dist_engine.layers.residual import ComputedNorm, as_tensor
from dist_engine.parallel.exchange import ExpertExchange
from dist_engine.parallel.routed import NO_EXPERT, Routed


class MoEDispatcher(ABC):
    # Whether tokens leave the rank, so that their norm cannot be prepared in the form that the experts read.
    moves_tokens: bool

    def __init__(self, gemms: Gemms, experts: LocalExperts) -> None:
        self._gemms = gemms
        self._experts = experts

    @abstractmethod
    def __call__(self, x: Tensor | ComputedNorm, ids: Tensor, weights: Tensor, batch: ForwardBatch) -> Tensor:
        """Dispatch, run the experts and combine. Return this TP rank's term of each token's weighted sum."""


class LocalDispatcher(MoEDispatcher):
    """The replica holds all experts, and each of its ranks has all of its tokens."""

    moves_tokens = False

    def __call__(self, x: Tensor | ComputedNorm, ids: Tensor, weights: Tensor, batch: ForwardBatch) -> Tensor:
        return self._gemms.experts(x, ids, weights, self._experts)


class AllToAllDispatcher(MoEDispatcher):
    """Experts are spread over several replicas. The batch says which form of the exchange a step takes."""

    moves_tokens = True

    def __init__(self, gemms: Gemms, experts: LocalExperts, exchange: ExpertExchange, takes_fp8: bool) -> None:
        """With `takes_fp8`, the experts of all ranks round a long step's tokens to FP8."""
        super().__init__(gemms, experts._replace(first=0))
        self._exchange = exchange
        self._takes_fp8 = takes_fp8

    def __call__(self, x: Tensor | ComputedNorm, ids: Tensor, weights: Tensor, batch: ForwardBatch) -> Tensor:
        shape = batch.exchange
        assert shape is not None
        routed = Routed(as_tensor(x), ids, weights)
        if shape.slot_tokens:
            outputs = self._exchange.in_slots(_padded(routed, shape.slot_tokens), partial(self._run, self._experts))
            return outputs[: len(ids)]
        if shape.is_dummy:
            routed = routed._replace(ids=self._local_ids(ids))
        experts = self._experts._replace(num_experts=self._experts_in_effect(top_k=ids.shape[1]))
        in_fp8 = self._takes_fp8 and shape.busiest_tokens > WEIGHT_ONLY_TOKENS
        return self._exchange.in_exact_counts(routed, partial(self._run, experts), in_fp8)

    def _run(self, experts: LocalExperts, received: Routed) -> Tensor:
        return self._gemms.experts(*received, experts)

    def _experts_in_effect(self, top_k: int) -> int:
        """Return the count of experts that kernels should choose their tiles by, under exact counts.

        Every token that arrives has a local expert, so those are as busy as if the model had fewer.
        """
        num_experts = self._experts.num_experts
        num_local = len(self._exchange.local_experts)
        share_that_arrives = 1 - (1 - num_local / num_experts) ** top_k
        return max(round(num_experts * share_that_arrives), num_local, top_k)

    def _local_ids(self, ids: Tensor) -> Tensor:
        """Return ids that spread a dummy step evenly over this rank's own experts.

        They then get exactly the step's tokens, so that start-up reaches every kernel and the peak of memory.
        """
        local = self._exchange.local_experts
        assignments = torch.arange(ids.numel(), dtype=ids.dtype, device=ids.device).view_as(ids)
        local_ids = local.start + assignments % max(len(local), 1)
        local_ids[:, len(local) :] = NO_EXPERT  # a token takes an expert once at most
        return local_ids


def _padded(routed: Routed, num_tokens: int) -> Routed:
    if len(routed.tokens) == num_tokens:
        return routed
    rows = (0, 0, 0, num_tokens - len(routed.tokens))
    return Routed(F.pad(routed.tokens, rows), F.pad(routed.ids, rows, value=NO_EXPERT), F.pad(routed.weights, rows))
