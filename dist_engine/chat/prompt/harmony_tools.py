"""Declares tools in TypeScript for gpt-oss, to the letter as OpenAI's `openai-harmony` does."""

import json
from typing import Any

from dist_engine.chat.schema import Schema, as_schema, list_at, properties_of

_SCALARS = {"number": "number", "integer": "number", "boolean": "boolean"}


def declare_tools(tools: list[dict[str, Any]]) -> str:
    """The section of the developer's message that lists the functions."""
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
        variants = map(as_schema, schema["oneOf"])
        return "".join(_variant(variant, indent, _string_at(variant, "description")) for variant in variants)
    names = [name for name in list_at(schema, "type") if isinstance(name, str)]
    if names:
        return " | ".join("number" if name == "integer" else name for name in names)
    match schema.get("type"):
        case "object":
            required = list_at(schema, "required")
            members = []
            for key, member in properties_of(schema).items():
                label = key if key in required else f"{key}?"
                members.append(_property(label, as_schema(member), indent))
            return _comment(_string_at(schema, "description"), indent) + "{\n" + "".join(members) + indent + "}"
        case "array":
            return f"{_type(schema['items'], indent)}[]" if "items" in schema else "Array<any>"
        case "string":
            choices = [f'"{choice}"' for choice in list_at(schema, "enum") if isinstance(choice, str)]
            return " | ".join(choices) or "string"
        case name:
            return _SCALARS.get(str(name), "any")


def _property(label: str, schema: Schema, indent: str) -> str:
    """The lines of an object's member: its comments, and then `label: type,`."""
    title = _string_at(schema, "title")
    text = "" if title is None else f"{indent}// {title}\n{indent}//\n"
    if isinstance(schema.get("oneOf"), list):
        return text + _examples(schema, indent) + _union_property(label, schema, indent)
    text += _comment(_string_at(schema, "description"), indent) + _examples(schema, indent)
    text += f"{indent}{label}: {_nullable_type(schema, indent + '    ')},"
    return f"{text} // {_default(schema)}\n" if "default" in schema else f"{text}\n"


def _union_property(label: str, schema: Schema, indent: str) -> str:
    """The lines of a member with `oneOf`, one for each variant.

    A description that the first variant repeats is left out.
    """
    variants = [as_schema(variant) for variant in schema["oneOf"]]
    description = _string_at(schema, "description")
    is_repeated = bool(variants) and _string_at(variants[0], "description") == description
    text = "" if is_repeated else _comment(description, indent)
    has_comment = bool(text)
    if "default" in schema:
        text += _comment(_default(schema), indent)
    text += f"{indent}{label}:"
    for index, variant in enumerate(variants):
        remark = _string_at(variant, "description")
        if remark == description or (index == 0 and has_comment):
            remark = None
        text += _variant(variant, indent, remark, quotes_choice=False)
    return f"{text}\n{indent},\n"


def _variant(schema: Schema, indent: str, description: str | None, quotes_choice: bool = True) -> str:
    """One line of a union, with its description and its default as a comment."""
    remarks = [] if description is None else [description]
    if "default" in schema:
        remarks.append(_default(schema, quotes_choice))
    line = f"\n{indent} | {_nullable_type(schema, indent + '   ')}"
    return f"{line} // {' '.join(remarks)}" if remarks else line


def _nullable_type(schema: Schema, indent: str) -> str:
    text = _type(schema, indent)
    return f"{text} | null" if schema.get("nullable") is True and "null" not in text else text


def _default(schema: Schema, quotes_choice: bool = False) -> str:
    """The remark about a default. One that is a choice of an `enum` has quotes only with `quotes_choice`."""
    value = schema["default"]
    if isinstance(value, str) and not list_at(schema, "enum"):
        return f'default: "{value}"'
    if isinstance(value, str) and not quotes_choice:
        return f"default: {value}"
    return "default: " + json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def _examples(schema: Schema, indent: str) -> str:
    examples = list_at(schema, "examples")
    if not examples:
        return ""
    lines = [f'{indent}// - "{example}"\n' for example in examples if isinstance(example, str)]
    return f"{indent}// Examples:\n" + "".join(lines)


def _comment(text: str | None, indent: str) -> str:
    return "" if text is None else f"{indent}// {text}\n"


def _string_at(schema: Schema, keyword: str) -> str | None:
    value = schema.get(keyword)
    return value if isinstance(value, str) else None
