"""Changes the number of replicas while the engine serves. A resize happens whole or not at all."""

import logging
from concurrent.futures import Future

from dist_engine.config.engine import EngineConfig
from dist_engine.coordinator.fleet import Fleet
from dist_engine.coordinator.operations import Operation, OperationQueue
from dist_engine.coordinator.replicas import RestartGroup
from dist_engine.errors import EngineError, EngineFailure, InvalidRequest, Refusal, ResizeInProgress, counted
from dist_engine.kv_events.publisher import Publishers

log = logging.getLogger("dist_engine")

SIZE = "new_data_parallel_size"  # as users know it
# The longest wait for removed ranks to end, which frees their devices. One can be stuck in the driver.
_END_SECONDS = 30.0


class Resizer:
    """Runs one resize at a time. Groups are added and removed at the end, so the others keep their numbers."""

    def __init__(self, config: EngineConfig, fleet: Fleet, publishers: Publishers | None) -> None:
        self._config = config
        self._fleet = fleet
        self._publishers = publishers
        self.size = config.dp  # as of the last resize that succeeded
        self.target: int | None = None  # of the resize in progress
        self._running = OperationQueue()  # which holds one at most

    def begin(self, size: int, drain_timeout: float, done: Future[None]) -> None:
        """Take on a resize, which `advance` carries out. `done` gets its result."""
        if self._running:
            message = f"A resize to {counted(self.target or size, 'replica')} is in progress. Try again after it."
            done.set_exception(ResizeInProgress(message))
            return
        self.target = size
        self._running.add(self._run(size, drain_timeout), done)

    def advance(self) -> None:
        """Take the resize in progress, if there is one, as far as it can go now."""
        self._running.advance()

    def _run(self, size: int, drain_timeout: float) -> Operation[None]:
        try:
            yield from self._resize(size, drain_timeout)
        except EngineError as error:
            log.warning("A resize failed. %s", error)
            raise
        finally:
            self.target = None

    def _resize(self, size: int, drain_timeout: float) -> Operation[None]:
        self._check(size)
        if size == self.size:
            return
        log.info("Resizing from %s to %d", counted(self.size, "replica"), size)
        if size > self.size:
            yield from self._grow(size)
        else:
            yield from self._shrink(size, drain_timeout)
        self.size = size
        log.info("Resized to %s", counted(size, "replica"))

    def _check(self, size: int) -> None:
        config = self._config
        if not config.elastic:
            raise InvalidRequest("This engine cannot be resized. Start it with --enable-elastic-ep.")
        if not 1 <= size <= config.max_dp:
            limit = "which --elastic-ep-max-dp-size sets"
            raise InvalidRequest(f"{SIZE} is {size}, and must be from 1 to {config.max_dp}, {limit}.", SIZE)
        if size % config.ep_replicas:
            raise InvalidRequest(
                f"{SIZE} is {size}, and must be a multiple of {config.ep_replicas}, since so many replicas share one "
                "set of experts. For smaller steps, start the engine with a smaller --expert-parallel-size.",
                SIZE,
            )
        try:
            self._fleet.check_size(size)
            if self._publishers:
                self._publishers.open(size)
        except Refusal as refusal:
            raise InvalidRequest(str(refusal), SIZE) from None

    def _grow(self, size: int) -> Operation[None]:
        """Start the new groups. None takes a request until all are ready, so a failure has nothing to undo."""
        joining = self._fleet.add_groups(size)
        while not all(group.state == "ready" for group in joining):
            failed = next((group for group in joining if group.failures), None)
            if failed:
                yield from self._remove(joining)
                raise self._failure(f"{failed.name} did not start: {failed.failures[0]}")
            yield
        self._fleet.set_membership(joining, "member")

    def _shrink(self, size: int, drain_timeout: float) -> Operation[None]:
        """Let the last groups finish their requests. Those that are left at the deadline continue on the others."""
        num_staying = size // self._config.ep_replicas
        staying = self._fleet.groups[:num_staying]
        leaving = self._fleet.groups[num_staying:]
        deadline = self._fleet.clock() + drain_timeout
        self._fleet.set_membership(leaving, "leaving")
        while any(group.is_open for group in staying):
            if self._fleet.clock() >= deadline or not any(group.has_requests for group in leaving):
                yield from self._remove(leaving)
                return
            yield
        self._fleet.set_membership(leaving, "member")
        raise self._failure("None of the replicas that would stay is ready.")

    def _remove(self, groups: list[RestartGroup]) -> Operation[None]:
        self._fleet.remove_groups(groups)
        deadline = self._fleet.clock() + _END_SECONDS
        while not self._fleet.have_ended(groups) and self._fleet.clock() < deadline:
            yield

    def _failure(self, cause: str) -> EngineFailure:
        return EngineFailure(f"The engine keeps its {counted(self.size, 'replica')}. {cause}")
