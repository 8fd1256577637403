"""The head's end of its connections to the agents: admits hosts, refuses them, and notices their loss."""

import logging
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

import msgspec
import zmq
from zmq.utils.monitor import recv_monitor_message

from dist_engine.config.hosts import SECRET
from dist_engine.errors import Refusal, quote
from dist_engine.executors.base import Exited
from dist_engine.executors.channels import Keys
from dist_engine.executors.host_protocol import (
    POLL_MILLISECONDS,
    SILENT_SECONDS,
    Admitted,
    Ended,
    Frozen,
    Host,
    Refused,
    Shutdown,
    StopRanks,
    ToAgent,
    ToHead,
    name_ranks,
    open_host_socket,
)

log = logging.getLogger("dist_engine")

_WRONG_KEYS = (zmq.PROTOCOL_ERROR_ZMTP_CRYPTOGRAPHIC, zmq.PROTOCOL_ERROR_ZMTP_MECHANISM_MISMATCH)
# A host that has just restarted can be back before its old connection is known to be dead.
_TAKEOVER_SECONDS = SILENT_SECONDS + 2
_SHUTDOWN_SECONDS = 5.0


class _Applicant(NamedTuple):
    """A host that asks to join."""

    host: Host
    deadline: float  # until when it waits for its ranks, if another host has them


class Roster:
    """The hosts that have joined. No host that is refused, and no stranger, can end the head.

    One thread at a time may use it.
    """

    def __init__(self, head: Host, endpoint: str, keys: Keys) -> None:
        self._head = head
        self.facts = dict(head.facts)
        self.hosts: dict[bytes, Host] = {}  # by connection
        self._frozen: dict[bytes, list[int]] = {}
        self.last_refusal = ""
        self._applicants: dict[bytes, _Applicant] = {}
        self._context = zmq.Context()
        self._router = open_host_socket(self._context, zmq.ROUTER, endpoint, keys)
        self._router.router_mandatory = True  # sending on a closed connection then raises
        self._failed_handshakes = self._router.get_monitor_socket(zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL)
        try:
            self._router.bind(endpoint)
        except zmq.ZMQError as error:
            self._context.destroy(linger=0)
            raise Refusal(
                f"Cannot listen for the other hosts on {endpoint}. {quote(error)}",
                "Choose another --master-port or --data-parallel-rpc-port.",
            ) from None

    def missing(self, ranks: Iterable[int]) -> list[int]:
        """Those of the ranks that have no host now. Any thread may ask."""
        hosts = [self._head, *self.hosts.copy().values()]
        present = {rank for host in hosts for rank in host.ranks}
        return [rank for rank in ranks if rank not in present]

    def frozen_ranks(self) -> list[int]:
        """The ranks that their agents report as stopped. Any thread may ask."""
        return [rank for ranks in list(self._frozen.values()) for rank in ranks]

    def send(self, connection: bytes, message: ToAgent) -> bool:
        """Send a message. Returns whether the connection is open."""
        try:
            self._router.send_multipart([connection, msgspec.msgpack.encode(message)], zmq.NOBLOCK)
        except zmq.ZMQError:
            return False
        return True

    def turn(self, on_exit: Callable[[Host, Exited], None] = lambda host, exited: None) -> list[Host]:
        """Wait briefly for news, and take it in. Returns the hosts that were lost."""
        self._router.poll(POLL_MILLISECONDS)
        while self._router.poll(0):
            connection, *_, data = self._router.recv_multipart()
            match self._decode(connection, data):
                case Host() as host:
                    self._applicants[connection] = _Applicant(host, time.monotonic() + _TAKEOVER_SECONDS)
                case Ended(exited) if connection in self.hosts:
                    on_exit(self.hosts[connection], exited)
                case Frozen(ranks) if connection in self.hosts:
                    self._frozen[connection] = ranks
        while self._failed_handshakes.poll(0):
            if recv_monitor_message(self._failed_handshakes)["value"] in _WRONG_KEYS:
                self._note_refusal(f"A process was refused, since its {SECRET} is not the head's.")
        lost = []
        for connection in list(self.hosts):
            if not self._is_open(connection):
                lost.append(self._drop(connection))
        for connection, (host, deadline) in list(self._applicants.items()):
            self._consider(connection, host, deadline)
        return lost

    def _is_open(self, connection: bytes) -> bool:
        """ZeroMQ tells only by failing to send, so this sends a message that does nothing."""
        return self.send(connection, StopRanks([]))

    def _decode(self, connection: bytes, data: bytes) -> ToHead | None:
        try:
            return msgspec.msgpack.decode(data, type=ToHead)
        except msgspec.MsgspecError as error:
            self._refuse(connection, "A host", f"It runs another version of dist-engine than the head: {error}.")
            return None

    def _drop(self, connection: bytes) -> Host:
        self._frozen.pop(connection, None)
        host = self.hosts.pop(connection)
        log.warning("Lost host %s, with %s", host, name_ranks(host.ranks))
        return host

    def _consider(self, connection: bytes, host: Host, deadline: float) -> None:
        """Admit an applicant, refuse it, or leave it waiting for the host that has its ranks to be found dead."""
        reasons = [
            f"Its {name} is {value}, and the engine's is {self.facts[name]}."
            for name, value in host.facts.items()
            if self.facts.get(name, value) != value
        ]
        holder = next((other for other in (self._head, *self.hosts.values()) if other.runs_any(host.ranks)), None)
        if holder and not reasons:
            if holder is not self._head and time.monotonic() < deadline:
                return
            holder_name = "the head" if holder is self._head else str(holder)
            reasons.append(
                f"It would run {name_ranks(host.ranks)}, and {holder_name} runs "
                f"{name_ranks(holder.ranks)}. Give each host its own --node-rank or --data-parallel-start-rank."
            )
        del self._applicants[connection]
        if reasons:
            self._refuse(connection, f"Host {host}", " ".join(reasons))
        elif self.send(connection, Admitted()):
            self.hosts[connection] = host
            self.facts |= host.facts  # a head with no ranks knows neither the device nor, it may be, the weights
            log.info("Host %s joined, for %s", host, name_ranks(host.ranks))

    def _refuse(self, connection: bytes, who: str, reason: str) -> None:
        self.send(connection, Refused(reason))
        self._note_refusal(f"{who} was refused. {reason}")

    def _note_refusal(self, refusal: str) -> None:
        if refusal != self.last_refusal:  # a stranger that keeps trying must not fill the log
            log.warning("%s", refusal)
        self.last_refusal = refusal

    def close(self) -> None:
        """Tell the agents to shut down, and wait for them to hang up.

        They must hang up first, since a socket that does not reconnect drops what it has not read by then.
        """
        for connection in self.hosts:
            self.send(connection, Shutdown())
        deadline = time.monotonic() + _SHUTDOWN_SECONDS
        while any(map(self._is_open, self.hosts)) and time.monotonic() < deadline:
            if self._router.poll(POLL_MILLISECONDS):
                self._router.recv_multipart()  # a connection counts as open until its last message is read
        self._router.disable_monitor()
        self._context.destroy(linger=0)
