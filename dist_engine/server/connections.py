"""Accepts connections, but leaves free the file descriptors that a replica's restart needs."""

import asyncio
import os
import resource
import socket
import ssl
import time
from collections.abc import Callable, Sized
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

from dist_engine.server.traffic import Traffic

# A connection younger than this may not have had the time to send its request.
_GRACE_SECONDS = 1.0
_RETRY_SECONDS = 0.01
_HANDSHAKE_SECONDS = 10.0
_DEFER_SECONDS = 0.002
_MAX_AT_ONCE = 32


class Acceptor:
    """Accepts connections while file descriptors are left, and hands them to uvicorn's protocol.

    At the limit, the oldest idle connection makes room. If none is idle, new ones wait in the kernel's backlog.

    All API processes accept from that one backlog, so a dead one takes none of it along. One with more than its share
    of the connections lets the others go first. It only waits a moment, since they may be busy or frozen.
    """

    def __init__(
        self,
        listener: socket.socket,
        make_protocol: Callable[[], Any],
        *,
        tls: ssl.SSLContext | None,
        reserved_files: int,
        connections: Sized,
        traffic: Traffic,
    ) -> None:
        """`connections` holds the open ones, which their protocols add and remove."""
        self._connections = connections
        self._traffic = traffic
        self._listener = listener
        self._make_protocol = make_protocol
        self._tls = tls
        self._first_reserved = _first_reserved_descriptor(reserved_files)
        self._accepted_at: WeakKeyDictionary[Any, float] = WeakKeyDictionary()  # uvicorn's protocols, oldest first
        self._handshakes: set[asyncio.Task[None]] = set()

    async def run(self) -> None:
        self._listener.setblocking(False)
        self._traffic.local.is_accepting = True
        while True:
            if not self._has_room():
                made_room = self._close_oldest_idle()
                await asyncio.sleep(0 if made_room else _RETRY_SECONDS)
                continue
            await self._wait_for_connection()
            if self._is_over_share():
                await asyncio.sleep(_DEFER_SECONDS)
            try:
                self._accept_some()
            except BlockingIOError:  # none is left
                pass
            except OSError:  # the peer has gone already, or the system has run out of something
                await asyncio.sleep(_RETRY_SECONDS)

    def count_connections(self) -> None:
        self._traffic.local.connections = len(self._connections) + len(self._handshakes)

    def _is_over_share(self) -> bool:
        self.count_connections()
        return self._traffic.is_over_share

    async def _wait_for_connection(self) -> None:
        loop = asyncio.get_running_loop()
        is_waiting = asyncio.Event()
        loop.add_reader(self._listener.fileno(), is_waiting.set)
        try:
            await is_waiting.wait()
        finally:
            loop.remove_reader(self._listener.fileno())

    def _accept_some(self) -> None:
        for _ in range(_MAX_AT_ONCE):
            connection, _ = self._listener.accept()
            connection.setblocking(False)
            handshake = asyncio.create_task(self._adopt(connection))
            self._handshakes.add(handshake)
            handshake.add_done_callback(self._handshakes.discard)
            if self._is_over_share() or not self._has_room():
                return

    def _has_room(self) -> bool:
        """Whether the next connection would get a descriptor below the reserved ones.

        A new descriptor gets the lowest free number, so making one shows which number that is.
        """
        try:
            descriptor = os.dup(self._listener.fileno())
        except OSError:
            return False
        os.close(descriptor)
        return descriptor < self._first_reserved

    async def _adopt(self, connection: socket.socket) -> None:
        """Do the TLS handshake, if there is one, and give the connection to a new protocol."""
        options: dict[str, Any] = {"ssl": self._tls, "ssl_handshake_timeout": _HANDSHAKE_SECONDS} if self._tls else {}
        with suppress(OSError):  # a failed handshake, which closes the connection
            protocol = self._make_protocol()
            await asyncio.get_running_loop().connect_accepted_socket(lambda: protocol, connection, **options)
            self._accepted_at[protocol] = time.monotonic()

    def _close_oldest_idle(self) -> bool:
        """Close the oldest connection that has no request under way. Returns whether there was one."""
        for protocol, accepted in self._accepted_at.items():
            if accepted > time.monotonic() - _GRACE_SECONDS:
                break
            transport = protocol.transport
            cycle = protocol.cycle  # uvicorn's latest request and response
            is_idle = cycle is None or cycle.response_complete
            if is_idle and not transport.is_closing() and not transport.get_write_buffer_size():
                transport.abort()  # to close it would wait for a TLS peer's answer
                return True
        return False


def _first_reserved_descriptor(reserved_files: int) -> float:
    """The lowest descriptor that connections leave free. They get half of the limit at least."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if limit == resource.RLIM_INFINITY:
        return float("inf")
    return max(limit - reserved_files, limit // 2)
