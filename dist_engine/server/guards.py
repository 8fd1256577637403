"""What every request passes before its route: the API key, the limit on its size, and the drain."""

import hashlib
import hmac
from dataclasses import dataclass

from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Receive, Scope, Send

from dist_engine.server.bodies import MAX_BODY_BYTES
from dist_engine.server.errors import ApiError
from dist_engine.server.sending import error_response

OPEN_PATHS = ("/health", "/ready", "/ping", "/metrics")


@dataclass
class Traffic:
    draining: bool = False
    active: int = 0  # POST requests that have not been answered in full


class Gate:
    def __init__(self, app: ASGIApp, keys: list[str], traffic: Traffic, most_active: int) -> None:
        self._app, self._traffic, self._most_active = app, traffic, most_active
        self._digests = [hashlib.sha256(key.encode()).digest() for key in keys]

    def _bears_key(self, scope: Scope) -> bool:
        scheme, _, key = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        # Digests have one length, and all are compared, so the time says nothing about any key.
        digest = hashlib.sha256(key).digest()
        return bool(sum(hmac.compare_digest(digest, each) for each in self._digests)) and scheme.lower() == b"bearer"

    def _objection(self, scope: Scope) -> ApiError | None:
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        if self._digests and path not in OPEN_PATHS and not self._bears_key(scope):
            return ApiError(401, "Send a valid API key as `Authorization: Bearer KEY`.", code="invalid_api_key")
        if scope["method"] == "POST" and self._traffic.draining:
            return ApiError(503, "The server is shutting down.")
        if scope["method"] == "POST" and self._traffic.active >= self._most_active:
            return queue_is_full(self._most_active)
        return None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if objection := self._objection(scope):
            return await error_response(objection)(scope, receive, send)
        counts = scope["method"] == "POST"
        self._traffic.active += counts
        try:
            await self._app(scope, receive, send)
        finally:
            self._traffic.active -= counts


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
