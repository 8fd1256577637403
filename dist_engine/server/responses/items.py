"""The output items of a response. Each kind knows its JSON, and the events that stream its content."""

import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator

from dist_engine.chat import events
from dist_engine.server.decoding import Json
from dist_engine.server.parts import ReplyPart, arguments_object
from dist_engine.server.responses.custom_input import CustomInput
from dist_engine.server.responses.tools import Callee, CallKind, ResponsesToolbox


class Item(ABC):
    """One part of a reply, as an output item. `open`, `add` and `close` give the events that stream its content.

    Those lack the fields that all events share: the sequence number, the item's id and its index.
    """

    id_prefix: str

    def __init__(self, part: ReplyPart) -> None:
        self.id = f"{self.id_prefix}_{uuid.uuid4().hex}"
        self._part = part

    @abstractmethod
    def json(self, status: str) -> Json: ...

    def open(self) -> Iterator[Json]:
        yield from ()

    def add(self, text: str) -> Iterator[Json]:
        yield from ()

    def close(self) -> Iterator[Json]:
        yield from ()


class _TextItem(Item):
    """An item with one content part."""

    @abstractmethod
    def _content(self) -> Json: ...

    def _contents(self, status: str) -> list[Json]:
        return [] if status == "in_progress" else [self._content()]

    def open(self) -> Iterator[Json]:
        yield {"type": "response.content_part.added", "content_index": 0, "part": self._content()}

    def close(self) -> Iterator[Json]:
        yield {"type": "response.content_part.done", "content_index": 0, "part": self._content()}


class _MessageItem(_TextItem):
    id_prefix = "msg"

    def json(self, status: str) -> Json:
        content = self._contents(status)
        return {"id": self.id, "status": status, "type": "message", "role": "assistant", "content": content}

    def _content(self) -> Json:
        return {"type": "output_text", "text": self._part.text, "annotations": [], "logprobs": []}

    def add(self, text: str) -> Iterator[Json]:
        yield {"type": "response.output_text.delta", "content_index": 0, "delta": text, "logprobs": []}

    def close(self) -> Iterator[Json]:
        yield {"type": "response.output_text.done", "content_index": 0, "text": self._part.text, "logprobs": []}
        yield from super().close()


class _ReasoningItem(_TextItem):
    id_prefix = "rs"

    def json(self, status: str) -> Json:
        return {"id": self.id, "status": status, "type": "reasoning", "summary": [], "content": self._contents(status)}

    def _content(self) -> Json:
        return {"type": "reasoning_text", "text": self._part.text}

    def add(self, text: str) -> Iterator[Json]:
        yield {"type": "response.reasoning_text.delta", "content_index": 0, "delta": text}

    def close(self) -> Iterator[Json]:
        yield {"type": "response.reasoning_text.done", "content_index": 0, "text": self._part.text}
        yield from super().close()


class _CallItem(Item):
    def __init__(self, part: ReplyPart, call_id: str, callee: Callee) -> None:
        super().__init__(part)
        self._call_id = call_id
        self._callee = callee

    def _head(self, status: str) -> Json:
        return {"id": self.id, "status": status, "type": self._callee.kind.value, "call_id": self._call_id}

    def _name(self) -> Json:
        if self._callee.namespace is None:
            return {"name": self._callee.name}
        return {"name": self._callee.name, "namespace": self._callee.namespace}


class _FunctionCallItem(_CallItem):
    id_prefix = "fc"

    def json(self, status: str) -> Json:
        return {**self._head(status), **self._name(), "arguments": self._part.text}

    def add(self, text: str) -> Iterator[Json]:
        yield {"type": "response.function_call_arguments.delta", "delta": text}

    def close(self) -> Iterator[Json]:
        yield {"type": "response.function_call_arguments.done", "name": self._callee.name, "arguments": self._part.text}


class _CustomCallItem(_CallItem):
    id_prefix = "ctc"

    def __init__(self, part: ReplyPart, call_id: str, callee: Callee) -> None:
        super().__init__(part, call_id, callee)
        self._input = CustomInput()

    def json(self, status: str) -> Json:
        return {**self._head(status), **self._name(), "input": self._input.text}

    def add(self, text: str) -> Iterator[Json]:
        yield from self._delta(self._input.feed(text))

    def close(self) -> Iterator[Json]:
        yield from self._delta(self._input.finish(self._part.text, self._part.cut_off))
        yield {"type": "response.custom_tool_call_input.done", "input": self._input.text}

    def _delta(self, text: str) -> Iterator[Json]:
        if text:
            yield {"type": "response.custom_tool_call_input.delta", "delta": text}


class _SearchCallItem(_CallItem):
    """A call of the client's tool search. The API has no events for its arguments, so they come with the item."""

    id_prefix = "tsc"

    def json(self, status: str) -> Json:
        return {**self._head(status), "execution": "client", "arguments": arguments_object(self._part)}


_CALLS: dict[CallKind, type[_FunctionCallItem | _CustomCallItem | _SearchCallItem]] = {
    CallKind.FUNCTION: _FunctionCallItem,
    CallKind.CUSTOM: _CustomCallItem,
    CallKind.SEARCH: _SearchCallItem,
}


def item_for(part: ReplyPart, toolbox: ResponsesToolbox) -> Item:
    start = part.start
    match start:
        case events.CallStart():
            callee = toolbox.callee(start.name)
            return _CALLS[callee.kind](part, start.id, callee)
        case events.Reasoning():
            return _ReasoningItem(part)
    return _MessageItem(part)
