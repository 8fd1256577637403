"""Reads Gemma 4's arguments, and passes them on as JSON while they are being written.

Keys are bare, and a string stands between two quote tokens and has no escapes: `{city:<|"|>Oslo<|"|>,days:3}`. The
model at times leaves out a quote or a comma, or writes a quote inside a string. So what follows a quote decides whether
it ends the string, and the tool's schema decides a value's type.
"""

import re
from dataclasses import dataclass

from dist_engine.chat.formats import ToolFormat, call_tags
from dist_engine.chat.json_text import CONSTANTS, NUMBER, escape, type_of_json, typed_json
from dist_engine.chat.parsing.cursor import SPACE, Cursor, Reading, Sink
from dist_engine.chat.parsing.json_arguments import MARKUP, copy_string
from dist_engine.chat.schema import ValueSchema
from dist_engine.chat.tools import Tool, arguments_schema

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
class _Brackets:
    """An object, an array or a Python-style argument list that is open."""

    closer: str
    schema: ValueSchema
    start: int  # where its contents start in the cursor's trail
    is_empty: bool = True
    second_member: int | None = None  # where its second member starts in the cursor's trail

    @property
    def is_array(self) -> bool:
        return self.closer == "]"

    @property
    def json_closer(self) -> str:
        return "]" if self.is_array else "}"

    def is_key(self, text: str, after_comma: bool) -> bool:
        """Whether some text is a key and its colon.

        If the schema has properties, a key that it does not declare counts only after a comma.
        """
        separators = (":", "=") if self.closer == ")" else (":",)
        if not text.endswith(separators):
            return False
        key = text[:-1].strip()
        if self.schema.declares(key):
            return True
        if self.schema.has_properties:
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
    """Reads one call's arguments."""

    def __init__(self, cursor: Cursor, sink: Sink, form: ToolFormat, tool: Tool | None) -> None:
        self._cursor = cursor
        self._sink = sink
        self._quote = form.quote
        self._call_end = "}" + form.tail
        self._after_call = call_tags(form) + form.end_tokens
        self._schema = arguments_schema(tool)
        self._containers: list[_Brackets] = []

    def copy(self) -> Reading[None]:
        """Pass all of the arguments to the sink, as one JSON object. Their opening bracket must come next."""
        cursor = self._cursor
        self._open(self._schema)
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
                cursor.forget_trail(container.start)
                cursor.read(1)
                self._sink(self._containers.pop().json_closer)
            elif (yield from self._sees_markup()):
                self._sink("".join(unclosed.json_closer for unclosed in reversed(self._containers)))
                return
            else:
                yield from self._member(container)

    def _sees_markup(self) -> Reading[bool]:
        """Whether the markup after the arguments comes next. A quote begins like it, and is no such markup."""
        tag = yield from self._cursor.sees(self._quote, *MARKUP)
        return tag in MARKUP

    def _open(self, schema: ValueSchema) -> None:
        opener = self._cursor.read(1)
        self._sink("[" if opener == "[" else "{")
        self._containers.append(_Brackets(_CLOSERS[opener], schema, self._cursor.trail_position()))

    def _forget_members(self, container: _Brackets) -> None:
        """Drop all members but the first from the trail. That one stays, since those after it get a comma."""
        if container.is_empty:
            return
        if container.second_member is None:
            container.second_member = self._cursor.trail_position()
        self._cursor.forget_trail(container.second_member)

    def _member(self, container: _Brackets) -> Reading[None]:
        if not container.is_empty:
            self._sink(",")
        container.is_empty = False
        if container.is_array:
            yield from self._value(container, container.schema.item)
            return
        key = yield from self._key(container)
        self._sink(f'"{escape(key)}"')
        yield from self._cursor.take(SPACE)
        # Without a colon the JSON stays broken, for the client to refuse.
        if (yield from self._cursor.accept(":", "=")):
            self._sink(":")
        yield from self._cursor.take(SPACE)
        yield from self._value(container, container.schema.member(key))

    def _key(self, container: _Brackets) -> Reading[str]:
        cursor = self._cursor
        quote = yield from cursor.accept(self._quote, '"', "'")
        if not quote:
            key = yield from cursor.take(_KEYWORD if container.closer == ")" else _BARE_KEY)
            return key.strip()
        pieces: list[str] = []
        with cursor.keeping_trail():
            yield from cursor.copy_until((quote,), pieces.append)
        yield from cursor.accept(quote)
        return "".join(pieces)

    def _value(self, container: _Brackets, schema: ValueSchema) -> Reading[None]:
        cursor = self._cursor
        first = yield from cursor.peek()
        if not first:
            return
        if first in "{[":
            self._open(schema)
        elif first in "\"'":
            yield from copy_string(cursor, self._sink)
        elif first == "<":
            yield from self._string(container, schema.types)
        else:
            was_scalar = yield from self._scalar(container, schema.types)
            if not was_scalar:
                yield from self._string(container, schema.types)

    def _scalar(self, container: _Brackets, types: frozenset[str]) -> Reading[bool]:
        """Pass on a number or a constant, and say whether there was one. It may only start a string with no quote."""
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

    def _string(self, container: _Brackets, types: frozenset[str]) -> Reading[None]:
        """Pass on a string, or the value in it if the schema allows no string."""
        cursor = self._cursor
        is_quoted = yield from cursor.accept(self._quote)
        read = self._quoted_text if is_quoted else self._bare_text
        if "string" in types:
            self._sink('"')
            is_whole = yield from read(container, lambda text: self._sink(escape(text)))
            if is_whole:
                self._sink('"')
            return
        pieces: list[str] = []
        with cursor.keeping_trail():
            is_whole = yield from read(container, pieces.append)
        if is_whole:
            self._sink(typed_json("".join(pieces), types))

    def _quoted_text(self, container: _Brackets, sink: Sink) -> Reading[bool]:
        """Pass on a string after its opening quote, and say whether it ended before the reply did."""
        cursor = self._cursor
        keys = _KeyWatcher(container.schema, sink)
        while tag := (yield from cursor.copy_until((self._quote, self._call_end), keys.add)):
            if tag == self._call_end and not keys.has_seen_key and (yield from self._ends_reply()):
                return True
            cursor.read(len(tag))
            if tag == self._quote and (keys.ends_with_key or (yield from self._ends_value(container))):
                return True
            keys.add(tag)
        return False

    def _bare_text(self, container: _Brackets, sink: Sink) -> Reading[bool]:
        """Pass on a string that has no opening quote, and say whether it ended before the reply did."""
        cursor = self._cursor
        stops = (self._quote, ",", container.closer, self._call_end)
        while tag := (yield from cursor.copy_until(stops, sink)):
            if tag == self._quote:
                cursor.read(len(tag))
                if (yield from self._ends_value(container)):
                    return True
                sink(tag)
            elif tag == self._call_end or (yield from self._ends_bare_text(container, tag)):
                return True
            else:
                sink(cursor.read(1))
        return False

    def _ends_value(self, container: _Brackets) -> Reading[bool]:
        """Whether the quote that has just been read is a closing one."""
        if (yield from self._sees_markup()):
            return True
        ahead = yield from self._cursor.preview(_PUNCTUATION)
        return bool(_TIGHT_COMMA.match(ahead)) or container.follows_value(ahead)

    def _ends_reply(self) -> Reading[bool]:
        """Whether the end of a call comes next, with no text after it. With text, the string only mentions that tag."""
        ahead = yield from self._cursor.preview(_END_OF_TAG, skip=len(self._call_end))
        return ahead.removeprefix(self._call_end).strip() in ("", *self._after_call)

    def _ends_bare_text(self, container: _Brackets, delimiter: str) -> Reading[bool]:
        """Whether the comma or bracket that comes next is no part of the text."""
        if container.is_array:
            return True
        if delimiter == ",":
            ahead = yield from self._cursor.preview(_PUNCTUATION)
            return container.follows_value(ahead)
        if len(self._containers) > 1:
            return not (yield from self._cursor.sees(delimiter + self._quote))
        ahead = yield from self._cursor.preview(_END_OF_TAG)
        closing_tag = self._call_end.removeprefix("}")
        return ahead.strip() in (delimiter, delimiter + closing_tag)


class _KeyWatcher:
    """Looks for the schema's keys in a string. One there shows that a closing quote was left out further back.

    The text has been passed on by then, so the arguments stay broken and are not given a wrong meaning.
    """

    def __init__(self, schema: ValueSchema, sink: Sink) -> None:
        self._schema = schema
        self._sink = sink
        self._tail = ""
        self.has_seen_key = False
        self.ends_with_key = False

    def add(self, text: str) -> None:
        self._sink(text)
        window = self._tail + text
        ends = [found.end() for found in _KEY_IN_TEXT.finditer(window) if self._schema.declares(found[1])]
        self.has_seen_key = self.has_seen_key or bool(ends)
        self.ends_with_key = len(window) in ends
        self._tail = window[-_MAX_KEY_IN_TEXT:]
