"""Collects what the readers of a reply find, as events."""

import uuid
from collections.abc import Sequence
from itertools import groupby

from dist_engine.chat.events import Arguments, CallStart, Event, Reasoning, Text
from dist_engine.chat.reply import OpenCall, ReplyFormat


class Emitter:
    def __init__(self, reply: ReplyFormat) -> None:
        self.calls = 0
        self.reasoning_tokens = 0
        self.in_call = False
        self._reply = reply
        self._pieces: list[tuple[type[Text | Reasoning] | CallStart | int, str]] = []  # an int is a call's index
        self._space: list[str] = []  # after the text so far: it is dropped if a call follows
        self._is_muted = False  # the current call is one too many
        self._echoed = 0  # characters of the prefill that may yet turn out to be text
        self._has_reasoned = False
        self._tokens: list[int] | None = [] if reply.reasoning else None  # until the reasoning is over

    def take_events(self) -> list[Event]:
        """The events since the last time, with neighbours of one kind joined."""
        if self._tokens is not None and self._has_reasoned:
            self.reasoning_tokens = len(self._tokens)
        events: list[Event] = []
        for kind, group in groupby(self._pieces, lambda piece: piece[0]):
            text = "".join(text for _, text in group)
            if isinstance(kind, CallStart):
                events.append(kind)
            elif text:
                events.append(Arguments(kind, text) if isinstance(kind, int) else kind(text))
        self._pieces = []
        return events

    def take_open_call(self) -> OpenCall | None:
        """The call that is being written, if no event has been taken yet."""
        if self._is_muted or not self.in_call:
            return None
        arguments = ""
        for event in reversed(self.take_events()):
            if isinstance(event, CallStart):
                return OpenCall(event.name, arguments)
            arguments = event.text
        return None

    def end_prefill(self) -> None:
        """Drop the events so far, whose text the client has. An open call is of use only whole, so it restarts."""
        prefill = self._reply.prefill
        self._pieces = []
        self._space.clear()
        self.calls = 0
        self._is_muted = self.in_call
        self._echoed = len(prefill.undecided)
        if prefill.open_call:
            self.start_call(prefill.open_call.name)
            self.arguments(prefill.open_call.arguments)

    def found_markup(self) -> None:
        """The end of the prefill has turned out to be markup, so all text from here on is new."""
        self._echoed = 0

    def emit(self, kind: type[Text | Reasoning], text: str) -> None:
        new = text[self._echoed :]
        self._echoed -= len(text) - len(new)
        if new:
            self._pieces.append((kind, new))

    def reasoning(self, text: str) -> None:
        self.emit(Reasoning, text)

    def text(self, text: str) -> None:
        """Where calls can follow, white space waits for more text."""
        kept = text.rstrip() if self._reply.calls else text
        if kept:
            self.emit(Text, "".join(self._space) + kept)
            self._space.clear()
        self._space.append(text[len(kept) :])

    def end_text(self) -> None:
        if not self.calls:
            self.emit(Text, "".join(self._space))

    def start_call(self, name: str) -> None:
        self._space.clear()
        self.found_markup()
        self.in_call = True
        self._is_muted = self.calls > 0 and not self._reply.parallel_calls
        if not self._is_muted:
            self._pieces.append((CallStart(self.calls, f"call_{uuid.uuid4().hex[:24]}", name), ""))
            self.calls += 1

    def arguments(self, text: str) -> None:
        if not self._is_muted:
            self._pieces.append((self.calls - 1, text))

    def end_call(self) -> None:
        self.in_call = False

    def add_tokens(self, token_ids: Sequence[int]) -> None:
        if self._tokens is not None:
            self._tokens += token_ids

    def start_reasoning(self) -> None:
        self._has_reasoned = True

    @property
    def in_reasoning(self) -> bool:
        return self._has_reasoned and self._tokens is not None

    def end_reasoning(self, tag: str) -> None:
        """Count the reasoning's tokens: those before the tag, or with none, all."""
        if self._tokens and self._has_reasoned:
            self.reasoning_tokens = self._reply.tokens_before(self._tokens, tag) if tag else len(self._tokens)
        self._tokens = None
