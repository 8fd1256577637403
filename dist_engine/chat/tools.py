"""A request's tools, its choice among them, and what their schemas say about each argument."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal
from urllib.parse import unquote

import msgspec
from msgspec import Struct

from dist_engine.errors import InvalidRequest

Schema = dict[str, Any]
# An integer is a number here: the difference never decides how a value is read.
ALL_TYPES = frozenset(("string", "number", "boolean", "null", "object", "array"))
_PYTHON_TYPES = {str: "string", int: "number", float: "number", bool: "boolean", dict: "object", list: "array"}
# References and unions can multiply, so a schema with more parts than this is taken to allow anything.
_MAX_PARTS = 256


def json_type(value: Any) -> str:
    return _PYTHON_TYPES.get(type(value), "null")


def listed(schema: Schema, keyword: str) -> list[Any]:
    return value if isinstance(value := schema.get(keyword), list) else []


def properties_of(schema: Schema) -> dict[str, Any]:
    return value if isinstance(value := schema.get("properties"), dict) else {}


def constants_of(schema: Schema) -> list[Any]:
    return [schema["const"]] if "const" in schema else listed(schema, "enum")


def types_of(schema: Schema) -> frozenset[str]:
    """Of a schema that has no unions or references."""
    if constants := constants_of(schema):
        return frozenset(map(json_type, constants))
    names = [str(name).replace("integer", "number") for name in listed(schema, "type") or [schema.get("type")]]
    types = ALL_TYPES.intersection(names) or (frozenset({"object"}) if "properties" in schema else ALL_TYPES)
    return types | {"null"} if schema.get("nullable") is True else types


@dataclass(frozen=True)
class Tool:
    name: str
    schema: Schema = field(default_factory=dict)
    strict: bool = False

    def options(self, schema: Any) -> list[Schema]:
        """A part of the tool's schema as a union of plain schemas, with no references or unions at their top."""
        done: list[Schema] = []
        pending: list[tuple[Schema, list[Any]]] = [({}, [schema])]  # what is merged, and what must hold as well
        for _ in range(_MAX_PARTS):
            if not pending:
                return done
            merged, parts = pending.pop()
            if not parts:
                done.append(merged)
                continue
            part, *rest = parts
            part = dict(part) if isinstance(part, dict) else {}
            rest += listed(part, "allOf")[:_MAX_PARTS] + ([self._resolve(part["$ref"])] if "$ref" in part else [])
            choices = (listed(part, "anyOf") or listed(part, "oneOf") or [None])[:_MAX_PARTS]
            both = {key: value for key, value in part.items() if key not in ("$ref", "allOf", "anyOf", "oneOf")}
            if "properties" in merged:
                both["properties"] = properties_of(merged) | properties_of(part)
            if "required" in merged:
                both["required"] = listed(merged, "required") + listed(part, "required")
            pending += [(merged | both, rest if choice is None else [choice, *rest]) for choice in reversed(choices)]
        return [{}]

    def _resolve(self, reference: Any) -> Any:
        found: Any = self.schema if str(reference).startswith("#") else None
        for step in unquote(str(reference)).split("/")[1:]:
            if isinstance(found, list):
                found = {str(n): each for n, each in enumerate(found)}
            found = found.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(found, dict) else None
        return found


class ValueSchema:
    """What a tool's schema says about one value: its types, and the shapes of what it holds."""

    def __init__(self, tool: Tool, schemas: list[Any]) -> None:
        """The value follows one of the schemas."""
        self._tool = tool
        self._options = tool.options({"anyOf": schemas})
        self._members: dict[str | None, ValueSchema] = {}
        self.types = frozenset[str]().union(*map(types_of, self._options))

    @classmethod
    def of_arguments(cls, tool: Tool | None) -> "ValueSchema":
        """Nothing is known about a tool that the model has made up."""
        tool = tool or Tool("")
        return cls(tool, [tool.schema])

    @cached_property
    def has_properties(self) -> bool:
        return any(map(properties_of, self._options))

    def declares(self, key: str) -> bool:
        return any(key in properties_of(option) for option in self._options)

    def fits(self, keys: Collection[str]) -> bool:
        """Whether an object with these keys has all that are required, and only such as are declared."""
        for option in self._options:
            has_required = all(str(key) in keys for key in listed(option, "required"))
            if has_required and all(key in properties_of(option) for key in keys):
                return True
        return False

    def member(self, key: str) -> "ValueSchema":
        declared = key if self.declares(key) else None
        if declared not in self._members:
            schemas = [properties_of(option)[key] for option in self._options if key in properties_of(option)]
            others = [option.get("additionalProperties") for option in self._options]
            self._members[declared] = ValueSchema(self._tool, schemas or others)
        return self._members[declared]

    @cached_property
    def item(self) -> "ValueSchema":
        arrays = [option for option in self._options if "array" in types_of(option)]
        schemas = [schema for option in arrays for schema in listed(option, "prefixItems") or [option.get("items")]]
        return ValueSchema(self._tool, schemas)


class _FunctionDeclaration(Struct):
    name: str
    parameters: Schema | None = None
    strict: bool | None = None


class _ToolDeclaration(Struct):
    function: _FunctionDeclaration
    type: Literal["function"] = "function"


class _AllowedToolsChoice(Struct):
    tools: list[_ToolDeclaration]
    mode: Literal["auto", "required"] = "auto"


@dataclass(frozen=True)
class ToolSelection:
    mode: str  # "none", "auto", "required" or "named"
    tools: dict[str, Tool]  # that may be called

    @property
    def forced(self) -> bool:
        return self.mode in ("required", "named")


def select_tools(tools: Any, choice: Any) -> ToolSelection:
    known = {
        each.name: Tool(each.name, {"type": "object"} | _parameters(each), bool(each.strict))
        for each in (tool.function for tool in _convert(tools or [], list[_ToolDeclaration], "tools"))
    }
    if not isinstance(choice, Mapping):
        mode = _convert(choice or "auto", Literal["none", "auto", "required"], "tool_choice")
        names = list(known)
    elif choice.get("type") == "allowed_tools":
        allowed = _convert(choice.get("allowed_tools"), _AllowedToolsChoice, "tool_choice")
        mode = allowed.mode
        names = [tool.function.name for tool in allowed.tools]
    else:
        mode = "named"
        names = [_convert(choice, _ToolDeclaration, "tool_choice").function.name]
    if mode == "none" or (mode == "auto" and not names):
        return ToolSelection("none", {})
    if not (names and known.keys() >= set(names)):
        raise InvalidRequest("tool_choice asks for a function that is not in tools.", "tool_choice")
    return ToolSelection(mode, {name: known[name] for name in names})


def _parameters(function: _FunctionDeclaration) -> Schema:
    return function.parameters or {"additionalProperties": False}


def _convert(value: Any, kind: Any, name: str) -> Any:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise InvalidRequest(f"{name}: {str(error).replace('`$', f'`{name}'):.300}", name) from None
