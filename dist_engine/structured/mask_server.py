"""The state of a replica's mask process: a matcher for each running request, and the threads that advance them.

A job waits in its grammar's queue. A grammar with jobs waits in one of three lanes, by what its last masks cost.
"""

import threading
import time
from bisect import bisect
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakValueDictionary

from llguidance import LLMatcher

from dist_engine.errors import EngineFailure, InvalidRequest
from dist_engine.structured.matching import Mask, compile_grammar, consume_without_gil, masks_after_drafts, next_mask
from dist_engine.structured.vocabulary import load_tokenizer

# A step waits only for masks that are expected to cost less than this. A typical one takes 50 microseconds.
QUICK_SECONDS = 0.003
# Quick, slow and very slow masks have threads of their own, so that none waits behind a costlier kind.
_LANE_BOUNDS = (QUICK_SECONDS, 0.1)
_LANE_THREADS = (8, 2, 2)
# A lane gets another thread only once its present ones have been in a job this long. More would contend for the GIL.
_STUCK_SECONDS = 0.001
# A thread cannot be stopped, so a job that runs for longer than this ends the process.
MAX_JOB_SECONDS = 20.0
_MAX_ABANDONED_SECONDS = 0.2  # the limit once no request is left


class GrammarSource(NamedTuple):
    """A grammar that has passed its trial."""

    id: int  # requests with the same one share a compilation
    text: str
    cpu_seconds: float  # what its trial took, as a first estimate of its cost


class MaskJob(NamedTuple):
    """Asks for the mask after a request's new tokens, and for one after each draft."""

    request_id: int
    grammar: GrammarSource | None  # only in a request's first job
    tokens: list[int]
    drafts: list[int]


class MaskResult(NamedTuple):
    """The answer to a job. Every job gets one, even if its request was dropped."""

    request_id: int
    masks: list[Mask]
    error: str | None = None


class MaskOrders(NamedTuple):
    """What the step loop sends in one exchange."""

    is_first: bool  # the sender assumes no state in the process
    jobs: list[MaskJob]
    dropped: list[int]  # the ids of requests that have ended
    wait_seconds: float  # how long to wait for the quick jobs


@dataclass(eq=False)
class _Compilation:
    """A compiled grammar, and the jobs of the requests that use it.

    Their matchers are copies of this one, and share its lexer under a lock. So the jobs run one at a time.
    """

    text: str
    cost: float  # the CPU seconds that its next job is expected to take
    matcher: LLMatcher | None = None
    jobs: deque[MaskJob] = field(default_factory=deque)  # the first is running, or waits for a thread


@dataclass
class _RequestMatcher:
    compilation: _Compilation
    matcher: LLMatcher | None = None


@dataclass
class _ThreadLane:
    max_threads: int
    threads: int = 0
    queue: deque[_Compilation] = field(default_factory=deque)
    last_start: float = 0.0  # when a job or a thread last started

    @property
    def needs_thread(self) -> bool:
        if not self.queue or self.threads == self.max_threads:
            return False
        return self.threads == 0 or time.monotonic() - self.last_start > _STUCK_SECONDS


class MaskServer:
    """Lives in the mask process, and computes the masks of all of one replica's requests."""

    def __init__(self, encoded_vocabulary: bytes) -> None:
        self._tokenizer = load_tokenizer(encoded_vocabulary)
        self._threads = ThreadPoolExecutor(sum(_LANE_THREADS))
        self._has_started = False
        self._changed = threading.Condition()  # guards all that follows
        self._lanes = [_ThreadLane(threads) for threads in _LANE_THREADS]
        self._requests: dict[int, _RequestMatcher] = {}
        self._compilations: WeakValueDictionary[int, _Compilation] = WeakValueDictionary()
        self._running_since: dict[_Compilation, float] = {}
        self._awaited: set[int] = set()  # the requests with a quick job, for which this exchange waits
        self._results: list[MaskResult] = []
        self._crash: BaseException | None = None

    def exchange(self, orders: MaskOrders) -> list[MaskResult]:
        """Start the jobs, wait a little for the quick ones, and return every result that is ready."""
        if not (self._has_started or orders.is_first):
            raise EngineFailure("The process that held the matchers was replaced.")
        self._has_started = True
        with self._changed:
            self._queue_jobs(orders.jobs)
            for request_id in orders.dropped:
                self._requests.pop(request_id, None)
            deadline = time.monotonic() + orders.wait_seconds
            self._add_threads()
            while self._awaited and time.monotonic() < deadline:
                self._changed.wait(_STUCK_SECONDS)
                self._add_threads()
            self._check_threads()
            results = self._results
            self._results = []
        return _deduplicate_masks(results)

    def _queue_jobs(self, jobs: list[MaskJob]) -> None:
        compilations = [self._register(job) for job in jobs]
        self._awaited = {
            job.request_id
            for job, compilation in zip(jobs, compilations, strict=True)
            if compilation.cost < QUICK_SECONDS and not compilation.jobs
        }
        for job, compilation in zip(jobs, compilations, strict=True):
            compilation.jobs.append(job)
            if len(compilation.jobs) == 1:
                self._enqueue(compilation)

    def _register(self, job: MaskJob) -> _Compilation:
        """Record the job's request if it is new, and return its compilation."""
        if source := job.grammar:
            compilation = self._compilations.setdefault(source.id, _Compilation(source.text, source.cpu_seconds))
            self._requests[job.request_id] = _RequestMatcher(compilation)
        return self._requests[job.request_id].compilation

    def _check_threads(self) -> None:
        """Raise, and so end the process, if a thread has crashed or overrun."""
        if self._crash:
            raise self._crash
        limit = MAX_JOB_SECONDS if self._requests else _MAX_ABANDONED_SECONDS
        if any(time.monotonic() - since > limit for since in self._running_since.values()):
            raise TimeoutError

    def _enqueue(self, compilation: _Compilation) -> None:
        """Put a compilation in the lane for its cost."""
        self._lanes[bisect(_LANE_BOUNDS, compilation.cost)].queue.append(compilation)

    def _add_threads(self) -> None:
        for lane in self._lanes:
            if lane.needs_thread:
                lane.threads += 1
                lane.last_start = time.monotonic()
                self._threads.submit(self._serve_lane, lane)

    def _serve_lane(self, lane: _ThreadLane) -> None:
        """A thread's work: run jobs until the lane is empty."""
        while True:
            with self._changed:
                if not lane.queue:
                    lane.threads -= 1
                    return
                compilation = lane.queue.popleft()
                job = compilation.jobs[0]
                request = self._requests.get(job.request_id)
                lane.last_start = time.monotonic()
                self._running_since[compilation] = lane.last_start
            self._run(compilation, request, job)

    def _run(self, compilation: _Compilation, request: _RequestMatcher | None, job: MaskJob) -> None:
        """Run a job and record its result. `request` is None if it was dropped."""
        try:
            masks = self._compute(request, job) if request else []
            result = MaskResult(job.request_id, masks)
        except InvalidRequest as error:
            result = MaskResult(job.request_id, masks=[], error=str(error))
        except BaseException as error:  # a panic in Rust is no `Exception`
            self._crash = error
            return
        with self._changed:
            del self._running_since[compilation]
            compilation.jobs.popleft()
            if compilation.jobs:
                self._enqueue(compilation)
            self._results.append(result)
            self._awaited.discard(job.request_id)
            if not self._awaited:
                self._changed.notify()

    def _compute(self, request: _RequestMatcher, job: MaskJob) -> list[Mask]:
        """Advance the request's matcher by the job's tokens. Returns the next mask, and those after some drafts."""
        compilation = request.compilation
        is_quick = compilation.cost < QUICK_SECONDS
        if compilation.matcher is None:
            compilation.matcher = compile_grammar(self._tokenizer, compilation.text)
            compilation.cost = 0.0
        if request.matcher is None:
            request.matcher = compilation.matcher.deep_copy()

        started = time.thread_time()
        if is_quick:
            for token in job.tokens:  # one at a time, so that other threads get the GIL
                request.matcher.consume_token(token)
        else:
            consume_without_gil(request.matcher, job.tokens)
        masks = [next_mask(request.matcher)]
        compilation.cost = max(time.thread_time() - started, compilation.cost / 2)

        # Drafts get only what is left of a quick job's time. A draft with no mask is merely not accepted.
        if job.drafts and compilation.cost < QUICK_SECONDS:
            for mask in masks_after_drafts(request.matcher, masks[0], job.drafts):
                masks.append(mask)
                if time.thread_time() - started > QUICK_SECONDS:
                    break
        return masks


def _deduplicate_masks(results: list[MaskResult]) -> list[MaskResult]:
    """Make equal masks one object, which pickle sends once. Many are equal, such as those inside a JSON string."""
    known: dict[Mask, Mask] = {}
    for result in results:
        result.masks[:] = [known.setdefault(mask, mask) for mask in result.masks]
    return results
