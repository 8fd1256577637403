"""The step loop's side of the mask process. No call waits beyond a short deadline, whatever that process does."""

import time
from collections import deque
from concurrent.futures import Future, wait
from functools import partial

from dist_engine.process_pool import ProcessPool
from dist_engine.structured.mask_server import MAX_JOB_SECONDS, MaskJob, MaskOrders, MaskResult, MaskServer

# How long a step waits for its quick masks: a fixed time, and a little more for each job.
WAIT_SECONDS = 0.01
_WAIT_SECONDS_PER_JOB = 0.0001
_ROUND_TRIP_SECONDS = 0.015
POLL_SECONDS = 0.002
MEMORY_BYTES = 2 << 30


class MaskClient:
    """Sends jobs to a `MaskServer`. An exchange is one call of `MaskServer.exchange`, which returns what is ready."""

    def __init__(self, encoded_vocabulary: bytes) -> None:
        self._pool = ProcessPool(
            "Computing the grammar's masks",
            max_processes=1,
            memory_bytes=MEMORY_BYTES,
            setup=partial(MaskServer, encoded_vocabulary),
            niceness=0,  # steps wait for it
        )
        self._sent_at = 0.0
        self._reset()

    def _reset(self) -> None:
        """Forget the process's state. The next exchange starts afresh."""
        self._has_started = False
        self._exchanges: deque[Future[list[MaskResult]]] = deque()
        self._unanswered_jobs = 0
        self._dropped: list[int] = []

    @property
    def is_working(self) -> bool:
        """Whether `poll` and `receive` have anything to do."""
        return bool(self._exchanges or self._unanswered_jobs or self._dropped)

    def warm_up(self) -> None:
        """Start the process, unless it runs."""
        if not self._has_started:
            self._send([], wait_seconds=0)

    def compute(self, jobs: list[MaskJob]) -> None:
        """Start some jobs, and wait until the quick ones are done or the deadline has passed."""
        wait_seconds = WAIT_SECONDS + _WAIT_SECONDS_PER_JOB * len(jobs)
        exchange = self._send(jobs, wait_seconds)
        wait([exchange], wait_seconds + _ROUND_TRIP_SECONDS)

    def drop(self, request_id: int) -> None:
        """Free a request's matcher, with the next exchange."""
        self._dropped.append(request_id)

    def poll(self) -> None:
        """Ask for late results, without waiting."""
        if self.is_working and not self._exchanges and time.monotonic() - self._sent_at >= POLL_SECONDS:
            self._send([], wait_seconds=0)

    def receive(self) -> list[MaskResult]:
        """The results that have arrived. Raises `EngineError` if the process was lost, and all its work with it."""
        results = []
        while self._exchanges and self._exchanges[0].done():
            exchange = self._exchanges.popleft()
            if error := exchange.exception():
                self._reset()
                raise error
            results += exchange.result()
        self._unanswered_jobs -= len(results)
        return results

    def _send(self, jobs: list[MaskJob], wait_seconds: float) -> Future[list[MaskResult]]:
        orders = MaskOrders(is_first=not self._has_started, jobs=jobs, dropped=self._dropped, wait_seconds=wait_seconds)
        exchange = self._pool.submit(MaskServer.exchange, orders, cpu_seconds=MAX_JOB_SECONDS)
        self._exchanges.append(exchange)
        self._has_started = True
        self._unanswered_jobs += len(jobs)
        self._dropped = []
        self._sent_at = time.monotonic()
        return exchange

    def close(self) -> None:
        self._pool.close()
