"""The masks of requests that have a grammar or a thinking budget. All of this runs on the step loop's thread.

A grammar is first tried in a helper process, under limits. Its request is then scheduled, and its later masks come
from the replica's mask process. A request whose mask is late is paused, and only that request waits.
"""

import itertools
from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from msgspec import msgpack

from dist_engine.errors import InvalidRequest
from dist_engine.process_pool import TwoLanePool
from dist_engine.protocol import NewRequest, Output, Vocabulary
from dist_engine.scheduler.request import MaskedRequest
from dist_engine.step import Masks
from dist_engine.structured.legal_tokens import LegalTokens, all_tokens
from dist_engine.structured.mask_client import MaskClient
from dist_engine.structured.mask_server import GrammarSource, MaskJob, MaskResult
from dist_engine.structured.matching import Mask, TrialResult, run_trial
from dist_engine.structured.thinking import ThinkingTracker
from dist_engine.structured.vocabulary import load_tokenizer

MAX_COMPILE_SECONDS = 10.0  # of CPU time
_NO_LEGAL_TOKEN = "No token is legal here: the grammar allows none {}."


@dataclass(eq=False)
class _Constraint:
    """One request's place in its grammar and its reasoning."""

    request: NewRequest
    legal: LegalTokens
    thinking: ThinkingTracker | None
    output: list[int]
    source: GrammarSource | None = None  # once its grammar has passed a trial
    masks: list[Mask] = field(default_factory=list)  # for the next token, and after some of `drafts`
    drafts: list[int] = field(default_factory=list)
    trial: "_PendingTrial | None" = None
    has_job: bool = False
    tokens_sent: int | None = None  # to the mask process, or None if that does not know the request
    has_lost_a_job: bool = False  # since its last result

    @property
    def id(self) -> int:
        return self.request.request_id

    @property
    def lacks_mask(self) -> bool:
        return self.source is not None and not self.masks


@dataclass(eq=False)
class _PendingTrial:
    """Shared by the requests that wait for the same grammar's mask after the same tokens."""

    key: tuple[str, tuple[int, ...]]
    future: Future[TrialResult]
    constraints: dict[int, _Constraint] = field(default_factory=dict)


class StructuredOutputManager:
    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._constraints: dict[int, _Constraint] = {}
        self._trials: dict[tuple[str, tuple[int, ...]], _PendingTrial] = {}
        self._source_ids = itertools.count()
        self._helpers_exist = False
        # Until they are handed to the step loop.
        self._ended_trials: list[_PendingTrial] = []  # appended to by the pool's threads
        self._resumable: list[int] = []
        self._failures: list[Output] = []

    def learn(self, vocabulary: Vocabulary) -> None:
        """Call before any request. The processes start with the first grammar."""
        encoded = msgpack.encode(vocabulary)
        self._spellings = vocabulary.tokens
        self._trial_pool = TwoLanePool("Compiling the schema, pattern or grammar", partial(load_tokenizer, encoded))
        self._mask_client = MaskClient(encoded)
        self._helpers_exist = True

    def close(self) -> None:
        if self._helpers_exist:
            self._trial_pool.close()
            self._mask_client.close()

    @property
    def is_working(self) -> bool:
        """Whether `collect` has more to do."""
        return self._helpers_exist and bool(self._trials or self._mask_client.is_working)

    # A request's life.

    def add(self, request: NewRequest) -> bool:
        """Returns whether the request can be scheduled now. If not, `collect` hands it back once it has a mask."""
        sampling = request.sampling
        if not (sampling.grammar or sampling.thinking):
            return True
        thinking = None
        if sampling.thinking:
            thinking = ThinkingTracker(sampling.thinking, self._spellings)
            thinking.feed(request.output)
        constraint = _Constraint(request, LegalTokens(sampling, self._vocab_size), thinking, list(request.output))
        self._constraints[constraint.id] = constraint
        if not sampling.grammar:
            return True
        self._start_trial(constraint)
        self._mask_client.warm_up()
        return False

    def advance(self, outputs: list[Output]) -> list[int]:
        """Take a step's tokens. Returns the requests whose reasoning is now over."""
        done_thinking = []
        for output in outputs:
            constraint = self._constraints.get(output.request_id)
            if constraint is None:
                continue
            if output.finish_reason:
                self.drop([constraint.id])
                continue
            constraint.output += output.tokens
            constraint.masks = []
            if constraint.thinking:
                constraint.thinking.feed(output.tokens)
                if constraint.thinking.is_over:
                    constraint.thinking = None
                    done_thinking.append(constraint.id)
        return done_thinking

    def drop(self, request_ids: Iterable[int]) -> None:
        for request_id in request_ids:
            constraint = self._constraints.pop(request_id, None)
            if constraint is None:
                continue
            if constraint.tokens_sent is not None:
                self._mask_client.drop(request_id)
            if trial := constraint.trial:
                del trial.constraints[request_id]
                if not trial.constraints:
                    del self._trials[trial.key]
                    trial.future.cancel()

    def _fail(self, constraint: _Constraint, message: str, invalid: bool) -> None:
        self._failures.append(Output(constraint.id, [], "error", error=message, invalid=invalid))
        self.drop([constraint.id])

    def _take_failures(self) -> list[Output]:
        failures = self._failures
        self._failures = []
        return failures

    # A step's masks.

    def masks(self, requests: list[MaskedRequest]) -> tuple[Masks, list[int], list[Output]]:
        """The masks, the requests that must pause for theirs, and an ending for each that has failed."""
        jobs = [job for request in requests if (job := self._job_for(request))]
        if jobs:
            self._mask_client.compute(jobs)
            self._receive_masks()

        rows = []
        late = []
        usable_drafts = {}
        for request in requests:
            constraint = self._constraints.get(request.id)  # None if it has ended
            legal = []
            if constraint and constraint.lacks_mask:
                late.append(request.id)
            elif constraint:
                legal = self._legal_tokens(constraint, request.drafts)
            if request.drafts:
                usable_drafts[request.row] = max(len(legal) - 1, 0)
            # What is sampled at the other positions is discarded.
            rows += legal + [all_tokens(self._vocab_size)] * (1 + len(request.drafts) - len(legal))
        return Masks(b"".join(row.data for row in rows), usable_drafts), late, self._take_failures()

    def _job_for(self, request: MaskedRequest) -> MaskJob | None:
        constraint = self._constraints.get(request.id)
        if constraint is None or not constraint.lacks_mask or constraint.has_job or constraint.trial:
            return None
        source = constraint.source if constraint.tokens_sent is None else None
        job = MaskJob(request.id, source, constraint.output[constraint.tokens_sent or 0 :], request.drafts)
        constraint.has_job = True
        constraint.tokens_sent = len(constraint.output)
        constraint.drafts = request.drafts
        return job

    def _legal_tokens(self, constraint: _Constraint, drafts: list[int]) -> list[np.ndarray]:
        """A set for the next token, and one after each draft that can be accepted. With none, the request fails."""
        sampling = constraint.request.sampling
        generated = len(constraint.output)
        first = constraint.legal.at(generated, constraint.masks[0] if constraint.masks else None, constraint.thinking)
        if not first.any():
            among = "of allowed_token_ids" if sampling.allowed_ids else "of the model's tokens"
            self._fail(constraint, _NO_LEGAL_TOKEN.format(among), invalid=True)
            return []

        sets = [first]
        if drafts != constraint.drafts or (constraint.thinking and constraint.thinking.may_run_out(len(drafts))):
            return sets
        for draft, mask in zip(drafts, constraint.masks[1:], strict=False):
            legal = constraint.legal.at(generated + len(sets), mask)
            if draft in sampling.stop_ids or not legal.any():
                break
            sets.append(legal)
        return sets

    # What the helper processes bring.

    def collect(self) -> tuple[list[NewRequest], list[Output]]:
        """The requests that can now be scheduled, and the endings of those that failed. Never waits."""
        self._receive_masks()
        self._mask_client.poll()
        ready = []
        while self._ended_trials:
            ready += self._finish_trial(self._ended_trials.pop(0))
        return ready, self._take_failures()

    def take_resumable(self) -> list[int]:
        """The requests whose masks have come. Any that was paused can go on."""
        resumable = self._resumable
        self._resumable = []
        return resumable

    def _receive_masks(self) -> None:
        try:
            results = self._mask_client.receive()
        except Exception as error:
            self._recover(error)
        else:
            for result in results:
                self._take_result(result)

    def _take_result(self, result: MaskResult) -> None:
        constraint = self._constraints.get(result.request_id)
        if constraint is None:
            return
        constraint.has_job = False
        constraint.has_lost_a_job = False
        if result.error:
            self._fail(constraint, result.error, invalid=True)
        else:
            constraint.masks = result.masks
            self._resumable.append(constraint.id)

    def _recover(self, error: Exception) -> None:
        """The mask process is lost. Any unanswered job may be the cause, and a trial of each tells which."""
        for constraint in list(self._constraints.values()):
            constraint.tokens_sent = None
            if not constraint.has_job:
                continue
            constraint.has_job = False
            if constraint.has_lost_a_job:
                self._fail(constraint, f"The mask process was lost twice. {error}", invalid=False)
            else:
                constraint.has_lost_a_job = True
                self._start_trial(constraint)

    def _start_trial(self, constraint: _Constraint) -> None:
        grammar = constraint.request.sampling.grammar
        assert grammar is not None
        key = (grammar, tuple(constraint.output))
        if key not in self._trials:
            future = self._trial_pool.submit(run_trial, grammar, list(key[1]), cpu_seconds=MAX_COMPILE_SECONDS)
            trial = self._trials[key] = _PendingTrial(key, future)
            future.add_done_callback(lambda _: self._ended_trials.append(trial))
        constraint.trial = self._trials[key]
        constraint.trial.constraints[constraint.id] = constraint

    def _finish_trial(self, trial: _PendingTrial) -> list[NewRequest]:
        """Returns those of its requests that are yet to be scheduled."""
        constraints = list(trial.constraints.values())
        if not constraints:
            return []
        if error := trial.future.exception():
            for constraint in constraints:
                self._fail(constraint, str(error), invalid=isinstance(error, InvalidRequest))
            return []

        del self._trials[trial.key]
        mask, cpu_seconds = trial.future.result()
        source = GrammarSource(next(self._source_ids), trial.key[0], cpu_seconds)
        ready = []
        for constraint in constraints:
            if constraint.source is None:
                ready.append(constraint.request)
            else:
                self._resumable.append(constraint.id)
            constraint.source = source
            constraint.masks = [mask]
            constraint.trial = None
        return ready
