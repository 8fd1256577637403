"""Accepts connections, but leaves free the file descriptors that a replica's restart needs."""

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
_RETRY_SECONDS = 0.01
_HANDSHAKE_SECONDS = 10.0


class Acceptor:
    """Accepts connections while file descriptors are left, and hands them to uvicorn's protocol.

    At the limit, the oldest idle connection makes room. If none is idle, new ones wait in the kernel's backlog.
    """

    def __init__(
        self, listener: socket.socket, make_protocol: Callable[[], Any], tls: ssl.SSLContext | None, reserved_files: int
    ) -> None:
        self._listener = listener
        self._make_protocol = make_protocol
        self._tls = tls
        self._first_reserved = _first_reserved_descriptor(reserved_files)
        self._accepted_at: WeakKeyDictionary[Any, float] = WeakKeyDictionary()  # uvicorn's protocols, oldest first
        self._handshakes: set[asyncio.Task[None]] = set()

    async def run(self) -> None:
        self._listener.setblocking(False)
        while True:
            if not self._has_room():
                made_room = self._close_oldest_idle()
                await asyncio.sleep(0 if made_room else _RETRY_SECONDS)
                continue
            try:
                connection, _ = await asyncio.get_running_loop().sock_accept(self._listener)
            except OSError:  # the peer has gone already, or the system has run out of something
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            handshake = asyncio.create_task(self._adopt(connection))
            self._handshakes.add(handshake)
            handshake.add_done_callback(self._handshakes.discard)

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
