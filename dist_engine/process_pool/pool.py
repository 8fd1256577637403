"""A queue of calls, and a bounded number of helper processes that serve it."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from dist_engine.errors import EngineFailure
from dist_engine.process_pool.messages import HelperSetup, PoolCall, Raised, Returned
from dist_engine.process_pool.process import HelperProcess, ProcessLost

Result = TypeVar("Result")

# Limits of wall time. They only catch a process that hangs, so they leave room for a busy machine.
START_SECONDS = 120.0
SPARE_SECONDS = 20.0
_WALL_SECONDS_PER_CPU_SECOND = 4


class ProcessPool:
    """Runs calls in order of arrival. Every method may be called from any thread, and only `close` blocks.

    `task` is the subject of error messages, such as "Compiling the grammar". Processes start when they are needed.
    Each first calls `setup`, if there is one, and passes the result to every function as its first argument.
    Its heap may then grow by `memory_bytes`. Functions, arguments and results are pickled. A process inherits the
    open files in `descriptors`, under the same numbers.
    """

    def __init__(
        self,
        task: str,
        *,
        max_processes: int,
        memory_bytes: int,
        setup: Callable[[], Any] | None = None,
        niceness: int = 5,
        descriptors: tuple[int, ...] = (),
    ) -> None:
        self._task = task
        self._max_processes = max_processes
        self._setup = HelperSetup(setup=setup, memory_bytes=memory_bytes, niceness=niceness)
        self._descriptors = descriptors
        self._changed = threading.Condition()  # guards all that follows
        self._queue: dict[Future[Any], PoolCall] = {}
        self._idle: list[HelperProcess] = []
        self._threads: list[threading.Thread] = []  # each waits on one process at a time
        self._closed = False

    def submit(
        self, function: Callable[..., Result], *arguments: Any, cpu_seconds: float, slice_seconds: float | None = None
    ) -> Future[Result]:
        """Queue a call. Cancelling its future takes it off the queue, or kills the process that runs it.

        The future raises the function's own `EngineError`, or `TooCostly` past a limit. The limit is on CPU time,
        so that success does not depend on the load. If the process is lost, the call is tried once more in a new one,
        and then raises `EngineFailure`.

        `slice_seconds` is for Python code in processes that are slow to start. After that much CPU time the call is
        interrupted, and raises `SliceEnded`. Cancelling interrupts it too. Either way its process survives.
        """
        call = PoolCall(function, arguments, cpu_seconds=cpu_seconds, slice_seconds=slice_seconds)
        future: Future[Result] = Future()
        future.add_done_callback(self._dequeue)
        with self._changed:
            if not self._closed:
                self._queue[future] = call
                self._add_thread()
                self._changed.notify()
                return future
        future.set_exception(self._closed_error())
        return future

    def close(self) -> None:
        """End every process. Calls that are queued or running raise `EngineFailure`."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
            abandoned = list(self._queue)
            self._queue.clear()
        for future in abandoned:
            settle(future, self._closed_error())
        for thread in self._threads:
            if thread is not threading.current_thread():  # the garbage collector can close an engine on any thread
                thread.join()
        while self._idle:
            self._idle.pop().close()

    def _closed_error(self) -> EngineFailure:
        return EngineFailure("The engine is closed.")

    def _dequeue(self, future: Future[Any]) -> None:
        """Take a cancelled call off the queue. A call that finished has left it already."""
        with self._changed:
            if future in self._queue:
                del self._queue[future]
                future.set_running_or_notify_cancel()  # which wakes `concurrent.futures.wait`

    def _add_thread(self) -> None:
        if len(self._threads) < self._max_processes:
            thread = threading.Thread(target=self._serve, name="process-pool", daemon=True)
            thread.start()
            self._threads.append(thread)

    def _serve(self) -> None:
        while not self._closed:
            self._serve_next()

    def _serve_next(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._queue or self._closed)
            if self._closed:
                return
            future = next(iter(self._queue))
            call = self._queue.pop(future)
        try:
            reply = self._call_with_retry(call, future)
        except Exception as error:
            settle(future, self._closed_error() if self._closed else error)
            return
        if isinstance(reply, Raised):
            settle(future, reply.rebuild())
        else:
            settle(future, reply)

    def _call_with_retry(self, call: PoolCall, future: Future[Any]) -> Returned | Raised:
        """Run a call. If its process is lost, run it once more in a new one."""
        try:
            process = self._take_idle() or self._start_process()
            return self._call(process, call, future)
        except ProcessLost:
            pass
        # Close an idle process: it may have been killed too, and the new one must not exceed `max_processes`.
        idle = self._take_idle()
        if idle:
            idle.close()
        try:
            return self._call(self._start_process(), call, future)
        except ProcessLost as lost:
            raise EngineFailure(f"{self._task} failed twice, since its process {lost}. Try again.") from None

    def _take_idle(self) -> HelperProcess | None:
        with self._changed:
            return self._idle.pop() if self._idle else None

    def _start_process(self) -> HelperProcess:
        """Start a process and wait for its set-up. Cancelling the call does not stop this: the next can use it."""
        try:
            process = HelperProcess(self._task, self._setup, self._descriptors)
        except OSError as error:
            raise ProcessLost(f"could not start ({error.strerror})") from None
        try:
            process.set_up(START_SECONDS, is_cancelled=lambda: self._closed)
        except BaseException:
            process.close()
            raise
        return process

    def _call(self, process: HelperProcess, call: PoolCall, future: Future[Any]) -> Returned | Raised:
        """Run a call in a process, which is idle again afterwards, or closed if anything went wrong."""
        wall_seconds = SPARE_SECONDS + _WALL_SECONDS_PER_CPU_SECOND * call.cpu_seconds
        reply: Returned | Raised = Returned(None)
        try:
            if not future.cancelled():
                reply = process.call(call, wall_seconds, is_cancelled=lambda: self._closed or future.cancelled())
        except BaseException:
            process.close()
            raise
        with self._changed:
            self._idle.append(process)
        return reply


def settle(future: Future[Any], outcome: Returned | BaseException) -> None:
    """Give a future its result or exception, unless it was cancelled.

    The future is marked as running only here, because a running future can no longer be cancelled.
    """
    if not future.set_running_or_notify_cancel():
        return
    if isinstance(outcome, Returned):
        future.set_result(outcome.value)
    else:
        future.set_exception(outcome)
