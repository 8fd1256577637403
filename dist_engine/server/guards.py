"""What every request passes before its route: its id, the API key, the limit on its size, and the drain."""

import hashlib
import hmac
import string
from collections.abc import Awaitable
from dataclasses import dataclass
from urllib.parse import quote

from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from dist_engine.server.bodies import MAX_BODY_BYTES
from dist_engine.server.errors import ApiError
from dist_engine.server.reply import MAX_REQUEST_ID, new_request_id
from dist_engine.server.sending import REQUEST_ID, error_response, is_anthropic, route_path

OPEN_PATHS = ("/health", "/ready", "/ping", "/metrics")


@dataclass
class Traffic:
    draining: bool = False
    active: int = 0  # POST requests that have not been answered in full


class Gate:
    def __init__(self, app: ASGIApp, keys: list[str], traffic: Traffic, most_active: int) -> None:
        self._app, self._traffic, self._most_active = app, traffic, most_active
        self._digests = [hashlib.sha256(key.encode()).digest() for key in keys]

    def _bears_key(self, headers: dict[bytes, bytes]) -> bool:
        scheme, _, bearer = headers.get(b"authorization", b"").partition(b" ")
        offered = (bearer if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b""))
        # Digests have one length, and all are compared, so the time says nothing about any key.
        digests = [hashlib.sha256(key).digest() for key in offered]
        return bool(sum(hmac.compare_digest(digest, each) for digest in digests for each in self._digests))

    def _objection(self, scope: Scope, headers: dict[bytes, bytes]) -> ApiError | None:
        if self._digests and route_path(scope) not in OPEN_PATHS and not self._bears_key(headers):
            ways = "`Authorization: Bearer KEY` or `x-api-key: KEY`"
            return ApiError(401, f"Send a valid API key as {ways}.", code="invalid_api_key")
        if scope["method"] == "POST" and self._traffic.draining:
            return ApiError(503, "The server is shutting down.")
        if scope["method"] == "POST" and self._traffic.active >= self._most_active:
            return queue_is_full(self._most_active)
        return None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = dict(scope["headers"])
        given = headers.get(b"x-request-id", b"").decode(errors="replace")
        scope[REQUEST_ID] = given[:MAX_REQUEST_ID] or new_request_id()
        send = _sending_request_id(scope, send)
        if objection := self._objection(scope, headers):
            return await error_response(scope, objection)(scope, receive, send)
        counts = scope["method"] == "POST"
        self._traffic.active += counts
        try:
            await self._app(scope, receive, send)
        finally:
            self._traffic.active -= counts


def _sending_request_id(scope: Scope, send: Send) -> Send:
    def send_with_id(message: Message) -> Awaitable[None]:
        if message["type"] == "http.response.start":
            # By now the id can be the body's, which can hold anything.
            value = quote(scope[REQUEST_ID], safe=string.punctuation).encode()
            names = (b"x-request-id", b"request-id") if is_anthropic(scope) else (b"x-request-id",)
            message["headers"] = [*message["headers"], *((name, value) for name in names)]
        return send(message)

    return send_with_id


def queue_is_full(limit: int) -> ApiError:
    return ApiError(429, f"The queue has no room for this request (--max-queued-requests {limit}). Try again later.")


async def read_limited(request: Request) -> bytes:
    too_large = ApiError(413, f"The request body is larger than {MAX_BODY_BYTES} bytes.")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    data = bytearray()
    try:
        async for piece in request.stream():
            data += piece
            if len(data) > MAX_BODY_BYTES:
                raise too_large
    except ClientDisconnect:
        raise ApiError(400, "The request body was cut off.") from None
    return bytes(data)
