"""What a layer gets for a step: a flat list of segments, each with a plan for some consecutive queries."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from dist_engine.attention.contract import AttentionBackend, KVCache
from dist_engine.kernels.fixed_order import softmax_sum

PlanT = TypeVar("PlanT")


class AttentionState(NamedTuple):
    """Attention over some of the keys. With no keys, the output is 0 and the LSE is -inf."""

    output: Tensor  # [tokens, heads, value dim], in the queries' type or in float32
    lse: Tensor | None  # float32 [tokens, heads], if the plan was made to return it


def merge(first: AttentionState, second: AttentionState, batch_invariant: bool = False) -> AttentionState:
    """Return attention over two disjoint sets of keys, in float32. It can reuse the memory of `first`."""
    assert first.lse is not None and second.lse is not None
    if batch_invariant:
        lses = torch.stack([first.lse, second.lse])
        outputs = torch.stack([first.output, second.output])
        return AttentionState(*softmax_sum(lses, outputs, 0))
    # Where both are empty this is NaN, and any weight gives the right output of 0.
    second_weight = torch.sigmoid(second.lse - first.lse).nan_to_num_(0.0).unsqueeze(-1)
    output = first.output.float().mul_(1 - second_weight).addcmul_(second.output, second_weight)
    return AttentionState(output, torch.logaddexp(first.lse, second.lse))


class AttentionPlan(Protocol):
    """Prepared once for a step, and run by each layer of a cache group."""

    def attend(self, q: Tensor, cache: KVCache) -> AttentionState:
        """`q` is [tokens, heads, head dim]."""


class BackendPlan(NamedTuple):
    """One call of the backend."""

    backend: AttentionBackend
    plan: Any  # the backend's own
    returns_lse: bool

    def attend(self, q: Tensor, cache: KVCache) -> AttentionState:
        if self.returns_lse:
            return AttentionState(*self.backend.attend(q, cache, self.plan, return_lse=True))
        output, _ = self.backend.attend(q, cache, self.plan)  # a backend need not know the keyword
        return AttentionState(output, None)


class Segment(NamedTuple, Generic[PlanT]):
    """The next `num_tokens` queries of a step."""

    num_tokens: int
    plan: PlanT
    # Under DCP: makes a cache with all ranks' keys, which the plan reads in place of the layer's.
    gather_keys: Callable[[KVCache], KVCache] | None = None


def run_segments(
    segments: Sequence[Segment[PlanT]], run: Callable[..., Tensor], cache: KVCache, *per_token: Tensor
) -> Tensor:
    """Call `run(plan, cache, *per_token)` on each segment's tokens, and join the results.

    Neighbouring segments with the same `gather_keys` share one call of it.
    """
    if len(segments) == 1:
        _, plan, gather_keys = segments[0]
        return run(plan, gather_keys(cache) if gather_keys else cache, *per_token)
    outputs = []
    start = 0
    keys = cache
    last_gather: Callable[[KVCache], KVCache] | None = None
    for segment in segments:
        if segment.gather_keys is not last_gather:
            last_gather = segment.gather_keys
            keys = segment.gather_keys(cache) if segment.gather_keys else cache
        tokens = slice(start, start + segment.num_tokens)
        outputs.append(run(segment.plan, keys, *[tensor[tokens] for tensor in per_token]))
        start = tokens.stop
    return torch.cat(outputs)
