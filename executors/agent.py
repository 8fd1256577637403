"""The agent of a `--headless` host: joins the head, and runs the ranks that it asks for.

The ranks live no longer than the connection. So after any break, both ends start afresh and have nothing to reconcile.
"""

import logging
import math
import queue
import socket
import time
from collections.abc import Callable
from contextlib import closing

import msgspec
import zmq
from msgspec import structs

from dist_engine.config.hosts import SECRET
from dist_engine.errors import EngineFailure, Refusal, quote
from dist_engine.executors.base import Exited, Program
from dist_engine.executors.channels import Keys
from dist_engine.executors.host_protocol import (
    POLL_MILLISECONDS,
    Admitted,
    Ended,
    Frozen,
    Host,
    Refused,
    Shutdown,
    StartRanks,
    StopRanks,
    ToAgent,
    ToHead,
    monitored,
    name_ranks,
    open_host_socket,
)
from dist_engine.executors.network import tcp_endpoint
from dist_engine.executors.supervisor import Supervisor

log = logging.getLogger("dist_engine")

_CONNECT_SECONDS = 2.0
_RETRY_SECONDS = 0.5
_ZEROMQ_GREETING = b"\xff"
# CURVE tells a client with the wrong key nothing, and one handshake can also break because the head has just ended.
_MAX_BROKEN_HANDSHAKES = 3


class Agent:
    """Runs one host's ranks. `localize` fits the head's program to this host. The agent finds `host.ip` itself."""

    def __init__(self, host: Host, head: tuple[str, int], keys: Keys, localize: Callable[[Program], Program]) -> None:
        self._host = host
        self._head = head
        self._keys = keys
        self._localize = localize
        self._where = f"{head[0]} port {head[1]}"
        self._deadline = math.inf
        self._broken_handshakes = 0

    def run(self, timeout: float, rejoin: bool = True) -> None:
        """Serve the head until it shuts down.

        `timeout` limits only the first join: a head that was lost may always return. Without `rejoin`, to lose the
        head is a failure.
        """
        self._deadline = time.monotonic() + timeout
        with zmq.Context() as context:
            while True:
                own_ip, head_ip = self._find_head(timeout)
                endpoint = tcp_endpoint(head_ip, self._head[1])
                with open_host_socket(context, zmq.DEALER, endpoint, self._keys) as connection:
                    has_shut_down = self._serve(connection, endpoint, structs.replace(self._host, ip=own_ip), rejoin)
                if has_shut_down:
                    return
                time.sleep(_RETRY_SECONDS)

    def _find_head(self, timeout: float) -> tuple[str, str]:
        """Wait until ZeroMQ answers at the head, whose name may not resolve yet. Returns our address and its."""
        logged = ""
        while True:
            try:
                with socket.create_connection(self._head, _CONNECT_SECONDS) as probe:
                    if probe.recv(1) == _ZEROMQ_GREETING:
                        return probe.getsockname()[0], probe.getpeername()[0]
                seen = "What answers there is no dist-engine"
            except (OSError, UnicodeError) as error:
                seen = quote(error)
            if time.monotonic() > self._deadline:
                raise Refusal(
                    f"The head at {self._where} could not be reached within {timeout:g} seconds. {seen}.",
                    "Start it with the same address and port, open that port to this host, or raise --startup-timeout.",
                )
            if seen != logged:
                log.info("Waiting for the head at %s. %s", self._where, seen)
                logged = seen
            time.sleep(_RETRY_SECONDS)

    def _serve(self, connection: zmq.Socket, endpoint: str, host: Host, rejoin: bool) -> bool:
        """Serve for as long as one connection lasts. Returns whether the head has shut down."""
        exits: queue.SimpleQueue[Exited] = queue.SimpleQueue()
        reported_frozen: list[int] = []
        running: set[tuple[int, int]] = set()  # the rank and attempt of each start that the head has not stopped
        admitted = False
        connection.reconnect_ivl = -1  # never reconnect
        with (
            monitored(connection, zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED) as disconnects,
            closing(Supervisor(host.gpus, exits.put)) as supervisor,
        ):
            connection.connect(endpoint)
            _send(connection, host)
            # Until the connection has closed, and its last message is read.
            while connection.poll(POLL_MILLISECONDS) or not disconnects.poll(0):
                match _receive(connection):
                    case Admitted():
                        admitted = True
                        self._deadline = math.inf
                        self._broken_handshakes = 0
                        log.info("Joined the head at %s from %s, for %s", self._where, host.ip, name_ranks(host.ranks))
                    case Refused(reason):
                        raise Refusal(f"The head at {self._where} refuses this host. {reason}")
                    case StartRanks(addresses, program):
                        started = name_ranks(range(addresses[0].rank, addresses[-1].rank + 1))
                        log.info("Starting %s. The head logs the progress", started)
                        running |= {(address.rank, address.attempt) for address in addresses}
                        supervisor.start(addresses, self._localize(program))
                    case StopRanks(ranks):
                        running = {(rank, attempt) for rank, attempt in running if rank not in ranks}
                        supervisor.stop(ranks)
                    case Shutdown():
                        log.info("The head has shut down")
                        return True
                while not exits.empty():
                    exited = exits.get()
                    _send(connection, Ended(exited))
                    if (exited.rank, exited.attempt) in running:
                        log.warning("Rank %d %s", exited.rank, exited.how)
                frozen = supervisor.frozen_ranks()
                if frozen != reported_frozen:
                    _send(connection, Frozen(frozen))
                    reported_frozen = frozen
        if not admitted:
            self._on_broken_handshake()
        elif rejoin:
            log.warning("Lost the head at %s, and ended this host's ranks. Waiting for it to return", self._where)
        else:
            raise EngineFailure(f"Lost the head at {self._where}: it was killed, or its link went silent.")
        return False

    def _on_broken_handshake(self) -> None:
        self._broken_handshakes += 1
        if self._broken_handshakes >= _MAX_BROKEN_HANDSHAKES:
            raise Refusal(
                f"The head at {self._where} breaks off the handshake: its {SECRET} is not this host's.",
                "Set the same secret on every host, and check that the port is this engine's.",
            )


def _receive(connection: zmq.Socket) -> ToAgent | None:
    return msgspec.msgpack.decode(connection.recv(), type=ToAgent) if connection.poll(0) else None


def _send(connection: zmq.Socket, message: ToHead) -> None:
    if connection.poll(0, zmq.POLLOUT):  # or the connection has closed, which the caller is about to see
        connection.send(msgspec.msgpack.encode(message), zmq.NOBLOCK)
