"""The head's end of its connections to the agents: admits hosts, refuses them, and notices their loss."""

import logging
import time
from collections.abc import Callable, Iterable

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
_FAREWELL_SECONDS = 5.0


class Roster:
    """One thread at a time may use it. No host that is refused, and no stranger, can end the head."""

    def __init__(self, own: Host, endpoint: str, keys: Keys) -> None:
        self._own, self.facts = own, dict(own.facts)
        self.hosts: dict[bytes, Host] = {}  # by connection
        self.frozen: dict[bytes, list[int]] = {}
        self.last_refusal = ""
        self._applicants: dict[bytes, tuple[Host, float]] = {}  # each with the end of its wait for ranks that are taken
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
        hosts = [self._own, *self.hosts.copy().values()]
        present = {rank for host in hosts for rank in host.ranks}
        return [rank for rank in ranks if rank not in present]

    def send(self, connection: bytes, message: ToAgent) -> bool:
        """Returns whether the connection is open."""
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
                    self._applicants[connection] = host, time.monotonic() + _TAKEOVER_SECONDS
                case Ended(exited) if connection in self.hosts:
                    on_exit(self.hosts[connection], exited)
                case Frozen(ranks) if connection in self.hosts:
                    self.frozen[connection] = ranks
        while self._failed_handshakes.poll(0):
            if recv_monitor_message(self._failed_handshakes)["value"] in _WRONG_KEYS:
                self._note_refusal(f"A process was refused, since its {SECRET} is not the head's.")
        lost = [self._drop(connection) for connection in list(self.hosts) if not self.send(connection, StopRanks([]))]
        for connection, (host, deadline) in list(self._applicants.items()):
            self._consider(connection, host, deadline)
        return lost

    def _decode(self, connection: bytes, data: bytes) -> ToHead | None:
        try:
            return msgspec.msgpack.decode(data, type=ToHead)
        except msgspec.MsgspecError as error:
            self._refuse(connection, "A host", f"It runs another version of dist-engine than the head: {error}.")
            return None

    def _drop(self, connection: bytes) -> Host:
        self.frozen.pop(connection, None)
        host = self.hosts.pop(connection)
        log.warning("Lost host %s, with %s", host, name_ranks(host.ranks))
        return host

    def _consider(self, connection: bytes, host: Host, deadline: float) -> None:
        reasons = [
            f"Its {name} is {value}, and the engine's is {self.facts[name]}."
            for name, value in host.facts.items()
            if self.facts.get(name, value) != value
        ]
        holder = next((each for each in (self._own, *self.hosts.values()) if set(each.ranks) & set(host.ranks)), None)
        if holder and not reasons:
            if holder is not self._own and time.monotonic() < deadline:
                return
            reasons.append(
                f"It would run {name_ranks(host.ranks)}, and {'the head' if holder is self._own else holder} runs "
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
        """The agents hang up first, since a socket that does not reconnect drops what it has not read by then."""
        told = [connection for connection in self.hosts if self.send(connection, Shutdown())]
        deadline = time.monotonic() + _FAREWELL_SECONDS
        while told and time.monotonic() < deadline:
            if self._router.poll(POLL_MILLISECONDS):
                self._router.recv_multipart()  # a connection counts as open until its last message is read
            told = [connection for connection in told if self.send(connection, StopRanks([]))]
        self._router.disable_monitor()
        self._context.destroy(linger=0)
