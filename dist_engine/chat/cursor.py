"""Reads text that arrives in pieces as if it were whole.

Each read is a generator that yields when it needs more text. No read decides anything on text that the next piece could
change, so what is built on them cannot depend on where the text is cut. Only the start of a tag is ever left unread,
so their work is linear.
"""

import re
from collections.abc import Callable, Generator
from functools import cache
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], object]
SPACE = re.compile(r"\s*")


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
    def __init__(self) -> None:
        self._text, self._at, self._ended = "", 0, False
        self._recorded: list[str] | None = None

    def add(self, text: str, last: bool) -> None:
        self._text, self._at, self._ended = self._text[self._at :] + text, 0, last

    @property
    def undecided(self) -> int:
        """How many characters are recorded or unread."""
        return sum(map(len, self._recorded or ())) + len(self._text) - self._at

    def record(self, start: str = "") -> None:
        """Keep what is read from now on, in case it is not the markup that it looks like."""
        self._recorded = [start]

    def recorded(self) -> str:
        """Ends the recording."""
        pieces, self._recorded = self._recorded or [], None
        return "".join(pieces)

    def peek(self) -> Reading[str]:
        """The next character, or "" at the end."""
        while self._at == len(self._text) and not self._ended:
            yield
        return self._text[self._at : self._at + 1]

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
                sink(self.read(stop - self._at))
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
        return piece
