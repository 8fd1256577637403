"""Translates a Responses request into a chat request."""

from typing import Any, Literal

from msgspec import Struct

from dist_engine.chat.content import content_text, result_text
from dist_engine.errors import InvalidRequest
from dist_engine.server.bodies import Chat, JsonSchema, ResponseFormat
from dist_engine.server.decoding import Json, read_tagged
from dist_engine.server.responses.body import Responses, TextFormat
from dist_engine.server.responses.tools import TOOL_SEARCH, ResponsesToolbox, function_name
from dist_engine.server.translation import as_chat, tool_call, tool_result


class _MessageInput(Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[Json]


class _AgentMessage(Struct):
    """From another agent, such as the task of a subagent."""

    content: list[Json]


class _TextPart(Struct):
    text: str


class _ReasoningInput(Struct):
    content: list[_TextPart] | None = None
    summary: list[_TextPart] | None = None


class _FunctionCall(Struct):
    call_id: str
    name: str
    arguments: str
    namespace: str | None = None


class _CustomCall(Struct):
    call_id: str
    name: str
    input: str
    namespace: str | None = None


class _CallOutput(Struct):
    call_id: str
    output: str | list[Json]


class _SearchCall(Struct):
    arguments: Any
    call_id: str | None = None  # None if a server ran the search


class _SearchOutput(Struct):
    tools: list[Json]
    call_id: str | None = None


class _AdditionalTools(Struct):
    tools: list[Json]


class _WebSearchCall(Struct):
    """The record of another server's search. It does not hold what was found."""


_ITEMS = {
    "message": _MessageInput,
    "agent_message": _AgentMessage,
    "reasoning": _ReasoningInput,
    "function_call": _FunctionCall,
    "function_call_output": _CallOutput,
    "custom_tool_call": _CustomCall,
    "custom_tool_call_output": _CallOutput,
    "tool_search_call": _SearchCall,
    "tool_search_output": _SearchOutput,
    "additional_tools": _AdditionalTools,
    "web_search_call": _WebSearchCall,
}


def chat_of(body: Responses) -> tuple[Chat, ResponsesToolbox]:
    """The chat request, and the tools by which the reply names the model's calls."""
    if body.truncation == "auto":
        raise InvalidRequest('truncation "auto" is not supported. Shorten the input.', "truncation")
    if "message.output_text.logprobs" in body.include:
        raise InvalidRequest("include: message.output_text.logprobs is not supported on this API.", "include")
    toolbox = ResponsesToolbox()
    toolbox.add(body.tools, "tools")
    messages = _messages(body, toolbox)
    tool_choice = toolbox.choose(body.tool_choice)
    chat = as_chat(
        body,
        messages=messages,
        max_tokens=0 if body.prompt_cache_options.prewarm else body.max_output_tokens,
        tools=toolbox.functions() or None,
        tool_choice=tool_choice,
        parallel_tool_calls=body.parallel_tool_calls,
        reasoning_effort=body.reasoning.effort,
        include_reasoning=body.include_reasoning,
        response_format=_response_format(body.text.format),
        chat_template_kwargs=body.chat_template_kwargs,
    )
    return chat, toolbox


def _response_format(wanted: TextFormat | None) -> ResponseFormat | None:
    if wanted is None:
        return None
    if wanted.type == "json_schema" and wanted.schema is None:
        raise InvalidRequest("text.format needs a schema.", "text")
    return ResponseFormat(wanted.type, JsonSchema(wanted.schema, wanted.strict))


def _messages(body: Responses, toolbox: ResponsesToolbox) -> list[Json]:
    items = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
    if not items:
        raise InvalidRequest("input needs at least one item.", "input")
    conversation = _Conversation(toolbox)
    if body.instructions:
        conversation.messages.append({"role": "system", "content": body.instructions})
    for index, item in enumerate(items):
        conversation.add(item, f"input[{index}]")
    if body.reasoning.context == "current_turn":
        conversation.drop_earlier_reasoning()
    return conversation.messages


def _as_plain_text(part: Json) -> Json:
    """A content part, as text if it is labelled as encrypted.

    codex gives that label to what a model wrote to another agent, and this server encrypts nothing.
    """
    if part.get("type") == "encrypted_content":
        return {"type": "text", "text": part.get("encrypted_content")}
    return part


class _Conversation:
    """Builds chat messages from items. A turn's reasoning, text and calls are several items, and one message."""

    def __init__(self, toolbox: ResponsesToolbox) -> None:
        self.messages: list[Json] = []
        self._toolbox = toolbox

    def add(self, given: Json, where: str) -> None:
        """Add one item of `input`. `where` is its place in the request, for errors."""
        item = read_tagged(given, _ITEMS, where, default="message")
        match item:
            case _MessageInput(role="assistant"):
                message = self._assistant_message(without=("content",))
                message["content"] = content_text(item.content, f"{where}.content")
            case _MessageInput():
                self.messages.append({"role": item.role, "content": content_text(item.content, f"{where}.content")})
            case _AgentMessage():
                text = result_text([_as_plain_text(part) for part in item.content], f"{where}.content")
                self.messages.append({"role": "user", "content": text})
            case _ReasoningInput():
                self._add_reasoning(item)
            case _FunctionCall():
                self._add_call(item.call_id, function_name(item.name, item.namespace), item.arguments)
            case _CustomCall():
                self._add_call(item.call_id, function_name(item.name, item.namespace), {"input": item.input})
            case _CallOutput():
                self.messages.append(tool_result(item.call_id, result_text(item.output, f"{where}.output")))
            case _SearchCall() if item.call_id:
                self._add_call(item.call_id, TOOL_SEARCH, item.arguments)
            case _SearchOutput():
                self._add_search_output(item, where)
            case _AdditionalTools():
                self._toolbox.add(item.tools, f"{where}.tools")

    def drop_earlier_reasoning(self) -> None:
        """Keep only the reasoning since the user last spoke."""
        in_current_turn = True
        for message in reversed(self.messages):
            if message["role"] == "user":
                in_current_turn = False
            if not in_current_turn:
                message.pop("reasoning", None)

    def _assistant_message(self, without: tuple[str, ...] = ()) -> Json:
        """The last message, if it is the assistant's and has none of these fields. Otherwise a new one."""
        last = self.messages[-1] if self.messages else {}
        if last.get("role") != "assistant" or any(field in last for field in without):
            self.messages.append({"role": "assistant"})
        return self.messages[-1]

    def _add_reasoning(self, item: _ReasoningInput) -> None:
        text = "\n".join(part.text for part in item.content or item.summary or ())
        if text:
            message = self._assistant_message(without=("reasoning", "content", "tool_calls"))
            message["reasoning"] = text

    def _add_call(self, call_id: str, name: str, arguments: str | Json) -> None:
        calls = self._assistant_message().setdefault("tool_calls", [])
        calls.append(tool_call(call_id, name, arguments))

    def _add_search_output(self, item: _SearchOutput, where: str) -> None:
        """Add the tools that a search found to the others, which the template declares. The result only names them."""
        names = self._toolbox.add(item.tools, f"{where}.tools", found_by_search=True)
        if item.call_id:
            references = [{"type": "tool_reference", "tool_name": name} for name in names]
            self.messages.append(tool_result(item.call_id, result_text(references, where) or "No tools were found."))
