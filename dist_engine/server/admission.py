"""Reads request bodies. Until a request is prepared, its body holds memory, but it has no place in the queue."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from starlette.requests import ClientDisconnect, Request

from dist_engine.server.asgi import wait_for_disconnect
from dist_engine.server.bodies import B, read_body
from dist_engine.server.decoding import read_object
from dist_engine.server.errors import ApiError
from dist_engine.server.traffic import Traffic

MAX_BYTES_OF_ALL_BODIES = 256 << 20
# A body may pause for this long. It may also fall this far behind MIN_BYTES_PER_SECOND.
READ_SECONDS = 10.0
MIN_BYTES_PER_SECOND = 4096
_MAX_SMALL_BYTES = 1 << 12  # since such a body is parsed on the event loop


class _IncomingBody:
    """One request's body. When `timeout` expires, the request's task is cancelled and the client gets `error`."""

    def __init__(self) -> None:
        self.body = bytearray()
        self.timeout = asyncio.timeout(None)
        self.error: ApiError | None = None

    def set_deadline(self, deadline: float | None) -> None:
        if self.error is None and not self.timeout.expired():
            self.timeout.reschedule(deadline)

    def end(self, error: ApiError) -> None:
        """Cancel the request now, with this error."""
        self.set_deadline(0)
        self.error = error


class BodyReader:
    """Reads bodies, within a deadline for each and a budget for all.

    Past the budget, the largest body is refused, whether or not it is the newest. So large ones cannot keep a
    smaller one out. The budget is the whole server's, and the API process that holds the most of it refuses.
    """

    def __init__(self, traffic: Traffic, max_body_bytes: int) -> None:
        self._max_body_bytes = max_body_bytes
        self._sizes: dict[_IncomingBody, int] = {}
        self._traffic = traffic

    @asynccontextmanager
    async def admit(self, request: Request) -> AsyncIterator[bytearray]:
        """Read a request's body, which is valid until the block ends. If the client leaves, the block is cancelled."""
        incoming = _IncomingBody()
        self._traffic.local.preparing += 1
        try:
            async with incoming.timeout:
                await self._read(request, incoming)
                watcher = asyncio.create_task(_watch_client(request, incoming))
                try:
                    yield incoming.body
                finally:
                    watcher.cancel()
        except TimeoutError:
            raise incoming.error or ApiError(408, "The request body did not arrive in time. Send it again.") from None
        finally:
            self._traffic.local.preparing -= 1
            self._release(incoming)
            incoming.body.clear()  # an error's traceback would keep it until a garbage collection

    async def read_small(self, request: Request, kind: type[B]) -> B:
        """Read and check the body of a route that controls the server."""
        async with self.admit(request) as data:
            check_size(len(data), _MAX_SMALL_BYTES)
            return read_body(read_object(data), kind)

    async def _read(self, request: Request, incoming: _IncomingBody) -> None:
        check_size(int(request.headers.get("content-length", 0)), self._max_body_bytes)
        clock = asyncio.get_running_loop().time
        started = clock()
        incoming.set_deadline(started + READ_SECONDS)
        try:
            async for piece in request.stream():
                incoming.body += piece
                check_size(len(incoming.body), self._max_body_bytes)
                self._charge(incoming, len(piece))
                due_at_slowest_rate = started + len(incoming.body) / MIN_BYTES_PER_SECOND
                incoming.set_deadline(min(due_at_slowest_rate, clock()) + READ_SECONDS)
        except ClientDisconnect:
            raise ApiError(400, "The request body was cut off.") from None
        incoming.set_deadline(None)

    def _charge(self, incoming: _IncomingBody, size: int) -> None:
        self._sizes[incoming] = self._sizes.get(incoming, 0) + size
        self._traffic.local.body_bytes += size
        self.enforce_budget()

    def enforce_budget(self) -> None:
        """Refuse the largest bodies until all fit the budget, or it is another process's turn to."""
        traffic = self._traffic
        while self._sizes and traffic.total("body_bytes") > MAX_BYTES_OF_ALL_BODIES and traffic.has_most_body_bytes:
            largest = max(self._sizes, key=self._sizes.__getitem__)
            self._release(largest)
            limit = f"{MAX_BYTES_OF_ALL_BODIES >> 20} MiB"
            largest.end(ApiError(429, f"Waiting bodies fill {limit}, and this is the largest. Try again later."))

    def _release(self, incoming: _IncomingBody) -> None:
        self._traffic.local.body_bytes -= self._sizes.pop(incoming, 0)


def check_size(size: int, limit: int) -> None:
    if size > limit:
        raise ApiError(413, f"The request body is larger than {limit} bytes.")


async def _watch_client(request: Request, incoming: _IncomingBody) -> None:
    error = await wait_for_disconnect(request.receive)
    incoming.end(error)
