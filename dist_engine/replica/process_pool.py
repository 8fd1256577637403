"""Calls a function in other processes, within a limit of CPU time. As a program, it is one of those processes.

A user's grammar can keep llguidance busy for many minutes, or overflow its stack. A thread cannot be stopped, and
its crash ends every other thread. A process can end alone.
"""

import os
import resource
import signal
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any

from dist_engine.errors import InvalidRequest

_CANCEL_POLL_SECONDS = 0.05
_MOST_IDLE_PROCESSES = 4


class CallEnded(Exception):
    """A call's process ended before the call did. The message says why, as a clause."""


class _Process:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            self._popen = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                process_group=0,  # a signal to the server's group starts a drain, which running calls must outlive
            )
        with suppress(ConnectionError):  # `call` reports that
            self._connection.send(function)

    @property
    def is_alive(self) -> bool:
        return self._popen.poll() is None

    def call(self, arguments: tuple[Any, ...], seconds: float, is_wanted: Callable[[], bool]) -> Any:
        try:
            self._connection.send((arguments, seconds))
            while not self._connection.poll(_CANCEL_POLL_SECONDS):
                if not is_wanted():
                    raise CallEnded("nobody waits for it")
            return self._connection.recv()
        except RecursionError:
            raise CallEnded("it is nested too deeply") from None
        except (EOFError, ConnectionError):
            status = self._popen.wait()
        if status == -signal.SIGPROF:
            raise CallEnded(f"it takes more than {seconds:g} seconds to compile")
        if status == -signal.SIGSEGV:
            raise CallEnded("it is too large or too deep for the compiler's stack")
        raise CallEnded(f"its compiler ended with status {status}")

    def close(self) -> None:
        self._popen.kill()
        self._popen.wait()
        self._connection.close()


class ProcessPool:
    """Starts a process for each call that finds none idle. The function, its arguments and its result are pickled."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._idle: list[_Process] = []

    def call(self, *arguments: Any, seconds: float, is_wanted: Callable[[], bool] = lambda: True) -> Any:
        """Blocks, on any thread. Raises the function's `InvalidRequest`, or `CallEnded`.

        The `seconds` are CPU time, so that whether a call succeeds does not depend on the load.
        """
        process = self._take_process()
        try:
            result = process.call(arguments, seconds, is_wanted)
        except BaseException:
            process.close()
            raise
        if len(self._idle) < _MOST_IDLE_PROCESSES:
            self._idle.append(process)
        else:
            process.close()
        if isinstance(result, InvalidRequest):
            raise result
        return result

    def _take_process(self) -> _Process:
        with suppress(IndexError):
            while not (process := self._idle.pop()).is_alive:
                process.close()
            return process
        return _Process(self._function)

    def close(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle.pop().close()


def _serve(connection: Connection) -> None:
    function = connection.recv()
    while True:
        arguments, seconds = connection.recv()
        signal.setitimer(signal.ITIMER_PROF, seconds)  # its signal ends the process, even if the caller has gone
        try:
            result = function(*arguments)
        except InvalidRequest as error:
            result = error
        signal.setitimer(signal.ITIMER_PROF, 0)
        connection.send(result)


def main() -> None:
    os.nice(5)  # the ranks come first
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # On a thread, whose stack can be smaller than the main one: what fits here must fit a rank's threads too.
    with suppress(EOFError, ConnectionError), ThreadPoolExecutor(1) as thread:
        thread.submit(_serve, Connection(int(sys.argv[1]))).result()


if __name__ == "__main__":
    main()
