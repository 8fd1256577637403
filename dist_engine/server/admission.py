"""A request from its body's first byte until it is prepared. Meanwhile it holds memory, but no place in the queue."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from starlette.requests import ClientDisconnect, Request

from dist_engine.server.bodies import MAX_BODY_BYTES
from dist_engine.server.errors import ApiError

MAX_BYTES_OF_ALL_BODIES = 256 << 20
# A body may pause for so long, and fall so far behind the slowest rate.
READ_SECONDS = 10.0
MIN_BYTES_PER_SECOND = 4096


class _Arrival:
    """One request's body. When `scope` expires, the request's task is cancelled and the client gets `error`."""

    def __init__(self) -> None:
        self.body = bytearray()
        self.scope = asyncio.timeout(None)
        self.error: ApiError | None = None

    def set_deadline(self, deadline: float | None) -> None:
        if self.error is None and not self.scope.expired():
            self.scope.reschedule(deadline)

    def end(self, error: ApiError) -> None:
        self.set_deadline(0)
        self.error = error


class BodyReader:
    """Reads bodies, within a deadline for each and a budget for all.

    Past the budget, the largest body is refused, whether or not it is the newest. So large ones cannot keep a
    smaller one out.
    """

    def __init__(self) -> None:
        self._sizes: dict[_Arrival, int] = {}
        self._total_bytes = 0
        self.requests = 0

    @asynccontextmanager
    async def admit(self, request: Request) -> AsyncIterator[bytearray]:
        """Yields the body, which lasts as long as the block. If the client leaves, the block is cancelled."""
        arrival = _Arrival()
        self.requests += 1
        try:
            async with arrival.scope:
                await self._read(request, arrival)
                watcher = asyncio.create_task(_watch_client(request, arrival))
                try:
                    yield arrival.body
                finally:
                    watcher.cancel()
        except TimeoutError:
            raise arrival.error or ApiError(408, "The request body did not arrive in time. Send it again.") from None
        finally:
            self.requests -= 1
            self._release(arrival)
            arrival.body.clear()  # an error's traceback would keep it until a garbage collection

    async def _read(self, request: Request, arrival: _Arrival) -> None:
        _check_size(int(request.headers.get("content-length", 0)))
        clock = asyncio.get_running_loop().time
        started = clock()
        arrival.set_deadline(started + READ_SECONDS)
        try:
            async for piece in request.stream():
                arrival.body += piece
                _check_size(len(arrival.body))
                self._charge(arrival, len(piece))
                due = started + len(arrival.body) / MIN_BYTES_PER_SECOND
                arrival.set_deadline(min(due, clock()) + READ_SECONDS)
        except ClientDisconnect:
            raise ApiError(400, "The request body was cut off.") from None
        arrival.set_deadline(None)

    def _charge(self, arrival: _Arrival, size: int) -> None:
        self._sizes[arrival] = self._sizes.get(arrival, 0) + size
        self._total_bytes += size
        while self._total_bytes > MAX_BYTES_OF_ALL_BODIES:
            largest = max(self._sizes, key=self._sizes.__getitem__)
            self._release(largest)
            limit = f"{MAX_BYTES_OF_ALL_BODIES >> 20} MiB"
            largest.end(ApiError(429, f"Waiting bodies fill {limit}, and this is the largest. Try again later."))

    def _release(self, arrival: _Arrival) -> None:
        self._total_bytes -= self._sizes.pop(arrival, 0)


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise ApiError(413, f"The request body is larger than {MAX_BODY_BYTES} bytes.")


async def _watch_client(request: Request, arrival: _Arrival) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass
    arrival.end(ApiError(499, "The client has gone."))
