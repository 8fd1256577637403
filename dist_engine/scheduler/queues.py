"""The waiting and the running requests, and the moves between them. A running request holds a row and cache blocks."""

import time
from collections import OrderedDict

from dist_engine.cache.keys import KeyMaker
from dist_engine.cache.kv_cache import KVCacheManager
from dist_engine.protocol import NewRequest, PackedLogprobs
from dist_engine.scheduler.request import Request, RunningRequest, Status
from dist_engine.step import CacheOperation


class RequestQueues:
    def __init__(self, cache: KVCacheManager, max_running: int, key_maker: KeyMaker, prefix_caching: bool) -> None:
        self._prefix_caching = prefix_caching
        self._cache = cache
        self._key_maker = key_maker
        self._free_rows = list(reversed(range(max_running)))
        self._num_paused = 0
        self.waiting: OrderedDict[int, Request] = OrderedDict()
        self.running: dict[int, RunningRequest] = {}  # in order of admission
        self.num_preemptions = 0

    @property
    def has_requests(self) -> bool:
        """Whether any is left to step. A paused one is not."""
        return len(self.running) > self._num_paused or bool(self.waiting)

    @property
    def num_admissible(self) -> int:
        """How many waiting requests would find a row."""
        return min(len(self.waiting), len(self._free_rows))

    def add(self, new: NewRequest) -> None:
        tokens = new.prompt.token_ids()
        tokens.extend(new.output)
        keys = self._key_maker.for_request(new.prompt, tokens)
        request = Request(
            new.request_id, new.prompt, new.sampling, tokens, keys, uses_prefix_cache=self._prefix_caching
        )
        self.waiting[request.id] = request

    def admit_next(self) -> RunningRequest | None:
        """Give the oldest waiting request a row and its cached prefix. Returns None if it has to wait."""
        if not self.num_admissible:
            return None
        request = next(iter(self.waiting.values()))
        oldest = next(iter(self.running.values()), None)
        if oldest and (request.runs_alone or oldest.request.runs_alone):
            return None
        if len(request.tokens) > self._key_maker.long_rope_after and not request.long_rope:
            request.long_rope = True
            request.keys = self._key_maker.for_request(request.prompt, request.tokens)
        running = RunningRequest.of(request, self._free_rows[-1])
        has_room = self._cache.admit(running)
        if not has_room:
            if oldest is None:
                self._isolate(request)
            return None
        self._free_rows.pop()
        del self.waiting[request.id]
        self.running[request.id] = running
        request.cached_tokens = running.computed
        request.prompt_logprobs = PackedLogprobs()
        request.admitted_at = request.admitted_at or time.monotonic()
        return running

    def make_room(self, running: RunningRequest, end: int, operations: list[CacheOperation]) -> None:
        """Give a request blocks up to position `end`, preempting the newest requests. It can be one of them."""
        while True:
            has_room = self._cache.extend(running, end, operations)
            if has_room:
                return
            self.preempt(next(reversed(self.running.values())))
            if running.status is Status.LEFT:
                if not self.running:
                    self._isolate(running.request)
                return

    def _isolate(self, request: Request) -> None:
        """Have a request run alone, on an empty cache.

        It has no room even by itself, because its blocks lie scattered over too many slabs. With nothing cached and no
        company it fills one slab after the other, and the cache was sized for that.
        """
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
        self._cache.publish(running)
        self._cache.free(running)
        self._free_rows.append(running.row)
        if running.status is Status.PAUSED:
            self._num_paused -= 1
        running.status = Status.LEFT
        del self.running[running.request.id]

    def preempt(self, running: RunningRequest) -> None:
        """Send a request back to the front of the queue."""
        self.remove(running)
        self.waiting[running.request.id] = running.request
        self.waiting.move_to_end(running.request.id, last=False)
        self.num_preemptions += 1
