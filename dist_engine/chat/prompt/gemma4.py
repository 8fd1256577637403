"""Puts the text of a Gemma 4 message before its calls, where the model wrote it.

Published templates write that text after the results and then close the turn, so the model has no turn to go on in.
"""

import re
import uuid
from typing import Any

from dist_engine.chat.prompt.probing import Render

CALL_OPENER = "<|tool_call>call:"


def render_with_text_first(render: Render, messages: list[dict[str, Any]], **variables: Any) -> str:
    """The template gets such a message without its text, and with a marker in the name of its first call."""
    marker = uuid.uuid4().hex
    texts: list[str] = []
    rewritten: list[dict[str, Any]] = []
    for message in messages:
        is_continued = message is messages[-1] and variables.get("continue_final_message")
        if message.get("tool_calls") and not is_continued:
            # Some clients send the text as a message of its own, which would close the turn too.
            if rewritten and rewritten[-1]["role"] == "assistant" and not rewritten[-1].get("tool_calls"):
                message = _joined(rewritten.pop(), message)
            first, *others = message["tool_calls"]
            function = first["function"] | {"name": f"{marker}{len(texts)}.{first['function']['name']}"}
            texts.append((message["content"] or "").strip())
            message = message | {"content": "", "tool_calls": [first | {"function": function}, *others]}
        rewritten.append(message)

    def restore(found: re.Match[str]) -> str:
        """The name stands in the call, and again in its result."""
        return texts[int(found["index"])] + CALL_OPENER if found["opener"] else ""

    pattern = rf"(?P<opener>{re.escape(CALL_OPENER)})?{marker}(?P<index>\d+)\."
    return re.sub(pattern, restore, render(rewritten, **variables))


def _joined(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    joined = first | second
    for key in joined.keys() & {"content", "reasoning", "reasoning_content"}:
        joined[key] = "\n\n".join(filter(None, (first.get(key), second.get(key))))
    return joined
