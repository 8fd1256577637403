"""Runs lines of JSON through the API, many at a time, and gives their results in order."""

import asyncio
import uuid
from collections import deque
from collections.abc import Callable
from typing import Any

from dist_engine.engine.console import ProgressBar, log
from dist_engine.engine.streams import Stream
from dist_engine.errors import EngineError, InvalidRequest
from dist_engine.server.api import Api
from dist_engine.server.bodies import Json, read_object
from dist_engine.server.errors import ApiError
from dist_engine.server.reply import Reply

# Lines under way for each replica. A slow one holds back the output, but not the work, of this many after it.
_WINDOW = 4096


def run_batch(api: Api, lines: list[tuple[int, bytes]], defaults: Json, write: Callable[[Json], None]) -> int:
    """Returns how many lines failed. Raises if the engine does."""

    async def run_all() -> int:
        tasks: deque[asyncio.Task[tuple[Json, bool]]] = deque()
        waiting, failures = deque(lines), 0
        with ProgressBar() as bar:
            for done in range(1, len(lines) + 1):
                while waiting and len(tasks) < _WINDOW * api.engine.config.dp:
                    tasks.append(asyncio.create_task(_answer(api, *waiting.popleft(), defaults)))
                result, failed = await tasks.popleft()
                if api.engine.failure:
                    raise api.engine.failure
                write(result)
                failures += failed
                bar.show("generating", done / len(lines), f" ({done} of {len(lines)} done)")
        return failures

    return asyncio.run(run_all())


async def _answer(api: Api, number: int, line: bytes, defaults: Json) -> tuple[Json, bool]:
    content: Any = None
    try:
        content = read_object(line)
        reply = _prepare(api, content, defaults)
        with Stream(api.engine, reply.requests) as stream:
            status, body = 200, reply.whole(await reply.gather(stream))
    except EngineError as error:
        problem = ApiError.of(error)
        status, body = problem.status, problem.body
        body["error"]["line"] = number
        if not api.engine.failure:
            log.error("Line %d: %s", number, repr(str(error))[1:-1])
    if _is_batch_request(content):
        name = f"batch_req_{uuid.uuid4().hex}"
        response = {"status_code": status, "request_id": name, "body": body}
        body = {"id": name, "custom_id": content.get("custom_id"), "response": response, "error": body.get("error")}
    return body, status != 200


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
