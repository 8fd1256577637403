"""Keeps each request until it ends, so that it can carry on elsewhere when its replica dies.

A request that may have killed its replicas is a suspect. Suspects run one at a time, on a replica that is quarantined
for them. One new token clears a suspect. If the replica dies first, that request alone fails.
"""

import itertools
import logging
import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import numpy as np
from msgspec import structs

from dist_engine.config.engine import EngineConfig
from dist_engine.coordinator.fleet import Fleet
from dist_engine.coordinator.replicas import Replica, RestartGroup
from dist_engine.coordinator.router import RequestRouter
from dist_engine.coordinator.suspects import STRIKES_OF_THE_GUILTY, Suspicion
from dist_engine.protocol import Abort, NewRequest, Output, ResetPrefixCache, Submit

log = logging.getLogger("dist_engine")

_GUILTY = f"This request's replica died {STRIKES_OF_THE_GUILTY} times, the last with no other request."
# `max_tokens` often stands for the whole context, so the router expects no more than this of a request.
_MOST_EXPECTED_OUTPUT = 512
# To route and encode more values than this at once would hold up the tokens of the running requests.
_MOST_VALUES_AT_ONCE = 2**17
# A request is bulky if its settings list more token ids than this. A replica takes milliseconds to read and admit one.
_BULKY_IDS = 2**12
# Of bulky requests that are sent and not yet in a step. Further ones are held, so that others need not wait for them.
_MOST_QUEUED_BULKY_IDS = 2**16


@dataclass(slots=True)
class Siblings:
    """What the `n` choices of one prompt share."""

    unfinished: int = 1
    longest_output: int = 0


@dataclass(slots=True, eq=False)
class TrackedRequest:
    request: NewRequest
    wanted_replica: int | None = None
    siblings: Siblings = field(default_factory=Siblings)
    on_accepted: Callable[[], None] | None = None  # called once, when a replica has first queued it
    output: list[int] = field(default_factory=list)
    suspicion: Suspicion = field(default_factory=Suspicion)
    # Where it runs. Its id there is new each time, so that tokens from before a move can be told apart.
    replica: Replica | None = None
    id_on_replica: int = 0
    was_in_step: bool = False  # on that replica
    weight: int = 0
    arrived: float = field(default_factory=time.monotonic)
    held_since: float = 0.0
    first_token: float = 0.0
    last_token: float = 0.0

    @property
    def is_suspect(self) -> bool:
        return self.suspicion.is_suspect

    @property
    def bulky_ids(self) -> int:
        """The token ids that its settings list, or 0 if they are too few to matter."""
        listed = self.request.sampling.num_listed_ids
        return listed if listed > _BULKY_IDS else 0


class Dispatcher:
    def __init__(self, config: EngineConfig, fleet: Fleet, deliver: Callable[[list[Output]], None]) -> None:
        self._settings = config.settings
        self._fleet = fleet
        self._deliver = deliver
        self._router = RequestRouter(config.dp, fleet.first_startup.first_ready.kv_cache_tokens)
        self._by_prefix = config.dp > 1 and config.settings.enable_prefix_caching
        self._tracked: dict[int, TrackedRequest] = {}
        self.held: dict[int, TrackedRequest] = {}  # those on no replica
        self._assigned: dict[int, TrackedRequest] = {}  # the others, by `id_on_replica`
        self._queued_bulky: set[TrackedRequest] = set()  # those of them that are bulky, and not yet in a step
        self._ids = itertools.count()
        self._quarantined: RestartGroup | None = None
        self._is_vacated = False  # nothing has been sent there since `_evict`
        self._outage_since = math.inf
        self.deadline = math.inf  # when `dispatch` is due, even if nothing happens

    def add(self, requests: list[TrackedRequest]) -> None:
        for tracked in requests:
            self._tracked[tracked.request.request_id] = tracked
            self._hold(tracked)

    def dispatch(self) -> None:
        """Send the held requests to replicas, as far as there are any."""
        groups = self._fleet.responsive() if self.held else []
        if not groups:
            self._expire_held()
            return
        self._outage_since = self.deadline = math.inf
        self._isolate_next_suspect(groups)
        if others := [group for group in groups if group is not self._quarantined]:
            self._submit(self._next_batch(), others)

    def _next_batch(self) -> list[TrackedRequest]:
        """The oldest held requests that may go now. If some are left, the next `dispatch` is due at once."""
        batch = []
        values = 0
        bulky_ids = sum(tracked.bulky_ids for tracked in self._queued_bulky)
        for request_id in sorted(self.held):
            if values >= _MOST_VALUES_AT_ONCE:
                self.deadline = time.monotonic()
                break
            tracked = self.held[request_id]
            if tracked.is_suspect or (bulky_ids >= _MOST_QUEUED_BULKY_IDS and tracked.bulky_ids):
                continue
            batch.append(tracked)
            values += len(tracked.request.prompt) + len(tracked.output) + tracked.request.sampling.size
            bulky_ids += tracked.bulky_ids
        return batch

    def _isolate_next_suspect(self, groups: list[RestartGroup]) -> None:
        """Take the next of these steps: quarantine a group, empty it, await its probe, and send it one suspect."""
        group = self._quarantined
        if group and any(tracked.is_suspect for tracked in self._requests_on(group)):
            return
        suspect = next((tracked for tracked in self.held.values() if tracked.is_suspect), None)
        if suspect is None:
            self._quarantined = None
        elif group is None or group not in groups:
            self._quarantined = min(groups, key=lambda each: len(self._requests_on(each)))
            self._evict(self._quarantined)
        elif not self._is_vacated:  # the last suspect is cleared, and may still run there
            self._evict(group)
        elif not group.is_probing:
            self._is_vacated = False
            self._submit([suspect], [group])

    def _evict(self, group: RestartGroup) -> None:
        """Its requests carry on elsewhere or later. To let them finish first could take minutes."""
        evicted = self._requests_on(group)
        for replica in group.replicas:
            self._abort_on(replica, sorted(replica.requests))
        for tracked in evicted:
            self._hold(tracked)
        # A suspect must not take the blame for a replica that was frozen already, or for the requests before it.
        self._fleet.probe(group)
        self._is_vacated = True

    def _abort_on(self, replica: Replica, ids: list[int]) -> None:
        self._fleet.send(replica.leader, Abort(ids))
        self._fleet.ping(replica.leader)  # its load is now another

    def _requests_on(self, group: RestartGroup) -> list[TrackedRequest]:
        return [self._assigned[each] for replica in group.replicas for each in sorted(replica.requests)]

    def _submit(self, requests: list[TrackedRequest], groups: list[RestartGroup]) -> None:
        eligible = self._mask(replica for group in groups for replica in group.replicas)
        batches: dict[Replica, list[NewRequest]] = {}
        for tracked in requests:
            replica = self._assign(tracked, self._pin(tracked, eligible))
            request = structs.replace(tracked.request, request_id=tracked.id_on_replica, output=tracked.output)
            batches.setdefault(replica, []).append(request)
        for replica, batch in batches.items():
            replica.has_had_requests = True
            self._fleet.send(replica.leader, Submit(batch))

    def _mask(self, replicas: Iterable[Replica]) -> np.ndarray:
        mask = np.zeros(len(self._fleet.replicas), dtype=bool)
        mask[[replica.index for replica in replicas]] = True
        return mask

    def _pin(self, tracked: TrackedRequest, eligible: np.ndarray) -> np.ndarray:
        """A request that names a replica gets it even when it is silent, which may be only a long step."""
        if tracked.wanted_replica is None or tracked.is_suspect:
            return eligible
        wanted = self._fleet.replicas[tracked.wanted_replica]
        usable = wanted.state == "ready" and self._fleet.group_of(wanted) is not self._quarantined
        return self._mask([wanted]) if usable else eligible

    def _assign(self, tracked: TrackedRequest, eligible: np.ndarray) -> Replica:
        request = tracked.request
        index = 0
        if len(eligible) > 1:
            chunks = RequestRouter.chunks(request.prompt, request.sampling.cache_salt) if self._by_prefix else []
            expected = min(request.sampling.max_tokens - len(tracked.output), _MOST_EXPECTED_OUTPUT)
            index, tracked.weight = self._router.route(
                chunks, len(request.prompt) + len(tracked.output), expected, eligible
            )
        replica = tracked.replica = self._fleet.replicas[index]
        tracked.id_on_replica = next(self._ids)
        tracked.was_in_step = False
        if tracked.bulky_ids:
            self._queued_bulky.add(tracked)
        replica.requests.add(tracked.id_on_replica)
        self._assigned[tracked.id_on_replica] = self.held.pop(request.request_id)
        return replica

    def _unassign(self, tracked: TrackedRequest) -> None:
        if replica := tracked.replica:
            replica.requests.remove(tracked.id_on_replica)
            del self._assigned[tracked.id_on_replica]
            self._queued_bulky.discard(tracked)
            self._router.release(replica.index, tracked.weight)
            tracked.replica = None

    def _hold(self, tracked: TrackedRequest) -> None:
        self._unassign(tracked)
        tracked.held_since = time.monotonic()
        self.held[tracked.request.request_id] = tracked

    def _close(self, tracked: TrackedRequest, reason: str) -> None:
        stats = (tracked.replica or self._fleet.replicas[0]).stats
        siblings = tracked.siblings
        stats.finished[reason] += 1
        stats.end_to_end.observe(time.monotonic() - tracked.arrived)
        stats.prompt_length.observe(len(tracked.request.prompt))
        stats.output_length.observe(len(tracked.output))
        if tracked.output:
            stats.decode.observe(tracked.last_token - tracked.first_token)
        siblings.unfinished -= 1
        siblings.longest_output = max(siblings.longest_output, len(tracked.output))
        if not siblings.unfinished:
            stats.longest_output.observe(siblings.longest_output)
        self._unassign(tracked)
        del self._tracked[tracked.request.request_id]
        self.held.pop(tracked.request.request_id, None)

    def on_accepted(self, ids_on_replica: list[int]) -> None:
        for tracked in self._still_assigned(ids_on_replica):
            if tracked.on_accepted:
                tracked.on_accepted()
                tracked.on_accepted = None

    def on_scheduled(self, ids_on_replica: list[int]) -> None:
        for tracked in self._still_assigned(ids_on_replica):
            tracked.was_in_step = True
            self._queued_bulky.discard(tracked)

    def _still_assigned(self, ids_on_replica: list[int]) -> list[TrackedRequest]:
        """Leaves out probes, and the requests that have ended or moved since their replica spoke of them."""
        return [self._assigned[request_id] for request_id in ids_on_replica if request_id in self._assigned]

    def on_outputs(self, replica: Replica, outputs: list[Output]) -> None:
        now = time.monotonic()
        stats = replica.stats
        wanted = []
        for output in outputs:
            if (tracked := self._assigned.get(output.request_id)) is None:
                continue
            output.request_id = tracked.request.request_id
            if tracked.output:
                stats.between_tokens.observe(now - tracked.last_token)
            elif output.tokens:
                tracked.first_token = now
                stats.on_first_token(output, len(tracked.request.prompt), now - tracked.arrived)
            if tracked.is_suspect:
                tracked.suspicion.clear()
            stats.generation_tokens += len(output.tokens)
            tracked.output += output.tokens
            tracked.last_token = now
            if output.finish_reason:
                self._close(tracked, output.finish_reason)
            wanted.append(output)
        self._deliver(wanted)

    def end(self, request_ids: list[int], reason: str) -> None:
        batches: dict[Replica, list[int]] = {}
        for tracked in filter(None, map(self._tracked.get, request_ids)):
            if tracked.replica:
                batches.setdefault(tracked.replica, []).append(tracked.id_on_replica)
            self._close(tracked, reason)
        for replica, batch in batches.items():
            self._abort_on(replica, batch)

    def reset_prefix_cache(self) -> None:
        for replica in self._fleet.replicas:
            self._router.forget(replica.index)
            if replica.state == "ready":  # any other starts with an empty cache
                self._fleet.send(replica.leader, ResetPrefixCache())

    def on_change(self, group: RestartGroup) -> None:
        """The group has died, or is ready again and so has no requests."""
        if group is self._quarantined:
            self._quarantined = None
        for replica in group.replicas:
            self._router.rejoin(replica.index)
        orphans = self._requests_on(group)
        for tracked in orphans:
            self._fail_over(tracked)
        if suspects := sum(tracked.is_suspect and not tracked.suspicion.is_guilty for tracked in orphans):
            log.warning("Requests that may have caused this, and now run one at a time: %d", suspects)

    def _fail_over(self, tracked: TrackedRequest) -> None:
        """Hold a request whose replica has died, unless it is found to be the cause."""
        assert tracked.replica is not None
        tracked.suspicion.count_death(tracked.was_in_step, len(tracked.output))
        if tracked.suspicion.is_guilty:
            self._fail([tracked], _GUILTY)
            for other in self._tracked.values():
                other.suspicion.deaths_in_queue = 0  # those deaths are explained
        else:
            tracked.replica.stats.failovers += 1
            self._hold(tracked)

    def _expire_held(self) -> None:
        """While no replica is ready, each held request has --recovery-timeout of its own."""
        if not self.held:
            self._outage_since = self.deadline = math.inf
            return
        now = time.monotonic()
        if now < self.deadline < math.inf:  # a later arrival has a later deadline
            return
        self._outage_since = min(self._outage_since, now)
        deadlines = {
            tracked: max(tracked.held_since, self._outage_since) + self._settings.recovery_timeout
            for tracked in self.held.values()
        }
        self.deadline = min((deadline for deadline in deadlines.values() if deadline > now), default=math.inf)
        if expired := [tracked for tracked, deadline in deadlines.items() if deadline <= now]:
            limit = self._settings.spelled("recovery_timeout")
            self._fail(expired, f"No replica was ready again within {limit} seconds.")

    def _fail(self, requests: list[TrackedRequest], message: str) -> None:
        for tracked in requests:
            self._close(tracked, "error")
        self._deliver([Output(tracked.request.request_id, [], "error", error=message) for tracked in requests])
