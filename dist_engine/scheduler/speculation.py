"""Chooses the draft length that gives the most tokens a second, from measured acceptance and step times."""

import statistics
import time
from collections import deque
from operator import mul

import numpy as np

from dist_engine.config.engine import EngineConfig
from dist_engine.parallel.layout import ceil_div
from dist_engine.scheduler import ngram
from dist_engine.scheduler.request import Request
from dist_engine.step import SchedulerOutput

# Speculation must promise this factor on the speed, since the estimate is rough.
_LEAST_GAIN = 1.03
# What is assumed of a drafter with no record, and how many drafts that assumption weighs.
_PRIOR_RATE = 0.7
_PRIOR_WEIGHT = 2.0
# The record fades with each step, and faster with each that adds to it. A useless drafter is so tried again now and
# then, the more rarely the more a try costs, which takes under 1% of the time.
_FADE_WITHOUT_DRAFTS = 0.995
_FADE_WITH_DRAFTS = 0.98
# The tokens that prompt lookup searches in a step, over all requests.
_LOOKUP_REACH = 1 << 19


class StepTimes:
    """Seconds for a decode step with no context, from start-up's measurements at some numbers of tokens."""

    def __init__(self, measured: list[tuple[int, float]]) -> None:
        self._tokens = [tokens for tokens, _ in measured]
        # Only noise can make a smaller step slower.
        self._seconds = [min(seconds for _, seconds in measured[nth:]) for nth in range(len(measured))]

    def __call__(self, tokens: int) -> float:
        seconds = float(np.interp(tokens, self._tokens, self._seconds))
        beyond_largest = max(tokens / self._tokens[-1], 1)  # where time is taken to grow in proportion
        return seconds * beyond_largest


class Acceptance:
    """For each position in a draft: how often its token is accepted, given that those before it were."""

    def __init__(self, positions: int) -> None:
        # These two fade, so that they follow the recent drafts.
        self._tried = [0.0] * positions
        self._accepted = [0.0] * positions
        # These are totals, for the metrics.
        self.drafts = 0
        self.draft_tokens = 0
        self.accepted_per_position = [0] * positions

    def record(self, drafted: int, accepted: int) -> None:
        """Count one request's draft of `drafted` tokens, of which the first `accepted` were right."""
        self.drafts += 1
        self.draft_tokens += drafted
        for position in range(accepted):
            self._tried[position] += 1
            self._accepted[position] += 1
            self.accepted_per_position[position] += 1
        if accepted < drafted:  # the first wrong token. Those after it were not put to the test.
            self._tried[accepted] += 1

    def fade(self, factor: float) -> None:
        self._tried = [count * factor for count in self._tried]
        self._accepted = [count * factor for count in self._accepted]

    def expected_tokens(self) -> list[float]:
        """The tokens that a request can expect from a step, for each draft length from 0 on."""
        rate = _PRIOR_RATE
        all_accepted = 1.0  # the probability that every token so far is
        expected = [1.0]
        for tried, accepted in zip(self._tried, self._accepted, strict=True):
            rate = (accepted + rate * _PRIOR_WEIGHT) / (tried + _PRIOR_WEIGHT)  # the rate before is this one's prior
            all_accepted *= rate
            expected.append(expected[-1] + all_accepted)
        return expected


class Speculator:
    """Advises the scheduler on drafts.

    `target` and `drafter` are the times of one forward pass with its sampling. With `drafts_share_keys`, a request's
    keys are read once for all its drafts, and otherwise once for each.
    """

    def __init__(
        self,
        config: EngineConfig,
        target: StepTimes,
        drafter: StepTimes | None = None,
        *,
        drafts_share_keys: bool = False,
    ) -> None:
        assert config.speculation is not None
        self.most_tokens = config.most_draft_tokens
        self.max_model_len = config.max_model_len
        self.uses_model = config.speculation.model is not None
        self.acceptance = Acceptance(config.speculation.num_tokens)
        self._settings = config.speculation
        self._target = target
        self._drafter = drafter
        self._stages = config.pp
        self._drafts_share_keys = drafts_share_keys
        # What recent decode steps took beyond their estimate, for each key that they read.
        self._seconds_per_key: deque[float] = deque([0.0], maxlen=9)
        self._context = 0.0  # the mean number of keys of a request, in the last of those
        self._last_finished = time.monotonic()

    def draft_length(self, running: int) -> int:
        """The best draft length for so many running requests. 0 means that no draft would pay."""
        if not running:
            return 0
        requests = ceil_div(running, self._stages)  # in one step
        longest = min(self._settings.num_tokens, self.most_tokens // requests)
        for first, last, length in self._settings.fixed_lengths:
            if first <= running <= last:
                return min(length, longest)

        # For reading each request's keys once.
        attention_seconds = statistics.median(self._seconds_per_key) * self._context * requests
        expected_tokens = self.acceptance.expected_tokens()
        rates = []
        for length in range(longest + 1):
            seconds = self._seconds_without_context(running, requests * (1 + length), requests, length)
            seconds += attention_seconds if self._drafts_share_keys else attention_seconds * (1 + length)
            rates.append(expected_tokens[length] / seconds)
        best_rate = max(rates)
        return rates.index(best_rate) if best_rate > rates[0] * _LEAST_GAIN else 0

    def _seconds_without_context(self, running: int, tokens: int, drafting: int, length: int) -> float:
        """Estimate a step of so many `tokens`, after which `drafting` requests get drafts of this `length`."""
        # With fewer requests than stages, a step's time in the other stages is not hidden behind other steps.
        exposed_stages = self._stages / min(self._stages, running)
        seconds = exposed_stages * self._target(tokens)
        if self._drafter:
            seconds += length * self._drafter(drafting)
        return seconds

    def finish(self, step: SchedulerOutput, running: int) -> None:
        """Learn from a step's duration. Call it as each step's result arrives."""
        now = time.monotonic()
        seconds = now - self._last_finished
        self._last_finished = now
        self.acceptance.fade(_FADE_WITH_DRAFTS if step.verifying else _FADE_WITHOUT_DRAFTS)
        if running and step.only_decodes and not step.admitted:
            reads = [1] * len(step.requests) if self._drafts_share_keys else step.counts
            keys = sum(map(mul, step.starts, reads)) + 1
            estimate = self._seconds_without_context(running, step.num_tokens, len(step.drafting), step.draft_length)
            self._seconds_per_key.append(max(seconds - estimate, 0) / keys)
            self._context = keys / max(sum(reads), 1)

    def look_up(self, request: Request, count: int, running: int) -> list[int]:
        """Draft up to `count` tokens by prompt lookup, in this request's share of the search."""
        settings = self._settings
        return ngram.lookup(request, settings.lookup_min, settings.lookup_max, count, _LOOKUP_REACH // running)
