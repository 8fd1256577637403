"""Sends replies over HTTP, a slice at a time, and ends a request whose client has gone."""

import asyncio
import logging
from collections.abc import Iterable, Iterator, Mapping
from http import HTTPStatus
from typing import Any

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from dist_engine.engine.streams import Stream
from dist_engine.errors import EngineError
from dist_engine.server.bodies import Json
from dist_engine.server.errors import ApiError
from dist_engine.server.reply import Reply

# At the level DEBUG, which --enable-log-requests sets, its lines may quote requests.
request_log = logging.getLogger("dist_engine.requests")

REQUEST_ID = "request_id"  # in a request's scope
# Writing this much takes a few milliseconds at most. Then other requests get their turn on the event loop.
_SLICE_BYTES = 32 << 10
# Parsing can take over 10 microseconds for each character, so a longer text is parsed in a thread.
_LONG_TEXT = 4096
_CLIENT_GONE = 499
_encode = msgspec.json.encode
_JSON_HEADERS = [(b"content-type", b"application/json")]
_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the events back
]


def route_path(scope: Scope) -> str:
    return scope["path"].removeprefix(scope.get("root_path", ""))


def is_anthropic(scope: Scope) -> bool:
    return route_path(scope).startswith("/v1/messages")


def json_response(content: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(_encode(content), status, headers, "application/json")


def error_response(scope: Scope, cause: EngineError) -> Response:
    error = _logged(scope, cause)
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(error.status)
    body = error.anthropic_body(scope[REQUEST_ID]) if is_anthropic(scope) else error.body
    return json_response(body, error.status, headers)


def _logged(scope: Scope, cause: EngineError) -> ApiError:
    """Log an error. The reason for a 4xx can quote the request, so it is left out unless requests are logged."""
    error = ApiError.of(cause)
    if error.status == _CLIENT_GONE:
        return error
    shows_reason = error.status >= 500 or request_log.isEnabledFor(logging.DEBUG)
    reason = str(error)[:1000] if shows_reason else error.code or HTTPStatus(error.status).phrase
    # All three can hold a client's text. `repr` keeps that on one line, and away from the terminal.
    request_log.warning("%d for %r, request %r: %r", error.status, scope["path"][:200], scope[REQUEST_ID], reason)
    return error


def json_pieces(value: Any) -> Iterator[bytes]:
    """The JSON of a reply, with its iterators evaluated only as the pieces are taken."""
    try:
        whole = _encode(value)
    except TypeError:  # it is an iterator, or holds one
        pass
    else:
        yield whole
        return
    if isinstance(value, dict):
        for n, (key, item) in enumerate(value.items()):
            yield (b"," if n else b"{") + _encode(key) + b":"
            yield from json_pieces(item)
        yield b"}"
    else:
        yield b"["
        for n, item in enumerate(value):
            yield b"," if n else b""
            yield from json_pieces(item)
        yield b"]"


class ReplyResponse(Response):
    """Starlette's streaming costs a task group for each request, and does not watch a plain reply's client."""

    def __init__(self, reply: Reply, stream: Stream) -> None:
        super().__init__()
        self._reply = reply
        self._stream = stream
        self._unsent = bytearray()
        self._started = False
        self._gone: ApiError | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send = send
        watcher = asyncio.create_task(self._watch(receive))
        try:
            with self._stream:
                if self._reply.streamed:
                    await self._write_events(scope)
                else:
                    await self._write_plain()
            await self._flush(last=True)
        except EngineError as error:
            await error_response(scope, error)(scope, receive, send)
        finally:
            watcher.cancel()

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._gone = ApiError(_CLIENT_GONE, "The client has gone.")
        self._stream.fail(self._gone)

    async def _write_plain(self) -> None:
        reply = self._reply
        deltas = await self._reply.gather(self._stream)
        is_long = sum(len(delta.text) for delta in deltas) > _LONG_TEXT
        await self._write(json_pieces(await asyncio.to_thread(reply.plain, deltas) if is_long else reply.plain(deltas)))

    async def _write_events(self, scope: Scope) -> None:
        reply = self._reply
        await self._stream.wait_until_accepted()  # until then the status can be 503, on which a gateway retries
        await self._write(self._framed(reply.first_events()))
        await self._flush()
        try:
            async for deltas in self._stream:
                await self._write(self._framed(reply.events(deltas)))
                await self._flush()
            ending = reply.last_events()
        except EngineError as error:
            ending = reply.error_events(_logged(scope, error))
        await self._write(self._framed(ending))
        self._unsent += b"" if reply.named_events else b"data: [DONE]\n\n"

    def _framed(self, events: Iterable[Json]) -> Iterator[bytes]:
        for event in events:
            yield b"event: %b\ndata: " % event["type"].encode() if self._reply.named_events else b"data: "
            yield from json_pieces(event)
            yield b"\n\n"

    async def _write(self, pieces: Iterator[bytes]) -> None:
        for piece in pieces:
            self._unsent += piece
            if len(self._unsent) >= _SLICE_BYTES:
                await self._flush()
                await asyncio.sleep(0)
                if self._gone:
                    raise self._gone

    async def _flush(self, last: bool = False) -> None:
        """Waits while the client's connection is full, so a slow reader slows only its own reply."""
        body = bytes(self._unsent)
        self._unsent.clear()
        if not self._started:
            self._started = True
            headers = _EVENT_HEADERS if self._reply.streamed else _JSON_HEADERS
            length = [(b"content-length", b"%d" % len(body))] if last else []
            await self._send({"type": "http.response.start", "status": 200, "headers": headers + length})
        if body or last:
            await self._send({"type": "http.response.body", "body": body, "more_body": not last})
