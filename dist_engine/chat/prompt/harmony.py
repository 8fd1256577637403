"""gpt-oss's prompt, as OpenAI's `openai-harmony` renders it.

The published Jinja template differs from what the model was trained on: it declares an array of objects as `any[]`, and
escapes each tool result as a JSON string.
"""

import json
from datetime import date
from typing import Any

from dist_engine.chat.tools import Schema, listed, properties_of

_IDENTITY = "You are ChatGPT, a large language model trained by OpenAI."
CHANNELS = "# Valid channels: analysis, commentary, final. Channel must be included for every message."
_TOOL_CHANNEL = "\nCalls to these tools must go to the commentary channel: 'functions'."
_SCALARS = {"string": "string", "number": "number", "integer": "number", "boolean": "boolean"}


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
    """Takes what a template takes, and like one is fitted. A call's arguments must be text."""
    system = f"{model_identity}\nKnowledge cutoff: 2024-06\nCurrent date: {date.today()}\n\n"
    system += f"Reasoning: {reasoning_effort}\n\n{CHANNELS}{_TOOL_CHANNEL if tools else ''}"
    pieces = [_message("system", system)]

    developer = []
    if messages[0]["role"] == "system":
        if messages[0]["content"]:
            developer.append(_instructions(messages[0]))
        messages = messages[1:]
    if tools:
        developer.append(_declare_tools(tools))
    if developer:
        pieces.append(_message("developer", "\n\n".join(developer)))

    answers = [index for index, message in enumerate(messages) if _is_answer(message)]
    ends_with_answer = not add_generation_prompt and answers[-1:] == [len(messages) - 1]
    if ends_with_answer:
        answers.pop()
    last_answer = max(answers, default=-1)  # the reasoning up to it is over, and is dropped
    functions: dict[str, str] = {}  # by the call's id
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


def _declare_tools(tools: list[dict[str, Any]]) -> str:
    lines = ["# Tools\n\n## functions\n\nnamespace functions {\n"]
    for tool in tools:
        function = tool["function"]
        lines += [f"// {line}" for line in (function.get("description") or "").splitlines()]
        parameters = function.get("parameters")
        signature = "" if parameters is None else f"_: {_type(parameters, '')}"
        lines.append(f"type {function['name']} = ({signature}) => any;\n")
    return "\n".join([*lines, "} // namespace functions"])


def _type(schema: Any, indent: str) -> str:
    """A schema in TypeScript. Like Harmony, this knows neither `anyOf` nor references."""
    if not isinstance(schema, dict):
        return "any"
    if isinstance(schema.get("oneOf"), list):
        variants = map(_as_schema, schema["oneOf"])
        return "".join(_variant(variant, indent, _text(variant, "description")) for variant in variants)
    if names := [name for name in listed(schema, "type") if isinstance(name, str)]:
        return " | ".join("number" if name == "integer" else name for name in names)
    match schema.get("type"):
        case "object":
            required = listed(schema, "required")
            members = [
                _property(key if key in required else f"{key}?", _as_schema(member), indent)
                for key, member in properties_of(schema).items()
            ]
            return _comment(_text(schema, "description"), indent) + "{\n" + "".join(members) + indent + "}"
        case "array":
            return f"{_type(schema['items'], indent)}[]" if "items" in schema else "Array<any>"
        case "string" if choices := [choice for choice in listed(schema, "enum") if isinstance(choice, str)]:
            return " | ".join(f'"{choice}"' for choice in choices)
        case name:
            return _SCALARS.get(str(name), "any")


def _property(label: str, schema: Schema, indent: str) -> str:
    title = _text(schema, "title")
    text = "" if title is None else f"{indent}// {title}\n{indent}//\n"
    if isinstance(schema.get("oneOf"), list):
        return text + _examples(schema, indent) + _union_property(label, schema, indent)
    text += _comment(_text(schema, "description"), indent) + _examples(schema, indent)
    text += f"{indent}{label}: {_nullable_type(schema, indent + '    ')},"
    return f"{text} // {_default(schema)}\n" if "default" in schema else f"{text}\n"


def _union_property(label: str, schema: Schema, indent: str) -> str:
    """Each variant has a line. A description that the first variant repeats is left out."""
    variants = [_as_schema(variant) for variant in schema["oneOf"]]
    description = _text(schema, "description")
    is_repeated = bool(variants) and _text(variants[0], "description") == description
    text = "" if is_repeated else _comment(description, indent)
    has_comment = bool(text)
    if "default" in schema:
        text += _comment(_default(schema), indent)
    text += f"{indent}{label}:"
    for index, variant in enumerate(variants):
        remark = _text(variant, "description")
        if remark == description or (index == 0 and has_comment):
            remark = None
        text += _variant(variant, indent, remark, quotes_choice=False)
    return f"{text}\n{indent},\n"


def _variant(schema: Schema, indent: str, description: str | None, quotes_choice: bool = True) -> str:
    remarks = [] if description is None else [description]
    if "default" in schema:
        remarks.append(_default(schema, quotes_choice))
    line = f"\n{indent} | {_nullable_type(schema, indent + '   ')}"
    return f"{line} // {' '.join(remarks)}" if remarks else line


def _nullable_type(schema: Schema, indent: str) -> str:
    text = _type(schema, indent)
    return f"{text} | null" if schema.get("nullable") is True and "null" not in text else text


def _default(schema: Schema, quotes_choice: bool = False) -> str:
    value = schema["default"]
    if isinstance(value, str) and not listed(schema, "enum"):
        return f'default: "{value}"'
    if isinstance(value, str) and not quotes_choice:
        return f"default: {value}"
    return "default: " + json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def _examples(schema: Schema, indent: str) -> str:
    examples = listed(schema, "examples")
    lines = [f'{indent}// - "{example}"\n' for example in examples if isinstance(example, str)]
    return f"{indent}// Examples:\n" + "".join(lines) if examples else ""


def _comment(text: str | None, indent: str) -> str:
    return "" if text is None else f"{indent}// {text}\n"


def _text(schema: Schema, keyword: str) -> str | None:
    value = schema.get(keyword)
    return value if isinstance(value, str) else None


def _as_schema(value: Any) -> Schema:
    return value if isinstance(value, dict) else {}
