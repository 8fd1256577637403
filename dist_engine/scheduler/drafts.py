"""Fits drafts into steps. Speculation takes only the room that is free, and preempts no request."""

import math

from dist_engine.cache.kv_cache import KVCacheManager
from dist_engine.scheduler.request import RunningRequest, Status
from dist_engine.scheduler.speculation import Speculator
from dist_engine.scheduler.step_builder import StepBuilder
from dist_engine.step import ScheduledRequest


class DraftPlanner:
    """With no `speculator`, it verifies only the drafts that a caller proposes."""

    def __init__(self, speculator: Speculator | None, cache: KVCacheManager, long_rope_after: float) -> None:
        self._speculator = speculator
        self._cache = cache
        self._long_rope_after = long_rope_after
        # Of the step that was begun last.
        self.draft_length = 0
        self._draft_budget = math.inf

    def begin_step(self, num_requests: int) -> None:
        if self._speculator:
            self.draft_length = self._speculator.draft_length(num_requests)
            self._draft_budget = self._speculator.most_tokens

    def speculate(self, running: RunningRequest, scheduled: ScheduledRequest, step: StepBuilder) -> bool:
        """Add a request's drafts to `scheduled`, and ask the drafter for more, if the blocks for both are free.

        Returns whether it did either. The request then has its blocks, and awaits the step's result.
        """
        proposed = running.drafts
        running.drafts = []
        if not (scheduled.samples and running.request.speculates):
            return False
        drafts = proposed[: self._max_drafts(running, step)] if scheduled.num_tokens == 1 else []
        verified_end = running.length + len(drafts)
        wants_drafts = self._can_draft(running, verified_end)
        if not (drafts or wants_drafts):
            return False
        end = verified_end + self.draft_length if wants_drafts else verified_end
        if end > running.ready_until:
            has_room = self._cache.extend(running, end, step.operations)
            if not has_room:
                return False
        if drafts:
            scheduled.drafts = drafts
            scheduled.num_tokens += len(drafts)
            running.request.has_verified = True
            self._draft_budget -= len(drafts)
        if wants_drafts:
            scheduled.wants_drafts = True
            step.draft_length = self.draft_length
        running.status = Status.AWAITING_RESULT
        return True

    def _max_drafts(self, running: RunningRequest, step: StepBuilder) -> int:
        """Return how many drafts a decoding request may verify in this step."""
        request = running.request
        ends = [
            request.max_length - 1,  # its last token is never computed
            running.computed + step.token_budget,
            running.length + self._draft_budget,
            self._cache.draft_limit(running),
        ]
        if not request.long_rope:
            ends.append(self._long_rope_after)
        return max(int(min(ends)) - running.length, 0)

    def _can_draft(self, running: RunningRequest, verified_end: int) -> bool:
        """Whether the drafter's guesses after this step could be verified in the next."""
        speculator = self._speculator
        if not (self.draft_length and speculator and speculator.uses_model):
            return False
        # This step samples one token, and the last is never computed. A draft needs a position between those two.
        has_tokens_left = running.length + 2 < running.request.max_length
        return has_tokens_left and verified_end + self.draft_length <= speculator.max_model_len

    def look_up(self, sampled: list[RunningRequest], num_running: int) -> None:
        """Under prompt lookup, find the next drafts of the requests that a step has just sampled for."""
        speculator = self._speculator
        if not (self.draft_length and speculator) or speculator.uses_model:
            return
        for running in sampled:
            if running.status is Status.RUNNABLE:
                unknown = running.length - len(running.request.tokens)  # a step in flight samples the first guess
                guess = speculator.look_up(running.request, unknown + self.draft_length, num_running)
                running.drafts = guess[unknown:]
