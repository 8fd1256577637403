"""At start-up, a group maps its peers' memory, proves it, and times it against NCCL. Its ranks then choose alike.

Whatever fails on one rank, all of them hear of it through the store, and NCCL serves.
"""

import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

import torch
from msgspec import Struct

from dist_engine.config.engine import EngineConfig
from dist_engine.errors import EngineFailure, Refusal, quote
from dist_engine.kernels.mailbox import CHANNEL_PAYLOAD, CHANNELS, Mailbox, channels_for, inbox_bytes
from dist_engine.kernels.precompile import precompiling
from dist_engine.parallel.cuda_ipc import SharedBuffer
from dist_engine.parallel.groups import Group, Groups
from dist_engine.parallel.peer_memory import Operation, PeerMemory
from dist_engine.parallel.selftest import Announce, prove_groups, wrong_collective
from dist_engine.parallel.trials import CollectiveCall, CollectiveTrial, CollectiveWorkload, describe_fault, run_trial

T = TypeVar("T")

DEVICES = ("cuda",)
_MAX_RANKS = 8  # each rank's words take registers of their own
# The sizes that are tried, in channels, after that of one token.
SIZES = (64, 128, 256, 512, CHANNELS)
PROOF_SECONDS = 10.0
# A poll gives up a little before the coordinator would, since it can name the rank that it waits for.
_SHARE_OF_STALL_TIMEOUT = 0.8
TP_OPERATIONS = (Operation.ALL_REDUCE, Operation.ADD_NORM, Operation.ALL_GATHER)
DCP_OPERATIONS = (Operation.ALL_GATHER, Operation.GATHER_HEADS, Operation.MERGE)


class Benchmark(Struct):
    operation: str
    # For one token, on the slowest rank.
    peer_seconds: float
    nccl_seconds: float
    peer_bytes: int = 0  # the largest call that peer memory serves

    def __str__(self) -> str:
        times = f"one token takes {self.peer_seconds * 1e6:.1f} µs, and {self.nccl_seconds * 1e6:.1f} through NCCL"
        winner = f"peer memory up to {self.peer_bytes >> 10} KiB" if self.peer_bytes else "NCCL"
        return f"{self.operation}: {winner} ({times if self.nccl_seconds else 'the kernel does not take this shape'})"


class Transport(Struct):
    """What serves a group."""

    group: str
    ranks: str
    benchmarks: list[Benchmark] = []
    why_not: str | None = None  # peer memory has no part, for this reason
    is_faulty: bool = False  # it could be mapped, and failed its proof

    def __str__(self) -> str:
        name = f"The {self.group} group of {self.ranks}"
        if self.why_not:
            return f"{name} uses NCCL alone: {self.why_not}"
        return "\n  ".join([f"{name} has proven peer memory, and timed it against NCCL:", *map(str, self.benchmarks)])


class _Unusable(Exception):
    """All ranks of a group raise this together."""


def prepare_groups(
    config: EngineConfig, groups: Groups, workload: CollectiveWorkload, address: str, announce: Announce
) -> list[Transport]:
    """Prove every group, and give the TP and DCP groups their `peers`. `address` is that of this rank's host."""
    prove_groups(groups, workload.device, announce)
    if workload.device.type not in DEVICES:
        return []
    transports = []
    for name, group in groups.named():
        operations = dict.fromkeys(TP_OPERATIONS * (group is groups.tp) + DCP_OPERATIONS * (group is groups.dcp))
        if not operations:
            continue
        transport = Transport(name, str(group))
        if config.settings.disable_custom_all_reduce:
            transport.why_not = "--disable-custom-all-reduce is set"
        elif len(set(group.share(f"{socket.gethostname()} {address}", str))) > 1:
            transport.why_not = "its ranks are on several hosts"
        elif group.size > _MAX_RANKS:
            transport.why_not = f"peer memory is for up to {_MAX_RANKS} ranks"
        else:
            announce(f"timing peer memory in the {name} group of {group}")
            _PeerMemorySetup(group, workload, transport).run(list(operations))
        if group.peers:  # from here on, a rank can be late by as long as it compiles
            group.peers.mailbox.set_timeout(config.settings.startup_timeout, fatal=True)
        transports.append(transport)
    return transports


@contextmanager
def bounded_polls(groups: Groups, stall_timeout: float) -> Iterator[None]:
    """For the step loop. A poll that runs out ends the CUDA context, and this explains the error that follows."""
    seconds = stall_timeout * _SHARE_OF_STALL_TIMEOUT
    mailboxes = {group: group.peers.mailbox for group in (groups.tp, groups.dcp) if group.peers}
    for mailbox in mailboxes.values():
        mailbox.set_timeout(seconds, fatal=True)
    try:
        yield
    except Exception as error:
        for group, mailbox in mailboxes.items():
            if mailbox.late_rank is not None:
                raise EngineFailure(_gave_up(group, mailbox.late_rank, seconds) + ", in a collective.") from error
        raise


def _gave_up(group: Group, late: int, seconds: float) -> str:
    return f"Rank {group.ranks[group.rank]} waited {seconds:g} s for rank {group.ranks[late]}"


class _PeerMemorySetup:
    def __init__(self, group: Group, workload: CollectiveWorkload, transport: Transport) -> None:
        self._group, self._workload, self._transport = group, workload, transport
        self._buffer = SharedBuffer()

    def run(self, operations: list[Operation]) -> None:
        transport, group = self._transport, self._group
        try:
            peers = self._connect()
        except _Unusable as cause:
            transport.why_not = f"its ranks cannot map each other's memory ({cause})"
            return self._release()
        try:
            self._together(partial(self._compile, peers, operations), type(None))
            transport.benchmarks = [self._benchmark(peers, operation) for operation in operations]
        except _Unusable as cause:
            transport.why_not, transport.is_faulty = f"peer memory failed its proof ({cause})", True
            return self._release()
        for operation, benchmark in zip(operations, transport.benchmarks, strict=True):
            peers.limits[operation] = channels_for(benchmark.peer_bytes)
        if any(benchmark.peer_bytes for benchmark in transport.benchmarks):
            group.peers = peers
        else:
            self._release()

    def _together(self, work: Callable[[], T], kind: type[T]) -> list[T]:
        """Every rank's result."""
        result = failure = None
        try:
            result = work()
        except Exception as error:
            failure = f"rank {self._group.ranks[self._group.rank]}: {quote(error).splitlines()[0]}"
        either: Any = tuple[kind | None, str | None]  # type: ignore[valid-type]
        results, failures = zip(*self._group.share((result, failure), either), strict=True)
        if any(failures):
            # A rank that raised also makes the others' polls run out.
            raise _Unusable(min(filter(None, failures), key=lambda text: TimeoutError.__name__ in text))
        return list(results)

    def _connect(self) -> PeerMemory:
        group, made = self._group, list[PeerMemory]()
        handles = self._together(lambda: self._buffer.allocate(inbox_bytes(group.size)), bytes)

        def connect() -> None:
            mailbox = Mailbox.of(self._buffer.map(handles, group.rank), group.rank, self._workload.device)
            mailbox.set_timeout(PROOF_SECONDS, fatal=False)
            made.append(PeerMemory(mailbox))

        self._together(connect, type(None))
        return made[0]

    def _cases(self, operation: Operation) -> dict[int, CollectiveCall]:
        """By the channels that they use, smallest first."""
        token_bytes = self._workload.token_bytes(operation)
        if operation is Operation.ADD_NORM:  # where each token begins a channel
            token_bytes = channels_for(token_bytes) * CHANNEL_PAYLOAD
        counts = sorted({1, *(max(size * CHANNEL_PAYLOAD // token_bytes, 1) for size in SIZES)})
        return {
            channels_for(tokens * token_bytes): CollectiveCall(operation, tokens, self._workload) for tokens in counts
        }

    def _variants(self, operation: Operation) -> list[CollectiveCall]:
        return [CollectiveCall(operation, 1, workload) for workload in self._workload.variants(operation)]

    @contextmanager
    def _through(self, peers: PeerMemory, operation: Operation) -> Iterator[None]:
        peers.limits.clear()
        self._group.peers, peers.limits[operation] = peers, CHANNELS
        try:
            yield
        finally:
            self._group.peers = None

    def _compile(self, peers: PeerMemory, operations: list[Operation]) -> None:
        """No rank may wait in a poll for another's compiler."""
        if self._workload.device.type != "cuda":
            return
        with precompiling(self._workload.device):
            for operation in operations:
                for case in (CollectiveCall(operation, 1, self._workload), *self._variants(operation)):
                    if self._takes(peers, case):
                        with self._through(peers, operation):
                            case.run(self._group, case.inputs(self._group.rank, self._group.size, 0))

    def _takes(self, peers: PeerMemory, case: CollectiveCall) -> bool:
        with self._through(peers, case.operation):
            return peers.serves(case.operation, case.inputs(self._group.rank, self._group.size, 0)[0])

    def _benchmark(self, peers: PeerMemory, operation: Operation) -> Benchmark:
        """Peer memory serves up to the last size before the first at which it loses."""
        benchmark = Benchmark(str(operation), 0.0, 0.0)
        for channels, case in self._cases(operation).items():
            if not self._takes(peers, case):
                break
            nccl, peer = self._nccl_seconds(case), self._peer_seconds(peers, case)
            if not benchmark.nccl_seconds:
                benchmark.peer_seconds, benchmark.nccl_seconds = peer, nccl
            if not peer_wins(peer, nccl):
                break
            benchmark.peer_bytes = channels * CHANNEL_PAYLOAD
        for case in self._variants(operation):
            if benchmark.peer_bytes and self._takes(peers, case):
                self._peer_seconds(peers, case)
        return benchmark

    def _nccl_seconds(self, case: CollectiveCall) -> float:
        group = self._group
        outcomes = self._together(partial(run_trial, case, group), CollectiveTrial)
        if fault := describe_fault(outcomes, case, group):
            raise wrong_collective(self._transport.group, group, fault)
        return max(each.seconds for each in outcomes)

    def _peer_seconds(self, peers: PeerMemory, case: CollectiveCall) -> float:
        def trial() -> CollectiveTrial:
            with self._through(peers, case.operation):
                outcome = run_trial(case, self._group)
            if (late := peers.mailbox.late_rank) is not None:
                raise TimeoutError(f"{_gave_up(self._group, late, PROOF_SECONDS)}, in the {case.operation}")
            return outcome

        outcomes = self._together(trial, CollectiveTrial)
        if fault := describe_fault(outcomes, case, self._group):
            raise _Unusable(fault)
        return max(each.seconds for each in outcomes)

    def _release(self) -> None:
        if self._workload.device.type == "cuda":
            try:
                torch.cuda.synchronize()
            except RuntimeError as error:
                raise Refusal(
                    f"{self._transport}, and the GPU cannot be used after that. {quote(error).splitlines()[0]}",
                    "Start with --disable-custom-all-reduce.",
                ) from None
        # A buffer that cannot be released costs only its memory.
        with suppress(_Unusable):
            self._together(lambda: None, type(None))  # no rank's kernels write to this one's any longer
            self._together(self._buffer.unmap, type(None))
            self._together(self._buffer.free, type(None))


def peer_wins(peer_seconds: float, nccl_seconds: float) -> bool:
    return peer_seconds < nccl_seconds
