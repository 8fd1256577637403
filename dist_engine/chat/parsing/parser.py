"""The one streaming parser: from a choice's generated text to events, in any of the formats."""

import re
from collections.abc import Sequence
from dataclasses import replace

from dist_engine.chat.events import Event
from dist_engine.chat.formats import ARGUMENTS_ONLY, ReasoningFormat
from dist_engine.chat.parsing.calls import CallReader
from dist_engine.chat.parsing.cursor import ELLIPSIS, SPACE, Cursor, Reading, Sink, discard
from dist_engine.chat.parsing.emitter import Emitter
from dist_engine.chat.parsing.harmony import HarmonyReader
from dist_engine.chat.reply import Prefill, ReplyFormat
from dist_engine.errors import InvalidRequest

# Characters of a prefill's trail, which every choice reads again.
MAX_TRAIL = 4096
_LINE_BREAKS = re.compile(r"\n*")


class ReplyParser:
    """Reads one choice. It starts where the prefill leaves off, at a cost that the prefill's length does not change."""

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
        return self._emitter.calls

    @property
    def reasoning_tokens(self) -> int:
        return self._emitter.reasoning_tokens

    def feed(self, text: str, token_ids: Sequence[int] = (), last: bool = False) -> list[Event]:
        """The events in the next piece of text. The tokens only serve to count those of the reasoning."""
        self._emitter.add_tokens(token_ids)
        self._cursor.add(text, last)
        next(self._reading, None)
        return self._emitter.take_events()


def with_prefill(reply: ReplyFormat, text: str) -> ReplyFormat:
    """Parse what the prompt has written of the reply, once for all choices."""
    if not text:
        return reply
    cursor = Cursor(keeps_trail=True)
    emitter = Emitter(reply)
    reading = _read(cursor, emitter, replace(reply, prefill=Prefill(text)))
    cursor.add(text, last=False)
    next(reading, None)
    undecided = "" if emitter.in_call else cursor.recording + cursor.unread
    prefill = Prefill(cursor.trail, emitter.take_open_call(), undecided)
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
    reader = HarmonyReader if reply.is_harmony else _TextReader
    return reader(cursor, emitter, reply).read()


class _TextReader:
    """Reads reasoning, and then text with calls in it."""

    def __init__(self, cursor: Cursor, emitter: Emitter, reply: ReplyFormat) -> None:
        self._cursor = cursor
        self._emitter = emitter
        self._reply = reply
        self._calls = CallReader(cursor, emitter, reply, reply.calls) if reply.calls else None
        self._call_tags = self._calls.tags if self._calls else ()

    def read(self) -> Reading[None]:
        reply = self._reply
        if reply.reasoning and (yield from self._opens_reasoning(reply.reasoning)):
            yield from self._reasoning(reply.reasoning)
        if reply.calls == ARGUMENTS_ONLY:
            yield from self._arguments_only()
        elif reply.constrained:
            yield from self._calls_or_answer()
        else:
            yield from self._text_and_calls(self._emitter.text)
        self._emitter.end_text()

    def _opens_reasoning(self, form: ReasoningFormat) -> Reading[bool]:
        cursor = self._cursor
        emitter = self._emitter
        is_loose = form.anywhere and not self._reply.constrained
        cursor.record()
        yield from cursor.take(SPACE)
        opening = yield from cursor.accept(*form.openings, *(form.stray_openings if is_loose else ()))
        space = cursor.recorded()
        if not (opening or (is_loose and self._has_only_closing(form))):
            emitter.end_reasoning("")
            emitter.text(space)
            return False
        emitter.start_reasoning()
        emitter.found_markup()
        if opening and opening == self._reply.prefill.trail:  # the model at times repeats the prompt's tag
            cursor.record()
            yield from cursor.take(SPACE)
            repeated = yield from cursor.accept(*form.openings)
            space = cursor.recorded()
            emitter.reasoning("" if repeated else space)
        return True

    def _has_only_closing(self, form: ReasoningFormat) -> bool:
        """Whether the reply's first tag closes reasoning. A stream has sent the text before it by the time it comes."""
        if not self._cursor.has_ended:
            return False
        tags = (*form.closings, *form.openings, *self._reply.call_tags_in_reasoning)
        first = re.search("|".join(map(re.escape, tags)), self._cursor.unread)
        return first is not None and first[0] in form.closings

    def _reasoning(self, form: ReasoningFormat) -> Reading[None]:
        cursor = self._cursor
        emitter = self._emitter
        call_tags = self._reply.call_tags_in_reasoning
        tag = yield from cursor.until(form.closings + call_tags, emitter.reasoning)
        if tag in call_tags:
            # Only what follows tells a call that is thought about from one that is made without closing the reasoning.
            cursor.record()
            closing = yield from cursor.until(form.closings, discard)
            held = cursor.recorded()
            if not closing:
                cursor.add(held, last=True)
                yield from self._text_and_calls(emitter.reasoning, in_reasoning=True)
                emitter.end_reasoning(tag if emitter.calls else "")
                return
            emitter.reasoning(held)
            tag = closing
        cursor.read(len(tag))
        emitter.found_markup()
        emitter.end_reasoning(tag)
        yield from cursor.take(_LINE_BREAKS)

    def _arguments_only(self) -> Reading[None]:
        yield from self._cursor.take(SPACE)
        if (yield from self._cursor.peek()):
            self._emitter.start_call(next(iter(self._reply.tools)))
            yield from self._cursor.until((), self._emitter.arguments)

    def _calls_or_answer(self) -> Reading[None]:
        cursor = self._cursor
        emitter = self._emitter
        while self._calls:
            emitter.text((yield from cursor.take(SPACE)))
            tag = yield from cursor.sees(*self._call_tags)
            if not (tag and (yield from self._calls_at(tag, emitter.text))):
                break
        yield from cursor.until((), emitter.text)

    def _text_and_calls(self, sink: Sink, in_reasoning: bool = False) -> Reading[None]:
        cursor = self._cursor
        form = self._reply.reasoning
        call_tags = self._reply.call_tags_in_reasoning if in_reasoning and self._reply.guarded else self._call_tags
        reasoning_tags = form.openings + form.closings if form and form.anywhere and not in_reasoning else ()
        first_tag = None
        while tag := (yield from cursor.until(call_tags + reasoning_tags, sink)):
            if first_tag is None:
                first_tag = cursor.mark()
            cursor.forget(first_tag)
            if form and tag in reasoning_tags:
                yield from self._later_reasoning(form, tag)
            else:
                yield from self._calls_at(tag, sink)

    def _later_reasoning(self, form: ReasoningFormat, tag: str) -> Reading[None]:
        """Reads reasoning that follows text or a call, or drops a closing tag that stands alone."""
        self._cursor.read(len(tag))
        self._emitter.found_markup()
        if tag in form.openings:
            yield from self._reasoning(form)

    def _calls_at(self, tag: str, sink: Sink) -> Reading[bool]:
        """Reads the calls at a tag, and passes on as text what is no part of one."""
        assert self._calls is not None
        self._cursor.record()
        has_called = yield from self._calls.read(tag)
        sink(self._cursor.recorded())
        return has_called
