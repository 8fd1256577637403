"""msgspec messages over ZeroMQ: coordinator to and from each rank, and leader to followers."""

import queue
import socket
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, TypeVar

import msgspec
import zmq

from dist_engine.protocol import Gathered, Share, StepPlan, ToCoordinator, ToRank

T = TypeVar("T")
_encode = msgspec.msgpack.encode


def _open(context: zmq.Context, kind: int) -> zmq.Socket:
    opened = context.socket(kind)
    # At a high-water mark a ROUTER would drop messages, and a leader would stall on a busy coordinator.
    opened.linger = opened.sndhwm = opened.rcvhwm = 0
    return opened


class Switchboard:
    """The coordinator's end. One thread owns it; any thread may `post` to that thread."""

    def __init__(self, address: str) -> None:
        self._context = zmq.Context()
        self._router = _open(self._context, zmq.ROUTER)
        self._router.bind(address)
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

    def send(self, rank: int, message: ToRank) -> None:
        self._router.send_multipart([b"%d" % rank, _encode(message)])

    def receive(self, timeout: float | None) -> Iterator[tuple[int | None, Any]]:
        """Wait, then yield what has come: (None, event) for a posted event, and (rank, message)."""
        ready = dict(self._poller.poll(None if timeout is None else max(timeout, 0) * 1000))
        if self._bell.fileno() in ready:
            self._bell.recv(1 << 16)
        while not self._posted.empty():
            yield None, self._posted.get()
        # Bounded, so that busy ranks cannot keep posted events waiting.
        for _ in range(64):
            try:
                sender, data = self._router.recv_multipart(zmq.NOBLOCK)
            except zmq.Again:
                return
            yield int(sender), self._decoder.decode(data)

    def close(self) -> None:
        self._context.destroy()
        self._bell.close()
        self._button.close()


class Link:
    """A rank's end. Its waits have no deadline: the coordinator keeps those, and a rank ends with its parent."""

    def __init__(self, context: zmq.Context, folder: str, rank: int) -> None:
        self.rank, self.store_path = rank, f"{folder}/store"
        self._context, self._folder = context, folder
        self._sockets: list[zmq.Socket] = []
        self._dealer = self._socket(zmq.DEALER)
        self._dealer.identity = b"%d" % rank
        self._dealer.connect(coordinator_address(folder))
        self._decoder = msgspec.msgpack.Decoder(ToRank)
        self._followers: list[zmq.Socket] = []

    def _socket(self, kind: int) -> zmq.Socket:
        self._sockets.append(_open(self._context, kind))
        return self._sockets[-1]

    def send(self, message: ToCoordinator) -> None:
        self._dealer.send(_encode(message))

    def receive(self) -> ToRank:
        return self._decoder.decode(self._dealer.recv())

    def has_message(self) -> bool:
        return bool(self._dealer.poll(0))

    def gather(self, value: T, kind: type[T]) -> list[T]:
        """During start-up: every rank's value, once all have given theirs."""
        self.send(Share(_encode(value)))
        reply = self.receive()
        assert isinstance(reply, Gathered)
        return [msgspec.msgpack.decode(payload, type=kind) for payload in reply.payloads]

    def lead(self, followers: range) -> None:
        for rank in followers:
            self._followers.append(self._socket(zmq.PUSH))
            self._followers[-1].connect(self._plan_address(rank))

    def send_plan(self, plan: StepPlan) -> None:
        data = _encode(plan) if self._followers else b""
        for follower in self._followers:
            follower.send(data)

    def follow(self) -> Iterator[StepPlan]:
        inbox, decoder = self._socket(zmq.PULL), msgspec.msgpack.Decoder(StepPlan)
        inbox.bind(self._plan_address(self.rank))
        while True:
            yield decoder.decode(inbox.recv())

    def _plan_address(self, rank: int) -> str:
        return f"ipc://{self._folder}/{rank}"

    def close(self) -> None:
        for opened in self._sockets:
            opened.close()


def coordinator_address(folder: str) -> str:
    return f"ipc://{folder}/hub"
