"""The HTTP server of one process: uvicorn, with our own way to accept connections."""

import asyncio
import logging
import socket
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import uvicorn

from dist_engine.config.server import ServerSettings
from dist_engine.console import start_log
from dist_engine.server.api import Api
from dist_engine.server.app import build_app
from dist_engine.server.asgi import request_log
from dist_engine.server.connections import Acceptor
from dist_engine.server.control import ControlCaller
from dist_engine.server.endpoint import PostEndpoint
from dist_engine.server.guards import OPEN_PATHS
from dist_engine.server.preparation import Preparer
from dist_engine.server.traffic import Traffic

# File descriptors that connections leave free: for the process itself, and for each rank that it may have to restart.
_RESERVED_FILES = 64
_RESERVED_FILES_PER_RANK = 8


def _hide_from_access_log(paths: Collection[str], root_path: str) -> None:
    def is_shown(record: logging.LogRecord) -> bool:
        # uvicorn's arguments: the client, the method, the path with its query, the HTTP version and the status.
        path = str(record.args[2]).partition("?")[0] if isinstance(record.args, tuple) else ""
        return path not in paths and path.removeprefix(root_path) not in paths

    logging.getLogger("uvicorn.access").addFilter(is_shown)


class HttpServer(uvicorn.Server):
    """Serves the routes on a listening socket, which other processes may accept on too. It closes `preparer`."""

    def __init__(
        self,
        api: Api,
        preparer: Preparer,
        http: ServerSettings,
        listener: socket.socket,
        traffic: Traffic,
        control: ControlCaller,
    ) -> None:
        start_log("uvicorn")
        request_log.setLevel(logging.DEBUG if http.enable_log_requests else logging.INFO)
        _hide_from_access_log({*OPEN_PATHS, *(http.disable_access_log_for_endpoints or ())}, http.root_path)
        self._engine = api.engine
        self._preparer = preparer
        self._traffic = traffic
        self._tracer = None
        if http.otlp_traces_endpoint:
            from dist_engine.server.tracing.tracer import Tracer  # imports OpenTelemetry, which is optional

            self._tracer = Tracer(http.otlp_traces_endpoint, api.engine)
        endpoint = PostEndpoint(api, preparer, http, traffic, control, self._tracer)
        self._bodies = endpoint.bodies
        config = uvicorn.Config(
            build_app(api, endpoint, http, traffic, control),
            lifespan="off",
            ws="none",
            log_config=None,
            log_level=http.uvicorn_log_level,
            access_log=not http.disable_uvicorn_access_log,
            ssl_certfile=http.ssl_certfile,
            ssl_keyfile=http.ssl_keyfile,
            interface="asgi3",
            timeout_keep_alive=75,  # longer than clients and proxies keep theirs, so that they never race a close
            timeout_graceful_shutdown=2,
        )
        config.load()  # now, so that a process which cannot read the certificate never reports that it is ready
        super().__init__(config)
        self._acceptor = Acceptor(
            listener,
            self._make_protocol,
            tls=config.ssl,
            reserved_files=_RESERVED_FILES + _RESERVED_FILES_PER_RANK * api.engine.config.max_ranks,
            connections=self.server_state.connections,
            traffic=traffic,
        )

    def _make_protocol(self) -> asyncio.Protocol:
        kind: Any = self.config.http_protocol_class
        return kind(config=self.config, server_state=self.server_state, app_state={})

    async def serve_until_stopped(self) -> None:
        await self.serve(sockets=[])  # `main_loop` accepts the connections

    def stop(self) -> None:
        """Call this once the engine has ended the requests that are left. Their errors get a moment to be sent."""
        self.should_exit = True

    # What uvicorn calls.

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leave the signals alone. The front process decides when the server stops."""
        yield

    async def main_loop(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            accepting = tasks.create_task(self._acceptor.run())
            await super().main_loop()
            accepting.cancel()

    async def on_tick(self, counter: int) -> bool:
        """Ten times a second, bring the shared counts up to date, and act on those of the other processes."""
        self._traffic.local.choices = self._engine.open_choices
        self._acceptor.count_connections()
        self._bodies.enforce_budget()
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await asyncio.to_thread(self._preparer.close)
        await super().shutdown(sockets)
        if self._tracer:
            await asyncio.to_thread(self._tracer.close)
