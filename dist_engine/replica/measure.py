"""For `check --distributed`: proves and times a rank's GEMMs, each of its groups' collectives, and each link."""

from functools import partial

import torch

from dist_engine.errors import Refusal
from dist_engine.parallel.exchange_trials import call_of
from dist_engine.parallel.groups import Group, Groups
from dist_engine.parallel.peer_memory import Operation
from dist_engine.parallel.selftest import Announce, wrong_collective
from dist_engine.parallel.transports import peer_operations
from dist_engine.parallel.trials import (
    CollectiveCall,
    CollectiveTrial,
    best_seconds,
    describe_fault,
    run_trial,
    seeded,
    slowest_seconds,
)
from dist_engine.parallel.workload import CollectiveWorkload
from dist_engine.replica.report import CollectiveTiming, LinkTiming, RankReport

_LARGE_BYTES = {"cuda": 16 << 20, "cpu": 1 << 20}
_GEMM_SIZE = {"cuda": 4096, "cpu": 256}
_GEMM_ERROR = 1e-2  # bfloat16's rounding is a fifth of this
_GEMM_REPEATS = 10  # an idle device takes a moment to raise its clock
_GEMM_CHECKED_ROWS = 32
_SMALL_MESSAGE_VALUES = 16
_DP_OPERATIONS = (Operation.ALL_GATHER, Operation.REDUCE_SCATTER, Operation.EXCHANGE_IN_SLOTS)
_ALL_REDUCES = (Operation.ALL_REDUCE, Operation.ADD_NORM)


def measure_gemm(report: RankReport, workload: CollectiveWorkload) -> float:
    """Check a square GEMM against float64 on the CPU, and return its FLOPS."""
    device = workload.device
    size = _GEMM_SIZE[device.type]
    dtype = workload.dtype if device.type == "cuda" else torch.float32
    left = seeded((size, size), dtype, device, 0)
    right = seeded((size, size), dtype, device, 1)

    rows = slice(None, None, size // _GEMM_CHECKED_ROWS)
    seen = (left @ right)[rows].cpu().double()
    wanted = left[rows].cpu().double() @ right.cpu().double()
    error = float((seen - wanted).norm() / wanted.norm())
    if not error < _GEMM_ERROR:  # also true of NaN
        raise Refusal(
            f"On {report}, a GEMM is wrong by a relative error of {error:.2g}.",
            "That device is faulty. See what `nvidia-smi -q -d ECC` and the kernel's log say, and leave it out.",
        )
    seconds = min(best_seconds(lambda: left @ right, device) for _ in range(_GEMM_REPEATS))
    return 2 * size**3 / seconds


def measure_groups(report: RankReport, groups: Groups, workload: CollectiveWorkload, announce: Announce) -> None:
    """Add the timings to the report. Links come first, since a wrong one would only show as a wrong collective."""
    stage_pairs = [("pipeline", pair) for pair in groups.stage_pairs]
    for name, group in groups.named() + stage_pairs:
        links = _measure_links(name, group, workload.device, announce)
        if group.rank == 0:
            report.links += links
    for name, group in groups.named():
        operations = _DP_OPERATIONS if group is groups.dp else peer_operations(group, groups)
        for operation in operations:
            announce(f"timing the {operation} in the {name} group of {group}")
            timing = _measure_collective(name, group, operation, workload)
            if group.rank == 0:
                report.collectives.append(timing)


def _measure_collective(
    name: str, group: Group, operation: Operation, workload: CollectiveWorkload
) -> CollectiveTiming:
    def prove_and_time(call: CollectiveCall) -> float:
        trials = group.share(run_trial(call, group), CollectiveTrial)
        fault = describe_fault(trials, call, group)
        if fault:
            raise wrong_collective(name, group, fault)
        return slowest_seconds(trials)

    # The size of a call is that of its largest tensor, which in all but an all-reduce has a part for every rank.
    token_bytes = workload.token_bytes(operation)
    if operation not in _ALL_REDUCES:
        token_bytes *= group.size
    large_tokens = max(_LARGE_BYTES[workload.device.type] // token_bytes, 1)
    small = call_of(operation, 1, workload, group)
    large = call_of(operation, large_tokens, workload, group)
    return CollectiveTiming(
        group=name,
        ranks=list(group.ranks),
        operation=str(operation),
        transport="peer memory" if small.is_served_by_peers(group) else group.communicator_name,
        latency_seconds=prove_and_time(small),
        bytes_per_second=large_tokens * token_bytes / prove_and_time(large),
    )


def _measure_links(name: str, group: Group, device: torch.device, announce: Announce) -> list[LinkTiming]:
    """Prove and time the links around the group's ring, one at a time."""

    def message_of(rank: int) -> torch.Tensor:
        return seeded((_LARGE_BYTES[device.type] // 4,), torch.float32, device, rank)

    large = message_of(group.rank)
    small = large[:_SMALL_MESSAGE_VALUES]
    links = []
    num_links = group.size if group.size > 2 else 1
    for index in range(num_links):
        first, second = sorted([index, (index + 1) % group.size])
        ranks = [group.ranks[first], group.ranks[second]]
        announce(f"timing the link between ranks {ranks[0]} and {ranks[1]}, in the {name} group of {group}")

        received = group.swap(large, first, second)
        partner = {first: second, second: first}.get(group.rank)
        if partner is not None and not received.equal(message_of(partner)):
            fault = f"rank {group.ranks[group.rank]} received other values than rank {group.ranks[partner]} sent"
            raise wrong_collective(name, group, fault)

        times = [best_seconds(partial(group.swap, message, first, second), device) for message in (small, large)]
        times_by_rank = group.share(times, list[float])
        small_seconds, large_seconds = map(max, times_by_rank[first], times_by_rank[second])
        links.append(LinkTiming(name, ranks, small_seconds, large.nbytes / large_seconds))
    return links
