"""At start-up, a group maps its peers' memory, proves it, and times it against NCCL. Its ranks then choose alike.

Whatever fails on one rank, all of them hear of it through the store, and NCCL serves.
"""

import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from types import NoneType
from typing import Any, TypeVar

import torch
from msgspec import Struct

from dist_engine.config.engine import EngineConfig
from dist_engine.errors import EngineFailure, Refusal, quote
from dist_engine.kernels.mailbox import CHANNEL_PAYLOAD, CHANNELS, EXPERT_CHANNELS, Mailbox, channels_for, inbox_bytes
from dist_engine.kernels.precompile import precompiling
from dist_engine.parallel.cuda_ipc import SharedBuffer
from dist_engine.parallel.exchange_trials import call_of
from dist_engine.parallel.groups import Group, Groups
from dist_engine.parallel.peer_memory import Operation, PeerMemory
from dist_engine.parallel.selftest import Announce, prove_groups, wrong_collective
from dist_engine.parallel.trials import CollectiveCall, CollectiveTrial, describe_fault, run_trial, slowest_seconds
from dist_engine.parallel.workload import CollectiveWorkload

T = TypeVar("T")

DEVICES = ("cuda",)
_MAX_RANKS = 8  # each rank's words take registers of their own
# The sizes that are tried, in channels, after that of one token and as far as a group has channels.
SIZES = (64, 128, 256, 512, CHANNELS, EXPERT_CHANNELS)
PROOF_SECONDS = 10.0
# A poll gives up a little before the coordinator would, since it can name the rank that it waits for.
_SHARE_OF_STALL_TIMEOUT = 0.8
_TP_OPERATIONS = (Operation.ALL_REDUCE, Operation.ADD_NORM, Operation.ALL_GATHER)
_DCP_OPERATIONS = (Operation.ALL_GATHER, Operation.GATHER_HEADS, Operation.MERGE)


class Benchmark(Struct):
    """Peer memory against NCCL, for one operation."""

    operation: str
    # For one token, on the slowest rank. They stay 0 if the kernel does not take the shape.
    peer_seconds: float = 0.0
    nccl_seconds: float = 0.0
    peer_bytes: int = 0  # the largest call that peer memory serves

    def __str__(self) -> str:
        winner = f"peer memory up to {self.peer_bytes >> 10} KiB" if self.peer_bytes else "NCCL"
        if not self.nccl_seconds:
            return f"{self.operation}: {winner} (the kernel does not take this shape)"
        times = f"one token takes {self.peer_seconds * 1e6:.1f} µs, and {self.nccl_seconds * 1e6:.1f} through NCCL"
        return f"{self.operation}: {winner} ({times})"


class Transport(Struct):
    """What serves a group, for the start-up log."""

    group: str
    ranks: str
    benchmarks: list[Benchmark] = []
    why_unused: str | None = None  # why peer memory is not used
    is_faulty: bool = False  # peer memory could be mapped, and failed its proof

    def __str__(self) -> str:
        name = f"The {self.group} group of {self.ranks}"
        if self.why_unused:
            return f"{name} uses NCCL alone: {self.why_unused}"
        return "\n  ".join([f"{name} has proven peer memory, and timed it against NCCL:", *map(str, self.benchmarks)])


class _Unusable(Exception):
    """Peer memory cannot be used. All ranks of a group raise this together."""


def peer_operations(group: Group, groups: Groups) -> list[Operation]:
    """The operations that peer memory could serve in a group. One group can be both the TP and the DCP group."""
    operations: list[Operation] = []
    if group is groups.tp:
        operations += _TP_OPERATIONS
    if group is groups.dcp:
        operations += _DCP_OPERATIONS
    if group is groups.dp:
        operations.append(Operation.EXCHANGE_IN_SLOTS)
    return list(dict.fromkeys(operations))


def prepare_groups(
    config: EngineConfig, groups: Groups, workload: CollectiveWorkload, address: str, announce: Announce
) -> list[Transport]:
    """Prove every group, and give it `peers` where those win. `address` is that of this rank's host."""
    prove_groups(groups, workload.device, announce)
    if workload.device.type not in DEVICES:
        return []
    transports = []
    for name, group in groups.named():
        transport = Transport(name, str(group))
        if config.settings.disable_custom_all_reduce:
            transport.why_unused = "--disable-custom-all-reduce is set"
        elif group is groups.dp and config.deterministic:
            transport.why_unused = "--deterministic sums the experts' outputs in fixed point"
        elif _count_hosts(group, address) > 1:
            transport.why_unused = "its ranks are on several hosts"
        elif group.size > _MAX_RANKS:
            transport.why_unused = f"peer memory is for up to {_MAX_RANKS} ranks"
        else:
            announce(f"timing peer memory in the {name} group of {group}")
            channels = EXPERT_CHANNELS if group is groups.dp else CHANNELS
            _PeerMemorySetup(group, workload, transport, channels).run(peer_operations(group, groups))
        if group.peers:  # from here on, a rank can be late by as long as it compiles
            group.peers.mailbox.set_timeout(config.settings.startup_timeout, fatal=True)
        transports.append(transport)
    return transports


def _count_hosts(group: Group, address: str) -> int:
    """All ranks of the group call this together."""
    hosts = group.share(f"{socket.gethostname()} {address}", str)
    return len(set(hosts))


@contextmanager
def bounded_polls(groups: Groups, stall_timeout: float) -> Iterator[None]:
    """Limit how long the step loop's kernels wait for a peer.

    A poll that times out ends the CUDA context. This replaces the error that follows with one that names the peer.
    """
    seconds = stall_timeout * _SHARE_OF_STALL_TIMEOUT
    mailboxes = {group: group.peers.mailbox for group in (groups.tp, groups.dcp, groups.dp) if group.peers}
    for mailbox in mailboxes.values():
        mailbox.set_timeout(seconds, fatal=True)
    try:
        yield
    except Exception as error:
        for group, mailbox in mailboxes.items():
            if mailbox.late_rank is not None:
                raise EngineFailure(
                    _timeout_message(group, mailbox.late_rank, seconds) + ", in a collective."
                ) from error
        raise


def _timeout_message(group: Group, late_rank: int, seconds: float) -> str:
    return f"Rank {group.ranks[group.rank]} waited {seconds:g} s for rank {group.ranks[late_rank]}"


class _PeerMemorySetup:
    """Maps, proves and benchmarks a group's peer memory. Every rank runs the same steps, in the same order."""

    def __init__(self, group: Group, workload: CollectiveWorkload, transport: Transport, channels: int) -> None:
        self._group = group
        self._channels = channels
        self._workload = workload
        self._transport = transport
        self._buffer = SharedBuffer()

    def run(self, operations: list[Operation]) -> None:
        """Set `group.peers` if peer memory wins anywhere, and record the outcome in `transport`."""
        transport = self._transport
        try:
            peers = self._connect()
        except _Unusable as cause:
            transport.why_unused = f"its ranks cannot map each other's memory ({cause})"
            self._release()
            return
        try:
            self._on_all_ranks(partial(self._compile, peers, operations))
            transport.benchmarks = [self._benchmark(peers, operation) for operation in operations]
        except _Unusable as cause:
            transport.why_unused = f"peer memory failed its proof ({cause})"
            transport.is_faulty = True
            self._release()
            return
        for operation, benchmark in zip(operations, transport.benchmarks, strict=True):
            peers.max_channels[operation] = channels_for(benchmark.peer_bytes)
        if any(benchmark.peer_bytes for benchmark in transport.benchmarks):
            self._group.peers = peers
        else:
            self._release()

    def _on_all_ranks(self, work: Callable[[], T], result_type: Any = NoneType) -> list[T]:
        """Run `work`, and return every rank's result. If it raises on any rank, `_Unusable` is raised on all."""
        group = self._group
        result = None
        failure = None
        try:
            result = work()
        except Exception as error:
            failure = f"rank {group.ranks[group.rank]}: {quote(error).splitlines()[0]}"
        shared_type: Any = tuple[result_type | None, str | None]
        results, failures = zip(*group.share((result, failure), shared_type), strict=True)
        causes = [failure for failure in failures if failure]
        if causes:
            # A rank that raises also makes the others' polls time out, so any other error is the likelier cause.
            root_causes = [cause for cause in causes if TimeoutError.__name__ not in cause]
            raise _Unusable((root_causes or causes)[0])
        return list(results)

    def _connect(self) -> PeerMemory:
        """Allocate this rank's inbox, and map the others'."""
        group = self._group
        handles = self._on_all_ranks(lambda: self._buffer.allocate(inbox_bytes(group.size, self._channels)), bytes)
        peers = None

        def map_inboxes() -> None:
            nonlocal peers
            inboxes = self._buffer.map(handles, group.rank)
            mailbox = Mailbox.of(inboxes, group.rank, self._workload.device, self._channels)
            mailbox.set_timeout(PROOF_SECONDS, fatal=False)
            peers = PeerMemory(mailbox)

        self._on_all_ranks(map_inboxes)
        assert peers is not None
        return peers

    def _calls_by_channels(self, operation: Operation) -> dict[int, CollectiveCall]:
        """The calls to benchmark, by the number of channels that they use, smallest first."""
        token_bytes = self._workload.token_bytes(operation)
        if operation in (Operation.ADD_NORM, Operation.EXCHANGE_IN_SLOTS):  # where each token begins a channel
            token_bytes = channels_for(token_bytes) * CHANNEL_PAYLOAD
        sizes = [channels for channels in SIZES if channels <= self._channels]
        token_counts = {max(channels * CHANNEL_PAYLOAD // token_bytes, 1) for channels in sizes}
        calls = {}
        for tokens in sorted({1, *token_counts}):
            calls[channels_for(tokens * token_bytes)] = call_of(operation, tokens, self._workload, self._group)
        return calls

    def _variants(self, operation: Operation) -> list[CollectiveCall]:
        return [CollectiveCall(operation, 1, workload) for workload in self._workload.variants(operation)]

    @contextmanager
    def _through_peers(self, peers: PeerMemory, operation: Operation) -> Iterator[None]:
        """Meanwhile, peer memory serves this one operation at every size that its kernel takes."""
        peers.max_channels.clear()
        peers.max_channels[operation] = self._channels
        self._group.peers = peers
        try:
            yield
        finally:
            self._group.peers = None

    def _compile(self, peers: PeerMemory, operations: list[Operation]) -> None:
        """Compile every kernel before any runs, so that no rank waits in a poll for another's compiler."""
        if self._workload.device.type != "cuda":
            return
        group = self._group
        with precompiling(self._workload.device):
            for operation in operations:
                for call in (call_of(operation, 1, self._workload, group), *self._variants(operation)):
                    if self._kernel_takes(peers, call):
                        with self._through_peers(peers, operation):
                            call.run(group, call.inputs(group.rank, group.size, seed=0))

    def _kernel_takes(self, peers: PeerMemory, call: CollectiveCall) -> bool:
        with self._through_peers(peers, call.operation):
            return call.is_served_by_peers(self._group)

    def _benchmark(self, peers: PeerMemory, operation: Operation) -> Benchmark:
        """Prove and time growing sizes. Peer memory serves those below the first at which it loses."""
        benchmark = Benchmark(str(operation))
        for channels, call in self._calls_by_channels(operation).items():
            if not self._kernel_takes(peers, call):
                break
            nccl_seconds = self._try_nccl(call)
            peer_seconds = self._try_peers(peers, call)
            if not benchmark.nccl_seconds:  # the smallest size
                benchmark.peer_seconds = peer_seconds
                benchmark.nccl_seconds = nccl_seconds
            if not peer_wins(peer_seconds, nccl_seconds):
                break
            benchmark.peer_bytes = channels * CHANNEL_PAYLOAD
        for call in self._variants(operation):
            if benchmark.peer_bytes and self._kernel_takes(peers, call):
                self._try_peers(peers, call)  # only as a proof
        return benchmark

    def _try_nccl(self, call: CollectiveCall) -> float:
        """Prove a call through NCCL, and return its seconds. A fault is a refusal, since there is no fallback."""
        group = self._group
        trials = self._on_all_ranks(partial(run_trial, call, group), CollectiveTrial)
        fault = describe_fault(trials, call, group)
        if fault:
            raise wrong_collective(self._transport.group, group, fault)
        return slowest_seconds(trials)

    def _try_peers(self, peers: PeerMemory, call: CollectiveCall) -> float:
        """Prove a call through peer memory, and return its seconds."""
        group = self._group

        def run_through_peers() -> CollectiveTrial:
            with self._through_peers(peers, call.operation):
                trial = run_trial(call, group)
            late_rank = peers.mailbox.late_rank
            if late_rank is not None:
                raise TimeoutError(f"{_timeout_message(group, late_rank, PROOF_SECONDS)}, in the {call.operation}")
            return trial

        trials = self._on_all_ranks(run_through_peers, CollectiveTrial)
        fault = describe_fault(trials, call, group)
        if fault:
            raise _Unusable(fault)
        return slowest_seconds(trials)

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
            self._on_all_ranks(lambda: None)  # a barrier: no rank's kernels write to this one's inbox any longer
            self._on_all_ranks(self._buffer.unmap)
            self._on_all_ranks(self._buffer.free)


def peer_wins(peer_seconds: float, nccl_seconds: float) -> bool:
    return peer_seconds < nccl_seconds
