"""Operations of several calls, which run one at a time on the coordinator's thread and never block it."""

from collections import deque
from collections.abc import Generator
from concurrent.futures import Future
from typing import Any, TypeVar

from dist_engine.errors import EngineError

Result = TypeVar("Result")
# A generator, which yields wherever it must wait for the replicas.
Operation = Generator[None, None, Result]


class OperationQueue:
    def __init__(self) -> None:
        self._queued: deque[tuple[Operation[Any], Future[Any]]] = deque()

    def __bool__(self) -> bool:
        return bool(self._queued)

    def add(self, operation: Operation[Result], done: Future[Result]) -> None:
        self._queued.append((operation, done))

    def advance(self) -> None:
        """Take the operations as far as they can go now."""
        while self._queued:
            operation, done = self._queued[0]
            try:
                next(operation)
                return
            except StopIteration as end:
                done.set_result(end.value)
            except EngineError as error:
                done.set_exception(error)
            self._queued.popleft()
