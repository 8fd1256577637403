"""The order of requests: the most urgent first, and within a priority the oldest."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from operator import attrgetter
from typing import Generic, TypeVar

from dist_engine.scheduler.request import Request, RunningRequest

T = TypeVar("T", Request, RunningRequest)
_PRIORITY = attrgetter("priority")
_RANK = attrgetter("priority", "arrival")


class RankedQueue(Generic[T]):
    """Requests in that order, which can also be found by id. A preempted request returns to its old place."""

    def __init__(self) -> None:
        self._ranked: list[T] = []
        self.by_id: dict[int, T] = {}

    def __len__(self) -> int:
        return len(self._ranked)

    def __iter__(self) -> Iterator[T]:
        return iter(self._ranked)

    @property
    def first(self) -> T:
        return self._ranked[0]

    @property
    def last(self) -> T:
        return self._ranked[-1]

    def add(self, request: T) -> None:
        insort(self._ranked, request, key=_RANK)
        self.by_id[request.id] = request

    def remove(self, request: T) -> None:
        del self._ranked[self._place_of(request)]
        del self.by_id[request.id]

    def ahead_of(self, request: T) -> list[T]:
        return self._ranked[: self._place_of(request)]

    def with_priority(self, priority: int) -> list[T]:
        return self._ranked[self._start_of(priority) : self._start_of(priority + 1)]

    def less_urgent_than(self, priority: int) -> list[T]:
        return self._ranked[self._start_of(priority + 1) :]

    def priority_after(self, priority: int | None) -> int | None:
        """Return the next larger priority that any request has. After None comes the most urgent."""
        start = 0 if priority is None else self._start_of(priority + 1)
        return self._ranked[start].priority if start < len(self._ranked) else None

    def _place_of(self, request: T) -> int:
        return bisect_left(self._ranked, _RANK(request), key=_RANK)

    def _start_of(self, priority: int) -> int:
        return bisect_left(self._ranked, priority, key=_PRIORITY)
