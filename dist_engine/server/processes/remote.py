"""The engine and its `Control`, as an API process sees them. Both belong to the event loop's thread."""

import asyncio
import itertools
import pickle
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from dist_engine.engine.client import EngineClient
from dist_engine.engine.input_processor import InputProcessor
from dist_engine.engine.starter import ToStarter
from dist_engine.errors import EngineError
from dist_engine.server.control import Result
from dist_engine.server.processes.messages import ControlAnswer, ControlCall, Heartbeat, MessageStream, Updates
from dist_engine.server.traffic import Traffic


def _request_ids(index: int, num_processes: int) -> Iterator[int]:
    """Ids that follow the host's clock, since the coordinator takes the lower of two for the older request."""
    microsecond = 0
    while True:
        microsecond = max(microsecond + 1, time.monotonic_ns() // 1000)
        yield microsecond * num_processes + index


class RemoteEngine(EngineClient):
    def __init__(self, input_processor: InputProcessor, messages: MessageStream, traffic: Traffic, index: int) -> None:
        super().__init__(_request_ids(index, len(traffic.processes)))
        self.input_processor = input_processor
        self._messages = messages
        self._traffic = traffic

    def _send(self, message: ToStarter) -> None:
        self._messages.send(message)
        self._traffic.local.choices = self.open_choices

    def on_updates(self, updates: Updates) -> None:
        for request_id in updates.accepted:
            self._on_accepted(request_id)
        self._deliver(updates.outputs)
        self._traffic.local.choices = self.open_choices

    def close(self, error: EngineError) -> None:
        """End every open choice with this error."""
        self._fail(error)
        self._close_helpers()


class RemoteControl:
    """A `ControlCaller`."""

    def __init__(self, messages: MessageStream, traffic: Traffic) -> None:
        self._messages = messages
        self._traffic = traffic
        self._ids = itertools.count()
        self._open: dict[int, asyncio.Future[bytes]] = {}

    def send_heartbeat(self) -> None:
        responses = self._traffic.responses
        self._messages.send(Heartbeat(list(responses.items())))
        responses.clear()

    async def call(self, method: Callable[..., Awaitable[Result]], *arguments: Any) -> Result:
        self.send_heartbeat()  # so that the metrics count all that this process has answered
        call_id = next(self._ids)
        self._open[call_id] = asyncio.get_running_loop().create_future()
        self._messages.send(ControlCall(call_id, pickle.dumps((method, arguments))))
        try:
            outcome = pickle.loads(await self._open[call_id])
        finally:
            del self._open[call_id]
        if isinstance(outcome, EngineError):
            raise outcome
        return outcome

    def on_answer(self, answer: ControlAnswer) -> None:
        future = self._open.get(answer.call_id)
        if future and not future.done():  # or its caller has been cancelled
            future.set_result(answer.pickled)
