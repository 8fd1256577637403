"""The shape that Responses and Messages share: one answer in parts, each reasoning, text or a tool call."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import msgspec

from dist_engine.chat.events import Arguments, CallStart, Event, Reasoning, Text
from dist_engine.chat.parsing.parser import ReplyParser
from dist_engine.config.server import ApiSettings
from dist_engine.engine.input_processor import InputProcessor
from dist_engine.engine.outputs import Delta
from dist_engine.errors import InvalidRequest
from dist_engine.server.bodies import Chat, Generation, Json
from dist_engine.server.chat import prepare_turn
from dist_engine.server.reply import Reply


def as_chat(body: Generation, **translated: Any) -> Chat:
    """A chat request of the translated fields that are not None, and otherwise of the body's sampling fields."""
    if body.n not in (None, 1):
        raise InvalidRequest("This API gives one answer. For n, use /v1/chat/completions.", "n")
    if body.prompt_logprobs is not None:
        raise InvalidRequest("This API has no place for prompt_logprobs. Use /v1/chat/completions.", "prompt_logprobs")
    shared = {name: getattr(body, name) for name in Generation.__struct_fields__}
    return Chat(**shared | {name: value for name, value in translated.items() if value is not None})


def function_tool(name: str, description: str | None, parameters: Json | None, strict: bool | None) -> Json:
    """A tool as chat completions write it, which is what chat templates expect."""
    function = {"name": name, "description": description, "parameters": parameters, "strict": strict or None}
    return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


def tool_call(call_id: str, name: str, arguments: str | Json) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def tool_result(call_id: str, text: str) -> Json:
    return {"role": "tool", "tool_call_id": call_id, "content": text}


@dataclass
class Part:
    index: int
    start: Text | Reasoning | CallStart
    pieces: list[str] = field(default_factory=list)
    cut_off: bool = False  # the reply ended within it

    @property
    def text(self) -> str:
        """Of a call, its arguments."""
        return "".join(self.pieces)


def arguments_object(call: Part) -> Json:
    """A call's arguments, where an API needs an object. The values stay as the model wrote them.

    Broken JSON is passed on under a key of its own. As an empty object, it could run a tool with its defaults.
    """
    if not call.text:
        return {}
    try:
        return msgspec.json.decode(call.text, type=dict[str, msgspec.Raw])
    except (msgspec.DecodeError, RecursionError):
        return {} if call.cut_off else {"raw_arguments": call.text}


class PartsReply(Reply):
    """One part is open at a time. A subclass says which events open it, add to it and close it."""

    named_events = True

    def __init__(self, chat: Chat, input_processor: InputProcessor, model: str, settings: ApiSettings) -> None:
        self._turn, requests = prepare_turn(chat, input_processor, settings)
        super().__init__(chat, requests, model)
        self._include_reasoning = chat.include_reasoning
        self._parts: list[Part] = []

    @cached_property
    def _parser(self) -> ReplyParser:
        """Made on first use, since a parser cannot be pickled."""
        return self._turn.parser()

    @abstractmethod
    def _open(self, part: Part) -> Iterable[Json]: ...

    @abstractmethod
    def _add(self, part: Part, text: str) -> Iterable[Json]: ...

    @abstractmethod
    def _close(self, part: Part) -> Iterable[Json]: ...

    @abstractmethod
    def _result(self, last: Delta) -> Json:
        """The plain reply, once every part is closed."""

    def _events(self, delta: Delta) -> Iterator[Json]:
        for event in self._parser.feed(delta.text, delta.token_ids, last=bool(delta.finish_reason)):
            if self._include_reasoning or not isinstance(event, Reasoning):
                yield from self._write(event)
        if delta.finish_reason and self._parts:
            self._parts[-1].cut_off = delta.finish_reason != "stop"
            yield from self._close(self._parts[-1])

    def _write(self, event: Event) -> Iterator[Json]:
        if not (isinstance(event, Arguments) or self._continues_text(event)):
            if self._parts:
                yield from self._close(self._parts[-1])
            self._parts.append(Part(len(self._parts), event))
            yield from self._open(self._parts[-1])
        if not isinstance(event, CallStart):
            self._parts[-1].pieces.append(event.text)
            yield from self._add(self._parts[-1], event.text)

    def _continues_text(self, event: Event) -> bool:
        """Whether the event is more of the text, or of the reasoning, that the open part holds."""
        if isinstance(event, CallStart) or not self._parts:
            return False
        return type(event) is type(self._parts[-1].start)

    def _plain(self, deltas: list[Delta]) -> Json:
        (delta,) = deltas
        for _ in self._events(delta):
            pass
        return self._result(delta)
