"""Decides what each step computes: decode tokens and prefill chunks, oldest request first, under a token budget.

A step is planned before the last one's tokens are known. Rows and blocks are nonetheless reused at once,
because a rank runs steps in order: whatever a step in flight writes, the next owner overwrites.
"""

import time
from collections import OrderedDict, deque
from collections.abc import Iterable

from dist_engine.parallel.layout import TokenLayout
from dist_engine.protocol import Admission, Load, NewRequest, Output, StepPlan, StepResult
from dist_engine.scheduler.blocks import BlockPool
from dist_engine.scheduler.request import Request, RunningRequest


class Scheduler:
    def __init__(
        self,
        layout: TokenLayout,
        num_blocks: int,
        max_running: int,
        token_budget: int,
        prefix_caching: bool = True,
        long_rope_after: int | None = None,
        enough_tokens: int | None = None,
    ) -> None:
        """A step with `enough_tokens` admits no more requests, which would only delay its first tokens.

        A long prompt still gets the whole budget, since attention is slower in small chunks.
        """
        self._spare_budget = max(token_budget - (enough_tokens or token_budget), 0)
        self._layout, self._span = layout, layout.span
        self._token_budget, self._prefix_caching = token_budget, prefix_caching
        self._long_rope_after = long_rope_after or float("inf")
        self._pool = BlockPool(num_blocks)
        self._free_rows = list(reversed(range(max_running)))
        self._waiting: OrderedDict[int, Request] = OrderedDict()
        self._running: dict[int, RunningRequest] = {}  # in order of admission
        self._in_flight: deque[tuple[StepPlan, list[RunningRequest]]] = deque()
        self._paused: set[int] = set()
        self._preemptions = 0

    @property
    def has_requests(self) -> bool:
        """Whether any is left to step. A paused one is not."""
        return len(self._running) > len(self._paused) or bool(self._waiting)

    @property
    def load(self) -> Load:
        return Load(len(self._running), len(self._waiting), 1 - self._pool.free / self._pool.size, self._preemptions)

    def add(self, new: NewRequest) -> None:
        self._waiting[new.request_id] = Request(new.request_id, new.prompt + new.output, len(new.prompt), new.sampling)

    def abort(self, request_ids: Iterable[int]) -> None:
        for request_id in request_ids:
            self._waiting.pop(request_id, None)
            if request_id in self._running:
                self._vacate(self._running[request_id])

    def pause(self, request_ids: Iterable[int]) -> None:
        """Discard what the one step in flight samples for these requests, and leave them out until `resume`."""
        for request_id in request_ids:
            if running := self._running.get(request_id):
                self._paused.add(request_id)
                running.computed -= 1
                running.length -= 1

    def resume(self, request_ids: Iterable[int]) -> None:
        """Call only once the step that they were paused in is finished."""
        self._paused.difference_update(request_ids)

    def reset_prefix_cache(self) -> None:
        self._pool.forget()

    def schedule(self) -> StepPlan:
        """Plan the next step. Unless it has no rows, its result must be handed to `finish`, in order."""
        plan = StepPlan()
        scheduled: list[RunningRequest] = []
        budget, preemptions = self._token_budget, self._preemptions
        for running in list(self._running.values()):
            if budget and not running.vacated and self._can_continue(running, plan):
                budget -= self._advance(running, budget, plan, scheduled)
        # Whatever was admitted right after a preemption would be the next to go.
        while budget > self._spare_budget and self._preemptions == preemptions and (admitted := self._admit(plan)):
            budget -= self._advance(admitted, budget, plan, scheduled)
        if scheduled:
            self._in_flight.append((plan, scheduled))
        return plan

    def masked_requests(self) -> list[int]:
        """The ids of the requests whose masks the oldest step in flight waits for."""
        plan, scheduled = self._in_flight[0]
        return [scheduled[plan.sampled[place]].request.id for place in plan.masked]

    def finish(self, result: StepResult) -> list[Output]:
        plan, scheduled = self._in_flight.popleft()
        for index, logprobs in zip(plan.scored, result.prompt_logprobs, strict=True):
            if not scheduled[index].vacated:
                scheduled[index].request.prompt_logprobs += logprobs
        outputs = []
        for place, (index, token) in enumerate(zip(plan.sampled, result.tokens, strict=True)):
            running = scheduled[index]
            if running.vacated or running.request.id in self._paused:
                continue
            request = running.request
            output = Output(request.id, [token])
            if len(request.tokens) == request.prompt_len:
                output.prefill_seconds = time.monotonic() - request.admitted_at
                output.cached_tokens = request.cached_tokens
                output.prompt_logprobs = request.prompt_logprobs if request.scores_prompt else None
            if place in result.logprobs:
                output.logprobs = [result.logprobs[place]]
            output.finish_reason = request.append(token)
            if output.finish_reason:
                self._vacate(running)
            outputs.append(output)
        return outputs

    def _can_continue(self, running: RunningRequest, plan: StepPlan) -> bool:
        """Whether a running request has a token to compute and a block for it. Preempts to make room."""
        request = running.request
        if running.length - request.prompt_len >= request.sampling.max_tokens or request.id in self._paused:
            return False
        if running.length > self._long_rope_after and not request.long_rope:
            # Its keys must be recomputed with the long factors, once the token that crossed the limit is known.
            if running.length == len(request.tokens):
                self._preempt(running)
            return False
        if running.length > len(running.blocks) * self._span:
            while not self._pool.free:
                self._preempt(next(reversed(self._running.values())))
                if running.vacated:
                    return False
            plan.new_blocks.append((running.row, len(running.blocks), block := self._pool.allocate()))
            running.blocks.append(block)
        return True

    def _admit(self, plan: StepPlan) -> RunningRequest | None:
        if not (self._waiting and self._free_rows):
            return None
        request = next(iter(self._waiting.values()))
        length = len(request.tokens)
        if length > self._long_rope_after and not request.long_rope:
            request.long_rope, request.hashes = True, []
        cached = self._cached_prefix(request)
        # Blocks for the whole prompt are taken now, so that two long prompts cannot starve each other halfway.
        missing = self._layout.blocks_for(length) - len(cached)
        if missing + self._pool.count_unused(cached) > self._pool.free:
            return None
        self._pool.share(cached)
        blocks = cached + [self._pool.allocate() for _ in range(missing)]
        running = RunningRequest(request, self._free_rows.pop(), blocks, len(cached) * self._span, length, len(cached))
        request.cached_tokens, request.prompt_logprobs = running.computed, []
        request.admitted_at = request.admitted_at or time.monotonic()
        self._running[request.id] = running
        del self._waiting[request.id]
        plan.admitted.append(
            Admission(running.row, request.tokens, request.prompt_len, request.sampling, request.long_rope)
        )
        plan.new_blocks += [(running.row, place, block) for place, block in enumerate(blocks)]
        return running

    def _cached_prefix(self, request: Request) -> list[int]:
        if not self._prefix_caching or request.scores_prompt:
            return []
        # The last token is always computed, since its logits are not cached.
        count = (len(request.tokens) - 1) // self._span
        request.hash_blocks(count, self._span)
        return self._pool.find_prefix(request.hashes[:count])

    def _advance(self, running: RunningRequest, budget: int, plan: StepPlan, scheduled: list[RunningRequest]) -> int:
        count = min(running.length - running.computed, budget)
        plan.rows.append(running.row)
        plan.starts.append(running.computed)
        plan.counts.append(count)
        if running.computed < running.request.prompt_len - 1 and running.request.scores_prompt:
            plan.scored.append(len(scheduled))
        running.computed += count
        if running.computed == running.length:
            if running.request.sampling.grammar:
                plan.masked.append(len(plan.sampled))
            plan.sampled.append(len(scheduled))
            running.length += 1
        scheduled.append(running)
        if running.computed >= (running.published + 1) * self._span:
            self._publish(running)
        return count

    def _publish(self, running: RunningRequest) -> None:
        """Offer full blocks for reuse, even to this same step: each layer writes all its keys before it attends."""
        if not self._prefix_caching:
            return
        request = running.request
        full = min(running.computed, len(request.tokens)) // self._span
        request.hash_blocks(full, self._span)
        for place in range(running.published, full):
            self._pool.publish(running.blocks[place], request.hashes[place])
        running.published = full

    def _vacate(self, running: RunningRequest) -> None:
        self._publish(running)
        self._pool.release(running.blocks)
        self._free_rows.append(running.row)
        running.vacated = True
        self._paused.discard(running.request.id)
        del self._running[running.request.id]

    def _preempt(self, running: RunningRequest) -> None:
        self._vacate(running)
        self._waiting[running.request.id] = running.request
        self._waiting.move_to_end(running.request.id, last=False)
        self._preemptions += 1
