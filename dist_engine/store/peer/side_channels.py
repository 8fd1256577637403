"""The decode server's ends of the side channels: a connection to each prefill store that it has used."""

import asyncio
import itertools
from typing import TypeVar

import msgspec
import zmq
import zmq.asyncio
from msgspec import msgpack

from dist_engine.executors.channels import Keys
from dist_engine.executors.host_protocol import open_host_socket
from dist_engine.store.peer.messages import Answer, Borrow, Declined, Find, Found, GiveBack, Lent, Question
from dist_engine.store.peer.nixl_process import TransferFailed

T = TypeVar("T", Found, Lent)

ANSWER_SECONDS = 3.0


class SideChannel:
    """One connection. Once it is lost it stays closed, and its open questions fail at once."""

    def __init__(self, context: zmq.asyncio.Context, endpoint: str, keys: Keys) -> None:
        socket = open_host_socket(context, zmq.DEALER, endpoint, keys)
        assert isinstance(socket, zmq.asyncio.Socket)
        socket.reconnect_ivl = -1
        self._socket = socket
        self._losses = socket.get_monitor_socket(zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED)
        self._numbers = itertools.count()
        self._waiting: dict[int, asyncio.Future[Found | Lent | Declined]] = {}
        socket.connect(endpoint)
        self._tasks = [asyncio.create_task(self._receive()), asyncio.create_task(self._await_loss())]

    @property
    def is_closed(self) -> bool:
        return self._socket.closed

    async def ask(self, content: Find | Borrow, kind: type[T]) -> T:
        number = next(self._numbers)
        pending = self._waiting[number] = asyncio.get_running_loop().create_future()
        # A host that has vanished sends no reset, and its successor at the address needs a new connection.
        timer = pending.get_loop().call_later(ANSWER_SECONDS, self.close, f"no answer in {ANSWER_SECONDS:g} s")
        try:
            await self._send(Question(number, content))
            answer = await pending
        finally:
            timer.cancel()
            self._waiting.pop(number, None)
        if isinstance(answer, Declined):
            raise TransferFailed(answer.reason)
        assert isinstance(answer, kind)
        return answer

    async def give_back(self, loan: int) -> None:
        await self._send(Question(next(self._numbers), GiveBack(loan)))

    async def _send(self, question: Question) -> None:
        try:
            await self._socket.send(msgpack.encode(question), zmq.DONTWAIT)
        except zmq.ZMQError:
            self.close("the connection failed")

    async def _receive(self) -> None:
        while True:
            try:
                answer = msgpack.decode(await self._socket.recv(), type=Answer)
            except msgspec.DecodeError:
                return self.close("it runs another version")
            if answer.number in self._waiting:
                self._waiting.pop(answer.number).set_result(answer.content)

    async def _await_loss(self) -> None:
        await self._losses.recv_multipart()
        self.close("the connection failed")

    def close(self, reason: str) -> None:
        while self._waiting:
            _, pending = self._waiting.popitem()
            pending.set_result(Declined(reason))
        if self.is_closed:
            return
        for task in self._tasks:
            task.cancel()
        self._socket.disable_monitor()  # an event that nothing receives would block ZeroMQ's thread for good
        self._losses.close(linger=0)
        self._socket.close()


class SideChannels:
    """Only addresses from tickets that have been verified may be given to it."""

    def __init__(self, context: zmq.asyncio.Context, keys: Keys) -> None:
        self._context = context
        self._keys = keys
        self._channels: dict[str, SideChannel] = {}  # by endpoint

    def to(self, endpoint: str) -> SideChannel:
        self._channels = {known: channel for known, channel in self._channels.items() if not channel.is_closed}
        if endpoint not in self._channels:
            self._channels[endpoint] = SideChannel(self._context, endpoint, self._keys)
        return self._channels[endpoint]
