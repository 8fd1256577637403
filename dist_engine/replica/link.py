"""The protocol's messages, as a rank sends and receives them."""

import time
from collections.abc import Callable, Iterator
from typing import TypeVar

import msgspec
import zmq

from dist_engine.executors.channels import RankSockets
from dist_engine.protocol import (
    Done,
    Fetch,
    Fetched,
    Gathered,
    Ping,
    Pong,
    Progress,
    Publish,
    Share,
    ToCoordinator,
    ToRank,
)
from dist_engine.step import Masks, SchedulerOutput

T = TypeVar("T")
_encode = msgspec.msgpack.encode
_PROGRESS_SECONDS = 0.1


class Link:
    """A rank's connections: to the coordinator, and within its replica between the leader and the followers.

    Its waits have no deadline: the coordinator keeps those, and a rank ends with its parent.
    """

    def __init__(self, sockets: RankSockets) -> None:
        self.address = sockets.address
        self.rank = sockets.address.rank
        self.sockets = sockets
        self._coordinator = sockets.coordinator
        self._decoder = msgspec.msgpack.Decoder(ToRank)
        # A leader's sockets to its followers.
        self._last_stage: list[zmq.Socket] = []
        self._earlier_stages: list[zmq.Socket] = []

    def send(self, message: ToCoordinator) -> None:
        self._coordinator.send(_encode(message))

    def receive(self) -> ToRank:
        return self._decoder.decode(self._coordinator.recv())

    def has_message(self, timeout: float | None) -> bool:
        """Wait up to `timeout` seconds for a message from the coordinator. None waits for ever."""
        milliseconds = None if timeout is None else round(timeout * 1000)
        return bool(self._coordinator.poll(milliseconds))

    def announce(self, phase: str) -> Callable[[float], None]:
        """Report a phase of start-up, and return the function that reports what fraction of it is done."""
        self.send(Progress(phase))
        last_report = time.monotonic()

        def report(done: float) -> None:
            nonlocal last_report
            if done == 1 or time.monotonic() - last_report > _PROGRESS_SECONDS:
                last_report = time.monotonic()
                self.send(Progress(phase, done))

        return report

    def gather(self, value: T, kind: type[T]) -> list[T]:
        """During start-up: the values of all ranks that start together, once all have given theirs."""
        self.send(Share(_encode(value)))
        reply = self.receive()
        assert isinstance(reply, Gathered)
        return [msgspec.msgpack.decode(payload, type=kind) for payload in reply.payloads]

    def barrier(self) -> None:
        """During start-up: wait for all ranks that start together."""
        self.gather(True, bool)

    def publish(self, key: str, value: bytes) -> None:
        self.send(Publish(key, value))

    def fetch(self, key: str) -> bytes:
        """During start-up: what another rank publishes under this key."""
        self.send(Fetch(key))
        reply = self.receive()
        assert isinstance(reply, Fetched)
        return reply.value

    def join_replica(self, ranks: range, stage_size: int) -> None:
        """Connect the first of these ranks, their leader, and the others."""
        if len(ranks) == 1:
            return
        self._inbox, endpoint = self.sockets.open_inbox()
        self.publish(f"inbox {self.rank}", endpoint.encode())
        if self.rank == ranks[0]:
            self._last_stage = [self._connect_to(rank) for rank in ranks[1:stage_size]]
            # The first stage has the highest ranks, and needs a step first.
            self._earlier_stages = [self._connect_to(rank) for rank in reversed(ranks[stage_size:])]
        else:
            self._leader = self._connect_to(ranks[0])
            self._poller = zmq.Poller()
            self._poller.register(self._inbox, zmq.POLLIN)
            self._poller.register(self._coordinator, zmq.POLLIN)

    def _connect_to(self, rank: int) -> zmq.Socket:
        endpoint = self.fetch(f"inbox {rank}").decode()
        return self.sockets.connect_to(endpoint)

    @property
    def num_followers(self) -> int:
        return len(self._last_stage) + len(self._earlier_stages)

    def acknowledge(self, done: Done) -> None:
        """As a follower: tell the leader of something that it waits for."""
        self._leader.send(_encode(done))

    def acknowledgements(self) -> Iterator[Done]:
        """As a leader: those that have arrived. It does not wait."""
        while self.num_followers and self._inbox.poll(0):
            yield msgspec.msgpack.decode(self._inbox.recv(), type=Done)

    def to_own_stage(self, message: SchedulerOutput | Masks) -> None:
        _send_to_all(self._last_stage, message)

    def to_earlier_stages(self, step: SchedulerOutput) -> None:
        _send_to_all(self._earlier_stages, step)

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
    if not followers:
        return
    data = _encode(message)
    for follower in followers:
        follower.send(data)
