"""Keeps each request until it ends, so that it can carry on elsewhere when its replica dies."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import numpy as np
from msgspec import structs

from dist_engine.config.engine import EngineConfig
from dist_engine.coordinator.replicas import Fleet, Replica, Unit
from dist_engine.coordinator.router import Router
from dist_engine.errors import EngineError
from dist_engine.protocol import Abort, NewRequest, Output, Submit, Vocabulary

# After this many deaths of its replicas a request may be their cause, and is retried alone.
_SUSPECT_AFTER = 2
# `max_tokens` often stands for the whole context, so the router expects no more than this of a request.
_MOST_EXPECTED_OUTPUT = 512


@dataclass(slots=True, eq=False)
class TrackedRequest:
    request: NewRequest
    wanted_replica: int | None = None
    arrived: float = field(default_factory=time.monotonic)
    output: list[int] = field(default_factory=list)
    last_token: float = 0.0
    replica: Replica | None = None
    weight: int = 0
    deaths: int = 0


class Dispatcher:
    def __init__(self, config: EngineConfig, fleet: Fleet, deliver: Callable[[list[Output]], None]) -> None:
        self._settings, self._fleet, self._deliver = config.settings, fleet, deliver
        self._router = Router(config.dp, fleet.replicas[0].workers[0].kv_cache_tokens)
        self._by_prefix = config.dp > 1 and config.settings.enable_prefix_caching
        self.vocabulary: Vocabulary | None = None
        self._tracked: dict[int, TrackedRequest] = {}
        self.held: dict[int, TrackedRequest] = {}  # those on no replica, oldest first
        self._on_trial: TrackedRequest | None = None
        self.deadline = float("inf")  # for the held requests, while no replica is ready

    def add(self, requests: list[TrackedRequest]) -> None:
        for tracked in requests:
            self._tracked[tracked.request.request_id] = self.held[tracked.request.request_id] = tracked

    def dispatch(self) -> None:
        """Send the held requests to replicas, as far as there are any."""
        ready = [unit for unit in self._fleet.units if unit.state == "ready"] if self.held else []
        if not ready:
            self._wait_for_restart()
            return
        self.deadline = float("inf")
        batches: dict[Replica, list[NewRequest]] = {}
        reserved = self._arrange_trial(ready, batches)
        eligible = self._mask(replica for unit in ready if unit is not reserved for replica in unit.replicas)
        for tracked in list(self.held.values()) if eligible.any() else ():
            if tracked.deaths < _SUSPECT_AFTER:
                wanted = tracked.wanted_replica
                pinned = wanted is not None and eligible[wanted]
                self._assign(tracked, np.arange(len(eligible)) == wanted if pinned else eligible, batches)
        for replica, batch in batches.items():
            if not replica.knows_vocabulary and self.vocabulary and any(each.sampling.grammar for each in batch):
                replica.knows_vocabulary = True
                self._fleet.send(replica.ranks[0], self.vocabulary)
            self._fleet.send(replica.ranks[0], Submit(batch))

    def _mask(self, replicas: Iterable[Replica]) -> np.ndarray:
        mask = np.zeros(len(self._fleet.replicas), dtype=bool)
        mask[[replica.index for replica in replicas]] = True
        return mask

    def _arrange_trial(self, ready: list[Unit], batches: dict[Replica, list[NewRequest]]) -> Unit | None:
        """The unit that is kept from other requests, because a suspect runs on it or will once it has drained."""
        if self._on_trial and self._on_trial.replica:
            return self._fleet.unit_of(self._on_trial.replica)
        self._on_trial = next((tracked for tracked in self.held.values() if tracked.deaths >= _SUSPECT_AFTER), None)
        if self._on_trial is None:
            return None
        unit = min(ready, key=lambda unit: sum(len(replica.requests) for replica in unit.replicas))
        if not any(replica.requests for replica in unit.replicas):
            self._assign(self._on_trial, self._mask(unit.replicas), batches)
        return unit

    def _assign(self, tracked: TrackedRequest, eligible: np.ndarray, batches: dict[Replica, list[NewRequest]]) -> None:
        request, index = tracked.request, 0
        if len(eligible) > 1:
            chunks = Router.chunks(request.prompt, request.sampling.cache_salt) if self._by_prefix else []
            expected = min(request.sampling.max_tokens - len(tracked.output), _MOST_EXPECTED_OUTPUT)
            index, tracked.weight = self._router.route(
                chunks, len(request.prompt) + len(tracked.output), expected, eligible
            )
        replica = tracked.replica = self._fleet.replicas[index]
        if not replica.requests:
            replica.heard = time.monotonic()
        replica.requests.add(request.request_id)
        del self.held[request.request_id]
        batches.setdefault(replica, []).append(structs.replace(request, output=tracked.output))

    def _unassign(self, tracked: TrackedRequest) -> None:
        if replica := tracked.replica:
            replica.requests.discard(tracked.request.request_id)
            self._router.release(replica.index, tracked.weight)
            tracked.replica = None

    def _close(self, tracked: TrackedRequest, reason: str) -> None:
        stats = (tracked.replica or self._fleet.replicas[0]).stats
        stats.finished[reason] += 1
        stats.end_to_end.observe(time.monotonic() - tracked.arrived)
        self._unassign(tracked)
        del self._tracked[tracked.request.request_id]
        self.held.pop(tracked.request.request_id, None)

    def on_outputs(self, replica: Replica, outputs: list[Output]) -> None:
        now, stats, wanted = time.monotonic(), replica.stats, []
        for output in outputs:
            if (tracked := self._tracked.get(output.request_id)) is None:
                continue
            if tracked.output:
                stats.between_tokens.observe(now - tracked.last_token)
            else:
                stats.first_token.observe(now - tracked.arrived)
                stats.prompt_tokens += len(tracked.request.prompt)
                stats.cached_tokens += output.cached_tokens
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
                batches.setdefault(tracked.replica, []).append(tracked.request.request_id)
            self._close(tracked, reason)
        for replica, batch in batches.items():
            self._fleet.send(replica.ranks[0], Abort(batch))

    def on_change(self, unit: Unit, death: EngineError | None) -> None:
        for replica in unit.replicas:
            self._router.forget(replica.index)
        orphans = (
            [self._tracked[each] for replica in unit.replicas for each in sorted(replica.requests)] if death else []
        )
        for tracked in orphans:
            tracked.deaths += 1
            if tracked.deaths > _SUSPECT_AFTER:
                self._fail(
                    [tracked], f"This request's replica died {tracked.deaths} times, the last with no other request."
                )
            else:
                self._unassign(tracked)
                self.held[tracked.request.request_id] = tracked
        self.held = dict(sorted(self.held.items()))

    def _wait_for_restart(self) -> None:
        now = time.monotonic()
        if now >= self.deadline:
            limit = self._settings.spelled("recovery_timeout")
            self._fail(list(self.held.values()), f"No replica was ready again within {limit} seconds.")
        self.deadline = min(self.deadline, now + self._settings.recovery_timeout) if self.held else float("inf")

    def _fail(self, requests: list[TrackedRequest], message: str) -> None:
        for tracked in requests:
            self._close(tracked, "error")
        self._deliver([Output(tracked.request.request_id, [], "error", error=message) for tracked in requests])
