"""The tools of a Messages request, and which of them the model sees."""

import json
import re

from msgspec import Struct

from dist_engine.errors import InvalidRequest
from dist_engine.server.decoding import Json, read_tagged
from dist_engine.server.messages.body import ToolChoice
from dist_engine.server.translation import function_tool

# The tools that Anthropic's servers run. Each type ends in its version.
_HOSTED_TYPE = re.compile(r"(web_search|web_fetch|code_execution|advisor|tool_search_tool_[a-z0-9]+)(_\d{8})?")


class _MessagesTool(Struct):
    name: str
    input_schema: Json
    description: str | None = None
    input_examples: list[Json] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None
    allowed_callers: list[str] | None = None


class MessagesToolbox:
    """Collects a request's tools, and follows the conversation as it loads, adds and removes some."""

    def __init__(self, tools: list[Json]) -> None:
        self._tools: dict[str, _MessagesTool] = {}
        self._hosted: dict[str, str] = {}  # each one's type, by name
        self._loaded: set[str] = set()
        self._removed: set[str] = set()
        for index, tool in enumerate(tools):
            self.define(tool, f"tools[{index}]")

    def define(self, given: Json, where: str) -> str:
        """Add a tool, and return its name."""
        if _HOSTED_TYPE.fullmatch(str(given.get("type"))):
            name = str(given.get("name"))
            self._hosted[name] = given["type"]
            return name
        tool = read_tagged(given, {"custom": _MessagesTool}, where, default="custom")
        # Other callers are programs that a hosted tool runs.
        if tool.allowed_callers is None or "direct" in tool.allowed_callers:
            self._tools[tool.name] = tool
        return tool.name

    def load(self, name: str) -> None:
        """Show a deferred tool to the model."""
        self._loaded.add(name)

    def restore(self, name: str) -> None:
        """Show a tool to the model, even if it was removed or is deferred."""
        self._removed.discard(name)
        self.load(name)

    def remove(self, name: str) -> None:
        self._removed.add(name)

    def choose(self, choice: ToolChoice) -> str | Json:
        """Translate `tool_choice` for chat completions. A deferred tool that it names is loaded."""
        # Agents search the web with a request that has only that tool, and would take any reply for what was found.
        if self._hosted and not self._tools and choice.type != "none":
            raise _hosted_tool_error(next(iter(self._hosted.values())), "tools")
        if choice.type == "any":
            return "required"
        if choice.type != "tool":
            return choice.type
        if choice.name is None:
            raise InvalidRequest('A tool_choice of type "tool" needs a name.', "tool_choice")
        if choice.name in self._hosted:
            raise _hosted_tool_error(self._hosted[choice.name], "tool_choice")
        self.load(choice.name)
        return {"type": "function", "function": {"name": choice.name}}

    def functions(self) -> list[Json]:
        """The tools that the model sees. Deferred ones are held back only if the client can search for them."""
        tools = [tool for tool in self._tools.values() if tool.name not in self._removed]
        if self._client_can_search():
            tools = [tool for tool in tools if not tool.defer_loading or tool.name in self._loaded]
        return [function_tool(tool.name, _description(tool), tool.input_schema, tool.strict) for tool in tools]

    def _client_can_search(self) -> bool:
        """Whether the client may have a tool that finds deferred ones.

        Any tool that is not deferred may be that, unless the request counts on the server's search.
        """
        if any(kind.startswith("tool_search_tool") for kind in self._hosted.values()):
            return False
        return any(not tool.defer_loading for tool in self._tools.values())


def _hosted_tool_error(kind: str, param: str) -> InvalidRequest:
    return InvalidRequest(f"The request depends on the hosted tool {kind:.60}, and this server runs no tools.", param)


def _description(tool: _MessagesTool) -> str | None:
    """A tool's description with its examples, for which templates have no other place."""
    if not tool.input_examples:
        return tool.description
    examples = "\n".join(json.dumps(example, ensure_ascii=False) for example in tool.input_examples)
    return f"{tool.description or ''}\n\nExamples of input:\n{examples}".lstrip()
