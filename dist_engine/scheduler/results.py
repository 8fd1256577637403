"""Applies a step's result to its requests, and makes their outputs."""

import math
import time
from typing import NamedTuple

from dist_engine.cache.kv_cache import KVCacheManager
from dist_engine.protocol import NOT_FINITE, Output, TokenLogprobs
from dist_engine.scheduler.offload import Offload
from dist_engine.scheduler.queues import RequestQueues
from dist_engine.scheduler.request import RunningRequest, Status
from dist_engine.scheduler.speculation import Acceptance
from dist_engine.step import ScheduledRequest, SchedulerOutput, StepResult

_OVERFLOW = (
    "The model's logits for this request are not finite (NaN or infinity), so its activations overflowed. "
    "In float16, --dtype bfloat16 avoids that."
)
# A request with one of these takes no token from a step that is in flight.
_DISCARDING = (Status.LEFT, Status.PAUSED)


class StepInFlight(NamedTuple):
    step: SchedulerOutput
    running: list[RunningRequest]  # beside the step's requests

    def pairs(self) -> "zip[tuple[ScheduledRequest, RunningRequest]]":
        return zip(self.step.requests, self.running, strict=True)


class ResultProcessor:
    def __init__(
        self, queues: RequestQueues, cache: KVCacheManager, acceptance: Acceptance | None, offload: Offload | None
    ) -> None:
        self._offload = offload
        self._queues = queues
        self._cache = cache
        self._acceptance = acceptance

    def process(self, in_flight: StepInFlight, result: StepResult) -> list[Output]:
        outputs: list[Output] = []
        if result.prompt_logprobs:
            self._take_prompt_logprobs(in_flight, result, outputs)
        if result.routed_experts:
            _record_routing(in_flight, result.routed_experts)
        sampled = enumerate(result.tokens)
        new_drafts = iter(result.drafts)
        for scheduled, running in in_flight.pairs():
            if not scheduled.samples:
                continue
            index, tokens = next(sampled)
            drafts = next(new_drafts) if scheduled.wants_drafts else running.drafts
            if running.status in _DISCARDING:
                continue
            if tokens[-1] == NOT_FINITE:
                self._on_overflow(running, outputs)
                continue
            if scheduled.drafts:
                self._accept(running, len(scheduled.drafts), len(tokens) - 1)
            output = self._append(running, tokens, result.logprobs.get(index))
            if running.request.routing:
                output.routed_experts = running.request.routing.take(len(running.request.tokens) - 1)
            if output.finish_reason and self._offload and running.request.prompt.hands_over:
                self._offload.hand_over(output)
            else:
                outputs.append(output)
            # The result that it awaits can be that of a later step, which is in flight.
            if running.status is Status.AWAITING_RESULT and running.length == len(running.request.tokens):
                running.status = Status.RUNNABLE
                running.drafts = drafts
        return outputs

    def _take_prompt_logprobs(self, in_flight: StepInFlight, result: StepResult, outputs: list[Output]) -> None:
        scored = [running for scheduled, running in in_flight.pairs() if scheduled.scores_prompt]
        for running, logprobs in zip(scored, result.prompt_logprobs, strict=True):
            if running.status is Status.LEFT:
                continue
            running.request.prompt_logprobs.extend(logprobs)
            if any(math.isnan(entry.logprob) for entry in logprobs):
                self._on_overflow(running, outputs)

    def _accept(self, running: RunningRequest, num_drafts: int, num_accepted: int) -> None:
        running.computed += num_accepted
        running.length += num_accepted
        if num_accepted < num_drafts:
            self._cache.reject_drafts(running, num_drafts - num_accepted)
        if self._acceptance:
            self._acceptance.record(num_drafts, num_accepted)

    def _append(self, running: RunningRequest, tokens: list[int], logprobs: list[TokenLogprobs] | None) -> Output:
        """Append new tokens to a request, up to one that finishes it."""
        request = running.request
        output = Output(request.id, tokens, logprobs=logprobs)
        if len(request.tokens) == request.prompt_len:
            output.prefill_seconds = time.monotonic() - request.admitted_at
            output.cached_tokens = request.saved_tokens
            output.prompt_logprobs = request.prompt_logprobs if request.scores_prompt else None
        for count, token in enumerate(tokens, start=1):
            finish_reason = request.append(token)
            if finish_reason:
                output.finish_reason = finish_reason
                output.tokens = tokens[:count]
                output.logprobs = logprobs and logprobs[:count]
                self._cache.publish(running)
                self._commit(running, has_finished=True)
                self._queues.remove(running)
                return output
        if running.num_committed < running.num_published:
            self._commit(running, has_finished=False)
        return output

    def _commit(self, running: RunningRequest, has_finished: bool) -> None:
        """Note that a request's blocks have given finite logits."""
        self._cache.commit(running)
        if self._offload:
            self._offload.saver.offer(running, has_finished)
        if running.request.distrusts_prefix:  # it is sound without its cache hit, so the hit may not be
            self._cache.evict(running, committed_too=True)
            running.request.distrusts_prefix = False

    def _on_overflow(self, running: RunningRequest, outputs: list[Output]) -> None:
        """Evict the pending blocks of a request whose logits are not finite, and fail it or compute it anew.

        Attention spreads a NaN even to the earlier tokens of its chunk, so none of those blocks can be trusted. For
        the same reason the NaN may have come from another request's cached prefix, or from a wrong draft. If so, the
        request runs once more without either.
        """
        request = running.request
        self._cache.evict(running, committed_too=False)
        running.writes_prefix_cache = False
        request.distrusts_prefix = request.cached_tokens > 0
        may_be_innocent = request.cached_tokens or request.has_verified
        request.has_verified = False
        request.uses_prefix_cache = False
        request.speculates = False
        if may_be_innocent:
            self._queues.preempt(running)
        else:
            self._queues.remove(running)
            outputs.append(Output(request.id, [], "error", error=_OVERFLOW, invalid=True))


def _record_routing(in_flight: StepInFlight, entries: bytes) -> None:
    """Give each request its tokens' part of a step's routed experts."""
    entry_bytes = len(entries) // in_flight.step.num_tokens
    start = 0
    for scheduled, running in in_flight.pairs():
        stop = start + scheduled.num_tokens * entry_bytes
        if running.request.routing and running.status not in _DISCARDING:
            running.request.routing.record(scheduled.start, entries[start:stop], entry_bytes)
        start = stop
