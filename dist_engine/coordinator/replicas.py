"""The replicas' lives: start, health, death, and restart with back-off."""

import itertools
import logging
import math
import time
from dataclasses import dataclass, field
from typing import Literal

import msgspec

from dist_engine.config.engine import EngineConfig
from dist_engine.coordinator.startup import Startup
from dist_engine.coordinator.stats import Stats
from dist_engine.coordinator.watchdog import Watchdog
from dist_engine.errors import EngineError, EngineFailure, Refusal
from dist_engine.executors.base import Executor, Exited, Program
from dist_engine.protocol import (
    Failed,
    Load,
    NewRequest,
    Ping,
    Ready,
    Sampling,
    StartupMessage,
    Stepped,
    Submit,
    ToRank,
    Vocabulary,
)

log = logging.getLogger("dist_engine")

# A rank that is killed makes its peers raise, and their reports can come before the news of its exit.
_CAUSE_SECONDS = 0.2
_FIRST_BACKOFF, _LONGEST_BACKOFF = 0.25, 30.0
# A replica that crashes this soon after its start, having had no request, is in a crash loop.
_CRASH_LOOP_SECONDS = 30.0
_TICK_SECONDS = 0.25
# New requests avoid a replica that has been silent this long.
_SILENT_SECONDS = 1.5

# "failing" awaits the verdict on the cause, "dead" awaits its restart, and "down" has used up --max-restarts.
State = Literal["starting", "ready", "failing", "dead", "down"]


@dataclass(eq=False)
class Replica:
    index: int
    ranks: range
    watchdog: Watchdog
    state: State = "starting"
    attempt: int = 0
    workers: list[Ready] = field(default_factory=list)
    load: Load = field(default_factory=Load)
    stats: Stats = field(default_factory=Stats)
    requests: set[int] = field(default_factory=set)  # by the ids that the replica knows them under
    last_failure: str | None = None
    # These two are of the present attempt.
    probe: int | None = None  # the id of the probe that it has yet to finish
    has_had_requests: bool = False


@dataclass(eq=False)
class RestartGroup:
    """Replicas that live and die together: one alone, or all of them under expert parallelism."""

    replicas: list[Replica]
    startup: Startup | None = None
    due: float = math.inf  # of the restart, or of the verdict on `reported`
    reported: EngineError | None = None  # a rank's error, which may be only the effect of a peer's exit
    failures: list[EngineError] = field(default_factory=list)  # in a row
    ready_since: float = math.inf

    @property
    def ranks(self) -> range:
        return range(self.replicas[0].ranks.start, self.replicas[-1].ranks.stop)

    @property
    def state(self) -> State:
        return self.replicas[0].state

    def enter(self, state: State) -> None:
        if self.state == "down" and state != "ready":  # it stays down through its retries, until one succeeds
            return
        for replica in self.replicas:
            replica.state = state

    @property
    def name(self) -> str:
        return f"Replica {self.replicas[0].index}" if len(self.replicas) == 1 else "The expert-parallel group"

    @property
    def silent_seconds(self) -> float:
        return max(replica.watchdog.silent_seconds for replica in self.replicas)

    @property
    def is_probing(self) -> bool:
        return any(replica.probe is not None for replica in self.replicas)

    @property
    def deadline(self) -> float:
        return self.startup.deadline if self.startup and not self.reported else self.due


class Fleet:
    """Raises from any method when the engine cannot go on. Collects in `changed` the groups that died or recovered."""

    def __init__(self, config: EngineConfig, executor: Executor, program: Program) -> None:
        self._config, self._settings, self._executor, self.program = config, config.settings, executor, program
        self._tick_seconds, self._next_tick = min(_TICK_SECONDS, self._settings.stall_timeout / 4), 0.0
        size = self._settings.replica_size
        self.replicas = [
            Replica(n, range(n * size, (n + 1) * size), Watchdog(self._tick_seconds)) for n in range(config.dp)
        ]
        together = [self.replicas] if config.lockstep else [[replica] for replica in self.replicas]
        self.first_startup = self._startup(range(self._settings.ranks))
        self.groups = [RestartGroup(replicas, self.first_startup) for replicas in together]
        self.changed: list[RestartGroup] = []
        self.vocabulary: Vocabulary | None = None
        self._probe_ids = itertools.count(-1, -1)

    def _startup(self, ranks: range) -> Startup:
        return Startup(ranks, self.send, self._settings.startup_timeout)

    def start(self) -> None:
        self.first_startup.extend_deadline()
        self._executor.start(self.first_startup.ranks, 0, self.program)

    def stop(self) -> None:
        self._executor.stop(self.first_startup.ranks)
        for group in self.groups:
            group.enter("dead")

    def replica_of(self, rank: int) -> Replica:
        return self.replicas[rank // self._settings.replica_size]

    def group_of(self, replica: Replica) -> RestartGroup:
        return self.groups[0 if self._config.lockstep else replica.index]

    def responsive(self) -> list[RestartGroup]:
        """The ready groups that are not silent. If all are, all: their steps may simply be long."""
        ready = [group for group in self.groups if group.state == "ready"]
        return [group for group in ready if group.silent_seconds < _SILENT_SECONDS] or ready

    def send(self, rank: int, message: ToRank) -> None:
        self._executor.switchboard.send(rank, self.replica_of(rank).attempt, msgspec.msgpack.encode(message))

    def ping(self, replica: Replica) -> None:
        replica.watchdog.unanswered_pings += 1
        self.send(replica.ranks[0], Ping())

    def probe(self, group: RestartGroup) -> None:
        """Run a request of one token. Its end proves that every rank steps, and has done all that came before."""
        for replica in group.replicas:
            replica.probe = next(self._probe_ids)
            self.send(replica.ranks[0], Submit([NewRequest(replica.probe, [0], Sampling(max_tokens=1))]))

    def on_startup_message(self, rank: int, message: StartupMessage) -> None:
        group = self.group_of(self.replica_of(rank))
        startup = group.startup
        assert startup is not None
        startup.handle(rank, message)
        if isinstance(message, Ready) and rank == self.replica_of(rank).ranks[0] and self.vocabulary:
            self.send(rank, self.vocabulary)  # to learn it takes seconds, which no request should wait for
        if startup is self.first_startup:
            if startup.all_ready:
                for each in self.groups:
                    self._become_ready(each, startup)
            return
        startup.load()
        if startup.all_ready:  # a replica that cannot step must not get a user's request, and cast the blame on it
            startup.begin_probe()
            self.probe(group)

    def _become_ready(self, group: RestartGroup, startup: Startup) -> None:
        if group.reported:
            return
        group.startup, group.due, group.ready_since = None, math.inf, time.monotonic()
        for replica in group.replicas:
            replica.workers = [startup.ready[rank] for rank in replica.ranks]
            replica.watchdog = Watchdog(self._tick_seconds)  # a ping that was sent meanwhile is lost
        group.enter("ready")
        if startup is not self.first_startup:
            log.info("%s passed the checks again and is ready", group.name)
        self.changed.append(group)

    def on_step(self, replica: Replica, step: Stepped) -> None:
        replica.watchdog.on_step()
        self._on_load(replica, step.load)
        if replica.probe is not None and any(output.request_id == replica.probe for output in step.outputs):
            replica.probe, group = None, self.group_of(replica)
            if group.startup and not group.is_probing:
                self._become_ready(group, group.startup)

    def on_pong(self, replica: Replica, load: Load) -> None:
        replica.watchdog.on_pong()
        self._on_load(replica, load)

    def _on_load(self, replica: Replica, load: Load) -> None:
        replica.stats.on_load(replica.load, load)
        replica.load = load

    def on_end(self, rank: int, news: Exited | Failed) -> None:
        group = self.group_of(self.replica_of(rank))
        phase = group.startup.progress[rank].phase if group.startup else "serving"
        if news.refusal:
            self._on_death(group, Refusal(news.how if isinstance(news, Exited) else news.message), crashed=True)
        elif isinstance(news, Exited):
            self._on_death(group, EngineFailure(f"Rank {rank} {news.how} while {phase}."), news.crashed)
        elif not group.reported:
            group.reported = EngineFailure(f"Rank {rank} failed while {phase}:\n{news.message}")
            group.due = time.monotonic() + _CAUSE_SECONDS
            group.enter("failing")

    @property
    def deadline(self) -> float:
        """When `keep_time` has something to do."""
        return min(self._next_tick, *(group.deadline for group in self.groups))

    def keep_time(self) -> None:
        now = time.monotonic()
        if now >= self._next_tick:
            self._next_tick = now + self._tick_seconds
            for group in self.groups:
                if group.state == "ready":
                    self._check_health(group)
        for group in self.groups:
            if now < group.deadline:
                continue
            if group.reported:
                self._on_death(group, group.reported, crashed=True)
            elif group.startup:
                limit = self._settings.spelled("startup_timeout")
                late = group.startup.laggards(self._executor.frozen_ranks())
                cause = EngineFailure(f"Start-up made no progress within {limit} seconds, waiting for {late}.")
                self._on_death(group, cause, crashed=False)
            else:
                self._restart(group)

    def _check_health(self, group: RestartGroup) -> None:
        for replica in group.replicas:
            replica.watchdog.tick(has_work=replica.load.running + replica.load.waiting > 0)
            if not replica.watchdog.unanswered_pings:
                self.ping(replica)
        if group.silent_seconds >= self._settings.stall_timeout:
            ranks, limit = group.ranks, self._settings.spelled("stall_timeout")
            named = f"ranks {ranks[0]} to {ranks[-1]}" if len(ranks) > 1 else f"rank {ranks[0]}"
            stopped = "".join(f" Rank {rank} is stopped." for rank in self._executor.frozen_ranks() if rank in ranks)
            cause = EngineFailure(f"{group.name} ({named}) finished no step within {limit} seconds.{stopped}")
            self._on_death(group, cause, crashed=False)

    def _on_death(self, group: RestartGroup, cause: EngineError, crashed: bool) -> None:
        """`crashed` says that a rank ended by itself, and was not killed from outside."""
        if group.startup is self.first_startup or not self._executor.can_restart:
            raise cause
        self._executor.stop(group.ranks)
        crash_loop = (
            crashed
            and time.monotonic() - group.ready_since < _CRASH_LOOP_SECONDS
            and not any(replica.has_had_requests for replica in group.replicas)  # or one of those may be the cause
        )
        if not (group.startup or crash_loop):
            group.failures.clear()
        group.failures.append(cause)
        group.startup, group.reported = None, None
        for replica in group.replicas:
            # The new attempt number makes whatever the old processes still say stale.
            replica.attempt, replica.last_failure = replica.attempt + 1, str(cause)
            replica.workers, replica.load, replica.watchdog = [], Load(), Watchdog(self._tick_seconds)
            replica.probe, replica.has_had_requests = None, False
        self._schedule_restart(group, cause)
        self.changed.append(group)

    def _schedule_restart(self, group: RestartGroup, cause: EngineError) -> None:
        most, limit = self._settings.max_restarts, self._settings.spelled("max_restarts")
        if len(group.failures) <= most:
            backoff = min(_FIRST_BACKOFF * 2 ** min(len(group.failures) - 1, 16), _LONGEST_BACKOFF)
            group.enter("dead")
            group.due = time.monotonic() + backoff
            log.warning("%s\n%s will restart in %g s", cause, group.name, backoff)
            return
        del group.failures[most + 1 :]  # the retries have no end
        group.enter("down")
        if all(each.state == "down" for each in self.groups):
            story = f"{group.name} did not recover in {limit} tries.\nThe first cause: {group.failures[0]}"
            raise EngineFailure(f"{story}\nThe last: {cause}") if most else cause
        group.due = time.monotonic() + _LONGEST_BACKOFF if most else math.inf
        retry = f"is tried again in {_LONGEST_BACKOFF:g} s" if most else "stays so"
        log.error("%s\n%s is down (%s), and %s. The others serve on", cause, group.name, limit, retry)

    def _restart(self, group: RestartGroup) -> None:
        group.startup = self._startup(group.ranks)
        group.enter("starting")
        for replica in group.replicas:
            replica.stats.restarts += 1
        self._executor.start(group.ranks, group.replicas[0].attempt, self.program)
