"""Reads tool calls, in any format but Harmony.

A reader starts with the cursor recording. The recording ends when a call is certain, so what turns out to be no call is
left in it, as text.
"""

import re

from dist_engine.chat.formats import ToolFormat, between_holes, call_tags, object_head_pattern
from dist_engine.chat.parsing.cursor import SPACE, Cursor, Reading, words
from dist_engine.chat.parsing.emitter import Emitter
from dist_engine.chat.parsing.gemma4_arguments import Gemma4ArgumentsReader
from dist_engine.chat.parsing.json_arguments import copy_json, decode, read_json
from dist_engine.chat.parsing.names import find_tool, is_bare_id, tool_for_arguments
from dist_engine.chat.parsing.tagged_arguments import (
    TaggedArgumentsReader,
    read_named_tag,
    sees_key_without_tag,
    tag_name,
)
from dist_engine.chat.reply import ReplyFormat

_BETWEEN_CALLS = re.compile(r"[\s,;]*")
_AROUND_NUMBERED_NAME = re.compile(r"^functions\.|:\d+$")
_ARGUMENT_KEYS = ("arguments", "parameters")
_CALL_KEYS = (*_ARGUMENT_KEYS, "name", "type", "id")
_OBJECT_START = '{"name"'


class CallReader:
    def __init__(self, cursor: Cursor, emitter: Emitter, reply: ReplyFormat, form: ToolFormat) -> None:
        self._cursor = cursor
        self._emitter = emitter
        self._reply = reply
        self._form = form

    @property
    def tags(self) -> tuple[str, ...]:
        """What calls can begin with."""
        form = self._form
        tags = call_tags(form)
        if form.untagged:
            return (*tags, "{", "[")
        if self._reply.constrained or self._reply.guarded:
            return tags
        return (*tags, *form.stray_openings, _OBJECT_START) if form.is_object else tags + form.stray_openings

    def read(self, tag: str) -> Reading[bool]:
        """Reads the calls that start at a tag, and says whether there were any."""
        cursor = self._cursor
        form = self._form
        if tag == _OBJECT_START:
            return (yield from self._call_without_opening())
        is_tagged = tag not in ("{", "[")
        if is_tagged:
            cursor.read(len(tag))
        yield from cursor.take(SPACE)
        is_list = bool((yield from cursor.accept("[")))
        yield from cursor.take(SPACE)
        if not (yield from self._first_call(tag, is_tagged)):
            return False
        second_call = cursor.mark()
        while (yield from self._next_call(is_tagged, is_list)):
            cursor.forget(second_call)
        if is_list and (yield from cursor.accept("]")):
            cursor.record()
        if form.closing.strip("]"):
            yield from cursor.take(SPACE)
            if (yield from cursor.accept(*form.stray_closings)) or (yield from cursor.expect(form.closing)):
                cursor.record()
        return True

    def _first_call(self, tag: str, is_tagged: bool) -> Reading[bool]:
        if (yield from self._cursor.peek()) == "{":
            return (yield from self._object_call(is_tagged))
        if self._form.is_object:
            return False
        return (yield from self._named_call(tag))

    def _next_call(self, is_tagged: bool, is_list: bool) -> Reading[bool]:
        cursor = self._cursor
        form = self._form
        cursor.record()
        yield from cursor.take(_BETWEEN_CALLS)
        if (yield from cursor.peek()) == "{":
            is_free_text = self._reply.guarded and not (form.is_object or is_list)
            return not is_free_text and (yield from self._object_call(is_tagged))
        if form.is_object:
            return False
        tag = yield from cursor.accept(words(form.call.partition("$")[0])[0])
        return bool(tag) and (yield from self._named_call(tag))

    def _start_call(self, name: str) -> None:
        self._cursor.recorded()
        self._emitter.start_call(name)

    def _whole_call(self, name: str, arguments: str) -> None:
        self._start_call(name)
        self._emitter.arguments("{}" if arguments in ("", "null") else arguments)
        self._emitter.end_call()

    def _named_call(self, tag: str) -> Reading[bool]:
        """Reads a call whose name stands in the markup, after a tag: its own first one, or the opening's."""
        cursor = self._cursor
        form = self._form
        before_name, after_name, after_arguments = between_holes(form.call)
        if after_name.strip() in (">", '">'):
            return (yield from self._call_in_attribute(tag))
        opener = words(before_name)
        is_opened = yield from cursor.expect(" ".join(opener[1:] if tag == opener[0] else opener))
        yield from cursor.take(SPACE)
        written = (yield from cursor.take(form.name_pattern)).strip()
        if form.id_tag and (yield from cursor.accept(form.id_tag)):
            yield from cursor.take(form.name_pattern)
        is_marked = (yield from cursor.expect(after_name)) and after_name.strip()
        yield from cursor.take(SPACE)
        name = find_tool(written, self._reply.tools, form.is_numbered)
        # With a slip in the opener, only a tool's name shows that this is a call.
        if not (written and (name or is_opened)):
            return False
        if not (is_marked or (yield from self._sees_arguments(is_known=name is not None))):
            return False
        if name is None and form.is_numbered and is_bare_id(written):
            arguments = yield from read_json(cursor)
            self._whole_call(tool_for_arguments(arguments, self._reply.tools) or written, arguments)
        else:
            yield from self._arguments(
                name or (_AROUND_NUMBERED_NAME.sub("", written) if form.is_numbered else written)
            )
        yield from self._end_of_call(after_arguments)
        return True

    def _call_in_attribute(self, tag: str) -> Reading[bool]:
        """Reads a call that starts like `<function=NAME>` or `<invoke name="NAME">`."""
        cursor = self._cursor
        form = self._form
        call_tag = tag_name(form.call.partition("$")[0])
        if tag.removesuffix("=") != call_tag and not (yield from cursor.accept(call_tag, call_tag[1:])):
            return False
        found = yield from read_named_tag(cursor, is_assigned=tag.endswith("="))
        if not (found and found.name):
            return False
        name = find_tool(found.name, self._reply.tools) or found.name
        if found.is_empty:
            self._whole_call(name, "")
            return True
        yield from cursor.take(SPACE)
        yield from self._arguments(name)
        yield from self._end_of_call(form.tail)
        return True

    def _sees_arguments(self, is_known: bool) -> Reading[bool]:
        """Whether what follows a name is arguments or the end of a call. More spellings count after a tool's name."""
        cursor = self._cursor
        form = self._form
        starts = list(words(form.tail)[:1])
        if form.parameter:
            starts.append(tag_name(form.parameter.partition("$")[0]))
        if is_known or not form.parameter:
            starts.append("{")
        if is_known and form.quote:
            starts.append("(")
        if (yield from cursor.sees(*starts)):
            return True
        if not (is_known and form.parameter):
            return False
        return (yield from sees_key_without_tag(cursor, words(between_holes(form.parameter)[1])[0]))

    def _arguments(self, name: str) -> Reading[None]:
        """Starts a call and passes on its arguments. JSON is understood in every format."""
        cursor = self._cursor
        form = self._form
        sink = self._emitter.arguments
        if "```" in form.call and (yield from cursor.accept("```")):  # the fence lacks its language
            yield from cursor.take(SPACE)
        first = yield from cursor.peek()
        self._start_call(name)
        tool = self._reply.tools.get(name)
        if form.quote and first in ("{", "("):
            yield from Gemma4ArgumentsReader(cursor, sink, form, tool).copy()
        elif first == "{":
            yield from copy_json(cursor, sink)
        elif form.parameter:
            yield from TaggedArgumentsReader(cursor, sink, form, tool).copy()
        elif first:
            sink("{}")
        self._emitter.end_call()

    def _end_of_call(self, markup: str) -> Reading[None]:
        """Reads the tags after the arguments, of which any can be missing."""
        for tag in words(markup):
            yield from self._cursor.expect(tag)

    def _object_call(self, is_tagged: bool) -> Reading[bool]:
        """Reads a call that is a JSON object. Without a tag, only its keys tell it from other JSON."""
        cursor = self._cursor
        cursor.read(1)
        # Qwen2.5's first template showed a call in double braces.
        is_doubled = is_tagged and (yield from cursor.accept("{"))
        name = None
        arguments = ""  # if they come before the name, or are no object
        is_started = False
        while key := (yield from self._object_key(any_key=is_tagged or is_started)):
            if key in _ARGUMENT_KEYS and name and not is_started and (yield from cursor.peek()) == "{":
                self._start_call(name)
                is_started = True
                yield from copy_json(cursor, self._emitter.arguments)
                self._emitter.end_call()
                continue
            value = yield from read_json(cursor)
            text = decode(value)
            if key == "name" and isinstance(text, str) and not is_started:
                name = self._object_name(text, is_tagged)
                if name is None:
                    return False
            elif key in _ARGUMENT_KEYS:
                arguments = text if isinstance(text, str) else value
        is_closed = yield from cursor.accept("}")
        if is_doubled:
            yield from cursor.accept("}")
        if is_started:
            return True
        if not (name and is_closed and (is_tagged or arguments.startswith("{"))):
            return False
        self._whole_call(name, arguments)
        return True

    def _object_key(self, any_key: bool) -> Reading[str]:
        """Reads the next key and its colon, or returns "" if none comes."""
        cursor = self._cursor
        yield from cursor.take(_BETWEEN_CALLS)
        if not (yield from cursor.sees('"', "'")):
            return ""
        key = decode((yield from read_json(cursor)))
        if not (any_key or key in _CALL_KEYS) or not (yield from cursor.expect(":")):
            return ""
        yield from cursor.take(SPACE)
        return str(key)

    def _object_name(self, written: str, is_tagged: bool) -> str | None:
        """The name that has just been read, or None if the object is no call."""
        reply = self._reply
        if reply.constrained and not is_tagged:
            return written if written in reply.tools else None
        name = find_tool(written, reply.tools) or written
        if reply.guarded and name in reply.tools and reply.tools[name].strict:
            is_constrained = re.search(object_head_pattern(name) + r"\Z", self._cursor.recording)
            return name if is_constrained else None
        return name

    def _call_without_opening(self) -> Reading[bool]:
        """Reads a JSON object that only the closing tag after it shows to be a call."""
        cursor = self._cursor
        yield from cursor.expect(_OBJECT_START + " :")
        yield from cursor.take(SPACE)
        if not (yield from cursor.sees('"')):
            return False
        name = decode((yield from read_json(cursor)))
        if name not in self._reply.tools or (yield from self._object_key(any_key=False)) not in _ARGUMENT_KEYS:
            return False
        arguments = yield from read_json(cursor)
        if not (yield from cursor.expect("} " + self._form.closing)):
            return False
        self._whole_call(name, arguments)
        return True
