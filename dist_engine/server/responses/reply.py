"""Writes the reply to a Responses request, whole or as events."""

import time
from collections.abc import Iterable, Iterator
from typing import Any

from msgspec import structs

from dist_engine.config.server import ApiSettings
from dist_engine.engine.input_processor import InputProcessor
from dist_engine.engine.outputs import Delta
from dist_engine.server.decoding import Json
from dist_engine.server.errors import ApiError
from dist_engine.server.parts import PartsReply, ReplyPart
from dist_engine.server.responses.body import Responses
from dist_engine.server.responses.items import Item, item_for
from dist_engine.server.responses.request import chat_of

# The request's fields that a response repeats.
_ECHOED = (
    *("instructions", "max_output_tokens", "tools", "tool_choice", "parallel_tool_calls"),
    *("reasoning", "truncation", "metadata"),
)


class ResponsesReply(PartsReply):
    """The reply to a Responses request. Each part is an output item."""

    id_prefix = "resp_"

    def __init__(self, body: Responses, input_processor: InputProcessor, model: str, settings: ApiSettings) -> None:
        chat, self._toolbox = chat_of(body)
        super().__init__(chat, input_processor, model, settings)
        self._body = structs.replace(body, input="")  # the conversation is large, and not needed again
        self._sequence_number = -1  # of the last event
        self._items: list[Item] = []  # one for each part
        self._output: list[Json] = []  # the items that are done

    def _event(self, type: str, **fields: Any) -> Json:
        """Make the stream's next event, which takes the next sequence number."""
        self._sequence_number += 1
        return {"type": type, "sequence_number": self._sequence_number, **fields}

    def _item_events(self, part: ReplyPart, events: Iterable[Json]) -> Iterator[Json]:
        for event in events:
            yield self._event(**event, item_id=self._items[part.index].id, output_index=part.index)

    def _open(self, part: ReplyPart) -> Iterator[Json]:
        item = item_for(part, self._toolbox)
        self._items.append(item)
        yield self._event("response.output_item.added", output_index=part.index, item=item.json("in_progress"))
        yield from self._item_events(part, item.open())

    def _add(self, part: ReplyPart, text: str) -> Iterator[Json]:
        return self._item_events(part, self._items[part.index].add(text))

    def _close(self, part: ReplyPart) -> Iterator[Json]:
        item = self._items[part.index]
        yield from self._item_events(part, item.close())
        self._output.append(item.json("incomplete" if part.cut_off else "completed"))
        yield self._event("response.output_item.done", output_index=part.index, item=self._output[-1])

    def first_events(self) -> Iterable[Json]:
        response = self._response("in_progress")
        return [self._event(kind, response=response) for kind in ("response.created", "response.in_progress")]

    def _events(self, delta: Delta) -> Iterator[Json]:
        yield from super()._events(delta)
        if delta.finish_reason:
            response = self._result(delta)
            yield self._event(f"response.{response['status']}", response=response)

    def error_events(self, error: ApiError) -> Iterable[Json]:
        cause = {"code": "server_error" if error.status >= 500 else "invalid_prompt", "message": str(error)}
        return [
            self._event("error", **cause, param=error.param),
            self._event("response.failed", response=self._response("failed") | {"error": cause}),
        ]

    def _result(self, last: Delta) -> Json:
        usage = {
            "input_tokens": self._prompt_tokens,
            "input_tokens_details": {"cached_tokens": self._cached_tokens, "cache_write_tokens": 0},
            "output_tokens": self._output_tokens,
            "output_tokens_details": {"reasoning_tokens": self._parser.reasoning_tokens},
            "total_tokens": self._prompt_tokens + self._output_tokens,
        }
        if last.finish_reason == "stop" or self._body.prompt_cache_options.prewarm:
            return self._response("completed") | {"usage": usage, "completed_at": int(time.time())}
        reason = "max_output_tokens" if last.finish_reason == "length" else None
        return self._response("incomplete") | {"usage": usage, "incomplete_details": {"reason": reason}}

    def _response(self, status: str) -> Json:
        params = self.requests[0].params
        return {
            "id": self.id,
            "object": "response",
            "created_at": self._created,
            "model": self._model,
            "status": status,
            "output": list(self._output),
            **dict.fromkeys(("usage", "error", "incomplete_details", "completed_at", "previous_response_id")),
            **{name: getattr(self._body, name) for name in _ECHOED},
            "text": {"format": self._body.text.format or {"type": "text"}},
            "temperature": params.temperature,
            "top_p": params.top_p,
            "store": False,
            "background": False,
        }
