"""An API process's life: set up, serve HTTP once the port is open, and end when the engine has."""

import asyncio
import pickle
import socket

from dist_engine.console import start_log
from dist_engine.errors import EngineFailure
from dist_engine.replica.collector import tune_gc
from dist_engine.server.api import Api
from dist_engine.server.http_server import HttpServer
from dist_engine.server.preparation import Preparer
from dist_engine.server.processes.messages import (
    Close,
    ControlAnswer,
    Listening,
    MessageStream,
    ProcessSetup,
    Started,
    ToApiProcess,
    Updates,
)
from dist_engine.server.processes.remote import RemoteControl, RemoteEngine
from dist_engine.server.traffic import Traffic

_HEARTBEAT_SECONDS = 0.25


async def main(index: int, connection: socket.socket) -> None:
    start_log()
    messages = await MessageStream.open(connection, ToApiProcess)
    program = _Program(index, messages, setup=await anext(messages))
    tune_gc()
    messages.send(Started())
    await program.run()


class _Program:
    def __init__(self, index: int, messages: MessageStream, setup: ProcessSetup) -> None:
        input_processor, api_settings, http = pickle.loads(setup.pickled)
        input_processor.open_helpers()
        traffic = Traffic(setup.traffic, setup.num_processes, index)
        self._messages = messages
        self._engine = RemoteEngine(input_processor, messages, traffic, index)
        self._control = RemoteControl(messages, traffic)
        api = Api(self._engine, api_settings, setup.created)
        preparer = Preparer(api.handlers, setup.segments)
        listener = socket.socket(fileno=setup.listener)
        self._server = HttpServer(api, preparer, http, listener, traffic, self._control)
        self._may_serve = asyncio.Event()

    async def run(self) -> None:
        """An error in any task ends the process, which is then replaced."""
        async with asyncio.TaskGroup() as tasks:
            others = [tasks.create_task(self._receive()), tasks.create_task(self._send_heartbeats())]
            await self._may_serve.wait()
            await self._server.serve_until_stopped()
            for task in others:
                task.cancel()

    async def _receive(self) -> None:
        async for message in self._messages:
            match message:
                case Updates():
                    self._engine.on_updates(message)
                case ControlAnswer():
                    self._control.on_answer(message)
                case Listening():
                    self._may_serve.set()
                case Close(cause):
                    await asyncio.to_thread(self._engine.close, EngineFailure(cause))
                    self._server.stop()
                    self._may_serve.set()

    async def _send_heartbeats(self) -> None:
        while True:
            self._control.send_heartbeat()
            await asyncio.sleep(_HEARTBEAT_SECONDS)
