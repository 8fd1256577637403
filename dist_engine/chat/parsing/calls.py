"""Reads tool calls, in any format but Harmony.

The cursor is recording when a read starts. The recording ends once a call is certain. So whatever turns out to be no
call is left in the recording, and the caller passes it on as text.
"""

import re

from dist_engine.chat.formats import ToolFormat, between_holes, call_tags, object_head_pattern, words
from dist_engine.chat.json_text import decode
from dist_engine.chat.parsing.cursor import SPACE, Cursor, Reading
from dist_engine.chat.parsing.emitter import Emitter
from dist_engine.chat.parsing.gemma4_arguments import Gemma4ArgumentsReader
from dist_engine.chat.parsing.json_arguments import copy_json, read_json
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
_BARE_JSON_STARTS = ("{", "[")


class CallReader:
    """Reads one choice's calls, and hands them to the emitter. Its methods return whether they found a call.

    A call is a JSON object that holds the name, or it has the name in its markup and the arguments after it.
    """

    def __init__(self, cursor: Cursor, emitter: Emitter, reply: ReplyFormat, form: ToolFormat) -> None:
        self._cursor = cursor
        self._emitter = emitter
        self._reply = reply
        self._form = form

    @property
    def tags(self) -> tuple[str, ...]:
        """The texts with which calls can begin."""
        form = self._form
        tags = call_tags(form)
        if form.untagged:
            return tags + _BARE_JSON_STARTS
        if self._reply.constrained or self._reply.guarded:  # a grammar allows no slips
            return tags
        tags += form.stray_openings
        if form.is_object:
            tags += (_OBJECT_START,)
        return tags

    def read(self, tag: str) -> Reading[bool]:
        """Read a run of calls. `tag` is the one of `tags` that comes next."""
        cursor = self._cursor
        if tag == _OBJECT_START:
            return (yield from self._call_without_opening())
        is_tagged = tag not in _BARE_JSON_STARTS
        if is_tagged:
            cursor.read(len(tag))
        yield from cursor.take(SPACE)
        is_list = bool((yield from cursor.accept("[")))
        yield from cursor.take(SPACE)
        if not (yield from self._first_call(tag, is_tagged)):
            return False
        after_first_call = cursor.trail_position()
        while (yield from self._next_call(is_tagged, is_list)):
            cursor.forget_trail(after_first_call)
        yield from self._closing(is_list)
        return True

    def _closing(self, is_list: bool) -> Reading[None]:
        """Read the markup after the last call. Starting the recording afresh keeps that out of the text."""
        cursor = self._cursor
        form = self._form
        if is_list and (yield from cursor.accept("]")):
            cursor.start_recording()
        has_closing_tag = bool(form.closing.strip("]"))
        if has_closing_tag:
            yield from cursor.take(SPACE)
            if (yield from cursor.accept(*form.stray_closings)) or (yield from cursor.expect(form.closing)):
                cursor.start_recording()

    def _first_call(self, tag: str, is_tagged: bool) -> Reading[bool]:
        if (yield from self._cursor.peek()) == "{":
            return (yield from self._object_call(is_tagged))
        if self._form.is_object:
            return False
        return (yield from self._named_call(tag))

    def _next_call(self, is_tagged: bool, is_list: bool) -> Reading[bool]:
        cursor = self._cursor
        form = self._form
        cursor.start_recording()
        yield from cursor.take(_BETWEEN_CALLS)
        if (yield from cursor.peek()) == "{":
            is_free_text = self._reply.guarded and not (form.is_object or is_list)
            if is_free_text:
                return False
            return (yield from self._object_call(is_tagged))
        if form.is_object:
            return False
        before_name = between_holes(form.call)[0]
        tag = yield from cursor.accept(words(before_name)[0])
        if not tag:
            return False
        return (yield from self._named_call(tag))

    def _start_call(self, name: str) -> None:
        self._cursor.end_recording()
        self._emitter.start_call(name)

    def _whole_call(self, name: str, arguments: str) -> None:
        self._start_call(name)
        self._emitter.arguments("{}" if arguments in ("", "null") else arguments)
        self._emitter.end_call()

    def _named_call(self, tag: str) -> Reading[bool]:
        """Read a call whose name stands in the markup. `tag` has been read: the call's first, or the opening's."""
        cursor = self._cursor
        form = self._form
        before_name, after_name, after_arguments = between_holes(form.call)
        if after_name.strip() in (">", '">'):
            return (yield from self._call_in_attribute(tag))
        opener = words(before_name)
        if tag == opener[0]:
            opener = opener[1:]
        has_opener = yield from cursor.expect(" ".join(opener))
        yield from cursor.take(SPACE)
        written = (yield from cursor.take(form.name_pattern)).strip()
        if form.id_tag and (yield from cursor.accept(form.id_tag)):
            yield from cursor.take(form.name_pattern)
        has_separator = yield from cursor.expect(after_name)
        yield from cursor.take(SPACE)

        name = find_tool(written, self._reply.tools, form.is_numbered)
        # With a slip in the opener, only a tool's name shows that this is a call.
        if not written or not (name or has_opener):
            return False
        has_tag_after_name = has_separator and after_name.strip() != ""
        if not has_tag_after_name and not (yield from self._sees_arguments(is_known=name is not None)):
            return False

        if name is None and form.is_numbered and is_bare_id(written):
            arguments = yield from read_json(cursor)
            self._whole_call(tool_for_arguments(arguments, self._reply.tools) or written, arguments)
        elif name:
            yield from self._arguments(name)
        elif form.is_numbered:
            yield from self._arguments(_AROUND_NUMBERED_NAME.sub("", written))
        else:
            yield from self._arguments(written)
        yield from self._end_of_call(after_arguments)
        return True

    def _call_in_attribute(self, tag: str) -> Reading[bool]:
        """Read a call that starts like `<function=NAME>` or `<invoke name="NAME">`."""
        cursor = self._cursor
        form = self._form
        call_tag = tag_name(between_holes(form.call)[0])
        has_read_call_tag = tag.removesuffix("=") == call_tag
        if not has_read_call_tag and not (yield from cursor.accept(call_tag, call_tag.removeprefix("<"))):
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
        """Whether arguments or the end of a call come next. More spellings count if the name `is_known` as a tool's."""
        cursor = self._cursor
        form = self._form
        starts = list(words(form.tail)[:1])
        if form.parameter:
            starts.append(tag_name(between_holes(form.parameter)[0]))
        if is_known or not form.parameter:
            starts.append("{")
        if is_known and form.quote:
            starts.append("(")
        if (yield from cursor.sees(*starts)):
            return True
        if not (is_known and form.parameter):
            return False
        after_key = between_holes(form.parameter)[1]
        return (yield from sees_key_without_tag(cursor, closing_tag=words(after_key)[0]))

    def _arguments(self, name: str) -> Reading[None]:
        """Start a call and pass on its arguments. JSON is understood in every format."""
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
        """Read the tags after the arguments, of which any can be missing."""
        for tag in words(markup):
            yield from self._cursor.expect(tag)

    def _object_call(self, is_tagged: bool) -> Reading[bool]:
        """Read a call that is a JSON object. Unless a tag came before it, only its keys tell it from other JSON."""
        cursor = self._cursor
        cursor.read(1)
        # Qwen2.5's first template showed a call in double braces.
        is_doubled = is_tagged and (yield from cursor.accept("{"))
        name = None
        arguments = ""  # kept only if they cannot be streamed: they come before the name, or are no object
        is_started = False
        while key := (yield from self._object_key(any_key=is_tagged or is_started)):
            are_arguments_next = key in _ARGUMENT_KEYS and not is_started
            if name and are_arguments_next and (yield from cursor.peek()) == "{":
                self._start_call(name)
                is_started = True
                yield from copy_json(cursor, self._emitter.arguments)
                self._emitter.end_call()
                continue
            value_json = yield from read_json(cursor)
            value = decode(value_json)
            if key == "name" and isinstance(value, str) and not is_started:
                name = self._object_name(value, is_tagged)
                if name is None:
                    return False
            elif key in _ARGUMENT_KEYS:
                arguments = value if isinstance(value, str) else value_json
        is_closed = yield from cursor.accept("}")
        if is_doubled:
            yield from cursor.accept("}")
        if is_started:
            return True
        looks_like_call = is_tagged or arguments.startswith("{")
        if not (name and is_closed and looks_like_call):
            return False
        self._whole_call(name, arguments)
        return True

    def _object_key(self, any_key: bool) -> Reading[str]:
        """Read the next key and its colon. Returns "" if none comes, or if it is no call's key and not `any_key`."""
        cursor = self._cursor
        yield from cursor.take(_BETWEEN_CALLS)
        if not (yield from cursor.sees('"', "'")):
            return ""
        key = decode((yield from read_json(cursor)))
        if not (any_key or key in _CALL_KEYS):
            return ""
        if not (yield from cursor.expect(":")):
            return ""
        yield from cursor.take(SPACE)
        return str(key)

    def _object_name(self, written: str, is_tagged: bool) -> str | None:
        """The tool's name for the `name` that has just been read, or None if the object is no call."""
        reply = self._reply
        if reply.constrained and not is_tagged:
            return written if written in reply.tools else None
        name = find_tool(written, reply.tools) or written
        if reply.guarded and name in reply.tools and reply.tools[name].strict:
            # Only this spelling makes the grammar hold the arguments to the schema.
            has_triggered_grammar = re.search(object_head_pattern(name) + r"\Z", self._cursor.recording)
            return name if has_triggered_grammar else None
        return name

    def _call_without_opening(self) -> Reading[bool]:
        """Read a JSON object that only the closing tag after it shows to be a call."""
        cursor = self._cursor
        yield from cursor.expect(_OBJECT_START + " :")
        yield from cursor.take(SPACE)
        if not (yield from cursor.sees('"')):
            return False
        name = decode((yield from read_json(cursor)))
        if name not in self._reply.tools:
            return False
        key = yield from self._object_key(any_key=False)
        if key not in _ARGUMENT_KEYS:
            return False
        arguments = yield from read_json(cursor)
        if not (yield from cursor.expect("} " + self._form.closing)):
            return False
        self._whole_call(name, arguments)
        return True
