"""Stop strings and repetition detection. Their cost for each token does not grow with the output."""

from bisect import bisect_left
from functools import cached_property

import numpy as np

from dist_engine.engine.params import RepetitionDetectionParams


class StopStrings:
    """Passes text on, but holds back an ending that could grow into a stop string."""

    def __init__(self, stops: list[str], include: bool) -> None:
        self._given = stops
        self._include = include  # whether the text ends with the stop string, or before it
        self._held = ""
        self.found: str | None = None

    @cached_property
    def _stops(self) -> tuple[str, ...]:
        return tuple(sorted(self._given))

    def feed(self, text: str, last: bool) -> str:
        """The text that is safe to pass on. Sets `found` at a stop string. With `last`, nothing is held back."""
        already_searched = len(self._held)
        text = self._held + text
        # The match that ends first wins, so that the result does not depend on where the tokens are cut.
        for end in range(already_searched + 1, len(text) + 1):
            if text.endswith(self._stops, 0, end):
                self.found = max((stop for stop in self._stops if text.endswith(stop, 0, end)), key=len)
                return text[:end] if self._include else text[: end - len(self.found)]
        cut = len(text) if last else 0
        while cut < len(text) and not self._begins_a_stop(text[cut:]):
            cut += 1  # each character gets here once, so this is linear in all
        self._held = text[cut:]
        return text[:cut]

    def _begins_a_stop(self, text: str) -> bool:
        place = bisect_left(self._stops, text)
        return place < len(self._stops) and self._stops[place].startswith(text)


class RepetitionDetector:
    """Finds a pattern of tokens that repeats at the end of the output.

    A pattern of p tokens has come c times once p * (c - 1) tokens in a row equal the token p places before them.
    """

    def __init__(self, params: RepetitionDetectionParams) -> None:
        self._params = params
        self._recent = np.zeros(0, dtype=int)  # the last tokens, newest first
        self._runs = np.zeros(0, dtype=int)  # at p - 1: how many tokens in a row have equalled the one p places before

    def feed(self, token: int) -> bool:
        """Add a token. Returns whether the output now ends in a repetition."""
        params = self._params
        pattern_sizes = np.arange(1, len(self._recent) + 1)
        runs = np.append(self._runs, 0)[: len(pattern_sizes)]  # a longer pattern may just have become possible
        self._runs = np.where(self._recent == token, runs + 1, 0)
        self._recent = np.append(token, self._recent)[: params.max_pattern_size]
        repeated = self._runs >= pattern_sizes * (params.min_count - 1)
        long_enough = pattern_sizes >= params.min_pattern_size
        return bool((repeated & long_enough).any())
