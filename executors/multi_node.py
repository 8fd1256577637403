"""Ranks on several hosts with no Ray: as child processes here, and under an agent on each `--headless` host."""

import ipaddress
import queue
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import zmq
from msgspec import structs

from dist_engine.errors import Refusal, quote
from dist_engine.executors.base import Executor, Exited, Program
from dist_engine.executors.channels import RankAddress, RouterSocket
from dist_engine.executors.host_protocol import Host, StartRanks, StopRanks
from dist_engine.executors.network import LOOPBACK, every_interface, source_address, tcp_endpoint
from dist_engine.executors.roster import Roster
from dist_engine.executors.supervisor import Supervisor


@dataclass(eq=False)
class _PendingStart:
    """A start that waits for its hosts to join."""

    ranks: Sequence[int]
    attempt: int
    program: Program
    deadline: float


class MultiNodeExecutor(Executor):
    """Takes over a roster, which hosts may still join. A start waits up to `host_timeout` seconds for its hosts.

    The roster has a thread of its own, since hosts come and go while the coordinator's is busy with start-up.
    A head that is known only by name has no `head.ip`. It listens everywhere, and finds its address by the route.
    """

    shares_files = False

    def __init__(self, head: Host, roster: Roster, num_ranks: int, host_timeout: float) -> None:
        self._head = head
        self._roster = roster
        self._num_ranks = num_ranks
        self._host_timeout = host_timeout
        # Agents get these over their own connections. Being new, they shut out the ranks of an earlier head.
        self._keys = zmq.curve_keypair()
        self.router_socket = RouterSocket(tcp_endpoint(head.ip or every_interface()), self._keys)
        self._port = int(self.router_socket.endpoint.rpartition(":")[2])
        self._supervisor = Supervisor(head.gpus, self.router_socket.post)
        self._calls: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()  # for the roster's thread
        self._pending: list[_PendingStart] = []
        self._attempts: dict[int, int] = {}  # of the ranks that were started and not stopped
        self._lost: dict[int, Host] = {}  # by rank
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._serve, name="hosts", daemon=True)
        self._thread.start()

    def start(self, ranks: Sequence[int], attempt: int, program: Program) -> None:
        pending = _PendingStart(ranks, attempt, program, time.monotonic() + self._host_timeout)
        self._calls.put(lambda: self._pending.append(pending))

    def stop(self, ranks: Sequence[int]) -> None:
        self._calls.put(lambda: self._stop(ranks))

    def check_size(self, num_ranks: int) -> None:
        if num_ranks > self._num_ranks:
            raise Refusal(
                f"That size has {num_ranks} ranks, and this engine's hosts were given {self._num_ranks}.",
                "To take in further hosts, use --distributed-executor-backend ray.",
            )

    def unplaced_ranks(self) -> set[int]:
        return set(self._roster.missing(range(self._num_ranks)))

    def frozen_ranks(self) -> list[int]:
        return self._supervisor.frozen_ranks() + self._roster.frozen_ranks()

    def close(self) -> None:
        self._closing.set()
        self._thread.join()
        self._roster.close()
        self._supervisor.close()
        self.router_socket.close()

    def _serve(self) -> None:
        while not self._closing.is_set():
            for host in self._roster.turn(self._on_exit):
                self._on_loss(host)
            while not self._calls.empty():
                self._calls.get()()
            for start in list(self._pending):
                if self._try_to_launch(start):
                    self._pending.remove(start)

    def _on_exit(self, host: Host, exited: Exited) -> None:
        self.router_socket.post(replace(exited, how=f"on {host} {exited.how}"))

    def _on_loss(self, host: Host) -> None:
        self._lost |= dict.fromkeys(host.ranks, host)
        for rank in host.ranks:
            if rank in self._attempts:
                attempt = self._attempts.pop(rank)
                self.router_socket.post(Exited(rank, attempt, f"was lost with its host {host}"))

    def _try_to_launch(self, start: _PendingStart) -> bool:
        """Start the ranks if they all have hosts, or give up at the deadline. Returns whether it did either."""
        missing = self._roster.missing(start.ranks)
        if missing:
            if time.monotonic() < start.deadline:
                return False
            lost = self._lost.get(missing[0])
            awaited = f"its host {lost} to return" if lost else "its host to join"
            how = f"waited {self._host_timeout:g} seconds for {awaited}"
            self.router_socket.post(Exited(missing[0], start.attempt, how))
            return True
        try:
            self._launch(start)
        except OSError as error:  # the route to a host has gone
            self.router_socket.post(Exited(start.ranks[0], start.attempt, f"could not be started ({quote(error)})"))
        return True

    def _launch(self, start: _PendingStart) -> None:
        self._attempts |= dict.fromkeys(start.ranks, start.attempt)
        hosts = {connection: host for connection, host in self._roster.hosts.items() if host.runs_any(start.ranks)}
        # The head's own ranks need an address that their peers on other machines can reach.
        remote_ips = [host.ip for host in hosts.values() if not ipaddress.ip_address(host.ip).is_loopback]
        head_ip = self._address_toward(remote_ips[0] if remote_ips else LOOPBACK)
        head = structs.replace(self._head, ip=head_ip)
        self._supervisor.start(self._addresses(head, start), start.program)
        for connection, host in hosts.items():
            self._roster.send(connection, StartRanks(self._addresses(host, start), start.program))

    def _address_toward(self, peer: str) -> str:
        return self._head.ip or source_address(peer)

    def _addresses(self, host: Host, start: _PendingStart) -> list[RankAddress]:
        coordinator = tcp_endpoint(self._address_toward(host.ip), self._port)
        name = f"{self.router_socket.engine_id} {host.first_rank}"
        return [
            RankAddress(
                rank, start.attempt, coordinator, gpu, host.ip, keys=self._keys, host=name, ranks_on_host=len(host.gpus)
            )
            for rank, gpu in zip(host.ranks, host.gpus, strict=True)
            if rank in start.ranks
        ]

    def _stop(self, ranks: Sequence[int]) -> None:
        self._pending = [start for start in self._pending if set(start.ranks).isdisjoint(ranks)]
        for rank in ranks:
            self._attempts.pop(rank, None)
        self._supervisor.stop(ranks)
        for connection in self._roster.hosts:
            self._roster.send(connection, StopRanks(list(ranks)))
