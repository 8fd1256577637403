"""The server's life: bind, start the engine and the API, listen, and drain."""

import asyncio
import os
import resource
import signal
import socket
import time
from contextlib import closing, suppress
from functools import partial
from types import FrameType
from typing import Any

import uvloop

from dist_engine.config.server import ApiSettings, ServerSettings
from dist_engine.config.settings import Settings
from dist_engine.console import log
from dist_engine.engine.core import Engine
from dist_engine.replica.collector import tune_gc
from dist_engine.server.activity import Activity
from dist_engine.server.api import Api
from dist_engine.server.control import Control
from dist_engine.server.http_server import HttpServer
from dist_engine.server.listener import bind, check_certificate, listen
from dist_engine.server.preparation import Preparer
from dist_engine.server.processes.count import count_api_processes
from dist_engine.server.processes.messages import ProcessSetup
from dist_engine.server.processes.relay import Relay
from dist_engine.server.processes.supervisor import Supervisor
from dist_engine.server.tracing.protocol import exporter_module
from dist_engine.server.traffic import Traffic

_TICK_SECONDS = 0.1
_LOG_SECONDS = 10.0


def serve(settings: Settings, api_settings: ApiSettings, http: ServerSettings) -> None:
    """Run the server until a signal stops it. If the engine fails, raise the first cause."""
    check_certificate(http)
    if http.otlp_traces_endpoint:
        exporter_module(http.otlp_traces_endpoint)  # to refuse before the engine's long start
    _raise_file_limit()
    num_processes = count_api_processes(settings, http)
    with bind(http.address, http.port) as listener:
        if num_processes == 1:
            _serve_in_this_process(settings, api_settings, http, listener)
        else:
            _serve_in_api_processes(settings, api_settings, http, listener, num_processes)


def _serve_in_this_process(
    settings: Settings, api_settings: ApiSettings, http: ServerSettings, listener: socket.socket
) -> None:
    with closing(Engine(settings)) as engine:
        api = Api(engine, api_settings)
        traffic = Traffic()
        traffic.local.pid = os.getpid()
        control = Control(engine, api.names[0], traffic)
        server = HttpServer(api, Preparer(api.handlers), http, listener, traffic, control)
        lifetime = _Lifetime(engine, traffic, http)
        listen(listener, http)
        lifetime.run(server)


def _serve_in_api_processes(
    settings: Settings, api_settings: ApiSettings, http: ServerSettings, listener: socket.socket, num_processes: int
) -> None:
    relay = Relay()
    with closing(Engine(settings, on_outputs=relay.put_outputs)) as engine:
        api = Api(engine, api_settings)
        traffic = Traffic.create_shared(num_processes)
        control = Control(engine, api.names[0], traffic)
        setup = ProcessSetup.of(api, http, listener, traffic)
        log.info("Starting %d API processes", num_processes)
        supervisor = Supervisor(engine, relay, control, traffic, setup, on_ready=partial(listen, listener, http))
        _Lifetime(engine, traffic, http).run(supervisor)


def _raise_file_limit() -> None:
    """Allow as many open files as the system does, since each stream takes one."""
    with suppress(ValueError, OSError):
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


def _on_stop_signals(handler: Any) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, handler)


class _Lifetime:
    """Decides when the server stops. From its construction on, a stop signal begins the drain."""

    def __init__(self, engine: Engine, traffic: Traffic, http: ServerSettings) -> None:
        self._engine = engine
        self._traffic = traffic
        self._http = http
        self._drain_until = float("inf")
        _on_stop_signals(self._begin_drain)

    def _begin_drain(self, number: int, frame: FrameType | None) -> None:
        """Running requests get --shutdown-timeout after SIGTERM, and no time after SIGINT."""
        self._traffic.server.is_draining = True
        grace = self._http.shutdown_timeout if number == signal.SIGTERM else 0
        self._drain_until = min(self._drain_until, time.monotonic() + grace)

    def run(self, front: HttpServer | Supervisor) -> None:
        tune_gc()
        try:
            uvloop.run(self._run(front))
        finally:
            _on_stop_signals(signal.SIG_IGN)  # a further one must not cut the clean-up short

    async def _run(self, front: HttpServer | Supervisor) -> None:
        """Serve until a signal comes or the engine fails. Then drain, and close the engine."""
        serving = asyncio.create_task(front.serve_until_stopped())
        await self._wait_until_stopped(serving)
        await self._drain(serving)
        failure = self._engine.failure
        await asyncio.to_thread(self._engine.close)  # after which any request that is left ends with an error
        front.stop()
        await serving
        if failure:
            raise failure

    def _can_serve(self, serving: asyncio.Task[None]) -> bool:
        return not self._engine.failure and not serving.done()

    async def _wait_until_stopped(self, serving: asyncio.Task[None]) -> None:
        """Meanwhile, log the engine's activity."""
        activity = Activity(self._engine)
        next_line_at = time.monotonic() + _LOG_SECONDS
        while self._can_serve(serving) and not self._traffic.server.is_draining:
            await asyncio.sleep(_TICK_SECONDS)
            if time.monotonic() > next_line_at and not self._http.disable_log_stats:
                next_line_at = time.monotonic() + _LOG_SECONDS
                line = activity.line()
                if line:
                    log.info("%s", line)

    async def _drain(self, serving: asyncio.Task[None]) -> None:
        """Wait for the running requests, until the deadline that `_begin_drain` has set."""
        traffic = self._traffic
        if traffic.server.is_draining:
            log.info("Shutting down, with %d requests running", traffic.total("requests"))
        while traffic.total("requests") and self._can_serve(serving) and time.monotonic() < self._drain_until:
            await asyncio.sleep(_TICK_SECONDS)
