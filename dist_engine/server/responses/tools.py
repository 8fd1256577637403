"""The tools of a Responses request, as the plain functions that chat templates know, and back.

| The request has             | The model sees                            |
| a function in a namespace   | NAMESPACE__NAME                           |
| a custom tool               | a function with one string, `input`       |
| the client's tool search    | the function `tool_search`                |
| a hosted tool               | nothing, since this server runs no tools  |
"""

import re
from collections import defaultdict
from dataclasses import dataclass
from enum import Enum
from typing import Literal

from msgspec import Struct

from dist_engine.errors import InvalidRequest
from dist_engine.server.decoding import Json, read_tagged
from dist_engine.server.translation import function_tool

TOOL_SEARCH = "tool_search"
_DEFAULT_NAMESPACE = "functions"  # OpenAI's name for the tools that are in no namespace
_HOSTED_TYPE = re.compile(
    r"(web_search|web_search_preview|file_search|code_interpreter|image_generation|mcp|programmatic_tool_calling|clock)"
    r"(_\d{4}_\d\d_\d\d)?"
)


class CallKind(Enum):
    """The value is the type of the output item."""

    FUNCTION = "function_call"
    CUSTOM = "custom_tool_call"
    SEARCH = "tool_search_call"


@dataclass(frozen=True)
class Callee:
    """A tool as the client knows it."""

    kind: CallKind
    name: str
    namespace: str | None = None


class _NamedTool(Struct, kw_only=True):
    name: str
    description: str | None = None
    defer_loading: bool | None = None
    allowed_callers: list[str] | None = None


class _FunctionTool(_NamedTool, kw_only=True):
    parameters: Json | None = None
    strict: bool | None = None


class _InputFormat(Struct):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class _CustomTool(_NamedTool, kw_only=True):
    format: _InputFormat | None = None


class _Namespace(Struct):
    name: str
    tools: list[Json]
    description: str | None = None


class _SearchTool(Struct):
    description: str | None = None
    parameters: Json | None = None


class _NamedChoice(Struct):
    name: str
    namespace: str | None = None


class _AllowedTools(Struct):
    mode: Literal["auto", "required"]
    tools: list[Json]


_MEMBERS: dict[str, type] = {"function": _FunctionTool, "custom": _CustomTool}
_TOOLS: dict[str, type] = {**_MEMBERS, "namespace": _Namespace, "tool_search": _SearchTool}
_CHOICES: dict[str, type] = {"function": _NamedChoice, "custom": _NamedChoice, "tool_search": _SearchTool}


def function_name(name: str, namespace: str | None) -> str:
    """The name by which the model calls a tool."""
    if not namespace or namespace == _DEFAULT_NAMESPACE:
        return name
    return f"{namespace.rstrip('_')}__{name}"


class ResponsesToolbox:
    """Collects a request's tools, from `tools` and from the items that add more."""

    def __init__(self) -> None:
        # All by the name that the model calls.
        self._callees: dict[str, Callee] = {}
        self._functions: dict[str, Json] = {}
        self._deferred: set[str] = set()
        # Those names, by the other ways to write them.
        self._other_spellings: defaultdict[str, list[str]] = defaultdict(list)
        self._hosted_type: str | None = None  # of the last tool that was left out
        self._can_search = False

    def add(self, tools: list[Json], where: str, found_by_search: bool = False) -> list[str]:
        """Add the tools in the field `where`. Returns the names by which the model calls them."""
        names: list[str] = []
        for index, given in enumerate(tools):
            if _is_hosted(given):
                self._hosted_type = given["type"]
                continue
            tool = read_tagged(given, _TOOLS, f"{where}[{index}]")
            match tool:
                case _Namespace():
                    names += self._add_namespace(tool, f"{where}[{index}].tools")
                case _SearchTool():
                    self._can_search = True
                    function = function_tool(TOOL_SEARCH, tool.description, tool.parameters, strict=None)
                    names.append(self._register(Callee(CallKind.SEARCH, TOOL_SEARCH), function))
                case _ if _model_may_call(tool):
                    names.append(self._add_named(tool, namespace=None))
        if found_by_search:
            self._deferred.difference_update(names)
        return names

    def _add_namespace(self, namespace: _Namespace, where: str) -> list[str]:
        members = [read_tagged(given, _MEMBERS, f"{where}[{index}]") for index, given in enumerate(namespace.tools)]
        members = [member for member in members if _model_may_call(member)]
        if members and namespace.description:  # said once, since it can be long and the tools many
            about = f"About the {namespace.name} tools: {namespace.description}"
            members[0].description = f"{about}\n\n{members[0].description or ''}".rstrip()
        return [self._add_named(member, namespace.name) for member in members]

    def _add_named(self, tool: _FunctionTool | _CustomTool, namespace: str | None) -> str:
        name = function_name(tool.name, namespace)
        if tool.defer_loading and name not in self._functions:
            self._deferred.add(name)
        if not tool.defer_loading:
            self._deferred.discard(name)
        if isinstance(tool, _CustomTool):
            return self._register(Callee(CallKind.CUSTOM, tool.name, namespace), _custom_function(name, tool))
        function = function_tool(name, tool.description, tool.parameters, tool.strict)
        return self._register(Callee(CallKind.FUNCTION, tool.name, namespace), function)

    def _register(self, callee: Callee, function: Json) -> str:
        name = function_name(callee.name, callee.namespace)
        if self._callees.setdefault(name, callee) != callee:
            raise InvalidRequest(f"The model would know two different tools as {name!r:.100}. Rename one.", "tools")
        if callee.namespace and name not in self._functions:
            self._other_spellings[callee.name].append(name)
            self._other_spellings[f"{callee.namespace}.{callee.name}"].append(name)
        self._functions[name] = function
        return name

    def choose(self, choice: str | Json) -> str | Json:
        """Translate `tool_choice` for chat completions. A deferred tool that it names is loaded."""
        if choice == "required" and self._hosted_type and not self._functions:
            raise _hosted_choice_error(self._hosted_type)
        if isinstance(choice, str):
            return choice
        if self._names_hosted_tool(choice):
            raise _hosted_choice_error(choice["type"])
        chosen = read_tagged(choice, {**_CHOICES, "allowed_tools": _AllowedTools}, "tool_choice")
        if not isinstance(chosen, _AllowedTools):
            return self._load(self._chosen_name(chosen))
        names = self._allowed_names(chosen.tools)
        if chosen.mode == "required" and chosen.tools and all(map(self._names_hosted_tool, chosen.tools)):
            raise _hosted_choice_error(chosen.tools[0]["type"])
        allowed = {"mode": chosen.mode, "tools": [self._load(name) for name in names]}
        return {"type": "allowed_tools", "allowed_tools": allowed}

    def _names_hosted_tool(self, choice: Json) -> bool:
        if choice.get("type") == "tool_search":  # a choice does not say who runs it
            return not self._can_search
        return _is_hosted(choice)

    def _allowed_names(self, tools: list[Json]) -> list[str]:
        names: list[str] = []
        namespaces: set[str] = set()
        for index, given in enumerate(tools):
            if self._names_hosted_tool(given):
                continue
            allowed = read_tagged(given, {**_CHOICES, "namespace": _NamedChoice}, f"tool_choice.tools[{index}]")
            if given["type"] == "namespace":
                namespaces.add(allowed.name)
            else:
                names.append(self._chosen_name(allowed))
        return names + [name for name, callee in self._callees.items() if callee.namespace in namespaces]

    def _chosen_name(self, chosen: _NamedChoice | _SearchTool) -> str:
        if isinstance(chosen, _SearchTool):
            return TOOL_SEARCH
        return self._resolve(function_name(chosen.name, chosen.namespace))

    def _load(self, name: str) -> Json:
        """Show a tool to the model even if it is deferred. Returns the `tool_choice` that names it."""
        self._deferred.discard(name)
        return {"type": "function", "function": {"name": name}}

    def functions(self) -> list[Json]:
        """The tools that the model sees. Deferred ones are held back only if the client can search for them."""
        held_back = self._deferred if self._can_search else set()
        return [function for name, function in self._functions.items() if name not in held_back]

    def callee(self, called: str) -> Callee:
        """The tool that the model means. An unknown name goes to the client, which can tell the model so."""
        return self._callees.get(self._resolve(called)) or Callee(CallKind.FUNCTION, called)

    def _resolve(self, name: str) -> str:
        """The name that the model calls, for a tool that may be written as NAME or NAMESPACE.NAME if only one fits."""
        if name in self._callees:
            return name
        matches = self._other_spellings.get(name, [])
        return matches[0] if len(matches) == 1 else name


def _is_hosted(tool: Json) -> bool:
    """Whether the server would have to run the tool."""
    if tool.get("type") == "tool_search":
        return tool.get("execution") != "client"
    return _HOSTED_TYPE.fullmatch(str(tool.get("type"))) is not None


def _hosted_choice_error(kind: str) -> InvalidRequest:
    return InvalidRequest(f"tool_choice requires the hosted tool {kind}, and this server runs no tools.", "tool_choice")


def _model_may_call(tool: _NamedTool) -> bool:
    """Whether the model is among a tool's allowed callers. The others are programs that a hosted tool runs."""
    return tool.allowed_callers is None or "direct" in tool.allowed_callers


def _custom_function(name: str, tool: _CustomTool) -> Json:
    """A custom tool as a function that takes one string.

    A regex is enforced as a strict schema. A Lark grammar cannot be part of a schema, so it is only described.
    """
    text: Json = {"type": "string", "description": "The tool's whole input, as plain text."}
    grammar = tool.format if tool.format and tool.format.type == "grammar" else None
    if grammar and grammar.syntax == "regex":
        text["pattern"] = f"^(?:{grammar.definition})$"
    elif grammar:
        text["description"] += f" It must follow this Lark grammar:\n{grammar.definition}"
    parameters = {"type": "object", "properties": {"input": text}, "required": ["input"], "additionalProperties": False}
    return function_tool(name, tool.description, parameters, strict="pattern" in text)
