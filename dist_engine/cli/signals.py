"""SIGINT and SIGTERM end a command by unwinding it, once."""

import atexit
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

_STOPS = (signal.SIGINT, signal.SIGTERM)
_GRACE_SECONDS = 10


class _Stopped(KeyboardInterrupt):
    """Raised by a stop signal.

    If a plain KeyboardInterrupt passed through `exec`, CPython would end by SIGINT even though it was caught.
    """


class StopSignals:
    """Makes both signals raise `_Stopped`. One soon after the first is ignored, so that the clean-up can finish."""

    def __init__(self) -> None:
        self.first: int | None = None  # the first signal that came
        self._ignore_until = 0.0
        for number in _STOPS:  # SIGINT too, since a shell's background job starts with it ignored
            signal.signal(number, self._handle)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self.first = self.first or number
        if time.monotonic() >= self._ignore_until:
            self._ignore_until = time.monotonic() + _GRACE_SECONDS
            raise _Stopped

    def ignore(self) -> None:
        """Ignore all later signals, since the command has ended."""
        self._ignore_until = float("inf")
        for number in _STOPS:  # Python drops its handlers while it exits, and a signal would then change the status
            atexit.register(signal.signal, number, signal.SIG_IGN)


@contextmanager
def postponed(wind_up: Callable[[], None]) -> Iterator[None]:
    """A stop signal calls `wind_up`, and takes effect when the block ends, so that it tears no write.

    A block that is stuck, as on a reader that never reads, is interrupted after the grace period.
    """
    received: list[int] = []

    def note(number: int, frame: FrameType | None) -> None:
        if not received:
            received.append(number)
            signal.alarm(_GRACE_SECONDS)
            wind_up()

    def give_up(number: int, frame: FrameType | None) -> None:
        raise _Stopped

    handlers = {signal.SIGALRM: give_up} | dict.fromkeys(_STOPS, note)
    earlier = {number: signal.signal(number, handler) for number, handler in handlers.items()}
    try:
        yield
    finally:
        signal.alarm(0)
        for number, handler in earlier.items():
            signal.signal(number, handler)
        if received:
            signal.raise_signal(received[0])
