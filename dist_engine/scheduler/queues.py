"""The waiting and the running requests, and the moves between them. A running request holds a row and cache blocks."""

import itertools
import math
import time
from dataclasses import replace

from dist_engine.cache.keys import KeyMaker, PrefixKeys
from dist_engine.cache.kv_cache import KVCacheManager, Obstacle
from dist_engine.config.store import PAGE_TOKENS
from dist_engine.protocol import NewRequest, PackedLogprobs, Prompt
from dist_engine.scheduler.adapters import SlotTable
from dist_engine.scheduler.ranking import RankedQueue
from dist_engine.scheduler.request import Request, RunningRequest, Status
from dist_engine.scheduler.step_builder import StepBuilder


class RequestQueues:
    def __init__(
        self, cache: KVCacheManager, max_running: int, key_maker: KeyMaker, prefix_caching: bool, max_loras: int
    ) -> None:
        self.adapter_slots = SlotTable(max_loras)
        self._prefix_caching = prefix_caching
        self._cache = cache
        self._key_maker = key_maker
        self._page_key_maker = replace(key_maker, tokens_per_block=PAGE_TOKENS)
        self._copied_victims: list[RunningRequest] = []  # preempted while a copy held some of their blocks
        self._free_rows = list(reversed(range(max_running)))
        self._num_paused = 0
        self._arrivals = itertools.count()
        self.waiting: RankedQueue[Request] = RankedQueue()
        self.running: RankedQueue[RunningRequest] = RankedQueue()
        self.num_preemptions = 0
        self.preempted_priority = math.inf  # of the most urgent request that this step has preempted

    @property
    def has_requests(self) -> bool:
        """Whether any is left to step. A paused one is not."""
        return len(self.running) > self._num_paused or bool(self.waiting)

    @property
    def has_free_row(self) -> bool:
        return bool(self._free_rows)

    @property
    def num_admissible(self) -> int:
        """How many waiting requests would find a row."""
        return min(len(self.waiting), len(self._free_rows))

    def priority_after(self, priority: int | None) -> int | None:
        """Return the next priority that a step must serve, or None after the last. After None comes the first."""
        priorities = [self.running.priority_after(priority)]
        if self.waiting and (priority is None or self.waiting.first.priority > priority):
            priorities.append(self.waiting.first.priority)  # no less urgent one is admitted while it waits
        return min((candidate for candidate in priorities if candidate is not None), default=None)

    def set_key_seed(self, seed: bytes) -> None:
        self._key_maker = replace(self._key_maker, seed=seed)
        self._page_key_maker = replace(self._page_key_maker, seed=seed)

    def begin_step(self) -> None:
        self.preempted_priority = math.inf

    def add(self, new: NewRequest) -> None:
        tokens = new.prompt.token_ids()
        tokens.extend(new.output)
        keys = self._key_maker.for_request(new.prompt, tokens)
        request = Request(
            id=new.request_id,
            prompt=new.prompt,
            sampling=new.sampling,
            tokens=tokens,
            keys=keys,
            page_keys=self._page_keys(new.prompt, keys),
            arrival=next(self._arrivals),
            long_rope=len(tokens) > self._key_maker.long_rope_after,
            uses_prefix_cache=self._prefix_caching,
        )
        self.waiting.add(request)

    def _page_keys(self, prompt: Prompt, keys: PrefixKeys) -> PrefixKeys:
        if self._key_maker.tokens_per_block == PAGE_TOKENS:
            return keys
        return self._page_key_maker.for_request(prompt, keys.tokens)

    def abort(self, request_id: int) -> None:
        if request_id in self.waiting.by_id:
            self.waiting.remove(self.waiting.by_id[request_id])
        elif request_id in self.running.by_id:
            self.remove(self.running.by_id[request_id])

    def admit(self, request: Request) -> RunningRequest | Obstacle:
        """Give a waiting request a row and its cached prefix, or return why it has to wait."""
        if not self.adapter_slots.has_room_for(request.prompt.adapter):
            return Obstacle.NO_ADAPTER_SLOT
        if not self._free_rows:
            return Obstacle.NO_ROOM
        if self.running and (request.runs_alone or self.running.first.request.runs_alone):
            return Obstacle.NO_ROOM
        running = RunningRequest.of(request, self._free_rows[-1])
        obstacle = self._cache.admit(running, request.stored)
        if obstacle:
            # A request that this step has preempted can hold a state until the next.
            if not self.running and self.preempted_priority == math.inf:
                self._isolate(request)
            return obstacle
        self._free_rows.pop()
        self.adapter_slots.acquire(request.prompt.adapter)
        self.waiting.remove(request)
        self.running.add(running)
        request.cached_tokens = running.computed
        request.saved_tokens = min(request.saved_tokens, running.computed) if request.was_admitted else running.computed
        request.prompt_logprobs = PackedLogprobs()
        request.admitted_at = request.admitted_at or time.monotonic()
        return running

    def make_room(self, running: RunningRequest, end: int, step: StepBuilder) -> bool:
        """Give a request blocks up to position `end`, preempting from the back of the ranking. It can be a victim too.

        Returns whether it has them. It also goes without them if the next victim is already in the step, which may
        hold other requests that read the victim's new blocks, or if the last victim's blocks are about to come free.
        """
        while True:
            has_room = self._cache.extend(running, end, step.operations)
            if has_room:
                return True
            victim = self.running.last
            if victim in step.running or self.expects_room():
                running.lacked_room = True
                return False
            self.preempt(victim)
            if victim is running:
                if not self.running:
                    self._isolate(running.request)
                return False

    def expects_room(self) -> bool:
        """Whether a copy to or from the store still holds a victim's blocks. Another victim could be one too many."""
        self._copied_victims = [victim for victim in self._copied_victims if victim.num_copies]
        return bool(self._copied_victims)

    def _isolate(self, request: Request) -> None:
        """Have a request run alone, on an empty cache.

        It has no room even by itself, because its blocks lie scattered over too many slabs. With nothing cached and no
        company it fills one slab after the other, and the cache was sized for that.
        """
        if self._cache.num_copies:  # which hold blocks, so it is not by itself yet
            return
        request.runs_alone = True
        request.uses_prefix_cache = False
        self._cache.evict_all()

    def pause(self, running: RunningRequest) -> None:
        """Take back a request's last scheduled token, and leave the request out of steps until `resume`."""
        running.status = Status.PAUSED
        self._num_paused += 1
        running.computed -= 1
        running.length -= 1
        running.drafts = []
        self._cache.rewind(running)

    def resume(self, running: RunningRequest) -> None:
        running.status = Status.RUNNABLE
        self._num_paused -= 1

    def remove(self, running: RunningRequest) -> None:
        """Free a request's row and blocks. Its full blocks stay in the prefix cache."""
        if running.status is not Status.LOADING:
            self._cache.publish(running)
        self._cache.free(running)
        self._free_rows.append(running.row)
        self.adapter_slots.release(running.request.prompt.adapter)
        if running.status is Status.PAUSED:
            self._num_paused -= 1
        running.status = Status.LEFT
        self.running.remove(running)

    def preempt(self, running: RunningRequest) -> None:
        """Send a request back to wait."""
        self.remove(running)
        if running.num_copies:
            self._copied_victims.append(running)
        request = running.request
        if len(request.tokens) > self._key_maker.long_rope_after and not request.long_rope:
            request.long_rope = True
            request.keys = self._key_maker.for_request(request.prompt, request.tokens)
            request.page_keys = self._page_keys(request.prompt, request.keys)
        request.has_expected_hit = False
        self.waiting.add(request)
        self.num_preemptions += 1
        self.preempted_priority = min(self.preempted_priority, request.priority)
