"""From OpenAI's messages to a prompt, through the model's chat template."""

import inspect
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from dist_engine.errors import InvalidRequest, Refusal, quote

_TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}


class ChatTemplate:
    def __init__(self, setting: str | None) -> None:
        """`setting` is a template, its file, or None for the model's own."""
        self._source = setting
        if setting is not None and "{" not in setting:
            try:
                self._source = Path(setting).expanduser().read_text(encoding="utf-8-sig")
            except (OSError, ValueError) as error:
                raise Refusal(f"--chat-template is neither a template nor a readable file. {quote(error)}") from None

    def render(
        self,
        tokenizer: Any,
        messages: Any,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        variables: Mapping[str, Any] | None = None,
        source: str | None = None,
    ) -> str:
        source = source or self._source
        if not (source or tokenizer.chat_template):
            raise InvalidRequest("This model has no chat template. Give one with --chat-template.", "messages")
        if not (isinstance(messages, list | tuple) and messages):
            raise InvalidRequest("messages must be a list of at least one message.", "messages")
        if add_generation_prompt and continue_final_message:
            raise InvalidRequest("continue_final_message needs add_generation_prompt false.", "continue_final_message")
        # These would steer transformers and not the template, and one of them would replace the template.
        reserved = {*inspect.signature(tokenizer.apply_chat_template).parameters, "messages"} - {"documents"}
        if taken := sorted(reserved.intersection(variables or ())):
            raise InvalidRequest(f"chat_template_kwargs cannot set {', '.join(taken)}.", "chat_template_kwargs")
        conversation = [_message(message, f"messages[{n}]") for n, message in enumerate(messages)]
        try:
            return tokenizer.apply_chat_template(
                conversation,
                tools=tools or None,
                chat_template=source,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                tokenize=False,
                **variables or {},
            )
        except Exception as error:  # a template can raise anything, and does so to reject a conversation
            raise InvalidRequest(f"The chat template rejected the messages. {quote(error):.500}", "messages") from None


def _message(message: Any, name: str) -> dict[str, Any]:
    """As templates expect it: the content as one text, and a tool call's arguments as an object."""
    if not (isinstance(message, Mapping) and isinstance(message.get("role"), str)):
        raise InvalidRequest(f"{name} must be an object with a role.", name)
    result = {key: value for key, value in message.items() if value is not None}
    result["content"] = content_text(message.get("content"), f"{name}.content")
    if reasoning := result.get("reasoning"):
        result.setdefault("reasoning_content", reasoning)
    if calls := result.pop("tool_calls", None):
        try:
            result["tool_calls"] = [{**call, "function": _function(call["function"])} for call in calls]
        except (TypeError, KeyError, ValueError, AttributeError, RecursionError):
            raise InvalidRequest(f"{name}.tool_calls must list functions whose arguments are JSON.", name) from None
    return result


def _function(function: Mapping[str, Any]) -> dict[str, Any]:
    arguments = function.get("arguments") or {}
    return {**function, "arguments": json.loads(arguments) if isinstance(arguments, str) else arguments}


def content_text(content: Any, name: str) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list | tuple):
        raise InvalidRequest(f"{name} must be a string or a list of parts.", name)
    texts = []
    for part in content:
        kind = str(part.get("type")) if isinstance(part, Mapping) else None
        if kind is not None and kind not in _TEXT_PARTS:
            raise InvalidRequest(f"{name} has a part of type {kind!r:.60}. Only text is supported.", name)
        texts.append(part.get(_TEXT_PARTS[kind]) if kind else part)
        if not isinstance(texts[-1], str):
            raise InvalidRequest(f"{name} has a part with no text.", name)
    return "\n".join(texts)
