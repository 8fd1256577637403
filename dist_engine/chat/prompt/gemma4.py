"""Puts the text of a Gemma 4 message before its calls, where the model wrote it.

Published templates write that text after the results and then close the turn, so the model has no turn to go on in.
"""

import re
import uuid
from typing import Any

from dist_engine.chat.prompt.probing import Render

CALL_OPENER = "<|tool_call>call:"


def render_with_text_first(render: Render, messages: list[dict[str, Any]], **variables: Any) -> str:
    """Render with the template, and move the text of each message that has calls.

    The template gets such a message without its text, and with a marker in the name of its first call. In the prompt,
    the text then goes before the marked call.
    """
    marker = uuid.uuid4().hex
    texts: list[str] = []
    rewritten: list[dict[str, Any]] = []
    for message in messages:
        is_continued = message is messages[-1] and variables.get("continue_final_message")
        if message.get("tool_calls") and not is_continued:
            # Some clients send the text as a message of its own, which would close the turn too.
            if rewritten and rewritten[-1]["role"] == "assistant" and not rewritten[-1].get("tool_calls"):
                message = _joined(rewritten.pop(), message)
            rewritten.append(_marked(message, prefix=f"{marker}{len(texts)}."))
            texts.append((message["content"] or "").strip())
        else:
            rewritten.append(message)

    def restore(found: re.Match[str]) -> str:
        if not found["opener"]:  # the name stands in the call's result too
            return ""
        return texts[int(found["index"])] + CALL_OPENER

    pattern = rf"(?P<opener>{re.escape(CALL_OPENER)})?{marker}(?P<index>\d+)\."
    return re.sub(pattern, restore, render(rewritten, **variables))


def _marked(message: dict[str, Any], prefix: str) -> dict[str, Any]:
    """The message with no content, and with a prefix on the name of its first call."""
    first, *others = message["tool_calls"]
    function = first["function"] | {"name": prefix + first["function"]["name"]}
    return message | {"content": "", "tool_calls": [first | {"function": function}, *others]}


def _joined(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    joined = first | second
    for key in joined.keys() & {"content", "reasoning", "reasoning_content"}:
        joined[key] = "\n\n".join(filter(None, (first.get(key), second.get(key))))
    return joined
