"""Sends replies over HTTP, and ends a request whose client has gone."""

import asyncio
from collections.abc import Mapping
from typing import Any

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from dist_engine.engine.streams import Stream
from dist_engine.errors import EngineError
from dist_engine.server.errors import ApiError
from dist_engine.server.reply import Reply

_encode = msgspec.json.encode
_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the events back
]


def json_response(content: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(_encode(content), status, headers, "application/json")


def error_response(error: EngineError) -> Response:
    error = ApiError.of(error)
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(error.status)
    return json_response(error.body, error.status, headers)


class ReplyResponse(Response):
    """Starlette's streaming costs a task group for each request, and does not watch a plain reply's client."""

    def __init__(self, reply: Reply, stream: Stream) -> None:
        super().__init__()
        self._reply, self._stream = reply, stream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(self._watch(receive))
        try:
            with self._stream:
                if self._reply.streamed:
                    return await self._send_events(send)
                gathered = await self._reply.gather(self._stream)
            # With log-probabilities, this can be millions of objects.
            response = await asyncio.to_thread(lambda: json_response(self._reply.whole(gathered)))
        except EngineError as error:
            response = error_response(error)
        finally:
            watcher.cancel()
        await response(scope, receive, send)

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._stream.fail(ApiError(499, "The client has gone."))

    async def _send_events(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
        ending = b"data: [DONE]\n\n"
        try:
            async for chunks in self._reply.chunks(self._stream):
                events = b"".join([b"data: %b\n\n" % _encode(chunk) for chunk in chunks])
                await send({"type": "http.response.body", "body": events, "more_body": True})
        except EngineError as error:
            ending = b"data: %b\n\n%b" % (_encode(ApiError.of(error).body), ending)
        await send({"type": "http.response.body", "body": ending})
