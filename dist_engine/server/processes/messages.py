"""What passes between the front process and an API process. Each message is msgpack, after its length."""

import asyncio
import pickle
import socket
import struct
from typing import Any, Self

from msgspec import Struct, msgpack

from dist_engine.config.server import ServerSettings
from dist_engine.engine.starter import ToStarter
from dist_engine.protocol import Output
from dist_engine.server.api import Api
from dist_engine.server.preparation import share_segments
from dist_engine.server.traffic import ResponseKind, Traffic

_LENGTH = struct.Struct("!Q")
_READ_AHEAD_BYTES = 1 << 20


# To an API process.


class ProcessSetup(Struct, tag=True):
    """The first message. It holds the tokenizer and the template, so a replacement needs no file that may be gone."""

    pickled: bytes  # the `InputProcessor`, `ApiSettings` and `ServerSettings`
    created: int  # the time that /v1/models gives
    num_processes: int
    # Descriptors, which the process inherits under the same numbers.
    listener: int
    traffic: int
    segments: int | None

    @classmethod
    def of(cls, api: Api, http: ServerSettings, listener: socket.socket, traffic: Traffic) -> Self:
        input_processor = api.engine.input_processor
        return cls(
            pickled=pickle.dumps((input_processor, api.settings, http)),
            created=api.created,
            num_processes=len(traffic.processes),
            listener=listener.fileno(),
            traffic=traffic.descriptor,
            segments=share_segments(api.handlers),
        )

    @property
    def descriptors(self) -> list[int]:
        return [descriptor for descriptor in (self.listener, self.traffic, self.segments) if descriptor is not None]


class Listening(Struct, tag=True):
    """The port is open, so the process can accept connections."""


class Updates(Struct, tag=True):
    """What has become of the process's requests since the last such message."""

    accepted: list[int] = []
    outputs: list[Output] = []


class ControlAnswer(Struct, tag=True):
    call_id: int
    pickled: bytes  # the result, or an `EngineError`


class Close(Struct, tag=True):
    """The engine has ended. The process fails its requests with this cause, and exits."""

    cause: str


# From an API process.


class Started(Struct, tag=True):
    """The process is set up, and waits for `Listening`."""


class ControlCall(Struct, tag=True):
    call_id: int
    pickled: bytes  # a method of `Control`, and its arguments


class Heartbeat(Struct, tag=True):
    """The process's event loop is running. It has sent these responses since its last heartbeat."""

    responses: list[tuple[ResponseKind, int]]


ToApiProcess = ProcessSetup | Listening | Updates | ControlAnswer | Close
FromApiProcess = ToStarter | Started | ControlCall | Heartbeat


class MessageStream:
    """One end of a socket pair, on an event loop. Sending never waits, so neither end can hold up the other."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, incoming: Any) -> None:
        self._reader = reader
        self._writer = writer
        self._decoder = msgpack.Decoder(incoming)

    @classmethod
    async def open(cls, connection: socket.socket, incoming: Any) -> Self:
        """`incoming` is the type of the messages that this end receives."""
        reader, writer = await asyncio.open_unix_connection(sock=connection, limit=_READ_AHEAD_BYTES)
        return cls(reader, writer, incoming)

    def send(self, message: ToApiProcess | FromApiProcess) -> None:
        """Queue a message. If the other process has ended, it is dropped."""
        if not self._writer.is_closing():
            data = msgpack.encode(message)
            self._writer.write(_LENGTH.pack(len(data)) + data)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        """The next message. The iteration ends when the other process has."""
        try:
            (length,) = _LENGTH.unpack(await self._reader.readexactly(_LENGTH.size))
            return self._decoder.decode(await self._reader.readexactly(length))
        except (asyncio.IncompleteReadError, ConnectionError):
            raise StopAsyncIteration from None

    def close(self) -> None:
        self._writer.transport.abort()
