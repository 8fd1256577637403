"""Accepts connections, but never into the file descriptors that a replica's restart needs."""

import asyncio
import os
import resource
import socket
import ssl
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

# A connection younger than this may not have had the time to send its request.
_GRACE_SECONDS = 1.0
_RETRY_SECONDS, _HANDSHAKE_SECONDS = 0.01, 10.0


class Acceptor:
    """At the limit, the oldest idle connection makes room. If none is idle, new ones wait in the kernel's backlog."""

    def __init__(
        self, listener: socket.socket, make_protocol: Callable[[], Any], tls: ssl.SSLContext | None, reserve: int
    ) -> None:
        self._listener, self._make_protocol, self._tls = listener, make_protocol, tls
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._first_reserved = max(limit - reserve, limit // 2) if limit != resource.RLIM_INFINITY else float("inf")
        self._accepted_at: WeakKeyDictionary[Any, float] = WeakKeyDictionary()  # uvicorn's protocols, oldest first
        self._handshakes: set[asyncio.Task[None]] = set()

    async def run(self) -> None:
        self._listener.setblocking(False)
        while True:
            if not self._has_room():
                await asyncio.sleep(0 if self._close_oldest_idle() else _RETRY_SECONDS)
                continue
            try:
                connection, _ = await asyncio.get_running_loop().sock_accept(self._listener)
            except OSError:  # the peer has gone already, or the system has run out of something
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            self._handshakes.add(task := asyncio.create_task(self._adopt(connection)))
            task.add_done_callback(self._handshakes.discard)

    def _has_room(self) -> bool:
        """A new descriptor gets the lowest free number, so the next connection would get this one."""
        try:
            os.close(number := os.dup(self._listener.fileno()))
        except OSError:
            return False
        return number < self._first_reserved

    async def _adopt(self, connection: socket.socket) -> None:
        options: dict[str, Any] = {"ssl": self._tls, "ssl_handshake_timeout": _HANDSHAKE_SECONDS} if self._tls else {}
        with suppress(OSError):  # a failed handshake, which closes the connection
            protocol = self._make_protocol()
            await asyncio.get_running_loop().connect_accepted_socket(lambda: protocol, connection, **options)
            self._accepted_at[protocol] = time.monotonic()

    def _close_oldest_idle(self) -> bool:
        for protocol, accepted in self._accepted_at.items():
            if accepted > time.monotonic() - _GRACE_SECONDS:
                break
            transport, cycle = protocol.transport, protocol.cycle
            is_idle = cycle is None or cycle.response_complete
            if is_idle and not transport.is_closing() and not transport.get_write_buffer_size():
                transport.abort()  # to close it would wait for a TLS peer's answer
                return True
        return False
