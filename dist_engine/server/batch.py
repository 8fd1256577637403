"""Runs lines of JSON through the API, many at a time, and hands over each result as soon as it is finished."""

import queue
import uuid
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from dist_engine.console import ProgressBar, log
from dist_engine.engine.core import Event
from dist_engine.engine.outputs import Delta, join
from dist_engine.errors import EngineError, InvalidRequest
from dist_engine.server.api import Api
from dist_engine.server.bodies import Json, read_object
from dist_engine.server.errors import ApiError
from dist_engine.server.reply import Reply

# Lines under way for each replica. This also bounds what piles up while the output's reader pauses.
_WINDOW = 4096


@dataclass
class _RunningLine:
    content: Any
    reply: Reply
    ids: list[int]
    deltas: list[list[Delta]]  # for each choice
    unfinished: int


class BatchRunner:
    """Works on the calling thread. The engine's events wait in a queue, so `finish` may block for any time."""

    def __init__(self, api: Api, defaults: Json, finish: Callable[[int, Json], None], log_causes: bool) -> None:
        """An error can quote its request, so `log_causes` is only for an output that has no room for errors."""
        self._api = api
        self._engine = api.engine
        self._defaults = defaults
        self._finish = finish
        self._log_causes = log_causes
        self._inbox: queue.SimpleQueue[list[tuple[int, Event]]] = queue.SimpleQueue()
        self._running: dict[int, _RunningLine] = {}
        self._stopped = False
        self.failures = 0

    def run(self, lines: Mapping[int, bytes]) -> None:
        """Calls `finish` with each line's number and result, in any order. Raises if the engine fails."""
        waiting = deque(lines.items())
        window = _WINDOW * self._engine.config.dp
        with ProgressBar() as bar:
            while (waiting or self._running) and not self._stopped:
                if waiting and len(self._running) < window and self._inbox.empty():
                    self._start(*waiting.popleft())
                else:
                    self._receive()
                done = len(lines) - len(waiting) - len(self._running)
                bar.show("generating", done / len(lines), f" ({done} of {len(lines)} done)")
        for line in self._running.values():
            self._engine.abort(line.ids)
        while not self._inbox.empty():
            self._receive()

    def stop(self) -> None:
        """Make `run` return, once it has handed over what is finished. Safe in a signal handler."""
        self._stopped = True
        self._inbox.put([])

    def _start(self, number: int, line: bytes) -> None:
        content = None
        try:
            content = read_object(line)
            reply = _prepare(self._api, content, self._defaults)
        except EngineError as error:
            self._fail(number, content, error)
            return
        try:
            ids = self._engine.submit(reply.requests, self._inbox.put, number)
        except EngineError:
            while not self._inbox.empty():  # what finished before the engine failed
                self._receive()
            raise
        self._running[number] = _RunningLine(content, reply, ids, [[] for _ in ids], len(ids))

    def _receive(self) -> None:
        for number, event in self._inbox.get():
            if isinstance(event, EngineError):
                raise event
            if (line := self._running.get(number)) is None:  # another of its choices has failed
                continue
            line.deltas[event.index].append(event)
            if event.finish_reason is not None:
                line.unfinished -= 1
            if event.error:
                self._engine.abort(self._running.pop(number).ids)
                self._fail(number, line.content, event.error)
            elif not line.unfinished:
                self._complete(number, self._running.pop(number))

    def _complete(self, number: int, line: _RunningLine) -> None:
        try:
            body = line.reply.whole(list(map(join, line.deltas)))
        except EngineError as error:
            self._fail(number, line.content, error)
        else:
            self._finish(number, _result(line.content, 200, body))

    def _fail(self, number: int, content: Any, error: EngineError) -> None:
        if self._log_causes:
            log.error("Line %d: %s", number, repr(str(error))[1:-1])
        else:
            log.error("Line %d failed. Its result gives the cause", number)
        self.failures += 1
        self._finish(number, _error_result(number, content, error))


def unfinished_result(number: int, line: bytes) -> Json:
    """Holds a line's place in the output of a run that ended early."""
    content = None
    with suppress(EngineError):
        content = read_object(line)
    return _error_result(number, content, ApiError(503, "The run ended before this line did.", code="unfinished"))


def _error_result(number: int, content: Any, error: EngineError) -> Json:
    problem = ApiError.of(error)
    return _result(content, problem.status, {"error": problem.body["error"] | {"line": number}})


def _result(content: Any, status: int, body: Json) -> Json:
    if not _is_batch_request(content):
        return body
    name = f"batch_req_{uuid.uuid4().hex}"
    response = {"status_code": status, "request_id": name, "body": body}
    return {"id": name, "custom_id": content.get("custom_id"), "response": response, "error": body.get("error")}


def _is_batch_request(content: Any) -> bool:
    return isinstance(content, dict) and "body" in content


def _prepare(api: Api, content: Any, defaults: Json) -> Reply:
    url = None
    if _is_batch_request(content):
        url, content = content.get("url"), content["body"]
    elif isinstance(content, str | list):
        content = {"prompt": content}
    if not isinstance(content, dict):
        raise InvalidRequest("A line is a prompt, a request's body, or an OpenAI batch request.")
    body = defaults | {name: value for name, value in content.items() if value is not None} | {"stream": False}
    if url not in (None, "/v1/completions", "/v1/chat/completions"):
        raise InvalidRequest(f"url {url!r:.100} is not supported. Use /v1/completions or /v1/chat/completions.", "url")
    return api.chat(body) if ("chat" in url if url else "messages" in body) else api.completion(body)
