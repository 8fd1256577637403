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

# Speculation must promise this much, since the estimate is rough.
_LEAST_GAIN = 1.03
# What is assumed of a drafter with no record, and how many drafts that assumption weighs.
_PRIOR_RATE, _PRIOR_WEIGHT = 0.7, 2.0
# The record fades with each step, and faster with each that adds to it. A useless drafter is so tried again now and
# then, the more rarely the more a try costs, which takes under 1% of the time.
_FADING, _REPLACING = 0.995, 0.98
# The tokens that prompt lookup searches in a step, over all requests.
_LOOKUP_REACH = 1 << 19


class StepTimes:
    """Seconds for a decode step with no context, from start-up's measurements at some numbers of tokens."""

    def __init__(self, measured: list[tuple[int, float]]) -> None:
        self._tokens = [tokens for tokens, _ in measured]
        # Only noise can make a smaller step slower.
        self._seconds = [min(seconds for _, seconds in measured[nth:]) for nth in range(len(measured))]

    def __call__(self, tokens: int) -> float:
        return float(np.interp(tokens, self._tokens, self._seconds)) * max(tokens / self._tokens[-1], 1)


class Acceptance:
    """For each place in a draft: how often its token is accepted, given that those before it were."""

    def __init__(self, places: int) -> None:
        self._tried, self._accepted = [0.0] * places, [0.0] * places
        self.drafts = self.draft_tokens = 0
        self.accepted_per_position = [0] * places

    def record(self, drafted: int, accepted: int) -> None:
        self.drafts, self.draft_tokens = self.drafts + 1, self.draft_tokens + drafted
        for place in range(min(accepted + 1, drafted)):
            self._tried[place] += 1
            self._accepted[place] += place < accepted
            self.accepted_per_position[place] += place < accepted

    def fade(self, factor: float) -> None:
        self._tried, self._accepted = [x * factor for x in self._tried], [x * factor for x in self._accepted]

    def expected_tokens(self) -> list[float]:
        """That a request takes from a step, for each draft length from 0 on."""
        rate, reached, expected = _PRIOR_RATE, 1.0, [1.0]
        for tried, accepted in zip(self._tried, self._accepted, strict=True):
            rate = (accepted + rate * _PRIOR_WEIGHT) / (tried + _PRIOR_WEIGHT)  # the place before is this one's prior
            reached *= rate
            expected.append(expected[-1] + reached)
        return expected


class Speculator:
    """The scheduler's adviser on drafts. `target` and `drafter` are the times of one forward pass with its sampling."""

    def __init__(self, config: EngineConfig, target: StepTimes, drafter: StepTimes | None = None) -> None:
        assert config.speculation is not None
        self._settings, self._target, self._drafter, self._stages = config.speculation, target, drafter, config.pp
        self.most_tokens, self.max_model_len = config.most_draft_tokens, config.max_model_len
        self.uses_model = config.speculation.model is not None
        self.acceptance = Acceptance(config.speculation.num_tokens)
        # What decode steps took beyond their estimate, for each key that a token attended to.
        self._key_seconds: deque[float] = deque([0.0], maxlen=9)
        self._context, self._last_finished = 0.0, time.monotonic()

    def draft_length(self, running: int) -> int:
        if not running:
            return 0
        requests = ceil_div(running, self._stages)  # in one step
        longest = min(self._settings.num_tokens, self.most_tokens // requests)
        for first, last, length in self._settings.fixed_lengths:
            if first <= running <= last:
                return min(length, longest)
        attention = statistics.median(self._key_seconds) * self._context * requests
        rates = [
            tokens / (self._estimate(running, requests * (1 + length), requests, length) + attention * (1 + length))
            for length, tokens in enumerate(self.acceptance.expected_tokens()[: longest + 1])
        ]
        return rates.index(max(rates)) if max(rates) > rates[0] * _LEAST_GAIN else 0

    def _estimate(self, running: int, tokens: int, drafting: int, length: int) -> float:
        # With fewer requests than stages, a step's time in the other stages is not hidden behind other steps.
        stages = self._stages / min(self._stages, running)
        return stages * self._target(tokens) + (length * self._drafter(drafting) if self._drafter else 0)

    def finish(self, step: SchedulerOutput, running: int) -> None:
        """Call as each step's result arrives."""
        seconds, self._last_finished = time.monotonic() - self._last_finished, time.monotonic()
        self.acceptance.fade(_REPLACING if step.verifying else _FADING)
        if running and step.only_decodes and not step.admitted:
            tokens = step.num_tokens
            keys = sum(map(mul, step.starts, step.counts)) + 1
            estimate = self._estimate(running, tokens, len(step.drafting), step.draft_length)
            self._key_seconds.append(max(seconds - estimate, 0) / keys)
            self._context = keys / tokens

    def look_up(self, request: Request, count: int, running: int) -> list[int]:
        settings = self._settings
        return ngram.lookup(request, settings.lookup_min, settings.lookup_max, count, _LOOKUP_REACH // running)
