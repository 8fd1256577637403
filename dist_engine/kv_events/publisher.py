"""A replica's two sockets: PUB for its batches of events, and ROUTER for their replay.

    published        topic | sequence number | batch
    replay request      "" | the first sequence number that is wanted
    replay              "" | topic | sequence number | batch       for each that is still kept
                        "" | ""    | -1              | ""          at the end

They are in the coordinator's process, so the sockets, the numbers and the kept batches outlive a replica. Sending never
waits: ZeroMQ's thread does the writing, and drops what a subscriber is too slow for. Replays have a thread too.
"""

import threading
import time
from collections import deque
from contextlib import ExitStack, suppress
from typing import NamedTuple

import zmq
from msgspec import Raw, msgpack

from dist_engine.config.kv_events import FLAG, KVEventsConfig, check_endpoints, replica_endpoint
from dist_engine.errors import Refusal
from dist_engine.kv_events.wire import AllBlocksCleared, EventBatch

_NUMBER_BYTES = 8
_END_OF_REPLAY = (-1).to_bytes(_NUMBER_BYTES, "big", signed=True)
_CLEARED = msgpack.encode([AllBlocksCleared()])
_LINGER_MILLISECONDS = 100  # for the last batch
_MAX_INCOMING_BYTES = 1 << 16  # a peer sends only a topic or a number


class _Batch(NamedTuple):
    number: int
    payload: bytes


class EventPublisher:
    """Only one thread may publish at a time."""

    def __init__(self, config: KVEventsConfig, replica: int) -> None:
        self._replica = replica
        self._topic = config.topic.encode()
        self._next_number = 0
        self._kept: deque[_Batch] = deque(maxlen=config.buffer_steps if config.replay_endpoint else 0)
        self._kept_lock = threading.Lock()
        self._context = zmq.Context()
        try:
            self._socket = self._open(zmq.PUB, config.endpoint, config.binds, config.hwm)
            if config.replay_endpoint:
                # Room for two whole replays. A client that asks for more and reads nothing loses the rest.
                router = self._open(zmq.ROUTER, config.replay_endpoint, binds=True, hwm=2 * (config.buffer_steps + 1))
                threading.Thread(target=self._serve_replays, args=[router], name="kv-replay", daemon=True).start()
        except Refusal:
            self._context.destroy()
            raise

    def _open(self, kind: int, first_endpoint: str, binds: bool, hwm: int) -> zmq.Socket:
        endpoint = replica_endpoint(first_endpoint, self._replica)
        try:
            socket = self._context.socket(kind)  # which fails at the limit of open files
            socket.linger = 0
            socket.sndhwm = hwm
            socket.maxmsgsize = _MAX_INCOMING_BYTES
            socket.ipv6 = endpoint.startswith("tcp://[")
            if binds:
                socket.bind(endpoint)
            else:
                socket.connect(endpoint)
        except zmq.ZMQError as error:
            action = "listen on" if binds else "connect to"
            reason = zmq.strerror(error.errno or 0)
            raise Refusal(
                f"Cannot {action} {endpoint} for the KV events of replica {self._replica}: {reason}. "
                f"Give {FLAG} another endpoint. Each replica adds its number to the port."
            ) from None
        return socket

    def publish(self, events: bytes) -> None:
        """Send an encoded list of events as the next batch."""
        payload = msgpack.encode(EventBatch(time.time(), Raw(events), self._replica))
        batch = _Batch(self._next_number, payload)
        self._next_number += 1
        with self._kept_lock:  # first, so that whoever has seen a number can have it replayed
            self._kept.append(batch)
        self._socket.send_multipart(self._frames(batch), copy=False)

    def publish_cleared(self) -> None:
        """Say that the replica's cache is gone."""
        self.publish(_CLEARED)

    def close(self) -> None:
        self.publish_cleared()
        self._socket.close(linger=_LINGER_MILLISECONDS)
        self._context.term()  # which ends the thread of the replays

    def _frames(self, batch: _Batch) -> list[bytes]:
        return [self._topic, batch.number.to_bytes(_NUMBER_BYTES, "big"), batch.payload]

    def _serve_replays(self, router: zmq.Socket) -> None:
        router.copy_threshold = 1024  # so that clients share a large batch's memory
        with router, suppress(zmq.ContextTerminated):
            while True:
                match router.recv_multipart():
                    case [client, b"", first] if len(first) == _NUMBER_BYTES:
                        self._replay(router, client, int.from_bytes(first, "big"))

    def _replay(self, router: zmq.Socket, client: bytes, first: int) -> None:
        with self._kept_lock:
            kept = list(self._kept)
        for batch in kept:
            if batch.number >= first:
                router.send_multipart([client, b"", *self._frames(batch)], copy=False)
        router.send_multipart([client, b"", b"", _END_OF_REPLAY, b""])


class Publishers:
    """Each replica's publisher. A removed replica's stays open, so that its numbers go on if it returns."""

    def __init__(self, config: KVEventsConfig) -> None:
        self._config = config
        self._publishers: list[EventPublisher] = []

    def open(self, num_replicas: int) -> None:
        """Open those that are missing for so many replicas. If one is refused, none stays open."""
        check_endpoints(self._config, num_replicas)
        with ExitStack() as undo:
            opened = []
            for replica in range(len(self._publishers), num_replicas):
                opened.append(EventPublisher(self._config, replica))
                undo.callback(opened[-1].close)
            undo.pop_all()
        self._publishers += opened

    def __getitem__(self, replica: int) -> EventPublisher:
        return self._publishers[replica]

    def close(self) -> None:
        for publisher in self._publishers:
            publisher.close()
