"""The step loop. Step N+1 is launched before step N's tokens are read.

Under pipeline parallelism the leader is in the last stage. It hands a step to the earlier stages as soon as that is
scheduled, and takes its own part once there is a step for every stage, or nothing more to schedule.
"""

import time
from collections import Counter, deque
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import NoReturn

import torch
from msgspec import structs

from dist_engine.kv_events.source import EventSource
from dist_engine.parallel.groups import Group
from dist_engine.pixel_cache import PixelCache
from dist_engine.protocol import (
    Abort,
    Accepted,
    CacheEvents,
    Call,
    Done,
    Drain,
    DropAdapter,
    FlushStore,
    KeepAdapter,
    Load,
    Output,
    Ping,
    Pong,
    RankReply,
    ResetPrefixCache,
    Scheduled,
    Stepped,
    Submit,
    Vocabulary,
    Wake,
)
from dist_engine.replica.link import Link
from dist_engine.replica.weight_calls import WeightCalls
from dist_engine.scheduler.offload import Offload
from dist_engine.scheduler.scheduler import Scheduler
from dist_engine.step import Masks, SchedulerOutput, StepSize
from dist_engine.structured.manager import StructuredOutputManager
from dist_engine.structured.mask_client import POLL_SECONDS
from dist_engine.weight_commands import WeightCommand
from dist_engine.worker.model_runner import PendingStep
from dist_engine.worker.worker import Worker

# How long a leader reads messages before the running requests get their next step.
_READ_SECONDS = 0.01


def _run_call(call: Call, rank: int, weight_calls: WeightCalls) -> Done:
    """Do a rank's part of a call, once the steps before it have run."""
    if isinstance(call.command, WeightCommand):
        return Done(call.call_id, {rank: weight_calls.run(call.command)})
    return Done(call.call_id)


def follow(link: Link, worker: Worker, weight_calls: WeightCalls, samples: bool) -> NoReturn:
    """Run the leader's steps, on any other rank of its replica."""
    while True:
        step = link.from_leader(SchedulerOutput)
        if not step.computes:
            worker.apply(step)
            if step.call:
                link.acknowledge(_run_call(step.call, link.rank, weight_calls))
            continue
        hidden = worker.forward(step)
        if samples:
            masks = link.from_leader(Masks) if step.masked else None
            worker.sample(step, hidden, masks)


class EngineCore:
    """A replica's first rank. `peers` are the leaders that it steps with, under expert parallelism.

    Those run in numbered waves. A wave starts when any of them gets work, and ends only when they all
    agree that none has any. In between they wait on their sockets, never inside a collective.
    """

    def __init__(
        self,
        link: Link,
        scheduler: Scheduler,
        worker: Worker,
        peers: Group,
        grammars: StructuredOutputManager,
        stages: int,
        events: EventSource | None,
        weight_calls: WeightCalls,
    ) -> None:
        self._link = link
        self._scheduler = scheduler
        self._offload = scheduler.offload
        self._worker = worker
        self._peers = peers
        self._grammars = grammars
        self._stages = stages
        self._events = events
        self._weight_calls = weight_calls
        self._queued_steps: deque[SchedulerOutput] = deque()  # handed to the earlier stages, and still to run here
        self._in_flight: PendingStep | None = None
        self._pixels = PixelCache()
        self._missing_acks: Counter[int] = Counter()  # by call: who has yet to run it, of the ranks and the store
        self._replies: dict[int, dict[int, RankReply]] = {}  # by call, and then by rank
        self._when_idle: list[Callable[[], None]] = []
        self._wave = 0
        self._in_wave = False

    def run(self) -> NoReturn:
        is_stepping = False
        with closing(self._grammars):
            while True:
                self._send_events()
                self._read_messages(0 if is_stepping or self._queued_steps else self._idle_timeout())
                self._collect_grammars()
                if self._offload:
                    self._poll_store(self._offload, is_idle=not (is_stepping or self._queued_steps or self._in_wave))
                step = self._schedule()
                is_stepping = step.computes
                if not step.is_empty:
                    self._enqueue(step)
                self._apply_steps_without_tokens()
                # Peers must run a step in the same turn, so only the steps that they all have can count.
                num_computing = sum(queued.computes for queued in self._queued_steps)
                if num_computing >= (self._stages if is_stepping else 1):
                    self._launch(self._queued_steps.popleft())
                elif not is_stepping:
                    self._finish()
                if self._missing_acks:
                    self._collect_acks()

    # Steps.

    def _schedule(self) -> SchedulerOutput:
        step = self._scheduler.schedule()
        if step.admitted:
            self._link.send(Scheduled(self._scheduler.admitted_ids))
        if self._peers.size > 1:
            step = structs.replace(step, across_dp=self._exchange_sizes(step))
        return step

    def _enqueue(self, step: SchedulerOutput) -> None:
        self._link.to_earlier_stages(step)
        self._queued_steps.append(step)

    def _apply_steps_without_tokens(self) -> None:
        """Take such steps from the front of the queue. They have no result to wait for."""
        while self._queued_steps and not self._queued_steps[0].computes:
            step = self._queued_steps.popleft()
            self._link.to_own_stage(step)
            self._worker.apply(step)
            if step.call:
                self._on_done(_run_call(step.call, self._link.rank, self._weight_calls))

    def _launch(self, step: SchedulerOutput) -> None:
        """Launch a step in this stage, and then take the result of the one before."""
        self._link.to_own_stage(step)
        hidden = self._worker.forward(step)
        masks = None
        if step.masked:  # a mask depends on the last step's token, so only the forward pass overlaps with it
            self._finish()
            masks, late, failures = self._grammars.masks(self._scheduler.masked_requests())
            self._link.to_own_stage(masks)
            self._scheduler.pause(late)  # every rank samples these unmasked, and samples again once they resume
            self._fail(failures)
        launched = self._worker.sample(step, hidden, masks)
        self._finish()
        self._in_flight = launched if step.requests else None
        # Its requests sit out until their result is in. A drafter's passes keep the device busy meanwhile.
        if step.verifying or step.drafting or self._stages > 1:
            self._finish()

    def _finish(self) -> None:
        """Wait for the step in flight, if there is one, and send its outputs."""
        if self._in_flight:
            outputs = self._scheduler.finish(self._in_flight.wait())
            self._in_flight = None
            self._send_events()
            self._link.send(Stepped(outputs, self._load()))
            self._scheduler.end_thinking(self._grammars.advance(outputs))
        self._scheduler.resume(self._grammars.take_resumable())  # the steps that they paused in are finished

    def _load(self) -> Load:
        load = self._scheduler.load
        if self._worker.balancer:
            load.experts = self._worker.balancer.balance
        return load

    def _send_events(self) -> None:
        encoded = self._events.take() if self._events else None
        if encoded:
            self._link.send(CacheEvents(encoded))

    def _exchange_sizes(self, step: SchedulerOutput) -> list[StepSize]:
        """Return the size of each peer's step, this one's included. Between waves there are none."""
        is_busy = self._scheduler.has_requests or any(queued.computes for queued in self._queued_steps)
        if not self._in_wave:
            if not is_busy:
                return []
            self._link.send(Wake(self._wave))
            self._in_wave = True
        gathered = self._peers.all_gather(torch.tensor([is_busy, *structs.astuple(step.size)])).tolist()
        if not any(is_peer_busy for is_peer_busy, *_ in gathered):
            self._wave += 1
            self._in_wave = False
        return [
            StepSize(num_tokens, bool(only_decodes), num_drafting, draft_length)
            for _, num_tokens, only_decodes, num_drafting, draft_length in gathered
        ]

    # Requests.

    def _collect_grammars(self) -> None:
        """Queue the requests whose grammars have been compiled."""
        if self._grammars.is_working:
            ready, failures = self._grammars.collect()
            for request in ready:
                self._scheduler.add(request)
            self._fail(failures)

    def _poll_store(self, offload: Offload, is_idle: bool) -> None:
        """Take the store's news. With nothing to compute, wait for it a little."""
        offload.poll(POLL_SECONDS if is_idle and offload.store.is_waiting else 0)
        outputs = offload.take_outputs()
        if outputs:
            self._link.send(Stepped(outputs, self._load()))

    def _fail(self, failures: list[Output]) -> None:
        if failures:
            self._abort([failure.request_id for failure in failures])
            self._link.send(Stepped(failures, self._load()))

    def _abort(self, request_ids: list[int]) -> None:
        self._scheduler.abort(request_ids)
        self._grammars.drop(request_ids)

    # Calls.

    def _start_call(self, call: Call) -> None:
        """Do the scheduler's part at once, and the ranks' part in a step of its own, after those already scheduled."""
        self._missing_acks[call.call_id] = 1 + self._link.num_followers
        self._replies[call.call_id] = {}
        match call.command:
            case ResetPrefixCache():
                self._scheduler.reset_prefix_cache()
                if self._events:
                    self._events.on_reset()
                    self._send_events()
                if self._offload:
                    self._offload.clear(self._expect_ack(call))
            case FlushStore():
                assert self._offload
                self._offload.flush(self._expect_ack(call))
            case Drain():
                self._when_idle.append(self._expect_ack(call))
        self._enqueue(SchedulerOutput(call=call))

    def _expect_ack(self, call: Call) -> Callable[[], None]:
        """Have a call wait for one more acknowledgement, and return the function that gives it."""
        self._missing_acks[call.call_id] += 1
        return partial(self._count_ack, call.call_id)

    def _collect_acks(self) -> None:
        for done in self._link.acknowledgements():
            self._on_done(done)
        is_busy = self._scheduler.has_requests or self._queued_steps or self._in_flight or self._in_wave
        while self._when_idle and not is_busy:
            self._when_idle.pop()()

    def _on_done(self, done: Done) -> None:
        self._replies[done.call_id] |= done.replies
        self._count_ack(done.call_id)

    def _count_ack(self, call_id: int) -> None:
        self._missing_acks[call_id] -= 1
        if self._missing_acks[call_id] == 0:
            del self._missing_acks[call_id]
            self._link.send(Done(call_id, self._replies.pop(call_id)))

    # The coordinator's messages.

    def _idle_timeout(self) -> float | None:
        """Return how long to wait for a message after a turn with no step. None is for ever."""
        if self._offload and self._offload.store.is_waiting:  # `_poll_store` waits instead
            return 0
        if self._grammars.is_working:
            return POLL_SECONDS
        if self._in_wave or self._scheduler.has_requests:
            return 0
        return POLL_SECONDS if self._missing_acks else None

    def _read_messages(self, timeout: float | None) -> None:
        if not self._link.has_message(timeout):
            return
        deadline = time.monotonic() + _READ_SECONDS
        while time.monotonic() < deadline and self._link.has_message(0):
            match self._link.receive():
                case Submit(requests):
                    for request in requests:
                        self._pixels.restore(request)
                        is_ready = self._grammars.add(request)
                        if is_ready:
                            self._scheduler.add(request)
                    self._link.send(Accepted([request.request_id for request in requests]))
                case Abort(request_ids):
                    self._abort(request_ids)
                case Ping():
                    self._link.send(Pong(self._load()))
                case Call() as call:
                    self._start_call(call)
                case KeepAdapter() | DropAdapter() as operation:
                    self._enqueue(SchedulerOutput(adapters=[operation]))
                case Vocabulary() as vocabulary:
                    self._grammars.learn(vocabulary)
                case Wake(wave) if wave == self._wave:  # an earlier wave's message can arrive after its end
                    self._in_wave = True
