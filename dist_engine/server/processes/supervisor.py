"""Keeps the API processes running: starts them, answers their messages, and replaces one that dies or freezes."""

import asyncio
import pickle
from collections.abc import Callable
from contextlib import suppress

from dist_engine.console import log
from dist_engine.engine.core import Engine
from dist_engine.errors import EngineError, EngineFailure, quote
from dist_engine.server.control import Control
from dist_engine.server.processes.child import ApiProcess
from dist_engine.server.processes.messages import (
    Close,
    ControlAnswer,
    ControlCall,
    FromApiProcess,
    Heartbeat,
    Listening,
    ProcessSetup,
    Started,
)
from dist_engine.server.processes.relay import Relay
from dist_engine.server.traffic import Traffic

MAX_SILENT_SECONDS = 30.0
_TICK_SECONDS = 0.25
_FIRST_BACKOFF = 0.25
_MAX_BACKOFF = 30.0
# The server ends once every process has failed to start so many times in a row, since it then serves nobody.
_MAX_FAILED_STARTS = 3
# For a process to send its last errors and its last spans.
_EXIT_SECONDS = 8.0


class Supervisor:
    """Runs on the main thread's event loop. `on_ready` opens the port, once every process has started."""

    def __init__(
        self,
        engine: Engine,
        relay: Relay,
        control: Control,
        traffic: Traffic,
        setup: ProcessSetup,
        on_ready: Callable[[], None],
    ) -> None:
        self._engine = engine
        self._relay = relay
        self._control = control
        self._traffic = traffic
        self._setup = setup
        self._on_ready = on_ready
        self._processes: dict[int, ApiProcess] = {}  # the living ones, by index
        self._failed_starts = [0] * setup.num_processes  # in a row
        self._is_listening = False
        self._stopping = asyncio.Event()
        self._calls: set[asyncio.Task[None]] = set()

    async def serve_until_stopped(self) -> None:
        """Returns once every process has ended. Raises if they cannot be started."""
        self._relay.connect(self._engine.starter)
        try:
            async with asyncio.TaskGroup() as tasks:
                keepers = [tasks.create_task(self._keep_running(index)) for index in range(self._setup.num_processes)]
                others = [tasks.create_task(self._relay.run()), tasks.create_task(self._kill_frozen())]
                await self._stopping.wait()
                await asyncio.wait(keepers, timeout=_EXIT_SECONDS)
                for task in keepers + others:
                    task.cancel()
        except* EngineError as errors:
            raise errors.exceptions[0] from None

    def stop(self) -> None:
        """Call this once the engine is closed."""
        self._stopping.set()
        self._relay.flush()
        for process in self._processes.values():
            if process.has_started:
                process.messages.send(Close(str(self._engine.failure)))
            else:
                process.kill()

    async def _keep_running(self, index: int) -> None:
        while not self._stopping.is_set():
            cause = await self._run_process(index)
            if self._stopping.is_set():
                return
            if not self._is_listening or min(self._failed_starts) >= _MAX_FAILED_STARTS:
                raise EngineFailure(f"{cause}, so the server ends.")
            backoff = min(_FIRST_BACKOFF * 2 ** min(self._failed_starts[index], 16), _MAX_BACKOFF)
            log.warning("%s. It will restart in %g s", cause, backoff)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stopping.wait(), backoff)
            self._traffic.processes[index].restarts += 1

    async def _run_process(self, index: int) -> str:
        """Start a process, and serve it until it ends. Returns a sentence on how that came about."""
        self._failed_starts[index] += 1  # until it reports otherwise
        try:
            process = await ApiProcess.start(index, self._setup)
        except OSError as error:
            return f"API process {index} could not be started ({error.strerror})"
        record = self._traffic.processes[index]
        record.pid = process.pid
        self._processes[index] = process
        if self._stopping.is_set():
            process.kill()
        try:
            async for message in process.messages:
                self._handle(index, process, message)
        finally:
            del self._processes[index]
            self._relay.abort_all_of(process.messages)
            how = await process.close()
            record.clear()
        phase = "serving" if process.has_started else "starting"
        return f"API process {index} (pid {process.pid}) {how} while {phase}"

    def _handle(self, index: int, process: ApiProcess, message: FromApiProcess) -> None:
        process.silent_seconds = 0
        match message:
            case Heartbeat(responses):
                self._traffic.responses.update(dict(responses))
            case Started():
                self._on_started(index, process)
            case ControlCall():
                call = asyncio.create_task(self._answer(process, message))
                self._calls.add(call)
                call.add_done_callback(self._calls.discard)
            case _:
                self._relay.handle(process.messages, message)

    def _on_started(self, index: int, process: ApiProcess) -> None:
        """The port opens only when all have started, or the first would get every connection of a waiting client."""
        process.has_started = True
        self._failed_starts[index] = 0
        if self._is_listening:
            log.info("API process %d is ready", index)
            process.messages.send(Listening())
        elif not any(self._failed_starts):
            self._is_listening = True
            self._on_ready()
            for started in self._processes.values():
                started.messages.send(Listening())

    async def _answer(self, process: ApiProcess, call: ControlCall) -> None:
        method, arguments = pickle.loads(call.pickled)
        try:
            outcome = await self._control.call(method, *arguments)
        except EngineError as error:
            outcome = error
        except Exception as error:
            log.exception("A call from an API process failed")
            outcome = EngineFailure(quote(error))
        process.messages.send(ControlAnswer(call.call_id, pickle.dumps(outcome)))

    async def _kill_frozen(self) -> None:
        """Kill a process that has long been silent, since its outputs would pile up here.

        The time is counted in ticks, so that a suspension of this process is not held against the others.
        """
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            for index, process in self._processes.items():
                process.silent_seconds += _TICK_SECONDS
                limit = MAX_SILENT_SECONDS if process.has_started else self._engine.config.settings.startup_timeout
                if process.silent_seconds > limit:
                    log.warning("API process %d has been silent for %g s, and is killed", index, limit)
                    process.silent_seconds = 0
                    process.kill()
