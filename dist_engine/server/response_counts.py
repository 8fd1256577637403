"""Counts responses by their route and their status."""

from collections.abc import Awaitable
from http import HTTPMethod

from fastapi import FastAPI
from starlette.routing import Route
from starlette.types import Message, Receive, Scope, Send

from dist_engine.server.asgi import route_path
from dist_engine.server.guards import OPEN_PATHS
from dist_engine.server.traffic import ResponseKind, Traffic

_METHODS = frozenset(HTTPMethod)


class ResponseCounter:
    """Wraps the whole application, so that it also sees what middleware answers. It leaves out probes and scrapes.

    A label is never a client's own text, so the number of series is bounded.
    """

    def __init__(self, app: FastAPI, traffic: Traffic) -> None:
        self._app = app
        self._routes = [route for route in app.routes if isinstance(route, Route)]
        self._responses = traffic.responses

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        def send_and_count(message: Message) -> Awaitable[None]:
            if message["type"] == "http.response.start":
                self._count(scope, message["status"])
            return send(message)

        return self._app(scope, receive, send_and_count)

    def _count(self, scope: Scope, status: int) -> None:
        path = route_path(scope)
        if path in OPEN_PATHS:
            return
        route = next((route.path_format for route in self._routes if route.path_regex.match(path)), "none")
        method = scope["method"] if scope["method"] in _METHODS else "other"
        self._responses[ResponseKind(route, method, status)] += 1
