"""What passes between a helper process and its parent. Each message is a pickle, after its length."""

import pickle
import signal
import socket
import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from dist_engine.errors import EngineError

_LENGTH = struct.Struct("!Q")
# Ends a call's time slice: the helper's own timer sends it, or the parent once the call is cancelled.
INTERRUPT_SIGNAL = signal.SIGVTALRM


class SliceEnded(EngineError):
    """A call used up its slice of CPU time, and was interrupted."""


@dataclass(frozen=True)
class HelperSetup:
    """The first message to a new process. The fields are `ProcessPool`'s arguments."""

    setup: Callable[[], Any] | None
    memory_bytes: int
    niceness: int


@dataclass(frozen=True)
class PoolCall:
    """Asks a process to run a function. The fields are the arguments of `ProcessPool.submit`."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    cpu_seconds: float
    slice_seconds: float | None


@dataclass(frozen=True)
class Returned:
    value: Any


@dataclass(frozen=True)
class Raised:
    """The function raised an `EngineError`.

    The error travels in parts, because unpickling it would call its constructor, whose arguments differ by subclass.
    """

    kind: type[EngineError]
    args: tuple[Any, ...]
    attributes: dict[str, Any]

    def rebuild(self) -> EngineError:
        error = self.kind.__new__(self.kind)
        error.args = self.args
        vars(error).update(self.attributes)
        return error


@dataclass(frozen=True)
class Crashed:
    """Any other exception was raised, and the process ends. The message is left out, since it can quote a request."""

    kind: str  # the name of the exception's class
    place: str  # file and line


class Channel:
    """Sends and receives messages on one end of a socket pair.

    If the socket has a timeout, `on_wait` is called each time that it expires, and can raise to give up.
    """

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection

    def send(self, message: Any, on_wait: Callable[[], None] = lambda: None) -> None:
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        unsent = memoryview(_LENGTH.pack(len(data)) + data)
        while unsent:
            try:
                count = self._connection.send(unsent, socket.MSG_NOSIGNAL)
            except TimeoutError:
                on_wait()
                continue
            unsent = unsent[count:]

    def receive(self, on_wait: Callable[[], None] = lambda: None) -> Any:
        (length,) = _LENGTH.unpack(self._read(_LENGTH.size, on_wait))
        return pickle.loads(self._read(length, on_wait))

    def _read(self, length: int, on_wait: Callable[[], None]) -> bytearray:
        data = bytearray(length)
        unfilled = memoryview(data)
        while unfilled:
            try:
                count = self._connection.recv_into(unfilled)
            except TimeoutError:
                on_wait()
                continue
            if count == 0:
                raise ConnectionResetError
            unfilled = unfilled[count:]
        return data

    def close(self) -> None:
        self._connection.close()
