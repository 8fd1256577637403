"""Fills the GPU's misses from the store.

A waiting request is looked up first, which pins its hit on every host. Once admitted, it holds its blocks and sits out
while the ranks copy into them. Whatever fails or is late, the request is computed.
"""

import math
import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from itertools import islice

import numpy as np

from dist_engine.cache.kv_cache import KVCacheManager, StoredPrefix
from dist_engine.config.store import PAGE_TOKENS, Tier
from dist_engine.scheduler.queues import RequestQueues
from dist_engine.scheduler.request import Request, RunningRequest, Status
from dist_engine.step import CacheOperation, CopiedEntries, StoreCopy
from dist_engine.store.client import CopiedRange, StoreClient
from dist_engine.store.messages import Pin, Pinned

_LOOKAHEAD = 256
# A store answers within this, and a request that missed a step would lose far more.
_BRIEF_WAIT_SECONDS = 0.005
# A copy waits for the steps before it, so it gets far longer than it takes.
LOAD_SECONDS = 30.0


@dataclass(slots=True)
class _Lookup:
    number: int
    answers: list[Pinned] = field(default_factory=list)  # by host, once they agree


@dataclass(slots=True)
class _Load:
    running: RunningRequest
    deadline: float


class Loader:
    """The requests that it has looked up have at most `max_pinned_tokens`, so that a queue cannot pin a whole store."""

    def __init__(
        self, store: StoreClient, queues: RequestQueues, cache: KVCacheManager, max_pinned_tokens: int
    ) -> None:
        self._store = store
        self._queues = queues
        self._cache = cache
        self._max_pinned_tokens = max_pinned_tokens
        self._lookups: dict[Request, _Lookup] = {}
        self._loads: dict[int, _Load] = {}  # by number
        self.hit_tokens: Counter[Tier] = Counter()
        self.loaded_entries: Counter[int] = Counter()  # by cache group
        self.num_failures = 0

    @property
    def is_waiting(self) -> bool:
        """Whether a request waits for the store, within its deadline."""
        has_open_lookup = any(request.stored is None for request in self._lookups)
        return has_open_lookup or any(load.deadline < math.inf for load in self._loads.values())

    # Looking up waiting requests.

    def look_up_waiting(self) -> None:
        """Ask about the requests that are next in turn, and wait briefly for the answers."""
        asked = []
        tokens_left = self._max_pinned_tokens
        for place, request in enumerate(islice(self._queues.waiting, _LOOKAHEAD)):
            if place > 0 and len(request.tokens) > tokens_left:
                continue
            tokens_left -= len(request.tokens)
            if request.stored is None and request not in self._lookups:
                self._ask(request, request.reusable_tokens // PAGE_TOKENS)
                asked.append(request)
        self._wait_briefly(asked)

    def look_up_out_of_turn(self, request: Request) -> None:
        """Ask about a request that the GPU mostly has, wherever it waits. Those before it would evict its prefix."""
        if request not in self._lookups and request.expected_hit > request.num_uncached:
            self._ask(request, request.reusable_tokens // PAGE_TOKENS)
            self._wait_briefly([request])

    def _wait_briefly(self, asked: list[Request]) -> None:
        deadline = time.monotonic() + _BRIEF_WAIT_SECONDS
        for request in asked:
            while self.is_about_to_answer(request) and time.monotonic() < deadline:
                self._store.poll(timeout=0.001)

    def is_about_to_answer(self, request: Request) -> bool:
        """Whether the stores have been asked about a request, and need no lower tier for it."""
        lookup = self._lookups.get(request)
        return lookup is not None and request.stored is None and not self._store.is_filling(lookup.number)

    def _ask(self, request: Request, num_pages: int, is_first: bool = True) -> None:
        if num_pages == 0 or not self._store.is_responsive:
            request.stored = StoredPrefix()
            return
        number = self._store.next_number()
        self._lookups[request] = _Lookup(number)
        keys = request.page_keys.up_to(num_pages)[:num_pages]
        peer = request.prompt.peer if is_first and not request.was_admitted else []
        self._store.ask(Pin(number, keys, peer), partial(self._on_pinned, request))

    def _on_pinned(self, request: Request, answers: list[Pinned] | None) -> None:
        if answers is None:
            del self._lookups[request]
            request.stored = StoredPrefix()
            self.num_failures += 1
            return
        hit = min(answer.hit for answer in answers)
        if any(answer.hit != hit for answer in answers):  # a shorter hit can need other pages of a window, or a state
            self.forget([request])
            self._ask(request, hit, is_first=False)
            return
        self._lookups[request].answers = answers
        match = min(answer.match for answer in answers)
        request.stored = StoredPrefix(hit * PAGE_TOKENS, match * PAGE_TOKENS)

    def forget(self, requests: Iterable[Request]) -> None:
        """Unpin what was looked up for these requests."""
        for request in requests:
            request.stored = None
            lookup = self._lookups.pop(request, None)
            if lookup:
                self._store.release(lookup.number)

    # Loading admitted requests.

    def start(self, running: RunningRequest, operations: list[CacheOperation], copies: list[StoreCopy]) -> None:
        """Start the load of a request that has just been admitted, if it has one. It then has `Status.LOADING`."""
        request = running.request
        if running.computed == running.num_published * self._cache.span:  # the GPU has it all
            self.forget([request])
            return
        request.stored = None
        lookup = self._lookups.pop(request)
        copied = self._cache.start_load(running, operations)
        entries = []
        for group, (pages, blocks) in enumerate(copied.groups):
            # The pinned pages and the loaded ones both end at the hit.
            offsets = [_last_offsets(answer.offsets[group], len(pages)) for answer in lookup.answers]
            entries.append(CopiedEntries.of(group, pages, blocks, offsets))
            self.loaded_entries[group] += len(pages)
        copies.append(StoreCopy(lookup.number, to_store=False, entries=entries))
        running.status = Status.LOADING
        self._loads[lookup.number] = _Load(running, time.monotonic() + LOAD_SECONDS)

        def on_end(has_succeeded: bool) -> None:
            self._cache.end_copy(copied)
            self._store.release(lookup.number)
            del self._loads[lookup.number]
            self._on_loaded(running, lookup.answers[0], has_succeeded)

        self._store.await_copy(lookup.number, on_end)

    def _on_loaded(self, running: RunningRequest, pinned: Pinned, has_succeeded: bool) -> None:
        if running.status is not Status.LOADING:  # it has left meanwhile
            return
        if not has_succeeded:
            self._compute_instead(running)
            return
        covered = running.num_published * self._cache.span
        for tier, num_pages in pinned.reach.items():
            reach = min(num_pages * PAGE_TOKENS, running.computed)
            self.hit_tokens[tier] += max(reach - covered, 0)
            covered = max(covered, reach)
        blocks = range(running.num_published, running.computed // self._cache.span)
        self._store.note_copied(CopiedRange(running.keys, running.request.page_keys, blocks))
        running.status = Status.LOADED
        self._cache.publish(running)

    def expire_loads(self) -> None:
        """Give up on late loads. Their blocks stay held until the ranks have ended their copies."""
        for load in self._loads.values():
            if load.deadline < time.monotonic():
                load.deadline = math.inf
                if load.running.status is Status.LOADING:
                    self._compute_instead(load.running)

    def _compute_instead(self, running: RunningRequest) -> None:
        self.num_failures += 1
        self._queues.preempt(running)
        running.request.stored = StoredPrefix()


def _last_offsets(offsets: bytes, count: int) -> bytes:
    return offsets[len(offsets) - count * np.int64().itemsize :]
