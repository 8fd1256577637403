"""The server's life: bind, start the engine, listen, and drain."""

import asyncio
import logging
import resource
import signal
import socket
import time
from collections.abc import Collection
from contextlib import closing, suppress
from types import FrameType
from typing import Any

import uvicorn
import uvloop

from dist_engine.config.server import ApiSettings, ServerSettings
from dist_engine.config.settings import Settings
from dist_engine.console import log, start_log
from dist_engine.engine.core import Engine
from dist_engine.replica.collector import tune_gc
from dist_engine.server.activity import Activity
from dist_engine.server.api import Api
from dist_engine.server.app import build_app
from dist_engine.server.asgi import request_log
from dist_engine.server.connections import Acceptor
from dist_engine.server.guards import OPEN_PATHS, Traffic
from dist_engine.server.listener import bind, check_certificate, listen, url_of

_TICK_SECONDS = 0.1
_LOG_SECONDS = 10.0
# File descriptors that connections leave free: for the front process itself, and to restart each rank.
_RESERVED_FILES = 64
_RESERVED_FILES_PER_RANK = 8


def serve(settings: Settings, api_settings: ApiSettings, http: ServerSettings) -> None:
    """Run the server until a signal stops it. If the engine fails, raise the first cause."""
    check_certificate(http)
    _raise_file_limit()
    with bind(http.address, http.port) as listener, closing(Engine(settings)) as engine:
        server = _Server(Api(engine, api_settings), http, listener)
        tune_gc()
        listen(listener, http, server.config.backlog)
        _on_stop_signals(server.handle_exit)  # uvicorn would set this only while it serves
        log.info("Serving on %s", url_of(listener, http))
        try:
            uvloop.run(server.run_until_stopped())
        finally:
            _on_stop_signals(signal.SIG_IGN)  # a further one must not cut the clean-up short


def _raise_file_limit() -> None:
    """Allow as many open files as the system does, since each stream takes one."""
    with suppress(ValueError, OSError):
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


def _on_stop_signals(handler: Any) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, handler)


def _hide_from_access_log(paths: Collection[str], root_path: str) -> None:
    def is_shown(record: logging.LogRecord) -> bool:
        # uvicorn's arguments: the client, the method, the path with its query, the HTTP version and the status.
        path = str(record.args[2]).partition("?")[0] if isinstance(record.args, tuple) else ""
        return path not in paths and path.removeprefix(root_path) not in paths

    logging.getLogger("uvicorn.access").addFilter(is_shown)


class _Server(uvicorn.Server):
    """uvicorn's server, with our own ways to accept connections and to shut down."""

    def __init__(self, api: Api, http: ServerSettings, listener: socket.socket) -> None:
        self._engine = api.engine
        self._listener = listener
        self._http = http
        self._traffic = Traffic()
        self._drain_until = float("inf")
        start_log("uvicorn")
        request_log.setLevel(logging.DEBUG if http.enable_log_requests else logging.INFO)
        _hide_from_access_log({*OPEN_PATHS, *(http.disable_access_log_for_endpoints or ())}, http.root_path)
        self._app = build_app(api, http, self._traffic)
        config = uvicorn.Config(
            self._app,
            lifespan="off",
            ws="none",
            log_config=None,
            log_level=http.uvicorn_log_level,
            access_log=not http.disable_uvicorn_access_log,
            ssl_certfile=http.ssl_certfile,
            ssl_keyfile=http.ssl_keyfile,
            backlog=4096,
            timeout_keep_alive=75,  # longer than clients and proxies keep theirs, so that they never race a close
            timeout_graceful_shutdown=2,
        )
        super().__init__(config)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Begin to shut down. Running requests get --shutdown-timeout after SIGTERM, and no time after SIGINT."""
        self._traffic.draining = True
        grace = self._http.shutdown_timeout if sig == signal.SIGTERM else 0
        self._drain_until = min(self._drain_until, time.monotonic() + grace)

    async def main_loop(self) -> None:
        """Accept connections for as long as uvicorn's main loop runs."""

        def make_protocol() -> asyncio.Protocol:
            kind: Any = self.config.http_protocol_class
            return kind(config=self.config, server_state=self.server_state, app_state={})

        reserve = _RESERVED_FILES + _RESERVED_FILES_PER_RANK * self._engine.config.settings.ranks
        acceptor = Acceptor(self._listener, make_protocol, tls=self.config.ssl, reserved_files=reserve)
        async with asyncio.TaskGroup() as tasks:
            accepting = tasks.create_task(acceptor.run())
            await super().main_loop()
            accepting.cancel()

    async def run_until_stopped(self) -> None:
        """Serve until a signal comes or the engine fails. Then drain, and close the engine."""
        serving = asyncio.create_task(self.serve(sockets=[]))  # `main_loop` accepts the connections
        await self._log_activity_until_stopped(serving)
        await self._drain(serving)
        failure = self._engine.failure
        await asyncio.to_thread(self._engine.close)  # which ends any request that is left with an error
        await asyncio.to_thread(self._app.state.preparer.close)
        self.should_exit = True
        await serving
        if failure:
            raise failure

    def _can_serve(self, serving: asyncio.Task[None]) -> bool:
        return not self._engine.failure and not serving.done()

    async def _log_activity_until_stopped(self, serving: asyncio.Task[None]) -> None:
        activity = Activity(self._engine)
        next_line_at = time.monotonic() + _LOG_SECONDS
        while self._can_serve(serving) and not self._traffic.draining:
            await asyncio.sleep(_TICK_SECONDS)
            if time.monotonic() > next_line_at and not self._http.disable_log_stats:
                next_line_at = time.monotonic() + _LOG_SECONDS
                line = activity.line()
                if line:
                    log.info("%s", line)

    async def _drain(self, serving: asyncio.Task[None]) -> None:
        """Wait for the running requests, until the deadline that `handle_exit` has set."""
        if self._traffic.draining:
            log.info("Shutting down, with %d requests running", self._traffic.active)
        while self._traffic.active and self._can_serve(serving) and time.monotonic() < self._drain_until:
            await asyncio.sleep(_TICK_SECONDS)
