"""A request's tools, and which of them its `tool_choice` lets the model call."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec
from msgspec import Struct

from dist_engine.chat.schema import Schema, ValueSchema
from dist_engine.errors import InvalidRequest


@dataclass(frozen=True)
class Tool:
    name: str
    schema: Schema = field(default_factory=dict)  # of its arguments
    strict: bool = False


def arguments_schema(tool: Tool | None) -> ValueSchema:
    """What is known about a tool's arguments. That is nothing for None, a tool that the model has made up."""
    schema = tool.schema if tool else {}
    return ValueSchema([schema], root=schema)


@dataclass(frozen=True)
class ToolSelection:
    """What `tools` and `tool_choice` come to."""

    mode: str  # "none", "auto", "required" or "named"
    tools: dict[str, Tool]  # those that may be called, by name

    @property
    def forced(self) -> bool:
        """Whether the reply must be a call."""
        return self.mode in ("required", "named")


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


def select_tools(tools: Any, tool_choice: Any) -> ToolSelection:
    """Validate a request's `tools` and `tool_choice`, as OpenAI's chat API has them."""
    declarations = _convert(tools or [], list[_ToolDeclaration], "tools")
    known = {declaration.function.name: _as_tool(declaration.function) for declaration in declarations}
    if not isinstance(tool_choice, Mapping):
        mode = _convert(tool_choice or "auto", Literal["none", "auto", "required"], "tool_choice")
        names = list(known)
    elif tool_choice.get("type") == "allowed_tools":
        allowed = _convert(tool_choice.get("allowed_tools"), _AllowedToolsChoice, "tool_choice")
        mode = allowed.mode
        names = [tool.function.name for tool in allowed.tools]
    else:
        mode = "named"
        names = [_convert(tool_choice, _ToolDeclaration, "tool_choice").function.name]
    if mode == "none" or (mode == "auto" and not names):
        return ToolSelection("none", {})
    if not names or any(name not in known for name in names):
        raise InvalidRequest("tool_choice asks for a function that is not in tools.", "tool_choice")
    return ToolSelection(mode, {name: known[name] for name in names})


def _as_tool(function: _FunctionDeclaration) -> Tool:
    parameters = function.parameters or {"additionalProperties": False}
    return Tool(function.name, schema={"type": "object"} | parameters, strict=bool(function.strict))


def _convert(value: Any, kind: Any, param: str) -> Any:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        message = str(error).replace("`$", f"`{param}")
        raise InvalidRequest(f"{param}: {message:.300}", param) from None
