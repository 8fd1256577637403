"""The state of each request's grammar, and the masks that follow from it.

A cheap mask is computed in the step. Compiling, and any mask that would hold the step up, goes to other threads,
and only the request that needs the result waits for it.
"""

import time
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate

import numpy as np
from llguidance import LLExecutor, LLMatcher

from dist_engine.errors import EngineError, InvalidRequest
from dist_engine.parallel.layout import ceil_div
from dist_engine.protocol import Masks, NewRequest, Output, Vocabulary
from dist_engine.replica.compiler import Compiler
from dist_engine.scheduler.request import MaskedRequest

_THREADS = 32
_NO_TOKEN = 2**32 - 1
# A typical mask takes a tenth of `_CHEAP_SECONDS`. Beyond that, a step's masks together get `_SPARE_SECONDS`.
_CHEAP_SECONDS = 0.0005
_SPARE_SECONDS = 0.003
# A mask's cost is guessed from the last ones. A step that has overrun by this much trusts no further guess.
_OVERRUN_SECONDS = 0.03


@dataclass(eq=False)
class _Grammar:
    """One compilation, for the requests that waited for it together.

    Their matchers are copies, which share a lexer under a lock. So while a `job` runs, no other thread uses any.
    """

    text: str
    matcher: LLMatcher | None = None
    users: int = 0
    queue: deque["_Constraint"] = field(default_factory=deque)
    job: Future[None] | None = None


class _Constraint:
    """One request's place in its grammar."""

    def __init__(self, request: NewRequest, grammar: _Grammar, words: int) -> None:
        self.request, self.grammar, self._words = request, grammar, words
        self.matcher: LLMatcher | None = None
        self.new_tokens = deque(request.output)  # that the matcher has yet to consume
        self.mask: np.ndarray | None = None  # for the next token
        self.failure: Output | None = None
        self.cost = 0.0  # of a mask, in seconds beyond a cheap one
        self.is_scheduled = self.is_queued = self.is_dropped = False

    @cached_property
    def _stop_mask(self) -> np.ndarray:
        bits = np.zeros(self._words * 32, dtype=bool)
        bits[list(self.request.sampling.stop_ids)] = True
        return np.packbits(bits, bitorder="little").view(np.uint32)

    def catch_up(self) -> None:
        """Consume the new tokens without holding the GIL, which llguidance lets go only for two matchers or more."""
        compiled = self.grammar.matcher
        assert compiled is not None
        self.matcher = self.matcher or compiled.deep_copy()
        if self.new_tokens:
            executor, second = LLExecutor(1), compiled.deep_copy()
            while self.new_tokens and not self.is_dropped:
                executor.consume_token_par([(self.matcher, self.new_tokens.popleft()), (second, _NO_TOKEN)])

    def compute_mask(self) -> float:
        """Returns this mask's cost."""
        matcher, started = self.matcher, time.thread_time()
        assert matcher is not None
        while self.new_tokens and not self.is_dropped:
            matcher.consume_token(self.new_tokens.popleft())
        self.mask = self._mask_of(matcher)
        if matcher.is_error():
            self.fail(f"The structured output cannot be continued: {matcher.get_error().splitlines()[0]:.300}")
        return self._charge(started)

    def masks_after(self, drafts: list[int]) -> Iterator[tuple[np.ndarray, float]]:
        """The mask after each draft and its cost, as far as the drafts are legal."""
        assert self.matcher is not None and self.mask is not None
        started = time.thread_time()
        matcher, mask = self.matcher.deep_copy(), self.mask
        for draft in drafts:
            if draft in self.request.sampling.stop_ids or not mask[draft // 32] >> draft % 32 & 1:
                return
            matcher.consume_token(draft)
            mask = self._mask_of(matcher)
            if matcher.is_error():  # which the request meets itself, if it does go this way
                return
            yield mask, self._charge(started)
            started = time.thread_time()

    def _mask_of(self, matcher: LLMatcher) -> np.ndarray:
        mask = np.frombuffer(matcher.compute_bitmask(), dtype=np.uint32)[: self._words]
        return mask | self._stop_mask if matcher.is_accepting() else mask

    def _charge(self, started: float) -> float:
        cost = max(time.thread_time() - started - _CHEAP_SECONDS, 0)
        self.cost = max(cost, self.cost / 2 - _CHEAP_SECONDS)
        return cost

    def fail(self, message: str, invalid: bool = True) -> None:
        self.failure = Output(self.request.request_id, [], "error", error=message, invalid=invalid)


class Grammars:
    """All but `_work` runs on the step loop's thread."""

    def __init__(self, vocab_size: int) -> None:
        self._words, self._pool = ceil_div(vocab_size, 32), ThreadPoolExecutor(_THREADS, "grammar")
        self._compiler: Compiler | None = None
        self._constraints: dict[int, _Constraint] = {}
        self._compiling: dict[str, _Grammar] = {}
        self._busy: set[_Grammar] = set()
        self._done: deque[_Constraint] = deque()
        self._resumable: list[int] = []

    def learn(self, vocabulary: Vocabulary) -> None:
        self._compiler = Compiler(vocabulary)

    def close(self) -> None:
        self.drop(list(self._constraints))
        self._pool.shutdown(wait=False, cancel_futures=True)
        if self._compiler:
            self._compiler.close()

    @property
    def is_working(self) -> bool:
        """Whether `collect` will have something later."""
        return bool(self._busy or self._done)

    def add(self, request: NewRequest) -> None:
        """`collect` hands the request back once it has its first mask."""
        text = request.sampling.grammar or ""
        grammar = self._compiling.get(text)
        if grammar is None or grammar.matcher is not None:
            grammar = self._compiling[text] = _Grammar(text)
        grammar.users += 1
        constraint = self._constraints[request.request_id] = _Constraint(request, grammar, self._words)
        self._enqueue(constraint)

    def drop(self, request_ids: Iterable[int]) -> None:
        for request_id in request_ids:
            if constraint := self._constraints.pop(request_id, None):
                constraint.is_dropped, grammar = True, constraint.grammar
                grammar.users -= 1
                if not grammar.users:
                    self._stop_sharing(grammar)

    def advance(self, outputs: list[Output]) -> None:
        for output in outputs if self._constraints else ():
            if output.finish_reason:
                self.drop([output.request_id])
            elif constraint := self._constraints.get(output.request_id):
                constraint.new_tokens += output.tokens
                constraint.mask = None

    def masks(self, requests: list[MaskedRequest]) -> tuple[Masks, list[int], list[Output]]:
        """The masks, the requests that must pause for theirs, and an ending for each whose grammar has failed."""
        firsts = list(accumulate((1 + len(request.drafts) for request in requests), initial=0))
        words = np.full((firsts[-1], self._words), 0xFFFFFFFF, dtype=np.uint32)
        late, failures, spare, verifying = [], [], _SPARE_SECONDS, []
        for first, request in zip(firsts, requests, strict=False):
            if (constraint := self._constraints.get(request.id)) is None:  # it ended with the last step
                continue
            if not constraint.is_queued and constraint.mask is None:
                if constraint.grammar in self._busy or constraint.cost > max(spare, 0) or spare < -_OVERRUN_SECONDS:
                    self._enqueue(constraint)
                else:
                    spare -= constraint.compute_mask()
            if constraint.is_queued:
                late.append(request.id)
            elif constraint.failure:
                failures.append(constraint.failure)
            else:
                assert constraint.mask is not None
                words[first] = constraint.mask
                verifying += [(first, request, constraint)] if request.drafts else []
        # Drafts get the time that is left. One with no mask is not accepted, so no request waits for these.
        usable = {request.place: 0 for request in requests if request.drafts}
        for first, request, constraint in verifying:
            if spare > 0 and not constraint.cost and constraint.grammar not in self._busy:
                for mask, cost in constraint.masks_after(request.drafts):
                    usable[request.place] += 1
                    words[first + usable[request.place]], spare = mask, spare - cost
                    if spare <= 0:
                        break
        self._start_jobs()
        return Masks(words.tobytes(), usable), late, failures

    def collect(self) -> tuple[list[NewRequest], list[Output]]:
        """From the other threads: the requests that can now be scheduled, and the endings of those that failed."""
        ready, failures = [], []
        self._start_jobs()
        while self._done:
            constraint = self._done.popleft()
            constraint.is_queued = False
            if constraint.is_dropped:
                continue
            if constraint.failure:
                failures.append(constraint.failure)
            elif constraint.is_scheduled:
                self._resumable.append(constraint.request.request_id)
            else:
                constraint.is_scheduled = True
                ready.append(constraint.request)
        return ready, failures

    def take_resumable(self) -> list[int]:
        """The paused requests whose masks `collect` has found."""
        resumable, self._resumable = self._resumable, []
        return resumable

    def _enqueue(self, constraint: _Constraint) -> None:
        constraint.is_queued = True
        constraint.grammar.queue.append(constraint)
        self._busy.add(constraint.grammar)

    def _stop_sharing(self, grammar: _Grammar) -> None:
        if self._compiling.get(grammar.text) is grammar:
            del self._compiling[grammar.text]

    def _start_jobs(self) -> None:
        for grammar in [each for each in self._busy if each.job is None or each.job.done()]:
            if grammar.job:
                grammar.job.result()
                self._stop_sharing(grammar)
            grammar.job = self._pool.submit(self._work, grammar) if grammar.queue else None
            if grammar.job is None:
                self._busy.remove(grammar)

    def _work(self, grammar: _Grammar) -> None:
        assert self._compiler is not None
        error: Exception | None = None
        if grammar.matcher is None and grammar.users:
            try:
                grammar.matcher = self._compiler.compile(grammar.text, lambda: grammar.users > 0)
            except (EngineError, CancelledError) as raised:
                error = raised
        while grammar.queue:
            constraint = grammar.queue.popleft()
            if error:
                constraint.fail(str(error), invalid=isinstance(error, InvalidRequest))
            elif not constraint.is_dropped:
                constraint.catch_up()
                constraint.compute_mask()
            self._done.append(constraint)
