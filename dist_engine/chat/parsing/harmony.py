"""Reads Harmony, gpt-oss's format. A reply is a series of messages, and each one's header says what it is.

<|channel|>analysis<|message|>reasoning<|end|>
<|start|>assistant<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>arguments<|call|>
<|start|>assistant<|channel|>final<|message|>text<|return|>
"""

import re
from dataclasses import dataclass
from functools import partial

from dist_engine.chat.events import Reasoning, Text
from dist_engine.chat.parsing.cursor import SPACE, Cursor, Reading, discard
from dist_engine.chat.parsing.emitter import Emitter
from dist_engine.chat.parsing.json_arguments import copy_json
from dist_engine.chat.parsing.names import find_tool
from dist_engine.chat.reply import ReplyFormat

_MESSAGE = "<|message|>"  # ends a header
_HEADER_STARTS = ("<|start|>", "<|channel|>", "<|constrain|>", _MESSAGE, "to=")
_END_TOKENS = ("<|end|>", "<|call|>", "<|return|>")
_MESSAGE_ENDS = (*_END_TOKENS, "<|start|>", "<|channel|>")
_RECIPIENT = re.compile(r"to=([^\s<]+)")
_CHANNEL = re.compile(r"<\|channel\|>\s*(analysis|commentary|final)")


@dataclass(frozen=True)
class _Header:
    channel: str = ""
    recipient: str = ""
    text: str = ""  # what has been read of the message itself


class HarmonyReader:
    """Reads one choice, and hands its text, reasoning and calls to the emitter."""

    def __init__(self, cursor: Cursor, emitter: Emitter, reply: ReplyFormat) -> None:
        self._cursor = cursor
        self._emitter = emitter
        self._reply = reply

    def read(self) -> Reading[None]:
        cursor = self._cursor
        emitter = self._emitter
        previous_kind = None
        while (yield from cursor.peek()):
            header = yield from self._header()
            if header is None:
                continue
            name = self._function(header.recipient)
            # The tools that the model was trained with are not there, so a message to one is only a thought.
            is_thought = header.channel == "analysis" or (header.recipient and header.channel != "final")
            kind = Reasoning if is_thought and not name else Text
            if kind is Reasoning:
                emitter.start_reasoning()
            else:
                emitter.end_reasoning("<|end|>")
            if name and self._reply.calls:
                yield from self._call(name)
                previous_kind = None
            else:
                separator = "\n" if kind is previous_kind else ""
                emitter.emit(kind, separator + header.text)
                yield from cursor.copy_until(_MESSAGE_ENDS, partial(emitter.emit, kind))
                previous_kind = kind
            yield from cursor.accept(*_END_TOKENS)

    def _header(self) -> Reading[_Header | None]:
        """Read up to a message's text. Returns None for a header that no text follows."""
        cursor = self._cursor
        cursor.start_recording()
        yield from cursor.take(SPACE)
        if not (yield from cursor.sees(*_HEADER_STARTS)):
            return _Header(text=cursor.end_recording())
        if self._reply.constrained or self._reply.guarded:
            end = yield from cursor.copy_until((_MESSAGE,), discard)
        else:  # with no grammar, the model at times leaves out <|message|>
            end = yield from cursor.copy_until((_MESSAGE, *_END_TOKENS, "{"), discard)
        header = cursor.end_recording()
        self._emitter.found_markup()
        channel = _CHANNEL.search(header)
        recipient = _RECIPIENT.search(header)

        text = ""
        if channel and not recipient and end != _MESSAGE:
            after_channel = header[channel.end() :]
            if "<|" not in after_channel:  # so it is the message's text
                text = after_channel.lstrip()
        if not text and end not in (_MESSAGE, "{"):
            cursor.read(len(end))
            return None
        yield from cursor.accept(_MESSAGE)
        return _Header(channel=channel[1] if channel else "", recipient=recipient[1] if recipient else "", text=text)

    def _function(self, recipient: str) -> str:
        """The function that a message goes to, or ""."""
        if name := find_tool(recipient, self._reply.tools):
            return name
        return recipient.removeprefix("functions.") if recipient.startswith("functions.") else ""

    def _call(self, name: str) -> Reading[None]:
        cursor = self._cursor
        emitter = self._emitter
        emitter.start_call(name)
        yield from cursor.take(SPACE)
        first = yield from cursor.peek()
        if first == "{":
            yield from copy_json(cursor, emitter.arguments)
            yield from cursor.copy_until(_MESSAGE_ENDS, discard)
        elif not first or (yield from cursor.sees(*_MESSAGE_ENDS)):
            emitter.arguments("{}")
        else:
            yield from cursor.copy_until(_MESSAGE_ENDS, emitter.arguments)
        emitter.end_call()
