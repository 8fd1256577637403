"""Reads OpenAI's messages, in all their spellings, into one shape."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from dist_engine.chat.arguments import decode
from dist_engine.errors import InvalidRequest

_TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_ROLES = {"developer": "system", "function": "tool"}
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_READ = (*_REASONING_FIELDS, "role", "content", "refusal", "tool_calls", "function_call", "tool_call_id")


@dataclass(frozen=True)
class Call:
    id: str
    name: str
    text: str  # the arguments as they were sent, which need not be JSON
    arguments: Mapping[str, Any]


@dataclass(frozen=True)
class Message:
    role: str
    content: str = ""
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    call_id: str = ""  # of the call whose result this is
    extra: Mapping[str, Any] = field(default_factory=dict)  # such as `name`, for templates that know them


def read_messages(messages: Any) -> list[Message]:
    """The results of a message's calls come in the order of the calls, since most templates write no ids."""
    if not (isinstance(messages, list | tuple) and messages):
        raise InvalidRequest("messages must be a list of at least one message.", "messages")
    read = [_message(message, f"messages[{n}]") for n, message in enumerate(messages)]
    for at, message in enumerate(read):
        if message.calls:
            end = next((n for n in range(at + 1, len(read)) if read[n].role != "tool"), len(read))
            order = {call.id: n for n, call in enumerate(message.calls)}
            results = zip(read[at + 1 : end], message.calls, strict=False)
            for n, (result, call) in enumerate(results, at + 1):
                read[n] = replace(result, call_id=result.call_id or call.id)
            read[at + 1 : end] = sorted(read[at + 1 : end], key=lambda result: order.get(result.call_id, len(order)))
    return read


def _message(message: Any, name: str) -> Message:
    if not (isinstance(message, Mapping) and isinstance(message.get("role"), str)):
        raise InvalidRequest(f"{name} must be an object with a role.", name)
    role: str = _ROLES.get(message["role"]) or message["role"]
    reasoning = next(filter(None, map(message.get, _REASONING_FIELDS)), None)
    texts = (content_text(message.get(key), f"{name}.{key}") for key in ("content", "refusal"))
    calls = message.get("tool_calls") or ([{"function": old}] if (old := message.get("function_call")) else [])
    if not isinstance(calls, list | tuple) or (calls and role != "assistant"):
        raise InvalidRequest(f"{name}.tool_calls must be a list, in a message from the assistant.", name)
    return Message(
        role,
        content="\n".join(filter(None, texts)),
        reasoning=content_text(reasoning, f"{name}.reasoning"),
        calls=tuple(_call(call, f"{name}.tool_calls[{n}]") for n, call in enumerate(calls)),
        call_id=str(message.get("tool_call_id") or ""),
        extra={key: value for key, value in message.items() if value is not None and key not in _READ},
    )


def _call(call: Any, name: str) -> Call:
    function = call.get("function") or call.get("custom") if isinstance(call, Mapping) else None
    if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
        raise InvalidRequest(f"{name} must have a function with a name.", name)
    given = function.get("arguments") or ({"input": function["input"]} if "input" in function else {})
    try:
        text = given.strip() or "{}" if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError):
        raise InvalidRequest(f"{name} has arguments that are neither text nor JSON.", name) from None
    # A model can be cut off in a call, and has to see what it wrote.
    arguments = value if isinstance(value := decode(text), dict) else {"raw_arguments": text}
    return Call(str(call.get("id") or name), function["name"], text, arguments)


def content_text(content: Any, name: str) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list | tuple):
        raise InvalidRequest(f"{name} must be a string or a list of parts.", name)
    texts = []
    for part in content:
        kind = str(part.get("type")) if isinstance(part, Mapping) else None
        if kind is not None and kind not in _TEXT_PARTS:
            why = "Only text is supported, since the engine loads no model's vision or audio tower."
            raise InvalidRequest(f"{name} has a part of type {kind!r:.60}. {why}", name)
        texts.append(part.get(_TEXT_PARTS[kind]) if kind else part)
        if not isinstance(texts[-1], str):
            raise InvalidRequest(f"{name} has a part with no text.", name)
    return "\n".join(texts)
