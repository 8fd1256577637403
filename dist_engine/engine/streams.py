"""Carries deltas from the engine's thread to readers on an event loop."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from dist_engine.engine.client import EngineClient, Event
from dist_engine.engine.input_processor import TokenizedRequest
from dist_engine.engine.outputs import Delta, join
from dist_engine.errors import EngineError, EngineFailure

MAX_BACKLOG = 65536  # tokens that may wait for a reader


@dataclass(frozen=True)
class _LoopSink:
    """Hands events to an event loop. The sinks of one loop are equal, so the engine wakes that loop once a step."""

    loop: asyncio.AbstractEventLoop

    def __call__(self, events: list[tuple["Stream", Event]]) -> None:
        _call_on(self.loop, _distribute, events)


def _call_on(loop: asyncio.AbstractEventLoop, function: Callable[..., None], *arguments: Any) -> None:
    with suppress(RuntimeError):  # the loop is closed, and its readers are gone
        loop.call_soon_threadsafe(function, *arguments)


def _distribute(events: list[tuple["Stream", Event]]) -> None:
    for stream, event in events:
        stream.put(event)


class Stream:
    """Runs requests while it is entered. Each iteration gives one delta for each choice that has gained anything."""

    def __init__(self, engine: EngineClient, requests: list[TokenizedRequest], replica: int | None = None) -> None:
        self._engine = engine
        self._requests = requests
        self._replica = replica
        self._ids: list[int] = []
        self._is_accepted = False
        self._pending: dict[int, list[Delta]] = {}  # by choice
        self._backlog = 0  # tokens in those deltas
        self._unfinished = sum(request.params.n for request in requests)
        self._error: EngineError | None = None
        self._changed = asyncio.Event()

    def __enter__(self) -> "Stream":
        loop = asyncio.get_running_loop()
        on_accepted = partial(_call_on, loop, self._note_accepted)
        self._ids = self._engine.submit(self._requests, _LoopSink(loop), self, self._replica, on_accepted)
        return self

    def __exit__(self, *_: Any) -> None:
        self._engine.abort(self._ids)

    def _note_accepted(self) -> None:
        self._is_accepted = True
        self._changed.set()

    async def wait_until_accepted(self) -> None:
        """Return once a replica has taken the requests. Raises the error that ends them before that."""
        while not (self._is_accepted or self._pending or self._error):
            self._changed.clear()
            await self._changed.wait()
        if self._is_accepted:
            return
        if self._error:
            raise self._error
        for deltas in self._pending.values():
            if deltas[-1].error:
                raise deltas[-1].error

    def put(self, event: Event) -> None:
        """Take an event from the engine, on the loop's thread."""
        if isinstance(event, EngineError):
            self.fail(event)
        elif self._backlog >= MAX_BACKLOG:
            self._pending.clear()
            self.fail(EngineFailure(f"The reader fell more than {MAX_BACKLOG} tokens behind, so the request ended."))
        else:
            self._pending.setdefault(event.index, []).append(event)
            self._backlog += len(event.token_ids)
            self._changed.set()

    def fail(self, error: EngineError) -> None:
        """Stop the work now. The reader gets what is pending, and then the error."""
        self._error = self._error or error
        self._engine.abort(self._ids)
        self._changed.set()

    def __aiter__(self) -> "Stream":
        return self

    async def __anext__(self) -> list[Delta]:
        if not self._unfinished:
            raise StopAsyncIteration
        while not self._pending:
            if self._error:
                raise self._error
            self._changed.clear()
            await self._changed.wait()
        deltas = [join(choice_deltas) for choice_deltas in self._pending.values()]
        self._pending = {}
        self._backlog = 0
        self._unfinished -= sum(1 for delta in deltas if delta.finish_reason)
        return deltas
