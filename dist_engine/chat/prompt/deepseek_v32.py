"""The prompt of DeepSeek-V3.2, which ships no chat template."""

import json
from typing import Any

from dist_engine.chat.formats import DEEPSEEK_V32

_START = "<｜begin▁of▁sentence｜>"
_END = "<｜end▁of▁sentence｜>"
# The model was trained on these very words.
_TOOLS = """## Tools

You have access to a set of tools you can use to answer the user's question.
You can invoke functions by writing a "<｜DSML｜function_calls>" block like the following as part of your reply to \
the user:
<｜DSML｜function_calls>
<｜DSML｜invoke name="$FUNCTION_NAME">
<｜DSML｜parameter name="$PARAMETER_NAME" string="true|false">$PARAMETER_VALUE</｜DSML｜parameter>
...
</｜DSML｜invoke>
<｜DSML｜invoke name="$FUNCTION_NAME2">
...
</｜DSML｜invoke>
</｜DSML｜function_calls>

String and scalar parameters should be specified as is without any escaping or quotes, while lists and objects should \
use JSON format. The "string" attribute should be set to "true" for string type parameters and "false" for other types \
(numbers, booleans, arrays, objects).

If the thinking_mode is enabled, then after function results you should strongly consider outputting a thinking block. \
Here is an example:

<｜DSML｜function_calls>
...
</｜DSML｜function_calls>

<function_results>
...
</function_results>

<think>...thinking about results</think>

Here are the functions available in JSONSchema format:
<functions>
{}
</functions>
"""


def render(
    messages: list[dict[str, Any]],
    *,
    tools: list[dict[str, Any]] | None = None,
    add_generation_prompt: bool = True,
    continue_final_message: bool = False,
    thinking: bool = False,
    **_: Any,
) -> str:
    """Takes what a template takes. Like one, it leaves out what the model has no place for, so it is fitted too."""
    pieces = [_START, messages[0]["content"] if messages[0]["role"] == "system" else ""]
    if tools:
        schemas = (json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        pieces.append("\n\n" + _TOOLS.format("\n".join(schemas)))
    roles = [message["role"] for message in messages]
    last_user = max((n for n, role in enumerate(roles) if role == "user"), default=-1)

    def start_of_reply(n: int) -> str:
        header = "\n\n" if n and roles[n - 1] == "tool" else "<｜Assistant｜>"
        return header + ("<think>" if thinking and n > last_user else "</think>")

    for n, message in enumerate(messages):
        content = message["content"]
        if roles[n] == "user":
            pieces.append(f"<｜User｜>{content}")
        elif roles[n] == "tool":
            before = "" if n and roles[n - 1] == "tool" else "\n\n<function_results>"
            after = "" if roles[n + 1 : n + 2] == ["tool"] else "\n</function_results>"
            pieces.append(f"{before}\n<result>{content}</result>{after}")
        elif roles[n] == "assistant":
            reasoning = message.get("reasoning_content", "") + "</think>" if thinking and n > last_user else ""
            calls = [(x["function"]["name"], x["function"]["arguments"]) for x in message.get("tool_calls", ())]
            pieces += [start_of_reply(n), reasoning, content, "\n\n" + DEEPSEEK_V32.write(calls) if calls else ""]
            pieces.append("" if continue_final_message and n == len(messages) - 1 else _END)
    return "".join(pieces) + (start_of_reply(len(messages)) if add_generation_prompt else "")
