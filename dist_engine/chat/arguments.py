"""Reads a call's arguments, and passes them on as JSON while they are being written."""

import json
import re
from typing import Any

import msgspec

from dist_engine.chat.cursor import SPACE, Cursor, Reading, Sink, words
from dist_engine.chat.formats import ToolFormat, between_holes
from dist_engine.chat.tools import Tool, json_type

_WORD, _BARE_KEY = re.compile(r'[^,{}\[\]<`"\n]*'), re.compile(r'[^,:{}\[\]<`"\n]*')
_KEY, _LETTERS = re.compile(r'[^<>"\n]*'), re.compile(r"[a-z]*")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
# Some templates write Python's, and their models have learned that.
_CONSTANTS = {"true": "true", "false": "false", "null": "null", "True": "true", "False": "false", "None": "null"}
_MARKUP = ("</", "<|", "<｜", "<tool_call", "```")  # how what follows the arguments begins, in any format
_FIRST_CHARACTERS = {"object": "{", "array": "[", "number": "-0123456789"}


def escape(text: str) -> str:
    """Text as it stands inside a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


def decode(text: str) -> Any:
    """The value of some JSON, or `...` if it is not JSON."""
    try:
        return msgspec.json.decode(text)
    except (ValueError, RecursionError):
        return ...


def copy_json(cursor: Cursor, sink: Sink, quote: str = "") -> Reading[None]:
    """Passes on one value. Valid JSON stays as it is written, and slips are repaired where the meaning is plain.

    What stays broken, such as a quote inside a string, is better refused by the client than guessed at.
    """
    closers: list[str] = []
    comma, is_key = "", False
    while True:
        space = yield from cursor.take(SPACE)
        first = yield from cursor.peek()
        mark = yield from cursor.accept('"', "'", quote or '"')
        if not first:
            return
        if not mark and ((yield from cursor.sees(*_MARKUP)) or (first in "]},:" and not closers)):
            sink("".join(reversed(closers)))
            return
        # A comma waits for what follows it, since none may stand before a closing bracket.
        sink(("" if first in "]}" else comma) + (space if closers else ""))
        comma = ""
        if mark:
            yield from _copy_string(cursor, sink, mark, escapes=mark != quote)
        elif first in "{[":
            closers.append("}" if first == "{" else "]")
            sink(cursor.read(1))
        elif first in "]}":
            cursor.read(1)
            sink(closers.pop())
        elif first == ",":
            comma = cursor.read(1)
        elif first == ":":
            sink(cursor.read(1))
        else:
            run = cursor.read(1) + (yield from cursor.take(_BARE_KEY if is_key else _WORD))
            word = run.rstrip()
            scalar = None if is_key else word if _NUMBER.fullmatch(word) else _CONSTANTS.get(word)
            sink((scalar or f'"{escape(word)}"') + run[len(word) :])
        if not closers:
            return
        is_key = first in "{," and closers[-1] == "}"


def _copy_string(cursor: Cursor, sink: Sink, mark: str, escapes: bool) -> Reading[None]:
    sink('"')
    tags = (mark, "\\") if escapes else (mark,)
    while tag := (yield from cursor.until(tags, lambda text: sink(escape(text)))):
        cursor.read(len(tag))
        if tag == mark:
            sink('"')
            return
        escaped = yield from cursor.accept(*"\"\\/bfnrtu'")
        sink("'" if escaped == "'" else "\\" + (escaped or "\\"))


class _Value:
    """Turns a value that is written bare into JSON. A string passes on as soon as it cannot be anything else."""

    def __init__(self, types: frozenset[str], sink: Sink) -> None:
        self._types, self._sink = types, sink
        self._held: list[str] | None = []
        self._start = ""

    def add(self, text: str) -> None:
        if self._held is None:
            self._sink(escape(text))
            return
        self._held.append(text)
        self._start += text[: 6 - len(self._start)]
        if self._start and "string" in self._types and not self._may_be_other():
            self._sink('"' + escape("".join(self._held)))
            self._held = None

    def _may_be_other(self) -> bool:
        if any(self._start[0] in _FIRST_CHARACTERS.get(kind, "") for kind in self._types):
            return True
        return len(self._types) > 1 and any(constant.startswith(self._start) for constant in _CONSTANTS)

    def end(self) -> None:
        if self._held is None:
            self._sink('"')
            return
        text = "".join(self._held)
        spelled = text if "string" in self._types else text.strip()
        spelled = _CONSTANTS.get(spelled, spelled)
        value = decode(spelled)
        fits = value is not ... and ("string" not in self._types or json_type(value) in self._types - {"string"})
        self._sink(spelled if fits else f'"{escape(text)}"')


class Parameters:
    """Reads arguments that each stand between tags. Their values are bare, so the tool's schema gives the types."""

    def __init__(self, cursor: Cursor, sink: Sink, form: ToolFormat, tool: Tool | None) -> None:
        self._cursor, self._sink, self._tool = cursor, sink, tool
        self._before_key, *self._after_key, self._after_value = between_holes(form.parameter)
        self._key_tag, self._end_tags = words(self._before_key)[0], words(form.tail + form.closing)
        # A line break that the format puts around a value is not part of it.
        self._padding = "\n" if self._after_value.startswith("\n") else ""
        closing = self._after_value.strip()
        self._closings = (self._padding + closing, closing)
        # Models that write it on a line of its own at times leave it out, before a parameter or the end of the call.
        self._ending = "\n" + form.tail + form.closing
        self._stops = (*self._closings, "\n" + self._key_tag, self._ending) if self._padding else self._closings
        self._seen: set[str] = set()
        self._is_cut_off = False

    def copy(self) -> Reading[None]:
        self._sink("{")
        found = yield from self._key()
        while found:
            key, is_string = found
            self._sink((", " if self._seen else "") + f'"{escape(key)}": ')
            self._seen.add(key)
            found = yield from self._value(self._types(key, is_string))
        self._sink("" if self._is_cut_off else "}")

    def _types(self, key: str, is_string: str) -> frozenset[str]:
        types = (self._tool or Tool("")).types_of(key)
        said = {"true": types & {"string"}, "false": types - {"string"}}.get(is_string)
        return said or types

    def _key(self) -> Reading[tuple[str, str] | None]:
        """Reads up to a value. Returns its key, and whether the model calls it a string."""
        cursor, is_string = self._cursor, ""
        if not (yield from cursor.expect(self._before_key)):
            return None
        key = yield from cursor.take(_KEY)
        if len(self._after_key) > 1 and (yield from cursor.expect(self._after_key[0])):
            is_string = yield from cursor.take(_LETTERS)
        # DeepSeek's `string` attribute can be missing, and then its quote has been read already.
        if not ((yield from cursor.expect(self._after_key[-1])) or (yield from cursor.accept(">"))):
            return None
        return key.strip(), is_string

    def _value(self, types: frozenset[str]) -> Reading[tuple[str, str] | None]:
        """Reads a value and the next key. Returns that key, if there is one."""
        cursor = self._cursor
        if self._padding:
            yield from cursor.accept(self._padding)
        if "string" not in types:
            yield from cursor.take(SPACE)
            if (yield from cursor.sees("{", "[")):
                yield from copy_json(cursor, self._sink)
                return (yield from self._rest_of_value(lambda _: None))
        value = _Value(types, self._sink)
        following = yield from self._rest_of_value(value.add)
        if not self._is_cut_off:
            value.end()
        return following

    def _rest_of_value(self, sink: Sink) -> Reading[tuple[str, str] | None]:
        """Nothing is escaped in a value, so a tag ends it only if what follows fits."""
        cursor = self._cursor
        while tag := (yield from cursor.until(self._stops, sink)):
            if tag == self._ending:
                return None
            cursor.record()
            if closed := tag in self._closings:
                cursor.read(len(tag))
                yield from cursor.take(SPACE)
                if not (yield from cursor.peek()) or (yield from cursor.sees(*self._end_tags)):
                    cursor.recorded()
                    return None
            found = yield from self._key()
            text = cursor.recorded()
            if found and (closed or (self._tool and found[0] in self._tool.properties and found[0] not in self._seen)):
                return found
            if closed and not (yield from cursor.peek()):
                break
            sink(text)
        self._is_cut_off = True
        return None
