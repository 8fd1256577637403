"""Writes the Lark grammar that holds a reply to its model's own format: reasoning, then calls or an answer."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from llguidance import LLMatcher, regex_to_lark

from dist_engine.chat.formats import HARMONY_ANSWERS, ToolFormat, fill
from dist_engine.chat.reasoning import ReplyStart
from dist_engine.chat.reply import ReplyFormat
from dist_engine.chat.tools import ALL_TYPES, Schema, Tool, constants_of, listed, properties_of, types_of
from dist_engine.errors import InvalidRequest

MAX_LENGTH = 4 << 20  # characters of rules and schemas
ANY_TEXT = "/(?s:.*)/"
_ANY_KEY = r"/[\w$@.-]+( [\w$@.-]+)*/"
_ROOT = "#/$defs/root"
_GAP = '"\\n"? "\\n"?'
# llguidance's lexer is greedy and does not go back. Cut like this, no terminal runs into another one, or into JSON's.
_TERMINALS = re.compile(r'"[^"\\]*"|\w+|.', re.DOTALL)
_NUMBER_KEYWORDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_DATE = r"[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-9])|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)"
_TIME = r"([01][0-9]|2[0-3])(:[0-5][0-9]){2}(\.[0-9]+)?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
# llguidance knows these only in JSON's strings.
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "email": r"[a-zA-Z0-9_%+-]+(\.[a-zA-Z0-9_%+-]+)*@[a-zA-Z0-9-]+(\.[a-zA-Z0-9-]+)+",
}
_UNENFORCED = (
    *("format", "not", "if", "uniqueItems", "contains", "minProperties", "maxProperties", "patternProperties"),
    *("propertyNames", "dependentRequired", "dependentSchemas"),
)


@dataclass(frozen=True)
class ToolSchema:
    schema: Schema
    tool: str
    strict: bool


@dataclass(frozen=True)
class Grammar:
    lark: str
    schemas: dict[str, ToolSchema]  # the grammar refers to the JSON of each as @name
    has_answer: bool  # it refers to the request's structured output as @answer


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _rebased(schema: Any) -> Any:
    """With its references led to where `_definitions` puts the tool's schema."""
    if isinstance(schema, list):
        return [_rebased(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    result = {key: _rebased(value) for key, value in schema.items()}
    if isinstance(reference := schema.get("$ref"), str) and reference.startswith("#"):
        result["$ref"] = _ROOT + reference[1:]
    return result


def _definitions(tool: Tool) -> Schema:
    """What a part of a tool's schema needs to stand alone."""
    return {"$defs": {"root": _rebased({k: v for k, v in tool.schema.items() if k not in ("$id", "$schema")})}}


class LarkBuilder:
    """Writes one grammar."""

    def __init__(self, tag_tokens: Mapping[str, int]) -> None:
        """`tag_tokens` are those in the formats' markup that llguidance matches only by id."""
        self._tag_tokens = tag_tokens
        self._tags = re.compile(f"({'|'.join(map(re.escape, sorted(tag_tokens, key=len, reverse=True))) or '(?!)'})")
        self._rules: dict[tuple[str, str], str] = {}
        self._terminals: dict[str, str] = {}
        self._named_rules: list[str] = []
        self._schemas: dict[str, ToolSchema] = {}
        self._schema_names: dict[tuple[str, bool], str] = {}
        self._length = 0

    def write(self, reply: ReplyFormat, start: ReplyStart, has_answer: bool) -> Grammar:
        calls = self._calls(reply.calls, reply, has_answer) if reply.calls else ""
        needs_header = reply.is_harmony and (start.is_reasoning or not start.prefill)
        header = self.either(map(self.text, HARMONY_ANSWERS)) if needs_header else ""
        answer = f"{header} @answer" if has_answer else ""
        body = self.either(filter(None, (calls, answer)))
        gap = "" if reply.is_harmony else _GAP  # a model may start its reasoning, or what follows it, on a new line
        if reply.reasoning and start.may_reason:
            thought = f"{self.text_until(reply.reasoning.closings[0])} {gap}"
            opened = f"{self.text(reply.reasoning.openings[0])} {thought}"
            body = f"{thought} {body}" if start.is_reasoning else f"({gap} {opened})? {body}"
        if calls and gap and not start.is_reasoning:
            body = f"{body} | {gap} {calls}"
        return self.finish(body, has_answer)

    def finish(self, start: str, has_answer: bool) -> Grammar:
        rules = [f"{name}{option}: {body}" for (option, body), name in self._rules.items()]
        terminals = [f"{name}: {body}" for body, name in self._terminals.items()]
        lark = "\n".join([f"start: {start}", *rules, *terminals, *self._named_rules])
        return Grammar(lark, self._schemas, has_answer)

    def arguments(self, form: ToolFormat, tools: Iterable[Tool]) -> dict[str, str]:
        """The rule for each tool's arguments, by its name."""
        try:
            return {tool.name: _Arguments(self, form, tool).rule() for tool in tools}
        except RecursionError:
            raise InvalidRequest("A tool's schema is nested too deeply.", "tools") from None

    def _calls(self, form: ToolFormat, reply: ReplyFormat, beside_answer: bool) -> str:
        arguments = self.arguments(form, reply.tools.values())
        options = []
        for spelling in form.spellings:
            if beside_answer and spelling.is_object and not spelling.opening:
                call = self.either(self._whole_call(spelling, tool) for tool in reply.tools.values())
            else:
                call = self.call(spelling, arguments)
            more = self.more_calls(spelling, call, reply)
            options.append(f"{self.text(spelling.opening)} {call} {more} {self.text(spelling.closing)}")
        return self.either(options)

    def call(self, form: ToolFormat, arguments: Mapping[str, str]) -> str:
        """One call of any of the tools."""
        heads = self.either(f"{self.head(form.head(name))} {rule}" for name, rule in arguments.items())
        return self.rule(f"{heads} {self.text(form.tail)}")

    def more_calls(self, form: ToolFormat, call: str, reply: ReplyFormat) -> str:
        if form.separator is None or not reply.parallel_calls:
            return ""
        return f"({self.text(form.separator)} {call})*"

    def head(self, text: str) -> str:
        """A call's text up to its arguments, with any number for its $index."""
        return " /[0-9]{1,6}/ ".join(map(self.text, text.split("$index")))

    def _whole_call(self, form: ToolFormat, tool: Tool) -> str:
        """A bare call can begin like a JSON answer, and llguidance follows both only if both are schemas."""
        keys = list(json.loads(fill(form.call, arguments="{}")))
        properties = dict(zip(keys, [{"const": tool.name}, {"$ref": _ROOT}], strict=True))
        schema = {"type": "object", "properties": properties, "required": keys, "additionalProperties": False}
        return self.json(schema | _definitions(tool), tool)

    def rule(self, body: str, option: str = "") -> str:
        if (option, body) not in self._rules:
            self._spend(len(body))
            self._rules[option, body] = f"r{len(self._rules)}"
        return self._rules[option, body]

    def reserve(self) -> tuple[str, int]:
        """A name for a rule that may refer to itself, and the place at which to `define` it."""
        self._named_rules.append("")
        return f"n{len(self._named_rules) - 1}", len(self._named_rules) - 1

    def define(self, place: int, body: str) -> None:
        self._named_rules[place] = f"n{place}: {body}"

    def either(self, options: Iterable[Any]) -> str:
        return self.rule(" | ".join(option.strip() or '""' for option in options))

    def text(self, text: str) -> str:
        pieces = self._tags.split(text)
        return " ".join(
            f"<[{self._tag_tokens[piece]}]>" if n % 2 else " ".join(map(literal, _TERMINALS.findall(piece)))
            for n, piece in enumerate(pieces)
        )

    def text_until(self, closing: str, text: str = ANY_TEXT) -> str:
        """Text that matches a terminal expression, up to and with the first closing tag."""
        plain, *rest = self._tags.split(closing, maxsplit=1)
        body = f"({text}) {literal(plain) if plain else ''}"
        if not rest:
            return self.lazy(body)
        # Text cannot hold a special token, so there the token ends it.
        return f"{self.rule(self.terminal(body))} {self.text(''.join(rest))}"

    def terminal(self, body: str) -> str:
        if body not in self._terminals:
            self._spend(len(body))
            self._terminals[body] = f"T{len(self._terminals)}"
        return self._terminals[body]

    def lazy(self, body: str) -> str:
        """The shortest text that matches a terminal expression."""
        return self.rule(self.terminal(body), "[lazy]")

    def json(self, schema: Schema, tool: Tool) -> str:
        key = (json.dumps(schema), tool.strict)
        if key not in self._schema_names:
            self._spend(len(key[0]))
            self._schema_names[key] = name = f"schema{len(self._schemas)}"
            self._schemas[name] = ToolSchema(schema, tool.name, tool.strict)
        return f"@{self._schema_names[key]}"

    def _spend(self, length: int) -> None:
        self._length += length
        if self._length > MAX_LENGTH:
            raise InvalidRequest(f"The tools' grammar has more than the limit of {MAX_LENGTH} characters.", "tools")


class _Arguments:
    """The rule for one tool's arguments. llguidance knows JSON, and what is written otherwise is spelled out here."""

    def __init__(self, writer: LarkBuilder, form: ToolFormat, tool: Tool) -> None:
        self._writer = writer
        self._form = form
        self._tool = tool
        self._values: dict[str, str] = {}
        self._unenforced: set[str] = set()

    def rule(self) -> str:
        writer = self._writer
        tool = self._tool
        if not (self._form.parameter or self._form.quote):
            return writer.json(tool.schema, tool)
        spell = self._parameters if self._form.parameter else self._object
        rule = writer.either(map(spell, tool.options(tool.schema)))
        if self._unenforced and tool.strict:
            cause = f"{', '.join(sorted(self._unenforced))} of tool {tool.name!r:.100} in this model's format"
            raise InvalidRequest(f"Cannot enforce {cause}. Remove it, or set strict to false.", "tools")
        return rule

    def _members(self, schema: Schema) -> list[tuple[str, Any, bool]]:
        """The key and schema of each, and whether it is required."""
        self._check(schema)
        required = dict.fromkeys(map(str, listed(schema, "required")), True)
        properties = properties_of(schema) | {key: True for key in required if key not in properties_of(schema)}
        return [(key, each, key in required) for key, each in properties.items() if each is not False]

    def _check(self, schema: Schema) -> None:
        self._unenforced.update(keyword for keyword in _UNENFORCED if schema.get(keyword))

    def _parameters(self, schema: Schema) -> str:
        writer = self._writer
        before_key, after_key = self._form.parameter.split("$key")
        members = [
            self._parameter(writer.text(before_key + key), after_key, each) + ("" if required else "?")
            for key, each, required in self._members(schema)
        ]
        others = schema.get("additionalProperties", not members)
        if others is not False:
            members.append(self._parameter(f"{writer.text(before_key)} {_ANY_KEY}", after_key, others) + "*")
        return " ".join(members)

    def _parameter(self, key: str, after_key: str, schema: Any) -> str:
        writer = self._writer
        spellings = []
        before_value, closing = after_key.split("$value")
        as_string, as_json = (writer.text(fill(before_value, is_string=flag)) for flag in ("true", "false"))
        options = self._tool.options(schema)
        strings = [option for option in options if "string" in types_of(option)]
        for option in strings:
            tag = closing.rstrip()
            spellings.append(f"{as_string} {self._string(option, tag)} {writer.text(closing[len(tag) :])}")
        # Free text holds all JSON already, and the lexer could not follow both.
        is_free = as_string == as_json and any(
            not (constants_of(x) or x.keys() & {"pattern", "format"}) for x in strings
        )
        if not is_free and (types := frozenset().union(*map(types_of, options)) - {"string"}):
            only = {"type": sorted(types)}
            schema = {"allOf": [schema if isinstance(schema, dict) else {}, only]} if strings else schema
            spellings.append(f"{as_json} {self._json(schema)} {writer.text(closing)}")
        return writer.rule(f"{key} {writer.either(spellings)}")

    def _json(self, schema: Schema) -> str:
        if (alone := _rebased(schema)) != schema:
            alone |= _definitions(self._tool)
        return self._writer.json(alone, self._tool)

    def _string(self, schema: Schema, closing: str) -> str:
        """A string as it is, with no escapes, and the tag after it."""
        writer = self._writer
        if constants := constants_of(schema):
            return writer.either(writer.text(each + closing) for each in constants if isinstance(each, str))
        known = _FORMATS.get(str(schema.get("format")))
        self._check(schema | {"format": None} if known else schema)
        least, most = _bounds(schema, "minLength", "maxLength")
        terms = [f"/(?s:.{{{least},{most}}})/"] if least or most != "" else []
        if known:
            terms.append(f"/{known}/")
        if "pattern" in schema:
            if pattern := _pattern(schema["pattern"]):
                terms.append(pattern)
            else:
                self._unenforced.add("pattern")
        return writer.text_until(closing, " & ".join(terms) or ANY_TEXT)

    def _object(self, schema: Schema) -> str:
        """With bare keys, which are sorted, as the template sorts them."""
        writer = self._writer
        members = sorted(self._members(schema), key=lambda member: member[0].lower())
        others = schema.get("additionalProperties", not members)
        # The members from some point on: with a comma before each, and as the first of the object.
        later = first = '""'
        if others is not False:
            other = writer.rule(f'{_ANY_KEY} ":" {self._value(others)}')
            later = writer.rule(f'("," {other})*')
            first = writer.rule(f"({other} {later})?")
        for key, each, required in reversed(members):
            member = writer.rule(f"{writer.text(key + ':')} {self._value(each)}")
            first = writer.rule(f"{member} {later}" if required else f"{member} {later} | {first}")
            later = writer.rule(f'("," {member}){"" if required else "?"} {later}')
        return f'"{{" {first} "}}"'

    def _value(self, schema: Any) -> str:
        """Any value in the format that has a `quote`."""
        writer = self._writer
        key = json.dumps(schema if isinstance(schema, dict) else {})
        if key not in self._values:
            self._values[key], place = writer.reserve()
            writer.define(place, writer.either(x for each in self._tool.options(schema) for x in self._spell(each)))
        return self._values[key]

    def _spell(self, schema: Schema) -> Iterable[str]:
        writer = self._writer
        quote = self._form.quote
        types = types_of(schema)
        if constants := constants_of(schema):
            yield from (writer.text(self._form.write_value(each)) for each in constants)
            return
        if "string" in types:
            yield f"{writer.text(quote)} {self._string(schema, quote)}"
        if "object" in types:
            yield self._object(schema)
        if "array" in types:
            yield self._array(schema)
        if scalars := types & (ALL_TYPES - {"string", "object", "array"}):
            declared = listed(schema, "type") or [schema.get("type")]
            names = ["integer" if x == "number" and x not in declared and "integer" in declared else x for x in scalars]
            yield self._json({"type": sorted(names)} | {x: schema[x] for x in _NUMBER_KEYWORDS if x in schema})

    def _array(self, schema: Schema) -> str:
        self._check(schema)
        if fixed := listed(schema, "prefixItems") or listed(schema, "items"):
            return '"[" ' + ' "," '.join(map(self._value, fixed)) + ' "]"'
        item = self._value(schema.get("items"))
        (least, most) = _bounds(schema, "minItems", "maxItems")
        if most == 0:
            return '"[" "]"'
        more = "" if most == 1 else f'("," {item}){{{max(least - 1, 0)},{most and int(most) - 1}}}'
        return f'"[" ({item} {more}){"" if least else "?"} "]"'


def _bounds(schema: Schema, low: str, high: str) -> tuple[int, int | str]:
    """As they stand in a repetition: the upper one can be empty."""
    least, most = (x if type(x) is int and x >= 0 else None for x in (schema.get(low), schema.get(high)))
    return least or 0, "" if most is None else most


def _pattern(pattern: Any) -> str | None:
    """The terminal for the strings in which a pattern is found, if llguidance can match it."""
    if not isinstance(pattern, str) or len(pattern) > 4096:
        return None
    anchors = pattern.startswith("^"), pattern.endswith("$") and not pattern.endswith("\\$")
    before, after = ("" if anchored else "(?s:.*)" for anchored in anchors)
    terminal = f"/{before}(?:{regex_to_lark(pattern[anchors[0] : len(pattern) - anchors[1]], 'dw')}){after}/"
    # Folding the case of wide classes takes seconds, and nothing limits that here. Any other flag is as valid.
    probe = re.sub(r"(\(\?[a-zA-Z-]*)i", r"\1U", terminal)
    return None if LLMatcher.validate_grammar(f"start: {probe}") else terminal
