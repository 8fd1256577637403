"""msgspec messages over ZeroMQ: coordinator to and from each rank, and leader to followers."""

import queue
import socket
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, TypeVar

import msgspec
import zmq

from dist_engine.executors.network import LOOPBACK
from dist_engine.protocol import Fetch, Fetched, Gathered, Masks, Publish, Share, StepPlan, ToCoordinator, ToRank

T = TypeVar("T")
Keys = tuple[bytes, bytes]
_encode = msgspec.msgpack.encode


class RankAddress(msgspec.Struct, frozen=True):
    """Where one start of a rank runs, and how it reaches the others."""

    rank: int
    attempt: int  # counts the rank's starts, so that a dead process's last messages can be told apart
    coordinator: str
    gpu: int | None = None
    ip: str = LOOPBACK
    folder: str | None = None  # on one host: a private folder for the sockets
    keys: Keys | None = None  # between hosts: the engine's CURVE key pair


def _open(context: zmq.Context, kind: int, keys: Keys | None, server: bool) -> zmq.Socket:
    opened = context.socket(kind)
    # At a high-water mark a ROUTER would drop messages, and a leader would stall on a busy coordinator.
    opened.linger = opened.sndhwm = opened.rcvhwm = 0
    if keys:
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


class Switchboard:
    """The coordinator's end. One thread owns it; any thread may `post` to that thread."""

    def __init__(self, endpoint: str, keys: Keys | None = None) -> None:
        self._context = zmq.Context()
        self._router = _open(self._context, zmq.ROUTER, keys, server=True)
        self.endpoint = _bind(self._router, endpoint)
        self._decoder = msgspec.msgpack.Decoder(ToCoordinator)
        self._posted: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._bell, self._button = socket.socketpair()
        self._button.setblocking(False)
        self._poller = zmq.Poller()
        self._poller.register(self._router, zmq.POLLIN)
        self._poller.register(self._bell.fileno(), zmq.POLLIN)

    def post(self, event: Any) -> None:
        self._posted.put(event)
        with suppress(OSError):  # a full bell rings already, and a closed one has no listener
            self._button.send(b"!")

    def send(self, rank: int, attempt: int, message: ToRank) -> None:
        self._router.send_multipart([_identity(rank, attempt), _encode(message)])

    def wait(self, timeout: float | None) -> None:
        if self._bell.fileno() in dict(self._poller.poll(None if timeout is None else int(max(timeout, 0) * 1000) + 1)):
            self._bell.recv(1 << 16)

    def events(self) -> list[Any]:
        return [self._posted.get() for _ in range(self._posted.qsize())]

    def messages(self) -> Iterator[tuple[int, int, ToCoordinator]]:
        """Rank, attempt and message. Bounded, so that busy ranks cannot keep posted events waiting."""
        for _ in range(1024):
            try:
                sender, data = self._router.recv_multipart(zmq.NOBLOCK)
            except zmq.Again:
                return
            rank, attempt = map(int, sender.split(b"."))
            yield rank, attempt, self._decoder.decode(data)

    def close(self) -> None:
        self._context.destroy()
        self._bell.close()
        self._button.close()


class Link:
    """A rank's end. Its waits have no deadline: the coordinator keeps those, and a rank ends with its parent."""

    def __init__(self, context: zmq.Context, address: RankAddress) -> None:
        self.address, self.rank, self._context = address, address.rank, context
        self._sockets: list[zmq.Socket] = []
        self._dealer = self._socket(zmq.DEALER)
        self._dealer.identity = _identity(address.rank, address.attempt)
        self._dealer.connect(address.coordinator)
        self._decoder = msgspec.msgpack.Decoder(ToRank)
        self._followers: list[zmq.Socket] = []

    def _socket(self, kind: int, server: bool = False) -> zmq.Socket:
        self._sockets.append(_open(self._context, kind, self.address.keys, server))
        return self._sockets[-1]

    def send(self, message: ToCoordinator) -> None:
        self._dealer.send(_encode(message))

    def receive(self) -> ToRank:
        return self._decoder.decode(self._dealer.recv())

    def has_message(self, timeout: float | None) -> bool:
        return bool(self._dealer.poll(None if timeout is None else round(timeout * 1000)))

    def gather(self, value: T, kind: type[T]) -> list[T]:
        """During start-up: the values of all ranks that start together, once all have given theirs."""
        self.send(Share(_encode(value)))
        reply = self.receive()
        assert isinstance(reply, Gathered)
        return [msgspec.msgpack.decode(payload, type=kind) for payload in reply.payloads]

    def publish(self, key: str, value: bytes) -> None:
        self.send(Publish(key, value))

    def fetch(self, key: str) -> bytes:
        """During start-up: what another rank publishes under this key."""
        self.send(Fetch(key))
        reply = self.receive()
        assert isinstance(reply, Fetched)
        return reply.value

    def join_replica(self, ranks: range) -> None:
        """Connect the first of these ranks, their leader, to the others."""
        address = self.address
        if self.rank == ranks[0]:
            for rank in ranks[1:]:
                self._followers.append(self._socket(zmq.PUSH))
                self._followers[-1].connect(self.fetch(f"inbox {rank}").decode())
            return
        self._inbox = self._socket(zmq.PULL, server=True)
        endpoint = f"ipc://{address.folder}/{self.rank}" if address.folder else f"tcp://{address.ip}:0"
        self.publish(f"inbox {self.rank}", _bind(self._inbox, endpoint).encode())

    def to_followers(self, message: StepPlan | Masks) -> None:
        data = _encode(message) if self._followers else b""
        for follower in self._followers:
            follower.send(data)

    def from_leader(self, kind: type[T]) -> T:
        return msgspec.msgpack.decode(self._inbox.recv(), type=kind)

    def close(self) -> None:
        for opened in self._sockets:
            opened.close()
