"""Reads OpenAI's messages, in all their spellings, into one shape."""

import json
from collections import defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import groupby
from operator import itemgetter
from typing import Any

from dist_engine.chat.content import content_text, result_text
from dist_engine.chat.json_limits import check_json_limits
from dist_engine.chat.json_text import decode
from dist_engine.errors import InvalidRequest

# OpenAI's tool messages take only text, so opencode moves their media to a user message that begins with this.
_MEDIA_OF_RESULT = "Attached media from tool result:"
_ROLE_ALIASES = {"developer": "system", "function": "tool"}
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_KNOWN_FIELDS = (*_REASONING_FIELDS, "role", "content", "refusal", "tool_calls", "function_call", "tool_call_id")


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    text: str  # the arguments as they were sent, which need not be JSON
    arguments: Mapping[str, Any]


@dataclass(frozen=True)
class Message:
    role: str
    content: str = ""
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    call_id: str = ""  # in a tool's result, the id of its call
    extra: Mapping[str, Any] = field(default_factory=dict)  # other fields, such as `name`, which a template may read


def read_messages(messages: Any) -> list[Message]:
    """Read a conversation. Results are put in the order of their calls, since most templates write no ids."""
    if not (isinstance(messages, list | tuple) and messages):
        raise InvalidRequest("messages must be a list of at least one message.", "messages")
    read = [_read_message(message, f"messages[{index}]") for index, message in enumerate(messages)]
    ordered: list[Message] = []
    for are_results, group in groupby(read, key=lambda message: message.role == "tool"):
        if are_results and ordered:
            ordered += _in_order_of_calls(list(group), ordered[-1].calls)
        else:
            ordered += group
    return ordered


def _in_order_of_calls(results: list[Message], calls: tuple[ToolCall, ...]) -> list[Message]:
    """Sort results by the position of their calls. Those with no call come last.

    A result with no id answers the call at its own position. Calls that share an id are answered in turn.
    """
    unanswered: defaultdict[str, deque[int]] = defaultdict(deque)  # the positions of the calls, by id
    for position, call in enumerate(calls):
        unanswered[call.id].append(position)
    placed: list[tuple[int, Message]] = []
    for position, result in enumerate(results):
        if not result.call_id and position < len(calls):
            result = replace(result, call_id=calls[position].id)
        waiting = unanswered[result.call_id]
        call_position = waiting.popleft() if waiting else len(calls)
        placed.append((call_position, result))
    placed.sort(key=itemgetter(0))
    return [result for _, result in placed]


def _read_message(message: Any, param: str) -> Message:
    """Read one message. `param` is its place in the request, for errors."""
    if not (isinstance(message, Mapping) and isinstance(message.get("role"), str)):
        raise InvalidRequest(f"{param} must be an object with a role.", param)
    role: str = _ROLE_ALIASES.get(message["role"]) or message["role"]
    is_result = role == "tool" or holds_media_of_result(message.get("content"))
    read_text = result_text if is_result else content_text
    content = read_text(message.get("content"), f"{param}.content")
    refusal = content_text(message.get("refusal"), f"{param}.refusal")
    reasoning = next((message[key] for key in _REASONING_FIELDS if message.get(key)), None)
    calls = message.get("tool_calls") or []
    if not calls and message.get("function_call"):  # the form that came before `tool_calls`
        calls = [{"function": message["function_call"]}]
    if not isinstance(calls, list | tuple) or (calls and role != "assistant"):
        raise InvalidRequest(f"{param}.tool_calls must be a list, in a message from the assistant.", param)
    return Message(
        role,
        content="\n".join(filter(None, (content, refusal))),
        reasoning=content_text(reasoning, f"{param}.reasoning"),
        calls=tuple(_read_call(call, f"{param}.tool_calls[{index}]") for index, call in enumerate(calls)),
        call_id=str(message.get("tool_call_id") or ""),
        extra={key: value for key, value in message.items() if value is not None and key not in _KNOWN_FIELDS},
    )


def holds_media_of_result(content: Any) -> bool:
    first = content[0] if isinstance(content, list) and content else None
    return isinstance(first, Mapping) and first.get("text") == _MEDIA_OF_RESULT


def _read_call(call: Any, param: str) -> ToolCall:
    """Read a call of a function or of a custom tool. If it has no id, its place in the request serves as one."""
    function = None
    if isinstance(call, Mapping):
        function = call.get("function") or call.get("custom")
    if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
        raise InvalidRequest(f"{param} must have a function with a name.", param)
    text = _arguments_text(function, param)
    return ToolCall(
        id=str(call.get("id") or param),
        name=function["name"],
        text=text,
        arguments=_parse_arguments(text, f"{param}.function.arguments"),
    )


def _arguments_text(function: Mapping[str, Any], param: str) -> str:
    given = function.get("arguments")
    if not given:
        given = {"input": function["input"]} if "input" in function else {}
    if isinstance(given, str):
        return given.strip() or "{}"
    try:
        return json.dumps(given, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError):
        raise InvalidRequest(f"{param} has arguments that are neither text nor JSON.", param) from None


def _parse_arguments(text: str, param: str) -> Mapping[str, Any]:
    """The arguments as an object.

    Text that is no JSON object is kept under a key, since a model that was cut off has to see what it wrote.
    """
    if text.startswith("{") and text.endswith("}"):
        check_json_limits(text, param)
        value = decode(text)
        if isinstance(value, dict):
            return value
    return {"raw_arguments": text}
