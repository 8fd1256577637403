"""What every request passes before its route: its id, its origin, the API key, and the drain."""

import hashlib
import hmac
import string
from collections.abc import Awaitable
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from dist_engine.config.server import ServerSettings
from dist_engine.server.asgi import REQUEST_ID, error_response, is_anthropic, route_path
from dist_engine.server.errors import ApiError
from dist_engine.server.origins import OriginPolicy
from dist_engine.server.reply import MAX_REQUEST_ID, new_request_id
from dist_engine.server.traffic import Traffic

OPEN_PATHS = ("/health", "/live", "/ready", "/ping", "/metrics", "/load")
KEY_DIGEST = "key_digest"  # the key in a request's scope of its API key's digest, if the server has keys

Headers = dict[bytes, bytes]


class Gate:
    """ASGI middleware that gives a request its id, refuses it if it may not be served, and counts it as active."""

    def __init__(self, app: ASGIApp, settings: ServerSettings, traffic: Traffic) -> None:
        self._app = app
        self._traffic = traffic
        self._origins = OriginPolicy(settings)
        self._key_digests = [hashlib.sha256(key.encode()).digest() for key in settings.keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = dict(scope["headers"])
        given_id = headers.get(b"x-request-id", b"").decode(errors="replace")
        scope[REQUEST_ID] = given_id[:MAX_REQUEST_ID] or new_request_id()
        send = _sending_request_id(scope, send)
        try:
            self._check(scope, headers)
        except ApiError as error:
            return await error_response(scope, error)(scope, receive, send)
        if scope["method"] != "POST":
            return await self._app(scope, receive, send)
        self._traffic.local.requests += 1
        try:
            await self._app(scope, receive, send)
        finally:
            self._traffic.local.requests -= 1

    def _check(self, scope: Scope, headers: Headers) -> None:
        host = headers.get(b"host", b"").decode("latin-1")
        if b"origin" in headers:
            self._origins.check_origin(headers[b"origin"].decode("latin-1"), host)
        if route_path(scope) not in OPEN_PATHS:
            self._origins.check_host(host)
            if self._key_digests:
                scope[KEY_DIGEST] = self._authenticate(headers)
        if scope["method"] == "POST" and self._traffic.server.is_draining:
            raise ApiError(503, "The server is shutting down.")

    def _authenticate(self, headers: Headers) -> bytes:
        """Refuse a request with no valid API key. Returns the digest of its key."""
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        bearer = token if scheme.lower() == b"bearer" else b""
        offered = [hashlib.sha256(key).digest() for key in (bearer, headers.get(b"x-api-key", b""))]
        # Digests have one length, and all are compared, so the time says nothing about any key.
        matches = [digest for digest in offered for known in self._key_digests if hmac.compare_digest(digest, known)]
        if not matches:
            ways = "`Authorization: Bearer KEY` or `x-api-key: KEY`"
            raise ApiError(401, f"Send a valid API key as {ways}.", code="invalid_api_key")
        return matches[0]


def _sending_request_id(scope: Scope, send: Send) -> Send:
    """Wrap `send`, so that the response has the request's id in its headers."""

    def send_with_id(message: Message) -> Awaitable[None]:
        if message["type"] == "http.response.start":
            # By now the id can be the body's, which can hold anything.
            value = quote(scope[REQUEST_ID], safe=string.punctuation).encode()
            names = (b"x-request-id", b"request-id") if is_anthropic(scope) else (b"x-request-id",)
            id_headers = [(name, value) for name in names]
            message["headers"] = [*message["headers"], *id_headers]
        return send(message)

    return send_with_id
