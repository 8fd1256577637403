"""The protocol's messages, as a rank sends and receives them."""

from typing import TypeVar

import msgspec
import zmq

from dist_engine.executors.channels import RankSockets
from dist_engine.protocol import Fetch, Fetched, Gathered, Ping, Pong, Publish, Share, ToCoordinator, ToRank
from dist_engine.step import Masks, SchedulerOutput

T = TypeVar("T")
_encode = msgspec.msgpack.encode


class Link:
    """Its waits have no deadline: the coordinator keeps those, and a rank ends with its parent."""

    def __init__(self, sockets: RankSockets) -> None:
        self.address = sockets.address
        self.rank = sockets.address.rank
        self._sockets = sockets
        self._coordinator = sockets.coordinator
        self._decoder = msgspec.msgpack.Decoder(ToRank)
        self._followers: list[zmq.Socket] = []

    def send(self, message: ToCoordinator) -> None:
        self._coordinator.send(_encode(message))

    def receive(self) -> ToRank:
        return self._decoder.decode(self._coordinator.recv())

    def has_message(self, timeout: float | None) -> bool:
        return bool(self._coordinator.poll(None if timeout is None else round(timeout * 1000)))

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

    def join_replica(self, ranks: range, stage_size: int) -> None:
        """Connect the first of these ranks, their leader, to the others."""
        self._stage_size = stage_size
        if self.rank == ranks[0]:
            self._followers = [self._sockets.connect_to(self.fetch(f"inbox {rank}").decode()) for rank in ranks[1:]]
        else:
            self._inbox, endpoint = self._sockets.open_inbox()
            self.publish(f"inbox {self.rank}", endpoint.encode())
            self._poller = zmq.Poller()
            self._poller.register(self._inbox, zmq.POLLIN)
            self._poller.register(self._coordinator, zmq.POLLIN)

    def to_own_stage(self, message: SchedulerOutput | Masks) -> None:
        _send_to_all(self._followers[: self._stage_size - 1], message)

    def to_earlier_stages(self, step: SchedulerOutput) -> None:
        _send_to_all(self._followers[self._stage_size - 1 :][::-1], step)  # the first stage needs it first

    def from_leader(self, kind: type[T]) -> T:
        """As a follower: wait for the leader's next message, and answer the coordinator's pings meanwhile."""
        while True:
            readable = dict(self._poller.poll())
            if self._coordinator in readable:
                ping = self.receive()
                assert isinstance(ping, Ping)
                self.send(Pong())
            if self._inbox in readable:
                return msgspec.msgpack.decode(self._inbox.recv(), type=kind)


def _send_to_all(followers: list[zmq.Socket], message: SchedulerOutput | Masks) -> None:
    data = _encode(message) if followers else b""
    for follower in followers:
        follower.send(data)
