"""Gives each step the token masks of its requests that have a grammar or a thinking budget.

A new grammar first has a *trial*: a helper process compiles it and computes its first mask, under limits. Its request
is then scheduled, and its later masks come from the replica's mask process. A request whose mask is late is paused, and
only that request waits.
"""

import itertools
from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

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
from dist_engine.structured.matching import GrammarTrial, Mask, run_trial
from dist_engine.structured.thinking import ThinkingTracker
from dist_engine.structured.vocabulary import load_tokenizer

MAX_COMPILE_SECONDS = 10.0  # of CPU time


class StepMasks(NamedTuple):
    masks: Masks
    late: list[int]  # the requests that must pause until their masks arrive
    failures: list[Output]  # the last output of each request that has failed


class _TrialKey(NamedTuple):
    grammar: str
    output: tuple[int, ...]  # the tokens after which the mask is wanted


@dataclass(eq=False)
class _Constraint:
    """One request's place in its grammar and its reasoning."""

    request: NewRequest
    legal: LegalTokens
    thinking: ThinkingTracker | None
    output: list[int]
    source: GrammarSource | None = None  # once its grammar has passed a trial
    masks: list[Mask] = field(default_factory=list)  # for the next token, and after some of `drafts`
    drafts: list[int] = field(default_factory=list)  # those of its last job
    trial: "_PendingTrial | None" = None
    has_job: bool = False  # it awaits a result from the mask process
    tokens_sent: int | None = None  # how much of `output` the mask process has. None if it does not know the request.
    has_lost_a_job: bool = False  # since its last result

    @property
    def id(self) -> int:
        return self.request.request_id

    @property
    def lacks_mask(self) -> bool:
        return self.source is not None and not self.masks

    @property
    def needs_job(self) -> bool:
        """Whether it lacks a mask that nothing is computing."""
        return self.lacks_mask and not self.has_job and self.trial is None

    def start_job(self, drafts: list[int]) -> MaskJob:
        """The job that asks for its next masks. The caller must send it."""
        if self.tokens_sent is None:
            job = MaskJob(self.id, grammar=self.source, tokens=list(self.output), drafts=drafts)
        else:
            job = MaskJob(self.id, grammar=None, tokens=self.output[self.tokens_sent :], drafts=drafts)
        self.has_job = True
        self.tokens_sent = len(self.output)
        self.drafts = drafts
        return job


@dataclass(eq=False)
class _PendingTrial:
    """A running trial. Requests that have the same grammar and the same output share one."""

    key: _TrialKey
    future: Future[GrammarTrial]
    constraints: dict[int, _Constraint] = field(default_factory=dict)


class StructuredOutputManager:
    """Follows each constrained request through its grammar and its reasoning. Only the step loop's thread calls it."""

    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._constraints: dict[int, _Constraint] = {}
        self._trials: dict[_TrialKey, _PendingTrial] = {}
        self._source_ids = itertools.count()
        self._has_helpers = False
        # What the step loop has yet to take.
        self._ended_trials: list[_PendingTrial] = []  # appended to by the pool's threads
        self._resumable: list[int] = []
        self._failures: list[Output] = []

    def learn(self, vocabulary: Vocabulary) -> None:
        """Take the vocabulary, before any request. The helper processes start with the first grammar."""
        encoded = msgpack.encode(vocabulary)
        self._spellings = vocabulary.tokens
        self._trial_pool = TwoLanePool("Compiling the schema, pattern or grammar", partial(load_tokenizer, encoded))
        self._mask_client = MaskClient(encoded)
        self._has_helpers = True

    def close(self) -> None:
        if self._has_helpers:
            self._trial_pool.close()
            self._mask_client.close()

    @property
    def is_working(self) -> bool:
        """Whether `collect` has more to do."""
        return self._has_helpers and bool(self._trials or self._mask_client.is_working)

    # A request's life.

    def add(self, request: NewRequest) -> bool:
        """Take a request, and say whether it can be scheduled now. If not, `collect` returns it once it has a mask."""
        sampling = request.sampling
        if not (sampling.grammar or sampling.thinking):
            return True
        thinking = None
        if sampling.thinking:
            thinking = ThinkingTracker(sampling.thinking, self._spellings)
            thinking.feed(request.output)
        legal = LegalTokens(sampling, self._vocab_size)
        constraint = _Constraint(request, legal=legal, thinking=thinking, output=list(request.output))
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
        """Forget requests that have ended. A trial that no request awaits is cancelled."""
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
        self._failures.append(Output(constraint.id, tokens=[], finish_reason="error", error=message, invalid=invalid))
        self.drop([constraint.id])

    def _take_failures(self) -> list[Output]:
        failures = self._failures
        self._failures = []
        return failures

    # A step's masks.

    def masks(self, requests: list[MaskedRequest]) -> StepMasks:
        """Compute a step's masks: for each request, one for its next token and one after each of its drafts."""
        jobs = []
        for request in requests:
            constraint = self._constraints.get(request.id)
            if constraint and constraint.needs_job:
                jobs.append(constraint.start_job(request.drafts))
        if jobs:
            self._mask_client.compute(jobs)
            self._receive_masks()

        token_sets = []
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
            # The positions that have no mask allow any token, and what is sampled there is discarded.
            num_unmasked = 1 + len(request.drafts) - len(legal)
            token_sets += legal
            token_sets += [all_tokens(self._vocab_size)] * num_unmasked
        bits = b"".join(token_set.data for token_set in token_sets)
        return StepMasks(Masks(bits, usable_drafts), late, self._take_failures())

    def _legal_tokens(self, constraint: _Constraint, drafts: list[int]) -> list[np.ndarray]:
        """The token set for the next token, and one after each draft that can be accepted.

        If no next token is legal, this fails the request and returns no set.
        """
        sampling = constraint.request.sampling
        thinking = constraint.thinking
        num_generated = len(constraint.output)
        next_mask = constraint.masks[0] if constraint.masks else None
        first = constraint.legal.at(num_generated, next_mask, thinking)
        if not first.any():
            among = "allowed_token_ids" if sampling.allowed_ids else "the model's tokens"
            self._fail(constraint, f"No token is legal here: the grammar allows none of {among}.", invalid=True)
            return []

        token_sets = [first]
        if drafts != constraint.drafts:  # the later masks are for other drafts
            return token_sets
        if thinking and thinking.may_run_out(len(drafts)):
            return token_sets
        for draft, mask in zip(drafts, constraint.masks[1:], strict=False):
            legal = constraint.legal.at(num_generated + len(token_sets), mask)
            if draft in sampling.stop_ids or not legal.any():
                break
            token_sets.append(legal)
        return token_sets

    # What the helper processes bring.

    def collect(self) -> tuple[list[NewRequest], list[Output]]:
        """The requests that can now be scheduled, and the last outputs of those that failed. Never waits."""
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
        """Go on after the mask process was lost. Any unanswered job may be the cause, so each gets a trial."""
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
        key = _TrialKey(grammar, tuple(constraint.output))
        if key not in self._trials:
            future = self._trial_pool.submit(run_trial, grammar, list(key.output), cpu_seconds=MAX_COMPILE_SECONDS)
            trial = _PendingTrial(key, future)
            self._trials[key] = trial
            future.add_done_callback(lambda _: self._ended_trials.append(trial))
        constraint.trial = self._trials[key]
        constraint.trial.constraints[constraint.id] = constraint

    def _finish_trial(self, trial: _PendingTrial) -> list[NewRequest]:
        """Give a trial's outcome to its requests. Returns the new ones, which can now be scheduled."""
        constraints = list(trial.constraints.values())
        if not constraints:
            return []
        if error := trial.future.exception():
            for constraint in constraints:
                self._fail(constraint, str(error), invalid=isinstance(error, InvalidRequest))
            return []

        del self._trials[trial.key]
        mask, cpu_seconds = trial.future.result()
        source = GrammarSource(next(self._source_ids), trial.key.grammar, cpu_seconds)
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
