"""Runs lines of JSON through the API, many at a time, and hands over each result as soon as it is finished."""

import queue
import uuid
from collections import deque
from collections.abc import Callable, Generator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from dist_engine.console import ProgressBar, log
from dist_engine.engine.client import Event
from dist_engine.engine.outputs import Delta, join
from dist_engine.errors import EngineError, InvalidRequest
from dist_engine.server.api import Api
from dist_engine.server.decoding import Json, read_object, without_nulls
from dist_engine.server.errors import ApiError
from dist_engine.server.reply import Reply

# Lines under way for each replica. This also bounds what piles up while the output's reader pauses.
_MAX_RUNNING_PER_REPLICA = 4096
# A line keeps its images' pixels until it ends. No further one starts while there are so many for each replica.
_MAX_PIXEL_BYTES_PER_REPLICA = 2 << 30
_LINES_READ_AHEAD = 16  # for a model that takes images


class _PreparedLine(NamedTuple):
    number: int
    content: Any  # the line's JSON, or None if it is not valid
    reply: Reply | EngineError


@dataclass
class _RunningLine:
    content: Any  # the line's JSON
    reply: Reply
    ids: list[int]  # the engine's id of each choice
    deltas: list[list[Delta]]  # for each choice
    num_unfinished: int  # of the choices


class BatchRunner:
    """Runs the lines of one file on the calling thread, and calls `finish` with each one's number and result.

    The engine's events wait in a queue, so `finish` may block for any time.
    """

    def __init__(self, api: Api, defaults: Json, finish: Callable[[int, Json], None], log_causes: bool) -> None:
        """`log_causes` is only for an output that has no room for errors, since an error can quote its request."""
        self._api = api
        self._engine = api.engine
        self._defaults = defaults
        self._finish = finish
        self._log_causes = log_causes
        self._inbox: queue.SimpleQueue[list[tuple[int, Event]]] = queue.SimpleQueue()
        self._running: dict[int, _RunningLine] = {}
        self._pixel_bytes = 0  # of the running lines
        self._stopped = False
        self.failures = 0

    def run(self, lines: Mapping[int, bytes]) -> None:
        """Run lines, given by their numbers. They finish in any order. Raises if the engine fails."""
        num_waiting = len(lines)
        with ProgressBar() as bar, closing(self._prepared(lines)) as waiting:
            while (num_waiting or self._running) and not self._stopped:
                if num_waiting and self._has_room and self._inbox.empty():
                    num_waiting -= 1
                    self._start(*next(waiting))
                else:
                    self._receive()
                done = len(lines) - num_waiting - len(self._running)
                bar.show("generating", done / len(lines), f" ({done} of {len(lines)} done)")
        for running in self._running.values():
            self._engine.abort(running.ids)
        self._receive_remaining()

    def stop(self) -> None:
        """Make `run` return, once it has handed over what is finished. Safe in a signal handler."""
        self._stopped = True
        self._inbox.put([])

    @property
    def _has_room(self) -> bool:
        num_replicas = self._engine.config.dp
        has_few_lines = len(self._running) < _MAX_RUNNING_PER_REPLICA * num_replicas
        return has_few_lines and self._pixel_bytes < _MAX_PIXEL_BYTES_PER_REPLICA * num_replicas

    def _prepared(self, lines: Mapping[int, bytes]) -> Generator[_PreparedLine, None, None]:
        """Yield the lines in their order. With images, which wait for URLs and helpers, threads work ahead."""
        if not self._engine.config.vision:
            yield from map(self._prepare_line, lines.keys(), lines.values())
            return
        ahead: deque[Future[_PreparedLine]] = deque()
        with ThreadPoolExecutor(_LINES_READ_AHEAD) as threads:
            for number, line in lines.items():
                ahead.append(threads.submit(self._prepare_line, number, line))
                if len(ahead) == _LINES_READ_AHEAD:
                    yield ahead.popleft().result()
            while ahead:
                yield ahead.popleft().result()

    def _prepare_line(self, number: int, line: bytes) -> _PreparedLine:
        content = None
        try:
            content = read_object(line)
            return _PreparedLine(number, content, _prepare(self._api, content, self._defaults))
        except EngineError as error:
            return _PreparedLine(number, content, error)

    def _start(self, number: int, content: Any, reply: Reply | EngineError) -> None:
        if isinstance(reply, EngineError):
            self._fail(number, content, reply)
            return
        try:
            ids = self._engine.submit(reply.requests, self._inbox.put, number)
        except EngineError:
            self._receive_remaining()  # what finished before the engine failed
            raise
        self._running[number] = _RunningLine(content, reply, ids, deltas=[[] for _ in ids], num_unfinished=len(ids))
        self._pixel_bytes += _pixel_bytes_of(reply)

    def _remove(self, number: int) -> None:
        self._pixel_bytes -= _pixel_bytes_of(self._running.pop(number).reply)

    def _receive_remaining(self) -> None:
        while not self._inbox.empty():
            self._receive()

    def _receive(self) -> None:
        """Wait for the engine's next events, and finish the lines that they end."""
        for number, event in self._inbox.get():
            if isinstance(event, EngineError):
                raise event
            line = self._running.get(number)
            if line is None:  # another of its choices has failed
                continue
            line.deltas[event.index].append(event)
            if event.finish_reason is not None:
                line.num_unfinished -= 1
            if event.error:
                self._remove(number)
                self._engine.abort(line.ids)
                self._fail(number, line.content, event.error)
            elif not line.num_unfinished:
                self._remove(number)
                self._complete(number, line)

    def _complete(self, number: int, line: _RunningLine) -> None:
        try:
            body = line.reply.evaluated_body(list(map(join, line.deltas)))
        except EngineError as error:
            self._fail(number, line.content, error)
        else:
            self._finish(number, _result(line.content, 200, body))

    def _fail(self, number: int, content: Any, error: EngineError) -> None:
        if self._log_causes:
            escaped = repr(str(error))[1:-1]  # on one line, with no terminal codes
            log.error("Line %d: %s", number, escaped)
        else:
            log.error("Line %d failed. Its result gives the cause", number)
        self.failures += 1
        self._finish(number, _error_result(number, content, error))


def _pixel_bytes_of(reply: Reply) -> int:
    return sum(len(image.pixels) for request in reply.requests for image in request.packed_prompt.images)


def unfinished_result(number: int, line: bytes) -> Json:
    """The result that holds a line's place in the output of a run that ended early."""
    content = None
    with suppress(EngineError):
        content = read_object(line)
    return _error_result(number, content, ApiError(503, "The run ended before this line did.", code="unfinished"))


def _error_result(number: int, content: Any, error: EngineError) -> Json:
    problem = ApiError.of(error)
    return _result(content, problem.status, {"error": problem.body["error"] | {"line": number}})


def _result(content: Any, status: int, body: Json) -> Json:
    """A line's result: the reply's body, which is wrapped as OpenAI's Batch API does if the line was."""
    if not _is_batch_request(content):
        return body
    name = f"batch_req_{uuid.uuid4().hex}"
    response = {"status_code": status, "request_id": name, "body": body}
    return {"id": name, "custom_id": content.get("custom_id"), "response": response, "error": body.get("error")}


def _is_batch_request(content: Any) -> bool:
    return isinstance(content, dict) and "body" in content


def _prepare(api: Api, content: Any, defaults: Json) -> Reply:
    """Prepare a line's request. `defaults` fill in the fields that it leaves out."""
    url = None
    if _is_batch_request(content):
        url = content.get("url")
        content = content["body"]
    elif isinstance(content, str | list):
        content = {"prompt": content}
    if not isinstance(content, dict):
        raise InvalidRequest("A line is a prompt, a request's body, or an OpenAI batch request.")
    if url not in (None, "/v1/completions", "/v1/chat/completions"):
        raise InvalidRequest(f"url {url!r:.100} is not supported. Use /v1/completions or /v1/chat/completions.", "url")
    body = defaults | without_nulls(content) | {"stream": False}
    is_chat = url == "/v1/chat/completions" if url else "messages" in body
    return api.chat(body) if is_chat else api.completion(body)
