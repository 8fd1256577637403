"""For `check --distributed`: proves and times a rank's GEMMs, each of its groups' collectives, and each link."""

from functools import partial

import torch

from dist_engine.errors import Refusal
from dist_engine.parallel.groups import Group, Groups
from dist_engine.parallel.peer_memory import Operation
from dist_engine.parallel.selftest import Announce, wrong_collective
from dist_engine.parallel.transports import DCP_OPERATIONS, TP_OPERATIONS
from dist_engine.parallel.trials import (
    CollectiveCall,
    CollectiveTrial,
    CollectiveWorkload,
    best_seconds,
    describe_fault,
    run_trial,
    seeded,
)
from dist_engine.replica.report import CollectiveTiming, LinkTiming, RankReport

_LARGE_BYTES = {"cuda": 16 << 20, "cpu": 1 << 20}
_GEMM_SIZE = {"cuda": 4096, "cpu": 256}
_GEMM_ERROR = 1e-2  # bfloat16's rounding is a fifth of this
_GEMM_REPEATS = 10  # an idle device takes a moment to raise its clock
_DP_OPERATIONS = (Operation.ALL_GATHER, Operation.REDUCE_SCATTER)
_SUMS = (Operation.ALL_REDUCE, Operation.ADD_NORM)


def measure_gemm(report: RankReport, workload: CollectiveWorkload) -> float:
    """Its operations in a second."""
    device, size = workload.device, _GEMM_SIZE[workload.device.type]
    dtype = workload.dtype if device.type == "cuda" else torch.float32
    left, right = (seeded((size, size), dtype, device, seed) for seed in range(2))
    rows = slice(None, None, size // 32)
    seen, wanted = (left @ right)[rows].cpu().double(), left[rows].cpu().double() @ right.cpu().double()
    if not (error := float((seen - wanted).norm() / wanted.norm())) < _GEMM_ERROR:
        raise Refusal(
            f"On {report}, a GEMM is wrong by a relative error of {error:.2g}.",
            "That device is faulty. See what `nvidia-smi -q -d ECC` and the kernel's log say, and leave it out.",
        )
    return 2 * size**3 / min(best_seconds(lambda: left @ right, device) for _ in range(_GEMM_REPEATS))


def measure_groups(report: RankReport, groups: Groups, workload: CollectiveWorkload, announce: Announce) -> None:
    """Adds to the report. Links come first, since a wrong one would only show as a wrong collective."""
    for name, group in [*groups.named(), *(("pipeline", pair) for pair in groups.stage_pairs)]:
        links = _measure_links(name, group, workload.device, announce)
        report.links += links if group.rank == 0 else []
    for name, group in groups.named():
        operations = TP_OPERATIONS * (group is groups.tp) + DCP_OPERATIONS * (group is groups.dcp)
        for operation in dict.fromkeys(operations or _DP_OPERATIONS):
            announce(f"timing the {operation} in the {name} group of {group}")
            timing = _measure_collective(name, group, operation, workload)
            report.collectives += [timing] if group.rank == 0 else []


def _measure_collective(
    name: str, group: Group, operation: Operation, workload: CollectiveWorkload
) -> CollectiveTiming:
    def seconds(case: CollectiveCall) -> float:
        outcomes = group.share(run_trial(case, group), CollectiveTrial)
        if fault := describe_fault(outcomes, case, group):
            raise wrong_collective(name, group, fault)
        return max(each.seconds for each in outcomes)

    # The size of a call is that of its largest tensor.
    token_bytes = workload.token_bytes(operation) * (1 if operation in _SUMS else group.size)
    small = CollectiveCall(operation, 1, workload)
    large = CollectiveCall(operation, max(_LARGE_BYTES[workload.device.type] // token_bytes, 1), workload)
    transport = group.communicator_name
    if group.peers and group.peers.serves(operation, small.inputs(group.rank, group.size, 0)[0]):
        transport = "peer memory"
    latency, bandwidth = seconds(small), large.tokens * token_bytes / seconds(large)
    return CollectiveTiming(name, list(group.ranks), str(operation), transport, latency, bandwidth)


def _measure_links(name: str, group: Group, device: torch.device, announce: Announce) -> list[LinkTiming]:
    """Around the group's ring, one link at a time."""
    links, shape = [], (_LARGE_BYTES[device.type] // 4,)
    own = seeded(shape, torch.float32, device, group.rank)
    for first in range(group.size if group.size > 2 else 1):
        ends = sorted([first, (first + 1) % group.size])
        ranks = [group.ranks[end] for end in ends]
        announce(f"timing the link between ranks {ranks[0]} and {ranks[1]}, in the {name} group of {group}")
        received, partner = group.swap(own, *ends), sum(ends) - group.rank
        if group.rank in ends and not received.equal(seeded(shape, torch.float32, device, partner)):
            fault = f"rank {group.ranks[group.rank]} received other values than rank {group.ranks[partner]} sent"
            raise wrong_collective(name, group, fault)
        times = [best_seconds(partial(group.swap, x, *ends), device) for x in (own[:16], own)]
        everyones = group.share(times, list[float])
        latency, seconds = map(max, *(everyones[end] for end in ends))
        links.append(LinkTiming(name, ranks, latency, own.nbytes / seconds))
    return links
