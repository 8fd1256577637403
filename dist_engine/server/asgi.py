"""What routes and middleware share: reading a request's scope, noticing a disconnect, and short responses."""

import logging
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope

from dist_engine.errors import EngineError
from dist_engine.server.errors import ApiError

# At the level DEBUG, which --enable-log-requests sets, its lines may quote requests.
request_log = logging.getLogger("dist_engine.requests")
REQUEST_ID = "request_id"  # the key of a request's id in its scope
CLIENT_GONE = 499  # nginx's status for a client that has disconnected. Nobody receives it.
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


def route_path(scope: Scope) -> str:
    """The request's path without --root-path."""
    return scope["path"].removeprefix(scope.get("root_path", ""))


def is_anthropic(scope: Scope) -> bool:
    return route_path(scope).startswith("/v1/messages")


async def wait_for_disconnect(receive: Receive) -> ApiError:
    """Wait until the client has gone, and return the error that ends its request. Its body must have been read."""
    while True:
        message = await receive()
        if message["type"] == "http.disconnect":
            return ApiError(CLIENT_GONE, "The client has gone.")


def json_response(content: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(content), status, headers, media_type="application/json")


def error_response(scope: Scope, cause: EngineError) -> Response:
    """Log an error, and make its response in the form of the request's API."""
    error = ApiError.of(cause)
    log_error(scope, error)
    body = error.anthropic_body(scope[REQUEST_ID]) if is_anthropic(scope) else error.body
    return json_response(body, error.status, _ERROR_HEADERS.get(error.status))


def log_error(scope: Scope, error: ApiError) -> None:
    """Log a request's error. The reason for a 4xx can quote the request, so it is shown only if requests are logged."""
    if error.status == CLIENT_GONE:
        return
    if error.status >= 500 or request_log.isEnabledFor(logging.DEBUG):
        reason = str(error)[:1000]
    else:
        reason = error.code or HTTPStatus(error.status).phrase
    # The path, the id and the reason can hold a client's text. `repr` keeps it on one line, with no terminal codes.
    request_log.warning("%d for %r, request %r: %r", error.status, scope["path"][:200], scope[REQUEST_ID], reason)
