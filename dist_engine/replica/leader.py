"""The step loop, run by a replica's first rank. Step N+1 is launched before step N's tokens are read."""

from typing import NoReturn

import torch

from dist_engine.executors.channels import Link
from dist_engine.parallel.groups import Group
from dist_engine.protocol import Abort, StepPlan, Stepped, Submit, Wake
from dist_engine.scheduler.scheduler import Scheduler
from dist_engine.worker.sampler import PendingResult
from dist_engine.worker.worker import Worker


class Leader:
    """`peers` are the leaders that this one steps with, where replicas share experts.

    Those run in numbered waves. A wave starts when any of them gets work, and ends only when they all
    agree that none has any. In between they wait on their sockets, never inside a collective.
    """

    def __init__(self, link: Link, scheduler: Scheduler, worker: Worker, peers: Group) -> None:
        self._link, self._scheduler, self._worker, self._peers = link, scheduler, worker, peers
        self._wave, self._in_wave = 0, False

    def run(self) -> NoReturn:
        in_flight: PendingResult | None = None
        while True:
            self._read_messages(wait=not (in_flight or self._in_wave or self._scheduler.has_requests))
            plan = self._scheduler.schedule()
            launched = None
            if self._agree(plan) if self._peers.size > 1 else plan.rows:
                self._link.send_plan(plan)
                launched = self._worker.launch(plan)
            if in_flight:
                outputs = self._scheduler.finish(in_flight.wait())
                self._link.send(Stepped(outputs, self._scheduler.load))
            in_flight = launched if plan.rows else None

    def _read_messages(self, wait: bool) -> None:
        while wait or self._link.has_message():
            wait = False
            match self._link.receive():
                case Submit(requests):
                    for request in requests:
                        self._scheduler.add(request)
                case Abort(request_ids):
                    self._scheduler.abort(request_ids)
                    self._link.send(Stepped([], self._scheduler.load))
                case Wake(wave):
                    self._in_wave |= wave == self._wave  # an earlier wave's call can arrive after its end

    def _agree(self, plan: StepPlan) -> bool:
        """Exchange token counts with the peers. Returns whether all of them now run a step."""
        busy, tokens = self._scheduler.has_requests, sum(plan.counts)
        if not self._in_wave:
            if not busy:
                return False
            self._link.send(Wake(self._wave))
            self._in_wave = True
        counts, decodes, busies = self._peers.all_gather(
            torch.tensor([tokens, tokens == len(plan.rows), busy])
        ).T.tolist()
        plan.tokens_across_dp, plan.decode_across_dp = counts, all(decodes)
        if not any(busies):
            self._wave, self._in_wave = self._wave + 1, False
        return any(counts)
