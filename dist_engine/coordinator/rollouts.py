"""Pausing, sleeping and updating the weights: what a trainer does to the engine between its rollouts.

No request is on a replica while that one's weights change. A running one is taken back, as for a failover, and later
computes its cache anew. So no cache entry of one version serves another.
"""

import logging
import os
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Literal

from dist_engine import weight_commands as commands
from dist_engine.config.engine import EngineConfig
from dist_engine.config.files import ModelFiles
from dist_engine.coordinator.calls import OpenCalls, Replies
from dist_engine.coordinator.dispatcher import Dispatcher
from dist_engine.coordinator.fleet import Fleet
from dist_engine.coordinator.holdings import Holdings, checksums_of
from dist_engine.coordinator.operations import Operation, OperationQueue
from dist_engine.coordinator.replicas import RestartGroup
from dist_engine.coordinator.weights import WeightVersion
from dist_engine.errors import EngineError, EngineFailure, InvalidRequest
from dist_engine.protocol import Command, Drain, FlushStore, ResetPrefixCache
from dist_engine.weight_commands import MEMORY_TAGS, MemoryTag, TensorSpec, TrainerGroup

log = logging.getLogger("dist_engine")

# What becomes of the unfinished requests: they end now, they run to their end first, or they go on afterwards.
PauseMode = Literal["abort", "wait", "keep"]

_ASLEEP = "The engine is asleep. Wake it up first."
_NO_WEIGHTS = "The engine has no complete weights, and serves nothing until an update brings them."


@dataclass
class _Update:
    """An update, from its start to its end."""

    groups: list[RestartGroup]  # those that have done their part so far
    deadline: float  # for its next part
    has_written: bool = False
    error: EngineError | None = None  # after which it cannot be finished


class Rollouts:
    """The methods that return an `Operation` are for `run`, which takes them one at a time."""

    def __init__(self, config: EngineConfig, fleet: Fleet, calls: OpenCalls, dispatcher: Dispatcher) -> None:
        self._config = config
        self._fleet = fleet
        self._calls = calls
        self._dispatcher = dispatcher
        self._served = fleet.weights
        self._holdings = Holdings(fleet, calls)
        self._operations = OperationQueue()
        self._update: _Update | None = None
        self._num_updates = 0
        self._is_quiet = False  # the replicas have no requests, and get none
        self._needs_care = False  # some group may be behind
        self.is_paused = False
        self._asleep: frozenset[MemoryTag] = frozenset()
        self._is_sleeping_at_level_0 = False
        self._keeps_weights = True  # in the present sleep

    @property
    def is_sleeping(self) -> bool:
        return bool(self._asleep) or self._is_sleeping_at_level_0

    @property
    def refusal(self) -> str | None:
        """Why a new request would fail."""
        return self._dispatcher.refusal

    # The coordinator's loop.

    def run(self, operation: Operation[Any], done: Future[Any]) -> None:
        self._operations.add(self._then_refresh(operation), done)

    def _then_refresh(self, operation: Operation[Any]) -> Operation[Any]:
        try:
            return (yield from operation)
        finally:
            self._is_quiet = self._update is not None and self._update.has_written
            self._refresh()

    def on_change(self, group: RestartGroup) -> None:
        self._holdings.on_change(group)
        if self._update and group in self._update.groups:
            self._update.groups.remove(group)
        if group.state == "ready" and self._served.is_updated:  # it may be the sibling that another waits for
            self._holdings.retry_now()
        self._refresh()

    def advance(self) -> None:
        self._operations.advance()
        if self._operations:
            return
        if self._update and self._fleet.clock() > self._update.deadline:
            log.error("An update of the weights is given up: its next part did not come within --stall-timeout")
            self.run(self.cancel_update(), Future())
        elif self._needs_care and not self._update:
            self._plan_care()
        self._operations.advance()

    def _plan_care(self) -> None:
        """Queue the work for a group that is behind, or that has started while the others sleep."""
        if self._asleep:
            if any(self._asleep - holding.asleep for holding in self._holdings.of.values()):
                self.run(self._put_to_sleep(), Future())
        elif group := self._holdings.next_behind():
            self.run(self._catch_up(group), Future())

    def _refresh(self) -> None:
        """Let requests go only where, and only when, they can be served."""
        current = set(self._holdings.current)
        behind = self._holdings.of.keys() - current
        self._fleet.set_behind(behind)
        self._needs_care = bool(behind or self._asleep)
        dispatcher = self._dispatcher
        dispatcher.is_paused = self.is_paused or self.is_sleeping or self._is_quiet
        dispatcher.refusal = _ASLEEP if self._asleep else None
        if self._holdings.are_lost and not dispatcher.is_paused:
            dispatcher.refusal = _NO_WEIGHTS
            dispatcher.fail_held(_NO_WEIGHTS)

    def _wait_until(self, condition: Callable[[], object], awaited: str) -> Operation[None]:
        deadline = self._fleet.clock() + self._config.settings.recovery_timeout
        while not condition():
            if self._fleet.clock() > deadline:
                raise EngineFailure(
                    f"Waited in vain for {awaited}, for {self._config.settings.spelled('recovery_timeout')}."
                )
            yield

    def _ask_all(self, command: Command) -> Operation[dict[RestartGroup, Replies | EngineError]]:
        return self._calls.ask(list(self._holdings.of), command)

    def _quiet(self) -> Operation[None]:
        """Take every request back, and wait until no rank is in a step. That lasts until the operation ends."""
        if not self._is_quiet:
            self._is_quiet = True
            self._refresh()
            self._dispatcher.withdraw_all()
            yield from self._ask_all(Drain())

    def _clear_caches(self) -> Operation[None]:
        self._dispatcher.forget_prefixes()
        yield from self._ask_all(ResetPrefixCache())

    # Pausing.

    def pause(self, mode: PauseMode, clears_cache: bool) -> Operation[None]:
        """New requests wait until `resume`."""
        self.is_paused = True
        yield from self._stop_requests(mode)
        if clears_cache:
            yield from self._clear_caches()

    def _stop_requests(self, mode: PauseMode) -> Operation[None]:
        self._refresh()
        if mode == "abort":
            self._dispatcher.abort_all()
        while mode == "wait" and self._dispatcher.has_assigned:
            yield
        yield from self._quiet()

    def resume(self) -> Operation[None]:
        self.is_paused = False
        yield from ()

    # Sleeping.

    def sleep(self, level: int, mode: PauseMode) -> Operation[None]:
        """Level 0 only stops the requests. Level 1 also frees the device's memory, and level 2 keeps no weights."""
        if self._update:
            raise InvalidRequest("An update of the weights is in progress. Finish it first.")
        if level == 0:
            self._is_sleeping_at_level_0 = True
        else:
            self._asleep = MEMORY_TAGS
            self._keeps_weights = level == 1
        yield from self._stop_requests(mode)
        if level:
            yield from self._put_to_sleep()

    def _put_to_sleep(self) -> Operation[None]:
        """Free the memory that should be asleep, in the groups that have it."""
        holdings = {group: held for group, held in self._holdings.of.items() if self._asleep - held.asleep}
        groups = list(holdings)
        yield from self._calls.ask(groups, Drain())
        if self._config.store:  # whose copies must not outlast the cache
            yield from self._calls.ask(groups, FlushStore())
        self._dispatcher.forget_prefixes()
        yield from self._calls.ask(groups, ResetPrefixCache())
        yield from self._wait_until(lambda: not any(map(_has_store_copies, groups)), "the store's copies")
        for holding in holdings.values():
            if not self._keeps_weights:
                holding.version = None
            holding.asleep = MEMORY_TAGS
        outcomes = yield from self._calls.ask(groups, commands.Sleep(self._keeps_weights))
        yield from self._wake(MEMORY_TAGS - self._asleep)  # for a group that has started while the others woke in part
        _raise_refusals(outcomes)

    def wake_up(self, tags: frozenset[MemoryTag]) -> Operation[bool]:
        """Return whether all is awake. Only then are weights that were dropped read again, unless an update came."""
        yield from self._wake(tags)
        self._asleep -= tags
        if self._asleep:
            return False
        self._is_sleeping_at_level_0 = False
        self._holdings.retry_now()
        while not self._update and self._served.current.files and (group := self._holdings.next_behind()):
            yield from self._catch_up(group)
        return True

    def _wake(self, tags: frozenset[MemoryTag]) -> Operation[None]:
        holdings = {group: holding for group, holding in self._holdings.of.items() if holding.asleep & tags}
        outcomes = yield from self._calls.ask(list(holdings), commands.WakeUp(tags))
        for group, outcome in outcomes.items():
            if not isinstance(outcome, EngineError):
                holdings[group].asleep -= tags
        _raise_refusals(outcomes)

    # Replicas that are behind.

    def _catch_up(self, group: RestartGroup) -> Operation[None]:
        holding = self._holdings.of[group]
        causes = []
        for attempt in (self._holdings.load_folder, self._copy_from_sibling):
            try:
                return (yield from attempt(group))
            except EngineError as error:
                causes.append(str(error).partition("\n")[0])
            if self._holdings.of.get(group) is not holding:  # it has died
                return
        self._holdings.note_failure(group, holding, causes)

    def _copy_from_sibling(self, group: RestartGroup) -> Operation[None]:
        if self._holdings.current:
            yield from self._quiet()
        if not self._holdings.current:
            raise EngineFailure("No other replica holds them.")
        yield from self._holdings.copy_from(self._holdings.current[0], group)

    # Updates.

    def update_from_folder(self, files: ModelFiles, name: str | None) -> Operation[str]:
        """Return the new version's name."""
        yield from self.start_update()
        store = self._config.store
        needs_digest = store is not None and store.outlives_engine
        try:
            yield from self._take_part(commands.CheckFolder(files))
            loaded = yield from self.write(commands.LoadFolder(files, needs_digest))
        except EngineError:
            self._update = None
            raise
        digests = {group: replies[group.ranks[0]].value for group, replies in loaded.items()}
        return (yield from self.finish_update(name, files, digests))

    def start_update(self) -> Operation[None]:
        """Begin an update, in place of any that is not finished."""
        if "weights" in self._asleep:
            raise InvalidRequest('The weights are asleep. Wake the engine up first, at least with the tag "weights".')
        self._update = None
        yield from self._wait_until(lambda: self._holdings.of, "a ready replica")
        self._update = _Update(list(self._holdings.of), deadline=0.0)
        yield from self._take_part(commands.BeginUpdate())

    def cancel_update(self) -> Operation[None]:
        """Replicas that have written a part of it go back to the current weights, if they can."""
        self._update = None
        yield from ()

    def _open_update(self) -> _Update:
        if self._update is None:
            raise InvalidRequest("No update of the weights is in progress. Post to /start_weight_update first.")
        return self._update

    def _take_part(self, command: Command) -> Operation[dict[RestartGroup, Replies]]:
        """Have the update's groups run a command. Those that fail drop out, and if all do, the update has failed."""
        update = self._open_update()
        outcomes = yield from self._calls.ask(list(update.groups), command)
        update.deadline = self._fleet.clock() + self._config.settings.stall_timeout
        replies = {group: outcome for group, outcome in outcomes.items() if not isinstance(outcome, EngineError)}
        errors = [outcome for outcome in outcomes.values() if isinstance(outcome, EngineError)]
        if not any(group in replies for group in update.groups):
            error = errors[0] if errors else EngineFailure("Every replica died during the update.")
            update.error = update.error or error
            raise error
        update.groups = [group for group in update.groups if group in replies]
        return replies

    def expect(self, specs: list[TensorSpec], is_whole: bool) -> Operation[None]:
        yield from self._take_part(commands.ExpectTensors(specs, is_whole))

    def can_read_shared(self, handle: bytes, contents: bytes) -> Operation[bool]:
        """Return whether every rank finds these contents in a GPU buffer of the caller's."""
        command = commands.ReadSharedBuffer(handle, len(contents))
        outcomes = yield from self._calls.ask(list(self._open_update().groups), command)
        return all(
            not isinstance(outcome, EngineError) and all(reply.value == contents for reply in outcome.values())
            for outcome in outcomes.values()
        )

    def write(self, command: Command) -> Operation[dict[RestartGroup, Replies]]:
        """Run a command that changes weights."""
        update = self._open_update()
        yield from self._quiet()
        update.has_written = True
        for group in update.groups:
            self._holdings.of[group].version = None
        return (yield from self._take_part(command))

    def finish_update(
        self, name: str | None, files: ModelFiles | None = None, digests: dict[RestartGroup, bytes] | None = None
    ) -> Operation[str]:
        """Make the written weights the current version, and return its name. The default counts the updates."""
        try:
            update = self._open_update()
            if update.error:
                raise InvalidRequest(f"The update cannot be finished, since a part of it failed. {update.error}")
            finished = yield from self._take_part(commands.FinishUpdate())
            first = update.groups[0]
            checksums = checksums_of(finished[first])
            digest = (digests or {}).get(first) or os.urandom(32)
            # A host with another copy of the folder catches up from a sibling.
            update.groups = [group for group in update.groups if checksums_of(finished[group]) == checksums]
            rekeyed = yield from self._take_part(commands.SetWeightsDigest(digest))
        finally:
            self._update = None
        self._num_updates += 1
        version = WeightVersion(name or str(self._num_updates), files, checksums, digest)
        self._served.current = version
        for group in update.groups:
            self._holdings.of[group].version = version
        self._holdings.retry_now()
        first = update.groups[0]
        self._dispatcher.set_key_seed(rekeyed[first][first.ranks[0]].value)
        yield from self._clear_caches()
        log.info("The weights are now version %r", version.name)
        return version.name

    def rename(self, name: str) -> Operation[None]:
        self._served.current.name = name
        yield from ()

    # A trainer's NCCL group.

    def join_trainer(self, trainer: TrainerGroup | None) -> Operation[None]:
        """With None, leave the trainer's group."""
        num_ranks = len(self._fleet.replicas) * self._config.settings.replica_size
        if trainer and trainer.world_size != trainer.rank_offset + num_ranks:
            raise InvalidRequest(f"world_size must be rank_offset plus the engine's {num_ranks} ranks.", "init_info")
        if trainer:
            yield from self._wait_until(lambda: len(self._holdings.of) == len(self._fleet.groups), "every replica")
        yield from self._quiet()
        holdings = dict(self._holdings.of)
        outcomes = yield from self._ask_all(commands.JoinTrainer(trainer))
        for group, outcome in outcomes.items():
            if group in holdings:
                holdings[group].is_in_trainer_group = trainer is not None and not isinstance(outcome, EngineError)
        for outcome in outcomes.values():
            if isinstance(outcome, EngineError):
                raise outcome

    def receive_broadcast(self, specs: list[TensorSpec], source_rank: int) -> Operation[None]:
        """Take a part of the open update from the trainer, who is broadcasting it already."""
        update = self._open_update()
        members = [group for group, holding in self._holdings.of.items() if holding.is_in_trainer_group]
        if len(members) < len(self._fleet.groups):
            update.error = InvalidRequest(
                "Not every replica is in the trainer's group, as after a restart. Post to /init_weight_transfer_engine."
            )
            raise update.error
        try:
            yield from self.expect(specs, is_whole=False)
            if len(update.groups) < len(members):
                raise EngineFailure("A replica has dropped out of the update. Start it again.")
        except EngineError as error:
            update.error = error
            yield from self._quiet()
            yield from self._calls.ask(members, commands.ReceiveBroadcast(specs, source_rank, discards=True))
            raise
        yield from self.write(commands.ReceiveBroadcast(specs, source_rank, discards=False))


def _has_store_copies(group: RestartGroup) -> bool:
    return any(replica.load.store and replica.load.store.num_holds for replica in group.replicas)


def _raise_refusals(outcomes: dict[RestartGroup, Replies | EngineError]) -> None:
    """Raise what a rank has refused. A group that has died is no error: it starts anew."""
    for outcome in outcomes.values():
        if isinstance(outcome, InvalidRequest):
            raise EngineFailure(str(outcome))
