"""Sends requests to replicas, and keeps each until it ends, so that it can carry on elsewhere when its replica dies.

A request that may have killed its replicas is a suspect. Suspects run one at a time, on a replica that is quarantined
for them. One new token clears a suspect. If the replica dies first, that request alone fails.
"""

import itertools
import logging
import math
from collections.abc import Callable, Iterable
from operator import attrgetter

import numpy as np
from msgspec import structs

from dist_engine.cache.keys import KeyMaker
from dist_engine.config.engine import EngineConfig
from dist_engine.coordinator.adapters import AdapterPlacement
from dist_engine.coordinator.fleet import Fleet
from dist_engine.coordinator.replicas import Replica, RestartGroup
from dist_engine.coordinator.requests import TrackedRequest
from dist_engine.coordinator.router import RequestRouter
from dist_engine.coordinator.suspects import GUILTY_STRIKES
from dist_engine.parallel.layout import TokenLayout
from dist_engine.protocol import Abort, NewRequest, Output, Submit

log = logging.getLogger("dist_engine")

_GUILTY_MESSAGE = f"This request's replica died {GUILTY_STRIKES} times, the last with no other request."
# `max_tokens` often stands for the whole context, so the router expects no more than this of a request.
_MAX_EXPECTED_OUTPUT = 512
# To route and encode more values than this at once would hold up the tokens of the running requests.
_MAX_VALUES_PER_DISPATCH = 2**17
_PIXELS_PER_VALUE = 128  # since they are only copied
# The limit on the ids of bulky requests that are sent and not yet in a step. Further bulky requests are held, so that
# others need not wait for them.
_MAX_QUEUED_BULKY_IDS = 2**16
_URGENT_THEN_OLDEST = attrgetter("request.prompt.priority", "request.request_id")


def _bulky_ids_ahead(tracked: TrackedRequest, queued: list[TrackedRequest]) -> int:
    """The ids that these requests list, but for the less urgent ones, which may stay queued for any time."""
    return sum(other.num_bulky_ids for other in queued if other.priority <= tracked.priority)


class Dispatcher:
    """Owns the unfinished requests. `deliver` gets their outputs, under the ids that they were added with."""

    def __init__(self, config: EngineConfig, fleet: Fleet, deliver: Callable[[list[Output]], None]) -> None:
        self._settings = config.settings
        self._fleet = fleet
        self._clock = fleet.clock
        self._deliver = deliver
        ready = fleet.first_startup.first_ready
        key_maker = KeyMaker(ready.key_seed, TokenLayout.of(config).span, config.model.long_rope_after or math.inf)
        store_tokens = ready.store.tokens if ready.store else 0
        self._router = RequestRouter(config.dp, ready.kv_cache_tokens, key_maker, store_tokens)
        self._adapters = AdapterPlacement(config.lora, fleet) if config.lora else None
        self._has_choice = config.max_dp > 1
        # The fleet's last list of responsive groups, and the mask of their replicas.
        self._masked_groups: list[RestartGroup] = []
        self._mask = self._mask_of([])

        self._tracked: dict[int, TrackedRequest] = {}  # all, by `request_id`
        self.held: dict[int, TrackedRequest] = {}  # those on no replica, by `request_id`
        self._assigned: dict[int, TrackedRequest] = {}  # the others, by `id_on_replica`
        self._queued_bulky: set[TrackedRequest] = set()  # the assigned ones that are bulky, and not yet in a step
        self._ids_on_replica = itertools.count()

        self._quarantined: RestartGroup | None = None
        self._quarantine_is_empty = False  # nothing has been sent there since `_evict`
        self._outage_since = math.inf  # since when requests have been held with no replica ready
        self.deadline = math.inf  # when `dispatch` is due, even if nothing happens
        self.is_paused = False  # held requests stay so, for any time
        self.refusal: str | None = None  # the error that new requests end with

    # Calls from the engine.

    def add(self, requests: list[TrackedRequest]) -> None:
        """Hold new requests until the next `dispatch`."""
        for tracked in requests:
            self._tracked[tracked.request.request_id] = tracked
            self._hold(tracked)
            if tracked.request.prompt.adapter_name and not tracked.adapter:
                self._fail([tracked], "The request's adapter was unloaded as the request arrived.")
        if self.refusal:
            self._fail([tracked for tracked in requests if tracked.request.request_id in self.held], self.refusal)

    def end(self, request_ids: list[int], reason: str) -> None:
        """End requests early, and deliver nothing more for them. Those that have ended already are skipped."""
        aborted: dict[Replica, list[int]] = {}
        for request_id in request_ids:
            tracked = self._tracked.get(request_id)
            if tracked is None:
                continue
            if tracked.replica:
                aborted.setdefault(tracked.replica, []).append(tracked.id_on_replica)
            self._finish(tracked, reason)
        for replica, ids_on_replica in aborted.items():
            self._abort_on(replica, ids_on_replica)

    @property
    def unfinished(self) -> list[TrackedRequest]:
        """Any thread may read this."""
        return list(self._tracked.values())

    def forget_prefixes(self) -> None:
        """Take every replica's prefix cache to be empty."""
        self._router.forget_all()

    # Calls for pausing and for new weights.

    @property
    def has_assigned(self) -> bool:
        return bool(self._assigned)

    def withdraw_all(self) -> None:
        """Hold every request. Each carries on from its tokens."""
        for group in self._fleet.groups:
            if group.has_requests:
                self._withdraw(group)

    def abort_all(self) -> None:
        """End every request with what it has so far."""
        request_ids = list(self._tracked)
        self.end(request_ids, "abort")
        self._deliver([Output(request_id, [], "abort") for request_id in request_ids])

    def fail_held(self, message: str) -> None:
        self._fail(list(self.held.values()), message)

    def set_key_seed(self, seed: bytes) -> None:
        self._router.set_key_seed(seed)
        for tracked in self._tracked.values():
            tracked.request.prompt.keys = []

    # Sending requests to replicas.

    def dispatch(self) -> None:
        """Send the held requests to replicas. With no replica ready, fail those that have waited too long."""
        if self.is_paused or not self.held:
            self._end_outage()
            return
        groups = self._fleet.responsive_groups()
        if not groups:
            self._expire_held()
            return
        self._end_outage()
        self._isolate_next_suspect(groups)
        eligible = self._eligible_among(groups)
        if eligible.any():
            self._submit(self._next_batch(), eligible)

    def _eligible_among(self, groups: list[RestartGroup]) -> np.ndarray:
        """The mask of these groups' replicas, but for those in quarantine."""
        if groups is not self._masked_groups:
            self._masked_groups = groups
            self._mask = self._mask_of(replica for group in groups for replica in group.replicas)
        if self._quarantined:
            return self._mask & ~self._mask_of(self._quarantined.replicas)
        return self._mask

    def _next_batch(self) -> list[TrackedRequest]:
        """The first held requests that may go now. If some are left, the next `dispatch` is due at once."""
        batch = []
        num_values = 0
        bulky = list(self._queued_bulky)
        has_room_for_bulky = True
        for tracked in sorted(self.held.values(), key=_URGENT_THEN_OLDEST):
            if num_values >= _MAX_VALUES_PER_DISPATCH:
                self.deadline = self._clock()
                break
            if tracked.is_suspect:
                continue
            if tracked.num_bulky_ids > 0:
                has_room_for_bulky = has_room_for_bulky and _bulky_ids_ahead(tracked, bulky) < _MAX_QUEUED_BULKY_IDS
                if not has_room_for_bulky:
                    continue
                bulky.append(tracked)
            batch.append(tracked)
            num_values += tracked.num_tokens + tracked.request.sampling.size
            num_values += sum(len(image.pixels) for image in tracked.request.prompt.images) // _PIXELS_PER_VALUE
        return batch

    def _submit(self, requests: list[TrackedRequest], eligible: np.ndarray) -> None:
        """Route each request to an eligible replica, and send each replica its requests in one message."""
        batches: dict[Replica, list[NewRequest]] = {}
        for tracked in requests:
            replica = self._route(tracked, eligible)
            self._assign(tracked, replica)
            if self._adapters and tracked.adapter:
                self._adapters.provide(tracked.adapter, replica)
            request = structs.replace(tracked.request, request_id=tracked.id_on_replica, output=tracked.output)
            batches.setdefault(replica, []).append(replica.pixels.strip(request))
        for replica, batch in batches.items():
            replica.has_had_requests = True
            self._fleet.send(replica.leader, Submit(batch))
            if self._adapters:
                in_use = (self._assigned[id_on_replica].request.prompt.adapter for id_on_replica in replica.requests)
                self._adapters.trim(replica, in_use)

    def _route(self, tracked: TrackedRequest, eligible: np.ndarray) -> Replica:
        replicas = self._fleet.replicas
        if not self._has_choice:
            return replicas[0]
        pinned = self._pinned_replica(tracked)
        if pinned is not None:
            eligible = self._mask_of([pinned])
        request = tracked.request
        chunks = self._router.chunks(request.prompt) if self._settings.enable_prefix_caching else []
        expected_output = min(request.sampling.max_tokens - len(tracked.output), _MAX_EXPECTED_OUTPUT)
        adapter_work = None
        if self._adapters and tracked.adapter:
            adapter_work = self._adapters.loading_work(tracked.adapter, self._router.capacity)
        index, tracked.routed_work = self._router.route(
            chunks, tracked.num_tokens, expected_output, eligible, adapter_work
        )
        return replicas[index]

    def _pinned_replica(self, tracked: TrackedRequest) -> Replica | None:
        """The replica that the request names, if it can go there. A silent one will do: its step may just be long."""
        if tracked.wanted_replica is None or tracked.is_suspect:
            return None
        if tracked.wanted_replica >= len(self._fleet.replicas):  # as after a resize
            return None
        wanted = self._fleet.replicas[tracked.wanted_replica]
        group = self._fleet.group_of(wanted)
        return wanted if group.is_open and group is not self._quarantined else None

    def _mask_of(self, replicas: Iterable[Replica]) -> np.ndarray:
        mask = np.zeros(self._router.capacity, dtype=bool)
        mask[[replica.index for replica in replicas]] = True
        return mask

    def _abort_on(self, replica: Replica, ids_on_replica: list[int]) -> None:
        self._fleet.send(replica.leader, Abort(ids_on_replica))
        self._fleet.ping(replica.leader)  # the answer carries its new load

    # Where a request is.

    def _assign(self, tracked: TrackedRequest, replica: Replica) -> None:
        del self.held[tracked.request.request_id]
        tracked.replica = replica
        tracked.id_on_replica = next(self._ids_on_replica)
        tracked.was_in_step = False
        replica.requests.add(tracked.id_on_replica)
        self._assigned[tracked.id_on_replica] = tracked
        if tracked.num_bulky_ids > 0:
            self._queued_bulky.add(tracked)

    def _unassign(self, tracked: TrackedRequest) -> None:
        replica = tracked.replica
        if replica is None:
            return
        tracked.replica = None
        replica.requests.remove(tracked.id_on_replica)
        del self._assigned[tracked.id_on_replica]
        self._queued_bulky.discard(tracked)
        self._router.release(replica.index, tracked.routed_work)

    def _hold(self, tracked: TrackedRequest) -> None:
        self._unassign(tracked)
        tracked.held_since = self._clock()
        self.held[tracked.request.request_id] = tracked

    def _finish(self, tracked: TrackedRequest, reason: str) -> None:
        """Count a request and forget it. One that has no replica counts for the first."""
        replica = tracked.replica or self._fleet.replicas[0]
        tracked.record_finish(reason, replica.stats, self._clock())
        self._unassign(tracked)
        del self._tracked[tracked.request.request_id]
        self.held.pop(tracked.request.request_id, None)

    def _fail(self, requests: list[TrackedRequest], message: str) -> None:
        for tracked in requests:
            self._finish(tracked, "error")
        self._deliver([Output(tracked.request.request_id, [], "error", error=message) for tracked in requests])

    def _requests_on(self, group: RestartGroup) -> list[TrackedRequest]:
        requests = []
        for replica in group.replicas:
            requests += [self._assigned[id_on_replica] for id_on_replica in sorted(replica.requests)]
        return requests

    def _still_assigned(self, ids_on_replica: list[int]) -> list[TrackedRequest]:
        """Look requests up. Leaves out probes, and those that have ended or moved since their replica named them."""
        return [self._assigned[request_id] for request_id in ids_on_replica if request_id in self._assigned]

    # Messages from the replicas.

    def on_accepted(self, ids_on_replica: list[int]) -> None:
        for tracked in self._still_assigned(ids_on_replica):
            if tracked.on_accepted:
                tracked.on_accepted()
                tracked.on_accepted = None

    def on_scheduled(self, ids_on_replica: list[int]) -> None:
        for tracked in self._still_assigned(ids_on_replica):
            tracked.was_in_step = True
            self._queued_bulky.discard(tracked)

    def on_outputs(self, replica: Replica, outputs: list[Output]) -> None:
        now = self._clock()
        version = self._fleet.weights.current.name
        delivered = []
        for output in outputs:
            tracked = self._assigned.get(output.request_id)
            if tracked is None:  # a probe, or a request that has ended or moved
                continue
            output.request_id = tracked.request.request_id
            tracked.add_output(output, replica.stats, now)
            if tracked.weight_version != version:
                tracked.weight_version = version
                output.weight_version = version
            if self._quarantined and tracked.is_suspect:  # only a quarantined group runs a suspect
                tracked.suspicion.clear()
            if output.finish_reason:
                self._finish(tracked, output.finish_reason)
            delivered.append(output)
        self._deliver(delivered)

    # Failover.

    def on_change(self, group: RestartGroup) -> None:
        """Take back the requests of a group that has died or is removed. One that has become ready has none."""
        if group is self._quarantined:
            self._quarantined = None
        self._router.resize(len(self._fleet.replicas))
        self._masked_groups = []  # since the mask's length may have changed
        if self._adapters:
            for replica in group.replicas:
                self._adapters.forget(replica)
        if group.state == "removed":
            self._move_requests_off(group)
            return
        for replica in group.replicas:
            self._router.rejoin(replica.index)
            if replica.workers:
                stores = frozenset((worker.host, worker.address, worker.store) for worker in replica.workers)
                self._router.set_store(replica.index, stores)
        orphans = self._requests_on(group)
        for tracked in orphans:
            self._fail_over(tracked)
        suspects = [tracked for tracked in orphans if tracked.is_suspect and not tracked.suspicion.is_guilty]
        if suspects:
            log.warning("Requests that may have caused this, and now run one at a time: %d", len(suspects))

    def _move_requests_off(self, group: RestartGroup) -> None:
        """Hold a removed group's requests. That is no failover, and casts no suspicion on them."""
        unfinished = self._requests_on(group)
        for tracked in unfinished:
            self._hold(tracked)
        if unfinished:
            log.info("%s is removed. Requests that continue elsewhere: %d", group.name, len(unfinished))

    def _fail_over(self, tracked: TrackedRequest) -> None:
        """Hold a request whose replica has died, unless it is found to be the cause."""
        assert tracked.replica is not None
        tracked.suspicion.count_death(tracked.was_in_step, len(tracked.output))
        if tracked.suspicion.is_guilty:
            self._fail([tracked], _GUILTY_MESSAGE)
            for other in self._tracked.values():
                other.suspicion.deaths_in_queue = 0  # those deaths are explained
        else:
            tracked.replica.stats.failovers += 1
            self._hold(tracked)

    def _isolate_next_suspect(self, groups: list[RestartGroup]) -> None:
        """Take the next of these steps: quarantine a group, empty it, await its probe, and send it one suspect."""
        quarantined = self._quarantined
        if quarantined and any(tracked.is_suspect for tracked in self._requests_on(quarantined)):
            return
        suspects = (tracked for tracked in self.held.values() if tracked.is_suspect)
        suspect = min(suspects, key=attrgetter("priority"), default=None)
        if suspect is None:
            self._quarantined = None
        elif quarantined is None or quarantined not in groups:
            self._quarantined = min(groups, key=lambda group: len(self._requests_on(group)))
            self._evict(self._quarantined)
        elif not self._quarantine_is_empty:  # the last suspect is cleared, and may still run there
            self._evict(quarantined)
        elif not quarantined.is_probing:
            self._quarantine_is_empty = False
            self._submit([suspect], self._mask_of(quarantined.replicas))

    def _evict(self, group: RestartGroup) -> None:
        """Empty a group. Its requests carry on elsewhere or later, since to let them finish could take minutes."""
        self._withdraw(group)
        # A suspect must not take the blame for a replica that was frozen already, or for the requests before it.
        self._fleet.probe(group)
        self._quarantine_is_empty = True

    def _withdraw(self, group: RestartGroup) -> None:
        withdrawn = self._requests_on(group)
        for replica in group.replicas:
            self._abort_on(replica, sorted(replica.requests))
        for tracked in withdrawn:
            self._hold(tracked)

    def _expire_held(self) -> None:
        """Fail each request that has waited --recovery-timeout for a ready replica, and set the next deadline."""
        now = self._clock()
        if now < self.deadline < math.inf:  # a request that has arrived since then has a later deadline
            return
        self._outage_since = min(self._outage_since, now)
        self.deadline = math.inf
        expired = []
        for tracked in self.held.values():
            deadline = max(tracked.held_since, self._outage_since) + self._settings.recovery_timeout
            if deadline <= now:
                expired.append(tracked)
            else:
                self.deadline = min(self.deadline, deadline)
        if expired:
            limit = self._settings.spelled("recovery_timeout")
            self._fail(expired, f"No replica was ready again within {limit} seconds.")

    def _end_outage(self) -> None:
        self._outage_since = math.inf
        self.deadline = math.inf
