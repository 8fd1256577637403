"""What a trainer does to the engine between its rollouts: pausing, sleep and updates. Also catches replicas up."""

import logging
from concurrent.futures import Future
from typing import Any, Literal

from dist_engine import weight_commands as commands
from dist_engine.config.engine import EngineConfig
from dist_engine.coordinator.calls import OpenCalls, Replies
from dist_engine.coordinator.dispatcher import Dispatcher
from dist_engine.coordinator.fleet import Fleet
from dist_engine.coordinator.gate import RequestGate
from dist_engine.coordinator.holdings import Holdings
from dist_engine.coordinator.operations import Operation, OperationQueue
from dist_engine.coordinator.replicas import RestartGroup
from dist_engine.coordinator.updates import WeightUpdates
from dist_engine.errors import EngineError, EngineFailure, InvalidRequest
from dist_engine.protocol import Drain, FlushStore, ResetPrefixCache
from dist_engine.weight_commands import MEMORY_TAGS, MemoryTag

log = logging.getLogger("dist_engine")

# What becomes of the unfinished requests: they end now, they run to their end first, or they go on afterwards.
PauseMode = Literal["abort", "wait", "keep"]


class Rollouts:
    """The methods that return an `Operation` are for `run`, which takes them one at a time."""

    def __init__(self, config: EngineConfig, fleet: Fleet, calls: OpenCalls, dispatcher: Dispatcher) -> None:
        self._config = config
        self._fleet = fleet
        self._calls = calls
        self._dispatcher = dispatcher
        self._served = fleet.weights
        self._holdings = Holdings(fleet, calls)
        self.gate = RequestGate(config, fleet, calls, dispatcher, self._holdings)
        self.updates = WeightUpdates(config, fleet, calls, dispatcher, self._holdings, self.gate)
        self._operations = OperationQueue()
        self._keeps_weights = True  # in the present sleep

    # The coordinator's loop.

    def run(self, operation: Operation[Any], done: Future[Any]) -> None:
        self._operations.add(self._then_refresh(operation), done)

    def _then_refresh(self, operation: Operation[Any]) -> Operation[Any]:
        try:
            return (yield from operation)
        finally:
            self.gate.is_quiet = self.updates.has_written
            self.gate.refresh()

    def on_change(self, group: RestartGroup) -> None:
        self._holdings.on_change(group)
        self.updates.on_change(group)
        if group.state == "ready" and self._served.is_updated:  # it may be the sibling that another waits for
            self._holdings.retry_now()
        self.gate.refresh()

    def advance(self) -> None:
        self._operations.advance()
        if self._operations:
            return
        if self.updates.is_overdue:
            log.error("An update of the weights is given up: its next part did not come within --stall-timeout")
            self.run(self.updates.cancel_update(), Future())
        elif self.gate.needs_care and not self.updates.is_open:
            self._plan_care()
        self._operations.advance()

    def _plan_care(self) -> None:
        """Queue the work for a group that is behind, or that has started while the others sleep."""
        if self.gate.asleep:
            if any(self.gate.asleep - holding.asleep for holding in self._holdings.of.values()):
                self.run(self._put_to_sleep(), Future())
        elif group := self._holdings.next_behind():
            self.run(self._catch_up(group), Future())

    # Pausing.

    def pause(self, mode: PauseMode, clears_cache: bool) -> Operation[None]:
        """New requests wait until `resume`."""
        self.gate.is_paused = True
        yield from self._stop_requests(mode)
        if clears_cache:
            yield from self.gate.clear_caches()

    def _stop_requests(self, mode: PauseMode) -> Operation[None]:
        self.gate.refresh()
        if mode == "abort":
            self._dispatcher.abort_all()
        while mode == "wait" and self._dispatcher.has_assigned:
            yield
        yield from self.gate.quiet()

    def resume(self) -> Operation[None]:
        self.gate.is_paused = False
        yield from ()

    # Sleeping.

    def sleep(self, level: int, mode: PauseMode) -> Operation[None]:
        """Level 0 only stops the requests. Level 1 also frees the device's memory, and level 2 keeps no weights."""
        if self.updates.is_open:
            raise InvalidRequest("An update of the weights is in progress. Finish it first.")
        if level == 0:
            self.gate.is_sleeping_at_level_0 = True
        else:
            self.gate.asleep = MEMORY_TAGS
            self._keeps_weights = level == 1
        yield from self._stop_requests(mode)
        if level:
            yield from self._put_to_sleep()

    def _put_to_sleep(self) -> Operation[None]:
        """Free the memory that should be asleep, in the groups that have it."""
        holdings = {group: held for group, held in self._holdings.of.items() if self.gate.asleep - held.asleep}
        groups = list(holdings)
        yield from self._calls.ask(groups, Drain())
        if self._config.store:  # whose copies must not outlast the cache
            yield from self._calls.ask(groups, FlushStore())
        self._dispatcher.forget_prefixes()
        yield from self._calls.ask(groups, ResetPrefixCache())
        yield from self.gate.wait_until(lambda: not any(map(_has_store_copies, groups)), "the store's copies")
        for holding in holdings.values():
            if not self._keeps_weights:
                holding.version = None
            holding.asleep = MEMORY_TAGS
        outcomes = yield from self._calls.ask(groups, commands.Sleep(self._keeps_weights))
        yield from self._wake(
            MEMORY_TAGS - self.gate.asleep
        )  # for a group that has started while the others woke in part
        _raise_refusals(outcomes)

    def wake_up(self, tags: frozenset[MemoryTag]) -> Operation[bool]:
        """Return whether all is awake. Only then are weights that were dropped read again, unless an update came."""
        yield from self._wake(tags)
        self.gate.asleep -= tags
        if self.gate.asleep:
            return False
        self.gate.is_sleeping_at_level_0 = False
        self._holdings.retry_now()
        while not self.updates.is_open and self._served.current.files and (group := self._holdings.next_behind()):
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
            yield from self.gate.quiet()
        if not self._holdings.current:
            raise EngineFailure("No other replica holds them.")
        yield from self._holdings.copy_from(self._holdings.current[0], group)


def _has_store_copies(group: RestartGroup) -> bool:
    return any(replica.load.store and replica.load.store.num_holds for replica in group.replicas)


def _raise_refusals(outcomes: dict[RestartGroup, Replies | EngineError]) -> None:
    """Raise what a rank has refused. A group that has died is no error: it starts anew."""
    for outcome in outcomes.values():
        if isinstance(outcome, InvalidRequest):
            raise EngineFailure(str(outcome))
