"""Whether requests may go to the replicas, and to which."""

from collections.abc import Callable

from dist_engine.config.engine import EngineConfig
from dist_engine.coordinator.calls import OpenCalls, Replies
from dist_engine.coordinator.dispatcher import Dispatcher
from dist_engine.coordinator.fleet import Fleet
from dist_engine.coordinator.holdings import Holdings
from dist_engine.coordinator.operations import Operation
from dist_engine.coordinator.replicas import RestartGroup
from dist_engine.errors import EngineError, EngineFailure
from dist_engine.protocol import Command, Drain, ResetPrefixCache
from dist_engine.weight_commands import MemoryTag

_ASLEEP = "The engine is asleep. Wake it up first."
_NO_WEIGHTS = "The engine has no complete weights, and serves nothing until an update brings them."


class RequestGate:
    """Call `refresh` after changing an attribute."""

    def __init__(
        self, config: EngineConfig, fleet: Fleet, calls: OpenCalls, dispatcher: Dispatcher, holdings: Holdings
    ) -> None:
        self._config = config
        self._fleet = fleet
        self._calls = calls
        self._dispatcher = dispatcher
        self._holdings = holdings
        self.is_paused = False
        self.asleep: frozenset[MemoryTag] = frozenset()
        self.is_sleeping_at_level_0 = False
        self.is_quiet = False  # for an operation: the replicas have no requests, and get none
        self.needs_care = False  # some group may be behind, or awake while it should sleep

    @property
    def is_sleeping(self) -> bool:
        return bool(self.asleep) or self.is_sleeping_at_level_0

    @property
    def refusal(self) -> str | None:
        """Why a new request would fail."""
        return self._dispatcher.refusal

    def refresh(self) -> None:
        """Let requests go only where, and only when, they can be served."""
        current = set(self._holdings.current)
        behind = self._holdings.of.keys() - current
        self._fleet.set_behind(behind)
        self.needs_care = bool(behind or self.asleep)
        dispatcher = self._dispatcher
        dispatcher.is_paused = self.is_paused or self.is_sleeping or self.is_quiet
        dispatcher.refusal = _ASLEEP if self.asleep else None
        if self._holdings.are_lost and not dispatcher.is_paused:
            dispatcher.refusal = _NO_WEIGHTS
            dispatcher.fail_held(_NO_WEIGHTS)

    def wait_until(self, condition: Callable[[], object], awaited: str) -> Operation[None]:
        deadline = self._fleet.clock() + self._config.settings.recovery_timeout
        while not condition():
            if self._fleet.clock() > deadline:
                raise EngineFailure(
                    f"Waited in vain for {awaited}, for {self._config.settings.spelled('recovery_timeout')}."
                )
            yield

    def ask_all(self, command: Command) -> Operation[dict[RestartGroup, Replies | EngineError]]:
        return self._calls.ask(list(self._holdings.of), command)

    def quiet(self) -> Operation[None]:
        """Take every request back, and wait until no rank is in a step. That lasts until the operation ends."""
        if not self.is_quiet:
            self.is_quiet = True
            self.refresh()
            self._dispatcher.withdraw_all()
            yield from self.ask_all(Drain())

    def clear_caches(self) -> Operation[None]:
        self._dispatcher.forget_prefixes()
        yield from self.ask_all(ResetPrefixCache())
