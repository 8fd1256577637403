"""The one streaming parser: from a choice's generated text to events, in any of the formats."""

from collections.abc import Sequence
from dataclasses import replace

from dist_engine.chat.events import Event
from dist_engine.chat.parsing.cursor import ELLIPSIS, Cursor, Reading
from dist_engine.chat.parsing.emitter import Emitter
from dist_engine.chat.parsing.harmony import HarmonyReader
from dist_engine.chat.parsing.text import TextReader
from dist_engine.chat.reply import Prefill, ReplyFormat
from dist_engine.errors import InvalidRequest

# Characters of a prefill's trail, which every choice reads again.
MAX_TRAIL = 4096


class ReplyParser:
    """Parses one choice. It starts where the prefill leaves off, at a cost that does not grow with the prefill."""

    def __init__(self, reply: ReplyFormat) -> None:
        self._cursor = Cursor()
        self._emitter = Emitter(reply)
        self._reading = _read(self._cursor, self._emitter, reply)
        if reply.prefill.trail:
            self._cursor.add(reply.prefill.trail, last=False)
            next(self._reading, None)
            self._emitter.end_prefill()

    @property
    def calls(self) -> int:
        """How many calls the reply has made so far."""
        return self._emitter.num_calls

    @property
    def reasoning_tokens(self) -> int:
        return self._emitter.reasoning_tokens

    def feed(self, text: str, token_ids: Sequence[int] = (), last: bool = False) -> list[Event]:
        """Parse the next piece of text, and return its events. `token_ids` serve only to count those of reasoning."""
        self._emitter.add_tokens(token_ids)
        self._cursor.add(text, last)
        next(self._reading, None)  # runs the reader until it needs more text
        return self._emitter.take_events()


def with_prefill(reply: ReplyFormat, text: str) -> ReplyFormat:
    """`reply` with its `prefill` set from `text`, which the prompt has written. It is parsed once for all choices."""
    if not text:
        return reply
    cursor = Cursor(keeps_trail=True)
    emitter = Emitter(reply)
    reading = _read(cursor, emitter, replace(reply, prefill=Prefill(text)))
    cursor.add(text, last=False)
    next(reading, None)
    undecided = "" if emitter.in_call else cursor.recording + cursor.unread
    prefill = Prefill(trail=cursor.trail, open_call=emitter.take_open_call(), undecided=undecided)
    if len(prefill.trail) > MAX_TRAIL and reply.reasoning and emitter.in_reasoning:
        # A call so far back in the reasoning was only thought about.
        prefill = Prefill(reply.reasoning.openings[0] + ELLIPSIS + cursor.unread, undecided=cursor.unread)
    if len(prefill.trail) > MAX_TRAIL:
        raise InvalidRequest(
            f"The continued message leaves more than {MAX_TRAIL} characters of a call undecided, such as arguments "
            "before the function's name, or brackets that are still open. End the message earlier.",
            "messages",
        )
    return replace(reply, prefill=prefill)


def _read(cursor: Cursor, emitter: Emitter, reply: ReplyFormat) -> Reading[None]:
    reader = HarmonyReader if reply.is_harmony else TextReader
    return reader(cursor, emitter, reply).read()
