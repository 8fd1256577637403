"""Proves and times the experts' exchange at start-up, with stand-in experts whose sums are small whole numbers."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from dist_engine.parallel.exchange import ExpertExchange
from dist_engine.parallel.groups import Group
from dist_engine.parallel.peer_memory import Operation
from dist_engine.parallel.routed import NO_EXPERT, ExpertRanges, Routed
from dist_engine.parallel.selftest import Announce, wrong_collective
from dist_engine.parallel.trials import (
    CollectiveCall,
    CollectiveTrial,
    describe_fault,
    run_trial,
    seeded,
    slowest_seconds,
)
from dist_engine.parallel.workload import CollectiveWorkload

# The device types on which the two forms are timed against each other. Elsewhere, only a graph takes fixed slots.
TIMED_ON = ("cuda",)
_TIMED_TOKENS = (1, 8, 32, 128, 512)
_PROOF_TOKENS = 9
_EXPERTS_PER_RANK = 4


def _factors(ids: Tensor, weights: Tensor, experts: range) -> Tensor:
    """Return what these stand-in `experts` multiply each token by, [tokens, 1]. An odd expert counts twice."""
    is_held = (ids >= experts.start) & (ids < experts.stop)
    return (weights * (1 + ids % 2) * is_held).sum(dim=1, keepdim=True)


def _stand_in_experts(routed: Routed) -> Tensor:
    factors = _factors(routed.ids, routed.weights, range(_EXPERTS_PER_RANK))
    return routed.tokens * factors.to(routed.tokens.dtype)


@dataclass(frozen=True)
class ExchangeCall(CollectiveCall):
    """A dispatch and a combine, in the form that its operation names."""

    num_ranks: int
    in_fp8: bool = False

    @cached_property
    def _ranges(self) -> ExpertRanges:
        starts = range(0, self.num_ranks * _EXPERTS_PER_RANK, _EXPERTS_PER_RANK)
        return ExpertRanges.of([range(start, start + _EXPERTS_PER_RANK) for start in starts], self.workload.device)

    def inputs(self, rank: int, num_ranks: int, seed: int) -> list[Tensor]:
        """With an odd seed, one rank is busy, and all but the first token of the others are padding."""
        workload = self.workload

        def integers(width: int, low: int, high: int, *more_seed: int) -> Tensor:
            noise = seeded((self.tokens, width), torch.float32, workload.device, seed, rank, *more_seed)
            return ((noise + 1) / 2 * (high - low) + low).round()

        tokens = integers(workload.routed_size, -2, 2).to(workload.dtype)
        ids = integers(workload.top_k, 0, num_ranks * _EXPERTS_PER_RANK - 1, 1).int()
        weights = integers(workload.top_k, 1, 2, 2)
        if seed % 2 and rank > 0:
            ids[1:] = NO_EXPERT
        return [tokens, ids, weights]

    def is_served_by_peers(self, group: Group) -> bool:
        if group.peers is None or self.operation is not Operation.EXCHANGE_IN_SLOTS:
            return False
        return group.peers.serves_exchange(Routed(*self.inputs(group.rank, group.size, seed=0)))

    def run(self, group: Group, inputs: list[Tensor]) -> list[Tensor]:
        exchange = ExpertExchange(group, self._ranges, self.workload.round_rows, self.workload.dtype)
        if self.operation is Operation.EXCHANGE_IN_SLOTS:
            return [exchange.in_slots(Routed(*inputs), _stand_in_experts)]
        return [exchange.in_exact_counts(Routed(*inputs), _stand_in_experts, self.in_fp8)]

    def is_right(self, results: list[Tensor], rank: int, num_ranks: int, seed: int) -> bool:
        tokens, ids, weights = self.inputs(rank, num_ranks, seed)
        wanted = tokens.float() * _factors(ids, weights, range(num_ranks * _EXPERTS_PER_RANK))
        return results[0].float().equal(wanted)


def call_of(operation: Operation, tokens: int, workload: CollectiveWorkload, group: Group) -> CollectiveCall:
    """Return a call of any operation that a graph can hold."""
    if operation is Operation.EXCHANGE_IN_SLOTS:
        return ExchangeCall(operation, tokens, workload, group.size)
    return CollectiveCall(operation, tokens, workload)


def prepare_exchange(group: Group, workload: CollectiveWorkload, announce: Announce) -> list[str]:
    """Prove both forms, and set `group.max_slot_tokens`. Return the lines for the start-up log."""
    if group.size == 1:
        return []
    announce(f"testing the experts' exchange in the DP group of {group}")
    eager = replace(workload, graphs=False)
    in_rounds = replace(eager, round_rows=max(_PROOF_TOKENS, group.size))
    _prove(ExchangeCall(Operation.EXCHANGE_IN_SLOTS, _PROOF_TOKENS, eager, group.size), group)
    _prove(ExchangeCall(Operation.EXCHANGE_IN_COUNTS, _PROOF_TOKENS, in_rounds, group.size), group)
    if workload.may_exchange_fp8:
        _prove(ExchangeCall(Operation.EXCHANGE_IN_COUNTS, _PROOF_TOKENS, in_rounds, group.size, in_fp8=True), group)
    if workload.device.type in TIMED_ON:
        group.max_slot_tokens = _time_forms(group, eager)
    return [_describe(group, workload)]


def _prove(call: ExchangeCall, group: Group) -> None:
    """Refuse to start unless a balanced and a skewed call are right on every rank."""
    verdicts = []
    for seed in range(2):
        results = call.run(group, call.inputs(group.rank, group.size, seed))
        verdicts.append(call.is_right(results, group.rank, group.size, seed))
    _refuse_if_wrong(CollectiveTrial(None if all(verdicts) else "eagerly", seconds=0.0, digest=0), call, group)


def _refuse_if_wrong(trial: CollectiveTrial, call: ExchangeCall, group: Group) -> list[CollectiveTrial]:
    """Return every rank's trial, if none was wrong."""
    trials = group.share(trial, CollectiveTrial)
    fault = describe_fault(trials, call, group)
    if fault:
        raise wrong_collective("DP", group, fault)
    return trials


def _time_forms(group: Group, workload: CollectiveWorkload) -> int:
    """Return up to how many tokens on the busiest rank fixed slots are faster than exact counts."""

    def seconds(operation: Operation, tokens: int) -> float:
        call = ExchangeCall(operation, tokens, workload, group.size)
        return slowest_seconds(_refuse_if_wrong(run_trial(call, group), call, group))

    max_slot_tokens = 0
    for tokens in _TIMED_TOKENS:
        if tokens * group.size > workload.round_rows:
            break
        if seconds(Operation.EXCHANGE_IN_SLOTS, tokens) > seconds(Operation.EXCHANGE_IN_COUNTS, tokens):
            break
        max_slot_tokens = tokens
    return max_slot_tokens


def _describe(group: Group, workload: CollectiveWorkload) -> str:
    line = (
        f"The DP group of {group} sends tokens to their experts in exact counts, by {group.communicator_name}'s "
        f"all-to-all, in rounds of up to {workload.round_rows}"
    )
    in_slots = ["CUDA graphs"] if workload.graphs else []
    if group.max_slot_tokens:
        in_slots.append(f"eager steps of up to {group.max_slot_tokens} tokens")
    return f"{line}. Fixed slots serve {' and '.join(in_slots)}" if in_slots else line
