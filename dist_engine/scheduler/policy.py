"""The scheduling policy: who is admitted next, who is preempted for whom, and how much one prompt gets of a step.

Priorities are strict, and a lower number is more urgent. Within a priority, requests are admitted in their order of
arrival, with two exceptions:

- A short prompt overtakes long ones. Short ones get at most half of a step that way, so the long ones move on too.
  Only the tokens that are not cached count.
- When the cache is short, the request with the longest cached prefix goes first. Another would evict that prefix.

Nobody starves, since a request is overtaken only so many times, and is never preempted for a later one of its priority.
"""

from dataclasses import dataclass
from itertools import islice
from operator import attrgetter

from dist_engine.cache.kv_cache import KVCacheManager
from dist_engine.scheduler.queues import RequestQueues
from dist_engine.scheduler.request import Request, RunningRequest, Status

# Only so many of the waiting requests are looked at, so that a step costs the same however long the queue is.
_LOOKAHEAD = 128
MAX_OVERTAKES = 64


@dataclass(frozen=True)
class ChunkLimit:
    """--long-prefill-token-threshold: the most tokens of one prompt in a step, where 0 is no limit."""

    threshold: int = 0
    adaptive: bool = False  # it is at least an even share of the step

    def tokens(self, token_budget: int, num_requests: int) -> int:
        if not self.threshold:
            return token_budget
        if self.adaptive and num_requests:
            return max(self.threshold, token_budget // num_requests)
        return self.threshold


def much_shorter(prefills: list[RunningRequest], candidates: list[Request]) -> RunningRequest | Request | None:
    """Return the shortest of these prompts, if it has under half as many tokens left as the oldest that runs."""
    if not prefills:
        return None
    prompts: list[RunningRequest | Request] = list(prefills)
    if candidates and not is_due(candidates[0]):
        prompts += candidates
    shortest = min(prompts, key=attrgetter("num_left"))
    return shortest if 2 * shortest.num_left < prefills[0].num_left else None


def is_due(request: Request) -> bool:
    """Whether no other may overtake it: because too many have, or because it was preempted and its reply is stalled."""
    return request.times_overtaken >= MAX_OVERTAKES or request.was_admitted


class Policy:
    """The choices that depend on the queues and the cache. It leaves every move to the scheduler."""

    def __init__(self, queues: RequestQueues, cache: KVCacheManager) -> None:
        self._queues = queues
        self._cache = cache

    def candidates(self, priority: int, prefills: list[RunningRequest]) -> list[Request]:
        """Return the oldest waiting requests of a priority. There are none while a more urgent one waits."""
        waiting = self._queues.waiting
        if not waiting or waiting.first.priority != priority:
            return []
        if not self._queues.has_free_row and self._queues.running.last.priority <= priority:
            return []
        candidates = [request for request in islice(waiting, _LOOKAHEAD) if request.priority == priority]
        if len(candidates) > 1 or prefills:  # or there is nobody to overtake
            for request in candidates:
                self._update_expected_hit(request)
        return candidates

    def next_in_turn(self, candidates: list[Request]) -> Request:
        """Return the oldest candidate. If that would evict cached blocks, return the one with the longest hit."""
        oldest = candidates[0]
        if is_due(oldest) or self._cache.fits_without_evicting(oldest.num_uncached):
            return oldest
        return max(candidates, key=attrgetter("expected_hit"))

    def next_short(self, candidates: list[Request], share: int, share_left: int) -> Request | None:
        """Return the next waiting request to go before the long prompts, of those that fit in `share` tokens.

        One that is due comes first, however long. It then has its row and its blocks, and the short ones can go on.
        """
        if is_due(candidates[0]):
            return candidates[0]
        short = [request for request in candidates if request.num_left <= share]
        if not short:
            return None
        request = self.next_in_turn(short)
        return request if request.num_left <= share_left else None

    def awaits_prefix(self, request: Request, prefills: list[RunningRequest]) -> bool:
        """Whether one of these prefills is about to cache the request's next block, which it would compute again."""
        unfinished = [running for running in prefills if running.status is not Status.LEFT and running.num_left > 1]
        if not unfinished:
            return False
        self._update_expected_hit(request)  # this step may have cached more
        if not request.reusable_tokens:
            return False
        return any(self._cache.caches_next(running, request.keys, request.expected_hit) for running in unfinished)

    def note_admission(self, admitted: Request) -> None:
        for request in self._queues.waiting.ahead_of(admitted):
            request.times_overtaken += 1

    def victim_for(self, request: Request) -> RunningRequest | None:
        """Return whom to preempt for a waiting request that finds no row or no blocks: the least urgent and newest.

        Nobody is preempted in vain, where all less urgent requests together hold too little.
        """
        running = self._queues.running
        less_urgent = running.less_urgent_than(request.priority)
        if not less_urgent or self._queues.expects_room():
            return None
        self._update_expected_hit(request)
        if len(less_urgent) == len(running) or self._cache.might_fit_without(request.num_uncached, less_urgent):
            return less_urgent[-1]
        return None

    def victim_for_slot(self, request: Request) -> RunningRequest | None:
        """Return whom to preempt for an adapter's slot: a user of one that only less urgent requests hold."""
        running = self._queues.running
        needed = {other.request.prompt.adapter for other in running if other.priority <= request.priority}
        for victim in reversed(running.less_urgent_than(request.priority)):
            adapter = victim.request.prompt.adapter
            if adapter and adapter not in needed:
                return victim
        return None

    def _update_expected_hit(self, request: Request) -> None:
        last_estimate = request.expected_hit if request.has_expected_hit else None
        request.expected_hit = self._cache.estimate_hit(request.keys, request.reusable_tokens, last_estimate)
        request.has_expected_hit = True
