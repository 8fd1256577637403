"""Which replicas and groups there are, and in what state."""

from dist_engine.config.engine import EngineConfig
from dist_engine.coordinator.replicas import Membership, Replica, RestartGroup, State
from dist_engine.coordinator.watchdog import Watchdog

# New requests avoid a replica that has been silent this long.
_SILENT_SECONDS = 1.5


class GroupTable:
    """Every change of a group's state goes through here, so that no turn of the loop has to look at all groups."""

    def __init__(self, config: EngineConfig, tick_seconds: float) -> None:
        self._replica_size = config.settings.replica_size
        self._group_size = config.ep_replicas
        self._tick_seconds = tick_seconds
        # Other threads read these two, so a resize replaces them and never changes them in place.
        self.replicas: list[Replica] = []
        self.groups: list[RestartGroup] = []
        self._known_replicas: list[Replica] = []  # also the removed ones, whose attempts and counts must not go back
        self._not_ready: dict[RestartGroup, None] = {}  # an ordered set
        self._responsive: list[RestartGroup] | None = None  # None if it may be out of date
        self._extend_to(config.dp)

    def replica_of(self, rank: int) -> Replica:
        return self._known_replicas[rank // self._replica_size]

    def group_of(self, replica: Replica) -> RestartGroup:
        return self.groups[replica.index // self._group_size]

    @property
    def counted_replicas(self) -> list[Replica]:
        """The present replicas, and the removed ones that have counted anything, so that no total goes down."""
        return [replica for replica in self._known_replicas if replica.state != "removed" or replica.stats.has_counts]

    def responsive_groups(self) -> list[RestartGroup]:
        """The open groups that are not silent. If all are silent, all are returned: their steps may just be long.

        It is the same list until the next tick or change of state.
        """
        if self._responsive is None:
            open_groups = [group for group in self.groups if group.is_open]
            responsive = [group for group in open_groups if group.silent_seconds < _SILENT_SECONDS]
            self._responsive = responsive or open_groups
        return self._responsive

    def set_membership(self, groups: list[RestartGroup], membership: Membership) -> None:
        for group in groups:
            group.membership = membership
        self._forget_responsive()

    def set_behind(self, behind: set[RestartGroup]) -> None:
        """Say which groups lack the current weights."""
        for group in self.groups:
            group.is_behind = group in behind
        self._forget_responsive()

    def _forget_responsive(self) -> None:
        self._responsive = None

    def _enter(self, group: RestartGroup, state: State) -> None:
        is_final = state in ("ready", "removed")
        if group.state == "down" and not is_final:  # it stays down through its retries
            return
        for replica in group.replicas:
            replica.state = state
        if is_final:
            self._not_ready.pop(group, None)
        else:
            self._not_ready[group] = None
        self._forget_responsive()

    def _extend_to(self, num_replicas: int) -> list[RestartGroup]:
        """Add groups, which have no ranks yet, until there are so many replicas. Returns those groups."""
        known = self._known_replicas
        known.extend(self._new_replica(index) for index in range(len(known), num_replicas))
        firsts = range(len(self.replicas), num_replicas, self._group_size)
        added = [RestartGroup(known[first : first + self._group_size]) for first in firsts]
        for group in added:
            self._enter(group, "starting")
        self._set_groups(self.groups + added)
        return added

    def _drop_last(self, num_groups: int) -> None:
        dropped = self.groups[-num_groups:]
        self._set_groups(self.groups[:-num_groups])
        for group in dropped:
            self._enter(group, "removed")

    def _set_groups(self, groups: list[RestartGroup]) -> None:
        self.groups = groups
        self.replicas = [replica for group in groups for replica in group.replicas]

    def _new_replica(self, index: int) -> Replica:
        ranks = range(index * self._replica_size, (index + 1) * self._replica_size)
        return Replica(index, ranks, Watchdog(ranks, self._tick_seconds))
