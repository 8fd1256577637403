"""Ends Python code that takes too much CPU time, in any thread, without slowing it.

A signal reaches only the main thread, and a trace function makes a template six times as slow. So a second thread
watches the clock, and has the interpreter raise an exception in the first.
"""

import ctypes
import threading
import time
from collections.abc import Callable
from typing import TypeVar

Result = TypeVar("Result")

_MIN_WAIT_SECONDS = 0.05
# A finalizer that happens to be running swallows the exception. It is raised again after this much more CPU time.
_REPEAT_SECONDS = 1.0


class _DeadlinePassed(BaseException):
    """It is no `Exception`, so that the code's own `except Exception` cannot catch it."""


def call_before(deadline: float, function: Callable[[], Result]) -> Result:
    """Call a function, and raise `TimeoutError` if `time.thread_time()` passes the deadline meanwhile.

    Native code is not interrupted until it returns.
    """
    running = threading.Lock()
    watchdog = threading.Thread(
        target=_watch, args=(threading.get_ident(), deadline, running), name="deadline", daemon=True
    )
    try:
        try:
            with running:
                watchdog.start()
                return function()
        finally:
            if watchdog.is_alive():
                watchdog.join()  # so that an exception which is on its way arrives here, and not in the caller
    except _DeadlinePassed:
        raise TimeoutError from None


def _watch(thread_id: int, deadline: float, running: threading.Lock) -> None:
    """Interrupt a thread that passes its deadline before it releases `running`."""
    clock = time.pthread_getcpuclockid(thread_id)
    while True:
        seconds_left = deadline - time.clock_gettime(clock)
        has_finished = running.acquire(timeout=max(seconds_left, _MIN_WAIT_SECONDS))
        if has_finished:
            return
        now = time.clock_gettime(clock)
        if now > deadline:
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread_id), ctypes.py_object(_DeadlinePassed))
            deadline = now + _REPEAT_SECONDS
