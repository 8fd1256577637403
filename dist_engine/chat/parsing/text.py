"""Reads a reply in any format but Harmony: reasoning, and then text with calls in it."""

import re

from dist_engine.chat.formats import ARGUMENTS_ONLY, ReasoningFormat
from dist_engine.chat.parsing.calls import CallReader
from dist_engine.chat.parsing.cursor import SPACE, Cursor, Reading, Sink, discard
from dist_engine.chat.parsing.emitter import Emitter
from dist_engine.chat.reply import ReplyFormat

_LINE_BREAKS = re.compile(r"\n*")


class TextReader:
    """Reads one choice, and hands its reasoning, text and calls to the emitter."""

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
        """Read the opening tag, and say whether the reply starts with reasoning."""
        cursor = self._cursor
        emitter = self._emitter
        is_loose = form.anywhere and not self._reply.constrained
        cursor.start_recording()
        yield from cursor.take(SPACE)
        openings = form.openings + form.stray_openings if is_loose else form.openings
        opening = yield from cursor.accept(*openings)
        space = cursor.end_recording()
        if not (opening or (is_loose and self._has_only_closing(form))):
            emitter.end_reasoning("")
            emitter.text(space)
            return False
        emitter.start_reasoning()
        emitter.found_markup()
        if opening and opening == self._reply.prefill.trail:  # the model at times repeats the prompt's tag
            cursor.start_recording()
            yield from cursor.take(SPACE)
            repeated = yield from cursor.accept(*form.openings)
            space = cursor.end_recording()
            if not repeated:
                emitter.reasoning(space)
        return True

    def _has_only_closing(self, form: ReasoningFormat) -> bool:
        """Whether the reply's first tag is a closing one, so that the text before it is reasoning.

        This is only known for a whole reply. A stream has sent that text by the time the tag comes.
        """
        if not self._cursor.has_ended:
            return False
        tags = (*form.closings, *form.openings, *self._reply.call_tags_in_reasoning)
        first = re.search("|".join(map(re.escape, tags)), self._cursor.unread)
        return first is not None and first[0] in form.closings

    def _reasoning(self, form: ReasoningFormat) -> Reading[None]:
        """Read reasoning, from after its opening tag to after its closing tag."""
        cursor = self._cursor
        emitter = self._emitter
        call_tags = self._reply.call_tags_in_reasoning
        tag = yield from cursor.copy_until(form.closings + call_tags, emitter.reasoning)
        if tag in call_tags:
            # Only what follows tells a call that is thought about from one that is made without closing the reasoning.
            cursor.start_recording()
            closing = yield from cursor.copy_until(form.closings, discard)
            held = cursor.end_recording()
            if not closing:  # the reply has ended, so read the held text again, for calls
                cursor.add(held, last=True)
                yield from self._text_and_calls(emitter.reasoning, in_reasoning=True)
                emitter.end_reasoning(tag if emitter.num_calls else "")
                return
            emitter.reasoning(held)
            tag = closing
        cursor.read(len(tag))
        emitter.found_markup()
        emitter.end_reasoning(tag)
        yield from cursor.take(_LINE_BREAKS)

    def _arguments_only(self) -> Reading[None]:
        """Read a reply that is nothing but the arguments for the one tool that was named."""
        yield from self._cursor.take(SPACE)
        if (yield from self._cursor.peek()):
            self._emitter.start_call(next(iter(self._reply.tools)))
            yield from self._cursor.copy_until((), self._emitter.arguments)

    def _calls_or_answer(self) -> Reading[None]:
        """Read a constrained reply. Calls can stand only at its start, so nothing within an answer is a call."""
        cursor = self._cursor
        emitter = self._emitter
        while self._calls:
            space = yield from cursor.take(SPACE)
            emitter.text(space)
            tag = yield from cursor.sees(*self._call_tags)
            if not tag:
                break
            has_called = yield from self._calls_at(tag, emitter.text)
            if not has_called:
                break
        yield from cursor.copy_until((), emitter.text)

    def _text_and_calls(self, sink: Sink, in_reasoning: bool = False) -> Reading[None]:
        """Read the rest of the reply. Calls go to the emitter, and the text around them to the sink."""
        cursor = self._cursor
        form = self._reply.reasoning
        call_tags = self._reply.call_tags_in_reasoning if in_reasoning and self._reply.guarded else self._call_tags
        reasoning_tags = form.openings + form.closings if form and form.anywhere and not in_reasoning else ()
        first_tag = None  # its position in the trail, which needs nothing between that and the latest tag
        while tag := (yield from cursor.copy_until(call_tags + reasoning_tags, sink)):
            if first_tag is None:
                first_tag = cursor.trail_position()
            cursor.forget_trail(first_tag)
            if form and tag in reasoning_tags:
                yield from self._later_reasoning(form, tag)
            else:
                yield from self._calls_at(tag, sink)

    def _later_reasoning(self, form: ReasoningFormat, tag: str) -> Reading[None]:
        """Read reasoning that follows text or a call, or drop a closing tag that stands alone."""
        self._cursor.read(len(tag))
        self._emitter.found_markup()
        if tag in form.openings:
            yield from self._reasoning(form)

    def _calls_at(self, tag: str, sink: Sink) -> Reading[bool]:
        """Read the calls at a tag, and pass on as text what is no part of one."""
        assert self._calls is not None
        self._cursor.start_recording()
        has_called = yield from self._calls.read(tag)
        sink(self._cursor.end_recording())
        return has_called
