"""The program of a helper process. Its arguments are its socket's descriptor and its parent's id."""

import os
import resource
import signal
import socket
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from dist_engine.child_process import end_with_parent
from dist_engine.errors import EngineError
from dist_engine.process_pool.messages import (
    INTERRUPT_SIGNAL,
    Channel,
    Crashed,
    HelperSetup,
    PoolCall,
    Raised,
    Returned,
    SliceEnded,
)

_THREAD_STACK_BYTES = 2 << 20  # what glibc gives a thread if the stack has no limit


class _Interrupt(BaseException):
    """Ends a call's time slice. It is no `Exception`, so that the function's `except Exception` cannot catch it."""


def _lower_priority(niceness: int) -> None:
    """Be the last to get a core, and the first to be killed when memory runs out."""
    os.nice(niceness)
    with suppress(OSError):  # a sandbox can mount /proc read-only
        Path("/proc/self/oom_score_adj").write_text("1000")


def _limit_memory(more_bytes: int) -> None:
    """Let the heap grow by at most `more_bytes` from its present size."""
    data_pages = int(Path("/proc/self/statm").read_text().split()[5])
    limit = data_pages * resource.getpagesize() + more_bytes
    inherited, hard_limit = resource.getrlimit(resource.RLIMIT_DATA)
    if inherited != resource.RLIM_INFINITY:
        limit = min(limit, inherited)
    resource.setrlimit(resource.RLIMIT_DATA, (limit, hard_limit))


def _limit_stack() -> None:
    """Limit the stack to a thread's size, so that a grammar which passes here also fits a thread's stack later."""
    limit, hard_limit = resource.getrlimit(resource.RLIMIT_STACK)
    if limit == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_STACK, (_THREAD_STACK_BYTES, hard_limit))


@contextmanager
def _time_slice(seconds: float | None) -> Iterator[None]:
    """Raise `_Interrupt` in the block after `seconds` of CPU time, or on the parent's signal.

    Native code is not interrupted until it returns.
    """
    is_running = True

    def interrupt(*_: object) -> None:
        if is_running:
            raise _Interrupt

    try:
        signal.signal(INTERRUPT_SIGNAL, interrupt)
        signal.setitimer(signal.ITIMER_VIRTUAL, seconds or 0)
        yield
    finally:
        is_running = False
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)


def _run(call: PoolCall, state: tuple[Any, ...]) -> Returned | Raised:
    """Run one call under its time limits. `state` holds the result of the pool's `setup`, if it has one."""
    signal.setitimer(signal.ITIMER_PROF, call.cpu_seconds)  # SIGPROF has no handler, so it ends the process
    try:
        with _time_slice(call.slice_seconds):
            return Returned(call.function(*state, *call.arguments))
    except _Interrupt:
        return Raised(SliceEnded, args=("The call was interrupted.",), attributes={})
    except EngineError as error:
        return Raised(type(error), args=error.args, attributes=vars(error))
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def _serve(channel: Channel) -> None:
    """Set up, and answer calls until one crashes."""
    try:
        settings: HelperSetup = channel.receive()
        _lower_priority(settings.niceness)
        state = (settings.setup(),) if settings.setup else ()
        _limit_memory(settings.memory_bytes)
        channel.send(Returned(None))
        while True:
            channel.send(_run(channel.receive(), state))
    except BaseException as error:  # a panic in Rust is no `Exception`
        frame = traceback.extract_tb(error.__traceback__)[-1]
        crash = Crashed(type(error).__name__, f"{Path(frame.filename).name}:{frame.lineno}")
    channel.send(crash)  # outside the `except`, so that the memory which the traceback held is free


def main() -> None:
    descriptor, parent_pid = map(int, sys.argv[1:])
    end_with_parent(parent_pid)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    _limit_stack()
    signal.signal(INTERRUPT_SIGNAL, signal.SIG_IGN)
    _serve(Channel(socket.socket(fileno=descriptor)))


if __name__ == "__main__":
    main()
