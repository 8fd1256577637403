"""What ends a choice in the front process. Each costs a token the same, however long the output has grown."""

from bisect import bisect_left
from functools import cached_property

import numpy as np

from dist_engine.engine.params import RepetitionDetectionParams


class StopStrings:
    """Passes text on, but holds back an ending that could grow into a stop string."""

    def __init__(self, stops: list[str], include: bool) -> None:
        self._given, self._include, self._held = stops, include, ""
        self.found: str | None = None

    @cached_property
    def _stops(self) -> tuple[str, ...]:
        return tuple(sorted(self._given))

    def feed(self, text: str, last: bool) -> str:
        searched, text = len(self._held), self._held + text
        # The match that ends first wins, so that the result does not depend on where the tokens are cut.
        for end in range(searched + 1, len(text) + 1):
            if text.endswith(self._stops, 0, end):
                self.found = max((stop for stop in self._stops if text.endswith(stop, 0, end)), key=len)
                return text[: end if self._include else end - len(self.found)]
        cut = len(text) if last else 0
        while cut < len(text) and not self._begins_a_stop(text[cut:]):
            cut += 1  # each character gets here once, so this is linear in all
        self._held = text[cut:]
        return text[:cut]

    def _begins_a_stop(self, text: str) -> bool:
        place = bisect_left(self._stops, text)
        return place < len(self._stops) and self._stops[place].startswith(text)


class RepetitionDetector:
    """A pattern of p tokens has come c times once p * (c - 1) tokens in a row equal the one p places before."""

    def __init__(self, params: RepetitionDetectionParams) -> None:
        self._params = params
        self._recent = np.zeros(0, dtype=int)  # the last tokens, newest first
        self._runs = np.zeros(0, dtype=int)  # that count, for each p from 1

    def feed(self, token: int) -> bool:
        """Whether the output now ends in a repetition."""
        params, sizes = self._params, np.arange(1, len(self._recent) + 1)
        runs = np.append(self._runs, 0)[: len(sizes)]
        self._runs = (runs + 1) * (self._recent == token)
        self._recent = np.append(token, self._recent)[: params.max_pattern_size]
        return bool(((self._runs >= sizes * (params.min_count - 1)) & (sizes >= params.min_pattern_size)).any())
