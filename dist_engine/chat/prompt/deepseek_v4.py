"""The prompt of DeepSeek-V4, which ships no chat template."""

import json
from typing import Any

from dist_engine.chat.formats import DEEPSEEK_V4
from dist_engine.chat.prompt.deepseek_v32 import END, START

Json = dict[str, Any]

# The model was trained on these very words.
_TOOLS = """## Tools

You have access to a set of tools to help answer the user's question. You can invoke tools by writing a \
"<｜DSML｜tool_calls>" block like the following:

<｜DSML｜tool_calls>
<｜DSML｜invoke name="$TOOL_NAME">
<｜DSML｜parameter name="$PARAMETER_NAME" string="true|false">$PARAMETER_VALUE</｜DSML｜parameter>
...
</｜DSML｜invoke>
<｜DSML｜invoke name="$TOOL_NAME2">
...
</｜DSML｜invoke>
</｜DSML｜tool_calls>

String parameters should be specified as is and set `string="true"`. For all other types (numbers, booleans, arrays, \
objects), pass the value in JSON format and set `string="false"`.

If thinking_mode is enabled (triggered by <think>), you MUST output your complete reasoning inside <think>...</think> \
BEFORE any tool calls or final response.

Otherwise, output directly after </think> with tool calls or final response.

### Available Tool Schemas

{}

You MUST strictly follow the above defined tool name and parameter schemas to invoke tool calls.
"""
_HIGH_EFFORT = """Reasoning Effort: Absolute maximum with no shortcuts permitted.
You MUST be very thorough in your thinking and comprehensively decompose the problem to resolve the root cause, \
rigorously stress-testing your logic against all potential paths, edge cases, and adversarial scenarios.
Explicitly write out your entire deliberation process, documenting every intermediate step, considered alternative, \
and rejected hypothesis to ensure absolutely no assumption is left unchecked.

"""
_MAX_EFFORT = """Reasoning Effort: Beyond maximum — exhaustive, relentless, and uncompromising.
You MUST reason with the utmost depth and rigor, leaving absolutely nothing to chance: exhaustively decompose the \
problem into its most fundamental components, trace every causal chain to its root, and resolve the underlying cause \
rather than any surface symptom.
Do not stop reasoning until you have independently verified the solution from multiple angles and are certain that no \
assumption remains unchecked and no error remains undiscovered.

"""
# Any other effort is high.
_EFFORTS = {"minimal": "", "low": "", "medium": "", "max": _MAX_EFFORT}


def render(
    messages: list[Json],
    *,
    tools: list[Json] | None = None,
    add_generation_prompt: bool = True,
    continue_final_message: bool = False,
    thinking: bool = True,
    reasoning_effort: str | None = None,
    drop_thinking: bool = True,
    **_: Any,
) -> str:
    """Render a prompt from a template's arguments, as `deepseek_v32.render` does.

    With tools all reasoning stays. Otherwise only that since the user last spoke does.
    """
    thinking = thinking and reasoning_effort != "none"
    pieces = [START]
    if thinking:
        pieces.append(_EFFORTS.get(reasoning_effort or "high", _HIGH_EFFORT))
    if messages[0]["role"] == "system":
        pieces.append(messages[0]["content"])
        messages = messages[1:]
    if tools:
        schemas = (json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        pieces.append("\n\n" + _TOOLS.format("\n".join(schemas)))

    last_user = max((index for index, message in enumerate(messages) if message["role"] == "user"), default=-1)
    first_reasoning = last_user if drop_thinking and not tools else 0
    is_users_turn = False
    for index, message in enumerate(messages):
        match message["role"]:
            case "user" | "tool":  # which share one turn
                pieces.append("\n\n" if is_users_turn else "<｜User｜>")
                is_result = message["role"] == "tool"
                pieces.append(f"<tool_result>{message['content']}</tool_result>" if is_result else message["content"])
                is_users_turn = True
            case "assistant":
                pieces.append(_reply(message, has_reasoning=thinking and index >= first_reasoning))
                if not (continue_final_message and index == len(messages) - 1):
                    pieces.append(END)
                is_users_turn = False
    if add_generation_prompt:
        pieces.append(_reply_header(has_reasoning=thinking))
    return "".join(pieces)


def _reply_header(has_reasoning: bool) -> str:
    return "<｜Assistant｜>" + ("<think>" if has_reasoning else "</think>")


def _reply(message: Json, has_reasoning: bool) -> str:
    text = _reply_header(has_reasoning)
    if has_reasoning:
        text += message.get("reasoning_content", "") + "</think>"
    text += message["content"]
    functions = [call["function"] for call in message.get("tool_calls", ())]
    if functions:
        calls = DEEPSEEK_V4.write([(function["name"], function["arguments"]) for function in functions])
        # A call with no arguments has an empty line in their place.
        text += "\n\n" + calls.replace('">\n</｜DSML｜invoke>', '">\n\n</｜DSML｜invoke>')
    return text
