"""Builds a Lark grammar for llguidance, piece by piece. Each method returns an expression to use in further ones."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from dist_engine.chat.formats import any_of
from dist_engine.chat.schema import Schema
from dist_engine.chat.tools import Tool
from dist_engine.errors import InvalidRequest

MAX_LENGTH = 4 << 20  # characters of rules and schemas
ANY_TEXT = "/(?s:.*)/"
EMPTY = '""'
# Cuts fixed text into terminals. llguidance's lexer is greedy and does not go back. Cut like this, no terminal runs
# into another one, or into JSON's.
_TERMINALS = re.compile(r'"[^"\\]*"|\w+|.', re.DOTALL)


@dataclass(frozen=True)
class ToolSchema:
    """A JSON schema that a grammar refers to, and the tool that it comes from."""

    schema: Schema
    tool: str
    strict: bool


@dataclass(frozen=True)
class Grammar:
    """A chat reply's grammar. `structured.lark` adds the grammars that it refers to."""

    lark: str
    schemas: dict[str, ToolSchema]  # by name. `lark` refers to the JSON of each as @name.
    has_answer: bool  # `lark` refers to the request's structured output as @answer


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class LarkBuilder:
    """Collects the rules, terminals and schemas of one grammar. Equal ones are defined once."""

    def __init__(self, tag_tokens: Mapping[str, int]) -> None:
        """`tag_tokens` are the tokens in the formats' markup that llguidance matches only by id, by their text."""
        self._tag_tokens = tag_tokens
        self._tags = re.compile(f"({any_of(tag_tokens)})")
        # The names of what is defined, by its definition.
        self._rules: dict[tuple[str, str], str] = {}  # by attribute and body
        self._terminals: dict[str, str] = {}
        self._schema_names: dict[tuple[str, bool], str] = {}  # by text and strictness
        self._recursive_rules: dict[str, str] = {}  # the bodies, by name
        self._schemas: dict[str, ToolSchema] = {}
        self._length = 0

    def finish(self, start: str, has_answer: bool) -> Grammar:
        """The grammar whose start rule is the expression `start`."""
        lines = [f"start: {start}"]
        lines += [f"{name}{attribute}: {body}" for (attribute, body), name in self._rules.items()]
        lines += [f"{name}: {body}" for body, name in self._terminals.items()]
        lines += [f"{name}: {body}" for name, body in self._recursive_rules.items()]
        return Grammar("\n".join(lines), self._schemas, has_answer)

    def rule(self, body: str, attribute: str = "") -> str:
        if (attribute, body) not in self._rules:
            self._count_length(len(body))
            self._rules[attribute, body] = f"r{len(self._rules)}"
        return self._rules[attribute, body]

    def declare_rule(self) -> str:
        """The name of a new rule that may refer to itself. `define_rule` gives it its body."""
        name = f"n{len(self._recursive_rules)}"
        self._recursive_rules[name] = ""
        return name

    def define_rule(self, name: str, body: str) -> None:
        self._recursive_rules[name] = body

    def terminal(self, body: str) -> str:
        if body not in self._terminals:
            self._count_length(len(body))
            self._terminals[body] = f"T{len(self._terminals)}"
        return self._terminals[body]

    def either(self, options: Iterable[str]) -> str:
        """Any one of some expressions."""
        return self.rule(" | ".join(option.strip() or EMPTY for option in options))

    def lazy(self, body: str) -> str:
        """The shortest text that matches a terminal expression."""
        return self.rule(self.terminal(body), "[lazy]")

    def text(self, text: str) -> str:
        """Fixed text, in which the tags are matched as tokens."""
        expressions = []
        for piece in self._tags.split(text):
            if piece in self._tag_tokens:
                expressions.append(f"<[{self._tag_tokens[piece]}]>")
            else:
                expressions.append(" ".join(map(literal, _TERMINALS.findall(piece))))
        return " ".join(expressions)

    def text_until(self, closing: str, text: str = ANY_TEXT) -> str:
        """Text that matches the terminal expression `text`, and then the first occurrence of `closing`."""
        before_token, *from_token_on = self._tags.split(closing, maxsplit=1)
        suffix = literal(before_token) if before_token else ""
        body = f"({text}) {suffix}"
        if not from_token_on:
            return self.lazy(body)
        # Text cannot hold a special token, so the token ends it and it need not be lazy.
        return f"{self.rule(self.terminal(body))} {self.text(''.join(from_token_on))}"

    def json(self, schema: Schema, tool: Tool) -> str:
        """JSON that follows a schema, which is all or part of the tool's."""
        text = json.dumps(schema)
        key = (text, tool.strict)
        if key not in self._schema_names:
            self._count_length(len(text))
            name = f"schema{len(self._schemas)}"
            self._schema_names[key] = name
            self._schemas[name] = ToolSchema(schema, tool.name, tool.strict)
        return f"@{self._schema_names[key]}"

    def _count_length(self, length: int) -> None:
        self._length += length
        if self._length > MAX_LENGTH:
            raise InvalidRequest(f"The tools' grammar has more than the limit of {MAX_LENGTH} characters.", "tools")
