"""Bytes over ZeroMQ: between the coordinator and each rank, and from one rank to another."""

import queue
import secrets
import socket
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import msgspec
import zmq

from dist_engine.executors.network import LOOPBACK, tcp_endpoint

Keys = tuple[bytes, bytes]  # a CURVE key pair: public, then secret
_MAX_MESSAGES_AT_ONCE = 1024


class RankAddress(msgspec.Struct, frozen=True):
    """Where one start of a rank runs, and how it reaches the others."""

    rank: int
    attempt: int  # counts the rank's starts, so that a dead process's last messages can be told apart
    coordinator: str
    gpu: int | None = None
    ip: str = LOOPBACK
    folder: str | None = None  # on one host: a private folder for the sockets
    keys: Keys | None = None  # between hosts: the engine's CURVE key pair
    host: str = ""  # names the rank's host and its engine, and is the same for all ranks that have both in common
    ranks_on_host: int = 1


def open_socket(context: zmq.Context, kind: int, endpoint: str, keys: Keys | None, server: bool) -> zmq.Socket:
    opened = context.socket(kind)
    opened.linger = 0
    # No limit on the queues. At one, a ROUTER would drop messages, and a leader would stall on a busy coordinator.
    opened.sndhwm = 0
    opened.rcvhwm = 0
    opened.ipv6 = endpoint.startswith("tcp://[")
    if keys:
        opened.tcp_keepalive = 1  # or the connections of a host that has vanished would stay open for good
        # A handshake needs the server's public key, which only this engine's processes get and which is never sent.
        opened.curve_publickey, opened.curve_secretkey = keys
        if server:
            opened.curve_server = True
        else:
            opened.curve_serverkey = keys[0]
    return opened


def _bind(opened: zmq.Socket, endpoint: str) -> str:
    opened.bind(endpoint)
    return opened.getsockopt_string(zmq.LAST_ENDPOINT)


def _identity(rank: int, attempt: int) -> bytes:
    return b"%d.%d" % (rank, attempt)


class RouterSocket:
    """The coordinator's end. One thread owns it; any thread may `post` to that thread."""

    def __init__(self, endpoint: str, keys: Keys | None = None) -> None:
        self.engine_id = secrets.token_hex(16)
        self._context = zmq.Context()
        self._router = open_socket(self._context, zmq.ROUTER, endpoint, keys, server=True)
        self.listen(endpoint)
        self._posted: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._wake_reader, self._wake_writer = socket.socketpair()
        self._wake_writer.setblocking(False)
        self._poller = zmq.Poller()
        self._poller.register(self._router, zmq.POLLIN)
        self._poller.register(self._wake_reader.fileno(), zmq.POLLIN)

    def listen(self, endpoint: str) -> None:
        """Bind the endpoint that new ranks connect to from now on. Those that are connected stay so."""
        self.endpoint = _bind(self._router, endpoint)

    def post(self, event: Any) -> None:
        """Queue an event for `events`, and wake the thread that is in `wait`."""
        self._posted.put(event)
        with suppress(OSError):  # a full socket wakes its reader already, and a closed one has none
            self._wake_writer.send(b"!")

    def send(self, rank: int, attempt: int, data: bytes) -> None:
        self._router.send_multipart([_identity(rank, attempt), data])

    def send_to_all(self, attempts: Mapping[int, int], data: bytes) -> None:
        """Send one message to several ranks, each at its attempt. Their queues share one copy of it."""
        # Not Python's own bytes: pyzmq frees those by a thread that needs the GIL, and thousands at once can deadlock.
        frame = zmq.Frame(data, copy=True)
        for rank, attempt in attempts.items():
            self._router.send_multipart([_identity(rank, attempt), frame])

    def wait(self, timeout: float) -> None:
        """Wait for a message or a posted event, for up to `timeout` seconds."""
        milliseconds = int(max(timeout, 0) * 1000) + 1  # rounded up, so that the caller's deadline has passed
        readable = dict(self._poller.poll(milliseconds))
        if self._wake_reader.fileno() in readable:
            self._wake_reader.recv(1 << 16)

    def events(self) -> list[Any]:
        return [self._posted.get() for _ in range(self._posted.qsize())]

    def messages(self) -> Iterator[tuple[int, int, bytes]]:
        """Yield (rank, attempt, message) for what has come. Bounded, so that busy ranks cannot hold up events."""
        for _ in range(_MAX_MESSAGES_AT_ONCE):
            try:
                sender, data = self._router.recv_multipart(zmq.NOBLOCK)
            except zmq.Again:
                return
            rank, attempt = map(int, sender.split(b"."))
            yield rank, attempt, data

    def close(self) -> None:
        self._context.destroy()
        self._wake_reader.close()
        self._wake_writer.close()


class RankSockets:
    """A rank's end: its socket to the coordinator, and those to other ranks."""

    def __init__(self, context: zmq.Context, address: RankAddress) -> None:
        self.address = address
        self._context = context
        self._opened: list[zmq.Socket] = []
        self.coordinator = self._open(zmq.DEALER, address.coordinator)
        self.coordinator.identity = _identity(address.rank, address.attempt)
        self.coordinator.connect(address.coordinator)

    def _open(self, kind: int, endpoint: str, server: bool = False) -> zmq.Socket:
        opened = open_socket(self._context, kind, endpoint, self.address.keys, server)
        self._opened.append(opened)
        return opened

    def open_inbox(self, purpose: str = "") -> tuple[zmq.Socket, str]:
        """A socket to receive on, and the endpoint that another rank gives to `connect_to`."""
        address = self.address
        endpoint = f"ipc://{address.folder}/{purpose}{address.rank}" if address.folder else tcp_endpoint(address.ip)
        inbox = self._open(zmq.PULL, endpoint, server=True)
        return inbox, _bind(inbox, endpoint)

    def connect_to(self, endpoint: str) -> zmq.Socket:
        outbox = self._open(zmq.PUSH, endpoint)
        outbox.connect(endpoint)
        return outbox

    def connect_once(self, kind: int, endpoint: str) -> zmq.Socket:
        """A socket that never reconnects, since another process could take the endpoint of one that has ended."""
        opened = self._open(kind, endpoint)
        opened.reconnect_ivl = -1
        opened.connect(endpoint)
        return opened

    def close(self) -> None:
        for opened in self._opened:
            opened.close()
