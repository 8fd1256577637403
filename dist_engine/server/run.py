"""The server's life: bind, start the engine, listen, and drain."""

import asyncio
import logging
import resource
import signal
import socket
import ssl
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
from dist_engine.errors import Refusal, quote
from dist_engine.replica.collector import tune_gc
from dist_engine.server.api import Api
from dist_engine.server.app import build_app
from dist_engine.server.connections import Acceptor
from dist_engine.server.guards import OPEN_PATHS, Traffic
from dist_engine.server.metrics import Activity
from dist_engine.server.sending import request_log

_TICK_SECONDS = 0.1
_LOG_SECONDS = 10.0
# File descriptors that connections leave free: for the front process itself, and to restart each rank.
_RESERVED_FILES = 64
_RESERVED_FILES_PER_RANK = 8


def serve(settings: Settings, api_settings: ApiSettings, http: ServerSettings) -> None:
    """Returns after a signal, and raises the first cause if the engine fails."""
    _check_certificate(http)
    with suppress(ValueError, OSError):  # each stream takes a file descriptor
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with _bind(http.address, http.port) as listener, closing(Engine(settings)) as engine:
        server = _Server(Api(engine, api_settings), http)
        tune_gc()
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # so that the next start can have the port
        try:
            listener.listen(server.config.backlog)
        except OSError as error:
            raise _cannot_listen(http.address, http.port, error) from None
        host, port = listener.getsockname()[:2]
        _on_stop_signals(server.handle_exit)  # uvicorn would set this only while it serves
        scheme = "https" if http.ssl_certfile else "http"
        log.info("Serving on %s://%s:%d", scheme, f"[{host}]" if ":" in host else host, port)
        try:
            uvloop.run(server.run_on(listener))
        finally:
            _on_stop_signals(signal.SIG_IGN)  # a further one must not cut the clean-up short


def _on_stop_signals(handler: Any) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, handler)


def _check_certificate(http: ServerSettings) -> None:
    if http.ssl_certfile or http.ssl_keyfile:
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(http.ssl_certfile or "", http.ssl_keyfile)
        except OSError as error:
            raise Refusal(f"--ssl-certfile and --ssl-keyfile are no certificate and its key. {quote(error)}") from None


def _bind(host: str, port: int) -> socket.socket:
    """Without SO_REUSEADDR if that works, since a socket that has it does not hold its port until it listens."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    try:
        with suppress(OSError):
            listener.bind((host, port))
            return listener
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # an earlier server's connections can linger
        listener.bind((host, port))
        return listener
    except (OSError, TypeError) as error:
        listener.close()
        raise _cannot_listen(host, port, error) from None


def _cannot_listen(host: str, port: int, error: Exception) -> Refusal:
    return Refusal(f"Cannot listen on {host} port {port}. {quote(error)}", "Choose another --port or --host.")


def _hide_from_access_log(paths: Collection[str], root_path: str) -> None:
    def is_shown(record: logging.LogRecord) -> bool:
        # uvicorn's arguments: the client, the method, the path with its query, the HTTP version and the status.
        path = str(record.args[2]).partition("?")[0] if isinstance(record.args, tuple) else ""
        return path not in paths and path.removeprefix(root_path) not in paths

    logging.getLogger("uvicorn.access").addFilter(is_shown)


class _Server(uvicorn.Server):
    def __init__(self, api: Api, http: ServerSettings) -> None:
        self._engine = api.engine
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
        """SIGTERM drains. SIGINT stops at once."""
        self._traffic.draining = True
        grace = self._http.shutdown_timeout if sig == signal.SIGTERM else 0
        self._drain_until = min(self._drain_until, time.monotonic() + grace)

    async def main_loop(self) -> None:
        def make_protocol() -> asyncio.Protocol:
            kind: Any = self.config.http_protocol_class
            return kind(config=self.config, server_state=self.server_state, app_state={})

        reserve = _RESERVED_FILES + _RESERVED_FILES_PER_RANK * self._engine.config.settings.ranks
        async with asyncio.TaskGroup() as tasks:
            accepting = tasks.create_task(Acceptor(self._listener, make_protocol, self.config.ssl, reserve).run())
            await super().main_loop()
            accepting.cancel()

    async def run_on(self, listener: socket.socket) -> None:
        self._listener = listener
        serving = asyncio.create_task(self.serve(sockets=[]))  # `main_loop` accepts the connections
        engine = self._engine
        traffic = self._traffic
        activity = Activity(self._engine)
        next_line = time.monotonic() + _LOG_SECONDS
        while not (engine.failure or traffic.draining or serving.done()):
            await asyncio.sleep(_TICK_SECONDS)
            if time.monotonic() > next_line and not self._http.disable_log_stats:
                next_line = time.monotonic() + _LOG_SECONDS
                if line := activity.line():
                    log.info("%s", line)
        if traffic.draining:
            log.info("Shutting down, with %d requests running", traffic.active)
        while traffic.active and not engine.failure and time.monotonic() < self._drain_until and not serving.done():
            await asyncio.sleep(_TICK_SECONDS)
        failure = engine.failure
        await asyncio.to_thread(engine.close)  # which ends any request that is left with an error
        await asyncio.to_thread(self._app.state.preparer.close)
        self.should_exit = True
        await serving
        if failure:
            raise failure
