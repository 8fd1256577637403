"""Reads arguments that are written as JSON, and passes them on while they are being written."""

import re
from dataclasses import dataclass

from dist_engine.chat.json_text import CONSTANTS, NUMBER, escape
from dist_engine.chat.parsing.cursor import SPACE, Cursor, Reading, Sink

MARKUP = ("</", "<|", "<｜", "<tool_call", "```")  # in every format, the text after the arguments begins like this
_ESCAPED_CHARACTERS = tuple("\"\\/bfnrtu'")
_WORD = re.compile(r'[^,{}\[\]<`"\n]*')
_BARE_KEY = re.compile(r'[^,:{}\[\]<`"\n]*')


@dataclass(frozen=True, slots=True)
class _JsonContainer:
    """An object or an array that is open."""

    closer: str
    start: int  # where its contents start in the cursor's trail


def copy_json(cursor: Cursor, sink: Sink) -> Reading[None]:
    """Pass on one JSON value. Valid JSON stays as it is written, and slips are repaired where the meaning is plain.

    Other slips, such as a quote inside a string, stay: it is better that the client refuses them than that we guess.
    """
    containers: list[_JsonContainer] = []
    held_comma = ""  # dropped if a closing bracket follows it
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
            sink(space if first in "]}" else held_comma + space)
        held_comma = ""
        if first in "\"'":
            yield from copy_string(cursor, sink)
        elif first in "{[":
            sink(cursor.read(1))
            closer = "}" if first == "{" else "]"
            containers.append(_JsonContainer(closer, start=cursor.trail_position()))
        elif first in "]}":
            container = containers.pop()
            cursor.forget_trail(container.start)
            cursor.read(1)
            sink(container.closer)
        elif first == ",":
            cursor.forget_trail(containers[-1].start)
            held_comma = cursor.read(1)
        elif first == ":":
            sink(cursor.read(1))
        else:
            yield from _copy_word(cursor, sink, is_key)
        if not containers:
            return
        is_key = first in "{," and containers[-1].closer == "}"


def read_json(cursor: Cursor) -> Reading[str]:
    """Read one value as `copy_json` does, and return its JSON."""
    pieces: list[str] = []
    yield from copy_json(cursor, pieces.append)
    return "".join(pieces)


def copy_string(cursor: Cursor, sink: Sink) -> Reading[None]:
    """Pass on a string that has escapes, as JSON. Its opening quote, single or double, must come next."""
    quote = cursor.read(1)
    start = cursor.trail_position()
    sink('"')
    while tag := (yield from cursor.copy_until((quote, "\\"), lambda text: sink(escape(text)))):
        cursor.forget_trail(start)
        cursor.read(1)
        if tag == quote:
            sink('"')
            return
        escaped = yield from cursor.accept(*_ESCAPED_CHARACTERS)
        if escaped == "'":  # which JSON does not escape
            sink("'")
        elif escaped:
            sink("\\" + escaped)
        else:  # the backslash stands for itself
            sink("\\\\")


def _copy_word(cursor: Cursor, sink: Sink, is_key: bool) -> Reading[None]:
    """Pass on a number or a constant. Any other word gets the quotes that it lacks."""
    run = cursor.read(1)
    run += yield from cursor.take(_BARE_KEY if is_key else _WORD)
    word = run.rstrip()
    space = run[len(word) :]
    if not is_key and (word in CONSTANTS or NUMBER.fullmatch(word)):
        sink(CONSTANTS.get(word, word) + space)
    else:
        sink(f'"{escape(word)}"{space}')
