"""Reads text that arrives in pieces as if it were whole.

Each read is a generator that yields when it needs more text, so a reader is an ordinary recursive-descent parser with
`yield from` before each read. No read decides anything on text that the next piece could change, so the result cannot
depend on where the text is cut. Only the start of a tag is ever left unread, so the work is linear.

A *recording* keeps what is read while it may or may not be markup, so that it can still be passed on as text.

Every choice of a request starts where the prefill left off, but a generator cannot be copied. So the cursor keeps a
*trail*: a short text that brings a new reader to the same state. It is what has been read, less what the readers no
longer depend on:

    read:   It is late.<tool_call>{"name": "f", "arguments": {"a": [1, 2, 3], "b": "a very long string, which is op
    trail:  It is late.<tool_call>{"name": "f", "arguments": {, "b": "a very long stri…
"""

import re
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple, TypeVar

from dist_engine.chat.formats import any_of, words

T = TypeVar("T")
Reading = Generator[None, None, T]  # a read, which yields while it lacks text and then returns a T
Sink = Callable[[str], object]  # takes text as it is read
SPACE = re.compile(r"\s*")
ELLIPSIS = "…"  # stands for text that was left out, and is part of no tag
_MAX_RUN_IN_TRAIL = 16
_MAX_PREVIEW = 128


class _TagPatterns(NamedTuple):
    whole: re.Pattern[str]  # matches a tag, the longest if several fit
    unfinished: re.Pattern[str]  # matches the start of a tag at the end of the text
    max_length: int


@cache
def _patterns(tags: tuple[str, ...]) -> _TagPatterns:
    prefixes = {tag[:length] for tag in tags for length in range(1, len(tag))}
    return _TagPatterns(
        whole=re.compile(any_of(tags)),
        unfinished=re.compile(rf"(?:{any_of(prefixes)})\Z"),
        max_length=max(map(len, tags), default=0),
    )


class Cursor:
    """A position in a text that is still arriving."""

    def __init__(self, keeps_trail: bool = False) -> None:
        self._text = ""
        self._position = 0
        self._ended = False
        self._recorded: list[str] | None = None
        self._trail: list[str] | None = [] if keeps_trail else None
        self._trail_keepers = 0

    def add(self, text: str, last: bool) -> None:
        """Append text. `last` says that no more will come."""
        self._text = self.unread + text
        self._position = 0
        self._ended = last

    @property
    def unread(self) -> str:
        return self._text[self._position :]

    @property
    def has_ended(self) -> bool:
        """Whether all of the text has arrived."""
        return self._ended

    def start_recording(self) -> None:
        """Keep what is read from now on, in case it is not the markup that it looks like."""
        self._recorded = []

    @property
    def recording(self) -> str:
        return "".join(self._recorded or ())

    def end_recording(self) -> str:
        """Stop recording, and return what was recorded."""
        text = self.recording
        self._recorded = None
        return text

    @property
    def trail(self) -> str:
        return "".join(self._trail or ()) + self.unread

    def trail_position(self) -> int:
        """The end of the trail so far, for a later `forget_trail`."""
        return len(self._trail or ())

    def forget_trail(self, start: int, end: int | None = None) -> None:
        """Drop the trail between two positions. The caller's state must be the same without that text."""
        if self._trail is not None and not self._keeps_whole_trail:
            del self._trail[start:end]

    @contextmanager
    def keeping_trail(self) -> Iterator[None]:
        """Keep the trail whole, for a reader that collects text before it passes it on."""
        self._trail_keepers += 1
        yield
        self._trail_keepers -= 1

    @property
    def _keeps_whole_trail(self) -> bool:
        return self._trail_keepers > 0 or self._recorded is not None

    def peek(self) -> Reading[str]:
        """The next character, or "" at the end."""
        while self._position == len(self._text) and not self._ended:
            yield
        return self._text[self._position : self._position + 1]

    def preview(self, stop: re.Pattern[str], skip: int = 0) -> Reading[str]:
        """Look ahead, without reading, up to and including the next match of `stop` after `skip` characters.

        The text is cut off if that match is far away.
        """
        while True:
            limit = self._position + _MAX_PREVIEW
            if found := stop.search(self._text, self._position + skip, limit):
                return self._text[self._position : found.end()]
            if self._ended or len(self._text) >= limit:
                return self._text[self._position : limit]
            yield

    def sees(self, *tags: str) -> Reading[str]:
        """The one of the tags that comes next, without reading it, or ""."""
        patterns = _patterns(tags)
        yield from self.peek()
        while not self._ended and patterns.unfinished.match(self._text, self._position):
            yield
        found = patterns.whole.match(self._text, self._position)
        return found[0] if found else ""

    def accept(self, *tags: str) -> Reading[str]:
        """Read and return the one of the tags that comes next. If none does, return ""."""
        tag = yield from self.sees(*tags)
        return self.read(len(tag))

    def expect(self, markup: str) -> Reading[bool]:
        """Read as much of the markup as comes next, whatever its white space, and say whether that was all of it."""
        for word in words(markup):
            yield from self.take(SPACE)
            if not (yield from self.accept(word)):
                return False
        return True

    def take(self, characters: re.Pattern[str]) -> Reading[str]:
        """Read and return a run of characters. The pattern must be one character class with a star."""
        pieces = []
        while True:
            run = characters.match(self._text, self._position)
            pieces.append(self.read(len(run[0]) if run else 0))
            if self._position < len(self._text) or self._ended:
                return "".join(pieces)
            yield

    def copy_until(self, tags: tuple[str, ...], sink: Sink) -> Reading[str]:
        """Pass text to the sink up to the first of the tags. Returns that tag without reading it, or "" at the end."""
        whole, unfinished, max_length = _patterns(tags)
        while True:
            text = self._text
            certain_end = len(text)  # from here on, the text may yet become a tag
            if not self._ended:
                started = unfinished.search(text, max(self._position, len(text) - max_length))
                if started:
                    certain_end = started.start()
            found = whole.search(text, self._position)
            stop = min(found.start(), certain_end) if found else certain_end
            if stop > self._position:
                sink(self._read_run(stop - self._position))
            if found and stop < certain_end:
                return found[0]
            if self._ended:
                return ""
            yield

    def read(self, count: int) -> str:
        """Read characters that are known to be there."""
        piece = self._text[self._position : self._position + count]
        self._position += count
        if self._recorded is not None:
            self._recorded.append(piece)
        if piece and self._trail is not None:
            self._trail.append(piece)
        return piece

    def _read_run(self, count: int) -> str:
        """Read text that holds no tag. Only its start can have decided anything, so the trail keeps no more."""
        run = self.read(count)
        if self._trail and count > _MAX_RUN_IN_TRAIL and not self._keeps_whole_trail:
            self._trail[-1] = run[:_MAX_RUN_IN_TRAIL] + ELLIPSIS
        return run


def discard(text: str) -> None:
    """A sink for text that is not needed."""
