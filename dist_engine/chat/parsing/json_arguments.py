"""Reads arguments that are written as JSON, and passes them on while they are being written."""

import json
import re
from dataclasses import dataclass
from typing import Any

import msgspec

from dist_engine.chat.parsing.cursor import SPACE, Cursor, Reading, Sink

NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
# Some templates write Python's, and their models have learned that.
CONSTANTS = {"true": "true", "false": "false", "null": "null", "True": "true", "False": "false", "None": "null"}
MARKUP = ("</", "<|", "<｜", "<tool_call", "```")  # how what follows the arguments begins, in any format
_TYPES_BY_START = {"{": "object", "[": "array", '"': "string", "t": "boolean", "f": "boolean", "n": "null"}
_WORD = re.compile(r'[^,{}\[\]<`"\n]*')
_BARE_KEY = re.compile(r'[^,:{}\[\]<`"\n]*')


def escape(text: str) -> str:
    """Text as it stands inside a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


def decode(text: str) -> Any:
    """The value of some JSON, or `...` if it is not JSON."""
    try:
        return msgspec.json.decode(text)
    except (ValueError, RecursionError):
        return ...


def type_of_json(text: str) -> str | None:
    """The schema type of some JSON, or None if it is not JSON. Its value is not built, since it can be huge."""
    try:
        msgspec.json.decode(text, type=msgspec.Raw)
    except (ValueError, RecursionError):
        return None
    return _TYPES_BY_START.get(text.lstrip()[0], "number")


def typed_json(text: str, types: frozenset[str]) -> str:
    """The JSON for a value that is written bare, given the types that its schema allows."""
    may_be_string = "string" in types
    spelled = text if may_be_string else text.strip()
    spelled = CONSTANTS.get(spelled, spelled)
    found = type_of_json(spelled)
    if found is None or (may_be_string and found not in types - {"string"}):
        return f'"{escape(text)}"'
    return spelled


@dataclass(frozen=True, slots=True)
class _JsonContainer:
    closer: str
    start: int  # of its contents, in the cursor's trail


def copy_json(cursor: Cursor, sink: Sink) -> Reading[None]:
    """Passes on one value. Valid JSON stays as it is written, and slips are repaired where the meaning is plain.

    What stays broken, such as a quote inside a string, is better refused by the client than guessed at.
    """
    containers: list[_JsonContainer] = []
    comma = ""  # waits for what follows it, since none may stand before a closing bracket
    is_key = False
    while True:
        space = yield from cursor.take(SPACE)
        first = yield from cursor.peek()
        if not first:
            return
        is_stray = first in "]},:" and not containers
        if is_stray or (first in "<`" and (yield from cursor.sees(*MARKUP))):
            sink("".join(container.closer for container in reversed(containers)))
            return
        if containers:
            sink(space if first in "]}" else comma + space)
        comma = ""
        if first in "\"'":
            yield from copy_string(cursor, sink)
        elif first in "{[":
            sink(cursor.read(1))
            containers.append(_JsonContainer("}" if first == "{" else "]", cursor.mark()))
        elif first in "]}":
            container = containers.pop()
            cursor.forget(container.start)
            cursor.read(1)
            sink(container.closer)
        elif first == ",":
            cursor.forget(containers[-1].start)
            comma = cursor.read(1)
        elif first == ":":
            sink(cursor.read(1))
        else:
            yield from _copy_word(cursor, sink, is_key)
        if not containers:
            return
        is_key = first in "{," and containers[-1].closer == "}"


def read_json(cursor: Cursor) -> Reading[str]:
    """Reads one value as `copy_json` does, and returns it."""
    pieces: list[str] = []
    yield from copy_json(cursor, pieces.append)
    return "".join(pieces)


def copy_string(cursor: Cursor, sink: Sink) -> Reading[None]:
    """Passes on a string that has escapes, in the single or double quotes that come next."""
    quote = cursor.read(1)
    start = cursor.mark()
    sink('"')
    while tag := (yield from cursor.until((quote, "\\"), lambda text: sink(escape(text)))):
        cursor.forget(start)
        cursor.read(1)
        if tag == quote:
            sink('"')
            return
        escaped = yield from cursor.accept(*"\"\\/bfnrtu'")
        sink("'" if escaped == "'" else "\\" + (escaped or "\\"))


def _copy_word(cursor: Cursor, sink: Sink, is_key: bool) -> Reading[None]:
    """Passes on a number or a constant. Any other word gets the quotes that it lacks."""
    run = cursor.read(1) + (yield from cursor.take(_BARE_KEY if is_key else _WORD))
    word = run.rstrip()
    space = run[len(word) :]
    if not is_key and (word in CONSTANTS or NUMBER.fullmatch(word)):
        sink(CONSTANTS.get(word, word) + space)
    else:
        sink(f'"{escape(word)}"{space}')
