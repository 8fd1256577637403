"""Ranks on several hosts with no Ray: as child processes here, and under an agent on each `--headless` host."""

import queue
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import zmq

from dist_engine.executors.base import Executor, Exited, Program
from dist_engine.executors.channels import RankAddress, Switchboard
from dist_engine.executors.host_protocol import Host, Start, Stop
from dist_engine.executors.network import tcp_endpoint
from dist_engine.executors.roster import Roster
from dist_engine.executors.supervisor import Supervisor


@dataclass(eq=False)
class _PendingStart:
    ranks: Sequence[int]
    attempt: int
    program: Program
    deadline: float


class MultiNodeExecutor(Executor):
    """Takes over a roster that all hosts have joined. A start waits up to `patience` seconds for a lost host.

    The roster has a thread of its own, since hosts come and go while the coordinator's is busy with start-up.
    """

    shares_files = False

    def __init__(self, own: Host, roster: Roster, patience: float) -> None:
        self._own, self._roster, self._patience = own, roster, patience
        # Agents get these over their own connections. Being new, they shut out the ranks of an earlier head.
        self._keys = zmq.curve_keypair()
        self.switchboard = Switchboard(tcp_endpoint(own.ip), self._keys)
        self._supervisor = Supervisor(own.gpus, self.switchboard.post)
        self._calls: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._pending: list[_PendingStart] = []
        self._attempts: dict[int, int] = {}  # of the ranks that were started and not stopped
        self._lost: dict[int, Host] = {}  # by rank
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._serve, name="hosts", daemon=True)
        self._thread.start()

    def start(self, ranks: Sequence[int], attempt: int, program: Program) -> None:
        pending = _PendingStart(ranks, attempt, program, time.monotonic() + self._patience)
        self._calls.put(lambda: self._pending.append(pending))

    def stop(self, ranks: Sequence[int]) -> None:
        self._calls.put(lambda: self._stop(ranks))

    def frozen_ranks(self) -> list[int]:
        remote = [rank for ranks in list(self._roster.frozen.values()) for rank in ranks]
        return self._supervisor.frozen_ranks() + remote

    def close(self) -> None:
        self._closing.set()
        self._thread.join()
        self._roster.close()
        self._supervisor.close()
        self.switchboard.close()

    def _serve(self) -> None:
        while not self._closing.is_set():
            for host in self._roster.turn(self._on_exit):
                self._on_loss(host)
            while not self._calls.empty():
                self._calls.get()()
            self._pending = [each for each in self._pending if not self._settle(each)]

    def _on_exit(self, host: Host, exited: Exited) -> None:
        self.switchboard.post(replace(exited, how=f"on {host} {exited.how}"))

    def _on_loss(self, host: Host) -> None:
        self._lost |= dict.fromkeys(host.ranks, host)
        for rank in host.ranks:
            if rank in self._attempts:
                self.switchboard.post(Exited(rank, self._attempts.pop(rank), f"was lost with its host {host}"))

    def _settle(self, start: _PendingStart) -> bool:
        """Start the ranks if they all have hosts, or give up at the deadline. Returns whether it did either."""
        if missing := self._roster.missing(start.ranks):
            if time.monotonic() < start.deadline:
                return False
            how = f"waited {self._patience:g} seconds for its host {self._lost[missing[0]]} to return"
            self.switchboard.post(Exited(missing[0], start.attempt, how))
            return True
        self._attempts |= dict.fromkeys(start.ranks, start.attempt)
        self._supervisor.start(self._addresses(self._own, start), start.program)
        for connection, host in self._roster.hosts.items():
            if addresses := self._addresses(host, start):
                self._roster.send(connection, Start(addresses, start.program))
        return True

    def _addresses(self, host: Host, start: _PendingStart) -> list[RankAddress]:
        return [
            RankAddress(rank, start.attempt, self.switchboard.endpoint, gpu, host.ip, keys=self._keys)
            for rank, gpu in zip(host.ranks, host.gpus, strict=True)
            if rank in start.ranks
        ]

    def _stop(self, ranks: Sequence[int]) -> None:
        self._pending = [each for each in self._pending if not set(each.ranks) & set(ranks)]
        for rank in ranks:
            self._attempts.pop(rank, None)
        self._supervisor.stop(ranks)
        for connection in self._roster.hosts:
            self._roster.send(connection, Stop(list(ranks)))
