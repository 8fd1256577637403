"""Declares tools in TypeScript, as Kimi K2.5 was trained to read them.

Its template takes that text as `tools_ts_str`, from tokenizer code that never runs here. Without it, the template
writes JSON.
"""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from dist_engine.chat.prompt.probing import Render
from dist_engine.chat.schema import Schema, as_schema, list_at, properties_of

VARIABLE = "tools_ts_str"
_INDENT = "  "
_SIMPLE_TYPES = {"integer": "number", "object": "{}", "array": "Array<any>"}
_CONSTRAINTS = {
    "string": ("maxLength", "minLength", "pattern"),
    "number": ("maximum", "minimum"),
    "integer": ("maximum", "minimum"),
    "array": ("maxItems", "minItems"),
}


class _NoTypeScript(Exception):
    """A schema that the publisher's encoder does not express, such as one with only `oneOf`."""


def render_with_typescript(
    render: Render, messages: list[dict[str, Any]], *, tools: Sequence[Mapping[str, Any]] | None, **variables: Any
) -> str:
    """Render with the template, and give it the tools' TypeScript unless the request has."""
    if tools and VARIABLE not in variables:
        with suppress(_NoTypeScript):  # the publisher's tokenizer falls back on JSON too
            functions = "\n".join(_TypeScriptFunction(tool["function"]).declaration() for tool in tools)
            variables[VARIABLE] = f"# Tools\n\n## functions\nnamespace functions {{\n{functions}\n}}\n"
    return render(messages, tools=tools, **variables)


class _TypeScriptFunction:
    """Writes the declaration of one tool."""

    def __init__(self, function: Mapping[str, Any]) -> None:
        self._function = function
        self._parameters: Schema = function.get("parameters") or {}
        self._definitions: Schema = self._parameters.get("$defs") or {}
        self._refers_to_root = False

    def declaration(self) -> str:
        parameters = self._object(self._parameters, "")
        text = ""
        for name, schema in sorted(self._definitions.items()):
            description = as_schema(schema).get("description")
            text += f"{_comment(description, '')}interface {name} {self._type(schema, '')}\n"
        if self._refers_to_root:
            members = [self._member(key, self._parameters, _INDENT) for key in sorted(properties_of(self._parameters))]
            text = f"interface parameters {_braces(members, '')}\n{text}"
            parameters = "parameters"
        text += _comment(self._function.get("description"), "")
        return f"{text}type {self._function['name']} = (_: {parameters}) => any;"

    def _type(self, schema: Any, indent: str) -> str:
        if schema is True or schema == {}:
            return "any"
        if schema is False:
            return "null"
        match schema:
            case {"$ref": reference}:
                return self._reference(reference)
            case {"anyOf": list(options)}:
                return " | ".join(self._type(option, indent) for option in options)
            case {"enum": list(choices)}:
                return " | ".join(f'"{choice}"' if isinstance(choice, str) else str(choice) for choice in choices)
            case {"type": "object"}:
                return self._object(schema, indent)
            case {"type": "array"}:
                return self._array(schema.get("items") or {}, indent)
            case {"type": list(names)}:
                return " | ".join(_SIMPLE_TYPES.get(name, name) for name in map(str, names))
            case {"type": str(name)}:
                return _SIMPLE_TYPES.get(name, name)
        raise _NoTypeScript

    def _reference(self, reference: Any) -> str:
        if reference == "#":
            self._refers_to_root = True
            return "parameters"
        name = str(reference).removeprefix("#/$defs/")
        if name not in self._definitions:
            raise _NoTypeScript
        return name

    def _object(self, schema: Schema, indent: str) -> str:
        """An object's type, with its required members first."""
        inner = indent + _INDENT
        required = list_at(schema, "required")
        keys = sorted(properties_of(schema), key=lambda key: (key not in required, key))
        members = [self._member(key, schema, inner) for key in keys]
        others = schema.get("additionalProperties")
        if others is not None:
            others_type = "never" if others is False else self._type(others, inner)
            members.append(f"{inner}[k: string]: {others_type}")
        return _braces(members, indent)

    def _member(self, key: str, parent: Schema, indent: str) -> str:
        schema = properties_of(parent)[key]
        text = _remarks(schema, indent)
        default = as_schema(schema).get("default")
        if default is not None:
            written = default if isinstance(default, bool) else json.dumps(default, ensure_ascii=False, sort_keys=True)
            text += f"{indent}// Default: {written}\n"
        label = key if key in list_at(parent, "required") else f"{key}?"
        return f"{text}{indent}{label}: {self._type(schema, indent)}"

    def _array(self, item: Any, indent: str) -> str:
        inner = indent + _INDENT
        if remarks := _remarks(item, inner):
            return f"Array<\n{remarks}{inner}{self._type(item, inner)}\n{indent}>"
        return f"Array<{self._type(item, indent)}>"


def _braces(members: list[str], indent: str) -> str:
    if not members:
        return "{}"
    return "{\n" + ",\n".join(members) + "\n" + indent + "}"


def _remarks(schema: Any, indent: str) -> str:
    """Comments with a schema's description, and the limits of a plain type."""
    if not isinstance(schema, dict):
        return ""
    is_plain = not schema.keys() & {"$ref", "anyOf", "enum"}
    keywords = _CONSTRAINTS.get(str(schema.get("type")), ()) if is_plain else ()
    limits = ", ".join(f"{keyword}: {schema[keyword]}" for keyword in keywords if keyword in schema)
    return _comment(schema.get("description"), indent) + _comment(limits, indent)


def _comment(text: Any, indent: str) -> str:
    lines = str(text).split("\n") if text else []
    return "".join(f"{indent}// {line}\n" if line else "\n" for line in lines)
