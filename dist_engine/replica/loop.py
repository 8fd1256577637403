"""The step loop. Step N+1 is launched before step N's tokens are read.

Under pipeline parallelism the leader is in the last stage. It hands a step to the earlier stages as soon as that is
scheduled, and takes its own part once there is a step for every stage, or nothing more to schedule.
"""

import time
from collections import deque
from contextlib import closing
from typing import NoReturn

import torch
from msgspec import structs

from dist_engine.parallel.groups import Group
from dist_engine.protocol import (
    Abort,
    Accepted,
    Output,
    Ping,
    Pong,
    ResetPrefixCache,
    Scheduled,
    Stepped,
    Submit,
    Vocabulary,
    Wake,
)
from dist_engine.replica.link import Link
from dist_engine.scheduler.scheduler import Scheduler
from dist_engine.step import Masks, SchedulerOutput, StepSize
from dist_engine.structured.manager import StructuredOutputManager
from dist_engine.structured.mask_client import POLL_SECONDS
from dist_engine.worker.model_runner import PendingStep
from dist_engine.worker.worker import Worker

# How long a leader reads messages before the running requests get their next step.
_READ_SECONDS = 0.01


def follow(link: Link, worker: Worker, samples: bool) -> NoReturn:
    while True:
        step = link.from_leader(SchedulerOutput)
        hidden = worker.forward(step)
        if samples:
            worker.sample(step, hidden, link.from_leader(Masks) if step.masked else None)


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
    ) -> None:
        self._link = link
        self._scheduler = scheduler
        self._worker = worker
        self._peers = peers
        self._grammars = grammars
        self._stages = stages
        self._upstream: deque[SchedulerOutput] = deque()  # the steps that this stage is still to run
        self._in_flight: PendingStep | None = None
        self._wave = 0
        self._in_wave = False

    def run(self) -> NoReturn:
        stepped = False
        with closing(self._grammars):
            while True:
                self._read_messages(0 if stepped or self._upstream else self._patience())
                self._collect_grammars()
                step = self._scheduler.schedule()
                if step.admitted:
                    self._link.send(Scheduled(self._scheduler.admitted_ids))
                if self._peers.size > 1:
                    sizes = self._exchange_sizes(step)
                    step = structs.replace(step, across_dp=sizes)
                    stepped = any(size.num_tokens for size in sizes)
                else:
                    stepped = bool(step.requests)
                if stepped:
                    self._link.to_earlier_stages(step)
                    self._upstream.append(step)
                if len(self._upstream) >= (self._stages if stepped else 1):
                    self._step(self._upstream.popleft())
                elif not stepped:
                    self._finish()

    def _step(self, step: SchedulerOutput) -> None:
        self._link.to_own_stage(step)
        hidden = self._worker.forward(step)
        masks = None
        if step.masked:  # a mask depends on the last step's token, so only the forward pass overlaps with it
            self._finish()
            masks, late, failures = self._grammars.masks(self._scheduler.masked_requests())
            self._link.to_own_stage(masks)
            self._scheduler.pause(late)  # every rank samples these unmasked, and samples again once they resume
            self._end(failures)
        launched = self._worker.sample(step, hidden, masks)
        self._finish()
        self._in_flight = launched if step.requests else None
        # Its requests sit out until their result is in. A drafter's passes keep the device busy meanwhile.
        if step.verifying or step.drafting or self._stages > 1:
            self._finish()

    def _finish(self) -> None:
        if self._in_flight:
            outputs = self._scheduler.finish(self._in_flight.wait())
            self._in_flight = None
            self._link.send(Stepped(outputs, self._scheduler.load))
            self._scheduler.end_thinking(self._grammars.advance(outputs))
        self._scheduler.resume(self._grammars.take_resumable())  # the steps that they paused in are finished

    def _collect_grammars(self) -> None:
        if self._grammars.is_working:
            ready, failures = self._grammars.collect()
            for request in ready:
                self._scheduler.add(request)
            self._end(failures)

    def _end(self, failures: list[Output]) -> None:
        if failures:
            self._abort([failure.request_id for failure in failures])
            self._link.send(Stepped(failures, self._scheduler.load))

    def _abort(self, request_ids: list[int]) -> None:
        self._scheduler.abort(request_ids)
        self._grammars.drop(request_ids)

    def _patience(self) -> float | None:
        """How long to wait for a message, after a turn with no step."""
        if self._grammars.is_working:
            return POLL_SECONDS
        return 0 if self._in_wave or self._scheduler.has_requests else None

    def _read_messages(self, timeout: float | None) -> None:
        if not self._link.has_message(timeout):
            return
        until = time.monotonic() + _READ_SECONDS
        while time.monotonic() < until and self._link.has_message(0):
            match self._link.receive():
                case Submit(requests):
                    for request in requests:
                        if self._grammars.add(request):
                            self._scheduler.add(request)
                    self._link.send(Accepted([request.request_id for request in requests]))
                case Abort(request_ids):
                    self._abort(request_ids)
                case Ping():
                    self._link.send(Pong(self._scheduler.load))
                case ResetPrefixCache():
                    self._scheduler.reset_prefix_cache()
                case Vocabulary() as vocabulary:
                    self._grammars.learn(vocabulary)
                case Wake(wave):
                    self._in_wave |= wave == self._wave  # an earlier wave's call can arrive after its end

    def _exchange_sizes(self, step: SchedulerOutput) -> list[StepSize]:
        """Return the size of each peer's step, this one's included. Between waves there are none."""
        is_busy = self._scheduler.has_requests or bool(self._upstream)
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
