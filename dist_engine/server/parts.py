"""The shape that Responses and Messages share: one answer in parts, each reasoning, text or a tool call."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

import msgspec

from dist_engine.chat.events import Arguments, CallStart, Event, Reasoning, Text
from dist_engine.chat.parsing.parser import ReplyParser
from dist_engine.config.server import ApiSettings
from dist_engine.engine.input_processor import InputProcessor
from dist_engine.engine.outputs import Delta
from dist_engine.server.bodies import Chat
from dist_engine.server.chat import prepare_turn
from dist_engine.server.decoding import Json
from dist_engine.server.reply import Reply


@dataclass
class ReplyPart:
    """A run of text, a run of reasoning, or one call."""

    index: int
    start: Text | Reasoning | CallStart  # its first event, which tells its kind
    pieces: list[str] = field(default_factory=list)
    cut_off: bool = False  # the reply ended within it

    @property
    def text(self) -> str:
        """The text so far, which for a call is its arguments."""
        return "".join(self.pieces)


def arguments_object(call: ReplyPart) -> Json:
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
    """A reply with one choice, in parts. One part is open at a time.

    A subclass says which events open a part, add to it and close it.
    """

    named_events = True

    def __init__(self, chat: Chat, input_processor: InputProcessor, model: str, settings: ApiSettings) -> None:
        self._turn, requests = prepare_turn(chat, input_processor, settings)
        super().__init__(chat, requests, model)
        self._include_reasoning = chat.include_reasoning
        self._parts: list[ReplyPart] = []

    @cached_property
    def _parser(self) -> ReplyParser:
        """The choice's parser. It is made on first use, since a parser cannot be pickled."""
        return self._turn.parser()

    @abstractmethod
    def _open(self, part: ReplyPart) -> Iterable[Json]: ...

    @abstractmethod
    def _add(self, part: ReplyPart, text: str) -> Iterable[Json]: ...

    @abstractmethod
    def _close(self, part: ReplyPart) -> Iterable[Json]: ...

    @abstractmethod
    def _result(self, last: Delta) -> Json:
        """The body of the reply that is not streamed, once every part is closed."""

    def _events(self, delta: Delta) -> Iterator[Json]:
        for event in self._parser.feed(delta.text, delta.token_ids, last=bool(delta.finish_reason)):
            if self._include_reasoning or not isinstance(event, Reasoning):
                yield from self._write(event)
        if delta.finish_reason and self._parts:
            self._parts[-1].cut_off = delta.finish_reason != "stop"
            yield from self._close(self._parts[-1])

    def _write(self, event: Event) -> Iterator[Json]:
        """The API's events for one of the parser's, which continues the open part or starts the next."""
        if not (isinstance(event, Arguments) or self._continues_text(event)):
            if self._parts:
                yield from self._close(self._parts[-1])
            self._parts.append(ReplyPart(len(self._parts), event))
            yield from self._open(self._parts[-1])
        if not isinstance(event, CallStart):
            self._parts[-1].pieces.append(event.text)
            yield from self._add(self._parts[-1], event.text)

    def _continues_text(self, event: Event) -> bool:
        """Whether the event is more of the text, or of the reasoning, that the open part holds."""
        if isinstance(event, CallStart) or not self._parts:
            return False
        return type(event) is type(self._parts[-1].start)

    def _full_body(self, deltas: list[Delta]) -> Json:
        (delta,) = deltas
        for _ in self._events(delta):  # which builds the parts
            pass
        return self._result(delta)
