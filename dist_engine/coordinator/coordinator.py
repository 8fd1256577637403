"""The coordinator's loop. All of its state belongs to one thread, to which other threads post calls."""

import logging
import math
import threading
import time
from collections.abc import Callable
from typing import Any

import msgspec

from dist_engine.config.engine import EngineConfig
from dist_engine.coordinator.dispatcher import Dispatcher, TrackedRequest
from dist_engine.coordinator.fleet import Fleet
from dist_engine.coordinator.replicas import Replica
from dist_engine.errors import EngineError, EngineFailure, quote
from dist_engine.executors.base import Executor, Exited, Program
from dist_engine.protocol import (
    Accepted,
    Failed,
    Output,
    Pong,
    Scheduled,
    Stepped,
    ToCoordinator,
    Vocabulary,
    Wake,
)

RANK_ENTRY = "dist_engine.replica.entry:main"


def _program(config: EngineConfig) -> Program:
    return Program(RANK_ENTRY, msgspec.msgpack.encode(config))


class Coordinator:
    """`deliver` and `fail` are called on the coordinator's thread."""

    def __init__(
        self,
        config: EngineConfig,
        executor: Executor,
        deliver: Callable[[list[Output]], None],
        fail: Callable[[EngineError], None],
    ) -> None:
        self._config = config
        self._executor = executor
        self._router_socket = executor.router_socket
        self._deliver = deliver
        self._fail = fail
        self.fleet = Fleet(config, executor, _program(config))
        self._thread = threading.Thread(target=self._serve, name="coordinator", daemon=True)
        self._decoder = msgspec.msgpack.Decoder(ToCoordinator)
        self._closing = False

    def check(self) -> None:
        """Start the ranks, and wait until all have passed the checks. They then wait for `load`."""
        self.fleet.start()
        while not self.fleet.first_startup.all_checked:
            self._turn()

    def load(self) -> None:
        self.fleet.first_startup.load()

    def await_ready(self, on_progress: Callable[[], None], vocabulary: Vocabulary | None = None) -> None:
        self.fleet.first_startup.extend_deadline()
        while not self.fleet.first_startup.all_ready:
            self._turn()
            on_progress()
        self.fleet.begin_serving(vocabulary)
        self._dispatcher = Dispatcher(self._config, self.fleet, self._deliver)
        self._thread.start()

    def restart_with(self, config: EngineConfig) -> None:
        """Replicas that start from now on get this config, which the late ones have waited for."""
        self.fleet.program = _program(config)
        self._router_socket.post(self.fleet.start_late_groups)

    @property
    def held(self) -> int:
        """How many requests wait for a replica."""
        return len(self._dispatcher.held)

    def waiting(self, replica: Replica) -> int:
        """Requests that have no row yet. Those that have no replica either count for the first."""
        return max(len(replica.requests) - replica.load.running, 0) + (self.held if replica.index == 0 else 0)

    def status(self) -> list[dict[str, Any]]:
        """Each replica's entry in /status."""
        return [
            {
                "rank": replica.index,
                "state": "dead" if self._closing else replica.state,
                "silent_seconds": replica.watchdog.silent_seconds,
                "last_failure": replica.last_failure,
                "running": replica.load.running,
                "waiting": self.waiting(replica),
                "kv_cache_usage": replica.load.kv_cache_usage,
                "preemptions": replica.stats.preemptions,
                "restarts": replica.stats.restarts,
                "failovers": replica.stats.failovers,
                "prompt_tokens": replica.stats.prompt_tokens,
                "cached_tokens": replica.stats.cached_tokens,
                "generation_tokens": replica.stats.generation_tokens,
                "workers": msgspec.to_builtins(replica.workers),
            }
            for replica in self.fleet.replicas
        ]

    def submit(self, requests: list[TrackedRequest]) -> None:
        self._router_socket.post(lambda: self._dispatcher.add(requests))

    def end(self, request_ids: list[int], reason: str) -> None:
        self._router_socket.post(lambda: self._dispatcher.end(request_ids, reason))

    def reset_prefix_cache(self) -> None:
        """No request that is submitted after this call finds what was cached before it."""
        self._router_socket.post(self._dispatcher.reset_prefix_cache)

    def close(self) -> None:
        self._closing = True
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._router_socket.post(lambda: None)
            self._thread.join()
        self._executor.close()

    def _serve(self) -> None:
        try:
            while not self._closing:
                self._turn(self._dispatcher.deadline)
                while self.fleet.changed:
                    self._dispatcher.on_change(self.fleet.changed.pop(0))
                self._dispatcher.dispatch()
        except Exception as error:
            if not isinstance(error, EngineError) and not self._closing:
                logging.getLogger("dist_engine").exception("The coordinator failed")
            self.fleet.stop()
            self._fail(EngineFailure(str(error) if isinstance(error, EngineError) else quote(error)))

    def _turn(self, deadline: float = math.inf) -> None:
        fleet = self.fleet
        self._router_socket.wait(min(deadline, fleet.deadline) - time.monotonic())
        for rank, attempt, data in self._router_socket.messages():
            if attempt == fleet.replica_of(rank).attempt:
                self._handle(rank, self._decoder.decode(data))
        for event in self._router_socket.events():
            if not isinstance(event, Exited):
                event()
            elif event.attempt == fleet.replica_of(event.rank).attempt:
                fleet.on_end(event.rank, event)
        fleet.keep_time()

    def _handle(self, rank: int, message: ToCoordinator) -> None:
        replica = self.fleet.replica_of(rank)
        match message:
            case Stepped(outputs):
                self.fleet.on_step(replica, message)
                self._dispatcher.on_outputs(replica, outputs)
            case Accepted(request_ids):
                self._dispatcher.on_accepted(request_ids)
            case Scheduled(request_ids):
                self._dispatcher.on_scheduled(request_ids)
            case Pong():
                self.fleet.on_pong(rank, message)
            case Wake():
                for other in self.fleet.replicas:
                    if other is not replica:
                        self.fleet.send(other.leader, message)
            case Failed():
                self.fleet.on_end(rank, message)
            case _:
                self.fleet.on_startup_message(rank, message)
