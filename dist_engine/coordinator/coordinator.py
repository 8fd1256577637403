"""Gives each request to a replica, and passes its outputs back. All state belongs to one thread."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NoReturn

import msgspec

from dist_engine.config.engine import EngineConfig
from dist_engine.coordinator.environment import rank_environment
from dist_engine.coordinator.startup import Startup
from dist_engine.errors import EngineError, EngineFailure, Refusal, quote
from dist_engine.executors.base import Executor, Exited
from dist_engine.protocol import Abort, Failed, Load, LoadWeights, NewRequest, Output, Stepped, Submit, Wake

RANK_ENTRY = "dist_engine.replica.rank:main"
# A rank that is killed makes its peers raise, and their reports can come first.
_CAUSE_SECONDS = 0.2


@dataclass(eq=False)
class Replica:
    ranks: range
    load: Load = field(default_factory=Load)
    requests: int = 0
    outstanding: int = 0  # tokens that its requests may still need
    heard: float = 0.0


@dataclass(slots=True)
class _Assignment:
    replica: Replica
    outstanding: int
    prompt_len: int  # 0 once the prompt has been read


class Coordinator:
    """`deliver` and `fail` are called on the coordinator's thread."""

    def __init__(
        self,
        config: EngineConfig,
        executor: Executor,
        deliver: Callable[[list[Output]], None],
        fail: Callable[[EngineError], None],
    ) -> None:
        self._config, self._executor, self._switchboard = config, executor, executor.switchboard
        self._deliver, self._fail = deliver, fail
        self.replicas = [Replica(range(n * config.tp, (n + 1) * config.tp)) for n in range(config.dp)]
        self.startup = Startup(range(config.dp * config.tp), self._switchboard, config.settings.startup_timeout)
        self._assignments: dict[int, _Assignment] = {}
        self._thread = threading.Thread(target=self._serve, name="coordinator", daemon=True)
        self._closing = False

    def check(self) -> None:
        """Start the ranks, and wait until all have passed the checks. They then wait for `load`."""
        payload = msgspec.msgpack.encode(self._config)
        for rank in self.startup.ranks:
            self._executor.start(rank, RANK_ENTRY, payload, rank_environment(self._config, rank))
        self._await_all(self.startup.checked, lambda: None)

    def load(self) -> None:
        for rank in self.startup.ranks:
            self._switchboard.send(rank, LoadWeights())

    def await_ready(self, on_progress: Callable[[], None]) -> None:
        self._await_all(self.startup.ready, on_progress)
        self._thread.start()

    def submit(self, requests: list[NewRequest]) -> None:
        self._switchboard.post(Submit(requests))

    def abort(self, request_ids: list[int]) -> None:
        self._switchboard.post(Abort(request_ids))

    def close(self) -> None:
        self._closing = True
        if self._thread.is_alive():
            self._switchboard.post(None)
            self._thread.join()
        self._executor.close()

    def _await_all(self, reports: dict[int, Any], on_progress: Callable[[], None]) -> None:
        startup = self.startup
        startup.extend_deadline()
        while len(reports) < len(startup.ranks):
            for rank, message in self._switchboard.receive(startup.deadline - time.monotonic()):
                self._handle(rank, message)
            on_progress()
            if time.monotonic() > startup.deadline:
                raise EngineFailure(
                    f"Start-up made no progress within {self._config.settings.spelled('startup_timeout')} seconds, "
                    f"waiting for {startup.laggards(self._executor.frozen_ranks())}."
                )

    def _serve(self) -> None:
        timeout = self._config.settings.stall_timeout
        try:
            while not self._closing:
                busy = [replica.heard for replica in self.replicas if replica.requests]
                for rank, message in self._switchboard.receive(
                    min(busy) + timeout - time.monotonic() if busy else None
                ):
                    self._handle(rank, message)
                for index, replica in enumerate(self.replicas):
                    if replica.requests and time.monotonic() > replica.heard + timeout:
                        self._raise_stall(index, replica)
        except Exception as error:
            self._executor.stop_ranks()
            self._fail(error if isinstance(error, EngineError) else EngineFailure(f"The engine raised {quote(error)}"))

    def _handle(self, rank: int | None, message: Any) -> None:
        match message:
            case Stepped(outputs, load) if rank is not None:
                replica = self.replicas[rank // self._config.tp]
                replica.load, replica.heard = load, time.monotonic()
                self._deliver([output for output in outputs if self._account(output)])
            case Submit(requests):
                self._route(requests)
            case Abort(request_ids):
                self._abort(request_ids)
            case Wake():
                for replica in self.replicas:
                    if rank not in replica.ranks:
                        self._switchboard.send(replica.ranks[0], message)
            case Exited() | Failed():
                self._raise_death(rank, message)
            case _ if rank is not None:
                self.startup.handle(rank, message)

    def _route(self, requests: list[NewRequest]) -> None:
        batches: dict[Replica, list[NewRequest]] = {}
        for request in requests:
            replica = min(self.replicas, key=lambda each: each.outstanding)
            if not replica.requests:
                replica.heard = time.monotonic()
            work = len(request.prompt) + request.sampling.max_tokens
            replica.requests, replica.outstanding = replica.requests + 1, replica.outstanding + work
            self._assignments[request.request_id] = _Assignment(replica, work, len(request.prompt))
            batches.setdefault(replica, []).append(request)
        for replica, batch in batches.items():
            self._switchboard.send(replica.ranks[0], Submit(batch))

    def _account(self, output: Output) -> bool:
        """Returns whether anyone still wants this output."""
        assignment = self._assignments.get(output.request_id)
        if assignment is None:
            return False
        done, assignment.prompt_len = assignment.prompt_len + len(output.tokens), 0
        assignment.outstanding -= done
        assignment.replica.outstanding -= done
        if output.finish_reason:
            self._release(output.request_id)
        return True

    def _release(self, request_id: int) -> Replica:
        assignment = self._assignments.pop(request_id)
        assignment.replica.requests -= 1
        assignment.replica.outstanding -= assignment.outstanding
        return assignment.replica

    def _abort(self, request_ids: list[int]) -> None:
        batches: dict[Replica, list[int]] = {}
        for request_id in request_ids:
            if request_id in self._assignments:
                batches.setdefault(self._release(request_id), []).append(request_id)
        for replica, batch in batches.items():
            self._switchboard.send(replica.ranks[0], Abort(batch))

    def _raise_death(self, rank: int | None, message: Exited | Failed) -> NoReturn:
        if isinstance(message, Failed) and message.refusal:
            raise Refusal(message.message)
        deadline = time.monotonic() + _CAUSE_SECONDS
        while isinstance(message, Failed) and (left := deadline - time.monotonic()) > 0:
            message = next((seen for _, seen in self._switchboard.receive(left) if isinstance(seen, Exited)), message)
        rank = message.rank if isinstance(message, Exited) else rank
        assert rank is not None
        phase = "serving" if rank in self.startup.ready else self.startup.progress[rank].phase
        if isinstance(message, Exited):
            raise EngineFailure(f"Rank {rank} {message.how} while {phase}.")
        raise EngineFailure(f"Rank {rank} failed while {phase}:\n{message.message}")

    def _raise_stall(self, index: int, replica: Replica) -> NoReturn:
        frozen = "".join(f" Rank {rank} is stopped." for rank in self._executor.frozen_ranks())
        raise EngineFailure(
            f"Replica {index} (ranks {replica.ranks[0]} to {replica.ranks[-1]}) finished no step within "
            f"{self._config.settings.spelled('stall_timeout')} seconds.{frozen}"
        )
