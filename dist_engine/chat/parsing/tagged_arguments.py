"""Reads arguments that each stand between tags, and passes them on as JSON while they are being written.

Qwen3-Coder   <parameter=city>Oslo</parameter>
MiniMax       <parameter name="city">Oslo</parameter>
GLM           <arg_key>city</arg_key><arg_value>Oslo</arg_value>
"""

import re
from dataclasses import dataclass

from dist_engine.chat.formats import ToolFormat, between_holes, words
from dist_engine.chat.json_text import CONSTANTS, decode, escape, type_of_json, typed_json
from dist_engine.chat.parsing.cursor import SPACE, Cursor, Reading, Sink, discard
from dist_engine.chat.parsing.json_arguments import copy_json
from dist_engine.chat.tools import Tool, arguments_schema

_INSIDE_TAG = re.compile(r"[^<>\n]*")
_TAG_OR_LINE_END = re.compile(r"[>\n]")
_NAME_ATTRIBUTE = re.compile(r"(?:name\s*)?=")
_STRING_ATTRIBUTE = re.compile(r"""\sstring ?= ?["'“”]?(true|false)["'“”]?\Z""")
_FIRST_CHARACTERS = {"object": "{", "array": "[", "number": "-0123456789"}


@dataclass(frozen=True)
class NamedTag:
    """A tag that names a function or a parameter."""

    name: str
    is_string: bool | None = None  # what DeepSeek's `string` attribute says
    is_empty: bool = False  # the tag closes itself


def read_named_tag(cursor: Cursor, is_assigned: bool = False) -> Reading[NamedTag | None]:
    """Read the rest of a tag such as `<parameter name="a">`, after its first word. Returns None if it names nothing.

    Models mix that form up with `<parameter=a>`, and use any quotes. `is_assigned` says that the equals sign has been
    read already.
    """
    attributes = (yield from cursor.take(_INSIDE_TAG)).strip()
    if is_assigned:
        attributes = "=" + attributes
    assignment = _NAME_ATTRIBUTE.match(attributes)
    if not (assignment and (yield from cursor.accept(">"))):
        return None
    name = attributes[assignment.end() :].removesuffix("/").rstrip()
    is_string = None
    if found := _STRING_ATTRIBUTE.search(name):
        name = name[: found.start()]
        is_string = found[1] == "true"
    return NamedTag(name.strip(" \"'“”"), is_string, is_empty=attributes.endswith("/"))


def tag_name(markup: str) -> str:
    """The start of the first tag in some markup, without its attributes."""
    return words(markup)[0].removesuffix("=")


class TaggedArgumentsReader:
    """Reads one call's arguments. Their values are bare, so the tool's schema gives the types."""

    def __init__(self, cursor: Cursor, sink: Sink, form: ToolFormat, tool: Tool | None) -> None:
        self._cursor = cursor
        self._sink = sink
        self._tool = tool
        self._schema = arguments_schema(tool)
        before_key, *_, before_value, after_value = between_holes(form.parameter)
        self._key_tag = tag_name(before_key)
        # GLM has a tag after the key and one before the value. In other formats the key is an attribute.
        self._tags_after_key = words(before_value) if self._key_tag.endswith(">") else ()
        self._end_tags = words(form.tail + form.closing) + form.stray_closings
        # A line break that the format puts around a value is not part of it.
        self._padding = "\n" if after_value.startswith("\n") else ""
        self._closings = (self._padding + after_value.strip(), after_value.strip())
        # A value whose closing tag is left out ends at the next parameter, or with the call.
        line_break = "\n" if "\n" in after_value else ""
        self._key_starts = (line_break + self._key_tag, self._padding + self._key_tag)
        self._call_ends = (line_break + form.tail + form.closing, self._padding + form.tail + form.closing)
        self._seen_keys: set[str] = set()
        self._value_end = 0  # where the last value ended in the cursor's trail
        self._is_cut_off = False  # the reply has ended within a value

    def copy(self) -> Reading[None]:
        """Pass all of the arguments to the sink, as one JSON object."""
        key = yield from self._key()
        if key and self._may_wrap_arguments(key.name):
            yield from self._copy_wrapped(key)
        else:
            self._sink("{")
            yield from self._copy_members(key)

    def _copy_members(self, key: NamedTag | None) -> Reading[None]:
        """Pass on the parameters from this key on, and the closing brace."""
        while key:
            start = self._value_end
            # The trail needs the first member, after which commas start, and each new key that the schema declares.
            matters_later = not self._seen_keys or self._is_expected(key.name)
            key = yield from self._member(key, self._sink)
            if key and not matters_later:
                self._cursor.forget_trail(start, self._value_end)
                self._value_end = start
        if not self._is_cut_off:
            self._sink("}")

    def _may_wrap_arguments(self, key: str) -> bool:
        """Whether this first parameter could hold all of the arguments, as DeepSeek-V3.2 at times writes them."""
        if self._tool is None or self._tool.strict or self._schema.declares(key):
            return False
        return key == "arguments" or (key in ("input", "parameters") and self._schema.has_properties)

    def _copy_wrapped(self, key: NamedTag) -> Reading[None]:
        """Pass on the parameter's value in place of the arguments, if it is an object and nothing follows it."""
        pieces: list[str] = []
        with self._cursor.keeping_trail():
            following = yield from self._member(key, pieces.append)
        value = "".join(pieces[1:])  # the first piece is the key
        if type_of_json(value) == "string":
            value = str(decode(value)).strip()
        if not following and type_of_json(value) == "object":
            self._sink(value)
            return
        self._sink("{" + "".join(pieces))
        yield from self._copy_members(following)

    def _is_expected(self, key: str) -> bool:
        """Whether the schema declares a key that has not come yet."""
        return key not in self._seen_keys and self._schema.declares(key)

    def _key(self) -> Reading[NamedTag | None]:
        """Read the next parameter up to its value. Returns None if no parameter comes."""
        cursor = self._cursor
        yield from cursor.take(SPACE)
        opened = yield from cursor.accept(self._key_tag)
        if not self._tags_after_key:
            return (yield from read_named_tag(cursor)) if opened else None
        # Of the three tags before a value, any one can be missing.
        after_key, before_value = self._tags_after_key
        if not (opened or (yield from sees_key_without_tag(cursor, after_key))):
            return None
        key = yield from cursor.take(_INSIDE_TAG)
        closed = yield from cursor.expect(after_key)
        has_value_tag = yield from cursor.expect(before_value)
        return NamedTag(key.strip()) if closed or has_value_tag else None

    def _member(self, key: NamedTag, sink: Sink) -> Reading[NamedTag | None]:
        """Pass on a key and its value. Returns the next key, if there is one."""
        cursor = self._cursor
        comma = ", " if self._seen_keys else ""
        sink(f'{comma}"{escape(key.name)}": ')
        self._seen_keys.add(key.name)
        types = self._types(key)
        if self._padding:
            yield from cursor.accept(self._padding)
        if "string" not in types:
            yield from cursor.take(SPACE)
            if (yield from cursor.sees("{", "[")):
                yield from copy_json(cursor, sink)
                return (yield from self._rest_of_value(discard))
        elif not (yield from cursor.sees(*_starts_of_other_types(types))):
            sink('"')
            following = yield from self._rest_of_value(lambda text: sink(escape(text)))
            if not self._is_cut_off:
                sink('"')
            return following
        # Only the whole value shows its type.
        pieces: list[str] = []
        with cursor.keeping_trail():
            following = yield from self._rest_of_value(pieces.append)
        if not self._is_cut_off:
            sink(typed_json("".join(pieces), types))
        return following

    def _types(self, key: NamedTag) -> frozenset[str]:
        """The types that a value can have: the schema's, narrowed by the tag's `string` attribute if the two agree."""
        types = self._schema.member(key.name).types
        if key.is_string is None:
            return types
        narrowed = types & {"string"} if key.is_string else types - {"string"}
        return narrowed or types

    def _rest_of_value(self, sink: Sink) -> Reading[NamedTag | None]:
        """Pass on text up to the end of the value. Returns the next key, if there is one.

        Nothing is escaped in a value, so a tag ends it only if a parameter or the end of the call follows.
        """
        cursor = self._cursor
        stops = (*self._closings, *self._key_starts, *self._call_ends)
        while tag := (yield from cursor.copy_until(stops, sink)):
            if tag in self._call_ends:
                return None
            self._value_end = cursor.trail_position()
            cursor.start_recording()
            closed = tag in self._closings
            if closed:
                cursor.read(len(tag))
                yield from cursor.take(SPACE)
                if not (yield from cursor.peek()) or (yield from cursor.sees(*self._end_tags)):
                    cursor.end_recording()
                    return None
            key = yield from self._key()
            text = cursor.end_recording()
            if key and (closed or self._is_expected(key.name)):
                return key
            if closed and not (yield from cursor.peek()):
                break
            sink(text)  # the value only quoted the tag
        self._is_cut_off = True
        return None


def sees_key_without_tag(cursor: Cursor, closing_tag: str) -> Reading[bool]:
    """Whether a key comes next that lacks its opening tag, and has only `closing_tag`."""
    ahead = yield from cursor.preview(_TAG_OR_LINE_END)
    return ahead.endswith(closing_tag) and ahead.count("<") == 1


def _starts_of_other_types(types: frozenset[str]) -> list[str]:
    """The texts with which a value of these types begins if it is no string."""
    starts: list[str] = []
    for name in sorted(types):
        starts += _FIRST_CHARACTERS.get(name, "")
    if len(types) > 1:
        starts += CONSTANTS
    return starts
