"""The one streaming parser: from a choice's generated text to events, in any of the formats."""

import re
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import groupby

from dist_engine.chat.arguments import Parameters, copy_json, decode
from dist_engine.chat.cursor import SPACE, Cursor, Reading, Sink, words
from dist_engine.chat.events import Arguments, CallStart, Event, Reasoning, Text
from dist_engine.chat.formats import ARGUMENTS_ONLY, HARMONY_REASONING, ReasoningFormat, ToolFormat, between_holes
from dist_engine.chat.tools import Tool

NAME = re.compile(r'[^<>"{\[\n]*')  # of a function, where it stands in markup
_LINE_BREAKS, _BETWEEN_CALLS = re.compile(r"\n*"), re.compile(r"[\s,;]*")
_NUMBERED_NAME = re.compile(r"^functions\.|:\d+$")
_ARGUMENT_KEYS = ("arguments", "parameters")
_RECIPIENT, _CHANNEL = re.compile(r"to=([^\s<]+)"), re.compile(r"<\|channel\|>\s*(\w+)")
_MESSAGE_ENDS = ("<|end|>", "<|call|>", "<|return|>", "<|start|>", "<|channel|>")


@dataclass(frozen=True, kw_only=True)
class ReplyFormat:
    """What a request's replies can hold, and how much of them the prompt has written."""

    reasoning: ReasoningFormat | None = None
    calls: ToolFormat | None = None  # None if the model may not call
    tools: Mapping[str, Tool] = field(default_factory=dict)
    parallel_calls: bool = True
    constrained: bool = False  # a grammar lets it either call or answer, so nothing within an answer is a call
    prefill: str = ""
    # How many of the tokens come before a tag's first appearance.
    tokens_before: Callable[[list[int], str], int] = lambda tokens, tag: len(tokens)


@cache
def _call_tags(form: ToolFormat) -> tuple[str, ...]:
    """The tags with which calls can begin."""
    starts = (markup for each in form.spellings for markup in (each.opening, between_holes(each.call)[0]))
    return tuple({words(start)[0] for start in starts if start and start[0] != "{" and start != "["})


class Parser:
    def __init__(self, reply: ReplyFormat) -> None:
        self.calls = 0
        self.reasoning_tokens = 0
        self._reply, self._cursor = reply, Cursor()
        self._pieces: list[tuple[type[Text | Reasoning] | CallStart | int, str]] = []  # an int is a call's index
        self._space: list[str] = []  # after the text so far: it is dropped if a call follows
        self._in_call = self._muted = self._has_reasoned = False
        self._tokens: list[int] | None = [] if reply.reasoning else None  # until the reasoning is over
        self._echoed = 0  # characters of the prefill that may yet turn out to be text
        self._reading = self._messages() if reply.reasoning is HARMONY_REASONING else self._whole_reply()
        if reply.prefill:
            self._resume(reply.prefill)

    def feed(self, text: str, token_ids: Sequence[int] = (), last: bool = False) -> list[Event]:
        """The events in the next piece of text. The tokens only serve to count those of the reasoning."""
        if self._tokens is not None:
            self._tokens += token_ids
        self._cursor.add(text, last)
        next(self._reading, None)
        if self._tokens is not None and self._has_reasoned:
            self.reasoning_tokens = len(self._tokens)
        pieces, self._pieces = self._pieces, []
        events: list[Event] = []
        for kind, group in groupby(pieces, lambda piece: piece[0]):
            if isinstance(kind, CallStart):
                events.append(kind)
            elif joined := "".join(piece[1] for piece in group):
                events.append(Arguments(kind, joined) if isinstance(kind, int) else kind(joined))
        return events

    def _resume(self, prefill: str) -> None:
        """The client has the prefill's text already. A call that it leaves open is of use only as a whole."""
        self._cursor.add(prefill, last=False)
        next(self._reading, None)
        starts = [(at, kind) for at, (kind, _) in enumerate(self._pieces) if isinstance(kind, CallStart)]
        pieces, self._pieces, self.calls = self._pieces, [], 0
        if self._in_call and not self._muted:
            at, start = starts[-1]
            self._start_call(start.name)
            self._arguments("".join(text for _, text in pieces[at:]))
        self._space.clear()
        self._echoed = 0 if self._in_call else self._cursor.undecided

    def _emit(self, kind: type[Text | Reasoning], text: str) -> None:
        if new := text[self._echoed :]:
            self._pieces.append((kind, new))
        self._echoed -= len(text) - len(new)

    def _reasoning(self, text: str) -> None:
        self._emit(Reasoning, text)

    def _text(self, text: str) -> None:
        kept = text.rstrip() if self._reply.calls else text
        if kept:
            self._emit(Text, "".join(self._space) + kept)
            self._space.clear()
        self._space.append(text[len(kept) :])

    def _start_call(self, name: str) -> None:
        self._cursor.recorded()
        self._space.clear()
        self._in_call, self._echoed = True, 0
        self._muted = self.calls > 0 and not self._reply.parallel_calls
        if not self._muted:
            self._pieces.append((CallStart(self.calls, f"call_{uuid.uuid4().hex[:24]}", name), ""))
            self.calls += 1

    def _arguments(self, text: str) -> None:
        if not self._muted:
            self._pieces.append((self.calls - 1, text))

    def _end_reasoning(self, tag: str) -> None:
        if self._tokens and self._has_reasoned:
            self.reasoning_tokens = self._reply.tokens_before(self._tokens, tag) if tag else len(self._tokens)
        self._tokens = None

    def _whole_reply(self) -> Reading[None]:
        reply = self._reply
        if reply.reasoning:
            yield from self._think(reply.reasoning)
        if reply.calls is ARGUMENTS_ONLY:
            yield from self._cursor.take(SPACE)
            if (yield from self._cursor.peek()):
                self._start_call(next(iter(reply.tools)))
                yield from self._cursor.until((), self._arguments)
        elif reply.calls:
            yield from self._text_and_calls(reply.calls, self._text)
        else:
            yield from self._cursor.until((), self._text)
        if not self.calls:
            self._emit(Text, "".join(self._space))

    def _think(self, form: ReasoningFormat) -> Reading[None]:
        cursor, calls = self._cursor, self._reply.calls
        cursor.record()
        yield from cursor.take(SPACE)
        opened = yield from cursor.accept(*form.openings)
        space = cursor.recorded()
        if not opened:
            self._end_reasoning("")
            self._text(space)
            return
        self._has_reasoned = True
        self._echoed = 0
        if self._reply.prefill == opened:  # the model at times repeats the prompt's tag
            cursor.record()
            yield from cursor.take(SPACE)
            repeated = yield from cursor.accept(*form.openings)
            skipped = cursor.recorded()
            self._reasoning("" if repeated else skipped)
        call_tags = _call_tags(calls) if calls and not self._reply.constrained else ()
        tag = yield from cursor.until(form.closings + call_tags, self._reasoning)
        if calls and tag in call_tags:
            # Only what follows tells a call that is thought about from one that is made without closing the reasoning.
            cursor.record()
            closing = yield from cursor.until(form.closings, lambda _: None)
            held = cursor.recorded()
            if not closing:
                cursor.add(held, last=True)
                yield from self._text_and_calls(calls, self._reasoning)
                self._end_reasoning(tag if self.calls else "")
                return
            self._reasoning(held)
            tag = closing
        cursor.read(len(tag))
        self._echoed = 0
        self._end_reasoning(tag)
        yield from cursor.take(_LINE_BREAKS)

    def _text_and_calls(self, form: ToolFormat, sink: Sink) -> Reading[None]:
        cursor = self._cursor
        tags = (*_call_tags(form), "{", "[") if form.untagged else _call_tags(form)
        if self._reply.constrained:
            sink((yield from cursor.take(SPACE)))
        while tag := (yield from cursor.sees(*tags) if self._reply.constrained else cursor.until(tags, sink)):
            cursor.record()
            called = yield from self._calls(form, tag)
            sink(cursor.recorded())
            if self._reply.constrained:
                if not called:
                    break
                sink((yield from cursor.take(SPACE)))
        yield from cursor.until((), sink)

    def _calls(self, form: ToolFormat, tag: str) -> Reading[bool]:
        """Reads the calls that start at a tag. What is no part of one is left in the cursor's recording."""
        cursor, tagged, called = self._cursor, tag not in "{[", False
        if tagged:
            cursor.read(len(tag))
        # Where there is no opening, the tag is the start of the call itself.
        started = not form.is_object and tag == words(between_holes(form.call)[0])[0]
        yield from cursor.take(SPACE)
        listed = yield from cursor.accept("[")
        while True:
            yield from cursor.take(_BETWEEN_CALLS if called else SPACE)
            if (yield from cursor.peek()) == "{":
                found = yield from self._object_call(tagged)
            else:
                found = not form.is_object and (yield from self._named_call(form, started))
            if not found:
                break
            called, started, self._in_call = True, False, False
            cursor.record()
        if called and listed and (yield from cursor.accept("]")):
            cursor.record()
        if called and form.closing.strip("]") and (yield from cursor.expect(form.closing)):
            cursor.record()
        return called

    def _named_call(self, form: ToolFormat, started: bool) -> Reading[bool]:
        """Reads a call whose name stands in the markup."""
        cursor = self._cursor
        before_name, after_name, after_arguments = between_holes(form.call)
        unread = words(before_name)[1:] if started else words(before_name)
        if not (yield from cursor.expect(" ".join(unread))):
            return False
        yield from cursor.take(SPACE)
        name = (yield from cursor.take(NAME)).strip()
        if form.id_tag and (yield from cursor.accept(form.id_tag)):
            yield from cursor.take(NAME)
        marked = (yield from cursor.expect(after_name)) and after_name.strip()
        yield from cursor.take(SPACE)
        first = words(form.parameter)[0] if form.parameter else "{"
        following = yield from cursor.sees(first, *words(after_arguments)[:1])
        if not (name and (marked or following)):
            return False
        name = _NUMBERED_NAME.sub("", name) if "$index" in form.name else name
        self._start_call(name)
        if form.parameter:
            yield from Parameters(cursor, self._arguments, form, self._reply.tools.get(name)).copy()
        elif following == "{":
            yield from copy_json(cursor, self._arguments, form.quote)
        elif (yield from cursor.peek()):
            self._arguments("{}")
        self._in_call = False
        yield from cursor.expect(after_arguments)
        return True

    def _object_call(self, tagged: bool) -> Reading[bool]:
        """Reads a call that is a JSON object. Without a tag, only its keys tell it from other JSON."""
        cursor, name, arguments, started = self._cursor, None, None, False
        cursor.read(1)
        while True:
            yield from cursor.take(_BETWEEN_CALLS)
            if not (yield from cursor.sees('"', "'")):
                break
            key = decode((yield from self._json()))
            if not (tagged or started or key in (*_ARGUMENT_KEYS, "name", "type", "id")):
                break
            if not (yield from cursor.expect(":")):
                break
            yield from cursor.take(SPACE)
            if key in _ARGUMENT_KEYS and name and not started and (yield from cursor.peek()) == "{":
                self._start_call(name)
                started = True
                yield from copy_json(cursor, self._arguments)
                self._in_call = False
                continue
            value = yield from self._json()
            if key == "name" and isinstance(text := decode(value), str):
                name = text if tagged or not self._reply.constrained or text in self._reply.tools else None
            elif key in _ARGUMENT_KEYS:
                arguments = text if isinstance(text := decode(value), str) else value
        closed = yield from cursor.accept("}")
        if started or not (name and closed and (tagged or (arguments or "").startswith("{"))):
            return started
        self._start_call(name)
        self._arguments("{}" if arguments in (None, "", "null") else str(arguments))
        return True

    def _json(self) -> Reading[str]:
        pieces: list[str] = []
        yield from copy_json(self._cursor, pieces.append)
        return "".join(pieces)

    def _messages(self) -> Reading[None]:
        """Reads Harmony, in which a reply is messages, and each header says what its message is."""
        cursor, previous = self._cursor, None
        while (yield from cursor.peek()):
            cursor.record()
            yield from cursor.take(SPACE)
            if (yield from cursor.sees("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "to=")):
                yield from cursor.until(("<|message|>",), lambda _: None)
                header, start = cursor.recorded(), ""
                self._echoed = 0
                if not (yield from cursor.accept("<|message|>")):
                    break
            else:
                header, start = "", cursor.recorded()
            recipient, channel = _RECIPIENT.search(header), _CHANNEL.search(header)
            name = recipient[1].removeprefix("functions.") if recipient else ""
            if not (recipient and (name != recipient[1] or name in self._reply.tools)):
                name = ""  # the tools that the model was trained with are not there, so this is only a thought
            kind: type[Text | Reasoning] = Text
            if not name and (recipient or (channel and channel[1] == "analysis")):
                kind, self._has_reasoned = Reasoning, True
            else:
                self._end_reasoning("<|end|>")
            if name and self._reply.calls:
                yield from self._message_call(name)
                previous = None
            else:
                self._emit(kind, "\n" + start if kind is previous else start)
                yield from cursor.until(_MESSAGE_ENDS, self._reasoning if kind is Reasoning else self._message_text)
                previous = kind
            yield from cursor.accept("<|end|>", "<|call|>", "<|return|>")

    def _message_text(self, text: str) -> None:
        self._emit(Text, text)

    def _message_call(self, name: str) -> Reading[None]:
        cursor = self._cursor
        self._start_call(name)
        yield from cursor.take(SPACE)
        if (yield from cursor.peek()) == "{":
            yield from copy_json(cursor, self._arguments)
            yield from cursor.until(_MESSAGE_ENDS, lambda _: None)
        elif not (yield from cursor.peek()) or (yield from cursor.sees(*_MESSAGE_ENDS)):
            self._arguments("{}")
        else:
            yield from cursor.until(_MESSAGE_ENDS, self._arguments)
        self._in_call = False
