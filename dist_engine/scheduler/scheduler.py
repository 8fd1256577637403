"""Decides what each step computes: decode tokens and prefill chunks, under a token budget.

Each priority is served in turn, the most urgent first. So a request that is preempted for a more urgent one is never
in the step yet. `policy.py` chooses among the waiting requests.

A step is scheduled before the last one's tokens are known. Rows and blocks are nonetheless reused at once,
because a rank runs steps in order: whatever a step in flight writes, the next owner overwrites.

A request whose next step depends on a result sits out until that arrives: under speculation, since its length is not
known, and under pipeline parallelism, since its token must go from the last stage to the first.
"""

import math
from collections import deque
from collections.abc import Iterable
from itertools import islice

from msgspec import structs

from dist_engine.cache.block_pool import GroupBlocks
from dist_engine.cache.keys import KeyMaker
from dist_engine.cache.kv_cache import KVCacheManager, Obstacle
from dist_engine.cache.layout import CacheLayout
from dist_engine.parallel.layout import ceil_div
from dist_engine.protocol import Load, NewRequest, Output
from dist_engine.scheduler.drafts import DraftPlanner
from dist_engine.scheduler.images import ImageScheduler
from dist_engine.scheduler.offload import Offload
from dist_engine.scheduler.policy import ChunkLimit, Policy, is_due, much_shorter
from dist_engine.scheduler.queues import RequestQueues
from dist_engine.scheduler.request import MaskedRequest, Request, RunningRequest, Status
from dist_engine.scheduler.results import ResultProcessor, StepInFlight
from dist_engine.scheduler.speculation import Speculator
from dist_engine.scheduler.step_builder import StepBuilder
from dist_engine.step import Admission, ScheduledRequest, SchedulerOutput, StepResult
from dist_engine.store.client import StoreClient

# An admission costs the host all of its tokens and settings, even if it computes one token. This bounds a step's.
_MAX_ADMITTED_SIZE = 1 << 18
# Under pipeline parallelism, prompts are spread over a step for each stage, but not in smaller chunks than this.
_MIN_CHUNK = 2048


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
        key_seed: bytes = b"",
        chunk_limit: ChunkLimit | None = None,
        store: StoreClient | None = None,
        max_loras: int = 0,
        images: ImageScheduler | None = None,
    ) -> None:
        """A step with `enough_tokens` admits no more requests, which would only delay its first tokens.

        A long prompt still gets the whole budget, since attention is slower in small chunks.
        """
        self._token_budget = token_budget
        # A step admits requests while more than this is left of its budget.
        self._admission_floor = max(token_budget - enough_tokens, 0) if enough_tokens and stages == 1 else 0
        self._tokens_per_block = layout.tokens.span
        self._long_rope_after = long_rope_after or math.inf
        self._chunk_limit = chunk_limit or ChunkLimit()
        self._stages = stages
        self._speculator = speculator
        self._images = images
        self._cache = KVCacheManager(layout, num_slabs, token_budget)
        key_maker = KeyMaker(key_seed, self._tokens_per_block, self._long_rope_after)
        self._queues = RequestQueues(self._cache, max_running, key_maker, prefix_caching, max_loras)
        self._policy = Policy(self._queues, self._cache)
        self._drafts = DraftPlanner(speculator, self._cache, self._long_rope_after)
        self.offload = Offload(store, self._queues, self._cache) if store else None
        acceptance = speculator.acceptance if speculator else None
        self._results = ResultProcessor(self._queues, self._cache, acceptance, self.offload)
        self._in_flight: deque[StepInFlight] = deque()
        self.admitted_ids: list[int] = []  # of the requests that the last `schedule` admitted

    @property
    def has_requests(self) -> bool:
        """Whether any is left to step. A paused one is not."""
        return self._queues.has_requests

    @property
    def cache_groups(self) -> list[GroupBlocks]:
        return self._cache.groups

    @property
    def load(self) -> Load:
        queues = self._queues
        load = Load(len(queues.running), len(queues.waiting), self._cache.usage, queues.num_preemptions)
        if self._speculator:
            acceptance = self._speculator.acceptance
            load.drafts = acceptance.drafts
            load.draft_tokens = acceptance.draft_tokens
            load.accepted_per_position = acceptance.accepted_per_position
        if self.offload:
            load.store = self.offload.load
        if self._images:
            load.encoded_images = self._images.num_encoded
        return load

    # What the step loop says of requests.

    def add(self, new: NewRequest) -> None:
        self._queues.add(new)

    def abort(self, request_ids: Iterable[int]) -> None:
        for request_id in request_ids:
            if self.offload:
                self.offload.before_abort(request_id)
            self._queues.abort(request_id)

    def propose(self, request_id: int, drafts: list[int]) -> None:
        """Guess the tokens after a running request's last, or after the one that a step in flight samples.

        Its next step computes them too, and yields one more token for each that it would have sampled itself.
        """
        for running in self._still_running([request_id]):
            running.drafts = drafts

    def pause(self, request_ids: Iterable[int]) -> None:
        """Discard what the oldest step in flight samples for these requests, and leave them out until `resume`."""
        late = set(request_ids)
        if not late:
            return
        # Not by id alone: a request can have been preempted and admitted again since that step was scheduled.
        for running in self._in_flight[0].running:
            if running.request.id in late and running.status is not Status.LEFT:
                self._queues.pause(running)

    def resume(self, request_ids: Iterable[int]) -> None:
        """Let paused requests run again. Call it only once the step that they were paused in is finished."""
        for running in self._still_running(request_ids):
            if running.status is Status.PAUSED:
                self._queues.resume(running)

    def end_thinking(self, request_ids: Iterable[int]) -> None:
        """Note that these requests have closed their reasoning, so that their thinking budgets need no more masks."""
        for running in self._still_running(request_ids):
            running.request.is_done_thinking = True

    def _still_running(self, request_ids: Iterable[int]) -> list[RunningRequest]:
        running = self._queues.running.by_id
        return [running[request_id] for request_id in request_ids if request_id in running]

    def set_key_seed(self, seed: bytes) -> None:
        """Call it only while there are no requests."""
        self._queues.set_key_seed(seed)
        if self._images:  # the tower has new weights too
            self._images.forget_all()

    def reset_prefix_cache(self) -> None:
        self._cache.evict_all()
        if self._images:
            self._images.forget_all()

    # Scheduling a step.

    def schedule(self) -> SchedulerOutput:
        """Return the next step. Unless it has no requests, its result must be handed to `finish`, in order."""
        queues = self._queues
        token_budget = self._step_budget()
        step = StepBuilder(
            token_budget=token_budget,
            max_chunk=self._chunk_limit.tokens(token_budget, len(queues.running) + len(queues.waiting)),
            decodes_left=ceil_div(len(queues.running), self._stages),  # so that every pipeline stage has work
        )
        self.admitted_ids = []
        if self.offload:
            step.copies = self.offload.begin_step()
        queues.begin_step()
        self._drafts.begin_step(len(queues.running) + queues.num_admissible)
        self._cache.begin_step()
        if self._images:
            self._images.begin_step()
        priority = queues.priority_after(None)
        while priority is not None and step.token_budget > 0:
            self._schedule_priority(priority, step)
            priority = queues.priority_after(priority)
        self._cache.end_step(step.operations)
        step.adapters = queues.adapter_slots.take_operations()
        output = step.build()
        if output.requests:
            self._in_flight.append(StepInFlight(output, step.running))
        return output

    def _step_budget(self) -> int:
        """Return the most tokens of this step. Pipeline stages get an even share of the tokens that are pending."""
        if self._stages == 1 or self._token_budget <= _MIN_CHUNK:
            return self._token_budget
        admissible = islice(self._queues.waiting, self._queues.num_admissible)
        pending = sum(running.num_left for running in self._queues.running)
        pending += sum(len(request.tokens) for request in admissible)
        return min(max(ceil_div(pending, self._stages), _MIN_CHUNK), self._token_budget)

    def _schedule_priority(self, priority: int, step: StepBuilder) -> None:
        """Schedule one priority: its decodes, its short prompts, its long ones, and then further waiting requests."""
        prefills = self._schedule_decodes(priority, step)
        step.prefills += prefills
        candidates = self._policy.candidates(priority, step.prefills) if self._may_admit(priority, step) else []
        if len(prefills) + len(candidates) > 1:  # short prompts overtake, with at most half of the step
            step.reserved = ceil_div(step.token_budget, 2)
            self._schedule_short(priority, prefills, candidates, step)
            self._schedule_much_shorter(priority, prefills, candidates, step)
            step.reserved = 0
        for running in prefills:
            self._continue_prefill(running, step)
        while candidates and self._may_admit(priority, step):
            self._try_candidate(self._policy.next_in_turn(candidates), candidates, step)

    def _schedule_decodes(self, priority: int, step: StepBuilder) -> list[RunningRequest]:
        """Schedule the running requests that decode, and return those that are still in their prompts.

        A prompt that lacked room in the last step is scheduled here too, so that it can preempt the newer requests.
        """
        prefills = []
        for running in self._queues.running.with_priority(priority):
            request = running.request
            if step.token_budget == 0:
                break
            if running.status is not Status.RUNNABLE:
                if running.status is Status.LOADED:
                    prefills.append(running)
                continue
            if running.length >= request.max_length:  # a step in flight samples its last token
                continue
            if running.length > self._long_rope_after and not request.long_rope:
                # Its keys must be recomputed with the long factors, once the token that crossed the limit is known.
                if running.length == len(request.tokens):
                    self._queues.preempt(running)
            elif running.computed == running.length - 1:
                if step.decodes_left > 0:
                    step.decodes_left -= 1
                    self._schedule_tokens(running, step)
            elif running.lacked_room:
                running.lacked_room = False
                step.prefills.append(running)
                self._schedule_tokens(running, step)
            else:
                prefills.append(running)
        return prefills

    def _schedule_short(
        self, priority: int, prefills: list[RunningRequest], candidates: list[Request], step: StepBuilder
    ) -> None:
        """Schedule the prompts that fit beside the reserved tokens, and take them out of the two lists."""
        share = step.available
        for running in list(prefills):
            if running.num_left <= step.available:
                prefills.remove(running)
                self._continue_prefill(running, step)
        while candidates and self._may_admit(priority, step):
            request = self._policy.next_short(candidates, share, step.available)
            if request is None:
                break
            self._try_candidate(request, candidates, step)

    def _schedule_much_shorter(
        self, priority: int, prefills: list[RunningRequest], candidates: list[Request], step: StepBuilder
    ) -> None:
        """Give the rest of the short prompts' share to one that takes several steps, but far fewer than the oldest."""
        chosen = much_shorter(prefills, candidates if self._may_admit(priority, step) else [])
        if isinstance(chosen, RunningRequest):
            prefills.remove(chosen)
            self._continue_prefill(chosen, step)
        elif chosen is not None:
            self._try_candidate(chosen, candidates, step)

    def _continue_prefill(self, running: RunningRequest, step: StepBuilder) -> None:
        if step.available <= 0 or running.status is Status.LEFT:
            return
        if running.status is Status.LOADED:
            running.status = Status.RUNNABLE
            self._tell_ranks(running, step)
        self._schedule_tokens(running, step)

    def _may_admit(self, priority: int, step: StepBuilder) -> bool:
        if priority >= self._queues.preempted_priority:  # it would be the next to go
            return False
        is_full = step.token_budget <= self._admission_floor or step.admitted_size >= _MAX_ADMITTED_SIZE
        return step.is_admitting and step.available > 0 and not is_full

    def _try_candidate(self, request: Request, candidates: list[Request], step: StepBuilder) -> None:
        """Take a request out of `candidates`, and put its first chunk into the step if it can be admitted."""
        candidates.remove(request)
        if request.prompt.adapter and not step.admits_adapters:
            return
        if self.offload and request.stored is None:
            self.offload.loader.look_up_out_of_turn(request)
        if self.offload and request.stored is None:
            # It keeps its turn, unless it waits for a lower tier.
            step.is_admitting = not self.offload.loader.is_about_to_answer(request)
            return
        if self._policy.awaits_prefix(request, step.prefills):
            return
        running = self._admit(request)
        if running is Obstacle.NO_ROOM:  # nobody behind it may take the room that comes free
            step.is_admitting = False
        if running is Obstacle.NO_ADAPTER_SLOT and is_due(request):  # or later requests could keep every slot in use
            step.admits_adapters = False
        if isinstance(running, Obstacle):
            return
        self._policy.note_admission(request)
        if self.offload:
            self.offload.loader.start(running, step.operations, step.copies)
        if running.status is Status.RUNNABLE:
            self._tell_ranks(running, step)
            self._schedule_tokens(running, step)
            if running.num_left > 1:
                step.prefills.append(running)
        if not candidates:  # a step can hold more requests than the policy looks at
            candidates += self._policy.candidates(request.priority, step.prefills)

    def _tell_ranks(self, running: RunningRequest, step: StepBuilder) -> None:
        """Have the step give a request its row on the ranks."""
        request = running.request
        self.admitted_ids.append(request.id)
        admission = Admission(
            row=running.row,
            tokens=request.tokens.tobytes(),
            prompt_len=request.prompt_len,
            sampling=request.sampling,
            long_rope=request.long_rope,
            adapter_slot=self._queues.adapter_slots.slot_of(request.prompt.adapter),
            images=[structs.replace(image, pixels=b"") for image in request.prompt.images],
        )
        step.admitted.append(admission)
        step.admitted_size += len(request.tokens) + request.sampling.size

    def _admit(self, request: Request) -> RunningRequest | Obstacle:
        """Admit a request, preempting less urgent ones for as long as it finds no row, blocks or adapter slot."""
        while True:
            outcome = self._queues.admit(request)
            victim = None
            if outcome is Obstacle.NO_ROOM:
                victim = self._policy.victim_for(request)
            elif outcome is Obstacle.NO_ADAPTER_SLOT:
                victim = self._policy.victim_for_slot(request)
            if victim is None:
                return outcome
            self._queues.preempt(victim)

    def _schedule_tokens(self, running: RunningRequest, step: StepBuilder) -> None:
        """Put a request's next tokens into the step, if there is room for them."""
        request = running.request
        start = running.computed
        end = running.length
        if end - start > 1:
            end = self._chunk_end(running, min(step.available, step.max_chunk))
        images = self._images if request.prompt.images and start < request.prompt_len else None
        if images:
            end = images.chunk_end(request.prompt.images, start, end, step)
            if end == start:
                return
        samples = end == running.length
        scheduled = ScheduledRequest(running.row, start, end - start, samples)
        has_blocks = end <= running.ready_until
        if running.drafts or self._drafts.draft_length:
            has_blocks |= self._drafts.speculate(running, scheduled, step)
        if not has_blocks:
            has_blocks = self._queues.make_room(running, end, step)
        if not has_blocks:
            return
        if images:
            images.schedule(request.prompt.images, start, end, step)
        if start < request.prompt_len - 1:
            scheduled.scores_prompt = request.scores_prompt
        if samples:
            scheduled.is_masked = request.needs_mask(start + scheduled.num_tokens)
            running.length += 1
            if self._stages > 1:
                scheduled.last_token = request.tokens[-1]
                running.status = Status.AWAITING_RESULT
        step.requests.append(scheduled)
        step.running.append(running)
        step.token_budget -= scheduled.num_tokens
        running.computed = end  # a draft counts once it is accepted
        if end >= (running.num_published + 1) * self._tokens_per_block:
            self._cache.publish(running)

    def _chunk_end(self, running: RunningRequest, max_tokens: int) -> int:
        """Return where a prefill's next chunk ends."""
        return int(min(running.length, running.computed + max_tokens, self._cache.chunk_limit(running)))

    # Taking a step's result.

    def masked_requests(self) -> list[MaskedRequest]:
        """Return the requests whose masks the oldest step in flight waits for."""
        return [
            MaskedRequest(running.request.id, scheduled.row, scheduled.drafts or [])
            for scheduled, running in self._in_flight[0].pairs()
            if scheduled.is_masked
        ]

    def finish(self, result: StepResult) -> list[Output]:
        """Take the result of the oldest step in flight, and return its requests' outputs."""
        in_flight = self._in_flight.popleft()
        outputs = self._results.process(in_flight, result)
        if self.offload:
            self.offload.saver.flush()
        if self._speculator:
            num_running = len(self._queues.running)
            self._speculator.finish(in_flight.step, num_running)
            sampled = [running for scheduled, running in in_flight.pairs() if scheduled.samples]
            self._drafts.look_up(sampled, num_running)
        return outputs
