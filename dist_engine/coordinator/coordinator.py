"""The coordinator's loop. All of its state belongs to one thread, to which other threads post calls."""

import logging
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import msgspec

from dist_engine.config.engine import EngineConfig
from dist_engine.coordinator.calls import OpenCalls
from dist_engine.coordinator.dispatcher import Dispatcher
from dist_engine.coordinator.fleet import Fleet
from dist_engine.coordinator.operations import Operation, Result
from dist_engine.coordinator.replicas import Replica, RestartGroup
from dist_engine.coordinator.requests import TrackedRequest
from dist_engine.coordinator.resizing import Resizer
from dist_engine.coordinator.rollouts import Rollouts
from dist_engine.errors import EngineError, EngineFailure, quote
from dist_engine.executors.base import Executor, Exited, Program
from dist_engine.kv_events.publisher import Publishers
from dist_engine.protocol import (
    Accepted,
    Busy,
    CacheEvents,
    Done,
    Failed,
    FlushStore,
    Output,
    Pong,
    ResetPrefixCache,
    Scheduled,
    Stepped,
    ToCoordinator,
    Vocabulary,
    Wake,
)

RANK_ENTRY = "dist_engine.replica.entry:main"
_FLUSH_SECONDS = 5.0


def _program(config: EngineConfig) -> Program:
    return Program(RANK_ENTRY, msgspec.msgpack.encode(config))


class Coordinator:
    """Starts the replicas, and then serves requests on them. Call `check`, `load` and `await_ready`, in that order.

    `deliver` gets the outputs, and `fail` the error that ends the engine. Both are called on the coordinator's thread.
    `publishers` is given if KV events are on.
    """

    def __init__(
        self,
        config: EngineConfig,
        executor: Executor,
        deliver: Callable[[list[Output]], None],
        fail: Callable[[EngineError], None],
        clock: Callable[[], float] = time.monotonic,
        publishers: Publishers | None = None,
    ) -> None:
        self._config = config
        self._executor = executor
        self._router_socket = executor.router_socket
        self._deliver = deliver
        self._fail = fail
        self._clock = clock
        self._publishers = publishers
        self.fleet = Fleet(config, executor, _program(config), clock)
        self._calls = OpenCalls(self.fleet)
        self.resizer = Resizer(config, self.fleet, publishers)
        self._thread = threading.Thread(target=self._serve, name="coordinator", daemon=True)
        self._decoder = msgspec.msgpack.Decoder(ToCoordinator)
        self._closing = False

    def check(self) -> None:
        """Start the ranks, and wait until all have passed the checks. They then wait for `load`."""
        self.fleet.start()
        while not self.fleet.first_startup.all_checked:
            self._handle_events()

    def load(self) -> None:
        """Tell the ranks to read their weights. Returns at once."""
        self.fleet.first_startup.load()

    def await_ready(self, on_progress: Callable[[], None], vocabulary: Vocabulary | None = None) -> None:
        """Wait until the ranks are ready, and then start to serve."""
        self.fleet.first_startup.extend_deadline()
        while not self.fleet.first_startup.all_ready:
            self._handle_events()
            on_progress()
        self.fleet.begin_serving(vocabulary)
        self._dispatcher = Dispatcher(self._config, self.fleet, self._deliver)
        self.rollouts = Rollouts(self._config, self.fleet, self._calls, self._dispatcher)
        self._start_thread()

    def restart_with(self, config: EngineConfig) -> None:
        """Give this config to the replicas that start from now on, and start the late ones, which waited for it."""
        self.fleet.program = _program(config)
        self._router_socket.post(self.fleet.start_late_groups)

    def waiting(self, replica: Replica) -> int:
        """How many of the replica's requests are not running yet. Those that have no replica count for the first."""
        waiting = max(len(replica.requests) - replica.load.running, 0)
        if replica.index == 0:
            waiting += len(self._dispatcher.held)
        return waiting

    @property
    def unfinished_requests(self) -> list[TrackedRequest]:
        return self._dispatcher.unfinished

    def status(self) -> list[dict[str, Any]]:
        """Each replica's entry in /status."""
        return [self._status_of(replica, group) for group in self.fleet.groups for replica in group.replicas]

    def _status_of(self, replica: Replica, group: RestartGroup) -> dict[str, Any]:
        state: str = replica.state
        if self._closing:
            state = "dead"
        elif state == "ready" and group.membership != "member":
            state = "draining" if group.membership == "leaving" else "starting"
        elif state == "ready" and group.is_behind:
            state = "behind"
        return {
            "rank": replica.index,
            "group": replica.index // self._config.ep_replicas,
            "state": state,
            "silent_seconds": replica.watchdog.silent_seconds,
            "last_failure": replica.last_failure,
            "running": replica.load.running,
            "waiting": self.waiting(replica),
            "kv_cache_usage": replica.load.kv_cache_usage,
            "preemptions": replica.stats.preemptions,
            "encoded_images": replica.load.encoded_images,
            "restarts": replica.stats.restarts,
            "failovers": replica.stats.failovers,
            "prompt_tokens": replica.stats.prompt_tokens,
            "cached_tokens": replica.stats.cached_tokens,
            "generation_tokens": replica.stats.generation_tokens,
            "store": msgspec.to_builtins(replica.load.store),
            "experts": msgspec.to_builtins(replica.load.experts),
            "workers": msgspec.to_builtins(replica.workers),
        }

    def submit(self, requests: list[TrackedRequest]) -> None:
        self._router_socket.post(lambda: self._dispatcher.add(requests))

    def end(self, request_ids: list[int], reason: str) -> None:
        self._router_socket.post(lambda: self._dispatcher.end(request_ids, reason))

    def reset_prefix_cache(self) -> threading.Event:
        """Empty the prefix caches. No request that is submitted after this call finds what was cached before it.

        The event is set once every replica is done. One that is not ready starts with an empty cache anyway.
        """
        done = threading.Event()
        self._router_socket.post(self._dispatcher.forget_prefixes)
        self._router_socket.post(lambda: self._calls.start(ResetPrefixCache(), done.set))
        return done

    def resize(self, num_replicas: int, drain_timeout: float) -> Future[None]:
        """Begin to add or remove replicas. The future never ends if the engine does first."""
        done: Future[None] = Future()
        self._router_socket.post(lambda: self.resizer.begin(num_replicas, drain_timeout, done))
        return done

    def operate(self, operation: Operation[Result]) -> Future[Result]:
        """Queue one of `rollouts`' operations. The future never ends if the engine does first."""
        done: Future[Result] = Future()
        self._router_socket.post(lambda: self.rollouts.run(operation, done))
        return done

    def flush_store(self) -> None:
        """Wait a little for the disk tier, whose writes lag, so that the next engine finds the last requests too."""
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            done = threading.Event()
            self._router_socket.post(lambda: self._calls.start(FlushStore(), done.set))
            done.wait(_FLUSH_SECONDS)

    def close(self) -> None:
        self._closing = True
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._router_socket.post(lambda: None)  # wakes the thread
            self._thread.join()
        self._executor.close()

    def _start_thread(self) -> None:
        self._thread.start()

    def _serve(self) -> None:
        try:
            while not self._closing:
                self.serve_once()
        except Exception as error:
            if isinstance(error, EngineError):
                cause = str(error)
            else:
                cause = quote(error)
                if not self._closing:
                    logging.getLogger("dist_engine").exception("The coordinator failed")
            self.fleet.stop()
            self._fail(EngineFailure(cause))

    def serve_once(self) -> None:
        """One turn of the loop: wait for events and handle them, resize, fail requests over, and send the held ones."""
        self._handle_events(self._dispatcher.deadline)
        self.resizer.advance()
        while self.fleet.changed:
            group = self.fleet.changed.pop(0)
            self._dispatcher.on_change(group)
            self._calls.on_lost(group.replicas)
            self.rollouts.on_change(group)
            if self._publishers and group.state != "ready":
                for replica in group.replicas:
                    self._publishers[replica.index].publish_cleared()
        self.rollouts.advance()
        self._dispatcher.dispatch()

    def _handle_events(self, deadline: float = math.inf) -> None:
        """Wait for the first event or deadline. Then handle the messages, exits, posted calls and timers."""
        fleet = self.fleet
        self._router_socket.wait(min(deadline, fleet.deadline) - self._clock())
        for rank, attempt, data in self._router_socket.messages():
            if attempt == fleet.replica_of(rank).attempt:
                self._handle_message(rank, self._decoder.decode(data))
        for event in self._router_socket.events():
            if not isinstance(event, Exited):
                event()  # a call that another thread has posted
            elif event.attempt == fleet.replica_of(event.rank).attempt:
                fleet.on_end(event.rank, event)
        fleet.run_timers()

    def _handle_message(self, rank: int, message: ToCoordinator) -> None:
        replica = self.fleet.replica_of(rank)
        match message:
            case Stepped(outputs):
                self.fleet.on_step(replica, message)
                self._dispatcher.on_outputs(replica, outputs)
            case CacheEvents(encoded):
                if self._publishers:  # `check` opens none
                    self._publishers[replica.index].publish(encoded)
            case Accepted(request_ids):
                self._dispatcher.on_accepted(request_ids)
            case Scheduled(request_ids):
                self._dispatcher.on_scheduled(request_ids)
            case Done():
                self._calls.on_done(replica, message)
            case Busy():
                replica.watchdog.on_busy(rank)
            case Pong():
                self.fleet.on_pong(rank, message)
            case Wake():
                for other in self.fleet.group_of(replica).replicas:
                    if other is not replica:
                        self.fleet.send(other.leader, message)
            case Failed():
                self.fleet.on_end(rank, message)
            case _:
                self.fleet.on_startup_message(rank, message)
