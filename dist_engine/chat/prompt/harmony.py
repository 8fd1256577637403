"""gpt-oss's prompt, as OpenAI's `openai-harmony` renders it.

The published Jinja template differs from what the model was trained on: it declares an array of objects as `any[]`, and
escapes each tool result as a JSON string.
"""

from datetime import date
from typing import Any

from dist_engine.chat.prompt.harmony_tools import declare_tools

_IDENTITY = "You are ChatGPT, a large language model trained by OpenAI."
CHANNELS = "# Valid channels: analysis, commentary, final. Channel must be included for every message."
_TOOL_CHANNEL = "\nCalls to these tools must go to the commentary channel: 'functions'."


def render(
    messages: list[dict[str, Any]],
    *,
    tools: list[dict[str, Any]] | None = None,
    add_generation_prompt: bool = True,
    continue_final_message: bool = False,
    reasoning_effort: str = "medium",
    model_identity: str = _IDENTITY,
    **_: Any,
) -> str:
    """Render a prompt from a template's arguments. The messages are fitted first, so that arguments are text."""
    system = f"{model_identity}\nKnowledge cutoff: 2024-06\nCurrent date: {date.today()}\n\n"
    system += f"Reasoning: {reasoning_effort}\n\n{CHANNELS}{_TOOL_CHANNEL if tools else ''}"
    pieces = [_message("system", system)]

    developer = []
    if messages[0]["role"] == "system":
        if messages[0]["content"]:
            developer.append(_instructions(messages[0]))
        messages = messages[1:]
    if tools:
        developer.append(declare_tools(tools))
    if developer:
        pieces.append(_message("developer", "\n\n".join(developer)))

    answers = [index for index, message in enumerate(messages) if _is_answer(message)]
    ends_with_answer = not add_generation_prompt and len(messages) - 1 in answers
    if ends_with_answer:
        answers.pop()
    last_answer = max(answers, default=-1)  # the reasoning up to it is over, and is dropped
    functions: dict[str, str] = {}  # each call's function name, by its id
    for index, message in enumerate(messages):
        match message["role"]:
            case "system":
                pieces.append(_message("developer", _instructions(message)))
            case "user":
                pieces.append(_message("user", message["content"]))
            case "assistant":
                functions |= {call["id"]: call["function"]["name"] for call in message.get("tool_calls", ())}
                pieces += _assistant_messages(message, keeps_reasoning=index > last_answer)
            case "tool":
                header = f"functions.{functions[message['tool_call_id']]} to=assistant<|channel|>commentary"
                pieces.append(_message(header, message["content"]))

    prompt = "".join(pieces)
    if continue_final_message:
        return prompt.removesuffix("<|end|>")
    if ends_with_answer:
        return prompt.removesuffix("<|end|>") + "<|return|>"
    return prompt + "<|start|>assistant" if add_generation_prompt else prompt


def _message(header: str, text: str, end: str = "<|end|>") -> str:
    return "".join(["<|start|>", header, "<|message|>", text, end])


def _instructions(message: dict[str, Any]) -> str:
    return f"# Instructions\n\n{message['content']}"


def _is_answer(message: dict[str, Any]) -> bool:
    return message["role"] == "assistant" and not message.get("tool_calls")


def _assistant_messages(message: dict[str, Any], keeps_reasoning: bool) -> list[str]:
    pieces = []
    if keeps_reasoning and message.get("reasoning"):
        pieces.append(_message("assistant<|channel|>analysis", message["reasoning"]))
    if _is_answer(message):
        return [*pieces, _message("assistant<|channel|>final", message["content"])]
    if message["content"]:
        pieces.append(_message("assistant<|channel|>commentary", message["content"]))
    for call in message["tool_calls"]:
        header = f"assistant to=functions.{call['function']['name']}<|channel|>commentary json"
        pieces.append(_message(header, call["function"]["arguments"], end="<|call|>"))
    return pieces
