"""The prompt of DeepSeek-V3.2, which ships no chat template."""

import json
from typing import Any

from dist_engine.chat.formats import DEEPSEEK_V32

START = "<｜begin▁of▁sentence｜>"
END = "<｜end▁of▁sentence｜>"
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
    """Render a prompt from a template's arguments.

    Like a template, this leaves out what the model has no place for. So the messages are fitted to it first.
    """
    pieces = [START]
    if messages[0]["role"] == "system":
        pieces.append(messages[0]["content"])
    if tools:
        schemas = (json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        pieces.append("\n\n" + _TOOLS.format("\n".join(schemas)))

    roles = [message["role"] for message in messages]
    last_user = max((index for index, role in enumerate(roles) if role == "user"), default=-1)
    for index, message in enumerate(messages):
        is_last = index == len(messages) - 1
        follows_result = index > 0 and roles[index - 1] == "tool"
        precedes_result = not is_last and roles[index + 1] == "tool"
        match message["role"]:
            case "user":
                pieces.append(f"<｜User｜>{message['content']}")
            case "tool":
                if not follows_result:
                    pieces.append("\n\n<function_results>")
                pieces.append(f"\n<result>{message['content']}</result>")
                if not precedes_result:
                    pieces.append("\n</function_results>")
            case "assistant":
                has_reasoning = thinking and index > last_user
                pieces.append(_reply_header(follows_result, has_reasoning))
                pieces.append(_reply(message, has_reasoning))
                if not (is_last and continue_final_message):
                    pieces.append(END)
    if add_generation_prompt:
        pieces.append(_reply_header(follows_result=roles[-1] == "tool", has_reasoning=thinking))
    return "".join(pieces)


def _reply_header(follows_result: bool, has_reasoning: bool) -> str:
    header = "\n\n" if follows_result else "<｜Assistant｜>"
    return header + ("<think>" if has_reasoning else "</think>")


def _reply(message: dict[str, Any], has_reasoning: bool) -> str:
    text = message["content"]
    if has_reasoning:
        text = message.get("reasoning_content", "") + "</think>" + text
    functions = [call["function"] for call in message.get("tool_calls", ())]
    if functions:
        text += "\n\n" + DEEPSEEK_V32.write([(function["name"], function["arguments"]) for function in functions])
    return text
