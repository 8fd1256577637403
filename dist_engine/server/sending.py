"""Sends replies over HTTP, a slice at a time, and ends a request whose client has gone."""

import asyncio
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from dist_engine.engine.streams import Stream
from dist_engine.errors import EngineError
from dist_engine.server.asgi import (
    error_response,
    log_error,
    wait_for_disconnect,
)
from dist_engine.server.decoding import Json
from dist_engine.server.errors import ApiError
from dist_engine.server.reply import Reply

# Writing this much takes a few milliseconds at most. Then other requests get their turn on the event loop.
_SLICE_BYTES = 32 << 10
# Parsing can take over 10 microseconds for each character, so a longer text is parsed in a thread.
_LONG_TEXT = 4096
_encode = msgspec.json.encode
_JSON_HEADERS = [(b"content-type", b"application/json")]
_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the events back
]


def json_pieces(value: Any) -> Iterator[bytes]:
    """Encode a value as JSON, in pieces. Its iterators are evaluated only as the pieces are taken."""
    try:
        whole = _encode(value)
    except TypeError:  # it is an iterator, or holds one
        pass
    else:
        yield whole
        return
    if isinstance(value, dict):
        for index, (key, item) in enumerate(value.items()):
            before_key = b"," if index else b"{"
            yield before_key + _encode(key) + b":"
            yield from json_pieces(item)
        yield b"}"
    else:
        yield b"["
        for index, item in enumerate(value):
            if index:
                yield b","
            yield from json_pieces(item)
        yield b"]"


class ReplyResponse(Response):
    """The ASGI response that sends a `Reply`, streamed or not, and aborts its request if the client leaves.

    Starlette's own streaming costs a task group for each request, and watches the client only of a stream.
    """

    def __init__(self, reply: Reply, stream: Stream) -> None:
        super().__init__()
        self._reply = reply
        self._stream = stream
        self._unsent = bytearray()
        self._has_sent_headers = False
        self._gone: ApiError | None = None  # set once the client has left

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send = send
        watcher = asyncio.create_task(self._watch(receive))
        try:
            with self._stream:
                if self._reply.streamed:
                    await self._write_events(scope)
                else:
                    await self._write_full_body()
            await self._flush(last=True)
        except EngineError as error:
            await error_response(scope, error)(scope, receive, send)
        finally:
            watcher.cancel()

    async def _watch(self, receive: Receive) -> None:
        self._gone = await wait_for_disconnect(receive)
        self._stream.fail(self._gone)

    async def _write_full_body(self) -> None:
        deltas = await self._reply.gather(self._stream)
        if sum(len(delta.text) for delta in deltas) > _LONG_TEXT:
            body = await asyncio.to_thread(self._reply.full_body, deltas)
        else:
            body = self._reply.full_body(deltas)
        await self._write(json_pieces(body))

    async def _write_events(self, scope: Scope) -> None:
        reply = self._reply
        await self._stream.wait_until_accepted()  # until then the status can be 503, on which a gateway retries
        await self._write(self._as_server_sent_events(reply.first_events()))
        await self._flush()
        try:
            async for deltas in self._stream:
                await self._write(self._as_server_sent_events(reply.events(deltas)))
                await self._flush()
            ending = reply.last_events()
        except EngineError as cause:
            error = ApiError.of(cause)
            log_error(scope, error)
            ending = reply.error_events(error)
        await self._write(self._as_server_sent_events(ending))
        if not reply.named_events:
            self._unsent += b"data: [DONE]\n\n"

    def _as_server_sent_events(self, events: Iterable[Json]) -> Iterator[bytes]:
        for event in events:
            if self._reply.named_events:
                yield b"event: %b\ndata: " % event["type"].encode()
            else:
                yield b"data: "
            yield from json_pieces(event)
            yield b"\n\n"

    async def _write(self, pieces: Iterator[bytes]) -> None:
        """Buffer some pieces. After each full slice, send it and let other requests run."""
        for piece in pieces:
            self._unsent += piece
            if len(self._unsent) >= _SLICE_BYTES:
                await self._flush()
                await asyncio.sleep(0)
                if self._gone:
                    raise self._gone

    async def _flush(self, last: bool = False) -> None:
        """Send the buffer. This waits while the connection is full, so a slow reader slows only its own reply."""
        body = bytes(self._unsent)
        self._unsent.clear()
        if not self._has_sent_headers:
            self._has_sent_headers = True
            headers = _EVENT_HEADERS if self._reply.streamed else _JSON_HEADERS
            length = [(b"content-length", b"%d" % len(body))] if last else []
            await self._send({"type": "http.response.start", "status": 200, "headers": headers + length})
        if body or last:
            await self._send({"type": "http.response.body", "body": body, "more_body": not last})
