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
        seats: list[RunningRequest] = []
        budget, preemptions = self._token_budget, self._preemptions
        for seat in list(self._running.values()):
            if budget and not seat.vacated and self._can_continue(seat, plan):
                budget -= self._advance(seat, budget, plan, seats)
        # Whatever was admitted right after a preemption would be the next to go.
        while budget > self._spare_budget and self._preemptions == preemptions and (admitted := self._admit(plan)):
            budget -= self._advance(admitted, budget, plan, seats)
        if seats:
            self._in_flight.append((plan, seats))
        return plan

    def masked_requests(self) -> list[int]:
        """The ids of the requests whose masks the oldest step in flight waits for."""
        plan, seats = self._in_flight[0]
        return [seats[plan.sampled[place]].request.id for place in plan.masked]

    def finish(self, result: StepResult) -> list[Output]:
        plan, seats = self._in_flight.popleft()
        for index, logprobs in zip(plan.scored, result.prompt_logprobs, strict=True):
            if not seats[index].vacated:
                seats[index].request.prompt_logprobs += logprobs
        outputs = []
        for place, (index, token) in enumerate(zip(plan.sampled, result.tokens, strict=True)):
            seat = seats[index]
            if seat.vacated or seat.request.id in self._paused:
                continue
            request = seat.request
            output = Output(request.id, [token])
            if len(request.tokens) == request.prompt_len:
                output.prefill_seconds = time.monotonic() - request.admitted_at
                output.cached_tokens = request.cached_tokens
                output.prompt_logprobs = request.prompt_logprobs if request.scores_prompt else None
            if place in result.logprobs:
                output.logprobs = [result.logprobs[place]]
            output.finish_reason = request.append(token)
            if output.finish_reason:
                self._vacate(seat)
            outputs.append(output)
        return outputs

    def _can_continue(self, seat: RunningRequest, plan: StepPlan) -> bool:
        """Whether a running request has a token to compute and a block for it. Preempts to make room."""
        request = seat.request
        if seat.length - request.prompt_len >= request.sampling.max_tokens or request.id in self._paused:
            return False
        if seat.length > self._long_rope_after and not request.long_rope:
            # Its keys must be recomputed with the long factors, once the token that crossed the limit is known.
            if seat.length == len(request.tokens):
                self._preempt(seat)
            return False
        if seat.length > len(seat.blocks) * self._span:
            while not self._pool.free:
                self._preempt(next(reversed(self._running.values())))
                if seat.vacated:
                    return False
            plan.new_blocks.append((seat.row, len(seat.blocks), block := self._pool.allocate()))
            seat.blocks.append(block)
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
        seat = RunningRequest(request, self._free_rows.pop(), blocks, len(cached) * self._span, length, len(cached))
        request.cached_tokens, request.prompt_logprobs = seat.computed, []
        request.admitted_at = request.admitted_at or time.monotonic()
        self._running[request.id] = seat
        del self._waiting[request.id]
        plan.admitted.append(
            Admission(seat.row, request.tokens, request.prompt_len, request.sampling, request.long_rope)
        )
        plan.new_blocks += [(seat.row, place, block) for place, block in enumerate(blocks)]
        return seat

    def _cached_prefix(self, request: Request) -> list[int]:
        if not self._prefix_caching or request.scores_prompt:
            return []
        # The last token is always computed, since its logits are not cached.
        count = (len(request.tokens) - 1) // self._span
        request.hash_blocks(count, self._span)
        return self._pool.find_prefix(request.hashes[:count])

    def _advance(self, seat: RunningRequest, budget: int, plan: StepPlan, seats: list[RunningRequest]) -> int:
        count = min(seat.length - seat.computed, budget)
        plan.rows.append(seat.row)
        plan.starts.append(seat.computed)
        plan.counts.append(count)
        if seat.computed < seat.request.prompt_len - 1 and seat.request.scores_prompt:
            plan.scored.append(len(seats))
        seat.computed += count
        if seat.computed == seat.length:
            if seat.request.sampling.grammar:
                plan.masked.append(len(plan.sampled))
            plan.sampled.append(len(seats))
            seat.length += 1
        seats.append(seat)
        if seat.computed >= (seat.published + 1) * self._span:
            self._publish(seat)
        return count

    def _publish(self, seat: RunningRequest) -> None:
        """Offer full blocks for reuse, even to this same step: each layer writes all its keys before it attends."""
        if not self._prefix_caching:
            return
        request = seat.request
        full = min(seat.computed, len(request.tokens)) // self._span
        request.hash_blocks(full, self._span)
        for place in range(seat.published, full):
            self._pool.publish(seat.blocks[place], request.hashes[place])
        seat.published = full

    def _vacate(self, seat: RunningRequest) -> None:
        self._publish(seat)
        self._pool.release(seat.blocks)
        self._free_rows.append(seat.row)
        seat.vacated = True
        self._paused.discard(seat.request.id)
        del self._running[seat.request.id]

    def _preempt(self, seat: RunningRequest) -> None:
        self._vacate(seat)
        self._waiting[seat.request.id] = seat.request
        self._waiting.move_to_end(seat.request.id, last=False)
        self._preemptions += 1
