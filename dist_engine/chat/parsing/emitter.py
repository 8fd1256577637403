"""Collects what the readers of a reply find, as events."""

import uuid
from collections.abc import Sequence
from itertools import groupby
from operator import itemgetter

from dist_engine.chat.events import Arguments, CallStart, Event, Reasoning, Text
from dist_engine.chat.reply import ReplyFormat, UnfinishedCall

# What a piece of output belongs to: text, reasoning, the start of a call, or the arguments of the call with an index.
_PieceKind = type[Text | Reasoning] | CallStart | int
_KIND = itemgetter(0)
_TEXT = itemgetter(1)


class Emitter:
    """Holds one choice's output until the parser takes it, and counts its calls and its tokens of reasoning."""

    def __init__(self, reply: ReplyFormat) -> None:
        self.num_calls = 0
        self.reasoning_tokens = 0
        self.in_call = False
        self._reply = reply
        self._pieces: list[tuple[_PieceKind, str]] = []
        self._held_space: list[str] = []  # the white space after the text so far, which is dropped if a call follows
        self._is_dropping_call = False  # the current call is one more than the request allows
        # How many of the next characters are the undecided end of the prefill. The client has them already.
        self._num_prefilled = 0
        self._has_reasoned = False
        self._token_ids: list[int] | None = [] if reply.reasoning else None  # None once the reasoning is over

    def take_events(self) -> list[Event]:
        """The events since the last time, with neighbours of one kind joined."""
        if self._token_ids is not None and self._has_reasoned:
            self.reasoning_tokens = len(self._token_ids)
        events: list[Event] = []
        for kind, pieces in groupby(self._pieces, _KIND):
            text = "".join(map(_TEXT, pieces))
            if isinstance(kind, CallStart):
                events.append(kind)
            elif text and isinstance(kind, int):
                events.append(Arguments(kind, text))
            elif text:
                events.append(kind(text))
        self._pieces = []
        return events

    # The prefill.

    def take_open_call(self) -> UnfinishedCall | None:
        """The call that is being written, if any. No event may have been taken before."""
        if self._is_dropping_call or not self.in_call:
            return None
        arguments = ""
        for event in reversed(self.take_events()):
            if isinstance(event, CallStart):
                return UnfinishedCall(event.name, arguments)
            arguments = event.text
        return None

    def end_prefill(self) -> None:
        """Drop the events so far, whose text the client has. An open call is of use only whole, so it is sent again."""
        prefill = self._reply.prefill
        self._pieces = []
        self._held_space.clear()
        self.num_calls = 0
        self._is_dropping_call = self.in_call
        self._num_prefilled = len(prefill.undecided)
        if prefill.open_call:
            self.start_call(prefill.open_call.name)
            self.arguments(prefill.open_call.arguments)

    def found_markup(self) -> None:
        """Note that the end of the prefill has turned out to be markup, so all text from here on is new."""
        self._num_prefilled = 0

    # Text and reasoning.

    def emit(self, kind: type[Text | Reasoning], text: str) -> None:
        """Add text or reasoning, less any start of it that belongs to the prefill."""
        if self._num_prefilled:
            num_skipped = min(self._num_prefilled, len(text))
            self._num_prefilled -= num_skipped
            text = text[num_skipped:]
        if text:
            self._pieces.append((kind, text))

    def reasoning(self, text: str) -> None:
        self.emit(Reasoning, text)

    def text(self, text: str) -> None:
        """Add text. If calls can follow, its trailing white space is held back until more text comes."""
        kept = text.rstrip() if self._reply.calls else text
        if kept:
            self.emit(Text, "".join(self._held_space) + kept)
            self._held_space.clear()
        self._held_space.append(text[len(kept) :])

    def end_text(self) -> None:
        """At the end of the reply, release the white space that was held back, unless there were calls."""
        if not self.num_calls:
            self.emit(Text, "".join(self._held_space))

    # Calls.

    def start_call(self, name: str) -> None:
        self._held_space.clear()
        self.found_markup()
        self.in_call = True
        self._is_dropping_call = self.num_calls > 0 and not self._reply.parallel_calls
        if not self._is_dropping_call:
            start = CallStart(index=self.num_calls, id=f"call_{uuid.uuid4().hex[:24]}", name=name)
            self._pieces.append((start, ""))
            self.num_calls += 1

    def arguments(self, text: str) -> None:
        if not self._is_dropping_call:
            self._pieces.append((self.num_calls - 1, text))

    def end_call(self) -> None:
        self.in_call = False

    # Counting the tokens of the reasoning.

    def add_tokens(self, token_ids: Sequence[int]) -> None:
        if self._token_ids is not None:
            self._token_ids += token_ids

    def start_reasoning(self) -> None:
        self._has_reasoned = True

    @property
    def in_reasoning(self) -> bool:
        return self._has_reasoned and self._token_ids is not None

    def end_reasoning(self, tag: str) -> None:
        """Count the tokens before the tag that ended the reasoning. With "" for a tag, all tokens so far count."""
        if self._token_ids and self._has_reasoned:
            self.reasoning_tokens = self._reply.tokens_before(self._token_ids, tag) if tag else len(self._token_ids)
        self._token_ids = None
