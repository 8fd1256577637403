"""Which weights each group of replicas holds, and how one that is behind gets the current ones."""

import logging
import math
from dataclasses import dataclass

from dist_engine import weight_commands as commands
from dist_engine.coordinator.calls import OpenCalls, Replies
from dist_engine.coordinator.fleet import Fleet
from dist_engine.coordinator.operations import Operation
from dist_engine.coordinator.replicas import RestartGroup
from dist_engine.coordinator.weights import WeightVersion
from dist_engine.errors import EngineError, EngineFailure
from dist_engine.protocol import Drain
from dist_engine.weight_commands import MemoryTag

log = logging.getLogger("dist_engine")

_RETRY_SECONDS = 30.0


@dataclass
class Holding:
    """What one start of a group has in its memory."""

    version: WeightVersion | None  # None while its weights are not whole
    asleep: frozenset[MemoryTag] = frozenset()
    is_in_trainer_group: bool = False
    failure: str | None = None  # of its last try to catch up
    retry_time: float = -math.inf


def checksums_of(replies: Replies) -> dict[int, str | None]:
    """From a group's replies to `FinishUpdate` or `CopyWeights`, return each shard's checksum."""
    return {shard: replies[rank].value.decode() or None for shard, rank in enumerate(sorted(replies))}


class Holdings:
    def __init__(self, fleet: Fleet, calls: OpenCalls) -> None:
        self._fleet = fleet
        self._calls = calls
        self._served = fleet.weights
        self.of: dict[RestartGroup, Holding] = {}  # the ready groups

    def on_change(self, group: RestartGroup) -> None:
        """A group that starts has the model's own files, which count only until the first update."""
        self.of.pop(group, None)
        if group.state == "ready":
            self.of[group] = Holding(None if self._served.is_updated else self._served.current)

    @property
    def current(self) -> list[RestartGroup]:
        """The groups that have the current weights, even if in host memory."""
        return [group for group, holding in self.of.items() if holding.version is self._served.current]

    def next_behind(self) -> RestartGroup | None:
        """Return a group that lacks the current weights, and is due to try for them."""
        now = self._fleet.clock()
        for group, holding in self.of.items():
            if holding.version is not self._served.current and holding.retry_time <= now:
                return group
        return None

    @property
    def are_lost(self) -> bool:
        """Whether no group has the current weights, and none has a way left to get them."""
        if self.current:
            return False
        if self._served.current.files is None:
            return self._served.is_updated or bool(self.of)  # a restart makes the same dummy weights
        return bool(self.of) and all(holding.failure for holding in self.of.values())

    def retry_now(self) -> None:
        for holding in self.of.values():
            holding.failure = None
            holding.retry_time = -math.inf

    def note_failure(self, group: RestartGroup, holding: Holding, causes: list[str]) -> None:
        failure = " ".join([f"{group.name} lacks the weights of version {self._served.current.name!r}.", *causes])
        if failure != holding.failure:
            log.error("%s It takes no request until it has them, or an update comes", failure)
        holding.failure = failure
        holding.retry_time = self._fleet.clock() + _RETRY_SECONDS
        for replica in group.replicas:
            replica.last_failure = failure

    def load_folder(self, group: RestartGroup) -> Operation[None]:
        """Give an idle group the current weights from their folder."""
        files = self._served.current.files
        if files is None:
            raise EngineFailure("They are in no folder.")
        for command in (Drain(), commands.BeginUpdate(), commands.LoadFolder(files)):
            yield from self._calls.ask_one(group, command)
        replies = yield from self._calls.ask_one(group, commands.FinishUpdate())
        yield from self._adopt(group, replies, repr(files.name))

    def copy_from(self, sibling: RestartGroup, group: RestartGroup) -> Operation[None]:
        """Give a group the current weights from another's memory. Both must be idle."""
        inboxes = yield from self._calls.ask_one(sibling, commands.OpenInbox())
        inboxes |= yield from self._calls.ask_one(group, commands.OpenInbox())
        peers = {}
        for sender, receiver in zip(sibling.ranks, group.ranks, strict=True):
            peers[sender] = inboxes[receiver].value.decode()
            peers[receiver] = inboxes[sender].value.decode()
        outcomes = yield from self._calls.ask([sibling, group], commands.CopyWeights(list(sibling.ranks), peers))
        outcome = outcomes[group]
        if isinstance(outcome, EngineError):
            raise outcome
        yield from self._adopt(group, outcome, sibling.name)

    def _adopt(self, group: RestartGroup, replies: Replies, source: str) -> Operation[None]:
        version = self._served.current
        if checksums_of(replies) != version.checksums:
            raise EngineFailure(f"{source} has other weights now.")
        if version.digest:
            yield from self._calls.ask_one(group, commands.SetWeightsDigest(version.digest))
        self.of[group].version = version
        self.of[group].failure = None
        log.info("%s has the weights of version %r, from %s", group.name, version.name, source)
