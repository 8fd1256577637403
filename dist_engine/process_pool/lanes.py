"""A pool in which cheap calls never wait for costly ones, for work whose cost shows only by running it."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from dist_engine.process_pool.messages import Returned
from dist_engine.process_pool.pool import ProcessPool, Result, settle
from dist_engine.process_pool.process import TooCostly

QUICK_CPU_SECONDS = 0.25
_PROCESSES_PER_LANE = 2
_QUICK_MEMORY_BYTES = 256 << 20
_SLOW_MEMORY_BYTES = 1 << 30


class TwoLanePool:
    """Runs each call in the quick lane, under tight limits. One that exceeds them starts over in the slow lane."""

    def __init__(self, task: str, setup: Callable[[], Any] | None = None) -> None:
        self._quick = ProcessPool(
            task, max_processes=_PROCESSES_PER_LANE, memory_bytes=_QUICK_MEMORY_BYTES, setup=setup
        )
        self._slow = ProcessPool(task, max_processes=_PROCESSES_PER_LANE, memory_bytes=_SLOW_MEMORY_BYTES, setup=setup)

    def submit(
        self, function: Callable[..., Result], *arguments: Any, cpu_seconds: float, param: str | None = None
    ) -> Future[Result]:
        """As `ProcessPool.submit`. `param` is the request's field that `TooCostly` names."""
        future: Future[Result] = Future()

        def attempt(pool: ProcessPool, seconds: float, then: Callable[[Future[Result]], None]) -> None:
            call = pool.submit(function, *arguments, cpu_seconds=seconds)
            future.add_done_callback(lambda _: call.cancel())
            call.add_done_callback(then)

        def retry_or_finish(call: Future[Result]) -> None:
            if not call.cancelled() and isinstance(call.exception(), TooCostly):
                attempt(self._slow, cpu_seconds, then=finish)
            else:
                finish(call)

        def finish(call: Future[Result]) -> None:
            if call.cancelled():  # because `future` was
                future.set_running_or_notify_cancel()
                return
            error = call.exception()
            if isinstance(error, TooCostly):
                error.param = param
            if error is None:
                settle(future, Returned(call.result()))
            else:
                settle(future, error)

        attempt(self._quick, min(cpu_seconds, QUICK_CPU_SECONDS), then=retry_or_finish)
        return future

    def close(self) -> None:
        self._quick.close()
        self._slow.close()
