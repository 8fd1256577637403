"""The replicas' lives: start, death, and restart with back-off."""

import logging
import time
from dataclasses import dataclass, field
from typing import Literal

from dist_engine.config.engine import EngineConfig
from dist_engine.coordinator.startup import Startup
from dist_engine.coordinator.stats import Stats
from dist_engine.errors import EngineError, EngineFailure, Refusal
from dist_engine.executors.base import Executor, Exited, Program
from dist_engine.protocol import Failed, Load, Ready, StartupMessage, ToRank

log = logging.getLogger("dist_engine")

# A rank that is killed makes its peers raise, and their reports can come before the news of its exit.
_CAUSE_SECONDS = 0.2
_FIRST_BACKOFF, _LONGEST_BACKOFF = 0.25, 30.0
# A replica that has stepped, or has stayed up this long, has recovered.
_RECOVERED_SECONDS = 30.0


@dataclass(eq=False)
class Replica:
    index: int
    ranks: range
    state: Literal["starting", "ready", "failing", "dead"] = "starting"
    attempt: int = 0
    workers: list[Ready] = field(default_factory=list)
    load: Load = field(default_factory=Load)
    stats: Stats = field(default_factory=Stats)
    requests: set[int] = field(default_factory=set)
    heard: float = 0.0
    knows_vocabulary: bool = False


@dataclass(eq=False)
class Unit:
    """Replicas that live and die together: one alone, or all that share experts."""

    replicas: list[Replica]
    startup: Startup | None = None
    due: float = float("inf")  # of the restart, or, while failing, of the verdict on the cause
    suspected: EngineError | None = None
    failures: list[EngineError] = field(default_factory=list)  # since it last recovered
    ready_since: float = float("inf")

    @property
    def ranks(self) -> range:
        return range(self.replicas[0].ranks.start, self.replicas[-1].ranks.stop)

    @property
    def state(self) -> str:
        return self.replicas[0].state

    @property
    def name(self) -> str:
        return f"Replica {self.replicas[0].index}" if len(self.replicas) == 1 else "The replicas"


class Fleet:
    """Raises from any method when the engine cannot go on. Collects in `changed` the units that died or recovered."""

    def __init__(self, config: EngineConfig, executor: Executor, program: Program) -> None:
        self._config, self._settings, self._executor, self._program = config, config.settings, executor, program
        self.replicas = [Replica(n, range(n * config.tp, (n + 1) * config.tp)) for n in range(config.dp)]
        self.units = [Unit(self.replicas)] if config.lockstep else [Unit([replica]) for replica in self.replicas]
        self.first_startup = self._startup(range(config.dp * config.tp))
        for unit in self.units:
            unit.startup = self.first_startup
        self.changed: list[tuple[Unit, EngineError | None]] = []

    def _startup(self, ranks: range) -> Startup:
        return Startup(ranks, self.send, self._settings.startup_timeout)

    def start(self) -> None:
        self.first_startup.extend_deadline()
        self._executor.start(self.first_startup.ranks, 0, self._program)

    def stop(self) -> None:
        self._executor.stop(self.first_startup.ranks)
        for replica in self.replicas:
            replica.state = "dead"

    def replica_of(self, rank: int) -> Replica:
        return self.replicas[rank // self._config.tp]

    def unit_of(self, replica: Replica) -> Unit:
        return self.units[0 if self._config.lockstep else replica.index]

    def send(self, rank: int, message: ToRank) -> None:
        self._executor.switchboard.send(rank, self.replica_of(rank).attempt, message)

    def on_startup_message(self, rank: int, message: StartupMessage) -> None:
        startup = self.unit_of(self.replica_of(rank)).startup
        assert startup is not None
        startup.handle(rank, message)
        if startup is not self.first_startup:
            startup.load()
        if not startup.all_ready:
            return
        for unit in [unit for unit in self.units if unit.startup is startup and unit.state == "starting"]:
            unit.startup, unit.ready_since = None, time.monotonic()
            for replica in unit.replicas:
                replica.state, replica.workers = "ready", [startup.ready[each] for each in replica.ranks]
            if startup is not self.first_startup:
                log.info("%s passed the checks again and is ready", unit.name)
            self.changed.append((unit, None))

    def on_step(self, replica: Replica, load: Load) -> None:
        replica.stats.preemptions += load.preemptions - replica.load.preemptions
        replica.load, replica.heard = load, time.monotonic()
        self.unit_of(replica).failures.clear()

    def on_end(self, rank: int, news: Exited | Failed) -> None:
        unit = self.unit_of(self.replica_of(rank))
        phase = unit.startup.progress[rank].phase if unit.startup else "serving"
        if news.refusal:
            self._bury(unit, Refusal(news.how if isinstance(news, Exited) else news.message))
        elif isinstance(news, Exited):
            self._bury(unit, EngineFailure(f"Rank {rank} {news.how} while {phase}."))
        elif unit.state != "failing":
            unit.suspected = EngineFailure(f"Rank {rank} failed while {phase}:\n{news.message}")
            unit.due = time.monotonic() + _CAUSE_SECONDS
            for replica in unit.replicas:
                replica.state = "failing"

    def deadline(self, unit: Unit) -> float:
        if unit.state == "starting" and unit.startup:
            return unit.startup.deadline
        if unit.state == "ready":
            busy = [replica.heard for replica in unit.replicas if replica.requests]
            return min(busy, default=float("inf")) + self._settings.stall_timeout
        return unit.due

    def keep_time(self) -> None:
        now = time.monotonic()
        for unit in self.units:
            if now < self.deadline(unit):
                continue
            if unit.state == "dead":
                self._restart(unit)
            else:
                self._bury(unit, unit.suspected or self._timed_out(unit))

    def _timed_out(self, unit: Unit) -> EngineError:
        frozen, spelled = self._executor.frozen_ranks(), self._settings.spelled
        if unit.startup:
            waited = f"waiting for {unit.startup.laggards(frozen)}"
            return EngineFailure(f"Start-up made no progress within {spelled('startup_timeout')} seconds, {waited}.")
        stopped = "".join(f" Rank {rank} is stopped." for rank in frozen if rank in unit.ranks)
        ranks = f"ranks {unit.ranks[0]} to {unit.ranks[-1]}" if len(unit.ranks) > 1 else f"rank {unit.ranks[0]}"
        return EngineFailure(
            f"{unit.name} ({ranks}) finished no step within {spelled('stall_timeout')} seconds.{stopped}"
        )

    def _bury(self, unit: Unit, cause: EngineError) -> None:
        if unit.startup is self.first_startup or not self._executor.can_restart or not self._settings.max_restarts:
            raise cause
        self._executor.stop(unit.ranks)
        if time.monotonic() - unit.ready_since > _RECOVERED_SECONDS:
            unit.failures.clear()
        unit.failures.append(cause)
        if len(unit.failures) > self._settings.max_restarts:
            raise EngineFailure(
                f"{unit.name} did not recover in {self._settings.spelled('max_restarts')} tries.\n"
                f"The first cause: {unit.failures[0]}\nThe last: {cause}"
            )
        backoff = min(_FIRST_BACKOFF * 2 ** min(len(unit.failures) - 1, 16), _LONGEST_BACKOFF)
        log.warning("%s\n%s will restart in %g s", cause, unit.name, backoff)
        unit.startup, unit.suspected, unit.ready_since, unit.due = None, None, float("inf"), time.monotonic() + backoff
        for replica in unit.replicas:
            # The new attempt number makes whatever the old processes still say stale.
            replica.state, replica.attempt, replica.workers = "dead", replica.attempt + 1, []
            replica.load, replica.knows_vocabulary = Load(), False
        self.changed.append((unit, cause))

    def _restart(self, unit: Unit) -> None:
        unit.startup = self._startup(unit.ranks)
        for replica in unit.replicas:
            replica.state = "starting"
            replica.stats.restarts += 1
        self._executor.start(unit.ranks, unit.replicas[0].attempt, self._program)
