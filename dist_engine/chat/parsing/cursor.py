"""Reads text that arrives in pieces as if it were whole.

Each read is a generator that yields when it needs more text. No read decides anything on text that the next piece could
change, so what is built on them cannot depend on where the text is cut. Only the start of a tag is ever left unread,
so their work is linear.

A generator cannot be copied. To copy a reader's state, the cursor keeps a *trail*: a short text that brings a new
reader to the same state. It is what has been read, less what the readers no longer depend on:

    read:   It is late.<tool_call>{"name": "f", "arguments": {"a": [1, 2, 3], "b": "a very long string, which is op
    trail:  It is late.<tool_call>{"name": "f", "arguments": {, "b": "a very long stri…
"""

import re
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from functools import cache
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], object]
SPACE = re.compile(r"\s*")
ELLIPSIS = "…"  # stands for text that was left out, and is part of no tag
_MAX_RUN_IN_TRAIL = 16
_MAX_PREVIEW = 128


@cache
def _patterns(tags: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str], int]:
    """What matches the longest of the tags, what matches the start of one at the end of a text, and their length."""
    starts = {tag[:n] for tag in tags for n in range(1, len(tag))}
    whole, start = ("|".join(map(re.escape, sorted(x, key=len, reverse=True))) or "(?!)" for x in (tags, starts))
    return re.compile(whole), re.compile(rf"(?:{start})\Z"), max(map(len, tags), default=0)


@cache
def words(markup: str) -> tuple[str, ...]:
    """The parts of some markup between which white space may stand."""
    return tuple(filter(None, re.split(r"\s+|(?<=[>\]])|(?=<)", markup)))


class Cursor:
    def __init__(self, keeps_trail: bool = False) -> None:
        self._text = ""
        self._at = 0
        self._ended = False
        self._recorded: list[str] | None = None
        self._trail: list[str] | None = [] if keeps_trail else None
        self._holders = 0

    def add(self, text: str, last: bool) -> None:
        self._text = self.unread + text
        self._at = 0
        self._ended = last

    @property
    def unread(self) -> str:
        return self._text[self._at :]

    @property
    def has_ended(self) -> bool:
        """Whether all of the text has arrived."""
        return self._ended

    def record(self) -> None:
        """Keep what is read from now on, in case it is not the markup that it looks like."""
        self._recorded = []

    @property
    def recording(self) -> str:
        return "".join(self._recorded or ())

    def recorded(self) -> str:
        """Ends the recording."""
        text = self.recording
        self._recorded = None
        return text

    @property
    def trail(self) -> str:
        return "".join(self._trail or ()) + self.unread

    def mark(self) -> int:
        """The current place in the trail."""
        return len(self._trail or ())

    def forget(self, start: int, end: int | None = None) -> None:
        """Drop the trail between two marks. The caller vouches that its state is the same without that text."""
        if self._trail is not None and not self._is_holding:
            del self._trail[start:end]

    @contextmanager
    def holding(self) -> Iterator[None]:
        """Keep the trail whole, for a reader that collects text before it passes it on."""
        self._holders += 1
        yield
        self._holders -= 1

    @property
    def _is_holding(self) -> bool:
        return self._holders > 0 or self._recorded is not None

    def peek(self) -> Reading[str]:
        """The next character, or "" at the end."""
        while self._at == len(self._text) and not self._ended:
            yield
        return self._text[self._at : self._at + 1]

    def preview(self, stop: re.Pattern[str], skip: int = 0) -> Reading[str]:
        """The text up to and with the next character of a class after `skip`, unread. It is cut off if that is far."""
        while True:
            limit = self._at + _MAX_PREVIEW
            if found := stop.search(self._text, self._at + skip, limit):
                return self._text[self._at : found.end()]
            if self._ended or len(self._text) >= limit:
                return self._text[self._at : limit]
            yield

    def sees(self, *tags: str) -> Reading[str]:
        """The tag that comes next, or ""."""
        whole, start, _ = _patterns(tags)
        yield from self.peek()
        while not self._ended and start.match(self._text, self._at):
            yield
        return found[0] if (found := whole.match(self._text, self._at)) else ""

    def accept(self, *tags: str) -> Reading[str]:
        """Reads the tag that comes next, if one does."""
        tag = yield from self.sees(*tags)
        return self.read(len(tag))

    def expect(self, markup: str) -> Reading[bool]:
        """Reads as much of the markup as comes next, whatever its white space, and says whether that was all."""
        for word in words(markup):
            yield from self.take(SPACE)
            if not (yield from self.accept(word)):
                return False
        return True

    def take(self, characters: re.Pattern[str]) -> Reading[str]:
        """Reads a run of characters. The pattern is one class, with a star."""
        pieces = []
        while True:
            run = characters.match(self._text, self._at)
            pieces.append(self.read(len(run[0]) if run else 0))
            if self._at < len(self._text) or self._ended:
                return "".join(pieces)
            yield

    def until(self, tags: tuple[str, ...], sink: Sink) -> Reading[str]:
        """Passes text on up to a tag, and returns the tag, unread, or "" at the end."""
        whole, start, longest = _patterns(tags)
        while True:
            text = self._text
            started = None if self._ended else start.search(text, max(self._at, len(text) - longest))
            certain = started.start() if started else len(text)
            found = whole.search(text, self._at)
            stop = min(found.start(), certain) if found else certain
            if stop > self._at:
                sink(self._read_run(stop - self._at))
            if found and stop < certain:
                return found[0]
            if self._ended:
                return ""
            yield

    def read(self, count: int) -> str:
        """Reads characters that are known to be there."""
        piece = self._text[self._at : self._at + count]
        self._at += count
        if self._recorded is not None:
            self._recorded.append(piece)
        if piece and self._trail is not None:
            self._trail.append(piece)
        return piece

    def _read_run(self, count: int) -> str:
        """Reads text that holds no tag. Only its start can have decided anything, so the trail keeps no more."""
        run = self.read(count)
        if self._trail and count > _MAX_RUN_IN_TRAIL and not self._is_holding:
            self._trail[-1] = run[:_MAX_RUN_IN_TRAIL] + ELLIPSIS
        return run


def discard(text: str) -> None:
    """A sink for text that is not needed."""
