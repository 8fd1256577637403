"""One helper process, as its parent sees it."""

import math
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import CancelledError
from typing import Any

from dist_engine.child_process import python_path
from dist_engine.errors import EngineFailure, InvalidRequest
from dist_engine.process_pool.messages import (
    INTERRUPT_SIGNAL,
    Channel,
    Crashed,
    HelperSetup,
    PoolCall,
    Raised,
    Returned,
)

_POLL_SECONDS = 0.05
# An interrupted call gets this long to leave native code, before its process is killed.
_INTERRUPT_GRACE_SECONDS = 1.0
_TOO_DEEP = "fails: the input is nested too deeply"


class TooCostly(InvalidRequest):
    """A call exceeded its limit of CPU time, memory or stack. The same input would do so again."""


class ProcessLost(Exception):
    """A process was killed, stopped or starved, through no fault of its call. The message completes "its process"."""


class HelperProcess:
    """Starts a helper and exchanges messages with it.

    The kernel kills the helper when the thread that started it ends, so that thread must outlive it.
    """

    def __init__(self, task: str, setup: HelperSetup, descriptors: tuple[int, ...]) -> None:
        self._task = task
        self._setup = setup
        ours, theirs = socket.socketpair()
        ours.settimeout(_POLL_SECONDS)
        self._channel = Channel(ours)
        environment = os.environ | {
            **python_path(),
            # Libraries would start a thread for each core, whose stacks count as memory.
            "OMP_NUM_THREADS": "1",
            "RAYON_NUM_THREADS": "1",
        }
        with theirs:
            self._popen = subprocess.Popen(
                [sys.executable, "-P", "-m", "dist_engine.process_pool", str(theirs.fileno()), str(os.getpid())],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,  # libraries quote their input there
                pass_fds=[theirs.fileno(), *descriptors],
                process_group=0,  # a signal to the server's group starts a drain, which running calls must outlive
            )

    def set_up(self, wall_seconds: float, is_cancelled: Callable[[], bool]) -> None:
        """Wait until the process has run the pool's `setup`."""
        try:
            reply = self._exchange(self._setup, wall_seconds, is_cancelled)
        except ConnectionError:
            raise ProcessLost(f"ended with status {self._popen.wait()} as it started") from None
        if isinstance(reply, Crashed):
            raise ProcessLost(f"raised {reply.kind} at {reply.place} as it started")

    def call(self, call: PoolCall, wall_seconds: float, is_cancelled: Callable[[], bool]) -> Returned | Raised:
        """Run a call and wait for its outcome. If this raises, the caller must close the process."""
        if call.slice_seconds is not None:
            is_cancelled = self._interrupt_on_cancel(is_cancelled)
        try:
            reply = self._exchange(call, wall_seconds, is_cancelled)
        except RecursionError:  # from pickle
            raise self._too_costly(_TOO_DEEP) from None
        except ConnectionError:
            raise self._explain_exit(call) from None
        if isinstance(reply, Crashed):
            raise self._explain_crash(reply)
        return reply

    def _interrupt_on_cancel(self, is_cancelled: Callable[[], bool]) -> Callable[[], bool]:
        """Wrap `is_cancelled`, so that a cancelled call is first interrupted, and given up after a grace period."""
        give_up_at = math.inf

        def is_given_up() -> bool:
            nonlocal give_up_at
            if is_cancelled():
                self._popen.send_signal(INTERRUPT_SIGNAL)
                give_up_at = min(give_up_at, time.monotonic() + _INTERRUPT_GRACE_SECONDS)
            return time.monotonic() > give_up_at

        return is_given_up

    def _exchange(self, message: HelperSetup | PoolCall, wall_seconds: float, is_cancelled: Callable[[], bool]) -> Any:
        """Send a message and wait for the answer."""
        deadline = time.monotonic() + wall_seconds

        def check() -> None:
            if is_cancelled():
                raise CancelledError
            if self._is_stopped():
                raise ProcessLost("was stopped")
            if time.monotonic() > deadline:
                raise ProcessLost(f"gave no answer in {wall_seconds:g} seconds")

        self._channel.send(message, check)
        return self._channel.receive(check)

    def _is_stopped(self) -> bool:
        change = os.waitid(os.P_PID, self._popen.pid, os.WSTOPPED | os.WEXITED | os.WNOHANG | os.WNOWAIT)
        return change is not None and change.si_code == os.CLD_STOPPED

    def _explain_exit(self, call: PoolCall) -> Exception:
        """The error for a process that ended during a call. Its exit status tells which limit it hit, if any."""
        status = self._popen.wait()
        if status == -signal.SIGPROF:
            return self._too_costly(f"takes more than {call.cpu_seconds:g} seconds")
        if status == -signal.SIGSEGV:
            return self._too_costly("overflows the stack: the input is too large or too deep")
        if status == -signal.SIGABRT:  # Rust and C++ abort when an allocation fails
            return self._out_of_memory()
        return ProcessLost(f"ended with status {status}")

    def _explain_crash(self, crash: Crashed) -> Exception:
        if crash.kind == "MemoryError":
            return self._out_of_memory()
        if crash.kind == "RecursionError":
            return self._too_costly(_TOO_DEEP)
        return EngineFailure(f"{self._task} raised {crash.kind} at {crash.place}.")

    def _out_of_memory(self) -> TooCostly:
        return self._too_costly(f"takes more than {self._setup.memory_bytes >> 20} MiB of memory")

    def _too_costly(self, reason: str) -> TooCostly:
        return TooCostly(f"{self._task} {reason}.")

    def close(self) -> None:
        self._popen.kill()
        self._popen.wait()
        self._channel.close()
