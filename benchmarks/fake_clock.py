"""Simulated time, for running the real coordinator against stand-ins."""

import heapq
import itertools
from collections.abc import Callable


class FakeClock:
    """Calling it gives the time, which passes only in `advance`."""

    def __init__(self) -> None:
        self.now = 0.0
        self._timers: list[tuple[float, int, Callable[[], object]]] = []
        self._order = itertools.count()

    def __call__(self) -> float:
        return self.now

    def call_at(self, time: float, function: Callable[[], object]) -> None:
        heapq.heappush(self._timers, (time, next(self._order), function))

    def call_later(self, seconds: float, function: Callable[[], object]) -> None:
        self.call_at(self.now + seconds, function)

    def advance(self, seconds: float, until: Callable[[], object] = lambda: False) -> None:
        """Run the timers for so long, or until the condition holds."""
        deadline = self.now + seconds
        while not until():
            if not self._timers or self._timers[0][0] > deadline:
                self.now = deadline
                return
            self.now, _, function = heapq.heappop(self._timers)
            function()
