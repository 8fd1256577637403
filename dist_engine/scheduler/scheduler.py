"""Decides what each step computes: decode tokens and prefill chunks, oldest request first, under a token budget.

A step is scheduled before the last one's tokens are known. Rows and blocks are nonetheless reused at once,
because a rank runs steps in order: whatever a step in flight writes, the next owner overwrites.

A request whose next step depends on a result sits out until that arrives: under speculation, since its length is not
known, and under pipeline parallelism, since its token must go from the last stage to the first.
"""

import math
import time
from collections import OrderedDict, deque
from collections.abc import Iterable
from itertools import islice

from dist_engine.parallel.cache_layout import CacheLayout
from dist_engine.parallel.layout import ceil_div
from dist_engine.protocol import (
    NOT_FINITE,
    Admission,
    Load,
    NewRequest,
    Output,
    PackedLogprobs,
    SchedulerOutput,
    StepResult,
    TokenLogprobs,
)
from dist_engine.scheduler.kv_cache import KVCacheManager
from dist_engine.scheduler.request import MaskedRequest, Request, RunningRequest
from dist_engine.scheduler.speculation import Speculator

# An admission costs the host all of its tokens and settings, even if it computes one token. This bounds a step's.
_MOST_ADMITTED_SIZE = 1 << 18
# Under pipeline parallelism, prompts are spread over a step for each stage, but not in smaller chunks than this.
_SMALLEST_CHUNK = 2048
_OVERFLOW = (
    "The model's logits for this request are not finite (NaN or infinity), so its activations overflowed. "
    "In float16, --dtype bfloat16 avoids that."
)


class Scheduler:
    def __init__(
        self,
        layout: CacheLayout,
        num_slabs: int,
        max_running: int,
        token_budget: int,
        prefix_caching: bool = True,
        long_rope_after: int | None = None,
        enough_tokens: int | None = None,
        stages: int = 1,
        speculator: Speculator | None = None,
    ) -> None:
        """A step with `enough_tokens` admits no more requests, which would only delay its first tokens.

        A long prompt still gets the whole budget, since attention is slower in small chunks.
        """
        self._spare_budget = max(token_budget - (enough_tokens or token_budget), 0)
        self._span, self._token_budget = layout.tokens.span, token_budget
        self._long_rope_after = long_rope_after or math.inf
        self._cache = KVCacheManager(layout, num_slabs, token_budget, prefix_caching)
        self._states = self._cache.states
        self._free_rows = list(reversed(range(max_running)))
        self._waiting: OrderedDict[int, Request] = OrderedDict()
        self._running: dict[int, RunningRequest] = {}  # in order of admission
        self._in_flight: deque[tuple[SchedulerOutput, list[RunningRequest]]] = deque()
        self._paused: set[int] = set()
        self._preemptions = 0
        self.admitted_ids: list[int] = []  # of the requests that the last `schedule` admitted
        self._stages, self._speculator = stages, speculator
        # For the step that is being scheduled.
        self._draft_length, self._spare_drafts = 0, math.inf

    @property
    def has_requests(self) -> bool:
        """Whether any is left to step. A paused one is not."""
        return len(self._running) > len(self._paused) or bool(self._waiting)

    @property
    def load(self) -> Load:
        load = Load(len(self._running), len(self._waiting), self._cache.pool.usage, self._preemptions)
        if self._speculator:
            record = self._speculator.acceptance
            load.drafts, load.draft_tokens = record.drafts, record.draft_tokens
            load.accepted_per_position = record.accepted_per_position
        return load

    def add(self, new: NewRequest) -> None:
        self._waiting[new.request_id] = Request(new.request_id, new.prompt + new.output, len(new.prompt), new.sampling)

    def abort(self, request_ids: Iterable[int]) -> None:
        for request_id in request_ids:
            self._waiting.pop(request_id, None)
            if request_id in self._running:
                self._remove(self._running[request_id])

    def propose(self, request_id: int, drafts: list[int]) -> None:
        """Guess the tokens after a running request's last, or after the one that a step in flight samples.

        Its next step computes them too, and yields one more token for each that it would have sampled itself.
        """
        if running := self._running.get(request_id):
            running.drafts = drafts

    def pause(self, request_ids: Iterable[int]) -> None:
        """Discard what the oldest step in flight samples for these requests, and leave them out until `resume`."""
        for request_id in request_ids:
            if running := self._running.get(request_id):
                self._paused.add(request_id)
                running.computed, running.length, running.waits = running.computed - 1, running.length - 1, True
                running.drafts = []
                if self._states:
                    self._states.rewind(running)

    def resume(self, request_ids: Iterable[int]) -> None:
        """Call only once the step that they were paused in is finished."""
        for request_id in self._paused.intersection(request_ids):
            self._paused.remove(request_id)
            self._running[request_id].waits = False

    def end_thinking(self, request_ids: Iterable[int]) -> None:
        """These requests have closed their reasoning, so their thinking budgets need no more masks."""
        for request_id in request_ids:
            if running := self._running.get(request_id):
                running.request.is_done_thinking = True

    def reset_prefix_cache(self) -> None:
        self._cache.pool.evict_all()

    # Scheduling a step.

    def schedule(self) -> SchedulerOutput:
        """The next step. Unless it has no rows, its result must be handed to `finish`, in order."""
        self.admitted_ids = []
        step, scheduled = SchedulerOutput(), list[RunningRequest]()
        budget, preemptions, size = self._budget(), self._preemptions, 0
        # Decoding requests are spread over the steps in flight, or only one stage would be busy at a time.
        decodes, spare_budget = ceil_div(len(self._running), self._stages), self._spare_budget * (self._stages == 1)
        if self._speculator:
            admissible = min(len(self._waiting), len(self._free_rows))
            self._draft_length = self._speculator.draft_length(len(self._running) + admissible)
            self._spare_drafts = self._speculator.most_tokens
        if self._states:
            self._states.begin_step()
        for running in list(self._running.values()):
            if budget and not (running.left or running.waits) and self._has_work(running):
                decodes -= (decoding := running.computed == running.length - 1)
                if decodes >= 0 or not decoding:
                    budget -= self._advance(running, budget, step, scheduled)
        # Whatever was admitted right after a preemption would be the next to go.
        while budget > spare_budget and self._preemptions == preemptions and size < _MOST_ADMITTED_SIZE:
            if (admitted := self._admit(step)) is None:
                break
            budget -= self._advance(admitted, budget, step, scheduled)
            size += len(admitted.request.tokens) + admitted.request.sampling.size
        if self._states:
            self._states.end_step(step)
        if scheduled:
            self._in_flight.append((step, scheduled))
        return step

    def _budget(self) -> int:
        if self._stages == 1 or self._token_budget <= _SMALLEST_CHUNK:
            return self._token_budget
        waiting = islice(self._waiting.values(), len(self._free_rows))
        pending = sum(each.length - each.computed for each in self._running.values())
        pending += sum(len(request.tokens) for request in waiting)
        return min(max(ceil_div(pending, self._stages), _SMALLEST_CHUNK), self._token_budget)

    def _has_work(self, running: RunningRequest) -> bool:
        request = running.request
        if running.length - request.prompt_len >= request.sampling.max_tokens:
            return False
        if running.length > self._long_rope_after and not request.long_rope:
            # Its keys must be recomputed with the long factors, once the token that crossed the limit is known.
            if running.length == len(request.tokens):
                self._preempt(running)
            return False
        return True

    def _admit(self, step: SchedulerOutput) -> RunningRequest | None:
        if not (self._waiting and self._free_rows):
            return None
        request, oldest = next(iter(self._waiting.values())), next(iter(self._running.values()), None)
        if oldest and (request.runs_alone or oldest.request.runs_alone):
            return None
        if len(request.tokens) > self._long_rope_after and not request.long_rope:
            request.long_rope, request.hashes = True, []
        if (running := self._cache.admit(request, self._free_rows[-1])) is None:
            if oldest is None:
                self._isolate(request)
            return None
        self._free_rows.pop()
        request.cached_tokens, request.prompt_logprobs = running.computed, PackedLogprobs()
        request.admitted_at = request.admitted_at or time.monotonic()
        self._running[request.id] = running
        del self._waiting[request.id]
        self.admitted_ids.append(request.id)
        step.admitted.append(
            Admission(running.row, request.tokens, request.prompt_len, request.sampling, request.long_rope)
        )
        return running

    def _advance(
        self, running: RunningRequest, budget: int, step: SchedulerOutput, scheduled: list[RunningRequest]
    ) -> int:
        """Put the request's next tokens in the step. Returns how many, which is 0 if it was preempted."""
        request, start = running.request, running.computed
        end = min(running.length, start + budget)
        if running.state and end - start > 1:
            end = min([end, *(stop for stop in running.state.stops if stop > start)])
        speculating = (running.drafts or self._draft_length) and self._speculate(running, end, budget, step)
        if not speculating and end > running.ready_until and not self._make_room(running, end, step):
            return 0
        count = end - start + (len(step.drafts.get(len(scheduled), ())) if speculating else 0)
        step.rows.append(running.row)
        step.starts.append(start)
        step.counts.append(count)
        if start < request.prompt_len - 1 and request.scores_prompt:
            step.scored.append(len(scheduled))
        if end == running.length:
            if self._stages > 1:
                step.new_tokens.append((running.row, end - 1, request.tokens[-1]))
                running.waits = True
            if request.needs_mask(start + count):
                step.masked.append(len(step.sampled))
            step.sampled.append(len(scheduled))
            running.length += 1
        running.computed = end  # a draft counts once it is accepted
        scheduled.append(running)
        if running.computed >= (running.published + 1) * self._span:
            self._cache.publish(running)
        return count

    def _speculate(self, running: RunningRequest, end: int, budget: int, step: SchedulerOutput) -> bool:
        """Let the step verify the request's drafts and draft further. Returns whether it does, with its blocks ready.

        Speculation takes only the room that is free, and preempts no request.
        """
        request, drafts, running.drafts = running.request, running.drafts, []
        if end < running.length or not request.speculates:
            return False
        last = request.prompt_len + request.sampling.max_tokens - 1  # its last token is never computed
        limit = min(last, running.computed + budget, end + self._spare_drafts)
        limit = min(limit, math.inf if request.long_rope else self._long_rope_after)
        if self._states:
            limit = min(limit, self._states.next_stop(running))
        drafts = drafts[: max(int(limit) - end, 0)] if running.computed == end - 1 else []
        speculator, reach = self._speculator, end + len(drafts) + self._draft_length
        drafting = bool(self._draft_length and speculator and speculator.uses_model)
        drafting = drafting and speculator is not None and end + 1 < last and reach <= speculator.max_model_len
        reach = reach if drafting else end + len(drafts)
        if reach == end or not (reach <= running.ready_until or self._cache.extend(running, reach, step)):
            return False
        if drafts:
            step.drafts[len(step.rows)], request.has_verified = drafts, True
            self._spare_drafts -= len(drafts)
        if drafting:
            step.drafting.append(len(step.sampled))
            step.draft_length = self._draft_length
        if running.state:  # which `extend` looks after in every step
            running.ready_until = 0
        running.waits = True
        return True

    def _make_room(self, running: RunningRequest, end: int, step: SchedulerOutput) -> bool:
        while not self._cache.extend(running, end, step):
            self._preempt(next(reversed(self._running.values())))
            if running.left:
                if not self._running:
                    self._isolate(running.request)
                return False
        return True

    def _isolate(self, request: Request) -> None:
        """For a request that has no room even by itself, because its blocks lie scattered over too many slabs.

        With nothing cached and no company, it fills one slab after the other, and the cache was sized for that.
        """
        request.runs_alone, request.uses_prefix_cache = True, False
        self._cache.pool.evict_all()

    # Taking a step's result.

    def masked_requests(self) -> list[MaskedRequest]:
        """Those whose masks the oldest step in flight waits for."""
        step, scheduled = self._in_flight[0]
        indices = ((place, step.sampled[place]) for place in step.masked)
        return [MaskedRequest(scheduled[n].request.id, place, step.drafts.get(n, [])) for place, n in indices]

    def finish(self, result: StepResult) -> list[Output]:
        (step, scheduled), outputs = self._in_flight.popleft(), list[Output]()
        for index, logprobs in zip(step.scored, result.prompt_logprobs, strict=True):
            if scheduled[index].left:
                continue
            scheduled[index].request.prompt_logprobs.extend(logprobs)
            if any(math.isnan(entry.logprob) for entry in logprobs):
                outputs += self._overflowed(scheduled[index])
        new_drafts = dict(zip(step.drafting, result.drafts, strict=True))
        for place, (index, tokens) in enumerate(zip(step.sampled, result.tokens, strict=True)):
            running = scheduled[index]
            if running.left or running.request.id in self._paused:
                continue
            if tokens[-1] == NOT_FINITE:
                outputs += self._overflowed(running)
                continue
            if index in step.drafts:
                self._accept(running, len(step.drafts[index]), len(tokens) - 1)
            outputs.append(self._append(running, tokens, result.logprobs.get(place)))
            # The step that it waits for can be a later one, which is in flight.
            if running.waits and running.length == len(running.request.tokens):
                running.waits, running.drafts = False, new_drafts.get(place, running.drafts)
        if self._speculator:
            self._speculator.finish(step, len(self._running))
            if self._draft_length and not self._speculator.uses_model:
                self._look_up(self._speculator, [scheduled[index] for index in step.sampled])
        return outputs

    def _accept(self, running: RunningRequest, drafted: int, accepted: int) -> None:
        running.computed, running.length = running.computed + accepted, running.length + accepted
        if running.state:
            running.state.rejected = drafted - accepted
        if self._speculator:
            self._speculator.acceptance.record(drafted, accepted)

    def _look_up(self, speculator: Speculator, sampled: list[RunningRequest]) -> None:
        for running in (each for each in sampled if not (each.left or each.waits)):
            unknown = running.length - len(running.request.tokens)  # a step in flight samples the first guess
            guess = speculator.look_up(running.request, unknown + self._draft_length, len(self._running))
            running.drafts = guess[unknown:]

    def _append(self, running: RunningRequest, tokens: list[int], logprobs: list[TokenLogprobs] | None) -> Output:
        request, output = running.request, Output(running.request.id, tokens, logprobs=logprobs)
        if len(request.tokens) == request.prompt_len:
            output.prefill_seconds = time.monotonic() - request.admitted_at
            output.cached_tokens = request.cached_tokens
            output.prompt_logprobs = request.prompt_logprobs if request.scores_prompt else None
        for count, token in enumerate(tokens, start=1):
            if reason := request.append(token):
                output.finish_reason, output.tokens, output.logprobs = (
                    reason,
                    tokens[:count],
                    logprobs and logprobs[:count],
                )
                self._remove(running)
                break
        return output

    def _overflowed(self, running: RunningRequest) -> list[Output]:
        """Attention spreads a NaN even to the earlier tokens of its chunk, so no block of the request can be trusted.

        For that same reason, a cached prefix may have brought it from another request, or a wrong draft may have.
        Then it is computed anew, without either.
        """
        request = running.request
        self._cache.evict(request)
        has_verified, request.has_verified = request.has_verified, False
        request.uses_prefix_cache = request.speculates = False
        if request.cached_tokens or has_verified:
            self._preempt(running)
            return []
        self._remove(running)
        return [Output(request.id, [], "error", error=_OVERFLOW, invalid=True)]

    def _remove(self, running: RunningRequest) -> None:
        self._cache.publish(running)
        self._cache.free(running)
        self._free_rows.append(running.row)
        running.left = True
        self._paused.discard(running.request.id)
        del self._running[running.request.id]

    def _preempt(self, running: RunningRequest) -> None:
        self._remove(running)
        self._waiting[running.request.id] = running.request
        self._waiting.move_to_end(running.request.id, last=False)
        self._preemptions += 1
