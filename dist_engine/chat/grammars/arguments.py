"""Writes the rules for a tool's arguments. llguidance knows JSON, and the other ways to write them are spelled out.

JSON      {"city": "Oslo", "days": 3}
tagged    <parameter name="city">Oslo</parameter><parameter name="days">3</parameter>
Gemma 4   {city:<|"|>Oslo<|"|>,days:3}
"""

import json
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from dist_engine.chat.formats import ToolFormat, fill
from dist_engine.chat.grammars.builder import ANY_TEXT, EMPTY, LarkBuilder
from dist_engine.chat.grammars.strings import STRING_FORMATS, pattern_terminal
from dist_engine.chat.schema import (
    NUMBER_KEYWORDS,
    Schema,
    alternatives,
    as_schema,
    constants_of,
    declared_types,
    list_at,
    properties_of,
    types_of,
    types_of_any,
)
from dist_engine.chat.tools import Tool
from dist_engine.errors import InvalidRequest

ROOT_REFERENCE = "#/$defs/root"  # where `root_definition` puts a tool's schema
_ANY_KEY = r"/[\w$@.-]+( [\w$@.-]+)*/"
_SCALAR_TYPES = frozenset(("number", "boolean", "null"))
# The keywords that the rules here cannot express.
_UNENFORCED = (
    *("format", "not", "if", "uniqueItems", "contains", "minProperties", "maxProperties", "patternProperties"),
    *("propertyNames", "dependentRequired", "dependentSchemas"),
)


def argument_rules(lark: LarkBuilder, form: ToolFormat, tools: Iterable[Tool]) -> dict[str, str]:
    """The expression for each tool's arguments, by its name."""
    try:
        return {tool.name: _argument_rule(lark, form, tool) for tool in tools}
    except RecursionError:
        raise InvalidRequest("A tool's schema is nested too deeply.", "tools") from None


def _argument_rule(lark: LarkBuilder, form: ToolFormat, tool: Tool) -> str:
    if form.parameter:
        return _TaggedRules(lark, form, tool).rule()
    if form.quote:
        return _Gemma4Rules(lark, form, tool).rule()
    return lark.json(tool.schema, tool)


def root_definition(tool: Tool) -> Schema:
    """The `$defs` that a part of a tool's schema needs to stand alone: the whole schema, at `ROOT_REFERENCE`."""
    root = {keyword: value for keyword, value in tool.schema.items() if keyword not in ("$id", "$schema")}
    return {"$defs": {"root": _rebased(root)}}


def _rebased(schema: Any) -> Any:
    """A copy whose local references start at `ROOT_REFERENCE`."""
    if isinstance(schema, list):
        return [_rebased(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    result = {key: _rebased(value) for key, value in schema.items()}
    reference = schema.get("$ref")
    if isinstance(reference, str) and reference.startswith("#"):
        result["$ref"] = ROOT_REFERENCE + reference[1:]
    return result


class _Member(NamedTuple):
    key: str
    schema: Any
    is_required: bool


class _ArgumentRules:
    """Writes one tool's arguments in a format that is not JSON. A subclass says how that writes an object."""

    def __init__(self, lark: LarkBuilder, form: ToolFormat, tool: Tool) -> None:
        self._lark = lark
        self._form = form
        self._tool = tool
        self._unenforced: set[str] = set()  # the keywords that were met and left out

    def rule(self) -> str:
        """The expression for all of the arguments. A strict tool is refused if a keyword had to be left out."""
        tool = self._tool
        rule = self._lark.either(map(self._object, self._alternatives(tool.schema)))
        if self._unenforced and tool.strict:
            cause = f"{', '.join(sorted(self._unenforced))} of tool {tool.name!r:.100} in this model's format"
            raise InvalidRequest(f"Cannot enforce {cause}. Remove it, or set strict to false.", "tools")
        return rule

    def _object(self, schema: Schema) -> str:
        raise NotImplementedError

    def _alternatives(self, schema: Any) -> list[Schema]:
        return alternatives(schema, root=self._tool.schema)

    def _members(self, schema: Schema) -> list[_Member]:
        """An object's declared members, and then those that are only required."""
        self._note_unenforced(schema)
        required = dict.fromkeys(map(str, list_at(schema, "required")))
        properties = dict(properties_of(schema))
        for key in required:
            properties.setdefault(key, True)
        return [_Member(key, member, key in required) for key, member in properties.items() if member is not False]

    def _note_unenforced(self, schema: Schema) -> None:
        self._unenforced.update(keyword for keyword in _UNENFORCED if schema.get(keyword))

    def _json(self, schema: Schema) -> str:
        """JSON that follows a part of the tool's schema."""
        standalone = _rebased(schema)
        has_references = standalone != schema
        if has_references:
            standalone |= root_definition(self._tool)
        return self._lark.json(standalone, self._tool)

    def _string(self, schema: Schema, closing: str) -> str:
        """A string as it is, with no escapes, and the tag after it."""
        lark = self._lark
        if constants := constants_of(schema):
            return lark.either(lark.text(value + closing) for value in constants if isinstance(value, str))

        terminals = []  # all of which must match
        min_length = _count_at(schema, "minLength") or 0
        max_length = _count_at(schema, "maxLength")
        if min_length or max_length is not None:
            terminals.append(f"/(?s:.{_repetition(min_length, max_length)})/")
        format_regex = STRING_FORMATS.get(str(schema.get("format")))
        if format_regex:
            terminals.append(f"/{format_regex}/")
            schema = schema | {"format": None}  # it is enforced
        self._note_unenforced(schema)
        if "pattern" in schema:
            if terminal := pattern_terminal(schema["pattern"]):
                terminals.append(terminal)
            else:
                self._unenforced.add("pattern")
        return lark.text_until(closing, " & ".join(terminals) or ANY_TEXT)


class _TaggedRules(_ArgumentRules):
    """Each argument stands between tags. A string is bare, and any other value is JSON."""

    def _object(self, schema: Schema) -> str:
        lark = self._lark
        before_key = self._form.parameter.partition("$key")[0]
        parameters = []
        for member in self._members(schema):
            parameter = self._parameter(lark.text(before_key + member.key), member.schema)
            parameters.append(parameter if member.is_required else f"{parameter}?")
        others = schema.get("additionalProperties", not parameters)
        if others is not False:
            parameter = self._parameter(f"{lark.text(before_key)} {_ANY_KEY}", others)
            parameters.append(f"{parameter}*")
        return " ".join(parameters)

    def _parameter(self, up_to_key: str, schema: Any) -> str:
        """One argument. `up_to_key` is the expression for its text up to and including its key."""
        lark = self._lark
        before_value, closing = self._form.parameter.partition("$key")[2].split("$value")
        before_string = lark.text(fill(before_value, is_string="true"))
        before_json = lark.text(fill(before_value, is_string="false"))
        closing_tag = closing.rstrip()
        after_tag = lark.text(closing[len(closing_tag) :])

        options = self._alternatives(schema)
        strings = [option for option in options if "string" in types_of(option)]
        values = [f"{before_string} {self._string(option, closing_tag)} {after_tag}" for option in strings]
        # Free text includes all JSON, and the lexer could not follow both.
        text_includes_json = before_string == before_json and any(map(_is_free_text, strings))
        other_types = types_of_any(options) - {"string"}
        if other_types and not text_includes_json:
            if strings:
                schema = {"allOf": [as_schema(schema), {"type": sorted(other_types)}]}
            values.append(f"{before_json} {self._json(schema)} {lark.text(closing)}")
        return lark.rule(f"{up_to_key} {lark.either(values)}")


class _Gemma4Rules(_ArgumentRules):
    """Like JSON, but keys are bare, and a string stands between the format's `quote`s and has no escapes."""

    def __init__(self, lark: LarkBuilder, form: ToolFormat, tool: Tool) -> None:
        super().__init__(lark, form, tool)
        self._value_rules: dict[str, str] = {}  # by the schema's text

    def _object(self, schema: Schema) -> str:
        """An object whose keys are sorted, as the template sorts them."""
        lark = self._lark
        members = sorted(self._members(schema), key=lambda member: member.key.lower())
        others = schema.get("additionalProperties", not members)
        # Two rules for the members from some point on, built from the last member backwards. In `later` each has a
        # comma before it. In `first` the one that comes first has none.
        later = EMPTY
        first = EMPTY
        if others is not False:
            other = lark.rule(f'{_ANY_KEY} ":" {self._value(others)}')
            later = lark.rule(f'("," {other})*')
            first = lark.rule(f"({other} {later})?")
        for member in reversed(members):
            pair = lark.rule(f"{lark.text(member.key + ':')} {self._value(member.schema)}")
            if member.is_required:
                first = lark.rule(f"{pair} {later}")
                later = lark.rule(f'("," {pair}) {later}')
            else:
                first = lark.rule(f"{pair} {later} | {first}")
                later = lark.rule(f'("," {pair})? {later}')
        return f'"{{" {first} "}}"'

    def _value(self, schema: Any) -> str:
        """The rule for a value. It is named before it is written, since a schema can refer to itself."""
        key = json.dumps(as_schema(schema))
        if key not in self._value_rules:
            name = self._lark.declare_rule()
            self._value_rules[key] = name
            spellings: list[str] = []
            for option in self._alternatives(schema):
                spellings += self._spellings(option)
            self._lark.define_rule(name, self._lark.either(spellings))
        return self._value_rules[key]

    def _spellings(self, schema: Schema) -> Iterator[str]:
        """An expression for each constant, or each kind of value, that a schema allows."""
        lark = self._lark
        if constants := constants_of(schema):
            for value in constants:
                yield lark.text(self._form.write_value(value))
            return
        types = types_of(schema)
        if "string" in types:
            quote = self._form.quote
            yield f"{lark.text(quote)} {self._string(schema, quote)}"
        if "object" in types:
            yield self._object(schema)
        if "array" in types:
            yield self._array(schema)
        if scalar_types := types & _SCALAR_TYPES:
            yield self._scalar(schema, scalar_types)

    def _scalar(self, schema: Schema, types: frozenset[str]) -> str:
        """A number, a boolean or null, which are written as in JSON."""
        declared = declared_types(schema)
        if "integer" in declared and "number" not in declared:  # which `types_of` calls a number
            types = (types - {"number"}) | {"integer"}
        limits = {keyword: schema[keyword] for keyword in NUMBER_KEYWORDS if keyword in schema}
        return self._json({"type": sorted(types)} | limits)

    def _array(self, schema: Schema) -> str:
        self._note_unenforced(schema)
        if fixed_items := list_at(schema, "prefixItems") or list_at(schema, "items"):
            items = ' "," '.join(map(self._value, fixed_items))
            return f'"[" {items} "]"'
        item = self._value(schema.get("items"))
        min_items = _count_at(schema, "minItems") or 0
        max_items = _count_at(schema, "maxItems")
        if max_items == 0:
            return '"[" "]"'
        further_items = ""
        if max_items != 1:
            max_further = None if max_items is None else max_items - 1
            further_items = f'("," {item}){_repetition(max(min_items - 1, 0), max_further)}'
        optional = "" if min_items else "?"
        return f'"[" ({item} {further_items}){optional} "]"'


def _is_free_text(schema: Schema) -> bool:
    return not (constants_of(schema) or "pattern" in schema or "format" in schema)


def _count_at(schema: Schema, keyword: str) -> int | None:
    """The value of a keyword such as `minItems`, or None if it is absent or no count."""
    value = schema.get(keyword)
    return value if type(value) is int and value >= 0 else None


def _repetition(minimum: int, maximum: int | None) -> str:
    """A quantifier such as {2,5}, or {2,} with no maximum."""
    upper = "" if maximum is None else maximum
    return f"{{{minimum},{upper}}}"
