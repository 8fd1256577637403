"""Reads Gemma 4's arguments, and passes them on as JSON while they are being written.

Keys are bare, and a string stands between two marks and has no escapes: `{city:<|"|>Oslo<|"|>,days:3}`. The model at
times leaves out a mark or a comma, or writes the mark inside a string. So what follows a mark decides whether it ends
the string, and the tool's schema decides a value's type.
"""

import re
from dataclasses import dataclass

from dist_engine.chat.formats import ToolFormat, call_tags
from dist_engine.chat.parsing.cursor import SPACE, Cursor, Reading, Sink
from dist_engine.chat.parsing.json_arguments import (
    CONSTANTS,
    MARKUP,
    NUMBER,
    copy_string,
    escape,
    type_of_json,
    typed_json,
)
from dist_engine.chat.tools import Tool, ValueSchema

_CLOSERS = {"{": "}", "[": "]", "(": ")"}  # a call is at times written as in Python: f(a=1)
_PUNCTUATION = re.compile(r"""[:=<{}\[\])"]""")
_END_OF_TAG = re.compile(">")
_BARE_KEY = re.compile(r'[^,:{}\[\]<"\n]*')
_KEYWORD = re.compile(r'[^,:=){}\[\]<"\n]*')
_TIGHT_COMMA = re.compile(r",\S")  # as the format has it, and prose does not
_SCALAR = re.compile("|".join([NUMBER.pattern, *CONSTANTS]))
_IDENTIFIER = re.compile(r"[\w$@.-]+")
_KEY_IN_TEXT = re.compile(r", ?(\w{1,64}):")
_MAX_KEY_IN_TEXT = 67  # characters that the pattern above can match


@dataclass
class _Gemma4Container:
    closer: str
    shape: ValueSchema
    start: int  # of its contents, in the cursor's trail
    is_empty: bool = True
    second_member: int | None = None  # where it starts, in the cursor's trail

    @property
    def is_array(self) -> bool:
        return self.closer == "]"

    @property
    def json_closer(self) -> str:
        return "]" if self.is_array else "}"

    def is_key(self, text: str, after_comma: bool) -> bool:
        """Whether some text is a key and its colon. Without a comma, it must be one that the schema knows."""
        if not text.endswith((":", "=") if self.closer == ")" else ":"):
            return False
        key = text[:-1].strip()
        if self.shape.declares(key):
            return True
        if self.shape.has_properties:
            return after_comma and bool(_IDENTIFIER.fullmatch(key))
        return "," not in key if after_comma else bool(_IDENTIFIER.fullmatch(key))

    def follows_value(self, ahead: str) -> bool:
        """Whether some text, which reaches to the next punctuation, can follow a value in this container."""
        ahead = ahead.lstrip()
        after_comma = ahead.startswith(",")
        rest = ahead.removeprefix(",").lstrip()
        if rest in ("", self.closer, "}"):
            return True
        if self.is_array:
            return after_comma or rest in ("<", "{", "[")
        is_quoted_key = after_comma and rest in ("<", '"')
        return is_quoted_key or self.is_key(rest, after_comma)


class Gemma4ArgumentsReader:
    """The reader of one call's arguments."""

    def __init__(self, cursor: Cursor, sink: Sink, form: ToolFormat, tool: Tool | None) -> None:
        self._cursor = cursor
        self._sink = sink
        self._mark = form.quote
        self._call_end = "}" + form.tail
        self._after_call = call_tags(form) + form.end_tokens
        self._shape = ValueSchema.of_arguments(tool)
        self._containers: list[_Gemma4Container] = []

    def copy(self) -> Reading[None]:
        """Starts at the opening bracket."""
        cursor = self._cursor
        self._open(self._shape)
        while self._containers:
            container = self._containers[-1]
            yield from cursor.take(SPACE)
            first = yield from cursor.peek()
            if not first:
                return
            if first == ",":
                self._forget_members(container)
                cursor.read(1)
            elif first in ("]", "}", container.closer):
                cursor.forget(container.start)
                cursor.read(1)
                self._sink(self._containers.pop().json_closer)
            elif (yield from cursor.sees(self._mark, *MARKUP)) in MARKUP:
                self._sink("".join(unclosed.json_closer for unclosed in reversed(self._containers)))
                return
            else:
                yield from self._member(container)

    def _open(self, shape: ValueSchema) -> None:
        opener = self._cursor.read(1)
        self._sink("[" if opener == "[" else "{")
        self._containers.append(_Gemma4Container(_CLOSERS[opener], shape, self._cursor.mark()))

    def _forget_members(self, container: _Gemma4Container) -> None:
        """The trail keeps the first member, since those after it get a comma."""
        if container.is_empty:
            return
        if container.second_member is None:
            container.second_member = self._cursor.mark()
        self._cursor.forget(container.second_member)

    def _member(self, container: _Gemma4Container) -> Reading[None]:
        if not container.is_empty:
            self._sink(",")
        container.is_empty = False
        if container.is_array:
            yield from self._value(container, container.shape.item)
            return
        key = yield from self._key(container)
        self._sink(f'"{escape(key)}"')
        yield from self._cursor.take(SPACE)
        # Without a colon the JSON stays broken, for the client to refuse.
        if (yield from self._cursor.accept(":", "=")):
            self._sink(":")
        yield from self._cursor.take(SPACE)
        yield from self._value(container, container.shape.member(key))

    def _key(self, container: _Gemma4Container) -> Reading[str]:
        cursor = self._cursor
        quote = yield from cursor.accept(self._mark, '"', "'")
        if not quote:
            return (yield from cursor.take(_KEYWORD if container.closer == ")" else _BARE_KEY)).strip()
        pieces: list[str] = []
        with cursor.holding():
            yield from cursor.until((quote,), pieces.append)
        yield from cursor.accept(quote)
        return "".join(pieces)

    def _value(self, container: _Gemma4Container, shape: ValueSchema) -> Reading[None]:
        cursor = self._cursor
        first = yield from cursor.peek()
        if not first:
            return
        if first in "{[":
            self._open(shape)
        elif first in "\"'":
            yield from copy_string(cursor, self._sink)
        elif first == "<" or not (yield from self._scalar(container, shape.types)):
            yield from self._string(container, shape.types)

    def _scalar(self, container: _Gemma4Container, types: frozenset[str]) -> Reading[bool]:
        """Reads a number or a constant, unless it is only the start of a string whose mark is missing."""
        ahead = yield from self._cursor.preview(_PUNCTUATION)
        scalar = _SCALAR.match(ahead)
        if not scalar:
            return False
        rest = ahead[scalar.end() :]
        value = CONSTANTS.get(scalar[0], scalar[0])
        is_separated = rest.startswith(",") or (container.is_array and rest[:1].isspace())
        is_whole = container.follows_value(rest) or (is_separated and type_of_json(value) in types)
        if rest == "<" or not is_whole:
            return False
        self._cursor.read(scalar.end())
        self._sink(value if value == "null" else typed_json(scalar[0], types))
        return True

    def _string(self, container: _Gemma4Container, types: frozenset[str]) -> Reading[None]:
        """Passes on a string, or the value in it if the schema allows no string."""
        cursor = self._cursor
        is_marked = yield from cursor.accept(self._mark)
        read = self._marked_text if is_marked else self._bare_text
        if "string" in types:
            self._sink('"')
            if (yield from read(container, lambda text: self._sink(escape(text)))):
                self._sink('"')
            return
        pieces: list[str] = []
        with cursor.holding():
            is_whole = yield from read(container, pieces.append)
        if is_whole:
            self._sink(typed_json("".join(pieces), types))

    def _marked_text(self, container: _Gemma4Container, sink: Sink) -> Reading[bool]:
        """Passes on a string after its opening mark. Says whether the string has ended."""
        cursor = self._cursor
        keys = _KeyWatcher(container.shape, sink)
        while tag := (yield from cursor.until((self._mark, self._call_end), keys.add)):
            if tag == self._call_end and not keys.has_seen_key and (yield from self._ends_reply()):
                return True
            cursor.read(len(tag))
            if tag == self._mark and (keys.ends_with_key or (yield from self._ends_value(container))):
                return True
            keys.add(tag)
        return False

    def _bare_text(self, container: _Gemma4Container, sink: Sink) -> Reading[bool]:
        """Passes on a string that has no opening mark. Says whether the string has ended."""
        cursor = self._cursor
        stops = (self._mark, ",", container.closer, self._call_end)
        while tag := (yield from cursor.until(stops, sink)):
            if tag == self._mark:
                cursor.read(len(tag))
                if (yield from self._ends_value(container)):
                    return True
                sink(tag)
            elif tag == self._call_end or (yield from self._ends_bare_text(container, tag)):
                return True
            else:
                sink(cursor.read(1))
        return False

    def _ends_value(self, container: _Gemma4Container) -> Reading[bool]:
        """Whether the mark that has just been read is a closing one."""
        if (yield from self._cursor.sees(self._mark, *MARKUP)) in MARKUP:
            return True
        ahead = yield from self._cursor.preview(_PUNCTUATION)
        return bool(_TIGHT_COMMA.match(ahead)) or container.follows_value(ahead)

    def _ends_reply(self) -> Reading[bool]:
        """Whether the end of a call comes next, and after it no text. Otherwise a string only quotes it."""
        ahead = yield from self._cursor.preview(_END_OF_TAG, skip=len(self._call_end))
        return ahead.removeprefix(self._call_end).strip() in ("", *self._after_call)

    def _ends_bare_text(self, container: _Gemma4Container, delimiter: str) -> Reading[bool]:
        """Whether the comma or bracket that comes next is no part of the text."""
        if container.is_array:
            return True
        if delimiter == ",":
            return container.follows_value((yield from self._cursor.preview(_PUNCTUATION)))
        if len(self._containers) > 1:
            return not (yield from self._cursor.sees(delimiter + self._mark))
        ahead = yield from self._cursor.preview(_END_OF_TAG)
        return ahead.strip() in (delimiter, delimiter + self._call_end[1:])


class _KeyWatcher:
    """Looks for the schema's keys in a string. One there shows that a closing mark was left out further back.

    The text has been passed on by then, so the arguments stay broken and are not given a wrong meaning.
    """

    def __init__(self, shape: ValueSchema, sink: Sink) -> None:
        self._shape = shape
        self._sink = sink
        self._tail = ""
        self.has_seen_key = False
        self.ends_with_key = False

    def add(self, text: str) -> None:
        self._sink(text)
        window = self._tail + text
        ends = [found.end() for found in _KEY_IN_TEXT.finditer(window) if self._shape.declares(found[1])]
        self.has_seen_key = self.has_seen_key or bool(ends)
        self.ends_with_key = len(window) in ends
        self._tail = window[-_MAX_KEY_IN_TEXT:]
