"""Takes the replicas through an update of their weights, from a folder, from tensors or from a trainer's broadcast.

No request is on a replica while that one's weights change. A running one is taken back, as for a failover, and later
computes its cache anew. So no cache entry of one version serves another.
"""

import logging
import os
from dataclasses import dataclass

from dist_engine import weight_commands as commands
from dist_engine.config.engine import EngineConfig
from dist_engine.config.files import ModelFiles
from dist_engine.coordinator.calls import OpenCalls, Replies
from dist_engine.coordinator.dispatcher import Dispatcher
from dist_engine.coordinator.fleet import Fleet
from dist_engine.coordinator.gate import RequestGate
from dist_engine.coordinator.holdings import Holdings, checksums_of
from dist_engine.coordinator.operations import Operation
from dist_engine.coordinator.replicas import RestartGroup
from dist_engine.coordinator.weights import WeightVersion
from dist_engine.errors import EngineError, EngineFailure, InvalidRequest
from dist_engine.protocol import Command
from dist_engine.weight_commands import TensorSpec, TrainerGroup

log = logging.getLogger("dist_engine")


@dataclass
class _Update:
    """An update, from its start to its end."""

    groups: list[RestartGroup]  # those that have done their part so far
    deadline: float  # for its next part
    has_written: bool = False
    error: EngineError | None = None  # after which it cannot be finished


class WeightUpdates:
    """The methods that return an `Operation` are for `Rollouts.run`."""

    def __init__(
        self,
        config: EngineConfig,
        fleet: Fleet,
        calls: OpenCalls,
        dispatcher: Dispatcher,
        holdings: Holdings,
        gate: RequestGate,
    ) -> None:
        self._config = config
        self._fleet = fleet
        self._calls = calls
        self._dispatcher = dispatcher
        self._holdings = holdings
        self._gate = gate
        self._served = fleet.weights
        self._update: _Update | None = None
        self._num_updates = 0

    @property
    def is_open(self) -> bool:
        return self._update is not None

    @property
    def has_written(self) -> bool:
        """Whether the open update has changed any weight."""
        return self._update is not None and self._update.has_written

    @property
    def is_overdue(self) -> bool:
        return self._update is not None and self._fleet.clock() > self._update.deadline

    def on_change(self, group: RestartGroup) -> None:
        if self._update and group in self._update.groups:
            self._update.groups.remove(group)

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
        if "weights" in self._gate.asleep:
            raise InvalidRequest('The weights are asleep. Wake the engine up first, at least with the tag "weights".')
        self._update = None
        yield from self._gate.wait_until(lambda: self._holdings.of, "a ready replica")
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
        yield from self._gate.quiet()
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
        yield from self._gate.clear_caches()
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
            yield from self._gate.wait_until(lambda: len(self._holdings.of) == len(self._fleet.groups), "every replica")
        yield from self._gate.quiet()
        holdings = dict(self._holdings.of)
        outcomes = yield from self._gate.ask_all(commands.JoinTrainer(trainer))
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
            yield from self._gate.quiet()
            yield from self._calls.ask(members, commands.ReceiveBroadcast(specs, source_rank, discards=True))
            raise
        yield from self.write(commands.ReceiveBroadcast(specs, source_rank, discards=False))
