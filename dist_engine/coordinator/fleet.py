"""The replicas' lives: start, health, death, and restart with back-off."""

import itertools
import logging
import math
from collections.abc import Callable, Iterable, Sequence

import msgspec

from dist_engine.config.engine import EngineConfig
from dist_engine.coordinator.group_table import GroupTable
from dist_engine.coordinator.replicas import Replica, RestartGroup
from dist_engine.coordinator.startup import Startup
from dist_engine.coordinator.weights import ServedWeights
from dist_engine.errors import EngineError, EngineFailure, Refusal
from dist_engine.executors.base import Executor, Exited, Program
from dist_engine.executors.host_protocol import name_ranks
from dist_engine.protocol import (
    Failed,
    Load,
    NewRequest,
    Ping,
    Pong,
    Prompt,
    Sampling,
    StartupMessage,
    Stepped,
    Submit,
    ToRank,
    Vocabulary,
)

log = logging.getLogger("dist_engine")

# How long a rank's error waits for a better explanation. A rank that is killed makes its peers raise, and their
# reports can come before the news of its exit.
_EXIT_GRACE_SECONDS = 0.2
_FIRST_BACKOFF = 0.25
_MAX_BACKOFF = 30.0
# A replica that crashes this soon after its start, having had no request, is in a crash loop.
_CRASH_LOOP_SECONDS = 30.0
_TICK_SECONDS = 0.25


def _ranks_of(groups: list[RestartGroup]) -> list[int]:
    return [rank for group in groups for rank in group.ranks]


class Fleet(GroupTable):
    """Keeps the replicas running. Any method raises when the engine cannot go on.

    The groups that have their hosts at the outset share `first_startup`, in which any failure ends the engine.
    The others are late. Each starts by itself once it has its hosts, as a group that has died does.
    """

    def __init__(self, config: EngineConfig, executor: Executor, program: Program, clock: Callable[[], float]) -> None:
        super().__init__(config, tick_seconds=min(_TICK_SECONDS, config.settings.stall_timeout / 4))
        self._config = config
        self._settings = config.settings
        self._executor = executor
        self.program = program
        self.clock = clock
        self._next_tick = 0.0
        self.weights = ServedWeights(config)
        self._vocabulary: Vocabulary | None = None
        self._is_serving = False
        self._probe_ids = itertools.count(-1, -1)  # negative, unlike those of requests
        self.changed: list[RestartGroup] = []  # the groups that died, became ready or were removed, for the dispatcher

        unplaced = executor.unplaced_ranks()
        placed = [group for group in self.groups if unplaced.isdisjoint(group.ranks)]
        on_time = placed or self.groups
        self.first_startup = self._new_startup(_ranks_of(on_time))
        for group in on_time:
            group.startup = self.first_startup
        self._late = [group for group in self.groups if group.startup is None]
        for group in self._late:
            self._enter(group, "waiting")

    def _new_startup(self, ranks: Sequence[int]) -> Startup:
        return Startup(ranks, self.send_to_all, self._settings.startup_timeout, self.clock)

    def send(self, rank: int, message: ToRank) -> None:
        attempt = self.replica_of(rank).attempt
        self._executor.router_socket.send(rank, attempt, msgspec.msgpack.encode(message))

    def send_to_all(self, ranks: Iterable[int], message: ToRank) -> None:
        attempts = {rank: self.replica_of(rank).attempt for rank in ranks}
        self._executor.router_socket.send_to_all(attempts, msgspec.msgpack.encode(message))

    def ping(self, rank: int) -> None:
        self.replica_of(rank).watchdog.on_ping(rank)
        self.send(rank, Ping())

    def probe(self, group: RestartGroup) -> None:
        """Run a request of one token. Its end proves that every rank steps, and has done all that came before."""
        for replica in group.replicas:
            replica.probe = next(self._probe_ids)
            request = NewRequest(replica.probe, Prompt.of([0]), Sampling(max_tokens=1))
            self.send(replica.leader, Submit([request]))

    # Starting.

    def start(self) -> None:
        self.first_startup.extend_deadline()
        self._executor.start(self.first_startup.ranks, 0, self.program)
        if not self._config.fits_context_to_memory:  # or the late groups need the length that this start finds
            self.start_late_groups()

    def start_late_groups(self) -> None:
        while self._late:
            self._start_group(self._late.pop(0))

    def stop(self) -> None:
        self._executor.stop(_ranks_of(self.groups))
        for group in self.groups:
            self._enter(group, "dead")

    def _start_group(self, group: RestartGroup) -> None:
        group.startup = self._new_startup(group.ranks)
        self._executor.start(group.ranks, group.replicas[0].attempt, self.program)
        self._track_hosts([group])

    def _track_hosts(self, groups: list[RestartGroup]) -> None:
        """Set the state of each of these groups that is starting, by whether all of its hosts have joined."""
        unplaced = self._executor.unplaced_ranks()
        for group in groups:
            if group.startup is None or group.reported_error:
                continue
            lacks_host = not unplaced.isdisjoint(group.ranks)
            if group.lacks_host and not lacks_host:
                group.startup.extend_deadline()  # the wait must not use up the ranks' time
            group.lacks_host = lacks_host
            self._enter(group, "waiting" if lacks_host else "starting")

    def on_startup_message(self, rank: int, message: StartupMessage) -> None:
        group = self.group_of(self.replica_of(rank))
        startup = group.startup
        assert startup is not None
        startup.handle(rank, message)
        if startup is self.first_startup:  # the engine takes that one through its stages
            return
        startup.load()
        if not startup.all_ready:
            return
        if not self._is_serving:
            startup.deadline = math.inf  # it waits for `begin_serving`
            return
        for loaded in self.groups:  # those that a resize adds start together
            if loaded.startup is startup:
                self._admit(loaded, startup)

    def begin_serving(self, vocabulary: Vocabulary | None) -> None:
        """Call once the first start-up is complete. Its weights are the ones that the engine serves from now on."""
        self.weights.check(self.first_startup.ready)
        self._vocabulary = vocabulary
        self._is_serving = True
        for group in self.groups:
            if group.startup is self.first_startup:
                self._send_vocabulary(group)
                self._become_ready(group, self.first_startup)
            elif group.startup and group.startup.all_ready:
                self._admit(group, group.startup)

    def _admit(self, group: RestartGroup, startup: Startup) -> None:
        """Test a group that has loaded. It becomes ready when it has run its probe."""
        try:
            self.weights.check(startup.ready)
        except Refusal as refusal:
            self._on_death(group, refusal, crashed=False)
            return
        self._send_vocabulary(group)
        # A replica that cannot step must not get a user's request, and cast the blame on it.
        startup.begin_probe()
        self.probe(group)

    def _send_vocabulary(self, group: RestartGroup) -> None:
        """Send the leaders the vocabulary. It goes before any request, since a leader takes seconds to index it."""
        if self._vocabulary:
            self.send_to_all([replica.leader for replica in group.replicas], self._vocabulary)

    def _become_ready(self, group: RestartGroup, startup: Startup) -> None:
        if group.reported_error:
            return
        group.startup = None
        group.due_time = math.inf
        group.ready_since = self.clock()
        for replica in group.replicas:
            replica.workers = [startup.ready[rank] for rank in replica.ranks]
            replica.watchdog.reset()  # a ping that was sent meanwhile is lost
        self._enter(group, "ready")
        if startup is not self.first_startup:
            log.info("%s passed the checks and is ready", group.name)
        self.changed.append(group)

    # Resizing.

    def check_size(self, num_replicas: int) -> None:
        self._executor.check_size(num_replicas * self._settings.replica_size)

    def add_groups(self, num_replicas: int) -> list[RestartGroup]:
        """Start further groups, up to so many replicas in all. They are joining, and are not restarted while so.

        They share one start-up, as at the first start, so that ranks on one device divide its memory.
        """
        added = self._extend_to(num_replicas)
        replicas = [replica for group in added for replica in group.replicas]
        attempt = max(replica.attempt for replica in replicas)
        for replica in replicas:
            replica.attempt = attempt
        startup = self._new_startup(_ranks_of(added))
        for group in added:
            group.startup = startup
        self.set_membership(added, "joining")
        self._executor.start(startup.ranks, attempt, self.program)
        return added

    def remove_groups(self, groups: list[RestartGroup]) -> None:
        """End these groups, which must be the last ones."""
        self._drop_last(len(groups))
        self._executor.stop(_ranks_of(groups))
        for group in groups:
            for replica in group.replicas:
                replica.begin_next_attempt(cause=None)
        self.changed += groups

    def have_ended(self, groups: list[RestartGroup]) -> bool:
        return self._executor.have_ended(_ranks_of(groups))

    # Health.

    def on_step(self, replica: Replica, step: Stepped) -> None:
        replica.watchdog.on_step()
        self._on_load(replica, step.load)
        if replica.probe is None:
            return
        if any(output.request_id == replica.probe for output in step.outputs):
            replica.probe = None
            group = self.group_of(replica)
            if group.startup and not group.is_probing:
                self._become_ready(group, group.startup)

    def on_pong(self, rank: int, pong: Pong) -> None:
        replica = self.replica_of(rank)
        replica.watchdog.on_pong(rank)
        if pong.load is not None:
            self._on_load(replica, pong.load)

    def _on_load(self, replica: Replica, load: Load) -> None:
        replica.stats.on_load(replica.load, load)
        replica.load = load

    @property
    def deadline(self) -> float:
        """When `run_timers` has something to do. Only the groups that are not ready have deadlines."""
        return min([self._next_tick, *(group.deadline for group in self._not_ready)])

    def run_timers(self) -> None:
        """Check every group once a tick, and act on those whose deadline has passed."""
        now = self.clock()
        if now >= self._next_tick:
            self._next_tick = now + self._tick_seconds
            self._tick()
        for group in list(self._not_ready):
            if now >= group.deadline:
                self._on_deadline(group)

    def _tick(self) -> None:
        self._track_hosts(list(self._not_ready))
        for group in self.groups:
            if group.state == "ready":
                self._check_health(group)
        self._forget_responsive()

    def _on_deadline(self, group: RestartGroup) -> None:
        if group.reported_error:
            self._on_death(group, group.reported_error, crashed=True)
        elif group.startup:
            limit = self._settings.spelled("startup_timeout")
            laggards = group.startup.laggards(self._executor.frozen_ranks())
            cause = EngineFailure(f"Start-up made no progress within {limit} seconds, waiting for {laggards}.")
            self._on_death(group, cause, crashed=False)
        else:  # its back-off is over
            for replica in group.replicas:
                replica.stats.restarts += 1
            self._start_group(group)

    def _check_health(self, group: RestartGroup) -> None:
        for replica in group.replicas:
            load = replica.load
            awaits_store = load.store is not None and load.store.is_awaited  # which has deadlines of its own
            replica.watchdog.tick(has_work=load.running + load.waiting > 0 and not awaits_store)
            for rank in replica.watchdog.ranks_to_ping():
                self.ping(rank)
        if group.silent_seconds >= self._settings.stall_timeout:
            self._on_death(group, self._stall_error(group), crashed=False)

    def _stall_error(self, group: RestartGroup) -> EngineFailure:
        limit = self._settings.spelled("stall_timeout")
        sentences = [f"{group.name} ({name_ranks(group.ranks)}) finished no step within {limit} seconds."]
        sentences += [f"Rank {rank} is stopped." for rank in self._executor.frozen_ranks() if rank in group.ranks]
        return EngineFailure(" ".join(sentences))

    # Deaths.

    def on_end(self, rank: int, news: Exited | Failed) -> None:
        """Handle a rank's exit, or its report of an error."""
        group = self.group_of(self.replica_of(rank))
        phase = group.startup.progress[rank].phase if group.startup else "serving"
        if news.refusal:
            reason = news.how if isinstance(news, Exited) else news.message
            self._on_death(group, Refusal(reason), crashed=True)
        elif isinstance(news, Exited):
            self._on_death(group, EngineFailure(f"Rank {rank} {news.how} while {phase}."), news.crashed)
        elif not group.reported_error:
            group.reported_error = EngineFailure(f"Rank {rank} failed while {phase}:\n{news.message}")
            group.due_time = self.clock() + _EXIT_GRACE_SECONDS
            self._enter(group, "failing")

    def _on_death(self, group: RestartGroup, cause: EngineError, crashed: bool) -> None:
        """Stop the group's other ranks, and plan its restart. `crashed` says that nothing outside killed it."""
        if group.startup is self.first_startup or not self._executor.can_restart:
            raise cause
        self._executor.stop(group.ranks)
        # Only failures in a row count against --max-restarts.
        failed_to_start = group.startup is not None
        is_crash_loop = crashed and self._is_unused_and_new(group)
        if not (failed_to_start or is_crash_loop):
            group.failures.clear()
        group.failures.append(cause)
        group.startup = None
        group.reported_error = None
        for replica in group.replicas:
            replica.begin_next_attempt(cause)
        if group.membership == "joining":  # its resize fails, and removes it
            group.due_time = math.inf
            self._enter(group, "dead")
        elif len(group.failures) <= self._settings.max_restarts:
            self._schedule_restart(group, cause)
        else:
            self._mark_down(group, cause)
        self.changed.append(group)

    def _is_unused_and_new(self, group: RestartGroup) -> bool:
        """Whether the group has only just started, and has had no request that could explain a crash."""
        if any(replica.has_had_requests for replica in group.replicas):
            return False
        return self.clock() - group.ready_since < _CRASH_LOOP_SECONDS

    def _schedule_restart(self, group: RestartGroup, cause: EngineError) -> None:
        doublings = min(len(group.failures) - 1, 16)  # bounded, so that the power fits in a float
        backoff = min(_FIRST_BACKOFF * 2**doublings, _MAX_BACKOFF)
        self._enter(group, "dead")
        group.due_time = self.clock() + backoff
        log.warning("%s\n%s will restart in %g s", cause, group.name, backoff)

    def _mark_down(self, group: RestartGroup, cause: EngineError) -> None:
        """Retry a group that has used up --max-restarts only rarely, or never if that is 0. Raises if all are down."""
        max_restarts = self._settings.max_restarts
        limit = self._settings.spelled("max_restarts")
        del group.failures[max_restarts + 1 :]  # the retries have no end, and this list must not grow with them
        self._enter(group, "down")
        if all(other.state == "down" for other in self.groups if other.membership != "joining"):
            if max_restarts == 0:
                raise cause
            raise EngineFailure(
                f"{group.name} did not recover in {limit} tries.\n"
                f"The first cause: {group.failures[0]}\n"
                f"The last: {cause}"
            )
        if max_restarts == 0:
            group.due_time = math.inf
            outlook = "stays so"
        else:
            group.due_time = self.clock() + _MAX_BACKOFF
            outlook = f"is tried again in {_MAX_BACKOFF:g} s"
        log.error("%s\n%s is down (%s), and %s. The others serve on", cause, group.name, limit, outlook)
