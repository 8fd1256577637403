"""What the coordinator knows of each replica, and of the groups in which replicas restart."""

import math
from dataclasses import dataclass, field
from typing import Literal

from dist_engine.coordinator.startup import Startup
from dist_engine.coordinator.stats import Stats
from dist_engine.coordinator.watchdog import Watchdog
from dist_engine.errors import EngineError
from dist_engine.pixel_cache import PixelCache
from dist_engine.protocol import Load, Ready

State = Literal[
    "waiting",  # for a host to run on
    "starting",
    "ready",
    "failing",  # a rank has reported an error, which may be only the effect of a peer's exit
    "dead",  # until its restart
    "down",  # it has used up --max-restarts
    "removed",  # by a resize
]
# Only members get new requests. A resize adds the groups that are joining, and drains those that are leaving.
Membership = Literal["joining", "member", "leaving"]


@dataclass(eq=False)
class Replica:
    """One copy of the model, across its restarts, and across resizes that remove it and add it again."""

    index: int
    ranks: range
    watchdog: Watchdog
    state: State = "starting"
    attempt: int = 0  # goes up with each death
    workers: list[Ready] = field(default_factory=list)
    load: Load = field(default_factory=Load)
    stats: Stats = field(default_factory=Stats)
    requests: set[int] = field(default_factory=set)  # by the ids that the replica knows them under
    last_failure: str | None = None
    # These three are of the present attempt.
    probe: int | None = None  # the id of the probe that it has yet to finish
    has_had_requests: bool = False
    pixels: PixelCache = field(default_factory=PixelCache)  # which images its leader has

    @property
    def leader(self) -> int:
        """The rank that schedules."""
        return self.ranks[0]

    def begin_next_attempt(self, cause: EngineError | None) -> None:
        """Forget the dead processes. The new attempt number makes whatever they still say stale."""
        self.attempt += 1
        self.last_failure = str(cause) if cause else None
        self.workers = []
        self.load = Load()
        self.watchdog.reset()
        self.probe = None
        self.has_had_requests = False
        self.pixels = PixelCache()


@dataclass(eq=False)
class RestartGroup:
    """Replicas that live and die together: one alone, or those of an expert group."""

    replicas: list[Replica]
    membership: Membership = "member"
    startup: Startup | None = None  # until the group is ready
    due_time: float = math.inf  # when it restarts, or when `reported_error` is taken as the cause of its death
    reported_error: EngineError | None = None  # a rank's error, while the group is "failing"
    failures: list[EngineError] = field(default_factory=list)  # in a row
    ready_since: float = math.inf
    is_behind: bool = False  # it is ready, but lacks the current weights
    lacks_host: bool = False  # for the present start. A group that is "down" can lack one too.

    @property
    def ranks(self) -> range:
        return range(self.replicas[0].ranks.start, self.replicas[-1].ranks.stop)

    @property
    def state(self) -> State:
        return self.replicas[0].state

    @property
    def is_open(self) -> bool:
        """Whether it takes new requests."""
        return self.state == "ready" and self.membership == "member" and not self.is_behind

    @property
    def is_available(self) -> bool:
        """Whether it is ready or starting. The moment between a first death and the restart counts as starting."""
        if self.state in ("failing", "dead"):
            return len(self.failures) <= 1
        return self.state in ("starting", "ready")

    @property
    def name(self) -> str:
        first = self.replicas[0].index
        last = self.replicas[-1].index
        return f"Replica {first}" if first == last else f"The expert group of replicas {first} to {last}"

    @property
    def silent_seconds(self) -> float:
        return max(replica.watchdog.silent_seconds for replica in self.replicas)

    @property
    def has_requests(self) -> bool:
        return any(replica.requests for replica in self.replicas)

    @property
    def is_probing(self) -> bool:
        return any(replica.probe is not None for replica in self.replicas)

    @property
    def deadline(self) -> float:
        """When the fleet must act on this group, if no message comes first."""
        if self.startup and not self.reported_error:
            return self.startup.deadline
        return self.due_time
